"""Chooses the cheapest way through a pair of cells that is accurate enough: proxies on one side, on both or on none."""

from __future__ import annotations

import numpy as np

from hmlp.jit.compiled import cached, internal
from hmlp.summation.proxies import TRANSFER_TIME
from hmlp.summation.translations import MOVING_TIME, PRODUCT_TIME

FEWEST_LANES = 8  # Fewer points or proxies cost as much as these.

_MOST_PROXIES = 3.5  # Of a grid, for each point of its cell. It bounds the memory.
_SHARERS = 16  # About how many pairs use one grid of proxies.


@internal
def _grade(errors: np.ndarray, tolerance: float, flatness: np.ndarray, orders: np.ndarray) -> tuple[int, float]:
    """The least grade that is good enough for a cell, and its number of proxies. If there is none, (0, inf)."""
    for grade in range(1, len(errors)):
        if errors[grade] <= tolerance:
            size = 1.0
            for each in flatness:
                size *= orders[grade, each]
            return grade, size
    return 0, np.inf


@cached
def choose_grades(
    tried: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    repeats: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    tolerances: np.ndarray,
    a_counts: np.ndarray,
    a_flatness: np.ndarray,
    a_parts: np.ndarray,
    b_counts: np.ndarray,
    b_flatness: np.ndarray,
    b_parts: np.ndarray,
    orders: np.ndarray,
    term_time: float,
    value_time: float,
    columns: float,
    grades: np.ndarray,
    errors: np.ndarray,
    times: np.ndarray,
    is_open: np.ndarray,
) -> None:
    """Changes the last four arrays, for those of the `tried` pairs that proxies make cheaper.

    Pair tried[n] has the errors table[rows[n]], and may share its matrix with repeats[n] pairs.
    """
    for n in range(len(tried)):
        pair, of_a, of_b = tried[n], table[rows[n], 0], table[rows[n], 1]
        i, j, tolerance = a[pair], b[pair], tolerances[pair]
        a_count, b_count = max(a_counts[i], FEWEST_LANES), max(b_counts[j], FEWEST_LANES)
        # What each proxy costs in passing values to or from the points, of which a pair bears its share.
        passing = TRANSFER_TIME * columns / _SHARERS
        a_passing, b_passing, direct = passing * a_count, passing * b_count, times[pair]

        a_alone, size = _grade(of_a, tolerance, a_flatness[i], orders)
        on_a = max(size, FEWEST_LANES) * (b_count * term_time + a_passing)
        b_alone, size = _grade(of_b, tolerance, b_flatness[j], orders)
        on_b = max(size, FEWEST_LANES) * (a_count * term_time + b_passing)
        a_grade, a_size = _grade(of_a, tolerance / 2, a_flatness[i], orders)
        b_grade, b_size = _grade(of_b, tolerance / 2, b_flatness[j], orders)
        on_both = max(a_size, FEWEST_LANES) * max(b_size, FEWEST_LANES) * term_time
        if repeats[n]:
            each_term = value_time / repeats[n] + PRODUCT_TIME * columns
            on_both = min(on_both, a_size * b_size * each_term + (a_size + b_size) * (MOVING_TIME * columns))
        on_both += a_size * a_passing + b_size * b_passing

        if a_size > _MOST_PROXIES * a_count or b_size > _MOST_PROXIES * b_count:
            on_both = np.inf
        best = on_both if i == j and on_a == on_b else min(on_a, on_b, on_both)  # A cell against itself is symmetric.
        if is_open[pair]:  # Splitting is better if it may let a side converge, or if proxies save little.
            if (not a_grade and a_parts[i] > 1) or (not b_grade and b_parts[j] > 1) or best > 0.7 * direct:
                continue
        if best >= direct:
            continue
        if best < on_both:  # In a tie, the pair (b, a) must choose the same cell.
            is_on_a = on_a < on_b or (on_a == on_b and i < j)
            a_grade, b_grade = (a_alone, 0) if is_on_a else (0, b_alone)
        grades[0, pair], grades[1, pair], is_open[pair] = a_grade, b_grade, False
        errors[pair], times[pair] = of_a[a_grade] + of_b[b_grade], best
