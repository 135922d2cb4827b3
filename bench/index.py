"""Embeddings in narrow types, the assignment step of k-means, and an index that grows."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import hmlp
from bench.distances import K, clouds, load_faiss, same_neighbours
from bench.harness import Peer, Quantity, Race, Rows, close, equal, peak_megabytes
from hmlp.gkmx.settings import current

POINTS, DIMENSION = 100_000, 384
QUANTISERS = {"float16": "QT_fp16", "bfloat16": "QT_bf16", "int8": "QT_8bit_direct_signed"}


def embeddings(count: int, dtype: str, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if dtype == "int8":
        return rng.integers(-128, 128, (count, DIMENSION), np.int8)
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  Gives NumPy that name.
    return rng.standard_normal((count, DIMENSION), np.float32).astype(dtype)


def search(dtype: str, queries: int, metric: str, target: float | None) -> Race:
    """One query beside faiss's index of the same type. Many beside its float32 index, which is then the quicker."""
    faiss, X, Y = load_faiss(), embeddings(queries, dtype, 1), embeddings(POINTS, dtype)
    kind = faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT
    x, y = (points.astype(np.float32) for points in (X, Y))
    if metric == "cosine":
        faiss.normalize_L2(x)
        faiss.normalize_L2(y)
    if queries == 1:
        theirs = faiss.IndexScalarQuantizer(DIMENSION, getattr(faiss.ScalarQuantizer, QUANTISERS[dtype]), kind)
    else:
        theirs = faiss.IndexFlat(DIMENSION, kind)
    theirs.add(y)

    def alike(ours: Any, its: Any) -> bool:
        values = np.sqrt(its[0]) if metric == "euclidean" else 1 - its[0] if metric == "cosine" else its[0]
        close(1e-3)(ours[0], values)
        return bool((ours[1] == its[1]).mean() > 0.999)

    name, index = "faiss's scalar quantiser" if queries == 1 else "faiss's float32", hmlp.Neighbors(Y, metric)
    return Race(lambda: index.knn(X, K), [Peer(name, lambda: theirs.search(x, K), target, alike)], queries * Y.size)


@contextmanager
def integer_product() -> Iterator[Race]:
    import numkong

    A, B = np.random.default_rng(0).integers(-128, 128, (2, 2000, 768), np.int8)
    singles, packed, threads = (A.astype(np.float32), B.astype(np.float32)), numkong.dots_pack(B), current().threads
    spans = list(pairwise(np.linspace(0, len(A), threads + 1).astype(int).tolist()))

    with ThreadPoolExecutor(threads) as pool:

        def by_numkong() -> np.ndarray:
            """It has no threads of its own, and offers ranges of rows for the caller's."""
            out = numkong.empty((len(A), len(B)), dtype="int32")
            part = lambda span: numkong.dots_packed(A, packed, out=out, start_row=span[0], end_row=span[1])
            list(pool.map(part, spans))
            return np.asarray(out)

        peers = [
            Peer("OpenBLAS's float32", lambda: singles[0] @ singles[1].T, 1.6, equal),
            Peer("NumKong, B packed ahead", by_numkong, 1, equal),
        ]
        yield Race(lambda: hmlp.gkmm("N", "T", A, B, acc_dtype=np.int32), peers, A.size * len(B), rounds=10)


def nearest_centre(d: int, centres: int) -> Race:
    X, Y = clouds(POINTS, centres, d, "float32")
    theirs = load_faiss().IndexFlatL2(d)
    theirs.add(Y)
    peer = Peer("faiss", lambda: theirs.search(X, 1), 1.2, same_neighbours)
    return Race(lambda: hmlp.knn(X, Y, 1, "sqeuclidean"), [peer], X.size * centres, rounds=10)


def growth(dtype: str) -> Race:
    """Each ends with a query, so that no work is left for later."""
    Y = embeddings(POINTS, dtype)
    first, *others = np.split(Y, 1000)

    def in_steps() -> Any:
        index = hmlp.Neighbors(first[:0])
        for points in (first, *others):
            index.add(points)
        return index.knn(Y[-1:], K)

    return Race(in_steps, [Peer("one build", lambda: hmlp.Neighbors(Y).knn(Y[-1:], K), 1 / 3, equal, is_ours=True)])


def memory(metric: str) -> Quantity:
    set_up = f"""
Y = np.random.default_rng(0).integers(-128, 128, ({POINTS}, {DIMENSION}), np.int8)
hmlp.Neighbors(Y[:20_000], {metric!r}).knn(Y[:1], 10)
"""
    megabytes = peak_megabytes(set_up, f"hmlp.Neighbors(Y, {metric!r}).knn(Y[:1], 10)")
    return Quantity(megabytes * 1e6 / (POINTS * DIMENSION), "copies", at_most=1.25)


ROWS: Rows = {
    **{
        f"one {dtype} query among 100,000×384": partial(search, dtype, 1, "euclidean", target)
        for dtype, target in (("float16", 1.5), ("bfloat16", None), ("int8", 1.5))
    },
    "500 int8 queries among 100,000×384": partial(search, "int8", 500, "euclidean", 2),
    **{
        f"500 int8 queries among 100,000×384, {metric}": partial(search, "int8", 500, metric, 2)
        for metric in ("cosine", "inner_product")
    },
    "500 float16 queries among 100,000×384": partial(search, "float16", 500, "euclidean", None),
    "int8 product into int32, 2000² k=768": integer_product,
    **{
        f"nearest of {centres} centres for 100,000 points, d={d}": partial(nearest_centre, d, centres)
        for d, centres in ((16, 1000), (64, 16), (64, 1000))
    },
    **{f"1000 adds of 100 {dtype} points": partial(growth, dtype) for dtype in ("int8", "float32")},
    **{f"memory of an int8 index, {metric}": partial(memory, metric) for metric in ("euclidean", "cosine")},
}
