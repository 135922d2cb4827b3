"""Jobs in which most pairs cannot matter, beside trees and cell lists. Every time includes building the tree."""

from __future__ import annotations

from functools import partial
from typing import Any

import numba
import numpy as np
from scipy.spatial import cKDTree

import hmlp
from bench.distances import K, same_neighbours
from bench.harness import Peer, Quantity, Race, Rows, close, equal, peak_megabytes
from bench.kernels import N, clouds
from hmlp.gkmx.settings import current
from hmlp.pruning import plan


def points(n: int, d: int, kind: str = "uniform") -> np.ndarray:
    """Clustered points are 100 Gaussian blobs, whose widths differ a hundredfold."""
    rng = np.random.default_rng(0)
    if kind == "uniform":
        return rng.random((n, d))
    blob = rng.integers(100, size=n)
    return rng.random((100, d))[blob] + rng.standard_normal((n, d)) * np.geomspace(3e-4, 3e-2, 100)[blob, None]


def nearest(d: int, kind: str) -> Race:
    from pykdtree.kdtree import KDTree

    X = points(1_000_000, d, kind)
    scipy = Peer(
        "SciPy's cKDTree", lambda: cKDTree(X).query(X, K, workers=current().threads), 3, same_neighbours, slow=True
    )
    other = Peer("pykdtree", lambda: KDTree(X).query(X, K), 1.5, same_neighbours, slow=True)
    return Race(lambda: hmlp.knn(X, X, K), [scipy, other])


def within(n: int = 300_000, each: int = 30) -> Race:
    """Of the tree's three ways to list the pairs, `query_pairs` is the quickest. It gives no distances."""
    X, radius = points(n, 3), (each / n * 3 / (4 * np.pi)) ** (1 / 3)

    def as_a_graph() -> Any:
        tree = cKDTree(X)
        return tree.sparse_distance_matrix(tree, radius, output_type="coo_matrix").tocsr()

    def same_graph(ours: Any, theirs: Any) -> None:
        equal((ours.indptr, ours.indices), (theirs.indptr, theirs.indices))
        close()(ours.data, theirs.data)

    lists = lambda: cKDTree(X).query_ball_point(X, radius, workers=current().threads)
    halves = lambda: cKDTree(X).query_pairs(radius, output_type="ndarray")
    peers = [
        Peer("cKDTree.sparse_distance_matrix", as_a_graph, 3, same_graph, slow=True),
        Peer("cKDTree.query_ball_point", lists, 3, lambda a, b: equal(a.indices, np.concatenate(b)), slow=True),
        Peer("cKDTree.query_pairs", halves, None, lambda a, b: a.nnz == 2 * len(b) + n, slow=True),
    ]
    return Race(lambda: hmlp.radius_neighbors(X, X, radius=radius), peers)


def on_the_globe(is_radius: bool, n: int = 100_000, radius: float = 0.035) -> Race:
    from sklearn.neighbors import NearestNeighbors

    U = points(n, 2)
    X = np.column_stack([np.arcsin(2 * U[:, 0] - 1), np.pi * (2 * U[:, 1] - 1)])
    tree = NearestNeighbors(algorithm="ball_tree", metric="haversine", n_jobs=current().threads)
    if not is_radius:
        peer = Peer("scikit-learn's BallTree", lambda: tree.fit(X).kneighbors(X, K), 3, same_neighbours, slow=True)
        return Race(lambda: hmlp.knn(X, X, K, "haversine"), [peer])
    graph = lambda: tree.fit(X).radius_neighbors_graph(X, radius, "distance")
    peer = Peer(
        "scikit-learn's BallTree", graph, 3, lambda a, b: a.nnz == b.nnz and abs(a - b).max() < 1e-12, slow=True
    )
    return Race(lambda: hmlp.radius_neighbors(X, X, radius=radius, metric="haversine"), [peer])


@numba.njit(parallel=True, fastmath=True)
def _cell_list(X: np.ndarray, side: float, cutoff: float) -> np.ndarray:
    """Atoms sorted by cell, and one shift for each neighbouring cell in place of a minimum image for each pair."""
    count = int(side / cutoff)
    wrapped = X - side * np.floor(X / side)
    cells = np.minimum((wrapped * (count / side)).astype(np.int64), count - 1)
    keys = (cells[:, 0] * count + cells[:, 1]) * count + cells[:, 2]
    edges = np.zeros(count**3 + 1, np.int64)
    for key in keys:
        edges[key + 1] += 1
    edges, order = np.cumsum(edges), np.empty(len(X), np.int64)
    free = edges.copy()
    for atom, key in enumerate(keys):
        order[free[key]] = atom
        free[key] += 1
    P, forces = wrapped[order], np.empty_like(X)
    for i in numba.prange(len(X)):
        fx = fy = fz = 0.0
        for a in range(cells[order[i], 0] - 1, cells[order[i], 0] + 2):
            for b in range(cells[order[i], 1] - 1, cells[order[i], 1] + 2):
                for c in range(cells[order[i], 2] - 1, cells[order[i], 2] + 2):
                    x, y, z = P[i, 0] - a // count * side, P[i, 1] - b // count * side, P[i, 2] - c // count * side
                    key = (a % count * count + b % count) * count + c % count
                    for j in range(edges[key], edges[key + 1]):
                        dx, dy, dz = x - P[j, 0], y - P[j, 1], z - P[j, 2]
                        square = dx * dx + dy * dy + dz * dz
                        if 0 < square < cutoff * cutoff:
                            inverse = 1 / square
                            push = 24 * inverse**4 * (2 * inverse**3 - 1)
                            fx, fy, fz = fx + push * dx, fy + push * dy, fz + push * dz
        forces[order[i], 0], forces[order[i], 1], forces[order[i], 2] = fx, fy, fz
    return forces


def lennard_jones(n: int = 50_000, density: float = 0.8, cutoff: float = 2.5) -> Race:
    rng, side, sites = np.random.default_rng(0), (n / density) ** (1 / 3), int(np.ceil(n ** (1 / 3)))
    lattice = np.column_stack(np.unravel_index(rng.permutation(sites**3)[:n], (sites,) * 3))
    X = (lattice + rng.uniform(-0.15, 0.15, (n, 3))) * (side / sites)

    def force(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        d = x - y
        square = d @ d
        if 0 < square < cutoff**2:
            inverse = 1 / square
            return 24 * inverse**4 * (2 * inverse**3 - 1) * d
        return np.zeros(3)

    numba.set_num_threads(current().threads)
    peer = Peer("a Numba cell list", lambda: _cell_list(X, side, cutoff), 1.5)
    return Race(lambda: hmlp.pairwise(force, X, reduce="sum", boxsize=side), [peer])


def attention(window: int | None, target: float, n: int = 16_384, d: int = 64) -> Race:
    Q, keys, V = clouds(d, "float32", d, n)
    attend = partial(hmlp.pairwise, lambda q, k, i, j: (q @ k / 8, V[j]), Q, keys, "softmax")
    mask = (lambda i, j: j <= i) if window is None else (lambda i, j: i - window < j <= i)

    def check(ours: np.ndarray) -> None:
        for i in range(0, n, 331):
            seen = slice(max(0, i + 1 - (window or n)), i + 1)
            shares = np.exp(keys[seen] @ Q[i].astype(float) / 8)
            close()(ours[i], shares @ V[seen] / shares.sum())

    return Race(lambda: attend(mask=mask), [Peer("our unmasked call", attend, target, None)], check=check)


def segments(d: int, count: int = 1000) -> Race:
    sizes = np.random.default_rng(0).integers(150, 251, count)
    (X, _, W), label = clouds(d, "float32", n=sizes.sum()), np.arange(count).repeat(sizes)
    dense = Peer("our dense rate", lambda: hmlp.kernel_sum(X[:N], None, W[:N, 0]), 0.5, None, terms=N * N)
    check = lambda ours: close()(ours[-sizes[-1] :], hmlp.kernel_sum(X[-sizes[-1] :], None, W[-sizes[-1] :, 0]))
    ours = lambda: hmlp.kernel_sum(X, None, W[:, 0], mask=lambda i, j: label[i] == label[j])
    return Race(ours, [dense], terms=(sizes**2).sum(), check=check)


@numba.njit(parallel=True, fastmath=True)
def _block_loop(X: np.ndarray, Y: np.ndarray, w: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    out = np.zeros(len(X))
    for block in numba.prange(len(bounds)):
        for i in range(bounds[block, 0], bounds[block, 1]):
            for j in range(bounds[block, 2], bounds[block, 3]):
                square = (X[i, 0] - Y[j, 0]) ** 2 + (X[i, 1] - Y[j, 1]) ** 2 + (X[i, 2] - Y[j, 2]) ** 2
                out[i] += np.exp(-square / 3) * w[j]
    return out


def listed_blocks(count: int = 5000) -> Race:
    """The loop is handed its bounds as an array, and no two of its blocks share a row."""
    rng = np.random.default_rng(0)
    edges = np.append(0, np.cumsum(rng.integers(24, 41, count)))
    (X, Y, W), partner = clouds(3, "float64", n=edges[-1]), rng.permutation(count)
    bounds = np.column_stack([edges[:-1], edges[1:], edges[partner], edges[partner + 1]])
    blocks = [(slice(a, b), slice(c, d)) for a, b, c, d in bounds.tolist()]
    numba.set_num_threads(current().threads)
    loop = Peer("a Numba loop", lambda: _block_loop(X, Y, W[:, 0], bounds), 1)
    return Race(lambda: hmlp.kernel_sum(X, Y, W[:, 0], blocks=blocks), [loop])


def in_order(d: int, kind: str, m: int = 5000, n: int = 50_000) -> Race:
    rng = np.random.default_rng(0)
    Y = rng.standard_normal((n, d), np.float32)
    Y = Y.cumsum(axis=0) if kind == "a trajectory" else Y[Y[:, 0].argsort()]
    X, order = Y[rng.integers(n, size=m)] + rng.standard_normal((m, d), np.float32), rng.permutation(n)
    mixed = Y[order]
    peer = Peer(
        "the same points shuffled", lambda: hmlp.knn(X, mixed, K), 0.7, lambda a, b: equal(a[0], b[0]), is_ours=True
    )
    return Race(lambda: hmlp.knn(X, Y, K), [peer])


def _on_all_pairs(call: Any) -> Any:
    least, plan.LEAST_WORK = plan.LEAST_WORK, 1 << 200
    try:
        return call()
    finally:
        plan.LEAST_WORK = least


DEGENERATE = {
    "all equal": lambda X: np.ones_like(X),
    "on a line": lambda X: X[:, :1] * [1, 2, 3],
    "some infinite": lambda X: np.where(X < 1e-3, np.inf, X),
    "one far outlier": lambda X: np.vstack([X, [1e100] * 3]),
}


def against_all_pairs(X: np.ndarray, target: float) -> Race:
    call = lambda: hmlp.knn(X, k=K)
    return Race(call, [Peer("our search of all pairs", partial(_on_all_pairs, call), target, equal, is_ours=True)])


def growth() -> Race:
    small, large = points(100_000, 3), points(1_000_000, 3)
    tenth = Peer("a tenth of the points", lambda: hmlp.knn(small, k=K), 10 / 13, None, terms=len(small))
    return Race(lambda: hmlp.knn(large, k=K), [tenth], terms=len(large))


def memory_growth() -> Quantity:
    set_up = "X = np.random.default_rng(0).random(({}, 3)); hmlp.knn(X[:20_000], k=10)"
    small, large = (peak_megabytes(set_up.format(n), "hmlp.knn(X, k=10)") for n in (300_000, 3_000_000))
    return Quantity(large / small, "×", at_most=11)


ROWS: Rows = {
    **{
        f"knn of a million, {d}-D, {kind}": partial(nearest, d, kind)
        for d in (2, 3)
        for kind in ("uniform", "clustered")
    },
    "radius_neighbors of 300,000, 3-D": within,
    "haversine knn of 100,000": partial(on_the_globe, False),
    "haversine radius_neighbors of 100,000": partial(on_the_globe, True),
    "Lennard-Jones, 50,000 atoms, periodic": lennard_jones,
    "causal attention 16,384²": partial(attention, None, 1.7),
    "attention 16,384², window of 128": partial(attention, 128, 20),
    **{f"1000 segments of about 200, d={d}": partial(segments, d) for d in (3, 32)},
    "5000 blocks of about 32×32": listed_blocks,
    **{
        f"knn in order, d={d}, {kind}": partial(in_order, d, kind)
        for d in (1, 3, 8, 64)
        for kind in ("sorted", "a trajectory")
    },
    **{
        f"knn with nothing to skip, 20,000² d={d}": lambda d=d: against_all_pairs(
            clouds(d, "float32", n=20_000)[0], 0.95
        )
        for d in (8, 16, 64)
    },
    **{
        f"knn of 20,000, {name}": lambda change=change: against_all_pairs(change(points(20_000, 3)), 0.7)
        for name, change in DEGENERATE.items()
    },
    "time of knn at ten times the points": growth,
    "memory of knn at ten times the points": memory_growth,
}
