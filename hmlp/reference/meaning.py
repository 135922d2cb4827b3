"""What an op means: what it means in Python, but for the differences that docs/ops.md lists.

Nothing that an op captures is copied or replaced. Only at the moment of a call is a function of `math`
exchanged for its ufunc, and an `njit` function for its source.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from hmlp.reference.calls import Redirect, with_redirected_calls

Function = Callable[..., Any]

_SAME_NAME = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh asin acos atan atan2 asinh
acosh atanh hypot fabs fmod copysign floor ceil trunc isnan isinf isfinite degrees radians gcd lcm ldexp nextafter
modf""".split()
_IN_SCIPY = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}
# Their functions expect Python's own `math`, as do those of the standard library.
_LIBRARIES = frozenset("hmlp numpy scipy numba llvmlite pandas sklearn torch jax cupy".split())
_STANDARD_LIBRARY = (os.path.dirname(functools.__file__), "<frozen ")
_KEEPS_FLOAT16 = ContextVar("keeps_float16", default=False)


def meaning(op: Function) -> Function:
    """The op as a function of NumPy scalars. Call it under ``np.errstate(all="ignore")``."""
    if op is operator.add or op is np.add:
        return functools.partial(_add, op)
    return _callee(op)


@contextmanager
def keeping_float16() -> Iterator[None]:
    """Inside the block a ufunc may give float16, which shows the type that NumPy would give a result."""
    token = _KEEPS_FLOAT16.set(True)
    try:
        yield
    finally:
        _KEEPS_FLOAT16.reset(token)


def _add(add: Function, x: Any, y: Any) -> Any:
    if not isinstance(x, tuple) and not isinstance(y, tuple):
        return add(x, y)
    if not isinstance(x, tuple) or not isinstance(y, tuple) or len(x) != len(y):
        raise TypeError("add needs two scalars, or two tuples of one length")
    return tuple(map(operator.add, x, y))


def _callee(function: Any) -> Any:
    """What runs where an op calls `function`."""
    cls = type(function)
    if id(function) in _EXCHANGED:
        return _EXCHANGED[id(function)]
    if cls is np.ufunc:
        return functools.partial(_without_float16, function)
    if cls is FunctionType:
        return function if _is_from_library(function) else _redirected(function)
    if cls is MethodType:
        return MethodType(_callee(function.__func__), function.__self__)
    if cls is functools.partial:
        return functools.partial(_callee(function.func), *function.args, **function.keywords)
    if cls.__module__.startswith("numba.") and hasattr(function, "__wrapped__"):
        return _callee(function.__wrapped__)
    call: Any = next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
    return _callee(call.__get__(function, cls)) if type(call) in (FunctionType, staticmethod) else function


def _is_from_library(function: FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in sys.stdlib_module_names:  # The user's own profile.py is no part of it.
        return function.__code__.co_filename.startswith(_STANDARD_LIBRARY)
    return package in _LIBRARIES


def _redirected(function: FunctionType) -> FunctionType:
    """A function with the very same globals, cells and defaults, whose calls go through `_callee`."""
    code = _redirected_code(function.__code__, function.__code__.co_filename)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.lru_cache(1024)
def _redirected_code(code: CodeType, filename: str) -> CodeType:
    """`filename` is part of the key, because code from two files can be equal."""
    return with_redirected_calls(code, _REDIRECT)


def _without_float16(ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
    result = ufunc(*args, **options)
    is_half = type(result[0] if isinstance(result, tuple) else result) is np.float16
    return ufunc(*args, dtype=np.float32) if is_half and not options and not _KEEPS_FLOAT16.get() else result


def _is_numpy(x: Any) -> bool:
    return isinstance(x, np.generic | np.ndarray) and x.ndim == 0


def _from_math(function: Function, on_numpy: Function) -> Function:
    """A function of `math` that is `on_numpy` for NumPy's scalars, and gives inf or NaN where Python raises."""

    def call(*args: Any, **options: Any) -> Any:
        if options or not all(_is_numpy(x) or isinstance(x, int | float | complex) for x in args):
            return function(*args, **options)
        if any(map(_is_numpy, args)):
            return on_numpy(*args)
        try:
            return function(*args)
        except (ValueError, OverflowError, ZeroDivisionError):
            return float(on_numpy(*map(np.float64, args)))

    return call


def _ufunc(name: str, *args: Any) -> Any:
    """The ufunc that matches the function of this name in `math`."""
    function = _EXCHANGED[id(getattr(math, name))]
    if name == "log" and len(args) == 2:
        return function(args[0]) / function(args[1])
    if name in ("hypot", "gcd", "lcm") and len(args) != 2:
        return functools.reduce(function, args, 1 if name == "lcm" else 0)
    if name in _IN_SCIPY:
        import scipy.special

        ufunc = getattr(scipy.special, _IN_SCIPY[name])
    else:
        ufunc = getattr(np, name)
    if len(args) != ufunc.nin:
        raise TypeError(f"math.{name} takes {ufunc.nin} arguments, not {len(args)}")
    if name == "pow" and all(isinstance(x, int) or np.result_type(x).kind in "biu" for x in args):
        args = tuple(map(np.float64, args))
    return _without_float16(ufunc, *args)


def _in_floats(function: Function) -> Function:
    """`function` of two numbers, which are first converted to the float type that a ufunc would choose."""

    def call(x: Any, y: Any) -> Any:
        cls = type(_without_float16(np.copysign, x, y))
        try:
            return cls(function(cls(x), cls(y)))
        except ValueError:
            return cls(math.nan)

    return call


def _dist(p: Any, q: Any) -> Any:
    difference = _from_math(lambda x, y: float(x) - float(y), _in_floats(operator.sub))
    return _callee(math.hypot)(*[difference(x, y) for x, y in zip(p, q, strict=True)])


def _calling_its_first(function: Function) -> Function:
    return lambda first, *args, **options: function(_callee(first), *args, **options)


_REDIRECT = Redirect(_callee)
_EXCHANGED: dict[int, Function] = {
    id(getattr(math, name)): _from_math(getattr(math, name), functools.partial(_ufunc, name))
    for name in [*_SAME_NAME, *_IN_SCIPY, "pow"]
}
_EXCHANGED[id(math.remainder)] = _from_math(math.remainder, _in_floats(math.remainder))
_EXCHANGED[id(math.dist)] = _dist
_EXCHANGED |= {id(f): _calling_its_first(f) for f in (map, functools.reduce, itertools.starmap, operator.call)}
