"""Sums to a tolerance: checks `rtol`, and decides whether proxy points pay. If they do not, `dropping` may."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hmlp.gkmx.progress import counted_as
from hmlp.kernels import dropping
from hmlp.kernels.registry import describe
from hmlp.kernels.sums import in_use, log_sums, means, ratios, sums
from hmlp.kernels.terms import Kernel
from hmlp.ops.bounds import ranges
from hmlp.pairs.measure import with_params
from hmlp.pairs.metric import Metric
from hmlp.pairs.wide import is_wide
from hmlp.problem.sinks import Reduce
from hmlp.programs.batches import Side
from hmlp.programs.program import traced
from hmlp.run import first_problem
from hmlp.summation.blocks import Plan, term_time
from hmlp.summation.expression import MOST_DIMENSIONS, Expression, of_function, of_problem
from hmlp.summation.planner import LARGEST, Task, planned
from hmlp.summation.tree import root_box

_LEAST_RTOL = 1e-12  # For proxies. Below it, their own rounding would spend the budget.
_QUICK_ROW = 4000  # Nanoseconds. Proxies are no quicker than a descent that takes less for each point.
_PATIENCE = 0.03  # The most that planning may waste, over the time of the exact sum.
_WORTHWHILE = 0.65  # The most that a plan may cost, over the best other way.
_FAINT = 1e-100  # A scaled sum that is smaller may have lost terms to underflow.
_UNDERFLOW = -650.0  # The exp of this is still far from it.

_is_explaining = ContextVar("is_explaining", default=False)


class _Default(int):
    """A 0 that the caller did not pass."""


NO_RTOL = _Default()


def checked_rtol(rtol: Any) -> float:
    if getattr(rtol, "ndim", None) == 0:
        rtol = rtol.item()
    if not isinstance(rtol, Real):
        raise TypeError(f"rtol must be one real number, not {type(rtol).__name__}")
    if not float(rtol) >= 0:
        raise ValueError(f"rtol must be at least 0, not {rtol}")
    return min(float(rtol), 1.0)


def split_rtol(rtol: Any, kernel: Any, params: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The sum's tolerance and the kernel's parameters. A user's function that takes a keyword `rtol` gets it."""
    if rtol is not NO_RTOL and takes_rtol(kernel):
        return 0.0, params | {"rtol": rtol}
    return checked_rtol(rtol), params


def takes_rtol(kernel: Any) -> bool:
    if isinstance(kernel, str | Metric):
        return False
    try:
        inspect.signature(kernel).bind_partial(None, None, rtol=0)
    except (TypeError, ValueError):
        return False
    return True


def with_tolerance(kernel: Kernel, rtol: float, dtype: np.dtype, rescaled: bool) -> Kernel:
    """With what approximating its sums may spend, of the tolerance of a result that is rounded to `dtype`.

    With e = rtol / (2 + rtol), two sums that are within e have a ratio within rtol, and so has a logarithm.
    A sum that is quick anyway, since most of its terms are 0, may spend nothing.
    """
    if not rtol or kernel.dtype.kind == "c" or rtol <= 2 * (rounding := 8 * float(np.finfo(dtype).eps)):
        return kernel
    keeps_its_zeros = kernel.exponent is None or not rescaled
    if keeps_its_zeros and dropping.is_large(kernel):
        found = dropping.survey(kernel, kernel.value(), None, rtol)
        if found.exact_time < min(dropping.LEAST_TIME, found.dense_time):
            return kernel
    return kernel._replace(rtol=(rtol - rounding) / (2 + rtol))


class Sum(NamedTuple):
    """A kernel between two checked point sets, which proxies may stand in for."""

    X: np.ndarray
    Y: np.ndarray
    # Gives the kernel on other points of that width, and takes `rescaled` as `describe` does.
    kernel_on: Callable[[np.ndarray, np.ndarray, bool], Kernel]
    rtol: float  # As `with_tolerance` gives it.
    real: np.dtype  # In which the exact sum would run.
    is_built_in: bool  # If not, integer points cannot be taken as floats.
    function: Any = None  # The kernel, if it is a user's function of two points.
    excludes_self: bool = False

    def exact_rows(self, rows: np.ndarray) -> Kernel:
        kernel = self.kernel_on(self.X[rows], self.Y, True)._replace(rtol=self.rtol)
        return kernel.without_diagonal(rows) if self.excludes_self else kernel


def may_have_proxies(kernel: Kernel) -> bool:
    return kernel.measured.mask is None and dropping.is_large(kernel)


def sum_of(described: Kernel, X: Any, Y: Any, kernel: Any, params: dict[str, Any], *like: Any) -> Sum | None:
    """From the arguments of `describe` and its kernel, with a mask and `rtol`. None if those rule proxies out."""
    if not (described.rtol and may_have_proxies(described)) or "boxsize" in params:
        return None
    if isinstance(kernel, str) and np.ndim(params.get("gamma", 0)):
        return None

    def kernel_on(X: np.ndarray, Y: np.ndarray, rescaled: bool) -> Kernel:
        return describe(X, Y, kernel, params, *like, rescaled=rescaled)[0]

    function = None if isinstance(kernel, str | Metric) else with_params(kernel, params)
    return Sum(X, Y, kernel_on, described.rtol, described.real, isinstance(kernel, str), function)


def proxied_sums(task: Sum, weights: np.ndarray | None, log_weights: np.ndarray | None) -> np.ndarray | None:
    """As `sums`, or None where proxies do not pay. So it is with the next two."""
    if (found := _scaled_sums(task, weights, log_weights, rescales=log_weights is not None)) is None:
        return None
    totals, offset, is_unsure = found
    if log_weights is not None:
        sizes = np.ones(1) if weights is None else abs(in_use(weights, log_weights)).max(axis=0)
        is_unsure |= ((abs(totals) < _FAINT**2 * sizes.clip(1)) & (sizes > 0)).any(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            root = np.exp(offset / 2)
            totals = np.where(totals == 0, 0, totals * root * root)
        is_unsure |= ~np.isfinite(totals).all(axis=1)
    return _amended(totals, is_unsure, lambda rows: sums(task.exact_rows(rows), weights, log_weights))


def proxied_means(task: Sum, weights: np.ndarray | None, log_weights: np.ndarray | None) -> np.ndarray | None:
    columns, scales = None, np.ones(1)
    if weights is not None:  # Tiny weights are raised, since their sums would underflow where their means do not.
        columns = in_use(np.column_stack([weights, np.ones(len(weights))]), log_weights)
        scales = np.ldexp(1.0, (-np.frexp(abs(columns[:, :-1]).max(axis=0))[1]).clip(0, 1000))
        with np.errstate(over="ignore", invalid="ignore"):
            columns[:, :-1] *= scales
    if (found := _scaled_sums(task, columns, log_weights, rescales=True)) is None:
        return None
    totals, _, is_unsure = found
    is_unsure |= abs(totals[:, -1]) < _FAINT
    quotients = ratios(totals, weights is not None) / scales
    return _amended(quotients, is_unsure, lambda rows: means(task.exact_rows(rows), weights, log_weights))


def proxied_log_sums(task: Sum, log_weights: np.ndarray | None, log_atol: float = -math.inf) -> np.ndarray | None:
    """A sum may be off by exp(log_atol) more."""
    if (found := _scaled_sums(task, None, log_weights, rescales=True, log_atol=log_atol)) is None:
        return None
    totals, offset, is_unsure = found
    if log_atol - offset > 1.5 * math.log(_FAINT):  # A faint sum is then below that, so any fair guess will do.
        task = task._replace(rtol=max(task.rtol, 0.25))
    with np.errstate(divide="ignore", invalid="ignore"):
        logarithms = np.log(totals[:, 0]) + offset
    is_unsure |= totals[:, 0] < _FAINT**2
    return _amended(logarithms, is_unsure, lambda rows: log_sums(task.exact_rows(rows), log_weights))


def _amended(results: np.ndarray, is_unsure: np.ndarray, exact: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    if len(rows := np.flatnonzero(is_unsure)):
        results[rows] = exact(rows)
    return results


def _scaled_sums(
    task: Sum, weights: np.ndarray | None, logs: np.ndarray | None, *, rescales: bool, log_atol: float = -math.inf
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """The (m, r) sums over exp(offset), that offset, and which rows are not to be trusted.

    If the caller `rescales`, it will sum the faint rows again.
    """
    columns = np.ones((len(task.Y), 1)) if weights is None else in_use(weights, logs)
    columns, offset = columns.astype(np.result_type(columns, np.float64), order="C"), 0.0
    is_used, has_faint_weights = np.ones(len(columns), bool), False
    if logs is not None:
        is_used, offset = logs != -math.inf, float(logs.max())
        if not math.isfinite(offset):
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            shifted = logs.astype(np.float64) - offset
            columns *= np.exp(shifted)[:, None]
        has_faint_weights = bool(shifted[is_used].min() < _UNDERFLOW)
    if (planes := finite_planes(columns)) is None:
        return None
    atol = math.exp(min(log_atol - offset, 300))
    prepared = _prepared(task, planes, is_used, atol, rescales=rescales, has_faint_weights=has_faint_weights)
    if prepared is None:
        return None
    plan, is_unsure = prepared
    totals = plan @ planes
    if not plan.is_borne_out(planes, totals, task.rtol + _LEAST_RTOL, atol):
        return None
    return totals.view(columns.dtype), offset, is_unsure | (rescales & ~np.isfinite(totals).all(axis=1))


def finite_planes(weights: np.ndarray) -> np.ndarray | None:
    """The weights as float64, with two columns for a complex one. None if proxies could not take them."""
    planes = np.ascontiguousarray(weights, np.result_type(weights, np.float64)).view(np.float64)
    return planes if planes.size and abs(planes).max() < LARGEST else None


def proxied_matrix(task: Sum) -> Plan | None:
    """A matrix in which each entry is off by at most `rtol` times its magnitude."""
    prepared = _prepared(task, None, np.ones(len(task.Y), bool))
    if prepared is None or prepared[1].any():
        return None
    weights = np.random.default_rng(0).choice([-1.0, 1.0], (len(task.Y), 1))
    with counted_as(0):
        return prepared[0] if prepared[0].is_borne_out(weights, prepared[0] @ weights, task.rtol) else None


def _prepared(
    task: Sum,
    weights: np.ndarray | None,
    is_used: np.ndarray,
    atol: float = 0.0,
    *,
    rescales: bool = False,
    has_faint_weights: bool = False,
) -> tuple[Plan, np.ndarray] | None:
    """The plan, if it is the quickest way, and the rows that it leaves out. Without weights it is for a matrix."""
    if (task.rtol < _LEAST_RTOL and not atol) or (placed := _placed(task, is_used)) is None:
        return None
    X, Y, is_unsure = placed
    kernel = task.kernel_on(X, Y, False)
    assert kernel.measured.clouds is not None
    X, Y = (cloud.points for cloud in kernel.measured.clouds)  # A metric may have rewritten them.
    Y = X if placed[0] is placed[1] else Y
    expression = _expression(task, kernel, X, Y)
    if expression is None or (has_faint_weights and _may_be_huge(expression, X, Y)):
        return None

    kernel, columns = (
        kernel.without_diagonal(0) if task.excludes_self else kernel,
        1 if weights is None else len(weights.T),
    )
    found = dropping.survey(kernel, kernel.value(), weights, task.rtol)
    # The other ways run in the points' own precision.
    scale = term_time(expression, columns) / expression.pair_time * task.real.itemsize / 8
    rival = scale * (found.dropping_time if found.favours_dropping and weights is not None else found.exact_time)
    again = is_unsure.mean() + rescales * np.mean(found.peaks < _FAINT)  # The share of the rows to be summed again.
    if rival < _QUICK_ROW * (len(X) + len(Y)) / 2 or again > _WORTHWHILE:
        return None
    posed = Task(expression, X, Y, None if weights is None else abs(weights), task.rtol, atol, task.excludes_self)
    exact = scale * found.exact_time  # If dropping will beat it anyway, some of that gain may be staked too.
    patience = _PATIENCE * exact + min(rival, exact - rival) / 3
    with counted_as(0):  # A matrix serves many products, so it deserves more planning.
        plan = planned(posed, (_WORTHWHILE - again) * rival, rival / 2 if weights is None else patience)
    if plan is not None and _is_explaining.get():
        share = plan.time(columns) / scale / found.dense_time
        raise _Explained(f"yes, by proxy points, for about {share:.2%} of the work")
    return None if plan is None else (plan, is_unsure)


def _placed(task: Sum, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """X and Y as finite float64, one array if they are equal, and which rows of X had to be moved for that."""
    X, Y = task.X, task.Y
    if not 0 < X.shape[1] <= MOST_DIMENSIONS:
        return None
    if any(each.dtype.kind not in ("fiub" if task.is_built_in else "f") or is_wide(each) for each in (X, Y)):
        return None
    if not task.is_built_in and 0 < task.rtol < 8 * max(np.finfo(each.dtype).eps for each in (X, Y)):
        return None  # The exact sum would have the rounding of the points' dtype.
    is_same = X is Y or np.array_equal(X, Y, equal_nan=True)
    found: list[tuple[np.ndarray, Any]] = []
    for points in (X,) if is_same else (X, Y):
        points = points.astype(np.float64)
        is_wild = np.zeros(len(points), bool) if abs(points).max() < LARGEST else ~(abs(points) < LARGEST).all(axis=1)
        points[is_wild] = points[is_wild.argmin()]
        found.append((points, is_wild))
    if found[0][1].all() or (found[-1][1] & is_used).any() or not is_used.any() or (task.excludes_self and not is_same):
        return None
    return found[0][0], found[-1][0], found[0][1]


def _expression(task: Sum, kernel: Kernel, X: np.ndarray, Y: np.ndarray) -> Expression | None:
    found = of_problem(kernel.problem(kernel.value(), Reduce((np.empty(len(X), kernel.real),))), X, Y)
    if found is None and task.function is not None:  # Its problem may read what was computed ahead for each point.
        return of_function(traced(task.function, Side(X, "X"), Side(Y, "Y"), "kernel", 2).op, X.shape[1])
    return found


def _may_be_huge(expression: Expression, X: np.ndarray, Y: np.ndarray) -> bool:
    """Whether a value may be so large that a weight which has underflowed would still count."""
    (values,), _ = ranges(expression.op, expression.ranges_in(*root_box(X, Y)))
    return not max(-values.low, values.high) < 1e50


class _Explained(BaseException):
    """Ends a call that is only being explained. Its argument says how proxies would be used."""


def proxies_in(call: Callable[[], Any]) -> str | None:
    """How the call would use proxies, if at all. It ends there, or at its first problem on all the pairs."""
    token = _is_explaining.set(True)
    try:
        first_problem(call)
    except _Explained as explained:
        return explained.args[0]
    finally:
        _is_explaining.reset(token)
    return None
