"""One level of Strassen's method: seven half-sized products in the place of eight.

The packer forms each product's operand sums, and its epilogue adds it to one or two quadrants of the
output, so no sum and no product is ever stored. What that leaves out (an odd last row or column, the last
terms of every fold, `opkernel`) is done by classical problems that start from the quadrants.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hmlp.gate.arrays import native
from hmlp.gate.outputs import allocate
from hmlp.gkmx.progress import tracking
from hmlp.gkmx.settings import Blocking, current
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Fold, Node
from hmlp.ops.rewrite import reindexed, unfinished
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run, unaliased

Terms = dict[int, int]  # From a quadrant, as its row and its column in two digits, to its sign.

# Each row says: these quadrants of C gain (the sum of these of A) times (the sum of these of B).
_PRODUCTS: tuple[tuple[Terms, Terms, Terms], ...] = (
    ({11: +1, 22: +1}, {11: +1, 22: +1}, {11: +1, 22: +1}),
    ({21: +1, 22: -1}, {21: +1, 22: +1}, {11: +1}),
    ({12: +1, 22: +1}, {11: +1}, {12: +1, 22: -1}),
    ({11: +1, 21: +1}, {22: +1}, {21: +1, 11: -1}),
    ({11: -1, 12: +1}, {11: +1, 12: +1}, {22: +1}),
    ({22: +1}, {21: +1, 11: -1}, {11: +1, 12: +1}),
    ({11: +1}, {12: +1, 22: -1}, {21: +1, 22: +1}),
)

_LAST_TERMS = 32  # The last pass is bound by memory, so about this many terms ride on it for nothing.
_PANEL_BYTES = 1 << 26  # Of accumulators, where the output has another dtype and cannot hold them.


def by_strassen(problem: Problem) -> None:
    """As `run`, for a `Store` of an add/mul product whose operands are at most conjugated."""
    dtype = term_dtype(problem.algebra.fold)
    a, b = problem.a.arrays[0], problem.b.arrays[0]
    (m, k), n = a.shape[-2:], b.shape[-2]
    depth = (k - min(_LAST_TERMS, (current().blocking or Blocking()).kc or k)) // 2 * 2
    if min(m, n, depth) < 2 or a.size == 0 or not isinstance(a, np.ndarray):
        return run(problem)

    problem = unaliased(problem)
    assert isinstance(problem.sink, Store)
    outs, total_dtype = problem.sink.out, problem.algebra.fold.init[0].dtype
    members = math.prod(a.shape[:-2])
    with tracking(members * (m * n * k - (m // 2) * (n // 2) * (depth // 2))):
        if native(outs[0].dtype) == total_dtype:
            return _multiply(problem, outs[0].view(total_dtype), dtype, depth)
        rows = min(m, max(1, _PANEL_BYTES // (2 * members * n * total_dtype.itemsize)) * 2)
        panel = allocate((*a.shape[:-2], rows, n), total_dtype)
        for top in range(0, m, rows):
            part = _part(problem, slice(top, top + rows), slice(None), slice(None))
            finish = reindexed(problem.algebra.finish, {"i": top})
            part = part._replace(algebra=problem.algebra._replace(finish=finish))
            _multiply(part, panel[..., : m - top, :], dtype, depth)


def term_dtype(fold: Fold) -> np.dtype:
    """The dtype in which to sum and multiply. Refuses a fold that is not a sum of a * b in floating point."""
    term, total = fold.term, fold.init[0].dtype
    if fold.known == "add" and term and len(term.results) == 1 and total.kind in "fc" and not term.faults:

        def uncast(position: int) -> Node:
            node = term.nodes[position]
            return term.nodes[node.args[0]] if node.op == "cast" and node.dtype.kind in "fc" else node

        product, operands = uncast(term.results[0]), term.inputs.values()
        if product.op == "multiply" and {uncast(arg).attr for arg in product.args} == {"a", "b"}:
            if product.dtype.kind in "fc" and all(np.can_cast(operand, product.dtype) for operand in operands):
                return np.result_type(*operands, total)
    raise ValueError(
        "strassen=True needs op1=add and op2=mul on floating-point or complex numbers, because it subtracts "
        "and regroups; leave it out for other ops and dtypes"
    )


def _multiply(problem: Problem, totals: np.ndarray, dtype: np.dtype, depth: int) -> None:
    """Runs `problem`, with the first `depth` terms by Strassen's method and the accumulators in `totals`."""
    m, n = totals.shape[-2:]
    if problem.start is not None:
        start = problem.start[0]
    else:
        # Contiguous along both axes, so that the epilogue reads it in vectors whichever way they lie.
        line = np.full(m + n - 1, problem.algebra.fold.init[0])
        start = np.broadcast_to(np.lib.stride_tricks.sliding_window_view(line, n), totals.shape)
    raw = Problem(unfinished(problem.algebra), problem.a, problem.b, Store((totals,)), (start,))

    even_m, even_n, head = m - m % 2, n - n % 2, slice(depth)
    _seven_products(_part(raw, slice(even_m), slice(even_n), head), dtype)
    run(_part(raw, slice(even_m, m), slice(n), head))
    run(_part(raw, slice(even_m), slice(even_n, n), head))
    run(_part(problem._replace(start=(totals,)), slice(m), slice(n), slice(depth, None)))


def _part(problem: Problem, rows: slice, columns: slice, terms: slice) -> Problem:
    assert isinstance(problem.sink, Store)
    return problem._replace(
        a=problem.a._replace(arrays=(problem.a.arrays[0][..., rows, terms],)),
        b=problem.b._replace(arrays=(problem.b.arrays[0][..., columns, terms],)),
        sink=Store(tuple(out[..., rows, columns] for out in problem.sink.out)),
        start=problem.start and (problem.start[0][..., rows, columns],),
    )


def _seven_products(problem: Problem, dtype: np.dtype) -> None:
    assert isinstance(problem.sink, Store) and problem.start is not None
    a, b = _quadrants(problem.a.arrays[0]), _quadrants(problem.b.arrays[0].mT)
    totals, latest = _quadrants(problem.sink.out[0]), _quadrants(problem.start[0])
    for in_c, in_a, in_b in _PRODUCTS:
        left = _sum([a[q] for q in in_a], in_a, dtype, conjugate=problem.a.prepare is not None)
        right = _sum([b[q].mT for q in in_b], in_b, dtype, conjugate=problem.b.prepare is not None)
        _add_product(left, right, dtype, [(totals[q], latest[q], sign) for q, sign in in_c.items()])
        latest |= {q: totals[q] for q in in_c}


def _quadrants(array: np.ndarray) -> dict[int, np.ndarray]:
    rows, columns = (size // 2 for size in array.shape[-2:])
    top, bottom = array[..., :rows, :], array[..., rows:, :]
    return {11: top[..., :columns], 12: top[..., columns:], 21: bottom[..., :columns], 22: bottom[..., columns:]}


def _sum(arrays: list[np.ndarray], terms: Terms, dtype: np.dtype, *, conjugate: bool) -> Operand:
    """One quadrant, or the sum or difference of two."""
    convert, subtract = dtype.type, -1 in terms.values()
    if len(arrays) == 1 and arrays[0].dtype == dtype and not conjugate:
        return Operand(tuple(arrays))
    is_pair = len(arrays) == 2

    def element(x: Any) -> Any:
        if is_pair:
            x = convert(x[0]) - convert(x[1]) if subtract else convert(x[0]) + convert(x[1])
        return np.conjugate(convert(x)) if conjugate else convert(x)

    return Operand(tuple(arrays), prepare_op(element, tuple(native(array.dtype) for array in arrays)))


def _add_product(
    left: Operand, right: Operand, dtype: np.dtype, updates: list[tuple[np.ndarray, np.ndarray, int]]
) -> None:
    """out = old + sign * product, for each (out, old, sign) of `updates`."""
    outs = tuple(out for out, _, _ in updates)
    addends = tuple((old, float(sign)) for _, old, sign in updates)
    stack, convert = outs[0].shape[:-2], outs[0].dtype.type
    axes = tuple((np.int64(math.prod(stack[axis + 1 :])), np.int64(size)) for axis, size in enumerate(stack))

    def finish(v: Any, i: Any, j: Any, batch: Any) -> Any:
        index = (*[batch // step % size for step, size in axes], i, j)
        return tuple([convert(old[index]) + sign * v for old, sign in addends])

    algebra = gkmm_algebra(dtype, dtype, opkernel=finish, acc_dtype=outs[0].dtype)
    run(Problem(algebra, left, right, Store(outs, is_reread=True)))
