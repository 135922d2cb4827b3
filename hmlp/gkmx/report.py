"""What `hmlp.explain` returns."""

from __future__ import annotations

from functools import cached_property

from hmlp.gkmx.plan import Schedule
from hmlp.gkmx.settings import Blocking
from hmlp.jit import compiler
from hmlp.jit.cpu import Cpu
from hmlp.microkernels import tile


class Plan:
    """How a call would run. Print it for a summary.

    Attributes
    ----------
    vectorized : bool
        Whether every op runs as SIMD code.
    reason : str or None
        Why not.
    skips : bool
        Whether pairs that cannot matter are left out. The attributes below describe a pass over all the pairs.
    skipping : str
        How, or why not.
    blocking : Blocking
        The tile and block sizes.
    threads : int
    grid : tuple of int
        Into how many tasks each batch member is cut, along m, n and k.
    scratch_bytes : int
        The working memory of all the threads.
    assembly : str
        The machine code of the micro-kernel and its epilogue.
    """

    def __init__(self, schedule: Schedule, cpu: Cpu, reason: str | None) -> None:
        self._kernel, self._cpu = schedule.code.fast_kernel or schedule.code.kernel, cpu
        kernel, (lanes, rows, depth) = self._kernel, schedule.grid
        self.vectorized, self.reason = reason is None, reason
        self.skips, self.skipping = False, "no"
        self.blocking = Blocking(kernel.rows, kernel.lanes, *schedule.blocks, kernel.unroll)
        self.threads = schedule.workers
        self.grid = (rows, lanes, depth) if kernel.ending.lanes_along_j else (lanes, rows, depth)
        self.scratch_bytes = schedule.workers * schedule.scratch.total

    @cached_property
    def assembly(self) -> str:
        return compiler.assembly(tile.generate(self._kernel), self._cpu.target)

    def __repr__(self) -> str:
        sizes, axis = self.blocking, "n" if self._kernel.ending.lanes_along_j else "m"
        grid = " x ".join(map(str, self.grid))
        return "\n".join(
            [
                f"vectorized: yes, {self._cpu.isa.name}" if self.vectorized else f"vectorized: no, {self.reason}",
                f"tile:       mr={sizes.mr} nr={sizes.nr} unroll={sizes.unroll}, lanes along {axis}",
                f"blocks:     mc={sizes.mc} nc={sizes.nc} kc={sizes.kc}",
                f"threads:    {self.threads}, on a grid of {grid} tasks (m x n x k)",
                f"scratch:    {self.scratch_bytes:,} bytes",
                f"skipping:   {self.skipping}",
            ]
        )
