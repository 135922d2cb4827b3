"""pairwise: a task for each block of pairs. Those of a reduction leave unfinished states, which a tree merges."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from functools import reduce as fold
from typing import Any, NamedTuple

import numpy as np

from hmlp.distributed.arrays import Chunks, stand_in
from hmlp.distributed.distances import least
from hmlp.distributed.layout import Blocks, as_sources
from hmlp.distributed.shipped import Shipped, mask_at, shipped
from hmlp.distributed.tasks import Key, Members, Parcel, Tasks
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.ops.kinds import NOMINAL
from hmlp.programs import reductions
from hmlp.programs.batches import Batch
from hmlp.programs.function import Histogram, TopK, check_enough_points, check_reduce, reduced
from hmlp.programs.monoids import MONOIDS, State
from hmlp.programs.parts import softmax_of
from hmlp.programs.program import Program, program_of, traced


class _Call(NamedTuple):
    f: Shipped
    reduce: Any
    mask: Op | None

    @property
    def dtypes(self) -> list[np.dtype]:
        """Of the members of f's result."""
        return [NOMINAL[kind] for kind, _ in self.f.function.form.strong().types]

    def program(self, x: np.ndarray, y: np.ndarray, rows: range, columns: range) -> AbstractContextManager[Program]:
        return program_of(self.f.at(rows, columns), Batch(x, y), mask=mask_at(self.mask, rows.start, columns.start))


def pairwise(
    f: Any,
    X: Any,
    Y: Any = None,
    reduce: str | TopK | Histogram | None = None,
    *,
    mask: Any = None,
    boxsize: Any = None,
) -> Any:
    """`hmlp.pairwise` on Dask or NumPy arrays, as a lazy Dask array or a tuple of them.

    `f` and `mask` see global i and j, and the indices in a result are global. X and Y must be 2-D.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import pairwise
    >>> X = da.from_array([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], chunks=2)
    >>> pairwise(lambda x, y: y - x, X, reduce="sum").compute()[0]
    array([ 9., 12.])
    """
    check_reduce(reduce, mask=mask)
    X, Y = as_sources(X, Y)
    batch = Batch(stand_in(X), stand_in(Y))
    check_enough_points(reduce, batch)
    call = _Call(shipped(traced(f, batch.x, batch.y, boxsize=boxsize), len(X), len(Y)), reduce, mask_op(mask))
    # A call without points checks f against the reduction, and shows the form of the result.
    nothing = reduced(call.f.at(range(0), range(0)), Batch(stand_in(X)[:0], stand_in(Y)[:0]), reduce)
    members = nothing if isinstance(nothing, tuple) else (nothing,)
    pair_bytes = sum(x.itemsize * max(x.shape[2:], default=1) for x in members) if reduce is None else 0

    blocks, tasks = Blocks(X, Y, pair_bytes), Tasks("pairwise", Parcel(call))
    results, chunks = _blocks_of_result(tasks, blocks, reduce)
    arrays = tasks.arrays(results, chunks, [x.dtype for x in members], [x.shape[len(chunks) :] for x in members])
    return arrays if isinstance(nothing, tuple) else arrays[0]


def _blocks_of_result(tasks: Tasks, blocks: Blocks, reduce: Any) -> tuple[dict[Any, Key], list[Chunks]]:
    """Writes the tasks. Gives the key of each block of the result, and the chunks of the axes that are cut."""

    def grid(task: Callable[..., Any]) -> list[list[Key]]:
        return [
            [
                tasks.add(task, tasks.block(blocks.X, i, 0), tasks.block(blocks.Y, j, 0), rows=rows, columns=columns)
                for j, columns in enumerate(blocks.columns)
            ]
            for i, rows in enumerate(blocks.rows)
        ]

    if reduce is None:
        tiles = {(i, j): key for i, row in enumerate(grid(_tile)) for j, key in enumerate(row)}
        return tiles, [blocks.X.chunks[0], blocks.Y.chunks[0]]
    if isinstance(reduce, Histogram):
        return {(): tasks.tree(_add_bins, [key for row in grid(_tile) for key in row])}, []
    part: Callable[..., Any]
    finish: Callable[..., Members]
    if isinstance(reduce, TopK):
        part, merged, finish = _candidates, partial(tasks.tree, least, count=operator.index(reduce.k)), _top_k
    elif reduce == "softmax":
        part, merged, finish = _softmax_part, partial(tasks.tree, _merge_softmax), _softmax
    else:
        part, merged, finish = _states, partial(tasks.tree, _merge_states), _folded
    return {(i,): tasks.add(finish, merged(row)) for i, row in enumerate(grid(part))}, [blocks.X.chunks[0]]


# No reduction, and Histogram: a block's result is the local function's.


def _tile(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Members:
    result = reduced(call.f.at(rows, columns), Batch(x, y), call.reduce, mask_at(call.mask, rows.start, columns.start))
    return result if isinstance(result, tuple) else (result,)


def _add_bins(call: _Call, *parts: Members) -> Members:
    return (np.sum([bins for (bins,) in parts], axis=0),)


# The monoids: a part has a state for each member of f's result.


def _states(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Sequence[State]:
    with call.program(x, y, rows, columns) as program:
        return reductions.fold_states(program, call.reduce, columns.start)


def _merge_states(call: _Call, *parts: Sequence[State]) -> Sequence[State]:
    members = zip(call.dtypes, *parts, strict=True)
    return [fold(MONOIDS[call.reduce](dtype).merge, states) for dtype, *states in members]


def _folded(call: _Call, states: Sequence[State]) -> Members:
    return tuple(reductions.fold_results(call.reduce, call.dtypes, states))


# Softmax: a part is (peaks, sums, means).


def _softmax_part(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Members:
    with call.program(x, y, rows, columns) as program:
        return reductions.softmax_state(program)


def _merge_softmax(call: _Call, *parts: Members) -> Members:
    return softmax_of(parts)


def _softmax(call: _Call, whole: Members) -> Members:
    _, sums, means = whole
    return (reductions.softmax_result(sums, means.copy(), call.dtypes, call.f.function.lengths[1] is not None),)


# TopK: a part is (keys, global indices).


def _candidates(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Members:
    with call.program(x, y, rows, columns) as program:
        keys, indices = reductions.least_keys(program, min(call.reduce.k, len(y)), call.reduce.largest)
    return keys, np.where(indices < 0, -1, indices + columns.start)


def _top_k(call: _Call, best: Members) -> Members:
    keys, indices = best
    return reductions.values_of_keys(keys, call.reduce.largest, call.dtypes[0]), indices
