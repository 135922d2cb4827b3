"""NumPy's ufuncs on complex numbers, held as a real and an imaginary plane."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hmlp.jit.ir import F64, I32, Value, Variable
from hmlp.microkernels.lanes import Planes, complex_function, each_lane, patched
from hmlp.microkernels.math import angles, elementary, exponentials, floats
from hmlp.microkernels.math.floats import copysign, fabs, isfinite, isinf, isnan


def _select(condition: Value, yes: Sequence[Value | float], no: Planes) -> Planes:
    return condition.select(yes[0], no[0]), condition.select(yes[1], no[1])


def _multiply(x: Planes, y: Planes) -> Planes:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _fma(x: Planes, y: Planes, z: Planes) -> Planes:
    # Negating after any broadcast lets the sign become part of the instruction.
    left, right = x[1].code.align(x[1], y[1])
    return (-left).fma(right, x[0].fma(y[0], z[0])), x[1].fma(y[0], x[0].fma(y[1], z[1]))


def _divide(x: Planes, y: Planes) -> Planes:
    """Smith's method: dividing through by the divisor's larger part avoids overflow."""
    flat = fabs(y[0]) >= fabs(y[1])
    large, small = _select(flat, y, y[::-1])
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real, imaginary = x[0] * ratio, x[1] * ratio
    top = _select(flat, (x[0] + imaginary, x[1] - real), (real + x[1], imaginary - x[0]))
    return _select(_is_zero(y), (x[0] / 0.0, x[1] / 0.0), (top[0] * scale, top[1] * scale))


def _is_zero(z: Planes) -> Value:
    return z[0].eq(0) & z[1].eq(0)


def _isnan(z: Planes) -> Value:
    return isnan(z[0]) | isnan(z[1])


def _before(x: Planes, y: Planes, or_equal: bool) -> Value:
    """NumPy's order: by real part, then by imaginary part. Nothing with a NaN is ordered."""
    tied = x[0].eq(y[0]) & (x[1] <= y[1] if or_equal else x[1] < y[1])
    return ((x[0] < y[0]) & ~isnan(x[1]) & ~isnan(y[1])) | tied


def _sign(z: Planes) -> Planes:
    size = elementary.hypot(*z)
    real, imaginary = isinf(z[0]), isinf(z[1])
    result = _select(size.eq(0), (0, 0), (z[0] / size, z[1] / size))
    result = _select(isinf(size), (0, copysign(1, z[1])), result)
    result = _select(real, (copysign(1, z[0]), 0), result)
    return _select(real & imaginary, (math.nan, math.nan), result)


def _scalar(ufunc: np.ufunc) -> Callable[[Planes], Planes]:
    return lambda z: each_lane(complex_function(ufunc), *z)


def _exp(z: Planes) -> Planes:
    size, (sine, cosine) = exponentials.close_exp(z[0]), angles.sin_and_cos(z[1])
    usual = isfinite(size) & isfinite(z[1]) & ~angles.is_far(z[1])
    return patched((size * cosine, size * sine), ~usual, complex_function(np.exp), *z)


def _sqrt(z: Planes) -> Planes:
    x, y = (part.cast(F64) for part in z)
    square = x * x + y * y
    large = floats.sqrt((floats.sqrt(square) + fabs(x)) * 0.5)
    small = _is_zero(z).select(0, fabs(y) / (large + large))
    real, imaginary = (part.cast(z[0].dtype) for part in _select(x < 0, (small, large), (large, small)))
    usual = _is_zero(z) | ((square > 2.0**-960) & isfinite(square))
    return patched((real, copysign(imaginary, z[1])), ~usual, complex_function(np.sqrt), *z)


def _power(z: Planes, w: Planes) -> Planes:
    return each_lane(_scalar_power, *z, *w)


def _scalar_power(*parts: Value) -> Planes:
    """Whole exponents below 100 are multiplied out, in NumPy's order, so that small cases are exact."""
    code, z, w = parts[0].code, parts[:2], parts[2:]
    one = code.constant(1, z[0].dtype), code.constant(0, z[0].dtype)
    result, square = [Variable(part) for part in one], [Variable(part) for part in z]

    def get(variables: list[Variable]) -> Planes:
        return variables[0].get(), variables[1].get()

    def put(variables: list[Variable], planes: Planes) -> None:
        for variable, plane in zip(variables, planes, strict=True):
            variable.set(plane)

    for whole in code.either(w[1].eq(0) & (fabs(w[0]) < 100) & floats.rint(w[0]).eq(w[0])):
        if whole:
            count = fabs(w[0]).cast(I32)
            with code.loop(0, 7) as bit:
                with code.when(((count >> bit.cast(I32)) & 1).ne(0)):
                    put(result, _multiply(get(result), get(square)))
                put(square, _multiply(get(square), get(square)))
            power = _select(w[0] < 0, _divide(one, get(result)), get(result))
            for exponent, direct in enumerate((z, _multiply(z, z), _multiply(z, _multiply(z, z))), 1):
                power = _select(w[0].eq(exponent), direct, power)
            put(result, power)
        else:
            put(result, complex_function(np.power)(*parts))
    of_zero = (w[0] > 0).select(one[1], math.nan)
    return _select(_is_zero(w), one, _select(_is_zero(z), (of_zero, of_zero), get(result)))


def _scaled(z: Planes, factor: float) -> Planes:
    return z[0] * factor, z[1] * factor


def _expm1(z: Planes) -> Planes:
    real = elementary.FUNCTIONS
    size, half = exponentials.close_exp(z[0]), real["sin"](z[1] / 2)
    return real["expm1"](z[0]) * real["cos"](z[1]) - 2 * half * half, size * real["sin"](z[1])


def _log1p(z: Planes) -> Planes:
    real, shifted = elementary.FUNCTIONS, z[0] + 1
    return real["log"](elementary.hypot(shifted, z[1])), real["arctan2"](z[1], shifted)


_SCALAR = "log sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh".split()

_FUNCTIONS: dict[str, Callable[..., Planes]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "subtract": lambda x, y: (x[0] - y[0], x[1] - y[1]),
    "negative": lambda z: (-z[0], -z[1]),
    "multiply": _multiply,
    "fma": _fma,
    "divide": _divide,
    "power": _power,
    "absolute": lambda z: (elementary.hypot(*z),),
    "sign": _sign,
    "rint": lambda z: (floats.rint(z[0]), floats.rint(z[1])),
    "less": lambda x, y: (_before(x, y, False),),
    "less_equal": lambda x, y: (_before(x, y, True),),
    "equal": lambda x, y: (x[0].eq(y[0]) & x[1].eq(y[1]),),
    "not_equal": lambda x, y: (x[0].ne(y[0]) | x[1].ne(y[1]),),
    "minimum": lambda x, y: _select(_isnan(x) | _before(x, y, True), x, y),
    "maximum": lambda x, y: _select(_isnan(x) | _before(y, x, True), x, y),
    "fmin": lambda x, y: _select(_isnan(y) | _before(x, y, True), x, y),
    "fmax": lambda x, y: _select(_isnan(y) | _before(y, x, True), x, y),
    "isnan": lambda z: (_isnan(z),),
    "isinf": lambda z: (isinf(z[0]) | isinf(z[1]),),
    "isfinite": lambda z: (isfinite(z[0]) & isfinite(z[1]),),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log2": lambda z: _scaled(_scalar(np.log)(z), math.log2(math.e)),
    "log10": lambda z: _scaled(_scalar(np.log)(z), math.log10(math.e)),
    "log1p": _log1p,
    **{name: _scalar(getattr(np, name)) for name in _SCALAR},
}

_COSTS = {
    **dict.fromkeys(("real", "imag"), 0),
    **dict.fromkeys(("add", "subtract", "negative", "cast", "select"), 2),
    "fma": 4,
    **dict.fromkeys(("divide", "absolute", "sign", "sqrt"), 40),
    **dict.fromkeys(("exp", "exp2", "expm1", "log1p"), 100),
    **dict.fromkeys((*_SCALAR, "log2", "log10", "power", "call"), 600),
}


def cost(name: str) -> int:
    return _COSTS.get(name, 6)


def apply(name: str, args: Sequence[Planes]) -> Planes:
    """The ufunc of that name, or `fma`."""
    planes = _FUNCTIONS[name](*args)
    return tuple(planes[0].code.align(*planes))
