"""Runs a problem on the device that holds its arrays."""

from __future__ import annotations

from math import ceil

import numpy as np

from hmlp.cuda import device, lower
from hmlp.cuda.plan import Launch, launches
from hmlp.cuda.tiling import shared_bytes
from hmlp.gate.arrays import Array, same_device
from hmlp.gate.device import library, wait_if_borrowing
from hmlp.problem.problem import Problem


def run(problem: Problem) -> None:
    """Queues the work on CuPy's current stream, and waits only if an op might raise or an array is borrowed.

    Operands, `start` and outputs are CuPy arrays. Captured arrays and weights may be NumPy's too.
    """
    same_device(A=problem.a.arrays[0], B=problem.b.arrays[0], out=next(iter(problem.sink.outputs), None))
    with problem.a.arrays[0].device as gpu:
        for launch in launches(problem, device.limits(gpu.id), lambda array: array.data.ptr):
            _queue(launch, gpu.id)


def _queue(launch: Launch, gpu: int) -> None:
    cupy, work, tiling = library(), launch.work, launch.tiling
    alive = []  # Memory that is freed after the launches is not handed out again before they have run.

    def captured(array: Array, dtype: np.dtype) -> Array:
        alive.append(device.captured(array, dtype))
        return alive[-1]

    def scratch(size: int) -> int:
        alive.append(cupy.empty(size, np.uint8))
        return alive[-1].data.ptr

    split_k, depth = _cut(work.k, tiling.step, tiling.split_k)
    split_n, span = _cut(work.n, tiling.block_n, tiling.split_n if work.total_bytes else work.n)
    rows = work.batches * work.m
    errors = [error for op in launch.ops for error in op.errors]
    fault = cupy.full(1, len(errors), np.int32) if errors else None

    # The fields of `Args` in operands.cuh.
    cells = [work.m, work.n, work.k, work.batches, split_k, depth, split_n, span]
    cells.append(scratch(split_k * rows * work.n * work.state_bytes) if tiling.split_k > 1 else 0)
    cells.append(scratch(split_n * rows * work.total_bytes) if work.total_bytes and split_n > 1 else 0)
    cells.append(0 if fault is None else fault.data.ptr)
    cells += [*launch.arrays[0].shape[:-2], 0]
    for array in launch.arrays:
        cells += [array.data.ptr, *array.strides[:-2], 0, *array.strides[-2:]]
    for op in launch.ops:
        cells += lower.encode(op, captured)
    cells.append(0)

    module, shared = device.module(launch.kernel, gpu), shared_bytes(tiling, work)
    blocks = work.batches * ceil(work.m / tiling.block_m) * split_n
    if tiling.split_k > 1:
        device.launch(module, "partial", blocks * split_k, tiling.threads, shared, cells)
    device.launch(module, "product", blocks, tiling.threads, shared, cells)
    if work.total_bytes and split_n > 1:
        device.launch(module, "conclude", ceil(rows / tiling.threads), tiling.threads, 0, cells)
    wait_if_borrowing()
    if fault is not None and (number := fault.item()) < len(errors):
        raise errors[number]()


def _cut(length: int, unit: int, most: int) -> tuple[int, int]:
    """The number of parts, at least one, and their length, a multiple of `unit`."""
    size = unit * max(1, ceil(length / (unit * most)))
    return max(1, ceil(length / size)), size
