"""Estimates how far the interpolant on proxies is from the kernel, in pairs of cells where that is smooth.

The error of a grid is about the sum of the errors along each of its axes. So the kernel is sampled on lines along each
axis of both cells. On a line, the Chebyshev coefficients beyond an order give the error of interpolating to that order.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from hmlp.jit.compiled import cached, internal
from hmlp.ops.assembly import Assembly
from hmlp.ops.kinds import INT64
from hmlp.problem.sinks import Store
from hmlp.products.primitives import gkmm
from hmlp.pruning.pairs import foldless
from hmlp.run import run
from hmlp.summation.expression import Expression
from hmlp.summation.proxies import GRADES, MOST_NODES, ORDERS, chebyshev_nodes
from hmlp.summation.tree import Tree

ROUNDING = 1e-14  # What passing through proxies adds to the error, over the kernel's greatest magnitude.

_NODES = MOST_NODES + 6  # On a line. The coefficients beyond the finest grid's show whether that has converged.
# Where each line lies: 1 as near to the other cell as can be, -1 as far, and 0 anywhere. In the axes which that leaves
# free: 0 at the centre, 1 at a corner, and 2 somewhere inside.
_LINES = [(1, 0), (1, 1), (1, 1), (1, 2), (-1, 0), (0, 0), (0, 1), (0, 1), (0, 1), (0, 2), (0, 2), (0, 2)]
_SAFETY = 1.5  # For the worst line, which may lie between those.
_AT_ONCE = 96  # Pairs of cells.
_SAMPLE_TIME = 12.0  # Nanoseconds, beyond the kernel's own.


def sampling_time(expression: Expression) -> float:
    """For one pair of cells."""
    return 2 * expression.dimension * len(_LINES) * _NODES * (expression.pair_time + _SAMPLE_TIME)


def alike(expression: Expression, trees: tuple[Tree, Tree], a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sorts pairs of cells into kinds, within which the kernel is the same. Gives each pair's, and a pair of each."""
    if not expression.is_of_differences:
        return np.arange(len(a)), np.arange(len(a))
    return _kinds(a, b, trees[0].low, trees[0].high, trees[1].low, trees[1].high)


@internal
def _mixed(state: np.uint64, x: float) -> np.uint64:
    state = (state ^ np.float64(x).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return state ^ state >> np.uint64(29)


@cached
def _kinds(
    a: np.ndarray, b: np.ndarray, a_low: np.ndarray, a_high: np.ndarray, b_low: np.ndarray, b_high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By a 64-bit hash of the sides of both cells and of the offset between them."""
    room = 16
    while room < 2 * len(a):
        room *= 2
    kinds, slots = np.empty(len(a), np.int64), np.zeros(room, np.int32)  # A slot has 0, or 1 more than a kind.
    hashes, examples, count = np.empty(len(a), np.uint64), np.empty(len(a), np.int64), 0
    for pair in range(len(a)):
        i, j, state = a[pair], b[pair], np.uint64(1)
        for axis in range(a_low.shape[1]):
            state = _mixed(state, b_low[j, axis] - a_low[i, axis])
            state = _mixed(_mixed(state, a_high[i, axis] - a_low[i, axis]), b_high[j, axis] - b_low[j, axis])
        slot = np.int64(state >> np.uint64(1)) & room - 1
        while slots[slot] and hashes[slots[slot] - 1] != state:
            slot = slot + 1 & room - 1
        if not slots[slot]:
            hashes[count], examples[count] = state, pair
            slots[slot] = count = count + 1
        kinds[pair] = slots[slot] - 1
    return kinds, examples[:count]


def errors(
    expression: Expression, trees: tuple[Tree, Tree], a: np.ndarray, b: np.ndarray, peaks: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """For each pair, each of its two cells and each grade: the error that proxies in that cell add to a value.

    `peaks` bound the kernel's magnitude in each pair. `reach` bounds that of each coordinate, x0.. and then y0..,
    in all the cells that these stand for.
    """
    found = np.empty((len(a), 2, GRADES))
    for first in range(0, len(a), _AT_ONCE):
        part = slice(first, first + _AT_ONCE)
        low, high, flatness = (
            np.hstack([getattr(trees[0], name)[a[part]], getattr(trees[1], name)[b[part]]])
            for name in ("low", "high", "flatness")
        )
        with np.errstate(all="ignore"):
            along_axes = _along_axes(expression, (low + high) / 2, (high - low) / 2, peaks[part], reach)
        by_grade = np.take_along_axis(along_axes, ORDERS.T[flatness], axis=2)
        found[part] = by_grade.reshape(len(low), 2, -1, GRADES).sum(axis=2) + ROUNDING * peaks[part, None, None]
    found[:, :, 0] = 0
    return np.where(found >= 0, found, np.inf)


def _along_axes(
    expression: Expression, centres: np.ndarray, halves: np.ndarray, peaks: np.ndarray, reach: np.ndarray
) -> np.ndarray:
    """The error for each pair, axis and order."""
    values = _sampled(expression, centres, halves)
    coefficients = gkmm("N", "T", values.reshape(-1, _NODES), _to_coefficients())
    sizes = np.abs(coefficients, out=coefficients).reshape(*centres.shape, len(_LINES), _NODES).max(axis=2)
    # On p nodes, term p is left out, and each later one is mistaken for an earlier one as well.
    found = 2 * sizes[..., ::-1].cumsum(axis=2)[..., ::-1] - sizes + sizes[..., -2:].sum(axis=2, keepdims=True)
    # A proxy's coordinates are rounded, which matters in a small cell far from the origin.
    slopes = (sizes * np.arange(_NODES) ** 2).sum(axis=2) / halves
    found += (2 * np.finfo(float).eps * reach * slopes)[..., None]
    # If the bound is above all the samples, they may have met only the foot of a peak.
    unseen = np.maximum(1, peaks / np.maximum(values.max(axis=1), -values.min(axis=1)))
    return np.where(halves[..., None] > 0, _SAFETY * unseen[:, None, None] * found, 0)


def _sampled(expression: Expression, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """For each pair, the kernel at each axis, line and node."""
    nearest = np.nan_to_num((np.roll(centres, expression.dimension, axis=1) - centres) / halves).clip(-1, 1)
    b, coordinates = Assembly(), []
    i, j = b.input("i", INT64), b.input("j", INT64)
    for axis, (pull, place) in enumerate(zip(*_lines(expression.dimension), strict=True)):
        centre, half, near = (b.load(x[:, axis], i) for x in (centres, halves, nearest))
        pulled = b.math("multiply", near, b.load(pull, j))
        room = b.math("subtract", b.const(1, centres.dtype), b.math("absolute", pulled))
        coordinates.append(b.math("fma", b.math("fma", room, b.load(place, j), pulled), half, centre))
    values = np.empty((len(centres), len(pull)))
    run(foldless(b.op([expression.at(b, coordinates)[0]]), *values.shape, Store((values,))))
    return values


@cache
def _lines(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate and each sample: its pull towards the other cell, and its place within what that leaves."""
    axes, (pulls, kinds) = 2 * dimension, np.array(_LINES).T
    # Multiples of irrational numbers, which spread evenly from -1 to 1.
    multiples = np.outer(np.sqrt([2, 3, 5, 7, 11, 13][:axes]), np.arange(1, axes * len(_LINES) + 1))
    scattered = (multiples % 1 * 2 - 1).reshape(axes, axes, len(_LINES))
    pull, place = np.empty((2, axes, axes, len(_LINES), _NODES))
    pull[...], place[...] = pulls[:, None], np.choose(kinds, [0, np.sign(scattered), scattered])[..., None]
    pull[range(axes), range(axes)], place[range(axes), range(axes)] = 0, chebyshev_nodes(_NODES)
    return pull.reshape(axes, -1), place.reshape(axes, -1)


@cache
def _to_coefficients() -> np.ndarray:
    """Row k gives coefficient k, up to its sign, from the values at the nodes. The first is doubled, and unused."""
    return 2 / _NODES * np.cos(math.pi / _NODES * np.outer(np.arange(_NODES), np.arange(_NODES) + 0.5))
