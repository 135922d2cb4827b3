"""The GPU back end against cuBLAS and PyTorch, in float32. Needs CuPy and PyTorch with CUDA."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close

_CHUNK = 2048  # Rows of the kernel matrix that PyTorch forms at a time.


def random(*shape: int, dtype: Any = np.float32) -> Any:
    import cupy

    return cupy.random.default_rng(sum(shape)).random(shape, np.float64).astype(dtype)


def waited(function: Callable[..., Any], *args: Any, **keywords: Any) -> Callable[[], Any]:
    """The call, followed by a wait for the device."""
    import cupy

    def call() -> Any:
        result = function(*args, **keywords)
        cupy.cuda.Device().synchronize()
        return result

    return call


def seconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """The median time of a call, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def _agree(ours: Any, theirs: Any) -> None:
    close()(ours.get(), theirs.cpu().numpy())


def _tensors(*arrays: Any) -> list[Any]:
    import torch

    torch.set_float32_matmul_precision("highest")  # No TF32.
    return [torch.from_dlpack(array) for array in arrays]


def min_plus(n: int) -> Quantity:
    A, B = random(n, n), random(n + 1, n)[1:]
    call = waited(hmlp.gkmm, "N", "N", A, B, op1=min, op2=hmlp.add)
    C = call()
    for i in range(0, n, 61):
        assert (C[i] == (A[i, :, None] + B).min(axis=0)).all(), "our result differs from CuPy's broadcast"
    return Quantity(2 * n**3 / seconds(call) / 1e12, "T operations/s", at_least=24)


def product(n: int) -> Race:
    import torch

    A, B = random(n, n), random(n + 1, n)[1:]
    peer = Peer("cuBLAS without TF32", waited(torch.matmul, *_tensors(A, B)), 0.8, _agree)
    return Race(waited(hmlp.gkmm, "N", "N", A, B), [peer], terms=n**3)


def cityblock(n: int, d: int) -> Race:
    import torch

    X, Y = random(n, d), random(n + 1, d)[1:]
    peer = Peer("torch.cdist", waited(torch.cdist, *_tensors(X, Y), p=1), 40, _agree)
    return Race(waited(hmlp.cdist, X, Y, "cityblock"), [peer], terms=n * n * d)


def gaussian_sum(n: int, d: int, target: float) -> Race:
    import torch

    X, Y, w, gamma = random(n, d), random(n + 1, d)[1:], random(n), 1 / d

    def chunked(x: Any, y: Any, weights: Any) -> Any:
        return torch.cat([torch.exp(-gamma * torch.cdist(rows, y) ** 2) @ weights for rows in x.split(_CHUNK)])

    peer = Peer("chunked PyTorch", waited(chunked, *_tensors(X, Y, w)), target, _agree)
    return Race(waited(hmlp.kernel_sum, X, Y, w, gamma=gamma), [peer], terms=n * n)


ROWS: Rows = {
    "min/add float32 n=8192": partial(min_plus, 8192),
    "add/mul float32 n=8192": partial(product, 8192),
    "cityblock cdist 8192² d=256": partial(cityblock, 8192, 256),
    "rbf kernel_sum 100,000² d=3": partial(gaussian_sum, 100_000, 3, 20),
    "rbf kernel_sum 100,000² d=32": partial(gaussian_sum, 100_000, 32, 5),
}
