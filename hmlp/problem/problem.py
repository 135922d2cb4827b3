"""What a back end is asked to do. Arguments are already checked: it trusts all of this.

With a of shape (..., m, k) and b of shape (..., n, k), for every batch member and each (i, j) of the domain::

    v = start[i, j], or else algebra.fold.init
    for p in range(k):
        v = algebra.fold.step(v, a[i, p], b[j, p], p)
    the sink receives algebra.finish(v, i, j, batch, block)

Every array has the same leading batch axes (broadcast them first) and any strides. `block` is the number of the
block of rows under `Ranges`. A pair for which `mask(i, j, batch, block)` is false is not in the domain.

It runs where the operands' arrays lie, and the outputs lie there too. Domains and picks are always on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.outputs import beside
from hmlp.microkernels.sweep import DescentCode, Ending
from hmlp.ops.graph import Algebra, Op, Shortcut
from hmlp.problem.domains import ALL_PAIRS, Domain, Ranges

Drain = Callable[[np.ndarray], None]  # Takes the bytes of a worker's buffer, whenever the workers stop.


class Shape(NamedTuple):
    members: int  # Of the batch.
    m: int
    n: int
    k: int


class Operand(NamedTuple):
    """One side of the product, as (..., width, depth): the width is m or n, and the depth is k.

    Arrays may have any byte order and alignment. float16 is read as float32.
    """

    arrays: tuple[Array, ...]  # More than one needs `prepare`.
    # Computes, once while packing, the element that the fold sees. It takes the arrays' elements as x0..,
    # the index along the width as i, and p, batch and block. Its results have one dtype: a, a1.. or b, b1..
    prepare: Op | None = None
    # For each array, the lines that make up the operand, as contiguous int64: it is array[..., picks, :].
    picks: tuple[Array, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.arrays[0].shape
        return (*shape[:-2], len(self.picks[0]), shape[-1]) if self.picks else shape

    def picked(self, lines: Array) -> Operand:
        """The operand of those lines alone, without a copy."""
        picks = tuple(old[lines] for old in self.picks) or (lines.astype(np.int64, order="C"),) * len(self.arrays)
        return Operand(self.arrays, self.prepare, picks)


def depthless(shape: Sequence[int], like: Array = None) -> Operand:
    """The operand of a problem with no terms, in which v is just its start. It is on the device of `like`."""
    return Operand((beside(like, np.empty((*shape, 0), np.uint8)),))


class Opened(NamedTuple):
    """A sink while the CPU's loop nest works on it."""

    # The epilogue's. Their last two axes are (i, j). One that holds partial results has a leading axis of parts.
    arrays: Sequence[np.ndarray]
    close: Callable[[], Problem | None] | None = None  # Writes the result, or gives the problem that will.
    drain: Drain | None = None
    extent: int = 0  # These two reach the epilogue.
    routine: int = 0
    only_read: int = 0  # How many of the last arrays the epilogue never writes.


class Absence(NamedTuple):
    """What a sink must get for a pair that a mask leaves out, so that the pair changes nothing."""

    fillers: tuple[float, ...] = ()  # In place of the first values.
    needs_mask: bool = False  # As one more value. `algebra.reduce` then keeps its state where that is false.


class Sink:
    """Where a problem's values go. It holds the caller's arrays, and knows the epilogue that fills them."""

    __slots__ = ()

    combines_columns = False  # Whether a row has one result, so that tasks along j each leave a part of it.
    selects = False  # Whether it only compares values. They must then be the same in a problem of any shape.
    domain = ALL_PAIRS  # The pairs that it has room for.
    is_reread = False  # Whether `finish` reads the outputs, and does so only at its own (i, j).

    @property
    def outputs(self) -> tuple[Array, ...]:
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[Array, ...]:
        """The other arrays whose layout matters. They overlap no output."""
        return ()

    @property
    def repeats(self) -> int:
        """How often `algebra.reduce` runs for each value."""
        return 1

    def absence(self, algebra: Algebra) -> Absence:
        raise NotImplementedError

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        """The epilogue for tasks of that shape. It should not waste a tile of `width` lanes on a short axis."""
        raise NotImplementedError

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        """Readies the arrays for a tile of that many lanes, and that many tasks along j."""
        raise NotImplementedError


class Cloud:
    """Where a problem's rows, or its columns, lie in space. It may change how soon a result comes, never the result.

    It holds what has been derived from the points, so they must not change. One that `is_kept` serves many calls.
    """

    def __init__(self, points: Array, is_kept: bool = False) -> None:
        self.points, self.is_kept, self.derived = points, is_kept, dict[Any, Any]()


class Descent(NamedTuple):
    """Each sliver of `lanes` rows takes only those leaves of a tree over the columns which `test` does not rule out.

    It needs `Ranges` with at most one range for each block, no terms, and a sink whose lanes run along i.
    `test` takes i, the node as j, the sliver's first row as p, and the sink's state as c0.. It gives three bools:
    whether the row may need a column of the node, whether to take all of them untested, and whether its left child
    goes first.
    """

    test: Op
    screen: Op | None  # Takes i and j. A column is passed over if that is false for the whole sliver.
    leaf: int  # Columns.
    is_ordered: bool  # If not, leaves come in any order, and the test has only its first result and no state.
    lanes: int
    walked: np.ndarray  # (blocks,), int64. Each block adds its work, in rows of a sweep.

    @property
    def code(self) -> DescentCode:
        return DescentCode(self.test.graph, self.screen and self.screen.graph, self.leaf, self.is_ordered)


class Members(NamedTuple):
    """Makes a problem stand for many on the CPU, each with its number as `batch`. Its arrays are the largest one's.

    Each has one plain 2-D array for each operand, no domain, and a `Store` or a `Reduce`. A `Reduce` holds the rows of
    them all, end to end. Nothing written overlaps anything read. A *place* is an array's address and its two strides.
    """

    shapes: np.ndarray  # (count, 3): m, n and k.
    a: np.ndarray  # (count, 3): places.
    b: np.ndarray
    held: object  # Keeps all that memory alive.
    start: np.ndarray | None = None  # For a problem that has one array as its start.
    out: tuple[np.ndarray, ...] = ()  # For each array of a `Store`.


class Problem(NamedTuple):
    algebra: Algebra
    a: Operand
    b: Operand
    sink: Sink
    start: tuple[Array, ...] | None = None  # (..., m, n), one for each member of v, and cast to its dtype.
    shortcut: Shortcut | None = None
    domain: Domain = ALL_PAIRS
    first_batch: int = 0  # What the ops get as `batch` in the first member.
    mask: Op | None = None  # Gives one bool. `run` folds it into the algebra.
    clouds: tuple[Cloud, Cloud] | None = None  # With these, `run` looks for pairs that lie too far apart to matter.
    descent: Descent | None = None
    members: Members | None = None

    @property
    def shape(self) -> Shape:
        a = self.a.shape
        return Shape(math.prod(a[:-2]), a[-2], self.b.shape[-2], a[-1])

    @property
    def alignment(self) -> int:
        """Blocks of rows begin and end at multiples of this, or at m. Slivers whose width divides it keep to one."""
        if self.members:
            return 1
        edges = self.domain.row_edges if isinstance(self.domain, Ranges) else None
        return 0 if edges is None else int(np.gcd.reduce(edges[edges < self.shape.m]))

    @property
    def is_restricted(self) -> bool:
        return isinstance(self.domain, Ranges) or self.domain != ALL_PAIRS


def shapes_of(problems: Sequence[Problem]) -> np.ndarray:
    """A row with the `Shape` of each problem, or of each of the sole one's `members`."""
    if members := problems[0].members:
        return np.column_stack([np.ones(len(members.shapes), np.int64), members.shapes])
    return np.array([problem.shape for problem in problems], np.int64)
