"""Floyd and Warshall's method with blocks of vertices for pivots, over any semiring in which one path wins."""

from __future__ import annotations

import math

import numpy as np

from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run

# Pivots at a time: first as many as one pass of the engine takes, then, within such a block, few enough
# that closing them by repeated squaring, which does log(size) times the work, costs little.
BLOCKS = (256, 64)


class ImprovingCycle(Exception):
    """The computed value of some cycle beats the empty path's, so going round it again would be better still."""


def close(D: np.ndarray, best: np.ufunc, algebra: Algebra, empty_path: float) -> None:
    """Replaces the values of edges by those of the best paths.

    `best` is numpy.minimum or numpy.maximum, by which the algebra folds. `empty_path` is a loop that every vertex has.
    """
    np.fill_diagonal(D, best(D.diagonal(), empty_path))
    _Elimination(algebra, empty_path).close(D, BLOCKS)
    np.fill_diagonal(D, empty_path)  # Rounding on a cycle of weight zero may have left a little less.


class _Elimination:
    def __init__(self, algebra: Algebra, empty_path: float) -> None:
        self.algebra, self.empty_path = algebra, empty_path

    def close(self, D: np.ndarray, blocks: tuple[int, ...]) -> None:
        """Improves D until no detour does."""
        n = len(D)
        if not blocks:
            return self._square(D)
        if n <= blocks[0]:
            return self.close(D, blocks[1:])
        count = math.ceil(n / blocks[0])
        for block in range(count):
            low, high = block * n // count, (block + 1) * n // count
            pivots = slice(low, high)
            # Paths between the pivots; then from them to everywhere; then from everywhere else through them.
            self.close(D[pivots, pivots], blocks[1:])
            for rows in (D[pivots], D[:low], D[high:]):
                if len(rows):
                    self._relax(rows, rows[:, pivots], D[pivots])

    def _square(self, D: np.ndarray) -> None:
        # An improving cycle shows on the diagonal of the block that holds its highest vertex.
        for _ in range(len(D).bit_length()):
            before = D.copy()
            self._relax(D, before, before)
            if (D.diagonal() != self.empty_path).any():
                raise ImprovingCycle
            if (before == D).all():
                return

    def _relax(self, D: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        """D = the better of D and first ⊗ second."""
        run(Problem(self.algebra, Operand((first,)), Operand((second.T,)), Store((D,)), (D,)))
