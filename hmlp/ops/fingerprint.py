"""Keys under which a trace may be reused: equal keys mean equal behaviour, so nothing goes stale."""

from __future__ import annotations

import builtins
import cmath
import copy
import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from hmlp.ops import code, kinds
from hmlp.ops.errors import warn
from hmlp.ops.limits import CACHED_TRACES, MAX_TUPLE
from hmlp.tape import TrackedArray, TrackedScalar

T = TypeVar("T")
Caution = tuple[str, type[Warning]]

_PURE_BUILTINS = """abs all any bool complex divmod enumerate float int isinstance len list map max min pow
    range reversed round sorted sum tuple type zip
    ArithmeticError IndexError OverflowError ValueError ZeroDivisionError"""
_FIXED = {
    id(value)
    for value in (
        *(None, True, False, math, cmath, np, operator),
        *kinds.OF_CLASS,
        *kinds.NOMINAL.values(),
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(f for m in (math, cmath, operator) for f in vars(m).values() if type(f) is BuiltinFunctionType),
        *(f for f in vars(np).values() if type(f) is np.ufunc),
        *(f for m in (np, np.linalg) for f in vars(m).values() if type(f) is type(np.sum)),
    )
}
_READS_STATE = frozenset("random load loadtxt fromfile __globals__ __closure__".split())
_FLOATS = frozenset([float, np.float32, np.float64])
_DEEPEST, _LONGEST_LIST = 6, 16
_CAUTIONS: ContextVar[list[Caution] | None] = ContextVar("cautions", default=None)


class Changeable(Exception):
    """The value may behave differently next time without looking different."""


class Inputs(list[Any]):
    """The arrays and floats of a whole call, which count in its key by their layouts and classes alone."""

    __slots__ = ()


def fingerprint(value: Any, arrays: list[Any] | None = None, depth: int = 0) -> Any:
    """With `arrays`, an array counts by its dtype and shape alone, and is added to that list. It may be `Inputs`."""
    if id(value) in _FIXED:
        return id(value)
    cls = type(value)
    if cls is FunctionType and depth < _DEEPEST:
        return _function(value, arrays, depth + 1)
    if type(arrays) is Inputs:
        if cls in _FLOATS or cls is TrackedScalar:
            arrays.append(value)
            return value.__class__
        if cls is np.ndarray or cls is TrackedArray:
            arrays.append(value)
            return value.dtype, value.shape, value.strides
        if depth == 0 and (members := _members_of_argument(value)) is not None:
            return cls, *[fingerprint(member, arrays, 1) for member in members]
    if cls is float:
        return value.hex()  # Tells 0.0 from -0.0.
    if cls is TrackedScalar:  # It must be traced, so that the tape sees what becomes of it.
        return object()
    if (cls is np.ndarray or cls is TrackedArray) and value.ndim and arrays is not None:
        arrays.append(value)
        return value.dtype, value.shape, [array is value for array in arrays].index(True)
    if cls in (int, str, np.ufunc) or isinstance(value, np.dtype):
        return cls, value
    if cls in kinds.OF_CLASS:
        return cls, np.asarray(value).tobytes()
    if depth < _DEEPEST:
        if cls is tuple and len(value) <= MAX_TUPLE:
            return cls, *[fingerprint(member, arrays, depth + 1) for member in value]
        if cls is functools.partial:
            return cls, fingerprint((value.func, value.args, *value.keywords.items()), arrays, depth + 1)
        if cls is ModuleType and value.__name__ == "scipy.special":
            return value
        if code.python_source(value) is not value:
            return fingerprint(code.python_source(value), arrays, depth + 1)
    raise Changeable


def _members_of_argument(value: Any) -> Collection[Any] | None:
    """Those of a short list, or the fields of a public class such as `Metric`."""
    if type(value) is list:
        return value if len(value) <= _LONGEST_LIST else None
    return vars(value).values() if type(value).__module__ == "hmlp" and is_dataclass(type(value)) else None


def with_inputs(value: Any, inputs: Iterator[Any]) -> Any:
    """A copy of an argument that has a fingerprint, with the next of `inputs` in place of each of its own."""
    value = code.python_source(value)
    cls, replaced = type(value), functools.partial(with_inputs, inputs=inputs)
    if cls in _FLOATS or cls is np.ndarray:
        return next(inputs)
    if cls is tuple or cls is list:
        return cls(map(replaced, value))
    if cls is functools.partial:
        function, args = replaced((value.func, value.args))
        return cls(function, *args, **{name: replaced(x) for name, x in value.keywords.items()})
    if cls is FunctionType:
        home = {name: value.__globals__.get(name) for name in ("__name__", "__file__")}
        twin = code.blank_copy(value, home | {"__builtins__": builtins})
        code.fill(twin, {place: replaced(x) for place, x in code.captured(value).items()})
        return twin
    if _members_of_argument(value) is not None:
        value = copy.copy(value)
        vars(value).update({name: replaced(x) for name, x in vars(value).items()})
    return value


def _function(function: FunctionType, arrays: list[Any] | None, depth: int) -> Any:
    facts = code.facts(function.__code__)
    if facts.imports or facts.has_is or function.__dict__ or not _READS_STATE.isdisjoint(facts.attributes):
        raise Changeable
    found = code.captured(function)
    return function.__code__, *found, *[fingerprint(part, arrays, depth) for part in found.values()]


@functools.lru_cache(4 * CACHED_TRACES)
def _box(key: Hashable) -> list[Any]:
    return []


def _box_for(tag: Hashable, values: tuple[Any, ...], arrays: list[np.ndarray] | None) -> list[Any] | None:
    if arrays:
        arrays.clear()
    try:
        return _box((tag, *[id(x) if id(x) in _FIXED else fingerprint(x, arrays) for x in values]))
    except Changeable:
        if arrays:
            arrays.clear()
        return None


def remembered(
    tag: Hashable, values: tuple[Any, ...], compute: Callable[[], T], arrays: list[np.ndarray] | None = None
) -> T:
    """`compute()`, which depends on the tag and the values alone, reused where the values allow."""
    box = _box_for(tag, values, arrays)
    if not box:
        outer = code.SNAPSHOT.get()
        snapshot = code.SNAPSHOT.set({} if outer is None else outer)
        try:
            if box is not None and outer is None:  # Key the result by what `compute` will see.
                box = _box_for(tag, values, arrays)
            box = [] if box is None else box
            with held_cautions() as cautions:
                box.append((compute(), tuple(dict.fromkeys(cautions))))
        finally:
            code.SNAPSHOT.reset(snapshot)
    result, warnings = box[0]
    for message, category in warnings:
        caution(message, category)
    return result


@contextmanager
def held_cautions() -> Iterator[list[Caution]]:
    """Inside the block, `caution` adds to this list and does not warn."""
    cautions: list[Caution] = []
    token = _CAUTIONS.set(cautions)
    try:
        yield cautions
    finally:
        _CAUTIONS.reset(token)


def caution(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, once for the outermost `remembered` call, and again whenever its result is reused."""
    cautions = _CAUTIONS.get()
    if cautions is None:
        warn(message, category)
    else:
        cautions.append((message, category))
