"""Integer coordinates that float64 would round, such as hashes and timestamps in nanoseconds.

Where a point set has any, ops see each coordinate as a complex number: the nearest float64, and as the
imaginary part what that leaves over. So `x.real` is the coordinate and `x != y` compares exactly, whichever
form x and y have. Only differences need care, and `wide_difference` takes it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.outputs import beside

WIDE = np.dtype(np.complex128)

_EXACT = 2**53  # Float64 holds every integer up to this.


def is_wide(points: Array) -> bool:
    if points.dtype.kind not in "iu" or points.dtype.itemsize < 8 or not points.size:
        return False
    return int(points.max()) >= _EXACT or int(points.min()) <= -_EXACT


def widened(x: Any) -> Any:
    """A 64-bit integer, an array of them or an op's argument, in the complex form."""
    high, low = (x >> 32) * 2.0**32, (x & 0xFFFFFFFF) * 1.0
    nearest = high + low
    return nearest + ((high - nearest) + low) * 1j


def wide_difference(x: Any, y: Any) -> Any:
    return (x.real - y.real) + (x.imag - y.imag)


def displacements(points: Array, origin: Array) -> Array:
    """Any points, wide or not, less a float64 origin: in float64 and C order."""
    origin = beside(points, origin)
    moved = wide_difference(widened(points), origin) if is_wide(points) else points - origin
    return moved.astype(np.float64, order="C", copy=False)
