"""What a compiled op took from its surroundings, as paths that each later call follows again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.host import is_array
from hmlp.ops import code, kinds
from hmlp.ops.limits import MAX_TUPLE

CELL = 16  # Bytes for a scalar, and for each of an array's address and lengths.


class Capture(NamedTuple):
    position: int  # In `Captures.steps`.
    value: Any  # As it was when the op was compiled.


class Slot(NamedTuple):
    """The type of a captured value that is passed at run time."""

    kind: str
    ndim: int = 0


def as_data(value: Any) -> Any:
    """A number, or an array that holds the value; None if it is neither."""
    if type(value) in (tuple, list) and len(value) > MAX_TUPLE:
        classes = set(map(type, value))
        value = np.array(value) if len(classes) == 1 and classes <= kinds.OF_CLASS.keys() else None
    if type(value) in (np.ndarray, np.memmap) and value.ndim:
        return value if value.dtype.type in kinds.OF_CLASS else None
    return kinds.number(value)


def outline(value: Any) -> Any:
    """All that compiled code may assume about a value."""
    if (data := as_data(value)) is not None:
        if isinstance(data, np.ndarray):
            return Slot(kinds.OF_CLASS[data.dtype.type], data.ndim)
        return Slot(kinds.OF_CLASS[type(data)])
    if type(value) is FunctionType:
        return value.__code__, len(value.__defaults__ or ()), tuple(value.__kwdefaults__ or ())
    if type(value) is functools.partial:
        return functools.partial, len(value.args), tuple(value.keywords)
    if isinstance(value, tuple | list):
        return type(value), len(value)
    return (type(value), value) if is_constant(value) else (type(value),)


def is_constant(value: Any) -> bool:
    """Whether Numba may have the value itself."""
    if value is None or isinstance(value, str | type | ModuleType | np.dtype | np.ufunc):
        return True
    if not callable(value) or isinstance(value, MethodType | functools.partial) or is_array(value):
        return False
    return code.in_library(value if type(value) is FunctionType else type(value))


class Captures:
    """Step 0 is the op. Each other is `read(an earlier step's value, key)`."""

    def __init__(self, op: Any) -> None:
        self.root = Capture(0, code.python_source(op))
        self.steps: list[tuple[int, Callable[[Any, Any], Any], Any]] = [(0, getattr, None)]
        self.outlines = [outline(self.root.value)]
        self.aliases: list[tuple[int, int]] = []  # Steps that must give one and the same object.
        self.offsets: dict[int, int] = {}  # Of the steps that are passed at run time.
        self.size = 0

    def follow(self, parent: Capture, read: Callable[[Any, Any], Any], key: Any) -> Capture:
        value, step = code.python_source(read(parent.value, key)), (parent.position, read, key)
        if step not in self.steps[1:]:
            self.steps.append(step)
            self.outlines.append(outline(value))
        return Capture(self.steps.index(step, 1), value)

    def offset(self, capture: Capture, slot: Slot) -> int:
        if capture.position not in self.offsets:
            self.offsets[capture.position] = self.size
            self.size += CELL * (1 + slot.ndim)
        return self.offsets[capture.position]

    def current(self, op: Any) -> list[Any] | None:
        """Each step's value for this op, if the compiled code fits it."""
        values: list[Any] = []
        for (parent, read, key), expected in zip(self.steps, self.outlines, strict=True):
            try:
                value = code.python_source(read(values[parent], key) if values else op)
            except (AttributeError, LookupError):
                return None
            if outline(value) != expected:
                return None
            values.append(value)
        return values if all(values[x] is values[y] for x, y in self.aliases) else None

    def pack(self, values: list[Any], memory: np.ndarray) -> list[np.ndarray]:
        """Write the run-time values into these bytes. Gives the arrays that they point to."""
        arrays = []
        for position, offset in self.offsets.items():
            data = as_data(values[position])
            if isinstance(data, np.ndarray):
                # A copy has one layout whatever the original's, and cannot overlap the output.
                array = np.array(data, kinds.COMPUTED[kinds.OF_CLASS[data.dtype.type]], order="C")
                arrays.append(array)
                cells = [np.array(x, np.int64) for x in (array.ctypes.data, *array.shape)]
            else:
                cells = [np.array(data, kinds.COMPUTED[kinds.OF_CLASS[type(data)]])]
            for at, scalar in enumerate(cells):
                memory[offset + CELL * at :][: scalar.nbytes] = scalar.reshape(1).view(np.uint8)
        return arrays
