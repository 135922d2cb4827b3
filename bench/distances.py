"""Distance matrices beside SciPy and scikit-learn, and exact neighbours beside faiss."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy.spatial import distance

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close, peak_megabytes
from hmlp.jit.cpu import host

N, DIMENSION = 2000, 200
QUERIES, POINTS, K = 5000, 50_000, 10

Cloud = Callable[[np.random.Generator, int, int], np.ndarray]


def normal(rng: np.random.Generator, n: int, d: int) -> np.ndarray:
    return rng.standard_normal((n, d))


def _about_centres(spread: float, rng: np.random.Generator, n: int, d: int) -> np.ndarray:
    centres = np.random.default_rng(1).standard_normal((20, d))
    return centres[rng.integers(len(centres), size=n)] + spread * normal(rng, n, d)


HARD: dict[str, Cloud] = {
    "far from the origin": lambda rng, n, d: 1000 + normal(rng, n, d),
    "tight clusters": partial(_about_centres, 1e-4),
    "duplicates": partial(_about_centres, 0),
}


def clouds(m: int, n: int, d: int, dtype: str, cloud: Cloud = normal) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return cloud(rng, m, d).astype(dtype), cloud(rng, n, d).astype(dtype)


def squared_difference(x: Any, y: Any) -> Any:
    return (x - y) * (x - y)


DIRECT_SUM = hmlp.Metric(squared_difference, opkernel=np.sqrt)

# The instructions of each metric's inner step, where `bench.peak` has them.
MIXES = {
    "chebyshev": "sub+abs+max",
    "cityblock": "sub+abs+add",
    "correlation": "fma",
    "cosine": "fma",
    "euclidean": "fma",
    "seuclidean": "fma",
    "sqeuclidean": "fma",
}
HEADLINES = ("euclidean", "cityblock", "chebyshev", "cosine")
OTHERS = ("sqeuclidean", "seuclidean", "correlation", "braycurtis", "canberra", "hamming")
BOOLEAN = ("hamming", "jaccard", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


def against_scipy(metric: str, n: int, target: float, kind: str = "float64", **params: Any) -> Race:
    rng = np.random.default_rng(0)
    X, Y = rng.random((2, n, DIMENSION))
    if kind == "bool":
        X, Y = X < 0.5, Y < 0.5
    peer = Peer("SciPy", lambda: distance.cdist(X, Y, metric, **params), target, slow=True)
    mix = (MIXES[metric], np.float64) if metric in MIXES and not params else None
    return Race(lambda: hmlp.cdist(X, Y, metric, **params), [peer], n * n * DIMENSION, mix)


def one_row(metric: str) -> Race:
    target = 1 if metric == "cosine" else None
    x, Y = np.split(np.random.default_rng(0).random((100_001, 128)), [1])
    return Race(lambda: hmlp.cdist(x, Y, metric), [Peer("SciPy", lambda: distance.cdist(x, Y, metric), target)])


def against_scikit_learn(metric: str, d: int) -> Race:
    from sklearn.metrics import pairwise_distances

    X, Y = clouds(N, N, d, "float64", lambda rng, n, d: rng.uniform(-1.5, 1.5, (n, d)))
    if metric == "nan_euclidean":
        X[X > 1.3] = Y[Y > 1.3] = np.nan
    peer = Peer("scikit-learn", lambda: pairwise_distances(X, Y, metric), slow=True)
    return Race(lambda: hmlp.cdist(X, Y, metric), [peer], N * N * d)


def inner_product() -> Race:
    X, Y = clouds(N, N, DIMENSION, "float64")
    run = lambda: hmlp.cdist(X, Y, "inner_product")
    return Race(run, [Peer("NumPy", lambda: X @ Y.T)], N * N * DIMENSION, ("fma", np.float64))


def hard_matrix(cloud: Cloud, d: int) -> Race:
    X, Y = clouds(N, N, d, "float32", cloud)
    same = partial(np.testing.assert_allclose, rtol=1e-5)
    direct = Peer("the direct sum", lambda: hmlp.cdist(X, Y, DIRECT_SUM), 0.7, same, is_ours=True)
    return Race(lambda: hmlp.cdist(X, Y), [direct], N * N * d)


def condensed() -> Race:
    X, _ = clouds(3000, 0, DIMENSION, "float64")
    upper = lambda ours, theirs: close()(ours, distance.squareform(theirs))
    peers = [
        Peer("cdist", lambda: hmlp.cdist(X), 1.7, upper, is_ours=True),
        Peer("SciPy", lambda: distance.pdist(X), slow=True),
    ]
    return Race(lambda: hmlp.pdist(X), peers, len(X) ** 2 * DIMENSION / 2)


def same_neighbours(ours: Any, theirs: Any) -> bool:
    """faiss rounds differently, so it swaps a few neighbours that are almost equally far."""
    close(1e-4)(ours[0], theirs[0])
    return bool((ours[1] == theirs[1]).mean() > 0.999)


def load_faiss() -> Any:
    """Its wheel has an OpenBLAS that runs SSE3 kernels on a CPU newer than itself, unless it is told better."""
    kernels = {"avx512": "SkylakeX", "avx2": "Haswell"}.get(host().isa.name)
    with patch.dict(os.environ, {"OPENBLAS_CORETYPE": kernels} if kernels else {}):
        return import_module("faiss")


def faiss_search(Y: np.ndarray, X: np.ndarray, target: float | None, metric: str = "euclidean") -> Peer:
    faiss = load_faiss()
    index = (faiss.IndexFlatL2 if metric == "euclidean" else faiss.IndexFlatIP)(Y.shape[1])
    if metric == "cosine":
        X, Y = (points / np.linalg.norm(points, axis=1, keepdims=True) for points in (X, Y))
    index.add(Y)

    def run() -> tuple[np.ndarray, np.ndarray]:
        values, indices = index.search(X, K)
        return np.sqrt(values) if metric == "euclidean" else 1 - values if metric == "cosine" else values, indices

    return Peer("faiss", run, target, same_neighbours)


def neighbours(d: int, target: float | None, metric: str = "euclidean") -> Race:
    X, Y = clouds(QUERIES, POINTS, d, "float32")
    peers = [faiss_search(Y, X, target, metric)]
    return Race(lambda: hmlp.knn(X, Y, K, metric), peers, QUERIES * POINTS * d, ("fma", np.float32))


def double_neighbours() -> Race:
    from sklearn.neighbors import NearestNeighbors

    X, Y = clouds(QUERIES, POINTS, 64, "float64")
    model = NearestNeighbors(n_neighbors=K, algorithm="brute").fit(Y)
    peer = Peer("scikit-learn", lambda: model.kneighbors(X), None, same_neighbours)
    return Race(lambda: hmlp.knn(X, Y, K), [peer], QUERIES * POINTS * 64)


def hard_neighbours(cloud: Cloud) -> Race:
    X, Y = clouds(QUERIES, POINTS, 64, "float32", cloud)
    direct = Peer("the direct sum", lambda: hmlp.knn(X, Y, K, DIRECT_SUM), 0.8, np.testing.assert_equal, is_ours=True)
    return Race(lambda: hmlp.knn(X, Y, K), [direct], QUERIES * POINTS * 64)


def one_query() -> Race:
    rng = np.random.default_rng(0)
    Y, x = rng.random((1_000_000, 128), np.float32), rng.random((1, 128), np.float32)
    index = hmlp.Neighbors(Y)
    return Race(lambda: index.knn(x, K), [faiss_search(Y, x, 1)], Y.size)


def packed_bits() -> Race:
    faiss = load_faiss()
    X, Y = (np.random.default_rng(n).integers(256, size=(n, 32), dtype=np.uint8) for n in (QUERIES, POINTS))
    index = faiss.IndexBinaryFlat(256)
    index.add(Y)
    peer = Peer("faiss", lambda: index.search(X, K), None, lambda ours, its: (256 * ours[0] == its[0]).all())
    run = lambda: hmlp.knn(X, Y, K, "hamming", packed=True)
    return Race(run, [peer], QUERIES * POINTS * 4, ("xor+popcount+add", np.uint64))


def within(d: int, radius: float) -> Race:
    faiss = load_faiss()
    X, Y = clouds(QUERIES, POINTS, d, "float32")
    index = faiss.IndexFlatL2(d)
    index.add(Y)
    alike = lambda ours, theirs: (np.diff(ours.indptr) == np.diff(theirs[0])).mean() > 0.99
    peer = Peer("faiss", lambda: index.range_search(X, radius**2), None, alike)
    return Race(lambda: hmlp.radius_neighbors(X, Y, radius=radius), [peer], QUERIES * POINTS * d)


def memory() -> Quantity:
    set_up = """
X, Y = np.random.default_rng(0).random((2, 200_000, 3), np.float32)
hmlp.knn(X[:64], Y[:9000], 10)
"""
    return Quantity(peak_megabytes(set_up, "hmlp.knn(X, Y, 10)"), "MB", at_most=200)


ROWS: Rows = {
    **{f"cdist {name} 2000² d=200": partial(against_scipy, name, N, 6) for name in HEADLINES},
    **{f"metric {name} 2000² d=200": partial(against_scipy, name, N, 2) for name in OTHERS},
    **{f"metric {name} bool 1000² d=200": partial(against_scipy, name, 1000, 2, "bool") for name in BOOLEAN},
    **{
        f"metric {name} weighted 1000² d=200": partial(against_scipy, name, 1000, 2, w=np.linspace(1, 2, DIMENSION))
        for name in ("euclidean", "cityblock", "chebyshev", "canberra", "hamming", "yule")
    },
    **{f"metric minkowski p={p} 500² d=200": partial(against_scipy, "minkowski", 500, 2, p=p) for p in (3, 1.5)},
    "metric jensenshannon 500² d=200": partial(against_scipy, "jensenshannon", 500, 2),
    "metric mahalanobis 200² d=200": partial(against_scipy, "mahalanobis", 200, 2),
    "metric nan_euclidean 2000² d=200": partial(against_scikit_learn, "nan_euclidean", DIMENSION),
    "metric haversine 2000²": partial(against_scikit_learn, "haversine", 2),
    "metric inner_product 2000² d=200": inner_product,
    **{
        f"hard cdist float32 2000² d=512, {name}": partial(hard_matrix, cloud, 512)
        for name, cloud in {"normal": normal, **HARD}.items()
    },
    **{f"cdist {name}, one point against 100000×128": partial(one_row, name) for name in HEADLINES},
    "pdist euclidean 3000 d=200": condensed,
    **{f"knn 5000×50000 d={d}": partial(neighbours, d, target) for d, target in ((8, 5), (64, 2.2), (256, 1.4))},
    "knn float64 5000×50000 d=64": double_neighbours,
    "knn cosine 5000×50000 d=64": partial(neighbours, 64, None, "cosine"),
    "knn inner_product 5000×50000 d=64": partial(neighbours, 64, None, "inner_product"),
    "knn packed hamming 5000×50000, 256 bits": packed_bits,
    **{f"hard knn 5000×50000 d=64, {name}": partial(hard_neighbours, cloud) for name, cloud in HARD.items()},
    "Neighbors.knn one query, 1000000×128": one_query,
    "radius_neighbors 5000×50000 d=8": partial(within, 8, 1.2),
    "radius_neighbors 5000×50000 d=64": partial(within, 64, 8.2),
    "memory of knn 200000² d=3": memory,
}
