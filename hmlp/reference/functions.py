"""The two references: their arguments and their results."""

from __future__ import annotations

from collections.abc import Callable
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hmlp.products.arguments import check_products, is_list_batch, returned
from hmlp.products.strassen import term_dtype
from hmlp.reference.leaving_out import predicate
from hmlp.reference.loops import Evaluation


def gkmm_ref(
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
    """Compute `gkmm` by its definition, one Python call for each term: for checking small cases.

    It takes the same arguments, on the host only. `strassen` is checked, and then changes nothing.

    Examples
    --------
    >>> from hmlp import add, gkmm_ref, opN
    >>> gkmm_ref(opN, opN, [[1, 5]], [[7], [2]], op1=min, op2=add)
    array([[7]])
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    return _run(trans_a, trans_b, A, B, out, ops, accumulate, strassen)


def gkrm_ref(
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
    """Compute `gkrm` by its definition, one Python call for each term: for checking small cases.

    It takes the same arguments, on the host only.

    Examples
    --------
    >>> from hmlp import gkrm_ref, opN
    >>> gkrm_ref(opN, opN, [[1, 5]], [[7, 0], [2, 1]], opreduce=max)
    array([17])
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    ops["opreduce"], ops["init_c"] = opreduce, init_c
    return _run(trans_a, trans_b, A, B, out, ops, False, False, mask)


def _run(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    out: Any,
    ops: dict[str, Any],
    accumulate: bool,
    strassen: bool,
    mask: Any = None,
) -> Any:
    products = check_products(trans_a, trans_b, A, B, out, reduces="opreduce" in ops, device=False)
    with np.errstate(all="ignore"):
        # Everything is read before anything is written, since `out` may overlap it.
        evaluated = [Evaluation(each, ops, accumulate, q, predicate(mask)).run() for q, each in enumerate(products)]
    if strassen:
        for algebra, _ in evaluated:
            term_dtype(algebra.fold)
    finished = []
    for product, (algebra, results) in zip(products, evaluated, strict=True):
        for target, result in zip(product.outs or (), results, strict=False):
            target[...] = result
        finished.append(returned(product, results, algebra.is_tuple))
    return finished if is_list_batch(A, B, out) else finished[0]
