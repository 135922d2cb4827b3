"""The engine's entrance: runs problems, or says how it would."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from hmlp.gkmx import blocks, plan, sinks
from hmlp.gkmx.job import Job, arrays_of
from hmlp.gkmx.options import current
from hmlp.gkmx.problem import Nearest, Operand, Problem, Reduce, Store, Weigh
from hmlp.gkmx.report import Plan
from hmlp.gkmx.stages import passing
from hmlp.microkernels import cpu, frame
from hmlp.ops.graph import Algebra, Fold, Native, Op
from hmlp.packing.panels import packer

_MAX_JOBS = 512
_jobs: dict[Hashable, Job] = {}  # Planning takes longer than a small product does.


def _layout(problem: Problem, k_parts: int, threads: int) -> Hashable:
    """All that the job's table depends on."""
    algebra, a, b, sink, start, shortcut = problem
    arrays = [*a.arrays, *b.arrays, *(start or ())]
    details: Hashable = None
    if isinstance(sink, Store):
        arrays += sink.out
        details = sink[1:]
    elif isinstance(sink, Weigh):
        arrays.append(sink.weights)
    elif isinstance(sink, Nearest):
        details = (sink.values.shape, None if sink.skip is None else (sink.skip.strides, sink.skip.dtype))
    elif not isinstance(sink, Reduce):
        arrays.append(sink.limits)
    return (
        algebra.fold.step.graph,
        algebra.finish.graph,
        algebra.reduce and (algebra.reduce.step.graph, algebra.reduce.known, algebra.reduce.merge is None),
        shortcut and (shortcut.step.graph, shortcut.hazard.graph),
        (a.prepare and a.prepare.graph, len(a.arrays), b.prepare and b.prepare.graph, len(b.arrays)),
        None if b.packed is None else b.packed.shape,
        (type(sink), details, k_parts, threads, current().blocking, cpu.host()),
        *[(array.dtype, array.shape, array.strides) for array in arrays],
    )


def _run_one(problem: Problem, k_parts: int = 1) -> None:
    settings = current()
    is_tiny = problem.a.arrays[0].size + problem.b.arrays[0].size <= 256 and not settings.blocking
    threads = 1 if is_tiny else settings.threads
    key = _layout(problem, k_parts, threads)
    job = _jobs.get(key)
    schedule = job.plan if job else plan.schedule([problem], cpu.host(), threads, settings.blocking, k_parts)
    sink = sinks.open_sink(problem, schedule, _merge)
    arrays = arrays_of(problem, sink.arrays, schedule.code.kernel.lanes_along_j)
    if job is None:
        if len(_jobs) >= _MAX_JOBS:
            _jobs.clear()
        job = _jobs[key] = Job(schedule, [problem], [arrays], [0])
    job.run(problem, arrays, sink.on_hits)
    if sink.close:
        sink.close()


def _run_many(problems: Sequence[Problem], batches: Sequence[int]) -> None:
    settings = current()
    schedule = plan.schedule(problems, cpu.host(), settings.threads, settings.blocking, 1)
    opened = [sinks.open_sink(problem, schedule, _merge) for problem in problems]
    along_j = schedule.code.kernel.lanes_along_j
    arrays = [arrays_of(problem, sink.arrays, along_j) for problem, sink in zip(problems, opened, strict=True)]
    Job(schedule, problems, arrays, batches).run(problems[0], [view for views in arrays for view in views], None)
    for sink in opened:
        if sink.close:
            sink.close()


def _depthless(shape: Sequence[int]) -> Operand:
    return Operand((np.empty((*shape, 0), np.uint8),))


def _merge(fold: Fold, parts: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Folds each member's partial results along their last axis, in order."""
    if fold.known == "add":
        with np.errstate(all="ignore"):
            return [part.sum(axis=-1, dtype=part.dtype) for part in parts]
    assert fold.merge is not None
    dtypes, (*outer, count) = fold.step.graph.dtypes, parts[0].shape
    flat = [part.reshape(-1, count) for part in parts]
    merged = tuple(np.empty(len(flat[0]), dtype) for dtype in dtypes)
    keep = Op(passing("v", dtypes))
    algebra = Algebra(Fold(keep, fold.init), keep, Fold(fold.merge, fold.init), dtypes, True)
    sink, rest = Reduce(merged, tuple(part[:, 0] for part in flat)), tuple(part[:, 1:] for part in flat)
    _run_one(Problem(algebra, _depthless([len(flat[0])]), _depthless([count - 1]), sink, rest))
    return [member.reshape(outer) for member in merged]


def _over_parts(problem: Problem, k_parts: int) -> Problem:
    """The problem that leaves each part of k's v in an array of its own."""
    fold, dtypes = problem.algebra.fold, problem.algebra.fold.step.graph.dtypes
    assert fold.identity is not None
    shape = (k_parts, *problem.a.arrays[0].shape[:-1], problem.b.arrays[0].shape[-2])
    states = tuple(np.full(shape, identity, dtype) for identity, dtype in zip(fold.identity, dtypes, strict=True))
    algebra = Algebra(fold, Op(passing("v", dtypes)), None, dtypes, True)
    return problem._replace(algebra=algebra, sink=Store(states), start=states)


def _run_split(problem: Problem, k_parts: int) -> None:
    partial, fold = _over_parts(problem, k_parts), problem.algebra.fold
    assert partial.start is not None
    for state, first in zip(partial.start, problem.start or fold.init, strict=True):
        state[0] = first
    _run_one(partial, k_parts)
    merged = tuple(_merge(fold, [np.moveaxis(state, 0, -1) for state in partial.start]))
    keep = Fold(Op(passing("v", fold.step.graph.dtypes)), fold.init)
    a, b = (_depthless(operand.arrays[0].shape[:-1]) for operand in (problem.a, problem.b))
    _run_one(Problem(problem.algebra._replace(fold=keep), a, b, problem.sink, merged))


def _is_empty(problem: Problem) -> bool:
    return 0 in problem.a.arrays[0].shape[:-1] or problem.b.arrays[0].shape[-2] == 0


def run(*problems: Problem) -> None:
    groups: dict[Hashable, list[int]] = {}
    for number, problem in enumerate(problems):
        if _is_empty(problem):
            sinks.close_empty(problem)
        elif len(problems) > 1:  # Those that differ in a byte order, say, need kernels of their own.
            out = problem.sink.out if isinstance(problem.sink, Store) else ()
            arrays = (*problem.a.arrays, *problem.b.arrays, *(problem.start or ()), *out)
            groups.setdefault(tuple(array.dtype for array in arrays), []).append(number)
        elif (k_parts := plan.depth_parts(problem)) > 1:
            _run_split(problem, k_parts)
        else:
            _run_one(problem)
    for numbers in groups.values():
        _run_many([problems[number] for number in numbers], numbers)


def explain(problem: Problem) -> Plan:
    algebra, settings = problem.algebra, current()
    ops = [algebra.fold.step, algebra.finish, *([algebra.reduce.step] if algebra.reduce else [])]
    reason = next((value.reason for op in ops for value in op.values if isinstance(value, Native)), None)
    if (k_parts := plan.depth_parts(problem)) > 1 and not _is_empty(problem):
        problem = _over_parts(problem, k_parts)
    return Plan(plan.schedule([problem], cpu.host(), settings.threads, settings.blocking, k_parts), cpu.host(), reason)


def prepack(array: np.ndarray) -> np.ndarray:
    """The rows of a 2-D array of native numbers as (slivers, depth, lanes), for `Operand.packed`."""
    assert array.dtype.isnative and array.dtype.char not in "eFD", array.dtype
    (width, depth), size = array.shape, array.itemsize
    lanes = min(64, 2 * cpu.host().isa.vector_bytes // size)
    padded = blocks.round_up(width, lanes)
    memory = np.empty(padded * depth * size + frame.OVERRUN + 64, np.uint8)
    packed = memory[-memory.ctypes.data % 64 :][: padded * depth * size].view(array.dtype)
    step = lanes * max(1, (1 << 24) // (lanes * max(depth, 1)))  # At a time, so that Ctrl-C is seen.
    for first in range(0, width, step):
        target, source = (
            packed.ctypes.data + first * depth * size,
            array.ctypes.data + first * array.strides[0],
        )
        packer().ctypes(target, source, *array.strides, min(step, width - first), depth, lanes, size)
    return packed.reshape(padded // lanes, depth, lanes)
