"""What `mask`, `blocks` and `boxsize` mean. Only the checks of those arguments are shared with the fast functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.gate.blocks import checked_blocks
from hmlp.ops.algebra import mask_arity
from hmlp.reference.meaning import meaning

Exists = Callable[[int, int, int], bool]  # Takes i, j and batch.


def predicate(mask: Any) -> Exists:
    if mask is None:
        return lambda i, j, batch: True
    count, function = mask_arity(mask), meaning(mask)

    def exists(*indices: int) -> bool:
        if isinstance(truth := function(*indices[:count]), tuple):
            raise TypeError("mask must give one truth value, but gives a tuple")
        return bool(truth)

    return exists


def listed_pairs(blocks: Any, m: int, n: int) -> list[tuple[int, int]]:
    """In rising order, each as often as it is listed. Without blocks, all of them."""
    if blocks is None:
        return [(i, j) for i in range(m) for j in range(n)]
    blocks = list(blocks) if np.iterable(blocks) else blocks
    checked_blocks(blocks, m, n)

    def indices(given: Any, count: int) -> list[int]:
        return list(range(count)[given]) if isinstance(given, slice) else [range(count)[int(x)] for x in given]

    return sorted((i, j) for rows, columns in blocks for i in indices(rows, m) for j in indices(columns, n))


def nearest_image(x: np.ndarray, y: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Of y, in the float dtype of both."""
    lengths = periods.astype(y.dtype)
    turns = np.rint((x - y) * (1 / lengths))
    return np.where(np.isinf(lengths), y, y + lengths.astype(np.float64) * turns).astype(y.dtype)
