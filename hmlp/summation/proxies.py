"""Proxy points: a grid of Chebyshev nodes in a cell, on which a polynomial interpolates the kernel.

With L[k] the polynomial that is 1 at proxy k and 0 at the others, a cell of sources gives proxy k the weight
`sum(L[k](y[j]) * w[j])`, and a target gets `sum(L[k](x[i]) * total[k])`. Each is the transpose of the other.
A *grade* says how fine the grid is. Grade 0 is the points themselves.
"""

from __future__ import annotations

import math

import numpy as np
from numba.extending import register_jitable

from hmlp.gkmx.launch import in_parallel
from hmlp.jit.compiled import cached, internal
from hmlp.programs.batches import places, starts_of
from hmlp.summation.tree import FLAT, Tree

_NODES = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 19, 22, 26])  # For each grade, along a longest side.
GRADES, MOST_NODES = len(_NODES), int(_NODES[-1])
# ORDERS[grade, flatness] is the number of nodes along an axis. On a shorter side each node gains more digits.
ORDERS = np.ceil(_NODES[:, None] / (1 + np.arange(FLAT + 1) / 2.5)).astype(np.int64)
TRANSFER_TIME = 0.2  # Nanoseconds for one point, one proxy and one column of weights.

_RUN = 128  # Points whose polynomials are evaluated together.
_TASK = 1 << 14  # Points.


def chebyshev_nodes(order: int) -> np.ndarray:
    return np.sin(math.pi / 2 * np.arange(1 - order, order, 2) / max(order, 1))


def _tables() -> np.ndarray:
    """For each order: its nodes t, and the factors that make each product of (x - t[l]) over l != k be 1 at t[k]."""
    tables = np.zeros((MOST_NODES + 1, 2, MOST_NODES))
    for order in range(1, MOST_NODES + 1):
        nodes = chebyshev_nodes(order)
        tables[order, :, :order] = nodes, 1 / (nodes[:, None] - nodes + np.eye(order)).prod(axis=1)
    return tables


_TABLES = _tables()


def sizes_of(tree: Tree, cells: np.ndarray, grades: np.ndarray) -> np.ndarray:
    """How many proxies each of those cells has at its grade."""
    return ORDERS[grades[:, None], tree.flatness[cells]].prod(axis=1)


class Grids:
    """The proxies of some cells, each at a grade above 0. They are numbered grid after grid, the last axis fastest."""

    def __init__(self, tree: Tree, cells: np.ndarray, grades: np.ndarray) -> None:
        self._points, self._orders = tree.table[: tree.dimension], ORDERS[grades[:, None], tree.flatness[cells]]
        self._low, self._high = tree.low[cells], tree.high[cells]
        self._begin, self._end = tree.begin[cells], tree.begin[cells] + tree.count[cells]
        self.sizes = self._orders.prod(axis=1)
        self.starts, self.count = starts_of(self.sizes), int(self.sizes.sum())
        self.time = TRANSFER_TIME * float((self.sizes * 1.0 * tree.count[cells]).sum())  # To pass one column.
        # A task has a run of the points, and the grids whose cells meet that run.
        first, last = self._begin // _TASK, (self._end - 1) // _TASK
        tasks = first.repeat(last - first + 1) + places(last - first + 1)
        order = tasks.argsort(kind="stable")
        tasks, edges = np.unique(tasks[order], return_index=True)
        grids = np.split(np.arange(len(cells)).repeat(last - first + 1)[order], edges[1:])
        self._tasks = [
            (range(n * _TASK, (n + 1) * _TASK), each) for n, each in zip(tasks.tolist(), grids, strict=False)
        ]

    def places(self, grids: np.ndarray | slice) -> np.ndarray:
        """The (d, count) coordinates of the proxies of those grids."""
        orders, sizes = self._orders[grids], self.sizes[grids]
        out = np.empty((orders.shape[1], sizes.sum()))
        _place(out, _TABLES, self._low[grids], self._high[grids], orders, sizes)
        return out

    def spread(self, weights: np.ndarray) -> np.ndarray:
        """Their (r, count) weights, from the points' (r, n) ones."""
        out, shared = np.zeros((len(weights), self.count)), dict[int, list]()

        def work(task: tuple[range, np.ndarray]) -> None:
            points, grids = task
            is_own = (self._begin[grids] >= points.start) & (self._end[grids] <= points.stop)
            own, others = grids[is_own], grids[~is_own]
            self._transfer(points, own, self.starts[own], weights, out, True)
            part = np.zeros((len(weights), self.sizes[others].sum()))
            self._transfer(points, others, starts_of(self.sizes[others]), weights, part, True)
            shared[points.start] = [others, part]

        in_parallel(work, self._tasks)
        for _, (grids, part) in sorted(shared.items()):  # In one order, whatever the threads.
            out[:, self.starts[grids].repeat(self.sizes[grids]) + places(self.sizes[grids])] += part
        return out

    def gather(self, totals: np.ndarray, out: np.ndarray) -> None:
        """Adds to the points' (r, n) sums what follows from the proxies' (r, count) ones."""
        in_parallel(
            lambda task: self._transfer(task[0], task[1], self.starts[task[1]], out, totals, False), self._tasks
        )

    def _transfer(
        self,
        points: range,
        grids: np.ndarray,
        starts: np.ndarray,
        of_points: np.ndarray,
        of_proxies: np.ndarray,
        up: bool,
    ) -> None:
        begin, end = np.maximum(self._begin[grids], points.start), np.minimum(self._end[grids], points.stop)
        cells = begin, end, self._low[grids], self._high[grids], self._orders[grids], starts
        _transfer(self._points, _TABLES, *cells, of_points, of_proxies, up)


@cached
def _place(
    out: np.ndarray, tables: np.ndarray, lows: np.ndarray, highs: np.ndarray, orders: np.ndarray, sizes: np.ndarray
) -> None:
    first = 0
    for grid in range(len(sizes)):
        inner = sizes[grid]  # So many proxies in a row share a coordinate.
        for axis in range(len(out)):
            low, high, order, at = lows[grid, axis], highs[grid, axis], orders[grid, axis], first
            inner //= order
            while at < first + sizes[grid]:
                for k in range(order):
                    x = min(max((low + high) / 2 + (high - low) / 2 * tables[order, 0, k], low), high)
                    for _ in range(inner):
                        out[axis, at] = x
                        at += 1
        first += sizes[grid]


@internal
def _polynomials(x: np.ndarray, low: float, high: float, table: np.ndarray, order: int, out: np.ndarray) -> None:
    """out[k, n] = L[k](x[n]), as the product of the factors before k and of those after it. Two more rows are spare."""
    t, product, centre = out[MOST_NODES], out[MOST_NODES + 1], (low + high) / 2
    scale = 2 / (high - low) if high - low > 1e-300 else 0.0
    for n in range(len(x)):
        t[n], product[n] = (x[n] - centre) * scale, 1
    for k in range(order):
        row, node, factor = out[k], table[0, k], table[1, k]
        for n in range(len(x)):
            row[n] = product[n] * factor
            product[n] *= t[n] - node
    for n in range(len(x)):
        product[n] = 1
    for k in range(order - 1, -1, -1):
        row, node = out[k], table[0, k]
        for n in range(len(x)):
            row[n] *= product[n]
            product[n] *= t[n] - node


# Sums may be regrouped, so that they run in lanes.
_in_lanes = register_jitable(fastmath={"reassoc", "contract"}, error_model="numpy", boundscheck=False, _nrt=False)


@_in_lanes
def _to_proxies(
    bases: np.ndarray, order: np.ndarray, values: np.ndarray, proxies: np.ndarray, line: np.ndarray
) -> None:
    """bases[axis, k, n] is that axis's polynomial k at point n. Along the last axis, two proxies share each pass."""
    count, nodes, at = len(values), order[2], 0
    for first in range(order[0]):
        for second in range(order[1]):
            for n in range(count):
                line[n] = values[n] * bases[0, first, n] * bases[1, second, n]
            for k in range(0, nodes, 2):
                total, following = 0.0, 0.0
                for n in range(count):
                    total += line[n] * bases[2, k, n]
                    following += line[n] * bases[2, k + 1, n]
                proxies[at + k] += total
                if k + 1 < nodes:
                    proxies[at + k + 1] += following
            at += nodes


@_in_lanes
def _to_points(bases: np.ndarray, order: np.ndarray, values: np.ndarray, proxies: np.ndarray, line: np.ndarray) -> None:
    """The transpose of `_to_proxies`."""
    count, nodes, at = len(values), order[2], 0
    for first in range(order[0]):
        for second in range(order[1]):
            total = proxies[at] if nodes % 2 else 0.0
            for n in range(count):
                line[n] = total * bases[2, 0, n]
            for k in range(nodes % 2, nodes, 2):
                total, following = proxies[at + k], proxies[at + k + 1]
                for n in range(count):
                    line[n] += total * bases[2, k, n] + following * bases[2, k + 1, n]
            for n in range(count):
                values[n] += line[n] * bases[0, first, n] * bases[1, second, n]
            at += nodes


@cached
def _transfer(
    points: np.ndarray,
    tables: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    orders: np.ndarray,
    starts: np.ndarray,
    of_points: np.ndarray,
    of_proxies: np.ndarray,
    up: bool,
) -> None:
    """For each grid, adds the points' values to the proxies' if it goes `up`, and else the other way round."""
    bases, line, missing = np.ones((3, MOST_NODES + 2, _RUN)), np.empty(_RUN), 3 - len(points)
    order = np.ones(3, np.int64)  # Axes that the points lack come first, with one node.
    for grid in range(len(begins)):
        for begin in range(begins[grid], ends[grid], _RUN):
            end = min(begin + _RUN, ends[grid])
            for axis in range(len(points)):
                order[missing + axis] = nodes = orders[grid, axis]
                x = points[axis, begin:end]
                _polynomials(x, lows[grid, axis], highs[grid, axis], tables[nodes], nodes, bases[missing + axis])
            for column in range(len(of_points)):
                values, proxies = of_points[column, begin:end], of_proxies[column, starts[grid] :]
                if up:
                    _to_proxies(bases, order, values, proxies, line)
                else:
                    _to_points(bases, order, values, proxies, line)
