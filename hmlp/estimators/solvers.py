"""Solvers for (S K S + alpha I) z = b, where K is a symmetric kernel matrix and S is diagonal.

`alphas` has one value for each column of b, and `scales` holds the diagonal of S as a column.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning

from hmlp.ops.errors import warn
from hmlp.products.primitives import gkmm

Map = Callable[[np.ndarray], np.ndarray]

TOLERANCE = 1e-9  # Of the residual, relative to b.
MOST_ITERATIONS = 1000

_NEGLIGIBLE = 1000 * TOLERANCE
# The part of b that K maps to 0 enters z divided by alpha, and enters predictions only as rounding errors. It
# is left out where those would exceed this share of it.
_FAINT_PENALTY = 1e-4
_EPS = float(np.finfo(np.float64).eps)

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
        z[:, columns] = _factorised(system, b[:, columns])
    return z


def _factorised(system: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By Cholesky's method or, if the kernel is indefinite or singular, by least squares."""

    def least_squares() -> np.ndarray:
        return linalg.lstsq(system, b, len(b) * _EPS, lapack_driver="gelsy")[0]

    try:
        z = linalg.cho_solve(linalg.cho_factor(system.T), b)
    except linalg.LinAlgError:
        return least_squares()
    # Rounding can hide that a matrix is singular. The solution is then huge.
    size = np.linalg.norm(system)
    if (_rounding(z, size) <= _NEGLIGIBLE * _lengths(b)).all():
        return z
    other = least_squares()
    error, other_error = (_lengths(gkmm("N", "N", system, x) - b) + _rounding(x, size) for x in (z, other))
    return np.where(other_error < error, other, z)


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
        """On a stack of arrays like b."""
        return np.stack(np.hsplit(multiply(np.hstack(list(z))), len(z))) + alphas * z

    sizes, size = abs(b).max(axis=0), values.max(initial=0) + alphas
    b, is_faint = _ratio(b, sizes), _EPS * size > _FAINT_PENALTY * alphas
    if is_faint.any():
        b = b - is_faint * _null_part(multiply, basis, b, size)
    best = _Best(b, size)
    steps_left = MOST_ITERATIONS
    unsolved = best.error > best.goal
    while unsolved.any() and steps_left:  # Each round starts afresh from the best iterate and its true residual.
        before = best.error
        steps_left -= _improve(best, apply, precondition, unsolved, steps_left)
        unsolved &= (best.error > np.maximum(best.goal, 2 * _rounding(best.z, size))) & (best.error < before / 2)

    error = _ratio(_lengths(best.residual), _lengths(best.b))
    if not (error <= _NEGLIGIBLE).all():
        # Of a residual that K cannot see, no prediction can fit any more: z is a least-squares solution.
        visible = _lengths(multiply(best.residual)) > _NEGLIGIBLE * size * _lengths(best.b)
        if not steps_left or not np.isfinite(error).all() or (visible & (error > _NEGLIGIBLE)).any():
            warn(
                f"the solver stopped at a relative residual of {error.max():.1e}; "
                "a larger alpha, or features of like scale, make it converge",
                ConvergenceWarning,
            )
    return best.z * sizes


def _null_part(multiply: Map, basis: np.ndarray, b: np.ndarray, size: np.ndarray) -> np.ndarray:
    """What lies outside the basis, of each column for which K maps that to 0, as a kernel of low rank does."""
    for _ in range(2):  # The second pass takes out the rounding errors of the first.
        b = b - gkmm("N", "N", basis, gkmm("T", "N", basis, b))
    return b * (_lengths(multiply(b)) <= 8 * _rounding(b, size))


class _Best:
    """For each column of b, the iterate with the least error so far. `size` is the norm of the matrix.

    The error is the length of the true residual plus what rounding adds to any product with the iterate. On a
    singular system MINRES goes on to huge iterates, whose predictions would be nothing but that rounding.
    """

    def __init__(self, b: np.ndarray, size: np.ndarray) -> None:
        self.b, self.size, self.goal = b, size, TOLERANCE * _lengths(b)
        self.z, self.residual, self.error = np.zeros_like(b), b, _lengths(b)

    def offer(self, z: np.ndarray, image: np.ndarray) -> None:
        residual = self.b - image
        error = _lengths(residual) + _rounding(z, self.size)
        better = error < self.error
        self.z, self.residual = np.where(better, z, self.z), np.where(better, residual, self.residual)
        self.error = np.where(better, error, self.error)


def _improve(best: _Best, apply: Map, precondition: Map, active: np.ndarray, most_steps: int) -> int:
    """Offers the iterates of one run of MINRES, until they can gain no more. Gives the number of steps."""
    start, length, steps = best.z, _lengths(best.residual), 0
    z = start

    def apply_and_offer(u: np.ndarray) -> np.ndarray:
        """The latest iterate shares the next step's evaluation of the kernel."""
        image, image_of_z = apply(np.stack([u, z]))
        best.offer(z, image_of_z)
        return image

    active = active.copy()
    for correction, share_left in _minres(apply_and_offer, precondition, best.residual, active):
        z, steps = start + correction, steps + 1
        rounding = _rounding(z, best.size)
        active &= (share_left * length > np.maximum(best.goal, rounding)) & (rounding < best.error)
        if steps == most_steps or not active.any():
            break
    best.offer(z, apply(z[None])[0])
    return steps


def _minres(
    apply: Map, precondition: Map, b: np.ndarray, active: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each iterate and an estimate of its relative residual. Columns stop once the caller clears `active`.

    It has Lanczos vectors q, and Givens rotations that keep the least-squares problem triangular.
    """
    z, q_before, direction, direction_before = (np.zeros_like(b) for _ in range(4))
    cos, cos_before, sin, sin_before = (np.full(b.shape[1], start) for start in (1.0, 1.0, 0.0, 0.0))
    q, u = b, precondition(b)
    beta = residual = first_residual = _norms(b, u)
    while True:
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
        z = z + cos * residual * active * direction
        u, beta, residual = u_next, beta_next, -sin * residual
        yield z, _ratio(abs(residual), first_residual)


def _rounding(z: np.ndarray, size: np.ndarray | np.floating) -> np.ndarray:
    """About the most that rounding adds to the product of each column with a matrix of norm `size`."""
    return _EPS * size * _lengths(z)


def _lengths(columns: np.ndarray) -> np.ndarray:
    return np.linalg.norm(columns, axis=0)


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
