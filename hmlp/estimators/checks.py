"""Checks that the estimators share."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_scalar
from sklearn.utils.validation import validate_data

from hmlp.gate.arrays import as_array

_SCIKIT_LEARN_ALIASES = {"p": "minkowski", "infinity": "chebyshev"}


def _gated(x: Any, name: str) -> Any:
    """`as_array`, but for what scikit-learn's protocol needs: objects that are numbers, and columns' names."""
    if x is None or (type(x) is np.ndarray and x.dtype == object) or _has_boxed_columns(x):
        return x
    array = as_array(x, name)
    return x if hasattr(x, "columns") else array


def _has_boxed_columns(x: Any) -> bool:
    """Whether `x` is pandas data in which numbers may be held as objects or categories."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(x, pandas.DataFrame | pandas.Series | pandas.Index | pandas.Categorical):
        return False
    return any(str(dtype) in ("object", "category") for dtype in (x.dtypes if x.ndim == 2 else [x.dtype]))


def points(estimator: Any, X: Any, metric: Any, **keywords: Any) -> Any:
    """scikit-learn's `validate_data`. Points become floats, unless that rounds them or `metric` is a user's."""
    if "y" in keywords:
        keywords["y"] = _gated(keywords["y"], "y")
    dtype = [np.float64, np.float32, np.int64, np.uint64] if isinstance(metric, str) else "numeric"
    return validate_data(estimator, _gated(X, "X"), **{"dtype": dtype} | keywords)


def lower_case(name: Any) -> Any:
    """A metric or a kernel, which need not be a name, in the form in which it is compared with names."""
    return name.lower() if isinstance(name, str) else name


def translated(metric: Any, metric_params: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """A metric and its parameters, from scikit-learn's spelling to that of `hmlp.cdist`."""
    metric, params = lower_case(metric), dict(metric_params or {})
    if metric == "mahalanobis" and (covariance := params.pop("V", None)) is not None:
        params.setdefault("VI", np.linalg.inv(as_array(covariance, "V")))
    return _SCIKIT_LEARN_ALIASES.get(metric, metric) if isinstance(metric, str) else metric, params


def sample_weights(sample_weight: Any, count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(count, sample_weight)
    sample_weight = _gated(sample_weight, "sample_weight")
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), but has shape {weights.shape}")
    if (weights < 0).any():
        raise ValueError("sample_weight must not be negative")
    if not weights.any():
        raise ValueError("sample_weight must have at least one weight above zero")
    return weights


def one_of(value: Any, name: str, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def positive_integer(value: Any, name: str) -> None:
    check_scalar(value, name, Integral, min_val=1)
