"""A compiled op in a form that another process can compile again, without the op's module.

`Captures` lists every value that the code read, and how it was reached. The frozen op has the same code, and
gives the same values for the same reads. Its objects, classes and modules are replaced by plain records.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from hmlp.gate.host import by_position
from hmlp.ops import code
from hmlp.ops.limits import MAX_TUPLE
from hmlp.ops.scalar.captures import Captures, as_data, is_constant

# Compiled code does not read what only a `raise` statement uses, as in `raise Error(self.limits.upper)`.
# Such values are found by the names in the code, and kept to this depth.
_MESSAGE_DEPTH = 3


class _Record:
    """The attributes and items that an op read from an object."""

    __members__: dict[str, Any]  # The attributes again, since Python looks for `__call__` on the class alone.
    __items__: dict[Any, Any]

    def __getitem__(self, key: Any) -> Any:
        return self.__items__[key]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.__members__["__call__"](*args, **keywords)


class _NamedTuple(tuple):
    """Takes its fields as attributes."""


class Freezer:
    """`root` is the frozen op."""

    def __init__(self, captures: Captures, op: Any) -> None:
        values = captures.current(op)
        if values is None:
            raise TypeError("what it captures changes each time that it is read")
        self._reads: dict[int, dict[tuple[Any, Any], Any]] = defaultdict(dict)  # By the id of what is read from.
        for (parent, read, key), value in zip(captures.steps[1:], values[1:], strict=True):
            self._reads[id(values[parent])][read, key] = value
        functions = [value for value in values if type(value) is FunctionType]
        self._attributes = sorted({name for each in functions for name in code.facts(each.__code__).attributes})
        self._copies: dict[int, tuple[Any, Any]] = {}  # Each original, kept alive for its id, and its copy.
        self.root = self._frozen(values[0], _MESSAGE_DEPTH)

    def _frozen(self, value: Any, depth: int) -> Any:
        """`depth` says how far to follow values that the compiled code did not read."""
        value = code.python_source(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if (data := as_data(value)) is not None:
            return value if type(value) in (tuple, list) else data
        for (read, _), array in self._reads.get(id(value), {}).items():
            if read is by_position:  # Another library's array, which goes as NumPy's if it is only indexed.
                return array if all(how is by_position for how, _ in self._reads[id(value)]) else value
        if is_constant(value) and not self._is_namespace(value):
            return value
        if type(value) is FunctionType:
            return self._function(value, depth)
        frozen = functools.partial(self._frozen, depth=depth)
        if type(value) in (MethodType, functools.partial):
            return self._keep(value, code.rebound(value, frozen))
        if type(value) in (tuple, list) and len(value) <= MAX_TUPLE:
            return self._keep(value, type(value)(map(frozen, value)))
        return self._object(value, depth)

    def _is_namespace(self, constant: Any) -> bool:
        """Whether it is a user's module, or a user's class whose attributes the op reads."""
        if isinstance(constant, ModuleType):
            return not code.is_library(constant.__name__)
        return isinstance(constant, type) and id(constant) in self._reads and not code.in_library(constant)

    def _keep(self, value: Any, copy: Any) -> Any:
        return self._copies.setdefault(id(value), (value, copy))[1]

    def _members(self, value: Any, read: Callable[..., Any], mentioned: Any, depth: int) -> dict[Any, Any]:
        """Frozen `read(value, key)`, for the keys that the compiled code read and those only `mentioned`."""
        reads = self._reads.get(id(value), {})
        members = {key: self._frozen(each, _MESSAGE_DEPTH) for (how, key), each in reads.items() if how is read}
        for key in mentioned if depth else ():
            with contextlib.suppress(Exception):  # The code may mean the name for another object.
                if key not in members and (member := read(value, key)) is not code.MISSING:
                    members[key] = self._frozen(member, depth - 1)
        return members

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        depth = _MESSAGE_DEPTH if id(function) in self._reads else depth
        copy = self._keep(function, code.blank_copy(function, {}))
        copy.__module__ = "__main__"  # So cloudpickle sends it by value.
        code.fill(copy, self._members(function, code.lookup, code.captured(function), depth))
        for name, member in self._members(function, getattr, (), depth).items():
            setattr(copy, name, member)
        return copy

    def _object(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple | list) and len(value) <= MAX_TUPLE:
            copy = self._keep(value, _NamedTuple(self._frozen(each, depth) for each in value))
        else:
            copy = self._keep(value, _Record())
            copy.__items__ = self._members(value, operator.getitem, (), depth)
        copy.__members__ = self._members(value, getattr, self._attributes, depth)
        vars(copy).update(copy.__members__)
        return copy
