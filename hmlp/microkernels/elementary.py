"""Elementary functions of float32 and float64 vectors."""

from __future__ import annotations

from collections.abc import Callable

from hmlp.microkernels.ir import Value
from hmlp.microkernels.lanes import c_function, each_lane


def _scalar(name: str) -> Callable[..., Value]:
    return lambda *args: each_lane(c_function(name), *args)[0]


def _logaddexp(x: Value, y: Value) -> Value:
    gap = x.eq(y).select(0, (x - y).intrinsic("fabs"))
    return (x > y).select(x, y) + _scalar("log1p")(_scalar("exp")(-gap))


_SAME = "cbrt hypot exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc"
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _scalar(name) for name in _SAME.split()},
    **{f"arc{name}": _scalar(f"a{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},
    "power": _scalar("pow"),
    "gamma": _scalar("tgamma"),
    "gammaln": _scalar("lgamma"),
    "logaddexp": _logaddexp,
}
hypot = FUNCTIONS["hypot"]
