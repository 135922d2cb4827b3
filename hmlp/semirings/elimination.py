"""Floyd and Warshall's method with blocks of vertices for pivots, over any semiring in which one path wins."""

from __future__ import annotations

import math

import numpy as np

from hmlp.microkernels.pivoting import pivot_on_all
from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run

# Pivots at a time: first as many as one pass of the engine takes, then, within such a block, few enough
# that taking them one by one, on one thread and without tiles, costs little.
BLOCKS = (256, 128)


class ImprovingCycle(Exception):
    """The computed value of some cycle beats the empty path's, so going round it again would be better still."""


def close(D: np.ndarray, best: np.ufunc, algebra: Algebra, empty_path: float) -> None:
    """Replaces the values of edges by those of the best paths.

    `best` is numpy.minimum or numpy.maximum, by which the algebra folds. `empty_path` is a loop that every vertex has.
    """
    np.fill_diagonal(D, best(D.diagonal(), empty_path))
    _close(D, BLOCKS, algebra, empty_path)
    np.fill_diagonal(D, empty_path)  # Rounding on a cycle of weight zero may have left a little less.


def _close(D: np.ndarray, blocks: tuple[int, ...], algebra: Algebra, empty_path: float) -> None:
    """Improves D until no detour does."""
    n = len(D)
    if not blocks:
        pivot_on_all(D, algebra.fold.step)
        if (D.diagonal() != empty_path).any():  # Such a cycle shows in the block that holds its highest vertex.
            raise ImprovingCycle
        return
    if n <= blocks[0]:
        return _close(D, blocks[1:], algebra, empty_path)
    count = math.ceil(n / blocks[0])
    for block in range(count):
        low, high = block * n // count, (block + 1) * n // count
        pivots = slice(low, high)
        # Paths between the pivots; then from them to everywhere; then from everywhere else through them.
        _close(D[pivots, pivots], blocks[1:], algebra, empty_path)
        for rows in (D[pivots], D[:low], D[high:]):
            if len(rows):
                _relax(rows, rows[:, pivots], D[pivots], algebra)


def _relax(D: np.ndarray, first: np.ndarray, second: np.ndarray, algebra: Algebra) -> None:
    """D = the better of D and first ⊗ second."""
    run(Problem(algebra, Operand((first,)), Operand((second.T,)), Store((D,)), (D,)))
