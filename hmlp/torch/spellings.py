"""PyTorch's functions and methods on symbols. They get `dim` and `keepdim` under NumPy's names."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import scipy.special
import torch

from hmlp.gradients.spellings import ACTIVATIONS, NUMPY, SOFTMAX, SPECIAL, Spellings, by_identity, detached, gelu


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
    def spread(x: Any, axis: Any = None, unbiased: Any = None, keepdims: bool = False, *, correction: int = 1) -> Any:
        axis, unbiased = (None, axis) if type(axis) is bool else (axis, unbiased)  # As in `torch.std(x, False)`.
        return function(x, axis=axis, ddof=correction if unbiased is None else int(unbiased), keepdims=keepdims)

    return spread


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise TypeError("dropout in an op would drop the same elements for every pair; apply it beforehand")
    return x


def _layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = (x - np.mean(x)) / np.sqrt(np.var(x) + eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _embedding(index: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, **options: Any) -> Any:
    if max_norm is not None or options.get("scale_grad_by_freq"):
        raise TypeError("an embedding with max_norm or scale_grad_by_freq must be looked up beforehand")
    row = weight[index]
    return row if padding_idx is None else np.where(index == padding_idx % len(weight), detached(row), row)


def _along_a_dim(function: Any) -> Any:
    return lambda x, axis=-1, _stacklevel=None, dtype=None: function(x if dtype is None else x.astype(dtype), axis)


def _normalize(x: Any, p: Any = 2, axis: Any = -1, eps: float = 1e-12) -> Any:
    return x / np.maximum(_norm(x, p, axis), eps)


def _with_inplace(function: Any) -> Any:
    def activation(x: Any, *args: Any, inplace: bool = False, **options: Any) -> Any:
        result = function(x, *args, **options)
        return np.positive(result, out=x) if inplace and x.ndim else result

    return activation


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
    "detach": detached,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "pairwise_distance": lambda x, y, p=2.0, eps=1e-6, keepdims=False: _norm(x - y + eps, p, None, keepdims),
    **SOFTMAX,
    **{name: SPECIAL[name] for name in ("erf", "erfc", "logit", "xlogy")},
    **{name: ACTIVATIONS[name] for name in ("relu", "sigmoid")},
}
_AS_IN_NUMPY = "sum prod mean min max any all var std".split()

# A vector's own methods keep NumPy's meaning, so that a function is the same here as at the top level.
METHODS: Spellings = (
    {name: f for name, f in (NUMPY | _OWN).items() if hasattr(torch.Tensor, name)}
    | {name: getattr(np, name) for name in _AS_IN_NUMPY}
    | {"where": lambda x, condition, other: np.where(condition, x, other)}
    | {"to": lambda x, dtype: x.astype(str(dtype).removeprefix("torch."))}
    | {"float": lambda x: x.astype(np.float32), "double": lambda x: x.astype(np.float64)}
)

_FUNCTIONAL: Spellings = {name: _with_inplace(function) for name, function in ACTIVATIONS.items()} | {
    "softplus": _softplus,
    "gelu": lambda x, approximate="none": gelu(x, approximate != "none"),
    **{name: _along_a_dim(SOFTMAX[name]) for name in ("softmax", "log_softmax")},
    "dropout": _dropout,
    "layer_norm": _layer_norm,
    "embedding": _embedding,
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
        (torch.special, NUMPY | SPECIAL | SOFTMAX | _BESSEL),
        (torch.linalg, {"norm": _linalg_norm, "vector_norm": _linalg_norm, "cross": np.cross, "vecdot": np.vecdot}),
        (torch.nn.functional, _FUNCTIONAL),
        (torch.Tensor, {"__getitem__": operator.getitem}),
    ]
)
