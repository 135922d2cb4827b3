"""Each row's nearest columns so far, in a binary heap with the worst at the root.

The order is by (value, index) with NaN last. A heap starts full of (NaN, the greatest int64).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.microkernels import frame
from hmlp.packing import raw
from hmlp.packing.compiled import cached, internal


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


@internal
def drain(own: Any, views: int, count: int, limit_size: int) -> None:
    """Offers a frame's hits to the heaps. The views at word `views`: limits, values, indices, skip."""
    for hit in range(own[frame.HITS]):
        record = own[frame.BUFFER] + hit * frame.HIT_BYTES
        row, column, value = raw.words(record)[0], raw.words(record)[1], raw.doubles(record)[2]
        values = raw.doubles(own[views + 3] + row * own[views + 5])
        indices = raw.words(own[views + 6] + row * own[views + 8])
        skipped = raw.words(own[views + 9] + row * own[views + 11])[0]
        if column != skipped and _is_worse(values[0], indices[0], value, column):
            if count <= 40:
                _replace_first(values, indices, count, value, column)
            else:
                _replace_root(values, indices, count, value, column)
            if limit_size == 4:
                raw.floats(own[views])[row] = values[0]
            else:
                raw.doubles(own[views])[row] = values[0]
    own[frame.HITS] = 0


@cached
def sort_into_first(values: np.ndarray, indices: np.ndarray, begin: int, end: int) -> None:
    """Merges the (parts, rows, count) heaps of a range of rows into part 0, in rising order."""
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
