"""Writes a schedule and the strides of its arrays into a table. It then serves every call of that layout."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import Structure, sizeof
from typing import NamedTuple

import numpy as np

from hmlp.gkmx.blocks import ceil_div
from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.table import WORKER_BYTES, Cut, Entry, Job, Side
from hmlp.microkernels.frame import VIEW_BYTES, Slots, View
from hmlp.packing.panels import packer
from hmlp.problem.domains import ALL_PAIRS, Band, Ranges
from hmlp.problem.problem import Opened, Operand, Problem

_CACHE_LINE = 64


class Layout(NamedTuple):
    """A table that lacks only addresses and captured values."""

    words: array
    addresses: list[int]  # The word that receives the address of each of `arrays_of`, problem after problem.
    workers: range  # The offset of each one's record.


def sides(problem: Problem, plan: Schedule) -> tuple[Operand, Operand]:
    """The lane operand and the row operand."""
    return (problem.b, problem.a) if plan.code.kernel.ending.lanes_along_j else (problem.a, problem.b)


def arrays_of(problem: Problem, sink: Opened, plan: Schedule) -> list[np.ndarray]:
    """The arrays whose addresses the table needs: those of the views, then the picks, then the ranges."""
    lane, row = sides(problem, plan)
    lane_arrays = lane.arrays if lane.packed is None else (lane.packed,)
    ranges = problem.domain if type(problem.domain) is Ranges else ()
    return [*(problem.start or ()), *sink.arrays, *lane_arrays, *row.arrays, *lane.picks, *row.picks, *ranges]


def lay_out(plan: Schedule, problems: Sequence[Problem], sinks: Sequence[Opened]) -> Layout:
    job, entries, addresses = _job(plan, problems[0], sinks[0]), bytearray(), []
    job.counter_at = sizeof(Job) + _CACHE_LINE
    job.entries, job.entries_at = len(problems), job.counter_at + _CACHE_LINE
    for problem, sink in zip(problems, sinks, strict=True):
        entry = _entry(plan, problem, job.tasks)
        job.tasks += problem.shape.members * entry.lanes.count * entry.rows.count * entry.depth.count
        addresses += [(job.entries_at + len(entries) + offset) // 8 for offset in _address_offsets(job, plan, problem)]
        entries += bytes(entry) + _views(plan, problem, sink)
    job.entry_bytes, job.grab = len(entries) // len(problems), max(1, min(64, job.tasks // (64 * plan.workers)))
    # A spare line keeps each worker's record off its neighbours' cache lines.
    job.workers_at = job.entries_at + len(entries) + _CACHE_LINE
    job.worker_bytes = WORKER_BYTES + job.views * VIEW_BYTES + _CACHE_LINE
    end = job.workers_at + plan.workers * job.worker_bytes
    table = (bytes(job).ljust(job.entries_at, b"\0") + entries).ljust(end, b"\0")
    return Layout(array("q", table), addresses, range(job.workers_at, end, job.worker_bytes))


def _offset(declaration: type[Structure], field: str) -> int:
    return getattr(declaration, field).offset


def _job(plan: Schedule, problem: Problem, sink: Opened) -> Job:
    code, kernel, scratch, (lane, row) = plan.code, plan.code.kernel, plan.scratch, sides(problem, plan)
    first_view = len(problem.start or ()) + len(sink.arrays)
    lane_staged, row_staged = (bool(converter and converter.prepare) for converter in code.converters)
    job = Job(
        packer=packer().address,
        lane_side=Side(
            first_view=first_view,
            sources=len(lane.arrays),
            sliver_width=kernel.lanes,
            packed_size=kernel.lane_dtype.itemsize,
            is_staged=lane_staged,
            slot=_offset(Slots, "lane_prepare"),
        ),
        row_side=Side(
            first_view=first_view + len(lane.arrays),
            sources=len(row.arrays),
            sliver_width=kernel.rows,
            packed_size=kernel.row_dtype.itemsize,
            panel_at=scratch.rows_at,
            is_staged=row_staged,
            slot=_offset(Slots, "row_prepare"),
        ),
        lanes_along_j=kernel.ending.lanes_along_j,
        lane_access=code.lane_access,
        streams=kernel.reading == "runs" and not kernel.is_restricted,
        tile_pitch=kernel.pitch,
        row_block=plan.blocks.rows,
        lane_block=plan.blocks.lanes,
        depth_block=plan.blocks.depth,
        row_chunk=plan.chunk,
        step_cost=code.costs.step,
        finish_cost=code.costs.finish,
        parts_along_depth=not problem.sink.combines_columns,
        views=first_view + len(lane.arrays) + len(row.arrays),
        batch_axes=len(problem.a.shape) - 2,
        scratch_bytes=scratch.total,
        tiles_at=scratch.tiles_at,
        buffer_at=scratch.buffer_at,
        stage_at=scratch.stage_at,
        stage_bytes=scratch.stage,
    )
    low, high = problem.domain if isinstance(problem.domain, Band) else ALL_PAIRS
    shared = job.shared
    shared.band_low, shared.band_high = (low, high) if job.lanes_along_j else (-high, -low)
    shared.ahead_bytes, shared.buffer_bytes = _ahead_bytes(plan, problem), scratch.buffer
    shared.sink_extent, shared.sink_routine = sink.extent, sink.routine
    return job


def _ahead_bytes(plan: Schedule, problem: Problem) -> int:
    """For a stack of small members: one tile's share of the next member's operand."""
    (members, m, n, k), kernel = problem.shape, plan.code.kernel
    size = max(m * problem.a.arrays[0].itemsize, n * problem.b.arrays[0].itemsize) * k
    if members == 1 or plan.grid != (1, 1, 1) or size > 1 << 16:
        return 0
    tiles = ceil_div(plan.spans[0], kernel.lanes) * ceil_div(plan.spans[1], kernel.rows)
    return _CACHE_LINE * ceil_div(size, _CACHE_LINE * tiles * max(1, ceil_div(k, plan.blocks.depth)))


def _entry(plan: Schedule, problem: Problem, first_task: int) -> Entry:
    (_, m, n, k), along_j = problem.shape, plan.code.kernel.ending.lanes_along_j
    extents = (n, m, k) if along_j else (m, n, k)
    lanes, rows, depth = (Cut(e, s, max(1, ceil_div(e, max(s, 1)))) for e, s in zip(extents, plan.spans, strict=True))
    if isinstance(problem.domain, Ranges):
        blocks = len(problem.domain.row_edges) - 1
        lanes.count, rows.count = (1, blocks) if along_j else (blocks, 1)
    return Entry(first_task, problem.first_batch, lanes, rows, depth)


def _address_offsets(job: Job, plan: Schedule, problem: Problem) -> list[int]:
    """Where, from the start of its entry, the address of each of `arrays_of` goes."""
    views = [sizeof(Entry) + number * VIEW_BYTES for number in range(job.views)]
    offsets = [view + _offset(View, "address") for view in views]
    for side, operand in zip((job.lane_side, job.row_side), sides(problem, plan), strict=True):
        offsets += [views[side.first_view + source] + _offset(View, "picks") for source in range(len(operand.picks))]
    if isinstance(problem.domain, Ranges):
        offsets += [_offset(Entry, field) for field in Ranges._fields]
    return offsets


def _views(plan: Schedule, problem: Problem, sink: Opened) -> bytes:
    """The problem's views, and then its batch axes."""
    batch, (lane, row) = problem.a.shape[:-2], sides(problem, plan)
    results = [*(problem.start or ()), *sink.arrays]
    if plan.code.kernel.ending.lanes_along_j:
        results = [result.mT for result in results]
    arrays = [*results, *lane.arrays, *row.arrays]
    views = [
        View(across=x.strides[-2], along=x.strides[-1], part_stride=x.strides[0] * (x.ndim > len(batch) + 2))
        for x in arrays
    ]
    for view, x in zip(views, arrays, strict=True):
        view.item_size = x.itemsize
    if lane.packed is not None:  # Sliver s begins where lane s * lanes would.
        (sliver, along, _), lanes = lane.packed.strides, lane.packed.shape[2]
        views[len(results)].across, views[len(results)].along = sliver // lanes, along
    axes = [[length, *(x.strides[-3 - axis] for x in arrays)] for axis, length in enumerate(reversed(batch))]
    return b"".join(map(bytes, views)) + np.array(axes, np.int64).tobytes()
