"""Records of 8-byte fields, declared once and read by name from Python, from Numba and from generated code.

A declaration is a `ctypes.Structure` with annotations only, under `@record`. Python uses it as it is,
Numba code through `reader`, and generated code through `Fields`.
"""

from __future__ import annotations

import ctypes
from typing import Annotated, Any, TypeVar, get_type_hints

import numba
import numpy as np

from hmlp.jit import raw
from hmlp.jit.ir import F64, I64, POINTER, Value

Address = Annotated[int, "address"]
Declaration = TypeVar("Declaration", bound=type[ctypes.Structure])

_C_TYPES: dict[Any, Any] = {int: ctypes.c_int64, Address: ctypes.c_ssize_t, float: ctypes.c_double}
_IR_TYPES: dict[Any, np.dtype] = {int: I64, Address: POINTER, float: F64}
_hints: dict[type, dict[str, Any]] = {}


def record(declaration: Declaration) -> Declaration:
    """Lays the fields out in order. Each is an int, an `Address`, a float or another record."""
    _hints[declaration] = get_type_hints(declaration, include_extras=True)
    declaration._fields_ = [(name, _C_TYPES.get(hint, hint)) for name, hint in _hints[declaration].items()]
    return declaration


def offset(declaration: type[ctypes.Structure], field: str) -> int:
    return getattr(declaration, field).offset


def reader(declaration: type[ctypes.Structure]) -> Any:
    """For Numba code: a function from an address to the record that lies there."""
    return raw.reinterpreter(numba.from_dtype(np.dtype(declaration)))


class Fields:
    """A record in generated code. Reading an attribute writes a load, and assigning one a store."""

    _declaration: type[ctypes.Structure]
    _address: Value

    def __init__(self, declaration: type[ctypes.Structure], address: Value) -> None:
        vars(self).update(_declaration=declaration, _address=address)

    def address_of(self, name: str) -> Value:
        return self._address + offset(self._declaration, name)

    def __getattr__(self, name: str) -> Any:
        hint, address = _hints[self._declaration][name], self.address_of(name)
        return address.load(_IR_TYPES[hint]) if hint in _IR_TYPES else Fields(hint, address)

    def __setattr__(self, name: str, value: Value) -> None:
        self.address_of(name).store(value)
