"""Cheaper steps for folds by a minimum or maximum that propagates NaN.

NumPy's minimum takes three instructions and Python's takes one. They agree wherever the term is not NaN,
which the packer can tell from the operands' elements alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hmlp.gkmx.problem import Shortcut
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Algebra, Op

Function = Callable[..., Any]

# (op1, op2): the cheap op1, the cheap op2, and the elements from which a term might become NaN.
_CHEAP: dict[tuple[Function, Function], tuple[Function, Function, Function]] = {
    (np.minimum, operator.add): (min, operator.add, lambda x: not x > -np.inf),
    (np.maximum, operator.add): (max, operator.add, lambda x: not x < np.inf),
    (np.minimum, np.add): (min, operator.add, lambda x: not x > -np.inf),
    (np.maximum, np.add): (max, operator.add, lambda x: not x < np.inf),
    (np.maximum, operator.mul): (max, operator.mul, lambda x: not abs(x) < np.inf),
    (np.maximum, np.multiply): (max, operator.mul, lambda x: not abs(x) < np.inf),
    (np.minimum, np.maximum): (min, lambda a, b: a if a > b else b, lambda x: x != x),
    (np.maximum, np.minimum): (max, lambda a, b: a if a < b else b, lambda x: x != x),
}


def with_shortcut(algebra: Algebra, op1: Function, op2: Function) -> tuple[Algebra, Shortcut | None]:
    """The algebra to run for these ops, and its shortcut if it has one."""
    if op1 is not np.minimum and op1 is not np.maximum or not any(op2 is known for _, known in _CHEAP):
        return algebra, None
    dtype, *others = set(algebra.fold.step.graph.inputs.values())
    if others or dtype.kind != "f" or (op1, op2) not in _CHEAP:
        return algebra, None
    step, shortcut = _steps(op1, op2, dtype)
    return algebra._replace(fold=algebra.fold._replace(step=step)), shortcut


def cheap_terms(op1: Function, op2: Function, dtype: np.dtype) -> tuple[Function, Op]:
    """The cheap op2 for floats, and the `Shortcut.hazard` without which no term is NaN."""
    _, term, hazard = _CHEAP[op1, op2]
    return term, prepare_op(hazard, (dtype,))


@cache
def _steps(op1: Function, op2: Function, dtype: np.dtype) -> tuple[Op, Shortcut]:
    term, hazard = cheap_terms(op1, op2, dtype)
    # In this order, both steps keep v when 0.0 ties with -0.0, so no bit depends on which one ran.
    exact, cheap = (
        gkmm_algebra(dtype, dtype, op1=fold, op2=each, init_v=dtype.type(0)).fold.step
        for fold, each in ((lambda v, t: op1(t, v), op2), (_CHEAP[op1, op2][0], term))
    )
    return exact, Shortcut(cheap, hazard)
