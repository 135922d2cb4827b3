"""The one transposition in registers, for whichever IR writer supplies the shuffle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Vector = TypeVar("Vector")
Shuffle = Callable[[Vector, Sequence[int], Vector], Vector]  # The lanes that the order picks from both vectors.


def joined(pieces: Sequence[Vector], length: int, shuffle: Shuffle) -> Vector:
    """One vector from a power of two of them, each `length` long."""
    while len(pieces) > 1:
        length *= 2
        pieces = [shuffle(x, range(length), y) for x, y in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def transposed(lines: Sequence[Vector], length: int, shuffle: Shuffle) -> list[Vector]:
    """From lines of 16 bytes, which hold `length` elements each: for each n, the vector of their elements n.

    The lines are joined first, which a CPU does while it loads them. All later shuffles then stay within
    16 bytes, where they are cheap.
    """
    lanes, half = len(lines), length // 2
    vectors = [joined(lines[n::length], length, shuffle) for n in range(length)]
    interleavings = [
        [group + n + other for group in range(0, lanes, length) for n in picks for other in (0, lanes)]
        for picks in (range(half), range(half, length))
    ]
    for _ in range(length.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(x, order, y) for x, y in pairs for order in interleavings]
    return vectors
