"""Cuts a problem into blocks and tasks, and sizes the scratch.

Whatever changes the arithmetic (the parts of a regrouped fold, a reduction's tile) follows from shapes
and `Blocking` alone. Only choices that leave every bit as it is look at strides or the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from hmlp.gkmx import blocks, choice, table
from hmlp.gkmx.blocks import Blocks, ceil_div, even, round_up
from hmlp.gkmx.choice import Code, Workload
from hmlp.gkmx.settings import Blocking
from hmlp.jit.cpu import Cpu
from hmlp.microkernels.frame import OVERRUN
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Problem, Shape

THREAD_WORK = 1 << 20  # Pays for waking one more thread.
STEP_WORK = 1 << 29  # The most between two looks at the stop flag.
MAX_PARTS = 64
PART_LENGTH = 4096  # The least k, and 16 times the least n, that is worth a partial result of its own.
TILES_BYTES = 8 << 20  # Accumulators that wait between passes, for one worker;
ALL_TILES_BYTES = 48 << 20  # and for all of them.


class Scratch(NamedTuple):
    """One worker's scratch, in bytes. It begins with the panel of lanes."""

    rows_at: int
    tiles_at: int
    buffer_at: int
    stage_at: int
    total: int
    buffer: int  # Its length.
    stage: int  # Its length for each source array.


class Schedule(NamedTuple):
    code: Code
    blocks: Blocks
    chunk: int  # Rows that go through every pass before the next ones do.
    grid: tuple[int, int, int]  # Tasks along lanes, rows and depth, for the largest batch member,
    spans: tuple[int, int, int]  # and the extent of each.
    column_parts: int  # Tasks along j, if each leaves a partial result.
    workers: int
    scratch: Scratch
    steps: int  # The size for the progress bar: pairs times k, or the pairs if k is 0.


def depth_parts(problem: Problem) -> int:
    """Into how many parts to cut k, where the output is too small to share among threads."""
    if problem.a.arrays[0].shape[-1] < 4 * PART_LENGTH or problem.algebra.fold.merge is None:
        return 1
    members, m, n, k = problem.shape
    if not 0 < members * m * n <= 1 << 12 or problem.sink.selects:
        return 1
    return ceil_div(k, even(k, max(PART_LENGTH, ceil_div(k, MAX_PARTS))))


def _column_parts(problem: Problem, shape: Shape, work: int, workers: int) -> int:
    """Into how many parts to cut j, where a sink that folds over it has few rows."""
    reduce, rows = problem.algebra.reduce, shape.members * shape.m
    if problem.sink.selects:  # Exact in any number of parts, but each part has to find its own candidates.
        return workers if rows < 128 * workers else 1
    if reduce and not reduce.merge:
        return 1
    return max(1, min(MAX_PARTS, 2048 // rows, work // choice.SHAPED_WORK, 16 * shape.n // PART_LENGTH))


def _blocks(code: Code, cpu: Cpu, lanes: int, rows: int, depth: int, tiles_bytes: int) -> Blocks:
    kernel, costs, requested = code.kernel, code.costs, code.requested
    if kernel.descent:  # One sweep has all the rows.
        return Blocks(round_up(rows, kernel.rows), kernel.lanes, 1)
    mc, nc, kc = blocks.blocks(cpu, kernel, depth)
    if kernel.reading == "runs":  # A few long runs side by side are what a hardware prefetcher follows best.
        nc, kc = 4096, 12
    elif kernel.reading == "transposed":
        kc = 8192
    elif rows <= 3 * kernel.rows:  # The panel is used at once and little, so keep it in L2.
        nc = cpu.l2 // 4 // (kc * kernel.lane_dtype.itemsize)
    if kernel.row_reading == "cached" and blocks.fits_l1(cpu, depth * kernel.lanes * kernel.lane_dtype.itemsize):
        kc = max(kc, depth)  # A sliver that nearly fills L1 costs less than a second pass.
    mc = min(mc, kernel.ending.epilogue.most_rows)
    if costs.has_scalar_call:  # It may take any time, and Ctrl-C waits for a block.
        mc, nc, kc = 8, 1, 16
    mc, kc = even(rows, requested.mc or max(mc, 1), kernel.rows), max(1, min(requested.kc or kc, depth))
    nc = min(nc, STEP_WORK // (mc * (kc * costs.step + costs.finish)))
    if depth > kc:
        nc = min(nc, tiles_bytes // (mc * kernel.pitch) * kernel.lanes)
    return Blocks(mc, even(lanes, requested.nc or max(nc, 1), kernel.lanes), kc)


def _spans(
    extents: Sequence[int],
    most: Sequence[int],
    units: Sequence[int],
    axes: Sequence[int],
    others: int,
    shares: int,
) -> list[int]:
    """A task's lanes and rows. Cuts the given axes until the tasks come in `shares` nearly equal shares."""
    counts = [ceil_div(extent, limit) for extent, limit in zip(extents, most, strict=True)]
    while (tasks := others * math.prod(counts)) < 0.95 * round_up(tasks, shares):
        spans = {axis: extents[axis] / counts[axis] for axis in axes if extents[axis] > units[axis] * counts[axis]}
        if not spans:
            break
        counts[max(spans, key=spans.__getitem__)] += 1  # Square tasks pack the least.
    return [round_up(ceil_div(e, c), unit) for e, c, unit in zip(extents, counts, units, strict=True)]


def _scratch(code: Code, cpu: Cpu, sizes: Blocks, waiting_rows: int) -> Scratch:
    kernel, (mc, nc, kc) = code.kernel, sizes
    buffer = kernel.ending.epilogue.buffer_bytes(kernel, mc, nc)
    converters = [converter for converter in code.converters if converter and converter.prepare]
    slivers = [c.lanes * kc * dtype.itemsize for c in converters for dtype in c.sources]
    stage = round_up(max([cpu.l2 // 8, *slivers]) + OVERRUN, 64)
    regions = (
        (nc if code.lane_access == table.PACK else kernel.lanes) * kc * kernel.lane_dtype.itemsize + OVERRUN,
        (0 if kernel.descent else mc) * kc * kernel.row_dtype.itemsize + OVERRUN,
        waiting_rows * nc // kernel.lanes * kernel.pitch,
        buffer,
        stage * max((len(c.sources) for c in converters), default=0),
    )
    return Scratch._make([*accumulate(round_up(size, 64) for size in regions), buffer, stage])


def _task_spans(work: Workload, code: Code, most: list[int], k_parts: int, workers: int) -> list[int]:
    """A task's lanes and rows: at `most` those, unless the sink or the domain keeps an axis whole."""
    problem, shape, kernel = work.largest, work.shape, code.kernel
    j_axis = 0 if kernel.ending.lanes_along_j else 1
    extents, axes = (shape.n, shape.m) if j_axis == 0 else (shape.m, shape.n), [1, 0]
    if isinstance(problem.domain, Ranges):
        most, axes = list(extents), []
    elif problem.sink.combines_columns:
        parts = _column_parts(problem, shape, code.costs.total, workers) if work.problems == 1 else 1
        most[j_axis], axes = ceil_div(shape.n, parts), [1 - j_axis]
    is_uneven = workers > 1 and kernel.is_restricted
    units, others = (kernel.lanes, kernel.rows), shape.members * k_parts
    return _spans(extents, most, units, axes, others, 4 * workers if is_uneven else workers)


def is_serial(plan: Schedule, chosen: Blocking | None) -> bool:
    """Whether it would be the same for any number of threads."""
    return chosen is None and plan.code.costs.total < 2 * THREAD_WORK


def schedule(problems: Sequence[Problem], cpu: Cpu, threads: int, chosen: Blocking | None, k_parts: int) -> Schedule:
    work = choice.workload(problems)
    shape, code, depth = work.shape, choice.choose(work, cpu, chosen), ceil_div(work.shape.k, k_parts)
    kernel, along_j = code.kernel, code.kernel.ending.lanes_along_j
    workers = threads if chosen else max(1, min(threads, code.costs.total // THREAD_WORK))
    lanes, rows = (shape.n, shape.m) if along_j else (shape.m, shape.n)
    # The blocks of a `Ranges` task set the order of a tally's additions, so they must not follow the threads.
    tiles_bytes = (
        TILES_BYTES // 8 if isinstance(problems[0].domain, Ranges) else min(TILES_BYTES, ALL_TILES_BYTES // workers)
    )
    mc, nc, kc = _blocks(code, cpu, lanes, rows, depth, tiles_bytes)
    chunk = round_up(rows, mc)
    if depth > kc:
        chunk = mc * even(chunk // mc, max(1, tiles_bytes // (mc * nc // kernel.lanes * kernel.pitch)))

    spans = _task_spans(work, code, [nc, chunk], k_parts, workers)
    grid = (ceil_div(lanes, spans[0]), ceil_div(rows, spans[1]), k_parts)
    combines = problems[0].sink.combines_columns
    if along_j or not combines:  # Otherwise the rows are folded, and their blocks affect the rounding.
        mc = even(spans[1], mc, kernel.rows)
        chunk = round_up(min(chunk, spans[1]), mc)
    sizes = Blocks(mc, even(spans[0], nc, kernel.lanes), kc)
    scratch = _scratch(code, cpu, sizes, chunk if depth > kc else 0)
    workers, parts = min(workers, shape.members * math.prod(grid)), grid[not along_j] if combines else 1
    steps = max(work.terms, work.pairs)
    return Schedule(code, sizes, chunk, grid, (spans[0], spans[1], depth), parts, workers, scratch, steps)
