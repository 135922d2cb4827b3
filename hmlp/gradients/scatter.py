"""Adds terms into arrays: target[positions] += value, for every pair or point and every value of a free index.

The positions say how. If they depend on one point alone, the engine sums over the other, so the gradient by Y is the
gradient by X with the sides swapped. If they depend on both, it tallies the values as it does a histogram's weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.outputs import allocate_full, beside
from hmlp.gradients.domains import OF_COLUMNS, OF_ROWS, Domain, Pairs, nowhere, swapped_sides, tables
from hmlp.gradients.drafts import Arrays, Draft, Variable, bound, like_of
from hmlp.ops.limits import MAX_UNROLLED
from hmlp.ops.rewrite import reindexed
from hmlp.problem.sinks import Tally
from hmlp.programs.batches import Batch
from hmlp.programs.function import ALL_BINS
from hmlp.programs.listed import Listed
from hmlp.programs.program import program_of
from hmlp.programs.stages import posed
from hmlp.run import run

_SCALARS_IN_A_PASS = 12  # Each has a running sum in registers.
_TABLE_ELEMENTS = 1 << 21


class Term(NamedTuple):
    """Its symbols are in one `Draft`. The positions are always in range."""

    target: Variable
    value: Any
    positions: tuple[Any, ...]

    @property
    def symbols(self) -> tuple[Any, ...]:
        return self.value, *self.positions

    def with_symbols(self, symbols: Sequence[Any]) -> Term:
        return Term(self.target, symbols[0], tuple(symbols[1:]))


def add_terms(d: Draft, domain: Domain, terms: Sequence[Term], arrays: Arrays) -> None:
    """A target that is not in `arrays` yet starts from 0."""
    totals = _Totals(d, arrays)
    with np.errstate(all="ignore"):
        if isinstance(domain, Pairs):
            _over_pairs(d, domain, terms if not domain.only_if or arrays[domain.only_if] else [], totals)
        else:
            _over_points(d, domain, [each for term in terms for each in _with_indices(d, term, 1)], totals)
        totals.close({term.target for term in terms})


def _with_indices(d: Draft, term: Term, most: int) -> Iterator[Term]:
    """The same in terms that have at `most` one free index, or none. The others are counted through here."""
    free = d.free(*term.symbols)
    counted = free[: len(free) - (most and any(d.length(index) > 0 for index in free[-1:]))]
    for values in product(*[range(d.length(index)) for index in counted]):
        numbers = dict(zip(counted, map(d.number, values), strict=True))
        yield term.with_symbols(d.replaced(term.symbols, numbers)) if numbers else term


def _index_of(d: Draft, term: Term) -> int | None:
    return next(iter(d.free(*term.symbols)), None)


def _flat_position(d: Draft, term: Term) -> Any:
    flat = d.number(0)
    for position, length in zip(term.positions, term.target.shape, strict=True):
        flat = flat * d.number(length) + position
    return flat


def _over_points(d: Draft, count: int, terms: Sequence[Term], totals: _Totals) -> None:
    longest = max([attr[1] for op, _, _, attr in d.r.nodes if op == "index"], default=1)
    step, row = max(1, _TABLE_ELEMENTS // max(longest, 1)), d.input("i")
    for group, first in product(_passes(d, terms), range(0, count, step)):
        size, function = (
            min(step, count - first),
            d.function([x.value for x in group], [_index_of(d, x) for x in group]),
        )
        for term, table in zip(group, tables(function, totals.arrays, size, first), strict=True):
            if not totals.add_directly(term, table, row, first, size):
                totals.add_at(term, table, _flat_position(d, term), size, first)


def _over_pairs(d: Draft, pairs: Pairs, terms: Sequence[Term], totals: _Totals) -> None:
    sides: dict[tuple[bool, bool], list[Term]] = {(row, column): [] for row, column in product((False, True), repeat=2)}
    for term in terms:
        used = set[Any]().union(*[d.uses[x._node] for x in term.positions])
        sides[bool(used & OF_ROWS), bool(used & OF_COLUMNS)].append(term)
    of_rows, of_columns = sides[True, False], sides[False, True]
    (of_columns if of_columns and not of_rows else of_rows).extend(sides[False, False])  # They join a pass.
    _by_rows(d, pairs, of_rows, totals)
    _by_rows(d, pairs.swapped(), [term.with_symbols(swapped_sides(d, term.symbols)) for term in of_columns], totals)
    for term in sides[True, True]:
        totals.add(term.target, _tallied(d, pairs, term, totals.arrays).reshape(term.target.shape))


def _passes(d: Draft, terms: Sequence[Term]) -> Iterator[list[Term]]:
    """Scalars go together, and so do up to two long vectors of one length."""
    lengths: dict[int, list[Term]] = {}
    for term in terms:
        length = 0 if (index := _index_of(d, term)) is None else d.length(index)
        lengths.setdefault(length if length > MAX_UNROLLED else 0, []).append(term)
    for length, group in lengths.items():
        step = 2 if length else _SCALARS_IN_A_PASS
        yield from (group[first : first + step] for first in range(0, len(group), step))


def _by_rows(d: Draft, pairs: Pairs, terms: Sequence[Term], totals: _Totals) -> None:
    row = pairs.place(d).row
    for group in _passes(d, [each for term in terms for each in _with_indices(d, term, 1)]):
        function = d.function([x.value for x in group], [_index_of(d, x) for x in group])
        for members, first, sums in pairs.reduced(function, "sum", totals.arrays):
            for term, table in zip(group, sums, strict=True):
                table = table if table.ndim == 2 else table[:, None]
                if not totals.add_directly(term, table, row, first, len(table)):
                    (position,) = pairs.of_rows(d, [_flat_position(d, term)], members)
                    totals.add_at(term, table, position, len(table))


def _tallied(d: Draft, pairs: Pairs, whole: Term, arrays: Arrays) -> np.ndarray:
    """Each block of rows has bins of its own, so a large target leaves room for few blocks. Bin 0 counts nothing."""
    size = math.prod(whole.target.shape) + 1
    most, mask = max(1, ALL_BINS // size), pairs.mask and bound(pairs.mask, arrays)
    bins = beside(like_of(arrays), np.zeros((0, size)))
    for term in _with_indices(d, whole, 0):
        place = np.where(term.value != 0, _flat_position(d, term) + 1, 0)
        function = d.function([place, term.value.astype(np.float64)], [None, None])
        op = bound(function.op, arrays)
        for batch, origin in _few_blocks(pairs, arrays, most):
            batch.cut_into_blocks(batch.rows // most + 1)
            if (lacking := len(batch.owners) - len(bins)) > 0:
                more = allocate_full((lacking, size), 0, np.float64, like=batch.like)
                bins = np.concatenate([bins, more]) if len(bins) else more
            with program_of(function._replace(op=reindexed(op, origin)), batch, mask=mask) as program:
                if batch.rows:
                    run(posed(program, [x._node for x in program.members], Tally(bins[: len(batch.owners)])))
    return (bins[0] if len(bins) == 1 else bins.sum(axis=0))[1:]


def _few_blocks(pairs: Pairs, arrays: Arrays, most: int) -> Iterator[tuple[Batch, dict[str, int]]]:
    if pairs.blocks is None:
        return pairs.groups(arrays, most)
    X, Y, (rows, columns) = nowhere(pairs.m[0]), nowhere(pairs.n[0]), pairs.blocks
    return ((Listed(X, Y, *group), {}) for group in zip(rows.groups(most), columns.groups(most), strict=True))


class _Totals:
    def __init__(self, d: Draft, arrays: Arrays) -> None:
        self.d, self.arrays = d, arrays
        self._scattered: dict[Variable, np.ndarray] = {}  # Flat and in float64, as one element may get many terms.

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return allocate_full(shape, 0, dtype, like=like_of(self.arrays))

    def _array(self, target: Variable) -> np.ndarray:
        if target not in self.arrays:
            self.arrays[target] = self._zeros(target.shape, target.computed)
        return self.arrays[target]

    def add(self, target: Variable, values: np.ndarray) -> None:
        if target in self.arrays:
            self.arrays[target] += values
        else:
            self.arrays[target] = values.astype(target.computed, order="C", copy=False)

    def add_directly(self, term: Term, table: np.ndarray, row: Any, first: int, count: int) -> bool:
        """Adds the values of `count` rows, if the positions are just the row, the index and numbers, in that order."""
        r, index, key = self.d.r, _index_of(self.d, term), list[Any]()
        for node in (position._node for position in term.positions):
            op, _, _, attr = r.nodes[node]
            if op in ("const", "param"):
                key.append(attr if op == "const" else r.values[attr])
            elif node in (row._node, index):
                key.append(slice(first, first + count) if node == row._node else slice(self.d.length(node)))
            else:
                return False
        spans = [x._node for x, part in zip(term.positions, key, strict=True) if type(part) is slice]
        by_index = [] if index is None else [index]
        if spans not in ([row._node, *by_index], by_index):
            return False
        table = np.broadcast_to(table, (count, table.shape[1])) if len(table) != count else table
        table = table[:, 0] if index is None else table
        if spans == by_index:
            table = table.sum(axis=0, dtype=np.float64)
        if isinstance(table, np.ndarray) and table.shape == term.target.shape and table.flags.writeable:
            self.add(term.target, table)
        else:
            self._array(term.target)[tuple(key)] += table
        return True

    def add_at(self, term: Term, table: np.ndarray, flat_position: Any, count: int, first: int = 0) -> None:
        """The same for any positions. The flat one is a function of an i that counts from `first`."""
        index = _index_of(self.d, term)
        shape = count, 1 if index is None else self.d.length(index)
        (places,) = tables(self.d.function([flat_position], [index]), self.arrays, count, first)
        if term.target not in self._scattered:
            self._scattered[term.target] = self._zeros((math.prod(term.target.shape),), np.float64)
        values = np.broadcast_to(table, shape).astype(np.float64, order="C")
        np.add.at(self._scattered[term.target], np.broadcast_to(places, shape).ravel(), values.ravel())

    def close(self, targets: set[Variable]) -> None:
        for target in targets:
            if target in self._scattered:
                self.add(target, self._scattered.pop(target).reshape(target.shape))
            self._array(target)
