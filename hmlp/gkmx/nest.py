"""The one loop nest. It works on addresses, and knows nothing of ops or dtypes.

A task is a range of lanes, rows and depth in one batch member. Tasks write disjoint outputs, and
workers take them from a shared counter. Within a task, in BLIS's names::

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

from functools import cache
from typing import Any

from hmlp.gkmx import heaps, table
from hmlp.microkernels import frame
from hmlp.packing import raw
from hmlp.packing.compiled import entry_point, internal

_STEP_OVERHEAD = 4096  # What the bookkeeping of one step costs, in the units of STEP_COST.
_ELEMENT_OVERHEAD = 64  # In a thin block the time goes to reading operands and to latency, not to arithmetic.


@internal
def _blocks(length: int, size: int) -> int:
    return max(1, (length + size - 1) // size)


@internal
def _open_task(job: Any, me: Any, own: Any, problems: int) -> None:
    """Finds the task's problem, its place in the grid, and the arrays as seen from there."""
    task, low, high = me[table.TASK], 0, job[table.PROBLEMS]
    while high - low > 1:
        middle = (low + high) >> 1
        if raw.words(problems + 8 * middle * job[table.PROBLEM_WORDS])[table.FIRST_TASK] <= task:
            low = middle
        else:
            high = middle
    problem = raw.words(problems + 8 * low * job[table.PROBLEM_WORDS])
    axes = job[table.AXES]
    views, view_words = table.GRID + axes, frame.VIEW_WORDS + axes
    for view in range(job[table.VIEW_COUNT]):
        for n in range(frame.VIEW_WORDS):
            own[frame.VIEWS + frame.VIEW_WORDS * view + n] = problem[views + view * view_words + n]
    rest = task - problem[table.FIRST_TASK]
    for inner in range(axes):  # Lanes, rows, depth, then the batch axes from the last.
        axis = axes - 1 - inner
        index, rest = rest % problem[table.GRID + axis], rest // problem[table.GRID + axis]
        for view in range(job[table.VIEW_COUNT]):
            stride = problem[views + view * view_words + frame.VIEW_WORDS + axis]
            own[frame.VIEWS + frame.VIEW_WORDS * view] += index * stride
        if inner < 3:
            span = problem[table.SPANS + inner]
            me[table.LANE_BEGIN + 2 * inner] = index * span
            me[table.LANE_END + 2 * inner] = min((index + 1) * span, problem[table.EXTENTS + inner])
            own[frame.BATCH] = problem[table.FIRST_BATCH] + rest
    for side in range(2 if job[frame.AHEAD_BYTES] else 0):
        view = job[table.SIDES + side * table.SIDE_WORDS + table.FIRST_VIEW]
        to_next_member = problem[views + view * view_words + frame.VIEW_WORDS + axes - 4]
        own[frame.LANE_AHEAD + side] = own[frame.VIEWS + frame.VIEW_WORDS * view] + to_next_member
    me[table.STEP], me[table.STEPS] = 0, 1
    me[table.LANE_HELD] = me[table.ROW_HELD] = -1


@internal
def _pack(job_at: int, me_at: int, side: int, target: int, first: int, width: int) -> None:
    """Packs `width` lanes (side 0) or rows (side 1) for the current pass, converting them if need be."""
    job, own_at = raw.words(job_at), me_at + 8 * table.FRAME
    own, about = raw.words(own_at), raw.words(job_at + 8 * (table.SIDES + side * table.SIDE_WORDS))
    lanes, depth = job[table.TILE_LANES - side], own[frame.DEPTH]
    stage, gap = own[frame.BUFFER] - job[table.BUFFER_AT] + job[table.STAGE_AT], job[table.STAGE_BYTES]
    converter, group = about[table.CONVERTER], width
    if about[table.IS_STAGED]:  # A few slivers at a time, so that they are converted while still in cache.
        size = 1
        for source in range(about[table.SOURCES]):
            size = max(size, job[table.ITEM_SIZES + about[table.FIRST_VIEW] + source])
        group = (gap - frame.OVERRUN) // (lanes * depth * size) * lanes
    hazard = me_at + 8 * (table.LANE_HAZARD + side)
    raw.words(hazard)[0] = 0
    for offset in range(0, width, group):
        count, to = min(group, width - offset), target + offset * depth * about[table.PACKED_SIZE]
        for source in range(about[table.SOURCES]):
            view = raw.words(own_at + 8 * (frame.VIEWS + frame.VIEW_WORDS * (about[table.FIRST_VIEW] + source)))
            origin = view[0] + (first + offset) * view[1] + own[frame.FIRST_P] * view[2]
            size = job[table.ITEM_SIZES + about[table.FIRST_VIEW] + source]
            into = stage + source * gap if about[table.IS_STAGED] else to
            raw.call(job[table.PACKER], (into, origin, view[1], view[2], count, depth, lanes, size))
        if converter:
            raw.call(converter, (own_at, job_at, side, to, stage, gap, first + offset, count, depth, hazard))


@internal
def _sweep_block(job_at: int, me_at: int, lane: int, lanes: int, row: int, rows: int, tiles: int) -> None:
    """The macro-kernel: sweeps each sliver of lanes down the rows of the block that meet the band."""
    job, me, own_at = raw.words(job_at), raw.words(me_at), me_at + 8 * table.FRAME
    own, mr, nr = raw.words(own_at), job[table.TILE_ROWS], job[table.TILE_LANES]
    scratch, depth = own[frame.BUFFER] - job[table.BUFFER_AT], own[frame.DEPTH]
    lane_size, row_size = (
        job[table.SIDES + table.PACKED_SIZE],
        job[table.SIDES + table.SIDE_WORDS + table.PACKED_SIZE],
    )
    source = raw.words(own_at + 8 * (frame.VIEWS + frame.VIEW_WORDS * job[table.SIDES + table.FIRST_VIEW]))
    is_safe = job[table.FAST_SWEEP] != 0 and me[table.LANE_HAZARD] + me[table.ROW_HAZARD] == 0
    sweep = job[table.FAST_SWEEP] if is_safe else job[table.SWEEP]
    access, own[frame.TILES_GAP] = job[table.LANE_ACCESS], job[table.ROW_BLOCK] * job[table.TILE_PITCH]
    is_middle = own[frame.IS_FIRST_PASS] + own[frame.IS_LAST_PASS] == 0
    streamed = max(0, lanes // nr - 1) if job[table.STREAMS] and is_middle else 0
    for turn in range(_blocks(lanes, nr) - streamed):  # Loop 3 of 6.
        sliver, own[frame.MORE_SLIVERS] = (turn + streamed, 0) if turn else (0, streamed)
        offset = sliver * nr
        first, live = lane + offset, min(nr, lanes - offset)
        skipped = first - job[frame.BAND_HIGH] - row
        skipped = skipped // mr * mr if skipped > 0 else 0
        count = min(rows, first + live - job[frame.BAND_LOW] - row) - skipped
        if count <= 0:
            continue
        if access == table.PACK or (access == table.IN_PLACE and live < nr):
            own[frame.LANE_SLIVER] = scratch + (offset * depth * lane_size if access == table.PACK else 0)
            own[frame.LANE_STEP] = nr * lane_size
        else:
            own[frame.LANE_SLIVER] = source[0] + first * source[1] + own[frame.FIRST_P] * source[2]
            own[frame.LANE_STEP] = source[1] if access == table.TRANSPOSED else source[2]
        own[frame.ROW_SLIVERS] = scratch + job[table.ROWS_AT] + skipped * depth * row_size
        own[frame.TILES] = tiles + sliver * own[frame.TILES_GAP] + skipped * job[table.TILE_PITCH]
        own[frame.FIRST_LANE], own[frame.LANES] = first, live
        own[frame.FIRST_ROW], own[frame.ROWS] = row + skipped, count
        raw.call(sweep, (own_at, job_at))
        if job[table.NEIGHBOURS] != 0 and own[frame.HITS] != 0:
            limits = job[table.SIDES + table.FIRST_VIEW] - 4  # The sink's four views precede the operands'.
            heaps.drain(
                own,
                frame.VIEWS + frame.VIEW_WORDS * limits,
                job[table.NEIGHBOURS],
                job[table.ITEM_SIZES + limits],
            )


@internal
def _step(job_at: int, me_at: int) -> int:
    """Runs one turn of loops 6, 5 and 4, and gives its cost."""
    job, me, own = raw.words(job_at), raw.words(me_at), raw.words(me_at + 8 * table.FRAME)
    mc, nc, nr = job[table.ROW_BLOCK], job[table.LANE_BLOCK], job[table.TILE_LANES]
    all_rows, all_depth = me[table.ROW_END] - me[table.ROW_BEGIN], me[table.DEPTH_END] - me[table.DEPTH_BEGIN]
    chunk = min(job[table.ROW_CHUNK], _blocks(all_rows, mc) * mc)
    blocks, chunks, passes = chunk // mc, _blocks(all_rows, chunk), _blocks(all_depth, job[table.DEPTH_BLOCK])
    me[table.STEPS] = _blocks(me[table.LANE_END] - me[table.LANE_BEGIN], nc) * chunks * passes * blocks
    rest = me[table.STEP]
    ic, rest = rest % blocks, rest // blocks  # Loop 4 of 6.
    pc, rest = rest % passes, rest // passes  # Loop 5 of 6.
    jc, row = rest // chunks, me[table.ROW_BEGIN] + rest % chunks * chunk + ic * mc  # Loop 6 of 6.
    lane = me[table.LANE_BEGIN] + jc * nc
    lanes, rows = min(nc, me[table.LANE_END] - lane), min(mc, me[table.ROW_END] - row)
    depth = min(job[table.DEPTH_BLOCK], all_depth - pc * job[table.DEPTH_BLOCK])
    me[table.DONE] += lanes * max(rows, 0) * max(depth, 1)
    if rows <= 0 or lane + lanes - 1 - row < job[frame.BAND_LOW] or lane - (row + rows - 1) > job[frame.BAND_HIGH]:
        return _STEP_OVERHEAD

    own[frame.FIRST_P], own[frame.DEPTH] = me[table.DEPTH_BEGIN] + pc * job[table.DEPTH_BLOCK], depth
    own[frame.IS_FIRST_PASS], own[frame.IS_LAST_PASS] = pc == 0, pc == passes - 1
    scratch = own[frame.BUFFER] - job[table.BUFFER_AT]
    for side in range(2 if depth else 0):
        first, width = (row, rows) if side else (lane, lanes)
        if me[table.LANE_HELD + side] != first * passes + pc:
            me[table.LANE_HELD + side] = first * passes + pc
            if side == 0 and job[table.LANE_ACCESS] != table.PACK:  # At most a ragged last sliver is packed.
                ragged = lanes % nr if job[table.LANE_ACCESS] == table.IN_PLACE else 0
                first, width = lane + lanes - ragged, ragged
            if width:
                _pack(job_at, me_at, side, scratch + side * job[table.ROWS_AT], first, width)
    tiles = scratch + job[table.TILES_AT] + (ic * mc * _blocks(nc, nr) * job[table.TILE_PITCH] if passes > 1 else 0)
    _sweep_block(job_at, me_at, lane, lanes, row, rows, tiles)
    elements = max(lanes, nr) * max(rows, job[table.TILE_ROWS]) + _ELEMENT_OVERHEAD * (lanes + rows)
    return _STEP_OVERHEAD + elements * (depth * job[table.STEP_COST] + (pc == passes - 1) * job[table.FINISH_COST])


def _work(job_at: int, worker: int) -> None:
    """Runs tasks until none is left or the job is told to stop."""
    job = raw.words(job_at)
    me_at = job_at + 8 * (job[table.WORKERS_AT] + worker * job[table.WORKER_WORDS])
    me, own = raw.words(me_at), raw.words(me_at + 8 * table.FRAME)
    own[frame.BUFFER] = job[table.SCRATCH] + worker * job[table.SCRATCH_BYTES] + job[table.BUFFER_AT]
    spent = 0
    while job[table.STOP] == 0:
        if me[table.STEP] == me[table.STEPS]:
            me[table.TASK] += 1
            if me[table.TASK] > me[table.LAST_TASK]:
                me[table.TASK] = raw.take_number(job_at + 8 * table.NEXT_GRAB) * job[table.GRAB]
                me[table.LAST_TASK] = me[table.TASK] + job[table.GRAB] - 1
            if me[table.TASK] >= job[table.TASKS]:
                return
            _open_task(job, me, own, job_at + 8 * job[table.PROBLEMS_AT])
        spent += _step(job_at, me_at)
        me[table.STEP] += 1
        faults = 0
        for slot in range(frame.INIT):
            faults |= own[frame.FAULTS + slot]
        if faults or spent >= job[table.BUDGET] or own[frame.HITS] > job[table.HIT_ROOM]:
            job[table.STOP] = 1


@cache
def nest() -> Any:
    return entry_point(_work)
