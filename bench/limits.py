"""What a host program feels: growth with size, the cost of the checks, Ctrl-C, and memory over many ops."""

from __future__ import annotations

import signal
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.engine import operands
from bench.harness import Peer, Quantity, Race, Rows, in_fresh_process, peak_megabytes
from hmlp.gkmx import engine

USUAL = {"m": 1000, "n": 1000, "k": 1000}


def tenfold_time(axis: str) -> Race:
    small, large = operands("float32", **USUAL), operands("float32", **USUAL | {axis: 10_000})
    peer = Peer("the rate at 1000³", lambda: hmlp.matmul(*small, "min_plus"), 0.9, compare=None, terms=1e9)
    return Race(lambda: hmlp.matmul(*large, "min_plus"), [peer], 1e10)


def scratch(m: int, n: int, k: int) -> Quantity:
    set_up = f"""
A, B = np.ones(({m}, {k}), "f4"), np.ones(({k}, {n}), "f4")
hmlp.matmul(A[:200, :200], B[:200, :200], "min_plus")
"""
    return Quantity(peak_megabytes(set_up, 'hmlp.matmul(A, B, "min_plus")'), "MB")


def outside_the_engine(function: Any, shapes: list[tuple[int, ...]], **keywords: Any) -> Quantity:
    """The share of a call that goes to the input gate, the scans and tracing."""
    arrays, run, inside, shares = [np.random.default_rng(0).random(s, np.float32) for s in shapes], engine.run, [], []

    def timed(*problems: Any) -> None:
        start = time.perf_counter()
        run(*problems)
        inside.append(time.perf_counter() - start)

    engine.run = timed
    try:
        for _ in range(6):
            inside.clear()
            start = time.perf_counter()
            function(*arrays, **keywords)
            shares.append(1 - sum(inside) / (time.perf_counter() - start))
    finally:
        engine.run = run
    return Quantity(100 * np.median(shares[1:]), "%", at_most=2)


def interrupt() -> Quantity:
    """The longest wait between the signal and the exception."""
    X, waits = np.random.default_rng(0).random((1_000_000, 3)), []
    hmlp.kernel_sum(X[:2000])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in (0.5, 0.83, 1.17, 1.61):
        start = time.perf_counter()
        threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
        with suppress(KeyboardInterrupt):
            hmlp.kernel_sum(X)
        waits.append(time.perf_counter() - start - delay)
    signal.signal(signal.SIGINT, previous)
    return Quantity(max(waits), "s", at_most=1)


def many_ops(count: int) -> Quantity:
    """How much the process grows over the ops that follow the first 600, by when its caches are full."""
    source = f"""
import numpy as np, psutil, hmlp
A = np.ones((2, 2), np.int64)
for n in range({count}):
    if n == 600:
        before = psutil.Process().memory_info().rss
    op = eval(f"lambda a, b: (a >> {{n % 50}}) + (b >> {{n // 50 % 50}}) + (a << {{n // 2500}})")
    with hmlp.options(blocking=hmlp.Blocking(mr=1, nr=4, unroll=1)):
        hmlp.gkmm("N", "N", A, A, op2=op)
print(psutil.Process().memory_info().rss - before)
"""
    return Quantity(float(in_fresh_process(source)) / 1e6, "MB")


ROWS: Rows = {
    **{f"time at ten times {axis}": partial(tenfold_time, axis) for axis in USUAL},
    "scratch at 2000³": partial(scratch, 2000, 2000, 2000),
    **{
        f"scratch at ten times that {axis}": partial(scratch, **dict.fromkeys(USUAL, 2000) | {axis: 20_000})
        for axis in USUAL
    },
    "checks in min_plus n=2000": partial(outside_the_engine, hmlp.matmul, [(2000, 2000)] * 2, semiring="min_plus"),
    "checks in kernel_sum 20,000² d=3": partial(outside_the_engine, hmlp.kernel_sum, [(20_000, 3)] * 2),
    "checks in cityblock knn 5000x50000 d=64": partial(
        outside_the_engine, hmlp.knn, [(5000, 64), (50_000, 64)], k=10, metric="cityblock"
    ),
    "Ctrl-C in a long kernel_sum": interrupt,
    "growth over 10,000 distinct ops": partial(many_ops, 10_000),
}
