import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors

import hmlp
from hmlp import Metric, Neighbors, cdist, knn, radius_neighbors
from hmlp.distances.expansion import Expansion
from hmlp.neighbors import functions, selection
from hmlp.pairs.operands import Points

TINY_BLOCKS = hmlp.Blocking(mc=12, nc=16, kc=3)

DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "far": lambda rng, shape: 8192 + rng.standard_normal(shape),
    "lattice": lambda rng, shape: rng.integers(3, size=shape),
    "sparse": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.1),
    "clusters": lambda rng, shape: 1000 * rng.integers(3, size=(shape[0], 1)) + rng.random(shape) / 10,
    "duplicates": lambda rng, shape: rng.random((9, shape[1]))[rng.integers(9, size=shape[0])],
    "shell": lambda rng, shape: np.eye(shape[1])[rng.integers(shape[1], size=shape[0])] + rng.random(shape) / 1e7,
    "tiny": lambda rng, shape: rng.random(shape) * 1e-22,
    "scales": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-30, 30, (shape[0], 1)),
}


def clouds(m, n, d, dtype="f8", kind="normal", seed=0):
    points = DATA[kind](np.random.default_rng(seed), (m + n, d)).astype(dtype)
    return points[:m], points[m:]


def by_sorting(D, k, exclude_self=False):
    indices = np.argsort(D, axis=1, kind="stable")
    if exclude_self:
        indices = indices[indices != np.arange(len(D))[:, None]].reshape(len(D), -1)
    return np.take_along_axis(D, indices[:, :k], axis=1), indices[:, :k]


def assert_same(found, expected):
    assert found[0].dtype == expected[0].dtype and found[1].dtype == np.int64
    assert_array_equal(found[1], expected[1])
    assert_array_equal(found[0], expected[0])


def assert_graph(graph, D, inside):
    assert graph.shape == D.shape and graph.has_canonical_format
    assert_array_equal(np.diff(graph.indptr), inside.sum(axis=1))
    assert_array_equal(graph.indices, np.nonzero(inside)[1])
    assert_array_equal(graph.data, D[inside])


def sieving(patch):
    """Sends small searches the way of large ones, whatever their data."""
    limits = {"LEAST_QUERIES": 1, "LEAST_POINTS_PER_CANDIDATE": 2, "FIRST_CHUNK": 7}
    for name, value in limits.items():
        patch.setattr(selection, name, value)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_ties_go_to_the_lower_index(threads):
    with hmlp.options(threads=threads, blocking=TINY_BLOCKS):
        assert knn([[0]], [[1], [-1], [1], [-1], [0]], 3)[1].tolist() == [[4, 0, 1]]
        assert knn([[0]], [[1], [-1]] * 90 + [[0]], 3)[1].tolist() == [[180, 0, 1]]


def test_a_point_is_left_out_of_its_own_list_by_index():
    X = np.array([[5], [5], [5], [9]])
    assert knn(X)[1].ravel().tolist() == Neighbors(X).knn()[1].ravel().tolist() == [1, 0, 0, 0]
    assert knn(X, X)[1].ravel().tolist() == [0, 0, 0, 3]


def test_infinity_is_a_distance_and_nan_sorts_last():
    assert_same(knn([[0]], [[np.inf], [2]], 2), (np.array([[2, np.inf]]), [[1, 0]]))
    assert_same(knn([[np.inf]], [[np.inf], [2]], 2), (np.array([[np.inf, np.nan]]), [[1, 0]]))
    assert_same(knn([[1, 0]], [[0, 0], [-1, 0]], 2, "cosine"), (np.array([[2, np.nan]]), [[1, 0]]))
    assert knn([[1, np.nan]], [[np.nan, 1], [5, 0], [2, np.nan]], 3, "nan_euclidean")[1].tolist() == [[2, 1, 0]]


def test_sums_that_share_a_root_are_a_tie(monkeypatch):
    sieving(monkeypatch)
    Y = np.float32([[1, 2**-11.5]] + [[1, 0]] * 30)
    assert cdist(Y[:2], Y[:1] * 0, "sqeuclidean").tolist() == [[1 + 2**-23], [1]]
    assert_same(knn(Y[:1] * 0, Y, 2), (np.float32([[1, 1]]), [[0, 1]]))
    Y = np.vstack([Y[[0] * 30], Y[1:3]])
    assert_same(knn(Y[:1] * 0, Y, 2), (np.float32([[1, 1]]), [[0, 1]]))


@pytest.mark.parametrize("metric", ["cityblock", "chebyshev", "jaccard", "hamming", "canberra", "haversine"])
@pytest.mark.filterwarnings("ignore:haversine takes")
def test_any_metric_agrees_with_the_sorted_matrix(metric):
    X, Y = clouds(14, 45, 2 if metric == "haversine" else 7, kind="lattice")
    D, index = cdist(X, Y, metric), Neighbors(Y, metric)
    with hmlp.options(blocking=TINY_BLOCKS):
        assert_same(knn(X, Y, 45, metric), by_sorting(D, 45))
        assert_same(index.knn(X, 4), by_sorting(D, 4))
        assert_graph(index.radius(X, D[0, 0]), D, D <= D[0, 0])


@settings(max_examples=150)
@given(
    kind=st.sampled_from(list(DATA)),
    metric=st.sampled_from(["euclidean", "euclidean", "sqeuclidean", "cosine", "weighted"]),
    dtype=st.sampled_from(["f4", "f4", "f8"]),
    d=st.sampled_from([1, 3, 8, 33]),
    k=st.integers(1, 20),
    among_themselves=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_sieves_change_nothing(kind, metric, dtype, d, k, among_themselves, seed):
    X, Y = clouds(30, 90, d, dtype, kind, seed)
    params = {"w": (np.arange(d) % 5 * 3).astype(dtype)} if metric == "weighted" else {"metric": metric}
    pair = (Y, None) if among_themselves else (X, Y)
    with pytest.MonkeyPatch.context() as patch:
        sieving(patch)
        assert_same(knn(*pair, k, **params), by_sorting(cdist(*pair, **params), k, among_themselves))


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind != "scales"])
def test_the_expansion_bounds_every_other_point(kind):
    X, Y = clouds(50, 200, 48, "f4", kind)
    expansion = Expansion(Points(Y, Y.dtype), None, Y.dtype)
    _, indices, rest = selection.shortlist(expansion.ranking(Points(X, X.dtype)), 5, None)
    bounds = expansion.bounds(Points(X, X.dtype), rest)
    squared = ((X.astype(float)[:, None] - Y) ** 2).sum(axis=2)
    fifth = np.sort(squared)[:, 4]
    np.put_along_axis(squared, indices[:, :-1], np.inf, axis=1)
    assert (bounds <= squared.min(axis=1)).all()
    if kind in ("normal", "far"):
        assert (bounds > 0.9999 * fifth).all()


@pytest.mark.parametrize(("dtype", "base"), [("f4", 8192), ("f8", 2**27)])
def test_a_large_search_is_exact_and_the_same_for_each_query_alone(dtype, base):
    X, Y = clouds(300, 3000, 96, dtype)
    X[5] = Y[7] = base
    Y[7, 50] += 1
    X[6], X[299] = Y[8], 1e30
    found = knn(X, Y, 3)
    assert found[0][5, 0] == 1 and found[0][6, 0] == 0 and np.isfinite(found[0]).all()
    index = Neighbors(Y)
    assert_same(index.knn(X, 3), found)
    for row in (0, 5, 6, 298, 299):
        with hmlp.options(threads=1 + row % 3):
            assert_same(knn(X[[row]], Y, 3), (found[0][[row]], found[1][[row]]))
            assert_same(index.knn(X[[row]], 3), (found[0][[row]], found[1][[row]]))


@pytest.mark.parametrize("metric", ["correlation", "seuclidean", "mahalanobis"])
@pytest.mark.parametrize("d", [12, 2100])
def test_a_query_does_not_depend_on_the_others(monkeypatch, metric, d):
    sieving(monkeypatch)
    X, Y = clouds(20, 60, 12 if metric == "mahalanobis" else d, "f4")
    alone = [knn(x[None], Y, 3, metric) for x in X[:4]]
    assert_same([each[:4] for each in knn(X, Y, 3, metric)], list(map(np.vstack, zip(*alone, strict=True))))


def test_digits_agree_with_scikit_learn():
    X = load_digits().data
    assert_allclose(knn(X, k=4)[0], NearestNeighbors(n_neighbors=4).fit(X).kneighbors()[0])
    theirs = NearestNeighbors(radius=20.1).fit(X).radius_neighbors_graph(mode="distance")
    assert abs(radius_neighbors(X, radius=20.1) - theirs).max() < 1e-9


def test_a_greater_inner_product_is_nearer():
    X, Y = clouds(9, 40, 5, kind="lattice")
    negated, indices = by_sorting(-(X @ Y.T), 6)
    assert_same(knn(X, Y, 6, "inner_product"), (-negated, indices))
    assert_graph(radius_neighbors(X, Y, radius=5, metric="inner_product"), X @ Y.T, X @ Y.T >= 5)


def test_metrics_of_ones_own():
    X, Y = clouds(9, 40, 5, "i4", "lattice")
    penalty = np.arange(40) % 3
    metric = Metric(lambda x, y: abs(x - y), opkernel=lambda v, i, j: v + penalty[j] * i)
    D = cdist(X, Y, metric)
    assert_same(knn(X, Y, 5, metric), by_sorting(D, 5))
    assert_same(Neighbors(Y, metric).knn(X, 5), by_sorting(D, 5))
    assert_graph(radius_neighbors(X, Y, radius=3.5, metric=metric), D, D <= 3.5)
    with pytest.raises(TypeError, match="one real number"):
        knn(X, Y, 1, Metric(lambda x, y: (x, y)))
    with pytest.raises(OverflowError, match="2\\*\\*53"):
        knn([[0]], [[2**60 + 1], [2**60]], 1, Metric(max))


def test_radius_is_inclusive_and_keeps_zeros():
    X, Y = clouds(30, 70, 3, kind="lattice")
    D = cdist(X, Y)
    with hmlp.options(blocking=TINY_BLOCKS):
        for radius in (-1, 0, 2**0.5, np.inf, D[:, 0]):
            assert_graph(radius_neighbors(X, Y, radius=radius), D, D <= np.reshape(radius, (-1, 1)))
    assert_graph(radius_neighbors(Y, radius=0), cdist(Y), (cdist(Y) == 0) & ~np.eye(70, dtype=bool))
    tenth = np.float32([[0.1]])
    assert radius_neighbors(tenth, 0 * tenth, radius=0.1).nnz == 1
    assert radius_neighbors(tenth, 0 * tenth, radius=np.float64(0.1)).nnz == 0


@pytest.mark.parametrize("metric", ["euclidean", "inner_product", Metric(lambda x, y: abs(x - y))])
def test_a_float16_distance_as_the_radius_finds_its_neighbour(metric):
    X, Y = clouds(60, 900, 5, "f2")
    D, radii = cdist(X, Y, metric), knn(X, Y, 200, metric)[0][:, -1]
    for radius in (radii, radii.astype(float) * (1 + 1e-4), float(radii[0]), 0.7):
        limits = radius if np.isscalar(radius) else radius[:, None]
        inside = D >= limits if metric == "inner_product" else D <= limits
        assert_graph(radius_neighbors(X, Y, radius=radius, metric=metric), D, inside)


def test_a_radius_beyond_float16():
    Y = np.float16([[300], [400]])
    assert radius_neighbors(0 * Y[:1], Y, radius=1e5, metric="sqeuclidean").data.tolist() == [90_000]


def test_empty_sets():
    X, Y = clouds(3, 4, 2)
    assert knn(X[:0], Y, 2)[1].shape == (0, 2)
    assert knn(X[:, :0], Y[:, :0], 2)[1].tolist() == [[0, 1]] * 3
    assert radius_neighbors(X[:0], Y, radius=1).shape == (0, 4)
    assert Neighbors(Y[:0]).radius(X, 1).shape == (3, 0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "hamming"])
@pytest.mark.parametrize("dtype", ["f4", ">f8", "?"])
def test_an_index_keeps_its_own_points_for_queries_of_any_dtype(metric, dtype):
    X, Y = clouds(5, 50, 6, dtype, "lattice")
    w, queries = np.arange(6, dtype="f4"), [X, X + np.float64(0.1)]
    expected = [knn(x, Y, 4, metric, w=w) for x in queries]
    index = Neighbors(Y, metric, w=w)
    Y[...], w[...] = 0, 0
    for held in (index, pickle.loads(pickle.dumps(index)), copy.deepcopy(index)):
        for x, result in zip(queries, expected, strict=True):
            assert_same(held.knn(x, 4), result)


def test_an_index_pickles_only_its_points_and_serves_threads():
    X, Y = clouds(40, 3000, 16, "f4")
    index = Neighbors(Y)
    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(lambda k: index.knn(X, k), range(1, 9)), 1):
            assert_same(found, by_sorting(cdist(X, Y), k))
    assert len(pickle.dumps(index)) < Y.nbytes + 1000


def test_no_matrix_is_allocated():
    X, Y = clouds(10_000, 10_000, 8, "f4")
    searches = (lambda: knn(X, Y, 3), lambda: radius_neighbors(X, Y, radius=0.5))
    for search in searches:
        search()
        tracemalloc.start()
        search()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < len(X) * len(Y) / 2


def test_results_too_large_are_refused():
    X = np.zeros((400_000, 1), "f4")
    with pytest.raises(MemoryError, match="GiB"):
        knn(X, X, 400_000)
    with pytest.raises(MemoryError, match="within the radius"):
        radius_neighbors(X, radius=1)


def test_a_chance_hit_in_the_sample_refuses_nothing(monkeypatch):
    monkeypatch.setattr(functions, "_PAIRS_THAT_SURELY_FIT", 0)
    monkeypatch.setattr(functions, "_SAMPLE", 12)
    monkeypatch.setattr("hmlp.gate.outputs._MEMORY", 300 * functions._BYTES_PER_PAIR)
    for count in range(288, 300):  # For several of these, a sampled point meets itself.
        X = np.arange(count, dtype=float)[:, None]
        assert radius_neighbors(X, X, radius=0.5).nnz == count


NAN_IN_ROW_2 = np.array([[0, 0], [0, 0], [0, np.nan]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda X: knn(X, X, 4), ValueError, "k is 4.*only 3"),
        (lambda X: knn(X, k=3), ValueError, "other than the query itself is only 2"),
        (lambda X: knn(X, k=0), ValueError, "at least 1"),
        (lambda X: knn(X, k=1.0), TypeError, "k must be an integer"),
        (lambda X: knn(X, k=np.array([1])), TypeError, "k must be an integer"),
        (lambda X: knn(NAN_IN_ROW_2, X), ValueError, "X has NaN in row 2"),
        (lambda X: knn(X, NAN_IN_ROW_2, metric="seuclidean"), ValueError, "Y has NaN in row 2"),
        (lambda X: knn(X, NAN_IN_ROW_2, metric="mahalanobis"), ValueError, "Y has NaN in row 2"),
        (lambda X: knn(X, np.vstack([np.zeros((40_000, 2)), NAN_IN_ROW_2])), ValueError, "row 40002"),
        (lambda X: radius_neighbors(NAN_IN_ROW_2, radius=1), ValueError, "X has NaN in row 2"),
        (lambda X: radius_neighbors(X, radius=np.nan), ValueError, "radius must"),
        (lambda X: radius_neighbors(X, radius=[1, 2]), ValueError, r"shape \(3,\)"),
        (lambda X: Neighbors(NAN_IN_ROW_2), ValueError, "Y has NaN in row 2"),
        (lambda X: Neighbors(X, "nope"), ValueError, "unknown metric"),
        (lambda X: Neighbors(X).knn(NAN_IN_ROW_2), ValueError, "X has NaN in row 2"),
        (lambda X: Neighbors(X).knn(X[0]), ValueError, r"X\[None\]"),
        (lambda X: Neighbors(X).knn(X.T), ValueError, "same number of coordinates"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 2)))
