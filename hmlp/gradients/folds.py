"""An algebra's fold over p as a function of two whole points, which is what can be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hmlp.gradients.calls import Call
from hmlp.gradients.drafts import Draft, drafting
from hmlp.ops.derivatives.rules import is_first
from hmlp.ops.graph import Algebra, Fold, Native, Op
from hmlp.ops.known import identity_of
from hmlp.ops.vectors import Point, folded, point

_UFUNCS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum", "logaddexp": "logaddexp"}
_ON_BITS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def with_ops(algebra: Algebra, change: Callable[[Op], Op]) -> Algebra:
    """With each op that may have captured something changed."""
    stepping = lambda fold: fold and fold._replace(step=change(fold.step))
    return algebra._replace(fold=stepping(algebra.fold), finish=change(algebra.finish), reduce=stepping(algebra.reduce))


def as_inputs(call: Call, algebra: Algebra) -> Algebra:
    return with_ops(algebra, call.op)


def require_derivative(algebra: Algebra) -> None:
    for op in (algebra.fold.step, algebra.finish, algebra.reduce and algebra.reduce.step):
        for value in op.values if op else ():
            if type(value) is Native:
                raise TypeError(f"a gradient needs ops that can be traced, but {value.reason}")
    for name, fold in (("op1", algebra.fold), ("opreduce", algebra.reduce)):
        is_logic = fold and fold.known in _ON_BITS and fold.step.graph.nodes[-1].op == _ON_BITS[fold.known]
        if fold and fold.known not in _UFUNCS and not is_logic:
            raise TypeError(f"a gradient needs {name} to be add, mul, min, max or logaddexp, and this {name} is not")


def terms_of(d: Draft, fold: Fold, state: str, inputs: Mapping[str, Any]) -> list[Any]:
    """A known fold's term is its step from the identity. The step calls its state `state`0.."""
    r, dtypes = d.r, fold.step.graph.dtypes
    assert fold.known is not None
    starts = [d.number(identity_of(fold.known, dtype), dtype) for dtype in dtypes]
    steps = d.include(fold.step, {**inputs, **{f"{state}{n}": x for n, x in enumerate(starts)}})

    def without_zero(step: Any, zero: int) -> Any:
        op, _, args, _ = r.nodes[step._node]
        if op not in ("add", "fma") or zero not in args:
            return step
        return reduce(np.multiply, [r.typed(arg) for arg in args if arg != zero])

    return (
        [without_zero(x, zero._node) for x, zero in zip(steps, starts, strict=True)] if fold.known == "add" else steps
    )


def beats(d: Draft, fold: Fold, values: Sequence[Any]) -> Any:
    """For a fold by min or max: whether the values take the place of its initial ones."""
    wins: Any = False
    for x, start in zip(values[::-1], fold.init[::-1], strict=True):
        start = d.number(start, x.dtype)
        wins = (x < start if fold.known == "min" else x > start) | (x != x) | ((x == start) & wins)
    return wins


def function_of(algebra: Algebra, x: Point, y: Point) -> Op:
    """With the results of the algebra's `finish`."""
    require_derivative(algebra)
    with drafting() as d:
        (p,), fold = d.indices([x.length]), algebra.fold
        terms = terms_of(d, fold, "v", {"a": point(d.r, x).element, "b": point(d.r, y).element, "p": p})
        if fold.known in ("min", "max") and len(terms) > 1:
            state = _best_tuple(d, fold, terms, p)
        else:
            state = [_from_start(d, fold, term, p, start) for term, start in zip(terms, fold.init, strict=True)]
        return d.op(d.include(algebra.finish, {f"v{n}": member for n, member in enumerate(state)}))


def _folded(known: Any, term: Any, p: Any) -> tuple[Any, str]:
    """The fold of one member from the identity, and its ufunc."""
    known = _ON_BOOLS.get(known, known) if term.dtype.kind == "b" else known
    ufunc = (_UFUNCS | _ON_BITS)[known]
    return folded(term, p._node, ufunc, identity_of(known, term.dtype).item()), ufunc


def _from_start(d: Draft, fold: Fold, term: Any, p: Any, start: np.generic) -> Any:
    total, ufunc = _folded(fold.known, term, p)
    assert fold.known is not None
    is_identity = start == identity_of(fold.known, term.dtype)
    return total if is_identity else getattr(np, ufunc)(d.number(start, term.dtype), total)


def _best_tuple(d: Draft, fold: Fold, terms: Sequence[Any], p: Any) -> list[Any]:
    """The least or the greatest tuple of terms, or the initial one."""
    assert fold.known is not None
    fits: Any = True
    for term in terms:
        best, _ = _folded(
            fold.known, np.where(fits, term, identity_of(fold.known, term.dtype)) if fits is not True else term, p
        )
        fits = (term == best) & fits
    wins = is_first(fits, p, lambda element, ufunc, start: folded(element, p._node, ufunc, start))
    best = [_folded("add", np.where(wins, term, term.dtype.type(0)), p)[0] for term in terms]
    is_new = beats(d, fold, best) & (d.length(p._node) > 0)
    return [np.where(is_new, x, d.number(start, x.dtype)) for x, start in zip(best, fold.init, strict=True)]
