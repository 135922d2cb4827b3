"""Generates Floyd and Warshall's loop for a small diagonal block, where each pivot needs the one before.

    for p, i, j in range(n):
        D[i, j] = step(v=D[i, j], a=D[i, p], b=D[p, j])

The block passes through a copy whose rows are padded to whole vectors.
"""

from __future__ import annotations

import ctypes
from functools import lru_cache

import numpy as np

from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import Target, host
from hmlp.jit.ir import I64, POINTER, Function
from hmlp.microkernels.captured import data_address, encode
from hmlp.microkernels.lower import Scope
from hmlp.ops.graph import Graph, Op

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
    with code.loop(0, n) as p, code.loop(0, n) as i:
        row, pivot_row = block + i * pitch, block + p * pitch
        through = scope.given({"a": ((row + p * dtype.itemsize).load(dtype),)})
        with code.loop(0, pitch, _CHUNK_BYTES) as at:
            inputs = {"v0": ((row + at).load(dtype, lanes),), "b": ((pivot_row + at).load(dtype, lanes),)}
            (row + at).store(through.given(inputs).results[0][0])
    return Compiled(code, target)
