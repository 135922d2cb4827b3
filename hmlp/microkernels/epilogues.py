"""The epilogues: a finished tile is stored, folded, counted or searched."""

from __future__ import annotations

from collections.abc import Sequence

from hmlp.jit.ir import BOOL, F64, I64, Value, Variable
from hmlp.jit.records import Fields
from hmlp.microkernels.frame import HIT_BYTES, Hit
from hmlp.microkernels.lanes import Planes, plane_dtypes
from hmlp.microkernels.lower import arithmetic_cost
from hmlp.microkernels.memory import Members, copy_element, read, write
from hmlp.microkernels.sweep import Epilogue, Microkernel, Sweep, named

_CHEAP_FINISH = 12  # Instructions that are worth doing twice to save a tile's trip through memory.


class StoreTiles(Epilogue):
    """Writes each value to its place."""

    streams_out = True

    def _address(self, number: int, row: Value) -> Value:
        return self.arrays[number].at(self.sweep.first_lane, row)

    def prefetch(self, first: Value) -> None:
        for array, dtype in zip(self.arrays, self.dtypes, strict=True):
            self.sweep.prefetch_tile(array, dtype, first)

    def destination(self, first: Value, rows: Value) -> tuple[Value, Value, Value]:
        kernel, (never, tile, pitch) = self.kernel, super().destination(first, rows)
        finish, array, (dtype, *others) = kernel.finish, self.arrays[0], self.dtypes
        is_identity = finish.nodes[finish.results[0]].attr == "v0" and not finish.faults
        if not is_identity or self.dtypes != kernel.state or others or dtype.kind == "c":
            return never, tile, pitch
        # A band leans to the right, so the last row begins latest and the first row ends soonest.
        begin, end = self.sweep.lanes_of(first + (kernel.rows - 1))[0], self.sweep.lanes_of(first)[1]
        direct = begin.eq(0) & end.eq(kernel.lanes) & rows.eq(kernel.rows) & array.lane_stride.eq(dtype.itemsize)
        return direct, direct.select(self._address(0, first), tile), direct.select(array.row_stride, pitch)

    def consume(self, first: Value, rows: Value) -> None:
        code, lanes = self.code, self.kernel.lanes
        for row, values in self.sweep.finished_rows(first, rows):
            begin, end = self.sweep.lanes_of(row)
            for number, (array, dtype) in enumerate(zip(self.arrays, self.dtypes, strict=True)):
                address, spilled = self._address(number, row), code.buffer(lanes * dtype.itemsize)
                whole = begin.eq(0) & end.eq(lanes) & array.lane_stride.eq(dtype.itemsize)
                write(whole.select(address, spilled), dtype, values[number], lanes)
                is_left = ~whole
                if lanes > 1 and dtype.kind in "fiu" and dtype.itemsize >= 4:  # AVX2 masks nothing narrower.
                    is_left = array.lane_stride.ne(dtype.itemsize)
                    with code.when(~whole & ~is_left):
                        write(address, dtype, values[number], lanes, self.sweep.exists(row))
                with code.when(is_left), code.loop(begin, end) as lane:
                    copy_element(address + lane * array.lane_stride, spilled + lane * dtype.itemsize, dtype.itemsize)


class StoreRows(StoreTiles):
    """Writes (i, j) to place offsets[i] + j of flat arrays, which the int64 offsets follow. Lanes run along j."""

    streams_out = False
    prefetch, destination = Epilogue.prefetch, Epilogue.destination

    def _address(self, number: int, row: Value) -> Value:
        array, offset = self.arrays[number], (self.further(0).address + row * I64.itemsize).load(I64)
        return array.address + (offset + self.sweep.first_lane) * array.lane_stride


class Folding(Epilogue):
    """Runs `opreduce`: on the kept state itself, or in short runs that are merged into a wider total."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        reduce, self.total = self.kernel.ending.reduce, self.kernel.ending.total
        assert reduce is not None
        self.scope, self.run_planes = sweep.pair_scope(reduce, "reduce"), list(map(plane_dtypes, reduce.dtypes))

    def _read(self, place: Sequence[Value]) -> list[Planes]:
        """The kept state, from each member's address."""
        return [read(address, dtype, self.kernel.lanes) for address, dtype in zip(place, self.dtypes, strict=True)]

    def _write(self, place: Sequence[Value], state: Sequence[Planes]) -> None:
        for address, dtype, member in zip(place, self.dtypes, state, strict=True):
            self.write_lanes(address, dtype, member)

    def _begin_run(self, kept: Sequence[Planes]) -> Sequence[Planes]:
        if self.total is None:
            return kept
        start, lanes = self.total[1], self.kernel.lanes
        return [tuple(self.code.constant(start, plane, lanes) for plane in planes) for planes in self.run_planes]

    def _step(self, state: Sequence[Planes], values: Sequence[Planes], exists: Value) -> Sequence[Planes]:
        return self.scope.given(named("c", state) | named("x", values) | {"exists": (exists,)}).results

    def _end_run(self, kept: Sequence[Planes], state: Sequence[Planes]) -> Sequence[Planes]:
        if self.total is None:
            return state
        widened = [tuple(plane.cast(old[0].dtype) for plane in new) for old, new in zip(kept, state, strict=True)]
        return self.sweep.scope(self.total[0], "reduce").given(named("c", kept) | named("x", widened)).results


def chosen(mask: Value, new: Sequence[Planes], old: Sequence[Planes]) -> list[Planes]:
    return [tuple(map(mask.select, after, before)) for after, before in zip(new, old, strict=True)]


class FoldRows(Folding):
    """Lanes run along i, so each lane folds its j in order. The arrays have a spare sliver at their end."""

    sums_rows = True

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.place = [x.address + sweep.first_lane * d.itemsize for x, d in zip(self.arrays, self.dtypes, strict=True)]
        self.kept = Members(self._read(self.place))

    def consume(self, first: Value, rows: Value) -> None:
        state = Members(self._begin_run(self.kept.get()))
        for row, values in self.sweep.finished_rows(first, rows):
            exists, old = self.sweep.exists(row), state.get()
            new = self._step(old, values, exists)
            state.set(chosen(exists, new, old) if self.kernel.is_banded else new)
        self.kept.set(self._end_run(self.kept.get(), state.get()))

    def state(self) -> Sequence[Planes]:
        return self.kept.get()

    def close(self) -> None:
        self._write(self.place, self.kept.get())


class FoldLanes(Folding):
    """Lanes run along j, and each row keeps one state for each lane. For few rows and a known op."""

    def consume(self, first: Value, rows: Value) -> None:
        for row, values in self.sweep.finished_rows(first, rows):
            place, exists = [array.address + row * array.row_stride for array in self.arrays], self.sweep.exists(row)
            old = self._read(place)
            new = self._end_run(old, self._step(self._begin_run(old), values, exists))
            self._write(place, chosen(exists, new, old))


class CountBins(Epilogue):
    """The values are an int64 bin, and perhaps a weight. The array is over (block of rows, bin)."""

    def consume(self, first: Value, rows: Value) -> None:
        (array,), (dtype,), code, lanes = self.arrays, self.dtypes, self.code, self.kernel.lanes
        pitch = array.row_stride if self.kernel.ending.lanes_along_j else array.lane_stride
        bins = array.address + self.sweep.frame.block * pitch
        for row, values in self.sweep.finished_rows(first, rows):
            places, weights = code.buffer(lanes * I64.itemsize), code.buffer(lanes * dtype.itemsize)
            places.store(values[0][0].broadcast(lanes))
            if len(values) > 1:
                weights.store(values[1][0].broadcast(lanes))
            with code.loop(*self.sweep.lanes_of(row)) as lane:
                total = bins + (places + lane * I64.itemsize).load(I64) * dtype.itemsize
                total.store(total.load(dtype) + ((weights + lane * dtype.itemsize).load(dtype) if values[1:] else 1))


class CollectHits(Epilogue):
    """Leaves a `Hit` in the buffer for each value that is at most its row's limit. Lanes run along j.

    A second value, if there is one, is a bool that a hit needs too.
    """

    most_rows = 96  # Bounds the buffer.

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        """Once it is half full the workers stop for it to be drained, but not before their blocks are done."""
        return 2 * rows * lanes * HIT_BYTES

    def _passes(self, value: Value, limit: Value) -> Value:
        return value <= limit

    def _limit(self, row: Value) -> Value:
        return (self.arrays[0].address + row * self.arrays[0].row_stride).load(self.dtypes[0])

    def _column(self, j: Value) -> Value:
        return j

    def _hits(self, row: Value, values: Sequence[Planes]) -> Value:
        passed = self._passes(values[0][0].broadcast(self.kernel.lanes), self._limit(row))
        return passed & values[1][0] if len(values) > 1 else passed

    def needs(self, tile: Sequence[Sequence[Planes]], first: Value, is_final: Value) -> Value:
        """Most tiles have no hit, which one branch can tell if `opkernel` is cheap enough to do twice."""
        needed, kernel = Variable(super().needs(tile, first, is_final)), self.kernel
        if arithmetic_cost(kernel.finish) <= _CHEAP_FINISH and kernel.tile_dtypes == kernel.state:
            with self.code.when(is_final):
                passed = self.code.constant(0, BOOL)
                for n, state in enumerate(tile):
                    passed |= self._hits(first + n, self.sweep.finished(first + n, state))
                needed.set(passed.any())
        return needed.get()

    def consume(self, first: Value, rows: Value) -> None:
        for row, values in self.sweep.finished_rows(first, rows):
            value, passed = values[0][0].broadcast(self.kernel.lanes), self._hits(row, values)
            with self.code.when(passed.any()):
                self._record(row, value, passed & self.sweep.exists(row))

    def _record(self, row: Value, value: Value, passed: Value) -> None:
        frame, size = self.sweep.frame, value.dtype.itemsize
        spilled, mask, begin = self.code.buffer(value.lanes * size), Variable(passed.bits()), frame.buffered
        spilled.store(value)
        end = begin + mask.get().intrinsic("ctpop") * HIT_BYTES
        with self.code.loop(begin, end, HIT_BYTES) as offset:
            left = mask.get()
            lane = (~left & (left - 1)).intrinsic("ctpop")  # The lowest set bit.
            mask.set(left & (left - 1))
            hit = Fields(Hit, frame.buffer + offset)
            hit.row, hit.column = row, self._column(self.sweep.first_lane + lane)
            hit.value = (spilled + lane * size).load(value.dtype).cast(F64)
        frame.buffered = end

    def close(self) -> None:
        self.sweep.stop_if_half_full()


class OfferHits(CollectHits):
    """Collects what may beat a row's limit, and after each sweep gives it to the sink's routine, which lowers that.

    The routine takes the address of the sink's views, the hits' address and bytes, and `sink_extent`.
    """

    most_rows = Epilogue.most_rows

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        return rows * kernel.lanes * HIT_BYTES

    def _passes(self, value: Value, limit: Value) -> Value:
        """j only grows, so a tie with the limit cannot enter. NaN may."""
        return ~(value >= limit)

    def close(self) -> None:
        frame, shared = self.sweep.frame, self.sweep.shared
        with self.code.when(frame.buffered.ne(0)):
            views = self.sweep.view_address(len(self.kernel.start))
            arguments = ", ".join(map(str, (views, frame.buffer, frame.buffered, shared.sink_extent)))
            self.code.line(f"call void {shared.sink_routine.ref}({arguments})")
            frame.buffered = self.code.constant(0, I64)


class OfferLabelled(OfferHits):
    """The same where the columns are out of order. The sink's last array has each one's label."""

    def _passes(self, value: Value, limit: Value) -> Value:
        return ~(value > limit)

    def _column(self, j: Value) -> Value:
        return (self.further(3).address + j * I64.itemsize).load(I64)
