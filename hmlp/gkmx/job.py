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

SLICE_SECONDS = 0.15  # Between returns to Python, where Ctrl-C is seen and the progress bar moves.
FIRST_BUDGET = 1 << 31  # The work in the first slice. Later ones follow the clock.
KEPT_SCRATCH = 64 << 20  # Fresh pages cost more than packing into them, so this much is kept for the next call.
_VALUES_WORD = (offset(table.Job, "shared") + offset(Shared, "values")) // 8
_spare_scratch: list[tuple[np.ndarray, int]] = []


@lru_cache(maxsize=128)
def compiled(source: Microkernel | converters.Converter) -> Compiled:
    function = tile.generate(source) if isinstance(source, Microkernel) else converters.generate(source)
    return Compiled(function, host().target)


def _take_scratch(size: int) -> tuple[np.ndarray, int]:
    """Memory and its address, which is a multiple of 64."""
    try:
        scratch = _spare_scratch.pop()
        if scratch[0].size >= size:
            return scratch
    except IndexError:
        pass
    memory = np.empty(size + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    return memory[skip : skip + size], memory.ctypes.data + skip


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
        self.plan, self._layout, self._nest = plan, lay_out(plan, problems, sinks), nest()
        self._linked: tuple[array, list[Callable[[], Any]]] | None = None

    def run(self, problems: Sequence[Problem], sinks: Sequence[Opened]) -> None:
        plan, (words, routines), arrays, ops = self.plan, self._link(), [], _ops(problems[0], self.plan)
        for problem, sink in zip(problems, sinks, strict=True):
            arrays += arrays_of(problem, sink, plan)
        for index, each in zip(self._layout.addresses, arrays, strict=True):
            words[index] = data_address(each)
        for member in problems[0].algebra.fold.init:
            words.frombytes(member.data.tobytes().ljust(16, b"\0"))
        for slot, op in enumerate(ops, _VALUES_WORD):
            if op is not None and op.values:
                words[slot] = 8 * len(words)
                words.frombytes(encode(op))
        job, scratch = table.Job.from_buffer(words), _take_scratch(plan.workers * plan.scratch.total)
        job.scratch = scratch[1]
        self._run_slices(job, scratch[0], ops, sinks[0].drain, owner=(routines, job, scratch, arrays, ops))
        if scratch[0].size <= KEPT_SCRATCH and len(_spare_scratch) < 2:
            _spare_scratch.append(scratch)

    def _link(self) -> tuple[array, list[Compiled | None]]:
        """A copy of the table that names its machine code, and that code. The cache may drop it unless it is held."""
        if (linked := self._linked) and None not in (routines := [reference() for reference in linked[1]]):
            return linked[0][:], routines
        code, words = self.plan.code, self._layout.words[:]
        routines = [source and compiled(source) for source in (code.kernel, code.fast_kernel, *code.converters)]
        job, addresses = table.Job.from_buffer(words), [routine.address if routine else 0 for routine in routines]
        job.sweep, job.fast_sweep, job.lane_side.converter, job.row_side.converter = addresses
        job.budget = 1 if code.costs.has_scalar_call else FIRST_BUDGET
        self._linked = words, [weakref.ref(routine) for routine in routines if routine]
        return words[:], routines

    def _run_slices(
        self, job: table.Job, scratch: np.ndarray, ops: Sequence[Op | None], drain: Drain | None, owner: object
    ) -> None:
        shared, address, reported = job.shared, ctypes.addressof(job), 0
        with tracking(self.plan.steps) as bar:
            while True:
                started = time.perf_counter()
                launch(self._nest, address, self.plan.workers, owner)
                if shared.stop or drain:
                    workers = [table.Worker.from_address(address + at) for at in self._layout.workers]
                    _raise_fault(workers, ops)
                    _drain(workers, scratch, drain)
                if not shared.stop:
                    return bar.advance(self.plan.steps - reported)
                growth = min(4.0, SLICE_SECONDS / max(time.perf_counter() - started, 1e-6))
                job.budget = min(int(growth * job.budget) + 1, 8 * FIRST_BUDGET)  # Later blocks may be slower.
                shared.stop, done = 0, sum(worker.done for worker in workers)
                bar.advance(done - reported)
                reported = done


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
