"""Derives the tile from the registers, and the blocks from the caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hmlp.jit.cpu import Cpu, Isa
from hmlp.microkernels import amx
from hmlp.microkernels.lanes import plane_dtypes
from hmlp.microkernels.lower import cost
from hmlp.microkernels.sweep import Microkernel
from hmlp.ops.graph import Graph

HEAVY = 12  # A step that costs more gains nothing from sharing loads, and only compiles slower unrolled.
_NO_REGISTER = {"input", "const", "fma", "negative", "real", "imag", "complex", "less"}


class Tile(NamedTuple):
    rows: int
    lanes: int
    unroll: int


class Blocks(NamedTuple):
    rows: int  # MC
    lanes: int  # NC
    depth: int  # KC


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


def round_up(length: int, unit: int) -> int:
    return ceil_div(length, unit) * unit


def even(length: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, that covers `length` in equal blocks of about `most` at most."""
    length = max(length, 1)
    return round_up(ceil_div(length, ceil_div(length, round_up(most, unit))), unit)


def _planes(dtypes: Sequence[np.dtype]) -> list[np.dtype]:
    return [plane for dtype in dtypes for plane in plane_dtypes(dtype)]


def vector_lanes(isa: Isa, step: Graph, lane_dtype: np.dtype) -> int:
    narrowest = min(plane.itemsize for plane in _planes(step.dtypes))
    return isa.vector_bytes // max(narrowest, plane_dtypes(lane_dtype)[0].itemsize)


def tile(isa: Isa, step: Graph, lane_dtype: np.dtype) -> Tile:
    """The largest tile that leaves registers for the operands and for the step's temporaries."""
    unit, work = vector_lanes(isa, step, lane_dtype), cost(step)
    if work > HEAVY * len(_planes(step.dtypes)):
        return Tile(2 if work < 8 * HEAVY else 1, min(64, 2 * unit), 1)
    temporaries = sum(node.op not in _NO_REGISTER and n not in step.results for n, node in enumerate(step.nodes))
    spare = isa.registers - min(temporaries, 3) - len(plane_dtypes(lane_dtype)) - (isa.name == "sse2")
    for vectors in (4 if isa.name == "neon" else 2, 1):  # NEON has as many registers as AVX-512, but narrow.
        lanes = min(64, vectors * unit)
        state, operand = (
            sum(ceil_div(lanes * plane.itemsize, isa.vector_bytes) for plane in _planes(dtypes))
            for dtypes in (step.dtypes, [lane_dtype])
        )
        rows = min((spare - operand) // state, 12)
        if rows >= 4:
            break
    # Unrolled further, a step with temporaries makes LLVM spill, above all if it ends in an fma.
    has_fma = any(node.op == "fma" for node in step.nodes)
    return Tile(max(rows, 1), lanes, 4 if work == 1 and isa.name != "sse2" else 2 if work <= 3 and not has_fma else 1)


def fit(shape: Tile, unit: int, lanes: int, rows: int) -> Tile:
    """Reshapes a tile for a problem that is thinner than it."""
    height, width = even(rows, shape.rows), shape.lanes
    # A lower tile loads more for each step, which is worth it where it saves a tenth of the rows.
    for lower in range(height - 1, 3, -1):
        if round_up(rows, lower) <= 0.9 * round_up(rows, height):
            height = lower
    while width > unit and width >= 2 * lanes and width % 2 == 0:
        width //= 2
    if 2 * lanes <= unit:
        width = 1 << (lanes - 1).bit_length()
    return Tile(height, width, shape.unroll)


def widen(shape: Tile, unit: int, lanes: int, rows: int) -> Tile:
    """Turns 12 rows of two vectors into 6 of four, which load less, unless that adds much padding."""
    is_full = (shape.rows, shape.lanes) == (12, 2 * unit) and 4 * unit <= 64 and rows >= 64
    if is_full and round_up(lanes, 4 * unit) <= 1.04 * round_up(lanes, 2 * unit):
        return Tile(6, 4 * unit, shape.unroll)
    return shape


def fits_l1(cpu: Cpu, size: int) -> bool:
    """Whether a sliver of so many bytes leaves room for the rows that pass by it."""
    return size <= cpu.l1 * 3 // 4


def blocks(cpu: Cpu, kernel: Microkernel, depth: int) -> Blocks:
    """A sliver of lanes takes half of L1, and a block of rows a third of L2."""
    fitting = cpu.l1 // 2 // (kernel.lanes * kernel.lane_dtype.itemsize)
    kc = even(depth, min(512, max(128, fitting)), amx.SIDE if kernel.matrix_instruction else kernel.unroll)
    most_rows = 96 if kernel.matrix_instruction else 384  # So quick a kernel waits for the pages of its output.
    return Blocks(min(most_rows, cpu.l2 // 3 // (kc * kernel.row_dtype.itemsize)), 1024, kc)
