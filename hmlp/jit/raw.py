"""Numba intrinsics on bare addresses. Code built on them is compiled once and serves every dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from hmlp.jit.transpose import transposed

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def reinterpreter(kind: Any) -> Any:
    """A function from an address to a value of this Numba type, which is a pointer or a record."""

    @intrinsic
    def at(typer: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), generate

    return at


words, floats, doubles = (reinterpreter(types.CPointer(t)) for t in (types.int64, types.float32, types.float64))


@intrinsic
def address_of(typer: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], _I64)

    return types.int64(record), generate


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


def _repeater(size: int) -> Any:
    """Fills 32 bytes with copies of one element."""

    @intrinsic
    def repeat(typer: Any, target: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            one = builder.load(_pointer(builder, args[1], ir.VectorType(ir.IntType(8 * size), 1)), align=1)
            copies = builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(_I32, 32 // size), None))
            builder.store(copies, _pointer(builder, args[0], copies.type), align=1)

        return types.void(types.int64, types.int64), generate

    return repeat


repeat4, repeat8 = map(_repeater, (4, 8))


def _transposer(element: Any, side: int, length: int) -> Callable[..., None]:
    """Transposes a square. Line n is read at `lines[n] + offset`, whole or in halves of 16 bytes and `length` items."""

    @intrinsic
    def transpose(typer: Any, target: Any, pitch: Any, lines: Any, offset: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            target, pitch, lines, offset = args

            def shuffle(x: Any, order: Sequence[int], y: Any) -> Any:
                return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, len(order)), list(order)))

            def load(line: int, part: int) -> Any:
                address = builder.add(builder.add(builder.extract_value(lines, line), offset), _I64(16 * part))
                return builder.load(_pointer(builder, address, ir.VectorType(element, length)), align=1)

            for part in range(side // length):
                for n, vector in enumerate(transposed([load(line, part) for line in range(side)], length, shuffle)):
                    address = builder.add(target, builder.mul(pitch, _I64(part * length + n)))
                    builder.store(vector, _pointer(builder, address, vector.type), align=1)

        return types.void(types.int64, types.int64, lines, types.int64), generate

    return transpose


transpose1, transpose2 = _transposer(_I8, 8, 8), _transposer(ir.IntType(16), 8, 8)
transpose4, transpose8 = _transposer(ir.FloatType(), 8, 4), _transposer(ir.DoubleType(), 4, 2)
