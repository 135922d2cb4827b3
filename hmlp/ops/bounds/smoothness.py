"""Whether an op is smooth within a box of inputs: so smooth that a few dozen samples on a line show all it does.

Each choice must go one way in the whole box, and each function must keep clear of its kinks and poles. Its argument
must also stay within a width, since exp(-t) for t from 0 to 1e6 is a spike that samples would miss.
A rule takes the intervals of a node and of its arguments. An op without a rule is smooth only where it is constant.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from hmlp.ops.bounds.interval import Interval
from hmlp.ops.bounds.terms import greater, no
from hmlp.ops.graph import Graph, Node

_WIDEST = 48.0  # Of the argument of an exponential or a wave.
_CLEARANCE = 1e-3  # The least distance of an argument from a singularity, over its width.


def _width(x: Interval) -> Any:
    return x.high - x.low


def _narrow(x: Interval, widest: float = _WIDEST) -> Any:
    return _width(x) <= widest


def _above(x: Interval, singularity: float) -> Any:
    return x.low - singularity > _width(x) * _CLEARANCE


def _below(x: Interval, singularity: float) -> Any:
    return singularity - x.high > _width(x) * _CLEARANCE


def _off_zero(x: Interval) -> Any:
    return _above(x, 0) | _below(x, 0)


def _gentle(out: Interval) -> Any:
    """Whether a positive value varies no more than the exponential of a narrow argument does."""
    return out.high * math.exp(-_WIDEST) <= out.low


def _step(widest: float, flat_from: float) -> Callable[..., Any]:
    return lambda out, x: _narrow(x, widest) | (x.low >= flat_from) | (x.high <= -flat_from)


def _power(out: Interval, x: Interval, y: Interval) -> Any:
    degree = y.whole.low
    is_polynomial = degree == y.whole.high and 0 <= degree <= _WIDEST and degree % 1 == 0
    return is_polynomial or _above(x, 0) & _gentle(out)


_RULES: dict[str, Callable[..., Any]] = {
    # The indices of a load are smooth only where they are constant, as is an integer that is cast.
    **dict.fromkeys(("input", "add", "subtract", "negative", "multiply", "fma", "cast", "load"), lambda *_: True),
    "divide": lambda out, x, y: _off_zero(y),
    "absolute": lambda out, x: (x.low >= 0) | (x.high <= 0),
    "copysign": lambda out, x, y: _off_zero(x) & _off_zero(y),
    **dict.fromkeys(("sqrt", "log", "log2", "log10"), lambda out, x: _above(x, 0)),
    "cbrt": lambda out, x: _off_zero(x),
    "hypot": lambda out, x, y: _above(out, 0),
    "log1p": lambda out, x: _above(x, -1),
    "power": _power,
    **dict.fromkeys(("exp", "exp2"), lambda out, x: _gentle(out)),
    **dict.fromkeys(("expm1", "sinh", "cosh", "sin", "cos"), lambda out, x: _narrow(x)),
    "tan": lambda out, x: _narrow(out),
    "tanh": _step(_WIDEST, 20),
    "erf": _step(math.sqrt(_WIDEST), 6),
    "erfc": lambda out, x: _gentle(out) & _step(math.sqrt(_WIDEST), 6)(out, x),
    "logaddexp": lambda out, x, y: (_narrow(x) & _narrow(y)) | (greater(x.low - y.high, y.low - x.high) > _WIDEST),
    **dict.fromkeys(("arctan", "arcsinh"), lambda out, x: _narrow(x) | _off_zero(x)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh"), lambda out, x: _above(x, -1) & _below(x, 1)),
    "arccosh": lambda out, x: _above(x, 1),
    "arctan2": lambda out, y, x: _off_zero(y) | _above(x, 0),
}


def is_smooth(graph: Graph, found: Sequence[Interval]) -> Any:
    """Of the graph's first result, given each node's interval."""
    smooth: list[Any] = []
    for node, x in zip(graph.nodes, found, strict=True):
        if x.is_exact or node.dtype.kind == "c":
            smooth.append(x.is_exact)
        elif node.dtype.kind == "b":
            smooth.append(x.low | no(x.high))
        elif node.dtype.kind == "f":
            smooth.append((x.surely_one_value() & no(x.nan)) | _follows(node, x, graph, found, smooth))
        else:
            smooth.append(x.surely_one_value())
    return smooth[graph.results[0]]


def _follows(node: Node, out: Interval, graph: Graph, found: Sequence[Interval], smooth: Sequence[Any]) -> Any:
    """Whether a float node is smooth because its arguments are."""
    op, args, given = node.op, [found[arg] for arg in node.args], [smooth[arg] for arg in node.args]
    if op == "select":  # The branch that is not taken may do anything.
        return (args[0].low & given[1]) | (no(args[0].high) & given[2])
    if op in ("minimum", "fmin", "maximum", "fmax"):
        x, y = args if "min" in op else args[::-1]
        return no(x.nan | y.nan) & (((x.high <= y.low) & given[0]) | ((y.high <= x.low) & given[1]))
    if op in ("multiply", "fma") and node.args[0] == node.args[1]:
        if (root := graph.nodes[node.args[0]]).op in ("absolute", "sqrt"):  # Squaring undoes its kink.
            given[:2] = [smooth[root.args[0]]]
    if op not in _RULES or any(x.dtype.kind == "c" for x in args):
        return False
    return functools.reduce(operator.and_, given, _RULES[op](out, *args))
