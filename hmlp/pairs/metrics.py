"""The built-in metrics.

A metric is a function of the `Space` and of its own parameters that returns a `Formula`. Registering it
under its names makes it work in every function. A parameter named w, V or VI arrives as a checked NumPy array,
and coordinates of weight 0 are already gone. Ops subtract coordinates by `Space.difference`. A metric that
is a function of those differences is named in `OF_DIFFERENCES`, and then works in a periodic box.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np

from hmlp.gate.arrays import native
from hmlp.pairs import embeddings, estimates
from hmlp.pairs.euclidean import guarded_euclidean, safe_range, squared_difference
from hmlp.pairs.formula import Formula, Quadratic, Space
from hmlp.pairs.metric import FunctionMetric, Metric
from hmlp.pairs.names import Registry
from hmlp.pairs.points import central_point, magnitudes
from hmlp.pairs.wide import WIDE, displacements, widened

Weights = np.ndarray | None

METRICS = Registry("metric")
metric = METRICS.register


def _weighted(term: Callable[[Any, Any], Any], w: Weights) -> Callable[..., Any]:
    """An `op2` that scales the term, or each member of a tuple of terms, by its coordinate's weight."""
    if w is None:
        return term

    def op2(x: Any, y: Any, p: Any) -> Any:
        value = term(x, y)
        return tuple([w[p] * member for member in value]) if isinstance(value, tuple) else w[p] * value

    return op2


def _total(space: Space, w: Weights) -> Any:
    """The sum of the weights, rounded as the engine rounds it."""
    return space.dtype.type(space.dimension if w is None or not w.size else np.cumsum(w)[-1])


# Sums of powers of differences


@metric("euclid", "eu", "e", "l2")
def euclidean(space: Space, w: Weights = None) -> Formula:
    return Formula(
        guarded_euclidean(space.dtype, w, space.difference),
        unguarded=Metric(squared_difference(w, space.difference), opkernel=np.sqrt),
        safe_range=safe_range(space.dtype, 2, w),
        quadratic=Quadratic(w, np.sqrt, np.sqrt),
    )


@metric("sqeuclid", "sqe")
def sqeuclidean(space: Space, w: Weights = None) -> Formula:
    return Formula(Metric(squared_difference(w, space.difference)), quadratic=Quadratic(w, lambda s: s, lambda s: s))


@metric("se", "s")
def seuclidean(space: Space, V: Weights = None) -> Formula:
    V = estimates.default("V", space.population) if V is None else V.astype(np.float64)
    for column in np.flatnonzero(V < 1 / np.finfo(np.float64).max):
        raise ValueError(f"V[{column}] is {V[column]:g}, too small to divide by; drop that column if it is constant")
    w = 1 / V
    if space.dtype == np.float64 or _fits(w, space.dtype):
        return euclidean(space, w.astype(space.dtype))
    return euclidean(_in_float64(space), w)._replace(embed=lambda points: points.astype(np.float64, copy=False))


def _fits(w: np.ndarray, dtype: np.dtype) -> bool:
    least, greatest = magnitudes(w[None])
    return float(np.finfo(dtype).smallest_normal) <= least and greatest <= float(np.finfo(dtype).max)


def _in_float64(space: Space) -> Space:
    """For points that an embedding has converted."""
    return space._replace(dtype=np.dtype(np.float64), coordinates=np.dtype(np.float64))


@metric("mahal", "mah")
def mahalanobis(space: Space, VI: Weights = None) -> Formula:
    VI = estimates.default("VI", space.population) if VI is None else VI
    if space.is_periodic:
        return _periodic_mahalanobis(space, VI.astype(np.float64))
    embed, signs = embeddings.whitening(VI, space.population[-1])
    formula = euclidean(_in_float64(space), signs)._replace(embed=embed)
    return formula if signs is None else formula._replace(quadratic=None)


def _periodic_mahalanobis(space: Space, VI: np.ndarray) -> Formula:
    """The box has the original axes, so the points cannot be whitened ahead."""

    def distance(x: Any, y: Any) -> Any:
        d = x - y
        return np.sqrt(d @ (VI @ d))

    origin = np.zeros(space.dimension)
    if space.coordinates == WIDE:
        origin = central_point(space.population[-1], origin.dtype)
    return Formula(FunctionMetric(function=distance, noun="metric"), lambda points: displacements(points, origin))


def _as_stored(marker: Any, given: np.dtype, space: Space) -> Any:
    """The marker as ops see it after an array of dtype `given` has held it: -999.9 is not -999.9 in float32."""
    if given.kind == "f":
        with np.errstate(over="ignore"):
            marker = given.type(marker)
    elif space.coordinates == WIDE and isinstance(marker, numbers.Integral):
        marker = widened(int(marker))
    return space.coordinates.type(marker)


@metric()
def nan_euclidean(space: Space, squared: bool = False, missing_values: float = math.nan) -> Formula:
    if not isinstance(missing_values, numbers.Real):
        raise TypeError(f"missing_values must be a number, not {type(missing_values).__name__}")
    zero, one, dimension = map(space.dtype.type, (0, 1, space.dimension))
    x_marker, y_marker = (_as_stored(missing_values, dtype, space) for dtype in space.given)
    marked_by_nan, difference = math.isnan(missing_values), space.difference

    def present(x: Any, y: Any) -> Any:
        return (x == x) & (y == y) if marked_by_nan else (x != x_marker) & (y != y_marker)

    def gap(x: Any, y: Any) -> Any:
        return np.where(present(x, y), difference(x, y), zero)

    square, guarded = squared_difference(None, gap), guarded_euclidean(space.dtype, None, gap)
    tiny, limit = np.finfo(space.dtype).smallest_normal, np.finfo(space.dtype).max / max(dimension, 1)
    guarded_squares, guarded_root = guarded.op2, guarded.opkernel
    assert guarded_root is not None

    def distance(v: Any) -> Any:
        """v[0] counts the coordinates that are present, and v[1] sums their squares."""
        return v[1] / v[0] * dimension if squared else np.sqrt(v[1] / v[0] * dimension)

    def guarded_distance(v: Any) -> Any:
        return distance(v) if tiny <= v[1] <= limit else guarded_root(v[1:]) * np.sqrt(dimension / v[0])

    plain = Metric(lambda x, y, p: (np.where(present(x, y), one, zero), square(x, y, p)), opkernel=distance)
    if squared:
        return Formula(plain)
    terms = lambda x, y, p: (np.where(present(x, y), one, zero), *guarded_squares(x, y, p))
    return Formula(Metric(terms, opkernel=guarded_distance), unguarded=plain, safe_range=safe_range(space.dtype))


@metric("cblock", "cb", "c", "manhattan", "l1")
def cityblock(space: Space, w: Weights = None) -> Formula:
    difference = space.difference
    return Formula(Metric(_weighted(lambda x, y: abs(difference(x, y)), w)))


@metric("chebychev", "cheby", "cheb", "ch")
def chebyshev(space: Space, w: Weights = None) -> Formula:
    difference = space.difference
    return Formula(Metric(lambda x, y: abs(difference(x, y)), np.maximum, init_v=0), finite_op1=max)


@metric("pnorm", "mi", "m")
def minkowski(space: Space, p: float = 2, w: Weights = None) -> Formula:
    if not isinstance(p, numbers.Real) or not float(p) > 0:
        raise ValueError(f"p must be a number greater than 0, not {p!r}")
    if simpler := {1: cityblock, 2: euclidean, math.inf: chebyshev}.get(float(p)):
        return simpler(space, w)
    power, inverse = int(p) if float(p).is_integer() and p < 2**31 else float(p), 1 / float(p)
    tiny, huge = np.finfo(space.dtype).smallest_normal, np.finfo(space.dtype).max
    zero, one, difference = space.dtype.type(0), space.dtype.type(1), space.difference

    def term(x: Any, y: Any, p: Any) -> Any:
        return abs(difference(x, y)), one if w is None else w[p]

    def plain_step(total: Any, term: Any) -> Any:
        return total + term[0] ** power * term[1]

    def guarded_step(v: Any, term: Any) -> Any:
        """Also sums the powers relative to the greatest difference so far, which cannot overflow."""
        (plain, scale, total), (size, weight) = v, term
        ratio = (min(size, scale) / max(size, scale) if size != scale else one) ** power
        total = total * ratio + weight if size > scale else total + ratio * weight
        return plain_step(plain, term), max(scale, size), total

    def root(total: Any, scale: Any = 1) -> Any:
        return np.float64(total) ** inverse * scale

    def guarded_root(v: Any) -> Any:
        plain, scale, total = v
        return root(*((total, scale) if plain < tiny or plain > huge else (plain, one)))

    guarded = Metric(term, guarded_step, guarded_root, (zero, zero, zero))
    return Formula(
        guarded, unguarded=Metric(term, plain_step, root, zero), safe_range=safe_range(space.dtype, power, w)
    )


# Angles


@metric("cos")
def cosine(space: Space, w: Weights = None) -> Formula:
    formula = _angular(space, embeddings.directions(space.dtype, w, centre=False))
    return formula._replace(unit_dtype=space.dtype if w is None else None)


@metric("co")
def correlation(space: Space, w: Weights = None, centered: bool = True) -> Formula:
    return _angular(space, embeddings.directions(space.dtype, w, centre=bool(centered)))


def _angular(space: Space, embed: embeddings.Embedding) -> Formula:
    """Between unit vectors, 1 - x·y is exact at right angles, and |x - y|² / 2 is exact at small ones."""
    if not space.dimension:  # There is only the origin.
        return Formula(Metric(mul, opkernel=lambda v: v * math.nan), embed)
    small = 0.125  # Below it, the first loses over three bits to cancellation.
    error = (space.dimension + 8) * float(np.finfo(space.dtype).eps)  # The most by which the two differ.
    ops = Metric(
        lambda x, y: (x * y, (x - y) * (x - y)),
        opkernel=lambda v: v[1] / 2 if 1 - v[0] < small else min(1 - v[0], 2),
    )
    floor = lambda s: np.minimum(s / 2, np.clip(s / 2 - error, small, 2))
    return Formula(ops, embed, quadratic=Quadratic(None, floor, lambda s: s / 2, small))


@metric()
def haversine(space: Space) -> Formula:
    if space.dimension != 2:
        raise ValueError(f"haversine takes (latitude, longitude) in radians, not {space.dimension} coordinates")

    def angle(v: Any) -> Any:
        north, east = np.sin(v[0] / 2), np.sin(v[1] / 2)
        return 2 * np.arcsin(np.sqrt(min(abs(north * north + v[2] * east * east), 1)))

    terms = lambda x, y, p: (x - y if p == 0 else 0, x - y if p == 1 else 0, x * y if p == 2 else 0)
    return Formula(Metric(terms, opkernel=angle), embeddings.with_cosine_of_latitude(space.dtype))


@metric()
def inner_product(space: Space, w: Weights = None) -> Formula:
    return Formula(Metric(_weighted(lambda x, y: x.real * y.real, w)), descending=True, is_product=w is None)


# Ratios


def _share(part: Any, whole: Any) -> Any:
    """With 0 / 0 as 0: points that differ in nothing are not apart, even if they are all zeros."""
    return part / whole if part else part


@metric()
def braycurtis(space: Space, w: Weights = None) -> Formula:
    difference, is_wide = space.difference, space.coordinates == WIDE
    terms = lambda x, y: (abs(difference(x, y)), abs(difference(x, -y) if is_wide else x + y))
    return Formula(Metric(_weighted(terms, w), opkernel=lambda v: _share(*v)))


@metric()
def canberra(space: Space, w: Weights = None) -> Formula:
    least = np.finfo(space.dtype).smallest_subnormal  # Makes 0 / 0 come out as 0.
    difference = space.difference
    term = lambda x, y: abs(difference(x, y)) / max(abs(x.real) + abs(y.real), least)
    return Formula(Metric(_weighted(term, w)))


@metric("js")
def jensenshannon(space: Space) -> Formula:
    least = np.finfo(space.dtype).smallest_subnormal

    def term(x: Any, y: Any) -> Any:
        high, low = max(x, y), min(x, y)
        gap = abs(x - y) / max(x + y, least)  # x and y are their mean times 1 ± gap.
        if low < 0:
            return math.inf
        return high * np.log1p(gap) + (low * np.log1p(-gap) if gap < 1 else 0)

    return Formula(Metric(term, opkernel=lambda v: np.sqrt(max(v, 0) / 2)), embeddings.distributions(space.dtype))


# Counts of coordinates. Any value but 0 is true.


def _counting(
    space: Space,
    w: Weights,
    cases: Callable[[Any, Any], Any],
    distance: Callable[..., Any],
    packed: bool = False,
) -> Formula:
    """`cases` picks coordinates by bitwise logic. `distance` takes how many there are in all, and of each case."""
    total = _total(space, w) * (_word_size(space, w) if packed else 1)
    real = space.dtype.type
    finish = lambda v: distance(total, *[real(count) for count in v])
    if w is not None:
        return Formula(Metric(_weighted(lambda x, y: cases(x != 0, y != 0), w), opkernel=finish))
    counts = lambda x, y: tuple([np.int64(np.bitwise_count(case)) for case in cases(x, y)])
    return Formula(Metric(counts, opkernel=finish), embeddings.long_words if packed else embeddings.bits)


def _word_size(space: Space, w: Weights) -> int:
    x, y = map(native, space.given)
    if x.kind != "u" or x != y:
        raise TypeError(f"with packed=True, X and Y must have one unsigned integer dtype, not {x} and {y}")
    if w is not None:
        raise ValueError("w cannot be combined with packed=True; unpack the bits with numpy.unpackbits")
    return 8 * x.itemsize


def _both_and_one(x: Any, y: Any) -> Any:
    return x & y, x ^ y


@metric("matching", "hamm", "ha", "h")
def hamming(space: Space, w: Weights = None, packed: bool = False) -> Formula:
    if packed and space.is_periodic:
        raise ValueError("boxsize cannot be combined with packed=True, whose words are not coordinates")
    if packed or (all(dtype.kind == "b" for dtype in space.given) and not space.is_periodic):
        return _counting(space, w, lambda x, y: (x ^ y,), lambda total, one: _share(one, total), packed)
    total, real, difference = _total(space, w), space.dtype.type, space.difference
    differs = lambda x, y: real(1) if x != y else real(0)
    if space.is_periodic:
        differs = lambda x, y: real(1) if x != y and difference(x, y) != 0 else real(0)
    return Formula(Metric(_weighted(differs, w), opkernel=lambda v: _share(v, total)))


@metric("jacc", "ja", "j")
def jaccard(space: Space, w: Weights = None, packed: bool = False) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: _share(one, both + one), packed)


@metric()
def dice(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: _share(one, 2 * both + one))


@metric("sokalmichener")
def rogerstanimoto(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, lambda x, y: (x ^ y,), lambda total, one: _share(2 * one, total + one))


@metric()
def russellrao(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, lambda x, y: (x & y,), lambda total, both: _share(total - both, total))


@metric()
def sokalsneath(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: _share(2 * one, both + 2 * one))


@metric()
def yule(space: Space, w: Weights = None) -> Formula:
    def distance(total: Any, both: Any, first: Any, second: Any) -> Any:
        discord = first * second
        return _share(2 * discord, both * max(total - both - first - second, 0) + discord)

    return _counting(space, w, lambda x, y: (x & y, x & ~y, ~x & y), distance)


OF_DIFFERENCES = {
    euclidean,
    sqeuclidean,
    seuclidean,
    mahalanobis,
    nan_euclidean,
    cityblock,
    chebyshev,
    minkowski,
    hamming,
}
