"""The C entry point of a compiled op, and how code inside it reaches the call's context.

A context holds a flag, the arguments of the first element that failed, then the captured values. Helpers
take no extra parameter for it: the entry point leaves its address in thread-local storage.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from hmlp.ops.limits import MAX_STACK, MAX_TUPLE
from hmlp.ops.scalar.captures import CELL, Slot
from hmlp.ops.scalar.internals import cgutils, populate_array, types
from hmlp.ops.scalar.numbers import Code, Lowering, numba_type, operation, strong_type

ARGUMENTS_AT = CELL
CAPTURES_AT = ARGUMENTS_AT + CELL * 2 * (MAX_TUPLE + 2)

_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), cgutils.voidptr_t

# CPython's portable thread-local storage, which does not need the GIL.
_KEY = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", ctypes.pythonapi))()
if ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PyThread_tss_create", ctypes.pythonapi))(_KEY):
    raise MemoryError("no thread-local storage is left")


def _storage(c: Code, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [_POINTER] * (1 + len(args)))
    address = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
    function = c.builder.inttoptr(_INT64(address), signature.as_pointer())
    return c.builder.call(function, [c.builder.inttoptr(_INT64(_KEY), _POINTER), *args])


def _pointer(c: Code, base: Any, offset: int, member: Any) -> Any:
    address = c.builder.gep(base, [_INT64(offset)])
    return c.builder.bitcast(address, c.context.get_data_type(member).as_pointer())


def _read(c: Code, base: Any, offset: int, member: Any) -> Any:
    member = strong_type(member)
    return c.context.unpack_value(c.builder, member, _pointer(c, base, offset, member), align=1)


@functools.cache
def reader(slot: Slot, offset: int) -> Any:
    """An operation that gives a captured value."""
    member = numba_type(slot.kind)
    result = types.Array(member, slot.ndim, "C", readonly=True) if slot.ndim else member

    def emit(c: Code) -> Any:
        context = _read(c, _storage(c, "PyThread_tss_get", _POINTER), 0, types.voidptr)
        if not slot.ndim:
            return _read(c, context, CAPTURES_AT + offset, member)
        cells = range(CAPTURES_AT + offset, CAPTURES_AT + offset + CELL * (1 + slot.ndim), CELL)
        address, *shape = (_read(c, context, at, types.int64) for at in cells)
        strides = [_INT64(c.context.get_abi_sizeof(c.context.get_data_type(member)))]
        for length in shape[:0:-1]:
            strides.insert(0, c.builder.mul(strides[0], length))
        array = c.context.make_array(result)(c.context, c.builder)
        populate_array(array, c.builder.inttoptr(address, array.data.type), shape, strides, strides[-1], None)
        return array._getvalue()

    return operation(lambda typing: (result, emit))


def _check_stack(typing: Any) -> Lowering:
    def emit(c: Code) -> Any:
        b = c.builder
        top, here = _storage(c, "PyThread_tss_get", _POINTER), cgutils.alloca_once(b, _INT64)
        used = b.sub(b.ptrtoint(top, _INT64), b.ptrtoint(here, _INT64))
        c.fail_if(b.icmp_signed(">", used, _INT64(MAX_STACK)))
        return c.context.get_dummy_value()

    return types.none, emit


check_stack = operation(_check_stack)


def entry_point(compiled: Any) -> Any:
    """A cfunc with `Native`'s signature, around a function whose first argument is unused."""
    given, result = compiled.signature.args[1:], compiled.signature.return_type

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        c, (memory, arguments, results) = Code(context, b), values
        _storage(c, "PyThread_tss_set", _INT32, b.bitcast(cgutils.alloca_once_value(b, memory), _POINTER))
        args, size = [context.get_dummy_value()], 0
        for argument in given:
            members: Any = argument if isinstance(argument, types.BaseTuple) else [argument]
            read = [_read(c, arguments, size + CELL * at, member) for at, member in enumerate(members)]
            args.append(context.make_tuple(b, argument, read) if members is argument else read[0])
            size += CELL * len(read)
        context.add_linking_libs([compiled.library])
        status, value = context.call_internal_no_propagate(b, compiled.fndesc, compiled.signature, args)
        with b.if_then(status.is_error, likely=False):
            first = b.atomic_rmw("xchg", _pointer(c, memory, 0, types.int64), _INT64(1), "seq_cst")
            with b.if_then(cgutils.is_null(b, first)):
                cgutils.raw_memcpy(b, b.gep(memory, [_INT64(ARGUMENTS_AT)]), arguments, _INT64(size), 1)
        several = isinstance(result, types.BaseTuple)
        pairs = zip(result, cgutils.unpack_tuple(b, value), strict=True) if several else [(result, value)]
        for at, (member, scalar) in enumerate(pairs):
            member = types.unliteral(strong_type(member))
            context.pack_value(b, member, scalar, _pointer(c, results, CELL * at, member), align=1)
        return b.zext(status.is_error, _INT32)

    signature = types.int32(types.voidptr, types.voidptr, types.voidptr)
    run: Any = intrinsic(lambda typing, memory, arguments, results: (signature, generate))
    return numba.cfunc(signature)(lambda memory, arguments, results: run(memory, arguments, results))
