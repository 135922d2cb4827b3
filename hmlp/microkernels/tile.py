"""Generates the micro-kernel, inside the loop that sweeps it down the rows of a block.

For each tile of `rows` x `lanes` accumulators, held in registers::

    v = init_v or start on the first pass, else the tile that the pass before left
    for p in range(depth):
        v[row, lane] = step(v[row, lane], row_sliver[p, row], lane_sliver[p, lane])
    leave v for the next pass (rank-k), or on the last pass hand it to the epilogue (fused)

Three rules: p runs in order and is never padded; accumulators are reloaded and not added, so the
blocking does not change the arithmetic; and padded rows and lanes never reach a result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hmlp.microkernels import frame
from hmlp.microkernels.epilogues import EPILOGUES
from hmlp.microkernels.ir import I64, POINTER, Function, Value, Variable
from hmlp.microkernels.lower import Planes, Scope
from hmlp.microkernels.memory import (
    Members,
    computed_as,
    copy_element,
    load_members,
    plane_dtypes,
    read,
    store_members,
)
from hmlp.microkernels.sweep import Kernel, Sweep, named, scope, word
from hmlp.ops.graph import Graph, Node

_BURST = 8 * 64  # Bytes that are worth prefetching in one go.


def _cast(sweep: Sweep, value: Planes, source: np.dtype, target: np.dtype) -> Planes:
    if source == target:
        return value
    graph = Graph([Node("input", source, (), "x0"), Node("cast", target, (0,))], [1])
    return sweep.scope(graph, frame.STEP).given({"x0": value}).results[0]


def _load_start(sweep: Sweep, tile: Value, first: Value, rows: Value) -> None:
    """Fills a temporary tile from the start arrays; padding repeats the last row and lane."""
    code, kernel = sweep.code, sweep.kernel
    with code.loop(0, kernel.rows) as n:
        members = []
        for number, (dtype, wanted) in enumerate(zip(kernel.start, kernel.state, strict=True)):
            view, gathered = sweep.view(number), code.buffer(kernel.lanes * dtype.itemsize)
            address = view.at(sweep.first_lane, first + n.intrinsic("smin", rows - 1))
            whole = sweep.is_whole(view, dtype)
            with code.when(~whole), code.loop(0, kernel.lanes) as lane:
                source = address + lane.intrinsic("smin", sweep.lanes - 1) * view.lane_stride
                copy_element(gathered + lane * dtype.itemsize, source, dtype.itemsize)
            value = read(whole.select(address, gathered), dtype, kernel.lanes)
            members.append(_cast(sweep, value, computed_as(dtype), wanted))
        store_members(tile + n * sweep.pitch, members, kernel.lanes)
    for number, dtype in enumerate(kernel.start):
        sweep.prefetch_tile(sweep.view(number), dtype, first + kernel.rows)


def _initial_row(sweep: Sweep) -> Value:
    """One row of a tile that holds `init_v`."""
    cells, row = sweep.job + word(sweep.job, frame.VALUES + frame.INIT), sweep.code.buffer(sweep.pitch)
    members = [read(cells + 16 * n, dtype, 1) for n, dtype in enumerate(sweep.kernel.state)]
    store_members(row, members, sweep.kernel.lanes)
    return row


def _joined(pieces: Sequence[Value]) -> Value:
    while len(pieces) > 1:
        pieces = [x.shuffle(range(2 * x.lanes), y) for x, y in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _transposed(runs: Sequence[Value], offset: Value, dtype: np.dtype, count: int) -> list[Value]:
    """Reads `count` elements, 1 or 16 bytes' worth, from each lane's run. Gives one vector for each p."""
    if count == 1:
        gathered = offset.code.buffer(len(runs) * dtype.itemsize)
        for lane, run in enumerate(runs):
            copy_element(gathered + lane * dtype.itemsize, run + offset, dtype.itemsize)
        return [gathered.load(dtype, len(runs))]
    lanes, half = len(runs), count // 2
    vectors = [_joined([(run + offset).load(dtype, count) for run in runs[n::count]]) for n in range(count)]
    orders = [
        [group + n + other for group in range(0, lanes, count) for n in picks for other in (0, lanes)]
        for picks in (range(half), range(half, count))
    ]
    for _ in range(count.bit_length() - 1):  # Interleaving stays within 16 bytes, where shuffles are cheap.
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [x.shuffle(order, y) for x, y in pairs for order in orders]
    return vectors


class _LaneReader:
    """Reads the lane operand's vectors in the order of p."""

    def __init__(self, sweep: Sweep, first: Value) -> None:
        self.kernel = kernel = sweep.kernel
        self.position, self.step, self.unroll = Variable(first), sweep.lane_step, kernel.unroll
        if kernel.reading == "transposed":
            last, self.unroll = sweep.lanes - 1, 16 // kernel.lane_dtype.itemsize
            self.runs = [first + last.intrinsic("smin", lane) * self.step for lane in range(kernel.lanes)]

    def read(self, p: Value, count: int) -> Iterator[Planes]:
        dtype, lanes = self.kernel.lane_dtype, self.kernel.lanes
        if self.kernel.reading == "transposed":
            yield from ((vector,) for vector in _transposed(self.runs, p * dtype.itemsize, dtype, count))
            return
        for _ in range(count):
            address = self.position.get()
            self.position.set(address + self.step)
            yield load_members(address, [dtype], lanes)[0]


def _fold(
    sweep: Sweep,
    step: Scope,
    tile: Sequence[Sequence[Planes]],
    lane_sliver: Value,
    row_sliver: Value,
    ahead: tuple[Value, Value] | None = None,
) -> list[list[Planes]]:
    """Loop 1 of 6, over p: the micro-kernel. It prefetches from `ahead`: an address, and the bytes for each p.

    It is written a register at a time. Given whole rows, LLVM works on their registers side by side,
    needs more temporaries than the tile leaves, and spills.
    """
    code, kernel, reader = sweep.code, sweep.kernel, _LaneReader(sweep, lane_sliver)
    lane_name, row_name = ("b", "a") if kernel.lanes_along_j else ("a", "b")
    row_plane = plane_dtypes([kernel.row_dtype])[0].itemsize
    pieces = [range(first, first + kernel.vector) for first in range(0, kernel.lanes, kernel.vector)]

    def cut(value: Planes, piece: range) -> Planes:
        return tuple(plane.shuffle(piece) for plane in value)

    registers = [[Members([cut(member, piece) for member in row]) for piece in pieces] for row in tile]

    def advance(p: Value, vector: Planes) -> None:
        at_p = step.given({"p": (sweep.first_p + p,)})
        columns = [at_p.given({lane_name: cut(vector, piece)}) for piece in pieces]
        scalars = row_sliver + p * (kernel.rows * kernel.row_dtype.itemsize)
        for n, row in enumerate(registers):
            (scalar,) = load_members(scalars + n * row_plane, [kernel.row_dtype], 1, kernel.rows)
            for column, state in zip(columns, row, strict=True):
                state.set(column.given({row_name: scalar} | named("v", state.get())).results)

    done = code.constant(0, I64)
    for count in sorted({reader.unroll, 1}, reverse=True):
        end = sweep.depth - sweep.depth % count
        with code.loop(done, end, count) as p:
            if ahead and count == reader.unroll:
                (ahead[0] + p * ahead[1]).prefetch()
            for offset, vector in enumerate(reader.read(p, count)):
                advance(p + offset, vector)
        done = end
    return [
        [tuple(map(_joined, zip(*member, strict=True))) for member in zip(*map(Members.get, row), strict=True)]
        for row in registers
    ]


def _stream(sweep: Sweep, step: Scope, lane_sliver: Value, row_sliver: Value, waiting: Value) -> None:
    """A middle pass over the following slivers. Where passes are a few p deep, a call each would dominate."""
    kernel, gap = sweep.kernel, sweep.word(frame.TILES_GAP)
    with sweep.code.loop(1, sweep.word(frame.MORE_SLIVERS) + 1) as sliver:
        rows = [waiting + (sliver * gap + n * sweep.pitch) for n in range(kernel.rows)]
        tile = [load_members(row, kernel.step.dtypes, kernel.lanes) for row in rows]
        lanes = lane_sliver + sliver * (kernel.lanes * kernel.lane_dtype.itemsize)
        for row, state in zip(rows, _fold(sweep, step, tile, lanes, row_sliver), strict=True):
            store_members(row, state, kernel.lanes)


def _look_ahead(sweep: Sweep) -> None:
    """Spreads the wait for the next batch member's operands over this one's arithmetic."""
    size, cursors = word(sweep.job, frame.AHEAD_BYTES), (frame.LANE_AHEAD, frame.ROW_AHEAD)
    addresses = [sweep.word(cursor, POINTER) for cursor in cursors]
    with sweep.code.when(size > 0):
        with sweep.code.loop(0, size, 64) as offset:
            for address in addresses:
                (address + offset).prefetch()
        for cursor, address in zip(cursors, addresses, strict=True):
            (sweep.frame + 8 * cursor).store(address + size)


def _pace(sweep: Sweep, waits: Value) -> Value | None:
    """The bytes of the next waiting tile to prefetch with each p; 0 or None to prefetch it in one go.

    In one go, a large tile's lines outnumber the core's fill buffers, and the arithmetic stalls.
    Only the tile of four vectors is paced: in taller ones, LLVM spills the loop's bound for the extra address.
    """
    kernel, size = sweep.kernel, sweep.kernel.rows * sweep.pitch
    is_wide = size > _BURST and kernel.lanes == 4 * kernel.vector
    if not is_wide or kernel.epilogue != "Store" or kernel.reading != "slivers":
        return None
    pace = (sweep.depth + size) // (sweep.depth + 1)
    return (waits & (pace <= 64 // kernel.unroll)).select(pace, sweep.code.constant(0, I64))


def generate(kernel: Kernel) -> Function:
    sweep = Sweep(kernel)
    code, pitch = sweep.code, sweep.code.constant(sweep.pitch, I64)
    is_first, is_last = sweep.word(frame.IS_FIRST_PASS).ne(0), sweep.word(frame.IS_LAST_PASS).ne(0)
    tiles, row_slivers = sweep.word(frame.TILES, POINTER), sweep.word(frame.ROW_SLIVERS, POINTER)
    lane_sliver, row_bytes = sweep.word(frame.LANE_SLIVER, POINTER), sweep.depth * kernel.row_dtype.itemsize
    initial = code.buffer(kernel.rows * sweep.pitch) if kernel.start else _initial_row(sweep)
    initial_pitch = sweep.pitch if kernel.start else 0
    # Padding repeats real elements, so the step needs no mask, except to spare scalar calls.
    step = scope(
        kernel.step,
        kernel.step_slot,
        sweep.frame,
        sweep.job,
        sweep.live if kernel.vector == kernel.lanes else None,
    )
    sweep.begin_finish()
    epilogue = EPILOGUES[kernel.epilogue](sweep)
    filled = Variable(code.constant(0, I64))  # Rows of the window that wait for the epilogue.
    tile_bytes, waits = kernel.rows * sweep.pitch, ~(is_first & is_last)
    pace = _pace(sweep, waits)

    with code.loop(0, sweep.rows, kernel.rows) as offset:  # Loop 2 of 6, over the tiles of the sweep.
        first, rows = sweep.first_row + offset, (sweep.rows - offset).intrinsic("smin", kernel.rows)
        waiting, row_sliver = tiles + offset * pitch, row_slivers + offset * row_bytes
        following = waiting + tile_bytes
        with code.when(waits if pace is None else waits & pace.eq(0)):
            for line in range(0, tile_bytes, 64):
                (following + line).prefetch()
        if kernel.epilogue == "Store":
            _look_ahead(sweep)
        if kernel.start:
            with code.when(is_first):
                _load_start(sweep, initial, first, rows)
        with code.when(is_last):
            epilogue.prefetch(first)

        source, source_pitch = is_first.select(initial, waiting), is_first.select(initial_pitch, pitch)
        tile = [load_members(source + source_pitch * n, kernel.step.dtypes, kernel.lanes) for n in range(kernel.rows)]
        tile = _fold(sweep, step, tile, lane_sliver, row_sliver, None if pace is None else (following, pace))

        with code.when(epilogue.needs(tile, first, is_last & rows.eq(kernel.rows))):
            in_place, target, target_pitch = epilogue.destination(first, rows)
            target = is_last.select(target + filled.get() * pitch, waiting)
            target_pitch = is_last.select(target_pitch, pitch)
            for n, row in enumerate(tile):
                store_members(target + target_pitch * n, row, kernel.lanes)
            before, is_due = filled.get(), is_last & ~in_place
            if sweep.window_rows > kernel.rows:
                is_full = (before + kernel.rows).eq(sweep.window_rows) | (offset + rows).eq(sweep.rows)
                filled.set(is_full.select(code.constant(0, I64), before + kernel.rows))
                is_due &= is_full
            with code.when(is_due):
                epilogue.consume(first - before, before + rows)
        if kernel.reading == "runs":
            _stream(sweep, step, lane_sliver, row_sliver, waiting)

    with code.when(is_last):
        epilogue.close()
    return code
