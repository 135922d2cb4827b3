"""Forward and backward passes together, beside the tool that a user of PyTorch would pick. Gradients are compared."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch  # Before any row runs: imported after Numba's threads have started, it can run four times slower.

import hmlp.torch as ht
from bench.harness import Peer, Quantity, Race, Rows, close, peak_megabytes
from bench.kernels import clouds
from hmlp.gkmx.settings import current

N = 6000


def both_passes(function: Callable[..., Any], *arrays: np.ndarray) -> Callable[[], Any]:
    """Gives the result, and the gradients by all the arrays for one cotangent that is not uniform."""
    torch.set_num_threads(current().threads)
    inputs, cotangents = [torch.from_numpy(array).requires_grad_() for array in arrays], {}

    def run() -> tuple[np.ndarray, ...]:
        result = function(*inputs)
        if not cotangents:
            cotangents[0] = torch.rand(result.shape, generator=torch.Generator().manual_seed(0), dtype=result.dtype)
        return result.detach().numpy(), *(x.numpy() for x in torch.autograd.grad(result, inputs, cotangents[0]))

    return run


def rbf_inputs(d: int, n: int = N) -> tuple[np.ndarray, ...]:
    X, Y, W = clouds(d, "float32", n=n)
    return X, Y, W[:, 0].copy()


def rbf_sum(d: int) -> Race:
    from pykeops.torch import LazyTensor, Vi, Vj

    def lazy(X: Any, Y: Any, w: Any) -> Any:
        terms = (LazyTensor(torch.tensor([-1 / d])) * Vi(X).sqdist(Vj(Y))).exp() * Vj(w[:, None])
        return terms.sum(axis=1, backend="CPU")[:, 0]

    warm_up = both_passes(lazy, *rbf_inputs(d, 16))
    peer = Peer("PyKeOps", both_passes(lazy, *rbf_inputs(d)), 12, close(1e-4), slow=True, warm_up=warm_up)
    return Race(both_passes(ht.kernel_sum, *rbf_inputs(d)), [peer])


def users_rbf_sum(d: int) -> Race:
    def own(X: Any, Y: Any, w: Any) -> Any:
        return ht.pairwise(lambda x, y, i, j: torch.exp(-((x - y) ** 2).sum() * (1 / d)) * w[j], X, Y, "sum")

    built_in = Peer("the built-in", both_passes(ht.kernel_sum, *rbf_inputs(d)), 0.9, is_ours=True)
    return Race(both_passes(own, *rbf_inputs(d)), [built_in])


def distances(metric: str, p: int, target: float | None) -> Race:
    X, Y, _ = clouds(128, "float32", n=1500)
    peer = Peer("torch.cdist", both_passes(partial(torch.cdist, p=p), X, Y), target)
    return Race(both_passes(partial(ht.cdist, metric=metric), X, Y), [peer])


def attention(d: int = 64) -> Race:
    inputs = clouds(d, "float32", d, N)
    fused = lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*[x[None, None] for x in qkv])[0, 0]
    ours = lambda Q, K, V: ht.pairwise(lambda q, k, i, j: (q @ k / 8, V[j]), Q, K, "softmax")
    return Race(both_passes(ours, *inputs), [Peer("PyTorch", both_passes(fused, *inputs), 1.2)])


def product(semiring: str, n: int = 500) -> Race:
    A, B, _ = clouds(n, "float32", n=n)
    reduce = (lambda terms: terms.logsumexp(1)) if semiring == "log" else (lambda terms: terms.max(1).values)
    peer = Peer("PyTorch's broadcast", both_passes(lambda A, B: reduce(A[:, :, None] + B), A, B), 20, slow=True)
    return Race(both_passes(partial(ht.matmul, semiring=semiring), A, B), [peer])


def sinkhorn_divergence(X: Any, Y: Any, blur: float = 0.05) -> Any:
    """GeomLoss's default scheme: halve the blur from the diameter down, and differentiate only the last update."""
    both = torch.cat([X, Y]).detach()
    diameter = float((both.amax(0) - both.amin(0)).norm())
    blurs = [diameter, *np.exp(np.arange(math.log(diameter), math.log(blur), math.log(0.5))), blur]
    couples, partners = [(X, Y), (Y, X), (X, X), (Y, Y)], [1, 0, 2, 3]

    def updated(potentials: list[Any], eps: float) -> list[Any]:
        return [
            -eps * ht.kernel_logsumexp(x, y.detach(), potentials[n] / eps - math.log(len(y)), gamma=0.5 / eps)
            for (x, y), n in zip(couples, partners, strict=True)
        ]

    with torch.no_grad():
        potentials = updated([torch.zeros(len(x)) for x, _ in couples], diameter**2)
        for width in blurs:
            potentials = [(old + new) / 2 for old, new in zip(potentials, updated(potentials, width**2), strict=True)]
    f, g, own_f, own_g = updated(potentials, blur**2)
    return (f - own_f).mean() + (g - own_g).mean()


def sinkhorn(n: int = 5000) -> Race:
    from geomloss import SamplesLoss

    rng = np.random.default_rng(0)
    X, Y = rng.random((n, 3), np.float32), rng.random((n, 3), np.float32) ** 2

    def peer(backend: str) -> Peer:
        run = partial(both_passes, SamplesLoss("sinkhorn", blur=0.05, backend=backend))
        return Peer(f"GeomLoss, {backend}", run(X, Y), 8, close(1e-3), slow=True, warm_up=run(X[:16], Y[:16]))

    return Race(both_passes(sinkhorn_divergence, X, Y), [peer("tensorized"), peer("online")])


def memory(call: str, d: int) -> Quantity:
    set_up = f"""
import torch, hmlp.torch as ht
def gradients(n):
    X, Y, V = (x[:n] for x in inputs)
    return torch.autograd.grad(({call}).sum(), [X, Y, V])
inputs = [torch.randn(100_000, {d}, requires_grad=True) for _ in range(3)]
gradients(3000)"""
    return Quantity(peak_megabytes(set_up, "gradients(100_000)"), "MB", at_most=200)


ROWS: Rows = {
    **{f"gradients of an rbf sum, 6000² d={d}": partial(rbf_sum, d) for d in (3, 32)},
    **{f"gradients of a user's rbf sum, 6000² d={d}": partial(users_rbf_sum, d) for d in (3, 32)},
    "gradients of cityblock cdist, 1500² d=128": partial(distances, "cityblock", 1, 4),
    "gradients of euclidean cdist, 1500² d=128": partial(distances, "euclidean", 2, None),
    "gradients of attention, 6000² d=64": attention,
    **{f"gradients of a {name} product, n=500": partial(product, name) for name in ("log", "max_plus")},
    "gradients of a Sinkhorn divergence, 5000² d=3": sinkhorn,
    "memory of the gradients of an rbf sum, 100,000² d=3": partial(memory, "ht.kernel_sum(X, Y, V[:, 0])", 3),
    "memory of the gradients of attention, 100,000² d=16": partial(
        memory, "ht.pairwise(lambda q, k, i, j: (q @ k / 4, V[j]), X, Y, 'softmax')", 16
    ),
}
