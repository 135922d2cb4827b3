"""Parts of the engine's problems that every distance computation uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, native
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.builder import Builder
from hmlp.ops.graph import Algebra, Op
from hmlp.ops.rewrite import in_order, reindexed
from hmlp.pairs.metric import Metric
from hmlp.problem.problem import Operand

_CENTRE_SAMPLE = 31  # The median of this many points lies about a quarter of a deviation from the true one.


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedMetric(Metric):
    """A user's Metric as graphs, for points of the dtypes that it was traced with. It has no callables."""

    op2: Any = None
    op1: Any = None
    algebra: Algebra

    def __post_init__(self) -> None:
        pass

    def at(self, i: int, j: int) -> TracedMetric:
        """For the block whose first pair is (i, j)."""
        return TracedMetric(algebra=self.algebra._replace(finish=reindexed(self.algebra.finish, {"i": i, "j": j})))


def algebra_of(ops: Metric, a_dtype: np.dtype, b_dtype: np.dtype, dtype: Any = None) -> Algebra:
    """The ops, typed. They fold strictly in order, so a pair's value is the same in a problem of any shape."""
    if isinstance(ops, TracedMetric):
        return ops.algebra if dtype is None else _cast(ops.algebra, np.dtype(dtype))
    algebra = gkmm_algebra(
        native(a_dtype),
        native(b_dtype),
        op1=ops.op1,
        op2=ops.op2,
        opkernel=ops.opkernel,
        init_v=ops.init_v,
        dtype=dtype,
        acc_dtype=ops.acc_dtype,
    )
    return in_order(algebra)


def _cast(algebra: Algebra, dtype: np.dtype) -> Algebra:
    """The algebra with its results in float32 or float64."""
    finish, builder = algebra.finish, Builder()
    results, faults = builder.inline(finish.graph, {}, 0)
    graph, slots = builder.finish([builder.cast(result, dtype) for result in results], faults)
    finish = Op(graph, tuple(finish.values[slot] for slot in slots), finish.errors)
    return algebra._replace(finish=finish, dtypes=(dtype,) * len(results))


def on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def sample(points: Array, count: int) -> Array:
    """At most `count` of the points, evenly spaced."""
    return points[:: max(1, -(-len(points) // count))]


def central_point(points: Array, dtype: np.dtype) -> np.ndarray:
    """A finite point amid the others. Its coordinates occur among theirs, so whole numbers stay whole."""
    rows = np.sort(on_host(sample(points, _CENTRE_SAMPLE)).astype(dtype), axis=0)
    middle = rows[len(rows) // 2] if len(rows) else np.zeros(points.shape[1], dtype)
    return np.where(np.isfinite(middle), middle, 0)


def centred(points: Array, origin: np.ndarray, *, along_width: bool = False) -> Operand:
    """The points less `origin`, in its dtype. With `along_width`, the points are the columns."""
    convert = origin.dtype.type
    prepare = prepare_op(lambda x, i, p: convert(x) - origin[i if along_width else p], (native(points.dtype),))
    return Operand((points,), prepare)
