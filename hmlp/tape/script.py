"""A replay's source. It has only names of its own making: every function and value is one of its constants."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MISS: Any = object()  # What a replay gives if the call must be made in full. It has then changed nothing.

_variables = re.compile(r"\bv\d+").findall


@dataclass(slots=True)
class Line:
    code: str
    target: str = ""  # The variable that it sets.
    errors: Mapping[str, Any] | None = None  # The arguments of the `np.errstate` around it. None if any will do.
    is_optional: bool = False  # Whether it can be left out if nothing reads its target.


class Script:
    """Straight-line code on the variables v0, v1.. and the constants c0, c1..::

    def replay(v0, v1):
        try:
            v2 = c0(v0)
            if not (v2 is c1): return MISS
        except Exception:
            return MISS
        v3 = c2(v0, v1)  # The first step that writes to an array of the caller's. There is no way back from here.
        return v1
    """

    def __init__(self) -> None:
        self.is_finished = False
        self.guards_late = False  # Whether a guard has come after a write, so that there can be no replay.
        self._parameters: list[str] = []
        self._constants: dict[str, Any] = {}
        self._before: list[Line] = []
        self._after: list[Line] = []
        self._lines, self._variables = self._before, 0

    def __len__(self) -> int:
        return len(self._before) + len(self._after)

    def _variable(self) -> str:
        self._variables += 1
        return f"v{self._variables - 1}"

    @staticmethod
    def age(variable: str) -> int:
        """Greater for a later one."""
        return int(variable[1:])

    def parameter(self) -> str:
        self._parameters.append(self._variable())
        return self._parameters[-1]

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def call(self, function: Callable[..., Any], args: Sequence[str], options: Mapping[str, str]) -> Line:
        """A line that is yet to be added."""
        keywords = "".join(f"{self.constant(name)}: {source}, " for name, source in options.items())
        target, listed = self._variable(), ", ".join([*args, *[f"**{{{keywords}}}"] * bool(options)])
        return Line(f"{target} = {self.constant(function)}({listed})", target)

    def add(self, line: Line) -> None:
        self._lines.append(line)

    def unpacked(self, name: str, count: int) -> list[str]:
        """Variables for a sequence's members. It is a guard too, since another length raises."""
        names = [self._variable() for _ in range(count)]
        self.guards_late |= self._lines is self._after
        self.add(Line(f"[{', '.join(names)}] = {name}"))
        return names

    def guard(self, condition: str, *names: str) -> None:
        self.guards_late |= self._lines is self._after
        self.add(Line(f"if not ({condition.format(*names)}): return MISS"))

    def begin_writing(self) -> None:
        self._lines = self._after

    def function(self, result: str) -> Callable[..., Any]:
        needed = set(_variables(result))
        after, before = (self._written(_without_unused(lines, needed)) for lines in (self._after, self._before))
        body = ["try:", " pass", *(f" {code}" for code in before), "except Exception:", " return MISS", *after]
        source = "\n ".join([f"def replay({', '.join(self._parameters)}):", *body, f"return {result}"])
        names = set(re.findall(r"\bc\d+", source))
        scope = {name: value for name, value in self._constants.items() if name in names}
        scope |= {"__name__": __name__, "MISS": MISS, "errstate": np.errstate}
        exec(compile(source, "<hmlp replay>", "exec"), scope)
        return scope.pop("replay")

    def _written(self, lines: Sequence[Line]) -> list[str]:
        """The lines, in as few `with` blocks as their error modes allow."""
        written, errors = [], dict[str, Any]()
        for line in lines:
            if line.errors is not None and line.errors != errors:
                if errors := dict(line.errors):
                    written.append(f"with errstate(**{self.constant(errors)}):")
            written.append(" " * bool(errors) + line.code)
        return written


def _without_unused(lines: Sequence[Line], needed: set[str]) -> list[Line]:
    """`needed` has the variables that are read after the lines, and gets those that they read."""
    kept = []
    for line in reversed(lines):
        if not line.is_optional or line.target in needed:
            kept.append(line)
            needed.update(_variables(line.code))
    return kept[::-1]
