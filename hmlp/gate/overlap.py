"""Whether arrays share memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.tape import step

# Beyond this many candidates NumPy stops looking for a shared element and answers "may overlap".
_OVERLAP_EFFORT = 1000
_ELEMENTS_PER_PAIR = 32  # Testing two arrays for overlap takes as long as sorting this many addresses.


def may_overlap(x: Array, y: Array) -> bool:
    """False only if the arrays certainly have no byte in common."""
    if not isinstance(x, np.ndarray):
        return not isinstance(y, np.ndarray) and _bounds_meet(x, y)
    return isinstance(y, np.ndarray) and np.may_share_memory(x, y, _OVERLAP_EFFORT)  # type: ignore[arg-type]


@step
def _bounds_meet(x: Array, y: Array) -> bool:
    """CuPy's own test takes two views of another library's array for separate memory."""
    (x_low, x_high), (y_low, y_high) = _bounds(x), _bounds(y)
    return bool(x.size and y.size) and x_low < y_high and y_low < x_high


def coincide(x: Array, y: Array) -> bool:
    """Whether each element of one array lies exactly on that of the other."""
    if x is y:
        return True
    is_alike = (x.shape, x.strides, x.itemsize) == (y.shape, y.strides, y.itemsize)
    return is_alike and may_overlap(x, y) and _start_together(x, y)


@step
def _start_together(x: Array, y: Array) -> bool:
    return _origin(x) == _origin(y)


def detached(array: Array, outs: Iterable[Array]) -> Array:
    """`array`, or a copy if writing to `outs` might change it. Broadcast axes stay broadcast."""
    for out in outs:
        if may_overlap(array, out):
            copy = distinct(array, array.ndim).copy(order="K")
            return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)
    return array


def distinct(array: Array, axes: int) -> Array:
    """A view in which each of the first `axes` axes that is broadcast has length 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides[:axes]), ...)]


def _origin(array: Array) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


def _bounds(array: Array) -> tuple[int, int]:
    """The addresses of the array's first byte, and of the one past its last."""
    origin = _origin(array)
    spans = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    return origin + sum(min(0, s) for s in spans), origin + sum(max(0, s) for s in spans) + array.itemsize


def any_two_overlap(arrays: list[Array]) -> bool:
    """Tests the pairs whose bounds meet, until listing every element's address would be quicker."""
    if len(arrays) == 2 and not may_overlap(*arrays):
        return False
    reaching: list[tuple[int, Array]] = []
    pairs_left = sum(array.size for array in arrays) // _ELEMENTS_PER_PAIR + len(arrays)
    for (low, high), array in sorted(((_bounds(array), array) for array in arrays), key=lambda item: item[0]):
        reaching = [(end, other) for end, other in reaching if end > low]
        pairs_left -= len(reaching)
        if pairs_left < 0:
            return _any_elements_overlap(arrays)
        if any(type(other) is type(array) and np.shares_memory(array, other) for _, other in reaching):
            return True
        reaching.append((high, array))
    return False


def _any_elements_overlap(arrays: list[Array]) -> bool:
    starts = [
        np.ravel(_origin(array) + sum(map(np.multiply, np.indices(array.shape, sparse=True), array.strides)))
        for array in arrays
    ]
    ends = [start + array.itemsize for start, array in zip(starts, arrays, strict=True)]
    return bool((np.sort(np.concatenate(starts))[1:] < np.sort(np.concatenate(ends))[:-1]).any())


def overlaps_itself(array: Array) -> bool:
    if array.flags.c_contiguous or array.flags.f_contiguous or array.size == 0:
        return False
    extent = array.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return False
    # The axes interleave. If two elements collide, so do two that first differ in an axis where one is at 0.
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(slab[:1], slab[1:]) for slab in slabs)
