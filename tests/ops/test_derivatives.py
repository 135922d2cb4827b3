"""The rules against differences of NumPy's own functions. Graphs are evaluated by the interpreter, not compiled."""

import numpy as np
import pytest
import scipy.special

from hmlp.gradients.drafts import drafting
from hmlp.ops import kinds, ufuncs
from hmlp.ops.derivatives.reverse import gradient
from hmlp.ops.derivatives.rules import PARTIALS, STEPS
from hmlp.ops.graph import UFUNCS
from hmlp.ops.trace import trace
from hmlp.ops.vectors import Point
from tests.support.interpreter import evaluate

ON_BITS = "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count"
TESTS = "less less_equal equal not_equal isnan isinf isfinite signbit"
SMOOTH = sorted((UFUNCS | ufuncs._DERIVED.keys()) - {*ON_BITS.split(), *TESTS.split()})


def slopes(function, x, order=1):
    """The derivative by each element of x, or for order 2 that of the derivatives' sum."""
    x = np.array(x, float)
    traced = trace(function, "f", (("x", Point("row", "float64", len(x))),))
    with drafting() as d, np.errstate(all="ignore"):
        array = x[None]
        (root,) = d.include(traced.op._replace(values=[array if type(v) is Point else v for v in traced.op.values]))
        for _ in range(order):
            found = gradient(d.r, root._node, lambda value: value is array)
            root = sum(
                (d.total(d.r.typed(node) + 0 * d.r.typed(d.r.nodes[load][2][2])) for load, node in found.items()),
                d.number(0, float),
            )
        result = np.zeros(len(x))
        for load, node in found.items():
            symbols = list(map(d.r.typed, (d.r.nodes[load][2][2], node)))
            for index in d.free(*symbols) or [None]:
                for at in range(d.length(index)) if index else [None]:
                    place, value = evaluate(d.op(d.replaced(symbols, {index: d.number(at)} if index else {})), row=0)
                    result[place] += value
    return result


def differences(function, x, step=1e-5):
    x = np.array(x, float)
    return [(function(x + h) - function(x - h)) / (2 * step) for h in step * np.eye(len(x))]


def test_every_float_operation_has_a_rule():
    assert UFUNCS - {*ON_BITS.split(), *TESTS.split()} <= PARTIALS.keys() | STEPS


@pytest.mark.parametrize("name", SMOOTH)
def test_first_and_second_derivatives(name):
    ufunc, checked = scipy.special.i0 if name == "i0" else getattr(np, name, None) or getattr(scipy.special, name), 0
    assert kinds.resolve(ufunc, ("float64",) * ufunc.nin)[1] == "float64"
    function = lambda x: ufunc(*x)
    for x in ([0.37, 0.81], [1.73, 0.45], [-0.62, 2.2], [-2.3, -1.4], [12.7, 3.1]):
        with np.errstate(all="ignore"):
            if not np.isfinite(function(x := x[: ufunc.nin])):
                continue
        checked += 1
        np.testing.assert_allclose(slopes(function, x), differences(function, x), 1e-6, 1e-8)
        second = differences(lambda x: slopes(function, x).sum(), x)
        np.testing.assert_allclose(slopes(function, x, 2), second, 1e-5, 1e-7)
    assert checked


M = np.random.default_rng(0).normal(size=(5, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum((x - x.mean()) ** 3) / x.std(),
        lambda x: np.prod(x) + x.max() * x.min(),
        lambda x: np.linalg.norm(M @ np.tanh(M.T @ x), 3),
        lambda x: x[1:] @ x[:-1] + x[::-1] @ x + x[2] * np.sum(np.concatenate([x[:2], x * x])),
        lambda x: np.interp(x[0], np.linspace(-3, 3, 5), x) + np.sum(np.where(x > 0, np.log(x), x * x)),
        lambda x: np.sum(x) + np.sum(np.ones_like(x) * x[0] ** 2),
    ],
)
def test_vectors(function):
    x = M[0]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(slopes(function, x), differences(function, x), 1e-6, 1e-8)
    np.testing.assert_allclose(slopes(function, x, 2), differences(lambda x: slopes(function, x).sum(), x), 1e-5, 1e-7)


@pytest.mark.parametrize("x", [[2, 0, 3, 5, 1, 4], [2, 0, 3, 0, 1, 4], [2, 0, 3, 0, 0, 4]])
def test_a_product_with_zeros(x):
    np.testing.assert_allclose(slopes(np.prod, x), differences(np.prod, x), atol=1e-7)
    np.testing.assert_allclose(slopes(np.prod, x, 2), differences(lambda x: slopes(np.prod, x).sum(), x), atol=1e-7)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.sqrt(x[0]) + abs(x[1]) + np.cbrt(x[2]) + x[3] ** 0.3, [0, 0, 0, 0], [0, 0, 0, 0]),
        (lambda x: np.linalg.norm(x) + np.linalg.norm(x, 3) + np.hypot(x[0], x[1]), [0] * 6, [0] * 6),
        (lambda x: np.log(x[0]) if x[0] > 0 else 2 * x[0], [0], [2]),
        (lambda x: np.sum(np.where(x > 0, np.sqrt(x) / x, 0)), [-1, 0, np.nan, 4, 1], [0, 0, 0, -1 / 16, -1 / 2]),
        (lambda x: x.max(), [1, 3, 3], [0, 1, 0]),
        (lambda x: x.min(), [5, 1, 4, 1, 1, 2], [0, 1, 0, 0, 0, 0]),
        (lambda x: scipy.special.expit(x[0]), [-1000], [0]),
        (lambda x: np.logaddexp(x[0], x[1]), [-np.inf, -np.inf], [0, 0]),
        (lambda x: np.float16(x[0]) * 3.0, [0.3], [3]),
    ],
)
def test_kinks_ties_and_dead_branches(function, x, expected):
    np.testing.assert_array_equal(slopes(function, x), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: abs(x[0] + 1j), "complex"), (lambda x: (x[0].view(np.int64) >> 1).view(np.float64), "bits")],
)
def test_what_has_no_derivative_is_refused(function, message):
    with pytest.raises(TypeError, match=message):
        slopes(function, [1.5])
