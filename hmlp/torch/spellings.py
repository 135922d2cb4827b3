"""PyTorch's functions and methods on symbols. They get `dim` and `keepdim` under NumPy's names."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import scipy.special
import torch

from hmlp.gradients.spellings import ACTIVATIONS, NUMPY, SPECIAL, Spellings, by_identity


def _norm(x: Any, p: Any = 2, axis: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.norm(x, None if p == "fro" else p, axis=axis, keepdims=keepdims)


def _linalg_norm(x: Any, ord: Any = 2, axis: Any = None, keepdims: bool = False) -> Any:
    return _norm(x, ord, axis, keepdims)


def _extreme(of_two: Any, of_all: Any) -> Any:
    def extreme(x: Any, other: Any = None) -> Any:
        if type(other) is int:
            raise TypeError("torch.min and torch.max along a dim give indices too; use amin or amax")
        return of_all(x) if other is None else of_two(x, other)

    return extreme


def _spread(function: Any) -> Any:
    return lambda x, axis=None, *, correction=1, keepdims=False: function(
        x, axis=axis, ddof=correction, keepdims=keepdims
    )


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * scipy.special.ndtr(x)
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def _normalize(x: Any, p: Any = 2, axis: Any = -1, eps: float = 1e-12) -> Any:
    return x / np.maximum(_norm(x, p, axis), eps)


def _never_in_place(function: Any) -> Any:
    return lambda *args, inplace=False, **options: function(*args, **options)


_OWN: Spellings = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": operator.pow,
    "mv": np.matmul,
    **{name: getattr(operator, name) for name in "eq ne lt le gt ge".split()},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": np.clip,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "norm": _norm,
    "dist": lambda x, y, p=2: _norm(x - y, p),
    "lgamma": scipy.special.gammaln,
    "nan_to_num": lambda x, nan=0.0, posinf=None, neginf=None: np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf),
    "clone": lambda x: +x,
    **{name: SPECIAL[name] for name in ("erf", "erfc", "logit", "xlogy")},
    **{name: ACTIVATIONS[name] for name in ("relu", "sigmoid")},
}
_AS_IN_NUMPY = "sum prod mean min max any all var std".split()

# A vector's own methods keep NumPy's meaning, so that a function is the same here as at the top level.
METHODS: Spellings = (
    {name: f for name, f in (NUMPY | _OWN).items() if hasattr(torch.Tensor, name) and name != "where"}
    | {name: getattr(np, name) for name in _AS_IN_NUMPY}
    | {"float": lambda x: x.astype(np.float32), "double": lambda x: x.astype(np.float64)}
)

_FUNCTIONAL: Spellings = {name: _never_in_place(function) for name, function in ACTIVATIONS.items()} | {
    "softplus": _softplus,
    "gelu": _gelu,
    "normalize": _normalize,
    "linear": lambda x, weight, bias=None: weight @ x if bias is None else weight @ x + bias,
    "cosine_similarity": lambda x, y, axis=-1, eps=1e-8: _normalize(x, 2, axis, eps) @ _normalize(y, 2, axis, eps),
}
_BESSEL: Spellings = {
    **{f"bessel_{name}": getattr(scipy.special, name) for name in ("j0", "j1", "y0", "y1")},
    **{f"modified_bessel_{name}": getattr(scipy.special, name) for name in ("i0", "i1", "k0", "k1")},
    **{f"scaled_modified_bessel_{name}": getattr(scipy.special, f"{name}e") for name in ("k0", "k1")},
}
_OF_MODULE: Spellings = {
    "cat": np.concatenate,
    "min": _extreme(np.minimum, np.min),
    "max": _extreme(np.maximum, np.max),
    "var": _spread(np.var),
    "std": _spread(np.std),
    "tensor": np.array,
    "as_tensor": np.array,
}

FUNCTIONS = by_identity(
    [
        (torch, NUMPY | _OWN | _OF_MODULE),
        (torch.special, NUMPY | SPECIAL | _BESSEL),
        (torch.linalg, {"norm": _linalg_norm, "vector_norm": _linalg_norm, "cross": np.cross, "vecdot": np.vecdot}),
        (torch.nn.functional, _FUNCTIONAL),
        (torch.Tensor, {"__getitem__": operator.getitem}),
    ]
)
