"""Runs a problem on the device that holds its arrays."""

from __future__ import annotations

from math import ceil

import numpy as np

from hmlp.cuda import device, lower
from hmlp.cuda.plan import Launch, launch_of
from hmlp.cuda.tiling import part_bytes
from hmlp.gate.arrays import Array, same_device
from hmlp.gate.device import library, wait_if_borrowing
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Problem
from hmlp.tape import refuse_replay


def run(problem: Problem) -> None:
    """Queues the work on CuPy's current stream, and waits only if an op might raise or an array is borrowed.

    Operands, `start` and outputs are CuPy arrays. Captured arrays and the sink's inputs may be NumPy's too.
    """
    refuse_replay("it runs on a GPU")
    same_device(A=problem.a.arrays[0], B=problem.b.arrays[0], out=next(iter(problem.sink.outputs), None))
    with problem.a.arrays[0].device as gpu:
        if launch := launch_of(problem, device.limits(gpu.id), lambda array: array.data.ptr):
            _queue(problem, launch, gpu.id)


class _Memory(list[Array]):
    """Holds a launch's own arrays. What is freed after the launch is not handed out again before it has run."""

    def resident(self, array: Array, dtype: np.dtype) -> Array:
        self.append(device.captured(array, dtype))
        return self[-1]

    def table(self, integers: np.ndarray) -> int:
        self.append(library().asarray(np.ascontiguousarray(integers, np.int64)))
        return self[-1].data.ptr

    def scratch(self, size: int) -> int:
        self.append(library().empty(size, np.uint8))
        return self[-1].data.ptr


def _queue(problem: Problem, launch: Launch, gpu: int) -> None:
    (batches, m, n, k), (kernel, tiling, work, ops, arrays), memory = problem.shape, launch, _Memory()
    split_k, depth = _cut(k, tiling.step, tiling.split_k)
    split_n, span = _cut(work.n, tiling.block_n, tiling.split_n if work.walks else work.n)
    concludes = work.sink in ("weigh", "nearest") or (work.sink == "reduce" and split_n > 1)
    errors = [error for op in ops for error in op.errors]
    fault = library().full(1, len(errors), np.int32) if errors else None
    strip_count, tables = ceil(m / tiling.block_m), [0, 0]
    if isinstance(problem.domain, Ranges):
        strips, ranges = _strips(problem.domain, tiling.block_m)
        strip_count, tables = len(strips), [memory.table(strips), memory.table(ranges)]

    # The fields of `Args` in arguments.cuh.
    cells = [m, n, k, batches, work.extent, split_k, depth, split_n, span]
    cells.append(memory.scratch(split_k * batches * m * n * work.state_bytes) if tiling.split_k > 1 else 0)
    cells.append(memory.scratch(split_n * batches * m * part_bytes(work)) if concludes else 0)
    cells += [0 if fault is None else fault.data.ptr, *problem.domain.band, strip_count, *tables]
    cells += [*arrays[0].shape[:-2], 0]
    for array in arrays:
        array = memory.resident(array, array.dtype) if type(array) is np.ndarray else array
        strides = [stride * (length > 1) for stride, length in zip(array.strides, array.shape, strict=True)]
        cells += [array.data.ptr, *strides[:-2], 0, *strides[-2:]]
    for op in ops:
        cells += lower.encode(op, memory.resident)
    argument = device.argument([*cells, 0])

    module, blocks = device.module(kernel, gpu), batches * strip_count * split_n
    if tiling.split_k > 1:
        module.launch("partial", blocks * split_k, argument)
    module.launch("product", blocks, argument)
    if concludes:
        threads = batches * m * (work.extent if work.sink == "weigh" else 1)
        module.launch("conclude", ceil(threads / tiling.threads), argument)
    wait_if_borrowing()
    if fault is not None and (number := fault.item()) < len(errors):
        raise errors[number]()


def _cut(length: int, unit: int, most: int) -> tuple[int, int]:
    """The number of parts, at least one, and their length, a multiple of `unit`."""
    size = unit * max(1, ceil(length / (unit * max(most, 1))))
    return max(1, ceil(length / size)), size


def _strips(domain: Ranges, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The tables of `Strip` and of `Range`, which has no empty ones."""
    counts = -(-np.diff(domain.row_edges) // height)
    blocks = np.arange(len(counts)).repeat(counts)
    firsts = domain.row_edges[blocks] + height * (np.arange(len(blocks)) - (np.cumsum(counts) - counts)[blocks])
    heights = np.minimum(domain.row_edges[blocks + 1] - firsts, height)
    is_kept = domain.columns[:, 0] < domain.columns[:, 1]
    edges = np.append(0, np.cumsum(is_kept))[domain.range_edges]
    return np.column_stack([firsts, heights, blocks, edges[blocks], edges[blocks + 1]]), domain.columns[is_kept]
