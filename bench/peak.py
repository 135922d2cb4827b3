"""Measures how fast this machine issues a mix of instructions when nothing else holds it back.

Each loop works on registers alone, so no product whose inner step is that mix can be faster.
`python -m bench.peak` prints the limits.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import host
from hmlp.jit.ir import I64, POINTER, Function, Value, Variable

CHAINS = 12  # Independent accumulators: more than latency times issue width, and few enough not to spill.
UNROLL = 4
ITERATIONS = 1_000_000  # Some tens of milliseconds.
REPEATS = 5


def _least(x: Value, y: Value) -> Value:
    return (x < y).select(x, y)


def _greatest(x: Value, y: Value) -> Value:
    return (x > y).select(x, y)


def _square_added(x: Value, v: Value) -> Value:
    return x.fma(x, v)


def _argmin(v: Value, arg: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """b's bits stand in for the index."""
    term = a + b
    return _least(term, v), (term < v).select(b, arg)


# Each takes the accumulators of one element, then a and b, and gives the new accumulators.
MIXES: dict[str, Callable[..., Any]] = {
    "fma": lambda v, a, b: a.fma(b, v),
    "mul+add": lambda v, a, b: v + a * b,
    "add+min": lambda v, a, b: _least(a + b, v),
    "add+argmin": _argmin,
    "mul+max": lambda v, a, b: _greatest(a * b, v),
    "max+min": lambda v, a, b: _least(_greatest(a, b), v),
    "and+or": lambda v, a, b: v | (a & b),
    "sub+fma": lambda v, a, b: _square_added(a - b, v),
    "sub+abs+add": lambda v, a, b: v + (a - b).intrinsic("fabs"),
    "sub+abs+max": lambda v, a, b: _greatest((a - b).intrinsic("fabs"), v),
    "xor+popcount+add": lambda v, a, b: v + (a ^ b).intrinsic("ctpop"),
}


def _opaque(x: Value) -> Value:
    """The same register, at no cost, as a value that the optimiser cannot hoist or combine."""
    register = "w" if host().isa.name == "neon" else "v"
    return x.code.emit(x.dtype, x.lanes, f'call {x.type} asm sideeffect "", "={register},0"({x})')


def loop(mix: str, dtype: np.dtype) -> Function:
    """`void spin(pointer to CHAINS + 2 vectors, iterations)`."""
    width = host().isa.vector_bytes
    code = Function("spin", (POINTER, I64))
    data, iterations = code.arguments
    a, b, *chains = (Variable((data + n * width).load(dtype, width // dtype.itemsize)) for n in range(CHAINS + 2))
    members = MIXES[mix].__code__.co_argcount - 2
    states = [chains[first : first + members] for first in range(0, CHAINS, members)]
    with code.loop(0, iterations):
        for state in states * members * UNROLL:
            a.set(_opaque(a.get()))
            new = MIXES[mix](*(v.get() for v in state), a.get(), b.get())
            for v, value in zip(state, new if members > 1 else [new], strict=True):
                v.set(_opaque(value))
    for n, v in enumerate(chains, 2):
        (data + n * width).store(v.get())
    return code


@cache
def _compiled(mix: str, dtype: np.dtype) -> Compiled:
    return Compiled(loop(mix, dtype), host().target)


def peak(mix: str, dtype: Any, threads: int) -> float:
    """Inner steps a second, one element each, on that many threads."""
    dtype = np.dtype(dtype)
    lanes = host().isa.vector_bytes // dtype.itemsize
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(_compiled(mix, dtype).address)
    buffers = [np.ones((CHAINS + 2) * lanes, dtype) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(REPEATS):
            start = time.perf_counter()
            list(pool.map(lambda buffer: spin(buffer.ctypes.data, ITERATIONS), buffers))
            times.append(time.perf_counter() - start)
    return threads * ITERATIONS * UNROLL * CHAINS * lanes / min(times)


if __name__ == "__main__":
    from hmlp.gkmx.settings import current

    for name in MIXES:
        integer = {"mul+add": ["int32"], "and+or": ["uint8"], "xor+popcount+add": ["uint64"]}.get(name)
        for dtype in integer or ["float32", "float64"] + ["int32"] * (name in ("add+min", "max+min")):
            print(f"{name:<18} {dtype:<8} {peak(name, dtype, current().threads) / 1e9:7.1f} G terms/s")
