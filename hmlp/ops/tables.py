"""Finds a value's place in a sorted table, with the graph's ordinary operations."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.ops.recorder import Recorder
from hmlp.ops.vectors import element_of


def count_at_most(r: Recorder, table: np.ndarray, x: Any) -> Any:
    """How many entries of a rising table are at most the symbol x, as an int64. For NaN, none are."""
    size = len(table)
    first, step = np.float64(table[0]), (np.float64(table[-1]) - np.float64(table[0])) / max(size - 1, 1)
    even = np.arange(size) * step + first  # As `numpy.linspace` computes it, but for its last entry.

    def entry(at: Any) -> Any:
        return element_of(r, table, at._node)

    # Where the entries are almost evenly spaced, only the nearest one can lie on either side of x.
    if abs(first) * 2.0**-40 < step < np.inf and 1 / step < np.inf and abs(table - even).max() < step / 4:
        nearest = np.fmin(np.fmax(np.rint((x.astype(np.float64) - first) * (1 / step)), 0), size - 1)
        place = nearest.astype(np.int64)
        if np.array_equal(table[:-1], even[:-1]) and abs(even).max() < 2**53:
            return place + (np.where(nearest == size - 1, np.float64(table[-1]), nearest * step + first) <= x)
        return place + (entry(place) <= x)
    count = r.symbol(r.const(0, np.dtype(np.int64)), "int64")
    for bit in reversed(range(size.bit_length())):
        probe = np.minimum(count + (1 << bit), size)
        count = np.where(entry(probe - 1) <= x, probe, count)
    return count
