"""Solvers for (S K S + alpha I) z = b, where K is a symmetric kernel matrix and S is diagonal.

`alphas` has one value for each column of b, and `scales` holds the diagonal of S as a column.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import numpy as np
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning

from hmlp._primitives import gkmm

Map = Callable[[np.ndarray], np.ndarray]

TOLERANCE = 1e-9  # Of the residual, relative to b.
MOST_ITERATIONS = 1000

# The preconditioner holds one n x rank array. Its rank is as high as these allow, but at least the last.
_PRECONDITIONER_BYTES = 1 << 28
_HIGHEST_RANK = 1024
_LOWEST_RANK = 64
_ROWS_AT_ONCE = 1024


def solve_dense(K: np.ndarray, scales: np.ndarray, alphas: np.ndarray, b: np.ndarray) -> np.ndarray:
    z = np.empty_like(b)
    for alpha in np.unique(alphas):
        system, columns = scales * K, alphas == alpha
        system *= scales.T
        system.flat[:: len(K) + 1] += alpha
        try:
            z[:, columns] = linalg.cho_solve(linalg.cho_factor(system.T), b[:, columns])
        except linalg.LinAlgError:  # The kernel is indefinite, or singular with no penalty.
            z[:, columns] = linalg.lstsq(system, b[:, columns], len(K) * 2e-16, lapack_driver="gelsy")[0]
    return z


def nystrom_factor(
    block: Callable[[slice | np.ndarray, np.ndarray], np.ndarray], scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """U with orthonormal columns, and eigenvalues, that approximate S K S. `block` gives parts of K."""
    n = len(scales)
    rank = max(_LOWEST_RANK, min(_HIGHEST_RANK, _PRECONDITIONER_BYTES // (8 * n), n // 8))
    candidates = np.flatnonzero(scales)
    landmarks = np.random.default_rng(0).choice(candidates, min(rank, len(candidates)), replace=False)
    values, vectors = _significant_eigenpairs(block(landmarks, landmarks))
    whitening = vectors / np.sqrt(values)
    factor = np.empty((n, len(values)))
    blocks = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, n, _ROWS_AT_ONCE)]
    for rows in blocks:
        factor[rows] = scales[rows] * gkmm("N", "N", block(rows, landmarks), whitening)
    values, vectors = _significant_eigenpairs(gkmm("T", "N", factor, factor))
    rotation = vectors / np.sqrt(values)
    for rows in blocks:
        factor[rows, : len(values)] = gkmm("N", "N", factor[rows], rotation)
    return factor[:, : len(values)], values


def solve_iteratively(
    multiply: Map, basis: np.ndarray, values: np.ndarray, alphas: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Preconditioned MINRES, on all columns for one `multiply` by S K S a step. K may be indefinite.

    The preconditioner brings the eigenvalues that `basis` and `values` capture down to the least of them.
    """
    floor = values.min(initial=math.inf) if len(values) else 1.0
    shrinkage = (floor + alphas) / (values[:, None] + alphas) - 1

    def precondition(r: np.ndarray) -> np.ndarray:
        return r + gkmm("N", "N", basis, shrinkage * gkmm("T", "N", basis, r))

    def apply(z: np.ndarray) -> np.ndarray:
        return multiply(z) + alphas * z

    sizes = abs(b).max(axis=0)
    b = _ratio(b, sizes)
    z = _minres(apply, precondition, b)
    error = _ratio(np.linalg.norm(apply(z) - b, axis=0), np.linalg.norm(b, axis=0)).max()
    if not error <= 1000 * TOLERANCE:
        warnings.warn(
            f"the solver stopped at a relative residual of {error:.1e}; a larger alpha makes it converge",
            ConvergenceWarning,
            stacklevel=4,
        )
    return z * sizes


def _minres(apply: Map, precondition: Map, b: np.ndarray) -> np.ndarray:
    """Lanczos vectors q, with Givens rotations that keep the least-squares problem triangular."""
    z, q_before, direction, direction_before = (np.zeros_like(b) for _ in range(4))
    cos, cos_before, sin, sin_before = (np.full(b.shape[1], start) for start in (1.0, 1.0, 0.0, 0.0))
    u = precondition(b)
    beta = residual = _norms(b, u)
    q, goal = b, TOLERANCE * residual
    for _ in range(MOST_ITERATIONS):
        active = abs(residual) > goal
        if not active.any():
            break
        q, u = _ratio(q, beta * active), _ratio(u, beta * active)
        image = apply(u)
        diagonal = (image * u).sum(axis=0)
        q, q_before = image - diagonal * q - beta * q_before, q
        u_next = precondition(q)
        beta_next = _norms(q, u_next)

        near, far = sin * diagonal + cos * cos_before * beta, sin_before * beta
        pivot = cos * diagonal - sin * cos_before * beta
        length = np.hypot(pivot, beta_next)
        cos, cos_before, sin, sin_before = _ratio(pivot, length), cos, _ratio(beta_next, length), sin
        direction, direction_before = _ratio(u - near * direction - far * direction_before, length), direction
        z += cos * residual * active * direction
        u, beta, residual = u_next, beta_next, -sin * residual
    return z


def _norms(q: np.ndarray, u: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum((q * u).sum(axis=0), 0))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 for a column that has nothing left to divide by."""
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom != 0)


def _significant_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Absolute eigenvalues, with their vectors, that are large enough to be known to several digits."""
    values, vectors = np.linalg.eigh(matrix)
    kept = abs(values) > 1e-11 * abs(values).max(initial=0)
    return abs(values[kept]), vectors[:, kept]
