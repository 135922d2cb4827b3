"""Cheaper steps for folds by a minimum or maximum that propagates NaN.

NumPy's minimum takes three instructions and Python's takes one. They agree wherever the term is not NaN,
which the packer can tell from the operands' elements alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Algebra, Graph, Op, Shortcut
from hmlp.ops.limits import CACHED_TRACES

Function = Callable[..., Any]

_CHEAP_FOLDS: dict[str, Function] = {"minimum": min, "maximum": max}
# By the ufuncs of op1 and op2: the cheap op2, and the elements from which a term might become NaN.
_CHEAP_TERMS: dict[tuple[str, str], tuple[Function, Function]] = {
    ("minimum", "add"): (operator.add, lambda x: not x > -np.inf),
    ("maximum", "add"): (operator.add, lambda x: not x < np.inf),
    ("maximum", "multiply"): (operator.mul, lambda x: not abs(x) < np.inf),
    ("minimum", "maximum"): (lambda a, b: a if a > b else b, lambda x: x != x),
    ("maximum", "minimum"): (lambda a, b: a if a < b else b, lambda x: x != x),
}


def with_shortcut(algebra: Algebra) -> tuple[Algebra, Shortcut | None]:
    """The algebra to run, and its shortcut if it has one."""
    fold = algebra.fold
    steps = _steps(fold.combine, fold.term) if fold.known in ("min", "max") else None
    if steps is None:
        return algebra, None
    return algebra._replace(fold=fold._replace(step=steps[0])), steps[1]


def cheap_terms(op1: str, op2: str, dtype: np.dtype) -> tuple[Function, Op]:
    """For the ufuncs of these names on floats: the cheap op2, and the hazard without which no term is NaN."""
    term, hazard = _CHEAP_TERMS[op1, op2]
    return term, prepare_op(hazard, (dtype,))


def _sole_ufunc(graph: Graph) -> str:
    """The name of the ufunc, if the graph only applies one to two float inputs. Otherwise ""."""
    *inputs, last = graph.nodes
    is_plain = [node.op for node in inputs] == ["input", "input"] and graph.results == (2,) and not graph.faults
    return last.op if is_plain and last.dtype.kind == "f" else ""


@lru_cache(CACHED_TRACES)
def _steps(combine: Graph, term: Graph) -> tuple[Op, Shortcut] | None:
    op1, op2, dtype = _sole_ufunc(combine), _sole_ufunc(term), term.dtypes[0]
    if (op1, op2) not in _CHEAP_TERMS:
        return None
    cheap_op2, hazard = cheap_terms(op1, op2, dtype)
    exact_op1, exact_op2 = getattr(np, op1), getattr(np, op2)

    def step(op1: Function, op2: Function) -> Op:
        in_order = op2 if list(term.inputs) == ["a", "b"] else lambda a, b: op2(b, a)
        return gkmm_algebra(dtype, dtype, op1=op1, op2=in_order, init_v=dtype.type(0)).fold.step

    # With the term first, both steps keep v when 0.0 ties with -0.0, so no bit depends on which one ran.
    return step(lambda v, t: exact_op1(t, v), exact_op2), Shortcut(step(_CHEAP_FOLDS[op1], cheap_op2), hazard)
