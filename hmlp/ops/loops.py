"""Loops in graphs: what each node depends on, which nodes a `fold` repeats, and substitution for an index."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hmlp.ops.builder import FALSE, TRUE, Builder, is_exact
from hmlp.ops.graph import Op
from hmlp.ops.kinds import BOOL, INT64

Nodes = Sequence[tuple[str, np.dtype, tuple[int, ...], Any]]

_ON_CONSTANTS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
}


class Dependence:
    """For each node, the names of the inputs and the positions of the free indices that its value depends on."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes  # They may grow.
        self._found: list[frozenset[str | int]] = []

    def __getitem__(self, position: int) -> frozenset[str | int]:
        for op, _, args, attr in self._nodes[len(self._found) : position + 1]:
            found = frozenset().union(*[self._found[arg] for arg in args])
            if op in ("input", "index"):
                found = frozenset([attr if op == "input" else len(self._found)])
            self._found.append(found - {args[0]} if op == "fold" else found)
        return self._found[position]

    def indices(self, position: int) -> set[int]:
        return {each for each in self[position] if isinstance(each, int)}


def descend(
    nodes: Nodes, roots: Iterable[int], stops: Callable[[int], bool] = lambda _: False
) -> tuple[list[int], ...]:
    """The nodes that the roots are computed from, in order: those above the ones that `stops` picks, and those."""
    above, picked, pending = set(), set(), list(roots)
    while pending:
        position = pending.pop()
        if position not in above and position not in picked:
            if stops(position):
                picked.add(position)
            else:
                above.add(position)
                pending += nodes[position][2]
    return sorted(above), sorted(picked)


def bodies(nodes: Nodes) -> dict[int, tuple[list[int], ...]]:
    """For each fold: the nodes that it evaluates on every turn, and those that must be known before it begins."""
    dependence = Dependence(nodes)

    def of(fold: int) -> tuple[list[int], ...]:
        outer = dependence.indices(fold)
        return descend(nodes, nodes[fold][2], lambda position: dependence.indices(position) <= outer)

    return {position: of(position) for position, node in enumerate(nodes) if node[0] == "fold"}


def substituted(b: Builder, roots: Sequence[int], replacements: Mapping[int, int]) -> list[int]:
    """The roots, computed from other nodes. A fold over an index that is replaced stays as it is."""

    def stops(position: int) -> bool:
        op, _, args, _ = b.nodes[position]
        return position in replacements or (op == "fold" and args[0] in replacements)

    at = dict(replacements)
    for position in descend(b.nodes, roots, stops)[0]:
        op, dtype, args, attr = b.nodes[position]
        if (new := tuple([at.get(arg, arg) for arg in args])) != args:
            at[position] = simplified(b, op, dtype, new, attr)
    return [at.get(root, root) for root in roots]


def simplified(b: Builder, op: str, dtype: np.dtype, args: tuple[int, ...], attr: Any) -> int:
    if op == "select" and args[0] in (TRUE, FALSE):
        return args[1 if args[0] == TRUE else 2]
    if dtype == BOOL and op in ("bitwise_and", "bitwise_or", "invert"):
        return {"bitwise_and": b.both, "bitwise_or": b.either, "invert": b.negate}[op](*args)  # type: ignore[operator]
    if op in _ON_CONSTANTS and all(b.nodes[arg][:2] == ("const", INT64) for arg in args):
        value = int(_ON_CONSTANTS[op](*[b.nodes[arg][3] for arg in args]))
        if abs(value) < 2**63:
            return b.const(value, dtype)
    if op in ("equal", "not_equal", "less", "less_equal") and all(b.nodes[arg][0] == "cast" for arg in args):
        x, y = (b.nodes[arg][2][0] for arg in args)
        if b.dtype(x) == b.dtype(y) and b.dtype(x).kind == b.dtype(args[0]).kind == "i":
            args = (x, y) if is_exact(b.dtype(x), b.dtype(args[0])) else args
    return b.emit(op, dtype, args, attr)


def with_columns_contiguous(op: Op) -> Op:
    """The op with a transposed copy of each matrix whose rows a fold walks, so that adjacent lanes load together."""
    nodes, values = op.graph.nodes, list(op.values)
    if not any(node.op == "fold" for node in nodes):
        return op
    dependence = Dependence(nodes)
    for node in nodes:
        if node.op == "load" and len(node.args) > 2 and isinstance(array := values[node.attr], np.ndarray):
            row, column = node.args[-2:]
            is_broadcast = 0 in array.strides  # A copy could be far larger than it is.
            if dependence[row] & {"i", "j"} and dependence.indices(column) and not is_broadcast:
                values[node.attr] = array.mT.astype(array.dtype, order="C", copy=False).mT
    return op._replace(values=tuple(values))
