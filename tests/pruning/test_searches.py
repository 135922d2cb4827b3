"""Neighbour searches that skip pairs give the bits, and the order of ties, of those that do not."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hmlp
from hmlp import run
from hmlp.pruning import tables
from tests.support.pruning import (
    MASK,
    SORTED,
    all_pairs,
    assert_as_all_pairs,
    assert_same,
    clustered,
    forced,
    on_grid,
    skipping,
    squared_distances,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = clustered(150), clustered(700, seed=1)


def nearest(distances, k, exists=True):
    """By a stable sort, with NaN last and then the pairs that do not exist."""
    absent = ~np.broadcast_to(exists, distances.shape)
    order = np.lexsort((distances, absent))[:, :k]
    absent, values = (np.take_along_axis(each, order, 1) for each in (absent, distances))
    return np.where(absent, np.inf, values), np.where(absent, -1, order)


def assert_graph(graph, distances, is_hit):
    np.testing.assert_array_equal(graph.indptr, np.append(0, is_hit.sum(axis=1).cumsum()))
    np.testing.assert_array_equal(graph.indices, is_hit.nonzero()[1])
    np.testing.assert_array_equal(graph.data, distances[is_hit])


def both_searches(X, Y, radius, k=4, **keywords):
    assert_as_all_pairs(lambda: hmlp.knn(X, Y, k, **keywords))
    assert_as_all_pairs(lambda: hmlp.radius_neighbors(X, Y, radius=radius, **keywords))


def with_entries(points, *values):
    points = points.copy()
    for n, value in enumerate(values):
        points[3 + n :: 41, n % 2] = value
    return points


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 700, 3), (2, 600, 1), (3, 9, 9), (7, 8, 8), (8, 17, 1), (9, 15, 2), (15, 16, 5), (16, 129, 129), (17, 127, 7)]
    + [(33, 513, 256), (257, 65, 4), (1100, 300, 2), (40, 7, 3)],
)
def test_sizes_with_many_ties(m, n, k):
    X, Y = on_grid(m), on_grid(n, seed=1)
    distances = np.sqrt(squared_distances(X, Y))
    with skipping():
        assert_same(hmlp.knn(X, Y, k), nearest(distances, k))
    with skipping():
        assert_graph(hmlp.radius_neighbors(X, Y, radius=5), distances, distances <= 5)


def test_a_point_is_not_its_own_neighbour_but_its_duplicate_is():
    X = on_grid(500)
    distances, is_other = np.sqrt(squared_distances(X, X)), ~np.eye(500, dtype=bool)
    with skipping():
        assert_same(hmlp.knn(X, k=5), nearest(distances, 5, is_other))
    with skipping():
        assert_graph(hmlp.radius_neighbors(X, radius=0), distances, is_other & (distances == 0))


def test_a_radius_for_each_query_at_and_beside_a_distance():
    X, Y = on_grid(90), on_grid(900, seed=1)
    distances = np.sqrt(squared_distances(X, Y))
    radii = np.sort(distances)[:, 30]
    radii[::3] = np.nextafter(radii[::3], 0)
    radii[:6] = np.inf, -1, 0, 1e200, 1e-200, -np.inf
    with skipping():
        assert_graph(hmlp.radius_neighbors(X, Y, radius=radii), distances, distances <= radii[:, None])


def test_no_pair_within_the_radius():
    assert_as_all_pairs(lambda: hmlp.radius_neighbors(X, Y + 5, radius=0.1))


def test_more_neighbours_than_a_descent_keeps():
    X, Y = on_grid(40), on_grid(400, seed=1)
    distances = np.sqrt(squared_distances(X, Y))
    with forced() as routes:
        assert_same(hmlp.knn(X, Y, 257), nearest(distances, 257))
    assert not routes
    with skipping(MASK):
        found = hmlp.knn(X, Y, 257, mask=lambda i, j: j < 10 * i)
    assert_same(found, nearest(distances, 257, np.arange(400) < 10 * np.arange(40)[:, None]))


def test_points_that_are_all_equal():
    with forced():
        found = hmlp.knn(np.ones((40, 3)), np.ones((300, 3)), 3)
    assert_same(found, (np.zeros((40, 3)), np.tile([0, 1, 2], (40, 1))))


LAYOUTS = {
    "line": lambda P: P[:, :1] * [1, 2, 0],
    "outlier": lambda P: with_entries(P, 1e30),
    "overflowing": lambda P: with_entries(P, 1.7e308, -1.7e308, 1.7e308),
    "infinite": lambda P: with_entries(P, np.inf, -np.inf, -np.inf),
    "tiny": lambda P: with_entries(P, 1e-200, 5e-324),
    "float32": lambda P: P.astype("f4"),
    "float16": lambda P: P.astype("f2"),
    "swapped": lambda P: P.astype(">f8"),
    "strided": lambda P: np.asfortranarray(P.repeat(2, axis=0))[::-2, ::-1],
    "wide": lambda P: (P * 9).astype(np.int64) + 2**60,
    "bool": lambda P: P > 0.5,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    both_searches(LAYOUTS[layout](X), LAYOUTS[layout](Y), 0.1)


def test_nan_distances_come_last():
    X, Y = on_grid(50), on_grid(60, seed=1)
    X[::7, 0] = Y[2:, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = nearest(np.sqrt(squared_distances(X, Y)), 5)
    assert np.isnan(expected[0]).any()
    with skipping():
        assert_same(hmlp.knn(X, Y, 5), expected)


SHIFTS = np.random.default_rng(2).random(700) / 10
METRICS = {
    "cityblock": {"metric": "cityblock"},
    "chebyshev": {"metric": "chebyshev"},
    "weights": {"metric": "minkowski", "p": 3, "w": [2, 0, 0.5]},
    "mahalanobis": {"metric": "mahalanobis"},
    "cosine": {"metric": "cosine"},
    "box": {"boxsize": [0.7, np.inf, 0.3]},
    "ops": {"metric": hmlp.Metric(lambda x, y: abs(x - y), opkernel=lambda v, i, j: v + SHIFTS[j] - SHIFTS[i])},
    "function": {"metric": lambda x, y: np.sqrt(abs(x - y).max() - 0.01)},
}


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    both_searches(X, Y, 0.1, **METRICS[name])


def test_greater_is_nearer():
    both_searches(X, Y, 1.5, metric="inner_product")


def test_haversine_across_the_poles_and_the_date_line():
    rng = np.random.default_rng(0)
    both_searches(rng.uniform(-1, 1, (600, 2)) * [np.pi / 2, np.pi], None, 0.2, metric="haversine")


def test_missing_coordinates():
    both_searches(with_entries(X, np.nan, np.nan), with_entries(Y, np.nan), 0.1, metric="nan_euclidean")


@pytest.mark.parametrize("offset", [0, 1, -3, 1000, 1e9])
def test_a_periodic_box_with_points_on_its_faces_and_outside(offset):
    X, Y = on_grid(100) + 12 * offset, on_grid(500, seed=1)
    gaps = (X[:, None] - Y) % 8
    distances = np.sqrt((np.minimum(gaps, 8 - gaps) ** 2).sum(axis=2))
    with skipping():
        assert_same(hmlp.knn(X, Y, 9, boxsize=8), nearest(distances, 9))
    with skipping():
        assert_graph(hmlp.radius_neighbors(X, Y, radius=2, boxsize=8), distances, distances <= 2)


@pytest.mark.parametrize("dimension", [3, 20])
@pytest.mark.parametrize("route", [MASK, SORTED])
def test_masks_that_leave_too_few_neighbours(dimension, route):
    X, labels = on_grid(400, dimension), np.random.default_rng(0).integers(0, 90, 400)
    distances, exists = np.sqrt(squared_distances(X, X)), (labels[:, None] == labels) & ~np.eye(400, dtype=bool)
    radius, mask = np.median(distances), lambda i, j: labels[i] == labels[j]
    with skipping(route):
        assert_same(hmlp.knn(X, k=4, mask=mask), nearest(distances, 4, exists))
    with skipping(route):
        assert_graph(hmlp.radius_neighbors(X, radius=radius, mask=mask), distances, exists & (distances <= radius))


def test_a_mask_and_a_tree_together():
    both_searches(with_entries(X, np.inf), with_entries(Y, np.inf), 0.1, mask=lambda i, j: j < i)


def test_a_batch_with_a_mask():
    sets = [on_grid(n, seed=n) for n in (70, 5, 300)]
    with skipping(MASK):
        found = hmlp.knn(sets, k=3, mask=lambda i, j, batch: abs(i - j) <= batch + 1)
    for batch, P in enumerate(sets):
        gaps = abs(np.arange(len(P))[:, None] - np.arange(len(P)))
        assert_same(found[batch], nearest(np.sqrt(squared_distances(P, P)), 3, (gaps > 0) & (gaps <= batch + 1)))


def test_an_index_builds_its_tree_once_and_not_into_its_pickle(monkeypatch):
    sizes, kd_order, index = [], tables.kd_order, hmlp.Neighbors(Y)
    monkeypatch.setattr(tables, "kd_order", lambda keys: sizes.append(len(keys[0])) or kd_order(keys))
    stored = pickle.dumps(index)
    for call in (lambda: index.knn(X, 3), lambda: index.radius(X, 0.1), lambda: index.knn(k=2)):
        assert_as_all_pairs(call)
    assert sizes.count(len(Y)) == 1
    assert pickle.dumps(index) == stored
    assert_as_all_pairs(lambda: pickle.loads(stored).knn(X, 3))


def test_an_index_sees_changes_to_captured_arrays():
    shifts, allowed = np.zeros(700), np.ones(700, bool)
    index = hmlp.Neighbors(Y, hmlp.Metric(lambda x, y: abs(x - y), opkernel=lambda v, i, j: v + shifts[j]))
    for turn in range(3):
        assert_as_all_pairs(lambda: index.knn(X, 3, mask=lambda i, j: allowed[j]))
        shifts[turn::3], allowed[turn::4] = -turn - 1, False


def test_an_index_serves_several_threads_from_its_first_search():
    index, parts = hmlp.Neighbors(Y), np.split(X, 6)
    with skipping(), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda part: index.knn(part, 3), parts))
    with all_pairs():
        assert_same(found, [hmlp.knn(part, Y, 3) for part in parts])


@pytest.mark.parametrize("dimension", [1, 9, 20])
@pytest.mark.parametrize("is_masked", [False, True])
def test_points_in_order_are_shuffled(dimension, is_masked, monkeypatch):
    """From 8 dimensions on, a sieve picks the candidates."""
    Y = (np.random.default_rng(0).random((2100, dimension)) < 0.2).cumsum(axis=0).astype(float)
    X, shuffled, labelled = Y[::21] + 1, run.shuffled, []

    def spy(problem):
        labelled.append((result := shuffled(problem)) is not problem)
        return result

    monkeypatch.setattr(run, "shuffled", spy)
    monkeypatch.setattr(run, "obstacle", lambda problem: "this test is of all the pairs")
    with forced():
        found = hmlp.knn(X, Y, 3, mask=(lambda i, j: (i + j) % 3 > 0) if is_masked else None)
    assert any(labelled)
    exists = (np.arange(100)[:, None] + np.arange(2100)) % 3 > 0 if is_masked else True
    assert_same(found, nearest(np.sqrt(squared_distances(X, Y)), 3, exists))
