"""Gives an untraceable op a graph that consists of one call to compiled code."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np

from hmlp.jit.internals import compiling
from hmlp.ops import kinds, standins
from hmlp.ops.builder import Builder
from hmlp.ops.errors import misuse
from hmlp.ops.graph import Native, Op
from hmlp.ops.kinds import COMPUTED, RANGE, WEAK, Form, Type
from hmlp.ops.limits import CACHED_NATIVES, MAX_TUPLE
from hmlp.ops.scalar import numbers, runtime
from hmlp.ops.scalar.captures import CELL, Capture, Captures
from hmlp.ops.scalar.internals import NumbaWarning, types
from hmlp.ops.scalar.rewrite import Program
from hmlp.ops.trace import Arguments, Target, Traced, input_names

_CALLERS = {
    1: lambda op, w: op(w),
    2: lambda op, w, x: op(w, x),
    3: lambda op, w, x, y: op(w, x, y),
    4: lambda op, w, x, y, z: op(w, x, y, z),
}


class _Compiled(NamedTuple):
    given: tuple[Any, ...]  # The arguments' Numba types.
    captures: Captures
    form: Form
    entry: Any


_cache: collections.deque[_Compiled] = collections.deque(maxlen=CACHED_NATIVES)


def untraced(op: Any, name: str, arguments: Arguments, target: Target | None, reason: str, types_only: bool) -> Traced:
    reason = f"{name} cannot be vectorised because {reason}"
    try:
        compiled, values = _compiled(op, arguments)
    except Exception as error:  # Numba raises errors of many classes.
        raise TypeError(f"{reason}, and Numba cannot compile it: {_summary(error)}") from error
    if types_only:
        return _call(Native(0, 0, None, reason), name, arguments, compiled.form, target, TypeError)
    memory = np.zeros(runtime.CAPTURES_AT + compiled.captures.size, np.uint8)
    arrays = compiled.captures.pack(values, memory[runtime.CAPTURES_AT :])
    native = Native(compiled.entry.address, memory.ctypes.data, (compiled, memory, arrays), reason)
    error_of = functools.partial(_failure, op, name, arguments, memory)
    return _call(native, name, arguments, compiled.form, target, error_of)


def _compiled(op: Any, arguments: Arguments) -> tuple[_Compiled, list[Any]]:
    """The op's code, and what it now captures."""
    members = [[numbers.numba_type(kind) for kind, _ in form.types] for _, form in arguments]
    given = tuple(types.Tuple(x) if form.is_tuple else x[0] for x, (_, form) in zip(members, arguments, strict=True))
    for compiled in _cache.copy():
        if compiled.given == given and (values := compiled.captures.current(op)) is not None:
            return compiled, values
    with compiling(), _checking_bounds(), warnings.catch_warnings(action="ignore", category=NumbaWarning):
        captures = Captures(op)
        caller = Program(captures).dispatcher(Capture(-1, _CALLERS[len(given)]), {"op": captures.root})
        caller.compile((types.none, *given))
        (result,) = caller.overloads.values()
        compiled = _Compiled(given, captures, _form(result.signature.return_type), runtime.entry_point(result))
    if (values := captures.current(op)) is None:
        raise TypeError("what it captures changes each time that it is read")
    captures.root = Capture(0, None)
    _cache.appendleft(compiled)
    return compiled, values


@contextlib.contextmanager
def _checking_bounds() -> Iterator[None]:
    """NUMBA_BOUNDSCHECK=0 would overrule `boundscheck=True`."""
    setting, numba.config.BOUNDSCHECK = numba.config.BOUNDSCHECK, None
    try:
        yield
    finally:
        numba.config.BOUNDSCHECK = setting


def _form(result: Any) -> Form:
    is_tuple = isinstance(result, types.BaseTuple)
    names = [numbers.kind_of(member) for member in (result if is_tuple else [result])]
    if None in names or not 1 <= len(names) <= MAX_TUPLE:
        raise TypeError(f"it gives {result}, not a number or a flat tuple of 1 to {MAX_TUPLE} numbers")
    return Form(tuple(Type(str(kind), RANGE["int"] if kind == "int" else None) for kind in names), is_tuple)


def _summary(error: Exception) -> str:
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    first = next((line for line in lines if line.strip() and not line.startswith("Failed in")), repr(error))
    if "<intrinsic" in first:  # One of the operations refused, and Numba quotes its reason further down.
        first = next((line.partition("TypingError: ")[2] for line in lines if "TypingError: " in line), first)
    return misuse("read-only" if "setitem" in first and re.search("readonly|Tuple", str(error)) else first) or first


def _call(
    native: Native,
    name: str,
    arguments: Arguments,
    form: Form,
    target: Target | None,
    error: Callable[[], Any],
) -> Traced:
    b = Builder()
    inputs = [
        b.emit("input", COMPUTED[kind], (), label)
        for argument, given in arguments
        for label, (kind, _) in zip(input_names(argument, given), given.types, strict=True)
    ]
    dtypes = tuple(COMPUTED[kind] for kind, _ in form.types)
    status = b.emit("call", np.dtype(np.int32), tuple(inputs), (0, dtypes))
    if target is not None:
        form = target.of(form, name)
    results = [
        b.cast(b.emit("member", dtype, (status,), at), COMPUTED[form.types[at].kind]) for at, dtype in enumerate(dtypes)
    ]
    graph, _ = b.finish(results, [b.cast(status, kinds.BOOL)])
    return Traced(Op(graph, (native,), (error,)), form)


def _failure(op: Any, name: str, arguments: Arguments, memory: np.ndarray) -> Exception:
    """What Python raises for the element on which the compiled op failed."""
    cells, args = iter(memory[runtime.ARGUMENTS_AT : runtime.CAPTURES_AT].reshape(-1, CELL).copy()), []
    memory[:CELL] = 0
    for _, form in arguments:
        found = [(kind, next(cells).view(COMPUTED[kind])[0]) for kind, _ in form.types]
        members = [x.item() if kind in WEAK else x for kind, x in found]
        args.append(tuple(members) if form.is_tuple else members[0])
    try:
        with np.errstate(all="ignore"):
            standins.on_numbers(op)(*args)
    except Exception as error:
        error.add_note(f"Raised by {name}.")
        return error
    return OverflowError(
        f"{name} went past a limit of compiled code: a Python integer that does not fit its type, one raised "
        "to a negative power, an index that JAX would clamp, or too deep a recursion"
    )
