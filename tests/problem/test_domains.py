"""Bands, ranges and picked lines, with every sink."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hmlp
from hmlp.jit.ir import I64
from hmlp.microkernels.sweep import Ending, Epilogue
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from hmlp.problem.domains import Band, Ranges
from hmlp.problem.problem import Opened, Operand, Problem, Sink
from hmlp.problem.sinks import Nearest, Reduce, Store, Within
from hmlp.problem.vector_sinks import Weigh
from hmlp.run import run
from tests.support.problems import F32, blockings, seeds, sizes, whole_numbers
from tests.support.weighing import weighed


@st.composite
def domains(draw):
    """A domain, and the same as a matrix of bools."""
    m, n, rng = draw(sizes), draw(sizes), np.random.default_rng(draw(seeds))
    if draw(st.booleans()):
        low = draw(st.integers(-70, 70))
        high, offsets = low + draw(st.integers(0, 140)), np.arange(n) - np.arange(m)[:, None]
        return Band(low, high), (low <= offsets) & (offsets <= high)
    row_edges, exists, columns, counts = (
        np.sort(rng.integers(0, m + 1, rng.integers(1, 7))),
        np.zeros((m, n), bool),
        [],
        [0],
    )
    for top, bottom in zip(row_edges[:-1], row_edges[1:], strict=True):
        ranges = np.sort(rng.integers(0, n + 1, 2 * rng.integers(4))).reshape(-1, 2).tolist()
        columns, counts = columns + ranges, [*counts, len(ranges)]
        for left, right in ranges:
            exists[top:bottom, left:right] = True
    return Ranges(row_edges, np.cumsum(counts), np.array(columns, np.int64).reshape(-1, 2)), exists


def over_domain(domain, exists, k, seed, sink, trace=gkmm_algebra, **ops):
    """Runs a product of picked lines, whose `opkernel` raises outside the domain. Gives all its values."""
    (m, n), rng = exists.shape, np.random.default_rng(seed)
    a, b = whole_numbers(seed, (m, k), (n, k))
    rows, columns = rng.integers(m, size=m), rng.integers(n, size=n)

    def checked(v, i, j):
        if not exists[i, j]:
            raise ValueError("outside the domain")
        return v

    left, right = Operand((a,)).picked(rows), Operand((b,)).picked(columns)
    if seed % 2:
        left, right = Operand((a[rows],)), Operand((b[columns],))
    problem = Problem(trace(F32, F32, **{"opkernel": checked, **ops}), left, right, sink, domain=domain)
    run(weighed(problem, *sink.weights, *sink.out) if type(sink) is Weigh else problem)
    return a[rows] @ b[columns].T


@settings(max_examples=200)
@given(domains(), sizes, seeds, blockings, st.booleans())
def test_a_domain_is_stored_and_nothing_else(drawn, k, seed, blocking, is_plain):
    (domain, exists), (out,) = drawn, whole_numbers(seed, drawn[1].shape)
    before, ops = out.copy(), {"opkernel": None} if is_plain else {}
    with hmlp.options(blocking=blocking, threads=3):
        values = over_domain(domain, exists, k, seed, Store((out,)), **ops)
    np.testing.assert_array_equal(out, np.where(exists, values, before))


@settings(max_examples=150)
@given(domains(), sizes, seeds, blockings)
@example(
    (Ranges(np.array([16, 26]), np.arange(2), np.array([[0, 1]])), np.isin(np.arange(30), range(16, 26))[:, None]),
    1,
    1,
    hmlp.Blocking(),
)
def test_folds_and_weighted_sums_take_only_the_domain(drawn, k, seed, blocking):
    (domain, exists), (m, n) = drawn, drawn[1].shape
    (weights,), sums, digests, weighted = (
        whole_numbers(seed, (n, 3)),
        np.empty(m, F32),
        np.empty(m, F32),
        np.empty((m, 3)),
    )
    weights[n // 2, 0], digest = np.nan, lambda c, x: (3 * c + x) % 101
    with hmlp.options(blocking=blocking, threads=3):
        values = over_domain(domain, exists, k, seed, Reduce((sums,)), gkrm_algebra, init_c=5)
        over_domain(domain, exists, k, seed, Reduce((digests,)), gkrm_algebra, opreduce=digest, init_c=1)
        over_domain(domain, exists, k, seed, Weigh((weights,), (weighted,)))
    for i, kept in enumerate(exists):
        assert sums[i] == 5 + values[i, kept].sum()
        assert digests[i] == reduce(digest, values[i, kept], 1)
        np.testing.assert_array_equal(weighted[i], (values[i, kept, None] * weights[kept]).sum(axis=0))


@pytest.mark.parametrize("domain", [Band(30, 90), Ranges(np.arange(3), np.arange(3), np.array([[30, 91], [31, 92]]))])
def test_a_fold_of_few_rows_takes_only_the_domain(as_if_large, domain):
    offsets, least = np.arange(200) - np.arange(2)[:, None], np.empty(2, F32)
    exists = (offsets >= 30) & (offsets <= 90)
    with as_if_large():
        values = over_domain(domain, exists, 50, 0, Reduce((least,)), gkrm_algebra, opreduce=min)
    np.testing.assert_array_equal(least, values.min(axis=1, where=exists, initial=np.inf))


@settings(max_examples=150)
@given(domains(), sizes, seeds, blockings, st.integers(1, 5))
def test_searches_take_only_the_domain(drawn, k, seed, blocking, count):
    (domain, exists), m = drawn, len(drawn[1])
    nearest, within = Nearest(np.empty((m, count)), np.empty((m, count), int)), Within(np.full(m, 3, F32), [])
    with hmlp.options(blocking=blocking, threads=3):
        values = over_domain(domain, exists, k, seed, nearest)
        over_domain(domain, exists, k, seed, within)
    for i, kept in enumerate(exists):
        best = sorted(zip(values[i, kept], np.flatnonzero(kept), strict=True)) + [(np.inf, -1)] * count
        assert list(zip(nearest.values[i], nearest.indices[i], strict=True)) == best[:count]
    found = sorted(hit for piece in within.found for hit in zip(*piece, strict=True))
    assert found == [(i, j, values[i, j]) for i, j in np.argwhere(exists & (values <= 3))]


class CountPositive(Epilogue):
    def consume(self, first, rows):
        for row, ((value,),) in self.sweep.finished_rows(first, rows):
            count = self.arrays[0].address + row * self.arrays[0].row_stride
            count.store(count.load(I64) + ((value > 0) & self.sweep.exists(row)).bits().intrinsic("ctpop"))


class Positives(Sink):
    combines_columns, outputs = True, ()

    def ending(self, problem, shape, width):
        return Ending(CountPositive, True, (I64,))

    def open(self, problem, ending, lanes, parts):
        self.counts = np.zeros((parts, problem.shape.m, 1), I64)
        return Opened([self.counts])


@given(domains(), sizes, seeds, blockings)
def test_a_new_epilogue_needs_only_a_sink_that_names_it(drawn, k, seed, blocking):
    (domain, exists), sink = drawn, Positives()
    with hmlp.options(blocking=blocking, threads=2):
        values = over_domain(domain, exists, k, seed, sink)
    np.testing.assert_array_equal(sink.counts.sum(axis=(0, 2)), (exists & (values > 0)).sum(axis=1))
