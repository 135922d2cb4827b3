"""A CUDA array of any library becomes a CuPy array on the same memory. CuPy is imported only then."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from hmlp.gate import bfloat16
from hmlp.gate.host import refuse_gradient
from hmlp.tape import step

P = ParamSpec("P")
T = TypeVar("T")

_WIDEST_LOAD = 16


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

    def __init__(self, array: Any) -> None:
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


@contextmanager
def on_stream(gpu: int, stream: int) -> Iterator[None]:
    """Makes another library's device and stream CuPy's current ones. `stream` is the address of its cudaStream_t."""
    cuda = library().cuda
    with cuda.Device(gpu), cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))):
        yield


class Elsewhere(ValueError):
    """An array is not on the current GPU, where CuPy does all its work."""

    def __init__(self, name: str, gpu: int, current: int) -> None:
        super().__init__(f"the arrays must be on one device, but {name} is on GPU {gpu} and another on GPU {current}")
        self.gpu = gpu


def on_their_gpu(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a function take arrays on any one GPU. It starts again there, and so must gate them before it writes."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except Elsewhere as found:
            gpu = found.gpu
        with library().cuda.Device(gpu):
            return function(*args, **options)

    return call


def adopt(x: Any, name: str) -> Any:
    """A CUDA array of any library as a CuPy array on the same memory. Its own library widens bfloat16 first."""
    refuse_gradient(x, name)
    if bfloat16.is_bfloat16(x):
        x = x.float() if bfloat16.is_tensor(x) else x.astype("float32")
    if not isinstance(x, library().ndarray):
        try:
            x = _borrowed(x)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} cannot be read as a CUDA array: {error}") from error
    _check_place(x, name)
    return x


@step
def _check_place(array: Any, name: str) -> None:
    if array.device.id != (current := library().cuda.runtime.getDevice()):
        raise Elsewhere(name, array.device.id, current)
    # A misaligned access would poison the process's CUDA context.
    if math.gcd(alignment(array), *array.strides) % array.itemsize:
        raise ValueError(f"{name} is not aligned to its {array.itemsize}-byte elements, as a GPU needs")


@step
def alignment(array: Any) -> int:
    """The bytes in the widest load that may begin at a CuPy array's first element."""
    return math.gcd(array.data.ptr, _WIDEST_LOAD)


def _borrowed(x: Any) -> Any:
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
