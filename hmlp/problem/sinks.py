"""The sinks: values are stored, folded, weighted or searched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.jit.ir import F64
from hmlp.microkernels import epilogues
from hmlp.microkernels.frame import Hit
from hmlp.microkernels.sweep import Ending
from hmlp.ops.graph import Algebra, Fold, Op
from hmlp.ops.rewrite import identity, total_of
from hmlp.problem import heaps
from hmlp.problem.domains import Band
from hmlp.problem.problem import Opened, Problem, Shape, Sink, depthless


@dataclass(slots=True)
class Store(Sink):
    """out[i, j] = value, for each member of the value. Outside the domain `out` stays as it is."""

    out: tuple[Array, ...]  # (..., m, n), of `algebra.dtypes` in either byte order. It may be `start`.
    is_reread: bool = False

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.out

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        shorter, (down, across) = min(shape.m, shape.n), map(abs, self.out[0].strides[-2:])
        along_j = shape.n >= shape.m if 2 * shorter <= width else across <= down or shorter == 1
        return Ending(epilogues.StoreTiles, along_j, tuple(out.dtype for out in self.out))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return Opened(self.out)


class Condense(Store):
    """`out` is 1-D and holds the entries with j > i, row after row. Needs m = n."""

    domain = Band(low=1)

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.StoreTriangle, True, tuple(out.dtype for out in self.out))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        assert problem.domain == self.domain
        return Opened([out[None] for out in self.out], extent=problem.b.shape[-2])


@dataclass(slots=True)
class Reduce(Sink):
    """out[i] = `algebra.reduce` over j of the values."""

    out: tuple[Array, ...]  # (..., m), of any dtype.
    start: tuple[Array, ...] | None = None  # (..., m), in place of `algebra.reduce.init`. CPU only.
    combines_columns = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.out

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        fold = problem.algebra.reduce
        assert fold is not None
        step, total = fold.step.graph, total_of(fold)
        is_flat = total is not None and 2 * max(shape.m, problem.shape.m) <= width < shape.n
        ending = Ending(epilogues.FoldLanes if is_flat else epilogues.FoldRows, is_flat, step.dtypes, step)
        if total is None or total.graph.dtypes == step.dtypes:
            return ending
        # Unlike 0.0, -0.0 leaves every number as it is, so the compiler drops a run's first addition.
        return ending._replace(dtypes=total.graph.dtypes, total=(total.graph, -0.0 if fold.known == "add" else -np.inf))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        fold, (*batch, m) = problem.algebra.reduce, self.out[0].shape
        assert fold is not None
        shape = (parts, *batch, *((m, lanes) if ending.lanes_along_j else (m + lanes, 1)))
        states = [np.full(shape, x, dtype) for x, dtype in zip(fold.identity or fold.init, ending.dtypes, strict=True)]
        for state, first in zip(states, self.start or fold.init, strict=True):
            state[0, ..., :m, 0] = first

        def close() -> Problem | None:
            count = parts * shape[-1]
            rows = [np.moveaxis(state[..., :m, :], 0, -2).reshape(*batch, m, count) for state in states]
            return merge_into(self.out, rows, total_of(fold), is_sum=fold.known == "add")

        return Opened(states, close)


def merge_into(
    out: tuple[np.ndarray, ...], parts: Sequence[np.ndarray], merge: Op | None, *, is_sum: bool
) -> Problem | None:
    """Merges each member's partial results along their last axis, in order, or gives the problem that does."""
    *outer, count = parts[0].shape
    if count == 1 or is_sum:
        with np.errstate(all="ignore"):
            for target, part in zip(out, parts, strict=True):
                _assign(target, part[..., 0] if count == 1 else part.sum(axis=-1, dtype=part.dtype))
        return None
    assert merge is not None
    dtypes = merge.graph.dtypes
    keep, unused = identity("v", dtypes), tuple(dtype.type(0) for dtype in dtypes)
    algebra = Algebra(Fold(keep, unused), keep, Fold(merge, unused), dtypes, True)
    first, rest = tuple(part[..., 0] for part in parts), tuple(part[..., 1:] for part in parts)
    return Problem(algebra, depthless(outer), depthless([*outer[:-1], count - 1]), Reduce(out, first), rest)


@dataclass(slots=True)
class Weigh(Sink):
    """out[i, r] = sum over j of value * weights[j, r], totalled in float64. No batch axes."""

    weights: Array  # (n, r), native, in the value's dtype: float32 or float64.
    out: Array  # (m, r), of any float dtype.
    combines_columns = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return (self.out,)

    @property
    def inputs(self) -> tuple[Array, ...]:
        return (self.weights,)

    @property
    def work(self) -> int:
        return self.weights.shape[1]

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.WeighRows, False, (F64, self.weights.dtype))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        m, columns = self.out.shape
        totals = np.zeros((parts, columns, m + lanes + -m % lanes)).transpose(0, 2, 1)
        close = lambda: merge_into((self.out,), [totals[:, :m].transpose(1, 2, 0)], None, is_sum=True)
        return Opened([totals, self.weights.T], close, extent=columns)


@dataclass(slots=True)
class Nearest(Sink):
    """Each row's least float values, ordered by (value, j) with NaN last. No batch axes."""

    values: np.ndarray  # (m, count), of any float dtype. Where a row has too few pairs, inf follows them,
    indices: np.ndarray  # (m, count), int64. Likewise -1.
    skip: np.ndarray | None = None  # (m,), int64: the j that each row leaves out.
    combines_columns = selects = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.values, self.indices

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.OfferHits, True, problem.algebra.finish.graph.dtypes)

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        m, count = self.values.shape
        limits = np.full((parts, m, 1), np.nan, ending.dtypes[0])
        values, indices = np.full((parts, m, count), np.nan), np.full((parts, m, count), heaps.VACANT)
        skip = np.full(m, -1 if self.skip is None else self.skip, np.int64)

        def close() -> None:
            rows = max(1, (1 << 20) // (parts * count))  # At a time, so that Ctrl-C is seen.
            for begin in range(0, m, rows):
                heaps.sort_into_first(values, indices, begin, min(begin + rows, m))
            _assign(self.values, values[0])
            self.indices[...] = indices[0]

        return Opened([limits, values, indices, skip[:, None]], close, extent=count, routine=heaps.offerer().address)


@dataclass(slots=True)
class Within(Sink):
    """The entries whose float value is at most their row's limit. No batch axes."""

    limits: np.ndarray  # (m,), in the value's dtype.
    # The engine appends (rows, columns, float64 values) in pieces, in no particular order.
    found: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
    skip: np.ndarray | None = None  # As for `Nearest`.
    selects = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return ()

    @property
    def inputs(self) -> tuple[Array, ...]:
        return (self.limits,)

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.CollectHits, True, (self.limits.dtype,))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        def drain(buffer: np.ndarray) -> None:
            hits = buffer.view(Hit)
            if self.skip is not None:
                hits = hits[hits["column"] != self.skip[hits["row"]]]
            self.found.append((hits["row"].copy(), hits["column"].copy(), hits["value"].copy()))

        return Opened([self.limits[:, None]], drain=drain)


def _assign(out: np.ndarray, values: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        out[...] = values.real if out.dtype.kind not in "cb" else values
