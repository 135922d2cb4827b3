"""The blocks of a product, with the batch axes and 1-D operands of `numpy.matmul`, and those of two point sets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp.distributed.arrays import Source, as_source, blocked, choose_chunks, spans, stand_in
from hmlp.distributed.tasks import Key, Tasks
from hmlp.gate.arrays import as_points
from hmlp.ops.trace import Traced
from hmlp.pairs.measure import users_measure, with_boxsize
from hmlp.pairs.metric import FunctionMetric, TracedMetric
from hmlp.pairs.points import point_sets
from hmlp.products.arguments import check_product, is_list_batch, list_members, opN
from hmlp.programs.batches import Side, is_ragged
from hmlp.programs.program import traced

Portable = str | TracedMetric | Traced  # A metric or a kernel as workers get it.


class Tile(NamedTuple):
    """Where a block of the product lies."""

    position: tuple[int, ...]  # Among the blocks, as (batch..., i, j).
    spans: tuple[range, ...]  # Along the same axes.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))


def operand_pairs(A: Any, B: Any, out: Any) -> tuple[list[tuple[Source, Source]], bool]:
    """The checked operands of each product, and whether the caller gets a list."""
    refuse_out(out)
    if not is_list_batch(A, B, out, _is_array):
        return [(as_source(A, "A"), as_source(B, "B"))], False
    return [(a.array, b.array) for a, b in list_members(A, B, as_source, _is_array)], True


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | da.Array)


def refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used, because the result is lazy; write it with dask.array.store")


class Layout:
    """op(A) as (batch..., m, k) and op(B) as (batch..., n, k), in blocks that agree.

    `tile_itemsize` is what an element of the product takes. With `reduces`, the product's last axis is
    folded; it is then always j, so the operands change places if B is 1-D.
    """

    def __init__(
        self, trans_a: str, trans_b: str, A: Source, B: Source, tile_itemsize: int, reduces: bool = False
    ) -> None:
        product = check_product(trans_a, trans_b, stand_in(A), stand_in(B), None, reduces=reduces, device=False)
        self.stack = product.a.shape[:-2]
        a = _matrices(A, trans_a.upper() != opN, product.a.ndim)
        b = _matrices(B, trans_b.upper() == opN, product.a.ndim)
        # For each of i and j, whether the caller sees that axis.
        self._kept = [A.ndim > 1, B.ndim > 1]
        if product.folds_rows:
            a, b, self._kept = b, a, self._kept[::-1]
        chunks = choose_chunks(a, b, tile_itemsize=0 if reduces else tile_itemsize)
        if len(chunks[-1]) > 1:  # Accumulators then pass from task to task, even in a reduction.
            chunks = choose_chunks(a, b, tile_itemsize=tile_itemsize)
        *batch, rows, columns, depth = chunks
        self._a, self._b = blocked(a, [*batch, rows, depth]), blocked(b, [*batch, columns, depth])
        self._chunks = chunks[:-2] if reduces else chunks[:-1]
        self._spans = [spans(cuts) for cuts in chunks]

    def rows(self) -> Iterator[list[Tile]]:
        """The tiles of each block row."""
        along = self._spans[:-1]
        for outer in np.ndindex(*map(len, along[:-1])):
            indices = [(*outer, j) for j in range(len(along[-1]))]
            yield [Tile(index, tuple(map(list.__getitem__, along, index))) for index in indices]

    def factors(self, tasks: Tasks, tile: Tile) -> list[tuple[Key, Key, int]]:
        """For each block along k: the operands' keys, and its first p."""
        *batch, i, j = tile.position
        return [
            (tasks.block(self._a, *batch, i, p), tasks.block(self._b, *batch, j, p), span.start)
            for p, span in enumerate(self._spans[-1])
        ]

    def arrays(self, tasks: Tasks, results: dict[tuple[int, ...], Key], dtypes: Any) -> tuple[da.Array, ...]:
        """The results in the shape that the caller sees."""
        kept = self._kept[: len(self._chunks) - len(self.stack)]
        index = (..., *(slice(None) if is_kept else 0 for is_kept in kept))
        return tuple(array if all(kept) else array[index] for array in tasks.arrays(results, self._chunks, dtypes))


def _matrices(x: Source, transposed: bool, ndim: int) -> Source:
    x = x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def checked(X: Any, Y: Any) -> tuple[Source, Source]:
    """As the local functions check them. `Y=None` gives X twice."""
    X, Y = as_sources(X, Y)
    point_sets(stand_in(X), stand_in(Y))
    return X, Y


def as_sources(X: Any, Y: Any) -> tuple[Source, Source]:
    """Two sets of points, which may differ in their numbers of coordinates. `Y=None` gives X twice."""
    X = _point_set(X, "X")
    return X, X if Y is None else _point_set(Y, "Y")


def _point_set(x: Any, name: str) -> Source:
    if is_ragged(x) or (x := as_source(x, name)).ndim > 2:
        found = "is a list of point sets" if isinstance(x, list) else f"has shape {x.shape}"
        raise ValueError(f"{name} must be 2-D on Dask, but {found}; make one call for each member of a batch")
    as_points(stand_in(x), name)
    return x


def portable(
    metric: Any, params: dict[str, Any], X: Source, Y: Source, noun: str = "metric"
) -> tuple[Portable, dict[str, Any]]:
    """A user's metric or kernel as graphs, which have taken in its parameters. A name and its own stay as they are.

    A function has taken in the boxsize too. A `Metric` leaves that to the block, which also converts the points.
    """
    if isinstance(metric, str):
        return metric, params
    x, y = first_row(X), first_row(Y)
    measure, boxsize = users_measure(metric, params, x, y, noun), params.get("boxsize")
    if isinstance(ops := measure.formula.ops, FunctionMetric):
        return traced(ops.function, Side(x, "X"), Side(y, "Y"), noun, most_arguments=2, boxsize=boxsize), {}
    return TracedMetric(algebra=replace(measure, box=None).algebra(*measure.pair(x, y))), with_boxsize({}, boxsize)


def first_row(x: Source) -> np.ndarray:
    """A stand-in on which parameters can be checked."""
    return np.ones((1, *x.shape[1:]), x.dtype)


class Blocks:
    """`tile_itemsize` is what each pair's value takes, if those are kept."""

    def __init__(self, X: Source, Y: Source, tile_itemsize: int = 0) -> None:
        rows, columns, _ = choose_chunks(X, Y, tile_itemsize=tile_itemsize, whole_depth=True)
        self.X = blocked(X, [rows, X.shape[1:]])
        self.Y = self.X if Y is X and rows == columns else blocked(Y, [columns, Y.shape[1:]])
        self.rows, self.columns = spans(rows), spans(columns)
