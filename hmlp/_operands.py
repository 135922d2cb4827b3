"""Operands and outputs, on the host or a GPU: their shapes, their memory and whether they overlap."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from hmlp._gate import is_on_cuda, numeric, on_host
from hmlp.jit.limits import memory_limit

Array = Any  # A numpy.ndarray or, where a function runs on a GPU, a cupy.ndarray.

# Beyond this many candidates NumPy stops looking for a shared element and answers "may overlap".
_OVERLAP_EFFORT = 1000
_ELEMENTS_PER_PAIR = 32  # Testing two arrays for overlap takes as long as sorting this many addresses.
_MEMORY = memory_limit()


def as_array(x: Any, name: str, *, device: bool = False) -> Array:
    """`x` as a plain numeric ndarray. With `device`, a CUDA array comes back as CuPy's and is not refused."""
    if type(x) is np.ndarray:
        return numeric(x, name)
    if device and is_on_cuda(x, name):
        from hmlp.cuda import adopt

        return numeric(adopt(x, name), name)
    return on_host(x, name)


def as_points(x: Any, name: str, *, device: bool = False) -> Array:
    """As `as_array`, for an argument whose rows are points."""
    x = as_array(x, name, device=device)
    if x.ndim == 1:
        raise ValueError(
            f"{name} must be 2-D, with one point in each row, but has shape {x.shape}; "
            f"use {name}[None] for one point or {name}[:, None] for points with one coordinate"
        )
    if x.ndim != 2:
        raise ValueError(f"{name} must be 2-D, with one point in each row, but has shape {x.shape}")
    return x


def native(dtype: np.dtype) -> np.dtype:
    """The dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_sparse(x: Any) -> bool:
    """Whether `x` is one of SciPy's sparse arrays. Does not import SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def same_device(**arrays: Array) -> None:
    """Refuses gated arrays, given by their arguments' names, that lie on different devices. Skips None."""
    if all(array is None or type(array) is np.ndarray for array in arrays.values()):
        return
    places = {name: _place(array) for name, array in arrays.items() if array is not None}
    if len(set(places.values())) > 1:
        found = ", ".join(f"{name} is on {place}" for name, place in places.items())
        raise ValueError(f"the arrays must be on one device, but {found}; move them with cupy.asarray or cupy.asnumpy")


def check_out(out: Any, shape: tuple[int, ...], dtype: Any, *, name: str = "out") -> Array:
    """A plain view of `out` for the engine to write. It has `dtype` in either byte order; None allows any."""
    if not isinstance(out, np.ndarray) and not is_on_cuda(out, name):
        raise TypeError(f"{name} must be an array that can be written in place, not {type(out).__name__}")
    array = as_array(out, name, device=True)
    if array.shape != tuple(shape):
        raise ValueError(f"{name} has shape {array.shape}, but the result has shape {tuple(shape)}")
    if dtype is not None and native(array.dtype) != native(np.dtype(dtype)):
        raise TypeError(f"{name} has dtype {array.dtype}, but the result has dtype {np.dtype(dtype)}")
    if _overlaps_itself(array):
        raise ValueError(f"{name} overlaps itself: with strides {array.strides}, its elements share memory")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return array


def check_disjoint(outs: Iterable[Array]) -> None:
    """Refuses the members of a tuple or list `out` if two of them share memory."""
    if _any_two_overlap([out for out in outs if out.size]):
        raise ValueError("two of the arrays in out overlap; each result needs memory of its own")


def allocate(shape: tuple[int, ...], dtype: Any, *, like: Array = None, hint: str = "") -> Array:
    """An uninitialised array on the device of `like`. `hint` tells the user how to do without a huge one."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    try:
        if like is not None and not isinstance(like, np.ndarray):
            with like.device:
                return sys.modules["cupy"].empty(shape, dtype)
        if size <= _MEMORY:
            return np.empty(shape, dtype)
    except MemoryError:
        pass
    raise MemoryError(
        f"a {dtype} result of shape {tuple(shape)} takes {size / 2**30:,.1f} GiB and does not fit in memory"
        + (f"; {hint}" if hint else "")
    )


def check_room(size: int, hint: str = "") -> None:
    """Refuses host arrays of `size` bytes in all. `allocate` would grant each of them by itself."""
    if size > _MEMORY:
        raise MemoryError(
            f"this call needs {size / 2**30:,.1f} GiB, which does not fit in memory" + (f"; {hint}" if hint else "")
        )


def may_overlap(x: Array, y: Array) -> bool:
    """False only if the arrays certainly have no byte in common."""
    if not isinstance(x, np.ndarray):
        return not isinstance(y, np.ndarray) and bool(np.may_share_memory(x, y))
    return isinstance(y, np.ndarray) and np.may_share_memory(x, y, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def detached(array: Array, outs: Iterable[Array]) -> Array:
    """`array`, or a copy if writing to `outs` might change it. Broadcast axes stay broadcast."""
    for out in outs:
        if may_overlap(array, out):
            copy = distinct(array, array.ndim).copy(order="K")
            return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)
    return array


def distinct(array: Array, axes: int) -> Array:
    """A view in which each of the first `axes` axes that is broadcast has length 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides[:axes]), ...)]


def _place(array: Array) -> str:
    return "the host" if isinstance(array, np.ndarray) else f"GPU {array.device.id}"


def _origin(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


def _bounds(array: Array) -> tuple[int, int]:
    """The addresses of the array's first byte, and of the one past its last."""
    origin = _origin(array)
    spans = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    return origin + sum(min(0, s) for s in spans), origin + sum(max(0, s) for s in spans) + array.itemsize


def _any_two_overlap(arrays: list[Array]) -> bool:
    """Tests the pairs whose bounds meet, until listing every element's address would be quicker."""
    reaching: list[tuple[int, Array]] = []
    pairs_left = sum(array.size for array in arrays) // _ELEMENTS_PER_PAIR + len(arrays)
    for (low, high), array in sorted(((_bounds(array), array) for array in arrays), key=lambda item: item[0]):
        reaching = [(end, other) for end, other in reaching if end > low]
        pairs_left -= len(reaching)
        if pairs_left < 0:
            return _any_elements_overlap(arrays)
        if any(type(other) is type(array) and np.shares_memory(array, other) for _, other in reaching):
            return True
        reaching.append((high, array))
    return False


def _any_elements_overlap(arrays: list[Array]) -> bool:
    starts = [
        np.ravel(_origin(array) + sum(map(np.multiply, np.indices(array.shape, sparse=True), array.strides)))
        for array in arrays
    ]
    ends = [start + array.itemsize for start, array in zip(starts, arrays, strict=True)]
    return bool((np.sort(np.concatenate(starts))[1:] < np.sort(np.concatenate(ends))[:-1]).any())


def _overlaps_itself(array: Array) -> bool:
    if array.flags.c_contiguous or array.flags.f_contiguous or array.size == 0:
        return False
    extent = array.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return False
    # The axes interleave. If two elements collide, so do two that first differ in an axis where one is at 0.
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(slab[:1], slab[1:]) for slab in slabs)
