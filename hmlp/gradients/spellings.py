"""The functions that PyTorch and JAX both have, on symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import scipy.special

from hmlp.ops.derivatives.rules import as_constant
from hmlp.ops.vectors import elementwise

Spellings = dict[str, Callable[..., Any]]

_NUMPY = """
    abs absolute acos acosh add all amax amin any arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil clip concat concatenate copysign cos cosh
    count_nonzero cross deg2rad divide dot exp exp2 expm1 floor floor_divide fmax fmin fmod greater
    greater_equal heaviside hstack hypot i0 inner isclose isfinite isinf isnan isneginf isposinf less less_equal log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul maximum mean minimum multiply
    negative not_equal positive pow prod rad2deg reciprocal remainder round sign signbit sin sinc sinh sqrt
    square stack subtract sum tan tanh true_divide trunc vdot where
"""
_SPECIAL = "entr erf erfc expit gammaln i0 i0e i1 i1e logit ndtr xlog1py xlogy"


def _full_like(x: Any, fill_value: Any) -> Any:
    return np.full_like(x, fill_value) if x.ndim else np.where(False, x, fill_value)


NUMPY: Spellings = {name: getattr(np, name) for name in _NUMPY.split()} | {
    "full_like": _full_like,
    "zeros_like": lambda x: _full_like(x, False),
    "ones_like": lambda x: _full_like(x, True),
}
SPECIAL: Spellings = {name: getattr(scipy.special, name) for name in _SPECIAL.split()}
ACTIVATIONS: Spellings = {
    "relu": lambda x: np.where(x <= 0, 0, x),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "tanh": np.tanh,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    **dict.fromkeys(("logsigmoid", "log_sigmoid"), lambda x: -np.logaddexp(-x, 0)),
}


def gelu(x: Any, approximate: bool = True) -> Any:
    if not approximate:
        return x * scipy.special.ndtr(x)
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def detached(x: Any) -> Any:
    """A symbol or a vector, with no derivative."""
    r = x._recorder
    of_element = lambda each: as_constant(each, each) if r.dtype(each._node).kind in "fc" else each
    return of_element(x) if x.ndim == 0 else elementwise(r, of_element, [x])


def _peak(x: Any, axis: Any) -> Any:
    """What to take from a vector so that its exponentials stay in range."""
    greatest = np.max(x, axis=axis)
    return detached(np.where(np.isinf(greatest), 0, greatest))


def _softmax(x: Any, axis: Any = -1) -> Any:
    powers = np.exp(x - _peak(x, axis))
    return powers / np.sum(powers)


def _log_softmax(x: Any, axis: Any = -1) -> Any:
    lowered = x - _peak(x, axis)
    return lowered - np.log(np.sum(np.exp(lowered)))


def _logsumexp(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    peak = _peak(x, axis)
    return peak + np.log(np.sum(np.exp(x - peak), keepdims=keepdims))


SOFTMAX: Spellings = {"softmax": _softmax, "log_softmax": _log_softmax, "logsumexp": _logsumexp}


def by_identity(tables: Iterable[tuple[Any, Mapping[str, Any]]]) -> dict[int, Callable[..., Any]]:
    """From each namespace with its spellings: those that it has, by the id of its function."""
    return {id(getattr(space, name)): f for space, table in tables for name, f in table.items() if hasattr(space, name)}
