"""Ops that cannot be traced are compiled by Numba, and still mean what they mean in Python."""

import functools
import math
import operator
import threading
from fractions import Fraction

import numba
import numpy as np
import pandas as pd
import pytest

import hmlp
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.limits import MAX_NODES, MAX_PATHS
from hmlp.ops.scalar import route
from tests.support.interpreter import check_op2, evaluate, finish

pytestmark = pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")


def gcd(a, b):
    while b:
        a, b = b, a % b
    return a


def test_one_warning_says_why_at_the_users_line():
    A = np.arange(12, 42).reshape(5, 6)
    with pytest.warns(hmlp.PerformanceWarning, match="op2 cannot be vectorised.*loop") as caught:
        found = hmlp.gkmm("N", "T", A, A, op2=gcd)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(found, np.gcd(A[:, None], A).sum(-1))


def integers(a, b, p):
    for _ in range(p):
        a = a * 3 + 1
    return a + b, a // b, a % b, a << b, a >> b, a < b, -a, abs(a), a**2, a / b, min(a, b), a.bit_count()


def floats(a, b, p):
    total = 0
    for k in range(p):
        total += a * 0.5**k + k
    return (
        total + b,
        a // b,
        a % b,
        a**2,
        math.exp(a),
        math.erf(b),
        max(a, b),
        min(a, 0.5) * b,
        a / math.sqrt(p + 1),
    )


def python_numbers(a, b, p):
    for _ in range(p):
        p += 1
    return (p > 0) + (p > 1), 7 // p, int(a), float(a) / 2, np.int8(p * 20), divmod(p, 3)[1], p in {2, 4}


def conversions(a, b, p):
    for _ in range(p):
        a = np.heaviside(a, b)
    counted = np.bitwise_count(p) + (a > 0).astype(np.uint8)
    return bool(a) + bool(b), counted, np.signbit(p * 1.0 % -2.5), (p + 3) / (2 - 3j) == 3 / (2 - 3j)


@pytest.mark.parametrize(
    ("op", "a", "b"),
    [
        (conversions, "f4", "f4"),
        (integers, "i1", "i1"),
        (integers, "u1", "i8"),
        (floats, "f4", "f4"),
        (python_numbers, "f4", "?"),
    ],
)
def test_typing_is_numpys(op, a, b):
    check_op2(op, a, b, typed=b != "i8")


SCALE = 2.0


@numba.njit
def halvings(x, factor=0.5):
    count = 0
    while x > 1:
        x *= factor
        count += 1
    return count * SCALE


class Model:
    def __init__(self, gamma, w):
        self.gamma, self.tables = gamma, {"w": w}

    def weight(self, j):
        return self.tables["w"][j, -1]

    def __call__(self, v, i, j, *, offset=1):
        return halvings(v) * self.gamma * self.weight(j) + offset


def test_captured_values_are_current_and_compile_nothing(monkeypatch):
    w = np.arange(6, dtype=np.float32).reshape(3, 2)
    model = Model(0.5, w)
    first = finish(functools.partial(model, offset=10))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        evaluate(first, v0=8, i=0, j=3)
    compiled = list(route._cache)
    model.gamma, model.tables["w"] = 3.0, np.arange(8, dtype=">f4").reshape(2, 4).T
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    second = finish(functools.partial(model, offset=20))
    assert list(route._cache) == compiled
    assert evaluate(first, v0=8, i=0, j=2) == (np.float32(3 * 2 * 0.5 * 5 + 10),)
    assert evaluate(second, v0=8, i=0, j=3) == (np.float32(3 * 4 * 3 * 7 + 20),)
    assert second.graph.dtypes == (np.float32,)

    wrong = []

    def run(op, expected):
        wrong.extend(x for _ in range(300) if (x := evaluate(op, v0=8, i=0, j=0)) != (expected,))

    threads = [threading.Thread(target=run, args=args) for args in ((first, 13), (second, 164))]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not wrong


def test_a_captured_array_that_is_also_out_keeps_its_old_values():
    C = np.arange(9.0).reshape(3, 3)
    A, expected = np.full((3, 1), 4.0), 8 + C.T
    hmlp.gkmm("N", "T", A, A, opkernel=lambda v, i, j: halvings(v) + C[j, i], out=C)
    np.testing.assert_array_equal(C, expected)


def test_a_changed_helper_is_noticed():
    helper = lambda x: x + 1
    op = lambda v: helper(halvings(v))
    assert evaluate(finish(op), v0=4) == (5,)
    helper = lambda x: x - 1
    assert evaluate(finish(op), v0=4) == (3,)


def test_the_ops_own_exception_surfaces():
    def op(a, b):
        if a < 0:
            raise LookupError(f"negative: {a}")
        return gcd(a, b)

    with pytest.raises(LookupError, match="negative: -5"):
        hmlp.gkmm("N", "N", [[3, -5]], [[6], [10]], op2=op)


def test_recursion_works_and_cannot_overflow_the_stack():
    def countdown(v):
        return 0 if v == 0 else 1 + countdown(v - 1)

    op = finish(countdown, np.int64)
    assert evaluate(op, v0=100) == (100,)
    with pytest.raises(RecursionError):
        evaluate(op, v0=-1)


def test_an_untraceable_fold_keeps_its_order_and_its_dtype():
    def op1(v, t):
        while v > 4:
            v = v / 2
        return v + t

    A = np.random.default_rng(0).random((5, 40), np.float32) * 3
    options = {"op1": op1, "init_v": 0, "opreduce": op1, "init_c": np.float32(0)}
    found, expected = hmlp.gkrm("N", "T", A, A, **options), hmlp.gkrm_ref("N", "T", A, A, **options)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.dtype == np.float32


def many_paths(v):
    for bit in range(9):
        if v & (1 << bit):
            v = v + 512
    return v


def many_operations(v):
    for _ in range(100_000):
        v = v * 3 + 1
    return v


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (many_paths, f"more than {MAX_PATHS} paths"),
        (many_operations, f"more than {MAX_NODES} operations"),
        (lambda v: v in {3, 300}, "set or a dict"),
        (lambda v: np.gcd(v, 12), "gcd has no vector form"),
    ],
)
def test_past_the_tracers_limits(op, reason):
    with pytest.warns(hmlp.PerformanceWarning, match=reason):
        traced = finish(op, np.int32)
    with np.errstate(all="ignore"):
        assert evaluate(traced, v0=300) == (op(np.int32(300)),)


def test_a_librarys_complaint_about_a_symbol_is_not_the_ops_exception():
    w = pd.Series([1.0, 2.0])
    with pytest.raises(TypeError, match="opkernel cannot be vectorised"):
        finish(lambda v, i, j: w.loc[j] if v else v)


def swallows(v):
    try:
        return len(range(v))
    except BaseException:
        return -1


@pytest.mark.parametrize("op", [swallows, lambda v: len(str(v)), lambda v: (v < 0) is True, lambda v: hash(v)])
def test_tricks_are_never_traced_wrongly(op):
    assert isinstance(hmlp.ops.trace.trace(op, "opkernel", (("v", hmlp.ops.kinds.form(["int32"])),)), str)


@pytest.mark.filterwarnings("error::hmlp.PerformanceWarning")
def test_what_numba_refuses_is_a_type_error_but_still_has_types():
    op = lambda a, b: np.float32(Fraction(int(a), 3).limit_denominator(2)) * b
    with pytest.raises(TypeError, match="op2 cannot be vectorised.*Numba cannot compile it"):
        gkmm_algebra("f4", "f4", op2=op)
    assert hmlp.gkmm_ref("N", "N", *[np.full((1, 1), 3, "f4")] * 2, op2=op).dtype == np.float32
    assert hmlp.gkmm_ref("N", "N", [[4]], [[6]], op2=gcd).dtype == np.int64  # And it does not warn.


@pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")
@pytest.mark.parametrize("dtype", ["i1", "u1", "i8"])
@pytest.mark.parametrize("function", [np.remainder, np.fmod, np.lcm, lambda a, b: np.sign(a) + 0 * b])
def test_integer_functions_at_the_edges(function, dtype):
    """Each on its own: beside a division, LLVM can hide that the least integer modulo -1 traps."""

    def op2(a, b, p):
        for _ in range(p):
            a += 1
        return function(a, b)

    edges = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 2, 3, -1, -7]]).astype(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(hmlp.gkmm("T", "N", edges, edges, op2=op2), function(edges.T, edges))


@pytest.mark.parametrize("scope", [{}, {"__name__": "no_such_module"}])
def test_an_op_from_exec_may_recurse(scope):
    exec("def gcd(a, b): return a if b == 0 else gcd(b, a % b)", scope)
    assert hmlp.gkmm("N", "N", [[12, 35]], [[18], [14]], op2=scope["gcd"]).tolist() == [[13]]


def asking(question):
    """A scalar op that gives the answer to a question about what it captured."""
    w = np.ones(2)
    scope = {"gcd": gcd, "math": math, "operator": operator, "f": math.exp, "w": w, "alias": w}
    scope |= {"x": Fraction(1), "y": Fraction(2), "row": [1, 2], "twin": [1, 2]}
    return eval(f"lambda v: int({question}) * gcd(v, v)", scope)


@pytest.mark.parametrize(
    "question",
    [
        "x is y",
        "math is math",
        "operator.is_not(x, y)",
        "(x, y)[v] is x",
        "w is alias",
        "row is twin",
        "hasattr(x, 'real')",
        "repr(x) > ''",
    ],
)
def test_a_scalar_op_is_refused_what_it_cannot_know_about_an_object(question):
    with pytest.raises(TypeError, match="Numba cannot compile it: it (compares two objects|calls .* on an object)"):
        hmlp.gkmm("N", "N", [[1]], [[1]], opkernel=asking(question))


def test_a_scalar_op_tells_objects_from_other_things():
    op = asking("(x is None) + 2 * (w is not None) + 4 * (f is math.exp) + 8 * (f is math.log) + 16 * (v is x)")
    assert hmlp.gkmm("N", "N", [[1]], [[1]], opkernel=op).tolist() == [[6]]
