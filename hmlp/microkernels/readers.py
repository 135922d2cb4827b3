"""How the micro-kernel reads its two operands: from packed slivers, or where they lie."""

from __future__ import annotations

from collections.abc import Iterator

from hmlp.jit.ir import I64, Value, Variable
from hmlp.jit.records import Fields
from hmlp.jit.transpose import transposed
from hmlp.microkernels.frame import VIEW_BYTES, View
from hmlp.microkernels.lanes import Planes, each_lane, plane_dtypes
from hmlp.microkernels.memory import copy_element, from_bits, load_members, read
from hmlp.microkernels.sweep import Sweep, named

_LONGEST_PREFETCHED = 4096  # Bytes in a line. The hardware follows longer ones by itself.


def lane_reader(sweep: Sweep, first: Value) -> SliverReader | TransposingReader:
    """It gives the lane operand's vectors in the order of p, `unroll` or 1 at a time."""
    return (TransposingReader if sweep.kernel.reading == "transposed" else SliverReader)(sweep, first)


class SliverReader:
    """For vectors that lie `lane_step` apart."""

    def __init__(self, sweep: Sweep, first: Value) -> None:
        self.kernel, self.position, self.step = sweep.kernel, Variable(first), sweep.lane_step
        self.unroll = sweep.kernel.unroll

    def read(self, p: Value, count: int) -> Iterator[Planes]:
        for _ in range(count):
            address = self.position.get()
            self.position.set(address + self.step)
            yield load_members(address, [self.kernel.lane_dtype], self.kernel.lanes)[0]


class TransposingReader:
    """For lanes that each have a run along k, `lane_step` apart. It transposes and converts them in registers."""

    def __init__(self, sweep: Sweep, first: Value) -> None:
        self.sweep, code, kernel, frame = sweep, sweep.code, sweep.kernel, sweep.frame
        assert kernel.lane_prepare is not None
        (self.dtype, *others), lanes, step = kernel.lane_sources, kernel.lanes, sweep.lane_step
        self.unroll, last = min(lanes, 16 // self.dtype.itemsize), sweep.lanes - 1
        self.runs = [first + last.intrinsic("smin", lane) * step for lane in range(lanes)]
        self.following = first + step * lanes
        self.pace = ((step > 0) & (step <= _LONGEST_PREFETCHED)).select(lanes, code.constant(0, I64))

        lines, constants = code.vector(range(lanes), I64).intrinsic("smin", last) + sweep.first_lane, []
        for number, dtype in enumerate(others, -len(others)):
            view = Fields(View, frame.row_view + number * VIEW_BYTES)
            constants.append(each_lane(lambda line: read(view.address + line * view.across, dtype, 1), lines))  # noqa: B023
        inputs = {f"x{n}": member for n, member in enumerate(constants, 1)}
        inputs |= {"i": (lines,), "batch": (frame.batch,), "block": (frame.block,)}
        self.prepare = sweep.scope(kernel.lane_prepare, "lane_prepare").given(inputs)

    def read(self, p: Value, count: int) -> Iterator[Planes]:
        for n, bits in enumerate(self._transposed(p * self.dtype.itemsize, count)):
            inputs = named("x", [(from_bits(bits, self.dtype),)]) | {"p": (self.sweep.first_p + p + n,)}
            members = self.prepare.given(inputs).results
            yield tuple(plane.broadcast(len(self.runs)) for member in members for plane in member)

    def _transposed(self, offset: Value, count: int) -> list[Value]:
        """Reads `count` elements from each lane's run, as unsigned integers. Gives one vector for each p."""
        size, lanes = self.dtype.itemsize, len(self.runs)
        if count > 1:
            for line in range(0, lanes * count * size, 64):  # As many bytes of the next sliver, in order.
                (self.following + (offset * self.pace + line)).prefetch(level=2)
            return transposed([(run + offset).load(f"u{size}", count) for run in self.runs], count, Value.shuffle)
        gathered = offset.code.buffer(lanes * size)
        for lane, run in enumerate(self.runs):
            copy_element(gathered + lane * size, run + offset, size)
        return [gathered.load(f"u{size}", lanes)]


class RowReader:
    """Reads the row operand's elements for the tile of `rows` live rows that lies `offset` into the sweep."""

    def __init__(self, sweep: Sweep, slivers: Value, offset: Value, rows: Value) -> None:
        self.kernel = kernel = sweep.kernel
        self.size, self.runs = kernel.row_dtype.itemsize, list[Value]()
        self.sliver = slivers + offset * (sweep.depth * self.size)
        if kernel.row_reading != "slivers":
            view = Fields(View, sweep.frame.row_view)
            lines = [sweep.first_row + offset + (rows - 1).intrinsic("smin", n) for n in range(kernel.rows)]
            if kernel.row_reading == "picked":
                lines = [(view.picks + line * I64.itemsize).load(I64) for line in lines]
            self.runs = [view.address + (line * view.across + sweep.first_p * self.size) for line in lines]
            # Two tiles on. Picked lines are taken to go on as these begin.
            self.ahead = (lines[min(1, kernel.rows - 1)] - lines[0]) * view.across * (2 * kernel.rows)

    def prefetch(self, p: Value) -> None:
        for run in self.runs if self.kernel.row_reading != "cached" else ():
            (run + (self.ahead + p * self.size)).prefetch()

    def read(self, p: Value) -> Iterator[Planes]:
        dtype, rows = self.kernel.row_dtype, self.kernel.rows
        for n in range(rows):
            packed = self.sliver + (p * (rows * self.size) + n * plane_dtypes(dtype)[0].itemsize)
            yield load_members(self.runs[n] + p * self.size if self.runs else packed, [dtype], 1, rows)[0]


class ConstantRow:
    """Stands in for a `RowReader`, with one row whose elements are all the same."""

    def __init__(self, element: Value) -> None:
        self.element = element

    def prefetch(self, p: Value) -> None:
        pass

    def read(self, p: Value) -> Iterator[Planes]:
        yield (self.element,)
