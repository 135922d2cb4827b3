"""The one harness that every benchmark uses.

A topic is a module of this package with a table `ROWS`, from a row's name to a function that sets the
row up. That function runs only if the row is chosen. It returns a `Race` or a `Quantity`, or a context
manager that gives one (for a row that needs a cluster or files)::

    def product(n: int) -> Race:
        A = np.random.default_rng(0).random((n, n))
        return Race(
            lambda: hmlp.matmul(A, A),
            [Peer("NumPy", lambda: A @ A, target=0.9)],
            terms=n**3,
            mix=("fma", np.float64),
        )

    ROWS: Rows = {f"add/mul float64 n={n}": partial(product, n) for n in (1000, 2000)}
"""

from __future__ import annotations

import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import hmlp
from bench.peak import peak
from hmlp.jit.cpu import host

Comparison = Callable[[Any, Any], Any]  # Takes our result and a peer's. Raises, or gives False, if they differ.

PAUSE = 0.12  # Seconds. OpenBLAS's and OpenMP's idle threads spin for up to about 0.1 s before they sleep.
TURN = 0.1  # Seconds. A contestant repeats a quick call for this long, so that it runs warm.
ROUNDS = 3
PATIENCE = 1.5  # Seconds. A slow peer that takes less gets as many turns as we do.
PACKAGES = """hmlp numpy scipy numba llvmlite scikit-learn faiss-cpu pykeops pykdtree tropical-gemm dask torch
geomloss hmmlearn fmm3dpy numkong cupy-cuda13x""".split()


def close(tolerance: float | None = None) -> Comparison:
    """Agreement within `tolerance` of the largest finite magnitude; by default, one that suits the dtype."""

    def compare(ours: Any, theirs: Any) -> None:
        if isinstance(ours, tuple):
            for member, other in zip(ours, theirs, strict=True):
                compare(member, other)
            return
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if ours.dtype.kind not in "fc":
            return equal(ours, theirs)
        bound = np.finfo(ours.dtype).eps ** (2 / 3) if tolerance is None else tolerance
        scale = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
        np.testing.assert_equal(ours.shape, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound * scale)

    return compare


def equal(ours: Any, theirs: Any) -> None:
    np.testing.assert_equal(ours, theirs)


@dataclass(frozen=True)
class Peer:
    """Someone else's way to do a row's job, or a yardstick that does another job."""

    name: str
    run: Callable[[], Any]
    target: float | None = None  # The least acceptable ratio of our rate to this peer's.
    compare: Comparison | None = close()  # None only for a yardstick, whose result is not ours.
    terms: float | None = None  # If the peer does a different amount of work from the row's `terms`.
    slow: bool = False  # Timed once if it outlasts PATIENCE, with no warm-up but `warm_up`.
    warm_up: Callable[[], Any] | None = None  # For a slow peer that compiles: the same call on small data.
    is_ours: bool = False  # Another way to do it with hmlp.
    threads: int | None = None  # Only for a row that is about thread counts.


@dataclass(frozen=True)
class Race:
    """Our way to do a job, timed in turn with the peers'. A GPU call must synchronise before it returns."""

    run: Callable[[], Any]
    peers: Sequence[Peer] = ()
    terms: float | None = None  # How many times the inner step runs: m * n * k.
    mix: tuple[str, Any] | None = None  # That step's key in `bench.peak.MIXES`, and its dtype.
    limit_target: float | None = None  # The least acceptable fraction of the mix's measured limit.
    seconds_target: float | None = None  # The longest acceptable time for one call.
    check: Callable[[Any], Any] | None = None  # Raises, or gives False, if our result is wrong.
    rounds: int = ROUNDS  # With 1, our warm-up is left out too: for a call that takes many seconds.


@dataclass(frozen=True)
class Quantity:
    """Something that the row measured itself, such as peak memory or start-up time."""

    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None


Row = Race | Quantity
Rows = dict[str, Callable[[], Row | AbstractContextManager[Row]]]


def measure(set_up: Callable[[], Row | AbstractContextManager[Row]], threads: int) -> dict[str, Any]:
    """Runs one row. Its "figures" each have a label, value, unit, at_least, at_most and met."""
    with ExitStack() as stack:
        stack.enter_context(hmlp.options(threads=threads, progress=False))
        row = set_up()
        if isinstance(row, AbstractContextManager):
            row = stack.enter_context(row)
        if isinstance(row, Quantity):
            return {"figures": [_figure("measured", row.value, row.unit, row.at_least, row.at_most)]}
        # Entered only now, because it reaches only the libraries that the set-up has already loaded.
        stack.enter_context(threadpool_limits(threads))
        return _race(row, threads)


def in_fresh_process(source: str, **environment: str) -> str:
    """What Python source prints when a new interpreter runs it: for start-up times and peak memory."""
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def peak_megabytes(set_up: str, call: str) -> float:
    """How far the expression `call` raises a new process's peak memory, less the size of its result.

    `set_up` makes the inputs, without large temporaries, and should make a small call to compile the ops.
    """
    source = f"""
import resource, sys, psutil, numpy as np, hmlp
{set_up}
before = psutil.Process().memory_info().rss
result = {call}
size = sum(member.nbytes for member in (result if isinstance(result, tuple) else (result,)))
if sys.platform == "linux":  # There, ru_maxrss starts from the parent's.
    highest = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
else:
    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(highest - before - size)
"""
    return max(0.0, float(in_fresh_process(source).split()[-1]) / 1e6)


def machine(threads: int) -> dict[str, Any]:
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()}
    return {
        "cpu": host().target.cpu,
        "isa": host().isa.name,
        "threads": threads,
        "blas": sorted({pool["architecture"] for pool in threadpool_info() if pool.get("architecture")}),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | {p: installed[p] for p in PACKAGES if p in installed},
    }


def _figure(label: str, value: float, unit: str, at_least: float | None, at_most: float | None) -> dict[str, Any]:
    met = None
    if at_least is not None or at_most is not None:
        met = bool((at_least is None or value >= at_least) and (at_most is None or value <= at_most))
    return {
        "label": label,
        "value": value,
        "unit": unit,
        "at_least": at_least,
        "at_most": at_most,
        "met": met,
    }


def _turn(run: Callable[[], Any], duration: float, threads: int | None) -> tuple[float, Any]:
    """The least time for one call, and a result."""
    with ExitStack() as stack:
        if threads is not None:
            stack.enter_context(hmlp.options(threads=threads))
            stack.enter_context(threadpool_limits(threads))
        time.sleep(PAUSE)
        times, end = [], time.perf_counter() + duration
        while True:
            start = time.perf_counter()
            result = run()
            now = time.perf_counter()
            times.append(now - start)
            if now >= end:
                # Among thousands of short calls the least is a fluke, so the median stands for them.
                return (float(np.median(times)) if len(times) > 100 else min(times)), result
            del result


def _verify(what: str, test: Callable[..., Any], *results: Any) -> None:
    try:
        verdict = test(*results)
    except AssertionError as error:
        raise AssertionError(f"{what}: {error}") from None
    if verdict is not None and not verdict:
        raise AssertionError(what)


def _race(race: Race, threads: int) -> dict[str, Any]:
    first, ours = _turn(race.run, 0, None)
    if race.check is not None:
        _verify("our result is wrong", race.check, ours)
    best = [first]
    for peer in race.peers:
        if peer.warm_up is not None:
            peer.warm_up()
        seconds, theirs = _turn(peer.run, 0, peer.threads)
        if peer.compare is not None:
            _verify(f"our result differs from that of {peer.name}", peer.compare, ours, theirs)
        best.append(seconds)
        del theirs
    del ours

    limit = 0.0
    for _ in range(race.rounds if race.rounds > 1 else 0):
        best[0] = min(best[0], _turn(race.run, TURN, None)[0])
        for position, peer in enumerate(race.peers, 1):
            if not peer.slow or best[position] < PATIENCE:
                best[position] = min(best[position], _turn(peer.run, TURN, peer.threads)[0])
        if race.mix is not None:
            time.sleep(PAUSE)
            limit = max(limit, peak(*race.mix, threads))

    terms = race.terms or math.nan
    figures = []
    if race.seconds_target is not None:
        figures.append(_figure("one call", 1e6 * best[0], "µs", None, 1e6 * race.seconds_target))
    for peer, seconds in zip(race.peers, best[1:], strict=True):
        ratio = seconds / best[0] * (terms / peer.terms if peer.terms else 1)
        about = {"seconds": seconds, "is_rival": peer.compare is not None and not peer.is_ours}
        figures.append(_figure(peer.name, ratio, "×", peer.target, None) | about)
    if race.mix is not None:
        limit = limit or peak(*race.mix, threads)
        figures.append(_figure(f"{race.mix[0]} limit", terms / best[0] / limit, "×", race.limit_target, None))
    return {"seconds": best[0], "terms": race.terms, "figures": figures}
