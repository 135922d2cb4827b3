"""hmlp.distributed on two one-thread worker processes of this machine."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import hmlp
import hmlp.distributed
from bench.harness import Peer, Quantity, Race, Rows

WORKERS = 2
WORKER_MEMORY = 600 * 10**6  # Python, Numba and Dask take about half of it.


@contextmanager
def cluster(**options: Any) -> Iterator[Client]:
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options |= {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options) as workers, Client(workers) as client:
        yield client


@contextmanager
def kernel_sum(n: int) -> Iterator[Race]:
    rng = np.random.default_rng(0)
    X, weights = rng.random((n, 3), np.float32), rng.random(n, np.float32)

    def warm_up() -> None:
        hmlp.kernel_sum(X[:20_000], weights=weights[:20_000])

    with cluster() as client:
        client.run(warm_up)
        warm_up()
        local = Peer(
            "local, 2 threads", lambda: hmlp.kernel_sum(X, weights=weights), target=0.8, threads=WORKERS, is_ours=True
        )
        yield Race(lambda: hmlp.distributed.kernel_sum(X, weights=weights).compute(), [local], rounds=1)


def knn_on_disk(times_memory: int, dimension: int = 128, chunk: int = 32_768, k: int = 10) -> Quantity:
    """How many workers are restarted. The answer is checked against local searches of each chunk."""
    import zarr

    rng = np.random.default_rng(0)
    X = rng.random((64, dimension), np.float32)
    count = -(-times_memory * WORKERS * WORKER_MEMORY // (4 * dimension * chunk)) * chunk
    with tempfile.TemporaryDirectory() as folder:
        shape = {"shape": (count, dimension), "chunks": (chunk, dimension)}
        stored = zarr.create_array(folder, dtype="float32", compressors=None, **shape)  # type: ignore[arg-type]
        candidates = []
        for first in range(0, count, chunk):
            stored[first : first + chunk] = block = rng.random((chunk, dimension), np.float32)
            distances, indices = hmlp.knn(X, block, k)
            candidates.append((distances, indices + first))
        distances, indices = map(np.hstack, zip(*candidates, strict=True))
        order = np.lexsort((indices, distances))[:, :k]

        with cluster(memory_limit=WORKER_MEMORY) as client:
            before = set(client.nthreads())
            found = dask.compute(*hmlp.distributed.knn(da.from_array(X, (32, -1)), da.from_zarr(folder), k))
            restarted = before - set(client.nthreads())
    np.testing.assert_equal(found, tuple(np.take_along_axis(x, order, 1) for x in (distances, indices)))
    return Quantity(len(restarted), "workers restarted", at_most=0)


ROWS: Rows = {
    "kernel_sum float32 200,000², d=3": partial(kernel_sum, 200_000),
    "knn on Zarr, 4× the workers' memory": partial(knn_on_disk, 4),
}
