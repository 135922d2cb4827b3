"""Scalar code run lane by lane, in a loop, so that its size does not grow with the vector's length."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hmlp.jit.ir import F64, I64, Value, Variable

Planes = tuple[Value, ...]  # A real value is one plane; a complex value is (real, imaginary).


def bundle(dtypes: Sequence[np.dtype]) -> np.dtype:
    """The dtype of an operand's element that has these members, which are all of one dtype."""
    return dtypes[0] if len(dtypes) == 1 else np.dtype((dtypes[0], len(dtypes)))


def unbundled(planes: Planes, dtype: np.dtype) -> list[Planes]:
    count = len(plane_dtypes(dtype.base))
    return [planes[first : first + count] for first in range(0, len(planes), count)]


def plane_dtypes(dtype: np.dtype) -> tuple[np.dtype, ...]:
    if dtype.shape:
        return plane_dtypes(dtype.base) * dtype.shape[0]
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
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    return ctypes.c_void_p.from_buffer(library[name]).value or 0


def c_function(name: str) -> Callable[..., Planes]:
    """Writes calls, on float scalars, of the C library's double-precision function.

    The call goes to an address, so the JIT has no symbol to resolve.
    """

    def call(*args: Value) -> Planes:
        target = f"inttoptr (i64 {_address(name)} to ptr)({', '.join(str(x.cast(F64)) for x in args)})"
        return (args[0].code.emit(F64, 1, f"call double {target}").cast(args[0].dtype),)

    return call


class _Ufunc(ctypes.Structure):
    """The first fields of `PyUFuncObject`, in NumPy's C API."""

    _fields_ = [
        ("python_header", ctypes.c_byte * object.__basicsize__),
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_uint64)) for name in ("functions", "data")],
    ]


def complex_function(ufunc: np.ufunc) -> Callable[..., Planes]:
    """Writes calls, on the scalar planes of complex arguments, of the ufunc's complex128 loop.

    The loop takes pointers on every platform, whereas Windows and Unix pass a C `double complex` differently.
    """
    fields, number = _Ufunc.from_address(id(ufunc)), ufunc.types.index("D" * ufunc.nin + "->D")
    loop, data = (f"inttoptr (i64 {addresses[number]} to ptr)" for addresses in (fields.functions, fields.data))

    def call(*planes: Value) -> Planes:
        code, operands = planes[0].code, ufunc.nargs
        numbers = code.buffer(16 * operands)  # The arguments, then the result.
        pointers, steps, length = code.buffer(8 * operands), code.buffer(8 * operands), code.buffer(8)
        for n, plane in enumerate(planes):
            (numbers + 8 * n).store(plane.cast(F64))
        for n in range(operands):
            (pointers + 8 * n).store(numbers + 16 * n)
        steps.store(code.constant(16, I64, operands))
        length.store(code.constant(1, I64))
        code.line(f"call void {loop}({pointers}, {length}, {steps}, ptr {data})")
        result = numbers + 16 * ufunc.nin
        return result.load(F64).cast(planes[0].dtype), (result + 8).load(F64).cast(planes[0].dtype)

    return call
