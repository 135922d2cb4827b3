"""Where the results of distances and kernels go: the checks of `out`, and the overflow of float16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, same_device
from hmlp.gate.outputs import allocate, check_disjoint, check_out
from hmlp.ops.errors import warn
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Condense, Store
from hmlp.run import run, unaliased

HALF_LIMIT = 65504.0  # The greatest float16.
_HALF_OVERFLOW = 65520.0  # The least number that float16 rounds to infinity.


def destination(
    out: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...], is_tuple: bool, X: Array, hint: str
) -> tuple[Store, Any]:
    """The sink for a matrix or, if `shape` is 1-D, for its condensed form, and what to give the user at the end.

    Results of `dtypes` may be cast to `out` as by a NumPy ufunc. `hint` is as for `allocate`.
    """
    sink = Condense if len(shape) == 1 else Store
    if out is None:
        arrays = tuple([allocate(shape, dtype, like=X, hint=hint) for dtype in dtypes])
        return sink(arrays), arrays if is_tuple else arrays[0]
    if is_tuple and not (isinstance(out, tuple) and len(out) == len(dtypes)):
        raise TypeError(f"out must be a tuple of {len(dtypes)} arrays, because the metric gives a tuple")
    arrays = tuple([check_out(member, shape, None) for member in (out if is_tuple else (out,))])
    for array, dtype in zip(arrays, dtypes, strict=True):
        same_device(X=X, out=array)
        if not np.can_cast(dtype, array.dtype, "same_kind"):
            raise TypeError(f"out has dtype {array.dtype}, which cannot hold the {dtype} result; make it {dtype}")
    if is_tuple:
        check_disjoint(arrays)
    return sink(arrays), out


def rounded(values: Array, dtype: np.dtype) -> Array:
    """The values in the result's dtype, in C order."""
    if dtype == np.float16:
        _report_overflow(values)
    with np.errstate(over="ignore"):
        return values.astype(dtype, order="C", copy=False)


def store(sink: Store, pose: Callable[[], Problem], quicker: Callable[[], bool] = lambda: False) -> None:
    """Fills the sink by the posed problem, unless `quicker` does. Reports an overflow of float16 as `rounded` does.

    The engine rounds in silence. So where it has stored an infinity, the problem is run again in float32, to
    tell a value that was too large from one that is truly infinite.
    """
    halves = [member for member, out in enumerate(sink.out) if out.dtype.char == "e"]
    problem = unaliased(pose()) if halves else None  # A second run needs the points as they were.
    if not quicker():
        run(problem or pose())
    if problem and any(np.isinf(sink.out[member]).any() for member in halves):
        algebra = problem.algebra._replace(dtypes=problem.algebra.finish.graph.dtypes)
        unrounded = tuple(allocate(sink.out[0].shape, dtype, like=sink.out[0]) for dtype in algebra.dtypes)
        run(problem._replace(algebra=algebra, sink=type(sink)(unrounded)))
        for member in halves:
            _report_overflow(unrounded[member])


def _report_overflow(values: Array) -> None:
    """As NumPy's cast to float16 does, under `numpy.errstate`, but with the remedy and at the user's line."""
    beyond = values[(abs(values) >= _HALF_OVERFLOW) & np.isfinite(values)]
    if not beyond.size or np.geterr()["over"] == "ignore":
        return
    message = (
        f"overflow encountered in cast: a result of {float(beyond[0]):g} becomes infinite in float16, which ends "
        f"at {HALF_LIMIT:g}; pass the points, and any out, as float32"
    )
    if np.geterr()["over"] == "raise":
        raise FloatingPointError(message)
    warn(message, RuntimeWarning)
