"""Puts the entries of each row of a compressed sparse matrix in the order of their columns."""

from __future__ import annotations

import numpy as np

from hmlp.gkmx.launch import in_parallel
from hmlp.jit.compiled import cached

_LONGEST_RANKED = 512  # Up to this length, counting each entry's place in SIMD is quicker than sorting.
_TASK = 1 << 18  # Entries.


def sort_each_row(edges: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    firsts = np.unique(np.searchsorted(edges, np.arange(0, edges[-1], _TASK), "right") - 1).tolist()
    bits = values.view(f"u{values.itemsize}")
    parts = [edges[first : last + 1] for first, last in zip(firsts, [*firsts[1:], len(edges)], strict=False)]
    in_parallel(lambda part: _sort_short_rows(part, columns, bits), parts)
    for row in np.flatnonzero(np.diff(edges) > _LONGEST_RANKED).tolist():
        span = slice(edges[row], edges[row + 1])
        order = columns[span].argsort()
        columns[span], values[span] = columns[span][order], values[span][order]


@cached
def _sort_short_rows(edges: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """The columns of a row are distinct."""
    keys, kept = np.zeros(_LONGEST_RANKED + 32, columns.dtype), np.empty(_LONGEST_RANKED, values.dtype)
    places = np.empty(len(keys), np.int32)
    for row in range(len(edges) - 1):
        row_columns, row_values = columns[edges[row] : edges[row + 1]], values[edges[row] : edges[row + 1]]
        count = len(row_columns)
        if count > _LONGEST_RANKED:
            continue
        padded = (count + 31) & ~31  # Whole turns of the vectorised loop.
        for n in range(count):
            keys[n], kept[n] = row_columns[n], row_values[n]
        places[:padded] = 0
        for n in range(count):
            key = keys[n]
            for other in range(padded):
                places[other] += np.int32(keys[other] > key)
        for n in range(count):
            row_columns[np.uint32(places[n])], row_values[np.uint32(places[n])] = keys[n], kept[n]
