"""Bfloat16, which is the upper half of a float32. NumPy has no such dtype, so the gate gives float32 for it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

# Holds the bits without the package ml_dtypes. No arithmetic takes this for an integer by mistake.
BFLOAT16 = np.dtype([("bfloat16", "=u2")])


def is_bfloat16(x: Any) -> bool:
    """Whether `x` is an array or a scalar of that type, of any library."""
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.kind == "V" and (dtype.name == "bfloat16" or dtype == BFLOAT16)
    return is_tensor(x)


def is_tensor(x: Any) -> bool:
    """Whether `x` is one of PyTorch's, which NumPy cannot read."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16


def of_tensor(x: Any) -> np.ndarray:
    """A view of a host tensor."""
    if x.requires_grad or x.is_neg():  # A view as integers would hide both.
        return np.asarray(x.float())
    return x.view(sys.modules["torch"].int16).numpy().view(BFLOAT16)


def bits_of(array: np.ndarray) -> np.ndarray:
    """A view as uint16."""
    return array.view(np.dtype(np.uint16).newbyteorder(array.dtype.byteorder))


def narrowed(array: np.ndarray) -> np.ndarray:
    """Real numbers as `BFLOAT16`, in C order, cut short and not rounded."""
    return (array.astype(np.float32, order="C").view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)


def widened(array: np.ndarray) -> np.ndarray:
    """The same numbers in a read-only float32 array, since writing to a copy would be lost. Broadcast axes stay so."""
    stored = bits_of(array)[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    return np.broadcast_to(np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32), array.shape)
