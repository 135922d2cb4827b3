"""The log semiring, C[i, j] = log of the sum over p of exp(A[i, p] + B[p, j]).

Done term by term, that costs one exponential for each. With r[i] and s[j] the greatest elements of A's
row and B's column, it is also r[i] + s[j] + log of the ordinary product of exp(A - r) and exp(B - s),
whose factors are at most 1 and are computed while packing. That fails only where every term of a sum is
so small that its factors leave the dtype's range. Those entries are marked, and done term by term.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, native
from hmlp.gate.outputs import allocate
from hmlp.gkmx.chains.code import Shifting
from hmlp.gkmx.progress import tracking
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Op
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.products.evaluate import Recipe
from hmlp.run import run, unaliased
from hmlp.semirings.common import Function, Types

# Shifting takes (m + n) k exponentials in place of m n k, and about as long to set up as this many terms.
_SHIFT_WIDTH = 4
_CALL_TERMS = 1 << 18
_BAND = 64  # Rows that are searched for marks, and redone, together.
_SLICE_ELEMENTS = 1 << 26  # For one NumPy call, during which Ctrl-C is not seen.


def recipe(types: Types) -> Recipe:
    """Term by term. The state is the greatest term so far, and the sum of the others relative to it."""
    a, b, _, total, dtype = types
    result = np.result_type(a, b)
    if result.kind != "f":
        result = np.dtype(np.float64)
    lane = np.promote_types(result, np.float32) if total is None else total
    kind = lane.type

    def step(v: Any, term: Any) -> Any:
        greatest, others = v
        ratio = np.exp(-abs(0 if term == greatest else term - greatest))  # Equal infinities are 0 apart.
        return np.maximum(greatest, term), (others * ratio if term > greatest else others) + ratio

    algebra = gkmm_algebra(
        lane,
        lane,
        op1=step,
        op2=np.add,
        opkernel=lambda v: v[0] + np.log1p(v[1]),
        init_v=(kind(-np.inf), np.float64(0)),
        dtype=result if dtype is None else dtype,
    )
    cast_a, cast_b = (None if t == lane else prepare_op(lambda x: kind(x), (t,)) for t in (a, b))
    return Recipe(algebra, None, cast_a, cast_b)


def worth_shifting(a: Array, b: Array) -> bool:
    return min(a.shape[-2], b.shape[-2]) >= _SHIFT_WIDTH and a.size * b.shape[-2] >= 4 * _CALL_TERMS


def by_shifting(exact: Problem) -> None:
    exact = unaliased(exact)
    run(_shifted(exact))
    _redo_marked(exact)


def _formulas(dtype: np.dtype, depth: int) -> tuple[Function, Function]:
    """factor(x, shift), and unshift(sum of the factors' products, both shifts), which gives NaN if it is in doubt."""
    kind, info = dtype.type, np.finfo(dtype)
    # Factors are scaled to lie between `floor` and `scale`: products are normal, and 2**32 of them add up.
    floor, scale = 2.0 ** (info.minexp // 2), 2.0 ** ((info.maxexp - 32) // 2 - 1)
    # Raising a factor to `floor` adds at most floor * scale to a term: rounding error beside this sum.
    least_sum = 2 * depth * floor * scale / float(info.eps)
    lowest, unscale = math.log(floor / scale), scale**-2

    def factor(x: Any, shift: Any) -> Any:
        return np.where(x == -np.inf, kind(0), np.exp(np.maximum(x - shift, lowest)) * scale)

    def unshift(v: Any, shifts: Any) -> Any:
        value = np.log(v * unscale) + shifts
        # No finite element gives a factor of 0, so a sum of 0 has only terms of -inf.
        return value if v >= least_sum else kind(-np.inf) if v == 0 else kind(np.nan)

    return factor, unshift


def _shifted(exact: Problem) -> Problem:
    """The problem as an ordinary product, which stores NaN where it cannot vouch for an entry."""
    (a,), (b,) = exact.a.arrays, exact.b.arrays
    lane: np.dtype = exact.algebra.fold.step.graph.dtypes[0]
    kind, (factor, unshift) = lane.type, _formulas(lane, a.shape[-1])

    def factors(array: Array) -> tuple[Op, Array]:
        shift = _row_maxima(array).astype(lane).reshape(-1, array.shape[-2])
        return prepare_op(lambda x, i, p, batch: factor(kind(x), shift[batch, i]), (native(array.dtype),)), shift

    (factor_a, r), (factor_b, s) = factors(a), factors(b)

    def finish(v: Any, i: int, j: int, batch: int) -> Any:
        return unshift(v, r[batch, i] + s[batch, j])

    algebra = gkmm_algebra(lane, lane, opkernel=finish, dtype=exact.algebra.dtypes[0])
    return Problem(algebra, Operand((a,), factor_a), Operand((b,), factor_b), exact.sink)


def shifting(dtype: np.dtype, states: int) -> Shifting:
    """The same method for the products of a chain."""
    factor, unshift = _formulas(dtype, states)
    return Shifting(
        gkmm_algebra(dtype, dtype),
        prepare_op(lambda x: factor(x[0], x[1]), (dtype,) * 2),
        prepare_op(lambda x: unshift(x[0], x[1] + x[2]), (dtype,) * 3),
    )


def to_factors(slivers: np.ndarray) -> np.ndarray:
    """Replaces the elements of a chain's packed matrix by their factors, and gives each column's shift."""
    factor, _ = _formulas(slivers.dtype, slivers.shape[1])
    shifts = slivers.max(axis=1)
    with np.errstate(all="ignore"):
        for sliver, shift in zip(slivers, shifts, strict=True):
            sliver[...] = factor(sliver, shift)
    return shifts


def _redo_marked(exact: Problem) -> None:
    assert isinstance(exact.sink, Store)
    (a,), (b,), (out,) = exact.a.arrays, exact.b.arrays, exact.sink.out
    marked_rows = np.isnan(_row_maxima(out))
    members = np.argwhere(marked_rows.any(axis=-1)[None]).tolist()
    if len(members) * _CALL_TERMS > a.size * b.shape[-2]:  # Many small members: one call beats one each.
        return run(exact)
    with tracking(int(marked_rows.sum()) * math.prod(b.shape[-2:])):  # As if whole rows were marked.
        for _, *member in members:
            rows, a_rows, b_rows, result = (x[tuple(member)] for x in (marked_rows, a, b, out))
            left, right = Operand((a_rows,), exact.a.prepare), Operand((b_rows,), exact.b.prepare)
            marked = np.flatnonzero(rows)
            for first in range(0, len(marked), _BAND):
                band = marked[first : first + _BAND]
                columns = np.flatnonzero(np.isnan(result[band]).any(axis=0))
                block = allocate((len(band), len(columns)), out.dtype, like=out)
                run(Problem(exact.algebra, left.picked(band), right.picked(columns), Store((block,))))
                result[band[:, None], columns] = block


def _row_maxima(x: Array) -> Array:
    step = max(1, _SLICE_ELEMENTS * x.shape[-1] // x.size)
    return reduce(np.maximum, (x[..., first : first + step].max(axis=-1) for first in range(0, x.shape[-1], step)))
