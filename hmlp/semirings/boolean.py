"""The or_and semiring: on bytes or, where a product is large, on words that hold 32 terms each."""

from __future__ import annotations

import math
import operator
from functools import cache
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.overlap import distinct
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Algebra
from hmlp.problem.problem import Operand, Problem
from hmlp.products.evaluate import Recipe
from hmlp.run import run
from hmlp.semirings.common import Types, winner_ops

# Making words takes a few passes over the operands and some dozens of NumPy calls. That pays from here on.
_WORDS_WIDTH = 128
_WORDS_TERMS = 1 << 24


def recipe(types: Types) -> Recipe:
    """Elements become 0 or 1 while they are packed. Beside an index, they are as wide as it is."""
    a, b, index, _, dtype = types
    kind: Any = np.uint8 if index is None else index.type
    truth_a, truth_b = (prepare_op(lambda x: kind(x != 0), (operand,)) for operand in (a, b))
    if index is None:
        return Recipe(_any_common_bit(kind, dtype), None, truth_a, truth_b)
    ops = winner_ops(operator.gt, operator.and_, kind(0), index, lambda v: v != 0)
    return Recipe(gkmm_algebra(kind, kind, dtype=dtype, **ops), None, truth_a, truth_b)


@cache
def _any_common_bit(kind: Any, dtype: np.dtype | None) -> Algebra:
    return gkmm_algebra(kind, kind, op1=operator.or_, op2=operator.and_, opkernel=lambda v: v != 0, dtype=dtype)


def worth_words(a: Array, b: Array) -> bool:
    return min(*a.shape[-2:], b.shape[-2]) >= _WORDS_WIDTH and a.size * b.shape[-2] >= _WORDS_TERMS


def by_words(problem: Problem) -> None:
    (a,), (b,), algebra = problem.a.arrays, problem.b.arrays, problem.algebra
    if algebra.is_tuple:
        return run(problem)
    algebra = _any_common_bit(np.int32, algebra.dtypes[0])
    run(Problem(algebra, Operand((_words(a),)), Operand((_words(b),)), problem.sink))


def _words(x: Array) -> Array:
    """Cuts the depth into 8 pieces and gives each a bit of every byte, which suits any layout."""
    count, rows = math.ceil(x.shape[-1] / 32), distinct(x, x.ndim - 1)
    octets = np.zeros_like(rows, np.uint8, shape=(*rows.shape[:-1], 4 * count))
    for first in range(0, x.shape[-1], 4 * count):
        piece = rows[..., first : first + 4 * count].astype(bool)
        octets += octets
        octets[..., : piece.shape[-1]] |= piece
    return np.broadcast_to(octets.copy(order="C").view(np.int32), (*x.shape[:-1], count))
