"""Searches for tiles and blocks that beat the defaults on this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from tqdm import tqdm

from hmlp.explanation import explain
from hmlp.gkmx import profile
from hmlp.gkmx.settings import Blocking, options
from hmlp.jit.cpu import host
from hmlp.ops.algebra import gkmm_algebra
from hmlp.products.primitives import gkmm

CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    f"{name} {dtype}": (dtype, ops)
    for name, dtypes, ops in (
        ("add/mul", "float32 float64 complex64 complex128", {}),
        ("min/add", "float32 float64 int32", {"op1": min, "op2": add}),
        ("squared difference", "float32 float64", {"op2": lambda x, y: (x - y) ** 2}),
        ("absolute difference", "float32 float64", {"op2": lambda x, y: abs(x - y)}),
    )
    for dtype in dtypes.split()
}
SIZE = 1100  # Of the searched product, for float32: several blocks each way, and no multiple of one.
GAIN = 1.02  # The least speed-up that is worth keeping.
DEFAULT = Blocking()  # Naming a Blocking also keeps an earlier profile out of the measurements.

Trial = Callable[[Blocking], tuple[float, np.ndarray]]


def _trial(dtype: str, ops: dict[str, Any], scale: float) -> Trial:
    """A function that times one product under a blocking, and gives its result."""
    size = int(scale * SIZE * (4 / np.dtype(dtype).itemsize) ** (1 / 3))
    A, B = (100 * np.random.default_rng(0).random((2, size, size))).astype(dtype)

    def run(blocking: Blocking) -> tuple[float, np.ndarray]:
        with options(blocking=blocking, progress=False):
            start = time.perf_counter()
            result = gkmm("N", "N", A, B, **ops)
            return time.perf_counter() - start, result

    return run


def _speedups(trial: Trial, candidate: Blocking, rival: Blocking, rounds: int) -> np.ndarray:
    """The rival's time over the candidate's, in interleaved pairs that take turns to go first."""
    ratios = []
    for turn in range(rounds):
        order = (candidate, rival) if turn % 2 else (rival, candidate)
        seconds = {blocking: trial(blocking)[0] for blocking in order}
        ratios.append(seconds[rival] / seconds[candidate])
    return np.array(ratios)


def _wins(ratios: np.ndarray) -> bool:
    """Whether the gain stands clear of the noise: nearly every pair shows one."""
    return bool(np.median(ratios) >= GAIN and np.quantile(ratios, 0.15) > 1)


def _changes(usual: Blocking) -> Iterator[dict[str, int]]:
    """The changes to try, likeliest first. Tiles keep to the registers that the usual one takes, or one more."""
    assert usual.mr and usual.nr and usual.mc and usual.kc
    yield from ({"kc": int(usual.kc * factor) // 8 * 8} for factor in (1.5, 2, 0.75))
    yield from ({"mc": int(usual.mc * factor)} for factor in (0.5, 1.5))
    yield from ({"nc": lanes} for lanes in (512, 2048))
    yield from ({"unroll": steps} for steps in (1, 2, 4, 8) if steps != usual.unroll)
    tiles = [(usual.mr + 1, usual.nr), (usual.mr - 1, usual.nr), (usual.mr // 2, 2 * usual.nr)]
    if usual.nr >= 32:
        tiles.append((2 * usual.mr, usual.nr // 2))
    yield from ({"mr": rows, "nr": lanes} for rows, lanes in tiles if rows > 0 and lanes <= 64)


def search(dtype: str, ops: dict[str, Any], deadline: float, tick: Callable[[], Any]) -> Blocking:
    """The best blocking found by about the deadline, one change at a time; DEFAULT if none is better."""
    trial, best, square = _trial(dtype, ops, 1), DEFAULT, np.broadcast_to(np.ones((), dtype), (SIZE, SIZE))
    with options(blocking=DEFAULT):
        usual = explain(gkmm, "N", "N", square, square, **ops).blocking
    _, expected = trial(DEFAULT)
    reserve = 80 * trial(DEFAULT)[0]  # For confirming the winner.
    for change in _changes(usual):
        if time.monotonic() + (best != DEFAULT) * reserve > deadline:
            break
        sizes = vars(best) | change
        for block, tile in (("mc", "mr"), ("nc", "nr")):
            if sizes[block] and sizes[tile]:
                sizes[block] += -sizes[block] % sizes[tile]
        candidate = replace(best, **sizes)
        # No blocking changes the order of the arithmetic, so a right result is identical.
        is_right = np.array_equal(trial(candidate)[1], expected)
        speedups = partial(_speedups, trial, candidate, best)
        if is_right and speedups(2).max() >= GAIN and _wins(speedups(8)):
            best = candidate
        tick()
    if best == DEFAULT or not _wins(_speedups(trial, best, DEFAULT, 12)):
        return DEFAULT
    others = (_speedups(_trial(dtype, ops, scale), best, DEFAULT, 6) for scale in (0.45, 1.6))
    return best if all(np.median(ratios) >= 1 for ratios in others) else DEFAULT


def tune(seconds: float) -> dict[str, Blocking]:
    """Searches each class in turn, saves the profile, and gives what it kept by the class's name."""
    start, kept, entries = time.monotonic(), {}, {}
    layout = "{l_bar}{bar}| {elapsed}"
    with tqdm(total=seconds, desc=f"tuning for {host().target.cpu}", bar_format=layout, disable=None) as bar:

        def tick() -> None:
            bar.update(min(seconds, time.monotonic() - start) - bar.n)

        for number, (name, (dtype, ops)) in enumerate(CLASSES.items()):
            now = time.monotonic()
            if now >= start + seconds:
                break
            best = search(dtype, ops, now + (start + seconds - now) / (len(CLASSES) - number), tick)
            if best != DEFAULT:
                step = gkmm_algebra(np.dtype(dtype), np.dtype(dtype), **ops).fold.step.graph
                kept[name] = entries[profile.kind(step)] = best
        bar.update(seconds - bar.n)
    profile.save(entries)
    return kept
