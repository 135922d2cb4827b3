"""Checks the arguments of a product. The fast functions and the references share this and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array, as_array, native, same_device
from hmlp.gate.outputs import check_disjoint, check_out
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from hmlp.ops.graph import Algebra

opN: Final = "N"
opT: Final = "T"
opC: Final = "C"


class Product(NamedTuple):
    """One checked product, or one stack of them. Everything here is a view of what the caller gave."""

    a: Array  # op(A), not yet conjugated, as (..., m, k).
    b: Array  # op(B) transposed, not yet conjugated, as (..., n, k), with the batch axes of `a`.
    conjugate_a: bool
    conjugate_b: bool
    shape: tuple[int, ...]  # Of the result, as the caller sees it.
    # For gkrm with a 1-D B: the last axis of the matrix product, and so the fold, runs along i.
    folds_rows: bool
    out: Any  # As given: None, an array or a tuple of arrays.
    outs: tuple[Array, ...] | None  # The same, checked but for the dtypes.


class Named(NamedTuple):
    """An operand, and what errors call it."""

    array: Any
    name: str


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or hasattr(x, "__cuda_array_interface__")


def _is_list_of_matrices(x: Any, is_array: Callable[[Any], bool]) -> bool:
    return isinstance(x, list) and all(is_array(member) and member.ndim == 2 for member in x)


def is_list_batch(A: Any, B: Any, out: Any, is_array: Callable[[Any], bool] = _is_array) -> bool:
    """Whether the operands give a list: they are two lists of matrices, or one such list that is not a stack.

    Beside an array, a list of ndarrays of one shape is the stack that NumPy reads it as, unless `out` is a list.
    """
    if not (isinstance(A, list) or isinstance(B, list)):
        return False
    lists = [x for x in (A, B) if _is_list_of_matrices(x, is_array)]
    if len(lists) != 1:
        return bool(lists)
    members, other = (A, B) if lists[0] is A else (B, A)
    if not members:  # It is also a vector of length 0, which only an empty operand can go with.
        return len(shape := getattr(other, "shape", ())) == 2 and 0 not in shape
    is_stack = all(isinstance(x, np.ndarray) and x.shape == members[0].shape for x in members)
    return not is_stack or isinstance(out, list)


def list_members(
    A: Any, B: Any, gate: Callable[[Any, str], Any], is_array: Callable[[Any], bool] = _is_array
) -> list[tuple[Named, Named]]:
    """The gated operands of each product of a list batch. One that is not a list goes with every member."""
    lengths = [len(x) for x in (A, B) if _is_list_of_matrices(x, is_array)]
    if lengths[0] != lengths[-1]:
        raise ValueError(f"the lists A and B must have one length, but have {len(A)} and {len(B)} members")

    def members(x: Any, name: str) -> list[Named]:
        if _is_list_of_matrices(x, is_array):
            return [Named(gate(member, f"{name}[{q}]"), f"{name}[{q}]") for q, member in enumerate(x)]
        if (x := gate(x, name)).ndim != 2:
            raise ValueError(f"{name} has shape {x.shape}, but a ragged list goes with a list or with one 2-D array")
        return [Named(x, name)] * lengths[0]

    return list(zip(members(A, "A"), members(B, "B"), strict=True))


def check_product(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    out: Any,
    *,
    reduces: bool,
    device: bool,
    names: tuple[str, str, str] = ("A", "B", "out"),
) -> Product:
    """`reduces` drops the result's last axis."""
    a_name, b_name, out_name = names
    trans_a, trans_b = _flag(trans_a, "trans_a"), _flag(trans_b, "trans_b")
    A, B = as_array(A, a_name, device=device), as_array(B, b_name, device=device)
    a, b = _matrices(A, trans_a != opN, a_name), _matrices(B, trans_b == opN, b_name)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            "the inner sizes differ: "
            f"{a_name} of shape {A.shape} with trans_a={trans_a!r} has k = {a.shape[-1]}, "
            f"but {b_name} of shape {B.shape} with trans_b={trans_b!r} has k = {b.shape[-1]}"
        )
    shape = a.shape[:-2]
    if shape != b.shape[:-2]:
        try:
            shape = np.broadcast_shapes(shape, b.shape[:-2])
        except ValueError:
            raise ValueError(
                f"the batch axes of A, {a.shape[:-2]}, and of B, {b.shape[:-2]}, do not broadcast"
            ) from None
        a, b = np.broadcast_to(a, shape + a.shape[-2:]), np.broadcast_to(b, shape + b.shape[-2:])
    if A.ndim > 1:
        shape += (a.shape[-2],)
    if B.ndim > 1:
        shape += (b.shape[-2],)
    if reduces:
        shape = shape[:-1]

    outs = None
    if out is not None:
        members = out if isinstance(out, tuple) else (out,)
        if not members:
            raise ValueError(f"{out_name} is an empty tuple; it needs an array for each member of the result")
        outs = tuple(check_out(member, shape, None, name=out_name) for member in members)
        for member in outs:
            if type(member) is not np.ndarray or type(a) is not np.ndarray:
                same_device(A=a, out=as_array(member, out_name, device=device))
        if len(outs) > 1:
            check_disjoint(outs)
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        same_device(A=a, B=b)
    conjugate_a, conjugate_b = trans_a == opC and a.dtype.kind == "c", trans_b == opC and b.dtype.kind == "c"
    return Product(a, b, conjugate_a, conjugate_b, shape, reduces and B.ndim == 1, out, outs)


def check_products(
    trans_a: str, trans_b: str, A: Any, B: Any, out: Any, *, reduces: bool, device: bool
) -> list[Product]:
    """One product for each member of a list batch, or else just one."""
    if not is_list_batch(A, B, out):
        return [check_product(trans_a, trans_b, A, B, out, reduces=reduces, device=device)]
    trans_a, trans_b = _flag(trans_a, "trans_a"), _flag(trans_b, "trans_b")
    pairs = list_members(A, B, partial(as_array, device=device))
    if out is not None and (not isinstance(out, list) or any(member is None for member in out)):
        raise TypeError("out must be a list of arrays, because the operands give a list")
    if out is not None and len(out) != len(pairs):
        raise ValueError(f"out has {len(out)} members, but A and B have {len(pairs)}")
    check = partial(check_product, trans_a, trans_b, reduces=reduces, device=device)
    products = [
        check(a.array, b.array, member, names=(a.name, b.name, f"out[{q}]"))
        for q, ((a, b), member) in enumerate(zip(pairs, out or [None] * len(pairs), strict=True))
    ]
    check_disjoint(member for product in products for member in product.outs or ())
    return products


def check_types(product: Product, ops: dict[str, Any], accumulate: bool) -> Algebra:
    """The algebra whose results fit `out`. Without `dtype`, they may be cast to it as by a NumPy ufunc.

    `ops` has the keywords of `gkmm_algebra` or of `gkrm_algebra`.
    """
    trace = gkrm_algebra if "opreduce" in ops else gkmm_algebra
    a, b = native(product.a.dtype), native(product.b.dtype)
    if accumulate:
        if product.outs is None:
            raise ValueError("accumulate=True needs out, whose values take the place of init_v")
        ops = ops | {"start_dtypes": tuple(native(out.dtype) for out in product.outs)}
    algebra = trace(a, b, **ops)
    cast = cast_for_out(product, algebra, ops["dtype"])
    return algebra if cast is None else trace(a, b, **ops | {"dtype": cast})


def cast_for_out(product: Product, algebra: Algebra, dtype: Any = None) -> Any:
    """The `dtype` argument that would make the algebra's results fit `out`; None if they already do."""
    if product.outs is None:
        return None
    wanted = tuple(native(out.dtype) for out in product.outs)
    if isinstance(product.out, tuple) != algebra.is_tuple or len(wanted) != len(algebra.dtypes):
        expected = f"a tuple of {len(algebra.dtypes)} arrays" if algebra.is_tuple else "one array"
        raise ValueError(f"out must be {expected}, as the result is")
    if algebra.dtypes == wanted:
        return None
    for result, target in zip(algebra.dtypes, wanted, strict=True):
        if dtype is not None and result != target:
            raise TypeError(f"out has dtype {target}, but dtype is {result}")
        if not np.can_cast(result, target, "same_kind"):
            raise TypeError(f"out has dtype {target}, which is of another kind than the {result} result")
    return wanted if algebra.is_tuple else wanted[0]


def returned(product: Product, results: tuple[Array, ...], is_tuple: bool) -> Any:
    """What the caller gets: its own `out`, or else the arrays, or scalars where they have no axes."""
    if product.out is not None:
        return product.out
    if not product.shape:
        results = tuple(result[()] for result in results)
    return results if is_tuple else results[0]


def _flag(trans: Any, name: str) -> str:
    if isinstance(trans, str) and (flag := trans.upper()) in (opN, opT, opC):
        return flag
    shown = repr(trans) if np.isscalar(trans) or trans is None else f"a {type(trans).__name__}"
    raise ValueError(f"{name} must be opN, opT or opC (or 'N', 'T' or 'C'), not {shown}")


def _matrices(array: Array, transposed: bool, name: str) -> Array:
    if array.ndim > 1:
        return array.swapaxes(-1, -2) if transposed else array
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, but is a scalar")
    return array[None]
