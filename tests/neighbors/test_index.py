"""An index of narrow points, and one that grows."""

import copy
import multiprocessing
import os
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial import distance

import hmlp
from hmlp import Neighbors, knn
from hmlp.gkmx import dots
from hmlp.neighbors import selection
from hmlp.pairs import embeddings
from hmlp.pruning import plan, tables
from tests.support.problems import seeds


def points(seed, count, width, dtype):
    """Bytes come from their whole range, with many at its ends."""
    rng = np.random.default_rng(seed)
    if dtype == "bfloat16":
        return rng.standard_normal((count, width)).astype(pytest.importorskip("ml_dtypes").bfloat16)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal((count, width)).astype(dtype)
    low = np.iinfo(dtype).min
    return rng.integers(low - 40, low + 296, (count, width)).clip(low, low + 255).astype(dtype)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def as_large(patch):
    patch.setattr(dots, "LEAST_TERMS", 0)
    for name, value in {"LEAST_QUERIES": 1, "LEAST_POINTS_PER_CANDIDATE": 2, "FIRST_CHUNK": 7}.items():
        patch.setattr(selection, name, value)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("x_dtype", "y_dtype", "width"), [("i1", "i1", 40), ("u1", "u1", 23), ("u1", "i1", 20)])
def test_bytes_give_the_bits_of_float64(monkeypatch, metric, x_dtype, y_dtype, width):
    X, Y = points(0, 40, width, x_dtype), points(1, 90, width, y_dtype)
    Y[3], Y[50], Y[7], X[2] = Y[60], Y[60], 0, 0
    X[1] = Y[60].astype(x_dtype)
    x, y, mask = X.astype(float), Y.astype(float), lambda i, j: (i + j) % 3 > 0 and (i != 5 or j < 3)
    expected = [knn(x, y, 4, metric), knn(x, y, 1, metric), knn(x, y, 4, metric, mask=mask), knn(y, None, 2, metric)]
    matrix = hmlp.cdist(x, y, metric)
    as_large(monkeypatch)
    index = Neighbors(Y, metric)
    found = [index.knn(X, 4), knn(X, Y, 1, metric), index.knn(X, 4, mask=mask), index.knn(None, 2)]
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)
    assert_same(index.knn(X[:2].tolist(), 4), [each[:2] for each in expected[0]])
    assert_array_equal(hmlp.cdist(X, Y, metric), matrix, strict=True)
    inside = matrix >= matrix[0, 0] if metric == "inner_product" else matrix <= matrix[0, 0]
    assert_array_equal(index.radius(X, matrix[0, 0]).toarray(), np.where(inside, matrix, 0))


def test_the_longest_distances_of_bytes_do_not_overflow():
    for width in (14_639, 14_640, 40_000):
        X, Y = np.full((2, width), 255, np.uint8), np.full((3, width), -128, np.int8)
        assert (Neighbors(Y, "sqeuclidean").knn(X, 3)[0] == width * 383**2).all()
        assert (hmlp.cdist(X, X, "inner_product") == width * 255**2).all()


def test_batches_and_condensed_distances_of_bytes():
    X = points(0, 60, 20, "i1")
    assert_array_equal(hmlp.pdist(X), distance.pdist(X))
    for stack in (X[None], X.reshape(2, 30, 20)):
        assert_same(knn(stack, k=2), knn(stack.astype(float), k=2))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "i1"])
def test_narrow_points_give_the_bits_of_float32(as_if_large, monkeypatch, metric, dtype):
    X, Y = points(0, 30, 37, "f4"), points(1, 150, 37, dtype)
    expected = knn(X, Y.astype("f4"), 3, metric)
    as_large(monkeypatch)
    index = Neighbors(Y, metric)
    with as_if_large():
        assert_same(index.knn(X, 3), expected)
        monkeypatch.setattr(selection, "LEAST_QUERIES", 2)
        assert_same(index.knn(X[:1], 3), [each[:1] for each in expected])  # Widened in registers.


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize("metric", ["seuclidean", "hamming", hmlp.Metric(max), lambda x, y: abs(x - y).max()])
def test_bfloat16_with_any_metric(metric, width):
    Y = points(0, 30, width, "bfloat16")
    index = Neighbors(Y[:20], metric)
    assert_same(index.knn(None, 2), knn(Y[:20].astype("f4"), None, 2, metric))
    index.add(Y[20:])
    assert_same(copy.deepcopy(index).knn(Y, 2), index.knn(Y, 2))
    assert "30 bfloat16 points" in repr(index)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("dtype", ["i1", "f2", "bfloat16", "f4"])
def test_an_index_holds_one_copy(metric, dtype):
    Y = points(0, 4000, 256, dtype)

    def grown():
        index = Neighbors(Y[:2000], metric)
        for part in np.split(Y[2000:], 10):
            index.add(part)
            index.knn(Y[:1].astype("f4"))
        return index

    grown()
    tracemalloc.start()
    index = grown()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(index) == len(Y) and Y.nbytes <= held < 1.25 * Y.nbytes


GROWING = [
    ("euclidean", "f4", 3, {}),
    ("euclidean", "i1", 20, {}),
    ("cosine", "f2", 20, {}),
    ("cosine", "f8", 3, {}),
    ("correlation", "f4", 20, {}),
    ("hamming", "u1", 8, {"packed": True}),
    ("hamming", "u1", 3, {"packed": True}),
    ("cityblock", "f8", 3, {"w": [1, 0, 2], "boxsize": 2}),
    ("mahalanobis", "f8", 3, {"VI": np.eye(3) + 0.25}),
]


@settings(max_examples=80)
@given(st.sampled_from(GROWING), st.lists(st.integers(0, 40), min_size=2, max_size=6), seeds)
def test_a_grown_index_equals_a_fresh_one(case, cuts, seed):
    metric, dtype, width, params = case
    ends = np.cumsum(cuts)
    X, Y = np.split(points(seed, 5 + ends[-1], width, dtype), [5])
    index = Neighbors(Y[: ends[0]], metric, **params)
    for begin, end in zip(ends, ends[1:], strict=False):
        index.add(part := Y[begin:end].copy(order="F"))
        part[...] = 0
        assert len(index) == end
        if end > 3 and (seed + end) % 3:
            assert_same(index.knn(X, 3), knn(X, Y[:end], 3, metric, **params))
            assert_same(index.knn(None, 2), knn(Y[:end], None, 2, metric, **params))


@pytest.mark.parametrize(("metric", "dtype"), [("euclidean", "f2"), ("inner_product", "f4"), ("cosine", "f4")])
def test_a_tree_keeps_serving_the_old_points(monkeypatch, metric, dtype):
    X, Y = np.split(np.random.default_rng(0).integers(-9, 9, (6100, 2)).astype(dtype), [40])  # With ties and zeros.
    Y[6001], sign, radius = 0, *((-1, 100) if metric == "inner_product" else (1, 0))
    mask = lambda i, j: (i + j) % 3 > 0 and (i != 5 or j == 6001 or j == 9)
    index, sizes, order = Neighbors(Y[:6000], metric), [], tables.kd_order
    monkeypatch.setattr(tables, "kd_order", lambda keys, *rest: sizes.append(len(keys[0])) or order(keys, *rest))
    monkeypatch.setattr(plan, "LEAST_WORK", 0)
    monkeypatch.setattr(selection, "_LEAST_PAIRS_FOR_A_TREE", 0)
    index.knn(X, 4)
    for end in (6002, 6060):
        index.add(Y[len(index) : end])
        matrix = hmlp.cdist(X.astype("f4"), Y[:end], metric)
        exists = np.fromfunction(np.vectorize(mask), matrix.shape)
        best = np.lexsort((sign * matrix, ~exists))[:, :4]
        assert_array_equal(index.knn(X, 4, mask=mask)[1], np.where(np.take_along_axis(exists, best, 1), best, -1))
        graph, inside = index.radius(X, radius), sign * matrix <= sign * radius
        assert_same((graph.indices, graph.data), (inside.nonzero()[1].astype("i4"), matrix[inside]))
        assert isinstance(graph, csr_array) and graph.shape == matrix.shape
    assert [size for size in sizes if size > 100] == [6000]
    monkeypatch.setattr(hmlp.neighbors.index, "_TREE_PAIRS", 1)
    assert_array_equal(index.knn(X, 4)[1], (sign * matrix).argsort(kind="stable")[:, :4])
    assert [size for size in sizes if size > 100] == [6000, 6060]


def test_a_given_vi_is_seldom_applied_again(monkeypatch):
    Y, VI, rows, products = points(0, 1100, 3, "f8"), np.eye(3) + 0.25, [], embeddings.inner_products
    expected = [knn(Y[:2], Y[:end], 3, "mahalanobis", VI=VI) for end in range(1004, 1101, 4)]
    index = Neighbors(Y[:1000], "mahalanobis", VI=VI)
    monkeypatch.setattr(embeddings, "inner_products", lambda a, b: rows.append(len(a)) or products(a, b))
    for part, fresh in zip(np.split(Y[1000:], 25), expected, strict=True):
        index.add(part)
        assert_same(index.knn(Y[:2], 3), fresh)
    assert [count for count in rows if count > 4] == [1024, 1088]


def test_a_search_that_another_overtakes_leaves_no_stale_points(monkeypatch):
    """One search is preparing the first 40 points when more come, and a second search begins."""
    Y, laid_out, measure = points(0, 50, 3, "f8"), hmlp.neighbors.index._laid_out, hmlp.neighbors.index.Index._measure
    index, (has_begun, may_end) = Neighbors(Y[:0]), (threading.Event() for _ in range(2))
    index.add(Y[:40])
    slow = threading.Thread(target=index.knn, args=[Y[:1]])

    def waiting(*arguments):
        if threading.current_thread() is slow:
            has_begun.set(), may_end.wait()
        return laid_out(*arguments)

    def letting_it_end(*arguments):
        may_end.set(), slow.join()
        return measure(*arguments)

    monkeypatch.setattr(hmlp.neighbors.index, "_laid_out", waiting)
    slow.start(), has_begun.wait()
    index.add(Y[40:])
    monkeypatch.setattr(hmlp.neighbors.index.Index, "_measure", letting_it_end)
    assert index.knn(Y[-1:])[1] == 49


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_child_forked_during_an_add_can_search():
    index = Neighbors([[0.0], [1.0]])
    child = multiprocessing.get_context("fork").Process(target=index.knn, daemon=True)
    index.knn()
    with index._index._locks[os.getpid()]:
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("metric", "old", "new"),
    [
        ("euclidean", np.float32([[1] * 20, [2] * 20]), np.float32([[1e30] * 20, [1e-30] * 20])),
        ("cosine", np.float64([[1] + [2] * 19]), np.float64([[1e300] + [2e300] * 19, [1e-320] + [0] * 19])),
        ("euclidean", np.int64([[1], [2]]), np.int64([[2**60 + 1], [2**60]])),
    ],
)
def test_new_points_may_be_of_another_magnitude(metric, old, new):
    for first, second in ((old, new), (new, old)):
        index, both = Neighbors(first, metric), np.vstack([first, second])
        index.knn(old), index.knn(new)
        index.add(second)
        for X in (0 * old + 1, new):
            assert_same(found := index.knn(X, len(both)), knn(X, both, len(both), metric))
            assert np.isfinite(found[0]).all()


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
@pytest.mark.parametrize("begins_empty", [False, True])
def test_a_default_estimate_stays_the_first(metric, begins_empty):
    X, first, more = points(0, 5, 3, "f8"), points(1, 20, 3, "f8"), 9 * points(2, 20, 3, "f8")
    estimate = {"V": first.var(axis=0, ddof=1)} if metric == "seuclidean" else {"VI": np.linalg.inv(np.cov(first.T))}
    index = Neighbors(first[:0] if begins_empty else first, metric)
    if begins_empty:
        with pytest.raises(ValueError, match="cannot be estimated"):
            index.add(first[:1])
        index.add(first)
    index.add(more)
    for held in (index, pickle.loads(pickle.dumps(index))):
        for x in (X, X.astype("f4")):
            assert_allclose(
                held.knn(x, 40)[0], np.sort(distance.cdist(x, np.vstack([first, more]), metric, **estimate))
            )


@pytest.mark.parametrize(
    ("dtype", "new", "error", "message"),
    [
        ("f4", np.ones((2, 3), "f4"), ValueError, r"2 coordinates.*\(2, 3\)"),
        ("f4", np.ones(2, "f4"), ValueError, r"Y\[None\]"),
        ("f4", np.ones((2, 2)), TypeError, "dtype float64.*float32"),
        ("f4", [[0.1, 1]], TypeError, "cannot hold"),
        ("f4", [[1j, 1]], TypeError, "cannot hold"),
        ("f2", np.float16([[1, 1], [1, np.nan]]), ValueError, "NaN in row 1"),
        ("f2", np.vstack([np.ones((5000, 2)), [[-np.nan, 1]]], dtype="f2"), ValueError, "NaN in row 5000"),
        ("i1", np.ones((2, 2), "u1"), TypeError, "dtype uint8.*int8"),
        ("i1", [[128, 0]], TypeError, "cannot hold"),
        ("u1", [[-1, 0]], TypeError, "cannot hold"),
        ("f8", np.int64([[2**60 + 1, 0]]), TypeError, "cannot hold"),
        ("bfloat16", np.ones((2, 2), "f2"), TypeError, "dtype float16.*bfloat16"),
        ("bfloat16", [[257, 0]], TypeError, "cannot hold"),
    ],
)
def test_a_bad_add_changes_nothing(dtype, new, error, message):
    index = Neighbors(points(0, 4, 2, dtype))
    before = pickle.dumps(index)
    with pytest.raises(error, match=message):
        index.add(new)
    assert len(index) == 4 and pickle.dumps(index) == before


@pytest.mark.parametrize("dtype", ["i1", "f2", "bfloat16", "f8"])
def test_an_add_takes_what_fits(dtype):
    index = Neighbors(points(0, 0, 2, dtype))
    for new in ([[3, -4]], np.int8([[6, 8]]), [[0.0, 1.0]], np.empty((0, 2), "i1")):
        index.add(new)
    assert index.knn([[0, 0]], 3)[0].tolist() == [[1, 5, 10]]


@pytest.mark.parametrize("metric", ["sqeuclidean", "hamming"])
def test_a_search_sees_whole_adds(metric):
    Y = points(0, 7 * 40, 20, "i1") if metric == "sqeuclidean" else points(0, 7 * 40, 20, "i1") > 0
    index, everything, sizes = Neighbors(Y[:7], metric), hmlp.cdist(Y[:1], Y, metric)[0], []

    def search():
        while not sizes or sizes[-1] < len(Y):
            least, row = len(index), index.radius(Y[:1], np.inf)
            is_right = row.shape[1] >= least and np.array_equal(row.data, everything[: row.shape[1]])
            sizes.append(row.shape[1] if is_right else len(Y) + 1)

    threads = [threading.Thread(target=search) for _ in range(3)]
    for thread in threads:
        thread.start()
    for part in np.split(Y[7:], 39):
        index.add(part)
        index.knn(Y[:1])
    for thread in threads:
        thread.join()
    assert sizes and not any(size % 7 for size in sizes)
