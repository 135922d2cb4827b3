"""The ops of a chain, and the machine code that they become: ordinary micro-kernels, and the link between them."""

from __future__ import annotations

import ctypes
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hmlp.gkmx.job import compiled
from hmlp.gkmx.settings import Blocking
from hmlp.jit.compiler import Compiled
from hmlp.jit.cpu import Cpu, host
from hmlp.microkernels import link
from hmlp.microkernels.captured import data_address, encode
from hmlp.microkernels.epilogues import StoreTiles
from hmlp.microkernels.frame import Frame, Shared
from hmlp.microkernels.sweep import Ending, Microkernel
from hmlp.ops.graph import Algebra, Op, Shortcut
from hmlp.packing.converters import Converter

_VECTORS = 4  # In one row of a tile: enough to hide the latency of a step.
_CONVERTER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)


class Shifting(NamedTuple):
    """How a product in the log semiring becomes an ordinary one. `microkernels/link.py` has the formulas."""

    algebra: Algebra
    factor: Op
    unshift: Op


class ChainOps(NamedTuple):
    """Everything that they take and give has one dtype. They capture only numbers, and raise nothing."""

    exact: Algebra
    weigh: Op  # The term, which takes x0 and x1.
    shortcut: Shortcut | None = None
    shifting: Shifting | None = None
    with_arg: tuple[Algebra, Shortcut | None] | None = None  # The same product, which gives the winning p too.


class Shape(NamedTuple):
    """Of a tile."""

    rows: int  # Where there are that many chains; otherwise 1.
    lanes: int
    vector: int
    unroll: int


def shape_for(states: int, dtype: np.dtype, cpu: Cpu, blocking: Blocking) -> Shape:
    vector = max(2, cpu.isa.vector_bytes // dtype.itemsize)
    lanes = max(2, blocking.nr or min(64, _VECTORS * vector, 1 << (states - 1).bit_length()))
    rows = blocking.mr or cpu.isa.registers // (2 * _VECTORS)  # The tile takes half of the registers.
    if dtype.kind == "c":  # A micro-kernel reads several complex rows only from a packed sliver.
        rows = 1
    return Shape(rows, lanes, vector if lanes in (2 * vector, 4 * vector) else lanes, blocking.unroll or 2)


class Product:
    """One algebra's micro-kernels, with the `Shared` record that they read."""

    def __init__(self, algebra: Algebra, shortcut: Shortcut | None, shape: Shape) -> None:
        self._algebra, self._shape = algebra, shape
        self._step = algebra.fold.step if shortcut is None else shortcut.step
        record, values = (
            Shared(init=ctypes.sizeof(Shared)),
            b"".join(x.tobytes().ljust(16, b"\0") for x in algebra.fold.init),
        )
        for slot, op in ("step", self._step), ("finish", algebra.finish), ("hazard", shortcut and shortcut.hazard):
            setattr(record.values, slot, ctypes.sizeof(Shared) + len(values))
            values += encode(op) if op else b""
        self._memory = np.frombuffer(bytes(record) + values, np.uint8)
        self.shared = data_address(self._memory)

    @cached_property
    def single(self) -> Compiled:
        """For one vector, which lies at the frame's `row_slivers`."""
        return compiled(self._kernel(1, "slivers"))

    @cached_property
    def tall(self) -> Compiled:
        """For whole tiles of vectors, which are the lines of the frame's `row_view`."""
        return compiled(self._kernel(self._shape.rows, "lines"))

    def _kernel(self, rows: int, row_reading: str) -> Microkernel:
        algebra, dtype = self._algebra, self._algebra.dtypes[0]
        return Microkernel(
            step=self._step.graph,
            step_slot="step",
            finish=algebra.finish.graph,
            state=self._step.graph.dtypes,
            lane_dtype=dtype,
            row_dtype=dtype,
            rows=rows,
            lanes=self._shape.lanes,
            unroll=self._shape.unroll,
            vector=self._shape.vector,
            start=(),
            ending=Ending(StoreTiles, True, algebra.dtypes),
            is_restricted=False,
            is_banded=False,
            shares_slivers=False,
            reading="slivers",
            row_reading=row_reading,
            descent=None,
        )


@lru_cache(maxsize=32)
def _compiled_link(source: link.LinkCode) -> Compiled:
    return Compiled(link.generate(source), host().target)


class ChainCode:
    """All the code for one `ChainOps` and one tile. It stays valid for as long as this object lives."""

    def __init__(self, ops: ChainOps, shape: Shape) -> None:
        self.ops, self.shape, self.dtype = ops, shape, ops.exact.dtypes[0]
        self.exact = Product(ops.exact, None, shape)
        self.usual = Product(ops.shifting.algebra if ops.shifting else ops.exact, ops.shortcut, shape)
        hazard = ops.shortcut.hazard if ops.shortcut else None
        link_ops = (ops.weigh, hazard, *(ops.shifting[1:] if ops.shifting else (None, None)))
        self.link = _compiled_link(link.LinkCode(self.dtype, shape.lanes, *(op and op.graph for op in link_ops)))  # type: ignore[arg-type]
        self._values = [np.frombuffer(encode(op) if op else b"", np.uint8) for op in link_ops]
        self.link_values = link.LinkValues(*map(data_address, self._values))
        self._scan = hazard and compiled(Converter((self.dtype,), None, hazard.graph, 1))

    @cached_property
    def back(self) -> tuple[Product, Product]:
        """For one column and its arg: the usual product, and the exact one."""
        assert self.ops.with_arg is not None
        (algebra, shortcut), shape = self.ops.with_arg, Shape(1, 1, 1, self.shape.unroll)
        return Product(algebra, shortcut, shape), Product(algebra, None, shape)

    def is_hazardous(self, packed: np.ndarray) -> bool:
        """Whether the shortcut is wrong for some element of the packed matrix."""
        if not self._scan:
            return False
        frame, found = Frame(), ctypes.c_int64()
        arguments = ctypes.addressof(frame), self.usual.shared, ctypes.addressof(found), 0, data_address(packed)
        _CONVERTER(self._scan.address)(*arguments, 0, 0, 0, packed.size, 1)
        return bool(found.value)
