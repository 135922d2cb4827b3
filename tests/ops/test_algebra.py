"""Accumulator types, initial values, known ops and the fused step."""

import functools
import itertools
import math
import operator

import numpy as np
import pytest

from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from hmlp.ops.limits import MAX_TUPLE
from tests.support.interpreter import edges, evaluate, operations

first = lambda a, b: a
indexed = lambda a, b, p: (a + b, p)

KNOWN = [
    ("add", "f4", 0, [operator.add, np.add, lambda v, t: t + v]),
    ("mul", "i1", 1, [operator.mul, np.multiply, lambda v, t: t * v]),
    (
        "min",
        "f4",
        np.inf,
        [min, np.minimum, np.fmin, lambda v, t: min(t, v), lambda v, t: v if v <= t else t],
    ),
    (
        "max",
        "f8",
        -np.inf,
        [max, np.maximum, np.fmax, lambda v, t: t if t >= v else v, lambda v, t: max([t, v])],
    ),
    ("min", "u1", 255, [min, np.fmin, lambda v, t: t if v > t else v, lambda v, t: np.where(v < t, v, t)]),
    ("max", "i4", -(2**31), [max, np.maximum, lambda v, t: v if v > t else t]),
    ("and", "u1", 255, [operator.and_, np.bitwise_and]),
    ("and", "?", True, [operator.mul, np.logical_and, lambda v, t: v and t, np.minimum]),
    ("or", "?", False, [operator.add, np.logical_or, lambda v, t: t or v, np.maximum]),
    ("or", "i4", 0, [operator.or_, lambda v, t: v or t]),
    ("xor", "?", False, [operator.xor, np.logical_xor, operator.ne]),
    ("logaddexp", "f4", -np.inf, [np.logaddexp, lambda v, t: np.logaddexp(t, v)]),
]


@pytest.mark.parametrize(("name", "dtype", "init", "spellings"), KNOWN)
def test_known_ops_and_the_promise_of_a_merge(name, dtype, init, spellings):
    for op1 in spellings:
        fold = gkmm_algebra(dtype, dtype, op1=op1, op2=first).fold
        assert (fold.known, fold.init, fold.init[0].dtype) == (name, (init,), dtype)
        if fold.merge is None:
            continue
        step = lambda v, t, fold=fold: evaluate(fold.step, v0=v, a=t)[0]
        with np.errstate(all="ignore"):
            for v, x, y in itertools.product(edges(dtype), repeat=3):
                (merged,) = evaluate(fold.merge, c0=step(v, y), x0=step(fold.identity[0], x))
                in_order = step(step(v, x), y)
                assert merged == pytest.approx(in_order, rel=1e-5, nan_ok=True), (op1, v, x, y)


def test_which_spellings_may_be_regrouped():
    merges = lambda op1, dtype, op2=first: gkmm_algebra(dtype, dtype, op1=op1, op2=op2).fold.merge is not None
    assert merges(min, "f4") and merges(np.minimum, "f4") and merges(min, "f4", indexed)
    assert merges(lambda v, t: min(t, v), "i4") and not merges(lambda v, t: min(t, v), "f4")
    assert not merges(lambda v, t: v or t, "i4")
    assert not merges(min, "f4", lambda a, b: (a, b))


@pytest.mark.parametrize("op2", [operator.add, indexed])
def test_lambdas_give_the_graph_of_the_builtin(op2):
    graph = lambda op1: gkmm_algebra("f4", "f4", op1=op1, op2=op2).fold.step.graph
    assert graph(lambda v, t: t if t < v else v) == graph(min)
    assert graph(lambda v, t: t if t > v else v) == graph(max)


def test_only_an_add_over_a_final_multiply_fuses():
    step = lambda dtype="f4", **options: operations(gkmm_algebra(dtype, dtype, **options).fold.step)
    assert step() == step(op1=lambda v, t: t + v, op2=lambda a, b: a * b) == ["fma"]
    assert step(op2=lambda a, b: (a - b) ** 2) == ["subtract", "fma"]
    assert step(op2=lambda a, b: (a * b, a * a, a + b)).count("fma") == 2
    assert step("c8").count("fma") == 4
    for options in (
        {"op2": lambda a, b: np.sqrt(a * a - b * b)},
        {"op1": operator.sub, "init_v": 0},
        {"op1": lambda v, t: v + t * t, "op2": first, "init_v": 0},
        {"init_v": np.float64(0)},
        {"dtype": "i4"},
    ):
        assert "fma" not in step(**options)
    assert evaluate(gkmm_algebra("c8", "c8").fold.step, v0=1 + 1j, a=2 + 3j, b=4 - 5j) == (24 + 3j,)


@pytest.mark.parametrize(
    ("a", "b", "options", "accumulators", "outputs"),
    [
        ("f4", "f4", {"init_v": 0.0}, "f4", "f4"),
        ("f4", "f4", {"init_v": np.float64(0)}, "f8", "f8"),
        ("f4", "i4", {}, "f8", "f8"),
        ("f2", "f2", {"opkernel": lambda v: math.exp(v) * 0.5}, "f4", "f2"),
        ("f2", "f4", {}, "f4", "f4"),
        ("?", "?", {}, "?", "?"),
        ("?", "?", {"init_v": 0}, "i8", "i8"),
        ("f4", "f4", {"op1": np.logical_or, "init_v": 0}, "?", "?"),
        ("i1", "i1", {"init_v": 5, "dtype": "f4"}, "i1", "f4"),
        ("i4", "i4", {"init_v": 0.5}, "f8", "f8"),
        ("i4", "i4", {"op1": min, "init_v": math.inf}, "f8", "f8"),
        ("i1", "i1", {"op1": min, "init_v": 1000}, "i8", "i8"),
        ("u8", "u8", {"op1": operator.and_, "init_v": 2**64 - 1}, "u8", "u8"),
        ("i4", "i4", {"op1": lambda v, t: v / 2 + t, "init_v": 0}, "f8", "f8"),
        ("f4", "f4", {"op1": lambda v, t: t, "init_v": 1j}, "c8", "c8"),
        ("f4", "f4", {"op2": lambda a, b: 1 if a < b else 0, "init_v": np.int8(0)}, "i1", "i1"),
        ("f4", "f4", {"op1": min, "op2": indexed, "init_v": (math.inf, -1)}, "f4 i8", "f4 i8"),
        (
            "f4",
            "f4",
            {"op1": min, "op2": indexed, "acc_dtype": ("f4", "i4"), "dtype": ("f8", "i2")},
            "f4 i4",
            "f8 i2",
        ),
        (
            "f4",
            "f4",
            {"op1": lambda v, t: (v[1], v[0] + t), "init_v": (np.int8(0), np.float64(0))},
            "f8 f8",
            "f8 f8",
        ),
        ("f4", "f4", {"op1": operator.sub, "start_dtypes": ["f8"]}, "f8", "f8"),
        ("f4", "f4", {"start_dtypes": ["i1"]}, "f4", "f4"),
    ],
)
def test_types(a, b, options, accumulators, outputs):
    algebra = gkmm_algebra(a, b, **options)
    expected = tuple(map(np.dtype, accumulators.split()))
    assert tuple(x.dtype for x in algebra.fold.init) == algebra.fold.step.graph.dtypes == expected
    assert algebra.dtypes == tuple(map(np.dtype, outputs.split()))
    assert algebra.is_tuple == (len(expected) > 1)
    if "init_v" in options:
        assert algebra.fold.init == tuple(np.atleast_1d(options["init_v"]))


def test_acc_dtype_widens_operands_only_where_that_is_safe():
    assert evaluate(gkmm_algebra("i1", "i1", acc_dtype="i4").fold.step, v0=1, a=100, b=100) == (10001,)
    popcount = gkmm_algebra("u8", "u8", op2=lambda a, b: (a ^ b).bit_count(), acc_dtype="i4")
    assert evaluate(popcount.fold.step, v0=1, a=2**64 - 1, b=1) == (64,)
    assert popcount.fold.known == "add" and not popcount.fold.step.graph.faults


def test_gkrm_types_its_reduction_and_casts_the_output_alone():
    algebra = gkrm_algebra("f4", "f4", opkernel=lambda v, i, j: (v, j), opreduce=max, dtype=("f8", "i4"))
    assert (algebra.reduce.known, algebra.reduce.init) == ("max", (-np.inf, -(2**63)))
    assert algebra.finish.graph.dtypes == algebra.reduce.step.graph.dtypes == (np.float32, np.int64)
    assert algebra.dtypes == (np.float64, np.int32)
    assert evaluate(algebra.reduce.step, c0=1, c1=5, x0=1, x1=6) == (1, 6)


def test_the_longest_tuples():
    op2 = lambda a, b: tuple(a + k for k in range(MAX_TUPLE))
    state = {f"v{k}": k for k in range(MAX_TUPLE)}
    for op1, expected in ((operator.add, range(-1, 2 * MAX_TUPLE - 1, 2)), (min, range(-1, MAX_TUPLE - 1))):
        assert evaluate(gkmm_algebra("i4", "i4", op1=op1, op2=op2).fold.step, a=-1, **state) == tuple(expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"op1": operator.sub}, TypeError, "init_v is required"),
        ({"op1": lambda v, t: v + 2 * t}, TypeError, "init_v is required"),
        ({"op1": lambda v, t: (v[0] + t, v[1] + 1)}, TypeError, "init_v is required"),
        ({"op1": lambda v, t: (v, t)}, TypeError, "init_v is required"),
        ({"opreduce": math.hypot}, TypeError, "init_c is required"),
        ({"init_v": "0"}, TypeError, "init_v must be a number"),
        ({"init_c": np.zeros(3)}, TypeError, "init_c must be a number"),
        ({"init_v": (0, 0)}, TypeError, "op1.*tuple"),
        (
            {"op2": indexed, "op1": lambda v, t: t, "init_v": 0},
            TypeError,
            "op1 gives a tuple of 2, but init_v",
        ),
        ({"init_v": 1000}, ValueError, "init_v.*1000.*int8"),
        ({"init_v": 0.5, "acc_dtype": "i4"}, ValueError, "init_v.*0.5.*int32"),
        ({"op1": min, "init_v": math.inf, "acc_dtype": "i4"}, ValueError, "init_v.*inf"),
        ({"dtype": "U3"}, TypeError, "dtype must be"),
        ({"acc_dtype": object}, TypeError, "acc_dtype must be"),
        ({"dtype": ("f4", "f4")}, ValueError, "dtype has 2 dtypes"),
        ({"opkernel": functools.partial(operator.mul, 1j), "dtype": "f8"}, TypeError, "dtype.*imaginary"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gkrm_algebra("i1", "i1", **options)
