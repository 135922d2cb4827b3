"""Rewrites of traced ops, for callers that cut one product into pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from hmlp.ops.graph import Algebra, Graph, Node, Op


def unchanged(dtypes: Sequence[np.dtype]) -> Op:
    """The op that gives v0.. as they are."""
    nodes = [Node("input", dtype, (), f"v{member}") for member, dtype in enumerate(dtypes)]
    return Op(Graph(nodes, range(len(nodes))))


def unfinished(algebra: Algebra) -> Algebra:
    """The algebra whose output is the accumulators, for a later problem to start from."""
    dtypes = tuple(member.dtype for member in algebra.fold.init)
    return Algebra(algebra.fold, unchanged(dtypes), None, dtypes, len(dtypes) > 1)


def renamed(op: Op, names: Mapping[str, str]) -> Op:
    graph = op.graph
    nodes = (n._replace(attr=names.get(n.attr, n.attr)) if n.op == "input" else n for n in graph.nodes)
    return op._replace(graph=Graph(nodes, graph.results, graph.faults))


def placed(op: Op, origin: Mapping[str, int | np.ndarray]) -> Op:
    """`op` for one piece of a product. Every piece gets an equal graph, and so shares one kernel.

    `origin` has, for some of i, j, p and batch, the index at which the piece starts or a table of the true
    index for each of the piece's own.
    """
    graph = op.graph
    if not graph.inputs.keys() & origin.keys():
        return op
    nodes: list[Node] = []
    values = list(op.values)
    moved: list[int] = []
    for node in graph.nodes:
        here = len(nodes)
        nodes.append(node._replace(args=tuple(moved[arg] for arg in node.args)))
        if node.op == "input" and node.attr in origin:
            place = origin[node.attr]
            if isinstance(place, np.ndarray):
                nodes.append(Node("const", np.dtype(bool), (), 1))
                nodes.append(Node("load", node.dtype, (here + 1, here), len(values)))
                values.append(place.astype(node.dtype))
            else:
                nodes.append(Node("param", node.dtype, (), len(values)))
                nodes.append(Node("add", node.dtype, (here, here + 1)))
                values.append(node.dtype.type(place))
        moved.append(len(nodes) - 1)
    results, faults = ([moved[position] for position in group] for group in (graph.results, graph.faults))
    return Op(Graph(nodes, results, faults), tuple(values), op.errors)
