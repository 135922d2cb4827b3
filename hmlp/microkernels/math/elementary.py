"""The elementary functions of floats, by their ufuncs' names.

Those written here as vector code are within 4 ulp, with or without a fused multiply-add, and right at
infinities, NaN, signed zeros and subnormals. A lane's result never depends on the other lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hmlp.jit.ir import F32, F64, Value
from hmlp.microkernels.lanes import c_function, each_lane
from hmlp.microkernels.math import angles, exponentials
from hmlp.microkernels.math.floats import at_least, fabs, isinf, sqrt


def hypot(x: Value, y: Value) -> Value:
    if x.dtype == F32:
        first, second = x.cast(F64), y.cast(F64)
        length = sqrt(first * first + second * second).cast(F32)
    else:
        # A power of two brings the larger square into range.
        size, one = at_least(fabs(x), fabs(y)), x.code.constant(1, F64)
        huge, tiny, factor = size > 2.0**500, size < 2.0**-450, 2.0**600
        scale = huge.select(1 / factor, tiny.select(factor, one))
        first, second = x * scale, y * scale
        length = sqrt(first * first + second * second) * huge.select(factor, tiny.select(1 / factor, one))
    return (isinf(x) | isinf(y)).select(math.inf, length)


def _from_c(name: str) -> Callable[[Value], Value]:
    return lambda x: each_lane(c_function(name), x)[0]


_EXPONENTIALS = "exp exp2 expm1 log log2 log10 log1p logaddexp power sinh cosh tanh arcsinh arccosh arctanh"

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(exponentials, name) for name in _EXPONENTIALS.split()},
    **{name: getattr(angles, name) for name in "sin cos tan arcsin arccos arctan arctan2".split()},
    **{name: _from_c(name) for name in ("cbrt", "erf", "erfc")},
    "hypot": hypot,
    "gamma": _from_c("tgamma"),
    "gammaln": lambda x: isinf(x).select(x, _from_c("lgamma")(x)),  # SciPy's is -inf at -inf.
}
