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
    best = _joined(domain.row_edges, runs["row"], runs["column"], runs["value"].astype(np.int64), n)
    while may_grow and len(best.row_edges) > 2 * _LEAST_BLOCKS and best.row_edges[1] < _TALLEST:
        blocks = np.arange(len(best.row_edges) - 1).repeat(np.diff(best.range_edges))
        edges, (begins, ends) = np.append(best.row_edges[:-1:2], best.row_edges[-1]), best.columns.T
        taller = _joined(edges, blocks // 2, begins, ends, n)
        if _cost(taller) >= _cost(best):
            break
        best = taller
    return best, _cost(best) / domain.pairs()


def _joined(row_edges: np.ndarray, blocks: np.ndarray, begins: np.ndarray, ends: np.ndarray, n: int) -> Ranges:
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
