"""The sinks that fold a vector for each pair, by a second product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hmlp.gate.arrays import Array
from hmlp.jit.cpu import host
from hmlp.jit.ir import F64
from hmlp.microkernels import second_product
from hmlp.microkernels.sweep import Ending
from hmlp.ops.graph import Algebra
from hmlp.ops.masks import adds_products
from hmlp.ops.rewrite import total_of
from hmlp.packing.panels import prepack
from hmlp.problem.problem import Absence, Opened, Problem, Shape, Sink
from hmlp.problem.sinks import folding, merge_into
from hmlp.tape import as_step, full


@dataclass(slots=True)
class Weigh(Sink):
    """out[i, p] = `algebra.reduce` over j, from its identity. No batch axes.

    Besides c0.. and the values x0.., that fold's step may take each weights[j, p] as b, b1.., and i, j, p and block.
    """

    weights: tuple[Array, ...]  # (n, r), native.
    out: tuple[Array, ...]  # (m, r), of any dtype.
    combines_columns = True
    _epilogue = second_product.FoldVectors

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.out

    @property
    def inputs(self) -> tuple[Array, ...]:
        return self.weights

    @property
    def repeats(self) -> int:
        return self.out[0].shape[1]

    def absence(self, algebra: Algebra) -> Absence:
        """A value of 0 leaves the step as quick as it was, but 0 times NaN or infinity is not 0."""
        assert algebra.reduce is not None
        if adds_products(algebra.reduce.step) and all(np.isfinite(weights).all() for weights in self.weights):
            return Absence((0,) * len(algebra.finish.graph.results))
        return Absence(needs_mask=True)

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        fold = problem.algebra.reduce
        assert fold is not None and fold.known != "logaddexp"
        group = second_product.group_for(fold.step.graph, self.repeats, host().isa)
        tail, dtypes = second_product.tail_for(fold.step.graph, self.repeats, group), [w.dtype for w in self.weights]
        return folding(self._epilogue, False, fold)._replace(weights=tuple(dtypes), group=group, tail=tail)

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return self._opened(problem, ending, self._states(problem, ending, lanes, parts))

    def _states(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> list[_RowStates]:
        fold, (m, r) = problem.algebra.reduce, self.out[0].shape
        assert fold is not None and fold.identity is not None
        shape, in_slivers = (parts, m, r + -r % ending.group), parts == 1 and problem.alignment % lanes == 0
        starts = map(np.array, fold.identity, ending.dtypes)
        return [_RowStates(start, shape, lanes, in_slivers) for start in starts]

    def _opened(self, problem: Problem, ending: Ending, states: list[_RowStates]) -> Opened:
        fold, slivers = problem.algebra.reduce, [prepack(weights.T, ending.group) for weights in self.weights]
        assert fold is not None

        def close() -> Problem | None:
            for piece in zip(*map(_RowStates.pieces, states, self.out), strict=True):
                out, parts = zip(*piece, strict=True)
                rest = merge_into(out, parts, total_of(fold), is_sum=fold.known == "add")
            return rest  # With several parts there is one piece.

        flat = [each.reshape(len(each), math.prod(each.shape[1:])) for each in slivers]
        return Opened([*(state.view for state in states), *flat], close, extent=self.repeats)


class _RowStates:
    """A state for each (part, i, p), with room for whole vectors along i.

    `in_slivers` puts all the p of one sliver of lanes together, so that a sweep reads one run of memory. Every
    sweep must then begin at a multiple of `lanes`.
    """

    def __init__(self, start: np.ndarray, shape: tuple[int, int, int], lanes: int, in_slivers: bool) -> None:
        parts, m, columns = shape
        count, size = m // lanes + 1, start.itemsize
        if in_slivers:
            self.memory = full((parts, count, columns, lanes), start[()], start.dtype)
            self.view = as_step(as_strided, self.memory, shape, (0, columns * size, lanes * size))
        else:
            self.memory = full((parts, 1, columns, (count + 1) * lanes), start[()], start.dtype)
            self.view = self.memory[:, 0].swapaxes(1, 2)

    def pieces(self, out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views that cover an (m, r) array, each with its states. Those have the parts as a last axis."""
        (m, r), states = out.shape, self.memory.transpose(1, 3, 2, 0)
        lanes = states.shape[1]
        whole, rest = divmod(m, lanes)
        if whole:
            yield out[: whole * lanes].reshape(whole, lanes, r), states[:whole, :, :r]
        yield out[whole * lanes :], states[whole, :rest, :r]

    def scale(self, factors: np.ndarray) -> None:
        """By one for each (part, i)."""
        parts, count, _, lanes = self.memory.shape
        padded = full((parts, count * lanes), 1, F64)
        padded[:, : factors.shape[1]] = factors
        self.memory *= padded.reshape(parts, count, 1, lanes)


class Softmax(Weigh):
    """A `Weigh` whose fold is a sum, and whose first value is a score. Its step gets softmax(score) in its place.

    Two (m, 1) arrays also get each row's greatest score, and its sum of exp(score - that peak). In a row whose
    scores are all -inf, that sum and all the weights are 0.
    """

    _epilogue = second_product.SoftmaxVectors

    def __init__(self, weights: tuple[Array, ...], out: tuple[Array, ...], peaks: Array, sums: Array) -> None:
        super().__init__(weights, out)
        self.peaks, self.sums = peaks, sums

    def absence(self, algebra: Algebra) -> Absence:
        return super().absence(algebra)._replace(fillers=(-math.inf,))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        states, m = self._states(problem, ending, lanes, parts), len(self.out[0])
        opened, score = self._opened(problem, ending, states), problem.algebra.finish.graph.dtypes[0]
        peaks, sums = full((parts, m + lanes, 1), np.finfo(score).min, score), full((parts, m + lanes, 1), 0, F64)

        def close() -> None:
            assert opened.close is not None
            with np.errstate(all="ignore"):
                self.peaks[...], self.sums[...], shares = softmax_shares(peaks[:, :m], sums[:, :m])
                states[0].scale(shares[..., 0])
            opened.close()

        return opened._replace(arrays=[*opened.arrays, peaks, sums], close=close)


def softmax_shares(peaks: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merges the peaks and the sums of a softmax's parts, which lie along the first axis.

    Also gives each part's share: the factor that turns exp(score - the part's peak) into softmax(score).
    """
    peak = peaks.max(axis=0)
    shares = np.exp(peaks.astype(F64) - peak)
    total = (shares * sums).sum(axis=0)
    return peak, total, shares / np.where(total == 0, 1, total)
