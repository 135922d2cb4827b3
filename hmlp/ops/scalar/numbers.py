"""NumPy's scalar typing inside Numba: types for Python's own numbers, and conversions between all.

An operation is an intrinsic that takes its arguments as one tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, lower_cast, models, register_model

from hmlp.ops import kinds
from hmlp.ops.kinds import COMPUTED, WEAK
from hmlp.ops.scalar.internals import Conversion, TypingError, cgutils, cpu_target, types

_WIDE = ir.IntType(128)  # Holds every int64 and uint64, and their products.


class Weak(types.Type):
    """A Python bool, int, float or complex."""

    def __init__(self, kind: str) -> None:
        self.kind, self.base = kind, numba.from_dtype(COMPUTED[kind])
        super().__init__(f"Python {kind}")

    def unify(self, context: Any, other: Any) -> Any:
        kind = kind_of(other)
        return None if kind is None else numba_type(kinds.promote(self.kind, kind))

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(context, other) == other else None


@register_model(Weak)
class _WeakModel(models.PrimitiveModel):
    def __init__(self, manager: Any, weak: Weak) -> None:
        super().__init__(manager, weak, manager.lookup(weak.base).get_value_type())


def numba_type(kind: str) -> Any:
    return Weak(kind) if kind in WEAK else numba.from_dtype(COMPUTED[kind])


def kind_of(member: Any) -> str | None:
    if isinstance(member, Weak):
        return member.kind
    if isinstance(member, types.Number | types.Boolean):
        return kinds.OF_CLASS[np.dtype(str(types.unliteral(member))).type]
    return None


def strong_type(member: Any) -> Any:
    if isinstance(member, types.Tuple | types.UniTuple):
        return types.Tuple([strong_type(x) for x in member])
    return member.base if isinstance(member, Weak) else member


def weak_type(member: Any) -> Any:
    if isinstance(member, types.Tuple | types.UniTuple):
        return types.Tuple([weak_type(x) for x in member])
    kind = kind_of(member)
    names = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}
    return member if kind is None else Weak(names[COMPUTED[kind].kind])


class Code:
    """Numba's context and builder, with what the operations need of them."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def fail_if(self, condition: Any) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            self.context.call_conv.return_user_exc(self.builder, ArithmeticError)

    def call(self, function: Any, given: Sequence[Any], args: Sequence[Any], result: Any) -> Any:
        callee, signature = _resolve(self.context.typing_context, function, given)
        args = [self.cast(x, old, new) for x, old, new in zip(args, given, signature.args, strict=True)]
        value = self.context.get_function(callee, signature)(self.builder, args)
        return self.cast(value, signature.return_type, result)

    def cast(self, value: Any, old: Any, new: Any) -> Any:
        """As `astype`."""
        if isinstance(old, types.Tuple | types.UniTuple) and isinstance(new, types.Tuple | types.UniTuple):
            members = zip(cgutils.unpack_tuple(self.builder, value), old.types, new.types, strict=True)
            return self.context.make_tuple(self.builder, new, [self.cast(*member) for member in members])
        if kind_of(old) == "int" and new in (types.float32, types.complex64):  # NumPy rounds twice too.
            value, old = self.cast(value, old, types.float64), types.float64
        return self.context.cast(self.builder, value, strong_type(old), strong_type(new))

    def widen(self, value: Any, member: Any) -> Any:
        member = strong_type(member)
        return (self.builder.sext if getattr(member, "signed", False) else self.builder.zext)(value, _WIDE)

    def narrow(self, wide: Any, member: Any) -> Any:
        value = self.builder.trunc(wide, self.context.get_value_type(member))
        self.fail_if(self.builder.icmp_signed("!=", self.widen(value, member), wide))
        return value

    def convert(self, value: Any, old: Any, new: Any) -> Any:
        """As `cast`, but a Python int must fit."""
        if kind_of(old) == "int" and isinstance(new, types.Integer):
            return self.narrow(self.widen(value, old), new)
        return self.cast(value, old, new)


@lower_cast(Weak, Weak)
@lower_cast(Weak, types.Number)
@lower_cast(Weak, types.Boolean)
def _convert(context: Any, builder: Any, old: Any, new: Any, value: Any) -> Any:
    return Code(context, builder).convert(value, old, new)


def is_known(value: Any) -> bool:
    """Whether Numba has a type for the value."""
    try:
        cpu_target.typing_context.resolve_value_type(value)
    except (ValueError, TypingError):
        return False
    return True


def _resolve(typing: Any, function: Any, given: Sequence[Any]) -> tuple[Any, Any]:
    if not is_known(function):
        raise TypingError(f"it calls {function.__name__}")
    callee = typing.resolve_value_type(function)
    signature = typing.resolve_function_type(callee, tuple(map(strong_type, given)), {})
    if signature is None:
        raise TypingError(f"Numba has no {function.__name__} for {', '.join(map(str, given))}")
    return callee, signature


Lowering = tuple[Any, Callable[..., Any]]  # The result's type, and `emit(code, *values)`.


def operation(lower: Callable[..., Lowering]) -> Any:
    """An intrinsic from `lower(typing context, *argument types)`."""

    def typer(typing: Any, args: Any) -> Any:
        try:
            result, emit = lower(typing, *args)
        except TypeError as error:
            raise TypingError(str(error)) from None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(Code(context, builder), *cgutils.unpack_tuple(builder, values[0]))

        return result(args), generate

    return intrinsic(typer)


def _retyped(old: Any, new: Any) -> Lowering:
    def emit(c: Code, value: Any, *unused: Any) -> Any:
        if c.context.enable_nrt:
            c.context.nrt.incref(c.builder, old, value)
        return c.cast(value, old, new)

    return new, emit


def _yielded(typing: Any, value: Any, iterator: Any) -> Lowering:
    if isinstance(iterator, types.EnumerateType):
        return _retyped(value, types.Tuple([Weak("int"), value[1]]))
    return _retyped(value, Weak("int") if isinstance(iterator, types.RangeIteratorType) else value)


strengthen = operation(lambda typing, x: _retyped(x, strong_type(x)))
weaken = operation(lambda typing, x: _retyped(x, weak_type(x)))
yielded = operation(_yielded)


def foreign(typing: Any, function: Any, given: Sequence[Any]) -> Lowering:
    result = _resolve(typing, function, given)[1].return_type
    return result, lambda c, *values: c.call(function, given, values, result)
