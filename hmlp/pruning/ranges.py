"""Turns a descent into ranges of columns, for a problem that needs the nest's packed tiles."""

from __future__ import annotations

import numpy as np

from hmlp.ops.builder import TRUE
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Problem
from hmlp.pruning.sinks import Runs
from hmlp.pruning.walks import Walk

LANES = 16
LEAST_HEIGHT = 32
_TALLEST = 512
_LEAST_BLOCKS = 32  # So that threads share them evenly.
# What a range costs beyond its pairs: packing a column is like so many more rows, and opening it like so many columns.
_PACKING, _OPENING = 16, 12


def marking(walk: Walk, domain: Ranges) -> Problem:
    """The descent that only notes the columns it would take."""
    return walk.problem(walk.pairs.op([TRUE]), Runs(), domain, LANES)


def kept_ranges(walk: Walk, domain: Ranges, may_grow: bool) -> tuple[Ranges, float]:
    """The part of the domain that matters, and its cost over the whole's. Blocks that `may_grow` are joined."""
    problem = marking(walk, domain)
    walk.solve(problem)
    assert isinstance(problem.sink, Runs)
    runs, n = np.concatenate(problem.sink.found), walk.columns.count
    best = joined(domain.row_edges, runs["row"], runs["column"], runs["value"].astype(np.int64), n)
    if may_grow:
        best = min(_by_doubling(best, n), _by_equals(best, n), key=_cost)
    return best, _cost(best) / domain.pairs()


def _by_doubling(ranges: Ranges, n: int) -> Ranges:
    """Joins the blocks in pairs for as long as that is cheaper. It suits a band."""
    while len(ranges.row_edges) > 2 * _LEAST_BLOCKS and ranges.row_edges[1] < _TALLEST:
        taller = _in_groups(ranges, np.arange(len(ranges.row_edges) - 1) % 2 == 0, n)
        if _cost(taller) >= _cost(ranges):
            break
        ranges = taller
    return ranges


def _by_equals(ranges: Ranges, n: int) -> Ranges:
    """Joins neighbouring blocks that have the same one range. It suits segments."""
    counts = np.diff(ranges.range_edges)
    if not (counts == 1).all():
        return ranges
    most = min(_TALLEST // LEAST_HEIGHT, max(1, len(counts) // _LEAST_BLOCKS))
    differs = np.append(True, np.diff(ranges.columns, axis=0).any(axis=1))
    return _in_groups(ranges, differs | (np.arange(len(counts)) % most == 0), n)


def _in_groups(ranges: Ranges, is_first: np.ndarray, n: int) -> Ranges:
    """With each block joined to the one before, unless it `is_first`."""
    groups, (begins, ends) = (np.cumsum(is_first) - 1).repeat(np.diff(ranges.range_edges)), ranges.columns.T
    return joined(ranges.row_edges[np.append(is_first, True)], groups, begins, ends, n)


def joined(row_edges: np.ndarray, blocks: np.ndarray, begins: np.ndarray, ends: np.ndarray, n: int) -> Ranges:
    """Each block's runs, in order, with those that overlap or nearly touch as one."""
    offsets = blocks * (n + 2 * _OPENING)  # All the blocks' columns then lie on one line.
    # Sorted apart, the runs leave a gap wherever one more begins only after as many have ended.
    begins, ends = np.sort(begins + offsets), np.sort(ends + offsets)
    is_first = np.append(True, begins[1:] > ends[:-1] + _OPENING)[: len(begins)]
    blocks, columns = np.divmod(np.column_stack([begins[is_first], ends[np.roll(is_first, -1)]]), n + 2 * _OPENING)
    return Ranges(row_edges, np.searchsorted(blocks[:, 0], np.arange(len(row_edges))), columns)


def _cost(ranges: Ranges) -> float:
    heights = np.diff(ranges.row_edges).repeat(np.diff(ranges.range_edges))
    return float(((heights + _PACKING) * (np.diff(ranges.columns)[:, 0] + _OPENING)).sum())
