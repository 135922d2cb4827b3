"""The one packer: copies a block of either operand, at any strides, into slivers.

A block has a width (rows of A, columns of B) and a depth (k). A sliver is `lanes` of that width,
stored depth first, which is the order in which the micro-kernel reads it::

    target[sliver, p, lane] = source[min(sliver * lanes + lane, width - 1), p]

The padding repeats the last element, so a padded lane only ever computes what a real one does. No byte
outside the block is read, and up to 32 bytes after the last sliver are overwritten.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from hmlp.packing import raw
from hmlp.packing.compiled import entry_point, internal

_BAND = 8  # Source rows read side by side: few enough for the hardware prefetcher and for L1's ways.


@internal
def _move(target: int, source: int, size: int) -> None:
    """memcpy for short runs, as two moves that may overlap."""
    if size >= 32:
        done = 0
        while done < size - 32:
            raw.move32(target + done, source + done)
            raw.prefetch(target + done)  # Also stops LLVM from turning the loop into a call.
            done += 32
        raw.move32(target + size - 32, source + size - 32)
    elif size >= 16:
        raw.move16(target, source)
        raw.move16(target + size - 16, source + size - 16)
    elif size >= 8:
        raw.move8(target, source)
        raw.move8(target + size - 8, source + size - 8)
    elif size >= 4:
        raw.move4(target, source)
        raw.move4(target + size - 4, source + size - 4)
    elif size >= 2:
        raw.move2(target, source)
        raw.move2(target + size - 2, source + size - 2)
    else:
        raw.move1(target, source)


@internal
def _copy_slivers(target: int, source: int, along: int, slivers: int, depth: int, pitch: int) -> None:
    """Whole slivers of a block that is contiguous across its width."""
    for first in range(0, depth, _BAND):
        count = min(_BAND, depth - first)
        for sliver in range(slivers):
            to, origin = target + (sliver * depth + first) * pitch, source + first * along + sliver * pitch
            for _ in range(count):
                raw.prefetch(origin + _BAND * along)
                _move(to, origin, pitch)
                to += pitch
                origin += along


@internal
def _transpose_sliver(target: int, source: int, across: int, live: int, depth: int, lanes: int, size: int) -> None:
    """A sliver that is contiguous along its depth, which is a multiple of the square's side."""
    side, pitch = 32 // size, lanes * size
    # Backwards, so that what a partial square writes past its row is overwritten by the first square.
    for lane in range((lanes - 1) // side * side, -1, -side):
        first = min(lane, live - 1)
        to, origin, last = target + lane * size, source + first * across, live - 1 - first
        ahead = origin + lanes * across  # The same square of the next sliver.
        for p in range(0, depth * size, 32):
            if size == 4:
                raw.transpose4(to, pitch, origin + p, across, last)
            else:
                raw.transpose8(to, pitch, origin + p, across, last)
            if p & 32 == 0:
                for row in range(min(side, lanes - lane)):
                    raw.prefetch(ahead + row * across + p)
            to += side * pitch


def _pack(target: int, source: int, across: int, along: int, width: int, depth: int, lanes: int, size: int) -> None:
    """`across` and `along` are the source's byte strides over the width and over the depth."""
    pitch = lanes * size
    whole = width // lanes if across == size else 0
    _copy_slivers(target, source, along, whole, depth, pitch)
    squares = depth - depth % (32 // size) if along == size and (size == 4 or size == 8) and lanes > 1 else 0
    for first in range(whole * lanes, width, lanes):
        to, origin, live = target + first * depth * size, source + first * across, min(lanes, width - first)
        if lanes == 1 and along == size and depth > 0:
            _move(to, origin, depth * size)
            continue
        if squares:
            _transpose_sliver(to, origin, across, live, squares, lanes, size)
        for p in range(squares, depth):
            for lane in range(lanes):
                _move(to + p * pitch + lane * size, origin + min(lane, live - 1) * across + p * along, size)


@cache
def packer() -> Any:
    return entry_point(_pack)
