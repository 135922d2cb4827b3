"""Each sink that runs on a GPU, as one of the template's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.ops.compose import unrolled
from hmlp.ops.graph import Algebra, Fold
from hmlp.problem.domains import ALL_PAIRS
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Condense, Nearest, Reduce, Scatter, Store, Tally
from hmlp.problem.vector_sinks import Weigh

_MOST_UNROLLED = 8  # A second product with at most so many states in a row is a fold of tuples.


class Ending(NamedTuple):
    """Arrays are (batch axes..., rows, columns). An axis of length 1 is repeated."""

    name: str  # Of its file in the template.
    outs: Sequence[Array]
    reduce: Fold | None = None
    inputs: Sequence[Array] = ()
    extent: int = 1  # As in `Args`.


def ending_of(problem: Problem) -> Ending:
    describe = _ENDINGS.get(type(problem.sink))
    if describe is None or (problem.domain.band != ALL_PAIRS and not isinstance(problem.sink, Store)):
        raise TypeError("this function does not run on a GPU; copy its arguments to the host with .get()")
    return describe(problem.sink, problem.algebra)


def _scatter(sink: Scatter, algebra: Algebra) -> Ending:
    return Ending("store", [out[None] for out in sink.out], inputs=[sink.offsets[:, None]])


def _reduce(sink: Reduce, algebra: Algebra) -> Ending:
    assert sink.start is None
    return Ending("reduce", [out[..., None] for out in sink.out], algebra.reduce)


def _weigh(sink: Weigh, algebra: Algebra) -> Ending:
    fold, length = algebra.reduce, sink.repeats
    assert fold is not None
    if not 0 < length * len(sink.out) <= _MOST_UNROLLED:
        return Ending("weigh", sink.out, fold, sink.weights or [np.zeros((1, 1), np.uint8)], length)
    columns = [out[:, p : p + 1] for p in range(length) for out in sink.out] if length > 1 else sink.out
    return Ending("reduce", columns, unrolled(fold, sink.weights, length))


def _nearest(sink: Nearest, algebra: Algebra) -> Ending:
    assert sink.labels is None
    return Ending(
        "nearest", sink.outputs, None, [] if sink.skip is None else [sink.skip[:, None]], sink.values.shape[1]
    )


_ENDINGS: dict[type, Callable[[Any, Algebra], Ending]] = {
    Store: lambda sink, algebra: Ending("store", sink.out),
    Scatter: _scatter,
    Condense: _scatter,
    Reduce: _reduce,
    Weigh: _weigh,
    Nearest: _nearest,
    Tally: lambda sink, algebra: Ending("tally", [sink.out], extent=sink.out.shape[1]),
}
