"""The interval of an element of a captured array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hmlp.ops.bounds.interval import Interval, extremes, on_host
from hmlp.ops.bounds.rules import bounded
from hmlp.ops.bounds.terms import Term, Writer, is_false, no, where
from hmlp.ops.kinds import BOOL

_MOST_SCANNED = 1 << 22  # Elements. An array with one for each pair would take as long to scan as the problem.


def range_of_load(array: Any, dtype: np.dtype, guard: Interval, indices: Sequence[Interval]) -> Interval:
    """On the host: the range of the elements that the indices can reach."""
    if isinstance(array, np.ndarray) and dtype.kind != "c" and guard.low:
        part = np.asarray(array[tuple([slice(max(at.low, 0), max(at.high + 1, 0)) for at in indices])])
        if 0 < part.size <= _MOST_SCANNED:
            low, high = part.min(), part.max()
            if low == low:
                return Interval(dtype, on_host(low, dtype), on_host(high, dtype), False)
            low, high = np.fmin.reduce(part, None, initial=np.inf), np.fmax.reduce(part, None, initial=-np.inf)
            return Interval(dtype, on_host(low, dtype), on_host(high, dtype), True)
    return Interval(dtype, *extremes(dtype))


def load_in_box(writer: Writer, slot: int, whole: Interval, guard: Interval, indices: Sequence[Interval]) -> Interval:
    """The element itself where each index has one value in the box, and elsewhere the whole problem's range."""
    is_known, shape = guard.low, getattr(writer.values[slot], "shape", None)
    if is_false(is_known) or shape is None or whole.dtype.kind == "c" or any(at.is_vague for at in indices):
        return bounded(writer, whole, None)
    for at, length in zip(indices, shape, strict=True):
        is_known = is_known & at.surely_one_value() & no(at.may_be_below(0) | at.may_be_at_least(length))
    nodes = writer.lift(is_known, BOOL), *[at.low.node for at in indices]
    value: Term = writer.write("load", whole.dtype, nodes, slot)
    if whole.dtype == BOOL:
        return bounded(writer, whole, (is_known & value, no(is_known) | value, False))
    nan = no(is_known) | writer.write("isnan", BOOL, (value.node,)) if whole.nan else False
    return bounded(writer, whole, (where(is_known, value, whole.low), where(is_known, value, whole.high), nan))
