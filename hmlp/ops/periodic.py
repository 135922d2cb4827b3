"""Differences of coordinates in a periodic box."""

from __future__ import annotations

from hmlp.ops.builder import Builder


def wrapped(b: Builder, d: int, period: int, inverse: int) -> int:
    """d - period * rint(d * inverse), the difference d taken to the nearest image.

    `inverse` is 1 / period, rounded. Both are 0 for a coordinate that has no period.
    """
    turns = b.math("rint", b.math("multiply", d, inverse))
    return b.emit("fma", b.dtype(d), (b.math("negative", period), turns, d), "wrap")
