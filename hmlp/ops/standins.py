"""Replacements for the functions that do not dispatch on their argument: `math.*`, casts, `min`, `max`."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hmlp.gate.host import by_position, is_array, on_host
from hmlp.ops import captured, code, kinds, weak
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.fingerprint import Parameter
from hmlp.ops.kinds import RANGE, WEAK
from hmlp.ops.limits import MAX_TYPE_FORKS
from hmlp.ops.mirror import CHANGES_STATE, Mirror, original
from hmlp.ops.recorder import Recorder, Value, kind_of, operand, recorder_of
from hmlp.ops.symbol import choose
from hmlp.ops.vector_functions import builtin_reduction, undispatched
from hmlp.tape import TrackedArray, as_step, class_of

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
    return ufunc(*args, dtype=np.float32) if class_of(result) is np.float16 and not options else result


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
                return as_step(function, *args)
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
    return _STANDINS[id(math.hypot)](*[floats(x, y) for x, y in zip(p, q, strict=True)])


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


def _cast(cls: type, *args: Any, **options: Any) -> Any:
    """A call of a scalar class."""
    r, kind, dtype = recorder_of(*args), kinds.OF_CLASS[cls], np.dtype(cls)
    if r is None:
        return as_step(cls, *args, **options)
    if len(args) == 2 and dtype.kind == "c" and all(np.dtype(kind_of(x)).kind != "c" for x in args):
        part = np.finfo(dtype).dtype.name
        return r.symbol(r.complex(r.force(args[0], part), r.force(args[1], part)), kind)
    if len(args) > 1 or options:
        r.refuse(f"{cls.__name__} with these arguments has no vector form")
    (x,) = args
    if x._kind == "complex" and dtype.kind in "iuf":
        raise TypeError(f"a Python complex number cannot be converted to {kind}")
    if kind == "int":
        return weak.to_int(x)
    if x._kind in WEAK and dtype.kind in "iu":
        return r.symbol(r.convert(weak.to_int(x), kind), kind)
    return x.astype(kind) if kind == "float16" else r.symbol(r.force(x, kind), kind)


_CASTS: dict[type, Callable[..., Any]] = {cls: functools.partial(_cast, cls) for cls in kinds.OF_CLASS}


def _hasattr(x: Any, name: str) -> bool:
    x = original(x) if name == "dtype" else x  # The proxy of a dtype or a scalar class has one, for NumPy's sake.
    if isinstance(x, captured.Whole):
        return hasattr(np.ndarray, name)
    return hasattr(x.__class__() if recorder_of(x) else x, name)  # A symbol has the methods of every scalar.


def _getattr(x: Any, name: str, *default: Any) -> Any:
    if default and not _hasattr(x, name):
        return default[0]
    return x.dtype if name == "dtype" else getattr(x, name)  # A proxy tells `.dtype` from a call, such as NumPy's.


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


def _sum(values: Any, *args: Any, **options: Any) -> Any:
    """From Python 3.12 on, `sum` compensates for rounding, but only among real floats and not their stand-ins."""
    return sum([float(x) if class_of(x) is float else x for x in values], *args, **options)


def _pow(x: Any, y: Any, modulus: Any = None) -> Any:
    if modulus is not None and (r := recorder_of(x, y, modulus)):
        r.refuse("pow with a modulus has no vector form")
    return pow(x, y, modulus)


_STANDINS: dict[int, Any] = {
    id(function): standin
    for function, standin in (
        *[(function, _as_ufunc(function, name)) for function, name in MATH.items()],
        *[(function, _as_complex_ufunc(function, getattr(np, name))) for function, name in CMATH.items()],
        *_CASTS.items(),
        (math.modf, _in_floats(math.modf, np.modf)),
        (math.remainder, _in_floats(math.remainder, _remainder)),
        (math.dist, _dist),
        (math.isclose, _isclose),
        (cmath.phase, _as_complex_ufunc(cmath.phase, np.angle)),
        *[(function, builtin_reduction(function, _extreme(function))) for function in (min, max)],
        *[(function, builtin_reduction(function, function)) for function in (any, all)],
        (sum, builtin_reduction(sum, _sum)),
        (np.min, _reduction(np.min, np.minimum)),
        (np.max, _reduction(np.max, np.maximum)),
        (pow, _pow),
        (hasattr, _hasattr),
        (getattr, _getattr),
    )
}
NEEDS_SAME_FLOATS = "it may ask whether a float `is` another, as in `marker is np.nan`"


class Tracing(Mirror):
    """Makes an op able to run on symbols. If `sealed`, it is refused the contents of its arrays."""

    def __init__(self, r: Recorder, sealed: bool, keeps_floats: bool) -> None:
        super().__init__(_STANDINS)
        self._recorder, self._sealed, self.keeps_floats = r, sealed, keeps_floats
        self._keep(type, self.proxy(type, self._type))

    def array(self, value: Any) -> Any:
        if self._sealed:
            return captured.Sealed(self._recorder, value, (None,) * value.ndim)
        if type(value) is TrackedArray:  # The op may read it, so a replay must find the same contents.
            value = np.asarray(value)
        if isinstance(value, np.ndarray):
            return captured.host_array(value, self._recorder) if value.ndim else value
        whole = captured.Selection(self._recorder, value, (None,) * len(value.shape))
        return whole if whole.ndim else whole[()]

    def members(self, members: list[Any]) -> Any:
        return captured.Tuple(members) if members else ()

    def indexable(self, value: Any, name: str, args: Sequence[Any]) -> Any:
        key = args[0] if args and type(args[0]) is tuple else args[:1]
        if not any(isinstance(x, Value | captured.Whole) for x in key) or name == "__contains__":
            return None
        if name == "__setitem__" and not isinstance(value, dict):
            return self.array(np.empty(1))  # Refuses the write as an array does.
        if name != "__getitem__":
            meets_vector = name in ("__add__", "__mul__") and isinstance(args[0], captured.Whole)
            is_operand = is_array(value) or (meets_vector and isinstance(value, list | tuple))
            return self(on_host(value, "an array that an op captured")) if is_operand else None
        if (id(value), len(key)) not in self.items:
            if is_array(value):
                self.items[id(value), len(key)] = self(by_position(value, len(key)))
            elif isinstance(value, list | tuple):
                self.items[id(value), len(key)] = self.members([self(member) for member in value[:]])
        return self.items.get((id(value), len(key)))

    def answered(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        return undispatched(self._recorder, function, args, options)

    def impure(self, deed: str) -> None:
        self._recorder.cautions.append(
            f"{self._recorder.name} {deed}, but it is traced rather than called for each element, so all elements "
            "see the same value; compute an array beforehand and index it, as in lambda v, i, j: v + noise[i, j]"
        )

    def inspect(self, facts: code.Facts) -> None:
        self._recorder.catches |= facts.catches
        if self._sealed and (facts.catches or {"isinstance", "type"} & {*facts.globals}):
            self._recorder.refuse("it may notice that its arrays are sealed")
        if "type" in facts.attributes:
            self._recorder.shown = self.proxy
        if facts.has_is and not self.keeps_floats:
            self._recorder.refuse(NEEDS_SAME_FLOATS)
        if facts.rebinds:
            self.impure(CHANGES_STATE)
        if names := {"globals", "eval", "exec", "id"} & {*facts.globals}:
            self._recorder.refuse(f"it calls {min(names)}")
        if facts.compares_identity:
            self._recorder.refuse("it compares values or their classes with `is`")

    def _counterpart(self, value: Any) -> Any:
        if isinstance(value, captured.Whole):
            return value
        if type(value) is Parameter:
            r, dtype = self._recorder, value.number.dtype
            r.values.append(value)
            return r.symbol(r.emit("param", dtype, (), len(r.values) - 1), dtype.name)
        return self._recorder.shown(value) if isinstance(value, np.dtype) else super()._counterpart(value)

    def _type(self, value: Any) -> Any:
        return np.ndarray if isinstance(value, captured.HostArray) else self(value.__class__)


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


def on_numbers(op: Any) -> Callable[..., Any]:
    """The op for NumPy scalars, with `math.*` as the matching ufunc and an `njit` function as its source."""
    return runnable(op, Mirror(_STANDINS))
