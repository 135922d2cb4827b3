"""What the searches ask of their points, and what an index asks of more points."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.gate.arrays import as_stored_points, native, same_device
from hmlp.gate.bfloat16 import BFLOAT16, narrowed
from hmlp.gate.host import numeric
from hmlp.pairs import scans
from hmlp.pairs.points import first_row_where


def refuse_nan(metric: Any, name: str, points: np.ndarray, first_row: int = 0) -> scans.Magnitudes | None:
    """Names the first row with a NaN, unless the metric takes that for a missing value.

    Gives the points' magnitudes, if it has come to know them.
    """
    if points.dtype.kind in "biu" or (isinstance(metric, str) and metric.lower() == "nan_euclidean"):
        return None
    if points.dtype.kind != "c" and (known := scans.in_one_pass(points)):
        return known
    if (row := first_row_where(lambda piece: np.isnan(numeric(piece, name)), points)) is not None:
        row += first_row
        raise ValueError(f"{name} has NaN in row {row}; drop or fill that row, or use metric='nan_euclidean'")
    return None


def dtype_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype == BFLOAT16 else native(dtype).name


def like(points: np.ndarray, Y: Any, metric: Any) -> np.ndarray:
    """A copy of Y that can follow the points: as wide, and the same numbers in their dtype."""
    given, dtype = as_stored_points(Y, "Y"), points.dtype
    same_device(**{"Y": given, "the index": points})
    if given.shape[1] != points.shape[1]:
        raise ValueError(f"Y must have {points.shape[1]} coordinates, as the index has, but has shape {given.shape}")
    refuse_nan(metric, "Y", given)
    if native(given.dtype) == dtype:
        return given.astype(dtype, order="C")
    values = numeric(given, "Y")
    # An array is judged by its dtype, so that an error does not wait for unlucky data. A list has none of its own.
    if isinstance(Y, list | tuple) or _holds(dtype, values.dtype):
        with np.errstate(all="ignore"):
            real = values if dtype.kind == "c" else values.real
            copy = narrowed(real) if dtype == BFLOAT16 else real.astype(dtype, order="C")
            back = numeric(copy, "Y")
            back = back if values.dtype.kind == "c" else back.real
            if np.array_equal(back, values, equal_nan=True) and np.array_equal(back.astype(values.dtype), values, True):
                return copy
    raise TypeError(
        f"Y has dtype {dtype_name(given.dtype)}, which an index of {dtype_name(dtype)} points cannot hold exactly; "
        f"convert Y to {dtype_name(dtype)} first, or make the index from wider points"
    )


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    return other.itemsize == 1 if dtype == BFLOAT16 else np.can_cast(other, dtype)
