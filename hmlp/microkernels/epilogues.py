"""What becomes of a finished tile: it is stored, folded, weighted or searched.

An epilogue writes its code in three places: before the sweep (its constructor), after each window of
tiles on the last pass (`consume`) and after the sweep (`close`). Its arrays are the views after start's.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.microkernels import frame
from hmlp.microkernels.ir import BOOL, F64, I64, POINTER, Value, Variable
from hmlp.microkernels.lower import Planes, cost
from hmlp.microkernels.memory import Members, copy_element, plane_dtypes, read, write
from hmlp.microkernels.sweep import FLOAT32_RUN, Sweep, named, word


class Epilogue:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.code, self.kernel = sweep, sweep.code, sweep.kernel
        self.views = [sweep.view(len(sweep.kernel.start) + n) for n in range(len(sweep.kernel.out))]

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

    def close(self) -> None:
        """Runs after the last tile."""


class Store(Epilogue):
    """Writes the values that lie in the band."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.low = word(sweep.job, frame.BAND_LOW) - sweep.first_lane
        self.high = word(sweep.job, frame.BAND_HIGH) - sweep.first_lane

    def _lanes(self, row: Value) -> tuple[Value, Value]:
        return (row + self.low).intrinsic("smax", 0), (row + self.high + 1).intrinsic("smin", self.sweep.lanes)

    def _address(self, number: int, row: Value) -> Value:
        return self.views[number].at(self.sweep.first_lane, row)

    def prefetch(self, first: Value) -> None:
        for view, dtype in zip(self.views, self.kernel.out, strict=True):
            self.sweep.prefetch_tile(view, dtype, first)

    def destination(self, first: Value, rows: Value) -> tuple[Value, Value, Value]:
        kernel, (never, tile, pitch) = self.kernel, super().destination(first, rows)
        finish, view = kernel.finish, self.views[0]
        is_identity = finish.nodes[finish.results[0]].attr == "v0" and not finish.faults
        if not (is_identity and kernel.out == kernel.state and len(plane_dtypes(kernel.out)) == 1):
            return never, tile, pitch
        inside = self._lanes(first + (kernel.rows - 1))[0].eq(0) & self._lanes(first)[1].eq(kernel.lanes)
        direct = inside & rows.eq(kernel.rows) & view.lane_stride.eq(kernel.out[0].itemsize)
        return direct, direct.select(self._address(0, first), tile), direct.select(view.row_stride, pitch)

    def consume(self, first: Value, rows: Value) -> None:
        code, lanes = self.code, self.kernel.lanes
        for row, values in self.sweep.finished_rows(first, rows):
            begin, end = self._lanes(row)
            for number, (view, dtype) in enumerate(zip(self.views, self.kernel.out, strict=True)):
                address, spilled = self._address(number, row), code.buffer(lanes * dtype.itemsize)
                whole = begin.eq(0) & end.eq(lanes) & view.lane_stride.eq(dtype.itemsize)
                write(whole.select(address, spilled), dtype, values[number], lanes)
                with code.when(~whole), code.loop(begin, end) as lane:
                    copy_element(address + lane * view.lane_stride, spilled + lane * dtype.itemsize, dtype.itemsize)


class Condense(Store):
    """Writes the strict upper triangle of an EXTENT-square matrix, row after row. Lanes run along j."""

    def _address(self, number: int, row: Value) -> Value:
        view, extent = self.views[number], word(self.sweep.job, frame.EXTENT)
        position = ((2 * extent - 3 - row) * row >> 1) - 1 + self.sweep.first_lane
        return view.address + position * view.lane_stride

    prefetch, destination = Epilogue.prefetch, Epilogue.destination


class _Fold(Epilogue):
    """Runs `opreduce`. A member whose array is wider than its dtype is a float32 sum kept in float64."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        assert self.kernel.reduce is not None
        self.dtypes = self.kernel.reduce.dtypes
        self.is_wide = [kept != dtype for kept, dtype in zip(self.kernel.out, self.dtypes, strict=True)]
        self.scope = sweep.scope(self.kernel.reduce, frame.REDUCE)

    def _open(self, kept: Sequence[Planes]) -> list[Planes]:
        """The state that `opreduce` starts from."""
        zero = self.code.constant(-0.0, np.float32, self.kernel.lanes)
        return [(zero,) * len(member) if wide else member for member, wide in zip(kept, self.is_wide, strict=True)]

    def _step(self, state: Sequence[Planes], values: Sequence[Planes]) -> Sequence[Planes]:
        return self.scope.given(named("c", state) | named("x", values)).results

    def _keep(self, kept: Sequence[Planes], state: Sequence[Planes]) -> list[Planes]:
        return [
            tuple(total + part.cast(F64) for total, part in zip(old, new, strict=True)) if wide else new
            for old, new, wide in zip(kept, state, self.is_wide, strict=True)
        ]


class FoldRows(_Fold):
    """Lanes run along i, so each lane folds its j in order. The arrays are padded to whole slivers."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.arrays = [
            (view.address + sweep.first_lane * dtype.itemsize, dtype)
            for view, dtype in zip(self.views, self.kernel.out, strict=True)
        ]
        self.kept = Members([read(address, dtype, self.kernel.lanes) for address, dtype in self.arrays])

    def consume(self, first: Value, rows: Value) -> None:
        state = Members(self._open(self.kept.get()))
        for _, values in self.sweep.finished_rows(first, rows):
            state.set(self._step(state.get(), values))
        self.kept.set(self._keep(self.kept.get(), state.get()))

    def close(self) -> None:
        for (address, dtype), member in zip(self.arrays, self.kept.get(), strict=True):
            write(address, dtype, member, self.kernel.lanes)


class FoldLanes(_Fold):
    """Lanes run along j, and each row keeps one state for each lane. For few rows and a known op."""

    def consume(self, first: Value, rows: Value) -> None:
        lanes, dtypes = self.kernel.lanes, self.kernel.out
        for row, values in self.sweep.finished_rows(first, rows):
            addresses = [view.address + row * view.row_stride for view in self.views]
            old = [read(address, dtype, lanes) for address, dtype in zip(addresses, dtypes, strict=True)]
            new = self._keep(old, self._step(self._open(old), values))
            for address, dtype, before, after in zip(addresses, dtypes, old, new, strict=True):
                write(address, dtype, tuple(map(self.sweep.live.select, after, before)), lanes)


class Weigh(Epilogue):
    """Collects the sweep's values, then multiplies them by EXTENT columns of weights. Lanes run along i.

    The views are the float64 totals, over (i, column), and the weights, over (column, j).
    """

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.dtype = self.kernel.out[1]
        self.pitch = self.kernel.lanes * self.dtype.itemsize
        self.values = sweep.word(frame.BUFFER, POINTER)

    def consume(self, first: Value, rows: Value) -> None:
        for row, ((value,),) in self.sweep.finished_rows(first, rows):
            (self.values + (row - self.sweep.first_row) * self.pitch).store(value.broadcast(self.kernel.lanes))

    def _multiply(self, column: Value, count: int) -> None:
        sweep, lanes, (totals, weights) = self.sweep, self.kernel.lanes, self.views
        run = FLOAT32_RUN if self.dtype.itemsize == 4 else 1 << 30
        with self.code.loop(0, sweep.rows, run) as begin:
            sums = [Variable(self.code.constant(0, self.dtype, lanes)) for _ in range(count)]
            with self.code.loop(begin, (begin + run).intrinsic("smin", sweep.rows)) as n:
                value = (self.values + n * self.pitch).load(self.dtype, lanes)
                for offset, total in enumerate(sums):
                    weight = weights.at(column + offset, sweep.first_row + n).load(self.dtype)
                    total.set(value.fma(weight, total.get()))
            for offset, total in enumerate(sums):
                address = totals.at(sweep.first_lane, column + offset)
                address.store(address.load(F64, lanes) + total.get().cast(F64))

    def close(self) -> None:
        """Takes as many columns at a time as the tile has rows, then the rest by powers of two."""
        done, columns = self.code.constant(0, I64), word(self.sweep.job, frame.EXTENT)
        for count in [self.kernel.rows, *(n for n in (8, 4, 2, 1) if n < self.kernel.rows)]:
            end = columns - (columns - done) % count
            with self.code.loop(done, end, count) as column:
                self._multiply(column, count)
            done = end


class Within(Epilogue):
    """Records each value that is at most its row's limit. Lanes run along j."""

    def _passes(self, value: Value, limit: Value) -> Value:
        return value <= limit

    def _limit(self, row: Value) -> Value:
        return (self.views[0].address + row * self.views[0].row_stride).load(self.kernel.out[0])

    def needs(self, tile: Sequence[Sequence[Planes]], first: Value, is_final: Value) -> Value:
        """Most tiles have no hit, which one branch can tell if `opkernel` is cheap enough to do twice."""
        needed, kernel = Variable(super().needs(tile, first, is_final)), self.kernel
        if cost(kernel.finish) <= 12 and kernel.step.dtypes == kernel.state:
            with self.code.when(is_final):
                passed = self.code.constant(0, BOOL)
                for n, state in enumerate(tile):
                    value = self.sweep.finished(first + n, state)[0][0]
                    passed |= self._passes(value, self._limit(first + n))
                needed.set(passed.any())
        return needed.get()

    def consume(self, first: Value, rows: Value) -> None:
        code, sweep, lanes, dtype = self.code, self.sweep, self.kernel.lanes, self.kernel.out[0]
        for row, values in sweep.finished_rows(first, rows):
            value = values[0][0].broadcast(lanes)
            passed = self._passes(value, self._limit(row))
            with code.when(passed.any()):
                spilled, mask = code.buffer(lanes * dtype.itemsize), Variable((passed & sweep.live).bits())
                spilled.store(value)
                hits = sweep.word(frame.HITS)
                end = hits + mask.get().intrinsic("ctpop")
                with code.loop(hits, end) as hit:
                    left = mask.get()
                    lane = (~left & (left - 1)).intrinsic("ctpop")  # The lowest set bit.
                    mask.set(left & (left - 1))
                    record = sweep.word(frame.BUFFER, POINTER) + hit * frame.HIT_BYTES
                    record.store(row)
                    (record + 8).store(sweep.first_lane + lane)
                    (record + 16).store((spilled + lane * dtype.itemsize).load(dtype).cast(F64))
                (sweep.frame + 8 * frame.HITS).store(end)


class Nearest(Within):
    """Records what may enter a row's heap. j only grows, so a tie with the limit cannot; NaN may."""

    def _passes(self, value: Value, limit: Value) -> Value:
        return ~(value >= limit)


EPILOGUES: dict[str, type[Epilogue]] = {
    kind.__name__: kind for kind in (Store, Condense, FoldRows, FoldLanes, Weigh, Within, Nearest)
}
