"""add/mul across sizes and transposes: beside OpenBLAS, and beside our own rate at the neighbouring sizes."""

from __future__ import annotations

import time
from functools import partial
from itertools import product

import numpy as np

from bench.engine import FLOATS, operands
from bench.harness import Peer, Quantity, Race, Rows
from hmlp import gkmm

TARGETS = {64: 0.5, 128: 0.85, 250: 0.95}  # Of OpenBLAS's rate. Larger products should match it.


def square(dtype: str, n: int) -> Race:
    A, B = operands(dtype, n, n, n)
    peer = Peer("NumPy", lambda: A @ B, TARGETS.get(n, 1.0))
    return Race(lambda: gkmm("N", "N", A, B), [peer], n**3, ("fma", dtype), rounds=2 if n > 2000 else 3)


def dip(n: int) -> Quantity:
    """For the worst transpose: the least float32 rate at n - 1, n and n + 1, over the mean of the other two."""
    sizes, worst = (n - 1, n, n + 1), np.inf
    pairs = [operands("float32", size, size, size) for size in sizes]
    for flags in product("NT", repeat=2):
        seconds = np.full(3, np.inf)
        for _ in range(int(np.clip(1e10 / n**3, 2, 200))):
            for place, (A, B) in enumerate(pairs):
                start = time.perf_counter()
                gkmm(*flags, A, B)
                seconds[place] = min(seconds[place], time.perf_counter() - start)
        rates = np.power(sizes, 3.0) / seconds
        worst = min(worst, (2 * rates / (rates.sum() - rates)).min())
    return Quantity(worst, "×", at_least=0.75)


ROWS: Rows = {
    **{f"add/mul {t} n={n}": partial(square, t, n) for t in FLOATS for n in (64, 128, 250, 500, 1000, 2000, 4000)},
    **{f"worst dip around n={2**power}": partial(dip, 2**power) for power in range(4, 13)},
}
