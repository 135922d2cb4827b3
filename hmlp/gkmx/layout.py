"""Writes a schedule and the strides of its arrays into a table. It then serves every call of that layout."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import sizeof
from typing import Any, NamedTuple

import numpy as np

from hmlp.gkmx.blocks import ceil_div
from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.table import WORKER_BYTES, Entry, Job, Side
from hmlp.jit.records import offset
from hmlp.microkernels.descent import root_of
from hmlp.microkernels.frame import VIEW_BYTES, Slots, View
from hmlp.packing.panels import packer
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Members, Opened, Operand, Problem, shapes_of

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
    if problem.members:  # Its table has theirs from the start.
        return []
    lane, row = sides(problem, plan)
    ranges: tuple[np.ndarray, ...] = problem.domain[:3] if type(problem.domain) is Ranges else ()
    ranges += (problem.descent.walked,) if problem.descent else ()
    return [*(problem.start or ()), *sink.arrays, *lane.arrays, *row.arrays, *lane.picks, *row.picks, *ranges]


def lay_out(plan: Schedule, problems: Sequence[Problem], sinks: Sequence[Opened]) -> Layout:
    job = _job(plan, problems[0], sinks[0])
    fields = [("entry", Entry), ("views", View, (job.views,)), ("axes", np.int64, (job.batch_axes, 1 + job.views))]
    shapes = shapes_of(problems)
    entries = np.zeros(len(shapes), fields)
    job.tasks = _fill_entries(entries["entry"], shapes, plan, problems)
    if members := problems[0].members:
        _fill_places(entries["views"], plan, problems[0], members, sinks[0])
    else:
        _fill_views(entries["views"], entries["axes"], plan, problems, sinks)
    job.grab = max(1, min(64, job.tasks // (64 * plan.workers)))
    # Spare lines keep the counter and each worker's record off their neighbours' cache lines.
    job.counter_at = sizeof(Job) + _CACHE_LINE
    job.entries, job.entries_at, job.entry_bytes = len(entries), job.counter_at + _CACHE_LINE, entries.itemsize
    job.workers_at = job.entries_at + entries.nbytes + _CACHE_LINE
    job.worker_bytes = WORKER_BYTES + job.views * VIEW_BYTES + _CACHE_LINE
    job.shared.init = end = job.workers_at + plan.workers * job.worker_bytes
    table = (bytes(job).ljust(job.entries_at, b"\0") + entries.tobytes()).ljust(end, b"\0")
    starts = job.entries_at + job.entry_bytes * np.arange(0 if members else len(entries))
    offsets = starts[:, None] + _address_offsets(job, plan, problems[0])
    return Layout(array("q", table), (offsets.ravel() // 8).tolist(), range(job.workers_at, end, job.worker_bytes))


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
            slot=offset(Slots, "lane_prepare"),
        ),
        row_side=Side(
            first_view=first_view + len(lane.arrays),
            sources=len(row.arrays),
            sliver_width=kernel.rows,
            packed_size=kernel.row_dtype.itemsize,
            panel_at=scratch.rows_at,
            is_staged=row_staged,
            slot=offset(Slots, "row_prepare"),
        ),
        lanes_along_j=kernel.ending.lanes_along_j,
        lane_access=code.lane_access,
        packs_rows=kernel.row_reading == "slivers",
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
    low, high = problem.domain.band
    shared = job.shared
    shared.band_low, shared.band_high = (low, high) if job.lanes_along_j else (-high, -low)
    shared.ahead_bytes, shared.buffer_bytes = _ahead_bytes(plan, problem), scratch.buffer
    shared.sink_extent, shared.sink_routine = sink.extent, sink.routine
    if problem.descent:
        shared.root = root_of(problem.shape.n, problem.descent.leaf)
    return job


def _ahead_bytes(plan: Schedule, problem: Problem) -> int:
    """For a stack of small members: one tile's share of the next member's operand."""
    (members, m, n, k), kernel = problem.shape, plan.code.kernel
    size = max(m * problem.a.arrays[0].itemsize, n * problem.b.arrays[0].itemsize) * k
    if members == 1 or plan.grid != (1, 1, 1) or size > 1 << 16:
        return 0
    tiles = ceil_div(plan.spans[0], kernel.lanes) * ceil_div(plan.spans[1], kernel.rows)
    return _CACHE_LINE * ceil_div(size, _CACHE_LINE * tiles * max(1, ceil_div(k, plan.blocks.depth)))


def _fill_entries(entries: np.ndarray, shapes: np.ndarray, plan: Schedule, problems: Sequence[Problem]) -> int:
    """Cuts each problem into tasks, and gives their number."""
    tasks, m, n, k = shapes.T.copy()
    i, j = ("rows", "lanes") if plan.code.kernel.ending.lanes_along_j else ("lanes", "rows")
    entries[i]["extent"], entries[j]["extent"], entries["depth"]["extent"] = m, n, k
    for axis, span in zip(("lanes", "rows", "depth"), plan.spans, strict=True):
        entries[axis]["span"], entries[axis]["count"] = span, np.maximum(1, -(-entries[axis]["extent"] // max(span, 1)))
    if isinstance(domain := problems[0].domain, Ranges):
        entries[i]["count"], entries[j]["count"] = len(domain.row_edges) - 1, 1
    tasks *= entries["lanes"]["count"] * entries["rows"]["count"] * entries["depth"]["count"]
    entries["first_task"] = tasks.cumsum() - tasks
    entries["first_batch"] = np.arange(len(shapes)) if problems[0].members else [each.first_batch for each in problems]
    return int(tasks.sum())


def _address_offsets(job: Job, plan: Schedule, problem: Problem) -> list[int]:
    """Where, from the start of its entry, the address of each of `arrays_of` goes."""
    views = [sizeof(Entry) + number * VIEW_BYTES for number in range(job.views)]
    offsets = [view + offset(View, "address") for view in views]
    for side, operand in zip((job.lane_side, job.row_side), sides(problem, plan), strict=True):
        offsets += [views[side.first_view + source] + offset(View, "picks") for source in range(len(operand.picks))]
    if isinstance(problem.domain, Ranges):
        offsets += [offset(Entry, field) for field in Ranges._fields[:3]]
    if problem.descent:
        offsets.append(offset(Entry, "walked"))
    return offsets


def _fill_views(
    views: np.ndarray, axes: np.ndarray, plan: Schedule, problems: Sequence[Problem], sinks: Sequence[Opened]
) -> None:
    batch = problems[0].a.shape[:-2]
    results = len(problems[0].start or ()) + len(sinks[0].arrays)
    listed = [arrays_of(problem, sink, plan) for problem, sink in zip(problems, sinks, strict=True)]
    axes[:, :, 0] = batch[::-1]
    for number, (view, arrays) in enumerate(zip(views.T, zip(*listed, strict=True), strict=False)):
        *outer, across, along = np.array([each.strides for each in arrays], np.int64).T
        if number < results and plan.code.kernel.ending.lanes_along_j:
            across, along = along, across
        view["across"], view["along"], view["item_size"] = across, along, arrays[0].itemsize
        if len(outer) > len(batch):
            view["part_stride"] = outer.pop(0)
        for axis, strides in enumerate(reversed(outer)):
            axes[:, axis, 1 + number] = strides


def _fill_places(views: np.ndarray, plan: Schedule, problem: Problem, members: Members, sink: Opened) -> None:
    """As `_fill_views`, with the addresses, for a problem that has `members`."""
    along_j, heights = plan.code.kernel.ending.lanes_along_j, members.shapes[:, 0]
    results: list[Any] = [places.T for places in members.out] or [
        (state.ctypes.data + (heights.cumsum() - heights) * state.strides[-2], *state.strides[-2:])
        for state in sink.arrays
    ]
    if problem.start and members.start is not None:
        results.insert(0, members.start.T)
    places: list[Any] = [(address, *(strides[::-1] if along_j else strides)) for address, *strides in results]
    places += [members.b.T, members.a.T] if along_j else [members.a.T, members.b.T]
    arrays = [*(problem.start or ()), *sink.arrays, *(side.arrays[0] for side in sides(problem, plan))]
    for view, place, each in zip(views.T, places, arrays, strict=True):
        (view["address"], view["across"], view["along"]), view["item_size"] = place, each.itemsize
