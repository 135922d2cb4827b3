"""Arguments as arrays, on the host or a GPU."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from hmlp.gate.bfloat16 import BFLOAT16, bits_of, is_bfloat16
from hmlp.gate.device import adopt
from hmlp.gate.host import converted, is_on_cuda, numeric, on_host

Array = Any  # A numpy.ndarray or, where a function runs on a GPU, a cupy.ndarray.


def as_array(x: Any, name: str, *, device: bool = False) -> Array:
    """`x` as a plain numeric ndarray. With `device`, a CUDA array comes back as CuPy's and is not refused."""
    if type(x) is np.ndarray:
        return numeric(x, name)
    if device and is_on_cuda(x, name):
        return numeric(adopt(x, name), name)
    return on_host(x, name)


def as_points(x: Any, name: str, *, device: bool = False) -> Array:
    """As `as_array`, for an argument whose rows are points."""
    return _of_points(as_array(x, name, device=device), name)


def as_stored_points(x: Any, name: str) -> Array:
    """The same on either device, but that on the host bfloat16 stays as it is, as `BFLOAT16`."""
    if not is_bfloat16(x) or is_on_cuda(x, name):
        return as_points(x, name, device=True)
    array = converted(x, name)
    if is_bfloat16(array):
        array = bits_of(array).astype(np.uint16, copy=False).view(BFLOAT16)
    return _of_points(array, name)


def _of_points(x: Array, name: str) -> Array:
    if x.ndim != 2:
        remedy = f"; use {name}[None] for one point or {name}[:, None] for points with one coordinate"
        message = f"{name} must be 2-D, with one point in each row, but has shape {x.shape}"
        raise ValueError(message + remedy if x.ndim == 1 else message)
    return x


def native(dtype: np.dtype) -> np.dtype:
    """The dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_sparse(x: Any) -> bool:
    """Whether `x` is one of SciPy's sparse arrays. Does not import SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def is_host(array: Array | None) -> bool:
    """Whether a gated array is on the host. So is None."""
    return array is None or isinstance(array, np.ndarray)


def same_device(**arrays: Array) -> None:
    """Refuses gated arrays, given by their arguments' names, that lie on different devices. Skips None."""
    if all(array is None or type(array) is np.ndarray for array in arrays.values()):
        return
    places = {name: _place(array) for name, array in arrays.items() if array is not None}
    if len(set(places.values())) > 1:
        found = ", ".join(f"{name} is on {place}" for name, place in places.items())
        raise ValueError(f"the arrays must be on one device, but {found}; move them with cupy.asarray or cupy.asnumpy")


def _place(array: Array) -> str:
    return "the host" if isinstance(array, np.ndarray) else f"GPU {array.device.id}"
