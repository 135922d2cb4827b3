"""Generates the routine that turns freshly packed slivers into the elements that the fold sees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hmlp.jit.ir import BOOL, I32, I64, POINTER, Function, Value, Variable
from hmlp.jit.records import Fields, offset
from hmlp.microkernels.frame import Frame, Slots
from hmlp.microkernels.lanes import bundle
from hmlp.microkernels.memory import read, store_members
from hmlp.microkernels.sweep import named, scope
from hmlp.ops.graph import Graph

_HAZARD = offset(Slots, "hazard")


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
    frame, shared, hazard_word, _, target, _, _, _, width, depth = code.arguments
    assert converter.hazard is not None
    (dtype,), lanes = converter.sources, 32
    hazard = scope(converter.hazard, _HAZARD, frame, shared, None)
    count = (width + (converter.lanes - 1)) // converter.lanes * converter.lanes * depth
    whole, found = count - count % lanes, Variable(code.constant(0, BOOL, lanes))

    def test(first: Value) -> Value:
        return hazard.given({"x0": read(target + first * dtype.itemsize, dtype, lanes)}).results[0][0]

    with code.loop(0, whole, lanes) as first:
        found.set(found.get() | test(first))
    _report(found.get() | test(whole) & (code.vector(range(lanes), I32) < (count - whole).cast(I32)), hazard_word)


def generate(converter: Converter) -> Function:
    """convert(frame, shared, hazard, slot, target, source, gap, first, width, depth)

    The slivers of each source array lie `gap` bytes after those of the one before, and cover `width`
    indices from `first`. The word at `hazard` is set if an element is hazardous. Up to a vector past the
    end is read and written.
    """
    code = Function("convert", [POINTER, POINTER, POINTER, I64, POINTER, POINTER, I64, I64, I64, I64])
    if converter.prepare is None:
        _scan(code, converter)
        return code
    frame, shared, hazard_word, slot, target, source, gap, first, width, depth = code.arguments
    lanes, dtype = converter.lanes, bundle(converter.prepare.dtypes)
    padded = lanes if lanes % 8 == 0 else 1 << (lanes - 1).bit_length()  # Odd vectors are slow to move.
    live = None if padded == lanes else code.vector([n < lanes for n in range(padded)], BOOL)
    prepare = scope(converter.prepare, slot, frame, shared, live)
    hazard = converter.hazard and scope(converter.hazard, _HAZARD, frame, shared, live)
    found, fields = Variable(code.constant(0, BOOL, padded)), Fields(Frame, frame)
    first_p = fields.first_p

    with code.loop(0, width, lanes) as line:
        index = (code.vector(range(padded), I64) + line).intrinsic("smin", width - 1) + first
        sliver = prepare.given({"i": (index,), "batch": (fields.batch,), "block": (fields.block,)})
        with code.loop(0, depth) as p:
            position = line * depth + p * lanes
            elements = [
                read(source + (gap * n + position * stored.itemsize), stored, padded)
                for n, stored in enumerate(converter.sources)
            ]
            members = sliver.given({"p": (first_p + p,)} | named("x", elements)).results
            store_members(target + position * dtype.itemsize, members, padded, lanes)
            if hazard:
                found.set(found.get() | hazard.given({"x0": members[0]}).results[0][0])
    _report(found.get() if live is None else found.get() & live, hazard_word)
    return code
