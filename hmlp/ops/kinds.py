"""NumPy 2's scalar typing.

A kind is a NumPy scalar type's name ("float32", "bool_") or, for Python's own weakly typed numbers,
"bool", "int", "float" or "complex".
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.bfloat16 import is_bfloat16
from hmlp.gate.host import is_array, on_host
from hmlp.tape import class_of

Bounds = tuple[int, int]

BOOL, INT64, UINT64, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("?", "i8", "u8", "f4", "f8"))

_STRONG = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
WEAK: dict[str, type] = {"bool": bool, "int": int, "float": float, "complex": complex}
# What an array of such values holds, and what a graph computes them in.
NOMINAL: dict[str, np.dtype] = {kind: np.dtype(kind) for kind in [*_STRONG.split(), *WEAK]}
COMPUTED = NOMINAL | {"float16": FLOAT32}
RANGE: dict[str, Bounds] = {
    kind: (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for kind, dtype in NOMINAL.items()
    if dtype.kind in "biu"
}
OF_CLASS: dict[type, str] = (
    {np.dtype(code).type: kind for kind in _STRONG.split() for code in "qQiI" if np.dtype(code) == NOMINAL[kind]}
    | {NOMINAL[kind].type: kind for kind in _STRONG.split()}
    | {cls: kind for kind, cls in WEAK.items()}
)


class Type(NamedTuple):
    kind: str
    bounds: Bounds | None = None  # Of a Python int.


class Form(NamedTuple):
    """The type of one argument or result of an op: a scalar, or a tuple of scalars."""

    types: tuple[Type, ...]
    is_tuple: bool = False

    def __str__(self) -> str:
        return f"a tuple of {len(self.types)}" if self.is_tuple else "a scalar"

    def matches(self, other: Form) -> bool:
        return self.is_tuple == other.is_tuple and len(self.types) == len(other.types)

    def strong(self) -> Form:
        return Form(tuple([Type(strong(member.kind)) for member in self.types]), self.is_tuple)


def form(kinds: Iterable[str], is_tuple: bool = False) -> Form:
    return Form(tuple(map(Type, kinds)), is_tuple)


def strong(kind: str) -> str:
    return OF_CLASS[NOMINAL[kind].type]


def of_dtype(dtype: Any, name: str) -> str:
    try:
        return OF_CLASS[np.dtype(dtype).type]
    except (KeyError, TypeError, ValueError):
        raise TypeError(
            f"{name} must be bool, an integer type, float16, float32, float64, complex64 or complex128, not {dtype!r}"
        ) from None


def number(value: Any) -> Any:
    """The value as an instance of a class in `OF_CLASS`, or None if it is no such number."""
    if class_of(value) in OF_CLASS:
        return value
    if isinstance(value, np.ndarray | np.generic) and not is_bfloat16(value):
        plain = value.ndim == 0 and value.dtype.type in OF_CLASS and not np.ma.is_masked(value)
        return np.asarray(value)[()] if plain else None
    if is_array(value) and getattr(value, "shape", None) == ():  # As `tensor[0]` is.
        return on_host(value, "a number that an op captured")[()]
    return next((cls(value) for cls in WEAK.values() if isinstance(value, cls)), None)


def type_of(value: Any) -> Type:
    kind = OF_CLASS[class_of(value)]
    return Type(kind, (value, value) if kind == "int" else None)


def within(bounds: Bounds, kind: str) -> bool:
    low, high = RANGE[kind]
    return low <= bounds[0] and bounds[1] <= high


@functools.cache
def promote(x: str, y: str) -> str:
    """The kind of x + y, but that two Python bools stay bool."""
    if x in WEAK and y in WEAK:
        return max(x, y, key=list(WEAK).index)
    return OF_CLASS[np.result_type(*(WEAK[k]() if k in WEAK else NOMINAL[k] for k in (x, y))).type]


def join(types: Iterable[Type]) -> Type:
    """The type that holds a value of any of these: NumPy's, widened where a Python int would not fit."""
    distinct = set(types)
    if len(distinct) == 1:
        return distinct.pop()
    kinds = {member.kind for member in distinct}
    typed = [NOMINAL[kind] for kind in kinds if kind not in WEAK]
    first = [OF_CLASS[np.result_type(*typed).type]] if typed else []
    kind = functools.reduce(promote, first + [kind for kind in WEAK if kind in kinds])
    if kind not in RANGE or "int" not in kinds:
        return Type(kind)
    ends = [end for member in distinct if member.kind in WEAK for end in member.bounds or RANGE[member.kind]]
    bounds = min(ends), max(ends)
    if kind == "int":
        return Type(kind, bounds)
    if within(bounds, kind):
        return Type(kind)
    unsigned = RANGE[kind][0] == 0 and bounds[0] >= 0 and not within(bounds, "int64")
    return Type("uint64" if unsigned else promote(kind, "int64"))


@functools.cache
def resolve(ufunc: np.ufunc, kinds: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """The kinds that the ufunc converts these arguments to, and that of its first result."""
    typed = not all(kind in WEAK for kind in kinds)

    def loop(dtypes: dict[str, np.dtype]) -> list[str]:
        given = [WEAK[k] if typed and k in WEAK and k != "bool" else dtypes[k] for k in kinds]
        return [OF_CLASS[dtype.type] for dtype in ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))]

    try:
        found = loop(COMPUTED)
        if "float16" in kinds and found[ufunc.nin] == "float32" and loop(NOMINAL)[ufunc.nin] == "float16":
            found[ufunc.nin] = "float16"
    except (TypeError, KeyError):
        raise TypeError(f"NumPy has no {ufunc.__name__} for {' and '.join(kinds)}") from None
    return tuple(found[: ufunc.nin]), found[ufunc.nin]
