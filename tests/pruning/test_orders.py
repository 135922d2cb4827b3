"""The k-d order of points, and the order within a sparse matrix's rows."""

import numpy as np
import pytest

import hmlp
from hmlp.pruning.order import LEAF, kd_order
from hmlp.pruning.rows import sort_each_row
from tests.support.pruning import assert_same, clustered, on_grid

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_is_split(order):
    """Every node's left child lies at or below its cut, and its right child begins there."""
    for node, (axis, cut) in enumerate(zip(order.axes, order.cuts, strict=True)):
        leaves = (node + 1) & -(node + 1)
        keys = order.keys[axis, (node + 1 - leaves) // 2 * LEAF :][: leaves * LEAF]
        left, right = keys[: leaves * LEAF // 2], keys[leaves * LEAF // 2 :]
        if leaves > 1 and len(right):
            assert left.max() <= cut == right.min()


@pytest.mark.parametrize("count", [1, 7, 8, 9, 16, 17, 129, 4096, 8192 + 3, 20_001])
@pytest.mark.parametrize("make", [clustered, on_grid, lambda count: np.ones((count, 1))])
def test_kd_order(make, count):
    points = make(count)
    with hmlp.options(threads=1):
        order = kd_order(points.T)
    assert_same(np.sort(order.lines), np.arange(count))
    assert_same(order.keys, points[order.lines].T)
    assert_is_split(order)
    with hmlp.options(threads=3):
        assert_same(kd_order(points.T), order)


@pytest.mark.parametrize("values", [[np.nan], [np.inf, -np.inf], [1.7e308], [1.7e308, -1.7e308]], ids=str)
def test_kd_order_of_extreme_keys(values):
    points = clustered(300)
    points[::3, 1] = np.resize(values, 100)
    order = kd_order(points.T)
    assert_same(np.sort(order.lines), np.arange(300))
    assert_is_split(order)


@pytest.mark.parametrize("lengths", [[0], [0, 0, 1, 31, 32, 33, 0, 511, 512, 513, 0], [0, 300_000, 0, *[500] * 600, 0]])
@pytest.mark.parametrize(("index", "real"), [("i4", "f4"), ("i8", "f8")])
def test_sort_each_row(lengths, index, real):
    rng, edges = np.random.default_rng(0), np.append(0, np.cumsum(lengths))
    columns = np.concatenate([3 * rng.permutation(length) for length in lengths]).astype(index)
    values = rng.random(len(columns)).astype(real)
    order = np.lexsort((columns, np.arange(len(lengths)).repeat(lengths)))
    expected = columns[order], values[order]
    sort_each_row(edges, columns, values)
    assert_same((columns, values), expected)
