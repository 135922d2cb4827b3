"""The references against plain Python: they take any callable, and owe no answer to the tracer."""

import contextlib
import functools
import json
import math
import textwrap
import traceback
import types
from fractions import Fraction

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hmlp
from hmlp import gkmm_ref, gkrm_ref
from hmlp.products import arguments
from hmlp.reference.calls import Redirect, with_redirected_calls

X = np.array([-1, 0, 0.5, 3], np.float32)


def on_each(opkernel, x=X):
    return gkmm_ref("N", "N", x[:, None], np.ones(1, x.dtype), opkernel=opkernel)


class Model:
    def __init__(self):
        self.g, self.f = 2, math.log

    def __call__(self, v):
        return self.log(v)

    def log(self, v):
        return math.log(v)


class Child(Model):
    def log(self, v):
        return super().log(v)


p, f, w = Model(), math.exp, np.array([0.5, 1.5])


@pytest.mark.parametrize(
    "op",
    [
        lambda v: v * vars(p).get("g", 1),
        lambda v: v * (2 if callable(p) and not callable(math) else 3),
        lambda v: v * (2 if hasattr(p, "__len__") else 3),
        lambda v: v * {math.exp: 2}.get(f, 1),
        lambda v: v * len(f.__name__),
        lambda v: v * (2 if p.f is math.log and type(f) is types.BuiltinFunctionType else 3),
        lambda v: v * (2 if type(p) is Model and id(p) == id(globals()["p"]) else 3),
        lambda v: v + hmlp.cdist([[0.0, 0.0]], [[3.0, 4.0]])[0, 0],
        lambda v: v + np.logaddexp.reduce(w),
        lambda v: {-1: 1, 0: 2.5, 0.5: 3, 3: 4}[float(v)],
        lambda v: json.loads(json.dumps(float(v))),
        lambda v: Fraction(float(v)).denominator,
    ],
)
def test_an_op_means_what_it_means_in_python(op):
    assert_array_equal(on_each(op), np.array([op(v) for v in X]), strict=True)


def in_a_module_named(name):
    scope = {"__name__": name, "log": math.log}
    exec("def op(v): return log(v)", scope)
    return scope["op"]


compiled, vectorized, table = numba.njit(lambda v: math.log(v)), numba.vectorize(lambda v: math.log(v)), {0: math.log}


@pytest.mark.parametrize(
    "op",
    [
        math.log,
        p,
        p.log,
        Child(),
        compiled,
        functools.partial(Model.log, p),
        functools.wraps(math.log)(lambda v: math.log(v)),
        in_a_module_named("profile"),
        lambda v, log=math.log: log(v),
        lambda v: p.f(v),
        lambda v: table[0](*[v]),
        lambda v: compiled(v),
        lambda v: vectorized(v),
        lambda v: sum(map(math.log, [v])),
        lambda v: [math.log(x) for x in [v]][0],
        lambda v: __import__("math").log(v),
    ],
)
def test_math_acts_as_a_ufunc_however_it_is_reached(op):
    with np.errstate(all="ignore"):
        assert_array_equal(on_each(op), np.log(X))  # Equal only if it was computed in float32.


def test_an_op_changes_the_users_own_objects():
    calls = []
    on_each(lambda v: calls.append(v) or v)
    assert calls[-len(X) :] == list(X)


def test_branches_that_no_element_takes_count_for_the_dtype():
    assert on_each(lambda v: np.float64(v) if v > 9 else v).dtype == np.float64


def test_an_ops_error_points_at_its_line():
    def op(v):
        abs(v)
        return w[int(v)]

    with pytest.raises(IndexError) as caught:
        on_each(op)
    assert traceback.extract_tb(caught.tb)[-1].line == "return w[int(v)]"


OPS = {
    "op2": lambda a, b: a * b / 4,
    "op1": lambda v, t: v / 2 + t,
    "opkernel": lambda v: v + 0.5j,
    "opreduce": lambda c, v: 2 * c + v,
}


@pytest.mark.parametrize("k", [0, 2])
@pytest.mark.parametrize("fault", ["fails", "mistypes"])
@pytest.mark.parametrize("name", OPS)
def test_a_fault_of_the_tracer_changes_nothing(monkeypatch, name, fault, k):
    A, options = np.arange(2 * k).reshape(2, k), OPS | {"init_v": 1, "init_c": 0}
    want, honest = gkrm_ref("N", "T", A, A, **options), arguments.gkrm_algebra

    def faulty(*dtypes, **ops):
        if ops[name] is not OPS[name]:
            return honest(*dtypes, **ops)
        if fault == "fails":
            raise NameError
        return honest(*dtypes, **ops | {name: lambda *args: args[0]})

    monkeypatch.setattr(arguments, "gkrm_algebra", faulty)
    assert_array_equal(gkrm_ref("N", "T", A, A, **options), want, strict=True)


def test_results_that_are_no_numbers_are_refused():
    for op in (lambda v: None, lambda v: [v, v], lambda v: "text", lambda v: (v, v) if v > 0 else v):
        with pytest.raises(TypeError, match="opkernel"):
            on_each(op)


def every_kind_of_call(x):
    @functools.cache
    def inner(*args, scale=1, **options):
        yield from (scale * abs(y) for y in args)

    total = []
    for y in range(x):
        try:
            with contextlib.suppress(KeyError):
                total.append(abs(-6 // y) if y < 3 else {}[y])
        except ZeroDivisionError as error:
            total += inner(*error.args[:0], -1, **{"scale": abs(-2)})
        finally:
            total.extend(inner(y, scale=abs(3 if y else -4)))
    assert total, str(x)
    return sorted(total, key=lambda y: abs(y)), sorted(locals())


def test_redirected_code_differs_only_in_what_it_calls():
    long_jump = "def f(x):\n while x < 9:\n" + "".join(f"  x += abs({n}.5) - {n}\n" for n in range(300)) + " return x"
    exec(long_jump, scope := {})
    for function, argument in ((every_kind_of_call, 5), (scope["f"], 0), (textwrap.dedent, "  a\n   b")):
        called = []
        redirect = Redirect(lambda callee, called=called: called.append(callee) or callee)
        twin = types.FunctionType(with_redirected_calls(function.__code__, redirect), function.__globals__)
        for _ in range(20):  # Often enough for the interpreter to specialise the instructions.
            assert twin(argument) == function(argument)
        assert called and (function is textwrap.dedent or abs in called)
