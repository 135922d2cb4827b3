"""Every sink, on all pairs."""

from operator import add

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import hmlp
from hmlp.ops.algebra import gkrm_algebra
from hmlp.problem.domains import Band
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Condense, Nearest, Reduce, Within
from hmlp.run import run
from tests.support.problems import F32, blockings, product, seeds, sizes, whole_numbers
from tests.support.weighing import weighed


@given(sizes, sizes, seeds, blockings)
def test_condensed_store(n, k, seed, blocking):
    (a,), out = whole_numbers(seed, (n, k)), np.full(n * (n - 1), np.nan, F32)
    with hmlp.options(blocking=blocking):
        run(product(a, a, Condense((out[::2],), [len(a)]))._replace(domain=Band(1)))
    np.testing.assert_array_equal(out[::2], (a @ a.T)[np.triu_indices(n, 1)])
    assert np.isnan(out[1::2]).all()


@given(st.sampled_from([1, 3, 40]), st.integers(1, 200), st.sampled_from([2, 50]), seeds, st.booleans())
def test_regrouped_reductions_take_the_start_once_and_keep_nan_rules(as_if_large, m, n, k, seed, adds):
    a, b, start = whole_numbers(seed, (m, k), (n, k), (m,))
    start[0], b[-1, 0] = (1, 1) if adds else (np.nan, np.nan)
    algebra, out = gkrm_algebra(F32, F32, opreduce=add if adds else min), np.empty(m, F32)
    with as_if_large(), hmlp.options(blocking=hmlp.Blocking(), threads=2):
        run(Problem(algebra, Operand((a,)), Operand((b,)), Reduce((out,), (start,))))
    rows = np.column_stack([start, a @ b.T])
    np.testing.assert_array_equal(out, [(sum if adds else min)(row) for row in rows])


@given(sizes, st.integers(1, 150), sizes, st.integers(1, 15), seeds, blockings, st.sampled_from(["f4", "f8"]))
def test_weigh(as_if_large, m, n, k, columns, seed, blocking, dtype):
    a, b, weights, out = whole_numbers(seed, (m, k), (n, k), (n, columns), (m, columns), dtype=dtype)
    with as_if_large(), hmlp.options(blocking=blocking, threads=2):
        run(weighed(product(a, b, None), weights, out))
    np.testing.assert_array_equal(out, a @ b.T @ weights)


@given(sizes, st.integers(2, 150), sizes, seeds, blockings, st.integers(1, 3), st.data())
def test_nearest_and_within(m, n, k, seed, blocking, threads, data):
    a, b, limits = whole_numbers(seed, (m, k), (n, k), (m,))
    b[n // 2, 0], skip, count = np.nan, np.arange(m) % n, data.draw(st.integers(1, n - 1))
    nearest, within = Nearest(np.empty((m, count)), np.empty((m, count), int), skip), Within(limits, [], skip)
    with hmlp.options(blocking=blocking, threads=threads):
        for sink in (nearest, within):
            run(product(a, b, sink))
    values = a @ b.T
    order = np.array([row[row != own][:count] for row, own in zip(values.argsort(stable=True), skip, strict=True)])
    np.testing.assert_array_equal(nearest.indices, order)
    np.testing.assert_array_equal(nearest.values, np.take_along_axis(values, order, 1))
    found = sorted(hit for piece in within.found for hit in zip(*piece, strict=True))
    assert found == [(i, j, values[i, j]) for i, j in np.argwhere(values <= limits[:, None]) if j != skip[i]]
