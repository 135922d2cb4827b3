"""The one loop nest. It works on addresses, and knows nothing of ops, dtypes or sinks.

A task is a rectangle of lanes and rows, or one for each of a block's ranges of columns, over a span of depth in
one batch member. Tasks write disjoint outputs, and workers take them from a shared counter. Within a rectangle,
in BLIS's names::

    6  jc  lanes by NC, then rows by chunks
    5  pc  depth by KC          pack a KC x NC panel of the lane operand
    4  ic  rows by MC           pack an MC x KC block of the row operand
    3  jr  lanes by NR          the macro-kernel, `_sweep_block`
    2  ir  rows by MR           generated: microkernels/tile.py
    1  p   depth                generated: the micro-kernel

Loops 6 to 4 share one counter, the step. A worker can therefore return to Python after any step, so that
Ctrl-C is seen, and resume with its packed blocks intact.
"""

from __future__ import annotations

from ctypes import sizeof
from functools import cache
from typing import Any

from hmlp.gkmx import table
from hmlp.gkmx.launch import Routine
from hmlp.gkmx.table import ENTRY_BYTES, SPAN_BYTES, WORKER_BYTES, entry_at, job_at, span_at, view_at, worker_at
from hmlp.jit import raw
from hmlp.jit.compiled import internal
from hmlp.microkernels.frame import OVERRUN, VIEW_BYTES, Slots

_STEP_OVERHEAD = 4096  # What the bookkeeping of one step costs, in the units of `Job.step_cost`.
_ELEMENT_OVERHEAD = 64  # In a thin block the time goes to reading operands and to latency, not to arithmetic.
_SLOTS = sizeof(Slots) // 8


@internal
def _blocks(length: int, size: int) -> int:
    return max(1, (length + size - 1) // size)


@internal
def _view(worker: Any, number: int) -> Any:
    return view_at(worker.frame.views + number * VIEW_BYTES)


@internal
def _take_span(cut: Any, task: int, span: Any) -> tuple[int, int]:
    """Splits the task's index along this axis off its number. Gives that and the rest, and sets the span."""
    index = task % cut.count
    span.begin, span.end = index * cut.span, min((index + 1) * cut.span, cut.extent)
    return index, task // cut.count


@internal
def _open_task(job: Any, worker: Any, task: int) -> None:
    """Finds the task's problem, its place in the grid, and the arrays as seen from there."""
    entries, low, high = raw.address_of(job) + job.entries_at, 0, job.entries
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if entry_at(entries + middle * job.entry_bytes).first_task <= task else (low, middle)
    entry = entry_at(entries + low * job.entry_bytes)
    lane_index, rest = _take_span(entry.lanes, task - entry.first_task, worker.lanes)
    row_index, rest = _take_span(entry.rows, rest, worker.rows)
    depth_index, rest = _take_span(entry.depth, rest, worker.depth)
    i_index, j_index = (row_index, lane_index) if job.lanes_along_j else (lane_index, row_index)
    worker.frame.batch, worker.frame.block = entry.first_batch + rest, i_index
    _place_views(
        job, worker, raw.address_of(entry) + ENTRY_BYTES, depth_index if job.parts_along_depth else j_index, rest
    )
    worker.packed_lanes.block = worker.packed_rows.block = -1
    worker.steps.begin, worker.steps.end = 0, entry.row_edges == 0
    worker.walked = entry.walked + 8 * i_index if entry.walked else 0
    if entry.row_edges:
        block, ranges = span_at(entry.row_edges + 8 * i_index), span_at(entry.range_edges + 8 * i_index)
        i_span = worker.rows if job.lanes_along_j else worker.lanes
        i_span.begin, i_span.end = block.begin, block.end
        worker.ranges.begin = entry.columns + ranges.begin * SPAN_BYTES
        worker.ranges.end = entry.columns + ranges.end * SPAN_BYTES


@internal
def _place_views(job: Any, worker: Any, views: int, part: int, member: int) -> None:
    """Gives the worker an entry's views, moved to one partial result of one batch member."""
    frame, axes = worker.frame, views + job.views * VIEW_BYTES
    for word in range(job.views * VIEW_BYTES // 8):
        raw.words(frame.views)[word] = raw.words(views)[word]
    for number in range(job.views):
        _view(worker, number).address += part * _view(worker, number).part_stride
    for axis in range(job.batch_axes):
        length_at = axes + 8 * axis * (1 + job.views)
        length, strides = raw.words(length_at)[0], raw.words(length_at + 8)
        index, member = member % length, member // length
        for number in range(job.views):
            _view(worker, number).address += index * strides[number]
    if job.shared.ahead_bytes:  # The next member's operands.
        strides, lanes, rows = raw.words(axes + 8), job.lane_side.first_view, job.row_side.first_view
        frame.lane_ahead = _view(worker, lanes).address + strides[lanes]
        frame.row_ahead = _view(worker, rows).address + strides[rows]


@internal
def _open_range(job: Any, worker: Any) -> None:
    columns, j_span = span_at(worker.ranges.begin), worker.lanes if job.lanes_along_j else worker.rows
    j_span.begin, j_span.end = columns.begin, columns.end
    worker.ranges.begin += SPAN_BYTES
    worker.steps.begin, worker.steps.end = 0, 1  # `_step` works out how many there are.


@internal
def _pack(job: Any, worker: Any, side: Any, packed: Any, first: int, width: int) -> None:
    """Packs `width` lanes or rows for the current pass, converting them if need be."""
    frame, lanes, depth, group = worker.frame, side.sliver_width, worker.frame.depth, width
    stage, gap = worker.scratch + job.stage_at, job.stage_bytes
    if side.is_staged:  # A few slivers at a time, so that they are converted while still in cache.
        size = 1
        for source in range(side.sources):
            size = max(size, _view(worker, side.first_view + source).item_size)
        group = (gap - OVERRUN) // (lanes * depth * size) * lanes
    for line in range(first, first + width, group):
        count = min(group, first + width - line)
        target = worker.scratch + side.panel_at + (line - first) * depth * side.packed_size
        for source in range(side.sources):
            view = _view(worker, side.first_view + source)
            origin = view.address + frame.first_p * view.along + (0 if view.picks else line * view.across)
            into, picks = stage + source * gap if side.is_staged else target, view.picks + 8 * line if view.picks else 0
            raw.call(job.packer, (into, origin, view.across, view.along, count, depth, lanes, view.item_size, picks))
        if side.converter:
            records = raw.address_of(frame), raw.address_of(job.shared), raw.address_of(packed) + table.HAZARD_AT
            raw.call(side.converter, records + (side.slot, target, stage, gap, line, count, depth))


@internal
def _sweep_block(job: Any, worker: Any, lane: int, lanes: int, row: int, rows: int, tiles: int) -> None:
    """The macro-kernel: sweeps each sliver of lanes down the rows of the block that meet the band."""
    frame, mr, nr = worker.frame, job.row_side.sliver_width, job.lane_side.sliver_width
    source, lane_size = _view(worker, job.lane_side.first_view), job.lane_side.packed_size
    is_safe = job.fast_sweep != 0 and worker.packed_lanes.is_hazardous + worker.packed_rows.is_hazardous == 0
    sweep, access = job.fast_sweep if is_safe else job.sweep, job.lane_access
    frame.tiles_gap = job.row_block * job.tile_pitch
    is_middle = frame.is_first_pass + frame.is_last_pass == 0
    streamed = max(0, lanes // nr - 1) if job.streams and is_middle else 0
    for turn in range(_blocks(lanes, nr) - streamed):  # Loop 3 of 6.
        sliver, frame.more_slivers = (turn + streamed, 0) if turn else (0, streamed)
        first, live = lane + sliver * nr, min(nr, lanes - sliver * nr)
        skipped = max(0, first - job.shared.band_high - row) // mr * mr
        count = min(rows, first + live - job.shared.band_low - row) - skipped
        if count <= 0:
            continue
        if access == table.PACK or (access == table.IN_PLACE and live < nr):
            offset = sliver * nr * frame.depth * lane_size if access == table.PACK else 0
            frame.lane_sliver, frame.lane_step = worker.scratch + job.lane_side.panel_at + offset, nr * lane_size
        else:
            frame.lane_sliver = source.address + first * source.across + frame.first_p * source.along
            frame.lane_step = source.across if access == table.TRANSPOSED else source.along
        frame.row_slivers = worker.scratch + job.row_side.panel_at + skipped * frame.depth * job.row_side.packed_size
        frame.tiles = tiles + sliver * frame.tiles_gap + skipped * job.tile_pitch
        frame.first_lane, frame.lanes, frame.first_row, frame.rows = first, live, row + skipped, count
        raw.call(sweep, (raw.address_of(frame), raw.address_of(job.shared)))


@internal
def _step(job: Any, worker: Any) -> int:
    """Runs one turn of loops 6, 5 and 4, and gives its cost."""
    frame, mc, nc, kc, nr = worker.frame, job.row_block, job.lane_block, job.depth_block, job.lane_side.sliver_width
    all_rows, all_depth = worker.rows.end - worker.rows.begin, worker.depth.end - worker.depth.begin
    chunk = min(job.row_chunk, _blocks(all_rows, mc) * mc)
    blocks, chunks, passes = chunk // mc, _blocks(all_rows, chunk), _blocks(all_depth, kc)
    worker.steps.end = _blocks(worker.lanes.end - worker.lanes.begin, nc) * chunks * passes * blocks
    ic, rest = worker.steps.begin % blocks, worker.steps.begin // blocks  # Loop 4 of 6.
    pc, rest = rest % passes, rest // passes  # Loop 5 of 6.
    jc, row = rest // chunks, worker.rows.begin + rest % chunks * chunk + ic * mc  # Loop 6 of 6.
    lane = worker.lanes.begin + jc * nc
    lanes, rows, depth = min(nc, worker.lanes.end - lane), min(mc, worker.rows.end - row), min(kc, all_depth - pc * kc)
    worker.done += lanes * max(rows, 0) * max(depth, 1)
    meets_band = lane + lanes - 1 - row >= job.shared.band_low and lane - (row + rows - 1) <= job.shared.band_high
    if min(lanes, rows) <= 0 or not meets_band:
        return _STEP_OVERHEAD

    frame.first_p, frame.depth = worker.depth.begin + pc * kc, depth
    frame.is_first_pass, frame.is_last_pass = pc == 0, pc == passes - 1
    # Of lanes that are read where they lie, at most a ragged last sliver is packed.
    packed = lanes if job.lane_access == table.PACK else lanes % nr if job.lane_access == table.IN_PLACE else 0
    if _is_new(worker.packed_lanes, lane * passes + pc) and depth * packed:
        _pack(job, worker, job.lane_side, worker.packed_lanes, lane + lanes - packed, packed)
    if _is_new(worker.packed_rows, row * passes + pc) and depth * job.packs_rows:
        _pack(job, worker, job.row_side, worker.packed_rows, row, rows)
    tiles = worker.scratch + job.tiles_at + (ic * mc * _blocks(nc, nr) * job.tile_pitch if passes > 1 else 0)
    _sweep_block(job, worker, lane, lanes, row, rows, tiles)
    if worker.walked:  # The sweeps were descents, which took only some of the rows.
        rows, frame.walked = frame.walked, 0
        raw.words(worker.walked)[0] += rows
    elements = max(lanes, nr) * max(rows, job.row_side.sliver_width) + _ELEMENT_OVERHEAD * (lanes + rows)
    return _STEP_OVERHEAD + elements * (depth * job.step_cost + (pc == passes - 1) * job.finish_cost)


@internal
def _is_new(packed: Any, block: int) -> bool:
    """Whether the panel has yet to receive this block, which it is then taken to hold."""
    if packed.block == block:
        return False
    packed.block, packed.is_hazardous = block, 0
    return True


def _work(job_address: int, number: int) -> None:
    """Runs tasks until none is left or the job is told to stop."""
    job, spent = job_at(job_address), 0
    worker = worker_at(job_address + job.workers_at + number * job.worker_bytes)
    worker.scratch = job.scratch + number * job.scratch_bytes
    worker.frame.views, worker.frame.buffer = raw.address_of(worker) + WORKER_BYTES, worker.scratch + job.buffer_at
    worker.frame.row_view = raw.address_of(_view(worker, job.row_side.first_view))
    while not job.shared.stop:
        if worker.steps.begin < worker.steps.end:
            spent += _step(job, worker)
            worker.steps.begin += 1
        elif worker.ranges.begin < worker.ranges.end:
            _open_range(job, worker)
        elif worker.tasks.begin < worker.tasks.end:
            _open_task(job, worker, worker.tasks.begin)
            worker.tasks.begin += 1
        else:
            worker.tasks.begin = raw.take_number(job_address + job.counter_at) * job.grab
            worker.tasks.end = min(worker.tasks.begin + job.grab, job.tasks)
            if worker.tasks.begin >= job.tasks:
                return
        faults = 0
        for slot in range(_SLOTS):
            faults |= raw.words(raw.address_of(worker.frame.faults))[slot]
        if faults or spent >= job.budget:
            job.shared.stop = 1


@cache
def nest() -> Routine:
    return Routine(_work)
