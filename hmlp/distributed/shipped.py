"""A traced function of two points, in a form that can be moved to any block of the pairs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hmlp.ops.graph import Op
from hmlp.ops.kinds import INT64
from hmlp.ops.loops import descend
from hmlp.ops.rewrite import reindexed
from hmlp.ops.trace import Traced, recording
from hmlp.programs.program import without_sure_checks

_WITHIN_BLOCK = {"i": "row", "j": "column"}  # The inputs that number a block's own points.


class Shipped(NamedTuple):
    """Where the function reads `V[j]`, a block gets a view of its own rows of V.

    A task then copies or packs only those, and runs the same code as a local call does.
    """

    function: Traced
    cuts: dict[int, tuple[str | None, ...]]  # For such arrays among the values: "i", "j" or None for each axis.

    def at(self, rows: range, columns: range) -> Traced:
        """For those rows of X and of Y. Every block gets an equal graph."""
        op, spans = self.function.op, {"i": slice(rows.start, rows.stop), "j": slice(columns.start, columns.stop)}
        values = list(op.values)
        for slot, axes in self.cuts.items():
            values[slot] = values[slot][tuple([spans[name] if name else slice(None) for name in axes])]
        op = reindexed(op._replace(values=tuple(values)), {"i": rows.start, "j": columns.start})
        return self.function._replace(op=op)


def mask_at(mask: Op | None, i: int, j: int) -> Op | None:
    """For the block whose first pair is (i, j)."""
    return mask and reindexed(mask, {"i": i, "j": j})


def shipped(function: Traced, m: int, n: int) -> Shipped:
    """For X of m points and Y of n."""
    counts, op = {"i": m, "j": n, "batch": 1}, function.op
    with recording("f") as r:
        r.values = list(op.values)
        results, faults = r.inline(op.graph, {}, 0)
        roots = without_sure_checks(r, results + faults, counts)

        def cut_by(index: int, length: int) -> str | None:
            """An array that is too short stays whole, so that its checks raise where they would locally."""
            kind, _, _, name = r.nodes[index]
            return name if kind == "input" and name in _WITHIN_BLOCK and counts[name] <= length else None

        moved: dict[int, int] = {}
        views: dict[tuple[int, tuple[str | None, ...]], int] = {}  # An array takes a slot for each way it is cut.
        for position in descend(r.nodes, roots)[0]:
            kind, dtype, old_args, attr = r.nodes[position]
            args = [moved[arg] for arg in old_args]
            if kind == "load" and isinstance(array := r.values[attr], np.ndarray):
                if any(axes := tuple(map(cut_by, args[1:], array.shape))):
                    if (attr, axes) not in views:
                        views[attr, axes] = len(r.values)
                        r.values.append(array)
                    attr = views[attr, axes]
                    for axis, name in enumerate(axes, 1):
                        args[axis] = r.emit("input", INT64, (), _WITHIN_BLOCK[name]) if name else args[axis]
            moved[position] = r.emit(kind, dtype, tuple(args), attr)
        roots = [moved[root] for root in roots]
        graph, slots = r.finish(roots[: len(results)], roots[len(results) :])
    cuts = {slots.index(slot): axes for (_, axes), slot in views.items()}
    return Shipped(function._replace(op=Op(graph, tuple([r.values[slot] for slot in slots]), op.errors)), cuts)
