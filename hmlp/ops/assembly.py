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
        for name, dtype, args, attr in op.graph.nodes:
            if name in ("param", "load"):
                attr = self._slot(op.values[attr])
            elif name == "call":
                attr = self._slot(op.values[attr[0]]), attr[1]
            is_given = name == "input" and attr in inputs
            at.append(inputs[attr] if is_given else simplified(self, name, dtype, tuple([at[x] for x in args]), attr))
        faults = [(at[x], error) for x, error in zip(op.graph.faults, op.errors, strict=True) if at[x] != FALSE]
        return [at[x] for x in op.graph.results], faults

    def op(self, results: Sequence[int], faults: Sequence[Fault] = ()) -> Op:
        graph, slots = self.finish(results, [node for node, _ in faults])
        return Op(graph, tuple([self.values[slot] for slot in slots]), tuple([error for _, error in faults]))
