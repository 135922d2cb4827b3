"""Writes what users may have stored with a release: `PYTHONPATH=<its checkout> python write.py <new folder>`.

Each folder beside this file was written so, by the commit that it is named for, and is never written again.
"""

import math
import operator
import os
import pickle
import sys
from pathlib import Path

import numpy as np

import hmlp

X = np.sin(np.arange(120.0) ** 2).reshape(40, 3)
QUERIES, TARGETS = X[:7] + 0.125, np.cos(X.sum(axis=1))
TUNED = [
    (dtype, ops)
    for dtypes, ops in (
        ("float32 float64 complex64 complex128", {}),
        ("float32 float64 int32", {"op1": min, "op2": operator.add}),
        ("float32 float64", {"op2": lambda x, y: (x - y) ** 2}),
        ("float32 float64", {"op2": lambda x, y: abs(x - y)}),
    )
    for dtype in dtypes.split()
]


def core():
    own = hmlp.Metric(operator.sub, max, math.exp, -math.inf, np.float64)
    return {
        "blocking": hmlp.Blocking(mr=4, nr=8, mc=12, nc=16, kc=5, unroll=2),
        "warning": hmlp.PerformanceWarning("why"),
        "metric": own,
        "neighbors": hmlp.Neighbors(X.astype("f4")),
        "weighted neighbors": hmlp.Neighbors(X, "minkowski", p=3, w=[1, 2, 3]),
        "estimating neighbors": hmlp.Neighbors(X, "mahalanobis"),
        "own neighbors": hmlp.Neighbors(X, own),
        "operator": hmlp.KernelOperator(X, kernel="matern", shift=0.5, gamma=2.0, nu=2.5),
        "own operator": hmlp.KernelOperator(QUERIES, X, own),
    }


def estimators():
    return {
        "transformer": hmlp.estimators.KNeighborsTransformer(n_neighbors=3, metric="cityblock").fit(X),
        "ridge": hmlp.estimators.KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(X, TARGETS),
        "density": hmlp.estimators.KernelDensity(bandwidth=0.7).fit(X, sample_weight=np.arange(1, 41)),
        "compact density": hmlp.estimators.KernelDensity(bandwidth="scott", kernel="epanechnikov").fit(X),
    }


def reductions():
    return {
        "least": hmlp.TopK(3),
        "largest": hmlp.TopK(2, largest=True),
        "even bins": hmlp.Histogram(np.linspace(-1, 1, 9)),
        "uneven bins": hmlp.Histogram([-3, 0, 1, 3]),
    }


def indexes():
    import ml_dtypes

    def grown(points, metric):
        index = hmlp.Neighbors(points[:25], metric)
        index.add(points[25:])
        return index

    return {
        "grown neighbors": grown((3 * X).astype("i1"), "euclidean"),
        "grown estimating neighbors": grown(X, "seuclidean"),
        "bfloat16 neighbors": grown(X.astype(ml_dtypes.bfloat16), "cosine"),
    }


def use(stored):
    """What a user would get from the object, as an array."""
    match type(stored).__name__:
        case "Blocking":
            return np.array(list(vars(stored).values()))
        case "PerformanceWarning":
            return np.array([len(str(stored))])
        case "Metric":
            return hmlp.cdist(QUERIES, X, stored)
        case "Neighbors":
            return np.hstack([*stored.knn(QUERIES, 4), stored.radius(QUERIES, 1.0).toarray()])
        case "KernelOperator":
            return np.hstack([stored @ TARGETS, stored.T @ np.ones(stored.shape[0])])
        case "KNeighborsTransformer":
            return stored.transform(QUERIES).toarray()
        case "KernelRidge":
            return stored.predict(QUERIES)
        case "KernelDensity":
            return stored.score_samples(QUERIES)
        case "TopK" | "Histogram":
            return np.hstack(hmlp.pairwise(lambda x, y: x @ y, QUERIES, X, stored))


def write_profile(path):
    from hmlp.ops.algebra import gkmm_algebra

    os.environ["HMLP_PROFILE"] = str(path)
    steps = [gkmm_algebra(dtype, dtype, **ops).fold.step.graph for dtype, ops in TUNED]
    hmlp.gkmx.profile.save({hmlp.gkmx.profile.kind(step): hmlp.Blocking(mr=5, kc=72) for step in steps})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for make in (core, estimators, reductions, indexes):
        objects = make()
        (folder / f"{make.__name__}.pickle").write_bytes(pickle.dumps(objects))
        np.savez(folder / f"{make.__name__}.npz", **{name: use(stored) for name, stored in objects.items()})
    write_profile(folder / "profile.json")
