"""The conventions of SciPy's BLAS wrappers: integer flags, one precision a call, Fortran-ordered results."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from hmlp.gate.arrays import as_array
from hmlp.gate.outputs import allocate
from hmlp.tape import step

TRANSPOSES = (0, 1, 2)


def flag(value: Any, name: str, choices: tuple[int, ...] = (0, 1)) -> int:
    if not isinstance(value, numbers.Real | np.bool_) or value not in choices:
        allowed = ", ".join(map(str, choices[:-1]))
        raise ValueError(f"{name} must be {allowed} or {choices[-1]}, got {value!r}")
    return int(value)  # type: ignore[arg-type]


@step
def scalar(value: Any, name: str) -> float | complex:
    """A Python number, which leaves the precision to the arrays."""
    array = as_array(float(value) if isinstance(value, numbers.Real) else value, name)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, got an array of shape {array.shape}")
    return complex(array.item()) if array.dtype.kind == "c" else float(array.item())


def matrix(value: Any, name: str) -> np.ndarray:
    return columns(as_array(value, name), name)


def columns(array: np.ndarray, name: str) -> np.ndarray:
    """A 2-D view, in which a vector is one column."""
    if array.ndim > 2:
        raise ValueError(f"{name} must be a matrix, got shape {array.shape}; hmlp.gkmm takes batches")
    return array[(..., *(None,) * (2 - array.ndim))]


def check_square(a: np.ndarray, b: np.ndarray, side: int) -> None:
    """Checks that `a` is square and can multiply `b` from that side."""
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"a must be square, got shape {a.shape}")
    if len(a) != b.shape[side]:
        axis = "columns" if side else "rows"
        raise ValueError(f"b must have {len(a)} {axis} to match a with side={side}, got shape {b.shape}")


def precision(*values: np.ndarray | float | complex | None) -> np.dtype:
    """The narrowest of the four BLAS types that holds all the arrays; complex if a scalar is."""
    return np.result_type(np.float32, *(value for value in values if value is not None))


def destination(given: np.ndarray | None, overwrite: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`given` itself where SciPy would overwrite it, or else a new, unfilled array. `shape` is for None."""
    if given is None:
        return allocate(shape[::-1], dtype).T
    is_usable = given.dtype == dtype and given.flags.f_contiguous and given.flags.aligned and given.flags.writeable
    return given if overwrite and is_usable else allocate(given.shape[::-1], dtype).T
