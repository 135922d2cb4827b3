"""Reads from a kernel's graph how it depends on its two points, whose coordinates are the inputs x0.. and y0.."""

from __future__ import annotations

from hmlp.ops.graph import Graph, Node


def is_of_differences(graph: Graph) -> bool:
    """Whether it depends on x - y alone."""
    readers = [node for node in graph.nodes if any(graph.nodes[arg].op == "input" for arg in node.args)]
    return graph.nodes[graph.results[0]].op != "input" and all(_is_difference(graph, node) for node in readers)


def radial_nodes(graph: Graph) -> set[int]:
    """Those that are constant, or functions of one *radius*: a weighted sum of the squares or sizes of x - y.

    A radius is least where two cells are nearest, and lines from there cross its values. Any other node may have a
    peak anywhere.
    """
    differences, radii = set[int](), set[int]()  # The former are multiples of x[n] - y[n].
    roots: list[set[int]] = []  # For each node: the radii and the inputs that it is a function of.
    for position, node in enumerate(graph.nodes):
        op, args = node.op, node.args
        varying = [arg for arg in args if roots[arg]]
        roots.append({position} if op == "input" else set().union(*[roots[arg] for arg in args]))
        is_scaled = len(varying) == 1 and (op in ("multiply", "negative") or (op == "divide" and args[0] in varying))
        if _is_difference(graph, node) or (is_scaled and varying[0] in differences):
            differences.add(position)
            continue
        if op in ("multiply", "fma") and roots[args[0]] and roots[args[1]]:
            sizes = [x in differences or (x in radii and graph.nodes[x].op == "absolute") for x in args[:2]]
            is_radius = all(sizes) and roots[args[0]] == roots[args[1]] and radii.issuperset(varying[2:])
        elif op == "absolute":
            is_radius = args[0] in differences
        else:
            is_radius = (is_scaled or op in ("add", "subtract", "fma")) and bool(varying) and radii.issuperset(varying)
        if is_radius:
            radii.add(position)
            if len(roots[position]) > 1:  # A multiple of a radius keeps that one as its root.
                roots[position] = {position}
    return {position for position, found in enumerate(roots) if len(found) <= 1 and found <= radii}


def _is_difference(graph: Graph, node: Node) -> bool:
    """Whether it is x[n] - y[n] or y[n] - x[n]."""
    names = sorted(graph.nodes[arg].attr for arg in node.args if graph.nodes[arg].op == "input")
    return node.op == "subtract" and len(names) == 2 and names[1] == names[0].replace("x", "y") != names[0]
