"""The loop over p for bytes on Intel's matrix unit, AMX.

It has eight registers of 16 x 16 words. Four hold a tile's sums, two its rows and two its lanes, and one instruction
takes 16 values of p. The lanes come from the usual sliver, and the rows from their own lines.
"""

from __future__ import annotations

from itertools import product

from hmlp.jit.ir import I32, I64, U8, Value
from hmlp.jit.records import Fields
from hmlp.microkernels.frame import View
from hmlp.microkernels.sweep import Sweep

SIDE = 16  # Of a register.
TILE = 2 * SIDE

_LINE = 4 * SIDE  # Bytes in one row of a register.
_ROWS, _LANES = (4, 5), (6, 7)  # Register numbers. The sums have 0 to 3.
_QUARTERS = list(product(range(2), repeat=2))
# Palette 1, then each register's bytes in a row as 16-bit numbers, then each one's rows.
_CONFIGURATION = [1, *[0] * 15, *[_LINE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]


class MatrixUnit:
    """It is set up for each sweep and released after it, since other code on the thread may set it up otherwise."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.code, self.view = sweep, sweep.code, Fields(View, sweep.frame.row_view)
        configuration = self.code.buffer(len(_CONFIGURATION))
        configuration.store(self.code.vector(_CONFIGURATION, U8))
        self._call("ldtilecfg", configuration)

    def release(self) -> None:
        self._call("tilerelease")

    def sums(self, lane_sliver: Value, first: Value, rows: Value) -> list[Value]:
        """Each row's vector, for this pass over the tile that has so many live rows from `first` on."""
        code, sweep, across = self.code, self.sweep, self.view.across
        lines, pitch = self.view.address + (first * across + sweep.first_p * 4), code.constant(2 * _LINE, I64)
        for number in range(4):
            self._call("tilezero", number)
        with code.loop(0, sweep.depth, SIDE) as p:
            source, gap = self._square(lines + p * 4, across, rows, sweep.depth - p)
            for half in range(2):
                self._call("tileloadd64", _LANES[half], lane_sliver + (p * pitch + half * _LINE), pitch)
                self._call("tileloadd64", _ROWS[half], source + gap * (half * SIDE), gap)
            for number, (row, lane) in enumerate(_QUARTERS):
                self._call(sweep.kernel.matrix_instruction, number, _ROWS[row], _LANES[lane])
        sums = code.buffer(4 * TILE * TILE)
        for number, (row, lane) in enumerate(_QUARTERS):
            self._call("tilestored64", number, sums + (row * SIDE * 2 * _LINE + lane * _LINE), pitch)
        return [(sums + n * 2 * _LINE).load(I32, TILE) for n in range(TILE)]

    def _square(self, source: Value, across: Value, rows: Value, depth: Value) -> tuple[Value, Value]:
        """Where to load the rows from, and the bytes between them. At an edge they are copied.

        Past the `depth` the copy has zeros, so what follows the sliver of lanes does not count.
        """
        code, is_whole = self.code, rows.eq(TILE) & (depth >= SIDE)
        copy = code.buffer(TILE * _LINE)
        with code.rarely(~is_whole), code.loop(0, rows) as n:
            is_live = code.vector(range(SIDE), I64) < depth
            arguments = source + n * across, code.constant(1, I32), is_live, code.constant(0, I32, SIDE)
            (copy + n * _LINE).store(code.call(f"llvm.masked.load.v{SIDE}i32.p0", I32, SIDE, *arguments))
        return is_whole.select(source, copy), is_whole.select(across, _LINE)

    def _call(self, name: str, *arguments: Value | int) -> None:
        """An int is the number of a register."""
        values = [self.code.constant(x, U8) if isinstance(x, int) else x for x in arguments]
        self.code.call_void(f"llvm.x86.{name}", *values)
