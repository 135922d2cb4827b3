"""Each row's nearest columns so far, in a binary heap with the worst at the root.

The order is by (value, index) with NaN last. A heap starts full of (NaN, VACANT).
"""

from __future__ import annotations

from ctypes import Structure
from functools import cache
from typing import Any

import numpy as np

from hmlp.jit import raw
from hmlp.jit.compiled import cached, entry_point, internal
from hmlp.jit.records import reader, record
from hmlp.microkernels.frame import HIT_BYTES, Hit, View

VACANT = 2**63 - 1
_SHORT_LIST = 40  # Up to this length a sorted list is quicker than a heap.


@record
class _Views(Structure):
    """The arrays that `Nearest` opens."""

    limits: View  # Each root's value, in the dtype that the epilogue compares.
    values: View
    indices: View
    skip: View


_views_at, _hit_at = reader(_Views), reader(Hit)


@internal
def _is_worse(value: float, index: int, other: float, other_index: int) -> bool:
    if value != value:
        return other == other or index > other_index
    return (value > other) | ((value == other) & (index > other_index))


@internal
def _replace_root(values: Any, indices: Any, count: int, value: float, index: int) -> None:
    place, child = 0, 1
    while child < count:
        if child + 1 < count:
            child += _is_worse(values[child + 1], indices[child + 1], values[child], indices[child])
        if not _is_worse(values[child], indices[child], value, index):
            break
        values[place], indices[place] = values[child], indices[child]
        place, child = child, 2 * child + 1
    values[place], indices[place] = value, index


@internal
def _replace_first(values: Any, indices: Any, count: int, value: float, index: int) -> None:
    """The same for a list in falling order, which is a heap too. If short, it mispredicts less."""
    place = 0
    while place + 1 < count and _is_worse(values[place + 1], indices[place + 1], value, index):
        values[place], indices[place] = values[place + 1], indices[place + 1]
        place += 1
    values[place], indices[place] = value, index


def _offer(views_address: int, hits: int, hit_bytes: int, count: int) -> None:
    """Offers hits to the heaps, which hold `count` entries each."""
    views = _views_at(views_address)
    for address in range(hits, hits + hit_bytes, HIT_BYTES):
        hit = _hit_at(address)
        row, column, value = hit.row, hit.column, hit.value
        values = raw.doubles(views.values.address + row * views.values.along)
        indices = raw.words(views.indices.address + row * views.indices.along)
        if column != raw.words(views.skip.address)[row] and _is_worse(values[0], indices[0], value, column):
            if count <= _SHORT_LIST:
                _replace_first(values, indices, count, value, column)
            else:
                _replace_root(values, indices, count, value, column)
            if views.limits.item_size == 4:
                raw.floats(views.limits.address)[row] = values[0]
            else:
                raw.doubles(views.limits.address)[row] = values[0]


@cache
def offerer() -> Any:
    return entry_point(_offer)


@cached
def sort_into_first(values: np.ndarray, indices: np.ndarray, begin: int, end: int) -> None:
    """Merges the (parts, rows, count) heaps of a range of rows into part 0, in rising order.

    Entries that stayed vacant become (inf, -1).
    """
    parts, _, count = values.shape
    for row in range(begin, end):
        best, best_indices = raw.doubles(values[0, row].ctypes.data), raw.words(indices[0, row].ctypes.data)
        for part in range(1, parts):
            for n in range(count):
                if _is_worse(best[0], best_indices[0], values[part, row, n], indices[part, row, n]):
                    _replace_root(best, best_indices, count, values[part, row, n], indices[part, row, n])
        for last in range(count - 1, 0, -1):
            value, index = best[last], best_indices[last]
            best[last], best_indices[last] = best[0], best_indices[0]
            _replace_root(best, best_indices, last, value, index)
        for n in range(count):
            if best_indices[n] == VACANT:
                best[n], best_indices[n] = np.inf, -1
