"""Splits a call's arguments, with all that their ops capture, into a key and *inputs*: the arrays and the floats.

The key has the inputs' layouts and classes, and all else by value. Of a captured object it has only the attributes that
the op names. So a recording gets `Attributes` in that object's place, and ends if the op wants any more of it.
"""

from __future__ import annotations

import builtins
import copy
import functools
from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from hmlp.ops import code
from hmlp.ops.fingerprint import FIXED, Changeable, captured_by_pure, fingerprint
from hmlp.tape import TrackedArray, TrackedDeviceArray, TrackedScalar, is_cupys, refuse_replay

Names = tuple[str, ...]  # The attributes that the function which captured a value asks of anything.

MAX_MEMBERS = 16  # Of a list, a tuple or a dict.
_DEEPEST, _MAX_INPUTS = 8, 128
_FLOATS = frozenset([float, np.float32, np.float64, TrackedScalar])
_PLAIN_LOOKUPS = object.__getattribute__, SimpleNamespace.__getattribute__, tuple.__getattribute__
_FIELD = type(vars(namedtuple("Example", "field"))["field"])


class Attributes:
    """Stands for an object of the class `cls`, of which only those attributes may be read."""

    __slots__ = ("_cls", "_found")

    def __init__(self, cls: type, found: Mapping[str, Any]) -> None:
        self._cls, self._found = cls, found

    def __getattr__(self, name: str) -> Any:
        if name not in self._found and not name.startswith("__"):
            self._refuse()
        return self._found[name] if name in self._found else object.__getattribute__(self, name)

    def _refuse(self, *args: Any) -> Any:
        refuse_replay("an op wants more of an object than the attributes that it names")

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __str__ = __format__ = _refuse


def key_of(value: Any, inputs: list[Any], names: Names = (), depth: int = 0) -> Any:
    """Adds the value's inputs to the list. Raises `Changeable` if it has no key."""
    if id(value) in FIXED:
        return id(value)
    cls = type(value)
    if cls in _FLOATS:
        inputs.append(value)
        return value.__class__
    if cls is np.ndarray or cls is TrackedArray:
        inputs.append(value)
        return value.dtype, value.shape, value.strides
    if cls is int:
        return cls, value
    if cls is slice:
        return cls, fingerprint((value.start, value.stop, value.step))
    if cls is TrackedDeviceArray or is_cupys(value):
        inputs.append(value)
        return value.dtype, value.shape, value.strides, value.device.id
    if depth > _DEEPEST or len(inputs) > _MAX_INPUTS:
        raise Changeable
    if cls is FunctionType:
        found, names = captured_by_pure(value), code.facts(value.__code__).attributes
        return value.__code__, *found, *[key_of(x, inputs, names, depth + 1) for x in found.values()]
    if cls is MethodType and type(value.__func__) is FunctionType:
        names = code.facts(value.__func__.__code__).attributes
    if (parts := _parts(value, names)) is None:
        source = code.python_source(value)
        return fingerprint(value) if source is value else key_of(source, inputs, names, depth + 1)
    cls = value._cls if cls is Attributes else cls
    return cls, *parts, *[key_of(x, inputs, names, depth + 1) for x in parts.values()]


def with_inputs(value: Any, inputs: Iterator[Any], names: Names = ()) -> Any:
    """A copy of a value that has a key, with the next of `inputs` in place of each of its own."""
    value = code.python_source(value)
    cls = type(value)
    if cls in _FLOATS or cls is np.ndarray or is_cupys(value):
        return next(inputs)
    if cls is FunctionType:
        home = {name: value.__globals__.get(name) for name in ("__name__", "__file__")}
        twin, names = code.blank_copy(value, home | {"__builtins__": builtins}), code.facts(value.__code__).attributes
        code.fill(twin, {place: with_inputs(x, inputs, names) for place, x in code.captured(value).items()})
        return twin
    if cls is MethodType:
        names = code.facts(value.__func__.__code__).attributes
    if id(value) in FIXED or (parts := _parts(value, names)) is None:
        return value
    parts = {name: with_inputs(x, inputs, names) for name, x in parts.items()}
    if cls is dict:
        return parts
    if cls is list or cls is tuple:
        return cls(parts.values())
    if cls is MethodType:
        return cls(*parts.values())
    if cls is functools.partial:
        return cls(parts["func"], *parts["args"], **parts["keywords"])
    if _is_public_record(cls):
        vars(value := copy.copy(value)).update(parts)
        return value
    return Attributes(cls, parts)


def _parts(value: Any, names: Names) -> Mapping[Any, Any] | None:
    """What the value's behaviour follows from, if it is a container or an object of the user's."""
    cls = type(value)
    if cls is list or cls is tuple or cls is dict:
        if len(value) > MAX_MEMBERS or (cls is dict and not all(type(name) is str for name in value)):
            raise Changeable
        return value.copy() if cls is dict else dict(enumerate(value))
    if cls is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if cls is MethodType:
        return {"function": value.__func__, "object": value.__self__}
    if cls is Attributes:
        return value._found
    if _is_public_record(cls):
        return vars(value)
    if cls is ModuleType:
        is_users = not code.is_library(value.__name__)
        return {name: vars(value)[name] for name in names if name in vars(value)} if is_users and names else None
    if not names or isinstance(value, type) or (cls is not SimpleNamespace and code.in_library(cls)):
        return None
    if cls.__getattribute__ not in _PLAIN_LOOKUPS or hasattr(cls, "__getattr__"):
        return None
    stored = [name for name in names if not name.startswith("__") and _is_stored(cls, name)]
    return {name: x for name in stored if (x := getattr(value, name, code.MISSING)) is not code.MISSING}


def _is_public_record(cls: type) -> bool:
    """As `Metric` and `TopK` are."""
    return cls.__module__ == "hmlp" and is_dataclass(cls)


def _is_stored(cls: type, name: str) -> bool:
    """Whether looking the attribute up runs none of the user's code, as a property would."""
    for base in cls.__mro__:
        if name in vars(base):
            kind = type(vars(base)[name])
            return kind in (FunctionType, MemberDescriptorType, _FIELD, staticmethod) or not hasattr(kind, "__get__")
    return True
