"""Scalar code run lane by lane, in a loop, so that its size does not grow with the vector's length."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hmlp.microkernels.ir import F64, POINTER, Value, Variable

Planes = tuple[Value, ...]  # A real value is one plane; a complex value is (real, imaginary).


def plane_dtypes(dtype: np.dtype) -> tuple[np.dtype, ...]:
    return (np.dtype(f"f{dtype.itemsize // 2}"),) * 2 if dtype.kind == "c" else (dtype,)


def each_lane(body: Callable[..., Sequence[Value]], *args: Value) -> Planes:
    """The vectors whose lanes are `body` of the arguments' lanes."""
    code, lanes = args[0].code, max(arg.lanes for arg in args)
    if lanes == 1:
        return tuple(body(*args))
    cells = {n: code.buffer(lanes * arg.dtype.itemsize) for n, arg in enumerate(args) if arg.lanes > 1}
    for n, cell in cells.items():
        cell.store(args[n])
    with code.loop(0, lanes) as lane:
        scalars = list(args)
        for n, cell in cells.items():
            scalars[n] = (cell + lane * args[n].dtype.itemsize).load(args[n].dtype)
        results = [(x, code.buffer(lanes * x.dtype.itemsize)) for x in body(*scalars)]
        for x, cell in results:
            (cell + lane * x.dtype.itemsize).store(x)
    return tuple(cell.load(x.dtype, lanes) for x, cell in results)


def patched(usual: Planes, unusual: Value, body: Callable[..., Sequence[Value]], *args: Value) -> Planes:
    """`usual`, but for the rare lanes marked `unusual`, which get `body` of the arguments' lanes."""
    code = unusual.code

    def repair(needed: Value, *scalars: Value) -> list[Value]:
        kept = [Variable(x) for x in scalars[len(args) :]]
        with code.when(needed):
            for variable, x in zip(kept, body(*scalars[: len(args)]), strict=True):
                variable.set(x)
        return [variable.get() for variable in kept]

    results = [Variable(x) for x in usual]
    with code.rarely(unusual.any()):
        for variable, x in zip(results, each_lane(repair, unusual, *args, *usual), strict=True):
            variable.set(x)
    return tuple(variable.get() for variable in results)


@cache
def _address(name: str) -> int:
    """Where this process has a function of the C library. Python itself links the maths library."""
    return ctypes.c_void_p.from_buffer(getattr(ctypes.CDLL(None), name)).value or 0


def c_function(name: str, results: int = 1) -> Callable[..., Planes]:
    """Writes calls, on float scalars, of the C library's double-precision function.

    The call goes to an address, so the JIT has no symbol to resolve. On x86-64 and AArch64 a
    `double complex` travels as two doubles do, and comes back as `results` = 2.
    """

    def call(*args: Value) -> Planes:
        code, dtype = args[0].code, args[0].dtype
        target = f"inttoptr (i64 {_address(name)} to ptr)({', '.join(str(x.cast(F64)) for x in args)})"
        if results == 1:
            return (code.emit(F64, 1, f"call double {target}").cast(dtype),)
        pair = code.emit(POINTER, 1, f"call {{double, double}} {target}").ref
        return tuple(code.emit(F64, 1, f"extractvalue {{double, double}} {pair}, {n}").cast(dtype) for n in (0, 1))

    return call
