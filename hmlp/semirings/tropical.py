"""The semirings in which one term wins: their args, and their integers' infinities."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, native
from hmlp.gate.outputs import allocate
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Algebra, Op, Shortcut
from hmlp.ops.shortcuts import cheap_terms, with_shortcut
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.products.evaluate import Recipe
from hmlp.run import run
from hmlp.semirings.common import Function, Types, winner_ops

# Looking at the operands first reads (m + n) k elements. Against m n k terms, that is small from here on.
_SCAN_WIDTH = 128
_SCAN_TERMS = 1 << 22


def recipe(op1: Function, op2: Function, types: Types) -> Recipe:
    """`op1` is numpy.minimum or numpy.maximum, and `op2` a ufunc too."""
    a, b, index, _, dtype = types
    result = np.result_type(a, b)
    lane: np.dtype = np.dtype(np.float32) if result == np.float16 else result
    if dtype is None:
        dtype = result if index is None else (result, np.dtype(np.int64))
    start = identity(op1, lane)
    beats = operator.lt if op1 is np.minimum else operator.gt
    value = _conversion(op1, op2, lane, dtype if index is None else dtype[0])

    def algebra(term: Function, beats: Function = beats) -> Algebra:
        ops: dict[str, Any] = {"op1": op1, "op2": term, "opkernel": value}
        if index is not None:
            ops = winner_ops(beats, term, start, index, value)
        return gkmm_algebra(lane, lane, dtype=dtype, **ops)

    prepare_a, prepare_b = (
        None if operand in (result, lane) else prepare_op(_conversion(op1, op2, operand, lane), (operand,))
        for operand in (a, b)
    )
    if lane.kind == "f" and index is None:
        return Recipe(*with_shortcut(algebra(op2)), prepare_a, prepare_b)
    if lane.kind == "f":
        cheap, hazard = cheap_terms(op1.__name__, op2.__name__, lane)
        exact = algebra(op2, lambda t, v: beats(t, v) | ((t != t) & (v == v)))
        return Recipe(exact, Shortcut(algebra(cheap).fold.step, hazard), prepare_a, prepare_b)
    if not _has_infinity(op1, op2, lane):
        return Recipe(algebra(op2), None, prepare_a, prepare_b)
    # Two numbers inside half the range are both finite, and their sum cannot overflow.
    low, high = (lane.type(limit // 2) for limit in (np.iinfo(lane).min, np.iinfo(lane).max))
    hazard = prepare_op(lambda x: (x < low) | (x > high) | (x == start), (lane,))
    return Recipe(algebra(_saturating_add(start)), Shortcut(algebra(op2).fold.step, hazard), prepare_a, prepare_b)


def identity(op1: Function, dtype: np.dtype) -> Any:
    """Of numpy.minimum or numpy.maximum."""
    least = op1 is np.minimum
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if least else np.iinfo(dtype).min)
    return np.bool_(least) if dtype.kind == "b" else dtype.type(np.inf if least else -np.inf)


def _conversion(op1: Function, op2: Function, source: np.dtype, target: np.dtype) -> Function:
    """Casts an operand or a result. Integers that are added keep their infinity, and saturate."""
    kind = target.type
    if source == target or not _has_infinity(op1, op2, source):
        return lambda x: kind(x)
    infinity, converted = identity(op1, source), identity(op1, target)
    if np.can_cast(source, target) or target.kind not in "iu":
        return lambda x: converted if x == infinity else kind(x)
    held, wanted = np.iinfo(source), np.iinfo(target)
    low, high = source.type(max(held.min, wanted.min)), source.type(min(held.max, wanted.max))
    return lambda x: converted if x == infinity else kind(min(max(x, low), high))


def _has_infinity(op1: Function, op2: Function, dtype: np.dtype) -> bool:
    """Whether these are integers of which one stands for infinity."""
    return dtype.kind in "iu" and op2 is np.add and op1 in (np.minimum, np.maximum)


def term(op1: Function, op2: Function, dtype: np.dtype) -> Function:
    """The term of any semiring, on two numbers of that dtype."""
    return _saturating_add(identity(op1, dtype)) if _has_infinity(op1, op2, dtype) else op2


def convert(op1: Function, op2: Function, source: np.ndarray, target: np.ndarray) -> None:
    """Copies an operand of any semiring into an array whose dtype holds its elements."""
    target[...] = source
    if _has_infinity(op1, op2, source.dtype) and native(source.dtype) != target.dtype:
        target[source == identity(op1, source.dtype)] = identity(op1, target.dtype)


def _saturating_add(infinity: Any) -> Function:
    kind = type(infinity)
    zero, low, high = kind(0), kind(np.iinfo(kind).min), kind(np.iinfo(kind).max)

    def add(a: Any, b: Any) -> Any:
        total = a + min(max(b, low - min(a, zero)), high - max(a, zero))
        return infinity if (a == infinity) | (b == infinity) else total

    return add


def worth_scanning(a: Array, b: Array) -> bool:
    """A large integer graph with missing edges need not pay for saturation."""
    return a.dtype.kind in "iu" and min(a.shape[-2], b.shape[-2]) >= _SCAN_WIDTH and a.size * b.shape[-2] >= _SCAN_TERMS


def by_plain_add(op1: Function, problem: Problem) -> None:
    """Runs the exact problem, or one with a plain add if the finite elements leave room for that."""
    (a,), (b,), exact = problem.a.arrays, problem.b.arrays, problem.algebra
    lane = native(a.dtype)
    signed_enough = lane.kind == "i" or op1 is np.minimum
    if signed_enough and lane == native(b.dtype):
        index = exact.fold.init[1].dtype if exact.is_tuple else None
        scan, clamp, algebra = _bounded(op1, lane, index, exact.dtypes)
        if not _finds(scan, a) and not _finds(scan, b):
            problem = Problem(algebra, Operand((a,), clamp), Operand((b,), clamp), problem.sink)
    run(problem)


@cache
def _bounded(
    op1: Function, lane: np.dtype, index: np.dtype | None, dtypes: tuple[np.dtype, ...]
) -> tuple[Algebra, Op, Algebra]:
    """With every finite magnitude below q, a sixteenth of the range, 3q can stand for infinity.

    Finite sums are then below 2q, sums with an infinity are above it, and none overflows. A fold that
    starts from 2q keeps that value exactly where the true result is infinite. All is negated for maxima.
    """
    kind, infinity, least = lane.type, identity(op1, lane), op1 is np.minimum
    q = 1 << (8 * lane.itemsize - 4)
    low, high = kind(max(1 - q, np.iinfo(lane).min)), kind(q - 1)
    start, stand_in = (kind(multiple * q if least else -multiple * q) for multiple in (2, 3))
    value = _conversion(op1, np.add, lane, dtypes[0])

    def too_large(a: Any, b: Any) -> Any:
        return kind(((a < low) | (a > high)) & (a != infinity)) | b

    def restored(v: Any) -> Any:
        return value(infinity if v == start else v)

    ops = {"op1": op1, "op2": operator.add, "init_v": start, "opkernel": restored}
    if index is not None:
        ops = winner_ops(operator.lt if least else operator.gt, operator.add, start, index, restored)
    return (
        gkmm_algebra(lane, lane, op1=operator.or_, op2=too_large),
        prepare_op(lambda x: stand_in if x == infinity else x, (lane,)),
        gkmm_algebra(lane, lane, dtype=dtypes[0] if index is None else dtypes, **ops),
    )


def _finds(scan: Algebra, x: Array) -> bool:
    """Tests every element without a temporary of their number, as a product with a row of zeros."""
    zeros, found = (allocate(shape, scan.dtypes[0], like=x) for shape in (x.shape[-1:], (*x.shape[:-1], 1)))
    zeros.fill(0)
    row = np.broadcast_to(zeros, (*x.shape[:-2], 1, x.shape[-1]))
    run(Problem(scan, Operand((x,)), Operand((row,)), Store((found,))))
    return bool(found.any())
