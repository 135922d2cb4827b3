"""Where the results of distances and kernels go: the checks of `out`, and the overflow of float16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, native, same_device
from hmlp.gate.outputs import allocate, check_disjoint, check_out
from hmlp.gate.overlap import may_overlap
from hmlp.ops.errors import warn
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Condense, Scatter, Store
from hmlp.programs.batches import Batch
from hmlp.run import run, unaliased

HALF_LIMIT = 65504.0  # The greatest float16.
_HALF_OVERFLOW = 65520.0  # The least number that float16 rounds to infinity.


def destination(
    out: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...], is_tuple: bool, X: Array, hint: str
) -> tuple[Store, Any]:
    """The sink for a matrix or, if `shape` is 1-D, for its condensed form, and what to give the user at the end.

    Results of `dtypes` may be cast to `out` as by a NumPy ufunc. `hint` is as for `allocate`.
    """
    if out is None:
        arrays = tuple([allocate(shape, dtype, like=X, hint=hint) for dtype in dtypes])
        out = arrays if is_tuple else arrays[0]
    else:
        arrays = _checked(out, shape, dtypes, is_tuple, X)
    return Condense(arrays, [len(X)]) if len(shape) == 1 else Store(arrays), out


def _checked(out: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...], is_tuple: bool, X: Array) -> tuple:
    if is_tuple and not (isinstance(out, tuple) and len(out) == len(dtypes)):
        raise TypeError(f"out must be a tuple of {len(dtypes)} arrays, because the metric gives a tuple")
    arrays = tuple([check_out(member, shape, None) for member in (out if is_tuple else (out,))])
    for array, dtype in zip(arrays, dtypes, strict=True):
        same_device(X=X, out=array)
        if not np.can_cast(dtype, array.dtype, "same_kind"):
            raise TypeError(f"out has dtype {array.dtype}, which cannot hold the {dtype} result; make it {dtype}")
    if is_tuple:
        check_disjoint(arrays)
    return arrays


class BatchDestination:
    """As `destination`, for a batch. The `sink` has 1-D arrays, with each member's entries in turn."""

    def __init__(
        self, out: Any, batch: Batch, is_condensed: bool, dtypes: tuple[np.dtype, ...], is_tuple: bool, hint: str
    ) -> None:
        self._out, self._batch, self._is_condensed, self._is_tuple = out, batch, is_condensed, is_tuple
        self._targets = [] if out is None else self._checked_targets(dtypes)
        if self._targets:
            dtypes = tuple([np.result_type(*{x.dtype for x in each}) for each in zip(*self._targets, strict=True)])
        if self._is_in_place():
            arrays, self._targets = tuple([target.reshape(-1) for target in self._targets[0]]), []
        else:
            size = (batch.pairs() - batch.rows) // 2 if is_condensed else batch.pairs()
            arrays = tuple([allocate((size,), dtype, like=batch.like, hint=hint) for dtype in dtypes])
        self.sink = Condense(arrays, batch.m) if is_condensed else Scatter(arrays, batch.pair_offsets())

    def shape_of(self, m: int, n: int) -> tuple[int, ...]:
        """Of one member's result."""
        return (m * (m - 1) // 2,) if self._is_condensed else (m, n)

    def _checked_targets(self, dtypes: tuple[np.dtype, ...]) -> list[tuple]:
        batch, outs = self._batch, self._out
        if not batch.is_ragged:
            outs, shapes = [outs], [batch.shape + self.shape_of(batch.x.size, batch.y.size)]
        elif isinstance(outs, list) and len(outs) == batch.count:
            shapes = list(map(self.shape_of, batch.m.tolist(), batch.n.tolist()))
        else:
            raise TypeError(f"out must be a list of {batch.count} arrays, because the points are a list")
        targets = [_checked(*each, dtypes, self._is_tuple, batch.x.flat) for each in zip(outs, shapes, strict=True)]
        check_disjoint(array for target in targets for array in target)
        return targets

    def _is_in_place(self) -> bool:
        if self._batch.is_ragged or not self._targets:
            return False
        points = self._batch.x.flat, self._batch.y.flat
        return all(
            target.flags.c_contiguous and not any(may_overlap(target, x) for x in points) for target in self._targets[0]
        )

    def result(self) -> Any:
        """What to give the user, once the sink is filled."""
        batch = self._batch
        results = list(map(batch.by_triangles if self._is_condensed else batch.by_pairs, self.sink.out))
        if self._out is None:
            return batch.zipped(results) if self._is_tuple else results[0]
        for targets, members in zip(
            self._targets, batch.zipped(results) if batch.is_ragged else [results], strict=False
        ):
            for target, member in zip(targets, members, strict=True):
                target[...] = rounded(member, native(target.dtype))
        return self._out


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
        run(problem._replace(algebra=algebra, sink=sink.into(unrounded)))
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
