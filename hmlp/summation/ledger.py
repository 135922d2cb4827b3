"""The rows' error budgets, which the planner spends as it descends.

A row may be off by `rtol` times the sum of its terms' magnitudes, plus `atol`. That sum is at least the sum, over the
pairs of cells that cover the row, of the kernel's least magnitude times the mass of the sources. A pair whose values
are off by e costs e times that mass. Each column of weights has a budget of its own.
"""

from __future__ import annotations

import numpy as np

from hmlp.jit.compiled import cached
from hmlp.summation.tree import Tree

_USUAL_LEAF = 200  # Points. Below it, few pairs are split again.


class Ledger:
    """Its arrays have a row for each cell of `targets`, which holds for all the points of that cell."""

    def __init__(self, targets: Tree, sources: Tree, rtol: float, atol: float) -> None:
        self._targets, self._sources, self._rtol = targets, sources, rtol
        self._balance = np.full((1, sources.mass.shape[1]), atol)  # What the finished pairs earned, less their cost.

    def tolerances(self, a: np.ndarray, b: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """How far the values of each open pair may be off, given the kernel's least magnitude in each."""
        targets, masses, opened = self._targets, self._sources.mass, np.zeros_like(self._balance)
        _add_products(opened, a, b, floors, masses)
        # Most is kept for the last levels, where accuracy costs the most.
        levels = np.log2(np.maximum(targets.count / _USUAL_LEAF, 1)) / targets.dimension
        half = (self._balance + self._rtol * opened).clip(0) / (2 * (1.2 + levels) ** 2)[:, None]
        # One half goes to a cell's pairs in equal shares, and the other by what they add to its sums.
        equal = half / np.bincount(a, minlength=len(targets)).clip(1)[:, None]
        return _tolerances(equal, half, opened, a, b, floors, masses)

    def settle(self, a: np.ndarray, b: np.ndarray, floors: np.ndarray, errors: np.ndarray) -> None:
        """Enters pairs that are finished."""
        _add_products(self._balance, a, b, self._rtol * floors - errors, self._sources.mass)

    def hand_down(self, cells: np.ndarray) -> None:
        """To the children that those cells have just got."""
        inherited = self._balance[cells.repeat(self._targets.children[cells])]
        self._balance = np.concatenate([self._balance, inherited])


@cached
def _add_products(totals: np.ndarray, a: np.ndarray, b: np.ndarray, values: np.ndarray, masses: np.ndarray) -> None:
    for pair in range(len(a)):
        for column in range(masses.shape[1]):
            totals[a[pair], column] += values[pair] * masses[b[pair], column]


@cached
def _tolerances(
    equal: np.ndarray,
    half: np.ndarray,
    opened: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    floors: np.ndarray,
    masses: np.ndarray,
) -> np.ndarray:
    least = np.empty(len(a))
    for pair in range(len(a)):
        i, j = a[pair], b[pair]
        least[pair] = 1e160  # Where there is no mass, any finite value will do.
        for column in range(masses.shape[1]):
            mass = masses[j, column]
            if mass > 0:
                share = floors[pair] * mass / opened[i, column] if opened[i, column] > 0 else 0.0
                least[pair] = min(least[pair], (equal[i, column] + half[i, column] * share) / mass)
    return least
