"""Where results go: the checks of `out`, and new arrays that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, as_array, is_host, native
from hmlp.gate.bfloat16 import is_bfloat16
from hmlp.gate.device import library
from hmlp.gate.host import is_on_cuda
from hmlp.gate.overlap import any_two_overlap, distinct, overlaps_itself
from hmlp.jit.limits import memory_limit
from hmlp.tape import empty, full, refuse_replay, step

_MEMORY = memory_limit()
_MOST_RECORDED = 1 << 26  # Bytes in one array on a GPU.


def check_out(out: Any, shape: tuple[int, ...], dtype: Any, *, name: str = "out") -> Array:
    """A plain view of `out` for the engine to write. It has `dtype` in either byte order; None allows any."""
    if not isinstance(out, np.ndarray) and not is_on_cuda(out, name):
        raise TypeError(f"{name} must be an array that can be written in place, not {type(out).__name__}")
    if is_bfloat16(out):
        raise TypeError(f"{name} is bfloat16, which is read but never written; make it float32")
    array = as_array(out, name, device=True)
    if array.shape != tuple(shape):
        raise ValueError(f"{name} has shape {array.shape}, but the result has shape {tuple(shape)}")
    if dtype is not None and native(array.dtype) != native(np.dtype(dtype)):
        raise TypeError(f"{name} has dtype {array.dtype}, but the result has dtype {np.dtype(dtype)}")
    if overlaps_itself(array):
        raise ValueError(f"{name} overlaps itself: with strides {array.strides}, its elements share memory")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return array


def check_disjoint(outs: Iterable[Array]) -> None:
    """Refuses the members of a tuple or list `out` if two of them share memory."""
    if any_two_overlap([out for out in outs if out.size]):
        raise ValueError("two of the arrays in out overlap; each result needs memory of its own")


def allocate(shape: tuple[int, ...], dtype: Any, *, like: Array = None, hint: str = "") -> Array:
    """An uninitialised array on the device of `like`. `hint` tells the user how to do without a huge one."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    try:
        if not is_host(like):
            if size > _MOST_RECORDED:
                refuse_replay("recording it would take its memory on the GPU twice")
            return _empty_beside(like, shape, dtype)
        if size <= _MEMORY:
            return empty(shape, dtype)
    except MemoryError:
        pass
    raise MemoryError(
        f"a {dtype} result of shape {tuple(shape)} takes {size / 2**30:,.1f} GiB and does not fit in memory"
        + (f"; {hint}" if hint else "")
    )


@step
def _empty_beside(like: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    with like.device:
        return library().empty(shape, dtype)


def allocate_full(shape: tuple[int, ...], value: Any, dtype: Any, *, like: Array = None) -> Array:
    """The same with one value in every element."""
    if is_host(like):
        return full(shape, value, dtype)
    (array := allocate(shape, dtype, like=like)).fill(value)
    return array


def beside(like: Array, array: Array) -> Array:
    """The array, or its copy on the GPU if it is on the host and `like` is not."""
    if is_host(like) or not is_host(array):
        return array
    return _uploaded_beside(like, array)


@step
def _uploaded_beside(like: Array, array: np.ndarray) -> Array:
    with like.device:
        return uploaded(array, native(array.dtype))


def uploaded(array: np.ndarray, dtype: np.dtype) -> Array:
    """A copy on the current GPU. Broadcast axes stay broadcast."""
    cupy = library()
    return cupy.broadcast_to(cupy.asarray(np.asarray(distinct(array, array.ndim), dtype)), array.shape)


def check_room(size: int, hint: str = "", *, like: Array = None) -> None:
    """Refuses host arrays of `size` bytes in all. `allocate` would grant each of them by itself."""
    if size > _MEMORY and is_host(like):
        raise MemoryError(
            f"this call needs {size / 2**30:,.1f} GiB, which does not fit in memory" + (f"; {hint}" if hint else "")
        )
