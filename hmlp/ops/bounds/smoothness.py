"""Whether an op is smooth within a box of inputs: so smooth that a few dozen samples on a line show all it does.

Each choice must go one way in the whole box, and each function must keep clear of its kinks and poles. Its argument
must also stay within a width, since exp(-t) for t from 0 to 1e6 is a spike that samples would miss.
A rule takes the limits, and the intervals of a node and of its arguments. An op without a rule is smooth only where it
is constant.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from hmlp.ops.bounds.interval import Interval
from hmlp.ops.bounds.terms import greater, no
from hmlp.ops.graph import Graph, Node

_NEGLIGIBLE = 48.0  # exp(-t) is lost in the rounding of 1.


class _Limits(NamedTuple):
    widest: float  # Of the argument of an exponential or a wave.
    clearance: float  # The least distance of an argument from a singularity, over its width.

    def narrow(self, x: Interval) -> Any:
        return x.high - x.low <= self.widest

    def above(self, x: Interval, singularity: float) -> Any:
        return x.low - singularity > (x.high - x.low) * self.clearance

    def below(self, x: Interval, singularity: float) -> Any:
        return singularity - x.high > (x.high - x.low) * self.clearance

    def off_zero(self, x: Interval) -> Any:
        return self.above(x, 0) | self.below(x, 0)

    def gentle(self, out: Interval) -> Any:
        """Whether a positive value varies no more than the exponential of a narrow argument does."""
        return out.high * math.exp(-self.widest) <= out.low


_SWEPT = _Limits(48.0, 1e-3)
_UNSWEPT = _Limits(12.0, 0.1)  # A peak may lie between the lines, so it must be broad enough to reach them.


def _erf(m: _Limits, out: Interval, x: Interval) -> Any:
    return (x.high - x.low <= math.sqrt(m.widest)) | (x.low >= 6) | (x.high <= -6)


def _power(m: _Limits, out: Interval, x: Interval, y: Interval) -> Any:
    degree = y.whole.low
    is_polynomial = degree == y.whole.high and 0 <= degree <= m.widest and degree % 1 == 0
    return is_polynomial or m.above(x, 0) & m.gentle(out)


_RULES: dict[str, Callable[..., Any]] = {
    # The indices of a load are smooth only where they are constant, as is an integer that is cast.
    **dict.fromkeys(("input", "add", "subtract", "negative", "multiply", "fma", "cast", "load"), lambda *_: True),
    "divide": lambda m, out, x, y: m.off_zero(y),
    "absolute": lambda m, out, x: (x.low >= 0) | (x.high <= 0),
    "copysign": lambda m, out, x, y: m.off_zero(x) & m.off_zero(y),
    **dict.fromkeys(("sqrt", "log", "log2", "log10"), lambda m, out, x: m.above(x, 0)),
    "cbrt": lambda m, out, x: m.off_zero(x),
    "hypot": lambda m, out, x, y: m.above(out, 0),
    "log1p": lambda m, out, x: m.above(x, -1),
    "power": _power,
    **dict.fromkeys(("exp", "exp2"), lambda m, out, x: m.gentle(out)),
    **dict.fromkeys(("expm1", "sinh", "cosh", "sin", "cos"), lambda m, out, x: m.narrow(x)),
    "tan": lambda m, out, x: m.narrow(out),
    "tanh": lambda m, out, x: m.narrow(x) | (x.low >= 20) | (x.high <= -20),
    "erf": _erf,
    "erfc": lambda m, out, x: m.gentle(out) & _erf(m, out, x),
    "logaddexp": lambda m, out, x, y: (
        (m.narrow(x) & m.narrow(y)) | (greater(x.low - y.high, y.low - x.high) > _NEGLIGIBLE)
    ),
    **dict.fromkeys(("arctan", "arcsinh"), lambda m, out, x: m.narrow(x) | m.off_zero(x)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh"), lambda m, out, x: m.above(x, -1) & m.below(x, 1)),
    "arccosh": lambda m, out, x: m.above(x, 1),
    "arctan2": lambda m, out, y, x: m.off_zero(y) | m.above(x, 0),
}


def is_smooth(graph: Graph, found: Sequence[Interval], swept: Collection[int]) -> Any:
    """Of the graph's first result, given each node's interval.

    `swept` are the nodes that the sampled lines are known to take through their whole range.
    """
    smooth: list[Any] = []
    for node, x in zip(graph.nodes, found, strict=True):
        if x.is_exact or node.dtype.kind == "c":
            smooth.append(x.is_exact)
        elif node.dtype.kind == "b":
            smooth.append(x.low | no(x.high))
        elif node.dtype.kind == "f":
            watched = node.args[1:] if node.op == "divide" else node.args
            limits = _SWEPT if all(arg in swept for arg in watched) else _UNSWEPT
            smooth.append((x.surely_one_value() & no(x.nan)) | _follows(node, x, graph, found, smooth, limits))
        else:
            smooth.append(x.surely_one_value())
    return smooth[graph.results[0]]


def _follows(
    node: Node, out: Interval, graph: Graph, found: Sequence[Interval], smooth: Sequence[Any], limits: _Limits
) -> Any:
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
    return functools.reduce(operator.and_, given, _RULES[op](limits, out, *args))
