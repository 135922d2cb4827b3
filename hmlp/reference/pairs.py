"""The definition of `pairwise`: a loop that calls f on each pair of rows, and NumPy's reductions of what it gives."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hmlp.gate.arrays import as_array, native
from hmlp.gate.box import checked_box
from hmlp.gate.host import is_array
from hmlp.reference.leaving_out import Exists, listed_pairs, nearest_image, predicate
from hmlp.reference.loops import computed, fits
from hmlp.reference.meaning import keeping_float16, meaning
from hmlp.reference.reductions import check_reduction, reduced, reduced_over


class _Member(NamedTuple):
    """One member of a batch."""

    batch: int
    X: np.ndarray
    Y: np.ndarray


class _Call(NamedTuple):
    """The arguments other than the points."""

    f: Callable[..., Any]  # Takes x, y, i, j and batch.
    reduce: Any
    exists: Exists
    blocks: Any
    boxsize: Any

    def pairs(self, member: _Member) -> list[tuple[int, int]]:
        listed = listed_pairs(self.blocks, len(member.X), len(member.Y))
        return [(i, j) for i, j in listed if self.exists(i, j, member.batch)]


class _Column(NamedTuple):
    """The type of one member of f's result."""

    shape: tuple[int, ...]
    dtype: np.dtype


def pairwise_ref(
    f: Callable[..., Any],
    X: ArrayLike,
    Y: ArrayLike | None = None,
    reduce: Any = None,
    *,
    mask: Any = None,
    blocks: Any = None,
    boxsize: Any = None,
) -> Any:
    """Compute `pairwise` by its definition, one Python call for each pair: for checking small cases.

    It takes the same arguments, on the host only, and any callable. It knows the types of only those branches of f
    that some pair takes. Where there is no pair at all, it calls f once on rows of ones to see what it gives.

    Examples
    --------
    >>> from hmlp import pairwise_ref
    >>> pairwise_ref(lambda x, y: abs(x - y).sum(), [[0, 0], [1, 2]])
    array([[0, 3],
           [3, 0]])
    >>> pairwise_ref(lambda x, y: y - x, [[0, 0], [1, 2]], reduce="sum")
    array([[ 1,  2],
           [-1, -2]])
    """
    check_reduction(reduce)
    call, Y = _Call(_on_five_arguments(f), reduce, predicate(mask), blocks, boxsize), X if Y is None else Y
    if reduce is None and (mask is not None or blocks is not None):
        raise ValueError("mask and blocks need a reduce")
    if blocks is not None and any(
        _is_list(side) or as_array(side, name).ndim > 2 for side, name in ((X, "X"), (Y, "Y"))
    ):
        raise ValueError("blocks cannot be combined with a batch")
    with np.errstate(all="ignore"):
        if _is_list(X) or _is_list(Y):
            return _of_lists(call, X, Y)
        return _of_stacks(call, _points(X, "X"), _points(Y, "Y"))


def _on_five_arguments(f: Any) -> Callable[..., Any]:
    """f as a function that is offered x, y, i, j and batch, and passes on those that f requires."""
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}")
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # A builtin may have no signature.
        parameters = []
    count = sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    if count not in (0, 2, 4, 5):
        raise TypeError(f"f must take (x, y), (x, y, i, j) or (x, y, i, j, batch), but it requires {count} arguments")
    function = meaning(f)
    return lambda *arguments: function(*arguments[: count or 2])


def _is_list(X: Any) -> bool:
    return isinstance(X, list) and (not X or any(is_array(member) and np.ndim(member) > 1 for member in X))


def _points(X: Any, name: str, may_be_stack: bool = True) -> np.ndarray:
    X = as_array(X, name)
    if X.ndim < 2 or (X.ndim > 2 and not may_be_stack):
        raise ValueError(f"{name} must have a point in each row, but has shape {X.shape}")
    return X


def _of_stacks(call: _Call, X: np.ndarray, Y: np.ndarray) -> Any:
    try:
        axes = np.broadcast_shapes(X.shape[:-2], Y.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of X, {X.shape[:-2]}, and of Y, {Y.shape[:-2]}, do not match") from None
    X, Y = (np.broadcast_to(side, axes + side.shape[-2:]) for side in (X, Y))
    members = [_Member(batch, X[at], Y[at]) for batch, at in enumerate(np.ndindex(*axes))]
    # An empty stack has the shapes and dtypes that one member of ones would give it.
    if not members:
        call = call._replace(exists=predicate(None))
    results = _results(call, members or [_Member(0, *[np.ones(x.shape[-2:], x.dtype) for x in (X, Y)])])

    def stacked(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(map(stacked, zip(*parts, strict=True)))
        return np.stack(parts)[: len(members)].reshape(axes + parts[0].shape)

    return stacked(results)


def _of_lists(call: _Call, X: Any, Y: Any) -> list[Any]:
    counts = [len(side) for side in (X, Y) if _is_list(side)]
    if len(set(counts)) > 1:
        raise ValueError(f"X and Y are batches of {counts[0]} and {counts[1]} members, which do not match")

    def each(side: Any, name: str) -> list[np.ndarray]:
        if _is_list(side):
            return [_points(member, f"{name}[{at}]", may_be_stack=False) for at, member in enumerate(side)]
        if (side := _points(side, name)).shape[:-2] not in ((), (counts[0],)):
            raise ValueError(f"the batches do not match: a list has {counts[0]} members and {name} is {side.shape}")
        return [side] * counts[0] if side.ndim == 2 else list(side)

    alike: dict[Any, list[_Member]] = {}  # f gives one type for members of the same dtypes and widths.
    for batch, (x, y) in enumerate(zip(each(X, "X"), each(Y, "Y"), strict=True)):
        alike.setdefault((x.dtype.type, y.dtype.type, x.shape[1], y.shape[1]), []).append(_Member(batch, x, y))
    results: dict[int, Any] = {}
    for members in alike.values():
        results |= dict(zip([member.batch for member in members], _results(call, members), strict=True))
    return [results[batch] for batch in range(counts[0])]


def _results(call: _Call, members: list[_Member]) -> list[Any]:
    """Each member's result."""
    pairs = list(map(call.pairs, members))
    values = [_values(call, *each) for each in zip(members, pairs, strict=True)]
    seen = [value for each in values for value in each]
    first = next((each for each in zip(members, pairs, strict=True) if each[1]), None)
    if first is None:
        batch, X, Y = members[0]
        first = _Member(batch, np.ones((1, X.shape[1]), X.dtype), np.ones((1, Y.shape[1]), Y.dtype)), [(0, 0)]
        seen = _values(call, *first)
    if len({(isinstance(value, tuple), len(_as_tuple(value))) for value in seen}) > 1:
        raise TypeError("f must give the same kind of result for every pair: no tuple, or tuples of one length")
    columns = _columns(seen)
    stored = [column.dtype for column in columns]
    if np.dtype(np.float32) in stored and min(first[0].X.itemsize, first[0].Y.itemsize) <= 2:
        with keeping_float16():  # What NumPy's own typing makes float16 is stored as that.
            narrow = _columns(_values(call, *first, native))
        both = zip(stored, [column.dtype for column in narrow], strict=True)
        stored = [new if (old, new) == (np.float32, np.float16) else old for old, new in both]

    def result(member: _Member, pairs: list[tuple[int, int]], given: list[Any]) -> Any:
        arrays = [np.empty((len(pairs), *shape), computed(dtype)) for shape, dtype in columns]
        for place, value in enumerate(given):
            for array, part in zip(arrays, _as_tuple(value), strict=True):
                array[place] = part
        m, n, is_tuple = len(member.X), len(member.Y), isinstance(seen[0], tuple)
        if pairs != listed_pairs(None, m, n):
            return reduced_over(pairs, (m, n), call.reduce, arrays, stored, is_tuple)
        return reduced(call.reduce, [array.reshape(m, n, *array.shape[1:]) for array in arrays], stored, is_tuple)

    return list(map(result, members, pairs, values))


def _values(
    call: _Call, member: _Member, pairs: list[tuple[int, int]], dtype_for: Callable[..., np.dtype] = computed
) -> list[Any]:
    """What f gives for each of those pairs."""
    batch, X, Y = member
    box = checked_box(call.boxsize, (X.shape[1], Y.shape[1]), (X.dtype, Y.dtype))
    X, Y = (side.astype(dtype_for(side.dtype if box is None else box.dtype), order="C") for side in (X, Y))
    X.flags.writeable = Y.flags.writeable = False
    images = (Y[j] if box is None else nearest_image(X[i], Y[j], box.periods) for i, j in pairs)
    return [_plain(call.f(X[i], y, i, j, batch)) for (i, j), y in zip(pairs, images, strict=True)]


def _plain(value: Any) -> Any:
    """f's result in Python's numbers and in arrays of our own, since f may give one array again and again."""

    def plain(part: Any) -> Any:
        if type(part) in (bool, int, float, complex):
            return part
        array = np.array(part)
        if isinstance(part, tuple) or array.ndim > 1 or array.dtype.kind not in "biufc":
            raise TypeError(f"f must give a number, a vector or a flat tuple of them, but gave {part!r}")
        return array

    return tuple(map(plain, value)) if isinstance(value, tuple) else plain(value)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _columns(values: list[Any]) -> list[_Column]:
    """For each member of these results, the type that holds them all."""
    columns = []
    for parts in zip(*map(_as_tuple, values), strict=True):
        shapes = sorted({np.shape(part) for part in parts} - {()})
        if len(shapes) > 1:
            raise ValueError(f"f gives vectors of differing lengths, {shapes[0][0]} and {shapes[1][0]}")
        dtype = np.result_type(*{getattr(part, "dtype", type(part)): part for part in parts}.values())
        if not all(fits(part, dtype) for part in parts if type(part) is int):
            dtype = np.promote_types(dtype, np.int64)
        columns.append(_Column(shapes[0] if shapes else (), dtype))
    return columns
