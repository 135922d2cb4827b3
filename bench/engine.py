"""gkmm and gkrm beside OpenBLAS, tropical-gemm and PyKeOps; threads, start-up and memory."""

from __future__ import annotations

import math
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np

import hmlp
from bench.harness import Peer, Quantity, Race, Rows, close, equal, in_fresh_process, peak_megabytes
from hmlp import add, gkmm, gkrm, opN, opT

FLOATS = ("float32", "float64")
SHAPES = {"n=2000": (2000, 2000, 2000), "1987x2011x1973": (1987, 2011, 1973)}


def operands(dtype: Any, m: int, n: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((m, k), dtype), rng.random((k, n), dtype)


def add_mul(dtype: str, shape: tuple[int, int, int]) -> Race:
    A, B = operands(dtype, *shape)
    peer = Peer("NumPy", lambda: A @ B, 0.9)
    return Race(lambda: gkmm(opN, opN, A, B), [peer], math.prod(shape), ("fma", dtype))


def min_add(dtype: str, shape: tuple[int, int, int]) -> Race:
    import tropical_gemm

    A, B = operands(dtype, *shape)
    theirs = tropical_gemm.minplus_matmul_2d if dtype == "float32" else tropical_gemm.minplus_matmul_2d_f64
    peers = [
        Peer("OpenBLAS's add/mul", lambda: A @ B, 0.45, compare=None),
        Peer("tropical-gemm", lambda: theirs(A, B), 3, equal, slow=True),
    ]
    return Race(lambda: gkmm(opN, opN, A, B, op1=min, op2=add), peers, math.prod(shape), ("add+min", dtype))


def lambdas(built_in: dict[str, Any], op1: Any, op2: Any, init_v: float) -> Race:
    A, B = operands("float32", *SHAPES["n=2000"])
    peer = Peer("the built-in spelling", lambda: gkmm(opN, opN, A, B, **built_in), 0.95, is_ours=True)
    return Race(lambda: gkmm(opN, opN, A, B, op1=op1, op2=op2, init_v=init_v), [peer], 2000**3)


def gaussian_sum() -> Race:
    from pykeops.numpy import Pm, Vi, Vj

    rng = np.random.default_rng(0)
    X, Y, w = (rng.random(shape, np.float32) for shape in ((10_000, 3), (10_000, 3), 10_000))
    gamma = 2.0

    def ours() -> np.ndarray:
        kernel = lambda v, i, j: math.exp(-gamma * v) * w[j]
        return gkrm(opN, opT, X, Y, op2=lambda x, y: (x - y) ** 2, opkernel=kernel)

    def theirs(rows: slice = slice(None)) -> np.ndarray:
        kernel = (-Pm(np.array([gamma], np.float32)) * Vi(X[rows]).sqdist(Vj(Y))).exp()
        return (kernel * Vj(w[:, None])).sum(axis=1, backend="CPU")[:, 0]

    return Race(ours, [Peer("PyKeOps", theirs, 10, close(1e-5), slow=True, warm_up=partial(theirs, slice(16)))])


def two_threads(**ops: Any) -> Race:
    A, B = operands("float32", *SHAPES["n=2000"])

    def on_two() -> np.ndarray:
        with hmlp.options(threads=2):
            return gkmm(opN, opN, A, B, **ops)

    return Race(
        on_two, [Peer("one thread", lambda: gkmm(opN, opN, A, B, **ops), 1.8, equal, is_ours=True, threads=1)], 2000**3
    )


def new_op() -> Quantity:
    """The slowest first call among several ops that this process has not seen."""
    X, Y = operands("float32", 200, 200, 8)
    gkmm(opN, opN, X, Y)
    calls = [
        lambda: gkmm(opN, opN, X, Y, op1=max, op2=lambda a, b: abs(a - b) * a),
        lambda: gkmm(opN, opN, X, Y, op2=lambda a, b: a - b if a > b else b * b),
        lambda: gkrm(opN, opN, X, Y, op2=lambda a, b: (a + b) ** 2, opkernel=lambda v: math.exp(-0.5 * v)),
    ]
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Quantity(max(times), "s", at_most=0.3)


FIRST_RESULT = """
import hmlp, numpy as np
A = np.ones((500, 500))
assert hmlp.gkmm(hmlp.opN, hmlp.opN, A, A, op1=min, op2=hmlp.add)[0, 0] == 2
"""
NUMBA_MODULE = "import numba\n\n@numba.njit(cache=True)\ndef twice(x):\n    return 2 * x\n"


def seconds_in_new_process(source: str, folder: str) -> float:
    start = time.perf_counter()
    in_fresh_process(f"import sys; sys.path.append({folder!r})\n{source}", NUMBA_CACHE_DIR=folder)
    return time.perf_counter() - start


def first_ever() -> Quantity:
    with tempfile.TemporaryDirectory() as folder:
        return Quantity(seconds_in_new_process(FIRST_RESULT, folder), "s", at_most=10)


def first_in_later_processes() -> Quantity:
    """Beyond importing Numba and loading one cached function. The first round fills both caches."""
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/doubling.py", "w") as module:
            module.write(NUMBA_MODULE)
        sources = (FIRST_RESULT, "import doubling; assert doubling.twice(1) == 2")
        rounds = [[seconds_in_new_process(source, folder) for source in sources] for _ in range(4)]
    ours, numba = np.min(rounds[1:], axis=0)
    return Quantity(ours - numba, "s", at_most=1)


def memory(m: int, n: int, k: int) -> Quantity:
    set_up = f"""
rng = np.random.default_rng(0)
X, Y = rng.random(({m}, {k}), np.float32), rng.random(({n}, {k}), np.float32)
def total(X, Y):
    return hmlp.gkrm("N", "T", X, Y, op2=lambda x, y: (x - y) ** 2, opkernel=lambda v: np.exp(-v / {k}))
total(X[:1000], Y[:1000])
"""
    return Quantity(peak_megabytes(set_up, "total(X, Y)"), "MB", at_most=100)


ROWS: Rows = {
    **{f"add/mul {t} {name}": partial(add_mul, t, shape) for t in FLOATS for name, shape in SHAPES.items()},
    **{f"min/add {t} {name}": partial(min_add, t, shape) for t in FLOATS for name, shape in SHAPES.items()},
    "lambdas for add/mul": partial(lambdas, {}, lambda v, t: v + t, lambda a, b: a * b, 0.0),
    "lambdas for min/add": partial(
        lambdas, {"op1": min, "op2": add}, lambda v, t: t if t < v else v, lambda a, b: a + b, math.inf
    ),
    "Gaussian sum by gkrm float32 10000² d=3": gaussian_sum,
    "two threads, add/mul": two_threads,
    "two threads, min/add": partial(two_threads, op1=min, op2=add),
    "first call of a new op": new_op,
    "import and first result, ever": first_ever,
    "import and first result, later, beyond Numba's own": first_in_later_processes,
    "memory of gkrm 100000x100000 k=3": partial(memory, 100_000, 100_000, 3),
    "memory of gkrm 1000000x2000 k=600": partial(memory, 1_000_000, 2_000, 600),
}
