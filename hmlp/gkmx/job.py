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
from hmlp.microkernels import tile
from hmlp.microkernels.captured import data_address, encode
from hmlp.microkernels.sweep import Microkernel
from hmlp.ops.graph import Op
from hmlp.packing import converters
from hmlp.problem.problem import Opened, Problem

SLICE_SECONDS = 0.15  # Between returns to Python, where Ctrl-C is seen and the progress bar moves.
FIRST_BUDGET = 1 << 31  # The work in the first slice. Later ones follow the clock.
KEPT_SCRATCH = 64 << 20  # Fresh pages cost more than packing into them, so this much is kept for the next call.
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


def _ops(problem: Problem, plan: Schedule) -> dict[str, Op | None]:
    """By their names in `Slots`, and in that order."""
    algebra, shortcut, (lane, row) = problem.algebra, problem.shortcut, sides(problem, plan)
    return {
        "lane_prepare": lane.prepare,
        "row_prepare": row.prepare,
        "hazard": shortcut and shortcut.hazard,
        "step": algebra.fold.step,
        "shortcut": shortcut and shortcut.step,
        "finish": algebra.finish,
        "reduce": algebra.reduce and algebra.reduce.step,
    }


class Runner:
    """Runs any problems that have the layout of those it was made for. They share the first one's ops."""

    def __init__(self, plan: Schedule, problems: Sequence[Problem], sinks: Sequence[Opened]) -> None:
        self.plan, self._layout, self._nest = plan, lay_out(plan, problems, sinks), nest()
        self._terms = sum(problem.terms for problem in problems)
        self._sources = (plan.code.kernel, plan.code.fast_kernel, *plan.code.converters)
        self._loaded: list[Callable[[], Any]] = []

    def run(self, problems: Sequence[Problem], sinks: Sequence[Opened]) -> None:
        plan, arrays, ops = self.plan, [], _ops(problems[0], self.plan)
        for problem, sink in zip(problems, sinks, strict=True):
            arrays += arrays_of(problem, sink, plan)
        words, job = self._table(arrays, ops, problems[0].algebra.fold.init)
        routines, scratch = self._link(), _take_scratch(plan.workers * plan.scratch.total)
        job.sweep, job.fast_sweep, job.lane_side.converter, job.row_side.converter = self._addresses(routines)
        job.scratch = scratch[1]
        self._run_slices(words, job, scratch[0], ops, sinks[0].drain, owner=(routines, words, scratch, arrays, ops))
        if scratch[0].size <= KEPT_SCRATCH and len(_spare_scratch) < 2:
            _spare_scratch.append(scratch)

    def _table(
        self, arrays: Sequence[np.ndarray], ops: dict[str, Op | None], init: Sequence[np.generic]
    ) -> tuple[array, table.Job]:
        words, offsets = self._layout.words[:], {}
        for index, each in zip(self._layout.addresses, arrays, strict=True):
            words[index] = data_address(each)
        for slot, op in ops.items():
            if op is not None and op.values:
                offsets[slot] = 8 * len(words)
                words.frombytes(encode(op))
        init_offset = 8 * len(words)
        for member in init:
            words.frombytes(member.data.tobytes().ljust(16, b"\0"))
        job = table.Job.from_buffer(words)
        job.shared.init = init_offset
        for slot, offset in offsets.items():
            setattr(job.shared.values, slot, offset)
        return words, job

    def _link(self) -> list[Compiled]:
        """The machine code, which the caller must hold, since the cache may drop it meanwhile."""
        routines = [reference() for reference in self._loaded]
        if not routines or None in routines:
            routines = [compiled(source) for source in self._sources if source]
            self._loaded = list(map(weakref.ref, routines))
        return routines

    def _addresses(self, routines: Sequence[Compiled]) -> list[int]:
        remaining = iter(routines)
        return [next(remaining).address if source else 0 for source in self._sources]

    def _run_slices(
        self,
        words: array,
        job: table.Job,
        scratch: np.ndarray,
        ops: dict[str, Op | None],
        drain: Callable[[np.ndarray], None] | None,
        owner: object,
    ) -> None:
        shared, reported = job.shared, 0
        job.budget = 1 if self.plan.code.costs.has_scalar_call else FIRST_BUDGET
        with tracking(self._terms) as bar:
            while True:
                shared.stop, started = 0, time.perf_counter()
                launch(self._nest, ctypes.addressof(job), self.plan.workers, owner)
                if not shared.stop and not drain:
                    break
                workers = [table.Worker.from_buffer(words, offset) for offset in self._layout.workers]
                _raise_fault(workers, ops)
                for worker in workers if drain else ():
                    if worker.frame.buffered:
                        begin = worker.frame.buffer - job.scratch
                        drain(scratch[begin : begin + worker.frame.buffered])  # type: ignore[misc]
                        worker.frame.buffered = 0
                if not shared.stop:
                    break
                growth = min(4.0, SLICE_SECONDS / max(time.perf_counter() - started, 1e-6))
                job.budget = min(int(growth * job.budget) + 1, 8 * FIRST_BUDGET)  # Later blocks may be slower.
                done = sum(worker.done for worker in workers)
                bar.advance(done - reported)
                reported = done
            bar.advance(self._terms - reported)


def _raise_fault(workers: Sequence[table.Worker], ops: dict[str, Op | None]) -> None:
    for slot, op in ops.items():
        for worker in workers:
            if op and (fault := getattr(worker.frame.faults, slot)):
                raise op.errors[fault - 1]()
