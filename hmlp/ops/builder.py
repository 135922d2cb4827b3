"""Builds graphs: equal nodes are shared, choices are simplified and dead nodes are dropped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hmlp.ops.graph import Graph, Node
from hmlp.ops.kinds import BOOL

# A choice is not moved into these: they are leaves, or fast only while an argument is simple.
_OPAQUE = frozenset("input const param load call member index fold".split())
_BY_CONSTANT = frozenset("floor_divide remainder fmod left_shift right_shift".split())
_DEEPEST = 100  # How far a choice sinks, to stay within Python's stack.


class Builder:
    """Nodes are named by their positions."""

    def __init__(self) -> None:
        self.nodes: list[tuple[str, np.dtype, tuple[int, ...], Any]] = [
            ("const", BOOL, (), 0),
            ("const", BOOL, (), 1),
        ]
        self._positions = {self.nodes[0]: FALSE, self.nodes[1]: TRUE}

    def emit(self, op: str, dtype: np.dtype, args: tuple[int, ...] = (), attr: Any = None) -> int:
        node = (op, dtype, args, attr)
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        return position

    def dtype(self, x: int) -> np.dtype:
        return self.nodes[x][1]

    def const(self, value: int, dtype: np.dtype) -> int:
        return self.emit("const", dtype, (), value)

    def math(self, op: str, *args: int) -> int:
        """An operation whose result has its arguments' dtype."""
        return self.emit(op, self.nodes[args[0]][1], args)

    def test(self, op: str, *args: int) -> int:
        return self.emit(op, BOOL, args)

    def zero(self, like: int) -> int:
        return self.const(0, self.dtype(like))

    def cast(self, x: int, dtype: np.dtype) -> int:
        op, source, args, attr = self.nodes[x]
        if source == dtype:
            return x
        if op == "const" and attr in (0, 1):
            return self.const(attr, dtype)
        if op == "cast" and is_exact(self.dtype(args[0]), source):
            inner = self.dtype(args[0])
            if inner == dtype or np.can_cast(inner, dtype):
                return self.cast(args[0], dtype)
        if dtype == BOOL:
            return self.test("not_equal", x, self.zero(x))
        if source.kind == "c" and dtype.kind != "c":
            return self.cast(self.part("real", x), dtype)
        return self.emit("cast", dtype, (x,))

    def part(self, which: str, z: int) -> int:
        op, dtype, args, _ = self.nodes[z]
        return args[which == "imag"] if op == "complex" else self.emit(which, np.finfo(dtype).dtype, (z,))

    def complex(self, real: int, imag: int) -> int:
        return self.emit("complex", np.promote_types(self.dtype(real), np.complex64), (real, imag))

    def negate(self, x: int) -> int:
        op, _, args, attr = self.nodes[x]
        if op == "const":
            return FALSE if attr else TRUE
        if op in ("equal", "not_equal"):
            return self.test("equal" if op == "not_equal" else "not_equal", *args)
        return args[0] if op == "invert" else self.test("invert", x)

    def both(self, x: int, y: int) -> int:
        if x == FALSE or y in (TRUE, x):
            return x
        if y == FALSE or x == TRUE or self._orders(y, "not_equal", x):
            return y
        return self.test("bitwise_and", x, y)

    def either(self, x: int, y: int) -> int:
        if x == TRUE or y in (FALSE, x):
            return x
        return y if y == TRUE or x == FALSE else self.test("bitwise_or", x, y)

    def _orders(self, less: int, op: str, other: int) -> bool:
        """Whether `less` is a strict comparison of the two values that `other` compares by `op`."""
        x, y = self.nodes[less], self.nodes[other]
        return x[0] == "less" and y[0] == op and y[2] in (x[2], x[2][::-1])

    def select(self, condition: int, yes: int, no: int, depth: int = 0) -> int:
        if yes == no or condition == TRUE:
            return yes
        if condition == FALSE:
            return no
        if self.nodes[condition][0] == "invert":
            return self.select(self.nodes[condition][2][0], no, yes, depth)
        (yes_op, dtype, yes_args, _), (no_op, _, no_args, _) = self.nodes[yes], self.nodes[no]
        if dtype == BOOL:
            return self._choose_bool(condition, yes, no)
        if depth < _DEEPEST:
            if yes_op == "select" and no in yes_args[1:]:
                inner, x, y = yes_args
                if y == no:
                    return self.select(self.both(condition, inner), x, no, depth + 1)
                return self.select(self.either(self.negate(condition), inner), no, y, depth + 1)
            if no_op == "select" and yes in no_args[1:]:
                inner, x, y = no_args
                if x == yes:
                    return self.select(self.either(condition, inner), yes, y, depth + 1)
                return self.select(self.both(self.negate(condition), inner), x, yes, depth + 1)
            # A node older than the condition is probably needed whichever way that goes.
            if yes_op == no_op and yes > condition < no and self._alike(yes_op, yes_args, no_args):
                args = [self.select(condition, x, y, depth + 1) for x, y in zip(yes_args, no_args, strict=True)]
                if yes_op == "select":
                    return self.select(args[0], args[1], args[2], depth + 1)
                return self.emit(yes_op, dtype, tuple(args))
        return self.emit("select", dtype, (condition, yes, no))

    def _alike(self, op: str, xs: tuple[int, ...], ys: tuple[int, ...]) -> bool:
        """Whether choosing between the arguments costs no more than choosing between the results."""
        if op in _OPAQUE or (op in _BY_CONSTANT and xs[1] != ys[1]):
            return False
        pairs = [(self.nodes[x], self.nodes[y]) for x, y in zip(xs, ys, strict=True) if x != y]
        computed = sum(not x[0] == y[0] == "param" for x, y in pairs)
        return computed <= 1 and all(x[1] == y[1] for x, y in pairs)

    def _choose_bool(self, condition: int, yes: int, no: int) -> int:
        if yes in (TRUE, condition):
            return condition if no == condition else self.either(condition, no)
        if no in (FALSE, condition):
            return self.both(condition, yes)
        if yes == FALSE:
            return self.both(self.negate(condition), no)
        if no == TRUE:
            return self.either(self.negate(condition), yes)
        if self._orders(no, "equal", condition):  # A step in comparing tuples.
            return self.either(no, self.both(condition, yes))
        return self.emit("select", BOOL, (condition, yes, no))

    def inline(self, graph: Graph, inputs: Mapping[str, int], shift: int) -> tuple[list[int], list[int]]:
        """Copy in a graph whose values start at `shift`. Gives its results and its faults."""
        at: list[int] = []
        for op, dtype, args, attr in graph.nodes:
            if op == "input" and attr in inputs:
                at.append(inputs[attr])
            else:
                attr = _renumbered(op, attr, lambda slot: slot + shift)
                at.append(self.emit(op, dtype, tuple([at[arg] for arg in args]), attr))
        return [at[x] for x in graph.results], [at[x] for x in graph.faults]

    def finish(self, results: Sequence[int], faults: Sequence[int]) -> tuple[Graph, list[int]]:
        """The live nodes in an order fixed by their structure alone, and the values that they use."""
        at: dict[int, int] = {}
        slots: dict[int, int] = {}
        nodes: list[Node] = []
        stack = [*results, *faults][::-1]
        while stack:
            x = stack.pop()
            if x >= 0:  # First its arguments, then the node itself, as ~x.
                if x not in at:
                    stack.append(~x)
                    stack += self.nodes[x][2][::-1]
                continue
            op, dtype, args, attr = self.nodes[~x]
            if attr is not None:
                attr = _renumbered(op, attr, lambda slot: slots.setdefault(slot, len(slots)))
            at[~x] = len(nodes)
            nodes.append(Node(op, dtype, tuple([at[arg] for arg in args]), attr))
        return Graph(nodes, [at[x] for x in results], [at[x] for x in faults]), list(slots)


FALSE, TRUE = 0, 1


def is_exact(source: np.dtype, target: np.dtype) -> bool:
    rounds = source.kind in "iu" and source.itemsize == 8 and target.kind in "fc"
    return np.can_cast(source, target) and not rounds


def _renumbered(op: str, attr: Any, renumber: Any) -> Any:
    if op in ("param", "load"):
        return renumber(attr)
    return (renumber(attr[0]), *attr[1:]) if op == "call" else attr
