"""The epilogues that fold a vector for each pair: out[i, p] = fold over j of step(values[i, j], weights[j, p]).

Lanes run along i. A sweep's values wait in the buffer, and are then the lane operand of a second micro-kernel,
whose tile is `Ending.group` values of p. Its row operand is the weights, packed in slivers of that many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hmlp.jit.cpu import Isa
from hmlp.jit.ir import F64, I64, Value, Variable
from hmlp.microkernels.epilogues import Folding, chosen
from hmlp.microkernels.lanes import Planes
from hmlp.microkernels.lower import Scope, cost
from hmlp.microkernels.math import exponentials
from hmlp.microkernels.memory import Members, load_members, read, store_members
from hmlp.microkernels.sweep import CHAINS, Microkernel, Sweep, named, operand_inputs
from hmlp.ops.graph import Graph
from hmlp.ops.loops import Dependence

State = Sequence[Planes]

# Terms in a run, and runs that are then added in float32. Each costs at most 2.3e-8 of the sum's magnitudes.
_RUN, _RUNS = 32, 9
_UNROLL = 4
_LIGHT = 2  # A step that costs no more is quick to compile many times.
_HEAVY = 30  # A step that costs more gains nothing from sharing loads.


def group_for(step: Graph, columns: int, isa: Isa) -> int:
    """How many values of p to take at a time. Each keeps its state, and what it loads for i, in registers."""
    columns = max(columns, 1)
    if cost(step) > _HEAVY:
        return min(2, columns)
    dependence = Dependence(step.nodes)
    held = sum(node.op == "load" and dependence[n] - {"block"} == {"i", "p"} for n, node in enumerate(step.nodes))
    values = sum(name[0] == "x" for name in step.inputs)
    temporaries = min(
        2, sum({"p", "b"} & dependence[n] != set() and bool(node.args) for n, node in enumerate(step.nodes)) - 1
    )
    vectors = isa.registers // 2 - 1 - values - max(temporaries, 0)  # A vector takes two registers.
    most = max(1, min(12, vectors // (len(step.results) + held)))
    return -(-columns // -(-columns // most))


def tail_for(step: Graph, columns: int, group: int) -> int:
    """The size of a last group that is worth code of its own, or 0 if it is padded to a whole one."""
    return columns % group if cost(step) <= _LIGHT and -columns % group > columns / 40 else 0


def _run_bytes(kernel: Microkernel) -> int:
    """Of one p's state, in the step's dtypes."""
    assert kernel.ending.reduce is not None
    return kernel.lanes * sum(dtype.itemsize for dtype in kernel.ending.reduce.dtypes)


def _value_bytes(kernel: Microkernel) -> int:
    return kernel.lanes * sum(dtype.itemsize for dtype in kernel.finish.dtypes)


class FoldVectors(Folding):
    """The arrays are the states, over (i, p), and then the weights, over (sliver, place in it).

    p runs to `sink_extent`, and the states have room up to a whole sliver.
    """

    most_rows = _RUN * _RUNS  # The values then stay in L1 too.

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.group, self.pitch, self.subtotals = self.kernel.ending.group, _value_bytes(self.kernel), sweep.frame.buffer
        self.values = self.subtotals + self.group * _run_bytes(self.kernel)
        self.weights = [(self.further(n), dtype) for n, dtype in enumerate(self.kernel.ending.weights)]

    @staticmethod
    def buffer_bytes(kernel: Microkernel, rows: int, lanes: int) -> int:
        return kernel.ending.group * _run_bytes(kernel) + rows * _value_bytes(kernel)

    def consume(self, first: Value, rows: Value) -> None:
        for row, values in self.sweep.finished_rows(first, rows):
            self._keep(row, values)

    def _keep(self, row: Value, values: State) -> None:
        store_members(self.values + (row - self.sweep.first_row) * self.pitch, values, self.kernel.lanes)

    def close(self) -> None:
        sweep, code, extent = self.sweep, self.code, self.sweep.shared.sink_extent
        index = code.vector(range(self.kernel.lanes), I64) + sweep.first_lane
        lanes = self.scope.given({"i": (index,), "block": (sweep.frame.block,)}, consecutive="i")
        tail = self.kernel.ending.tail
        with code.loop(0, extent - tail, self.group) as first:
            self._take(lanes, first, self.group)
        if tail:
            self._take(lanes, extent - tail, tail)

    def _take(self, lanes: Scope, first: Value, count: int) -> None:
        """Folds the sweep's values into the states of `count` values of p. Those past the last repeat it."""
        sweep, last = self.sweep, self.sweep.shared.sink_extent - 1
        steps = [lanes.given({"p": ((first + n).intrinsic("smin", last),)}) for n in range(count)]
        places = [[array.at(sweep.first_lane, first + n) for array in self.arrays] for n in range(count)]
        if self.total is not None:
            return self._add_in_runs(steps, first, places)
        states = self._fold(steps, first, list(map(self._kept, places)), self.code.constant(0, I64), sweep.rows)
        for place, state in zip(places, states, strict=True):
            self._write(place, state)

    def _kept(self, place: Sequence[Value]) -> State:
        return self._read(place)

    def _add_in_runs(self, steps: Sequence[Scope], first: Value, places: Sequence[Sequence[Value]]) -> None:
        """Widening every run's sums would take a fifth of the time, so they are first added as they are."""
        sweep, lanes, zero = self.sweep, self.kernel.lanes, self._begin_run(())
        assert self.kernel.ending.reduce is not None
        dtypes = self.kernel.ending.reduce.dtypes
        subtotals = [self.subtotals + n * _run_bytes(self.kernel) for n in range(len(steps))]
        for subtotal, place in zip(subtotals, places, strict=True):
            store_members(subtotal, zero, lanes)
            for address, dtype in zip(place, self.dtypes, strict=True):
                for line in range(0, lanes * dtype.itemsize, 64):
                    (address + line).prefetch()

        def add_run(begin: Value, count: Value | int, unroll: int) -> None:
            runs = self._fold(steps, first, [zero] * len(steps), begin, count, unroll)
            self.code.line('fence syncscope("singlethread") seq_cst')  # Or LLVM keeps the subtotals twice.
            for subtotal, run in zip(subtotals, runs, strict=True):
                pairs = zip(load_members(subtotal, dtypes, lanes), run, strict=True)
                store_members(subtotal, [tuple(map(Value.__add__, old, new)) for old, new in pairs], lanes)

        whole = sweep.rows - sweep.rows % _RUN
        with self.code.loop(0, whole, _RUN) as begin:
            add_run(begin, _RUN, _UNROLL if cost(self.kernel.ending.reduce) <= _LIGHT else 1)
        with self.code.when(whole < sweep.rows):
            add_run(whole, sweep.rows - whole, 1)
        for subtotal, place in zip(subtotals, places, strict=True):
            self._write(place, self._end_run(self._kept(place), load_members(subtotal, dtypes, lanes)))

    def _fold(
        self, steps: Sequence[Scope], first: Value, start: Sequence[State], begin: Value, count: Any, unroll: int = 1
    ) -> list[State]:
        """The micro-kernel, over `count` of the sweep's rows from `begin`. That is a multiple of `unroll`."""
        sweep, states = self.sweep, list(map(Members, start))
        slivers = [(array.address + first // self.group * array.lane_stride, dtype) for array, dtype in self.weights]
        with self.code.loop(0, count, unroll) as turn:
            for n in (begin + turn + offset for offset in range(unroll)):
                row = sweep.first_row + n
                values = load_members(self.values + n * self.pitch, self.kernel.finish.dtypes, self.kernel.lanes)
                inputs = named("x", values) | {"j": (row,), "exists": (sweep.exists(row),)}
                for offset, (step, state) in enumerate(zip(steps, states, strict=True)):
                    place = row * self.group + offset
                    weights = [read(sliver + place * dtype.itemsize, dtype, 1) for sliver, dtype in slivers]
                    new = step.given(inputs | operand_inputs("b", weights) | named("c", state.get())).results
                    state.set(chosen(sweep.exists(row), new, state.get()) if self.kernel.is_banded else new)
        return [state.get() for state in states]


class SoftmaxVectors(FoldVectors):
    """The first value is a score, and the step, a sum, gets exp(score - the row's peak so far) in its place.

    Two more arrays hold each row's peak, and its float64 sum of those exponentials. All that a row has added
    so far shrinks when its peak rises.
    """

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.score, count = self.kernel.finish.dtypes[0], len(self.weights)
        self.peak_at = self.further(count).address + sweep.first_lane * self.score.itemsize
        self.sum_at = self.further(count + 1).address + sweep.first_lane * F64.itemsize
        self.earlier_peak = self.peak_at.load(self.score, self.kernel.lanes)
        self.peak = Variable(self.earlier_peak)

    def _keep(self, row: Value, values: State) -> None:
        score = values[0][0].broadcast(self.kernel.lanes)
        if self.kernel.is_banded:
            score = self.sweep.exists(row).select(score, -math.inf)
        self.peak.set((score > self.peak.get()).select(score, self.peak.get()))
        super()._keep(row, [(score,), *values[1:]])

    def close(self) -> None:
        code, rows, lanes, peak = self.code, self.sweep.rows, self.kernel.lanes, self.peak.get()
        self.shrinkage = exponentials.bounded_exp(self.earlier_peak.cast(F64) - peak.cast(F64))
        total = Variable(self.sum_at.load(F64, lanes) * self.shrinkage)

        def exponentiated(n: Value) -> Value:
            place = self.values + n * self.pitch
            place.store(weight := exponentials.bounded_exp(place.load(self.score, lanes) - peak))
            return weight

        together = max(1, min(_UNROLL, CHAINS * self.kernel.vector // lanes))
        whole = rows - rows % _RUN
        with code.loop(0, whole, _RUN) as begin:
            run = Variable(code.constant(0, self.score, lanes))
            with code.loop(0, _RUN, together) as n:
                run.set(sum([exponentiated(begin + n + turn) for turn in code.interleaved(together)], run.get()))
            total.set(total.get() + run.get().cast(F64))
        with code.loop(whole, rows) as n:
            total.set(total.get() + exponentiated(n).cast(F64))
        self.write_lanes(self.peak_at, self.score, (peak,))
        self.write_lanes(self.sum_at, F64, (total.get(),))
        super().close()

    def _kept(self, place: Sequence[Value]) -> State:
        return [tuple(plane * self.shrinkage for plane in member) for member in self._read(place)]
