"""The input gate for lazy arrays, and the choice of blocks."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.utils import parse_bytes

from hmlp._operands import as_array

Source = Any  # A Dask array, or an ndarray that is not yet cut into blocks.
Chunks = tuple[int, ...]  # The lengths of the blocks along one axis.

# Axes that the caller did not chunk are cut until a task has at most _TASK_TERMS terms, which take some
# tenths of a second against a millisecond of scheduling, or until there are _ENOUGH_TASKS.
_TASK_TERMS = 1 << 33
_ENOUGH_TASKS = 4096
_TERMS_PER_PAIR = 16  # What an epilogue costs, however small k is.


def as_source(x: Any, name: str) -> Source:
    """Checks an argument as the local functions do, without reading a lazy or on-disk array."""
    if isinstance(x, np.memmap) and (stored := _Mapped.of(x)):
        x = da.from_array(stored, "auto", name=False, meta=np.empty(0, x.dtype))
    elif hasattr(x, "chunks") and hasattr(x, "__array__") and not dask.is_dask_collection(x) and x.chunks:
        x = da.from_array(x, "auto", name=False)  # Zarr's arrays and their like.
    if not isinstance(x, da.Array):
        if dask.is_dask_collection(x):
            raise TypeError(f"{name} is a lazy {type(x).__name__}; convert it to a Dask array")
        return as_array(x, name)
    as_array(meta_from_array(x), name)
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"{name} has unknown chunk sizes; call {name}.compute_chunk_sizes() first")
    return x


def read(block: Any, dtype: np.dtype) -> np.ndarray:
    """A computed block, in the dtype that its array declared: the ops were traced for that one."""
    return as_array(block, "a block of a Dask array").astype(dtype, copy=False)


def stand_in(x: Source) -> np.ndarray:
    """An array of that shape and dtype which takes no memory, for the local functions' checks."""
    return np.broadcast_to(np.ones((), x.dtype), x.shape)


def blocked(x: Source, chunks: Sequence[Chunks]) -> da.Array:
    """`x` with those chunks, but for the axes of length 1 that it broadcasts along."""
    wanted = tuple((1,) if size == 1 else cuts for size, cuts in zip(x.shape, chunks, strict=True))
    if x.size == 0:
        return da.empty(x.shape, dtype=x.dtype, chunks=wanted)
    return x.rechunk(wanted) if isinstance(x, da.Array) else da.from_array(x, wanted, name=False)


def spans(chunks: Chunks) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(chunks, initial=0))]


def choose_chunks(a: Source, b: Source, *, tile_itemsize: int, whole_depth: bool = False) -> list[Chunks]:
    """Chunks for the axes (batch..., i, j, p) of a product of a (batch..., m, k) and b (batch..., n, k).

    Every boundary of the operands' own chunks is kept, but for those along k with `whole_depth`. More are
    added until no block of an operand is above Dask's chunk size, nor a tile of the product, if it is kept
    at `tile_itemsize` bytes an element.
    """
    batch = list(range(a.ndim - 2))
    i, j, p = range(len(batch), len(batch) + 3)
    sizes = [*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], *b.shape[-2:]]
    edges, unchunked = [{0, size} for size in sizes], {*batch, i, j}
    blocks = [([*batch, i, j], tile_itemsize)]
    for x, axes in ((a, [*batch, i, p]), (b, [*batch, j, p])):
        blocks.append(([axis for axis, size in zip(axes, x.shape, strict=True) if size > 1], x.dtype.itemsize))
        for axis, cuts in zip(axes, x.chunks, strict=True) if isinstance(x, da.Array) else ():
            if sum(cuts) == sizes[axis] and not (whole_depth and axis == p):
                edges[axis].update(accumulate(cuts))
                unchunked.discard(axis)
    chunks = [tuple(stop - start for start, stop in pairwise(sorted(each))) or (0,) for each in edges]

    def volume(axes: Sequence[int]) -> int:
        return math.prod(max(chunks[axis]) for axis in axes)

    def halve(axes: set[int], too_large: Callable[[], bool]) -> None:
        while axes and too_large():
            longest, axis = max((max(chunks[axis]), -axis) for axis in axes)
            if longest <= 1:
                return
            chunks[-axis] = _at_most(chunks[-axis], -(-longest // 2))

    def is_slow() -> bool:
        terms = volume([*batch, i, j]) * (volume([p]) + _TERMS_PER_PAIR)
        return terms > _TASK_TERMS and math.prod(map(len, chunks)) < _ENOUGH_TASKS

    limit = parse_bytes(dask.config.get("array.chunk-size"))
    for axes, itemsize in blocks:
        halve(set(axes) - ({p} if whole_depth else set()), lambda: volume(axes) * itemsize > limit)  # noqa: B023
    halve(unchunked, is_slow)
    return chunks


def _at_most(chunks: Chunks, limit: int) -> Chunks:
    """Cuts each longer chunk in two."""
    return tuple(part for size in chunks for part in ((size - size // 2, size // 2) if size > limit else (size,)))


class _Mapped:
    """A view of a memory-mapped file that travels by name, so that the workers read their own blocks."""

    def __init__(self, path: str, offset: int, view: np.ndarray) -> None:
        self.path, self.offset = path, offset
        self.shape, self.ndim, self.dtype, self.strides = view.shape, view.ndim, view.dtype, view.strides

    @classmethod
    def of(cls, view: np.memmap) -> _Mapped | None:
        """None if the file may not hold what the view shows."""
        whole: Any = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or view.size == 0:
            return None
        if not (whole.filename and os.path.isfile(whole.filename)):
            return None
        return cls(os.fspath(whole.filename), whole.offset + view.ctypes.data - whole.ctypes.data, view)

    def __getitem__(self, index: Any) -> np.ndarray:
        file = np.memmap(self.path, mode="r")
        return np.array(np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)[index])
