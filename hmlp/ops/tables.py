"""Finds a value's place in a sorted table, and interpolates there, with the graph's ordinary operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hmlp.gate.device import adopt
from hmlp.ops import kinds
from hmlp.ops.captured import Selection
from hmlp.ops.kinds import COMPUTED, INT64
from hmlp.ops.recorder import Recorder, Value, kind_of, operand
from hmlp.ops.vectors import Vector, as_array, as_vector, element_of, elementwise

_SHORT = 16  # Comparing with this many entries costs less than a search, each step of which is a gather.


def count_at_most(r: Recorder, table: np.ndarray, x: Any) -> Any:
    """How many entries of a rising table are at most the symbol x, as an int64. For NaN, none are."""
    size, x = len(table), x.astype(kinds.strong(x._kind))  # A Python float is not rounded to the table's dtype.
    count = r.symbol(r.const(0, INT64), "int64")
    if size and (spacing := _spacing(table)):  # Only the nearest entry can lie on either side of x.
        first, step = spacing
        nearest = np.fmin(np.fmax(np.rint((x.astype(np.float64) - first) * (1 / step)), 0), size - 1)
        return nearest.astype(np.int64) + (_reader(r, table)(nearest) <= x)
    if size <= _SHORT:
        return sum((element_of(r, table, r.const(at, INT64)) <= x for at in range(size)), count)
    for bit in reversed(range(size.bit_length())):
        probe = np.minimum(count + (1 << bit), size)
        count = np.where(element_of(r, table, (probe - 1)._node) <= x, probe, count)
    return count


def _spacing(table: np.ndarray) -> tuple[np.float64, np.float64] | None:
    """The first entry and the step, if each entry is within a quarter of a step of its place on an even grid."""
    first = np.float64(table[0])
    step = (np.float64(table[-1]) - first) / max(len(table) - 1, 1)
    is_resolved = abs(first) * 2.0**-40 < step < np.inf and 1 / step < np.inf
    return (first, step) if is_resolved and abs(table - _grid(len(table), first, step)).max() < step / 4 else None


def _grid(size: int, first: np.float64, step: np.float64) -> np.ndarray:
    """As `numpy.linspace` computes it, but for its last entry."""
    return np.arange(size) * step + first


def _reader(r: Recorder, table: np.ndarray) -> Callable[[Any], Any]:
    """Gives the entry at a whole-numbered symbol that is in range. An even table's is computed, not gathered."""
    size, spacing = len(table), _spacing(table)
    if spacing and np.array_equal(table[:-1], _grid(size - 1, *spacing)) and max(-spacing[0], table[-1]) < 2.0**53:
        first, step = spacing
        return lambda at: np.where(at == size - 1, np.float64(table[-1]), at * step + first)
    return lambda at: element_of(r, table, r.force(at, "int64"))


def interp(r: Recorder, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """`np.interp`. The knots `xp` are read now, while the values `fp` may be any vector."""
    knots, fp = _knots(r, xp), as_array(r, fp)
    if getattr(fp, "shape", ()) != knots.shape:
        raise ValueError(f"np.interp needs an fp of xp's shape, {knots.shape}, not {getattr(fp, 'shape', ())}")
    values = as_vector(r, fp)
    if period is not None:
        if isinstance(period, Value):
            r.refuse("it calls np.interp with a period that is not a constant")
        period, left, right = abs(float(period)), None, None
        if not 0 < period < math.inf:
            raise ValueError(f"np.interp needs a finite period other than 0, not {period}")
        knots, values = _wrapped(r, knots, values, period)
    if not (is_rising := np.append(knots[:1] == knots[:1], knots[1:] >= knots[:-1])).all():
        at = is_rising.argmin()
        r.refuse(f"np.interp needs an xp that rises, but xp[{at}] is {knots[at]}; sort xp, and fp with it")
    ends = [values[at] if given is None else operand(given) for at, given in ((0, left), (-1, right))]
    if any(end is None or COMPUTED[kind_of(end)].kind == "c" != values.dtype.kind for end in ends):
        raise TypeError("np.interp needs numbers for left and right, and real ones unless fp is complex")

    def at_scalar(x: Any) -> Any:
        if COMPUTED[kind_of(x)].kind == "c":
            raise TypeError("np.interp needs a real x, not a complex one")
        x = _widened(r, x)
        return _interpolated(r, x if period is None else x % period, knots, values, *ends)

    return elementwise(r, at_scalar, [x]) if operand(x) is None else at_scalar(operand(x))


def _knots(r: Recorder, xp: Any) -> np.ndarray:
    xp = as_array(r, xp)
    if type(xp) is Selection and not xp.is_indexed:  # It is on a device.
        xp = adopt(xp._array, "xp")[tuple([slice(None) if at is None else at for at in xp._index])].get()
    if isinstance(xp, Selection | Value) or type(xp) is Vector:
        # A sealed array is refused too, so a trace that depends on the knots is never reused.
        r.refuse("it calls np.interp with an xp that is not one captured table")
    xp = np.asarray(xp)
    if xp.ndim != 1 or not xp.size or xp.dtype.kind not in "biuf":
        raise ValueError(f"np.interp needs a 1-D xp of one or more real numbers, not {xp.dtype} of shape {xp.shape}")
    return xp.astype(np.float64, copy=False)


def _wrapped(r: Recorder, knots: np.ndarray, values: Vector, period: float) -> tuple[np.ndarray, Vector]:
    """The table over one period, in order, with one more entry at each end."""
    if not np.isfinite(knots).all():
        raise ValueError("np.interp with a period needs a finite xp")
    order = np.argsort(knots % period)
    order = np.concatenate([order[-1:], order, order[:1]])
    knots = knots[order] % period
    knots[[0, -1]] += -period, period
    return knots, Vector(values.at(as_vector(r, order).element.astype(np.int64)._node), len(order))


def _widened(r: Recorder, x: Any) -> Any:
    return r.symbol(r.force(x, "float64"), "float64")


def _interpolated(r: Recorder, x: Any, knots: np.ndarray, values: Vector, left: Any, right: Any) -> Any:
    last, knot = len(knots) - 1, _reader(r, knots)
    below = np.maximum(count_at_most(r, knots, x) - 1, 0)
    above = np.minimum(below + 1, last)
    x0, x1, is_complex = knot(below), knot(above), COMPUTED[values.element._kind].kind == "c"

    def part(which: str, at_nan: Any) -> int:
        ys = values.at(below._node), values.at(above._node), left, right
        y0, y1, before, after = (_widened(r, getattr(y, which)) for y in ys)
        slope = (y1 - y0) * (1 / (x1 - x0)) if is_complex else (y1 - y0) / (x1 - x0)  # As NumPy rounds each.
        # Where an infinity makes the line NaN from one end, NumPy tries the other end, and then a level line.
        y, from_above = slope * (x - x0) + y0, slope * (x - x1) + y1
        y = np.where(np.isnan(y), np.where(np.isnan(from_above) & (y0 == y1), y0, from_above), y)
        y = np.where(np.isnan(x), at_nan, np.where(x == x0, y0, y)) if last else y0
        return np.where(x < knots[0], before, np.where(x > knots[-1], after, y))._node

    real = part("real", x)
    return r.symbol(r.complex(real, part("imag", 0)), "complex128") if is_complex else r.symbol(real, "float64")
