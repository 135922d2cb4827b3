"""Recognises the ops that have an identity, by comparing an op's graph with those of the usual spellings."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from hmlp.ops.graph import Fold, Graph, Op
from hmlp.ops.kinds import COMPUTED, OF_CLASS, RANGE, Form
from hmlp.ops.limits import CACHED_TRACES
from hmlp.ops.trace import Target, Traced, trace


def _swapped(op: Any) -> Any:
    return lambda v, t: op(t, v)


def _either_way(name: str, *ops: Any) -> list[tuple[str, Any, bool]]:
    return [(name, spelling, True) for op in ops for spelling in (op, _swapped(op))]


def _spellings(state: Form) -> Iterator[tuple[str, Any, bool]]:
    """Each op's name, a spelling, and whether that spelling's terms may be reordered."""
    classes = [COMPUTED[kind].kind for kind, _ in state.types]
    if state.is_tuple:
        yield "add", operator.add, True
        yield "add", lambda v, t: tuple(map(operator.add, t, v)), True
    else:
        if classes == ["b"]:
            yield from _either_way("and", np.logical_and)
            yield from _either_way("or", np.logical_or)
            yield from _either_way("xor", np.logical_xor, operator.ne)
        yield from _either_way("add", operator.add)
        yield from _either_way("mul", operator.mul)
        yield from _either_way("and", operator.and_)
        yield from _either_way("or", operator.or_)
        yield from _either_way("xor", operator.xor)
        yield from _either_way("logaddexp", np.logaddexp)
        yield "and", lambda v, t: v and t, False
        yield "or", lambda v, t: v or t, False
    if "c" in classes:
        return
    if not state.is_tuple:
        yield from _either_way("min", np.minimum, np.fmin)
        yield from _either_way("max", np.maximum, np.fmax)
    # A spelling that skips a NaN term is indifferent to order. One that takes it, to lose it to the next
    # term, is not; nor is one in which a NaN can break a tie between tuples.
    skips, takes = "f" not in classes[1:], "f" not in classes
    yield "min", min, skips
    yield "max", max, skips
    yield "min", _swapped(min), takes
    yield "max", _swapped(max), takes
    if len(classes) <= 4:  # Longer tuples have too many paths to try on the chance.
        yield "min", lambda v, t: t if t < v else v, skips
        yield "min", lambda v, t: t if v > t else v, skips
        yield "min", lambda v, t: t if t <= v else v, skips
        yield "min", lambda v, t: v if v < t else t, takes
        yield "min", lambda v, t: v if v <= t else t, takes
        yield "max", lambda v, t: t if t > v else v, skips
        yield "max", lambda v, t: t if v < t else v, skips
        yield "max", lambda v, t: t if t >= v else v, skips
        yield "max", lambda v, t: v if v > t else t, takes
        yield "max", lambda v, t: v if v >= t else t, takes


def identity_of(name: str, dtype: np.dtype) -> np.generic:
    """Of the known fold of that name."""
    kind = OF_CLASS[dtype.type]
    low, high = RANGE.get(kind, (-np.inf, np.inf))
    ones = {"i": -1, "u": high}.get(dtype.kind, 1)  # Every bit is set.
    values = {"mul": 1, "min": high, "max": low, "and": ones, "logaddexp": low}
    return dtype.type(values.get(name, 0))


def _step(op: Any, state: Form, term: Form) -> Op | None:
    target = Target("acc_dtype", tuple(kind for kind, _ in state.types), True)
    try:
        natural = trace(op, "op", (("c", state), ("x", term)))
        if not isinstance(natural, Traced) or natural.op.graph.dtypes != tuple(map(COMPUTED.get, target.kinds)):
            return None
        found = trace(op, "op", (("c", state), ("x", term)), target)
    except (TypeError, ValueError):  # The spelling is not for these types.
        return None
    return found.op if isinstance(found, Traced) and not found.op.values else None


@functools.lru_cache(CACHED_TRACES)
def recognise(graph: Graph, state: Form, term: Form) -> Fold | None:
    """The known fold, from its default start, whose step is `graph`: from c0.. and the term x0.. to the next state."""
    if not state.matches(term):
        return None
    for name, spelling, reorders in _spellings(state):
        step = _step(spelling, state, term)
        if step is None or step.graph != graph:
            continue
        init = identity = tuple(identity_of(name, COMPUTED[kind]) for kind, _ in state.types)
        if graph.nodes[-1].op in ("fmin", "fmax") and graph.dtypes[0].kind == "f":
            identity = (graph.dtypes[0].type(np.nan),)
        merge = _step(spelling, state, state) if reorders else None
        return Fold(step, init, name, identity if merge else None, merge)
    return None
