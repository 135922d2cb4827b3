"""What the semirings share: the types of a call, and the fold that finds a winner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]


class Types(NamedTuple):
    """All that a semiring's recipe depends on."""

    a: np.dtype
    b: np.dtype
    arg: np.dtype | None = None  # Holds every p. None if no args are wanted.
    total: np.dtype | None = None  # In which to add up, if that is wider than the result.
    out: Any = None  # gkmm's `dtype`, if `out` has other dtypes than the result.


def winner_ops(
    beats: Function, term: Function, identity: Any, index: np.dtype, value: Function = lambda v: v
) -> dict[str, Any]:
    """gkmm's ops for a running (value, p), in which a term replaces the value that it `beats`."""
    # One comparison selects both members, so an index narrower than the value would cost shuffles.
    position = np.int64 if identity.itemsize == 8 else index.type
    return {
        "op1": lambda v, t: t if beats(t[0], v[0]) else v,
        "op2": lambda a, b, p: (term(a, b), np.int64(p).astype(position)),  # Unchecked: k is known to fit.
        "init_v": (identity, position(-1)),
        "opkernel": lambda v: (value(v[0]), np.int64(v[1])),
    }
