"""The arrays that each epilogue works on, and how they become the caller's result.

An array that holds partial results has a leading axis of parts. The last two axes of each are (i, j).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hmlp.gkmx import heaps
from hmlp.gkmx.blocks import round_up
from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.problem import Nearest, Problem, Reduce, Store, Weigh, Within
from hmlp.ops.graph import Fold

# Folds each member's (..., parts) array along its last axis.
Merge = Callable[[Fold, Sequence[np.ndarray]], Sequence[np.ndarray]]


class Opened(NamedTuple):
    arrays: Sequence[np.ndarray]
    close: Callable[[], None] | None = None
    on_hits: Callable[[np.ndarray], None] | None = None


def _assign(out: np.ndarray, values: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        out[...] = values.real if out.dtype.kind not in "cb" else values


def _reduce(problem: Problem, sink: Reduce, plan: Schedule, merge: Merge) -> Opened:
    fold, kernel = problem.algebra.reduce, plan.code.kernel
    assert fold is not None
    *batch, m = sink.out[0].shape
    shape = (m, kernel.lanes) if kernel.lanes_along_j else (round_up(m, kernel.lanes), 1)
    states = [
        np.full((plan.parts, *batch, *shape), identity, dtype)
        for identity, dtype in zip(fold.identity or fold.init, kernel.out, strict=True)
    ]
    for state, first in zip(states, sink.start or fold.init, strict=True):
        state[0, ..., :m, 0] = first

    def close() -> None:
        parts = [np.moveaxis(state[..., :m, :], 0, -2).reshape(*batch, m, -1) for state in states]
        totals = merge(fold, parts) if parts[0].shape[-1] > 1 else [part[..., 0] for part in parts]
        for out, total in zip(sink.out, totals, strict=True):
            _assign(out, total)

    return Opened(states, close)


def _weigh(sink: Weigh, plan: Schedule) -> Opened:
    m, columns = sink.out.shape
    totals = np.zeros((plan.parts, columns, round_up(m, plan.code.kernel.lanes))).transpose(0, 2, 1)

    def close() -> None:
        with np.errstate(all="ignore"):
            _assign(sink.out, totals[:, :m].sum(axis=0) if plan.parts > 1 else totals[0, :m])

    return Opened([totals, sink.weights.T], close)


def _nearest(sink: Nearest, plan: Schedule) -> Opened:
    m, count = sink.values.shape
    limits = np.full((plan.parts, m, 1), np.nan, plan.code.kernel.out[0])
    values, indices = np.full((plan.parts, m, count), np.nan), np.full((plan.parts, m, count), 2**63 - 1)
    skip = np.broadcast_to(np.int64(-1), m) if sink.skip is None else np.require(sink.skip, np.int64, "A")

    def close() -> None:
        rows = max(1, (1 << 20) // (plan.parts * count))  # At a time, so that Ctrl-C is seen.
        for begin in range(0, m, rows):
            heaps.sort_into_first(values, indices, begin, min(begin + rows, m))
        _assign(sink.values, values[0])
        sink.indices[...] = indices[0]

    return Opened([limits, values, indices, skip[:, None]], close)


def _within(sink: Within) -> Opened:
    def on_hits(hits: np.ndarray) -> None:
        if sink.skip is not None:
            hits = hits[hits[:, 1] != sink.skip[hits[:, 0]]]
        sink.found.append((hits[:, 0].copy(), hits[:, 1].copy(), hits[:, 2].copy().view(np.float64)))

    return Opened([sink.limits[:, None]], None, on_hits)


def open_sink(problem: Problem, plan: Schedule, merge: Merge) -> Opened:
    sink = problem.sink
    if isinstance(sink, Store):
        return Opened([out[None] for out in sink.out] if sink.condensed else sink.out)
    if isinstance(sink, Reduce):
        return _reduce(problem, sink, plan, merge)
    if isinstance(sink, Weigh):
        return _weigh(sink, plan)
    return _nearest(sink, plan) if isinstance(sink, Nearest) else _within(sink)


def close_empty(problem: Problem) -> None:
    """Gives the result of a problem that has no (i, j) at all."""
    sink, fold = problem.sink, problem.algebra.reduce
    if isinstance(sink, Reduce) and fold:
        for out, first in zip(sink.out, sink.start or fold.init, strict=True):
            _assign(out, np.asarray(first))
    elif isinstance(sink, Weigh):
        sink.out[...] = 0
