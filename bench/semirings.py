"""Named semirings, shortest paths, batches, and skinny and tiny products."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.csgraph import floyd_warshall
from scipy.special import logsumexp

import hmlp
from bench.harness import Peer, Race, Rows, close, equal

# Each semiring's reduction and term in NumPy, and the instructions that one term takes.
SEMIRINGS = {
    "plus_times": (np.add, np.multiply, "fma"),
    "min_plus": (np.minimum, np.add, "add+min"),
    "max_plus": (np.maximum, np.add, "add+min"),
    "max_times": (np.maximum, np.multiply, "mul+max"),
    "min_max": (np.minimum, np.maximum, "max+min"),
    "max_min": (np.maximum, np.minimum, "max+min"),
    "log": (np.logaddexp, np.add, "fma"),
}
SAMPLE = slice(None, None, 397)  # The rows on which a large result is checked.


def random(dtype: Any, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return [rng.random(shape, dtype) for shape in shapes]
    return [rng.integers(0, 1000, shape, dtype) for shape in shapes]


def broadcast(A: np.ndarray, B: np.ndarray, semiring: str) -> np.ndarray:
    fold, term, _ = SEMIRINGS[semiring]
    return fold.reduce(term(A[..., :, :, None], B[..., None, :, :]), axis=-2)


def against_limit(semiring: str, dtype: str, n: int = 2000) -> Race:
    A, B = random(dtype, (n, n), (n, n))
    return Race(
        lambda: hmlp.matmul(A, B, semiring),
        terms=n**3,
        mix=(SEMIRINGS[semiring][2], dtype),
        limit_target=0.9,
        check=lambda C: close()(C[SAMPLE], broadcast(A[SAMPLE], B, semiring)),
    )


def paths(return_predecessors: bool, target: float, n: int = 2000) -> Race:
    (W,) = random("float64", (n, n))
    W += 0.001  # SciPy takes a dense weight near 0 for a missing edge.
    peer = Peer("SciPy", lambda: floyd_warshall(W, return_predecessors=return_predecessors), target, slow=True)
    return Race(lambda: hmlp.shortest_paths(W, return_predecessors=return_predecessors), [peer], n**3)


def with_arg(n: int = 1000) -> Race:
    from tropical_gemm import minplus_matmul_with_argmax

    A, B = random("float32", (n, n), (n, n))

    def same(ours: tuple[np.ndarray, ...], theirs: tuple[np.ndarray, ...]) -> None:
        equal(ours, tuple(np.reshape(flat, (n, n)) for flat in theirs))

    peer = Peer("tropical-gemm", lambda: minplus_matmul_with_argmax(A, B), 2, same)
    return Race(lambda: hmlp.matmul(A, B, "min_plus", return_arg=True), [peer], n**3, ("add+argmin", "float32"))


def integer_product(n: int = 1000) -> Race:
    A, B = random("int32", (n, n), (n, n))
    peer = Peer("NumPy", lambda: A @ B, 20, slow=True)
    return Race(lambda: hmlp.matmul(A, B), [peer], n**3, ("mul+add", "int32"))


def integer_min_plus(missing: float, n: int = 2000) -> Race:
    A, B = random("int32", (n, n), (n, n))
    F, G = random("float32", (n, n), (n, n))
    infinity = np.iinfo(np.int32).max
    A[F < missing] = B[G < missing] = infinity

    def check(C: np.ndarray) -> None:
        equal(C[SAMPLE], np.minimum(broadcast(A[SAMPLE].astype(np.int64), B, "min_plus"), infinity))

    peer = Peer("OpenBLAS's float32 add/mul", lambda: F @ G, 0.6, compare=None)
    return Race(lambda: hmlp.matmul(A, B, "min_plus"), [peer], n**3, ("add+min", "int32"), check=check)


def reachability(n: int = 2000) -> Race:
    A, B = (x < 0.02 for x in random("float32", (n, n), (n, n)))  # About half of the result is then true.
    peer = Peer("OpenBLAS on float32 copies", lambda: A.astype(np.float32) @ B.astype(np.float32) > 0, compare=equal)
    return Race(lambda: hmlp.matmul(A, B, "or_and"), [peer], n**3)


def log(spread: float, target: float | None, n: int = 300) -> Race:
    A, B = (spread * x for x in random("float64", (n, n), (n, n)))
    peer = Peer("SciPy", lambda: logsumexp(A[:, :, None] + B, axis=1), target, close(1e-14), slow=True)
    return Race(lambda: hmlp.matmul(A, B, "log"), [peer], n**3)


def batch(count: int = 10_000, n: int = 32) -> Race:
    A, B, F, G = random("float32", (count, n, n), (count, n, n), (2000, 2000), (2000, 2000))

    def numpy() -> np.ndarray:  # In pieces whose temporaries stay in cache, which is NumPy's fastest way.
        return np.concatenate([broadcast(A[q : q + 4], B[q : q + 4], "max_plus") for q in range(0, count, 4)])

    peers = [
        Peer("NumPy's broadcast", numpy, 20, equal, slow=True),
        Peer("our rate at n=2000", lambda: hmlp.matmul(F, G, "max_plus"), 0.5, compare=None, terms=2000**3),
    ]
    return Race(lambda: hmlp.matmul(A, B, "max_plus"), peers, count * n**3)


def skinny(dtype: str, m: int, n: int, k: int) -> Race:
    A, B = random(dtype, (m, k), (k, n))
    return Race(lambda: hmlp.matmul(A, B), [Peer("NumPy", lambda: A @ B, 0.8)], m * n * k)


def tiny(named: bool) -> Race:
    A, B = random("float64", (8, 8), (8, 8))

    def with_lambdas() -> np.ndarray:
        op1 = lambda v, t: t if t < v else v
        return hmlp.gkmm(hmlp.opN, hmlp.opN, A, B, op1=op1, op2=lambda a, b: a + b, init_v=np.inf)

    return Race(
        partial(hmlp.matmul, A, B, "min_plus") if named else with_lambdas,
        seconds_target=40e-6 if named else 150e-6,
        check=lambda C: equal(C, broadcast(A, B, "min_plus")),
    )


FLOATS = ("float32", "float64")
ROWS: Rows = {
    "shortest_paths float64 n=2000": partial(paths, False, 15),
    "shortest_paths with predecessors float64 n=2000": partial(paths, True, 6),
    "min_plus with return_arg float32 n=1000": with_arg,
    "plus_times int32 n=1000": integer_product,
    "min_plus int32 n=2000": partial(integer_min_plus, 0),
    "min_plus int32 n=2000, most edges missing": partial(integer_min_plus, 0.98),
    "or_and bool n=2000": reachability,
    "log float64 n=300": partial(log, 20, 50),
    "log float64 n=300, entries thousands apart": partial(log, 100_000, None),
    "batch of 10000 max_plus float32 32x32x32": batch,
    **{f"skinny {t} 16x16 k=1000000": partial(skinny, t, 16, 16, 1_000_000) for t in FLOATS},
    **{f"skinny {t} 1x4000 k=4000": partial(skinny, t, 1, 4000, 4000) for t in FLOATS},
    "one 8x8x8 call, named semiring": partial(tiny, True),
    "one 8x8x8 call, lambdas": partial(tiny, False),
    **{
        f"limit of {name} {dtype} n=2000": partial(against_limit, name, dtype) for name in SEMIRINGS for dtype in FLOATS
    },
}
