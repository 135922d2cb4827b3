"""Generates what a chain does to one vector between two products.

    target = weigh(product, weights)        the chain's next vector, in the caller's array
    operand = target                        what the next product reads, in scratch

In the log semiring the products are ordinary ones, of shifted exponentials, so there::

    target = weigh(unshift(product, peak, column's peak), weights)
    peak = max(target)
    operand = factor(target, peak)

`unshift` gives NaN where the sum was too small to trust. Those lanes come from the exact micro-kernel instead.
`product` and `operand` are padded to whole slivers. No byte outside `weights` and `target` is touched.
"""

from __future__ import annotations

import math
from ctypes import Structure
from typing import NamedTuple

import numpy as np

from hmlp.jit.ir import BOOL, I32, I64, POINTER, Function, Value, Variable, suffix
from hmlp.jit.records import Address, Fields, record
from hmlp.microkernels.frame import Frame, View
from hmlp.microkernels.lanes import Planes
from hmlp.microkernels.lower import Scope
from hmlp.microkernels.memory import read, write
from hmlp.microkernels.sweep import named
from hmlp.ops.graph import Graph


class LinkCode(NamedTuple):
    """All that the routine's machine code depends on. The graphs take x0, x1.. and raise nothing."""

    dtype: np.dtype
    lanes: int
    weigh: Graph
    hazard: Graph | None
    factor: Graph | None  # These two are given together.
    unshift: Graph | None


@record
class LinkValues(Structure):
    """Where each op's captured values lie."""

    weigh: Address
    hazard: Address
    factor: Address
    unshift: Address


@record
class Constants(Structure):
    """What all the links of a call share."""

    values: LinkValues
    states: int
    slivers: Address  # The packed matrix.
    exact_sweep: Address  # The micro-kernel for one vector that is right for any elements,
    exact_shared: Address  # and its `Shared`.
    column_peaks: Address  # Padded to whole slivers.


@record
class Link(Structure):
    """What one worker tells the routine, and hears back."""

    product: Address
    weights: Address
    target: Address  # The vector before it ends here.
    operand: Address
    peak: Address
    is_first: int  # Whether `product` is the chain's start.
    is_hazardous: int  # Set if `target` has a hazardous element.
    redone: int  # Counts the slivers that took the exact micro-kernel.
    frame: Frame  # For that micro-kernel,
    output: View  # and what that writes.


def generate(source: LinkCode) -> Function:
    """link(link, constants)"""
    writer = _Writer(source)
    if source.factor is None:
        writer.write_plain()
    else:
        writer.write_shifting()
    return writer.code


class _Writer:
    def __init__(self, source: LinkCode) -> None:
        self.source, self.dtype, self.lanes = source, source.dtype, source.lanes
        self.code = code = Function("link", [POINTER, POINTER])
        self.link, self.constants = Fields(Link, code.arguments[0]), Fields(Constants, code.arguments[1])
        self.states = self.constants.states

    def write_plain(self) -> None:
        found = Variable(self.code.constant(0, BOOL, self.lanes))
        with self.code.loop(0, self.states, self.lanes) as first:
            vector = self._weigh(first, self._read(self.link.product, first))
            if self.source.hazard:
                found.set(found.get() | self._apply("hazard", vector)[0] & self._live(first))
        self.link.is_hazardous |= found.get().any().cast(I64)

    def write_shifting(self) -> None:
        code, link = self.code, self.link
        peaks = Variable(code.constant(-math.inf, self.dtype, self.lanes))
        with code.loop(0, self.states, self.lanes) as first:
            product = Variable(self._read(link.product, first)[0])
            with code.when(link.is_first.eq(0)):
                shifts = (link.peak.load(self.dtype),), self._read(self.constants.column_peaks, first)
                product.set(self._repaired(first, self._apply("unshift", (product.get(),), *shifts)[0]))
            (vector,) = self._weigh(first, (product.get(),))
            peaks.set(_greater(self._live(first).select(vector, -math.inf), peaks.get()))
        peak = peaks.get()
        while peak.lanes > 1:
            half = (peak.lanes + 1) // 2
            peak = _greater(peak.shuffle(range(half)), peak.shuffle(range(peak.lanes - half, peak.lanes)))
        link.peak.store(peak)
        with code.loop(0, self.states, self.lanes) as first:
            factors = self._apply("factor", self._read(link.operand, first), (peak,))
            write(link.operand + first * self.dtype.itemsize, self.dtype, factors, self.lanes)

    def _apply(self, name: str, *inputs: Planes) -> Planes:
        graph, values = getattr(self.source, name), getattr(self.constants.values, name)
        assert not graph.faults
        return Scope(self.code, graph, values, self.code.buffer(8), None).given(named("x", inputs)).results[0]

    def _live(self, first: Value) -> Value:
        return self.code.vector(range(self.lanes), I32) < (self.states - first).cast(I32)

    def _read(self, line: Value, first: Value) -> Planes:
        return read(line + first * self.dtype.itemsize, self.dtype, self.lanes)

    def _weigh(self, first: Value, product: Planes) -> Planes:
        """Computes one sliver of the vector, and writes it to `target` and `operand`."""
        code, link, offset = self.code, self.link, first * self.dtype.itemsize
        is_whole, live = first + self.lanes <= self.states, self._live(first)
        weights, padded = link.weights + offset, code.buffer(self.lanes * self.dtype.itemsize)
        with code.when(~is_whole):
            padded.store(_load_live(weights, self.dtype.itemsize, live))
        vector = self._apply("weigh", product, read(is_whole.select(weights, padded), self.dtype, self.lanes))
        write(link.operand + offset, self.dtype, vector, self.lanes)
        for holds in code.either(is_whole):
            write(link.target + offset, self.dtype, vector, self.lanes, None if holds else live)
        return vector

    def _repaired(self, first: Value, product: Value) -> Value:
        """The sliver of the product, with exact values for its NaN."""
        code, link, constants, size = self.code, self.link, self.constants, self.dtype.itemsize
        is_marked, result = product.ne(product), Variable(product)
        with code.rarely(is_marked.any()):
            link.output.address = exact = code.buffer(self.lanes * size)
            link.frame.lane_sliver = constants.slivers + first * self.states * size
            link.frame.row_slivers = link.target + -self.states * size
            code.line(f"call void {constants.exact_sweep.ref}({link.address_of('frame')}, {constants.exact_shared})")
            link.redone += 1
            result.set(is_marked.select(exact.load(self.dtype, self.lanes), product))
        return result.get()


def _greater(x: Value, y: Value) -> Value:
    return (x > y).select(x, y)


def _load_live(address: Value, size: int, live: Value) -> Value:
    """The bits of the live lanes' elements, of `size` bytes each, and zeros in the other lanes."""
    code, unit = address.code, np.dtype(f"u{min(size, 8)}")
    lanes = live.lanes * size // unit.itemsize
    mask = live.shuffle([n * live.lanes // lanes for n in range(lanes)])
    arguments = address, code.constant(1, I32), mask, code.constant(0, unit, lanes)
    return code.call(f"llvm.masked.load.{suffix(unit, lanes)}.p0", unit, lanes, *arguments)
