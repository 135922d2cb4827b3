"""The one way into a back end. It makes problems safe against aliasing, prunes them, and sends each to its device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from hmlp.gate.arrays import Array, is_host
from hmlp.gate.overlap import coincide, detached
from hmlp.gkmx import engine
from hmlp.gkmx.progress import counted_as, tracking
from hmlp.ops.graph import Algebra, Native, Op
from hmlp.problem.domains import Ranges
from hmlp.problem.masking import folded_in
from hmlp.problem.problem import Problem
from hmlp.pruning.cells import by_cells
from hmlp.pruning.plan import Pruning, obstacle, pruning
from hmlp.pruning.shuffle import shuffled
from hmlp.tape.steps import watching

if TYPE_CHECKING:
    from hmlp.gkmx.report import Plan

_is_explaining = ContextVar("is_explaining", default=False)


def run(*problems: Problem) -> None:
    """Solves the problems, under one progress bar.

    A problem's sink may overlap what that problem reads, but nothing of another's. On the CPU, those with
    the same `algebra` object run side by side; they must then differ in their arrays and `first_batch` alone.
    """
    if len(problems) == 1 and not problems[0].members and ran_pruned(problems[0]):
        return
    on_host = []
    for problem in _without_masks(problems):
        captured = _captured(problem)
        problem = _unaliased(problem, captured)
        if _is_on_host(problem, captured):
            on_host.append(shuffled(problem) if problem.sink.selects else problem)
        else:
            from hmlp.cuda import launch

            launch.run(problem)
    if len(on_host) == 1:
        return engine.run(on_host)
    with tracking(terms(on_host)):
        engine.run(on_host)


def ran_pruned(problem: Problem) -> bool:
    """Solves the problem if it pays to leave pairs out. For a caller that has a quicker way through all of them."""
    may_skip = problem.mask is not None or problem.clouds is not None
    if (may_skip or type(problem.domain) is Ranges) and _is_explaining.get():
        raise _Posed(problem)
    if may_skip and isinstance(problem.a.arrays[0], np.ndarray) and (plan := _pruning(problem)).run:
        plan.run()
        return True
    return False


def _pruning(problem: Problem) -> Pruning:
    if reason := obstacle(problem):
        return Pruning(f"no, {reason}")
    _is_on_host(problem, captured := _captured(problem))
    with counted_as(0):
        return pruning(_unaliased(problem, captured), lambda each: engine.run([each]))


def _is_on_host(problem: Problem, captured: tuple[Array, ...]) -> bool:
    is_on_host = isinstance(problem.a.arrays[0], np.ndarray)
    if is_on_host and captured and not all(isinstance(array, np.ndarray) for array in captured):
        raise TypeError("an op reads a device array, but the operands are on the host; move one of them")
    return is_on_host


def _without_masks(problems: Sequence[Problem]) -> Iterator[Problem]:
    """Those that shared their algebra still do."""
    algebras: dict[int, Algebra] = {}
    for problem in problems:
        if problem.mask is None:
            yield problem
        else:
            folded = folded_in(problem if is_host(problem.a.arrays[0]) else by_cells(problem, run))
            yield folded._replace(algebra=algebras.setdefault(id(problem.algebra), folded.algebra))


def terms(problems: Sequence[Problem]) -> int:
    """Their size for the progress bar."""
    return sum([math.prod(problem.a.shape) * problem.b.shape[-2] for problem in problems])


def explain(problem: Problem) -> Plan:
    """How `run` would solve the problem on the CPU."""
    if not isinstance(problem.a.arrays[0], np.ndarray):
        raise TypeError("explain describes calls on the CPU, but the points are on a device")
    plan, pruned = engine.explain(folded_in(problem)), _pruning(problem)
    plan.skips, plan.skipping = pruned.run is not None, pruned.summary
    return plan


class _Posed(BaseException):
    """Ends a call that is only being explained. Its argument is the problem."""


def first_problem(call: Callable[[], Any]) -> Problem | None:
    """Runs the call up to its first problem on pairs of points, which is one with clouds, a mask or ranges."""
    token = _is_explaining.set(True)
    try:
        with watching():  # A replay would pose no problem.
            call()
    except _Posed as posed:
        return posed.args[0]
    finally:
        _is_explaining.reset(token)
    return None


def unaliased(problem: Problem) -> Problem:
    """The problem with copies of all that its sink may overlap, for a caller that solves it in several steps."""
    return _unaliased(problem, _captured(problem))


def _unaliased(problem: Problem, captured: tuple[Array, ...]) -> Problem:
    algebra, a, b, sink, start, shortcut = problem[:6]
    written, read = sink.outputs, a.arrays + b.arrays + (() if sink.is_reread else captured)
    if start is not None:  # An output may be its own start, element for element.
        read += tuple(x for x in start if not any(coincide(x, out) for out in written))
    copies = {}
    for x in read:
        if (copy := detached(x, written)) is not x:
            copies[id(x)] = copy
    if not copies:
        return problem

    def safe(values: Any) -> Any:
        return values and tuple(copies.get(id(value), value) for value in values)

    def op(old: Any) -> Any:
        return old and old._replace(values=safe(old.values))

    def stepping(old: Any) -> Any:
        return old and old._replace(step=op(old.step))

    return problem._replace(
        algebra=algebra._replace(
            fold=stepping(algebra.fold), finish=op(algebra.finish), reduce=stepping(algebra.reduce)
        ),
        a=a._replace(arrays=safe(a.arrays), prepare=op(a.prepare)),
        b=b._replace(arrays=safe(b.arrays), prepare=op(b.prepare)),
        start=safe(start),
        shortcut=stepping(shortcut),
        mask=op(problem.mask),
    )


def _captured(problem: Problem) -> tuple[Array, ...]:
    """The arrays that the ops read. An op that could not be traced holds copies of its own."""
    algebra, a, b, _, _, shortcut = problem[:6]
    values = algebra.fold.step.values + algebra.finish.values
    op: Op | None
    for op in (algebra.reduce and algebra.reduce.step, a.prepare, b.prepare, shortcut and shortcut.step, problem.mask):
        if op:
            values += op.values
    return values and tuple([value for value in values if not isinstance(value, (np.generic, Native))])
