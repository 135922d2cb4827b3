"""The range of magnitudes in an array of floats.

Floats without a sign are ordered as their bits are, with NaN above infinity. Comparing the bits is quick for the
16-bit types too, and right on a GPU, where CuPy takes subnormal float32 numbers for 0.
"""

from __future__ import annotations

import math

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.bfloat16 import BFLOAT16, widened
from hmlp.gkmx.launch import in_parallel
from hmlp.jit.compiled import cached
from hmlp.tape import step

Magnitudes = tuple[float, float]

_LEAST_COMPILED = 1 << 12  # Elements. A small call should not wait for a compilation.
_TASK = 1 << 21


def word_and_infinity(dtype: np.dtype) -> tuple[np.dtype, int]:
    """The unsigned dtype of a float's bits, and the bits of infinity."""
    word = np.dtype(f"u{dtype.itemsize}")
    return word, 0x7F80 if dtype == BFLOAT16 else int(dtype.type(math.inf).view(word))


def as_magnitudes(least: int, greatest: int, dtype: np.dtype) -> Magnitudes:
    bits = np.array([least, greatest], f"u{dtype.itemsize}")
    low, high = (widened(bits) if dtype == BFLOAT16 else bits.view(dtype.type)).tolist()
    return low, high


@step
def in_one_pass(array: Array) -> Magnitudes | None:
    """The least magnitude but 0, and the greatest. None if the array has NaN, or an unusual dtype or layout."""
    if not isinstance(array, np.ndarray) or not array.size:
        return None
    if array.size < _LEAST_COMPILED:
        return _of_few(array) if array.dtype.char in "fd" else None
    if not (array.flags.forc and array.flags.aligned and array.dtype.isnative):
        return None
    word, infinity = word_and_infinity(array.dtype)
    bits, found = array.ravel("K").view(word), list[tuple[int, int]]()
    bits.flags.writeable = False  # So that one compiled function serves.
    parts = [bits[start : start + _TASK] for start in range(0, len(bits), _TASK)]
    if len(parts) == 1:
        found.append(_extremes(bits))
    else:
        in_parallel(lambda part: found.append(_extremes(part)), parts)
    least, greatest = min(low for low, _ in found) // 2 + 1, max(high for _, high in found) // 2
    return None if greatest > infinity else as_magnitudes(min(least, infinity), greatest, array.dtype)


def _of_few(array: np.ndarray) -> Magnitudes | None:
    """In the fewest calls of NumPy. argmin finds a NaN if there is one."""
    sizes = abs(array)
    least, greatest = sizes.item(sizes.argmin()), sizes.item(sizes.argmax())
    if least == 0:
        sizes[sizes == 0] = math.inf
        least = sizes.item(sizes.argmin())
    return None if math.isnan(least) else (least, greatest)


@cached
def _extremes(bits: np.ndarray) -> tuple[int, int]:
    """The least of x - 1 and the greatest x, where x is the bits with the sign shifted out. 0 - 1 wraps around."""
    word = bits.dtype.type
    least, greatest = word(-1), word(0)
    for n in range(len(bits)):
        x = word(bits[n] + bits[n])
        least, greatest = min(least, word(x - word(1))), max(greatest, x)
    return least, greatest
