"""Triangular solves: halve the triangle, solve one half, update the other on the engine, solve it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from hmlp.blas.arguments import TRANSPOSES, check_square, columns, destination, flag, matrix, precision, scalar
from hmlp.blas.factors import general
from hmlp.gate.arrays import as_array
from hmlp.gate.overlap import detached
from hmlp.gkmx.launch import on_pool
from hmlp.gkmx.progress import tracking
from hmlp.gkmx.settings import current, options
from hmlp.microkernels.substitution import MAX_ROWS, substitute
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.rewrite import in_order
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.reuse import reusing
from hmlp.run import run
from hmlp.tape import as_step

Fill = Callable[[slice], None]

_SLAB_WIDTH = 64  # Each thread packs the whole triangle, which fewer columns would not repay.
# A slab must be worth waking a thread for, and short enough that Ctrl-C need not wait long for that thread.
_SLAB_TERMS = 1 << 21, 1 << 31


@reusing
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
    in_place = out is b
    if alpha == 0 or out.size == 0:
        out[...] = 0
        return out

    # A solve from the right is the transpose of one from the left.
    transposed = bool(trans_a) != bool(side)
    a, x, b = detached(a, (out,)), columns(out, "b"), columns(b, "b")
    if side:
        x, b = x.T, b.T

    def fill(slab: slice) -> None:
        if alpha != 1:
            with np.errstate(all="ignore"):
                np.multiply(b[:, slab], alpha, out=x[:, slab], dtype=x.dtype)
        elif not in_place:
            x[:, slab] = b[:, slab]

    system = _System(a.T if transposed else a, x, bool(lower) != transposed, trans_a == 2, bool(diag))
    with tracking(len(a) * x.size // 2):
        system.solve(slice(0, len(a)), slice(0, x.shape[1]), fill)
    return out


class _System:
    """`triangle @ x = b`, solved in place in `x`."""

    def __init__(self, triangle: np.ndarray, x: np.ndarray, lower: bool, conjugate: bool, unit: bool) -> None:
        self.triangle, self.x, self.lower, self.conjugate, self.unit = triangle, x, lower, conjugate, unit
        self.negate = general(triangle, x.dtype, conjugate=conjugate, negate=True).prepare
        # Never regrouped, so that a column's solution does not depend on the slab in which it lies.
        self.algebra = in_order(gkmm_algebra(x.dtype, x.dtype))

    def solve(self, rows: slice, slab: slice, fill: Fill | None = None) -> None:
        """Solves those rows of those columns, once all that the other rows contribute is subtracted.

        `fill` first puts b in the columns, on the thread that will use them.
        """
        size, width = rows.stop - rows.start, slab.stop - slab.start
        threads, terms = current().threads, size * size * width // 2
        if threads > 1 and width >= threads * _SLAB_WIDTH and _SLAB_TERMS[0] <= terms // threads <= _SLAB_TERMS[1]:
            return self._solve_in_slabs(rows, width, terms, threads, fill)
        if fill:
            fill(slab)
        if size <= MAX_ROWS:
            return self._substitute(rows, slab)
        middle = rows.start + -(-size // MAX_ROWS) // 2 * MAX_ROWS
        first, second = slice(rows.start, middle), slice(middle, rows.stop)
        if not self.lower:
            first, second = second, first
        self.solve(first, slab)
        coupling = Operand((self.triangle[second, first],), self.negate)
        solved, rest = Operand((self.x[first, slab].T,)), (self.x[second, slab],)
        run(Problem(self.algebra, coupling, solved, Store(rest), start=rest))
        self.solve(second, slab)

    def _solve_in_slabs(self, rows: slice, width: int, terms: int, threads: int, fill: Fill | None) -> None:
        """Gives each thread columns of its own, so that the substitutions run side by side too."""
        blocking = current().blocking

        def work(thread: int) -> None:
            with options(threads=1, blocking=blocking):
                self.solve(rows, slice(width * thread // threads, width * (thread + 1) // threads), fill)

        with tracking(terms) as bar:
            on_pool(work, threads)
            bar.advance(terms - terms // threads)  # The engine has counted this thread's share.

    def _substitute(self, rows: slice, slab: slice) -> None:
        block = self.triangle[rows, rows].astype(self.x.dtype, order="C")
        if self.conjugate:
            np.conjugate(block, out=block)
        as_step(substitute, block, self.lower, self.unit, self.x[rows, slab])
