"""Numba intrinsics on bare addresses. Code built on them is compiled once and serves every dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _array_of(element: Any) -> Any:
    @intrinsic
    def array_at(typer: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _pointer(builder, args[0], context.get_data_type(element))

        return types.CPointer(element)(types.int64), generate

    return array_at


words, floats, doubles = _array_of(types.int64), _array_of(types.float32), _array_of(types.float64)


@intrinsic
def call(typer: Any, address: Any, arguments: Any) -> Any:
    """Calls the void function at `address` with a tuple of integers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        builder.call(_pointer(builder, args[0], ir.FunctionType(ir.VoidType(), [_I64] * len(values))), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def take_number(typer: Any, address: Any) -> Any:
    """Adds one to a counter that threads share, and gives its earlier value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, args[0], _I64), _I64(1), "monotonic")

    return types.int64(types.int64), generate


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [_pointer(builder, args[0], _I8), _I32(0), _I32(2), _I32(1)])

    return types.void(types.int64), generate


def _mover(size: int) -> Any:
    @intrinsic
    def move(typer: Any, target: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            chunk = ir.VectorType(_I8, size) if size > 8 else ir.IntType(8 * size)
            value = builder.load(_pointer(builder, args[1], chunk), align=1)
            builder.store(value, _pointer(builder, args[0], chunk), align=1)

        return types.void(types.int64, types.int64), generate

    return move


move1, move2, move4, move8, move16, move32 = map(_mover, (1, 2, 4, 8, 16, 32))


def _transposer(element: Any, side: int) -> Callable[..., None]:
    """Transposes a square whose rows are 32 bytes, reading row min(r, last) in place of row r."""
    half = side // 2

    @intrinsic
    def transpose(typer: Any, target: Any, pitch: Any, source: Any, stride: Any, last: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            target, pitch, source, stride, last = args

            def shuffle(x: Any, y: Any, order: list[int]) -> Any:
                return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, side), order))

            def load(row: int, offset: int) -> Any:
                index = builder.select(builder.icmp_signed("<", last, _I64(row)), last, _I64(row))
                address = builder.add(builder.add(source, builder.mul(index, stride)), _I64(offset))
                return builder.load(_pointer(builder, address, ir.VectorType(element, half)), align=1)

            # Joining halves as they are loaded leaves only the cheap shuffles within 16-byte lanes.
            def interleave(start: int) -> list[int]:
                picks = range(start, start + half // 2)
                return [lane + n + other for lane in (0, half) for n in picks for other in (0, side)]

            for part in range(2):
                rows = [shuffle(load(r, 16 * part), load(r + half, 16 * part), [*range(side)]) for r in range(half)]
                for _ in range(half.bit_length() - 1):
                    pairs = zip(rows[: half // 2], rows[half // 2 :], strict=True)
                    rows = [shuffle(x, y, interleave(start)) for x, y in pairs for start in (0, half // 2)]
                for n, row in enumerate(rows):
                    address = builder.add(target, builder.mul(pitch, _I64(part * half + n)))
                    builder.store(row, _pointer(builder, address, row.type), align=1)

        return types.void(*[types.int64] * 5), generate

    return transpose


transpose4, transpose8 = _transposer(ir.FloatType(), 8), _transposer(ir.DoubleType(), 4)
