"""The instructions that multiply the narrow integers in two int32 words, and add the products to a third."""

from __future__ import annotations

from typing import NamedTuple

from hmlp.jit.ir import I32, Value
from hmlp.jit.transpose import joined


class Instruction(NamedTuple):
    intrinsic: str
    lanes: int  # Of int32.
    takes: str  # The dtype as which the intrinsic wants the two words.
    accumulates: bool  # Whether it takes the total too.


def dot(instruction: Instruction, total: Value, x: Value, y: Value) -> Value:
    """For vectors of any length, which are cut or padded to the instruction's."""
    code, width = total.code, instruction.lanes
    arguments = code.align(total, x, y, lanes=1 if max(total.lanes, x.lanes, y.lanes) > 1 else width)
    lanes, results = arguments[0].lanes, []
    for first in range(0, max(width, 1 << (lanes - 1).bit_length()), width):
        start, *words = (each.shuffle([min(first + n, lanes - 1) for n in range(width)]) for each in arguments)
        words = [word.view(instruction.takes) for word in words]
        if instruction.accumulates:
            results.append(code.call(instruction.intrinsic, I32, width, start, *words))
        else:
            results.append(_kept(start + code.call(instruction.intrinsic, I32, width, *words)))
    return joined(results, width, Value.shuffle).shuffle(range(max(total.lanes, x.lanes, y.lanes)))


def _kept(total: Value) -> Value:
    """Hides an x86 vector behind empty assembly. LLVM would regroup the additions, and run out of registers."""
    return total.code.emit(I32, total.lanes, f'call {total.type} asm sideeffect "", "=v,0"({total})')


def pair(word: Value, is_signed: bool, is_odd: bool) -> Value:
    """The word's two even bytes, or its two odd ones, widened to 16 bits each."""
    halves = word.view("i2" if is_signed else "u2")
    return ((halves if is_odd else halves << 8) >> 8).view(I32)
