"""The input gate for lazy arrays, and the choice of blocks."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.utils import parse_bytes

from hmlp.distributed.mapped import Mapped
from hmlp.gate.arrays import as_array

Source = Any  # A Dask array, or an ndarray that is not yet cut into blocks.
Chunks = tuple[int, ...]  # The lengths of the blocks along one axis.

# Axes that the caller did not chunk are cut until a task has at most _TASK_TERMS terms, which take some
# tenths of a second against a millisecond of scheduling, or until there are _ENOUGH_TASKS.
_TASK_TERMS = 1 << 33
_ENOUGH_TASKS = 4096
_TERMS_PER_PAIR = 16  # What an epilogue costs, however small k is.


def as_source(x: Any, name: str) -> Source:
    """Checks an argument as the local functions do, without reading a lazy or on-disk array."""
    if isinstance(x, np.memmap) and (mapped := Mapped.of(x, name)):
        # What can be written to may hold other values at the next call, so its keys are never used again.
        key = mapped.is_read_only and f"memmap-{digest(repr(vars(mapped)).encode())}"
        x = da.from_array(mapped, "auto", name=key, meta=np.empty(0, x.dtype))
    elif isinstance(getattr(x, "chunks", None), tuple) and hasattr(x, "__array__") and not dask.is_dask_collection(x):
        x = da.from_array(x, "auto", name=False)  # Zarr's arrays and their like.
    if not isinstance(x, da.Array):
        if dask.is_dask_collection(x):
            raise TypeError(f"{name} is a lazy {type(x).__name__}; convert it to a Dask array")
        return as_array(x, name)
    dtype = as_array(meta_from_array(x), name).dtype  # Float32 for bfloat16.
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"{name} has unknown chunk sizes; call {name}.compute_chunk_sizes() first")
    # Before any rechunking, which would itself cast blocks to the dtype of one of them.
    checked = partial(_checked_block, name, dtype, x.chunks)
    return da.map_blocks(checked, x, token="checked", meta=np.empty((0,) * x.ndim, dtype)) if x.ndim else x


def _checked_block(name: str, dtype: np.dtype, chunks: Sequence[Chunks], block: Any, block_id: Any = None) -> Any:
    """A computed block, as its array declared it: ops were traced for that dtype, and indices follow that shape."""
    block = as_array(block, f"a block of {name}")
    shape = tuple(cuts[at] for cuts, at in zip(chunks, block_id, strict=True))
    if block.shape != shape:
        raise ValueError(f"{name} declares a block of shape {shape}, but it has {block.shape}; declare the true chunks")
    if np.can_cast(block.dtype, dtype):
        return block.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        cast = (block if dtype.kind == "c" else block.real).astype(dtype)
    if not np.array_equal(cast, block, equal_nan=True):
        raise TypeError(
            f"{name} declares the dtype {dtype}, which cannot hold the values of its {block.dtype} blocks; "
            "declare the true dtype, or cast each block"
        )
    return cast


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def stand_in(x: Source) -> np.ndarray:
    """An array of that shape and dtype which takes no memory, for the local functions' checks."""
    return np.broadcast_to(np.ones((), x.dtype), x.shape)


def blocked(x: Source, chunks: Sequence[Chunks]) -> da.Array:
    """`x` with those chunks, but for the axes of length 1 that it broadcasts along."""
    wanted = tuple((1,) if size == 1 else cuts for size, cuts in zip(x.shape, chunks, strict=True))
    if x.size == 0:
        return da.zeros(x.shape, dtype=x.dtype, chunks=wanted)
    if isinstance(x, da.Array):
        return x.rechunk(wanted)
    x = np.ascontiguousarray(x)
    return da.from_array(x, wanted, name=f"array-{digest(x.data)}{digest(repr((x.dtype, wanted)).encode())}")


def spans(chunks: Chunks) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(chunks, initial=0))]


def choose_chunks(a: Source, b: Source, *, tile_itemsize: int, whole_depth: bool = False) -> list[Chunks]:
    """Chunks for the axes (batch..., i, j, p) of a product of a (batch..., m, k) and b (batch..., n, k).

    Every boundary of the operands' own chunks is kept, but for those along k with `whole_depth`, which also lets
    a and b differ in k. More are added until no block of an operand is above Dask's chunk size, nor a tile of
    the product, if it is kept at `tile_itemsize` bytes an element.
    """
    batch = list(range(a.ndim - 2))
    i, j, p = range(len(batch), len(batch) + 3)
    sizes = [*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]]
    sizes.append(max(a.shape[-1], b.shape[-1]))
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
