"""The sinks: values are stored, folded, counted or searched."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.microkernels import epilogues
from hmlp.microkernels.frame import Hit
from hmlp.microkernels.sweep import Ending
from hmlp.ops.graph import Algebra, Fold, Op
from hmlp.ops.rewrite import identity, total_of
from hmlp.problem import heaps
from hmlp.problem.domains import Band, Ranges
from hmlp.problem.problem import Absence, Opened, Problem, Shape, Sink, depthless
from hmlp.tape import as_step, full


@dataclass(slots=True)
class Store(Sink):
    """out[i, j] = value, for each member of the value. Outside the domain `out` stays as it is."""

    out: tuple[Array, ...]  # (..., m, n), of `algebra.dtypes` in either byte order. It may be `start`.
    is_reread: bool = False

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.out

    def absence(self, algebra: Algebra) -> Absence:
        """Such a pair's place gets any value."""
        return Absence()

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        shorter, (down, across) = min(shape.m, shape.n), map(abs, self.out[0].strides[-2:])
        along_j = shape.n >= shape.m if 2 * shorter <= width else across <= down or shorter == 1
        return Ending(epilogues.StoreTiles, along_j, tuple(out.dtype for out in self.out))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return Opened(self.out)

    def into(self, out: tuple[Array, ...]) -> Store:
        """The same sink with other arrays."""
        sink = copy.copy(self)
        sink.out = out
        return sink


class Scatter(Store):
    """`out` is 1-D, and (i, j) goes to place offsets[i] + j. No batch axes."""

    def __init__(self, out: tuple[Array, ...], offsets: np.ndarray) -> None:
        super().__init__(out)
        self.offsets = offsets  # Contiguous int64.

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.StoreRows, True, tuple(out.dtype for out in self.out))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        assert problem.domain.band == self.domain
        return Opened([*(out[None] for out in self.out), self.offsets[:, None]], only_read=1)


class Condense(Scatter):
    """`out` holds each point set's entries with j > i, row after row. The sets follow each other along both axes."""

    domain = Band(low=1)

    def __init__(self, out: tuple[Array, ...], sizes: Sequence[int] | np.ndarray) -> None:
        last = (np.cumsum(sizes, dtype=np.int64) - 1).repeat(sizes)  # Each row's last column.
        super().__init__(out, np.cumsum(last - np.arange(len(last))) - 1 - last)


@dataclass(slots=True)
class Reduce(Sink):
    """out[i] = `algebra.reduce` over j of the values."""

    out: tuple[Array, ...]  # (..., m), of any dtype.
    start: tuple[Array, ...] | None = None  # (..., m), in place of `algebra.reduce.init`. CPU only.
    combines_columns = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.out

    def absence(self, algebra: Algebra) -> Absence:
        assert algebra.reduce is not None
        if algebra.reduce.known == "add":
            return Absence((0,) * len(algebra.finish.graph.results))
        return Absence(needs_mask=True)

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        fold = problem.algebra.reduce
        assert fold is not None
        is_flat = fold.merge is not None and 2 * max(shape.m, problem.shape.m) <= width < shape.n
        return folding(epilogues.FoldLanes if is_flat else epilogues.FoldRows, is_flat, fold)

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        fold, (*batch, m) = problem.algebra.reduce, self.out[0].shape
        assert fold is not None
        shape = (parts, *batch, *((m, lanes) if ending.lanes_along_j else (m + lanes, 1)))
        states = [full(shape, x, dtype) for x, dtype in zip(fold.identity or fold.init, ending.dtypes, strict=True)]
        if self.start or fold.init is not (fold.identity or fold.init):
            for state, first in zip(states, self.start or fold.init, strict=True):
                state[0, ..., :m, 0] = first

        def close() -> Problem | None:
            count = parts * shape[-1]
            if count == 1:
                _assign_each(self.out, [state[0, ..., :m, 0] for state in states])
                return None
            rows = [np.moveaxis(state[..., :m, :], 0, -2).reshape(*batch, m, count) for state in states]
            return merge_into(self.out, rows, total_of(fold), is_sum=fold.known == "add")

        return Opened(states, close)


def folding(epilogue: type[epilogues.Folding], along_j: bool, fold: Fold) -> Ending:
    step, total = fold.step.graph, total_of(fold)
    if total is None or total.graph.dtypes == step.dtypes:
        return Ending(epilogue, along_j, step.dtypes, step)
    # Unlike 0.0, -0.0 leaves every number as it is, so the compiler drops a run's first addition.
    return Ending(epilogue, along_j, total.graph.dtypes, step, (total.graph, -0.0 if fold.known == "add" else -np.inf))


def merge_into(
    out: tuple[np.ndarray, ...], parts: Sequence[np.ndarray], merge: Op | None, *, is_sum: bool
) -> Problem | None:
    """Merges each member's partial results along their last axis, in order, or gives the problem that does."""
    *outer, count = parts[0].shape
    if count == 1 or is_sum:
        with np.errstate(all="ignore"):
            _assign_each(out, [part[..., 0] if count == 1 else part.sum(axis=-1, dtype=part.dtype) for part in parts])
        return None
    assert merge is not None
    dtypes = merge.graph.dtypes
    keep, unused = identity("v", dtypes), tuple(dtype.type(0) for dtype in dtypes)
    algebra = Algebra(Fold(keep, unused), keep, Fold(merge, unused), dtypes, True)
    first, rest = tuple(part[..., 0] for part in parts), tuple(part[..., 1:] for part in parts)
    return Problem(algebra, depthless(outer), depthless([*outer[:-1], count - 1]), Reduce(out, first), rest)


@dataclass(slots=True)
class Tally(Sink):
    """out[block, first value] += the second value, or else 1. Under `Ranges`, with no batch axes."""

    out: np.ndarray  # (blocks, bins), contiguous, in the second value's dtype or int64.

    @property
    def outputs(self) -> tuple[Array, ...]:
        return (self.out,)

    def absence(self, algebra: Algebra) -> Absence:
        """Bin 0 is for what does not count."""
        return Absence((0,))

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.CountBins, problem.descent is None, (self.out.dtype,))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        assert isinstance(problem.domain, Ranges)
        return Opened([self.out])


@dataclass(slots=True)
class Nearest(Sink):
    """Each row's least float values, ordered by (value, j) with NaN last. No batch axes."""

    values: np.ndarray  # (m, count), of any float dtype. Where a row has too few pairs, inf follows them,
    indices: np.ndarray  # (m, count), int64. Likewise -1.
    skip: np.ndarray | None = None  # (m,), int64: the j that each row leaves out.
    labels: np.ndarray | None = None  # (n,), contiguous int64: what stands for each column's j, in all of the above.
    combines_columns = selects = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.values, self.indices

    @property
    def inputs(self) -> tuple[Array, ...]:
        return () if self.labels is None else (self.labels,)

    def absence(self, algebra: Algebra) -> Absence:
        """No value would do, since even NaN makes a neighbour."""
        return Absence(needs_mask=True)

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(
            epilogues.OfferHits if self.labels is None else epilogues.OfferLabelled,
            True,
            problem.algebra.finish.graph.dtypes[:1],
        )

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        m, count = self.values.shape
        limits = full((parts, m, 1), np.nan, ending.dtypes[0])
        values, indices = full((parts, m, count), np.nan, np.float64), full((parts, m, count), heaps.VACANT, np.int64)
        skip = np.full(m, -1, np.int64) if self.skip is None else self.skip.astype(np.int64, order="C", copy=False)

        def close() -> None:
            rows = max(1, (1 << 20) // (parts * count))  # At a time, so that Ctrl-C is seen.
            for begin in range(0, m, rows):
                as_step(heaps.sort_into_first, values, indices, begin, min(begin + rows, m))
            _assign_each(self.outputs, [values[0], indices[0]])

        return Opened(
            [limits, values, indices, skip[:, None], *(x[None] for x in self.inputs)],
            close,
            extent=count,
            routine=heaps.offerer().address,
            only_read=1 + len(self.inputs),
        )


@dataclass(slots=True)
class Within(Sink):
    """The entries whose float value is at most their row's limit. No batch axes."""

    limits: np.ndarray  # (m,), in the value's dtype.
    # The engine appends (rows, columns, float64 values) in pieces, in no particular order.
    found: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
    skip: np.ndarray | None = None  # As for `Nearest`.
    compressed: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # Or it gives the arrays of a CSR matrix.
    selects = True

    @property
    def outputs(self) -> tuple[Array, ...]:
        return ()

    @property
    def inputs(self) -> tuple[Array, ...]:
        return (self.limits,)

    def absence(self, algebra: Algebra) -> Absence:
        return Absence((math.nan,))

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(epilogues.CollectHits, True, (self.limits.dtype,))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        def drain(buffer: np.ndarray) -> None:
            hits = buffer.view(Hit)
            if self.skip is not None:
                hits = hits[hits["column"] != self.skip[hits["row"]]]
            self.found.append((hits["row"].copy(), hits["column"].copy(), hits["value"].copy()))

        return Opened([self.limits[:, None]], drain=drain)


def _assign_each(outs: Sequence[np.ndarray], members: Sequence[np.ndarray]) -> None:
    for out, values in zip(outs, members, strict=True):
        if out.dtype == values.dtype:
            out[...] = values
            continue
        with np.errstate(all="ignore"):
            out[...] = values.real if out.dtype.kind not in "cb" else values
