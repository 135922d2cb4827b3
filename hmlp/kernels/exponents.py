"""Rewrites a user's kernel as factor * exp(exponent), so that sums can shift it into range like a built-in one."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hmlp.ops.builder import Builder
from hmlp.ops.graph import Graph, Op
from hmlp.ops.limits import CACHED_TRACES


class Split(NamedTuple):
    """The nodes of a value that is factor * exp(exponent). The exponent is real, and of the same precision."""

    factor: int
    exponent: int


def split_exponent(op: Op) -> Op | None:
    """An op that gives (factor, exponent) in place of the sole result of `op`. None if that has no exponential."""
    found = _split_graph(op.graph)
    if found is None:
        return None
    graph, slots = found
    return Op(graph, tuple(op.values[slot] for slot in slots), op.errors)


@lru_cache(CACHED_TRACES)
def _split_graph(graph: Graph) -> tuple[Graph, list[int]] | None:
    b = Builder()
    (result,), faults = b.inline(graph, {}, 0)
    splits: dict[int, Split] = {}
    for node, (op, dtype, args, _) in enumerate(b.nodes.copy()):
        if dtype.kind not in "fc":
            continue
        if op in ("exp", "exp2"):
            splits[node] = _exp(b, args[0] if op == "exp" else b.math("multiply", args[0], _log_2(b, dtype)))
        elif op == "power" and dtype.kind == "f" and b.nodes[args[0]][0] in ("const", "param"):
            splits[node] = _power_of_constant(b, node, *args)
        elif splits.keys() & args and op in _RULES and not (op == "power" and dtype.kind == "c"):
            splits[node] = _RULES[op](b, node, *[splits.get(arg) or _plain(b, arg) for arg in args])
    return b.finish(splits[result], faults) if result in splits else None


def _plain(b: Builder, x: int) -> Split:
    dtype = b.dtype(x)
    return Split(x, b.const(0, np.finfo(dtype).dtype if dtype.kind == "c" else dtype))


def _log_2(b: Builder, dtype: np.dtype) -> int:
    return b.cast(b.math("log", b.const(2, np.finfo(dtype).dtype)), dtype)


def _exp(b: Builder, x: int) -> Split:
    if b.dtype(x).kind == "f":
        return Split(b.const(1, b.dtype(x)), x)
    angle = b.part("imag", x)
    return Split(b.complex(b.math("cos", angle), b.math("sin", angle)), b.part("real", x))


def _power_of_constant(b: Builder, node: int, base: int, x: int) -> Split:
    zero, one = b.zero(base), b.const(1, b.dtype(base))
    positive = b.test("less", zero, base)
    return Split(b.select(positive, one, node), b.select(positive, b.math("multiply", x, b.math("log", base)), zero))


# Each rule takes a node and its arguments, split, and splits the node.


def _on_factor(b: Builder, node: int, x: Split) -> Split:
    op, dtype, _, _ = b.nodes[node]
    return Split(b.emit(op, dtype, (x.factor,)), x.exponent)


def _cast(b: Builder, node: int, x: Split) -> Split:
    return Split(b.cast(x.factor, b.dtype(node)), b.cast(x.exponent, np.finfo(b.dtype(node)).dtype))


def _product(b: Builder, node: int, x: Split, y: Split) -> Split:
    op = b.nodes[node][0]
    exponent = b.math("add" if op == "multiply" else "subtract", x.exponent, y.exponent)
    return Split(b.math(op, x.factor, y.factor), exponent)


def _sum(b: Builder, node: int, x: Split, y: Split) -> Split:
    """Both sides are brought to the greater exponent, unless that side's factor is 0."""
    x_is_0, y_is_0 = (b.test("equal", side.factor, b.zero(side.factor)) for side in (x, y))
    peak = b.select(x_is_0, y.exponent, b.select(y_is_0, x.exponent, b.math("maximum", x.exponent, y.exponent)))

    def lowered(side: Split) -> int:
        gap = b.select(b.test("less_equal", peak, side.exponent), b.zero(peak), b.math("subtract", side.exponent, peak))
        return b.math("multiply", side.factor, b.cast(b.math("exp", gap), b.dtype(node)))

    return Split(b.math(b.nodes[node][0], lowered(x), lowered(y)), peak)


def _sqrt(b: Builder, node: int, x: Split) -> Split:
    return Split(b.math("sqrt", x.factor), b.math("divide", x.exponent, b.const(2, b.dtype(x.exponent))))


def _power(b: Builder, node: int, x: Split, _: Split) -> Split:
    power = b.nodes[node][2][1]
    return Split(b.math("power", x.factor, power), b.math("multiply", x.exponent, power))


def _select(b: Builder, node: int, condition: Split, yes: Split, no: Split) -> Split:
    return Split(*(b.select(condition.factor, *parts) for parts in zip(yes, no, strict=True)))


_RULES: dict[str, Callable[..., Split]] = {
    **dict.fromkeys(("negative", "absolute", "real", "imag"), _on_factor),
    **dict.fromkeys(("multiply", "divide"), _product),
    **dict.fromkeys(("add", "subtract", "minimum", "maximum"), _sum),
    "cast": _cast,
    "sqrt": _sqrt,
    "power": _power,
    "select": _select,
}
