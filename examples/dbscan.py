"""DBSCAN in a few lines on the graph of all the pairs within a radius, checked against scikit-learn's."""

import numpy as np
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score

import hmlp

RADIUS, LEAST_NEIGHBOURS = 0.012, 10


def dbscan(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's cluster, or -1 for noise, and whether it is a core point."""
    graph = hmlp.radius_neighbors(X, X, radius=RADIUS)
    is_core = np.diff(graph.indptr) >= LEAST_NEIGHBOURS
    graph.data[:] = 1  # Equal points are joined too.
    _, clusters = connected_components(graph[is_core][:, is_core], directed=False)
    distances, nearest_core = hmlp.knn(X, X[is_core])
    return np.where(distances[:, 0] <= RADIUS, clusters[nearest_core[:, 0]], -1), is_core


def main() -> None:
    X, _ = make_moons(100_000, noise=0.06, random_state=0)
    labels, is_core = dbscan(X)

    # A border point that two clusters reach may go to either.
    expected = DBSCAN(RADIUS, min_samples=LEAST_NEIGHBOURS).fit_predict(X)
    np.testing.assert_array_equal(labels < 0, expected < 0)
    assert adjusted_rand_score(labels[is_core], expected[is_core]) == 1

    sizes = np.sort(np.bincount(labels[labels >= 0]))[::-1]
    print(f"{len(X):,} points: {len(sizes)} clusters, of which the largest have {sizes[0]:,} and {sizes[1]:,}.")
    print(f"{(labels < 0).sum():,} points are noise, as in scikit-learn.")


if __name__ == "__main__":
    main()
