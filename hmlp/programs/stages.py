"""Cuts a program's graph into the stages of a problem.

1. Its folds over both points' coordinates share the nest's pass over p. What their terms take from one point is
   computed by the packer, as the members of that operand's elements.
2. What is left of a scalar is `finish`. A fold that needs another's result stays there, as a loop.
3. A vector's element is the step of a second product.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.gate.outputs import beside
from hmlp.ops.builder import TRUE, is_exact
from hmlp.ops.compose import fused
from hmlp.ops.graph import Algebra, Fold, operand_name
from hmlp.ops.kinds import INT64
from hmlp.ops.limits import MAX_MEMBERS
from hmlp.ops.loops import descend, substituted, with_columns_contiguous
from hmlp.ops.rewrite import no_terms
from hmlp.ops.vectors import Point, Vector, index
from hmlp.problem.pairing import Pairing
from hmlp.problem.problem import Operand, Problem, Sink, depthless
from hmlp.programs.program import Program


def posed(program: Program, values: Sequence[int], sink: Sink, reduce: Fold | None = None) -> Problem:
    """The problem that gives those nodes of each pair to the sink."""
    return paired(program, values, [out.dtype for out in sink.outputs], reduce).problem(sink)


def paired(program: Program, values: Sequence[int], dtypes: Sequence[np.dtype], reduce: Fold | None = None) -> Pairing:
    """The same, for a sink whose outputs have those dtypes."""
    r, roots = program.r, [*values, *program.faults]
    first = _FirstProduct(program, roots)
    states = {fold: r.emit("input", r.dtype(fold), (), f"v{n}") for n, fold in enumerate(first.terms)}
    roots = substituted(r, roots, states)
    finish = with_columns_contiguous(program.op(roots[: len(values)], raises=roots[len(values) :]))
    if states:
        fold, a, b = first.fold(list(states.values())), first.operand("i"), first.operand("j")
    else:
        floats = [node.dtype for node in finish.graph.nodes if node.dtype.kind in "fc"] or finish.graph.dtypes
        fold = no_terms(min(floats, key=lambda dtype: dtype.itemsize))
        a, b = (depthless([count], program.batch.like) for count in (program.batch.rows, program.batch.columns))
    algebra = Algebra(fold, finish, reduce, tuple(dtypes), len(dtypes) > 1)
    return Pairing(algebra, a, b, None, program.batch.ranges, mask=program.mask, clouds=program.batch.clouds)


class _FirstProduct:
    def __init__(self, program: Program, roots: Sequence[int]) -> None:
        self.program, self.r, uses = program, program.r, program.dependence
        nodes = program.r.nodes
        folds = [n for n in descend(nodes, roots)[0] if nodes[n][0] == "fold" and not uses.indices(n)]
        folds = [n for n in folds if self._is_of_both(n) and self._is_innermost(n)]
        self.depth = max(map(self._length, folds), default=0)
        self.terms: dict[int, int] = {}  # The folds that are taken, and their elements at p.
        self.members: dict[str, list[int]] = {"i": [], "j": []}
        for fold in sorted(folds, key=self._length, reverse=True)[:MAX_MEMBERS]:
            self._offer(fold)

    def _length(self, fold: int) -> int:
        return self.r.nodes[self.r.nodes[fold][2][0]][3][1]

    def _is_of_both(self, node: int) -> bool:
        return self.program.dependence[node] >= {"i", "j"}

    def _is_innermost(self, fold: int) -> bool:
        above, _ = descend(self.r.nodes, self.r.nodes[fold][2], lambda node: not self._is_of_both(node))
        return all(self.r.nodes[node][0] != "fold" for node in above)

    def _offer(self, fold: int) -> None:
        """Takes the fold, if the operands' elements have room for what it needs."""
        program, r, (over, element, _) = self.program, self.r, self.r.nodes[fold][2]
        p = program.p
        if self._length(fold) < self.depth:  # It idles through the last steps, reading its last element.
            p = r.math("minimum", p, r.const(self._length(fold) - 1, INT64))
        (term,) = substituted(r, [element], {over: p})
        members = {side: list(found) for side, found in self.members.items()}
        for leaf in descend(r.nodes, [term], lambda node: not self._is_of_both(node))[1]:
            side = "j" if "j" in program.dependence[leaf] else "i"
            if program.dependence[leaf] & {"i", "j", "block"} and leaf not in members[side]:
                members[side].append(leaf)
        for found in members.values():
            if len(found) > MAX_MEMBERS or not all(is_exact(r.dtype(x), self._packed_dtype(found)) for x in found):
                return
        self.terms[fold], self.members = term, members

    def _packed_dtype(self, members: Sequence[int]) -> np.dtype:
        return np.result_type(*map(self.r.dtype, members))

    def fold(self, states: Sequence[int]) -> Fold:
        program, r = self.program, self.r
        inputs = {
            member: r.cast(r.emit("input", self._packed_dtype(members), (), operand_name(name, n)), r.dtype(member))
            for name, members in zip("ab", self.members.values(), strict=True)
            for n, member in enumerate(members)
        }
        steps, starts = [], []
        for fold, term, state in zip(
            self.terms, substituted(r, list(self.terms.values()), inputs), states, strict=True
        ):
            _, dtype, (_, _, start), ufunc = r.nodes[fold]
            step = fused(r, r.math(ufunc, state, term), term)
            if self._length(fold) < self.depth:
                is_live = r.test("less", program.p, r.const(self._length(fold), INT64))
                step = r.emit("select", dtype, (is_live, step, state))
            steps.append(step)
            op, _, _, attr = r.nodes[start]
            starts.append(dtype.type(attr if op == "const" else r.values[attr]))
        return Fold(program.op(steps), tuple(starts))

    def operand(self, side: str) -> Operand:
        """Its arrays are those that the members read row by row. They load anything else for themselves."""
        program, r, members = self.program, self.r, self.members[side]
        count = program.batch.rows if side == "i" else program.batch.columns
        sources = {
            node: source
            for node in descend(r.nodes, members)[0]
            if (source := _rows_read(program, node, program.p, self.depth))
        }
        inputs = {node: r.emit("input", r.dtype(node), (), f"x{n}") for n, node in enumerate(sources)}
        elements = substituted(r, members, inputs | {program.j: program.i})
        prepare = program.op([r.cast(element, self._packed_dtype(members)) for element in elements])
        arrays, picks = zip(
            *sources.values() or [(np.broadcast_to(np.uint8(0), (count, self.depth)), None)], strict=True
        )
        arrays = tuple([beside(program.batch.like, array) for array in arrays])
        if all(each is None for each in picks):
            return Operand(arrays, prepare)
        return Operand(arrays, prepare, tuple([np.arange(count) if each is None else each for each in picks]))


def _rows_read(program: Program, node: int, at: int, length: int) -> tuple[np.ndarray, np.ndarray | None] | None:
    """If the node is just element `at` of its point's row of an array: that array, and the picks of its lines."""
    batch, (op, _, args, slot) = program.batch, program.r.nodes[node]
    if op != "load" or len(args) != 3 or args[0] != TRUE or args[2] != at:
        return None
    value = program.r.values[slot]
    if isinstance(value, Point):
        array, picks = (batch.x if value.side == "row" else batch.y).source
        if value.side == "row" and batch.shares_x:
            picks = batch.lines_of_rows() if picks is None else picks[batch.lines_of_rows()]
    elif args[1] in (program.i, program.j):
        array, picks = value[: batch.rows if args[1] == program.i else batch.columns], None
    else:
        return None
    return (array[:, :length], picks) if array.shape[1] >= length else None


class SecondProduct:
    """Vectors of one length, as each pair's scalar `values`, the columns' `weights`, and `elements` that take those.

    The first `reserved` of the inputs x0.. are left to the caller.
    """

    def __init__(self, program: Program, *vectors: Vector, reserved: int = 0) -> None:
        r, uses, length = program.r, program.dependence, len(vectors[0])
        over, roots = index(r, length), [vector.element._node for vector in vectors]

        def is_leaf(node: int) -> bool:
            return not uses.indices(node) or (uses.indices(node) == {over} and program.side_of(node) is not None)

        self.values: list[int] = []
        self.weights: list[np.ndarray] = []
        inputs, leaves = {}, descend(r.nodes, roots, is_leaf)[1]
        for leaf in leaves:
            side = program.side_of(leaf)
            if not uses.indices(leaf):
                if uses[leaf] >= {"i", "j"}:
                    inputs[leaf] = r.emit("input", r.dtype(leaf), (), f"x{reserved + len(self.values)}")
                    self.values.append(leaf)
            elif side == "j":
                inputs[leaf] = r.emit("input", r.dtype(leaf), (), operand_name("b", len(self.weights)))
                self.weights.append(_column_table(program, leaf, over, length))
            else:
                inputs[leaf] = program.load(program.table(leaf, "F"), program.i, over)
        self.value_inputs = [inputs[value] for value in self.values]
        self.weight_inputs = [node for leaf, node in inputs.items() if program.side_of(leaf) == "j"]
        inputs = {leaf: leaf for leaf in leaves} | inputs  # A fold among the other leaves keeps its own elements.
        elements = substituted(r, substituted(r, roots, inputs), {over: program.p})
        self.elements = [r.symbol(x, vector.element._kind) for x, vector in zip(elements, vectors, strict=True)]


def _column_table(program: Program, node: int, over: int, length: int) -> np.ndarray:
    array, picks = _rows_read(program, node, over, length) or (None, None)
    is_ready = array is not None and picks is None and array.dtype == program.r.dtype(node)
    return array if is_ready else program.table(node)  # type: ignore[return-value]
