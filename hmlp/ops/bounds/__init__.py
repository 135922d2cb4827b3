"""Interval evaluation of graphs: what an op can give, or raise, for inputs anywhere in a box.

`ranges` evaluates on the host. `decided` writes a graph that does so, as cheaply as the host's findings allow.
`enclosed` does the same for a number. All follow the table in rules.py.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.ops.bounds.interval import Interval, extremes, on_host
from hmlp.ops.bounds.loads import load_in_box, range_of_load
from hmlp.ops.bounds.rules import applied, bounded, exact
from hmlp.ops.bounds.smoothness import is_smooth
from hmlp.ops.bounds.terms import Writer, no
from hmlp.ops.graph import Node, Op
from hmlp.ops.kinds import BOOL


class Range(NamedTuple):
    """`low` and `high` are NumPy scalars, and leave NaN out. If there is only NaN, they are inf and -inf."""

    low: Any
    high: Any
    nan: bool = False


def ranges(op: Op, inputs: Mapping[str, Range]) -> tuple[list[Range], bool]:
    """Bounds on each result, and whether a fault may hold. An input that is not listed may be anything."""
    with np.errstate(all="ignore"):
        found = _on_host(op, inputs)
    results = [found[result] for result in op.graph.results]
    return (
        [Range(x.dtype.type(x.low), x.dtype.type(x.high), bool(x.nan)) for x in results],
        any(found[fault].high for fault in op.graph.faults),
    )


def decided(op: Op, boxed: Collection[str], inputs: Mapping[str, Range]) -> Op:
    """For an op with one bool result, the op that tests a whole box of values of the `boxed` inputs.

    It gives (may be true or may raise, is surely true and cannot raise), and has no faults. For a boxed input y it
    takes y_low, y_high and the bool y_nan, as far as it needs them; it takes the other inputs as they are.
    `inputs` has ranges over the whole problem, within which every box and every other value must lie.
    A result is a `const` node if those ranges decide it, or if nothing can be bounded.
    """
    writer, found, raises = _in_boxes(op, boxed, inputs)
    result = found[op.graph.results[0]]
    return _written(writer, [writer.lift(answer, BOOL) for answer in (result.high | raises, result.low & no(raises))])


def enclosed(op: Op, inputs: Mapping[str, Range], swept: Collection[int]) -> Op:
    """For an op with one float result, the op that bounds it over a box of all its inputs, as `decided` takes them.

    It gives (low, high, is smooth), in the sense of smoothness.py, which `swept` is for. Where the value may be NaN or
    the op may raise, that is (-inf, inf, False).
    """
    writer, found, raises = _in_boxes(op, inputs, inputs)
    result = found[op.graph.results[0]]
    with np.errstate(all="ignore"):
        is_sound = writer.lift(no(raises | result.nan), BOOL)
        smooth = writer.lift(is_smooth(op.graph, found, swept), BOOL)
    ends = [
        writer.select(is_sound, writer.lift(end, result.dtype), writer.lift(otherwise, result.dtype))
        for end, otherwise in ((result.low, -np.inf), (result.high, np.inf))
    ]
    return _written(writer, [*ends, writer.both(is_sound, smooth)])


def _in_boxes(op: Op, boxed: Collection[str], inputs: Mapping[str, Range]) -> tuple[Writer, list[Interval], Any]:
    """Each node's interval, as terms of the writer, and whether the op may raise."""
    writer, found, raises = Writer(op.values), list[Interval](), False
    with np.errstate(all="ignore"):
        for node, whole in zip(op.graph.nodes, _on_host(op, inputs), strict=True):
            found.append(_in_box(writer, node, tuple([found[arg] for arg in node.args]), whole, boxed))
    for fault in op.graph.faults:
        raises = raises | found[fault].high
    return writer, found, raises


def _written(writer: Writer, results: Sequence[int]) -> Op:
    graph, slots = writer.finish(results, ())
    values = tuple([writer.values[slot] for slot in slots])
    writer.values.clear()  # An interval and its magnitude form a cycle, which would keep the user's arrays alive.
    return Op(graph, values)


def _on_host(op: Op, inputs: Mapping[str, Range]) -> list[Interval]:
    found: list[Interval] = []
    for name, dtype, positions, attr in op.graph.nodes:
        args = tuple([found[position] for position in positions])
        if name in ("const", "param"):
            x = _constant(np.array(attr).astype(dtype)[()] if name == "const" else op.values[attr], dtype)
        elif name == "input" and attr in inputs and dtype.kind != "c":
            low, high, nan = inputs[attr]
            x = Interval(dtype, on_host(low, dtype), on_host(high, dtype), bool(nan) and dtype.kind == "f")
        elif name == "index":
            x = Interval(dtype, 0, max(attr[1] - 1, 0), False)
        elif name == "load":
            x = range_of_load(op.values[attr], dtype, args[0], args[1:])
        else:
            x = applied(name, dtype, args, attr) if args else Interval(dtype, *extremes(dtype))
        found.append(x)
    return found


def _constant(value: Any, dtype: np.dtype) -> Interval:
    if dtype.kind == "c" and value != 0:  # Complex numbers have no order.
        return Interval(dtype, *extremes(dtype))
    if value != value:
        return Interval(dtype, dtype.type(np.inf), dtype.type(-np.inf), True)
    return Interval(dtype, on_host(value, dtype), on_host(value, dtype), False)


def _in_box(
    writer: Writer, node: Node, args: tuple[Interval, ...], whole: Interval, boxed: Collection[str]
) -> Interval:
    name, dtype, _, attr = node
    if name == "input" and attr in boxed:
        low, high = (writer.write(name, dtype, (), f"{attr}_{end}") for end in ("low", "high"))
        nan = writer.write(name, BOOL, (), f"{attr}_nan")
        return bounded(writer, whole, None if dtype.kind == "c" else (low, high, nan))
    if not args:
        found = exact(writer.write(name, dtype, (), attr), whole)
    elif name == "load" and not all(x.is_exact for x in args):
        found = load_in_box(writer, attr, whole, args[0], args[1:])
    else:
        return applied(name, dtype, args, attr, whole, writer)
    found.op = name
    return found
