"""Writes LLVM IR as text, through values that behave like typed numbers.

A value is a scalar (one lane) or a vector of any length; LLVM splits it over as many registers as it
needs. Scalars and Python numbers are broadcast when they meet a vector. Nothing converts implicitly,
no instruction carries a fast-math flag, and no text of the user's ever reaches the IR.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np

BOOL, U8, I32, I64, F32, F64 = map(np.dtype, ("?", "u1", "i4", "i8", "f4", "f8"))
POINTER = np.dtype(object)


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        name = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        name = {"b": "i1", "O": "ptr"}.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


def suffix(dtype: np.dtype, lanes: int = 1) -> str:
    """The type as it is spelled in the name of an overloaded intrinsic."""
    name = {"b": "i1", "O": "p0", "f": f"f{8 * dtype.itemsize}"}.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"v{lanes}{name}"


def _literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    return str(int(number))


def _binary(floats: str, signed: str, unsigned: str, reflected: bool = False) -> Any:
    def method(self: Value, other: Value | float) -> Value:
        x, y = self.code.align(other, self) if reflected else self.code.align(self, other)
        name = {"f": floats, "i": signed}.get(x.dtype.kind, unsigned)
        return self.code.emit(BOOL if "cmp" in name else x.dtype, x.lanes, f"{name} {x}, {y.ref}")

    return method


class Value:
    """One SSA value. `//` and `%` truncate as in C; adding to a pointer moves it by bytes."""

    __slots__ = ("code", "dtype", "lanes", "ref")

    def __init__(self, code: Function, dtype: np.dtype, lanes: int, ref: str) -> None:
        self.code, self.dtype, self.lanes, self.ref = code, dtype, lanes, ref

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.ref.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value; use select() or Function.when()")

    _add = _binary("fadd", "add", "add")
    __radd__ = _binary("fadd", "add", "add", True)
    __sub__, __rsub__ = _binary("fsub", "sub", "sub"), _binary("fsub", "sub", "sub", True)
    __mul__, __rmul__ = _binary("fmul", "mul", "mul"), _binary("fmul", "mul", "mul", True)
    __truediv__, __rtruediv__ = _binary("fdiv", "", ""), _binary("fdiv", "", "", True)
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and", "and"), _binary("", "or", "or"), _binary("", "xor", "xor")
    __lshift__, __rshift__ = _binary("", "shl", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _binary("fcmp oeq", "icmp eq", "icmp eq"), _binary("fcmp une", "icmp ne", "icmp ne")

    def __add__(self, other: Value | float) -> Value:
        if self.dtype != POINTER:
            return self._add(other)
        offset = other if isinstance(other, Value) else self.code.constant(other, I64)
        return self.code.emit(POINTER, max(self.lanes, offset.lanes), f"getelementptr i8, {self}, {offset}")

    def __neg__(self) -> Value:
        return self.code.emit(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def select(self, yes: Value | float, no: Value | float) -> Value:
        """`yes` where this bool holds, else `no`. At least one of them is a Value."""
        x, y = self.code.align(yes, no, lanes=self.lanes)
        return self.code.emit(x.dtype, x.lanes, f"select {self}, {x}, {y}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """An LLVM intrinsic whose arguments and result have one type, such as sqrt, fabs or smin."""
        args = self.code.align(self, *others)
        lanes = args[0].lanes
        return self.code.call(f"llvm.{name}.{suffix(self.dtype, lanes)}", self.dtype, lanes, *args)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """self * factor + addend, rounded once on a CPU that has the instruction and twice elsewhere."""
        return self.intrinsic("fmuladd", factor, addend)

    def cast(self, dtype: Any) -> Value:
        """Converts as C does. A float that does not fit an integer gives an arbitrary, fixed value."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if target == BOOL:
            return self.ne(0)
        wider = source == BOOL or target.itemsize > source.itemsize
        if source.kind == "f" and target.kind != "f":
            converted = self._convert("fptosi" if target.kind == "i" else "fptoui", target)
            return self.code.emit(target, self.lanes, f"freeze {converted}")
        if source.kind == "f":
            return self._convert("fpext" if wider else "fptrunc", target)
        if target.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", target)
        if wider:
            return self._convert("sext" if source.kind == "i" else "zext", target)
        return self._convert("trunc" if target.itemsize < source.itemsize else "bitcast", target)

    def view(self, dtype: Any) -> Value:
        """The same bits as another dtype. If that has another size, the number of lanes changes."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.emit(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def _convert(self, instruction: str, dtype: np.dtype) -> Value:
        return self.code.emit(dtype, self.lanes, f"{instruction} {self} to {type_name(dtype, self.lanes)}")

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different lengths"
        vector = type_name(self.dtype, lanes)
        first = self.code.emit(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        return self.code.emit(
            self.dtype, lanes, f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def lane(self, index: Value | int) -> Value:
        if self.lanes == 1:
            return self
        position = index if isinstance(index, Value) else self.code.constant(index, I64)
        return self.code.emit(self.dtype, 1, f"extractelement {self}, {position}")

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The lanes that `order` picks from this vector followed by `other`."""
        if len(order) == 1:
            return self.lane(order[0])
        second = self if other is None else other
        mask = self.code.vector(order, I32)
        return self.code.emit(self.dtype, len(order), f"shufflevector {self}, {second}, {mask}")

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{suffix(BOOL, self.lanes)}", BOOL, 1, self)

    def all(self) -> Value:
        return ~(~self).any()

    def expect(self, usual: bool) -> Value:
        """This scalar bool, with a hint that keeps a branch's other side out of the hot code."""
        return self.intrinsic("expect", usual)

    def bits(self) -> Value:
        """Up to 64 bools as an int64, the first lane lowest."""
        packed = self.code.emit(I64, 1, f"bitcast {self} to i{self.lanes}")
        return packed if self.lanes == 64 else self.code.emit(I64, 1, f"zext i{self.lanes} {packed.ref} to i64")

    def load(self, dtype: Any, lanes: int = 1) -> Value:
        """Reads adjacent elements at this pointer, at any alignment. A bool takes a byte."""
        dtype = np.dtype(dtype)
        if dtype == BOOL:
            return self.load(U8, lanes).ne(0)
        return self.code.emit(dtype, lanes, f"load {type_name(dtype, lanes)}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.code.line(f"store {value.cast(U8) if value.dtype == BOOL else value}, {self}, align 1")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this address's cache line, in the cache of that level. Never faults."""
        self.code.call_void("llvm.prefetch.p0", self, *(self.code.constant(n, I32) for n in (0, 4 - level, 1)))


class Variable:
    """A value that loops and branches may reassign. LLVM keeps it in registers."""

    def __init__(self, first: Value) -> None:
        self._like = first
        self._cell = first.code.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        like = self._like
        return like.code.emit(like.dtype, like.lanes, f"load {like.type}, {self._cell}")

    def set(self, value: Value) -> None:
        value.code.line(f"store {value.broadcast(self._like.lanes)}, {self._cell}")


class Function:
    """A module with one function, `void name(arguments...)`, written from top to bottom."""

    def __init__(self, name: str, arguments: Sequence[np.dtype]) -> None:
        self.name = name
        self.arguments = [Value(self, dtype, 1, f"%arg{n}") for n, dtype in enumerate(arguments)]
        self.declarations: dict[str, str] = {}  # Module-level text, by symbol.
        self._entry: list[str] = []
        self._body: list[str] = []
        self._count = 0

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def line(self, text: str) -> None:
        self._body.append(text)

    def emit(self, dtype: np.dtype, lanes: int, instruction: str) -> Value:
        ref = "%" + self._fresh()
        self._body.append(f"{ref} = {instruction}")
        return Value(self, dtype, lanes, ref)

    def constant(self, number: Any, dtype: Any, lanes: int = 1) -> Value:
        dtype = np.dtype(dtype)
        text = _literal(number, dtype)
        return Value(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def vector(self, numbers: Sequence[Any], dtype: np.dtype) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        items = ", ".join(f"{type_name(dtype)} {_literal(number, dtype)}" for number in numbers)
        return Value(self, dtype, len(numbers), f"<{items}>")

    def align(self, *items: Value | float, lanes: int = 1) -> list[Value]:
        """The items with one dtype and one length."""
        values = [item for item in items if isinstance(item, Value)]
        dtype = values[0].dtype
        assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
        lanes = max(lanes, *(value.lanes for value in values))
        return [x.broadcast(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in items]

    def can_round(self) -> Value:
        """Whether the target has an instruction for `rint`. It is a constant by the time that code is chosen."""
        return self.emit(BOOL, 1, "load i1, ptr @can_round")

    def can_widen_half(self) -> Value:
        """The same for converting float16 to float32."""
        return self.emit(BOOL, 1, "load i1, ptr @can_widen_half")

    def stack(self, type_text: str) -> Value:
        """A pointer to stack memory, reserved once however often the calling code runs."""
        ref = "%" + self._fresh()
        self._entry.append(f"{ref} = alloca {type_text}, align 64")
        return Value(self, POINTER, 1, ref)

    def buffer(self, size: int) -> Value:
        return self.stack(f"[{size} x i8]")

    def _declare(self, name: str, result: str, args: Sequence[Value]) -> str:
        self.declarations[name] = f"declare {result} @{name}({', '.join(arg.type for arg in args)})"
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, dtype: np.dtype, lanes: int, *args: Value) -> Value:
        return self.emit(dtype, lanes, self._declare(name, type_name(dtype, lanes), args))

    def call_void(self, name: str, *args: Value) -> None:
        self.line(self._declare(name, "void", args))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Runs the enclosed code if the scalar condition holds."""
        body, after, begin = self._fresh(), self._fresh(), len(self._body)
        self.line(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self._close(begin, f"br label %{after}\n{after}:")

    def rarely(self, condition: Value) -> AbstractContextManager[None]:
        """`when`, for a condition that seldom holds."""
        return self.when(condition.expect(False))

    def either(self, condition: Value) -> Iterator[bool]:
        """If and else: `for holds in code.either(c)` writes its body twice, with True and with False."""
        yes, no, after, begin = self._fresh(), self._fresh(), self._fresh(), len(self._body)
        self.line(f"br {condition}, label %{yes}, label %{no}\n{yes}:")
        yield True
        self.line(f"br label %{after}\n{no}:")
        yield False
        self._close(begin, f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Runs the enclosed code for each int64 index of range(start, stop, step)."""
        counter = Variable(start if isinstance(start, Value) else self.constant(start, I64))
        head, body, after, begin = self._fresh(), self._fresh(), self._fresh(), len(self._body)
        self.line(f"br label %{head}\n{head}:")
        index = counter.get()
        self.line(f"br {index < stop}, label %{body}, label %{after}\n{body}:")
        yield index
        counter.set(self.emit(I64, 1, f"add nsw {index}, {step}"))
        self._close(begin, f"br label %{head}\n{after}:")

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Runs the enclosed code for as long as the scalar bool that `condition` writes holds."""
        head, body, after, begin = self._fresh(), self._fresh(), self._fresh(), len(self._body)
        self.line(f"br label %{head}\n{head}:")
        self.line(f"br {condition()}, label %{body}, label %{after}\n{body}:")
        yield
        self._close(begin, f"br label %{head}\n{after}:")

    def _close(self, begin: int, last: str) -> None:
        """Ends a branch or a loop. It becomes one item of the body, which `interleaved` keeps whole."""
        self._body[begin:] = ["\n".join([*self._body[begin:], last])]

    def interleaved(self, count: int) -> Iterator[int]:
        """Writes `count` independent turns of the caller's loop, and deals their instructions out in turn.

        A CPU looks too few instructions ahead to overlap long chains, such as exp, that follow each other.
        """
        outer, turns = self._body, []
        for turn in range(count):
            self._body = []
            yield turn
            turns.append(self._body)
        self._body = outer + [line for lines in zip_longest(*turns) for line in lines if line]

    def text(self, can_round: bool = False, can_widen_half: bool = False) -> str:
        # Without the two widths, LLVM runs 512-bit vectors as pairs of 256-bit ones on Intel CPUs.
        # Without no-builtins, it turns loops into calls of memcpy.
        attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        head = f"define void @{self.name}({', '.join(map(str, self.arguments))}) {attributes} {{"
        known = {"can_round": can_round, "can_widen_half": can_widen_half}
        facts = [f"@{name} = private constant i1 {int(holds)}" for name, holds in known.items()]
        return "\n".join([*facts, *self.declarations.values(), head, *self._entry, *self._body, "ret void", "}"])
