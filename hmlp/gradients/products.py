"""`gkmm`, `gkrm` and `matmul` on tensors. The rows of op(A) and the columns of op(B) are the two sets of points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any

import numpy as np

from hmlp.gradients import folds, reductions
from hmlp.gradients.calls import Call, Derivative, Layout, Library
from hmlp.gradients.domains import Place
from hmlp.gradients.drafts import Arrays, Draft, Variable, bound, drafting
from hmlp.gradients.log_products import of_log_product
from hmlp.gradients.stages import Helper, Loss, Score
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from hmlp.ops.graph import Algebra, Op
from hmlp.ops.kinds import INT64
from hmlp.ops.rewrite import mirrored, reindexed, transposed
from hmlp.ops.shortcuts import with_shortcut
from hmlp.products.arguments import check_product, is_list_batch, list_members, opN, opT
from hmlp.products.evaluate import Recipe, evaluate
from hmlp.products.strassen import by_strassen
from hmlp.semirings import named


def gkmm(
    library: Library,
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    dtype: Any = None,
    acc_dtype: Any = None,
    strassen: bool = False,
) -> Any:
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    return _for_each(
        library, trans_a, trans_b, A, B, lambda call, product: _general(call, product, ops, None, strassen)
    )


def gkrm(
    library: Library,
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    opreduce: Callable[..., Any] = add,
    init_c: Any = None,
    dtype: Any = None,
    acc_dtype: Any = None,
    mask: Callable[..., Any] | None = None,
) -> Any:
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "dtype": dtype, "acc_dtype": acc_dtype}
    ops |= {"opreduce": opreduce, "init_c": init_c}
    return _for_each(library, trans_a, trans_b, A, B, lambda call, product: _general(call, product, ops, mask), True)


def matmul(library: Library, A: Any, B: Any, semiring: str = "plus_times", *, return_arg: bool = False) -> Any:
    return _for_each(library, opN, opN, A, B, lambda call, product: _named(call, product, semiring, return_arg))


class _Product:
    """One product, or one stack. `number` is its place in a list."""

    def __init__(self, call: Call, flags: tuple[str, str], A: Any, B: Any, reduces: bool, number: int = 0) -> None:
        A, B = call.library.together([call.tensor(A, "A"), call.tensor(B, "B")])
        phantoms = [call.described(x).phantom() for x in (A, B)]
        checked = check_product(*flags, phantoms[0], phantoms[1], None, reduces=reduces, device=False)
        a = _as_points(A, flags[0].upper() != opN, checked.conjugate_a)
        b = _as_points(B, flags[1].upper() == opN, checked.conjugate_b)
        self.shape, self.is_swapped, self.number = checked.shape, checked.folds_rows, number
        self.dtypes = checked.a.dtype, checked.b.dtype
        self.layout = Layout(call, b, a) if self.is_swapped else Layout(call, a, b)

    def operands(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """To be multiplied as they are."""
        a, b = self.layout.points(arrays)
        return a, b.swapaxes(-1, -2)

    def given(self, results: Sequence[Any], is_tuple: bool) -> Any:
        shaped = tuple([x if tuple(x.shape) == self.shape else x.reshape(self.shape) for x in results])
        return shaped if is_tuple else shaped[0]


def _as_points(x: Any, is_transposed: bool, is_conjugated: bool) -> Any:
    x = x.conj() if is_conjugated else x
    return x[None] if x.ndim == 1 else x.swapaxes(-1, -2) if is_transposed else x


def _for_each(
    library: Library,
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    solve: Callable[[Call, _Product], Any],
    reduces: bool = False,
) -> Any:
    is_array = lambda x: isinstance(x, np.ndarray) or library.is_tensor(x)
    gate = lambda x, name: x if is_array(x) else Call(library).array(x, name)
    is_list = is_list_batch(A, B, None, is_array)
    members = [(a.array, b.array) for a, b in list_members(A, B, gate, is_array)] if is_list else [(A, B)]
    results = []
    for number, (a, b) in enumerate(members):
        call = Call(library)
        results.append(solve(call, _Product(call, (trans_a, trans_b), a, b, reduces, number)))
    return results if is_list else results[0]


def _general(call: Call, product: _Product, ops: dict[str, Any], mask: Any, strassen: bool = False) -> Any:
    layout, reduces = product.layout, "opreduce" in ops
    keywords = {name: call.traceable(x) if name.startswith("op") else call.constant(x, name) for name, x in ops.items()}
    keywords |= {name: call.library.numpy_dtype(keywords[name]) for name in ("dtype", "acc_dtype")}

    def adapted(op: Op) -> Op:
        return reindexed(op, {"batch": product.number}) if product.number else op

    algebra = folds.as_inputs(call, (gkrm_algebra if reduces else gkmm_algebra)(*product.dtypes, **keywords))
    algebra, mask = folds.with_ops(algebra, adapted), call.mask(mask)
    mask = mask and adapted(mask)
    if product.is_swapped:
        algebra, mask = transposed(algebra), mask and mirrored(mask)
    outputs = [call.output([layout.batch.rows] if reduces else layout.matrix_shape, x) for x in algebra.dtypes]

    def compute(arrays: Arrays) -> Sequence[np.ndarray]:
        recipe = Recipe(*with_shortcut(folds.with_ops(algebra, lambda op: bound(op, arrays))))
        out = None if reduces or algebra.is_tuple else layout.out(arrays, outputs[0], algebra.dtypes[0])
        checked = check_product(opN, opT, *layout.points(arrays), out, reduces=reduces, device=True)
        result = evaluate(
            checked, recipe._replace(mask=mask and bound(mask, arrays)), by_strassen if strassen else None
        )
        return result if algebra.is_tuple else [result]

    def differentiate(cotangents: Sequence[Any], _: Any) -> Derivative:
        op = folds.function_of(algebra, layout.x.point("row"), layout.y.point("column"))
        function, pairs = lambda d, place: layout.members(d, op, place), layout.pairs(mask, are_points=False)
        if not reduces:
            return reductions.of_matrix(layout, pairs, function, cotangents)
        return _of_reduction(algebra, pairs, function, outputs, cotangents)

    kept = (0,) if algebra.reduce and algebra.reduce.known == "logaddexp" else ()
    return product.given(call.results(outputs, compute, differentiate, kept), algebra.is_tuple)


def _of_reduction(
    algebra: Algebra, pairs: Any, function: reductions.Function, outputs: Sequence[Variable], cotangents: Sequence[Any]
) -> Derivative:
    fold = algebra.reduce
    assert fold is not None

    def terms(d: Draft, place: Place) -> list[Any]:
        return folds.terms_of(d, fold, "c", {f"x{n}": x for n, x in enumerate(function(d, place))})

    def unless_beaten(d: Draft, place: Place) -> list[Any]:
        """The initial value takes the place of a term that does not beat it."""
        wins = folds.beats(d, fold, values := terms(d, place))
        return [np.where(wins, x, d.number(start, x.dtype)) for x, start in zip(values, fold.init, strict=True)]

    if fold.known == "add":
        return reductions.of_sum(pairs, terms, cotangents)
    if fold.known in ("min", "max"):
        return reductions.of_extreme(pairs, unless_beaten, cotangents, fold.known)
    if fold.known == "mul":
        return reductions.of_product(pairs, terms, cotangents[0], float(fold.init[0].real))
    if fold.known != "logaddexp":  # Logic has no derivative.
        return Derivative()
    score = lambda d, place: Score(function(d, place)[0].astype(fold.init[0].dtype))
    return reductions.of_logsumexp(pairs, score, cotangents[0], outputs[0], float(fold.init[0]))


def _named(call: Call, product: _Product, semiring: str, return_arg: bool) -> Any:
    layout = product.layout
    empty = named.matmul(layout.x.none(), layout.y.none().T, semiring, return_arg=return_arg)
    outputs = [call.output(layout.matrix_shape, x.dtype) for x in (empty if return_arg else [empty])]

    def compute(arrays: Arrays) -> Sequence[np.ndarray]:
        out = None if return_arg else layout.out(arrays, outputs[0], empty.dtype)
        result = named.matmul(*product.operands(arrays), semiring, out=out, return_arg=return_arg)
        return result if return_arg else [result]

    def elements(d: Draft, place: Place, p: Any) -> tuple[Any, Any]:
        a, b = (
            d.load(layout.x.flat, layout.line_of_x(d, place), p),
            d.load(layout.y.flat, layout.line_of_y(d, place), p),
        )
        return a.astype(outputs[0].computed), b.astype(outputs[0].computed)

    def of_all_terms(cotangent: Variable, d: Draft, place: Place) -> Any:
        a, b = elements(d, place, *d.indices([layout.x.width]))
        return d.load(cotangent, *layout.in_matrix(d, place)) * d.total(a * b)

    def differentiate(cotangents: Sequence[Any], _: Any) -> Derivative:
        pairs = layout.pairs(are_points=False)
        if semiring == "log":
            return of_log_product(layout, cotangents[0], outputs[0])
        if not named.SEMIRINGS[semiring].selects:
            return reductions.loss_of(pairs, lambda d, place: of_all_terms(cotangents[0], d, place))
        if not layout.x.width or 0 in layout.matrix_shape:
            return Derivative()
        args = outputs[1] if return_arg else Variable(layout.matrix_shape, INT64)
        find = lambda arrays: named.matmul(*product.operands(arrays), semiring, return_arg=True)[1].reshape(args.shape)
        with drafting() as d:
            row, j = divmod(d.input("i"), d.number(args.shape[1]))
            (i, batch), p = pairs.at_row(d, row), d.load(args, row, j)
            a, b = elements(d, Place(i, j, batch, row, batch * d.number(args.shape[1]) + j), np.maximum(p, 0))
            loss = np.where(p >= 0, d.load(cotangents[0], row, j) * named.SEMIRINGS[semiring].ops[1](a, b), 0)
            stages = [] if return_arg else [Helper({layout.x.flat, layout.y.flat}, args, find)]
            return Derivative([Loss(math.prod(args.shape), d.op([loss]))], stages)

    kept = (0,) if semiring == "log" else (1,) if return_arg else ()
    return product.given(call.results(outputs, compute, differentiate, kept), return_arg)
