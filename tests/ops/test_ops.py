"""Branches, captured values, and what tracing may remember."""

import dataclasses
import functools
import math
import threading
import types
import weakref
from typing import NamedTuple

import numba
import numpy as np
import pytest

from hmlp.ops import fingerprint
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.limits import MAX_PATHS, MAX_TUPLE
from hmlp.ops.trace import arity
from tests.support.interpreter import check_op2, evaluate, finish, operations


def nested(a, b, p):
    if a > b and p:
        return a - b, p
    if not a or b != b:
        return 0, -1
    return (b, 1) if (a, p) < (b, 2) else (a * b, p + 1)


def raises(a, b):
    assert a != 2
    if b < 0:
        raise ArithmeticError(f"{b} is negative")
    return a + b


def catches(a, b, p):
    try:
        return a + 6 // p
    except ZeroDivisionError:
        return b


def bounded_loop(a, b):
    for _ in range(20):
        if a >= b:
            break
        a = a * 2 + 1
    return a


@pytest.mark.parametrize(
    "op",
    [
        nested,
        raises,
        catches,
        bounded_loop,
        lambda a, b: a // b if b else 0,
        lambda a, b: a if a > 0 else 1000,
        lambda a, b: (a and b, a or b, 0 < a <= b, a in (0, 2), any(x > 2 for x in (a, b))),
        lambda a, b: (min(a, b), max(a, b), min(b, a, 2), max([a, b]), min(a, b, key=abs), sorted((a, b))[0]),
        lambda a, b, p: min((a, p), (b, 1)) + max((a, b), (b, a)),
        lambda a, b: max(a, 100) * 2,
        lambda a, b: (a * 0.25 if a < 7.5 else -2.5, 1.5),
        lambda a, b, p: 1 / p if p else a,
    ],
)
@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_branches(op, dtype):
    check_op2(op, dtype, dtype, typed=False)


def test_an_exception_keeps_its_class_and_names_the_op():
    class Refused(Exception):
        def __init__(self, *, code):
            super().__init__("refused")
            self.code = code

    def op(v):
        if v < 0:
            raise Refused(code=7)
        return v

    with pytest.raises(Refused, match="opkernel") as caught:
        evaluate(finish(op), v0=-1)
    assert caught.value.code == 7


def test_min_and_max_do_not_multiply_paths():
    def clamp(v):
        for k in range(20):
            v = max(min(v, 100.5 - k), k)
        return v

    assert [evaluate(finish(clamp), v0=x) for x in (-5, 50, 200)] == [(19,), (50,), (81.5,)]


def test_merged_paths_share_their_work():
    gamma = 0.3
    op = finish(lambda v, i, j: 2.5 * math.exp(gamma * (v if v > 0 else v * v)))
    assert sorted(operations(op)) == ["exp", "less", "multiply", "multiply", "multiply", "select"]
    assert operations(finish(lambda v: v if v > 0 and v < 1 else 0)) == [
        "less",
        "less",
        "bitwise_and",
        "select",
    ]


def test_the_most_paths_allowed():
    def op(v):
        return sum(1 if v & (1 << bit) else 0 for bit in range(MAX_PATHS.bit_length() - 1))

    assert evaluate(finish(op, np.int32), v0=0b1_1011_0001) == (4,)


W = np.array([10, 20, 30], np.float32)


class Base:
    scale = 1.0

    def __call__(self, v, i, j):
        return math.fabs(v) * self.scale * self.w[j]


@dataclasses.dataclass
class Derived(Base):
    w: np.ndarray

    def __call__(self, v, i, j):
        return super().__call__(v, i, j) if isinstance(self, Base) else 0


class Pair(NamedTuple):
    w: np.ndarray
    scale: float


@numba.njit
def jitted(v, j):
    return v * W[j]


def imports(v, i, j):
    from math import fabs

    return fabs(v) * W[j]


def captures():
    w, M, space, pair = W, np.array([W, W]), types.SimpleNamespace(w=W), Pair(W, 1.0)
    table, numbers, swapped, half = {"w": [W]}, W.tolist(), W.astype(">f4"), W.astype("f2")
    return [
        lambda v, i, j: v * W[j],
        lambda v, i, j: v * w[j - len(w)],
        lambda v, i, j, w=W: v * w[j],
        lambda v, i, j, *, w=W: v * w[np.uint8(j)],
        lambda v, i, j: v * M[i, j],
        lambda v, i, j: v * M[-1][j] * (M.shape == (2, 3)),
        lambda v, i, j: v * M[i][j],
        lambda v, i, j: v * M.T[j, :][i],
        lambda v, i, j: v * sum(M[:, j]) / M.dtype.type(i + 1),
        lambda v, i, j: v * (w / w.max())[j] * w[2],
        lambda v, i, j: v * space.w[j],
        lambda v, i, j: v * pair.w[j] * pair.scale,
        lambda v, i, j: v * table["w"][0][j],
        lambda v, i, j: v * numbers[j],
        lambda v, i, j: v * sum(map(w.__getitem__, [j])),
        lambda v, i, j: v * swapped[j],
        lambda v, i, j: v * half[j],
        lambda v, i, j: jitted(v, j),
        functools.partial(lambda w, v, i, j, scale: v * w[j] * scale, W, scale=1),
        Derived(W),
        Derived(W).__call__,
        imports,
    ]


@pytest.mark.parametrize("opkernel", captures())
def test_captured_arrays(opkernel):
    op = finish(opkernel)
    assert op.graph.dtypes == (np.float32,)
    assert evaluate(op, v0=2, i=1, j=1) == (40,)
    with pytest.raises(IndexError, match="opkernel.*out of range"):
        evaluate(op, v0=2, i=1, j=6)
    assert type(globals()["W"]) is np.ndarray and W.flags.writeable and globals()["math"].fabs(-1) == 1


def test_an_index_is_checked_only_on_its_own_path():
    def caught(v, i, j):
        try:
            return W[j]
        except IndexError:
            return -1

    op = finish(lambda v, i, j: W[j + 1] if j < 2 else W[-j])
    assert [evaluate(op, v0=0, i=0, j=j)[0] for j in range(4)] == [20, 30, 20, 10]
    assert [evaluate(finish(caught), v0=0, i=0, j=j)[0] for j in (2, 3)] == [30, -1]
    with pytest.raises(IndexError):
        evaluate(op, v0=0, i=0, j=4)
    with pytest.raises(IndexError):
        evaluate(finish(lambda v: W[v], np.uint64), v0=2**64 - 1)
    with pytest.raises(IndexError, match="only integers"):
        finish(lambda v: W[v])


def test_a_plain_index_is_loaded_directly_from_the_users_memory():
    op = finish(lambda v, i, j: v * W[j] if v else W[j])
    (load,) = [node for node in op.graph.nodes if node.op == "load"]
    assert op.graph.nodes[load.args[1]].attr == "j"
    assert np.shares_memory(op.values[load.attr], W)


def test_a_device_array_is_passed_through_unread():
    class Device:
        __cuda_array_interface__, shape, dtype = {}, (3, 2), np.dtype("f4")

    M = Device()
    op = finish(lambda v, i, j: M[i][j] + M[0, -1] * len(M))
    assert operations(op).count("load") == 2
    assert sum(value is M for value in op.values) == 1


def test_values_are_current_and_never_shape_the_graph():
    def build(alpha, beta, w):
        return lambda v, i, j: (alpha * v if v > beta else v / alpha) + beta * w[j]

    one = 1.0
    cases = [(one, one, W), (0.0, -1.0, W[::2]), (2.0, 2.5, np.ones(9, np.float32))]
    ops = [finish(build(*case)) for case in cases]
    assert len({op.graph for op in ops}) == 1
    with np.errstate(divide="ignore"):
        assert [evaluate(op, v0=4, i=0, j=1) for op in ops] == [(24,), (-30,), (10.5,)]


SHIFT = 1.0


def shifted(v):
    return v + SHIFT


def test_a_remembered_trace_is_never_stale(monkeypatch):
    scale, box, zero_d = 0.0, [1.0], np.array(1, np.float32)
    for value in (0.0, -0.0, 2, np.float64(2), np.float32(2), 2.0, 3.0):
        scale = box[0] = zero_d[()] = value
        monkeypatch.setitem(globals(), "SHIFT", value)
        for op in (lambda v: v * scale, lambda v: shifted(v) * 2, lambda v: v * box[0], lambda v: v * zero_d):  # noqa: B023
            (found,), expected = evaluate(finish(op), v0=1), op(np.float32(1))
            assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
    same_name = [lambda v: v + 1, lambda v: v - 1]
    assert [evaluate(finish(op), v0=1) for op in same_name] == [(2,), (0,)]


def test_arrays_are_current_and_not_kept_alive():
    def ops(u, w):
        return [
            lambda v, i, j: u[j] - 2 * w[j] + len(w),
            lambda v, i, j: w[0] * w[j],
            lambda v, i, j: w[j] / np.sum(w),
            lambda v, i, j: sum(w) + (2 * w)[j],
            lambda v, i, j: w[::-1][j],
            lambda v, i, j: w[j] if isinstance(w, np.ndarray) else 0,
        ]

    w = W.copy()
    for u, w in ((w, w), (W, w), (W, w), (W, np.ones(4, "f4")), (W, np.ones(3, "f2")), (W, w)):  # noqa: B020
        w += 1
        for op in ops(u, w):
            assert evaluate(finish(op), v0=0, i=0, j=1) == pytest.approx((op(0, 0, 1),), rel=1e-3)
    w = W.copy()
    alive = weakref.ref(w)
    for op in ops(W, w):
        finish(op)
    del w, op
    assert alive() is None


def test_what_is_remembered_is_bounded():
    limit = fingerprint._box.cache_info().maxsize
    for k in range(limit):
        prepare_op(lambda x, k=k: x + k, [np.float32])
    assert evaluate(prepare_op(lambda x, k=-7: x + k, [np.float32]), x0=1) == (-6,)
    assert fingerprint._box.cache_info().currsize == limit


def test_threads_trace_at_once():
    found = {}

    def run(k):
        w = W * k
        op = lambda v, i, j: max(v, 0.0) * w[j] if j else math.exp(v)
        found[k] = {evaluate(finish(op), v0=1, i=0, j=1) for _ in range(100)}

    threads = [threading.Thread(target=run, args=(k,)) for k in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert found == {k: {(20 * k,)} for k in range(4)}


def test_prepare_takes_several_arrays_and_indices():
    op = prepare_op(lambda x, i, p, batch: (x[0] - x[1]) * W[p] + i + batch, [">f4", "f2"])
    assert evaluate(op, x0=5, x1=3, i=1, p=2, batch=4) == (65,)
    assert op.graph.dtypes == (np.float32,)


def test_arity():
    ops = [abs, min, np.exp, np.hypot, math.exp, math.log, math.hypot, float, jitted, Derived(W)]
    ops += [functools.partial(max, 0), functools.partial(jitted, 1), lambda a, b=1: a, lambda *a: a]
    assert [arity(op, "op") for op in ops] == [1, 2, 1, 2, 1, 1, 2, 1, 2, 3, 1, 1, 1, -1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"op1": 3}, TypeError, "op1 must be callable"),
        ({"op2": abs}, TypeError, r"op2 must take \(a, b\) or \(a, b, p\)"),
        ({"opkernel": lambda v, i: v}, TypeError, "opkernel must take"),
        ({"opkernel": lambda v, *, scale: v}, TypeError, "opkernel.*scale"),
        ({"opkernel": lambda v: None}, TypeError, "opkernel.*NoneType"),
        ({"opkernel": lambda v: [v, v]}, TypeError, "opkernel.*list"),
        ({"opkernel": lambda v: (v, (v, v))}, TypeError, "opkernel.*flat tuple"),
        ({"opkernel": lambda v: (v, v) if v else v}, TypeError, "opkernel.*every path"),
        ({"opkernel": lambda v: (v,) * (MAX_TUPLE + 1)}, ValueError, f"opkernel.*{MAX_TUPLE} members"),
        ({"opkernel": lambda v: 2**70}, ValueError, "opkernel.*64 bits"),
        ({"op2": lambda a, b: a & b}, TypeError, "op2.*bitwise_and for float32"),
        ({"op2": lambda a, b: a + undefined}, NameError, "op2"),  # noqa: F821
    ],
)
def test_bad_ops(options, error, message):
    with pytest.raises(error, match=message):
        gkmm_algebra("f4", "f4", **options)
