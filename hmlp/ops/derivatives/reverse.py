"""Reverse mode: the derivative of one node by each load that it is computed from.

A node's adjoint is the derivative by its value. It has the node's free indices, so a scalar that a vector uses gets a
fold, and a fold's element gets a vector. That is why the first product of a program becomes the second product of its
derivative, and the other way round.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.derivatives.rules import FOLD_PARTIALS, PARTIALS, STEPS
from hmlp.ops.loops import Dependence, descend
from hmlp.ops.recorder import Recorder, Value
from hmlp.ops.vectors import folded


class _Adjoint(NamedTuple):
    """The product of `times` and the factors where the guard holds, and elsewhere exactly 0.

    The guard keeps the NaN of a branch that was not taken out of the result. The factors stay apart until the end, so
    that those which a vector's elements share are multiplied once.
    """

    guard: int
    times: int
    factors: tuple[int, ...]


def varying(r: Recorder, root: int, is_variable: Callable[[Any], bool]) -> set[int]:
    """The nodes below the root that have a derivative by those of `r.values` which `is_variable` picks."""
    found: set[int] = set()
    for node in descend(r.nodes, [root])[0]:
        op, dtype, args, attr = r.nodes[node]
        if op == "load":
            varies = is_variable(r.values[attr])
        elif dtype.kind in "iu":  # Bits may yet become a float again. `_reversed` refuses that.
            is_of_bits = op == "bitcast" or any(r.dtype(arg).kind in "iu" and arg in found for arg in args)
            varies = is_of_bits and not found.isdisjoint(args) and not _is_binade(r, node)
        else:
            varies = dtype.kind != "b" and op not in STEPS and not found.isdisjoint(args)
        if varies:
            found.add(node)
    return found


def _is_binade(r: Recorder, node: int) -> bool:
    """Whether the node keeps just a float's exponent, as rounding to float16 does."""
    op, dtype, args, _ = r.nodes[node]
    if op != "bitwise_and" or dtype.itemsize < 4 or r.nodes[args[1]][0] != "const":
        return False
    return r.nodes[args[1]][3] % 2 ** np.finfo(f"f{dtype.itemsize}").nmant == 0


def gradient(r: Recorder, root: int, is_variable: Callable[[Any], bool], *, zeros_win: bool = False) -> dict[int, int]:
    """For each load from a variable, the node of the derivative of `root` by it.

    With `zeros_win`, an adjoint of 0 stays 0 even if a partial is NaN or infinite. That is slower, and is for a graph
    whose caller may have had no use for a result.
    """
    return dict(_Reverse(r, zeros_win).loads(root, varying(r, root, is_variable)))


class _Reverse:
    def __init__(self, r: Recorder, zeros_win: bool) -> None:
        self.r, self.uses, self.zeros_win = r, Dependence(r.nodes), zeros_win

    def loads(self, root: int, nodes: set[int]) -> Iterator[tuple[int, int]]:
        r, received = self.r, {root: [_Adjoint(TRUE, 1, ())]}
        for node in sorted(nodes, reverse=True):
            if node not in received:
                continue
            adjoint = self._sum(received.pop(node), r.dtype(node))
            if r.nodes[node][0] == "load":
                yield node, self._value(adjoint, r.dtype(node))._node
                continue
            context = self.uses.indices(node).union(r.nodes[node][2][: r.nodes[node][0] == "fold"])
            for arg, partial in self._reversed(node):
                if arg in nodes and (passed := self._times(adjoint, partial, r.dtype(node))):
                    for index in sorted(context - self.uses.indices(arg)):
                        passed = self._folded(passed, index, r.dtype(arg))
                    received.setdefault(arg, []).append(passed)

    def _reversed(self, node: int) -> Iterator[tuple[int, Any]]:
        """The node's arguments, each with its partial."""
        r, (op, _, args, attr) = self.r, self.r.nodes[node]
        if any(r.dtype(x).kind == "c" for x in (node, *args)):
            raise TypeError("a gradient cannot pass through complex values; write the real and imaginary parts apart")
        if op == "bitcast" or (op == "cast" and r.dtype(args[0]).kind != "f"):
            raise TypeError("a gradient cannot pass through the bits of a float, as .view takes them")
        y, *symbols = map(r.typed, (node, *args))
        if op != "fold":
            return zip(args, PARTIALS.get((op, attr), PARTIALS[op])(y, *symbols), strict=True)
        fold = lambda element, ufunc, start: folded(element, args[0], ufunc, start)
        return iter([(args[1], FOLD_PARTIALS[attr](y, symbols[1], symbols[0], fold))])

    def _times(self, adjoint: _Adjoint, partial: Any, dtype: np.dtype) -> _Adjoint | None:
        """None for 0."""
        r = self.r
        if not isinstance(partial, Value):
            return adjoint._replace(times=adjoint.times * partial) if partial else None
        if partial._kind == "bool_":
            guard = r.both(adjoint.guard, partial._node)
            return None if guard == FALSE else adjoint._replace(guard=guard)
        if not self.zeros_win or not adjoint.factors:
            return adjoint._replace(factors=(*adjoint.factors, partial._node))
        so_far = self._product(1, adjoint.factors, dtype)
        product: Any = so_far * partial
        product = np.where((so_far == 0) & np.isnan(product), 0, product)
        return adjoint._replace(factors=(product._node,))

    def _folded(self, adjoint: _Adjoint, index: int, dtype: np.dtype) -> _Adjoint:
        """Its sum over the index."""
        is_guarded_inside = index in self.uses[adjoint.guard]
        inside = tuple([x for x in adjoint.factors if is_guarded_inside or index in self.uses[x]])
        outside = () if is_guarded_inside else tuple([x for x in adjoint.factors if x not in inside])
        element = self._value(_Adjoint(adjoint.guard if is_guarded_inside else TRUE, 1, inside), dtype)
        total = folded(element, index, "add", 0)._node
        return _Adjoint(TRUE if is_guarded_inside else adjoint.guard, adjoint.times, (*outside, total))

    def _sum(self, adjoints: Sequence[_Adjoint], dtype: np.dtype) -> _Adjoint:
        """The factors that all have in common stay factors."""
        counts = Counter[tuple[int, tuple[int, ...]]]()
        for guard, count, factors in adjoints:
            counts[guard, factors] += count
        if len(counts) == 1:
            return adjoints[0]._replace(times=counts.total())
        common = reduce(operator.and_, [Counter(factors) for _, factors in counts])
        guard = reduce(self.r.either, [guard for guard, _ in counts])
        parts = [
            self._value(
                _Adjoint(TRUE if own == guard else own, count, (*(Counter(factors) - common).elements(),)), dtype
            )
            for (own, factors), count in counts.items()
        ]
        return _Adjoint(guard, 1, (*common.elements(), reduce(operator.add, parts)._node))

    def _product(self, count: int, factors: Sequence[int], dtype: np.dtype) -> Any:
        """What changes least often is multiplied first."""
        r = self.r
        ordered = sorted(factors, key=lambda x: (bool(self.uses.indices(x)), len(self.uses[x])))
        if count != 1 or not factors:
            ordered.insert(0, r.const(count, r.dtype(ordered[0]) if ordered else dtype))
        return reduce(operator.mul, map(r.typed, ordered))

    def _value(self, adjoint: _Adjoint, dtype: np.dtype) -> Any:
        r, product = self.r, self._product(adjoint.times, adjoint.factors, dtype)
        return r.typed(r.select(adjoint.guard, product._node, r.zero(product._node)))
