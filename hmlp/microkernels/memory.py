"""Moves values between registers and memory, in the user's formats and in the engine's own.

The engine keeps a vector as planes, one after another: a real value is one plane, and a complex value
is its real parts and then its imaginary parts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.jit.ir import BOOL, F32, I32, U8, Value, Variable, suffix
from hmlp.microkernels.lanes import Planes, plane_dtypes


class Members:
    """The members of a tuple, as variables that a loop reassigns."""

    def __init__(self, members: Sequence[Planes]) -> None:
        self._members = [[Variable(plane) for plane in member] for member in members]

    def get(self) -> list[Planes]:
        return [tuple(plane.get() for plane in member) for member in self._members]

    def set(self, members: Sequence[Planes]) -> None:
        for variables, member in zip(self._members, members, strict=True):
            for variable, plane in zip(variables, member, strict=True):
                variable.set(plane)


def computed_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which elements stored as `dtype` enter a graph."""
    return F32 if dtype.char == "e" else dtype.newbyteorder("=")


def load_members(address: Value, dtypes: Sequence[np.dtype], lanes: int, width: int = 0) -> list[Planes]:
    """Reads `lanes` elements from each plane. Planes are `width` elements long, by default `lanes`."""
    members, offset = [], 0
    for dtype in dtypes:
        planes = []
        for plane in plane_dtypes(dtype):
            planes.append((address + offset).load(plane, lanes))
            offset += plane.itemsize * (width or lanes)
        members.append(tuple(planes))
    return members


def store_members(address: Value, members: Sequence[Planes], lanes: int, width: int = 0) -> None:
    offset = 0
    for plane in (plane for member in members for plane in member):
        (address + offset).store(plane.broadcast(lanes))
        offset += plane.dtype.itemsize * (width or lanes)


def _from_half(half: Value) -> Value:
    bits = half.cast(I32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(I32)  # Moves the exponent's bias from 15 to 127.
    widened = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, finite)
    return half.code.can_widen_half().select(half.view("f2").cast(F32), (widened | (bits >> 15) << 31).view(F32))


def _to_half(single: Value) -> Value:
    bits = single.view(I32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13  # To nearest, ties to even.
    tiny = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000  # The ulp of 0.5 is the least float16.
    half = (magnitude < 113 << 23).select(tiny, normal.intrinsic("smin", 0x7C00))
    return ((magnitude > 0x7F800000).select(0x7E00, half) | (bits >> 16 & 0x8000)).cast("u2")


def from_bits(bits: Value, dtype: np.dtype) -> Value:
    """Real elements of a native dtype, which were loaded as unsigned integers, as `computed_as(dtype)`."""
    if dtype == BOOL:
        return bits.ne(0)
    return _from_half(bits) if dtype.char == "e" else bits.view(dtype)


def read(address: Value, dtype: np.dtype, lanes: int) -> Planes:
    """Adjacent elements of a NumPy array, as `computed_as(dtype)`."""
    planes = plane_dtypes(dtype.newbyteorder("="))
    plane, count = planes[0], lanes * len(planes)
    if dtype.isnative and dtype.char != "e":
        flat = address.load(plane, count)
    else:
        bits = address.load(f"u{plane.itemsize}", count)
        flat = from_bits(bits if dtype.isnative else bits.intrinsic("bswap"), plane)
    return tuple(flat.shuffle(range(part, count, 2)) for part in range(2)) if dtype.kind == "c" else (flat,)


def write(address: Value, dtype: np.dtype, value: Planes, lanes: int, mask: Value | None = None) -> None:
    """The inverse of `read`. With a mask, the other lanes' memory is not touched."""
    flat = value[0].broadcast(lanes)
    if dtype.kind == "c" and lanes == 1:
        flat = flat.broadcast(2).shuffle([0, 2], value[1].broadcast(2))
    elif dtype.kind == "c":
        order = [lane + part for lane in range(lanes) for part in (0, lanes)]
        flat = flat.shuffle(order, value[1].broadcast(lanes))
    if dtype.char == "e":
        flat = _to_half(flat)
    if not dtype.isnative:
        flat = flat.view(f"u{flat.dtype.itemsize}").intrinsic("bswap")
    if mask is None or lanes == 1:  # The first lane is always live.
        return address.store(flat)
    flat = flat.cast(U8) if flat.dtype == BOOL else flat
    mask = mask.shuffle([n * lanes // flat.lanes for n in range(flat.lanes)])
    alignment = address.code.constant(1, I32)
    address.code.call_void(f"llvm.masked.store.{suffix(flat.dtype, flat.lanes)}.p0", flat, address, alignment, mask)


def copy_element(target: Value, source: Value, size: int) -> None:
    unit = min(size, 8)
    target.store(source.load(f"u{unit}", size // unit))
