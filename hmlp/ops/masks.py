"""Makes graphs pass over the pairs that a mask leaves out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.ops.builder import Builder
from hmlp.ops.graph import Algebra, Fold, Node, Op
from hmlp.ops.kinds import BOOL
from hmlp.ops.loops import substituted

_FAULT_NUMBER = np.dtype(np.int32)


def _op(b: Builder, results: Sequence[int], faults: Sequence[int], values: Sequence, errors: tuple) -> Op:
    graph, slots = b.finish(results, faults)
    return Op(graph, tuple([values[slot] for slot in slots]), errors)


def _inline_where(b: Builder, exists: int, op: Op, shift: int) -> tuple[list[int], list[int]]:
    """As `Builder.inline`. Where `exists` is false no fault holds, and no scalar function runs: it might not end."""
    results, faults = b.inline(op.graph, {}, shift)
    guarded = {
        position: b.emit(kind, dtype, (*args, exists), (*attr, "guarded"))
        for position, (kind, dtype, args, attr) in enumerate(b.nodes.copy())
        if kind == "call" and attr[0] >= shift
    }
    return substituted(b, results, guarded), [b.both(exists, fault) for fault in substituted(b, faults, guarded)]


def masked_finish(finish: Op, mask: Op, fillers: Sequence[float], *, gives_mask: bool) -> Op:
    """Where the mask is false, `finish` raises nothing, and `fillers` take the place of its first results.

    With `gives_mask`, the mask is one more result.
    """
    b, values = Builder(), [*mask.values, *finish.values]
    (exists,), own_faults = b.inline(mask.graph, {}, 0)
    results, faults = _inline_where(b, exists, finish, len(mask.values))
    for n, filler in enumerate(fillers):
        nothing = b.zero(results[n])
        if filler != 0:
            nothing = b.emit("param", b.dtype(nothing), (), len(values))
            values.append(b.dtype(nothing).type(filler))
        results[n] = b.select(exists, results[n], nothing)
    return _op(b, results + [exists] * gives_mask, own_faults + faults, values, mask.errors + finish.errors)


def masked_fold(reduce: Fold, place: int) -> Fold:
    """The fold over j whose step does nothing unless its value number `place`, a bool, is true."""
    b, step = Builder(), reduce.step
    exists = b.emit("input", BOOL, (), f"x{place}")
    results, faults = _inline_where(b, exists, step, 0)
    results = [b.select(exists, new, b.emit("input", b.dtype(new), (), f"c{n}")) for n, new in enumerate(results)]
    return reduce._replace(step=_op(b, results, faults, step.values, step.errors))


def with_deferred_faults(algebra: Algebra) -> Algebra:
    """The fold over p raises nothing. A last member of v keeps the number of its first fault, which `finish` raises."""
    b, step, finish = Builder(), algebra.fold.step, algebra.finish
    results, faults = b.inline(step.graph, {}, 0)
    noted, none = b.emit("input", _FAULT_NUMBER, (), f"v{len(results)}"), b.const(0, _FAULT_NUMBER)
    numbers, first = [b.const(n + 1, _FAULT_NUMBER) for n in range(len(faults))], none
    for fault, number in reversed(list(zip(faults, numbers, strict=True))):
        first = b.select(fault, number, first)
    noting = _op(b, [*results, b.select(b.test("equal", noted, none), first, noted)], (), step.values, ())

    results, later_faults = b.inline(finish.graph, {}, len(step.values))
    faults = [b.test("equal", noted, number) for number in numbers] + later_faults
    raising = _op(b, results, faults, step.values + finish.values, step.errors + finish.errors)
    return algebra._replace(fold=Fold(noting, (*algebra.fold.init, _FAULT_NUMBER.type(0))), finish=raising)


def adds_products(step: Op) -> bool:
    """Whether each member of a second product's step is just c + x * b: its state, plus a value times a weight."""
    nodes = step.graph.nodes

    def is_product(node: Node) -> bool:
        names = [nodes[arg].attr[0] if nodes[arg].op == "input" else None for arg in node.args]
        return node.op == "fma" and names in (["x", "b", "c"], ["b", "x", "c"])

    return not step.graph.faults and all(is_product(nodes[result]) for result in step.graph.results)
