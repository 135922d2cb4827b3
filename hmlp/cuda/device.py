"""CuPy's view of the device: captured arrays, limits and compiled modules."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hmlp.cuda.source import OPTIONS, Specialization, generate
from hmlp.cuda.tiling import Limits
from hmlp.gate.arrays import Array
from hmlp.gate.device import adopt, library
from hmlp.gate.overlap import distinct

_MODULES = 256  # Compiled kernels that stay loaded.


def captured(array: Any, dtype: np.dtype) -> Array:
    """An array that an op reads, on the current device. It has a first element even if it was empty."""
    cupy = library()
    if 0 in array.shape:
        return cupy.zeros((1,) * array.ndim, dtype)
    if isinstance(array, np.ndarray):
        return cupy.broadcast_to(cupy.asarray(np.asarray(distinct(array, array.ndim), dtype)), array.shape)
    array = adopt(array, "an array that an op captures")
    if array.device.id != (here := cupy.cuda.Device().id):
        raise ValueError(f"an op captures an array on GPU {array.device.id}, but the operands are on GPU {here}")
    return array.astype(dtype, copy=False)


@functools.cache
def limits(device: int) -> Limits:
    attributes = library().cuda.Device(device).attributes
    return Limits(
        threads=attributes["MaxThreadsPerBlock"],
        shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
        registers=attributes["MaxRegistersPerMultiprocessor"],
    )


@functools.lru_cache(_MODULES)
def module(kernel: Specialization, device: int) -> Any:
    """The kernel, loaded on the current device, whose number is `device`."""
    cuda = library().cuda
    # RawModule would add -ftz=true, which flushes subnormals to zero.
    binary, _ = cuda.compiler.compile_using_nvrtc(generate(kernel), OPTIONS, cache_in_memory=True)
    loaded = cuda.Module()
    loaded.load(binary)
    return loaded


def launch(loaded: Any, name: str, blocks: int, threads: int, shared_bytes: int, cells: list[int]) -> None:
    """Queues one function of a module on the current stream. Its argument is a struct of 8-byte cells."""
    driver = library().cuda.driver
    function = loaded.get_function(name)
    driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    words = np.array([cell % 2**64 for cell in cells], np.uint64)
    function((blocks,), (threads,), (words.view([("cells", np.uint64, len(cells))]),), shared_bytes)
