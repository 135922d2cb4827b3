"""Generates Floyd and Warshall's loop for a small diagonal block, where each pivot needs the one before.

    for p, i, j in range(n):
        D[i, j] = step(v=D[i, j], a=D[i, p], b=D[p, j])

Pivots come in groups. A group's own rows take them one by one; every other row can then take them all in one pass.
The block passes through a copy whose rows are padded to whole vectors.
"""

from __future__ import annotations

import ctypes
from functools import lru_cache

import numpy as np

from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import Target, host
from hmlp.jit.ir import I64, POINTER, Function, Value
from hmlp.microkernels.captured import data_address, encode
from hmlp.microkernels.lanes import Planes
from hmlp.microkernels.lower import Scope
from hmlp.ops.graph import Graph, Op

_GROUP = 6  # Pivots for each load and store of a row. Their rows stay in L1, and their elements in registers.
_CHUNK_BYTES = 128  # Of a row, in one turn of the loop over j.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)


def pivot_on_all(D: np.ndarray, step: Op) -> None:
    """Runs the loop on a square array of native real numbers. The step must raise nothing."""
    n, pitch = len(D), -(-len(D) * D.itemsize // _CHUNK_BYTES) * _CHUNK_BYTES
    memory = np.zeros(n * pitch + 64, np.uint8)
    block = np.ndarray(D.shape, D.dtype, memory, -data_address(memory) % 64, (pitch, D.itemsize))
    block[...] = D
    routine = _compiled(step.graph, host().target)
    _SIGNATURE(routine.address)(data_address(block), n, pitch, encode(step))
    D[...] = block


@lru_cache(maxsize=32)
def _compiled(step: Graph, target: Target) -> Compiled:
    assert not step.faults
    code = Function("pivot", [POINTER, I64, I64, POINTER])
    (block, n, pitch, values), (dtype,) = code.arguments, step.dtypes
    lanes, scope = _CHUNK_BYTES // dtype.itemsize, Scope(code, step, values, code.buffer(8), None)

    def relax(i: Value, pivots: list[Value]) -> None:
        row = block + i * pitch
        throughs = [scope.given({"a": ((row + p * dtype.itemsize).load(dtype),)}) for p in pivots]
        with code.loop(0, pitch, _CHUNK_BYTES) as at:
            v: Planes = ((row + at).load(dtype, lanes),)
            for p, through in zip(pivots, throughs, strict=True):
                (v,) = through.given({"v0": v, "b": ((block + (p * pitch + at)).load(dtype, lanes),)}).results
            (row + at).store(v[0])

    with code.loop(0, n, _GROUP) as first:
        end = n.intrinsic("smin", first + _GROUP)
        with code.loop(first, end) as p, code.loop(first, end) as i:
            relax(i, [p])
        with code.loop(0, n) as i:
            relax(i, [(end - 1).intrinsic("smin", first + offset) for offset in range(_GROUP)])
    return Compiled(code, target)
