"""The one input gate: whatever a user holds becomes an array that the engine reads, or is refused by name.

The engine reads any strides, byte order and alignment, so an ndarray is never copied here.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

Array = Any  # A numpy.ndarray or, where a function runs on a GPU, a cupy.ndarray.

_DTYPES = frozenset(np.dtype(order + code) for code in "?bBhHiIqQefdFD" for order in "<>")
_PLAIN_MEMBERS = (float, int, complex, np.generic, str, bytes, type(None))
_MAX_AXES = 64  # NumPy's limit.

# DLPack's numbers for where memory lies.
_HOST_DEVICES = (1, 3)  # Ordinary and pinned.
_CUDA_DEVICES = (2, 13)  # Ordinary and managed.

# Beyond this many candidates NumPy stops looking for a shared element and answers "may overlap".
_OVERLAP_EFFORT = 1000
_ELEMENTS_PER_PAIR = 32  # Testing two arrays for overlap takes as long as sorting this many addresses.

# Linux hands out more memory than it has and kills the process that uses it. Windows refuses by itself.
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else sys.maxsize


def as_array(x: Any, name: str, *, device: bool = False) -> Array:
    """`x` as a plain numeric ndarray. With `device`, a CUDA array comes back as CuPy's and is not refused."""
    if type(x) is not np.ndarray:
        x = _converted(x, name, device)
    if x.dtype not in _DTYPES:
        raise _dtype_error(x.dtype, name)
    return x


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
    if not isinstance(out, np.ndarray) and _device_type(out, name) not in _CUDA_DEVICES:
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


def _device_type(x: Any, name: str) -> int:
    if hasattr(x, "__dlpack_device__"):
        try:
            return int(x.__dlpack_device__()[0])
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} has no memory that can be read: {error}") from error
    return _CUDA_DEVICES[0] if hasattr(x, "__cuda_array_interface__") else _HOST_DEVICES[0]


def _converted(x: Any, name: str, device: bool) -> Array:
    if device and _device_type(x, name) in _CUDA_DEVICES:
        from hmlp.cuda import adopt

        return adopt(x, name)
    _refuse_unfaithful(x, name)
    if isinstance(x, list | tuple):
        _refuse_unfaithful_members(x, name)
    pandas = sys.modules.get("pandas")
    if pandas is not None:
        if isinstance(x, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            return _from_frame(pandas.DataFrame({"values": x}, copy=False), name)[:, 0]
        if isinstance(x, pandas.DataFrame):
            return _from_frame(x, name)
    try:
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        return np.asarray(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(x, list | tuple) and isinstance(error, ValueError):
            raise ValueError(f"{name} is ragged; pad its rows to one length ({error})") from None
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def _refuse_unfaithful(x: Any, name: str) -> None:
    """Refuses what `numpy.asarray` would misread, compute or quietly fetch from a device."""
    if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is masked, and the mask would be ignored; choose a value with .filled(value)")
    if isinstance(x, np.ndarray):
        return
    torch = sys.modules.get("torch")
    if hasattr(type(x), "todense") or (torch and isinstance(x, torch.Tensor) and x.layout != torch.strided):
        raise TypeError(f"{name} is sparse; convert it to a dense array, for example with .toarray()")
    if hasattr(x, "__dask_graph__") and x.__dask_graph__() is not None:
        raise TypeError(f"{name} is a lazy Dask collection; use hmlp.distributed, or call .compute() first")
    if _device_type(x, name) not in _HOST_DEVICES:
        raise TypeError(
            f"{name} is a device array, which this call cannot use; "
            "copy it to the host yourself, for example with .get() or .cpu()"
        )


def _refuse_unfaithful_members(x: list | tuple, name: str) -> None:
    rows = [x]
    for _ in range(_MAX_AXES):
        if all(issubclass(kind, _PLAIN_MEMBERS) for kind in set(map(type, chain.from_iterable(rows)))):
            return
        members = {id(member): member for member in chain.from_iterable(rows)}.values()
        rows = [member for member in members if isinstance(member, list | tuple)]
        for member in members:
            if not isinstance(member, (list, tuple, *_PLAIN_MEMBERS)):
                _refuse_unfaithful(member, f"a member of {name}")
    raise ValueError(f"{name} is nested more than {_MAX_AXES} deep")


def _from_frame(frame: Any, name: str) -> np.ndarray:
    """Columns are promoted together as NumPy would. A missing value in a nullable column is NaN."""
    dtypes = set()
    for column, declared in frame.dtypes.items():
        dtype = getattr(declared, "numpy_dtype", declared)
        if not isinstance(dtype, np.dtype) or dtype not in _DTYPES:
            raise TypeError(
                f"{name} has the column {column!r} of dtype {declared}, which is not plainly numeric; "
                "drop it or convert it with .astype"
            )
        dtypes.add(dtype)
    common = np.result_type(*dtypes) if dtypes else np.dtype(float)
    if all(isinstance(declared, np.dtype) for declared in frame.dtypes) or not frame.isna().any(axis=None):
        return frame.to_numpy(common)
    return frame.to_numpy(common if common.kind in "fc" else float, na_value=np.nan)


def _dtype_error(dtype: np.dtype, name: str) -> TypeError:
    if dtype.kind in "fc":
        cause = f"is longdouble ({dtype}); convert it to float64 or complex128"
    elif dtype.kind in "SUT":
        cause = f"holds text (dtype {dtype}); convert it to numbers"
    elif dtype.kind in "mM":
        cause = f"holds datetimes or durations (dtype {dtype}); convert them to numbers in a unit you choose"
    elif dtype.kind == "O":
        cause = "has dtype object; pass numbers in an array of a numeric dtype, for example by .astype(float)"
    else:
        cause = f"has dtype {dtype}; convert it to a bool, integer, float or complex dtype"
    return TypeError(f"{name} {cause}")
