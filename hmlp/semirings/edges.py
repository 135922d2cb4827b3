"""Reads a graph's matrix, dense or sparse."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.gate.arrays import as_array, is_sparse


def as_graph(W: Any, *, device: bool = False) -> Any:
    """A square ndarray or SciPy sparse array. `device` is as for `as_array`."""
    if not is_sparse(W):
        W = as_array(W, "W", device=device)
    if W.ndim != 2 or W.shape[0] != W.shape[1]:
        raise ValueError(f"W must be a square matrix of edge weights, but has shape {W.shape}")
    return W


def stored_edges(W: Any, *, keeps_integers: bool) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions of a sparse matrix's edges, and their weights with duplicates added up.

    Bools stay bools. Integers are added without wrapping: they become float64, or else saturate.
    """
    stored = W.tocoo()
    weights = as_array(stored.data, "W")
    positions = np.ravel_multi_index((stored.row, stored.col), W.shape)
    if W.format == "dia" or (W.format == "bsr" and W.blocksize != (1, 1)):  # These pad with zeros.
        positions, weights = positions[weights != 0], weights[weights != 0]
    positions, edge = np.unique(positions, return_inverse=True)
    if weights.dtype.kind in "iu" and weights.itemsize == 8:
        high, low = np.divmod(weights, 2**32)  # Each half of a 64-bit integer adds up exactly.
        high, low = np.bincount(edge, high), np.bincount(edge, low)
        if not keeps_integers:
            return positions, high * 2.0**32 + low
        exact = high.astype(np.int64).astype(object) * 2**32 + low.astype(np.int64).astype(object)
        return positions, _saturated(exact, weights.dtype)
    if weights.dtype.kind in "bc":
        np.add.at(totals := np.zeros(len(positions), weights.dtype), edge, weights)
        return positions, totals
    totals = np.bincount(edge, weights)
    return positions, _saturated(totals, weights.dtype) if keeps_integers and weights.dtype.kind in "iu" else totals


def _saturated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def check_weights(edges: np.ndarray, missing: float, *, are_added: bool) -> None:
    """Refuses NaN, and -inf among weights that will be added to inf."""
    least = edges.min(axis=1) if edges.size else np.empty(0)
    for row in np.flatnonzero(~(least > -np.inf) if are_added else np.isnan(least))[:1].tolist():
        found, allowed = "NaN" if np.isnan(least[row]) else "-inf", "finite" if are_added else "a number"
        raise ValueError(f"W has {found} in row {row}; a weight must be {allowed}, or {missing} for a missing edge")
