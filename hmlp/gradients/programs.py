"""`pairwise` on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

import hmlp.programs.function as plain
from hmlp.gradients import reductions
from hmlp.gradients.calls import Call, Derivative, Layout, Library, is_empty_list
from hmlp.gradients.domains import Pairs, Place, nowhere
from hmlp.gradients.drafts import Arrays, Draft, Variable, bound, drafting
from hmlp.gradients.stages import Score
from hmlp.ops.graph import Op
from hmlp.ops.kinds import COMPUTED, Form
from hmlp.ops.limits import CACHED_TRACES
from hmlp.ops.rewrite import reindexed
from hmlp.ops.trace import Traced
from hmlp.programs.batches import Batch, is_ragged
from hmlp.programs.function import Histogram, TopK
from hmlp.programs.program import program_of, traced
from hmlp.programs.reductions import bin_of, softmax_result, softmax_state, softmax_types


def pairwise(
    library: Library,
    f: Any,
    X: Any,
    Y: Any = None,
    reduce: str | TopK | Histogram | None = None,
    *,
    mask: Any = None,
    blocks: Any = None,
    boxsize: Any = None,
) -> Any:
    plain.check_arguments(Y, reduce, mask, blocks)
    if is_empty_list(X, Y):
        return []
    lists = [side for side in (X, Y) if is_ragged(side)]
    if all(len({(x.dtype, tuple(x.shape[1:])) for x in side if hasattr(x, "dtype")}) <= 1 for side in lists):
        return _of_one_kind(Call(library), f, X, Y, reduce, mask, blocks, boxsize)
    x, y = ([np.empty((0, 0))] * len(side) if is_ragged(side) else np.empty((0, 0)) for side in (X, Y))
    member = lambda side, n: side[n] if is_ragged(side) else side
    return [
        _of_one_kind(Call(library), f, member(X, n), member(Y, n), reduce, mask, blocks, boxsize, n)
        for n in range(Batch(x, y).count)
    ]


def _of_one_kind(
    call: Call, f: Any, X: Any, Y: Any, reduce: Any, mask: Any, blocks: Any, boxsize: Any, first_batch: int = 0
) -> Any:
    """All the members have one dtype and one width."""

    def numbered(op: Op) -> Op:
        return reindexed(op, {"batch": first_batch}) if first_batch else op

    layout, blocks = Layout(call, X, Y), call.blocks(blocks)
    function = traced(call.traceable(f), layout.x, layout.y, boxsize=call.constant(boxsize, "boxsize"))
    function, mask = function._replace(op=numbered(call.op(function.op))), call.mask(mask)
    pairs = layout.pairs(mask and numbered(mask), blocks)
    plain.check_enough_points(reduce, layout.batch)
    job = _Job(layout, pairs, function, reduce)
    outputs = [call.output(shape, dtype) for shape, dtype in job.types()]
    kept = (1,) if isinstance(reduce, TopK) else tuple(range(len(outputs))) * (reduce in ("logsumexp", "softmax"))
    results = call.results(outputs, job.compute, lambda cotangents, _: job.derivative(outputs, cotangents), kept)
    if isinstance(reduce, Histogram):
        return layout.batch.by_members(results[0])
    return layout.given(list(map(layout.by_pairs if reduce is None else layout.by_rows, results)), job.is_tuple)


@lru_cache(CACHED_TRACES)
def _without_points(form: Form, lengths: tuple[int | None, ...], reduce: Any) -> Any:
    """The result for a function of that form. It checks that the form suits the reduction, and shows the dtypes."""
    with drafting() as d:
        function = Traced(d.op([d.number(0, COMPUTED[kind]) for kind, _ in form.types]), form, (), lengths)
    return plain.reduced(function, Batch(nowhere(0), nowhere(0)), reduce)


class _Job:
    def __init__(self, layout: Layout, pairs: Pairs, function: Traced, reduce: Any) -> None:
        self.layout, self.pairs, self.function, self.reduce = layout, pairs, function, reduce
        is_one = reduce == "softmax" or isinstance(reduce, Histogram)
        self.is_tuple = isinstance(reduce, TopK) or (function.form.is_tuple and not is_one)
        # A softmax also gives the logarithm of each row's sum, which saves the backward pass from finding it.
        self.has_hint = reduce == "softmax" and pairs.blocks is None

    def _bound(self, arrays: Arrays) -> Traced:
        return self.function._replace(op=bound(self.function.op, arrays))

    def types(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The outputs' shapes and dtypes."""
        layout, batch = self.layout, self.layout.batch
        empty = _without_points(self.function.form, self.function.lengths, self.reduce)
        if isinstance(self.reduce, Histogram):
            return [((batch.count, *empty.shape), empty.dtype)]
        leading = layout.matrix_shape if self.reduce is None else (batch.rows,)
        found = [
            ((*leading, *x.shape[1 + (self.reduce is None) :]), x.dtype) for x in (empty if self.is_tuple else [empty])
        ]
        return found + [((batch.rows,), np.dtype(np.float64))] * self.has_hint

    def compute(self, arrays: Arrays) -> list[np.ndarray]:
        (X, Y), function = self.layout.points(arrays), self._bound(arrays)
        mask = self.pairs.mask and bound(self.pairs.mask, arrays)
        if self.pairs.blocks:
            result = plain.reduced_in_blocks(function, X, X if Y is None else Y, *self.pairs.blocks, self.reduce, mask)
        elif self.has_hint:
            with program_of(function, Batch(X, Y), mask=mask) as program, np.errstate(divide="ignore"):
                peaks, sums, means = softmax_state(program)
                return [softmax_result(sums, means, *softmax_types(program)), peaks + np.log(sums)]
        else:
            result = plain.pairwise(function, X, Y, self.reduce, mask=mask)
        return self.layout.flat_results(result, self.is_tuple)

    def _members(self, d: Draft, place: Place) -> list[Any]:
        return self.layout.members(d, self.function.op, place)

    def derivative(self, outputs: Sequence[Variable], cotangents: Sequence[Any]) -> Derivative:
        pairs, reduce = self.pairs, self.reduce
        if reduce is None:
            return reductions.of_matrix(self.layout, pairs, self._members, cotangents)
        if reduce == "sum":
            return reductions.of_sum(pairs, self._members, cotangents)
        if isinstance(reduce, TopK):
            return reductions.of_winners(pairs, self._members, outputs[1], cotangents[:1])
        if isinstance(reduce, Histogram):
            return reductions.loss_of(pairs, lambda d, place: self._binned(d, place, cotangents[0]))
        if reduce == "softmax":
            hint = outputs[1] if self.has_hint else None
            return (
                reductions.of_mean(pairs, self._scored, cotangents[0], outputs[0], hint)
                if cotangents[0]
                else Derivative()
            )
        return reductions.joined(self._of_member(n, outputs[n], g) for n, g in enumerate(cotangents) if g)

    def _of_member(self, number: int, result: Variable, cotangent: Variable) -> Derivative:
        function = reductions.member(self._members, number)
        if self.reduce != "logsumexp":
            return reductions.of_extreme(self.pairs, function, [cotangent], self.reduce)
        score = lambda d, place: Score(function(d, place)[0].astype(result.computed))
        return reductions.of_logsumexp(self.pairs, score, cotangent, result)

    def _scored(self, d: Draft, place: Place) -> tuple[Score, Any]:
        score, value = self._members(d, place)
        dtype = np.result_type(score.dtype, value.real.dtype)
        return Score(score.astype(dtype if dtype.kind == "f" else np.float64)), value

    def _binned(self, d: Draft, place: Place, cotangent: Variable) -> Any:
        value, weight = self._members(d, place)
        counted = bin_of(value, self.reduce.edges)
        return np.where(counted > 0, d.load(cotangent, place.batch, counted - 1, where=counted > 0) * weight, 0)
