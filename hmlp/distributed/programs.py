"""pairwise: a task for each block of pairs. Those of a reduction leave unfinished states, which a tree merges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hmlp.distributed.arrays import Chunks, stand_in
from hmlp.distributed.layout import Blocks, as_sources
from hmlp.distributed.shipped import Shipped, mask_at, shipped
from hmlp.distributed.tasks import Key, Members, Parcel, Tasks
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.programs.batches import Batch
from hmlp.programs.function import Histogram, TopK, check_enough_points, check_reduce, reduced
from hmlp.programs.parts import InParts, in_parts
from hmlp.programs.program import program_of, traced


class _Call(NamedTuple):
    f: Shipped
    reduce: Any
    mask: Op | None

    @property
    def in_parts(self) -> InParts:
        return in_parts(self.reduce, self.f.function)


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
    return {(i,): tasks.add(_result, tasks.tree(_merge, row)) for i, row in enumerate(grid(_part))}, [
        blocks.X.chunks[0]
    ]


# No reduction, and Histogram: a block's result is the local function's.


def _tile(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Members:
    result = reduced(call.f.at(rows, columns), Batch(x, y), call.reduce, mask_at(call.mask, rows.start, columns.start))
    return result if isinstance(result, tuple) else (result,)


def _add_bins(call: _Call, *parts: Members) -> Members:
    return (np.sum([bins for (bins,) in parts], axis=0),)


# The other reductions.


def _part(call: _Call, x: Any, y: Any, *, rows: range, columns: range) -> Members:
    mask = mask_at(call.mask, rows.start, columns.start)
    with program_of(call.f.at(rows, columns), Batch(x, y), mask=mask) as program:
        return tuple(call.in_parts.part(program, columns.start))


def _merge(call: _Call, *parts: Members) -> Members:
    return tuple(call.in_parts.merge(parts))


def _result(call: _Call, whole: Members) -> Members:
    return tuple(call.in_parts.result(whole))
