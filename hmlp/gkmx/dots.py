"""Products of 8-bit integers, on the CPU's dot instructions.

`in_words` restates such a problem on int32 words of four elements each, so the nest and the packer see an ordinary
problem that is a quarter as deep. The functions after it give `choice` the step for one CPU:

=============  ============================================================================================
AMX            one instruction for 16 words of 16 rows and 16 lanes, of any signs. It is for large problems
VNNI           one instruction for a word, which multiplies unsigned bytes by signed ones
Arm's dotprod  one instruction for a word, whose two operands are both signed or both unsigned
other x86      a word is split into two pairs of int16, and each pair takes a multiply-add
other Arm      none: the problem stays as it is, and its bytes are widened
=============  ============================================================================================

Where an instruction wants the other sign, flipping the top bit of each byte x gives x + c in that sign, with c = 128
or -128. Then x·y = (x + c)·y - c·y, and the last term is the same for every row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from hmlp.gkmx.settings import Blocking
from hmlp.jit import cpu
from hmlp.jit.cpu import Target
from hmlp.jit.ir import I32
from hmlp.microkernels.math.dots import Instruction
from hmlp.ops.builder import Builder
from hmlp.ops.graph import Algebra, Graph, Op, operand_name
from hmlp.ops.limits import CACHED_TRACES
from hmlp.problem.problem import Operand, Problem

LEAST_TERMS = 1 << 15  # Fewer take less time than restating the problem does.
_LEAST_DEPTH = 12  # From here on, only the last of four equal parts of k overlaps another.
_DEEPEST_PASS = 8192  # Words. Their sum is at most 8192 * 4 * 255², which int32 holds.
_TOP_BITS = 0x80808080 - 2**32


def in_words(problems: Sequence[Problem]) -> Sequence[Problem]:
    """Equal problems. Those that shared their algebra still do if their operands' ops are the same too."""
    algebras: dict[tuple[int, int], Algebra] = {}

    def restated(problem: Problem) -> Problem:
        algebra, a, b = problem[:3]
        members, m, n, k = problem.shape
        if a.prepare or b.prepare or k < _LEAST_DEPTH or members * m * n * k < LEAST_TERMS:
            return problem
        step, target = _step_on_words(algebra.fold.step.graph), cpu.host().target
        if step is None or (target.is_arm and not target.has("dotprod")):
            return problem
        on_words = algebra._replace(fold=algebra.fold._replace(step=Op(step)))
        return problem._replace(algebra=algebras.setdefault((id(algebra), k % 4), on_words), a=_words(a), b=_words(b))

    return [restated(problem) if problem.a.arrays[0].itemsize == 1 else problem for problem in problems]


@lru_cache(CACHED_TRACES)
def _step_on_words(step: Graph) -> Graph | None:
    """If the step is v + a * b, on bytes that are cast to v's integer dtype: a step that says so in one node.

    That node's `attr` tells whether the bytes of a, and those of b, are signed.
    """
    nodes, (result, *others) = step.nodes, step.results
    if others or step.faults or nodes[result].op != "add" or nodes[result].dtype.kind not in "iu":
        return None
    state, product = sorted((nodes[arg] for arg in nodes[result].args), key=lambda node: node.op)
    if state.attr != "v0" or product.op != "multiply":
        return None
    factors = [nodes[nodes[arg].args[0] if nodes[arg].op == "cast" else arg] for arg in product.args]
    if {(node.op, node.attr) for node in factors} != {("input", "a"), ("input", "b")}:
        return None
    if not all(step.inputs[name].char in "bB" for name in "ab"):
        return None
    g, signs = Builder(), tuple(step.inputs[name].kind == "i" for name in "ab")
    inputs = g.emit("input", state.dtype, (), "v0"), g.emit("input", I32, (), "a"), g.emit("input", I32, (), "b")
    return g.finish([g.emit("dot", state.dtype, inputs, signs)], ())[0]


def _words(operand: Operand) -> Operand:
    """Without a copy. Any four of the p may share a word, as long as both operands choose alike."""
    array = operand.arrays[0].view(np.uint8)
    k = array.shape[-1]
    depth, overlap = -(-k // 4), -k % 4
    if overlap:  # Word p has element p of each quarter of k. The last quarter begins early, to be as long.
        parts = [array[..., first : first + depth] for first in (0, depth, 2 * depth, k - depth)]
    elif array.strides[-1] != 1:
        parts = [array[..., first::4] for first in range(4)]
    else:
        return Operand((array.view(I32),), None, operand.picks)
    return Operand(tuple(parts), _joining(overlap), operand.picks * 4)


@cache
def _joining(overlap: int) -> Op:
    """Makes a word of four arrays' bytes. The first `overlap` of the last array are repeats, and become 0."""
    g = Builder()
    word, *parts = (g.cast(g.emit("input", np.dtype(np.uint8), (), f"x{n}"), I32) for n in range(4))
    if overlap:
        p = g.emit("input", np.dtype(np.int64), (), "p")
        parts[-1] = g.select(g.test("less", p, g.const(overlap, g.dtype(p))), g.const(0, I32), parts[-1])
    for n, part in enumerate(parts, 1):
        word = g.math("bitwise_or", word, g.math("left_shift", part, g.const(8 * n, I32)))
    return Op(g.finish([word], ())[0])


def is_on_words(step: Graph) -> bool:
    """Whether the step is one that `in_words` or `stages` made."""
    return any(node.op == "dot" for node in step.nodes)


class Stages(NamedTuple):
    step: Graph  # Adds to an int32.
    lane_prepare: Graph
    row_prepare: Graph
    row_offset: int = 0  # As in `Microkernel`.


def stages(target: Target, step: Graph, lane: Graph, row: Graph, lanes_along_j: bool, has_few_rows: bool) -> Stages:
    """For a step on words, and the graphs that give the lane operand's words and the row operand's.

    With few rows, the step itself subtracts c·y, which spares a second pass over the lanes.
    """
    g, (lane_name, row_name) = Builder(), "ba" if lanes_along_j else "ab"
    signs = dict(zip("ab", step.nodes[step.results[0]].attr, strict=True))
    lane_is_signed, row_is_signed = signs[lane_name], signs[row_name]
    total, y, x = (g.emit("input", I32, (), name) for name in ("v0", lane_name, row_name))
    instruction = _on_bytes(target, lane_is_signed)
    if instruction is None:
        odd_y, odd_x = (g.emit("input", I32, (), operand_name(name, 1)) for name in (lane_name, row_name))
        for words in ((x, y), (odd_x, odd_y)):
            total = g.emit("dot", I32, (total, *words), _on_pairs(target))
        return Stages(g.finish([total], ())[0], _in_pairs(lane, lane_is_signed), _in_pairs(row, row_is_signed))

    def dot(start: int, row_word: int) -> int:
        unsigned_first = (row_word, y) if lane_is_signed else (y, row_word)
        return g.emit("dot", I32, (start, *unsigned_first), instruction)

    total, offset = dot(total, x), 0
    if (lane_is_signed == row_is_signed) != target.is_arm:
        row, offset = _flipped(row), _TOP_BITS
    if offset and has_few_rows:
        total, offset = g.math("subtract", total, dot(g.const(0, I32), g.const(offset, I32))), 0
    return Stages(g.finish([total], ())[0], lane, row, offset)


def matrix_instruction(target: Target, step: Graph, lanes_along_j: bool) -> str:
    """For a step that `in_words` made. "" if the CPU has none."""
    if not (target.has("amx-int8") and cpu.may_use_amx()):
        return ""
    a, b = ("s" if is_signed else "u" for is_signed in step.nodes[step.results[0]].attr)
    return f"tdpb{a + b if lanes_along_j else b + a}d"


def _on_bytes(target: Target, lane_is_signed: bool) -> Instruction | None:
    if target.is_arm:
        return Instruction(f"llvm.aarch64.neon.{'s' if lane_is_signed else 'u'}dot.v4i32.v16i8", 4, "i1", True)
    if target.has("avx512vnni"):
        return Instruction("llvm.x86.avx512.vpdpbusd.512", 16, "i4", True)
    return Instruction("llvm.x86.avx512.vpdpbusd.256", 8, "i4", True) if target.has("avxvnni") else None


def _on_pairs(target: Target) -> Instruction:
    if target.has("avx512bw"):
        return Instruction("llvm.x86.avx512.pmaddw.d.512", 16, "i2", False)
    if target.has("avx2"):
        return Instruction("llvm.x86.avx2.pmadd.wd", 8, "i2", False)
    return Instruction("llvm.x86.sse2.pmadd.wd", 4, "i2", False)


def _in_pairs(words: Graph, is_signed: bool) -> Graph:
    g = Builder()
    (word,), _ = g.inline(words, {}, 0)
    return g.finish([g.emit("pair", I32, (word,), (is_signed, is_odd)) for is_odd in (False, True)], ())[0]


def _flipped(words: Graph) -> Graph:
    g = Builder()
    (word,), _ = g.inline(words, {}, 0)
    return g.finish([g.math("bitwise_xor", word, g.const(_TOP_BITS, I32))], ())[0]


def bounded(requested: Blocking) -> Blocking:
    """With passes so short that their sums cannot overflow."""
    return replace(requested, kc=requested.kc and min(requested.kc, _DEEPEST_PASS))
