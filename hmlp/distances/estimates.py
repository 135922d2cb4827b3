"""The default V and VI, from the spread of the points, and the data for which there are none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.distances.embeddings import Population, covariance, mean, variances


def default_variances(population: Population) -> np.ndarray:
    if not any(map(len, population)):  # There is nothing to measure either.
        return np.ones(population[0].shape[1])
    return checked_variances(variances(population), sum(map(len, population)), "V")


def default_inverse_covariance(population: Population) -> np.ndarray:
    count, dimension = sum(map(len, population)), population[0].shape[1]
    if not count:
        return np.eye(dimension)
    check_count(count, dimension, "VI")
    return inverse_covariance(covariance(population), count, mean(population), [x.dtype for x in population])


def check_count(count: int, dimension: int, name: str) -> None:
    if count <= (dimension if name == "VI" else 1):
        raise ValueError(f"{name} cannot be estimated from {count} points with {dimension} coordinates; pass it")


def checked_variances(spread: np.ndarray, count: int, name: str) -> np.ndarray:
    """The variances of `count` points, if they can be divided by. `name` is the parameter to be estimated."""
    check_count(count, len(spread), name)
    for column in np.flatnonzero(~np.isfinite(spread)):
        raise ValueError(
            f"{name} cannot be estimated, because the variance of column {column} is not finite; "
            f"remove that column's NaN, infinite or huge values, or pass {name}"
        )
    for column in np.flatnonzero(spread == 0):
        cause = f"column {column} of the points is constant"
        if name == "VI":
            raise _singular(cause)
        raise ValueError(f"V cannot be estimated, because {cause}; drop that column, or pass V")
    return spread


def inverse_covariance(spread: np.ndarray, count: int, centre: np.ndarray, dtypes: Sequence[np.dtype]) -> np.ndarray:
    """The inverse of the covariance of `count` points of these `dtypes`, whose mean is `centre`.

    It is singular if, along some axis, the points vary no more than rounding alone would make them.
    """
    deviations = np.sqrt(checked_variances(np.diag(spread), count, "VI"))
    along_axes, axes = np.linalg.eigh(spread / deviations / deviations[:, None])
    from_sums = np.finfo(np.float64).eps * (count / 4 + len(spread) * along_axes.max(initial=0))
    # Each coordinate was rounded when it was stored. The cap spares exact points far from the origin.
    eps = max((float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f"), default=0.0)
    roundings = eps * np.hypot(1, centre / deviations)
    from_storage = np.minimum(((axes * roundings[:, None]) ** 2).sum(axis=0), eps**0.5)
    for axis in axes.T[along_axes <= from_sums + from_storage]:
        raise _singular(f"column {abs(axis).argmax()} of the points follows from the others")
    return np.linalg.inv(spread)


def _singular(cause: str) -> Exception:
    return np.linalg.LinAlgError(
        f"VI cannot be estimated, because the covariance is singular: {cause}; drop that column, or pass VI"
    )
