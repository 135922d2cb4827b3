"""Decides how a problem runs: which axis takes the lanes, the kernels, the blocks and the threads.

Whatever changes the arithmetic (the parts of a regrouped fold, a reduction's tile) follows from shapes
and `Blocking` alone. Only choices that leave every bit as it is look at strides or the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hmlp.gkmx import blocks, table
from hmlp.gkmx.blocks import Blocks, Tile, ceil_div, even, round_up
from hmlp.gkmx.options import Blocking
from hmlp.gkmx.problem import Nearest, Operand, Problem, Reduce, Store, Weigh, Within
from hmlp.gkmx.stages import passing, stages
from hmlp.microkernels import frame
from hmlp.microkernels.convert import Converter
from hmlp.microkernels.cpu import Cpu
from hmlp.microkernels.ir import F64
from hmlp.microkernels.lower import cost
from hmlp.microkernels.sweep import Kernel
from hmlp.ops.graph import Fold, Graph

# Work is counted in lanes of float32 instructions; a core does some 4e10 a second.
THREAD_WORK = 1 << 20  # Pays for waking one more thread.
SHAPED_WORK = 1 << 22  # Pays for compiling a kernel that fits a thin problem.
STEP_WORK = 1 << 29  # The most between two looks at the stop flag.
MAX_PARTS = 64
PART_LENGTH = 4096  # The least k, and 16 times the least n, that is worth a partial result of its own.
TILES_BYTES = 8 << 20  # Accumulators that wait between passes, for one worker;
ALL_TILES_BYTES = 48 << 20  # and for all of them.


class Shape(NamedTuple):
    count: int  # type: ignore[assignment]  # Batch members.
    m: int
    n: int
    k: int


def shape_of(problem: Problem) -> Shape:
    *batch, m, k = problem.a.arrays[0].shape
    return Shape(math.prod(batch), m, problem.b.arrays[0].shape[-2], k)


def depth_parts(problem: Problem) -> int:
    """Into how many parts to cut k, where the output is too small to share among threads."""
    count, m, n, k = shape_of(problem)
    if k < 4 * PART_LENGTH or count * m * n > 1 << 12 or problem.algebra.fold.merge is None:
        return 1
    if isinstance(
        problem.sink, Nearest | Within
    ):  # A query's distances must not depend on the other queries.
        return 1
    return ceil_div(k, even(k, max(PART_LENGTH, ceil_div(k, MAX_PARTS))))


def kept_dtypes(reduce: Fold) -> tuple[np.dtype, ...]:
    """The dtypes in which a reduction's state is kept: float sums are kept in double precision."""
    dtypes = reduce.step.graph.dtypes
    is_sum = reduce.known == "add" and reduce.merge is not None
    return tuple(np.promote_types(d, F64) if is_sum and d.kind in "fc" else d for d in dtypes)


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel
    fast_kernel: Kernel | None
    converters: tuple[Converter | None, Converter | None]  # For the lane operand and the row operand.
    lane_access: int
    blocks: Blocks
    chunk: int
    grid: tuple[int, int, int]  # Tasks along lanes, rows and depth, for the largest batch member,
    spans: tuple[int, int, int]  # and the extent of each.
    parts: int  # Partial results that are merged afterwards,
    parts_axis: int  # and the axis of the grid that they lie along.
    workers: int
    step_cost: int
    finish_cost: int
    has_scalar_call: bool
    hit_room: int
    stage_bytes: int
    scratch: tuple[
        int, ...
    ]  # Where rows, tiles, the buffer and the stage begin, and the total, for one worker.


def _epilogue(
    problem: Problem, shape: Shape, width: int, is_shaped: bool
) -> tuple[str, bool, tuple[np.dtype, ...]]:
    """The epilogue's name, whether lanes run along j, and the dtypes of its arrays."""
    sink, reduce, value = problem.sink, problem.algebra.reduce, problem.algebra.finish.graph.dtypes[0]
    if isinstance(sink, Store):
        dtypes = tuple(out.dtype for out in sink.out)
        if sink.condensed:
            return "Condense", True, dtypes
        if is_shaped and 2 * min(shape.m, shape.n) <= width:
            return "Store", shape.n >= shape.m, dtypes
        down, across = map(abs, sink.out[0].strides[-2:])
        return "Store", across <= down or min(shape.m, shape.n) == 1, dtypes
    if isinstance(sink, Reduce):
        assert reduce is not None
        is_flat = is_shaped and reduce.merge is not None and 2 * shape.m <= width < shape.n
        return "FoldLanes" if is_flat else "FoldRows", is_flat, kept_dtypes(reduce)
    if isinstance(sink, Weigh):
        return "Weigh", False, (F64, value)
    return type(sink).__name__, True, (value,)


def _converter(operand: Operand, prepare: Graph, hazard: Graph | None, lanes: int) -> Converter | None:
    sources = tuple(array.dtype for array in operand.arrays)
    is_plain = hazard is None and prepare == passing("x", sources) and sources[0].kind != "c"
    return None if is_plain or operand.packed is not None else Converter(sources, prepare, hazard, lanes)


def _column_parts(problem: Problem, shape: Shape, work: int, workers: int) -> int:
    """Into how many parts to cut j, where a sink that folds over it has few rows."""
    sink, reduce, rows = problem.sink, problem.algebra.reduce, shape.count * shape.m
    if isinstance(sink, Nearest):  # Exact in any number of parts, but each part has to fill its own heaps.
        return workers if rows < 128 * workers else 1
    if isinstance(sink, Weigh) or (isinstance(sink, Reduce) and reduce and reduce.merge):
        return max(1, min(MAX_PARTS, 2048 // rows, work // SHAPED_WORK, 16 * shape.n // PART_LENGTH))
    return 1


def _grid(
    extents: Sequence[int],
    most: Sequence[int],
    units: Sequence[int],
    free: Sequence[bool],
    others: int,
    workers: int,
) -> list[int]:
    """The spans of a task along lanes and rows: as square as may be, and in a number that workers share evenly."""
    counts = [ceil_div(extent, limit) for extent, limit in zip(extents, most, strict=True)]
    while workers > 1:
        tasks, spans = others * math.prod(counts), [e / c for e, c in zip(extents, counts, strict=True)]
        axes = [axis for axis in (1, 0) if free[axis] and spans[axis] > units[axis]]
        if not axes or tasks >= 0.95 * round_up(tasks, workers):
            break
        counts[max(axes, key=spans.__getitem__)] += 1
    return [round_up(ceil_div(e, c), unit) for e, c, unit in zip(extents, counts, units, strict=True)]


def schedule(
    problems: Sequence[Problem], cpu: Cpu, threads: int, chosen: Blocking | None, k_parts: int
) -> Schedule:
    shapes = [shape_of(problem) for problem in problems]
    problem = problems[max(range(len(shapes)), key=lambda n: shapes[n].m * shapes[n].n)]
    counts, *extents = zip(*shapes, strict=True)
    m, n, k = map(max, extents)
    shape = Shape(max(1, sum(counts)), max(1, m), max(1, n), k)
    algebra, staged, wish = problem.algebra, stages(problem), chosen or Blocking()
    shortcut = problem.shortcut if problem.b.packed is None else None
    main_step = shortcut.step.graph if shortcut else staged.step
    reduce = algebra.reduce.step.graph if algebra.reduce and isinstance(problem.sink, Reduce) else None

    weight = max(1, max(dtype.itemsize for dtype in (*staged.step.dtypes[:1], *staged.b.dtypes)) // 4)
    step_cost = weight * max(1, cost(staged.step))
    finish_cost = weight * (8 + cost(algebra.finish.graph) + (cost(reduce) if reduce else 0))
    if isinstance(problem.sink, Weigh):
        finish_cost += weight * problem.sink.weights.shape[1]
    work = sum(
        c * (m * n * (k * step_cost + finish_cost) + 16 * weight * (m + n) * k) for c, m, n, k in shapes
    )
    workers = threads if chosen else max(1, min(threads, work // THREAD_WORK))
    is_shaped = work >= SHAPED_WORK

    usual = blocks.tile(cpu.isa, main_step, staged.b.dtypes[0])
    epilogue, along_j, out = _epilogue(problem, shape, usual.lanes, is_shaped)
    lanes, rows = (shape.n, shape.m) if along_j else (shape.m, shape.n)
    operands, prepares = (problem.b, problem.a), (staged.b, staged.a)
    if not along_j:
        operands, prepares = operands[::-1], prepares[::-1]
    lane_dtype, row_dtype = (prepare.dtypes[0] for prepare in prepares)

    tile, unit = (
        blocks.tile(cpu.isa, main_step, lane_dtype),
        blocks.vector_lanes(cpu.isa, main_step, lane_dtype),
    )
    if is_shaped:
        tile = blocks.fit(tile, unit, lanes, rows)
    tile = Tile(wish.mr or tile.rows, wish.nr or tile.lanes, wish.unroll or tile.unroll)
    if problem.b.packed is not None:
        tile = tile._replace(lanes=problem.b.packed.shape[2])
    hazard = shortcut and shortcut.hazard.graph
    converters = (
        _converter(operands[0], prepares[0], hazard, tile.lanes),
        _converter(operands[1], prepares[1], hazard, tile.rows),
    )

    depth = ceil_div(shape.k, k_parts)
    mc, nc, kc = blocks.blocks(cpu, tile, lane_dtype.itemsize, row_dtype.itemsize, depth)
    access, reading, source = table.PACK, "slivers", operands[0].arrays[0]
    is_thin = rows <= 3 * tile.rows  # Each lane element is used a few times, so reading it is the work.
    if problem.b.packed is not None:
        access = table.PREPACKED
    elif len(problems) == 1 and converters[0] is None and source.strides[-2] == source.itemsize:
        is_compact = abs(source.strides[-1]) * kc <= cpu.l1 // 2
        if is_compact or is_thin:
            access = table.IN_PLACE
            if not is_compact:  # Read a few long runs side by side, as the hardware prefetcher likes.
                reading, nc, kc = "runs", 4096, 12
    elif (
        len(problems) == 1
        and converters[0] is None
        and source.strides[-1] == source.itemsize
        and is_shaped
        and rows <= tile.rows
        and tile.lanes in (4, 8, 16, 32, 64)
        and source.itemsize >= 4
    ):
        access, reading, kc = table.TRANSPOSED, "transposed", 8192
    elif is_thin:
        nc = cpu.l2 // 4 // (kc * lane_dtype.itemsize)
    graphs = (staged.step, algebra.finish.graph, reduce or staged.step)
    if has_scalar_call := any(node.op == "call" for graph in graphs for node in graph.nodes):
        mc, nc, kc = 8, 1, 16  # A scalar call may take any time.
    nc = min(nc, STEP_WORK // (mc * (kc * step_cost + finish_cost)))
    if isinstance(problem.sink, Within):
        mc = min(mc, 96)
    mc, kc = even(rows, wish.mc or max(mc, 1), tile.rows), max(1, min(wish.kc or kc, depth))
    nc, pitch = (
        even(lanes, wish.nc or max(nc, 1), tile.lanes),
        tile.lanes * sum(d.itemsize for d in staged.step.dtypes),
    )
    block_tiles = mc * nc // tile.lanes * pitch
    chunk = round_up(rows, mc)
    if depth > kc:
        chunk = mc * even(chunk // mc, max(1, min(TILES_BYTES, ALL_TILES_BYTES // workers) // block_tiles))

    folds_j, j_axis = not isinstance(problem.sink, Store | Within), 0 if along_j else 1
    most, free, units = [nc, chunk if depth > kc else rows], [True, True], (tile.lanes, tile.rows)
    if folds_j:
        parts = _column_parts(problem, shape, work, workers) if len(problems) == 1 else 1
        most[j_axis], free[j_axis] = ceil_div(shape.n, parts), False
    if epilogue == "Nearest":
        most[1] = rows
    spread = workers * (
        4 if isinstance(problem.sink, Store) and (problem.sink.band or problem.sink.condensed) else 1
    )
    spans = _grid((lanes, rows), most, units, free, shape.count * k_parts, spread if workers > 1 else 1)
    grid = (ceil_div(lanes, spans[0]), ceil_div(rows, spans[1]), k_parts)
    nc = even(spans[0], nc, tile.lanes)
    if not folds_j:
        mc = even(spans[1], mc, tile.rows)
        chunk = round_up(min(chunk, spans[1]), mc)

    buffer = {
        "Weigh": mc * tile.lanes * out[-1].itemsize,
        "Nearest": mc * tile.lanes * frame.HIT_BYTES,
        "Within": 2 * mc * nc * frame.HIT_BYTES,
    }.get(epilogue, 0)
    stored = [(c.lanes * kc * dtype.itemsize, len(c.sources)) for c in converters if c for dtype in c.sources]
    stage = round_up(max(cpu.l2 // 8, *(size for size, _ in stored)) + frame.OVERRUN, 64) if stored else 0
    sizes = (
        (nc if access == table.PACK else tile.lanes) * kc * lane_dtype.itemsize + frame.OVERRUN,
        mc * kc * row_dtype.itemsize + frame.OVERRUN,
        chunk * nc // tile.lanes * pitch if depth > kc else 0,
        buffer,
        stage * max((count for _, count in stored), default=0),
    )
    kernel = Kernel(
        staged.step, frame.STEP, algebra.finish.graph, algebra.fold.step.graph.dtypes, lane_dtype, row_dtype,
        along_j, *tile, unit if tile.lanes in (2 * unit, 4 * unit) and not has_scalar_call else tile.lanes, tuple(array.dtype for array in problem.start or ()), epilogue, out, reduce, reading,
    )  # fmt: skip
    return Schedule(
        kernel=kernel,
        fast_kernel=kernel._replace(step=main_step, step_slot=frame.SHORTCUT) if shortcut else None,
        converters=converters,
        lane_access=access,
        blocks=Blocks(mc, nc, kc),
        chunk=chunk,
        grid=grid,
        spans=(spans[0], spans[1], depth),
        parts=grid[j_axis] if folds_j else k_parts,
        parts_axis=j_axis if folds_j else 2,
        workers=min(workers, shape.count * math.prod(grid)),
        step_cost=step_cost,
        finish_cost=finish_cost,
        has_scalar_call=has_scalar_call,
        hit_room=mc * nc,
        stage_bytes=stage,
        scratch=tuple(accumulate(round_up(size, 64) for size in sizes)),
    )
