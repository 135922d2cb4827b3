"""Replacements for the functions that do not dispatch on their argument: `math.*`, casts, `min`, `max`."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.ops import captured, code, kinds, weak
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.kinds import RANGE, WEAK
from hmlp.ops.limits import MAX_TYPE_FORKS
from hmlp.ops.mirror import Mirror, original
from hmlp.ops.recorder import Recorder, kind_of, operand, recorder_of
from hmlp.ops.symbol import choose

# The ufunc that matches each of math's functions.
MATH: dict[Any, str] = (
    {
        getattr(math, name): name
        for name in """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh hypot fabs
        fmod copysign floor ceil trunc isnan isinf isfinite degrees radians erf erfc gamma gcd lcm ldexp
        nextafter""".split()
    }
    | {getattr(math, f"a{name}"): f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()}
    | {math.pow: "power", math.lgamma: "gammaln"}
)
CMATH: dict[Any, str] = {
    getattr(cmath, function.__name__): name for function, name in MATH.items() if hasattr(cmath, function.__name__)
}


def ufunc_named(name: str) -> np.ufunc:
    if hasattr(np, name):
        return getattr(np, name)
    import scipy.special

    return getattr(scipy.special, name)


def _call(ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
    """The ufunc, with float16 computed in float32."""
    result = ufunc(*args, **options)
    return ufunc(*args, dtype=np.float32) if type(result) is np.float16 and not options else result


def _as_ufunc(function: Any, name: str) -> Callable[..., Any]:
    def compute(*args: Any) -> Any:
        ufunc = ufunc_named(name)
        if name == "log" and len(args) == 2:
            return standin(args[0]) / standin(args[1])
        if name in ("hypot", "gcd", "lcm") and len(args) != 2:
            return functools.reduce(standin, args, 1 if name == "lcm" else 0)
        if len(args) != ufunc.nin:
            raise TypeError(f"math.{function.__name__} takes {ufunc.nin} arguments, not {len(args)}")
        if name == "power" and all(kind_of(x) in RANGE for x in args):
            args = tuple(_CASTS[np.float64](x) for x in args)
        return _call(ufunc, *args)

    def standin(*given: Any) -> Any:
        args = [operand(x) for x in given]
        if any(x is None for x in args):
            return function(*given)
        if not all(kind_of(x) in WEAK for x in args):
            return compute(*args)
        # Python numbers give Python numbers, so that `x / math.sqrt(2)` does not widen a float32.
        rounds = name in ("floor", "ceil", "trunc")
        if recorder_of(*args) is None:
            try:
                return function(*args)
            except (ValueError, OverflowError, ZeroDivisionError):
                return float(compute(*map(np.float64, args)))
        if rounds and args[0]._kind in RANGE:
            return weak.to_int(args[0])
        result = compute(*(_CASTS[np.float64](x) for x in args))
        return weak.to_int(result) if rounds else weak.weaken(result)

    return standin


def _in_floats(function: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    """As `_as_ufunc`, for a function that `compute` spells out on floats of one dtype."""

    def standin(*given: Any) -> Any:
        args = [operand(x) for x in given]
        if any(x is None or np.dtype(kind_of(x)).kind == "c" for x in args):
            return function(*given)
        names = [kind_of(x) for x in args]
        dtype = kinds.COMPUTED[kinds.resolve(np.copysign, (names[0], names[-1]))[1]]
        is_weak = all(name in WEAK for name in names)
        with np.errstate(all="ignore"):
            result = compute(*map(_CASTS[np.float64 if is_weak else dtype.type], args))
        if not is_weak:
            return result
        weaken = float if recorder_of(*args) is None else weak.weaken
        return tuple(map(weaken, result)) if isinstance(result, tuple) else weaken(result)

    return standin


def _remainder(x: Any, y: Any) -> Any:
    """IEEE's remainder, which is exact: x less the nearest multiple of y, the even one in a tie."""
    size = abs(y)
    rest = np.fmod(abs(x), 2 * size)  # Overflow to inf leaves x, which is then below twice the size.
    is_odd = rest >= size
    rest = np.where(is_odd, rest - size, rest)
    rounds_up = (rest > size - rest) | ((rest == size - rest) & is_odd)
    rest = np.where(rounds_up, rest - size, rest)
    return rest * np.copysign(1, x)


def _dist(p: Any, q: Any) -> Any:
    floats = _in_floats(operator.sub, operator.sub)
    return _PLAIN[id(math.hypot)](*[floats(x, y) for x, y in zip(p, q, strict=True)])


def _as_complex_ufunc(function: Any, ufunc: Callable[[Any], Any]) -> Callable[..., Any]:
    def standin(*args: Any) -> Any:
        if len(args) != 1 or recorder_of(*args) is None:
            return function(*args)
        return weak.weaken(ufunc(args[0].astype(np.complex128)))

    return standin


def _isclose(x: Any, y: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    if recorder_of(x, y) is None:
        return math.isclose(x, y, rel_tol=rel_tol, abs_tol=abs_tol)
    x, y = _CASTS[np.float64](x), _CASTS[np.float64](y)
    near = abs(x - y) <= np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return weak.weaken((x == y) | (near & np.isfinite(x) & np.isfinite(y)))


class Cast:
    """Stands in for a scalar class, whether it is called, compared or used as a dtype."""

    def __init__(self, cls: type) -> None:
        self._cls, self._kind, self.dtype = cls, kinds.OF_CLASS[cls], np.dtype(cls)

    def __call__(self, *args: Any, **options: Any) -> Any:
        r, kind = recorder_of(*args), self._kind
        if r is None:
            return self._cls(*args, **options)
        if len(args) == 2 and self.dtype.kind == "c" and all(np.dtype(kind_of(x)).kind != "c" for x in args):
            part = np.finfo(self.dtype).dtype.name
            return r.symbol(r.complex(r.force(args[0], part), r.force(args[1], part)), kind)
        if len(args) > 1 or options:
            r.refuse(f"{self._cls.__name__} with these arguments has no vector form")
        (x,) = args
        if x._kind == "complex" and self.dtype.kind in "iuf":
            raise TypeError(f"a Python complex number cannot be converted to {kind}")
        if kind == "int":
            return weak.to_int(x)
        if x._kind in WEAK and self.dtype.kind in "iu":
            return r.symbol(r.convert(weak.to_int(x), kind), kind)
        return x.astype(kind) if kind == "float16" else r.symbol(r.force(x, kind), kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise AttributeError(name)
        return getattr(self._cls, name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._cls)

    def __subclasscheck__(self, cls: Any) -> bool:
        return issubclass(_real_class(cls), self._cls)

    def __eq__(self, other: object) -> bool:
        return self._cls == _real_class(other)

    def __hash__(self) -> int:
        return hash(self._cls)

    def __repr__(self) -> str:
        return repr(self._cls)

    def __or__(self, other: Any) -> Any:
        return self._cls | _real_class(other)

    __ror__ = __or__


_CASTS: dict[type, Cast] = {cls: Cast(cls) for cls in kinds.OF_CLASS}


class _Dtype:
    """Stands in for a dtype in an op that may call its `type`."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.type = dtype, _CASTS.get(dtype.type, dtype.type)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype, name)

    def __eq__(self, other: Any) -> bool:
        return self.dtype == other

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __str__(self) -> str:
        return str(self.dtype)


def _real_class(cls: Any) -> Any:
    return cls._cls if type(cls) is Cast else original(cls)


def _compare(r: Recorder, order: Callable[[Any, Any], Any], x: Any, y: Any) -> int:
    """x < y or x > y, for scalars or for tuples of one length."""
    if not isinstance(x, tuple):
        return r.truth(order(x, y))
    result = FALSE
    for left, right in zip(x[::-1], y[::-1], strict=True):
        equal = TRUE if left is right else r.truth(left == right)
        result = r.select(equal, result, r.truth(order(left, right)))
    return result


def _members(x: Any) -> list[Any]:
    return [operand(member) for member in (x if isinstance(x, tuple) else (x,))]


def _extreme(builtin: Any) -> Callable[..., Any]:
    def pick(best: Any, other: Any) -> Any:
        old, new = _members(best), _members(other)
        r = recorder_of(*old, *new)
        regular = len(old) == len(new) and isinstance(best, tuple) == isinstance(other, tuple)
        if r is None or not regular or any(x is None for x in old + new) or hasattr(best, "_fields"):
            return builtin(best, other)
        better = _compare(r, operator.lt if builtin is min else operator.gt, other, best)
        if r.depth < MAX_TYPE_FORKS and list(map(kind_of, old)) != list(map(kind_of, new)):
            return other if r.decide(better) else best
        chosen = tuple([choose(r, better, x, y) for x, y in zip(new, old, strict=True)])
        return chosen if isinstance(best, tuple) else chosen[0]

    def standin(*args: Any, **options: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else args
        return builtin(values, **options) if options or not values else functools.reduce(pick, values)

    return standin


def _reduction(function: Any, ufunc: np.ufunc) -> Callable[..., Any]:
    """`np.min` or `np.max`, which would put a list's symbols into an array."""

    def standin(values: Any, *args: Any, **options: Any) -> Any:
        members = [operand(x) for x in values] if isinstance(values, list | tuple) else []
        r = recorder_of(*members)
        if r is None or args or options or any(x is None for x in members):
            return function(values, *args, **options)
        kind = kinds.join(kinds.Type(kinds.strong(kind_of(x))) for x in members).kind
        return functools.reduce(ufunc, [r.symbol(r.convert(x, kind), kind) for x in members])

    return standin


def _pow(x: Any, y: Any, modulus: Any = None) -> Any:
    if modulus is not None and (r := recorder_of(x, y, modulus)):
        r.refuse("pow with a modulus has no vector form")
    return pow(x, y, modulus)


_PLAIN = {id(function): _as_ufunc(function, name) for function, name in MATH.items()} | {
    id(math.modf): _in_floats(math.modf, np.modf),
    id(math.remainder): _in_floats(math.remainder, _remainder),
    id(math.dist): _dist,
}
_TRACING = (
    _PLAIN
    | {id(function): _as_complex_ufunc(function, getattr(np, name)) for function, name in CMATH.items()}
    | {id(cls): cast for cls, cast in _CASTS.items()}
    | {
        id(min): _extreme(min),
        id(max): _extreme(max),
        id(np.min): _reduction(np.min, np.minimum),
        id(np.max): _reduction(np.max, np.maximum),
        id(pow): _pow,
        id(math.isclose): _isclose,
        id(cmath.phase): _as_complex_ufunc(cmath.phase, np.angle),
        id(issubclass): lambda cls, parents: issubclass(_real_class(cls), parents),
    }
)
# The ufuncs that give float16 for small integers.
_PLAIN |= {
    id(ufunc): functools.partial(_call, ufunc)
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.types[0] in ("e->e", "ee->e", "f->f", "ff->f") and ufunc.nin == 1
} | {id(ufunc): functools.partial(_call, ufunc) for ufunc in (np.arctan2, np.hypot, np.copysign, np.logaddexp)}


class Tracing(Mirror):
    """Makes an op able to run on symbols. If `sealed`, it is refused the contents of its arrays."""

    def __init__(self, r: Recorder, sealed: bool) -> None:
        super().__init__(_TRACING)
        self._recorder, self._sealed = r, sealed
        self._keep(type, self._type)

    def array(self, value: Any) -> Any:
        if self._sealed:
            return captured.Sealed(self._recorder, value, (None,) * value.ndim)
        if isinstance(value, np.ndarray):
            return captured.host_array(value, self._recorder) if value.ndim else value
        whole = captured.Selection(self._recorder, value, (None,) * len(value.shape))
        return whole if whole.ndim else whole[()]

    def sequence(self, value: Any, members: list[Any]) -> Any:
        return captured.Tuple(members) if type(value) is tuple else captured.List(members)

    def inspect(self, facts: code.Facts) -> None:
        self._recorder.catches |= facts.catches
        if self._sealed and (facts.catches or {"isinstance", "type"} & {*facts.globals}):
            self._recorder.refuse("it may notice that its arrays are sealed")
        if "type" in facts.attributes:
            self._recorder.shown = _Dtype
        if facts.compares_identity:
            self._recorder.refuse("it compares values or their classes with `is`")

    def _copy(self, value: Any) -> Any:
        return self._recorder.shown(value) if isinstance(value, np.dtype) else super()._copy(value)

    def _type(self, value: Any) -> Any:
        return np.ndarray if isinstance(value, captured.HostArray) else self(value.__class__)


class _Plain(Mirror):
    def array(self, value: Any) -> Any:
        value = value if isinstance(value, np.ndarray) else value.get()
        return value.astype(np.float32) if value.dtype.type is np.float16 else value

    def sequence(self, value: Any, members: list[Any]) -> Any:
        return value if all(map(operator.is_, value, members)) else type(value)(members)


def add_members(x: Any, y: Any) -> Any:
    """`add`, which takes tuples element by element."""
    if not isinstance(x, tuple) and not isinstance(y, tuple):
        return x + y
    if not (isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y)):
        raise TypeError("add needs two scalars, or two tuples of one length")
    return tuple(map(operator.add, x, y))


def runnable(op: Any, mirror: Mirror) -> Callable[..., Any]:
    if op is np.add:
        return lambda x, y: add_members(x, y) if isinstance(x, tuple) or isinstance(y, tuple) else op(x, y)
    return add_members if op is operator.add else mirror(op)


def plain(op: Any) -> Callable[..., Any]:
    """The op as hmlp reads it, for NumPy scalars.

    `math.*` acts as the matching ufunc, an `njit` function is its source, `add` takes tuples element
    by element, and float16 is computed in float32. Call it under `np.errstate(all="ignore")`.
    """
    return runnable(op, _Plain(_PLAIN))
