"""NumPy's and Python's functions of vectors, in terms of elementwise work and folds."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hmlp.ops import kinds, vectors
from hmlp.ops.captured import Selection, Whole
from hmlp.ops.kinds import COMPUTED, NOMINAL, RANGE
from hmlp.ops.limits import LONGEST_FLOAT32_SUM
from hmlp.ops.mirror import original
from hmlp.ops.recorder import Recorder, Value, operand
from hmlp.ops.symbol import SCALAR_FUNCTIONS
from hmlp.ops.tables import interp
from hmlp.ops.vectors import Vector, as_array, as_vector, common_length, element_of, elementwise, fold

_REDUCING = {np.add: np.sum, np.multiply: np.prod, np.minimum: np.min, np.maximum: np.max}
_TAKE_AN_AXIS = (np.sum, np.prod, np.mean, np.var, np.std, np.min, np.amin, np.max, np.amax, np.any, np.all)
_WHAT_WORKS = "vectors take arithmetic, ufuncs, np.where, sum, min, max, @ and norm"


def on_vectors(r: Recorder, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """A call of a ufunc, one of its methods or one of NumPy's functions, with an array among its arguments."""
    if not _varies([*args, *options.values()]):
        r.refuse("it computes with the whole of a captured array")  # NumPy will, once the array is not sealed.
    owner, name = getattr(function, "__self__", None), function.__name__
    if name == "reduce" and owner in _REDUCING:
        function = _REDUCING[owner]
    if isinstance(function, np.ufunc) and options.keys() == {"out"} and type(options["out"][0]) is Vector:
        return _in_place(options["out"][0], on_vectors(r, function, args, {}))
    if function in _FUNCTIONS:
        return _whole(r, function, args, dict(options))
    if isinstance(function, np.ufunc) and not function.signature and not options:
        return elementwise(r, function, args)
    if function is np.nan_to_num and not options.get("copy", args[1] if len(args) > 1 else True):
        r.refuse("it calls nan_to_num in place; leave out copy=False")
    if function in SCALAR_FUNCTIONS:
        _check_arguments(r, function, SCALAR_FUNCTIONS[function], args, options)
        count = len(args)
        call = lambda *given: function(*given[:count], **dict(zip(options, given[count:], strict=True)))
        return elementwise(r, call, [*args, *options.values()])
    if isinstance(function, np.ufunc):
        r.refuse(f"it calls {name} with options, or changes an array in place; write d = d + e, not d += e")
    r.refuse(f"{name} has no form for vectors; {_WHAT_WORKS}")


def _whole(r: Recorder, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """One of `_FUNCTIONS`, less the options that say nothing about an array of one axis."""
    if function in _TAKE_AN_AXIS and len(args) == 2:
        args, options["axis"] = args[:1], args[1]
    if options.get("axis") in (None, 0, -1):
        options.pop("axis", None)
    keeps_axis = options.pop("keepdims", False)
    _check_arguments(r, function, _FUNCTIONS[function], args, options)
    result = _FUNCTIONS[function](r, *args, **options)
    return _vector(r, result) if keeps_axis else result


def _check_arguments(r: Recorder, function: Any, ours: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
    try:
        inspect.signature(ours).bind(r, *args, **options)
    except TypeError as error:
        r.refuse(f"{function.__name__} has no form for vectors with these arguments ({error}); {_WHAT_WORKS}")


def _varies(x: Any) -> bool:
    """Whether `x` is known only at run time."""
    if type(x) in (list, tuple):
        return any(map(_varies, x))
    return isinstance(x, Value) or type(x) is Vector or (isinstance(x, Selection) and x.is_indexed)


def _in_place(target: Vector, result: Vector) -> Vector:
    if not np.can_cast(NOMINAL[result.element._kind], NOMINAL[target.element._kind], "same_kind"):
        raise TypeError(f"a {result.element._kind} result cannot be put into a {target.element._kind} vector in place")
    common_length([target, result], "it changes one in place, with", broadcasts=False)
    target.change(_cast(result, target.element._kind).element)
    return target


def _vector(r: Recorder, x: Any) -> Vector:
    found = as_vector(r, x)
    return found if type(found) is Vector else vectors.of_scalars(r, [found])


def _cast(vector: Vector, dtype: Any) -> Vector:
    r, kind = vector._recorder, kinds.of_dtype(dtype, "the dtype of a reduction")
    return Vector(r.symbol(r.force(vector.element, kind), kind), len(vector))


def _result_dtype(function: Callable[..., Any], vector: Vector) -> np.dtype:
    return function(np.ones(1, NOMINAL[vector.element._kind])).dtype


def _sum(r: Recorder, x: Any, *, dtype: Any = None) -> Any:
    x = _vector(r, x)
    return _total(_cast(x, dtype or _result_dtype(np.sum, x)))


def _total(x: Vector, over: int | None = None) -> Any:
    r, kind = x._recorder, x.element._kind
    if len(x) > LONGEST_FLOAT32_SUM and COMPUTED[kind] in (np.float32, np.complex64):
        wide = fold(_cast(x, np.promote_types(COMPUTED[kind], np.float64)), "add", 0, over)
        return r.symbol(r.force(wide, kind), kind)
    return fold(x, "bitwise_or" if kind == "bool_" else "add", 0, over)


def _prod(r: Recorder, x: Any) -> Any:
    x = _vector(r, x)
    return fold(_cast(x, _result_dtype(np.prod, x)), "multiply", 1)


def _mean(r: Recorder, x: Any) -> Any:
    x = _vector(r, x)
    return _total(_cast(x, _result_dtype(np.mean, x))) / len(x)


def _var(r: Recorder, x: Any, *, ddof: int = 0) -> Any:
    x = _vector(r, x)
    return _total(_squares(x - _mean(r, x))) / max(len(x) - ddof, 0)


def _extreme(r: Recorder, x: Any, *, ufunc: str) -> Any:
    x, is_least = _vector(r, x), "min" in ufunc
    if not len(x):
        raise ValueError("a vector of length 0 has no least or greatest element")
    kind = x.element._kind
    if COMPUTED[kind].kind == "c":
        r.refuse("it orders complex numbers; take .real or abs first")
    if kind == "bool_":
        return _all(r, x) if is_least else _any(r, x)
    return fold(x, ufunc, RANGE.get(kind, (-math.inf, math.inf))[is_least])


def _any(r: Recorder, x: Any) -> Any:
    return fold(_cast(_vector(r, x), bool), "bitwise_or", 0)


def _all(r: Recorder, x: Any) -> Any:
    return fold(_cast(_vector(r, x), bool), "bitwise_and", 1)


def _squares(x: Vector) -> Vector:
    return x.real * x.real + x.imag * x.imag if COMPUTED[x.element._kind].kind == "c" else x * x


def _norm(r: Recorder, x: Any, ord: Any = None) -> Any:
    x = _vector(r, x)
    x = _cast(x, np.float64) if x.element._kind in RANGE else x
    if isinstance(ord, Value | str):
        r.refuse("it takes a norm whose order is not a constant number")
    if ord is None or ord == 2:
        return np.sqrt(_total(_squares(x)))
    if ord in (math.inf, -math.inf):
        return fold(abs(x), "maximum", 0) if ord > 0 else np.min(abs(x))
    ord = ord if isinstance(ord, int) else float(ord)  # As a Python number, it does not widen float32.
    return _total(_cast(x != 0, NOMINAL[abs(x).element._kind])) if ord == 0 else _total(abs(x) ** ord) ** (1 / ord)


def _matmul(r: Recorder, x: Any, y: Any) -> Any:
    x, y = as_array(r, x), as_array(r, y)
    ranks = [getattr(each, "ndim", 0) for each in (x, y)]
    if ranks == [1, 1]:
        common_length([x, y], "it multiplies", broadcasts=False)
        return _total(_vector(r, x) * _vector(r, y))
    if sorted(ranks) != [1, 2]:
        r.refuse(
            f"it multiplies arrays of {ranks[0]} and {ranks[1]} axes; @ takes two vectors, or a matrix and a vector"
        )
    matrix, vector, axis = (x, _vector(r, y), 1) if ranks[0] == 2 else (y, _vector(r, x), 0)
    if matrix.shape[axis] != len(vector):
        raise ValueError(f"it multiplies a matrix of shape {matrix.shape} and a vector of length {len(vector)}")
    length, inner = matrix.shape[1 - axis], vectors.inner_index(vector)
    place = (vectors.index(r, length), inner) if axis else (inner, vectors.index(r, length))
    return Vector(_total(Vector(element_of(r, matrix, *place) * vector.at(inner), len(vector)), inner), length)


def _dot(r: Recorder, x: Any, y: Any) -> Any:
    return np.multiply(x, y) if operand(x) is not None or operand(y) is not None else _matmul(r, x, y)


def _inner(r: Recorder, x: Any, y: Any, *, conjugate: bool) -> Any:
    x, y = as_vector(r, x), as_vector(r, y)
    return _dot(r, x.conjugate() if conjugate else x, y)


def _cross(r: Recorder, x: Any, y: Any) -> Any:
    x, y = _vector(r, x), _vector(r, y)
    if (len(x), len(y)) != (3, 3):
        raise ValueError(f"np.cross takes two vectors of length 3, not {len(x)} and {len(y)}")
    return vectors.of_scalars(r, [x[n - 2] * y[n - 1] - x[n - 1] * y[n - 2] for n in range(3)])


def _filled(r: Recorder, x: Any, value: Any, dtype: Any = None) -> Vector:
    x = _vector(r, x)
    return Vector(vectors.of_scalars(r, [value], dtype or x.element._kind).element, len(x))


def _copy(r: Recorder, x: Any, dtype: Any = None) -> Vector:
    x = _vector(r, x)
    return Vector(x.element if dtype is None else x.element.astype(dtype), len(x))


def _part(r: Recorder, x: Any, *, which: str) -> Vector:
    x = _vector(r, x)
    x.is_own = False  # The part is a view of it.
    return Vector(elementwise(r, getattr(np, which), [x]).element, len(x), is_own=False)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: _sum,
    np.prod: _prod,
    np.mean: _mean,
    np.var: _var,
    np.std: lambda r, x, *, ddof=0: np.sqrt(_var(r, x, ddof=ddof)),
    **dict.fromkeys((np.min, np.amin), functools.partial(_extreme, ufunc="minimum")),
    **dict.fromkeys((np.max, np.amax), functools.partial(_extreme, ufunc="maximum")),
    np.any: _any,
    np.all: _all,
    np.count_nonzero: lambda r, x: _sum(r, _vector(r, x) != 0),
    **dict.fromkeys((np.linalg.norm, np.linalg.vector_norm), _norm),
    np.matmul: _matmul,
    np.dot: _dot,
    np.inner: functools.partial(_inner, conjugate=False),
    **dict.fromkeys((np.vdot, np.vecdot), functools.partial(_inner, conjugate=True)),
    **dict.fromkeys((np.cross, np.linalg.cross), _cross),
    **dict.fromkeys((np.concatenate, np.hstack), lambda r, pieces: vectors.joined(r, [_vector(r, x) for x in pieces])),
    np.interp: interp,
    np.stack: lambda r, members, *, dtype=None: vectors.of_scalars(r, members, dtype),
    np.zeros_like: lambda r, x, dtype=None: _filled(r, x, 0, dtype),
    np.ones_like: lambda r, x, dtype=None: _filled(r, x, 1, dtype),
    np.full_like: _filled,
    np.copy: lambda r, x: _copy(r, x),
    np.astype: _copy,
    np.real: functools.partial(_part, which="real"),
    np.imag: functools.partial(_part, which="imag"),
    np.ndim: lambda r, x: x.ndim,
    np.shape: lambda r, x: x.shape,
    np.size: lambda r, x: x.size,
    np.iscomplexobj: lambda r, x: x.dtype.kind == "c",
}


def builtin_reduction(function: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Python's sum, any, all, min or max, which takes a vector as a whole rather than element by element."""

    def standin(*args: Any, **options: Any) -> Any:
        if len(args) != 1 or options or not isinstance(args[0], Whole) or not _varies(args[0]) or args[0].ndim != 1:
            return fallback(*args, **options)
        r, x = args[0]._recorder, _vector(args[0]._recorder, args[0])
        if function is builtins.sum:
            return _total(x + 0) if len(x) else 0
        if function in (any, all):
            return (_any if function is any else _all)(r, x).item()
        if x.element._kind in RANGE:
            return (np.min if function is min else np.max)(x)
        passing_over_nan = _extreme(r, x, ufunc=f"f{function.__name__}")
        return np.where(np.isnan(x[0]), x[0], passing_over_nan)  # Nothing beats a NaN that comes first.

    return standin


def undispatched(r: Recorder, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """A call in which NumPy would look for concrete numbers, as `np.array(x)` and `np.sum([a, b])`. Else None."""
    makes_array = function is np.array or function is np.asarray
    if not makes_array and not any(function is each for each in _FUNCTIONS):
        return None
    args = original(tuple(args))
    if not args or isinstance(args[0], Value) or not _varies(args[0]):
        return None
    if not makes_array:
        return on_vectors(r, function, args, options)
    _check_arguments(r, function, _copy, args, options)
    given, dtype = args[0], args[1] if len(args) > 1 else options.get("dtype")
    if type(given) in (list, tuple):
        return vectors.of_scalars(r, given, dtype)
    is_same = function is np.asarray and (dtype is None or np.dtype(dtype) == given.dtype)
    return given if is_same else _copy(r, given, dtype)
