"""Copies of an op in which the things that it captured are replaced. The originals are never changed."""

from __future__ import annotations

import builtins
import enum
import functools
import numbers
import operator
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from hmlp.ops import code

_ATOMS = frozenset({int, bool, complex, str, bytes, type(None), np.ufunc, range})
_HEAP_TYPE = 1 << 9  # In `type.__flags__`: a class written in Python.


class Mirror:
    """Calling it gives the counterpart of a value. Subclasses say what arrays and sequences become."""

    def __init__(self, standins: Mapping[int, Any]) -> None:
        self._standins = standins  # By the id of what each replaces.
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._standins:
            return self._standins[id(value)]
        if type(value) is float:
            return value * 1.0  # A new object, so that two names for one float are two parameters.
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._made:
            self._keep(value, value)  # What a cycle finds.
            self._keep(value, self._copy(value))
        return self._made[id(value)][1]

    def array(self, value: Any) -> Any:
        raise NotImplementedError

    def sequence(self, value: Any, members: list[Any]) -> Any:
        raise NotImplementedError

    def inspect(self, facts: code.Facts) -> None:
        """Called for each function that is copied."""

    def forget(self) -> None:
        self._made.clear()

    def _keep(self, value: Any, copy: Any) -> Any:
        self._made[id(value)] = value, copy
        return copy

    def _copy(self, value: Any) -> Any:
        cls = type(value)
        if cls is FunctionType:
            return value if code.in_library(value) else self._function(value)
        if cls in (np.ndarray, np.memmap, np.matrix):
            return self.array(value)
        if isinstance(value, ModuleType) or cls is SimpleNamespace:
            return Proxy(value, self)
        if cls is MethodType:
            function = self(value.__func__)
            return value if function is value.__func__ else MethodType(function, self(value.__self__))
        if cls is functools.partial:
            return functools.partial(self(value.func), *map(self, value.args), **self(value.keywords))
        if cls in (tuple, list):
            return self.sequence(value, [self(member) for member in value])
        if cls is dict:
            return {key: self(member) for key, member in value.items()}
        if isinstance(value, tuple) and hasattr(cls, "_fields") and cls.__bases__ == (tuple,):
            return cls._make(map(self, value))  # type: ignore[attr-defined]
        if value is super:
            return self._super
        if code.python_source(value) is not value:
            return self(code.python_source(value))
        if hasattr(cls, "__cuda_array_interface__") and hasattr(value, "__cuda_array_interface__"):
            return self.array(value)
        owner = value if isinstance(value, type) else cls
        special = issubclass(owner, BaseException | enum.Enum | numbers.Number | str | np.ndarray | Proxy)
        if special or not owner.__flags__ & _HEAP_TYPE or code.in_library(owner):
            return value
        return value if owner is value and issubclass(owner, tuple) else Proxy(value, self)

    def _function(self, function: FunctionType) -> FunctionType:
        facts = code.facts(function.__code__)
        self.inspect(facts)
        scope: dict[str, Any] = {"__builtins__": builtins, "__name__": function.__module__}
        if facts.imports:
            scope["__builtins__"] = vars(builtins) | {"__import__": lambda *args: self(__import__(*args))}
            scope["__package__"] = function.__globals__.get("__package__")
        originals = function.__closure__ or ()
        cells = tuple([CellType() for _ in originals])
        copy = self._keep(function, FunctionType(function.__code__, scope, function.__name__, None, cells))
        for name in facts.globals:
            if (value := code.global_value(function, name)) is not code.MISSING:
                scope[name] = self(value)
        for name, cell, original in zip(function.__code__.co_freevars, cells, originals, strict=True):
            if (value := code.cell_value(original)) is not code.MISSING:
                cell.cell_contents = value if name == "__class__" else self(value)
        if function.__defaults__:
            copy.__defaults__ = tuple(map(self, function.__defaults__))
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self(function.__kwdefaults__)
        if function.__dict__:
            copy.__dict__.update(self(function.__dict__))
        return copy

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        parent, mirror = super(*map(original, args)), self

        class Parent:
            def __getattribute__(self, name: str) -> Any:
                return mirror(getattr(parent, name))

        return Parent()


def original(value: Any) -> Any:
    return value._hmlp_target if type(value) is Proxy else value


class Proxy:
    """A module, class or instance whose attributes are mirrored as they are read."""

    def __init__(self, target: Any, mirror: Mirror) -> None:
        self._hmlp_target, self._hmlp_mirror = target, mirror

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._hmlp_target)

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = self._hmlp_mirror(getattr(self._hmlp_target, name))
        return value

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._hmlp_target)


def _forward(name: str, fallback: Any) -> None:
    def method(proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        target, mirror = proxy._hmlp_target, proxy._hmlp_mirror
        function = getattr(type(target), name, None)
        if type(function) is FunctionType and not code.in_library(function):
            return mirror(function)(proxy, *args, **kwargs)
        result = fallback(target, *map(original, args), **kwargs)
        return mirror(result) if name in ("__call__", "__getitem__") else result

    setattr(Proxy, name, method)


for _function in (bool, len, iter, hash, float, int, str, repr):
    _forward(f"__{_function.__name__}__", _function)
for _name in "call getitem contains index neg abs eq ne lt le gt ge add sub mul truediv pow".split():
    _forward(f"__{_name}__", getattr(operator, _name))
for _name in "add sub mul truediv pow".split():
    _forward(f"__r{_name}__", lambda target, other, name=_name: getattr(operator, name)(other, target))
