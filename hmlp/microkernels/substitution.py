"""Generates substitution on a small diagonal block, with vector lanes along the right-hand sides.

The right-hand sides pass through a tile that stays in L1, so one routine for each dtype serves every layout.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache

import numpy as np

from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import Target, host
from hmlp.jit.ir import I64, POINTER, Function, Value, Variable
from hmlp.jit.transpose import transposed

MAX_ROWS = 64
_ROW_BYTES = 256  # Of the tile: eight AVX2 registers, which is enough to hide an fma's latency.
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)


def substitute(triangle: np.ndarray, lower: bool, unit: bool, x: np.ndarray) -> None:
    """Overwrites `x` with the solutions. `triangle` is C-contiguous, and of `x`'s dtype."""
    assert len(triangle) <= MAX_ROWS
    routine = _compiled(x.dtype, host().target)
    _SIGNATURE(routine.address)(triangle.ctypes.data, lower, unit, x.ctypes.data, *x.shape, *x.strides)


@cache
def _compiled(dtype: np.dtype, target: Target) -> Compiled:
    return Compiled(_generate(dtype), target)


def _generate(dtype: np.dtype) -> Function:
    code = Function("substitute", [POINTER, I64, I64, POINTER, I64, I64, I64, I64])
    triangle, lower, unit, x, rows, count, row_stride, column_stride = code.arguments
    real, lanes = np.finfo(dtype).dtype, _ROW_BYTES // dtype.itemsize
    parts = range(dtype.itemsize // real.itemsize)  # A row of the tile has the real parts, then the imaginary.
    side = 32 // real.itemsize  # Of the squares that are transposed.
    tile = code.buffer(MAX_ROWS * _ROW_BYTES)

    def cell(i: Value, part: int) -> Value:
        return tile + (i * _ROW_BYTES + part * lanes * real.itemsize)

    def coefficient(i: Value, p: Value) -> list[Value]:
        return [(triangle + ((i * rows + p) * dtype.itemsize + n * real.itemsize)).load(real) for n in parts]

    def move_squares(columns: Value, inwards: bool) -> None:
        """A whole tile of contiguous columns, transposed in registers."""
        with code.loop(0, lanes, side) as j, code.loop(0, rows * len(parts), side) as i:
            outside = [columns + ((j + n) * column_stride + i * real.itemsize) for n in range(side)]
            inside = [tile + ((i + n) * lanes + j) * real.itemsize for n in range(side)]
            sources, targets = (outside, inside) if inwards else (inside, outside)
            halves = [[(at + offset).load(real, side // 2) for at in sources] for offset in (0, 16)]
            lines = [line for half in halves for line in transposed(half, side // 2, Value.shuffle)]
            for target, line in zip(targets, lines, strict=True):
                target.store(line)
            for address in outside if inwards else ():
                (address + lanes * column_stride).prefetch()  # The next tile's.

    def move_rows(columns: Value, inwards: bool) -> None:
        """A whole tile of contiguous rows."""
        order = np.arange(lanes * len(parts)).reshape(lanes, -1).T.ravel()
        with code.loop(0, rows) as i:
            outside = columns + i * row_stride
            source, target = (outside, cell(i, 0)) if inwards else (cell(i, 0), outside)
            target.store(source.load(real, len(order)).shuffle((order if inwards else order.argsort()).tolist()))

    def move(first: Value, *, inwards: bool) -> None:
        columns, width = x + first * column_stride, (count - first).intrinsic("smin", lanes)
        by_rows = width.eq(lanes) & column_stride.eq(dtype.itemsize)
        by_squares = width.eq(lanes) & row_stride.eq(dtype.itemsize) & (rows * len(parts) % side).eq(0) & ~by_rows
        with code.when(by_rows):
            move_rows(columns, inwards)
        with code.when(by_squares):
            move_squares(columns, inwards)
        with code.when(~(by_rows | by_squares)), code.loop(0, width) as j, code.loop(0, rows) as i:
            for n in parts:
                inside = cell(i, n) + j * real.itemsize
                outside = columns + (i * row_stride + j * column_stride + n * real.itemsize)
                source, target = (outside, inside) if inwards else (inside, outside)
                target.store(source.load(real))

    with code.loop(0, rows) as i:
        cell(i, 0).store(code.constant(0, real, lanes * len(parts)))  # For the lanes that no column fills.
    with code.loop(0, count, lanes) as first:
        move(first, inwards=True)
        with code.loop(0, rows) as done:
            i = lower.ne(0).select(done, rows - 1 - done)
            first_solved = lower.ne(0).select(0, i + 1)
            row = [Variable(cell(i, n).load(real, lanes)) for n in parts]
            with code.loop(first_solved, first_solved + done) as p:
                _subtract_product(row, coefficient(i, p), [cell(p, n).load(real, lanes) for n in parts])
            with code.when(unit.eq(0)):
                _divide(row, coefficient(i, i))
            for n in parts:
                cell(i, n).store(row[n].get())
        move(first, inwards=False)
    return code


def _subtract_product(row: Sequence[Variable], t: Sequence[Value], x: Sequence[Value]) -> None:
    for part, plane in zip(row, x, strict=True):
        part.set((-t[0]).fma(plane, part.get()))
    if len(row) == 2:
        row[0].set(t[1].fma(x[1], row[0].get()))
        row[1].set((-t[1]).fma(x[0], row[1].get()))


def _divide(row: Sequence[Variable], pivot: Sequence[Value]) -> None:
    """The pivot's reciprocal could overflow, and so could its squared modulus, so neither is formed."""
    divisor = Variable(pivot[0])
    if len(row) == 2:
        with pivot[1].code.when(pivot[1].ne(0)):
            divisor.set(pivot[0].intrinsic("fabs").intrinsic("maxnum", pivot[1].intrinsic("fabs")))
            re, im = (part / divisor.get() for part in pivot)
            square = re * re + im * im
            re, im, u, v = re / square, im / square, row[0].get(), row[1].get()
            row[0].set(u * re + v * im)
            row[1].set(v * re - u * im)
    for part in row:
        part.set(part.get() / divisor.get())
