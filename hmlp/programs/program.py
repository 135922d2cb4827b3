"""A function of two points, traced and bound to its batch: the graph that the stages are cut from.

In it the inputs i and j are the problem's row and column, and `block` is the block of rows. The user's i, j and
batch are computed from those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from hmlp.gate.arrays import Array, is_host
from hmlp.gate.box import checked_box
from hmlp.gate.host import is_on_cuda
from hmlp.gate.outputs import allocate
from hmlp.gkmx.progress import counted_as
from hmlp.microkernels.lower import arithmetic_cost
from hmlp.ops import kinds
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.captured import loadable
from hmlp.ops.fingerprint import caution
from hmlp.ops.graph import Algebra, Op
from hmlp.ops.kinds import INT64
from hmlp.ops.limits import MAX_UNROLLED
from hmlp.ops.loops import Dependence, descend, substituted
from hmlp.ops.periodic import as_seen, function_in_box
from hmlp.ops.recorder import Recorder
from hmlp.ops.rewrite import no_terms
from hmlp.ops.signs import simplified_by_signs
from hmlp.ops.trace import INDEX, Traced, arity, recording, trace
from hmlp.ops.vectors import Point, Vector
from hmlp.problem.problem import Problem, depthless
from hmlp.problem.sinks import Store
from hmlp.programs.batches import Batch
from hmlp.run import run
from hmlp.tape import step

_WORTH_A_TABLE = 12  # Instructions, beyond loads.
_WHAT_WORKS = (
    "Compute with whole vectors, as in np.sum((x - y) ** 2), np.where(x > 0, x, 0) or np.array([x @ y, x[0]]); "
    "see 'Vectors' in docs/ops.md"
)


class HasPoints(Protocol):
    @property
    def dtype(self) -> np.dtype: ...

    @property
    def width(self) -> int: ...


def traced(
    f: Any, X: HasPoints, Y: HasPoints, name: str = "f", most_arguments: int = 5, *, boxsize: Any = None
) -> Traced:
    """The user's function of two points like those. `name` is the argument that it was given as."""
    if isinstance(f, Traced):
        return f
    x, y = (
        Point(side, kinds.of_dtype(points.dtype, "the points' dtype"), points.width)
        for side, points in (("row", X), ("column", Y))
    )
    box = checked_box(boxsize, (X.width, Y.width), (X.dtype, Y.dtype))
    arguments = (("x", as_seen(x, box)), ("y", as_seen(y, box)), ("i", INDEX), ("j", INDEX), ("batch", INDEX))
    forms = [form for form in ("(x, y)", "(x, y, i, j)", "(x, y, i, j, batch)") if form.count(",") < most_arguments]
    count = arity(f, name)
    count = 2 if count == -1 else count
    if count not in [form.count(",") + 1 for form in forms]:
        raise TypeError(f"{name} must take {' or '.join(forms)}, but it requires {count} arguments")
    found = trace(f, name, arguments[:count])
    if isinstance(found, str):
        raise TypeError(f"{name} cannot be compiled because {found}. {_WHAT_WORKS}")
    for message in found.cautions:
        caution(message)
    return found if box is None else found._replace(op=function_in_box(found.op, box, x, y))


@contextmanager
def program_of(
    f: Any, batch: Batch, name: str = "f", most_arguments: int = 5, *, mask: Op | None = None, boxsize: Any = None
) -> Iterator[Program]:
    function = traced(f, batch.x, batch.y, name, most_arguments, boxsize=boxsize)
    if is_host(batch.like) and any(is_on_cuda(value, name) for value in function.op.values):
        raise TypeError(f"{name} reads a device array, but the points are on the host; move one of them")
    with recording(name) as r:
        yield Program(r, function, batch, mask)


def without_sure_checks(r: Recorder, roots: Sequence[int], counts: Mapping[str, Any]) -> list[int]:
    """Drops the checks of range that the inputs i, j and batch pass if they stay below those counts."""
    sure = {}
    for position in descend(r.nodes, roots)[0]:
        op, _, args, _ = r.nodes[position]
        if op == "less" and r.nodes[args[0]][0] == "input" and r.nodes[args[1]][0] == "param":
            if counts[r.nodes[args[0]][3]] <= r.values[r.nodes[args[1]][3]]:
                sure[position] = TRUE
    return substituted(r, roots, sure)


@step
def _has_exact_inverse(divisor: float) -> bool:
    fraction, exponent = math.frexp(divisor)
    return fraction == 0.5 and abs(exponent) < 100


def is_worth_a_table(r: Recorder, node: int) -> bool:
    return arithmetic_cost(r.finish([node], ())[0]) >= _WORTH_A_TABLE


class Program:
    """`members` are the function's results, each a symbol or a `Vector`. Stages add their nodes to `r`."""

    def __init__(self, r: Recorder, function: Traced, batch: Batch, mask: Op | None = None) -> None:
        self.r, self.batch, self.is_tuple = r, batch, function.form.is_tuple
        r.values, self.dependence = list(function.op.values), Dependence(r.nodes)
        self.i, self.j, self.p, self.block = (r.emit("input", INT64, (), name) for name in ("i", "j", "p", "block"))
        self._arrays: dict[str, np.ndarray] = {}
        results, faults = r.inline(function.op.graph, {}, 0)
        roots = self._per_point(self._bound(self._with_known_values(results + faults)))
        self.faults: dict[int, Callable[[], BaseException]] = {}
        for fault, error in zip(roots[len(results) :], function.op.errors, strict=True):
            if fault != FALSE:
                self.faults.setdefault(fault, error)  # Of two with one condition, Python meets the first.
        symbols = [
            r.symbol(r.cast(node, kinds.COMPUTED[kind]), kind)
            for node, (kind, _) in zip(roots, function.form.strong().types, strict=False)
        ]
        self.members = [x if n is None else Vector(x, n) for x, n in zip(symbols, function.lengths, strict=True)]
        self.mask = mask and self._bound_mask(mask)

    def _bound_mask(self, mask: Op) -> Op:
        r = self.r
        results, faults = r.inline(mask.graph, {}, len(r.values))
        r.values += mask.values
        exists, *faults = self._bound(self._with_known_values(results + faults))
        errors = {fault: error for fault, error in zip(faults, mask.errors, strict=True) if fault != FALSE}
        graph, slots = r.finish([exists], list(errors))
        return Op(graph, tuple(map(self.value, slots)), tuple(errors.values()))

    def allocate(self, shape: tuple[int, ...], dtype: Any, hint: str = "") -> Array:
        """On the points' device."""
        return allocate(shape, dtype, like=self.batch.like, hint=hint)

    def load(self, array: Array, *positions: int) -> int:
        """The node for an element whose indices are those nodes, which are in range."""
        self.r.values.append(array)
        return self.r.emit("load", array.dtype, (TRUE, *positions), len(self.r.values) - 1)

    def op(self, results: Sequence[int], *, raises: Sequence[int] = ()) -> Op:
        """The op that computes those nodes. `raises` are the nodes that stand for `faults`, if it is to check them."""
        graph, slots = self.r.finish(results, raises)
        return Op(graph, tuple(map(self.value, slots)), tuple(self.faults.values()) if raises else ())

    def value(self, slot: int) -> Any:
        """As a load reads it. Short points lie coordinate by coordinate, so that lanes load together."""
        value = self.r.values[slot]
        if not isinstance(value, Point):
            return value
        if value.side not in self._arrays:
            array = loadable((self.batch.x if value.side == "row" else self.batch.y).flat)
            self._arrays[value.side] = array.astype(
                array.dtype, order="F" if value.length <= MAX_UNROLLED else "K", copy=False
            )
        return self._arrays[value.side]

    def side_of(self, node: int) -> str | None:
        """ "i" or "j" if the node depends on that point and not on the other."""
        used = self.dependence[node]
        if "j" not in used:
            return "i" if "i" in used else None
        return None if "i" in used or ("block" in used and self.batch.shares_y) else "j"

    def table(self, node: int, order: Any = "C") -> Array:
        """The values of a node of one point: a row for each point, and a column for each value of its index."""
        r, batch, side = self.r, self.batch, self.side_of(node)
        points, length = batch.rows if side == "i" else batch.columns, 1
        for index in self.dependence.indices(node):
            (node,), length = substituted(r, [node], {index: self.p}), r.nodes[index][3][1]
        names = {self.j: self.i, self.p: self.j}
        if "block" in self.dependence[node]:
            blocks = len(batch.owners) + np.arange(batch.count)  # See `_bound`.
            names[self.block] = self.load(blocks.repeat(batch.m if side == "i" else batch.n), self.i)
        shape, finish = (points, length), self.op(substituted(r, [node], names))
        out = self.allocate(shape, r.dtype(node)) if order == "C" else self.allocate(shape[::-1], r.dtype(node)).T
        if batch.rows:
            algebra = Algebra(no_terms(out.dtype), finish, None, (out.dtype,), False)
            with counted_as(0):
                run(Problem(algebra, depthless([points], out), depthless([length], out), Store((out,))))
        return out

    def _with_known_values(self, roots: list[int]) -> list[int]:
        """Drops the checks that i, j and batch surely pass, and multiplies where it would divide by a power of two."""
        batch = self.batch
        counts = batch.counts | {"batch": batch.numbers.max(initial=-1) + 1}
        roots = simplified_by_signs(self.r, without_sure_checks(self.r, roots, counts))
        return self.rewritten(roots, self._exact_product)

    def _exact_product(self, node: int) -> int:
        r, (op, dtype, args, _) = self.r, self.r.nodes[node]
        if op != "divide" or dtype.kind != "f" or r.nodes[args[1]][0] != "param":
            return node
        divisor = r.values[r.nodes[args[1]][3]]
        return r.math("multiply", args[0], r.lift(1 / divisor, dtype)) if _has_exact_inverse(divisor) else node

    def rewritten(self, roots: Sequence[int], change: Any) -> list[int]:
        """The roots, with each node replaced by `change` of it, after its arguments have been."""
        r, at = self.r, dict[int, int]()
        for position in descend(r.nodes, roots)[0]:
            op, dtype, args, attr = r.nodes[position]
            at[position] = change(r.emit(op, dtype, tuple([at[arg] for arg in args]), attr))
        return [at[root] for root in roots]

    def _bound(self, roots: list[int]) -> list[int]:
        r, batch = self.r, self.batch
        self.line, self.own_j, own_i, member = self.i, self.j, self.i, r.lift(batch.numbers.max(initial=0), INT64)
        if batch.count != 1:
            # A member without rows has no block, so for `table` each member gets a number after the blocks'.
            owners = np.append(batch.owners, np.arange(batch.count))

            def less(node: int, amounts: np.ndarray) -> int:
                return r.math("subtract", node, self.load(amounts[owners], self.block))

            own_i, self.own_j = less(self.i, batch.first_rows), less(self.j, batch.first_columns)
            member = self.load(batch.numbers[owners], self.block)
            if batch.shares_x:
                self.line = less(self.i, batch.first_rows - batch.first_lines)
        if batch.labels:
            own_i, self.own_j = self.load(batch.labels["i"], self.i), self.load(batch.labels["j"], self.j)
        names = {"i": own_i, "j": self.own_j, "batch": member, "row": self.line, "column": self.j}
        return substituted(r, roots, {r.emit("input", INT64, (), name): node for name, node in names.items()})

    def _per_point(self, roots: list[int]) -> list[int]:
        """Computes ahead, once for each point, its folds and then whatever else is costly."""
        r, indices = self.r, self.dependence.indices

        def looked_up(node: int) -> int:
            point = self.i if self.side_of(node) == "i" else self.j
            table = self.table(node)
            return self.load(table, point, *indices(node)) if indices(node) else self.load(table[:, 0], point)

        def if_a_fold(node: int) -> int:
            is_table = r.nodes[node][0] == "fold" and self.side_of(node) and len(indices(node)) <= 1
            return looked_up(node) if is_table else node

        roots = self.rewritten(roots, if_a_fold)
        _, scalars = descend(r.nodes, roots, lambda node: bool(self.side_of(node)) and not indices(node))
        return substituted(r, roots, {node: looked_up(node) for node in scalars if is_worth_a_table(r, node)})
