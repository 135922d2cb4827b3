"""The public `pairwise`, and the reductions that take arguments."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hmlp.gate.arrays import as_array, native
from hmlp.gate.blocks import Runs, checked_blocks
from hmlp.gkmx.progress import counted_as, tracking
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.ops.trace import Traced
from hmlp.programs import reductions
from hmlp.programs.batches import Batch, alike
from hmlp.programs.listed import Listed, refuse_batch
from hmlp.programs.monoids import MONOIDS
from hmlp.programs.parts import in_parts
from hmlp.programs.program import program_of, traced
from hmlp.reuse import reusing

ALL_BINS = 1 << 21  # Of all the blocks of a histogram's rows, unless there are more in its result.


@dataclass(frozen=True)
class TopK:
    """The reduction of `pairwise` that gives each row's `k` least values, or largest, and their int64 indices.

    Equal values are in the order of their indices, and NaN comes last.

    Examples
    --------
    >>> import hmlp
    >>> Y = [[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]
    >>> hmlp.pairwise(lambda x, y: x @ y, [[1.0, 2.0]], Y, hmlp.TopK(2, largest=True))
    (array([[3., 2.]]), array([[1, 2]]))
    """

    __module__ = "hmlp"  # Pickles name it there, wherever it is defined.

    k: int
    largest: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not hasattr(self.k, "__index__"):
            raise TypeError(f"k must be an integer, not {type(self.k).__name__}")
        if operator.index(self.k) < 1:
            raise ValueError(f"k must be at least 1, not {self.k}")
        if not isinstance(self.largest, bool | np.bool_):
            raise TypeError(f"largest must be True or False, not {self.largest!r}")


@dataclass(frozen=True, eq=False)
class Histogram:
    """The reduction of `pairwise` that counts all the pairs' values, or adds their weights, in `np.histogram`'s bins.

    Examples
    --------
    >>> import hmlp
    >>> hmlp.pairwise(lambda x, y: abs(x - y).sum(), [[0.0], [1.0], [3.0]], None, hmlp.Histogram([0.5, 1.5, 3]))
    array([2, 4])
    """

    __module__ = "hmlp"

    edges: Any

    def __post_init__(self) -> None:
        edges = as_array(self.edges, "edges")
        if edges.ndim != 1 or len(edges) < 2:
            raise ValueError(f"edges must be 1-D with 2 or more, as np.linspace gives, but has shape {edges.shape}")
        if edges.dtype.kind in "cb":
            raise TypeError(f"edges must be real numbers, not {edges.dtype}")
        if not (rises := edges[:-1] <= edges[1:]).all():
            at = rises.argmin()
            raise ValueError(f"edges must be sorted, but edges[{at}] is {edges[at]} and the next is {edges[at + 1]}")
        edges = edges.astype(np.float32 if edges.dtype.char == "e" else native(edges.dtype))
        edges.flags.writeable = False
        object.__setattr__(self, "edges", edges)


@reusing
def pairwise(
    f: Any,
    X: Any,
    Y: Any = None,
    reduce: str | TopK | Histogram | None = None,
    *,
    mask: Any = None,
    blocks: Any = None,
    boxsize: Any = None,
) -> Any:
    """A function of two whole points, for every pair of a row of X and a row of Y.

    Parameters
    ----------
    f : callable
        ``f(x, y)``, ``f(x, y, i, j)`` or ``f(x, y, i, j, batch)``, where x and y are 1-D arrays. It gives a scalar,
        a vector or a tuple of them. Whatever else belongs to a point is a captured array, such as ``mass[j]``.
    X : (..., m, d) array_like, or a list of 2-D arrays
        Points, one in each row. Leading axes broadcast with those of `Y`. A list is a ragged batch.
    Y : (..., n, e) array_like, or a list of 2-D arrays, optional
        Defaults to `X`, with i = j included.
    reduce : str, TopK or Histogram, optional
        What to do along j: "sum", "min", "max", "argmin", "argmax", "logsumexp", or "softmax" for the mean of
        the values under softmax(score), where `f` gives (score, value). No reduction forms the matrix.
    mask : callable, optional
        ``mask(i, j)`` or ``mask(i, j, batch)``. A pair for which it is false does not exist. Needs `reduce`.
    blocks : sequence of (rows, columns), optional
        Each is a slice or an integer array. Only those pairs exist, and one that is listed twice counts twice.
        Needs `reduce`, and takes no batch.
    boxsize : float or array_like of shape (d,), optional
        The period of all coordinates, or of each, with inf for none. y stands for its image nearest to x.

    Returns
    -------
    ndarray, or a tuple of them
        (..., m, n) without a reduction and (..., m) with one, and a last axis for a vector. A ragged batch
        gives a list of such results.

    See Also
    --------
    pairwise_ref : The same as a plain loop.

    Examples
    --------
    >>> import numpy as np, hmlp
    >>> X = np.array([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> hmlp.pairwise(lambda x, y: np.linalg.norm(x - y), X)[0]
    array([ 0.,  5., 10.])
    >>> hmlp.pairwise(lambda x, y: y - x, X, reduce="sum")[0]
    array([ 9., 12.])
    """
    check_arguments(Y, reduce, mask, blocks)
    if blocks is not None:
        return _of_blocks(f, X, Y, reduce, mask_op(mask), blocks, boxsize)
    batches, mask = alike(X, Y), mask_op(mask)
    if len(batches) == 1:
        return _of_batch(f, batches[0], reduce, mask, boxsize)
    results: dict[int, Any] = {}
    for batch in batches:
        results.update(zip(batch.numbers.tolist(), _of_batch(f, batch, reduce, mask, boxsize), strict=True))
    return [results[number] for number in range(len(results))]


def _of_batch(f: Any, batch: Batch, reduce: Any, mask: Op | None, boxsize: Any) -> Any:
    if batch.is_ragged and not batch.count:
        return []
    check_enough_points(reduce, batch)
    if reduce not in (None, "softmax") and batch.may_use_trees():
        return _by_members(f, batch, reduce, mask, boxsize)
    return reduced(f, batch, reduce, mask, boxsize)


def _by_members(f: Any, batch: Batch, reduce: Any, mask: Op | None, boxsize: Any) -> Any:
    function, results = traced(f, batch.x, batch.y, boxsize=boxsize), []
    with tracking(batch.pairs()):
        for place, (x, y) in enumerate(batch.members()):
            member = Batch(x, y)
            member.numbers = batch.numbers[place : place + 1]
            with counted_as(member.pairs()):
                results.append(reduced(function, member, reduce, mask))
    if batch.is_ragged:
        return results
    if isinstance(results[0], tuple):
        return tuple(batch.by_members(np.stack(each)) for each in zip(*results, strict=True))
    return batch.by_members(np.stack(results))


def _of_blocks(f: Any, X: Any, Y: Any, reduce: Any, mask: Op | None, blocks: Any, boxsize: Any) -> Any:
    refuse_batch(X, Y)
    whole = Batch(X, Y)
    check_enough_points(reduce, whole)
    X, Y, function = whole.x.flat, whole.y.flat, traced(f, whole.x, whole.y, boxsize=boxsize)
    rows, columns = checked_blocks(blocks, len(X), len(Y))
    return reduced_in_blocks(function, X, Y, rows, columns, reduce, mask)


def reduced_in_blocks(
    function: Traced, X: np.ndarray, Y: np.ndarray, rows: Runs, columns: Runs, reduce: Any, mask: Op | None
) -> Any:
    """`pairwise` for checked arguments, with `blocks`."""
    if isinstance(reduce, Histogram):  # Each block has bins of its own, so only so many run at once.
        count = max(1, ALL_BINS // len(reduce.edges))
        groups = zip(rows.groups(count), columns.groups(count), strict=True)
        return sum(reduced(function, Listed(X, Y, *group), reduce, mask) for group in groups)
    is_top_k = isinstance(reduce, TopK)  # Of equal values it keeps the first, which must have the lowest j.
    listed, reduction = Listed(X, Y, rows, columns.sorted() if is_top_k else columns), in_parts(reduce, function)
    with program_of(function, listed, mask=mask) as program:
        part = reduction.part(program, 0)
    results = reduction.result(
        list(map(listed.added, part)) if reduce == "sum" else listed.merged(part, reduction.merge)
    )
    return tuple(results) if is_top_k or (function.form.is_tuple and reduce != "softmax") else results[0]


def check_enough_points(reduce: Any, batch: Batch) -> None:
    if isinstance(reduce, TopK) and batch.count and reduce.k > batch.n.min():
        raise ValueError(
            f"k is {reduce.k}, but Y has only {batch.n.min()} points" + " in one member" * bool(batch.shape)
        )


def reduced(f: Any, batch: Batch, reduce: Any, mask: Op | None = None, boxsize: Any = None) -> Any:
    """`pairwise` for checked arguments."""
    if isinstance(reduce, Histogram):
        batch.cut_into_blocks(batch.rows * len(reduce.edges) // ALL_BINS)
    with program_of(f, batch, mask=mask, boxsize=boxsize) as program:
        if reduce is None:
            return reductions.every_pair(program)
        if isinstance(reduce, TopK):
            return reductions.top_k(program, operator.index(reduce.k), reduce.largest)
        if isinstance(reduce, Histogram):
            return reductions.histogram(program, reduce.edges)
        return reductions.softmax(program) if reduce == "softmax" else reductions.folded(program, reduce)


def check_arguments(Y: Any, reduce: Any, mask: Any, blocks: Any) -> None:
    if isinstance(Y, str | TopK | Histogram):
        raise TypeError(f"Y must be points, not {Y!r}; for X with itself, call pairwise(f, X, reduce=...)")
    check_reduce(reduce, mask=mask, blocks=blocks)


def check_reduce(reduce: Any, **leaving_out: Any) -> None:
    """`leaving_out` has the arguments that leave pairs out."""
    for name, given in leaving_out.items():
        if reduce is None and given is not None:
            raise ValueError(f"{name} needs a reduce, because a matrix has a place for every pair")
    names = [*MONOIDS, "softmax"]
    if reduce is None or isinstance(reduce, TopK | Histogram) or (isinstance(reduce, str) and reduce in names):
        return
    error = ValueError if isinstance(reduce, str) else TypeError
    raise error(f"reduce must be None, {', '.join(map(repr, names))}, a TopK or a Histogram, not {reduce!r}")
