"""What a function's bytecode says about it, what it captured, and copies of it that capture something else."""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from hmlp.ops.limits import CACHED_TRACES

MISSING: Any = object()
# pytest makes an op's `assert` call into `_pytest`.
_LIBRARIES = frozenset("_pytest cupy dask jax jaxlib numba numpy pandas polars scipy sklearn torch xarray".split())
_STANDARD = os.path.dirname(functools.__file__)
_IMMUTABLE = 1 << 8  # In `type.__flags__`: a class written in C.

Captured = dict[tuple[str, str], Any]  # By place ("global", "cell" or "default") and name.
# While it is set, each function is read once. Another thread then cannot make a trace differ from its cache key.
SNAPSHOT: ContextVar[dict[FunctionType, Captured] | None] = ContextVar("snapshot", default=None)


class Facts(NamedTuple):
    """Of a code object together with those nested in it."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: bool
    catches: bool
    rebinds: bool  # It assigns to a global or to a variable of its closure.
    has_is: bool  # Other than `is None` and its like.
    compares_identity: bool  # It has an `is` whose answer may differ for a symbol or a stand-in.


@functools.lru_cache(CACHED_TRACES)
def facts(code: CodeType) -> Facts:
    steps, pending = [], [code]
    while pending:
        steps += [step for step in dis.get_instructions(pending[-1]) if step.opname != "EXTENDED_ARG"]
        pending[-1:] = [const for const in pending[-1].co_consts if isinstance(const, CodeType)]

    def names(*opnames: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname in opnames))

    attributes = names("LOAD_ATTR", "LOAD_METHOD")
    mentioned = {*attributes, *names("LOAD_GLOBAL")}
    reaches_class = bool({"type", "__class__"} & set(attributes))
    tests = [steps[at - 2 : at] for at, step in enumerate(steps) if step.opname == "IS_OP"]
    # From Python 3.14 on, `tuple(x for ...)`, `any` and `all` begin with an `is` that only picks a quicker way.
    tests = [test for test in tests if test[-1].opname != "LOAD_COMMON_CONSTANT"]
    return Facts(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        attributes,
        bool(names("IMPORT_NAME")),
        bool(names("PUSH_EXC_INFO")),
        bool(names("STORE_GLOBAL") or {*names("STORE_DEREF")} & {*code.co_freevars}),
        any(right.opname != "LOAD_CONST" for _, right in tests),
        any(_is_unsafe(left, right, reaches_class) or _may_be_tuple(right, mentioned) for left, right in tests)
        or bool({"is_", "is_not"} & mentioned),
    )


def _may_be_tuple(right: dis.Instruction, mentioned: set[str]) -> bool:
    """`tuple(t) is t`, but not for the stand-in of t."""
    return "tuple" in mentioned and right.opname != "LOAD_CONST" and right.argval != "tuple"


def _is_unsafe(left: dis.Instruction, right: dis.Instruction, reaches_class: bool) -> bool:
    if right.opname == "LOAD_CONST" and right.argval is None:
        return False
    if right.opname == "LOAD_CONST" or right.argval in ("True_", "False_"):
        return right.opname != "LOAD_CONST" or left.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    return reaches_class or "LOAD_FAST" in right.opname


def captured(function: Any) -> Captured:
    """All that a function takes from its surroundings. Cache keys, traces and scalar code all read it here."""
    snapshot = SNAPSHOT.get()
    if snapshot is not None and function in snapshot:
        return snapshot[function]
    source, found = function.__code__, {}
    for name in facts(source).globals:
        found["global", name] = function.__globals__.get(name, function.__builtins__.get(name, MISSING))
    for at, cell in enumerate(function.__closure__ or ()):
        try:
            found["cell", source.co_freevars[at]] = cell.cell_contents
        except ValueError:
            found["cell", source.co_freevars[at]] = MISSING
    if function.__defaults__ or function.__kwdefaults__:
        last = zip(source.co_varnames[: source.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        found |= {("default", name): x for name, x in (*last, *(function.__kwdefaults__ or {}).items())}
    if snapshot is not None:
        snapshot[function] = found
    return found


def lookup(function: FunctionType, key: tuple[str, str]) -> Any:
    return captured(function)[key]


def blank_copy(function: FunctionType, scope: dict[str, Any]) -> FunctionType:
    """The same code with nothing captured yet. `fill` is a second step, since a function may capture itself."""
    cells = tuple([CellType() for _ in function.__code__.co_freevars])
    return FunctionType(function.__code__, scope, function.__name__, None, cells)


def fill(copy: Any, values: Captured) -> None:
    source, defaults = copy.__code__, dict[str, Any]()
    for (place, name), value in values.items():
        if place == "cell":
            copy.__closure__[source.co_freevars.index(name)].cell_contents = value
        else:
            (copy.__globals__ if place == "global" else defaults)[name] = value
    copy.__defaults__ = tuple([defaults.pop(x) for x in source.co_varnames[: source.co_argcount] if x in defaults])
    copy.__kwdefaults__ = defaults


def rebound(value: MethodType | functools.partial, convert: Callable[[Any], Any]) -> Any:
    """A method or a partial with its function and its bound arguments converted."""
    if isinstance(value, MethodType):
        return MethodType(convert(value.__func__), convert(value.__self__))
    keywords = {name: convert(x) for name, x in value.keywords.items()}
    return functools.partial(convert(value.func), *map(convert, value.args), **keywords)


def in_library(definition: Any) -> bool:
    """Whether a function or class is part of Python, an array library or hmlp's interface, and so runs unchanged."""
    if type(definition) is FunctionType:  # Not by `__module__`, which `functools.wraps` rewrites.
        is_public = vars(sys.modules["hmlp"]).get(definition.__name__) is definition
        return is_public or is_library(definition.__globals__.get("__name__"), definition.__globals__.get("__file__"))
    is_from_exec = definition.__module__ == "builtins"
    return bool(definition.__flags__ & _IMMUTABLE) or (is_library(definition.__module__) and not is_from_exec)


def is_library(module: Any, file: Any = None) -> bool:
    """A user's own `profile.py` has the name of a standard module, but lies in another folder."""
    package, file = str(module).partition(".")[0], file or getattr(sys.modules.get(module), "__file__", _STANDARD)
    return package in _LIBRARIES or (package in sys.stdlib_module_names and str(file).startswith(_STANDARD))


def python_source(value: Any) -> Any:
    """The function behind `numba.njit` or `numba.vectorize`; anything else as it is."""
    if not str(type(value).__module__).startswith("numba."):
        return value
    return getattr(getattr(value, "_dispatcher", value), "py_func", value)
