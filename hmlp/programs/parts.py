"""Merges the states that a reduction has reached over parts of a row's columns, such as Dask's blocks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.problem.heaps import VACANT
from hmlp.problem.vector_sinks import softmax_shares

Part = Sequence[np.ndarray]  # The first axis of each array is the rows.


def softmax_of(parts: Sequence[Part]) -> tuple[np.ndarray, ...]:
    """Each part is (peaks, sums, means)."""
    peaks, sums, means = map(np.stack, zip(*parts, strict=True))
    peak, total, shares = softmax_shares(peaks, sums)
    return peak, total, (shares * sums * means).sum(axis=0)


def least_of(parts: Sequence[Part], count: int) -> tuple[np.ndarray, ...]:
    """Each part is (keys, indices). Missing entries, which are (inf, -1), stay behind even a NaN."""
    keys, indices = (np.concatenate(member, axis=1) for member in zip(*parts, strict=True))
    is_missing = indices < 0
    keys[is_missing], indices[is_missing] = np.nan, VACANT
    sort_rows(keys, indices)
    keys, indices = keys[:, :count], indices[:, :count]
    return np.where(indices == VACANT, np.inf, keys), np.where(indices == VACANT, -1, indices)


def sort_rows(distances: np.ndarray, indices: np.ndarray) -> None:
    """Orders each query's neighbours by distance and then by index, in place."""
    before, after = distances[:, :-1], distances[:, 1:]
    ordered = (before < after) | ((before == after) & (indices[:, :-1] < indices[:, 1:]))
    rows = np.flatnonzero(~ordered.all(axis=1))
    order = rows[:, None], np.lexsort((indices[rows], distances[rows]))
    distances[rows], indices[rows] = distances[order], indices[order]
