"""Divides a problem's arithmetic between the packer and the micro-kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hmlp.gkmx.problem import Operand, Problem
from hmlp.microkernels.ir import BOOL, U8
from hmlp.microkernels.memory import computed_as
from hmlp.ops.graph import Graph, Node


class Stages(NamedTuple):
    step: Graph
    a: Graph  # What the packer computes from the arrays of a.
    b: Graph


def passing(prefix: str, dtypes: tuple[np.dtype, ...]) -> Graph:
    """The graph that gives its inputs back."""
    return Graph([Node("input", dtype, (), f"{prefix}{n}") for n, dtype in enumerate(dtypes)], range(len(dtypes)))


def _prepare(operand: Operand) -> Graph:
    return operand.prepare.graph if operand.prepare else passing("x", (computed_as(operand.arrays[0].dtype),))


def _then_cast(graph: Graph, dtype: np.dtype) -> Graph:
    return Graph([*graph.nodes, Node("cast", dtype, graph.results)], [len(graph.nodes)], graph.faults)


def _hoist_cast(step: Graph, prepare: Graph, name: str) -> tuple[Graph, Graph]:
    """If the step only ever casts this operand, casts it once while packing instead."""
    places = [n for n, node in enumerate(step.nodes) if node.op == "input" and node.attr == name]
    users = [n for n, node in enumerate(step.nodes) if places and places[0] in node.args]
    if len(users) != 1 or step.nodes[users[0]].op != "cast" or places[0] in (*step.results, *step.faults):
        return step, prepare
    nodes, dtype = list(step.nodes), step.nodes[users[0]].dtype
    nodes[places[0]], nodes[users[0]] = Node("const", U8, (), 0), Node("input", dtype, (), name)
    return _hoist_cast(Graph(nodes, step.results, step.faults), _then_cast(prepare, dtype), name)


def stages(problem: Problem) -> Stages:
    step, a, b = problem.algebra.fold.step.graph, _prepare(problem.a), _prepare(problem.b)
    if problem.shortcut or problem.b.packed is not None:
        return Stages(step, a, b)
    logic = ("input", "bitwise_and", "bitwise_or", "bitwise_xor")
    if not step.faults and all(node.dtype == BOOL and node.op in logic for node in step.nodes):
        # LLVM keeps vectors of bools badly across a loop. Bytes of 0 and 1 give the same bits.
        step = Graph([node._replace(dtype=U8) for node in step.nodes], step.results)
        return Stages(
            step,
            _then_cast(a, U8) if "a" in step.inputs else a,
            _then_cast(b, U8) if "b" in step.inputs else b,
        )
    step, a = _hoist_cast(step, a, "a")
    step, b = _hoist_cast(step, b, "b")
    return Stages(step, a, b)
