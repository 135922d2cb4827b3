"""Pairs of point sets: their checks, the dtype they are measured in, and their range of magnitudes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, as_points, same_device
from hmlp.ops.algebra import prepare_op
from hmlp.pairs.wide import WIDE, widened
from hmlp.problem.problem import Operand

# A float32 sum of n like terms drifts by up to n / 4 roundings. Past this many it is kept in float64.
LONGEST_FLOAT32_SUM = 2048

_SCAN_ELEMENTS = 1 << 15  # A piece and its temporaries stay in the L2 cache.


def point_sets(X: Any, Y: Any, *, device: bool = False) -> tuple[Array, Array]:
    """Both arguments as 2-D arrays of one dimension, on one device, unconverted. `Y=None` gives X twice."""
    X = as_points(X, "X", device=device)
    if Y is None:
        return X, X
    Y = as_points(Y, "Y", device=device)
    same_device(X=X, Y=Y)
    if X.shape[1] != Y.shape[1]:
        raise ValueError(f"X and Y must have the same number of coordinates, but have shapes {X.shape} and {Y.shape}")
    return X, Y


def result_dtype(X: Array, Y: Array, *weights: Array) -> np.dtype:
    """The dtype of a built-in function's result. Integer and bool points count as float64."""
    for name, points in (("X", X), ("Y", Y)):
        if points.dtype.kind == "c":
            raise TypeError(
                f"{name} is complex; put the real and imaginary parts in separate columns, or write a Metric"
            )
    dtype = np.result_type(X.dtype, Y.dtype)
    return np.result_type(dtype if dtype.kind == "f" else np.float64, *(w.dtype for w in weights))


def working_dtype(dtype: np.dtype, dimension: int) -> np.dtype:
    """The dtype in which sums over `dimension` coordinates are kept, for a real result of `dtype`."""
    return np.dtype(np.float32 if dtype.itemsize <= 4 and dimension <= LONGEST_FLOAT32_SUM else np.float64)


def operand(points: Array, dtype: np.dtype) -> Operand:
    """The points as the engine reads them, converted to `dtype`, which may be `WIDE`, while they are packed."""
    if points.dtype.type is dtype.type:
        return Operand((points,))
    if dtype == WIDE and points.dtype.kind in "iu" and points.dtype.itemsize == 8:
        return Operand((points,), prepare_op(widened, (points.dtype,)))
    convert = dtype.type
    return Operand((points,), prepare_op(lambda x: convert(x), (points.dtype,)))


def pieces(points: Array) -> Iterator[tuple[int, Array]]:
    """Blocks of whole rows, small enough for temporaries of their size, each with its first row's index."""
    if not isinstance(points, np.ndarray):
        yield 0, points
        return
    step = max(1, _SCAN_ELEMENTS // max(1, points.shape[1]))
    for start in range(0, len(points), step):
        yield start, points[start : start + step]


def magnitudes(points: Array) -> tuple[float, float]:
    """Bounds on the least and the greatest absolute value, leaving out 0 and NaN."""
    if points.dtype.kind != "f":
        return 1.0, 2.0 ** (8 * points.dtype.itemsize)
    if not isinstance(points, np.ndarray) and points.size:
        return _device_magnitudes(points)
    least, greatest = math.inf, 0.0
    for _, piece in pieces(points) if points.size else ():
        sizes = abs(piece)
        low, high = float(sizes.min()), float(sizes.max())
        if math.isnan(high):
            sizes = np.fmax(sizes, 0)
            low, high = 0.0, float(sizes.max())
        if low == 0 and high > 0:
            # Floats without a sign are ordered as their bits are. Less one, 0 wraps round to the top.
            bits = sizes.view(f"u{sizes.itemsize}")
            bits -= 1
            low = float(np.array(int(bits.min()) + 1, bits.dtype).view(sizes.dtype))
        least, greatest = min(least, low or math.inf), max(greatest, high)
    return least, greatest


def _device_magnitudes(points: Array) -> tuple[float, float]:
    """From the bits, because CuPy's float32 arithmetic takes subnormal numbers for 0."""
    word = np.dtype(f"u{points.itemsize}")
    infinity = np.array(math.inf, points.dtype).view(word)[()]
    bits = points.view(word) & word.type(np.iinfo(word).max >> 1)
    bits *= bits <= infinity
    high = int(bits.max())
    bits -= word.type(1)
    least, greatest = np.array([min(int(bits.min()) + 1, infinity), high], word).view(points.dtype)
    return float(least), float(greatest)


def refuse_nan(points: np.ndarray, name: str, advice: str) -> None:
    """Raises a ValueError that names the first row with a NaN, if there is one."""
    if points.dtype.kind not in "fc" or points.size == 0 or not np.isnan(points.min()):
        return
    for start, piece in pieces(points):
        for row in np.flatnonzero(np.isnan(piece).any(axis=1)):
            raise ValueError(f"{name} has NaN in row {start + row}; {advice}")
