"""What the tile loop and the epilogues share: a kernel's description, and access to its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hmlp.microkernels import frame
from hmlp.microkernels.ir import I32, I64, POINTER, Function, Value
from hmlp.microkernels.lower import Planes, Scope, cost
from hmlp.microkernels.memory import load_members
from hmlp.ops.graph import Graph

_WORTH_INTERLEAVING = range(16, 120)  # Costs of a row: a long chain, yet quick to compile many times.
_CHAINS = 8  # Vectors in flight: enough to hide the latency of exp.

# Terms that are added in float32 before their sum moves to float64. The error of such a sum stays under
# 1e-6 of its magnitudes even when all the terms are equal.
FLOAT32_RUN = 24


class Kernel(NamedTuple):
    """All that the machine code of a sweep depends on."""

    step: Graph
    step_slot: int  # frame.STEP or frame.SHORTCUT.
    finish: Graph
    state: tuple[np.dtype, ...]  # Of the members of v.
    lane_dtype: np.dtype  # Of the packed operands.
    row_dtype: np.dtype
    lanes_along_j: bool
    rows: int  # The tile.
    lanes: int
    unroll: int
    vector: int  # Lanes in one register; `lanes` is this times a power of two.
    start: tuple[np.dtype, ...]  # Of the arrays that v starts from, if any.
    epilogue: str  # A key of epilogues.EPILOGUES.
    out: tuple[np.dtype, ...]  # Of the epilogue's arrays.
    reduce: Graph | None
    # How the lane operand is read: "slivers" that are in cache; or, where a thin problem reads it once
    # from memory, in "runs" along the lanes or "transposed" from runs along k.
    reading: str

    @property
    def pitch(self) -> int:
        """Bytes in one row of a tile."""
        return self.lanes * sum(dtype.itemsize for dtype in self.state)


class View(NamedTuple):
    address: Value
    lane_stride: Value
    row_stride: Value

    def at(self, lane: Value, row: Value) -> Value:
        return self.address + (lane * self.lane_stride + row * self.row_stride)


def named(prefix: str, members: Sequence[Planes]) -> dict[str, Planes]:
    return {f"{prefix}{n}": member for n, member in enumerate(members)}


def word(base: Value, index: Value | int, dtype: np.dtype = I64) -> Value:
    return (base + index * 8).load(dtype)


def scope(graph: Graph, slot: Value | int, own: Value, job: Value, live: Value | None) -> Scope:
    """Starts to evaluate the op in `slot`, given a worker's frame and the job."""
    return Scope(own.code, graph, job + word(job, slot + frame.VALUES), own + (slot + frame.FAULTS) * 8, live)


class Sweep:
    """The function `sweep(frame, job)` while it is being written."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.code = code = Function("sweep", [POINTER, POINTER])
        self.frame, self.job = code.arguments
        self.first_lane, self.lanes = self.word(frame.FIRST_LANE), self.word(frame.LANES)
        self.first_row, self.rows = self.word(frame.FIRST_ROW), self.word(frame.ROWS)
        self.first_p, self.depth = self.word(frame.FIRST_P), self.word(frame.DEPTH)
        self.lane_step = self.word(frame.LANE_STEP)
        self.live = code.vector(range(kernel.lanes), I32) < self.lanes.cast(I32)
        self.pitch = kernel.pitch
        # A sum along j takes several tiles at a time, so that its loop is long and its state moves seldom.
        tiles = max(1, FLOAT32_RUN // kernel.rows) if kernel.epilogue in ("FoldRows", "Weigh") else 1
        self.window_rows = tiles * kernel.rows
        self.window = code.buffer(self.window_rows * self.pitch)  # The temporary that epilogues read.

    def word(self, index: int, dtype: np.dtype = I64) -> Value:
        return word(self.frame, index, dtype)

    def view(self, number: int) -> View:
        first = frame.VIEWS + frame.VIEW_WORDS * number
        return View(self.word(first, POINTER), self.word(first + 1), self.word(first + 2))

    def scope(self, graph: Graph, slot: int) -> Scope:
        return scope(graph, slot, self.frame, self.job, self.live)

    def is_whole(self, view: View, dtype: np.dtype) -> Value:
        """Whether one vector access covers the sliver's lanes in this view."""
        return self.lanes.eq(self.kernel.lanes) & view.lane_stride.eq(dtype.itemsize)

    def prefetch_tile(self, view: View, dtype: np.dtype, row: Value) -> None:
        size = self.kernel.lanes * dtype.itemsize
        for n in range(self.kernel.rows):
            address = view.at(self.first_lane, row + n)
            for offset in [*range(0, size, 64), size - 1]:
                (address + offset).prefetch()

    def begin_finish(self) -> None:
        """Evaluates the part of `opkernel` that all rows of the sweep share."""
        name = "j" if self.kernel.lanes_along_j else "i"
        index = self.code.vector(range(self.kernel.lanes), I64) + self.first_lane
        inputs = {name: (index,), "batch": (self.word(frame.BATCH),)}
        self._finish = self.scope(self.kernel.finish, frame.FINISH).given(inputs, consecutive=name)

    def finished(self, row: Value, state: Sequence[Planes]) -> Sequence[Planes]:
        index = {"i" if self.kernel.lanes_along_j else "j": (row,)}
        return self._finish.given(index | named("v", state)).results

    def _evaluate(self, first: Value, n: Value) -> Sequence[Planes]:
        state = load_members(self.window + n * self.pitch, self.kernel.state, self.kernel.lanes)
        return self.finished(first + n, state)

    def finished_rows(self, first: Value, rows: Value) -> Iterator[tuple[Value, Sequence[Planes]]]:
        """A loop over the window, which begins at row `first`: each row, in order, and its `opkernel`.

        Costly rows are taken several at a time, so the caller's body may be written more than once.
        """
        code, kernel, together = self.code, self.kernel, 1
        row_cost = cost(kernel.finish) + (cost(kernel.reduce) if kernel.reduce else 0)
        if self.window_rows > kernel.rows and row_cost in _WORTH_INTERLEAVING:
            together = max(1, min(4, _CHAINS * kernel.vector // kernel.lanes))
        done = code.constant(0, I64)
        for count in sorted({together, 1}, reverse=True):
            end = rows - rows % count
            with code.loop(done, end, count) as n:
                values = [self._evaluate(first, n + offset) for offset in code.interleaved(count)]
                for offset, results in enumerate(values):
                    yield first + n + offset, results
            done = end
