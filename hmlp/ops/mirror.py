"""An op's view of what it captured: each thing is replaced by a counterpart when the op first reads it.

Functions are copied, so that their globals can be counterparts too. Arrays become whatever a subclass of `Mirror`
says. Any other object is hidden behind a `Proxy`, which passes every question on to it, so that the op gets
Python's answer.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import numbers
import re
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, UnionType
from typing import Any

import numpy as np

from hmlp.gate.arrays import as_array
from hmlp.gate.bfloat16 import is_bfloat16, widened
from hmlp.gate.host import is_array
from hmlp.ops import code, kinds
from hmlp.ops.limits import CACHED_TRACES, MAX_TUPLE
from hmlp.ops.recorder import Value
from hmlp.tape import TrackedArray

_ATOMS = {*kinds.OF_CLASS, str, bytes, type(None), type(...), type(NotImplemented), np.ufunc, range, slice, UnionType}
_KEPT = BaseException | enum.Enum | numbers.Number | str | np.generic  # These, and their classes, stay as they are.
_ARITHMETIC = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split()
_SPECIAL = {f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")} | {
    f"__{name}__"
    for name in """call getitem setitem delitem len contains iter next reversed enter exit hash eq ne lt le gt ge neg
    pos abs invert bool int float complex index round floor ceil trunc str repr format dir instancecheck
    subclasscheck array array_ufunc""".split()
}
_COPIES = ("copy", "__add__", "__mul__", "__rmul__", "__or__")
_CHANGES = frozenset(
    """__setitem__ __delitem__ __next__ append appendleft extend insert pop popleft popitem remove clear update
    setdefault sort reverse add discard rotate send""".split()
)
_VARIES = re.compile(r"(^|numpy\.)(_?random|secrets|uuid|time)\.|\.(rand[a-z_]*|urandom|rvs|now)$")
CHANGES_STATE = "changes something that it captured"


class Mirror:
    """Calling it gives the counterpart of a value. `standins` says, by id, what to call in place of a function."""

    def __init__(self, standins: Mapping[int, Any]) -> None:
        self._standins = standins
        self.keeps_floats = True  # If not, each is a new object, so that two names for one float are two parameters.
        self._made: dict[int, tuple[Any, Any]] = {}  # By id: a value, kept alive, and its counterpart.
        # By a proxy's `_Hidden` and a name or key. A number that another thread changes is then seen only once.
        self.attributes: dict[Hashable, Any] = {}
        self.items: dict[Hashable, Any] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is float:
            return value if self.keeps_floats else value * 1.0
        if (type(value) in _ATOMS and id(value) not in self._standins) or isinstance(value, Value | Proxy):
            return value
        if id(value) not in self._made:
            self._keep(value, self._counterpart(value))
        return self._made[id(value)][1]

    def array(self, value: Any) -> Any:
        """The counterpart of an ndarray or a CUDA array."""
        return value

    def is_tensor(self, value: Any) -> bool:
        """Whether it stands for an input. A property that computes one is then read once."""
        return False

    def members(self, members: list[Any]) -> Any:
        """The counterpart of a tuple, from those of its members."""
        return tuple(members)

    def indexable(self, value: Any, name: str, args: Sequence[Any]) -> Any:
        """What takes the place of an object whose special method `name` is given `args`; None if nothing does."""

    def answered(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """The result of a call that is not to reach the library's function; None if it is to."""

    def inspect(self, facts: code.Facts) -> None:
        """Called for each function that is copied."""

    def impure(self, deed: str) -> None:
        """Called when the op does something that would not come out the same for each element."""

    def check_purity(self, function: Any) -> tuple[str | None, str]:
        """Notes a library's function that gives another result each time. Gives its module and its name."""
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        is_method = owner is not None and not isinstance(owner, type(sys))
        module = type(owner).__module__ if is_method else getattr(function, "__module__", None)
        if _VARIES.search(f"{module}.{name}") and not str(module).startswith("jax"):
            self.impure("draws random numbers or reads the clock")
        return module, name

    def forget(self) -> None:
        self._made.clear()
        self.attributes.clear()
        self.items.clear()

    def proxy(self, target: Any, call: Callable[..., Any] | None = None) -> Any:
        cls = type(target)
        names = {name for base in cls.__mro__ for name in _SPECIAL & vars(base).keys()}
        names = {name for name in names if getattr(cls, name) is not None}
        if cls is list:  # For `[1] + proxy`.
            names.add("__radd__")
        if target is type or (isinstance(target, type) and hasattr(target, "__class_getitem__")):  # As `list[int]`.
            names.add("__getitem__")
        patterns = tuple([abc for abc in (Mapping, Sequence) if issubclass(cls, abc)])
        lacking = ("__array_ufunc__",) if issubclass(cls, dict) else ()  # Or NumPy would take it for a sequence.
        if isinstance(target, type) and "__iter__" not in names:  # Or Python would walk it by `__getitem__`.
            lacking = ("__iter__",)
        return _proxy_class(frozenset(names), lacking, patterns)(_Hidden(self, target, call))

    def _keep(self, value: Any, counterpart: Any) -> Any:
        self._made[id(value)] = self._made[id(counterpart)] = value, counterpart
        return counterpart

    def _counterpart(self, value: Any) -> Any:
        cls, source = type(value), code.python_source(value)
        if id(value) in self._standins:
            return self.proxy(value, self._standins[id(value)])
        if _is_users_function(source):
            return self._function(value, source)
        if cls in (np.ndarray, np.memmap, np.matrix, TrackedArray):
            return self.array(widened(value) if is_bfloat16(value) else value)
        if issubclass(cls, np.generic) and is_bfloat16(value):
            return np.float32(value)
        if hasattr(cls, "__cuda_array_interface__") and hasattr(value, "__cuda_array_interface__"):
            is_plain = isinstance(getattr(value, "dtype", None), np.dtype)  # A PyTorch tensor has dtypes of its own.
            return self.array(value if is_plain else as_array(value, "an array that an op captured", device=True))
        is_users_method = cls is MethodType and _is_users_function(value.__func__)
        if is_users_method or cls is functools.partial:
            return self.proxy(value, code.rebound(value, self))
        if cls is tuple and len(value) <= MAX_TUPLE:
            return self.members([self(member) for member in value])
        if cls.__bases__ == (tuple,) and hasattr(cls, "_fields"):
            return cls._make(map(self, value))
        if value is issubclass or value is functools.partial:  # To be given the originals.
            return self.proxy(value)
        if value is super:
            return self._super
        if isinstance(value, type):
            return value if issubclass(value, _KEPT | tuple) or code.in_library(value) else self.proxy(value)
        is_builtin = cls is type(sum) and value.__self__ is builtins  # These work on counterparts.
        return value if is_builtin or isinstance(value, _KEPT) else self.proxy(value)

    def _function(self, value: Any, function: FunctionType) -> Any:
        facts = code.facts(function.__code__)
        self.inspect(facts)
        scope: dict[str, Any] = {"__builtins__": builtins, "__name__": function.__globals__.get("__name__")}
        if facts.imports:
            scope["__builtins__"] = vars(builtins) | {"__import__": lambda *args: self(__import__(*args))}
            scope["__package__"] = function.__globals__.get("__package__")
        copy = code.blank_copy(function, scope)
        proxy = self._keep(value, self.proxy(value, copy))  # What a recursion finds.
        found = {key: x for key, x in code.captured(function).items() if x is not code.MISSING}
        code.fill(copy, {key: x if key == ("cell", "__class__") else self(x) for key, x in found.items()})
        return proxy

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return self(super(*original(args)))


class _Hidden:
    """What lies behind a proxy, and how it answers."""

    def __init__(self, mirror: Mirror, target: Any, call: Callable[..., Any] | None) -> None:
        self.mirror, self.target, self.call = mirror, target, call
        self.is_new = False  # Whether the op made the object itself, and so may change it.

    def attribute(self, name: str) -> Any:
        mirror, target = self.mirror, self.target
        if name == "__class__" or name.startswith("__array"):  # `isinstance` and NumPy need the real ones.
            return getattr(type if isinstance(target, type) and name != "__class__" else target, name)
        if name == "dtype" and (isinstance(target, np.dtype) or (type(target) is type and target in kinds.OF_CLASS)):
            # NumPy's C code takes any object with a `dtype` for that dtype. Python code gets the real attribute.
            caller = sys._getframe(2)
            if dis.opname[caller.f_code.co_code[caller.f_lasti]] not in ("LOAD_ATTR", "LOAD_METHOD"):
                return np.dtype(target)
        if (self, name) in mirror.attributes:
            return mirror.attributes[self, name]
        found = getattr(target, name)
        is_container = isinstance(target, Iterator | Collection) and not is_array(target)
        is_routed = name in (*_CHANGES, *_COPIES, "get") and is_container and callable(found)
        if is_routed and (not isinstance(found, MethodType) or code.in_library(found.__func__)):
            return mirror.proxy(found, functools.partial(self.method, name))
        if mirror.is_tensor(found) or (isinstance(found, numbers.Number | np.ndarray) and not mirror.keeps_floats):
            return mirror.attributes.setdefault((self, name), mirror(found))
        return mirror(found)

    def assign(self, name: str, value: Any) -> None:
        self.mirror.attributes[self, name] = value
        if self.is_new:
            setattr(self.target, name, value)
        else:
            self.mirror.impure(CHANGES_STATE)

    def special(self, proxy: Proxy, name: str, /, *args: Any, **options: Any) -> Any:
        if name == "__call__" and self.call is not None:
            return self.call(*args, **options)
        method = getattr(type(self.target), name, None)
        if _is_users_function(method):
            return self.mirror(method)(proxy, *args, **options)
        if name == "__call__":
            return self.library_call(args, options)
        if (other := self.mirror.indexable(self.target, name, args)) is not None:
            return getattr(other, name)(*args)
        if method is None:  # One of the two that `Mirror.proxy` adds.
            return args[0] + list(proxy) if name == "__radd__" else self.mirror(self.target[original(args[0])])
        return self.method(name, *args, **options)

    def method(self, name: str, /, *args: Any, **options: Any) -> Any:
        """A library's method. A list or dict is copied before it is changed."""
        mirror, is_builtin = self.mirror, type(self.target) in (list, dict)
        if name in _CHANGES:
            mirror.items.clear()
            if not self.is_new:
                mirror.impure(CHANGES_STATE)
                self.target = self.target.copy() if is_builtin else self.target
        result = getattr(type(self.target), name)(self.target, *original(args), **options)
        if name in ("__iter__", "__reversed__"):
            return map(mirror, result)
        if is_builtin and name in ("__getitem__", "get") and type(args[0]) in (str, int) and type(result) is float:
            return mirror.items.setdefault((self, name, args), mirror(result))
        result = result if name == "__array__" else mirror(result)
        if is_builtin and isinstance(result, Proxy) and (name in _COPIES or slice in map(type, args)):
            _behind(result).is_new = True
        return result

    def library_call(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A library gets the originals, unless it may have to run some of the op on symbols."""
        function, owner = self.target, getattr(self.target, "__self__", None)
        if (answer := self.mirror.answered(function, args, options)) is not None:
            return answer
        is_method = owner is not None and not isinstance(owner, type(sys))
        module, name = self.mirror.check_purity(function)
        if (
            module == "inspect"
            or function is issubclass
            or function is functools.partial
            or _is_plain((*args, *options.values()))
        ):
            args, options = original(args), {name: original(x) for name, x in options.items()}
        elif not is_method and not isinstance(function, type):
            return function(*args, **options)
        result = function(*args, **options)
        if isinstance(result, Iterator):
            return map(self.mirror, result)
        if type(result) in (np.ndarray, list, dict) and not is_method:  # The op's own, which it may fill.
            return result
        result = self.mirror(result)
        if isinstance(result, Proxy) and (isinstance(function, type) or name == "tolist"):
            _behind(result).is_new = True
        return result


class Proxy:
    """Stands for any object. Each subclass has just the special methods of the classes that it stands for."""

    __slots__ = ("hidden",)

    def __init__(self, hidden: _Hidden) -> None:
        object.__setattr__(self, "hidden", hidden)

    def __getattribute__(self, name: str) -> Any:
        return _behind(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        _behind(self).assign(name, value)


_behind: Callable[[Any], _Hidden] = vars(Proxy)["hidden"].__get__


@functools.lru_cache(CACHED_TRACES)
def _proxy_class(names: frozenset[str], lacking: tuple[str, ...], patterns: tuple[Any, ...]) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        return lambda proxy, /, *args, **options: _behind(proxy).special(proxy, name, *args, **options)

    methods = {name: forward(name) for name in names} | dict.fromkeys(lacking)
    cls = type("captured object", (Proxy,), {"__slots__": (), **methods})
    for abc in patterns:  # `match` asks for these.
        abc.register(cls)
    return cls


def original(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(original, value))
    return _behind(value).target if isinstance(value, Proxy) else value


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and not code.in_library(value)


def _is_plain(x: Any) -> bool:
    """Whether it is sure to hold no symbol, and to be no function that has a counterpart of its own."""
    if type(x) is tuple:
        return all(map(_is_plain, x))
    return type(x) in _ATOMS or isinstance(x, type | np.dtype) or (isinstance(x, Proxy) and _behind(x).call is None)
