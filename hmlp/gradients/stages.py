"""The steps of a derivative, and the derivative of such steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import add
from typing import Any, NamedTuple

import numpy as np

from hmlp.gradients.domains import OF_COLUMNS, OF_ROWS, Domain, Pairs, swapped_sides
from hmlp.gradients.drafts import Arrays, Draft, Variable, drafting, variables_of
from hmlp.gradients.scatter import Term, add_terms
from hmlp.ops.derivatives.reverse import gradient, varying
from hmlp.ops.derivatives.rules import bounded_exp
from hmlp.ops.graph import Op
from hmlp.ops.loops import descend
from hmlp.programs.monoids import unless_negligible
from hmlp.programs.program import is_worth_a_table
from hmlp.tape import step

# For each variable, the one that has the derivative by it.
Gradients = dict[Variable, Variable]

_HINT_ROUNDINGS = 32  # The error that a logarithm may have and still be used, in roundings of a number near 1.


class Loss(NamedTuple):
    """The sum of an op's one result over a domain."""

    domain: Domain
    op: Op


class Stage:
    """It writes only variables that no earlier stage has read."""

    is_check = False  # Whether it runs even if nothing reads what it writes.

    @property
    def reads(self) -> set[Variable]:
        raise NotImplementedError

    @property
    def writes(self) -> set[Variable]:
        raise NotImplementedError

    def run(self, arrays: Arrays) -> None:
        raise NotImplementedError

    def loss(self, cotangents: Mapping[Variable, Variable]) -> Loss | None:
        """One with the derivative of: the sum of what it writes, times their cotangents. None if that is 0."""
        return None


@dataclass
class Helper(Stage):
    """Computes something that has no derivative, such as the winners of a minimum. With no target it is a check."""

    sources: set[Variable]
    target: Variable | None
    compute: Callable[[Arrays], Any]

    reads = property(lambda self: self.sources)
    writes = property(lambda self: {self.target} - {None})
    is_check = property(lambda self: self.target is None)

    def run(self, arrays: Arrays) -> None:
        result = self.compute(arrays)
        if self.target:
            arrays[self.target] = result


def _reads(domain: Domain, op: Op) -> set[Variable]:
    return variables_of(op) | (domain.reads if isinstance(domain, Pairs) else set())


class Sums(Stage):
    """Adds terms into variables, which start from 0."""

    def __init__(self, d: Draft, domain: Domain, terms: Sequence[Term]) -> None:
        terms = [term for term in terms if 0 not in term.target.shape]
        self.domain, self.targets = domain, [term.target for term in terms]
        self.op = d.op([x for term in terms for x in term.symbols])

    reads = property(lambda self: _reads(self.domain, self.op))
    writes = property(lambda self: set(self.targets))

    def _terms(self, d: Draft) -> list[Term]:
        symbols = iter(d.include(self.op))
        return [Term(target, next(symbols), tuple(islice(symbols, target.ndim))) for target in self.targets]

    def run(self, arrays: Arrays) -> None:
        with drafting() as d:
            add_terms(d, self.domain, self._terms(d), arrays)

    def loss(self, cotangents: Mapping[Variable, Variable]) -> Loss:
        with drafting() as d:
            parts = [
                d.total(d.load(cotangents[target], *positions) * value)
                for target, value, positions in self._terms(d)
                if target in cotangents
            ]
            return Loss(self.domain, d.op([reduce(add, parts)]))


def _row_results(
    d: Draft, pairs: Pairs, value: Any, trailing: tuple[int, ...], name: str, arrays: Arrays
) -> np.ndarray:
    """The reduction of that name, of a scalar or of a vector of that shape."""
    function = d.function([value], [x._node for x in d.indices(trailing)] or [None])
    return np.concatenate([result for _, _, (result,) in pairs.reduced(function, name, arrays)])


def row_fold(d: Draft, pairs: Pairs, value: Any, name: str, target: Variable) -> Helper:
    """The stage that reduces a symbol over each row's pairs, without a derivative."""
    op = d.op([value])

    def compute(arrays: Arrays) -> np.ndarray:
        with drafting() as d:
            return _row_results(d, pairs, d.include(op)[0], target.shape[1:], name, arrays)

    return Helper(_reads(pairs, op), target, compute)


class Score(NamedTuple):
    """The symbols of a term factor * exp(exponent + offset). An offset is kept apart, as it may be huge."""

    exponent: Any
    offset: Any = None
    factor: Any = None

    def is_live(self) -> Any:
        """A term with a logarithm of -inf does not exist."""
        return (self.exponent != -math.inf) & (self.offset is None or self.offset != -math.inf)

    def term(self) -> Any:
        power = np.exp(self.exponent if self.offset is None else self.exponent + self.offset)
        return power if self.factor is None else self.factor * power

    def lowered(self, shift: Any) -> Any:
        """The term over exp(shift), where that is at least about the greatest in its row."""
        gap = self.exponent - shift if self.offset is None else self.exponent + (self.offset - shift)
        if self.factor is not None:
            return self.factor * np.exp(gap)
        return (bounded_exp if self.offset is None else np.exp)(unless_negligible(gap))


@step
def _is_precise(logarithms: np.ndarray, dtype: np.dtype) -> bool:
    """Whether their rounding errors are small enough for shares of that dtype."""
    greatest = _HINT_ROUNDINGS * float(np.finfo(dtype).eps) / float(np.finfo(logarithms.dtype).eps)
    return not (abs(logarithms) > np.float64(greatest)).any()


class Shares(Stage):
    """Finds each term's share of its row's sum: scale * term / exp(shift), with those two for each row.

    The shift has the derivative of the sum's logarithm, and the scale has none. `hint` is that logarithm from the
    forward pass, which saves two passes unless it is so large that its rounding would show. `start` is the logarithm
    of one more term in each row.
    """

    def __init__(
        self,
        d: Draft,
        pairs: Pairs,
        score: Score,
        trailing: tuple[int, ...],
        hint: Variable | None,
        start: float = -math.inf,
    ) -> None:
        self.pairs, self.hint, self.start = pairs, hint, start
        self.parts = [name for name, x in score._asdict().items() if x is not None]
        self.op = d.op([x for x in score if x is not None])
        self.shift, self.scale = (Variable((pairs.rows, *trailing), score.exponent.dtype) for _ in range(2))

    reads = property(lambda self: _reads(self.pairs, self.op) | ({self.hint} - {None}))
    writes = property(lambda self: {self.shift, self.scale})

    def _score(self, d: Draft) -> Score:
        return Score(**dict(zip(self.parts, d.include(self.op), strict=True)))

    def _at(self, d: Draft, variable: Variable) -> Any:
        return d.load(variable, self.pairs.place(d).row, *d.indices(self.shift.shape[1:]))

    def weighted(self, d: Draft, score: Score, value: Any) -> Any:
        """A pair's share times a value."""
        share = self._at(d, self.scale) * score.lowered(self._at(d, self.shift))
        return np.where(score.is_live(), value * share, 0)

    @np.errstate(all="ignore")
    def run(self, arrays: Arrays) -> None:
        dtype = self.shift.dtype
        if self.hint and _is_precise(hint := np.where(arrays[self.hint] == -math.inf, 0, arrays[self.hint]), dtype):
            arrays[self.shift] = hint.astype(dtype)
            arrays[self.scale] = np.exp(arrays[self.shift] - hint).astype(dtype)
            return
        with drafting() as d:
            score, trailing = self._score(d), self.shift.shape[1:]
            counts = score.is_live() & (score.factor is None or score.factor != 0)
            logarithm = np.where(counts, score.exponent if score.offset is None else sum(score[:2]), -math.inf)
            peaks = np.maximum(_row_results(d, self.pairs, logarithm, trailing, "max", arrays), self.start)
            arrays[self.shift] = shifts = np.where(peaks == -math.inf, 0, peaks).astype(dtype)
            terms = np.where(counts, score.lowered(self._at(d, self.shift)), 0)
            totals = _row_results(d, self.pairs, terms, trailing, "sum", arrays) + np.exp(self.start - shifts)
            arrays[self.scale] = np.where(totals == 0, 0, 1 / totals).astype(dtype)

    def loss(self, cotangents: Mapping[Variable, Variable]) -> Loss | None:
        if self.shift not in cotangents:
            return None
        with drafting() as d:
            weighted = self.weighted(d, self._score(d), self._at(d, cotangents[self.shift]))
            return Loss(self.pairs, d.op([d.total(weighted)]))


def depending(stages: Sequence[Stage], wanted: Collection[Variable]) -> set[Variable]:
    """The wanted variables, and those that the stages compute from them with a derivative."""
    found = set(wanted)
    for stage in stages:
        if not found.isdisjoint(stage.reads) and not isinstance(stage, Helper):
            found |= {stage.shift} if isinstance(stage, Shares) else stage.writes
    return found


def reversed_stages(stages: Sequence[Stage], active: set[Variable], gradients: Gradients) -> list[Stage]:
    """The stages that take `gradients` from what these write to the `active` variables that they read."""
    found: list[Stage] = []
    for stage in reversed(stages):
        if not stage.writes.isdisjoint(gradients) and (loss := stage.loss(gradients)):
            found += reversed_loss(loss, active - stage.writes, gradients)
    return found


def reversed_loss(loss: Loss, active: set[Variable], gradients: Gradients) -> list[Stage]:
    """The stages that add the loss's derivative by each `active` variable to its entry in `gradients`."""
    with drafting() as d:
        r, (root,), ahead = d.r, d.include(loss.op), list[Stage]()
        is_active = lambda value: type(value) is Variable and value in active
        if isinstance(loss.domain, Pairs):
            root, ahead = _with_tables(d, loss.domain, root, varying(r, root._node, is_active))
            active = active.union(*[stage.writes for stage in ahead])
        terms = []
        for load, value in gradient(r, root._node, is_active, zeros_win=not isinstance(loss.domain, Pairs)).items():
            _, _, (in_range, *positions), slot = r.nodes[load]
            variable = r.values[slot]
            target = gradients.setdefault(variable, Variable(variable.shape, variable.computed))
            positions = [r.typed(r.select(in_range, x, r.zero(x))) for x in positions]  # Out of range, the value is 0.
            terms.append(Term(target, r.typed(value), tuple(positions)))
        return [*ahead, Sums(d, loss.domain, terms), *reversed_stages(ahead, active, gradients)]


def _with_tables(d: Draft, pairs: Pairs, root: Any, nodes: set[int]) -> tuple[Any, list[Stage]]:
    """Moves what is costly and belongs to one point into tables, so that its derivative too is taken once a point."""

    def is_of_one_point(node: int) -> bool:
        return not (d.uses[node] & OF_ROWS and d.uses[node] & OF_COLUMNS) and len(d.uses.indices(node)) <= 1

    leaves = [x for x in descend(d.r.nodes, [root._node], is_of_one_point)[1] if x in nodes]
    place, loads, stages = pairs.place(d), {}, list[Stage]()
    for names, side, line in ((OF_ROWS, pairs, place.row), (OF_COLUMNS, pairs.swapped(), place.column)):
        terms = []
        for node in (x for x in leaves if d.uses[x] & names and is_worth_a_table(d.r, x)):
            value, indices = d.r.typed(node), d.free(d.r.typed(node))
            table, within = Variable((side.rows, *map(d.length, indices)), value.dtype), list(map(d.r.typed, indices))
            loads[node] = d.load(table, line, *within)
            (value,) = side.of_rows(d, [value] if side is pairs else swapped_sides(d, [value]))
            terms.append(Term(table, value, (d.input("i"), *within)))
        stages += [Sums(d, side.rows, terms)] if terms else []
    return d.replaced([root], loads)[0], stages
