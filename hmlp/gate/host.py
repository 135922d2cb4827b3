"""The one input gate: whatever a user holds on the host becomes an ndarray, or is refused by name.

Operands and the arrays that ops capture both pass through it. The engine reads any strides, byte order and
alignment, so an ndarray is never copied here, unless it is bfloat16.
"""

from __future__ import annotations

import sys
from itertools import chain
from typing import Any

import numpy as np

from hmlp.gate import bfloat16
from hmlp.tape import TrackedArray

_DTYPES = frozenset(np.dtype(order + code) for code in "?bBhHiIqQefdFD" for order in "<>")
_PLAIN_MEMBERS = (float, int, complex, np.generic, str, bytes, type(None))
_MAX_AXES = 64  # NumPy's limit.

# DLPack's numbers for where memory lies.
_HOST_DEVICES = (1, 3)  # Ordinary and pinned.
_CUDA_DEVICES = (2, 13)  # Ordinary and managed.


def on_host(x: Any, name: str) -> np.ndarray:
    """`x` as a plain numeric ndarray."""
    return numeric(x if type(x) in (np.ndarray, TrackedArray) else converted(x, name), name)


def numeric(array: Any, name: str) -> Any:
    """The array, if the engine reads its dtype. Bfloat16 becomes float32."""
    if array.dtype in _DTYPES:
        return array
    if bfloat16.is_bfloat16(array):
        return bfloat16.widened(array)
    raise _dtype_error(array.dtype, name)


def is_array(x: Any) -> bool:
    """Whether `x` is an array of NumPy's or of another library, such as a tensor or a data frame."""
    return hasattr(x.__class__, "__array__") or hasattr(x.__class__, "__dlpack__") or _is_iloc(x)


def leading_axes(x: Any) -> int:
    """How many axes `x` has, going by the first member of each nested list. Past 3 lists it stops counting."""
    axes = 0
    while isinstance(x, list | tuple) and x and axes < 3:
        x, axes = x[0], axes + 1
    return axes + getattr(x, "ndim", 0)


def _is_iloc(x: Any) -> bool:
    return type(x).__module__ == "pandas.core.indexing" and getattr(x, "name", None) in ("iloc", "iat")


def is_on_cuda(x: Any, name: str) -> bool:
    return _device_type(x, name) in _CUDA_DEVICES


def by_position(x: Any, axes: int) -> np.ndarray:
    """An array that an op captured and gives `axes` indices. Refused where pandas would take those for labels."""
    if _is_iloc(x):
        return on_host(x.obj, f"the captured {type(x.obj).__name__}")
    name, pandas = f"the captured {type(x).__name__}", sys.modules.get("pandas")
    labelled = hasattr(type(x), "columns") and axes == 1
    if pandas is not None and isinstance(x, pandas.Series) and pandas.api.types.is_numeric_dtype(x.index):
        labelled = not x.index.equals(pandas.RangeIndex(len(x)))
    if labelled:
        raise TypeError(
            f"{name} looks an index up by label or column, and ops index by position; capture its .to_numpy() instead"
        )
    return on_host(x, name)


def _device_type(x: Any, name: str) -> int:
    if hasattr(x, "__dlpack_device__"):
        try:
            return int(x.__dlpack_device__()[0])
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{name} has no memory that can be read: {error}") from error
    return _CUDA_DEVICES[0] if hasattr(x, "__cuda_array_interface__") else _HOST_DEVICES[0]


def converted(x: Any, name: str) -> np.ndarray:
    """`x` as a plain ndarray, whose dtype is not yet checked."""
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
        if bfloat16.is_tensor(x):
            return bfloat16.of_tensor(x)
        if isinstance(x, list | tuple) and x and bfloat16.is_tensor(x[0]):
            return np.asarray([on_host(member, f"a member of {name}") for member in x])
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        return np.asarray(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(x, list | tuple) and isinstance(error, ValueError):
            remedy = "pad its rows to one length"
            if leading_axes(x) > 2:  # Padding would add points.
                remedy = "where a batch may be ragged, pass a list of 2-D arrays, not a tuple or nested lists"
            raise ValueError(f"{name} is ragged; {remedy} ({error})") from None
        raise TypeError(f"{name} cannot be read as an array: {error}") from error


def refuse_gradient(x: Any, name: str) -> None:
    """Refuses a tensor whose gradient would be lost."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(x, torch.Tensor) and x.requires_grad:
        raise TypeError(
            f"{name} requires a gradient, which this call would lose; "
            "hmlp.torch has gradients, or pass it with .detach()"
        )
    if jax and isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is traced by JAX, so it has no contents yet; hmlp.jax works under jit and grad")


def _refuse_unfaithful(x: Any, name: str) -> None:
    """Refuses what `numpy.asarray` would misread, compute or quietly fetch from a device."""
    if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is masked, and the mask would be ignored; choose a value with .filled(value)")
    if isinstance(x, np.ndarray):
        return
    torch = sys.modules.get("torch")
    if hasattr(type(x), "todense") or (torch and isinstance(x, torch.Tensor) and x.layout != torch.strided):
        raise TypeError(f"{name} is sparse; convert it to a dense array, for example with .toarray()")
    refuse_gradient(x, name)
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
