"""Distance matrices at the speed of a matrix product.

The product's last step marks the entries that cancellation could have spoilt, and those are then summed
directly. Whether this is done at all depends on Y alone, and whether an entry is marked on its own query
alone, so a row of the result does not depend on the other rows.
"""

from __future__ import annotations

from operator import mul
from typing import Any

import numpy as np

from hmlp.distances.expansion import Expansion
from hmlp.gate.arrays import native
from hmlp.gate.overlap import detached
from hmlp.gkmx.progress import tracking
from hmlp.pairs.euclidean import squared_difference
from hmlp.pairs.formula import Quadratic
from hmlp.pairs.measure import Measure
from hmlp.pairs.metric import Metric, algebra_of
from hmlp.pairs.operands import Points, of_pairs
from hmlp.pairs.points import sample
from hmlp.problem.problem import Problem
from hmlp.problem.sinks import Condense, Store
from hmlp.run import run

# Below these, the product saves less than the extra passes over the points and the result cost.
LEAST_DIMENSION = 64
LEAST_POINTS = 1024

_MARK = -1
_KEPT = 4  # An entry is kept if it is at least N over this, so that cancellation costs at most two bits.
_SAMPLE = 64
_WORTH_GATHERING = 1 / 64  # A pair on its own costs some tens of times what it does in a block.
_BLOCK_ROWS, _BLOCK_ENTRIES = 64, 1 << 20


def store_by_products(measure: Measure, X: Points, Y: Points, sink: Store) -> bool:
    """Fills the sink, or gives False, having written nothing, if the direct sum would be as quick."""
    quadratic, (count, dimension) = measure.formula.quadratic, Y.array.shape
    if quadratic is None or dimension < LEAST_DIMENSION or count < LEAST_POINTS:
        return False
    if not isinstance(Y.array, np.ndarray) or sink.out[0].dtype.kind != "f":
        return False
    same = X is Y
    Y = Points(detached(Y.array, sink.out), Y.dtype, lengths=Y.lengths)
    X = Y if same else Points(detached(X.array, sink.out), X.dtype, lengths=X.lengths)

    expansion = Expansion(Y, quadratic.w, Y.dtype) if quadratic.least_by_product is None else None
    if _share_of_marks(quadratic, expansion, Y) > _WORTH_GATHERING / 2:
        return False
    with tracking(sink.out[0].size * dimension), np.errstate(over="ignore"):  # As silent as the engine's casts.
        _store_with_marks(quadratic, expansion, X, Y, sink)
        step = max(_BLOCK_ROWS, _BLOCK_ENTRIES // count)
        for first in range(0, len(X), step):
            _repair(measure, X, Y, sink, np.arange(first, min(first + step, len(X))))
    return True


def _share_of_marks(quadratic: Quadratic, expansion: Expansion | None, Y: Points) -> float:
    """The fraction of the pairs among a sample of Y that would be marked."""
    few = sample(Y, _SAMPLE)
    s = np.empty((len(few), len(few)), Y.dtype)
    algebra = algebra_of(Metric(squared_difference(quadratic.w)), Y.dtype, Y.dtype)
    run(Problem(algebra, few.operand(), few.operand(), Store((s,))))
    if expansion is None:
        marked = quadratic.distance(s) < quadratic.least_by_product
    else:
        shares = sample(expansion.y_norms, _SAMPLE) / _KEPT
        marked = ~(s > shares + shares[:, None] + expansion.underflow / float(np.finfo(s.dtype).eps))
    return (np.count_nonzero(marked) - len(few)) / s.size


def _store_with_marks(quadratic: Quadratic, expansion: Expansion | None, X: Points, Y: Points, sink: Store) -> None:
    dtype, least, distance = native(sink.out[0].dtype), quadratic.least_by_product, quadratic.distance
    if expansion is None:
        ops = Metric(mul, opkernel=lambda v: _MARK if 1 - v < least else min(1 - v, 2))
        run(Problem(algebra_of(ops, X.dtype, Y.dtype, dtype), X.operand(), Y.operand(), sink, domain=sink.domain))
        return
    y_norms, info = expansion.y_norms, np.finfo(Y.dtype)
    x_norms = y_norms if X is Y else expansion.norms(X)
    tiny, huge = expansion.underflow / float(info.eps), info.max

    def finish(v: Any, i: Any, j: Any) -> Any:
        total = x_norms[i] + y_norms[j]
        s = total - (v + v)
        return distance(s) if (_KEPT * s > total + tiny) & (s <= huge) else _MARK

    run(expansion.pairing(X, finish, dtype).problem(sink))


def _repair(measure: Measure, X: Points, Y: Points, sink: Store, rows: np.ndarray) -> None:
    """Replaces the marks in some consecutive rows."""
    (out,), first, stop = sink.out, rows[0], rows[-1] + 1
    columns = rows + 1 if isinstance(sink, Condense) else np.zeros_like(rows)  # Where each row begins,
    offsets = np.concatenate([[0], np.cumsum(len(Y) - columns)])  # and where it lies in the block.
    start = first * (2 * len(Y) - first - 1) // 2
    block = out[start : start + offsets[-1]] if isinstance(sink, Condense) else out[first:stop]
    if not block.size or block.min() > _MARK:
        return
    marked = block == _MARK
    count = np.count_nonzero(marked)
    if count > len(rows) + _WORTH_GATHERING * block.size:
        a, b = X[first:stop], Y[columns[0] :]
        direct = np.empty((len(a), len(b)), measure.dtype)
        run(measure.by_algebra(measure.algebra(a, Y), a, b).problem(Store((direct,))))
        np.copyto(
            block, direct[~np.tri(len(a), len(b), -1, bool)] if isinstance(sink, Condense) else direct, where=marked
        )
    elif count:
        places = np.flatnonzero(marked)
        i = np.searchsorted(offsets, places, "right") - 1
        block.flat[places] = of_pairs(measure.algebra(X, Y), X, rows[i], Y, columns[i] + places - offsets[i])
