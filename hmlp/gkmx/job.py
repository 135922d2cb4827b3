"""Writes a schedule and its arrays into a job table, and runs that in slices."""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hmlp.gkmx import table
from hmlp.gkmx.blocks import ceil_div
from hmlp.gkmx.choice import shape_of
from hmlp.gkmx.launch import launch
from hmlp.gkmx.nest import nest
from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.problem import Nearest, Problem, Store, Weigh
from hmlp.gkmx.progress import tracking
from hmlp.microkernels import convert, frame, tile
from hmlp.microkernels.cpu import host
from hmlp.microkernels.jit import Compiled
from hmlp.microkernels.lower import encode
from hmlp.microkernels.sweep import Kernel
from hmlp.ops.graph import Op
from hmlp.packing.panels import packer

SLICE_SECONDS = 0.15  # Between returns to Python, where Ctrl-C is seen and the progress bar moves.
FIRST_BUDGET = 1 << 31  # The work in the first slice. Later ones follow the clock.
KEPT_SCRATCH = 64 << 20  # Fresh pages cost more than packing into them, so this much is kept for the next call.
_NO_BAND = 1 << 60
# NumPy's ABI puts an array's address first in its object. Reading it there is ten times quicker than `.ctypes`.
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_int64.from_address
_spare_scratch: list[tuple[np.ndarray, int]] = []

Hits = Callable[[np.ndarray], None]


@lru_cache(maxsize=128)
def compiled(source: Kernel | convert.Converter) -> Compiled:
    function = tile.generate(source) if isinstance(source, Kernel) else convert.generate(source)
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


def arrays_of(problem: Problem, sink_arrays: Sequence[np.ndarray], along_j: bool) -> list[np.ndarray]:
    """A problem's arrays, in the order of the views."""
    b = problem.b.arrays if problem.b.packed is None else (problem.b.packed,)
    return [
        *(problem.start or ()),
        *sink_arrays,
        *((*b, *problem.a.arrays) if along_j else (*problem.a.arrays, *b)),
    ]


def _ops(problem: Problem, along_j: bool) -> tuple[Op | None, ...]:
    """In the order of the frame's slots."""
    algebra, shortcut = problem.algebra, problem.shortcut
    lane, row = (problem.b, problem.a) if along_j else (problem.a, problem.b)
    hazard, fast = (shortcut.hazard, shortcut.step) if shortcut else (None, None)
    reduce = algebra.reduce.step if algebra.reduce else None
    return lane.prepare, row.prepare, hazard, algebra.fold.step, fast, algebra.finish, reduce


def _ahead_bytes(problem: Problem, plan: Schedule) -> int:
    """For a stack of small members: one tile's share of the next member's operand."""
    (members, m, n, k), kernel = shape_of(problem), plan.code.kernel
    size = max(m * problem.a.arrays[0].itemsize, n * problem.b.arrays[0].itemsize) * k
    if members == 1 or plan.grid != (1, 1, 1) or size > 1 << 16:
        return 0
    tiles = ceil_div(plan.spans[0], kernel.lanes) * ceil_div(plan.spans[1], kernel.rows)
    return 64 * ceil_div(size, 64 * tiles * max(1, ceil_div(k, plan.blocks.depth)))


class Job:
    """A table that lacks only addresses and captured values, so it serves every call of one layout."""

    def __init__(
        self,
        plan: Schedule,
        problems: Sequence[Problem],
        arrays: Sequence[Sequence[np.ndarray]],
        batches: Sequence[int],
    ) -> None:
        self.plan, self.nest = plan, nest()
        converter = table.SIDES + table.CONVERTER
        places = (table.SWEEP, table.FAST_SWEEP, converter, converter + table.SIDE_WORDS)
        sources = (plan.code.kernel, plan.code.fast_kernel, *plan.code.converters)
        self._routines = {place: source for place, source in zip(places, sources, strict=True) if source}
        self._loaded: list[Callable[[], Any]] = []
        self.total = sum(count * m * n * max(k, 1) for count, m, n, k in map(shape_of, problems))
        self._address_at: list[int] = []
        words = self._header(problems[0], arrays[0])
        words[table.PROBLEMS], words[table.PROBLEMS_AT] = len(problems), len(words)
        for problem, views, batch in zip(problems, arrays, batches, strict=True):
            self._append_problem(words, problem, views, batch)
        words[table.PROBLEM_WORDS] = (len(words) - words[table.PROBLEMS_AT]) // len(problems)
        words[table.GRAB] = max(1, min(64, words[table.TASKS] // (64 * plan.workers)))
        # Eight spare words keep each worker's record off its neighbours' cache lines.
        size = table.FRAME + frame.VIEWS + frame.VIEW_WORDS * len(arrays[0]) + 8
        words[table.WORKERS_AT], words[table.WORKER_WORDS] = len(words) + 8, size
        self._workers = [len(words) + 8 + worker * size for worker in range(plan.workers)]
        self._words = array("q", words + [0] * (8 + plan.workers * size))

    def _header(self, problem: Problem, arrays: Sequence[np.ndarray]) -> list[int]:
        plan, kernel, sink = self.plan, self.plan.code.kernel, problem.sink
        words = [0] * table.ITEM_SIZES + [view.itemsize for view in arrays]
        low, high = -_NO_BAND, _NO_BAND
        if isinstance(sink, Store) and (sink.band or sink.condensed):
            low, high = (max(-_NO_BAND, min(bound, _NO_BAND)) for bound in sink.band or (1, high))
        extent = sink.weights.shape[1] if isinstance(sink, Weigh) else shape_of(problem).n
        values = {
            frame.BAND_LOW: low if kernel.lanes_along_j else -high,
            frame.BAND_HIGH: high if kernel.lanes_along_j else -low,
            frame.EXTENT: extent,
            frame.AHEAD_BYTES: _ahead_bytes(problem, plan),
            table.PACKER: packer().address,
            table.TILE_ROWS: kernel.rows,
            table.TILE_LANES: kernel.lanes,
            table.TILE_PITCH: kernel.pitch,
            table.ROW_BLOCK: plan.blocks.rows,
            table.LANE_BLOCK: plan.blocks.lanes,
            table.DEPTH_BLOCK: plan.blocks.depth,
            table.ROW_CHUNK: plan.chunk,
            table.LANE_ACCESS: plan.code.lane_access,
            table.STREAMS: kernel.reading == "runs" and (low, high) == (-_NO_BAND, _NO_BAND),
            table.STEP_COST: plan.code.costs.step,
            table.FINISH_COST: plan.code.costs.finish,
            table.NEIGHBOURS: sink.indices.shape[1] if isinstance(sink, Nearest) else 0,
            table.HIT_ROOM: plan.blocks.rows * plan.blocks.lanes,
            table.AXES: problem.a.arrays[0].ndim + 1,
            table.VIEW_COUNT: len(arrays),
            table.SCRATCH_BYTES: plan.scratch.total,
            table.ROWS_AT: plan.scratch.rows_at,
            table.TILES_AT: plan.scratch.tiles_at,
            table.BUFFER_AT: plan.scratch.buffer_at,
            table.STAGE_AT: plan.scratch.stage_at,
            table.STAGE_BYTES: plan.scratch.stage,
        }
        for index, value in values.items():
            words[index] = value
        lane, row = (problem.b, problem.a) if kernel.lanes_along_j else (problem.a, problem.b)
        staged = [bool(converter and converter.prepare) for converter in plan.code.converters]
        first = len(arrays) - len(lane.arrays) - len(row.arrays)
        words[table.SIDES : table.SIDES + 2 * table.SIDE_WORDS] = [
            *(first, len(lane.arrays), kernel.lane_dtype.itemsize, staged[0], 0),
            *(first + len(lane.arrays), len(row.arrays), kernel.row_dtype.itemsize, staged[1], 0),
        ]
        return words

    def _append_problem(self, words: list[int], problem: Problem, arrays: Sequence[np.ndarray], batch: int) -> None:
        """An array with one axis more than the operands holds a partial result for each part."""
        plan, (_, m, n, k), batch_shape = self.plan, shape_of(problem), problem.a.arrays[0].shape[:-2]
        extents, spans = (n, m, k) if plan.code.kernel.lanes_along_j else (m, n, k), plan.spans
        counts = [max(1, ceil_div(extent, max(span, 1))) for extent, span in zip(extents, spans, strict=True)]
        words += [words[table.TASKS], batch, *extents, *spans, *batch_shape, *reversed(counts)]
        words[table.TASKS] += math.prod(batch_shape) * math.prod(counts)
        for number, view in enumerate(arrays):
            *outer, first, second = view.strides
            over_parts = [0, 0, 0]
            if view is problem.b.packed:
                outer, first, second = [], outer[0] // view.shape[2], first
            elif len(outer) > len(batch_shape):
                over_parts[2 - plan.parts_axis] = outer.pop(0)
            if number < words[table.SIDES + table.FIRST_VIEW] and plan.code.kernel.lanes_along_j:
                first, second = second, first
            self._address_at.append(len(words))
            words += [0, first, second, *outer, *over_parts]

    def run(self, problem: Problem, arrays: Sequence[np.ndarray], on_hits: Hits | None) -> None:
        """Runs on `arrays`, all problems' in order, with the values that `problem`'s ops captured."""
        plan, words = self.plan, self._words[:]
        for index, view in zip(self._address_at, arrays, strict=True):
            words[index] = _word_at(id(view) + _DATA_FIELD).value
        routines = [reference() for reference in self._loaded]  # Held, since the cache may drop them meanwhile.
        if not routines or None in routines:
            routines = [compiled(source) for source in self._routines.values()]
            self._loaded = list(map(weakref.ref, routines))
        for index, routine in zip(self._routines, routines, strict=True):
            words[index] = routine.address
        ops = _ops(problem, plan.code.kernel.lanes_along_j)
        for slot, op in enumerate(ops):
            if op is not None and op.values:
                words[frame.VALUES + slot] = 8 * len(words)
                words.frombytes(encode(op))
        words[frame.VALUES + frame.INIT] = 8 * len(words)
        for member in problem.algebra.fold.init:
            words.frombytes(member.data.tobytes().ljust(16, b"\0"))
        scratch = _take_scratch(plan.workers * plan.scratch.total)
        words[table.SCRATCH] = scratch[1]
        self._run_slices(words, scratch[0], ops, on_hits, owner=(routines, words, scratch, arrays, ops))
        if scratch[0].size <= KEPT_SCRATCH and len(_spare_scratch) < 2:
            _spare_scratch.append(scratch)

    def _run_slices(
        self, words: array, scratch: np.ndarray, ops: Sequence[Op | None], on_hits: Hits | None, owner: object
    ) -> None:
        budget, reported = 1 if self.plan.code.costs.has_scalar_call else FIRST_BUDGET, 0
        with tracking(self.total) as bar:
            while True:
                words[table.STOP], words[table.BUDGET], started = 0, budget, time.perf_counter()
                launch(self.nest, words.buffer_info()[0], self.plan.workers, owner)
                if on_hits:
                    self._collect(words, scratch, on_hits)
                if not words[table.STOP]:
                    return bar.advance(self.total - reported)
                self._raise_fault(words, ops)
                growth = min(4.0, SLICE_SECONDS / max(time.perf_counter() - started, 1e-6))
                budget = min(int(growth * budget) + 1, 8 * FIRST_BUDGET)  # Bounded, as later blocks may be slower.
                done = sum(words[worker + table.DONE] for worker in self._workers)
                bar.advance(done - reported)
                reported = done

    def _collect(self, words: array, scratch: np.ndarray, on_hits: Hits) -> None:
        for number, worker in enumerate(self._workers):
            hits, begin = (
                worker + table.FRAME + frame.HITS,
                number * words[table.SCRATCH_BYTES] + words[table.BUFFER_AT],
            )
            if words[hits]:
                on_hits(scratch[begin : begin + words[hits] * frame.HIT_BYTES].view(np.int64).reshape(-1, 3))
                words[hits] = 0

    def _raise_fault(self, words: array, ops: Sequence[Op | None]) -> None:
        for slot, op in enumerate(ops):
            for worker in self._workers:
                if op and (fault := words[worker + table.FRAME + frame.FAULTS + slot]):
                    raise op.errors[fault - 1]()
