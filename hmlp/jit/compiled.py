"""Compiles module-level functions with Numba on first use, and keeps the machine code on disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from hmlp.jit.disk import DiskStore
from hmlp.jit.internals import c_callback, dispatcher

# Division by zero cannot raise and arrays are not counted, so no code needs the interpreter or the heap.
_BARE = {"error_model": "numpy", "_nrt": False, "boundscheck": False}


def cached(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """`numba.njit` without the GIL, with NumPy's rules for division."""
    options = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    return dispatcher(function, options, DiskStore(function, options))


def internal(function: Callable[..., Any]) -> Any:
    """Marks a function that only compiled code calls."""
    return register_jitable(**_BARE)(function)


def entry_point(function: Callable[..., None]) -> Any:
    """Compiles a function of int64s for calling by `.address`, or by `.ctypes`, which releases the GIL."""
    arguments = (numba.int64,) * function.__code__.co_argcount
    return c_callback(function, arguments, _BARE, DiskStore(function, _BARE))
