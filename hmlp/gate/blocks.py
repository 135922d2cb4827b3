"""Checks the argument `blocks`. There may be millions, so those of one usual form are checked all at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import as_array


class Runs(NamedTuple):
    """The rows of all the blocks, or their columns."""

    indices: np.ndarray  # Int64 and not negative, block after block.
    sizes: np.ndarray  # How many each block has.

    def only(self, is_kept: np.ndarray) -> Runs:
        """Those of the blocks that a bool array picks."""
        return self if is_kept.all() else Runs(self.indices[is_kept.repeat(self.sizes)], self.sizes[is_kept])

    def sorted(self) -> Runs:
        """With each block's indices in rising order."""
        owners = np.arange(len(self.sizes)).repeat(self.sizes)
        return self._replace(indices=self.indices[np.lexsort((self.indices, owners))])

    def groups(self, count: int) -> list[Runs]:
        """Of that many blocks each, and at least one."""
        cuts = np.arange(count, len(self.sizes), count)
        return list(map(Runs, np.split(self.indices, np.cumsum(self.sizes)[cuts - 1]), np.split(self.sizes, cuts)))


def checked_blocks(blocks: Any, m: int, n: int) -> tuple[Runs, Runs]:
    """The rows and the columns of the blocks that have pairs, for an X of m points and a Y of n."""
    try:
        blocks = list(blocks)
    except TypeError:
        raise TypeError(f"blocks must be a sequence of (rows, columns), not {type(blocks).__name__}") from None
    if not (set(map(type, blocks)) <= {tuple, list} and set(map(len, blocks)) <= {2}):
        for number, block in enumerate(blocks):
            if not (isinstance(block, tuple | list) or getattr(block, "ndim", 0) > 0) or len(block) != 2:
                raise TypeError(f"blocks[{number}] must be a pair (rows, columns), not {block!r:.60}")
    rows = _runs([block[0] for block in blocks], m, "rows", "X")
    columns = _runs([block[1] for block in blocks], n, "columns", "Y")
    has_pairs = (rows.sizes > 0) & (columns.sizes > 0)
    return rows.only(has_pairs), columns.only(has_pairs)


def _runs(given: Sequence[Any], count: int, noun: str, side: str) -> Runs:
    """Each block's rows or columns, as `noun` says, among the `count` points of `side`."""
    forms = set(map(type, given))
    if forms <= {slice} and (runs := _of_slices(given, count)):
        return runs
    if forms != {np.ndarray} or not _are_plain(given):
        given = [_as_indices(each, count, f"the {noun} of blocks[{number}]") for number, each in enumerate(given)]
    sizes, indices = np.fromiter(map(len, given), np.int64, len(given)), np.concatenate(given, dtype=np.int64)
    low, high = indices.min(initial=0), indices.max(initial=-1)
    if low < -count or high >= count:
        place = ((indices < -count) | (indices >= count)).argmax()
        number = np.searchsorted(np.cumsum(sizes), place, side="right")
        raise IndexError(f"the {noun} of blocks[{number}] have index {indices[place]}, but {side} has {count} points")
    return Runs(np.where(indices < 0, indices + count, indices) if low < 0 else indices, sizes)


def _of_slices(given: Sequence[slice], count: int) -> Runs | None:
    """None if one of them is bad."""
    try:
        bounds = np.fromiter(chain.from_iterable(map(slice.indices, given, repeat(count))), np.int64, 3 * len(given))
    except (TypeError, ValueError, OverflowError):
        return None
    starts, stops, steps = bounds.reshape(-1, 3).T
    sizes = np.maximum(0, -((starts - stops) // steps))
    places, firsts = np.arange(sizes.sum()), np.cumsum(sizes) - sizes
    if (steps == 1).all():
        return Runs(places + (starts - firsts).repeat(sizes), sizes)
    return Runs((places - firsts.repeat(sizes)) * steps.repeat(sizes) + starts.repeat(sizes), sizes)


def _are_plain(arrays: Sequence[np.ndarray]) -> bool:
    dtypes, axes = set(map(attrgetter("dtype"), arrays)), set(map(attrgetter("ndim"), arrays))
    return axes == {1} and all(dtype.kind in "iu" and np.can_cast(dtype, np.int64) for dtype in dtypes)


def _as_indices(given: Any, count: int, name: str) -> np.ndarray:
    if isinstance(given, slice):
        try:
            return np.array(range(count)[given], np.int64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} are {given}, but {error}") from None
    indices = as_array(given, name)
    if indices.ndim != 1:
        raise ValueError(f"{name} must be a slice or a 1-D array of integers, but have shape {indices.shape}")
    if indices.size and indices.dtype.kind not in "iu":
        remedy = "; np.flatnonzero gives the indices of a bool array" * (indices.dtype == bool)
        raise TypeError(f"{name} must be a slice or integers, but have dtype {indices.dtype}{remedy}")
    if indices.size and int(indices.max()) >= 2**63:
        raise IndexError(f"{name} have index {indices.max()}, which is out of range")
    return indices.astype(np.int64, copy=False)
