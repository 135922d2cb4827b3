"""Jobs at which another tool is known to be the better choice."""

from __future__ import annotations

import numpy as np
from scipy.spatial import cKDTree

import hmlp
from bench.distances import K, same_neighbours
from bench.harness import Peer, Race, Rows


def one_query() -> Race:
    Y = np.random.default_rng(0).random((1_000_000, 3))
    ours, theirs, x = hmlp.Neighbors(Y), cKDTree(Y), np.full((1, 3), 0.5)
    return Race(lambda: ours.knn(x, K), [Peer("SciPy's cKDTree", lambda: theirs.query(x, K), None, same_neighbours)])


ROWS: Rows = {
    "one query to an index of a million points in 3-D": one_query,
}
