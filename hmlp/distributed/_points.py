"""Two point sets in blocks of whole rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp._distances.problems import TracedMetric, algebra_of
from hmlp._metric import Metric
from hmlp._points import point_sets
from hmlp.distributed._arrays import Source, as_source, blocked, choose_chunks, spans, stand_in


def checked(X: Any, Y: Any) -> tuple[Source, Source]:
    """As the local functions check them. `Y=None` gives X twice."""
    X = as_source(X, "X")
    Y = X if Y is None else as_source(Y, "Y")
    point_sets(stand_in(X), stand_in(Y))
    return X, Y


def traced(metric: Any, X: Source, Y: Source) -> tuple[Any, dict[str, Any]]:
    """A user's Metric as graphs, and its callables by name. A built-in one's name stays as it is."""
    if not isinstance(metric, Metric):
        return metric, {}
    ops = {name: getattr(metric, name) for name in ("op1", "op2", "opkernel")}
    return TracedMetric(algebra=algebra_of(metric, X.dtype, Y.dtype)), ops


def first_row(x: Source) -> np.ndarray:
    """A stand-in on which parameters can be checked."""
    return np.ones((1, *x.shape[1:]), x.dtype)


class Blocks:
    """`tile_itemsize` is what each pair's value takes, if those are kept."""

    def __init__(self, X: Source, Y: Source, tile_itemsize: int = 0) -> None:
        rows, columns, depth = choose_chunks(X, Y, tile_itemsize=tile_itemsize, whole_depth=True)
        self.X = blocked(X, [rows, depth])
        self.Y = self.X if Y is X and rows == columns else blocked(Y, [columns, depth])
        self.rows, self.columns = spans(rows), spans(columns)
