"""A tree of cells over one point set. It grows only where the planner asks.

A cell is halved along each axis that is nearly as long as its longest, so cells become cubes, and those of one size
lie on one grid. A child is the smallest such cell that holds its points, and is flat where they all agree.
"""

from __future__ import annotations

import numpy as np

from hmlp.gkmx.launch import in_parallel
from hmlp.jit.compiled import cached, internal

FEWEST_SPLIT = 24  # Points. The children of a smaller cell would leave most lanes idle.
FLAT = 63  # The flatness of an axis along which a cell has no width.

_TASK = 1 << 17  # Points.


class Tree:
    """Its arrays have an entry for each cell. Cell 0 is the root, and the children of a cell are consecutive.

    `table` has a row for each coordinate, one for each column of `masses`, and one for the points' own numbers.
    The points of a cell lie together in it.
    """

    def __init__(self, points: np.ndarray, masses: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """`masses` are the (n, r) magnitudes of the points' weights. The box from `low` to `high` sets the grid."""
        count, self.dimension = points.shape
        self.table = np.empty((self.dimension + masses.shape[1] + 1, count))
        self.table[: self.dimension], self.table[self.dimension : -1], self.table[-1] = points.T, masses.T, range(count)
        self.low, self.high = low[None].copy(), high[None].copy()
        self.begin, self.count = np.zeros(1, np.int64), np.full(1, count)
        self.first_child, self.children = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self.mass = np.empty((1, masses.shape[1]))
        # The longest side that can be halved, or 0 for a leaf, and into how many parts the cell would fall.
        self.size, self.parts = np.empty(1), np.empty(1, np.int64)
        _describe(self.table, self.begin, self.count, self.low, self.high, self.mass, self.size, self.parts)
        self.flatness = _flatness(self.low, self.high)

    def __len__(self) -> int:
        return len(self.begin)

    @property
    def lines(self) -> np.ndarray:
        return self.table[-1].astype(np.int64)

    def split(self, cells: np.ndarray) -> None:
        """Gives those cells their children. None of them is a leaf, or has children yet."""
        most, first = 1 << self.dimension, len(self)
        counts, (low, high) = np.zeros((len(cells), most), np.int64), np.empty((2, len(cells), most, self.dimension))
        given = self.begin[cells], self.count[cells], self.low[cells], self.high[cells], counts, low, high
        in_parallel(lambda part: _split(self.table, *[x[part] for x in given]), _tasks(self.count[cells]))

        exists = counts > 0
        begin = (self.begin[cells, None] + counts.cumsum(axis=1) - counts)[exists]
        count, low, high = counts[exists], low[exists], high[exists]
        mass, size, parts = np.empty((len(count), self.mass.shape[1])), np.empty(len(count)), np.empty_like(count)
        new = {"begin": begin, "count": count, "low": low, "high": high, "mass": mass, "size": size, "parts": parts}
        in_parallel(lambda part: _describe(self.table, *[x[part] for x in new.values()]), _tasks(count))

        self.children[cells] = children = exists.sum(axis=1)
        self.first_child[cells] = first + children.cumsum() - children
        none = np.zeros_like(count)
        for name, values in (new | {"first_child": none, "children": none, "flatness": _flatness(low, high)}).items():
            setattr(self, name, np.concatenate([getattr(self, name), values]))


def root_box(*clouds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A box around all the points. Its corners have few digits, so that its halves, and theirs, are exact."""
    low, high = (np.array([[pick(axis) for axis in points.T] for points in clouds]) for pick in (np.min, np.max))
    low, high = low.min(axis=0), high.max(axis=0)
    unit = np.ldexp(1.0, np.frexp(np.maximum(high - low, 1e-280))[1] - 8)
    is_flat = low == high
    with np.errstate(over="ignore"):
        return np.where(is_flat, low, np.floor(low / unit) * unit), np.where(is_flat, high, np.ceil(high / unit) * unit)


def _flatness(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each axis, about how often a cell's longest side must be halved to give that side."""
    sides = high - low
    with np.errstate(all="ignore"):
        halvings = np.log2(sides.max(axis=1, keepdims=True) / sides) + 0.3
    return np.where(halvings < FLAT, halvings, FLAT).astype(np.uint8)


def _tasks(counts: np.ndarray) -> list[slice]:
    """Runs of cells that have about `_TASK` points."""
    firsts = np.flatnonzero(np.diff((counts.cumsum() - counts) // _TASK, prepend=-1)).tolist()
    return [slice(first, last) for first, last in zip(firsts, [*firsts[1:], None], strict=True)]


@internal
def _side(low: np.ndarray, high: np.ndarray, axis: int) -> float:
    """Or 0 if it is so short that rounding would spoil its halves."""
    side = high[axis] - low[axis]
    return side if side > 1e-13 * abs(low[axis]) + 1e-290 else 0.0


@internal
def _halved_axes(low: np.ndarray, high: np.ndarray) -> tuple[int, float]:
    """A bit for each axis along which the cell is halved, and its size."""
    axes, size = 0, 0.0
    for axis in range(len(low)):
        size = max(size, _side(low, high, axis))
    for axis in range(len(low)):
        axes |= (_side(low, high, axis) > 0.7 * size) << axis
    return axes, size


@cached
def _split(
    table: np.ndarray,
    begins: np.ndarray,
    sizes: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    counts: np.ndarray,
    child_lows: np.ndarray,
    child_highs: np.ndarray,
) -> None:
    """Sorts each cell's points by child. Bit n of a child's number says whether it is the upper half along axis n."""
    spare, places, ends = np.empty(sizes.max()), np.empty(sizes.max(), np.uint64), np.empty(counts.shape[1], np.uint64)
    for cell in range(len(begins)):
        begin, size, low, high = begins[cell], sizes[cell], lows[cell], highs[cell]
        axes = _halved_axes(low, high)[0]
        for n in range(size):
            places[n] = 0
        for axis in range(len(low)):
            row, middle = table[axis, begin : begin + size], (low[axis] + high[axis]) / 2
            is_halved = axes >> axis & 1
            for child in range(len(ends)):
                is_upper = child >> axis & 1
                child_lows[cell, child, axis] = middle if is_halved and is_upper else low[axis]
                child_highs[cell, child, axis] = middle if is_halved and not is_upper else high[axis]
            for n in range(size if is_halved else 0):
                places[n] |= np.uint64(row[n] >= middle) << np.uint64(axis)
        for n in range(size):
            counts[cell, places[n]] += 1
        total = 0
        for child in range(len(ends)):
            ends[child] = total
            total += counts[cell, child]
        for n in range(size):
            owner = places[n]
            places[n] = ends[owner]
            ends[owner] += np.uint64(1)
        for line in range(len(table)):
            row = table[line, begin : begin + size]
            for n in range(size):
                spare[places[n]] = row[n]
            for n in range(size):
                row[n] = spare[n]


@cached
def _describe(
    table: np.ndarray,
    begins: np.ndarray,
    counts: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    masses: np.ndarray,
    sizes: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Shrinks each cell around its points, and fills the last three arrays."""
    dimension = lows.shape[1]
    least, most = np.empty(dimension), np.empty(dimension)
    for cell in range(len(begins)):
        begin, end, low, high = begins[cell], begins[cell] + counts[cell], lows[cell], highs[cell]
        for axis in range(dimension):
            first = last = table[axis, begin]
            for x in table[axis, begin:end]:
                first, last = x if x < first else first, x if x > last else last
            least[axis], most[axis] = first, last
            if first == last:
                low[axis] = high[axis] = first
        for column in range(masses.shape[1]):
            total = 0.0
            for x in table[dimension + column, begin:end]:
                total += x
            masses[cell, column] = total
        while True:
            axes, size = _halved_axes(low, high)
            parts[cell] = 1
            for axis in range(dimension):
                if axes >> axis & 1 and least[axis] < (low[axis] + high[axis]) / 2 <= most[axis]:
                    parts[cell] *= 2
            if parts[cell] > 1 or not axes:
                break
            for axis in range(dimension):
                if axes >> axis & 1:
                    middle = (low[axis] + high[axis]) / 2
                    low[axis], high[axis] = (middle, high[axis]) if least[axis] >= middle else (low[axis], middle)
        sizes[cell] = size
        if counts[cell] < FEWEST_SPLIT or not axes:
            sizes[cell], parts[cell] = 0, 1
