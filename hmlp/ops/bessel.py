"""scipy.special's Bessel functions of orders 0 and 1, in terms of the graph's operations.

Each is a series in x^2 up to a cut, and past it a polynomial in a variable t that runs from -1 at the cut to 1
at infinity. As in SciPy, float32 is computed in float64, but here with shorter polynomials.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.ops.bessel_polynomials import CUTS, POLES, POLYNOMIALS
from hmlp.ops.kinds import FLOAT64
from hmlp.ops.recorder import Recorder

Polynomial = Callable[[str, Any], Any]  # Takes the name of one, and its variable.


def _mapped(x: Any, family: str) -> Any:
    return 1 - 2 * (CUTS[family] + POLES[family]) / (x + POLES[family])


def _wave(p: Polynomial, x: Any, first: Any, second: Any) -> Any:
    """J from (cos x, sin x) and Y from (sin x, -cos x). No phase is added to x, which would round it."""
    t = _mapped(x, "j")
    return (p("u", t) * first + p("v", t) * second) / np.sqrt(x)


def _singular(p: Polynomial, x: Any, order: int, name: str, residue: float) -> Any:
    """Y or K near 0. `residue` is that of order 1."""
    square = x * x
    series = np.log(x) * p(f"{name}_log", square) + p(f"{name}_rest", square)
    return np.where(x == 0, residue * math.inf, (residue + square * series) / x) if order else series


def _exp(x: Any) -> Any:
    """For x >= 0. The graph's own exp leaves no room for further errors within 4 ulp."""
    return np.expm1(x) + 1


def _j(p: Polynomial, x: Any, order: int) -> Any:
    size = abs(x)
    near, far = p("j", x * x), _wave(p, size, np.cos(size), np.sin(size))
    if order:
        near, far = x * near, np.where(x < 0, -far, far)
    return np.where(size <= CUTS["j"], near, far)


def _y(p: Polynomial, x: Any, order: int) -> Any:
    return np.where(x <= CUTS["j"], _singular(p, x, order, "y", -2 / math.pi), _wave(p, x, np.sin(x), -np.cos(x)))


def _i(p: Polynomial, x: Any, order: int, is_scaled: bool = False) -> Any:
    size = abs(x)
    near, far = p("i", x * x), p("i_far", _mapped(size, "i")) / np.sqrt(size)
    if order:
        near, far = (x + 0) * near, np.copysign(far, x)  # SciPy's is 0 at -0.
    near, far = (near / _exp(size), far) if is_scaled else (near, far * _exp(size))
    return np.where(size <= CUTS["i"], near, far)


def _k(p: Polynomial, x: Any, order: int, is_scaled: bool = False) -> Any:
    near, far = _singular(p, x, order, "k", 1.0), p("k_far", _mapped(x, "k")) / np.sqrt(x)
    if is_scaled:
        return np.where(x <= CUTS["k"], near * _exp(x), far)
    is_large = x > 700  # e^x overflows before the result is 0, so e^64 is taken out of it.
    far = far / _exp(np.where(is_large, x - 64, x)) * np.where(is_large, math.exp(-64), 1)
    return np.where(x <= CUTS["k"], near, far)


def _build(formula: Callable[[Polynomial, Any, int], Any], order: int, r: Recorder, x: int) -> int:
    def polynomial(name: str, variable: Any) -> Any:
        highest_first = [r.param(c.hex(), c, FLOAT64) for c in POLYNOMIALS[name, order, r.dtype(x).itemsize][::-1]]
        node = functools.reduce(lambda total, c: r.math("fma", total, variable._node, c), highest_first)
        return r.symbol(node, "float64")

    return r.cast(formula(polynomial, r.symbol(r.cast(x, FLOAT64), "float64"), order)._node, r.dtype(x))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "j{}": _j,
    "y{}": _y,
    "i{}": _i,
    "i{}e": functools.partial(_i, is_scaled=True),
    "k{}": _k,
    "k{}e": functools.partial(_k, is_scaled=True),
}
# By the ufunc's name: from a float node to that of the result.
BESSEL: dict[str, Callable[[Recorder, int], int]] = {
    name.format(order): functools.partial(_build, formula, order)
    for name, formula in _FORMULAS.items()
    for order in (0, 1)
}
