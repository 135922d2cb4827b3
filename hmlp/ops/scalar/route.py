"""Gives an untraceable op a graph that consists of one call to compiled code."""

from __future__ import annotations

import collections
import contextlib
import re
import warnings
from collections.abc import Iterator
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


class ScalarOp:
    """An op's compiled code, with the values that the op now captures. `reason` says why it has no graph."""

    def __init__(self, op: Any, name: str, arguments: Arguments, reason: str) -> None:
        self.op, self.name, self.arguments, self.reason = op, name, arguments, reason
        try:
            self.compiled, values = _compiled(op, arguments)
        except Exception as error:  # Numba raises errors of many classes.
            raise TypeError(f"{reason}, and Numba cannot compile it: {_summary(error)}") from error
        self._context = np.zeros(runtime.CAPTURES_AT + self.compiled.captures.size, np.uint8)
        self._arrays = self.compiled.captures.pack(values, self._context[runtime.CAPTURES_AT :])  # Kept alive.

    def native(self) -> Native:
        return Native(self.compiled.entry.address, self._context.ctypes.data, self, self.reason)

    def traced(self, target: Target | None) -> Traced:
        b, form = Builder(), self.compiled.form
        inputs = [
            b.emit("input", COMPUTED[kind], (), label)
            for argument, given in self.arguments
            for label, (kind, _) in zip(input_names(argument, given), given.types, strict=True)
        ]
        dtypes = tuple(COMPUTED[kind] for kind, _ in form.types)
        status = b.emit("call", np.dtype(np.int32), tuple(inputs), (0, dtypes))
        members = [b.emit("member", dtype, (status,), at) for at, dtype in enumerate(dtypes)]
        if target is not None:
            form = target.of(form, self.name)
        results = [b.cast(member, COMPUTED[kind]) for member, (kind, _) in zip(members, form.types, strict=True)]
        graph, _ = b.finish(results, [b.cast(status, kinds.BOOL)])
        return Traced(Op(graph, (self.native(),), (self._failure,)), form)

    def _failure(self) -> Exception:
        """What Python raises for the element on which the compiled code failed."""
        cells, args = iter(self._context[runtime.ARGUMENTS_AT : runtime.CAPTURES_AT].reshape(-1, CELL).copy()), []
        self._context[:CELL] = 0
        for _, form in self.arguments:
            found = [(kind, next(cells).view(COMPUTED[kind])[0]) for kind, _ in form.types]
            members = [x.item() if kind in WEAK else x for kind, x in found]
            args.append(tuple(members) if form.is_tuple else members[0])
        try:
            with np.errstate(all="ignore"):
                standins.on_numbers(self.op)(*args)
        except Exception as error:
            error.add_note(f"Raised by {self.name}.")
            return error
        return OverflowError(
            f"{self.name} went past a limit of compiled code: a Python integer that does not fit its type, one raised "
            "to a negative power, an index that JAX would clamp, or too deep a recursion"
        )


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
    writes = "setitem" in first and re.search("readonly|Tuple", str(error))
    return misuse("read-only" if writes else first) or first
