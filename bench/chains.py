"""Chains of products, as in hidden Markov models, and closures."""

from __future__ import annotations

from functools import partial
from unittest import mock

import numpy as np
from scipy.cluster.hierarchy import cophenet, single
from scipy.spatial.distance import squareform
from scipy.special import logsumexp

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close, equal, in_fresh_process, measure
from bench.semirings import paths, random
from hmlp.gkmx.settings import current
from hmlp.jit import cpu


def model(states: int, *shape: int) -> tuple[np.ndarray, ...]:
    """Probabilities of the first state, of the moves, and of each step's observation."""
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), states), rng.random((*shape, states))


# hmmlearn is timed at its C++ routines, without the checks and the emission model of its estimators.
def viterbi(states: int, steps: int, target: float | None, chains: int = 1) -> Race:
    from hmmlearn import _hmmc

    start, move, seen = model(states, chains, steps)
    seen = np.log(seen)

    def theirs() -> list[np.ndarray]:
        return [_hmmc.viterbi(start, move, each)[1] for each in seen]

    def ours() -> np.ndarray:
        return hmlp.scan(np.log(start), np.log(move), seen, return_path=True)[1]

    return Race(ours, [Peer("hmmlearn", theirs, target, slow=True)], chains * steps * states**2)


def forward(states: int, steps: int, target: float) -> Race:
    """Scaling is hmmlearn's faster mode, by about ten times. Each side gets the observations in the form it takes."""
    from hmmlearn import _hmmc

    start, move, seen = model(states, steps)
    log_seen = np.log(seen)

    def ours() -> float:
        return logsumexp(hmlp.scan(np.log(start), np.log(move), log_seen, "log")[-1])

    peer = Peer("hmmlearn, scaling", lambda: _hmmc.forward_scaling(start, move, seen)[0], target, close(), slow=True)
    return Race(ours, [peer], steps * states**2)


def paths_on_avx2(n: int, target: float) -> Quantity:
    """In a process of its own, since compiled code is kept."""
    source = f"from bench.chains import _print_paths_on_avx2; _print_paths_on_avx2({n}, {current().threads})"
    return Quantity(float(in_fresh_process(source)), "× SciPy", at_least=target)


def _print_paths_on_avx2(n: int, threads: int) -> None:
    avx2 = cpu.host()._replace(isa=cpu.ISAS["avx2"], target=cpu.ISAS["avx2"].target)
    cpu.host.cache_clear()
    with mock.patch.object(cpu, "Cpu", return_value=avx2):
        assert cpu.host() is avx2
    print(measure(partial(paths, False, 0, n), threads)["figures"][0]["value"])


def widest_paths(dtype: str, n: int = 2000) -> Race:
    (W,) = random(dtype, (n, n))
    W = np.minimum(W, W.T)

    def check(widths: np.ndarray) -> None:  # Single linkage joins two points at their minimax distance.
        equal(squareform(widths, checks=False), 1 - cophenet(single(1 - squareform(W, checks=False).astype(float))))

    peer = Peer("our one product", lambda: hmlp.matmul(W, W, "max_min"), 0.7, compare=None)
    return Race(lambda: hmlp.closure(W, "max_min"), [peer], n**3, check=check)


ROWS: Rows = {
    "Viterbi, 16 states × 100,000 steps": partial(viterbi, 16, 100_000, 2),
    "Viterbi, 256 states × 20,000 steps": partial(viterbi, 256, 20_000, 5),
    "Viterbi, 1000 chains of 64 states × 100 steps": partial(viterbi, 64, 100, None, 1000),
    "forward algorithm, 16 states × 100,000 steps": partial(forward, 16, 100_000, 1),
    "forward algorithm, 256 states × 20,000 steps": partial(forward, 256, 20_000, 3),
    "shortest_paths float64 n=1100": partial(paths, False, 15, 1100),
    "closure max_min float32 n=2000": partial(widest_paths, "float32"),
    "closure max_min float64 n=2000": partial(widest_paths, "float64"),
}
if cpu.host().isa.name == "avx512":
    ROWS["shortest_paths float64 n=1100, on AVX2"] = partial(paths_on_avx2, 1100, 15)
