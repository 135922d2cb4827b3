"""What the tile loop and the epilogues share: a micro-kernel's description, and access to its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hmlp.jit.ir import BOOL, I32, I64, POINTER, Function, Value, Variable
from hmlp.jit.records import Fields, offset
from hmlp.microkernels.frame import VIEW_BYTES, Frame, Shared, Slots, View
from hmlp.microkernels.lanes import Planes
from hmlp.microkernels.lower import Scope, cost
from hmlp.microkernels.memory import load_members, write
from hmlp.ops.graph import Graph, operand_name
from hmlp.ops.rewrite import guarded

_WORTH_INTERLEAVING = range(16, 120)  # Costs of a row: a long chain, yet quick to compile many times.
CHAINS = 8  # Vectors in flight: enough to hide the latency of exp.

# Terms that are added in float32 before their sum moves to float64. The error of such a sum stays under
# 1e-6 of its magnitudes even when all the terms are equal.
FLOAT32_RUN = 24


class Ending(NamedTuple):
    """How a sink takes finished tiles."""

    epilogue: type[Epilogue]
    lanes_along_j: bool
    dtypes: tuple[np.dtype, ...]  # Of the arrays that the epilogue works on.
    reduce: Graph | None = None  # `opreduce`, for an epilogue that folds.
    # Where that keeps its total in wider dtypes: the merge of a short run into the total, and a run's start.
    total: tuple[Graph, float] | None = None
    # For a second product: the dtypes of its packed weights, and how many of their columns a sliver has.
    weights: tuple[np.dtype, ...] = ()
    group: int = 0
    tail: int = 0  # The columns of a last sliver that is not whole, if it has code of its own.


class DescentCode(NamedTuple):
    """What the machine code takes from a `Descent`."""

    test: Graph
    screen: Graph | None
    leaf: int
    is_ordered: bool


class Microkernel(NamedTuple):
    """All that the machine code of a sweep depends on."""

    step: Graph
    step_slot: str  # "step" or "shortcut".
    finish: Graph
    state: tuple[np.dtype, ...]  # Of the members of v.
    lane_dtype: np.dtype  # Of the packed operands. An element with several members is a `bundle`.
    row_dtype: np.dtype
    rows: int  # The tile.
    lanes: int
    unroll: int
    vector: int  # Lanes in one register; `lanes` is this times a power of two.
    start: tuple[np.dtype, ...]  # Of the arrays that v starts from, if any.
    ending: Ending
    is_restricted: bool  # Whether the domain leaves pairs out,
    is_banded: bool  # and whether it does so within a sweep.
    shares_slivers: bool  # Whether the dead lanes of a sliver along i may be rows of another block.
    # How the lane operand is read: "slivers" that are in cache; or, where a thin problem reads it once
    # from memory, in "runs" along the lanes or "transposed" from runs along k.
    reading: str
    # Likewise the row operand: in "slivers"; or, where it meets few lanes, from its own "lines" or "picked" lines;
    # or from lines that are "cached", and so need no prefetching.
    row_reading: str
    descent: DescentCode | None
    # Lanes that are read "transposed" pass the packer by, so the kernel makes their elements: from arrays of these
    # dtypes, by this graph. Arrays after the first have one value for each line.
    lane_sources: tuple[np.dtype, ...] = ()
    lane_prepare: Graph | None = None
    # For dot instructions: the step sums each pass from 0 in int32, and that sum is then added to v.
    sums_passes: bool = False
    row_offset: int = 0  # If not 0, each of those sums is too large by what a row of this word gives.
    matrix_instruction: str = ""  # If set, AMX makes the sums by this instruction, in place of the step.

    @property
    def tile_dtypes(self) -> tuple[np.dtype, ...]:
        """Of the members of v while they are in registers."""
        return self.state if self.sums_passes else self.step.dtypes

    @property
    def is_foldless(self) -> bool:
        """Whether the fold over p can be left out: `finish` does not use it, and it raises nothing."""
        return not self.step.faults and not any(name[0] == "v" for name in self.finish.inputs)

    @property
    def pitch(self) -> int:
        """Bytes in one row of a tile."""
        return self.lanes * sum(dtype.itemsize for dtype in self.state)


class Array(NamedTuple):
    """A `View` that is held in registers."""

    address: Value
    lane_stride: Value
    row_stride: Value

    def at(self, lane: Value, row: Value) -> Value:
        return self.address + (lane * self.lane_stride + row * self.row_stride)


def named(prefix: str, members: Sequence[Planes]) -> dict[str, Planes]:
    return {f"{prefix}{n}": member for n, member in enumerate(members)}


def operand_inputs(side: str, members: Sequence[Planes]) -> dict[str, Planes]:
    return {operand_name(side, n): member for n, member in enumerate(members)}


def scope(graph: Graph, slot: Value | int, frame: Value, shared: Value, live: Value | None) -> Scope:
    """Starts to evaluate the op whose field lies `slot` bytes into `Slots`."""
    values = shared + (Fields(Shared, shared).address_of("values") + slot).load(I64)
    return Scope(frame.code, graph, values, Fields(Frame, frame).address_of("faults") + slot, live)


class Sweep:
    """The function `sweep(frame, shared)` while it is being written."""

    def __init__(self, kernel: Microkernel) -> None:
        self.kernel, self.pitch = kernel, kernel.pitch
        self.code = code = Function("sweep", [POINTER, POINTER])
        self.frame, self.shared = Fields(Frame, code.arguments[0]), Fields(Shared, code.arguments[1])
        self.first_lane, self.lanes = self.frame.first_lane, self.frame.lanes
        self.first_row, self.rows = self.frame.first_row, self.frame.rows
        self.first_p, self.depth, self.lane_step = self.frame.first_p, self.frame.depth, self.frame.lane_step
        self._band = self.shared.band_low - self.first_lane, self.shared.band_high + 1 - self.first_lane
        self._lane_numbers = code.vector(range(kernel.lanes), I32)
        self.live = self._lane_numbers < self.lanes.cast(I32)
        # A sum along j takes several tiles at a time, so that its loop is long and its state moves seldom.
        tiles = max(1, FLOAT32_RUN // kernel.rows) if kernel.ending.epilogue.sums_rows else 1
        self.window_rows = FLOAT32_RUN if kernel.is_foldless and tiles > 1 else tiles * kernel.rows
        self.window = code.buffer(self.window_rows * self.pitch)  # The temporary that epilogues read.
        self.listed: Value | None = None  # If the window's rows are not consecutive: their numbers, as int64.
        self.work = Variable(code.constant(0, I64))

    def count_work(self, rows: Value | int) -> None:
        """In a descent, whose cost is known only afterwards."""
        self.work.set(self.work.get() + rows)

    def stop_if_half_full(self) -> None:
        """Has the workers return to Python, where the epilogue's buffer is drained."""
        with self.code.rarely(2 * self.frame.buffered > self.shared.buffer_bytes):
            self.shared.stop = self.code.constant(1, I64)

    def view_address(self, number: int) -> Value:
        return self.frame.views + number * VIEW_BYTES

    def array(self, number: int) -> Array:
        view = Fields(View, self.view_address(number))
        return Array(view.address, view.across, view.along)

    def scope(self, graph: Graph, slot: str, *, is_masked: bool = True) -> Scope:
        frame, shared = self.code.arguments
        return scope(graph, offset(Slots, slot), frame, shared, self.live if is_masked else None)

    def pair_scope(self, graph: Graph, slot: str) -> Scope:
        """For an op that must raise nothing outside the domain. It is to be given `exists` as an input."""
        return self.scope(guarded(graph) if self.kernel.is_banded else graph, slot)

    def lanes_of(self, row: Value) -> tuple[Value, Value]:
        """Where the lanes whose pairs exist begin and end, in this row."""
        if not self.kernel.is_banded:
            return self.code.constant(0, I64), self.lanes
        begin, end = ((row + bound).intrinsic("smax", 0).intrinsic("smin", self.lanes) for bound in self._band)
        return begin, end

    def exists(self, row: Value) -> Value:
        """The same as a mask."""
        if not self.kernel.is_banded:
            return self.live
        begin, end = self.lanes_of(row)
        return (self._lane_numbers >= begin.cast(I32)) & (self._lane_numbers < end.cast(I32))

    def prefetch_tile(self, array: Array, dtype: np.dtype, row: Value) -> None:
        size = self.kernel.lanes * dtype.itemsize
        for n in range(self.kernel.rows):
            address = array.at(self.first_lane, row + n)
            for line in [*range(0, size, 64), size - 1]:
                (address + line).prefetch()

    def begin_finish(self) -> None:
        """Evaluates the part of `opkernel` that all rows of the sweep share."""
        name = "j" if self.kernel.ending.lanes_along_j else "i"
        index = self.code.vector(range(self.kernel.lanes), I64) + self.first_lane
        inputs = {name: (index,), "batch": (self.frame.batch,), "block": (self.frame.block,)}
        self._finish = self.pair_scope(self.kernel.finish, "finish").given(inputs, consecutive=name)

    def finished(self, row: Value, state: Sequence[Planes]) -> Sequence[Planes]:
        inputs = {"i" if self.kernel.ending.lanes_along_j else "j": (row,), "exists": (self.exists(row),)}
        return self._finish.given(inputs | named("v", state)).results

    def _evaluate(self, first: Value, n: Value) -> Sequence[Planes]:
        state = load_members(self.window + n * self.pitch, self.kernel.state, self.kernel.lanes)
        return self.finished(self._row(first, n), state)

    def _row(self, first: Value, n: Value) -> Value:
        return first + n if self.listed is None else (self.listed + (first + n) * I64.itemsize).load(I64)

    def finished_rows(self, first: Value, rows: Value) -> Iterator[tuple[Value, Sequence[Planes]]]:
        """A loop over the window, which begins at row `first`: each row, in order, and its `opkernel`.

        Costly rows are taken several at a time, so the caller's body may be written more than once.
        """
        code, kernel, together = self.code, self.kernel, 1
        row_cost = cost(kernel.finish) + (cost(kernel.ending.reduce) if kernel.ending.reduce else 0)
        if self.window_rows > kernel.rows and row_cost in _WORTH_INTERLEAVING:
            together = max(1, min(4, CHAINS * kernel.vector // kernel.lanes))
        done = code.constant(0, I64)
        for count in sorted({together, 1}, reverse=True):
            end = rows - rows % count
            with code.loop(done, end, count) as n:
                values = [self._evaluate(first, n + turn) for turn in code.interleaved(count)]
                for turn, results in enumerate(values):
                    yield self._row(first, n + turn), results
            done = end


class Epilogue:
    """What becomes of a finished tile. Only the lanes that `Sweep.exists` marks may reach a result.

    It writes its code in three places: before the sweep (its constructor), after each window of tiles on the
    last pass (`consume`) and after the sweep (`close`).
    """

    streams_out = False  # Whether it only writes each tile to memory, so that the fold sets the pace.
    sums_rows = False  # Whether it adds up consecutive rows.
    most_rows = 1 << 30  # In a block.

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.code, self.kernel, self.dtypes = sweep, sweep.code, sweep.kernel, sweep.kernel.ending.dtypes
        self.arrays = [sweep.array(len(sweep.kernel.start) + n) for n in range(len(self.dtypes))]

    def further(self, number: int) -> Array:
        """One of the sink's arrays after those that `dtypes` describes."""
        return self.sweep.array(len(self.kernel.start) + len(self.dtypes) + number)

    def write_lanes(self, address: Value, dtype: np.dtype, value: Planes) -> None:
        """To an array with a spare sliver at its end."""
        write(address, dtype, value, self.kernel.lanes, self.sweep.live if self.kernel.shares_slivers else None)

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        """The scratch that one worker needs for blocks of that size."""
        return 0

    def prefetch(self, first: Value) -> None:
        """Runs before the last pass over the tile that begins at row `first`."""

    def needs(self, tile: Sequence[Sequence[Planes]], first: Value, is_final: Value) -> Value:
        """Whether a tile has to leave its registers at all. `is_final`: it is whole, and this is the last pass."""
        return self.code.constant(1, BOOL)

    def destination(self, first: Value, rows: Value) -> tuple[Value, Value, Value]:
        """Whether storing the registers completes the tile; where they go; the bytes between rows."""
        return self.code.constant(0, BOOL), self.sweep.window, self.code.constant(self.sweep.pitch, I64)

    def consume(self, first: Value, rows: Value) -> None:
        raise NotImplementedError

    def state(self) -> Sequence[Planes]:
        """What each lane has so far, for the test of a descent."""
        return ()

    def close(self) -> None:
        """Runs after the last tile."""
