"""What each of `pairwise`'s reductions means, on the whole (m, n) or (m, n, r) array of f's values."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

_NAMES = ("sum", "min", "max", "logsumexp", "argmin", "argmax", "softmax")


def check_reduction(reduce: Any) -> None:
    """A `TopK` and a `Histogram` are known by their fields."""
    has_fields = hasattr(reduce, "largest") or hasattr(reduce, "edges")
    if reduce is not None and not has_fields and not (isinstance(reduce, str) and reduce in _NAMES):
        error = ValueError if isinstance(reduce, str) else TypeError
        raise error(f"reduce must be None, a TopK, a Histogram or one of {', '.join(_NAMES)}, not {reduce!r}")


def reduced(reduce: Any, arrays: list[np.ndarray], dtypes: list[np.dtype], is_tuple: bool) -> Any:
    """`arrays` has one for each member of f's result. `dtypes` are theirs, but for float16 held as float32."""
    if hasattr(reduce, "edges"):
        if len(arrays) != 1 + is_tuple:
            raise TypeError("with reduce=Histogram, f must give a value or (value, weight)")
        return _histogram(np.asarray(reduce.edges), *arrays)
    if reduce == "softmax":
        if len(arrays) != 2:
            raise TypeError('with reduce="softmax", f must give (score, value)')
        return _softmax(*arrays).astype(_inexact(np.result_type(*dtypes)))
    if is_tuple and hasattr(reduce, "largest"):
        raise TypeError("with reduce=TopK, f must give one number, not a tuple")
    results = tuple(_along_j(reduce, array, dtype) for array, dtype in zip(arrays, dtypes, strict=True))
    return results if is_tuple else results[0]


def reduced_over(
    pairs: list[tuple[int, int]],
    shape: tuple[int, int],
    reduce: Any,
    arrays: list[np.ndarray],
    dtypes: list[np.dtype],
    is_tuple: bool,
) -> Any:
    """The same over some pairs of a matrix of that shape. They are in rising order, and are the arrays' first axis."""
    if hasattr(reduce, "edges"):
        return reduced(reduce, [array[None] for array in arrays], dtypes, is_tuple)
    (m, n), (all_i, all_j) = shape, np.array(pairs, np.int64).reshape(-1, 2).T

    def of_row(i: int) -> tuple[np.ndarray, ...]:
        row, j = [array[None, all_i == i] for array in arrays], np.append(all_j[all_i == i], -1)
        if isinstance(reduce, str):
            results = _members(reduced(reduce, row, dtypes, is_tuple))
            return tuple(j[places] for places in results) if reduce.startswith("arg") else results
        found = SimpleNamespace(k=min(reduce.k, len(j) - 1), largest=reduce.largest)
        (values, places), missing = reduced(found, row, dtypes, is_tuple), [(0, 0), (0, reduce.k - found.k)]
        padded = np.full((1, reduce.k), _worst(values.dtype, "max" if reduce.largest else "min"), values.dtype)
        padded[:, : found.k] = values
        return padded, np.pad(j[places], missing, constant_values=-1)

    no_rows = reduced(reduce, [np.empty((0, n, *array.shape[1:]), array.dtype) for array in arrays], dtypes, is_tuple)
    results = tuple(map(np.concatenate, zip(_members(no_rows), *map(of_row, range(m)), strict=True)))
    return results if isinstance(no_rows, tuple) else results[0]


def _members(result: Any) -> tuple[np.ndarray, ...]:
    return result if isinstance(result, tuple) else (result,)


def _along_j(reduce: Any, values: np.ndarray, dtype: np.dtype) -> Any:
    is_empty, shape = not values.shape[1], values.shape[:1] + values.shape[2:]
    match reduce:
        case None:
            return values.astype(dtype)
        case "sum":
            return values.sum(axis=1) if dtype.kind in "biu" else _wide(values).sum(axis=1).astype(dtype)
        case "min" | "max":
            found = np.full(shape, _worst(dtype, reduce)) if is_empty else getattr(np, reduce)(values, axis=1)
            return found.astype(dtype)
        case "argmin" | "argmax":
            return np.full(shape, -1) if is_empty else getattr(np, reduce)(values, axis=1)
        case "logsumexp":
            return np.logaddexp.reduce(_wide(values), axis=1, initial=-np.inf).astype(_inexact(dtype))
    order = _top(values, reduce.k, reduce.largest)
    return np.take_along_axis(values, order, axis=1).astype(dtype), order


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.promote_types(values.dtype, np.float64))


def _inexact(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _worst(dtype: np.dtype, reduce: str) -> Any:
    """The identity of min or max."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if reduce == "min" else np.iinfo(dtype).min)
    return reduce == "min" if dtype.kind == "b" else np.inf if reduce == "min" else -np.inf


def _softmax(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    if scores.ndim != 2 or scores.dtype.kind == "c":
        raise TypeError('with reduce="softmax", the score must be one real number')
    scores = _wide(scores if values.ndim == 2 else scores[:, :, None])
    peaks = scores.max(axis=1, initial=-np.inf)
    weights = np.exp(scores - peaks[:, None])
    return np.where(peaks == -np.inf, 0, (weights / weights.sum(axis=1, keepdims=True) * values).sum(axis=1))


def _top(values: np.ndarray, k: int, largest: bool) -> np.ndarray:
    """Each row's first k columns, by (value, j) with NaN last."""
    if values.ndim != 2 or values.dtype.kind == "c":
        raise TypeError("with reduce=TopK, f must give real numbers, not vectors or complex ones")
    if k > values.shape[1]:
        raise ValueError(f"TopK has k={k}, but Y has only {values.shape[1]} points")

    def order(row: list[Any]) -> list[int]:
        numbers = sorted([j for j, x in enumerate(row) if x == x], key=row.__getitem__, reverse=largest)  # Stable.
        return numbers + [j for j, x in enumerate(row) if x != x]

    return np.array([order(row)[:k] for row in values.tolist()], np.int64).reshape(len(values), k)


def _histogram(edges: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    if any(x.ndim != 2 or x.dtype.kind == "c" for x in (values, weights) if x is not None):
        raise TypeError("with reduce=Histogram, f must give real numbers, not vectors or complex ones")
    totals = np.zeros(len(edges) - 1, np.int64 if weights is None else np.float64)
    for at, (low, high) in enumerate(zip(edges, edges[1:], strict=False)):
        inside = (low <= values) & (values <= high if at == len(totals) - 1 else values < high)
        totals[at] = inside.sum() if weights is None else weights[inside].sum(dtype=np.float64)
    return totals
