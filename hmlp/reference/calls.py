"""Rewrites bytecode so that each call ``f(x)`` becomes ``(redirect + f)(x)``, and nothing else changes.

This is how the references give `math.exp` another meaning without replacing any value that an op can see. The
sum is there because an operator, unlike a call, has the same instructions in every version of Python.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

# Beneath a call's arguments lie two slots. From Python 3.13 the callable is always in the deeper one. Before, it
# is in the upper one, except for a method.
_CALLABLE_IS_DEEPER = sys.version_info >= (3, 13)


class Redirect:
    """``redirect + f`` is what to call in the place of f."""

    def __init__(self, choose: Callable[[Any], Any]) -> None:
        self._choose = choose

    def __add__(self, function: Any) -> Any:
        return self._choose(function)


class _Step(NamedTuple):
    """One instruction."""

    name: str
    arg: int = 0
    caches: int = 0  # The two-byte units after it that the interpreter keeps for itself.
    target: int | None = None  # Of a jump, as an offset in the original code.

    def encoded(self) -> bytes:
        # A jump always gets two bytes of argument, so that its size is known before its distance is.
        *high, low = self.arg.to_bytes(2 if self.target is not None else max(1, -(-self.arg.bit_length() // 8)))
        prefix = b"".join(bytes([dis.EXTENDED_ARG, byte]) for byte in high)
        return prefix + bytes([dis.opmap[self.name], low]) + bytes(2 * self.caches)


def _steps(code: CodeType) -> dict[int, _Step]:
    """The instructions, each by the offset at which it starts, prefixes included."""
    instructions = list(dis.get_instructions(code))
    ends = [each.offset for each in instructions[1:]] + [len(code.co_code)]
    steps, start = {}, 0
    for each, end in zip(instructions, ends, strict=True):
        if each.opname != "EXTENDED_ARG":
            target = each.argval if each.opcode in dis.hasjrel else None
            steps[start] = _Step(each.opname, each.arg or 0, (end - each.offset) // 2 - 1, target)
            start = end
    return steps


_EXAMPLES = {step.name: step for step in _steps((lambda x: x + x.attribute).__code__).values()}


def with_redirected_calls(code: CodeType, redirect: Redirect) -> CodeType:
    """The code, and that of the functions defined in it, with every call redirected."""
    if any(const is redirect for const in code.co_consts):
        return code
    consts = [with_redirected_calls(x, redirect) if isinstance(x, CodeType) else x for x in code.co_consts]
    steps = _steps(code)
    groups = {offset: _without_method_shortcut(step) for offset, step in steps.items()}
    offsets = list(steps)
    for at, step in enumerate(steps.values()):
        if (depth := _depth_of_callable(step)) is not None:
            while steps[offsets[at - 1]].name in ("PRECALL", "KW_NAMES"):  # These belong to the call.
                at -= 1
            to_top = _Step("SWAP", depth)
            add = [_Step("LOAD_CONST", len(consts)), _Step("SWAP", 2), _EXAMPLES["BINARY_OP"]]
            groups[offsets[at]][:0] = [to_top, *add, to_top] if depth > 1 else add

    sizes = [sum(len(step.encoded()) for step in group) for group in groups.values()]
    moved = dict(zip([*offsets, len(code.co_code)], itertools.accumulate(sizes, initial=0), strict=True))
    body = bytearray()
    for step in itertools.chain.from_iterable(groups.values()):
        if step.target is not None:
            step = step._replace(arg=abs(moved[step.target] - len(body) - len(step.encoded())) // 2)
        body += step.encoded()
    return code.replace(
        co_code=bytes(body),
        co_consts=(*consts, redirect),
        co_stacksize=code.co_stacksize + 2,
        co_linetable=_line_table(code, dict(zip(offsets, sizes, strict=True))),
        co_exceptiontable=_exception_table(code, moved),
    )


def _without_method_shortcut(step: _Step) -> list[_Step]:
    """Instructions that load a method as a bound one, so that it lies where any other callable does."""
    if step.name == "LOAD_METHOD":
        load = _EXAMPLES["LOAD_ATTR"]._replace(arg=step.arg)
    elif sys.version_info[:2] == (3, 12) and step.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and step.arg & 1:
        load = step._replace(arg=step.arg - 1)
    else:
        return [step]
    return [load, _Step("PUSH_NULL"), _Step("SWAP", 2)]


def _depth_of_callable(step: _Step) -> int | None:
    """Where on the stack a call finds its callable, 1 being the top. None if the step is no call."""
    if step.name == "CALL":
        above = step.arg
    elif step.name == "CALL_KW":  # Also the tuple of keywords.
        above = step.arg + 1
    elif step.name == "CALL_FUNCTION_EX":  # *args, and perhaps **kwargs.
        above = 2 if sys.version_info >= (3, 14) else 1 + (step.arg & 1)
    else:
        return None
    return above + 1 + _CALLABLE_IS_DEEPER


def _digits(number: int) -> list[int]:
    """In base 64, the lowest first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _varint(digits: list[int]) -> list[int]:
    """Bit 6 says that another digit follows."""
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]


def _line_table(code: CodeType, sizes: dict[int, int]) -> bytes:
    """For each two-byte unit, an entry of the kind that has a change of line and no columns."""
    positions, table, previous = list(code.co_positions()), [], code.co_firstlineno
    for offset, size in sizes.items():
        line = positions[offset // 2][0] or previous
        for change in [line - previous] + [0] * (size // 2 - 1):
            table += [0b1_1101_000, *_varint(_digits(2 * abs(change) + (change < 0)))]
        previous = line
    return bytes(table)


def _exception_table(code: CodeType, moved: dict[int, int]) -> bytes:
    table = []
    for start, end, handler, depth, lasti in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        fields = moved[start] // 2, (moved[end] - moved[start]) // 2, moved[handler] // 2, 2 * depth + lasti
        first, *rest = [byte for field in fields for byte in _varint(_digits(field)[::-1])]
        table += [first | 128, *rest]  # Bit 7 starts an entry.
    return bytes(table)
