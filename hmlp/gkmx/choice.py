"""Chooses the code for a problem: which axis takes the lanes, the tile, the epilogue and the converters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hmlp.gkmx import blocks, profile, table
from hmlp.gkmx.blocks import Tile
from hmlp.gkmx.options import Blocking
from hmlp.gkmx.problem import Operand, Problem, Reduce, Store, Weigh
from hmlp.gkmx.stages import Stages, passing, stages
from hmlp.microkernels import frame
from hmlp.microkernels.convert import Converter
from hmlp.microkernels.cpu import Cpu
from hmlp.microkernels.ir import F64
from hmlp.microkernels.lower import cost
from hmlp.microkernels.sweep import Kernel
from hmlp.ops.graph import Fold, Graph

# Work is counted in lanes of float32 instructions; a core does some 4e10 a second.
SHAPED_WORK = 1 << 22  # Pays for compiling a kernel that fits a thin problem.


class Shape(NamedTuple):
    members: int  # Of the batch.
    m: int
    n: int
    k: int


def shape_of(problem: Problem) -> Shape:
    *batch, m, k = problem.a.arrays[0].shape
    return Shape(math.prod(batch), m, problem.b.arrays[0].shape[-2], k)


class Costs(NamedTuple):
    step: int  # Work for one (i, j, p).
    finish: int  # For one (i, j).
    total: int
    has_scalar_call: bool  # Then they are guesses.


class Code(NamedTuple):
    kernel: Kernel
    fast_kernel: Kernel | None
    converters: tuple[Converter | None, Converter | None]  # For the lane operand and the row operand.
    lane_access: int
    costs: Costs
    wish: Blocking  # The caller's sizes, or the tuning profile's.


def _costs(problem: Problem, staged: Stages, shapes: Sequence[Shape]) -> Costs:
    algebra, sink = problem.algebra, problem.sink
    ending = [algebra.finish.graph, *([algebra.reduce.step.graph] if algebra.reduce else [])]
    weight = max(4, staged.step.dtypes[0].itemsize, staged.b.dtypes[0].itemsize) // 4
    step = weight * max(1, cost(staged.step))
    finish = weight * (8 + sum(map(cost, ending)) + (sink.weights.shape[1] if isinstance(sink, Weigh) else 0))
    reading = 16 * weight  # An element from memory.
    total = sum(members * (m * n * (k * step + finish) + (m + n) * k * reading) for members, m, n, k in shapes)
    return Costs(step, finish, total, any(node.op == "call" for g in (staged.step, *ending) for node in g.nodes))


def _kept_dtypes(reduce: Fold) -> tuple[np.dtype, ...]:
    """The dtypes in which a reduction's state is kept: float sums are kept in double precision."""
    is_sum = reduce.known == "add" and reduce.merge is not None
    return tuple(np.promote_types(d, F64) if is_sum and d.kind in "fc" else d for d in reduce.step.graph.dtypes)


def _epilogue(problem: Problem, shape: Shape, width: int) -> tuple[str, bool, tuple[np.dtype, ...]]:
    """The epilogue's name, whether lanes run along j, and the dtypes of its arrays.

    An axis that would fill at most half of `width` lanes gives them to the other, if the sink allows.
    """
    sink, reduce, value = problem.sink, problem.algebra.reduce, problem.algebra.finish.graph.dtypes[0]
    if isinstance(sink, Store):
        dtypes, shorter = tuple(out.dtype for out in sink.out), min(shape.m, shape.n)
        if sink.condensed:
            return "Condense", True, dtypes
        if 2 * shorter <= width:
            return "Store", shape.n >= shape.m, dtypes
        down, across = map(abs, sink.out[0].strides[-2:])
        return "Store", across <= down or shorter == 1, dtypes
    if isinstance(sink, Reduce):
        assert reduce is not None
        is_flat = reduce.merge is not None and 2 * shape.m <= width < shape.n
        return "FoldLanes" if is_flat else "FoldRows", is_flat, _kept_dtypes(reduce)
    if isinstance(sink, Weigh):
        return "Weigh", False, (F64, value)
    return type(sink).__name__, True, (value,)


def _converter(operand: Operand, prepare: Graph, hazard: Graph | None, lanes: int) -> Converter | None:
    sources = tuple(array.dtype for array in operand.arrays)
    is_plain = prepare == passing("x", sources) and sources[0].kind != "c"
    if operand.packed is not None or (is_plain and hazard is None):
        return None
    return Converter(sources, None if is_plain else prepare, hazard, lanes)


def _reading(source: np.ndarray, tile: Tile, rows: int, cpu: Cpu, is_large: bool) -> tuple[int, str]:
    """Whether the kernel reads a lane operand that needs no conversion where it lies, and in what way."""
    (across, along), size = source.strides[-2:], source.itemsize
    if across == size and abs(along) * min(source.shape[-1], 256) <= cpu.l1 // 2:  # As compact as a sliver.
        return table.IN_PLACE, "slivers"
    if across == size and is_large and rows <= 3 * tile.rows:  # Used so little that packing would double the work.
        return table.IN_PLACE, "runs"
    if along == size >= 4 and is_large and rows <= tile.rows and tile.lanes in (4, 8, 16, 32, 64):
        return table.TRANSPOSED, "transposed"
    return table.PACK, "slivers"


def choose(problems: Sequence[Problem], cpu: Cpu, chosen: Blocking | None) -> tuple[Problem, Shape, Code]:
    """Gives the largest of the problems, a shape that encloses them all, and the code for them."""
    shapes = [shape_of(problem) for problem in problems]
    problem = problems[max(range(len(shapes)), key=lambda n: shapes[n].m * shapes[n].n)]
    members, ms, ns, ks = zip(*shapes, strict=True)
    shape = Shape(max(1, sum(members)), max(1, *ms), max(1, *ns), max(ks))
    algebra, staged, packed = problem.algebra, stages(problem), problem.b.packed
    shortcut = problem.shortcut if packed is None else None
    step, costs = shortcut.step.graph if shortcut else staged.step, _costs(problem, staged, shapes)
    is_large = costs.total >= SHAPED_WORK

    width = blocks.tile(cpu.isa, step, staged.b.dtypes[0]).lanes if is_large else 0
    epilogue, along_j, out = _epilogue(problem, shape, width)
    sides = [(problem.b, staged.b, shape.n), (problem.a, staged.a, shape.m)]
    (lane, lane_prepare, lanes), (row, row_prepare, rows) = sides if along_j else sides[::-1]
    lane_dtype = lane_prepare.dtypes[0]

    # A reduction's rounding depends on its tile, so only stores are tuned: a profile changes no result.
    is_tunable = chosen is None and epilogue == "Store" and min(shape[1:]) >= profile.LEAST_EXTENT
    wish = (profile.load().get(profile.kind(step)) if is_tunable else chosen) or Blocking()
    tile, unit = blocks.tile(cpu.isa, step, lane_dtype), blocks.vector_lanes(cpu.isa, step, lane_dtype)
    if is_large:
        if epilogue == "Store" and packed is None and not (wish.mr or wish.nr):
            tile = blocks.widen(tile, unit, lanes, rows)
        tile = blocks.fit(tile, unit, lanes, rows)
    width = (wish.nr or tile.lanes) if packed is None else packed.shape[2]
    tile = Tile(wish.mr or tile.rows, width, wish.unroll or tile.unroll)

    hazard = shortcut.hazard.graph if shortcut else None
    converters = (
        _converter(lane, lane_prepare, hazard, tile.lanes),
        _converter(row, row_prepare, hazard, tile.rows),
    )
    access, reading = table.PACK if packed is None else table.PREPACKED, "slivers"
    if packed is None and converters[0] is None and len(problems) == 1:
        access, reading = _reading(lane.arrays[0], tile, rows, cpu, is_large)

    kernel = Kernel(
        step=staged.step,
        step_slot=frame.STEP,
        finish=algebra.finish.graph,
        state=algebra.fold.step.graph.dtypes,
        lane_dtype=lane_dtype,
        row_dtype=row_prepare.dtypes[0],
        lanes_along_j=along_j,
        rows=tile.rows,
        lanes=tile.lanes,
        unroll=tile.unroll,
        vector=unit if tile.lanes in (2 * unit, 4 * unit) and not costs.has_scalar_call else tile.lanes,
        start=tuple(array.dtype for array in problem.start or ()),
        epilogue=epilogue,
        out=out,
        reduce=algebra.reduce.step.graph if algebra.reduce and isinstance(problem.sink, Reduce) else None,
        reading=reading,
    )
    fast_kernel = kernel._replace(step=step, step_slot=frame.SHORTCUT) if shortcut else None
    return problem, shape, Code(kernel, fast_kernel, converters, access, costs, wish)
