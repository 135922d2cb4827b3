"""Joins ops, with the values that they captured and the faults that they have, into new ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hmlp.ops.builder import FALSE, TRUE, Builder
from hmlp.ops.graph import Op
from hmlp.ops.loops import Dependence, simplified

Fault = tuple[int, Callable[[], BaseException]]  # A bool node, and what to raise where it holds.


class Assembly(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[Any] = []
        self.uses = Dependence(self.nodes)
        self._slots: dict[int, int] = {}

    def input(self, name: str, dtype: np.dtype) -> int:
        return self.emit("input", dtype, (), name)

    def param(self, value: np.generic) -> int:
        return self.emit("param", value.dtype, (), self._slot(value))

    def load(self, array: np.ndarray, *positions: int) -> int:
        """The element whose indices are those nodes, which are in range."""
        return self.emit("load", array.dtype, (TRUE, *positions), self._slot(array))

    def _slot(self, value: Any) -> int:
        slot = self._slots.setdefault(id(value), len(self.values))
        if slot == len(self.values):
            self.values.append(value)
        return slot

    def include(self, op: Op, inputs: Mapping[str, int]) -> tuple[list[int], list[Fault]]:
        """The op's results and its faults, with these nodes for some of its inputs."""
        at: list[int] = []
        for name, dtype, positions, attr in op.graph.nodes:
            args = tuple([at[position] for position in positions])
            if name == "input" and attr in inputs:
                at.append(inputs[attr])
            elif name == "load" and self._is_zero(op.values[attr], args):
                at.append(self.const(0, dtype))
            elif name in ("param", "load"):
                at.append(self.emit(name, dtype, args, self._slot(op.values[attr])))
            elif name == "call":
                at.append(self.emit(name, dtype, args, (self._slot(op.values[attr[0]]), attr[1])))
            else:
                at.append(self._joined_choice(*args) if name == "select" else simplified(self, name, dtype, args, attr))
        faults = [(at[x], error) for x, error in zip(op.graph.faults, op.errors, strict=True) if at[x] != FALSE]
        return [at[x] for x in op.graph.results], faults

    def _is_zero(self, array: Any, args: tuple[int, ...]) -> bool:
        """Whether a load is of one known element, as of `np.zeros(3)`, and all its bits are 0."""
        if args[0] != TRUE or not isinstance(array, np.ndarray) or any(self.nodes[x][0] != "const" for x in args):
            return False
        return not any(array[tuple([self.nodes[x][3] for x in args[1:]])].tobytes())

    def _joined_choice(self, condition: int, yes: int, no: int) -> int:
        """Nested choices with one fallback become one."""
        op, dtype, args, _ = self.nodes[yes]
        if op == "select" and args[2] == no:
            condition, yes = self.both(condition, args[0]), args[1]
        return simplified(self, "select", dtype, (condition, yes, no), None)

    def op(self, results: Sequence[int], faults: Sequence[Fault] = ()) -> Op:
        graph, slots = self.finish(results, [node for node, _ in faults])
        return Op(graph, tuple([self.values[slot] for slot in slots]), tuple([error for _, error in faults]))
