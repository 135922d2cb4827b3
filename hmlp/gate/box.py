"""Checks the argument `boxsize`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import as_array, native


class Box(NamedTuple):
    """A periodic box, for two point sets."""

    periods: np.ndarray  # Float64, one for each coordinate. inf stands for none.
    dtype: np.dtype  # The float dtype in which a user's function sees both points.


def checked_box(boxsize: Any, widths: tuple[int, int], dtypes: tuple[np.dtype, np.dtype]) -> Box | None:
    """For an X and a Y that have those numbers of coordinates, and those dtypes."""
    if boxsize is None:
        return None
    periods, (width, other_width) = as_array(boxsize, "boxsize"), widths
    periods = np.asarray(periods)  # A recorded call is replayed for these periods alone.
    if periods.dtype.kind not in "iuf":
        raise TypeError(f"boxsize must be a real number or one for each coordinate, but has dtype {periods.dtype}")
    if width != other_width:
        raise ValueError(f"boxsize needs X and Y to have the same coordinates, but they have {width} and {other_width}")
    if periods.shape not in ((), (width,)):
        raise ValueError(f"boxsize must be a number or have shape ({width},), but has shape {periods.shape}")
    if not (periods > 0).all():
        raise ValueError(f"boxsize must be greater than 0, or inf for no period, but has {periods.min()}")
    dtype = native(np.result_type(*dtypes))
    if dtype.kind == "c":
        raise TypeError(f"boxsize needs real points, not {dtype}")
    dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
    periods, least = periods.astype(np.float64), float(np.finfo(np.promote_types(dtype, np.float32)).smallest_normal)
    if (beyond := periods[(periods < least) | ((periods > 1 / least) & np.isfinite(periods))]).size:
        raise ValueError(f"boxsize has {beyond[0]:g}, which {dtype} points cannot be divided by; rescale both")
    return Box(np.full(width, periods), dtype)
