"""The definitions of gkmm and gkrm, as plain Python loops over NumPy scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hmlp._arguments import Product, check_list, check_product, check_types, is_list_batch, returned
from hmlp._operands import allocate, native
from hmlp._strassen import term_dtype
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from hmlp.ops.graph import Algebra
from hmlp.ops.standins import plain
from hmlp.ops.trace import arity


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
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "acc_dtype": acc_dtype}
    return _run(trans_a, trans_b, A, B, out, ops, dtype, accumulate, strassen)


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
) -> Any:
    """Compute `gkrm` by its definition, one Python call for each term: for checking small cases.

    It takes the same arguments, on the host only.

    Examples
    --------
    >>> from hmlp import gkrm_ref, opN
    >>> gkrm_ref(opN, opN, [[1, 5]], [[7, 0], [2, 1]], opreduce=max)
    array([17])
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "acc_dtype": acc_dtype}
    ops["opreduce"], ops["init_c"] = opreduce, init_c
    return _run(trans_a, trans_b, A, B, out, ops, dtype, False, False)


def _run(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    out: Any,
    ops: dict[str, Any],
    dtype: Any,
    accumulate: bool,
    strassen: bool,
) -> Any:
    reduces, listed = "opreduce" in ops, is_list_batch(A, B)
    if listed:
        products = check_list(trans_a, trans_b, A, B, out, reduces=reduces, device=False)
    else:
        products = [check_product(trans_a, trans_b, A, B, out, reduces=reduces, device=False)]
    trace = gkrm_algebra if reduces else gkmm_algebra
    algebras = [check_types(each, trace, ops | {"types_only": True}, dtype, accumulate) for each in products]
    if strassen:
        for algebra in algebras:
            term_dtype(algebra.fold)

    with np.errstate(all="ignore"):
        # Everything is read before anything is written, since `out` may overlap it.
        results = [_loops(each, algebras[q], ops, accumulate, q) for q, each in enumerate(products)]
    for product, arrays in zip(products, results, strict=True):
        for target, array in zip(product.outs or (), arrays, strict=False):
            target[...] = array
    finished = [returned(each, results[q], algebras[q].is_tuple) for q, each in enumerate(products)]
    return finished if listed else finished[0]


def _loops(
    product: Product, algebra: Algebra, ops: dict[str, Any], accumulate: bool, first_batch: int
) -> tuple[np.ndarray, ...]:
    results = tuple(allocate(product.shape, dtype) for dtype in algebra.dtypes)
    op1, op2 = plain(ops["op1"]), _with_indices(ops["op2"], "op2", 2)
    opkernel = _with_indices((lambda v: v) if ops["opkernel"] is None else ops["opkernel"], "opkernel", 1)
    acc = _acc_dtypes(ops["acc_dtype"])
    a, b = _elements(product.a, product.conjugate_a, acc), _elements(product.b, product.conjugate_b, acc)
    (*batch_shape, m, k), n = a.shape, b.shape[-2]
    v_dtypes = [member.dtype for member in algebra.fold.init]
    starts = [out.reshape(*batch_shape, m, n) for out in product.outs or ()] if accumulate else None

    def term(member: tuple[int, ...], i: int, j: int, p: int) -> Any:
        value = op2(a[(*member, i, p)], b[(*member, j, p)], p)
        casts = acc * len(_members(value)) if len(acc) == 1 else acc
        return _cast(value, casts) if len(casts) == len(_members(value)) else value

    def element(member: tuple[int, ...], i: int, j: int, batch: int) -> Any:
        first = algebra.fold.init if starts is None else tuple(start[(*member, i, j)] for start in starts)
        v = _cast(first if v_is_tuple else first[0], v_dtypes)
        for p in range(k):
            v = _cast(op1(v, term(member, i, j, p)), v_dtypes)
        return opkernel(v, i, j, batch)

    v_is_tuple = _state_is_tuple(product, algebra, ops, accumulate)
    values = []
    for batch, member in enumerate(np.ndindex(*batch_shape), first_batch):
        rows = [[element(member, i, j, batch) for j in range(n)] for i in range(m)]
        if algebra.reduce is None:
            values += [value for row in rows for value in row]
            continue
        opreduce, first = plain(ops["opreduce"]), algebra.reduce.init
        for row in [[value for (value,) in rows]] if product.folds_rows else rows:
            c = first if algebra.is_tuple else first[0]
            for value in row:
                c = _cast(opreduce(c, value), [x.dtype for x in first])
            values.append(c)

    for position, value in enumerate(values):
        for result, scalar in zip(results, _members(_cast(value, algebra.dtypes)), strict=True):
            result.flat[position] = scalar
    return results


def _state_is_tuple(product: Product, algebra: Algebra, ops: dict[str, Any], accumulate: bool) -> bool:
    """Whether v is a tuple. The algebra does not tell a scalar from a tuple of one."""
    if len(algebra.fold.init) > 1 or accumulate or ops["init_v"] is not None:
        return len(algebra.fold.init) > 1 or isinstance(product.out if accumulate else ops["init_v"], tuple)
    bare = {name: ops[name] for name in ("op1", "op2", "acc_dtype")}
    return gkmm_algebra(native(product.a.dtype), native(product.b.dtype), types_only=True, **bare).is_tuple


def _with_indices(op: Any, name: str, fewest: int) -> Callable[..., Any]:
    """The op as a function that is offered every index, and passes on those that the op asks for."""
    count, function = max(arity(op, name), fewest), plain(op)
    return lambda *arguments: function(*arguments[:count])


def _computed(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.type is np.float16 else native(dtype)


def _acc_dtypes(acc_dtype: Any) -> list[np.dtype]:
    """None, one for all members, or one for each."""
    if acc_dtype is None:
        return []
    dtypes = [np.dtype(each) for each in (acc_dtype if isinstance(acc_dtype, tuple | list) else [acc_dtype])]
    return dtypes[:1] if len(set(dtypes)) == 1 else dtypes


def _elements(operand: np.ndarray, conjugate: bool, acc: list[np.dtype]) -> np.ndarray:
    widens = len(acc) == 1 and np.can_cast(operand.dtype, acc[0])
    return (operand.conj() if conjugate else operand).astype(_computed(acc[0] if widens else operand.dtype))


def _members(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _cast(value: Any, dtypes: Sequence[np.dtype]) -> Any:
    members = tuple(
        x if type(x) is dtype.type else np.asarray(x).astype(dtype)[()]
        for x, dtype in zip(_members(value), map(_computed, dtypes), strict=True)
    )
    return members if isinstance(value, tuple) else members[0]
