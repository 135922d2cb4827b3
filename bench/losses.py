"""Jobs at which another tool is known to be the better choice."""

from __future__ import annotations

import numpy as np
from scipy.spatial import cKDTree, distance

import hmlp
from bench.distances import K, load_faiss, same_neighbours
from bench.harness import Peer, Race, Rows, equal


def one_query() -> Race:
    Y = np.random.default_rng(0).random((1_000_000, 3))
    ours, theirs, x = hmlp.Neighbors(Y), cKDTree(Y), np.full((1, 3), 0.5)
    return Race(lambda: ours.knn(x, K), [Peer("SciPy's cKDTree", lambda: theirs.query(x, K), None, same_neighbours)])


def few_points() -> Race:
    X = np.random.default_rng(0).random((20, 3))
    return Race(lambda: hmlp.cdist(X, X), [Peer("SciPy", lambda: distance.cdist(X, X))])


def narrow_query() -> Race:
    faiss, Y = load_faiss(), np.random.default_rng(0).integers(-128, 128, (100_000, 384), np.int8)
    ours, theirs = hmlp.Neighbors(Y), faiss.IndexScalarQuantizer(384, faiss.ScalarQuantizer.QT_8bit_direct_signed)
    theirs.add(Y.astype(np.float32))
    peer = Peer("faiss", lambda: theirs.search(Y[:1].astype(np.float32), K), None, lambda a, b: equal(a[1], b[1]))
    return Race(lambda: ours.knn(Y[:1], K), [peer])


ROWS: Rows = {
    "one query to an index of a million points in 3-D": one_query,
    "cdist of 20 points in 3-D": few_points,
    "one int8 query among 100,000×384": narrow_query,
}
