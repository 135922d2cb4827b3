"""Generates the routine that turns freshly packed slivers into the elements that the fold sees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hmlp.microkernels import frame
from hmlp.microkernels.ir import BOOL, I32, I64, POINTER, Function, Value, Variable
from hmlp.microkernels.memory import read, store_members
from hmlp.microkernels.sweep import named, scope, word
from hmlp.ops.graph import Graph


class Converter(NamedTuple):
    """All that the routine's machine code depends on."""

    sources: tuple[np.dtype, ...]  # As stored.
    prepare: Graph | None  # None if the elements stay as they are, and are only tested.
    hazard: Graph | None
    lanes: int


def _report(found: Value, hazard_word: Value) -> None:
    with found.code.when(found.any()):
        hazard_word.store(found.code.constant(1, I64))


def _scan(code: Function, converter: Converter) -> None:
    """Tests the slivers where they lie, as one flat run."""
    own, job, _, target, _, _, _, width, depth, hazard_word = code.arguments
    assert converter.hazard is not None
    (dtype,), lanes = converter.sources, 32
    hazard = scope(converter.hazard, frame.HAZARD, own, job, None)
    count = (width + (converter.lanes - 1)) // converter.lanes * converter.lanes * depth
    whole, found = count - count % lanes, Variable(code.constant(0, BOOL, lanes))

    def test(first: Value) -> Value:
        return hazard.given({"x0": read(target + first * dtype.itemsize, dtype, lanes)}).results[0][0]

    with code.loop(0, whole, lanes) as first:
        found.set(found.get() | test(first))
    _report(found.get() | test(whole) & (code.vector(range(lanes), I32) < (count - whole).cast(I32)), hazard_word)


def generate(converter: Converter) -> Function:
    """convert(frame, job, slot, target, source, gap, first, width, depth, hazard)

    The slivers of each source array lie `gap` bytes after those of the one before, and cover `width`
    indices from `first`. The word at `hazard` is set if an element is hazardous. Up to a vector past the
    end is read and written.
    """
    code = Function("convert", [POINTER, POINTER, I64, POINTER, POINTER, I64, I64, I64, I64, POINTER])
    if converter.prepare is None:
        _scan(code, converter)
        return code
    own, job, slot, target, source, gap, first, width, depth, hazard_word = code.arguments
    lanes, dtype = converter.lanes, converter.prepare.dtypes[0]
    padded = lanes if lanes % 8 == 0 else 1 << (lanes - 1).bit_length()  # Odd vectors are slow to move.
    live = None if padded == lanes else code.vector([n < lanes for n in range(padded)], BOOL)
    prepare = scope(converter.prepare, slot, own, job, live)
    hazard = converter.hazard and scope(converter.hazard, frame.HAZARD, own, job, live)
    found, first_p = Variable(code.constant(0, BOOL, padded)), word(own, frame.FIRST_P)

    with code.loop(0, width, lanes) as offset:
        index = (code.vector(range(padded), I64) + offset).intrinsic("smin", width - 1) + first
        sliver = prepare.given({"i": (index,), "batch": (word(own, frame.BATCH),)})
        with code.loop(0, depth) as p:
            position = offset * depth + p * lanes
            elements = [
                read(source + (gap * n + position * stored.itemsize), stored, padded)
                for n, stored in enumerate(converter.sources)
            ]
            (value,) = sliver.given({"p": (first_p + p,)} | named("x", elements)).results
            store_members(target + position * dtype.itemsize, [value], padded, lanes)
            if hazard:
                found.set(found.get() | hazard.given({"x0": value}).results[0][0])
    _report(found.get() if live is None else found.get() & live, hazard_word)
    return code
