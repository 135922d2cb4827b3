"""Takes out of an op of a pair what it reads for one point alone, so that this is read once for that point."""

from __future__ import annotations

from functools import lru_cache

from hmlp.ops.builder import Builder
from hmlp.ops.graph import Graph, Op
from hmlp.ops.limits import CACHED_TRACES, MAX_MEMBERS
from hmlp.ops.loops import Dependence, descend, substituted

_SAME_FOR_ALL = {"batch", "block"}


def hoisted(op: Op) -> tuple[Op, Op, Op]:
    """The op, which then also takes r0.. and s0..; and the ops of i and of j that give those, if there are any."""
    pair, row, column = (Op(x, tuple([op.values[slot] for slot in slots])) for x, slots in _hoisted(op.graph))
    return pair._replace(errors=op.errors), row, column


@lru_cache(CACHED_TRACES)
def _hoisted(graph: Graph) -> list[tuple[Graph, list[int]]]:
    b = Builder()
    (results, faults), uses = b.inline(graph, {}, 0), Dependence(b.nodes)

    def parts_of(point: str) -> list[int]:
        _, parts = descend(b.nodes, results + faults, lambda node: uses[node] - _SAME_FOR_ALL == {point})
        return [x for x in parts if any(b.nodes[node][0] == "load" for node in descend(b.nodes, [x])[0])][:MAX_MEMBERS]

    sides = {"r": parts_of("i"), "s": parts_of("j")}
    inputs = {x: b.emit("input", b.dtype(x), (), f"{name}{n}") for name in sides for n, x in enumerate(sides[name])}
    pair = b.finish(substituted(b, results, inputs), substituted(b, faults, inputs))
    return [pair, *[b.finish(parts, ()) for parts in sides.values()]]
