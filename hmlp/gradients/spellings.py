"""The functions that PyTorch and JAX both have, on symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import scipy.special

Spellings = dict[str, Callable[..., Any]]

_NUMPY = """
    abs absolute acos acosh add all amax amin any arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil clip concat concatenate copysign cos cosh
    count_nonzero cross deg2rad divide dot exp exp2 expm1 floor floor_divide fmax fmin fmod full_like greater
    greater_equal heaviside hstack hypot i0 inner isclose isfinite isinf isnan isneginf isposinf less less_equal log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul maximum mean minimum multiply
    negative not_equal ones_like positive pow prod rad2deg reciprocal remainder round sign signbit sin sinc sinh sqrt
    square stack subtract sum tan tanh true_divide trunc vdot where zeros_like
"""
_SPECIAL = "entr erf erfc expit gammaln i0 i0e i1 i1e logit ndtr xlog1py xlogy"

NUMPY: Spellings = {name: getattr(np, name) for name in _NUMPY.split()}
SPECIAL: Spellings = {name: getattr(scipy.special, name) for name in _SPECIAL.split()}
ACTIVATIONS: Spellings = {
    "relu": lambda x: np.where(x <= 0, 0, x),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "tanh": np.tanh,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
}


def by_identity(tables: Iterable[tuple[Any, Mapping[str, Any]]]) -> dict[int, Callable[..., Any]]:
    """From each namespace with its spellings: those that it has, by the id of its function."""
    return {id(getattr(space, name)): f for space, table in tables for name, f in table.items() if hasattr(space, name)}
