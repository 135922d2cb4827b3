"""Lowers an expression graph to vector IR."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hmlp.jit.ir import BOOL, I64, U8, Function, Value, Variable
from hmlp.microkernels.captured import Array, Callee, parameter
from hmlp.microkernels.lanes import Planes, plane_dtypes
from hmlp.microkernels.math import arithmetic, complexes, dots, exponentials
from hmlp.ops.graph import Graph, Node
from hmlp.ops.loops import bodies

_COSTS = {
    name: instructions
    for instructions, names in {
        0: "input const param index bitcast complex real imag member",
        3: "minimum maximum fmin fmax copysign sign left_shift right_shift",
        6: "divide sqrt floor ceil trunc rint bitwise_count load",
        20: "exp exp2 expm1 hypot",
        30: "log log2 log10 log1p tanh sinh cosh floor_divide remainder fmod",
        40: "logaddexp sin cos tan arcsin arccos arctan arctan2 arcsinh arccosh arctanh",
        100: "power",
        400: "call cbrt erf erfc gamma gammaln",
    }.items()
    for name in names.split()
}


def cost(graph: Graph) -> int:
    """Roughly how many vector instructions one evaluation takes; scalar calls count in the hundreds."""
    costs = [
        complexes.cost(node.op)
        if node.args and graph.nodes[node.args[-1]].dtype.kind == "c" and node.op != "fold"
        else _COSTS.get(node.op, 1)
        for node in graph.nodes
    ]
    for fold, (body, _) in bodies(graph.nodes).items():
        costs[fold] = graph.nodes[graph.nodes[fold].args[0]].attr[1] * (1 + sum(costs[n] for n in body))
    return sum(costs)


def arithmetic_cost(graph: Graph) -> int:
    """The same without its loads."""
    return cost(graph) - _COSTS["load"] * sum(node.op == "load" for node in graph.nodes)


def cast(x: Planes, dtype: np.dtype) -> Planes:
    if dtype.kind == "c":
        part = plane_dtypes(dtype)[0]
        return x[0].cast(part), x[1].cast(part) if len(x) == 2 else x[0].code.constant(0, part, x[0].lanes)
    if dtype == BOOL and len(x) == 2:
        return (x[0].ne(0) | x[1].ne(0),)
    return (x[0].cast(dtype),)


def _compute(node: Node, args: list[Planes]) -> Planes:
    """A node that depends on its arguments alone."""
    match node.op:
        case "cast":
            return cast(args[0], node.dtype)
        case "bitcast":
            x = args[0][0].cast(U8) if args[0][0].dtype == BOOL else args[0][0]
            return (x.ne(0) if node.dtype == BOOL else x.view(node.dtype),)
        case "select":
            return tuple(args[0][0].select(yes, no) for yes, no in zip(args[1], args[2], strict=True))
        case "complex":
            return tuple(args[0][0].code.align(args[0][0], args[1][0]))
        case "exp" if node.attr == "bounded" and node.dtype.kind == "f":
            return (exponentials.bounded_exp(args[0][0]),)
        case "dot":
            return (dots.dot(node.attr, *(x for (x,) in args)),)
        case "pair":
            return (dots.pair(args[0][0], *node.attr),)
        case "real":
            return args[0][:1]
        case "imag":
            return args[0][1:] or (args[0][0].code.constant(0, node.dtype),)
    if len(args[0]) == 2:
        return complexes.apply(node.op, args)
    return (arithmetic.apply(node.op, [x for (x,) in args]),)


class Scope:
    """A graph evaluated as far as its known inputs allow, so that callers choose what leaves a loop.

    `values` points to `encode(op)`. `fault` points to an int64 that, while it is 0, receives 1 + the number
    of a fault that holds in a live lane. `live` marks the lanes that hold real elements (None: all do); its
    first lane is always live. Inputs have one lane or the common length, and so have results.
    """

    def __init__(self, code: Function, graph: Graph, values: Value, fault: Value, live: Value | None) -> None:
        self._code, self._graph, self._fault = code, graph, fault
        self._live = code.constant(True, BOOL) if live is None else live
        self._known: dict[int, Planes] = {}
        self._members: dict[int, list[Planes]] = {}  # The results of each call.
        self._checked: set[int] = set()  # The faults that are recorded.
        # Nodes computed from the consecutive input and from scalars: True where the lanes surely count up.
        self._counting: dict[int, bool] = {}
        self._bodies = bodies(graph.nodes)
        self._arrays: dict[int, Array] = {}
        self._callees: dict[int, Callee] = {}
        for position, node in enumerate(graph.nodes):
            if node.op == "const":
                self._known[position] = self._constant(node)
            elif node.op == "param":
                self._known[position] = parameter(values, node.attr, node.dtype)
            elif node.op == "load":
                self._arrays[position] = Array(values, node.attr, node.dtype, len(node.args) - 1)
            elif node.op == "call":
                self._callees[position] = Callee(values, node.attr[0], node.attr[1])
        self._advance(range(len(graph.nodes)), calls=False)

    def given(self, inputs: Mapping[str, Planes], consecutive: str | None = None) -> Scope:
        """A new scope that also knows `inputs`. Emits, here, every node that they make computable.

        Names that the graph does not use are ignored. `consecutive` names the input, if there is one,
        whose lanes count up by one, so that loads indexed by it need not gather.
        """
        scope = self._copy()
        for position, node in enumerate(self._graph.nodes):
            if node.op == "input" and node.attr in inputs:
                planes = tuple(inputs[node.attr])
                assert tuple(x.dtype for x in planes) == plane_dtypes(node.dtype), (node, planes[0].dtype)
                scope._known[position] = planes
                if node.attr == consecutive:
                    scope._counting[position] = True
        scope._advance(range(len(self._graph.nodes)), calls=True)
        scope._record_faults()
        return scope

    @property
    def results(self) -> Sequence[Planes]:
        return [self._known[result] for result in self._graph.results]

    def _copy(self) -> Scope:
        scope = copy.copy(self)
        scope._known, scope._members = dict(self._known), dict(self._members)
        scope._checked, scope._counting = set(self._checked), dict(self._counting)
        return scope

    def _constant(self, node: Node) -> Planes:
        number, dtype = int(node.attr), node.dtype
        if dtype.kind != "c":
            wrapped = number % (1 << 8 * dtype.itemsize) if dtype.kind in "iu" else number
            return (self._code.constant(bool(number) if dtype == BOOL else wrapped, dtype),)
        return tuple(map(self._code.constant, (number, 0), plane_dtypes(dtype)))

    def _advance(self, positions: Iterable[int], calls: bool) -> None:
        known = self._known
        for position in positions:
            node = self._graph.nodes[position]
            needed = self._bodies[position][1] if node.op == "fold" else node.args
            if position in known or node.op in ("input", "index") or not all(arg in known for arg in needed):
                continue
            if node.op == "fold":
                known[position] = self._fold(node, *self._bodies[position])
                continue
            args = [known[arg] for arg in node.args]
            if node.op == "load":
                known[position] = self._load(self._arrays[position], node.args[0], node.args[1:])
            elif node.op == "member":
                known[position] = self._members[node.args[0]][node.attr]
            elif node.op != "call":
                known[position] = _compute(node, args)
                varying = [arg for arg in node.args if known[arg][0].lanes > 1]
                if varying and all(arg in self._counting for arg in varying):
                    self._counting[position] = False
            elif calls:
                live = self._live & args.pop()[0] if "guarded" in node.attr[2:] else self._live
                status, self._members[position] = self._callees[position].call(args, live)
                known[position] = (status,)

    def _fold(self, node: Node, body: Sequence[int], needed: Sequence[int]) -> Planes:
        (index, element, start), lanes = node.args, max(self._known[position][0].lanes for position in needed)
        total = [Variable(plane.broadcast(lanes)) for plane in self._known[start]]
        with self._code.loop(0, self._graph.nodes[index].attr[1]) as turn:
            scope = self._copy()
            scope._known[index] = (turn,)
            scope._advance(body, calls=False)
            so_far = tuple(plane.get() for plane in total)
            for plane, new in zip(
                total, _compute(node._replace(op=node.attr), [so_far, scope._known[element]]), strict=True
            ):
                plane.set(new)
        return tuple(plane.get() for plane in total)

    def _load(self, array: Array, guard: int, positions: Sequence[int]) -> Planes:
        indices = [self._known[position][0] for position in positions]
        varying = [axis for axis, index in enumerate(indices) if index.lanes > 1]
        if not varying:
            return array.element(indices, self._some(guard, True))
        wanted = self._known[guard][0] & self._live
        if len(varying) > 1 or positions[varying[0]] not in self._counting:
            return array.gather(indices, wanted)
        (axis,) = varying
        whole = ~self._some(guard, False) & self._live.all()
        if not self._counting[positions[axis]]:
            index = indices[axis]
            whole &= index.eq(index.lane(0) + self._code.vector(range(index.lanes), I64)).all()
        return array.run(indices, axis, wanted, whole)

    def _some(self, position: int, truth: bool, depth: int = 5) -> Value:
        """Whether a bool node equals `truth` in some live lane.

        A test of several indices is taken apart, `depth` levels down, so that its parts can leave loops.
        """
        node, (value,) = self._graph.nodes[position], self._known[position]
        if value.lanes == 1:
            return value if truth else ~value
        if depth and node.op == "invert":
            return self._some(node.args[0], not truth, depth - 1)
        if depth and node.op in ("bitwise_and", "bitwise_or"):
            either = (node.op == "bitwise_or") == truth
            if either or any(self._known[arg][0].lanes == 1 for arg in node.args):
                first, second = (self._some(arg, truth, depth - 1) for arg in node.args)
                return first | second if either else first & second
        return ((value if truth else ~value) & self._live).any()

    def _record_faults(self) -> None:
        for number, position in enumerate(self._graph.faults):
            if number not in self._checked and position in self._known:
                self._checked.add(number)
                with self._code.rarely(self._some(position, True)):
                    # The first fault stays: a later one may only be its consequence.
                    earlier = self._fault.load(I64)
                    self._fault.store(earlier.eq(0).select(number + 1, earlier))
