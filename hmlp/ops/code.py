"""What a function's bytecode says about it: the names that it reads, and constructs that need care."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from hmlp.ops.limits import CACHED_TRACES

MISSING: Any = object()
# pytest makes an op's `assert` call into `_pytest`.
_LIBRARIES = sys.stdlib_module_names | set("_pytest cupy numba numpy pandas scipy sklearn torch".split())


class Facts(NamedTuple):
    """Of a code object together with those nested in it."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: bool
    catches: bool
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
    reaches_class = bool({"type", "__class__"} & set(attributes))
    tests = [steps[at - 2 : at] for at, step in enumerate(steps) if step.opname == "IS_OP"]
    return Facts(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        attributes,
        bool(names("IMPORT_NAME")),
        bool(names("PUSH_EXC_INFO")),
        any(_is_unsafe(left, right, reaches_class) for left, right in tests),
    )


def _is_unsafe(left: dis.Instruction, right: dis.Instruction, reaches_class: bool) -> bool:
    if right.opname == "LOAD_CONST" and right.argval is None:
        return False
    if right.opname == "LOAD_CONST" or right.argval in ("True_", "False_"):
        return right.opname != "LOAD_CONST" or left.opname not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    return reaches_class or "LOAD_FAST" in right.opname


def global_value(function: FunctionType, name: str) -> Any:
    value = function.__globals__.get(name, MISSING)
    return function.__builtins__.get(name, MISSING) if value is MISSING else value  # type: ignore[attr-defined]


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def in_library(definition: Any) -> bool:
    """Whether a function or class is part of Python or of an array library, and so runs unchanged."""
    return is_library(definition.__module__)


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def python_source(value: Any) -> Any:
    """The function behind `numba.njit` or `numba.vectorize`; anything else as it is."""
    if not type(value).__module__.startswith("numba."):
        return value
    return getattr(getattr(value, "_dispatcher", value), "py_func", value)
