"""The one packer: copies a block of either operand, at any strides, into slivers.

A block has a width (rows of A, columns of B) and a depth (k). A sliver is `lanes` of that width,
stored depth first, which is the order in which the micro-kernel reads it::

    target[sliver, p, lane] = source[picks[min(sliver * lanes + lane, width - 1)], p]

Without a table of `picks`, picks[n] is n. The padding repeats the last element, so a padded lane only
ever computes what a real one does. No byte outside the block is read, and up to 32 bytes after the last sliver
are overwritten.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from hmlp.jit import raw
from hmlp.jit.compiled import entry_point, internal
from hmlp.microkernels.frame import OVERRUN
from hmlp.tape import step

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
def _copy_last_sliver(target: int, source: int, along: int, length: int, depth: int, pitch: int, size: int) -> None:
    """The same for a sliver that has only `length` bytes for each p. Its padding may run into the next p."""
    for _ in range(depth):
        _move(target, source, length)
        for padding in range(target + length, target + pitch, 32):
            if size == 4:
                raw.repeat4(padding, source + length - 4)
            else:
                raw.repeat8(padding, source + length - 8)
        target += pitch
        source += along


@internal
def _line(block: Any, n: int) -> int:
    """The address of the block's line n, which runs along the depth."""
    source, across, width, picks = block
    n = min(n, width - 1)
    return source + across * (raw.words(picks)[n] if picks else n)


@internal
def _side(size: int) -> int:
    """Of the squares in which elements of that size are transposed."""
    return 4 if size == 8 else 8


@internal
def _transpose_sliver(target: int, block: Any, first: int, depth: int, lanes: int, size: int) -> None:
    """The sliver from line `first`. It is contiguous along its depth, which is a multiple of the square's side."""
    _, across, _, picks = block
    side, pitch = _side(size), lanes * size
    # Backwards, so that what a partial square writes past its row is overwritten by the first square.
    for lane in range((lanes - 1) // side * side, -1, -side):
        n, to = first + lane, target + lane * size
        low = (_line(block, n), _line(block, n + 1), _line(block, n + 2), _line(block, n + 3))
        high = (_line(block, n + 4), _line(block, n + 5), _line(block, n + 6), _line(block, n + 7))
        # The same square of the next sliver. Picked lines are taken to lie as these do.
        ahead, gap = (_line(block, n + lanes), low[1] - low[0]) if picks else (low[0] + lanes * across, across)
        for p in range(0, depth * size, side * size):
            if size == 4:
                raw.transpose4(to, pitch, low + high, p)
            elif size == 8:
                raw.transpose8(to, pitch, low, p)
            elif size == 2:
                raw.transpose2(to, pitch, low + high, p)
            else:
                raw.transpose1(to, pitch, low + high, p)
            if p & 63 == 0:
                for line in range(min(side, lanes - lane)):
                    raw.prefetch(ahead + line * gap + p)
            to += side * pitch


def _pack(
    target: int, source: int, across: int, along: int, width: int, depth: int, lanes: int, size: int, picks: int
) -> None:
    """`across` and `along` are the source's byte strides over the width and over the depth. `picks` may be 0."""
    block, pitch = (source, across, width, picks), lanes * size
    whole = width // lanes if across == size and not picks else 0
    _copy_slivers(target, source, along, whole, depth, pitch)
    squares = depth - depth % _side(size) if along == size and size <= 8 and lanes > 1 else 0
    for first in range(whole * lanes, width, lanes):
        to = target + first * depth * size
        if lanes == 1 and along == size and depth > 0:
            _move(to, _line(block, first), depth * size)
            continue
        if across == size and not picks and (size == 4 or size == 8):
            _copy_last_sliver(to, source + first * size, along, (width - first) * size, depth, pitch, size)
            continue
        if squares:
            _transpose_sliver(to, block, first, squares, lanes, size)
        for p in range(squares, depth):
            if p and not along:  # Each line repeats one element.
                _move(to + p * pitch, to, pitch)
                continue
            for lane in range(lanes):
                _move(to + p * pitch + lane * size, _line(block, first + lane) + p * along, size)


@cache
def packer() -> Any:
    return entry_point(_pack)


@step
def prepack(array: np.ndarray, lanes: int) -> np.ndarray:
    """The rows of a 2-D array of native numbers as (slivers, depth, lanes)."""
    assert array.dtype.isnative and array.dtype.char != "e", array.dtype
    (width, depth), size = array.shape, array.itemsize
    padded = width + -width % lanes
    memory = np.empty(padded * depth * size + OVERRUN + 64, np.uint8)
    packed = memory[-memory.ctypes.data % 64 :][: padded * depth * size].view(array.dtype)
    step = lanes * max(1, (1 << 24) // (lanes * max(depth, 1)))  # At a time, so that Ctrl-C is seen.
    for first in range(0, width, step):
        target, source = packed.ctypes.data + first * depth * size, array[first:].ctypes.data
        packer().ctypes(target, source, *array.strides, min(step, width - first), depth, lanes, size, 0)
    return packed.reshape(padded // lanes, depth, lanes)
