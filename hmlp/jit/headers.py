"""Reads arrays' addresses and layouts from the fields that NumPy's ABI puts in their objects, which is quickest."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, c_size_t

import numpy as np

from hmlp.jit import raw
from hmlp.jit.compiled import cached
from hmlp.jit.records import Address, reader, record

CONTIGUOUS, WRITEABLE = 0x3, 0x400  # Bits of the flags. The first two are for C's order and for Fortran's.

DATA_AT = object.__basicsize__  # In an array's object, the address of its data follows Python's own header.
word_at = c_size_t.from_address
_C_INT = 0xFFFFFFFF


@record
class _ArrayObject(Structure):
    """From `DATA_AT` on. `axes` and `flags` are C ints, followed by padding."""

    data: Address
    axes: int
    shape: Address
    strides: Address
    base: Address
    dtype: Address
    flags: int


_array_at = reader(_ArrayObject)

# `place` is the address and the two strides, and `dtype` is the id of the array's dtype.
HEADER = np.dtype([("place", np.int64, 3), ("shape", np.int64, 2), ("dtype", np.int64), ("flags", np.int64)])


@cached
def _read(ids: np.ndarray, headers: np.ndarray) -> bool:
    for n in range(len(ids)):
        array, header = _array_at(ids[n] + DATA_AT), headers[n]
        if array.axes & _C_INT != 2:
            return False
        header.place[0], header.dtype, header.flags = array.data, array.dtype, array.flags & _C_INT
        for axis in range(2):
            header.place[1 + axis], header.shape[axis] = raw.words(array.strides)[axis], raw.words(array.shape)[axis]
    return True


def matrix_headers(arrays: Sequence[object]) -> np.ndarray | None:
    """A `HEADER` for each, or None unless all are 2-D ndarrays."""
    if set(map(type, arrays)) != {np.ndarray}:
        return None
    headers = np.empty(len(arrays), HEADER)
    return headers if _read(np.fromiter(map(id, arrays), np.int64, len(arrays)), headers) else None
