"""The CPU back end's entrance: runs problems, or says how it would. Nothing written overlaps anything read."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from hmlp.gkmx import dots, plan
from hmlp.gkmx.job import Runner
from hmlp.gkmx.report import Plan
from hmlp.gkmx.settings import current
from hmlp.jit import cpu
from hmlp.ops.graph import Fold, Native
from hmlp.ops.rewrite import identity, unfinished
from hmlp.problem.domains import Band
from hmlp.problem.problem import Opened, Problem, depthless
from hmlp.problem.sinks import Store, merge_into
from hmlp.tape import full

_MAX_RUNNERS = 512
_runners: dict[Hashable, Runner] = {}  # Planning takes longer than a small product does.


def run(problems: Sequence[Problem]) -> None:
    """Problems that share their algebra, and differ only in their arrays, run side by side."""
    if problems and problems[0].members:
        return _run_together(problems)
    problems = dots.in_words(problems)
    if len(problems) == 1:
        k_parts = plan.depth_parts(problems[0])
        return _run_split(problems[0], k_parts) if k_parts > 1 else _run_one(problems[0])
    groups: dict[Hashable, list[Problem]] = {}
    for problem in problems:  # Those that differ in a byte order, say, need kernels of their own.
        groups.setdefault((id(problem.algebra), *[array.dtype for array in _arrays(problem)]), []).append(problem)
    for group in groups.values():
        _run_together(group)


def explain(problem: Problem) -> Plan:
    (problem,) = dots.in_words([problem])
    algebra, settings = problem.algebra, current()
    ops = [algebra.fold.step, algebra.finish, *([algebra.reduce.step] if algebra.reduce else [])]
    reason = next((value.reason for op in ops for value in op.values if isinstance(value, Native)), None)
    if (k_parts := plan.depth_parts(problem)) > 1:
        problem = _over_parts(problem, k_parts)
    return Plan(plan.schedule([problem], cpu.host(), settings.threads, settings.blocking, k_parts), cpu.host(), reason)


def _arrays(problem: Problem) -> tuple[np.ndarray, ...]:
    a, b, sink = problem.a, problem.b, problem.sink
    return a.arrays + b.arrays + a.picks + b.picks + (problem.start or ()) + sink.outputs + sink.inputs


def _layout(problem: Problem, k_parts: int) -> tuple:
    """All that the table depends on, but for the thread count."""
    algebra, a, b, sink, _, shortcut, domain, first_batch = problem[:8]
    return (
        algebra.fold.step.graph,
        algebra.finish.graph,
        algebra.reduce and (algebra.reduce.step.graph, algebra.reduce.known, algebra.reduce.merge is None),
        shortcut and (shortcut.step.graph, shortcut.hazard.graph),
        (a.prepare and a.prepare.graph, len(a.arrays), b.prepare and b.prepare.graph, len(b.arrays), len(a.picks)),
        problem.descent and (problem.descent.code, problem.descent.lanes),
        domain if type(domain) is Band else (domain.extent(), domain.pairs(), domain.band, problem.alignment),  # type: ignore[union-attr]
        (type(sink), len(b.picks), first_batch, k_parts, current().blocking, cpu.host()),
        *[(array.dtype, array.shape, array.strides) for array in _arrays(problem)],
    )


def _run_one(problem: Problem, k_parts: int = 1) -> None:
    """Its plan is kept for the next problem of that layout: under the thread count too, if that has a say."""
    layout, settings = _layout(problem, k_parts), current()
    runner = _runners.get(layout) or _runners.get((layout, threads := settings.threads))
    schedule = runner.plan if runner else plan.schedule([problem], cpu.host(), threads, settings.blocking, k_parts)
    sinks = _opened([problem], schedule)
    if runner is None and schedule.steps:
        if len(_runners) >= _MAX_RUNNERS:
            _runners.clear()
        key = layout if plan.is_serial(schedule, settings.blocking) else (layout, threads)
        runner = _runners[key] = Runner(schedule, [problem], sinks)
    if runner is not None:
        runner.run([problem], sinks)
    _close(sinks)


def _run_together(problems: Sequence[Problem]) -> None:
    schedule = plan.schedule(problems, cpu.host(), current().threads, current().blocking, 1)
    sinks = _opened(problems, schedule)
    if schedule.steps:
        Runner(schedule, problems, sinks).run(problems, sinks)
    _close(sinks)


def _opened(problems: Sequence[Problem], schedule: plan.Schedule) -> list[Opened]:
    kernel = schedule.code.kernel
    return [problem.sink.open(problem, kernel.ending, kernel.lanes, schedule.column_parts) for problem in problems]


def _close(sinks: Sequence[Opened]) -> None:
    for sink in sinks:
        if sink.close and (rest := sink.close()):
            _run_one(rest)


def _over_parts(problem: Problem, k_parts: int) -> Problem:
    """The problem that leaves each part of k's v in an array of its own."""
    fold, shape = problem.algebra.fold, (k_parts, *problem.a.shape[:-1], problem.b.shape[-2])
    assert fold.identity is not None
    states = tuple(full(shape, member, member.dtype) for member in fold.identity)
    return problem._replace(algebra=unfinished(problem.algebra), sink=Store(states), start=states)


def _run_split(problem: Problem, k_parts: int) -> None:
    partial, fold = _over_parts(problem, k_parts), problem.algebra.fold
    states = partial.sink.outputs
    for state, first in zip(states, problem.start or fold.init, strict=True):
        state[0] = first
    _run_one(partial, k_parts)
    merged, parts = tuple(np.empty_like(state[0]) for state in states), [np.moveaxis(s, 0, -1) for s in states]
    if rest := merge_into(merged, parts, fold.merge, is_sum=fold.known == "add"):
        _run_one(rest)
    keep = problem.algebra._replace(fold=Fold(identity("v", fold.step.graph.dtypes), fold.init))
    a, b = depthless(problem.a.shape[:-1]), depthless(problem.b.shape[:-1])
    _run_one(problem._replace(algebra=keep, a=a, b=b, start=merged, shortcut=None))
