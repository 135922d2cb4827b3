"""Users' functions of whole points, each spelled the plain way, beside the tool that would otherwise do the job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch  # Before any row runs: imported after Numba's threads have started, it can run four times slower.
from scipy.spatial import distance

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close, peak_megabytes
from bench.kernels import N, clouds
from hmlp.gkmx.settings import current

METRICS = {
    "cityblock": lambda x, y: np.abs(x - y).sum(),
    "cosine": lambda x, y: 1 - x @ y / (np.linalg.norm(x) * np.linalg.norm(y)),
}


def callable_metric(name: str) -> Race:
    X, Y, _ = clouds(200, "float64", n=2000)
    built_in = Peer("the built-in", lambda: hmlp.cdist(X, Y, name), 0.9, is_ours=True)
    return Race(lambda: hmlp.cdist(X, Y, METRICS[name]), [built_in], terms=len(X) * len(Y) * 200)


def callable_kernel(d: int) -> Race:
    X, Y, W = clouds(d, "float32")
    w, gamma = W[:, 0], 1 / d
    rbf = lambda x, y: np.exp(-gamma * np.sum((x - y) ** 2))
    built_in = Peer("the built-in", lambda: hmlp.kernel_sum(X, Y, w), 0.9, is_ours=True)
    return Race(lambda: hmlp.kernel_sum(X, Y, w, rbf), [built_in], terms=N * N * d)


def attention(n: int = 6000, d: int = 64) -> Race:
    torch.set_num_threads(current().threads)
    Q, K, V = clouds(d, "float32", d, n)
    tensors = [torch.from_numpy(x)[None, None] for x in (Q, K, V)]
    fused = Peer("PyTorch", lambda: torch.nn.functional.scaled_dot_product_attention(*tensors)[0, 0].numpy(), 1.1)
    ours = lambda: hmlp.pairwise(lambda q, k, i, j: (q @ k / 8, V[j]), Q, K, "softmax")
    return Race(ours, [fused], terms=2 * n * n * d, mix=("fma", np.float32))


def many_columns(n: int = 6000, d: int = 64, columns: int = 1024) -> Race:
    X, Y, W = clouds(d, "float32", columns, n)
    A = np.random.default_rng(0).random((2000, 2000), np.float32)
    product = Peer("our add/mul", lambda: hmlp.matmul(A, A), 0.8, None, terms=2000**3)
    check = lambda ours: close()(ours[:50], np.exp(-distance.cdist(X[:50], Y, "sqeuclidean") / d) @ W)
    return Race(lambda: hmlp.kernel_sum(X, Y, W), [product], terms=n * n * (d + columns), check=check)


def keops(formula: Callable[[slice], Any]) -> Peer:
    """`formula` gives the lazy terms for some rows."""
    run = lambda rows=slice(None): formula(rows).sum(axis=1, backend="CPU").squeeze()
    return Peer("PyKeOps", run, 10, close(1e-4), slow=True, warm_up=partial(run, slice(16)))


def gaussian_forces(d: int, n: int) -> Race:
    from pykeops.numpy import Pm, Vi, Vj

    X, Y, _ = clouds(d, "float32", n=n)
    gamma = 1 / d

    def lazy(rows: slice) -> Any:
        x, y = Vi(X[rows]), Vj(Y)
        return (Pm(np.float32([-gamma])) * x.sqdist(y)).exp() * (y - x)

    force = lambda x, y: np.exp(-gamma * np.sum((x - y) ** 2)) * (y - x)
    return Race(lambda: hmlp.pairwise(force, X, Y, "sum"), [keops(lazy)], terms=2 * n * n * d)


def varifold() -> Race:
    from pykeops.numpy import Pm, Vi, Vj

    X, Y, W = clouds(3, "float32")
    U, V = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (X[::-1], Y[::-1]))
    areas, gamma = abs(W[:, 0]), 1 / 3

    def lazy(rows: slice) -> Any:
        gaussian = (Pm(np.float32([-gamma])) * Vi(X[rows]).sqdist(Vj(Y))).exp()
        return gaussian * (Vi(U[rows]) | Vj(V)) ** 2 * Vj(areas[:, None])

    kernel = lambda x, y, i, j: np.exp(-gamma * np.sum((x - y) ** 2)) * (U[i] @ V[j]) ** 2 * areas[j]
    return Race(lambda: hmlp.pairwise(kernel, X, Y, "sum"), [keops(lazy)], terms=N * N * 6)


@numba.njit(parallel=True, fastmath=True)
def _gravity_loop(x: np.ndarray, y: np.ndarray, z: np.ndarray, mass: np.ndarray, eps: float) -> np.ndarray:
    """With an array for each coordinate, which lets LLVM vectorise the inner loop."""
    out = np.empty((len(x), 3))
    for i in numba.prange(len(x)):
        ax = ay = az = 0.0
        for j in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            square = dx * dx + dy * dy + dz * dz + eps
            pull = mass[j] / (square * np.sqrt(square))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


def gravity() -> Race:
    X, _, W = clouds(3, "float64")
    mass, eps = abs(W[:, 0]), 1e-4
    numba.set_num_threads(current().threads)
    loop = Peer("a fastmath Numba loop", lambda: _gravity_loop(*X.T.copy(), mass, eps), 0.9)
    pull = lambda x, y, i, j: mass[j] * (y - x) / (np.sum((y - x) ** 2) + eps) ** 1.5
    return Race(lambda: hmlp.pairwise(pull, X, reduce="sum"), [loop], terms=N * N * 6)


def histogram(bins: int = 200, extent: float = 8.0) -> Race:
    X, Y, _ = clouds(3, "float64")
    edges = np.linspace(0, extent, bins + 1)

    def chunked() -> np.ndarray:
        counts = np.zeros(bins + 1, np.int64)
        for first in range(0, len(X), 16):
            places = (distance.cdist(X[first : first + 16], Y) * (bins / extent)).astype(np.intp)
            counts += np.bincount(np.minimum(places, bins).ravel(), minlength=bins + 1)
        return counts[:bins]

    ours = lambda: hmlp.pairwise(lambda x, y: np.linalg.norm(x - y), X, Y, hmlp.Histogram(edges))
    return Race(ours, [Peer("SciPy's cdist and bincount", chunked, 3)], terms=N * N * 3)


def maxsim(documents: int = 2000, tokens: int = 32, d: int = 128) -> Race:
    """NumPy is handed the documents already joined, as an index would keep them."""
    rng = np.random.default_rng(0)
    lengths, query = rng.integers(20, 181, documents), rng.standard_normal((tokens, d), np.float32)
    joined, starts = rng.standard_normal((lengths.sum(), d), np.float32), np.cumsum(lengths) - lengths
    texts = [text.copy() for text in np.split(joined, starts[1:])]
    peer = Peer("NumPy's product and reduceat", lambda: np.maximum.reduceat(query @ joined.T, starts, 1).sum(axis=0), 2)
    ours = lambda: np.sum(hmlp.pairwise(lambda q, t: q @ t, query, texts, "max"), axis=1)
    return Race(ours, [peer], terms=tokens * len(joined) * d, mix=("fma", np.float32))


REDUCTIONS = {
    "sum": "lambda x, y: np.exp(-abs(x - y).sum()) * (y - x), X, None, 'sum'",
    "argmin": "lambda x, y: x @ y, X, None, 'argmin'",
    "logsumexp": "lambda x, y: x @ y, X, None, 'logsumexp'",
    "softmax": "lambda x, y: (x @ y, y), X, None, 'softmax'",
    "TopK": "lambda x, y: x @ y, X, None, hmlp.TopK(10)",
    "Histogram": "lambda x, y: x @ y, X, None, hmlp.Histogram(np.linspace(0, 3, 201))",
}


def memory(arguments: str) -> Quantity:
    set_up = f"""
points = np.random.default_rng(0).random((100_000, 3), np.float32)
X = points[:2000]
hmlp.pairwise({arguments})
X = points
"""
    return Quantity(peak_megabytes(set_up, f"hmlp.pairwise({arguments})"), "MB", at_most=100)


ROWS: Rows = {
    **{f"callable {name} 2000² d=200": partial(callable_metric, name) for name in METRICS},
    **{f"callable rbf sum float32 10,000² d={d}": partial(callable_kernel, d) for d in (3, 32)},
    "attention float32 6000² d=64": attention,
    "kernel_sum float32 6000² d=64, 1024 columns": many_columns,
    **{
        f"Gaussian forces float32 {n}² d={d}": partial(gaussian_forces, d, n)
        for d, n in ((3, N), (50, 6000), (300, 3000))
    },
    "varifold float32 10,000²": varifold,
    "gravity float64 10,000²": gravity,
    "histogram of distances float64 10,000², 200 bins": histogram,
    "MaxSim float32, 2000 ragged documents": maxsim,
    **{f"memory of pairwise {name} 100,000²": partial(memory, arguments) for name, arguments in REDUCTIONS.items()},
}
