"""Floyd and Warshall's method with blocks of vertices for pivots, over any semiring in which one path wins."""

from __future__ import annotations

import math

import numpy as np

from hmlp.gate.arrays import Array, is_host
from hmlp.microkernels.pivoting import pivot_on_all
from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run
from hmlp.tape import as_step

# Pivots at a time: enough that products run at their full rate, and few enough that their own block, which one
# thread closes, is a small part of the work.
BLOCK = 256


class ImprovingCycle(Exception):
    """The computed value of some cycle beats the empty path's, so going round it again would be better still."""


def close(D: np.ndarray, best: np.ufunc, algebra: Algebra, empty_path: float) -> None:
    """Replaces the values of edges by those of the best paths.

    `best` is numpy.minimum or numpy.maximum, by which the algebra folds. `empty_path` is a loop that every vertex has.
    """
    np.fill_diagonal(D, best(D.diagonal(), empty_path))
    n, count = len(D), math.ceil(len(D) / BLOCK)
    for block in range(count):
        low, high = block * n // count, (block + 1) * n // count
        pivots = slice(low, high)
        # Paths between the pivots; then from them to everywhere; then from everywhere else through them.
        _close_block(D[pivots, pivots], algebra)
        if (D.diagonal()[pivots] != empty_path).any():  # Such a cycle shows in the block of its highest vertex.
            raise ImprovingCycle
        for rows in (D[pivots], D[:low], D[high:]) if count > 1 else ():
            if len(rows):
                _relax(rows, rows[:, pivots], D[pivots], algebra)
    np.fill_diagonal(D, empty_path)  # Rounding on a cycle of weight zero may have left a little less.


def _close_block(D: Array, algebra: Algebra) -> None:
    """A GPU would idle over one pivot at a time. There each product doubles the edges that a path may have."""
    if is_host(D):
        return as_step(pivot_on_all, D, algebra.fold.step)
    for _ in range((len(D) - 1).bit_length()):
        _relax(D, D, D, algebra)


def _relax(D: np.ndarray, first: np.ndarray, second: np.ndarray, algebra: Algebra) -> None:
    """D = the better of D and first ⊗ second."""
    run(Problem(algebra, Operand((first,)), Operand((second.T,)), Store((D,)), (D,)))
