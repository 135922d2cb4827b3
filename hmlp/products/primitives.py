"""The two primitives, and the plan that either would follow."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hmlp.gate.arrays import native
from hmlp.ops.algebra import mask_op, prepare_op
from hmlp.ops.graph import Op
from hmlp.ops.shortcuts import with_shortcut
from hmlp.problem.problem import Problem
from hmlp.products.arguments import Product, check_product, check_products, check_types, is_list_batch, opC, opN, opT
from hmlp.products.evaluate import Method, Recipe, evaluate, evaluate_list, pose
from hmlp.products.lists import evaluate_listed, listed_products
from hmlp.products.strassen import by_strassen, term_dtype
from hmlp.reuse import reusing

__all__ = ["add", "gkmm", "gkrm", "mul", "opC", "opN", "opT"]


@reusing
def gkmm(
    trans_a: str,
    trans_b: str,
    A: ArrayLike,
    B: ArrayLike,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    out: Any = None,
    accumulate: bool = False,
    dtype: DTypeLike | None = None,
    acc_dtype: DTypeLike | None = None,
    strassen: bool = False,
) -> Any:
    """Multiply two matrices, with your own functions in the place of + and ×.

    With op(A) of shape (m, k) and op(B) of shape (k, n), every element of the result is::

        v = init_v
        for p in range(k):
            v = op1(v, op2(op(A)[i, p], op(B)[p, j]))
        C[i, j] = opkernel(v)

    Parameters
    ----------
    trans_a, trans_b : {opN, opT, opC}
        Use the operand as it is, transposed, or conjugate-transposed. "N", "T" and "C" mean the same.
    A, B : array_like
        Leading axes broadcast and 1-D operands behave as in `numpy.matmul`. Two lists of 2-D arrays, of
        any sizes, give a list. One 2-D array goes with every member of a list; that gives a list too, unless
        the members are ndarrays of one shape, which are read as a stack. CuPy arrays run on their GPU.
    op1 : callable, default add
        ``op1(v, term)`` folds the terms. One that hmlp does not know is folded strictly in order.
    op2 : callable, default mul
        ``op2(a, b)`` or ``op2(a, b, p)`` gives a term.
    opkernel : callable, optional
        ``opkernel(v)``, ``opkernel(v, i, j)`` or ``opkernel(v, i, j, batch)`` gives the stored value.
    init_v : scalar or tuple, optional
        Where the fold starts. It defaults to the identity of a known `op1`, and is required with any other.
    out : ndarray or tuple of ndarray, optional
        Receives the result. It may overlap the operands and the arrays that the ops read.
    accumulate : bool, default False
        Start each fold from ``out[i, j]`` rather than from `init_v`.
    dtype : dtype, optional
        Casts the output alone.
    acc_dtype : dtype, optional
        The dtype of `v`. Operands are first widened to it where that cast is safe.
    strassen : bool, default False
        Use one level of Strassen's method, which has a weaker error bound. For float add and mul only.

    Returns
    -------
    ndarray, or a tuple of them if `opkernel` gives a tuple
        Of shape (..., m, n); `out` if it was given.

    See Also
    --------
    gkrm : Also folds each row, without forming the matrix.
    matmul : Products over named semirings.

    Examples
    --------
    >>> import numpy as np
    >>> from hmlp import add, gkmm, opN
    >>> D = np.array([[0, 1, 9], [1, 0, 2], [9, 2, 0]])
    >>> gkmm(opN, opN, D, D, op1=min, op2=add)
    array([[0, 1, 3],
           [1, 0, 2],
           [3, 2, 0]])
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    return _run(trans_a, trans_b, A, B, out, ops, accumulate, by_strassen if strassen else None)


@reusing
def gkrm(
    trans_a: str,
    trans_b: str,
    A: ArrayLike,
    B: ArrayLike,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    opreduce: Callable[..., Any] = add,
    init_c: Any = None,
    out: Any = None,
    dtype: DTypeLike | None = None,
    acc_dtype: DTypeLike | None = None,
    mask: Callable[..., Any] | None = None,
) -> Any:
    """Fold each row of a `gkmm` product, without ever forming the product.

    With ``opkernel(v)`` the element (i, j) that `gkmm` would store::

        c = init_c
        for j in range(n):
            c = opreduce(c, opkernel(v))
        C[i] = c

    Parameters
    ----------
    trans_a, trans_b, A, B, op1, op2, opkernel, init_v, out, dtype, acc_dtype
        As for `gkmm`.
    opreduce : callable, default add
        ``opreduce(c, value)`` folds a row. One that hmlp does not know is folded strictly in order.
    init_c : scalar or tuple, optional
        Where that fold starts. It defaults to the identity of a known `opreduce`, and is required with
        any other.
    mask : callable, optional
        ``mask(i, j)`` or ``mask(i, j, batch)``. A pair for which it is false does not exist.

    Returns
    -------
    ndarray, or a tuple of them if `c` is a tuple
        Of the shape that `gkmm` would give, less its last axis, which is the one folded.

    Examples
    --------
    The squared distance from each row of X to the nearest row of Y, and which row that is:

    >>> import numpy as np
    >>> from hmlp import gkrm, opN, opT
    >>> X, Y = np.array([[0.0, 0.0], [5.0, 5.0]]), np.array([[4.0, 4.0], [1.0, 0.0]])
    >>> gkrm(opN, opT, X, Y, op2=lambda x, y: (x - y) ** 2,
    ...      opkernel=lambda v, i, j: (v, j), opreduce=min, init_c=(np.inf, -1))
    (array([1., 2.]), array([1, 0]))
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    ops["opreduce"], ops["init_c"] = opreduce, init_c
    return _run(trans_a, trans_b, A, B, out, ops, False, None, mask_op(mask))


def largest_problem(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Problem:
    """Of a call of `gkmm` or `gkrm`. No output is allocated."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    ops = dict(bound.arguments)
    trans_a, trans_b, A, B, out = map(ops.pop, ("trans_a", "trans_b", "A", "B", "out"))
    accumulate, strassen = ops.pop("accumulate", False), ops.pop("strassen", False)
    mask = mask_op(ops.pop("mask", None))
    products = check_products(trans_a, trans_b, A, B, out, reduces=function is gkrm, device=False)
    if not products:
        raise ValueError("the operands are an empty list, so there is no product to explain")
    product = max(products, key=lambda each: each.a.size * len(each.b))
    recipe = recipe_for(product, ops, accumulate, mask)
    if strassen:
        term_dtype(recipe.algebra.fold)
    placeholders = tuple(np.broadcast_to(np.zeros((), t), product.shape) for t in recipe.algebra.dtypes)
    return pose(product, recipe, product.outs or placeholders)


@cache
def _conjugation(dtype: np.dtype) -> Op:
    return prepare_op(lambda x: np.conjugate(x), (dtype,))


def recipe_for(product: Product, ops: dict[str, Any], accumulate: bool, mask: Op | None = None) -> Recipe:
    return Recipe(
        *with_shortcut(check_types(product, ops, accumulate)),
        _conjugation(native(product.a.dtype)) if product.conjugate_a else None,
        _conjugation(native(product.b.dtype)) if product.conjugate_b else None,
        accumulate,
        mask,
    )


def _run(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    out: Any,
    ops: dict[str, Any],
    accumulate: bool,
    method: Method | None,
    mask: Op | None = None,
) -> Any:
    reduces = "opreduce" in ops
    if method is None and (listed := listed_products(trans_a, trans_b, A, B, out, reduces=reduces)):
        return evaluate_listed(listed, recipe_for(listed.largest, ops, accumulate, mask))
    if is_list_batch(A, B, out):
        products = check_products(trans_a, trans_b, A, B, out, reduces=reduces, device=True)
        return evaluate_list(products, lambda each: recipe_for(each, ops, accumulate, mask), method)
    product = check_product(trans_a, trans_b, A, B, out, reduces=reduces, device=True)
    return evaluate(product, recipe_for(product, ops, accumulate, mask), method)
