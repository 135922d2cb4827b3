"""Triangular solves: halve the triangle, solve one half, update the other on the engine, solve it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from hmlp._operands import as_array, detached
from hmlp.blas._arguments import (
    TRANSPOSES,
    check_square,
    columns,
    destination,
    flag,
    matrix,
    precision,
    scalar,
)
from hmlp.blas._factors import general
from hmlp.blas._substitution import WIDTH, substitute
from hmlp.gkmx import engine
from hmlp.gkmx.launch import on_pool
from hmlp.gkmx.options import current, options
from hmlp.gkmx.problem import Operand, Problem, Store
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra

BLOCK = 32  # Rows of a diagonal block: substitution costs more in a larger one, engine calls in a smaller.
# A slab must be worth waking a thread for, and short enough that Ctrl-C need not wait long for that thread.
_SLAB_TERMS = 1 << 21, 1 << 31


def trsm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    side: int = 0,
    lower: int = 0,
    trans_a: int = 0,
    diag: int = 0,
    overwrite_b: int = 0,
) -> np.ndarray:
    """Solve ``op(a) @ x = alpha * b``, or ``x @ op(a) = alpha * b``, for a triangular `a`.

    The solve is backward stable. As in BLAS, a zero on the diagonal gives infinities or NaN and no error.

    Parameters
    ----------
    alpha : scalar
        The elements of `a` and `b` are not read when it is 0.
    a : array_like
        A square matrix, of which one triangle is used. The other may hold anything.
    b : array_like, shape (m, n)
    side : {0, 1}
        Whether `a` stands on the left (0) or the right (1).
    lower : {0, 1}
        Whether to use the upper (0) or the lower (1) triangle of `a`.
    trans_a : {0, 1, 2}
        Use `a` as it is (0), transposed (1) or conjugate-transposed (2).
    diag : {0, 1}
        If 1, the diagonal of `a` is taken as ones, whatever it holds.
    overwrite_b : bool
        Write the result into `b`, if that is a writable Fortran-contiguous array of the result's dtype.

    Returns
    -------
    ndarray, shape (m, n)
        In Fortran order.

    Examples
    --------
    >>> from hmlp.blas import trsm
    >>> trsm(1.0, [[2.0, 0.0], [1.0, 4.0]], [[2.0], [9.0]], lower=1)
    array([[1.],
           [2.]])
    """
    alpha = scalar(alpha, "alpha")
    side, lower, diag = flag(side, "side"), flag(lower, "lower"), flag(diag, "diag")
    trans_a = flag(trans_a, "trans_a", TRANSPOSES)
    a, b = matrix(a, "a"), as_array(b, "b")
    check_square(a, columns(b, "b"), side)
    out = destination(b, overwrite_b, b.shape, precision(alpha, a, b))
    if alpha == 0 or out.size == 0:
        out[...] = 0
        return out

    a = detached(a, (out,))
    if alpha != 1:
        with np.errstate(all="ignore"):
            np.multiply(b, alpha, out=out, dtype=out.dtype)
    elif out is not b:
        out[...] = b
    # A solve from the right is the transpose of one from the left.
    transposed = bool(trans_a) != bool(side)
    x = columns(out, "b")
    system = _System(a.T if transposed else a, x.T if side else x, bool(lower) != transposed, trans_a == 2, bool(diag))
    with tracking(len(a) * x.size // 2):
        system.solve(slice(0, len(a)), slice(0, x.size // len(a)))
    return out


class _System:
    """`triangle @ x = b`, where `x` is contiguous in either order and starts out as b."""

    def __init__(self, triangle: np.ndarray, x: np.ndarray, lower: bool, conjugate: bool, unit: bool) -> None:
        self.triangle, self.x, self.lower, self.conjugate, self.unit = triangle, x, lower, conjugate, unit
        self.parts = x.ravel(order="K").view(x.real.dtype)
        self.negate = general(triangle, x.dtype, conjugate=conjugate, negate=True).prepare
        # Never regrouped, so that a column's solution does not depend on the slab in which it lies.
        algebra = gkmm_algebra(x.dtype, x.dtype)
        self.algebra = algebra._replace(fold=algebra.fold._replace(identity=None, merge=None))

    def solve(self, rows: slice, slab: slice) -> None:
        """Solves those rows of those columns, once all that the other rows contribute is subtracted."""
        size, width = rows.stop - rows.start, slab.stop - slab.start
        threads, terms = current().threads, size * size * width // 2
        if threads > 1 and width >= threads * WIDTH and _SLAB_TERMS[0] <= terms // threads <= _SLAB_TERMS[1]:
            return self._solve_in_slabs(rows, width, terms, threads)
        if size <= BLOCK:
            return self._substitute(rows, slab)
        middle = rows.start + -(-size // BLOCK) // 2 * BLOCK
        first, second = slice(rows.start, middle), slice(middle, rows.stop)
        if not self.lower:
            first, second = second, first
        self.solve(first, slab)
        coupling = Operand((self.triangle[second, first],), self.negate)
        solved, rest = Operand((self.x[first, slab].T,)), (self.x[second, slab],)
        engine.run(Problem(self.algebra, coupling, solved, Store(rest), start=rest))
        self.solve(second, slab)

    def _solve_in_slabs(self, rows: slice, width: int, terms: int, threads: int) -> None:
        """Gives each thread columns of its own, so that the substitutions run side by side too."""
        blocking = current().blocking

        def work(thread: int) -> None:
            with options(threads=1, blocking=blocking):
                self.solve(rows, slice(width * thread // threads, width * (thread + 1) // threads))

        with tracking(terms) as bar:
            on_pool(work, threads)
            bar.advance(terms - terms // threads)  # The engine has counted this thread's share.

    def _substitute(self, rows: slice, slab: slice) -> None:
        x, parts = self.x, self.parts
        direction = 1 if self.lower else -1  # Read backwards, an upper triangle is a lower one.
        block = np.array(self.triangle[rows, rows][::direction, ::direction], x.dtype, order="C")
        if self.conjugate:
            np.conjugate(block, out=block)
        triangle = block[..., None].view(parts.dtype)
        row_step, column_step = (stride // parts.itemsize for stride in x.strides)
        first = (rows.start if self.lower else rows.stop - 1) * row_step + slab.start * column_step
        substitute(triangle, self.unit, parts, first, direction * row_step, column_step, slab.stop - slab.start)
