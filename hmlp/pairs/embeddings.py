"""Rewrites points so that a metric becomes a plain fold. A row's result never depends on the other rows."""

from __future__ import annotations

from collections.abc import Callable
from operator import mul

import numpy as np

from hmlp.gate.arrays import Array, native
from hmlp.gate.outputs import allocate, beside
from hmlp.ops.errors import warn
from hmlp.pairs.metric import Metric, algebra_of
from hmlp.pairs.points import central_point, pieces
from hmlp.pairs.wide import displacements, is_wide
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from hmlp.run import run

Embedding = Callable[[Array], Array]

_DOUBLE = np.dtype(np.float64)
_POLE = np.pi / 2 + 1e-6  # With room for the rounding of float32.
_SAFE_TOTALS = 1e-280, 1e280  # Between these, a float64 sum has lost nothing to overflow or underflow.


def directions(dtype: np.dtype, w: np.ndarray | None, *, centre: bool) -> Embedding:
    """Unit vectors. A point without a direction becomes NaN."""
    shares = None if w is None else w.astype(_DOUBLE) / (w.sum(dtype=_DOUBLE) or 1)
    anchor = 0 if w is None or not w.size else int(w.argmax())

    def with_total(rows: Array) -> tuple[Array, Array]:
        share = None if shares is None else beside(rows, shares)
        if centre:
            rows = rows - rows[:, anchor : anchor + 1]  # Exact for a point that is constant, or nearly so.
            rows -= (_row_sums(rows) / rows.shape[1]) if share is None else _row_sums(rows * share)
        if share is not None:
            rows = rows * np.sqrt(share)
        return rows, _row_sums(rows * rows)

    def embed(rows: Array) -> Array:
        rows, total = _in_range(rows, with_total)
        return rows / np.sqrt(total)

    def embed_any(points: Array) -> Array:
        if centre and is_wide(points):
            points = displacements(points, points[:, anchor : anchor + 1].astype(_DOUBLE))
        return _row_by_row(embed, dtype)(points)

    return embed_any


def distributions(dtype: np.dtype) -> Embedding:
    """Rows that sum to 1. One that has no such multiple without negative members becomes -1."""

    def embed(rows: Array) -> Array:
        rows, total = _in_range(rows, lambda rows: (rows, _row_sums(rows)))
        return np.where((total == 0) | (rows < 0).any(axis=1, keepdims=True), -1.0, rows / total)

    return _row_by_row(embed, dtype)


def with_cosine_of_latitude(dtype: np.dtype) -> Embedding:
    def embed(points: Array) -> Array:
        latitudes = points[:, 0].astype(_DOUBLE)
        beyond = latitudes[abs(latitudes) > _POLE]
        if beyond.size:
            warn(
                f"haversine takes points as (latitude, longitude), in that order and in radians, but got a latitude "
                f"of {float(beyond[0]):g}, beyond pi/2; convert degrees with numpy.radians, or swap the columns",
                UserWarning,
            )
        return _row_by_row(lambda rows: np.concatenate([rows, np.cos(rows[:, :1])], axis=1), dtype, extra=1)(points)

    return embed


def bits(points: Array) -> Array:
    """One bit for each coordinate, set where it is not 0, in 64-bit words."""
    words = -(-points.shape[1] // 64)
    result = allocate((len(points), words), np.uint64, like=points)
    for start, piece in pieces(points) if words else ():
        flags = np.zeros_like(piece, bool, "C", shape=(len(piece), 64 * words))
        flags[:, : piece.shape[1]] = piece != 0
        result[start : start + len(piece)] = np.packbits(flags).view(np.uint64).reshape(-1, words)
    return result


def long_words(points: Array) -> Array:
    """Bits that are already packed, in 64-bit words."""
    dtype = native(points.dtype)
    width = points.shape[1] + -points.shape[1] % (8 // dtype.itemsize)
    if width == points.shape[1] and points.size and points.flags.c_contiguous and points.dtype.isnative:
        return points.view(np.uint64)
    result = np.zeros_like(points, np.uint64, "C", shape=(len(points), width * dtype.itemsize // 8))
    if result.size:
        result.view(dtype)[:, : points.shape[1]] = points
    return result


def whitening(VI: np.ndarray, Y: Array) -> tuple[Embedding, np.ndarray | None]:
    """Float64 coordinates in which the quadratic form `VI` is a sum of squares, and its terms' signs if any."""
    # Brought to a unit diagonal, coordinates of very different scales keep their precision.
    scales = np.sqrt(abs(np.diag(VI)), dtype=_DOUBLE)
    scales[scales == 0] = 1
    form = VI / scales / scales[:, None]
    values, vectors = np.linalg.eigh((form + form.T) / 2)
    noise = len(VI) * np.finfo(_DOUBLE).eps * abs(values).max(initial=0)
    values[(-noise < values) & (values < 0)] = 0
    axes = (scales[:, None] * vectors * np.sqrt(abs(values))).T
    origin = central_point(Y, _DOUBLE)

    def embed(points: Array) -> Array:
        return inner_products(displacements(points, origin), beside(points, axes))

    return embed, np.sign(values) if (values < 0).any() else None


def inner_products(a: Array, b: Array) -> Array:
    """Of the rows of a with those of b, all in float64."""
    out = allocate((len(a), len(b)), _DOUBLE, like=a)
    run(Problem(algebra_of(Metric(mul), _DOUBLE, _DOUBLE), Operand((a,)), Operand((b,)), Store((out,))))
    return out


def _row_sums(rows: Array) -> Array:
    return rows.sum(axis=1, keepdims=True)


def _in_range(rows: Array, with_total: Callable[[Array], tuple[Array, Array]]) -> tuple[Array, Array]:
    """`with_total(rows)`, after scaling by a power of two each row whose total would be out of range."""
    result, total = with_total(rows)
    safe = (_SAFE_TOTALS[0] < total) & (total < _SAFE_TOTALS[1])
    if safe.all() or not rows.size:
        return result, total
    _, exponents = np.frexp(abs(rows).max(axis=1, keepdims=True))
    return with_total(np.ldexp(rows, np.where(safe, 0, -exponents)))


def _row_by_row(function: Callable[[Array], Array], dtype: np.dtype, extra: int = 0) -> Embedding:
    """Applies `function` to C-ordered float64 rows, so that sums along them do not depend on the layout."""

    def embed(points: Array) -> Array:
        result = allocate((len(points), points.shape[1] + extra), dtype, like=points)
        with np.errstate(all="ignore"):
            for start, piece in pieces(points):
                result[start : start + len(piece)] = function(piece.astype(_DOUBLE, order="C", copy=False))
        return result

    return embed
