"""Puts points in k-d order, so that each node of `microkernels/descent.py`'s tree is a small box.

The order decides only how much can be skipped, never a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hmlp.gkmx.launch import in_parallel
from hmlp.gkmx.settings import current
from hmlp.jit.compiled import cached, internal
from hmlp.microkernels.descent import root_of

LEAF = 8
_FAR = 1e300  # Stands for infinity and NaN, so that differences are numbers.
_SPREAD_SAMPLE = 32  # Points from which a node's widest axis is judged.
_LONGEST_TASK = 1 << 18  # Points. Ctrl-C waits for one task.


class Order(NamedTuple):
    lines: np.ndarray  # (n,): the points' own numbers, in their new order.
    keys: np.ndarray  # (d, n): their coordinates, likewise.
    axes: np.ndarray  # For each node: the axis that it is cut along,
    cuts: np.ndarray  # and the least key of its right child.


def kd_order(columns: Sequence[np.ndarray]) -> Order:
    """From one 1-D array for each coordinate."""
    count = len(columns[0])
    table = np.empty((len(columns) + 1, count))
    for row, column in zip(table, columns, strict=False):
        row[...] = column.real
    if not -_FAR < table[:-1].min() <= table[:-1].max() < _FAR:
        np.clip(np.nan_to_num(table[:-1], copy=False, nan=_FAR), -_FAR, _FAR, out=table[:-1])
    table[-1] = np.arange(count)
    root = root_of(count, LEAF)
    axes, cuts, nodes, span = np.zeros(2 * root + 1, np.uint8), np.zeros(2 * root + 1), [root], root + 1
    scratch = np.empty(count), np.empty(count, np.uint32 if count < 2**32 else np.uint64)
    share = min(_LONGEST_TASK, max(count // (4 * current().threads), 4096))
    while True:  # The upper levels go one at a time, until there is a subtree for each task.
        is_last = span * LEAF <= share
        in_parallel(partial(_sort, table, *scratch, axes, cuts, 2 if is_last else span), nodes)
        if is_last:
            return Order(table[-1].astype(np.int64), table[:-1], axes, cuts)
        span //= 2
        nodes = [child for node in nodes for child in (node - span, node + span) if (child - span) * LEAF < 2 * count]


@cached
def _sort(
    table: np.ndarray, spare: np.ndarray, places: np.ndarray, axes: np.ndarray, cuts: np.ndarray, least: int, top: int
) -> None:
    """Splits the node `top`, and each node below it that spans at least `least` leaves."""
    pending, count = np.empty(64, np.int64), 1
    pending[0] = top
    while count:
        count -= 1
        node = pending[count]
        span = (node + 1) & ~node
        if span < least:
            continue
        begin = (node + 1 - span) // 2 * LEAF
        middle, end = begin + span // 2 * LEAF, min(begin + span * LEAF, table.shape[1])
        if middle < end:
            axis = _widest(table, begin, end)
            axes[node] = axis
            cuts[node] = _split(table, axis, spare[begin:end], places[begin:end], begin, middle - begin)
            pending[count] = node + span // 2
            count += 1
        pending[count] = node - span // 2
        count += 1


@internal
def _widest(table: np.ndarray, begin: int, end: int) -> int:
    best, widest, step = 0, -1.0, max(1, (end - begin) // _SPREAD_SAMPLE)
    for axis in range(len(table) - 1):
        low = high = table[axis, begin]
        for n in range(begin, end, step):
            key = table[axis, np.uint64(n)]
            low, high = key if key < low else low, key if key > high else high
        if high - low > widest:
            best, widest = axis, high - low
    return best


@internal
def _split(table: np.ndarray, axis: int, spare: np.ndarray, places: np.ndarray, begin: int, left: int) -> float:
    """Moves the `left` least of a node's points to its front, and gives the least key of the others."""
    size = len(spare)
    keys = table[axis, begin : begin + size]
    for n in range(size):
        spare[n] = keys[n]
    cut, below = _select(spare, left)
    low, high, ties = 0, left, left - below  # That many of the keys which equal the cut go left.
    for n in range(size):
        is_tied = (keys[n] == cut) & (ties > 0)
        goes_left = (keys[n] < cut) | is_tied
        places[n] = low if goes_left else high
        low, high, ties = low + goes_left, high + 1 - goes_left, ties - is_tied
    for column in range(len(table)):
        row = table[column, begin : begin + size]
        for n in range(size):
            spare[places[n]] = row[n]
        for n in range(size):
            row[n] = spare[n]
    return cut


@internal
def _select(keys: np.ndarray, rank: int) -> tuple[float, int]:
    """The key that sorting would put at `rank`, and how many are less. A quickselect without branches on keys."""
    low, high, state = 0, len(keys), np.uint64(len(keys))
    while True:
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        third = (high - low) // 3
        at: Any = low + np.int64(((state >> np.uint64(40)) * np.uint64(third + 1)) >> np.uint64(24))
        a, b, c = keys[at], keys[min(at + third, high - 1)], keys[min(at + 2 * third, high - 1)]
        pivot = max(min(a, b), min(max(a, b), c))
        less = _partition(keys, low, high, pivot, False)
        if rank < less:
            high = less
        elif less > low:
            low = less
        else:  # The pivot is the least key, so all that equal it are set aside.
            low = _partition(keys, low, high, pivot, True)
            if rank < low:
                return pivot, less


@internal
def _partition(keys: np.ndarray, low: int, high: int, pivot: float, or_equal: bool) -> Any:
    """Moves the keys below the pivot to the front of the range, and gives where they end."""
    end = np.uint64(low)
    for n in range(np.uint64(low), np.uint64(high)):
        key = keys[n]
        keys[n], keys[end] = keys[end], key
        end += np.uint64(key <= pivot if or_equal else key < pivot)
    return np.int64(end)
