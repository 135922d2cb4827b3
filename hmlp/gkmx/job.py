"""Fills in a table's addresses and captured values, and runs it in slices."""

from __future__ import annotations

import ctypes
import time
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hmlp.gkmx import table
from hmlp.gkmx.launch import launch
from hmlp.gkmx.layout import arrays_of, lay_out, sides
from hmlp.gkmx.nest import nest
from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.progress import tracking
from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import host
from hmlp.jit.records import offset
from hmlp.microkernels import tile
from hmlp.microkernels.captured import data_address, encode
from hmlp.microkernels.frame import Shared, Slots
from hmlp.microkernels.sweep import Microkernel
from hmlp.ops.graph import Op
from hmlp.packing import converters
from hmlp.problem.problem import Drain, Opened, Problem
from hmlp.tape.recording import Tape, tracked_in
from hmlp.tape.steps import current_watch
from hmlp.tape.tracked import value_of

SLICE_SECONDS = 0.15  # Between returns to Python, where Ctrl-C is seen and the progress bar moves.
FIRST_BUDGET = 1 << 31  # The work in the first slice. Later ones follow the clock.
KEPT_SCRATCH = 64 << 20  # Fresh pages cost more than packing into them, so this much is kept for the next call.
_VALUES_WORD = (offset(table.Job, "shared") + offset(Shared, "values")) // 8
_STOP_WORD = (offset(table.Job, "shared") + offset(Shared, "stop")) // 8
_SCRATCH_WORD = offset(table.Job, "scratch") // 8
_CELL_BYTES = 16  # Of each initial or captured value.
_spare_scratch: list[tuple[np.ndarray, int]] = []


@lru_cache(maxsize=128)
def compiled(source: Microkernel | converters.Converter) -> Compiled:
    function = tile.generate(source) if isinstance(source, Microkernel) else converters.generate(source)
    return Compiled(function, host().target)


def _take_scratch(size: int) -> tuple[np.ndarray, int]:
    """Memory and its address, which is a multiple of 64."""
    try:
        scratch = _spare_scratch.pop()
        if len(scratch[0]) >= size:
            return scratch
    except IndexError:
        pass
    memory = np.empty(size + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    return memory[skip : skip + size], memory.ctypes.data + skip


def _keep_scratch(scratch: tuple[np.ndarray, int]) -> None:
    if len(_spare_scratch) < 2 and len(scratch[0]) <= KEPT_SCRATCH:
        _spare_scratch.append(scratch)


def _ops(problem: Problem, plan: Schedule) -> tuple[Op | None, ...]:
    """In the order of `Slots`."""
    algebra, shortcut, (lane, row) = problem.algebra, problem.shortcut, sides(problem, plan)
    hazard, fast = (shortcut.hazard, shortcut.step) if shortcut else (None, None)
    return (
        lane.prepare,
        row.prepare,
        hazard,
        algebra.fold.step,
        fast,
        algebra.finish,
        algebra.reduce and algebra.reduce.step,
        problem.descent and problem.descent.test,
        problem.descent and problem.descent.screen,
    )


class Runner:
    """Runs any problems that have the layout of those it was made for. They share the first one's ops."""

    def __init__(self, plan: Schedule, problems: Sequence[Problem], sinks: Sequence[Opened]) -> None:
        self.plan, self.layout, self.nest = plan, lay_out(plan, problems, sinks), nest()
        self._linked: tuple[array, list[Callable[[], Any]]] | None = None

    def run(self, problems: Sequence[Problem], sinks: Sequence[Opened]) -> None:
        arrays, ops, init = [], _ops(problems[0], self.plan), problems[0].algebra.fold.init
        for problem, sink in zip(problems, sinks, strict=True):
            arrays += arrays_of(problem, sink, self.plan)
        if watch := current_watch():
            numbers = [value_of(x).tobytes() for x in _cells(init, ops) if isinstance(x, np.generic)]
            watch.launches.append((self.plan, self.layout.words.tobytes(), *numbers))
            if watch.tape:
                return self._record(watch.tape, problems[0], sinks, arrays, ops)
        words, routines = self._table(arrays, init, ops)
        memory, words[_SCRATCH_WORD] = scratch = _take_scratch(self.plan.workers * self.plan.scratch.total)
        self.run_slices(words, memory, ops, sinks[0].drain, owner=(routines, words, scratch, problems, sinks))
        _keep_scratch(scratch)

    def _table(
        self, arrays: Sequence[np.ndarray], init: Sequence[np.generic], ops: Sequence[Op | None]
    ) -> tuple[array, list[Compiled | None]]:
        """The table, but for its scratch, and the code that it names."""
        words, routines = self._link()
        for index, each in zip(self.layout.addresses, arrays, strict=True):
            words[index] = data_address(each)
        for member in init:
            words.frombytes(member.data.tobytes().ljust(_CELL_BYTES, b"\0"))
        for slot, op in enumerate(ops, _VALUES_WORD):
            if op is not None and op.values:
                words[slot] = 8 * len(words)
                words.frombytes(encode(op))
        return words, routines

    def _record(
        self, tape: Tape, problem: Problem, sinks: Sequence[Opened], arrays: list[Any], ops: Sequence[Op | None]
    ) -> None:
        init = problem.algebra.fold.init
        errors = [getattr(error, "args", ()) for op in ops if op for error in op.errors]
        if sinks[0].drain or problem.descent or self.plan.code.costs.has_scalar_call or tracked_in(errors):
            tape.refuse("the engine would return to Python for more than a fixed error")
        plain_ops = [op and op._replace(values=tuple(map(value_of, op.values))) for op in ops]
        words, routines = self._table(list(map(value_of, arrays)), list(map(value_of, init)), plain_ops)
        starts = [len(self.layout.words), *[words[slot] // 8 for slot, op in enumerate(ops, _VALUES_WORD) if op]]
        places = list(zip(self.layout.addresses, arrays, strict=True))
        for start, values in zip(starts, [init, *[op.values for op in ops if op]], strict=True):
            places += [(start + n * _CELL_BYTES // 8, value) for n, value in enumerate(values)]
        constants = [tape.constant(x) for _, x in places if type(x) is np.ndarray]
        again = _Launch(self, [op and op._replace(values=()) for op in ops], (routines, constants))
        written = [x for sink in sinks for x in sink.arrays[: len(sink.arrays) - sink.only_read]]
        tape.launch(again.run, words, [(index, x) for index, x in places if tracked_in(x)], written)

    def _link(self) -> tuple[array, list[Compiled | None]]:
        """A copy of the table that names its machine code, and that code. The cache may drop it unless it is held."""
        if (linked := self._linked) and None not in (routines := [reference() for reference in linked[1]]):
            return linked[0][:], routines
        code, words = self.plan.code, self.layout.words[:]
        routines = [source and compiled(source) for source in (code.kernel, code.fast_kernel, *code.converters)]
        job, addresses = table.Job.from_buffer(words), [routine.address if routine else 0 for routine in routines]
        job.sweep, job.fast_sweep, job.lane_side.converter, job.row_side.converter = addresses
        job.budget = 1 if code.costs.has_scalar_call else FIRST_BUDGET
        self._linked = words, [weakref.ref(routine) for routine in routines if routine]
        return words[:], routines

    def run_slices(
        self, words: array, scratch: np.ndarray, ops: Sequence[Op | None], drain: Drain | None, owner: object
    ) -> None:
        """Runs the job from its start, or from where it has stopped."""
        job = table.Job.from_buffer(words)
        shared, address, reported = job.shared, ctypes.addressof(job), 0
        with tracking(self.plan.steps) as bar:
            while True:
                started = time.perf_counter()
                launch(self.nest, address, self.plan.workers, owner)
                if shared.stop or drain:
                    workers = [table.Worker.from_address(address + at) for at in self.layout.workers]
                    _raise_fault(workers, ops)
                    _drain(workers, scratch, drain)
                if not shared.stop:
                    return bar.advance(self.plan.steps - reported)
                growth = min(4.0, SLICE_SECONDS / max(time.perf_counter() - started, 1e-6))
                job.budget = min(int(growth * job.budget) + 1, 8 * FIRST_BUDGET)  # Later blocks may be slower.
                shared.stop, done = 0, sum(worker.done for worker in workers)
                bar.advance(done - reported)
                reported = done


class _Launch:
    """A job on a tape. It keeps the ops for their errors, and holds all else that its table points to."""

    __slots__ = ("_held", "_ops", "_runner", "_scratch_bytes", "_work", "_workers")

    def __init__(self, runner: Runner, ops: Sequence[Op | None], held: object) -> None:
        self._runner, self._ops, self._held, self._work = runner, ops, held, runner.nest.work
        self._workers, self._scratch_bytes = runner.plan.workers, runner.plan.workers * runner.plan.scratch.total

    def run(self, words: array, arrays: object) -> None:
        memory, words[_SCRATCH_WORD] = scratch = _take_scratch(self._scratch_bytes)
        if self._workers == 1:
            self._work(words.buffer_info()[0], None)
        else:
            launch(self._runner.nest, words.buffer_info()[0], self._workers, owner=(self, words, scratch, arrays))
        if words[_STOP_WORD]:
            self._runner.run_slices(words, memory, self._ops, None, owner=(self, words, scratch, arrays))
        _keep_scratch(scratch)


def _cells(init: Sequence[np.generic], ops: Sequence[Op | None]) -> list[Any]:
    return [*init, *[value for op in ops if op for value in op.values]]


def _raise_fault(workers: Sequence[table.Worker], ops: Sequence[Op | None]) -> None:
    for (slot, *_), op in zip(Slots._fields_, ops, strict=True):
        for worker in workers:
            if op and (fault := getattr(worker.frame.faults, slot)):
                raise op.errors[fault - 1]()


def _drain(workers: Sequence[table.Worker], scratch: np.ndarray, drain: Drain | None) -> None:
    for frame in (worker.frame for worker in workers):
        if drain and frame.buffered:
            drain(scratch[frame.buffer - data_address(scratch) :][: frame.buffered])
            frame.buffered = 0
