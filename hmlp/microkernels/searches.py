"""The epilogues of descents that search. Lanes run along i, and j comes in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hmlp.jit.ir import F64, I64, Value, Variable
from hmlp.jit.records import Fields
from hmlp.microkernels.frame import HIT_BYTES, Hit
from hmlp.microkernels.lanes import Planes
from hmlp.microkernels.memory import read
from hmlp.microkernels.sweep import Array, Epilogue, Microkernel, Sweep

MOST_KEPT = 256  # Entries in a lane's list. An insertion moves up to that many.


class KeepBest(Epilogue):
    """Keeps each lane's `sink_extent` least (value, label) in a sorted list. It passes over NaN.

    The values are a rank, the value, the label, and whether the pair exists. The rank is the value again, or else
    its square, which is compared first so that most pairs need no root. The arrays are the values and the labels,
    over (row, place), and then each lane's row in them. A place that stays vacant gets (inf, -1).
    """

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        return (MOST_KEPT + 1) * kernel.lanes * sum(dtype.itemsize for dtype in kernel.finish.dtypes[1:3])

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        code, finish, lanes = self.code, self.kernel.finish, self.kernel.lanes
        self.real, self.label = finish.dtypes[1:3]
        self.is_squared, self.vacant = finish.results[0] != finish.results[1], int(np.iinfo(self.label).max)
        self.pitch, self.count = lanes * (self.real.itemsize + self.label.itemsize), sweep.shared.sink_extent
        # The worst entry comes first. After the best lies one that nothing beats, which ends every insertion.
        self.first, self.end = sweep.frame.buffer, sweep.frame.buffer + self.count * self.pitch
        with code.loop(0, self.count) as place:
            self._write(self.first + place * self.pitch, *self._constants(math.inf, self.vacant))
        self._write(self.end, *self._constants(-math.inf, -1))
        self.limit = Variable(code.constant(math.inf, self.real, lanes))
        with code.loop(0, sweep.lanes) as lane:
            for array, dtype in zip(self.arrays, self.dtypes, strict=True):
                self._row(array, lane).prefetch()
                (self._row(array, lane) + (self.count - 1) * dtype.itemsize).prefetch()

    def _constants(self, value: float, label: int) -> tuple[Value, Value]:
        lanes = self.kernel.lanes
        return self.code.constant(value, self.real, lanes), self.code.constant(label, self.label, lanes)

    def _row(self, array: Array, lane: Value) -> Value:
        row = (self.further(0).address + (self.sweep.first_lane + lane) * I64.itemsize).load(I64)
        return array.address + row * array.lane_stride

    def _read(self, place: Value) -> tuple[Value, Value]:
        lanes = self.kernel.lanes
        return place.load(self.real, lanes), (place + lanes * self.real.itemsize).load(self.label, lanes)

    def _write(self, place: Value, value: Value, label: Value) -> None:
        place.store(value)
        (place + self.kernel.lanes * self.real.itemsize).store(label)

    def state(self) -> Sequence[Planes]:
        """No pair whose rank is greater can enter."""
        return [(self.limit.get(),)]

    def consume(self, first: Value, rows: Value) -> None:
        for _, ((rank,), (value,), (label,), (exists,)) in self.sweep.finished_rows(first, rows):
            with self.code.when((rank <= self.limit.get()).any()):
                self._insert((exists & self.sweep.live).select(value, math.nan), label.broadcast(self.kernel.lanes))

    def _insert(self, value: Value, label: Value) -> None:
        """In all lanes at once: entries that the new one beats move a place towards the worst, which is lost."""

        def beats(other: Value, other_label: Value) -> Value:
            return (value < other) | (value.eq(other) & (label < other_label))

        place, old = Variable(self.first), self._read(self.first)
        kept = [Variable(beats(*old).select(new, x)) for new, x in zip((value, label), old, strict=True)]
        goes_on = Variable(beats(*old).any())
        with self.code.loop_while(goes_on.get):
            self.sweep.count_work(1)
            better = self._read(place.get() + self.pitch)
            moves = beats(*better)
            self._write(place.get(), *[moves.select(x, stays.get()) for x, stays in zip(better, kept, strict=True)])
            for stays, new, x in zip(kept, (value, label), better, strict=True):
                stays.set(moves.select(new, x))
            place.set(place.get() + self.pitch)
            goes_on.set(moves.any())
        worst, info = self._read(self.first)[0], np.finfo(self.real)
        squared = (worst * worst).fma(1 + 4 * float(info.eps), float(info.smallest_normal))
        self.limit.set(squared if self.is_squared else worst)

    def close(self) -> None:
        (values, labels), (real, _), lanes = self.arrays, self.dtypes, self.kernel.lanes
        with self.code.loop(0, self.sweep.lanes) as lane:
            value_at, label_at = self._row(values, lane), self._row(labels, lane)
            with self.code.loop(0, self.count) as n:
                place = self.end + (-1 - n) * self.pitch
                label = (place + (lane * self.label.itemsize + lanes * self.real.itemsize)).load(self.label)
                (value_at + n * real.itemsize).store((place + lane * self.real.itemsize).load(self.real).cast(real))
                (label_at + n * I64.itemsize).store(label.eq(self.vacant).select(-1, label).cast(I64))


class AppendHits(Epilogue):
    """The values are whether the pair is a hit, its value and its label.

    The arrays are flat ones for the last two, and then the int64 place in them at which each lane's hits begin.
    """

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.places = self.code.buffer(self.kernel.lanes * I64.itemsize)
        self.places.store(read(self.further(0).address + sweep.first_lane * I64.itemsize, I64, self.kernel.lanes)[0])

    def consume(self, first: Value, rows: Value) -> None:
        code, lanes = self.code, self.kernel.lanes
        (values, labels), (real, label_dtype) = self.arrays, self.dtypes
        for _, ((is_hit,), (value,), (label,)) in self.sweep.finished_rows(first, rows):
            left, spilled = Variable((is_hit & self.sweep.live).bits()), code.buffer(lanes * real.itemsize)
            with code.when(left.get().ne(0)):
                spilled.store(value.broadcast(lanes))
                with code.loop(0, left.get().intrinsic("ctpop")):
                    bits = left.get()
                    lane = (~bits & (bits - 1)).intrinsic("ctpop")  # The lowest set bit.
                    left.set(bits & (bits - 1))
                    cursor = self.places + lane * I64.itemsize
                    place = cursor.load(I64)
                    cursor.store(place + 1)
                    (values.address + place * real.itemsize).store((spilled + lane * real.itemsize).load(real))
                    (labels.address + place * label_dtype.itemsize).store(label)


class MarkRanges(Epilogue):
    """Evaluates nothing. For each run of rows that the descent takes, leaves a `Hit` of (block, begin, end)."""

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        """Once it is half full the workers stop for it to be drained. At most every second leaf begins a run."""
        assert kernel.descent is not None
        return 2 * HIT_BYTES * max(1 << 15, rows // kernel.descent.leaf // 2 + 2)

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.begin, self.end = Variable(sweep.first_row), Variable(sweep.first_row)

    def consume(self, first: Value, rows: Value) -> None:
        with self.code.when(first.ne(self.end.get())):
            self._record()
            self.begin.set(first)
        self.end.set(first + rows)

    def _record(self) -> None:
        frame = self.sweep.frame
        with self.code.when(self.begin.get() < self.end.get()):
            hit = Fields(Hit, frame.buffer + frame.buffered)
            hit.row, hit.column, hit.value = frame.block, self.begin.get(), self.end.get().cast(F64)
            frame.buffered += HIT_BYTES

    def close(self) -> None:
        self._record()
        self.sweep.stop_if_half_full()
