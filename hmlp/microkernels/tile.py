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

from hmlp.jit.ir import I32, I64, Function, Value, Variable
from hmlp.jit.transpose import joined
from hmlp.microkernels import descent
from hmlp.microkernels.amx import MatrixUnit
from hmlp.microkernels.lanes import Planes, unbundled
from hmlp.microkernels.lower import Scope, cast
from hmlp.microkernels.memory import Members, copy_element, load_members, read, store_members
from hmlp.microkernels.readers import ConstantRow, RowReader, lane_reader
from hmlp.microkernels.sweep import Microkernel, Sweep, named, operand_inputs

Tile = Sequence[Sequence[Planes]]  # For each row, the members of v.

_BURST = 8 * 64  # Bytes that are worth prefetching in one go.


def generate(kernel: Microkernel) -> Function:
    sweep = Sweep(kernel)
    if kernel.descent is not None:
        return descent.generate(sweep)
    if kernel.is_foldless:
        return _without_tiles(sweep)
    loop = _TileLoop(sweep)
    with sweep.code.loop(0, sweep.rows, kernel.rows) as offset:  # Loop 2 of 6, over the tiles of the sweep.
        loop.write_tile(offset)
    if loop.unit:
        loop.unit.release()
    with sweep.code.when(loop.is_last):
        loop.epilogue.close()
    return sweep.code


def _without_tiles(sweep: Sweep) -> Function:
    """The epilogue alone, window after window."""
    with sweep.code.when(sweep.frame.is_last_pass.ne(0)):
        sweep.begin_finish()
        epilogue = sweep.kernel.ending.epilogue(sweep)
        with sweep.code.loop(0, sweep.rows, sweep.window_rows) as offset:
            epilogue.prefetch(sweep.first_row + offset)
            epilogue.consume(sweep.first_row + offset, (sweep.rows - offset).intrinsic("smin", sweep.window_rows))
        epilogue.close()
    return sweep.code


class _TileLoop:
    """Its constructor writes what all the tiles of a sweep share."""

    def __init__(self, sweep: Sweep) -> None:
        code, kernel, frame = sweep.code, sweep.kernel, sweep.frame
        self.sweep, self.code, self.kernel, self.pitch = sweep, code, kernel, code.constant(sweep.pitch, I64)
        self.is_first, self.is_last = frame.is_first_pass.ne(0), frame.is_last_pass.ne(0)
        self.tiles, self.row_slivers, self.lane_sliver = frame.tiles, frame.row_slivers, frame.lane_sliver
        self.initial = code.buffer(kernel.rows * sweep.pitch) if kernel.start else _initial_row(sweep)
        # Padding repeats real elements, so the step needs no mask, except to spare scalar calls.
        self.step = sweep.scope(kernel.step, kernel.step_slot, is_masked=kernel.vector == kernel.lanes)
        sweep.begin_finish()
        self.epilogue = kernel.ending.epilogue(sweep)
        self.filled = Variable(code.constant(0, I64))  # Rows of the window that wait for the epilogue.
        self.waits = ~(self.is_first & self.is_last)  # Whether tiles pass through scratch.
        self.pace = _pace(sweep, self.waits)
        self.excess = self._excess() if kernel.row_offset else 0
        self.unit = MatrixUnit(sweep) if kernel.matrix_instruction else None

    def write_tile(self, offset: Value) -> None:
        sweep, kernel = self.sweep, self.kernel
        first, rows = sweep.first_row + offset, (sweep.rows - offset).intrinsic("smin", kernel.rows)
        waiting = self.tiles + offset * self.pitch
        row_reader = RowReader(sweep, self.row_slivers, offset, rows)
        following = waiting + kernel.rows * sweep.pitch
        self._prefetch(first, following)
        ahead = None if self.pace is None else (following, self.pace)
        if self.unit:
            sums: Tile = [[(row,)] for row in self.unit.sums(self.lane_sliver, first, rows)]
            tile = self._added(self._load(first, rows, waiting), sums)
        elif kernel.sums_passes:
            sums = _fold(sweep, self.step, self._zeros(kernel.rows), self.lane_sliver, row_reader, ahead)
            tile = self._added(self._load(first, rows, waiting), sums)
        else:
            tile = _fold(sweep, self.step, self._load(first, rows, waiting), self.lane_sliver, row_reader, ahead)
        with self.code.when(self.epilogue.needs(tile, first, self.is_last & rows.eq(kernel.rows))):
            self._hand_on(tile, first, rows, waiting, is_sweeps_last=(offset + rows).eq(sweep.rows))
        if kernel.reading == "runs":
            self._stream(row_reader, waiting)

    def _zeros(self, rows: int) -> Tile:
        return [[(self.code.constant(0, I32, self.kernel.lanes),)]] * rows

    def _excess(self) -> Value:
        """What a row of `row_offset` gives with this sliver of lanes."""
        constant = ConstantRow(self.code.constant(self.kernel.row_offset, I32))
        return _fold(self.sweep, self.step, self._zeros(1), self.lane_sliver, constant)[0][0][0]

    def _added(self, tile: Tile, sums: Tile) -> Tile:
        return [[(v + (total - self.excess).cast(v.dtype),)] for ((v,),), ((total,),) in zip(tile, sums, strict=True)]

    def _prefetch(self, first: Value, following: Value) -> None:
        with self.code.when(self.waits if self.pace is None else self.waits & self.pace.eq(0)):
            for line in range(0, self.kernel.rows * self.sweep.pitch, 64):
                (following + line).prefetch()
        if self.epilogue.streams_out:
            _look_ahead(self.sweep)
        with self.code.when(self.is_last):
            self.epilogue.prefetch(first)

    def _load(self, first: Value, rows: Value, waiting: Value) -> Tile:
        kernel = self.kernel
        if kernel.start:
            with self.code.when(self.is_first):
                _load_start(self.sweep, self.initial, first, rows)
        source = self.is_first.select(self.initial, waiting)
        pitch = self.is_first.select(self.sweep.pitch if kernel.start else 0, self.pitch)
        return [load_members(source + pitch * n, kernel.tile_dtypes, kernel.lanes) for n in range(kernel.rows)]

    def _hand_on(self, tile: Tile, first: Value, rows: Value, waiting: Value, is_sweeps_last: Value) -> None:
        """Leaves the tile for the next pass. On the last, puts it in the window, which goes on when it is full."""
        kernel, filled = self.kernel, self.filled.get()
        in_place, target, pitch = self.epilogue.destination(first, rows)
        target = self.is_last.select(target + filled * self.pitch, waiting)
        pitch = self.is_last.select(pitch, self.pitch)
        for n, row in enumerate(tile):
            store_members(target + pitch * n, row, kernel.lanes)
        is_due = self.is_last & ~in_place
        if self.sweep.window_rows > kernel.rows:
            is_full = (filled + kernel.rows).eq(self.sweep.window_rows) | is_sweeps_last
            self.filled.set(is_full.select(self.code.constant(0, I64), filled + kernel.rows))
            is_due &= is_full
        with self.code.when(is_due):
            self.epilogue.consume(first - filled, filled + rows)

    def _stream(self, row_reader: RowReader, waiting: Value) -> None:
        """A middle pass over the following slivers. Where passes are a few p deep, a call each would dominate."""
        sweep, kernel, gap = self.sweep, self.kernel, self.sweep.frame.tiles_gap
        with self.code.loop(1, sweep.frame.more_slivers + 1) as sliver:
            rows = [waiting + (sliver * gap + n * sweep.pitch) for n in range(kernel.rows)]
            tile = [load_members(row, kernel.step.dtypes, kernel.lanes) for row in rows]
            lanes = self.lane_sliver + sliver * (kernel.lanes * kernel.lane_dtype.itemsize)
            for row, state in zip(rows, _fold(sweep, self.step, tile, lanes, row_reader), strict=True):
                store_members(row, state, kernel.lanes)


def _fold(
    sweep: Sweep,
    step: Scope,
    tile: Tile,
    lane_sliver: Value,
    row_reader: RowReader | ConstantRow,
    ahead: tuple[Value, Value] | None = None,
) -> Tile:
    """Loop 1 of 6, over p: the micro-kernel. It prefetches from `ahead`: an address, and the bytes for each p."""
    reader, registers = lane_reader(sweep, lane_sliver), _Registers(sweep.kernel, tile)
    done = sweep.code.constant(0, I64)
    for count in sorted({reader.unroll, 1}, reverse=True):
        end = sweep.depth - sweep.depth % count
        with sweep.code.loop(done, end, count) as first:
            if ahead and count == reader.unroll:
                (ahead[0] + first * ahead[1]).prefetch()
            if count == reader.unroll:
                row_reader.prefetch(first)
            for offset, vector in enumerate(reader.read(first, count)):
                p = first + offset
                registers.advance(step.given({"p": (sweep.first_p + p,)}), vector, row_reader.read(p))
        done = end
    return registers.tile()


class _Registers:
    """The tile, cut into single registers.

    Given whole rows, LLVM works on their registers side by side, needs more temporaries than the tile leaves,
    and spills.
    """

    def __init__(self, kernel: Microkernel, tile: Tile) -> None:
        self.kernel = kernel
        self.pieces = [range(first, first + kernel.vector) for first in range(0, kernel.lanes, kernel.vector)]
        self.rows = [[Members([_cut(member, piece) for member in row]) for piece in self.pieces] for row in tile]

    def advance(self, step: Scope, vector: Planes, scalars: Iterator[Planes]) -> None:
        """One step for the whole tile, from the lane operand's `vector` and the row operand's `scalars`."""
        kernel = self.kernel
        lane_name, row_name = ("b", "a") if kernel.ending.lanes_along_j else ("a", "b")
        pieces = [unbundled(_cut(vector, piece), kernel.lane_dtype) for piece in self.pieces]
        columns = [step.given(operand_inputs(lane_name, members)) for members in pieces]
        for row, scalar in zip(self.rows, scalars, strict=True):
            inputs = operand_inputs(row_name, unbundled(scalar, kernel.row_dtype))
            for column, state in zip(columns, row, strict=True):
                state.set(column.given(inputs | named("v", state.get())).results)

    def tile(self) -> Tile:
        def whole(pieces: Sequence[Planes]) -> Planes:
            return tuple(joined(plane, self.kernel.vector, Value.shuffle) for plane in zip(*pieces, strict=True))

        return [list(map(whole, zip(*map(Members.get, row), strict=True))) for row in self.rows]


def _cut(value: Planes, piece: range) -> Planes:
    return tuple(plane.shuffle(piece) for plane in value)


def _load_start(sweep: Sweep, tile: Value, first: Value, rows: Value) -> None:
    """Fills a temporary tile from the start arrays; padding repeats the last row and lane."""
    code, kernel = sweep.code, sweep.kernel
    with code.loop(0, kernel.rows) as n:
        members = []
        for number, (dtype, wanted) in enumerate(zip(kernel.start, kernel.state, strict=True)):
            array, gathered = sweep.array(number), code.buffer(kernel.lanes * dtype.itemsize)
            address = array.at(sweep.first_lane, first + n.intrinsic("smin", rows - 1))
            whole = sweep.lanes.eq(kernel.lanes) & array.lane_stride.eq(dtype.itemsize)
            with code.when(~whole), code.loop(0, kernel.lanes) as lane:
                source = address + lane.intrinsic("smin", sweep.lanes - 1) * array.lane_stride
                copy_element(gathered + lane * dtype.itemsize, source, dtype.itemsize)
            members.append(cast(read(whole.select(address, gathered), dtype, kernel.lanes), wanted))
        store_members(tile + n * sweep.pitch, members, kernel.lanes)
    for number, dtype in enumerate(kernel.start):
        sweep.prefetch_tile(sweep.array(number), dtype, first + kernel.rows)


def _initial_row(sweep: Sweep) -> Value:
    """One row of a tile that holds `init_v`."""
    cells, row = sweep.code.arguments[1] + sweep.shared.init, sweep.code.buffer(sweep.pitch)
    members = [read(cells + 16 * n, dtype, 1) for n, dtype in enumerate(sweep.kernel.state)]
    store_members(row, members, sweep.kernel.lanes)
    return row


def _look_ahead(sweep: Sweep) -> None:
    """Spreads the wait for the next batch member's operands over this one's arithmetic."""
    frame, size = sweep.frame, sweep.shared.ahead_bytes
    lane_ahead, row_ahead = frame.lane_ahead, frame.row_ahead
    with sweep.code.when(size > 0):
        with sweep.code.loop(0, size, 64) as offset:
            (lane_ahead + offset).prefetch()
            (row_ahead + offset).prefetch()
        frame.lane_ahead, frame.row_ahead = lane_ahead + size, row_ahead + size


def _pace(sweep: Sweep, waits: Value) -> Value | None:
    """The bytes of the next waiting tile to prefetch with each p; 0 or None to prefetch it in one go.

    In one go, a large tile's lines outnumber the core's fill buffers, and the arithmetic stalls.
    Only the tile of four vectors is paced: in taller ones, LLVM spills the loop's bound for the extra address.
    """
    kernel, size = sweep.kernel, sweep.kernel.rows * sweep.pitch
    is_wide = size > _BURST and kernel.lanes == 4 * kernel.vector
    if not is_wide or not kernel.ending.epilogue.streams_out or kernel.reading != "slivers":
        return None
    pace = (sweep.depth + size) // (sweep.depth + 1)
    return (waits & (pace <= 64 // kernel.unroll)).select(pace, sweep.code.constant(0, I64))
