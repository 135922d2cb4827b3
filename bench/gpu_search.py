"""Times tilings on each kind of shape, for the table in hmlp/cuda/tiling.py.

Run it as `python -m bench.gpu_search [PIECE OF A NAME ...]`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.gpu import random, seconds, waited
from hmlp.cuda.tiling import Tiling, forced

Call = Callable[[], Any]


def tilings(*shapes: tuple[int, ...], steps: Sequence[int], **fixed: int) -> list[Tiling]:
    """Each shape is (block_m, block_n, tile_m, tile_n, resident)."""
    return [Tiling(*shape[:4], step, resident=shape[4], **fixed) for shape in shapes for step in steps]


LARGE = tilings(
    (128, 128, 8, 8, 2), (128, 128, 8, 8, 1), (128, 256, 8, 16, 1), (256, 128, 16, 8, 1), (128, 128, 8, 16, 2),
    (128, 128, 16, 8, 2), (128, 64, 8, 8, 3), (64, 128, 8, 8, 3), (128, 64, 8, 4, 2), (64, 64, 4, 4, 2), steps=(8, 16),
)
MEDIUM = tilings(
    (128, 128, 8, 8, 2),
    (128, 64, 8, 4, 2),
    (64, 64, 8, 4, 2),
    (64, 64, 4, 4, 1),
    (32, 32, 2, 2, 1),
    steps=(16,),
)
_SUMS = (
    (128, 128, 8, 8, 2),
    (128, 128, 8, 8, 1),
    (128, 64, 8, 8, 3),
    (512, 16, 4, 16, 3),
    (256, 16, 2, 16, 4),
    (512, 8, 4, 8, 4),
    (64, 64, 4, 4, 4),
)
SUMS = tilings(*_SUMS, steps=(4, 8), split_n=16)
ORDERED = tilings(
    (128, 16, 1, 16, 1), (64, 32, 1, 32, 1), (256, 16, 2, 16, 1), (128, 4, 1, 4, 1), steps=(8, 16)
)
TALL = [
    each
    for split in (1, 8)
    for each in tilings(
        (128, 4, 1, 4, 1),
        (128, 1, 1, 1, 1),
        (64, 4, 1, 1, 1),
        (32, 4, 1, 1, 1),
        steps=(16, 32),
        split_k=split,
    )
]
DEEP = tilings((16, 16, 1, 1, 1), (16, 16, 2, 2, 1), steps=(32, 64), split_k=512)
SMALL = tilings((32, 32, 2, 2, 1), (32, 32, 4, 4, 1), (32, 32, 4, 2, 1), steps=(8, 16))


def product(m: int, n: int, k: int, dtype: str = "f4", batch: tuple[int, ...] = (), **ops: Any) -> Call:
    A, B = ((100 * random(*batch, *shape)).astype(dtype) for shape in ((m, k), (k, n)))
    return waited(hmlp.gkrm if "opreduce" in ops else hmlp.gkmm, "N", "N", A, B, **ops)


def distances(n: int, d: int) -> Call:
    return waited(hmlp.cdist, random(n, d), random(n + 1, d)[1:], "cityblock")


def sums(n: int, d: int, *columns: int, dtype: str = "f4") -> Call:
    return waited(hmlp.kernel_sum, random(n, d, dtype=dtype), None, random(n, *columns, dtype=dtype))


CASES: dict[str, tuple[Callable[[], Call], list[Tiling]]] = {
    "add/mul 8192": (partial(product, 8192, 8192, 8192), LARGE),
    "min/add 8192": (partial(product, 8192, 8192, 8192, op1=min, op2=hmlp.add), LARGE),
    "add/mul float64 4096": (partial(product, 4096, 4096, 4096, "f8"), LARGE),
    "cityblock 8192 d=256": (partial(distances, 8192, 256), LARGE),
    "add/mul 2048": (partial(product, 2048, 2048, 2048), LARGE),
    "add/mul 1024": (partial(product, 1024, 1024, 1024), MEDIUM),
    "sum d=3": (partial(sums, 100_000, 3), SUMS),
    "sum d=32": (partial(sums, 100_000, 32), SUMS),
    "sum float64 d=3": (partial(sums, 50_000, 3, dtype="f8"), SUMS),
    "sum of 8 columns d=3": (partial(sums, 50_000, 3, 8), SUMS),
    "ordered rows": (
        partial(product, 50_000, 20_000, 16, opreduce=lambda c, x: c * 0.5 + x, init_c=0),
        ORDERED,
    ),
    "one column": (partial(product, 16384, 1, 16384), TALL),
    "deep": (partial(product, 16, 16, 10**7), DEEP),
    "batch of 32³": (partial(product, 32, 32, 32, batch=(100_000,)), SMALL),
}


def search(call: Call, candidates: Sequence[Tiling]) -> list[tuple[float, Tiling | None]]:
    """The time of each tiling that breaks no rule and of the table's own (None), fastest first."""
    expected = call()

    def usable(tiling: Tiling) -> bool:
        with forced(tiling):
            try:
                result = call()
            except ValueError:
                return False
        assert np.allclose(result, expected, rtol=1e-3), f"{tiling} gives another result"
        return True

    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL.
        kept = [tiling for tiling, fits in zip(candidates, pool.map(usable, candidates), strict=True) if fits]
    times = []
    for tiling in (None, *kept):
        with forced(tiling):
            times.append((seconds(call, 3), tiling))
    return sorted(times, key=lambda pair: pair[0])


def main() -> None:
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    print(*Tiling._fields)
    for name, (set_up, candidates) in CASES.items():
        if not sys.argv[1:] or any(piece in name for piece in sys.argv[1:]):
            print(f"\n{name}")
            for time, tiling in search(set_up(), candidates):
                print(f"{1e3 * time:9.3f} ms ", *(tiling or ["the table"]), flush=True)


if __name__ == "__main__":
    main()
