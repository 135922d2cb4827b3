"""What the engine is asked to do. Arguments are already checked: the engine trusts all of this.

With a of shape (..., m, k) and b of shape (..., n, k), for every batch member, i and j::

    v = start[i, j], or else algebra.fold.init
    for p in range(k):
        v = algebra.fold.step(v, a[i, p], b[j, p], p)
    the sink receives algebra.finish(v, i, j, batch)

Several problems in one run count as batch members 0, 1, 2... and share their ops and captured values.
Every array has the same leading batch axes (broadcast them first) and any strides. Nothing that is
written may overlap anything that is read, except that element (i, j) of a `Store` may be read as
element (i, j) of `start`, or by `finish` for that same (i, j).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hmlp.ops.graph import Algebra, Op

Array = Any  # A numpy.ndarray; for hmlp.cuda, a cupy.ndarray.


class Operand(NamedTuple):
    """One side of the product, as (..., width, depth): the width is m or n, and the depth is k.

    Arrays may have any byte order and alignment. float16 is read as float32.
    """

    arrays: tuple[Array, ...]  # Of one shape. More than one needs `prepare`.
    # Computes, once while packing, the element that the fold sees. It takes the arrays' elements as x0..,
    # the index along the width as i, and p and batch, and has one result.
    prepare: Op | None = None
    # The sole 2-D array as `engine.prepack` laid it out. Used for b, by `Nearest` and `Within`.
    packed: np.ndarray | None = None


class Store(NamedTuple):
    """out[i, j] = value, for each member of the value."""

    out: tuple[Array, ...]  # (..., m, n), of `algebra.dtypes` in either byte order.
    band: tuple[int, int] | None = None  # Compute and write only where band[0] <= j - i <= band[1].
    condensed: bool = False  # `out` is 1-D and holds the entries with j > i, row after row. Needs m = n.


class Reduce(NamedTuple):
    """out[i] = `algebra.reduce` over j of the values."""

    out: tuple[Array, ...]  # (..., m), of any dtype.
    start: tuple[Array, ...] | None = None  # (..., m), in place of `algebra.reduce.init`. CPU only.


class Weigh(NamedTuple):
    """out[i, r] = sum over j of value * weights[j, r], totalled in float64. No batch axes."""

    weights: Array  # (n, r), native, in the value's dtype: float32 or float64.
    out: Array  # (m, r), of any float dtype.


class Nearest(NamedTuple):
    """Each row's least float values, ordered by (value, j) with NaN last. No batch axes."""

    values: np.ndarray  # (m, count), of any float dtype. Every row must have `count` candidates.
    indices: np.ndarray  # (m, count), int64.
    skip: np.ndarray | None = None  # (m,), int64: the j that each row leaves out.


class Within(NamedTuple):
    """The entries whose float value is at most their row's limit. No batch axes."""

    limits: np.ndarray  # (m,), in the value's dtype.
    # The engine appends (rows, columns, float64 values) in pieces, in no particular order.
    found: list[tuple[np.ndarray, np.ndarray, np.ndarray]]
    skip: np.ndarray | None = None  # As for `Nearest`.


Sink = Store | Reduce | Weigh | Nearest | Within


class Shortcut(NamedTuple):
    """A cheaper step that gives the same result, from any v, while no operand element is hazardous.

    The packer tests the elements, so the choice is made block by block at no extra pass over memory.
    """

    step: Op  # With the inputs and results of `algebra.fold.step`.
    hazard: Op  # Takes an element of a or b, after `prepare`, as x0. Gives a bool.


class Problem(NamedTuple):
    algebra: Algebra
    a: Operand
    b: Operand
    sink: Sink
    start: tuple[Array, ...] | None = None  # (..., m, n), one for each member of v, and cast to its dtype.
    shortcut: Shortcut | None = None
