"""The five products. Each is C = alpha * A * B + beta * C, for its own view of A, B and C."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hmlp.blas.arguments import TRANSPOSES, check_square, columns, destination, flag, matrix, precision, scalar
from hmlp.blas.factors import general, mirrored
from hmlp.gate.arrays import as_array
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.errors import warn
from hmlp.problem.domains import ALL_PAIRS, Band
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.reuse import reusing
from hmlp.run import run


@reusing
def gemm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    beta: complex = 0.0,
    c: ArrayLike | None = None,
    trans_a: int = 0,
    trans_b: int = 0,
    overwrite_c: int = 0,
) -> np.ndarray:
    """Compute ``alpha * op(a) @ op(b) + beta * c``.

    Parameters
    ----------
    alpha, beta : scalar
        The elements of `a` and `b` are not read when `alpha` is 0, nor those of `c` when `beta` is 0.
    a, b : array_like
        ``op(a)`` is m by k and ``op(b)`` is k by n.
    c : array_like, shape (m, n), optional
        Zeros by default.
    trans_a, trans_b : {0, 1, 2}
        Use the matrix as it is (0), transposed (1) or conjugate-transposed (2).
    overwrite_c : bool
        Write the result into `c`, if that is a writable Fortran-contiguous array of the result's dtype.

    Returns
    -------
    ndarray, shape (m, n)
        In Fortran order.

    Examples
    --------
    >>> from hmlp.blas import gemm
    >>> gemm(2.0, [[1.0, 2.0]], [[3.0, 4.0]], trans_a=1)
    array([[ 6.,  8.],
           [12., 16.]])
    """
    alpha, beta = scalar(alpha, "alpha"), scalar(beta, "beta")
    trans_a, trans_b = flag(trans_a, "trans_a", TRANSPOSES), flag(trans_b, "trans_b", TRANSPOSES)
    a, b = matrix(a, "a"), matrix(b, "b")
    left, right = a.T if trans_a else a, b if trans_b else b.T
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"a and b do not match: a of shape {a.shape} with trans_a={trans_a} has {left.shape[1]} columns, "
            f"but b of shape {b.shape} with trans_b={trans_b} has {right.shape[1]} rows"
        )
    shape = len(left), len(right)
    c = _addend(c, shape)
    dtype = precision(alpha, a, b, beta, c)
    out = destination(c, overwrite_c, shape, dtype)
    factors = general(left, dtype, conjugate=trans_a == 2), general(right, dtype, conjugate=trans_b == 2)
    _update(alpha, *factors, beta, c, out)
    return out


@reusing
def symm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    beta: complex = 0.0,
    c: ArrayLike | None = None,
    side: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
) -> np.ndarray:
    """Compute ``alpha * a @ b + beta * c``, or the same with ``b @ a``, for a symmetric `a`.

    Parameters
    ----------
    alpha, beta, c, overwrite_c
        As for `gemm`.
    a : array_like
        A square matrix, of which one triangle is used. The other may hold anything.
    b : array_like, shape (m, n)
    side : {0, 1}
        Whether `a` stands on the left (0) or the right (1).
    lower : {0, 1}
        Whether to use the upper (0) or the lower (1) triangle of `a`.

    Returns
    -------
    ndarray, shape (m, n)
        In Fortran order.

    Examples
    --------
    >>> from hmlp.blas import symm
    >>> symm(1.0, [[1.0, 2.0], [float("nan"), 3.0]], [[1.0, 0.0], [0.0, 1.0]])
    array([[1., 2.],
           [2., 3.]])
    """
    return _mirrored_product(alpha, a, b, beta, c, side, lower, overwrite_c, hermitian=False)


@reusing
def hemm(
    alpha: complex,
    a: ArrayLike,
    b: ArrayLike,
    beta: complex = 0.0,
    c: ArrayLike | None = None,
    side: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
) -> np.ndarray:
    """Compute ``alpha * a @ b + beta * c``, or the same with ``b @ a``, for a Hermitian `a`.

    The parameters and the result are those of `symm`. The imaginary parts of the diagonal of `a` are
    taken as zero.

    Examples
    --------
    >>> from hmlp.blas import hemm
    >>> hemm(1.0, [[1, 2 + 1j], [0, 3]], [[1, 0], [0, 1]])
    array([[1.+0.j, 2.+1.j],
           [2.-1.j, 3.+0.j]])
    """
    return _mirrored_product(alpha, a, b, beta, c, side, lower, overwrite_c, hermitian=True)


@reusing
def syrk(
    alpha: complex,
    a: ArrayLike,
    beta: complex = 0.0,
    c: ArrayLike | None = None,
    trans: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
) -> np.ndarray:
    """Compute one triangle of ``alpha * a @ a.T + beta * c``, or of the same with ``a.T @ a``.

    Parameters
    ----------
    alpha, beta, overwrite_c
        As for `gemm`.
    a : array_like
        n by k, or k by n if `trans` is set.
    c : array_like, shape (n, n), optional
        Zeros by default. Its other triangle comes back unchanged.
    trans : {0, 1, 2}
        Use ``a @ a.T`` (0) or ``a.T @ a`` (1). For real types, 2 means 1.
    lower : {0, 1}
        Whether to compute the upper (0) or the lower (1) triangle.

    Returns
    -------
    ndarray, shape (n, n)
        In Fortran order.

    Examples
    --------
    >>> from hmlp.blas import syrk
    >>> syrk(1.0, [[1.0], [2.0]])
    array([[1., 2.],
           [0., 4.]])
    """
    alpha, beta = scalar(alpha, "alpha"), scalar(beta, "beta")
    return _rank_k_update(alpha, a, beta, c, trans, lower, overwrite_c, hermitian=False)


@reusing
def herk(
    alpha: float,
    a: ArrayLike,
    beta: float = 0.0,
    c: ArrayLike | None = None,
    trans: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
) -> np.ndarray:
    """Compute one triangle of ``alpha * a @ a.conj().T + beta * c``, or of the same with ``a.conj().T @ a``.

    The parameters and the result are those of `syrk`, but `alpha` and `beta` are real, and ``trans=2``
    selects the second form (for real types, so does 1). The diagonal that it computes is exactly real.

    Examples
    --------
    >>> from hmlp.blas import herk
    >>> herk(1.0, [[1 + 1j], [2]])
    array([[2.+0.j, 2.+2.j],
           [0.+0.j, 4.+0.j]])
    """
    alpha, beta = _real(alpha, "alpha"), _real(beta, "beta")
    return _rank_k_update(alpha, a, beta, c, trans, lower, overwrite_c, hermitian=True)


def _real(value: Any, name: str) -> float:
    number = scalar(value, name)
    if number.imag:
        warn(f"herk discards the imaginary part of {name}", np.exceptions.ComplexWarning)
    return number.real


def _addend(value: Any, shape: tuple[int, int]) -> np.ndarray | None:
    if value is None:
        return None
    c = as_array(value, "c")
    if columns(c, "c").shape != shape:
        raise ValueError(f"c must have the product's shape {shape}, got {c.shape}")
    return c


def _mirrored_product(
    alpha: Any, a: Any, b: Any, beta: Any, c: Any, side: Any, lower: Any, overwrite: Any, *, hermitian: bool
) -> np.ndarray:
    alpha, beta = scalar(alpha, "alpha"), scalar(beta, "beta")
    side, lower = flag(side, "side"), flag(lower, "lower")
    a, b = matrix(a, "a"), matrix(b, "b")
    check_square(a, b, side)
    c = _addend(c, b.shape)
    dtype = precision(alpha, a, b, beta, c)
    out = destination(c, overwrite, b.shape, dtype)
    # The engine takes its right-hand factor transposed, which moves the stored triangle across.
    square = mirrored(a.T if side else a, dtype, lower=lower != side, hermitian=hermitian)
    factors = (general(b, dtype), square) if side else (square, general(b.T, dtype))
    _update(alpha, *factors, beta, c, out)
    return out


def _rank_k_update(
    alpha: complex, a: Any, beta: complex, c: Any, trans: Any, lower: Any, overwrite: Any, *, hermitian: bool
) -> np.ndarray:
    trans, lower = flag(trans, "trans", TRANSPOSES), flag(lower, "lower")
    a = matrix(a, "a").T if trans else matrix(a, "a")
    n, k = a.shape
    c = _addend(c, (n, n))
    dtype = precision(alpha, a, beta, c)
    hermitian = hermitian and dtype.kind == "c"
    if dtype.kind == "c" and trans == (1 if hermitian else 2):
        name, other = ("herk", "syrk") if hermitian else ("syrk", "herk")
        raise ValueError(f"trans must be 0 or {3 - trans} in a complex {name}, got {trans}; see {other}")

    out = destination(c, overwrite, (n, n), dtype)
    if out is not c:
        out[...] = 0 if c is None else c
    if beta == 1 and (alpha == 0 or k == 0):
        return out  # BLAS then leaves even the diagonal of a Hermitian c as it is.
    left = general(a, dtype, conjugate=hermitian and trans == 2)
    right = general(a, dtype, conjugate=hermitian and trans == 0)
    triangle = Band(high=0) if lower else Band(low=0)
    _update(alpha, left, right, beta, None if c is None else out, out, triangle, hermitian)
    return out


def _update(
    alpha: complex,
    left: Operand,
    right: Operand,
    beta: complex,
    c: np.ndarray | None,
    out: np.ndarray,
    band: Band = ALL_PAIRS,
    real_diagonal: bool = False,
) -> None:
    """out = alpha * left @ right.T + beta * c, where `c` is `out` or lies apart from it."""
    dtype, out = out.dtype, columns(out, "c")
    if alpha == 0 or left.arrays[0].shape[1] == 0:
        alpha = 1.0
        left, right = (Operand((np.empty((width, 0), dtype),)) for width in out.shape)
    addend = None if c is None or beta == 0 else columns(c, "c")
    # A complex product with 1 would turn an infinite part into NaN.
    scale_product, scale_addend, convert = alpha != 1, beta != 1, dtype.type

    def finish(v: Any, i: Any, j: Any) -> Any:
        v = alpha * v if scale_product else v
        if addend is not None:
            old = convert(addend[i, j])
            if real_diagonal:
                old = convert(old.real) if i == j else old
            v = v + (beta * old if scale_addend else old)
        if real_diagonal:
            v = convert(v.real) if i == j else v
        return v

    plain = not scale_product and addend is None and not real_diagonal
    algebra = gkmm_algebra(dtype, dtype, opkernel=None if plain else finish)
    run(Problem(algebra, left, right, Store((out,), is_reread=True), domain=band))
