"""How generated code reaches the numbers, arrays and scalar functions that an op captured.

Each of `Op.values` has a 16-byte cell, in order. A number lies in its cell. A `Native` has its address and
its context there. An array has its data's address and the offset of its strides, which follow the cells.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hmlp.jit.headers import DATA_AT, word_at
from hmlp.jit.ir import I32, I64, POINTER, Value, Variable
from hmlp.microkernels.lanes import Planes, each_lane, plane_dtypes
from hmlp.ops.graph import Native, Op
from hmlp.tape import TrackedArray

_CELL = 16
_PADDING = [bytes(_CELL - size) for size in range(_CELL + 1)]
_pair = struct.Struct("QQ").pack


def data_address(array: np.ndarray) -> int:
    """NumPy's ABI puts it first in the array's object. Reading it there is ten times quicker than `.ctypes`."""
    if type(array) is TrackedArray:
        return array.ctypes.data  # Ends the recording.
    return word_at(id(array) + DATA_AT).value


def encode(op: Op) -> bytes:
    """The op's captured values as `Scope` reads them; a multiple of 8 bytes. The caller keeps `op` alive."""
    values = op.values
    if not values:
        return b""
    parts: list[Any] = []
    strides: tuple[int, ...] = ()
    for value in values:
        if isinstance(value, np.ndarray):
            parts.append(_pair(data_address(value), _CELL * len(values) + 8 * len(strides)))
            strides += value.strides
        elif isinstance(value, Native):
            parts.append(_pair(value.address, value.context))
        else:
            parts += value, _PADDING[value.itemsize]
    if strides:
        parts.append(struct.pack(f"{len(strides)}q", *strides))
    return b"".join(parts)


def _read(address: Value, dtype: np.dtype) -> Planes:
    return tuple((address + n * part.itemsize).load(part) for n, part in enumerate(plane_dtypes(dtype)))


def parameter(values: Value, number: int, dtype: np.dtype) -> Planes:
    return _read(values + _CELL * number, dtype)


class Array:
    """A captured array. An element that is not wanted is read from the array's cell instead."""

    def __init__(self, values: Value, number: int, dtype: np.dtype, rank: int) -> None:
        self._dtype = dtype
        self._cell = values + _CELL * number
        self._data = self._cell.load(POINTER)
        strides = values + (self._cell + 8).load(I64)
        self._strides = [(strides + 8 * axis).load(I64) for axis in range(rank)]

    def _address(self, indices: Sequence[Value]) -> Value:
        address = self._data
        for index, stride in zip(indices, self._strides, strict=True):
            address += index * stride
        return address

    def element(self, indices: Sequence[Value], wanted: Value) -> Planes:
        return _read(wanted.select(self._address(indices), self._cell), self._dtype)

    def gather(self, indices: Sequence[Value], wanted: Value) -> Planes:
        return each_lane(lambda on, *scalars: self.element(scalars, on), wanted, *indices)

    def run(self, indices: Sequence[Value], axis: int, wanted: Value, whole: Value) -> Planes:
        """A gather that is one vector load if `whole`: all lanes are wanted, and count up along `axis`."""
        code, lanes, parts = whole.code, indices[axis].lanes, plane_dtypes(self._dtype)
        results = [Variable(code.constant(0, part, lanes)) for part in parts]
        adjacent = whole & self._strides[axis].eq(self._dtype.itemsize)
        for holds in code.either(adjacent.expect(True)):
            if holds:
                both = self._address([index.lane(0) for index in indices]).load(parts[0], len(parts) * lanes)
                planes = tuple(both.shuffle(range(n, both.lanes, len(parts))) for n in range(len(parts)))
            else:
                planes = self.gather(indices, wanted)
            for variable, plane in zip(results, planes, strict=True):
                variable.set(plane)
        return tuple(variable.get() for variable in results)


class Callee:
    """A captured `Native`."""

    def __init__(self, values: Value, number: int, dtypes: Sequence[np.dtype]) -> None:
        self._dtypes = [np.dtype(dtype) for dtype in dtypes]
        self._address = (values + _CELL * number).load(POINTER)
        self._context = (values + (_CELL * number + 8)).load(POINTER)

    def call(self, args: Sequence[Planes], live: Value) -> tuple[Value, list[Planes]]:
        """The status and the results. Both are zero in dead lanes."""
        code = live.code
        arguments, results = code.buffer(_CELL * len(args)), code.buffer(_CELL * len(self._dtypes))

        def once(on: Value, *scalars: Value) -> list[Value]:
            remaining = iter(scalars)
            for number, planes in enumerate(args):
                for n, plane in enumerate(planes):
                    (arguments + (_CELL * number + n * plane.dtype.itemsize)).store(next(remaining))
            for number in range(len(self._dtypes)):
                (results + _CELL * number).store(code.constant(0, I64, 2))
            status = Variable(code.constant(0, I32))
            with code.when(on):
                text = f"call i32 {self._address.ref}({self._context}, {arguments}, {results})"
                status.set(code.emit(I32, 1, text))
            read = [parameter(results, number, dtype) for number, dtype in enumerate(self._dtypes)]
            return [status.get(), *(plane for planes in read for plane in planes)]

        flat = [plane for planes in args for plane in planes]
        uniform = all(plane.lanes == 1 for plane in flat)
        outputs = iter(each_lane(once, live.any() if uniform else live, *flat))
        return next(outputs), [tuple(next(outputs) for _ in plane_dtypes(dtype)) for dtype in self._dtypes]
