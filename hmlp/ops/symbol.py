"""The scalar that an op receives while it is traced. It records what is done to it, or refuses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from hmlp.gate.host import is_array
from hmlp.ops import kinds, ufuncs, weak
from hmlp.ops.bessel import BESSEL
from hmlp.ops.errors import as_if_a_point
from hmlp.ops.kinds import COMPUTED, RANGE, WEAK
from hmlp.ops.limits import MAX_INDEX_FORKS
from hmlp.ops.recorder import Recorder, Value, bounds_of, kind_of, operand, torch_function, type_of

_OF_COMPLEX = (np.add, np.subtract, np.multiply, np.divide, np.power, np.equal, np.not_equal)
_REDUCTIONS = frozenset("sum prod mean median min max amin amax any all nansum nanmean nanmin nanmax".split())
_OF_VECTORS = frozenset("norm vector_norm dot vdot inner einsum average std var count_nonzero corrcoef".split())


def _unary(ufunc: np.ufunc) -> Callable[[Symbol], Any]:
    return lambda x: (weak.operate if x._kind in WEAK else ufuncs.apply)(x._recorder, ufunc, x)


def _binary(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(x: Symbol, other: Any) -> Any:
        other = x._recorder.tensors.adopted(other) if x._recorder.tensors else other
        y = operand(other)
        if y is None:
            if other is None or isinstance(other, str):
                return NotImplemented
            if not is_array(other):  # `i * [1, 2]` repeats the list.
                x._recorder.refuse(f"it combines a value with an object of type {other.__class__.__name__}")
            return x._recorder.on_vectors(ufunc, (other, x) if reflected else (x, other), {})
        left, right = (y, x) if reflected else (x, y)
        pair = kind_of(left), kind_of(right)
        if pair == ("complex", "float64") and ufunc in _OF_COMPLEX:  # np.float64 is a Python float too.
            return weak.operate(x._recorder, ufunc, left, right.item())
        run = weak.operate if pair[0] in WEAK and pair[1] in WEAK else ufuncs.apply
        return run(x._recorder, ufunc, left, right)

    return method


def _pair(ufunc: np.ufunc) -> tuple[Any, Any]:
    return _binary(ufunc), _binary(ufunc, reflected=True)


def _refusal(reason: str) -> Callable[..., NoReturn]:
    return lambda x, *args, **kwargs: x._recorder.refuse(reason)


class Symbol(Value):
    __slots__ = ()

    __add__, __radd__ = _pair(np.add)
    __sub__, __rsub__ = _pair(np.subtract)
    __mul__, __rmul__ = _pair(np.multiply)
    __truediv__, __rtruediv__ = _pair(np.divide)
    __floordiv__, __rfloordiv__ = _pair(np.floor_divide)
    __mod__, __rmod__ = _pair(np.remainder)
    __divmod__, __rdivmod__ = _pair(np.divmod)
    __pow__, __rpow__ = _pair(np.power)
    __and__, __rand__ = _pair(np.bitwise_and)
    __or__, __ror__ = _pair(np.bitwise_or)
    __xor__, __rxor__ = _pair(np.bitwise_xor)
    __lshift__, __rlshift__ = _pair(np.left_shift)
    __rshift__, __rrshift__ = _pair(np.right_shift)
    __lt__, __gt__ = _pair(np.less)
    __le__, __ge__ = _pair(np.less_equal)
    __eq__: Any = _binary(np.equal)
    __ne__: Any = _binary(np.not_equal)
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))

    __hash__: Any = _refusal("it looks a value up in a set or a dict")
    __array__ = _refusal("it puts a value into an array")
    __float__ = __int__ = __complex__ = __floor__ = __ceil__ = __trunc__ = _refusal(
        "it passes a value to a function that needs a concrete number"
    )

    ndim, size, shape = 0, 1, ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `isinstance` asks for this.
        return WEAK.get(self._kind) or COMPUTED[self._kind].type

    __torch_function__ = staticmethod(torch_function)

    def __getattr__(self, name: str) -> Any:
        if name[:1] != "_" and self._recorder.tensors and (method := self._recorder.tensors.method(self, name)):
            return method
        if name == "dtype" and self._kind not in WEAK:
            return self._recorder.shown(COMPUTED[self._kind])
        if not name.startswith("__") and hasattr(self.__class__, name):
            if name in _REDUCTIONS:
                return functools.partial(getattr(np, name), self)
            self._recorder.refuse(f".{name} has no vector form")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def __bool__(self) -> bool:
        return self._recorder.decide(self._recorder.truth(self))

    def __index__(self) -> int:
        if self._kind in RANGE and self._kind != "bool_":
            low, high = bounds_of(self)
            if high - low < MAX_INDEX_FORKS:
                return next((value for value in range(low, high) if self == value), high)
        self._recorder.refuse("it uses a value as a loop's length, or to index something other than an array")

    def __format__(self, spec: str = "") -> str:
        self._recorder.printed = True  # Harmless only in the message of an exception.
        return f"<{self._kind}>"

    __repr__ = __str__ = __format__

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            if self._kind in WEAK:
                self._recorder.refuse("round(x, digits) of a Python number has no vector form")
            return self.round(digits)
        return weak.to_int(self if self._kind in RANGE else np.rint(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        operands = [operand(x) for x in args]
        if any(x is None for x in operands):
            return self._recorder.on_vectors(ufunc if method == "__call__" else getattr(ufunc, method), args, options)
        if method != "__call__" or options:
            self._recorder.refuse(f"it calls {ufunc.__name__} with options")
        if not ufuncs.is_standard(ufunc):
            self._recorder.refuse(f"{ufunc.__name__} has no vector form")
        return ufuncs.apply(self._recorder, ufunc, *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        given = *args, *filter(is_array, options.values())
        if function is np.interp or any(x is not None and operand(x) is None for x in given):
            return self._recorder.on_vectors(function, args, options)
        if name in _REDUCTIONS and len(args) == 1 and options.keys() <= {"axis"}:
            if not self._recorder.takes_points:
                op = self._recorder.name
                self._recorder.cautions.append(as_if_a_point(f"{op} takes the {name} of one number", op))
            return self.astype(function(COMPUTED[self._kind].type(0)).dtype)
        if name in _OF_VECTORS and not self._recorder.takes_points:
            self._recorder.refuse(as_if_a_point(f"it calls {name}", self._recorder.name))
        if function not in SCALAR_FUNCTIONS:
            self._recorder.refuse(f"np.{name} has no vector form")
        return SCALAR_FUNCTIONS[function](self._recorder, *map(operand, args), **options)

    def _part(self, which: str) -> Any:
        r, dtype = self._recorder, COMPUTED[self._kind]
        if dtype.kind == "c":
            node = r.part(which, self._node)
            return r.symbol(node, "float" if self._kind in WEAK else r.dtype(node).name)
        if self._kind == "bool":
            return weak.to_int(self)._part(which)
        return self if which == "real" else self.__class__(0)

    real = property(lambda self: self._part("real"))
    imag = property(lambda self: self._part("imag"))

    def conjugate(self) -> Any:
        if COMPUTED[self._kind].kind != "c":
            return self.real
        return self._recorder.symbol(ufuncs.apply(self._recorder, np.conjugate, self)._node, self._kind)

    conj = conjugate

    def item(self) -> Any:
        return weak.weaken(self)

    def astype(self, dtype: Any) -> Any:
        r, kind = self._recorder, kinds.of_dtype(dtype, "the dtype of a cast")
        if kind == "float16":
            wide = "float32" if COMPUTED[self._kind] == kinds.FLOAT32 else "float64"
            return r.symbol(ufuncs.to_half(r, r.force(self, wide)), kind)
        return r.symbol(r.force(self, kind), kind)

    def view(self, dtype: Any) -> Any:
        r, kind = self._recorder, kinds.of_dtype(dtype, "the dtype of a view")
        source, target = COMPUTED[self._kind], kinds.NOMINAL[kind]
        if source.itemsize != target.itemsize or {source.kind, target.kind} - set("iuf") or kind == "float16":
            r.refuse(f"a view of {source} as {target} has no vector form")
        return r.symbol(self._node if source == target else r.emit("bitcast", target, (self._node,)), kind)

    def bit_count(self) -> Any:
        if self._kind not in RANGE or self._kind == "bool_":
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute 'bit_count'")
        return self._recorder.symbol(self._recorder.force(np.bitwise_count(self), "int"), "int", (0, 64))

    def is_integer(self) -> Any:
        return True if self._kind in RANGE else weak.weaken(np.isfinite(self) & (np.floor(self) == self))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self._recorder, self, min, max)

    def round(self, decimals: int = 0) -> Any:
        return _round(self._recorder, self, decimals)


def choose(r: Recorder, condition: int, yes: Any, no: Any) -> Any:
    """One of two scalars, in a type that holds both."""
    kind, bounds = kinds.join((type_of(yes), type_of(no)))
    return r.symbol(r.select(condition, r.force(yes, kind), r.force(no, kind)), kind, bounds)


def _typed(r: Recorder, x: Any) -> Any:
    """As `np.asarray` would type it."""
    kind = kinds.strong(kind_of(x))
    return r.symbol(r.convert(x, kind), kind)


def _where(r: Recorder, condition: Any, yes: Any, no: Any) -> Any:
    kind = kinds.strong(kinds.promote(kind_of(yes), kind_of(no)))
    return r.symbol(r.select(r.truth(condition), r.force(yes, kind), r.force(no, kind)), kind)


def _clip(r: Recorder, x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x, low, high = _typed(r, x), min if a_min is None else a_min, max if a_max is None else a_max
    if x._kind in RANGE and x._kind != "bool_":  # NumPy ignores a Python int beyond the type's range.
        low = None if type(low) is int and low <= RANGE[x._kind][0] else low
        high = None if type(high) is int and high >= RANGE[x._kind][1] else high
    ends = [operand(end) for end in (low, high) if end is not None]
    x = x.astype(functools.reduce(kinds.promote, map(kind_of, ends), x._kind)) if x._kind in RANGE else x
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _round(r: Recorder, x: Any, decimals: int = 0) -> Any:
    x, scale = _typed(r, x), 10.0 ** abs(range(-308, 309)[decimals + 308])
    if x._kind in RANGE and x._kind != "bool_" and decimals >= 0:
        return x
    if decimals == 0:
        return np.rint(x)
    if COMPUTED[x._kind].kind != "f":
        r.refuse(f"rounding {x._kind} to {decimals} decimals has no vector form")
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


def _angle(r: Recorder, z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag, z.real)
    return angle * (180 / np.pi) if deg else angle


def _sinc(r: Recorder, x: Any) -> Any:
    y = np.pi * _typed(r, x)
    y = np.where(y, y, np.finfo(y.dtype).eps)
    return np.sin(y) / y


def _i0(r: Recorder, x: Any) -> Any:
    x = _typed(r, x)
    if COMPUTED[x._kind].kind == "c":
        raise TypeError("np.i0 takes no complex numbers")
    x = x.astype(np.float64) if x._kind in RANGE else x
    return r.symbol(BESSEL["i0"](r, x._node), x._kind)


def _isclose(r: Recorder, x: Any, y: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    y = y * 1.0
    close = (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


def _nan_to_num(r: Recorder, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = _typed(r, x)
    if x._kind in RANGE:
        return x
    if x.dtype.kind == "c":
        r.refuse("np.nan_to_num of a complex number has no vector form")
    info, node = np.finfo(x.dtype), x._node
    low, high = info.min if neginf is None else neginf, info.max if posinf is None else posinf
    for found, value in ((np.isnan(x), nan), (x == np.inf, high), (x == -np.inf, low)):
        node = r.select(found._node, r.force(operand(value), x._kind), node)
    return r.symbol(node, x._kind)


SCALAR_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.angle: _angle,
    np.sinc: _sinc,
    np.i0: _i0,
    np.isclose: _isclose,
    np.nan_to_num: _nan_to_num,
    np.real: lambda r, z: z.real,
    np.imag: lambda r, z: z.imag,
    np.isposinf: lambda r, x: np.equal(x, np.inf),
    np.isneginf: lambda r, x: np.equal(x, -np.inf),
    np.iscomplexobj: lambda r, z: COMPUTED[z._kind].kind == "c",
    np.ndim: lambda r, x: 0,
    np.shape: lambda r, x: (),
}
