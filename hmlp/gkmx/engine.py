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
from hmlp.problem.problem import Problem, depthless
from hmlp.problem.sinks import Store, merge_into

_MAX_RUNNERS = 512
_TINY_OPERANDS = 256  # Elements. For fewer, finding the thread count would be much of the call's time.
_runners: dict[Hashable, Runner] = {}  # Planning takes longer than a small product does.


def run(problems: Sequence[Problem]) -> None:
    """Problems that share their algebra, and differ only in their arrays, run side by side."""
    problems = dots.in_words(problems)
    if len(problems) == 1:
        k_parts = plan.depth_parts(problems[0])
        return _run_split(problems[0], k_parts) if k_parts > 1 else _run_one(problems[0])
    groups: dict[Hashable, list[Problem]] = {}
    for problem in problems:  # Those that differ in a byte order, say, need kernels of their own.
        groups.setdefault((id(problem.algebra), *[array.dtype for array in _arrays(problem)]), []).append(problem)
    for group in groups.values():
        _run_together(group, None, 1, current().threads)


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


def _layout(problem: Problem, k_parts: int, threads: int) -> Hashable:
    """All that the table depends on."""
    algebra, a, b, sink, _, shortcut, domain, first_batch = problem[:8]
    return (
        algebra.fold.step.graph,
        algebra.finish.graph,
        algebra.reduce and (algebra.reduce.step.graph, algebra.reduce.known, algebra.reduce.merge is None),
        shortcut and (shortcut.step.graph, shortcut.hazard.graph),
        (a.prepare and a.prepare.graph, len(a.arrays), b.prepare and b.prepare.graph, len(b.arrays), len(a.picks)),
        problem.descent and (problem.descent.code, problem.descent.lanes),
        None if b.packed is None else b.packed.shape,
        domain if type(domain) is Band else (domain.extent(), domain.pairs(), domain.band, problem.alignment),  # type: ignore[union-attr]
        (type(sink), len(b.picks), first_batch, k_parts, threads, current().blocking, cpu.host()),
        *[(array.dtype, array.shape, array.strides) for array in _arrays(problem)],
    )


def _run_one(problem: Problem, k_parts: int = 1) -> None:
    settings = current()
    elements = problem.a.arrays[0].size + problem.b.arrays[0].size  # With no depth, or with picks, they say nothing.
    is_tiny = 0 < elements <= _TINY_OPERANDS and not (settings.blocking or problem.a.picks or problem.b.picks)
    threads = 1 if is_tiny else settings.threads
    _run_together([problem], _layout(problem, k_parts, threads), k_parts, threads)


def _run_together(problems: Sequence[Problem], layout: Hashable, k_parts: int, threads: int) -> None:
    """With a `layout`, the plan is kept for the next problem that has it."""
    runner = _runners.get(layout)
    schedule = runner.plan if runner else plan.schedule(problems, cpu.host(), threads, current().blocking, k_parts)
    kernel = schedule.code.kernel
    sinks = [problem.sink.open(problem, kernel.ending, kernel.lanes, schedule.column_parts) for problem in problems]
    if runner is None and schedule.steps:
        runner = Runner(schedule, problems, sinks)
        if len(_runners) >= _MAX_RUNNERS:
            _runners.clear()
        if layout is not None:
            _runners[layout] = runner
    if runner is not None:
        runner.run(problems, sinks)
    for sink in sinks:
        if sink.close and (rest := sink.close()):
            _run_one(rest)


def _over_parts(problem: Problem, k_parts: int) -> Problem:
    """The problem that leaves each part of k's v in an array of its own."""
    fold, shape = problem.algebra.fold, (k_parts, *problem.a.shape[:-1], problem.b.shape[-2])
    assert fold.identity is not None
    states = tuple(np.full(shape, member) for member in fold.identity)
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
