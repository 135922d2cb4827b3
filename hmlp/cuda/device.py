"""All that touches CuPy's view of the device: arrays, limits and compiled modules."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from hmlp.cuda.source import OPTIONS, Kernel, generate
from hmlp.cuda.tiling import Limits
from hmlp.gkmx.problem import Array

_MODULES = 256  # Compiled kernels that stay loaded.


def library() -> ModuleType:
    """CuPy."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError("arrays on a GPU need CuPy; install hmlp with its `cuda` extra") from error
    return cupy


class _Loan:
    """Another library's memory, which that library reads, writes and frees with no regard for CuPy's stream.

    CuPy's views of the memory keep the loan alive, and it ends only when the work queued on them has.
    """

    def __init__(self, array: Array) -> None:
        self._array, self._stream = array, library().cuda.get_current_stream()
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": None}
        _LOANS.add(self)

    def __del__(self) -> None:
        self._stream.synchronize()


_LOANS: weakref.WeakSet[_Loan] = weakref.WeakSet()


def wait_if_borrowing() -> None:
    """Waits for the current stream if another library's arrays are in use, since that library will not."""
    if _LOANS:
        library().cuda.get_current_stream().synchronize()


def adopt(x: Any, name: str) -> Array:
    """A CUDA array of any library as a CuPy array on the same memory."""
    if not isinstance(x, library().ndarray):
        try:
            x = _borrowed(x)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} cannot be read as a CUDA array: {error}") from error
    # A misaligned access would poison the process's CUDA context.
    if any(offset % x.itemsize for offset in (x.data.ptr, *x.strides)):
        raise ValueError(f"{name} is not aligned to its {x.itemsize}-byte elements, as a GPU needs")
    return x


def _borrowed(x: Any) -> Array:
    cupy, torch = library(), sys.modules.get("torch")
    if hasattr(x, "__dlpack__"):
        with cupy.cuda.Device(x.__dlpack_device__()[1]):
            array = cupy.from_dlpack(x)  # CuPy's stream now waits for the work that x's library has queued.
    else:
        array = cupy.asarray(x)
    with array.device:
        if torch is not None and isinstance(x, torch.Tensor):
            if x.is_neg():  # DLPack drops this flag.
                raise ValueError("its negative bit is set, so its memory has the opposite sign; use .resolve_neg()")
            stream = torch.cuda.current_stream(x.device)
            if stream.cuda_stream == cupy.cuda.get_current_stream().ptr:  # One queue orders the work of both.
                x.record_stream(stream)
                return array
        return cupy.asarray(_Loan(array))


def common_device(arrays: Iterable[Array]) -> Any:
    """The device that holds all the arrays."""
    places = {"the host" if isinstance(x, np.ndarray) else f"GPU {x.device.id}": x for x in arrays}
    if len(places) > 1:
        raise ValueError(
            f"the arrays must be on one device, but they are on {' and '.join(places)}; "
            "move them with cupy.asarray or cupy.asnumpy"
        )
    return places.popitem()[1].device


def captured(array: Any, dtype: np.dtype) -> Array:
    """An array that an op reads, on the current device. It has a first element even if it was empty."""
    cupy = library()
    if 0 in array.shape:
        return cupy.zeros((1,) * array.ndim, dtype)
    if isinstance(array, np.ndarray):
        distinct = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]
        return cupy.broadcast_to(cupy.asarray(np.asarray(distinct, dtype)), array.shape)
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
def module(kernel: Kernel, device: int) -> Any:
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
