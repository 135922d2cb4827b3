"""The built-in metrics.

A metric is a function of the `Space` and of its own parameters that returns a `Formula`. Registering it
under its names makes it work in every function. A parameter named w, V or VI arrives as a checked NumPy array.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from operator import mul
from typing import Any, TypeVar

import numpy as np

from hmlp._distances import embeddings
from hmlp._distances.formula import Formula, Quadratic, Space
from hmlp._euclidean import squares, tame_range
from hmlp._metric import Metric
from hmlp._operands import native
from hmlp._points import magnitudes

Weights = np.ndarray | None
Definition = TypeVar("Definition", bound=Callable[..., Formula])

METRICS: dict[str, Callable[..., Formula]] = {}


def metric(*aliases: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        METRICS.update(dict.fromkeys((definition.__name__, *aliases), definition))
        return definition

    return register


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


def _tame_range(space: Space, power: float, w: Weights) -> tuple[float, float]:
    return tame_range(space.dtype, power, (1, 1) if w is None else magnitudes(w[None]))


# Sums of powers of differences


@metric("euclid", "eu", "e", "l2")
def euclidean(space: Space, w: Weights = None) -> Formula:
    guarded, plain = squares(space.dtype, False, w), squares(space.dtype, True, w)
    return Formula(
        Metric(guarded.op2, opkernel=guarded.root),
        tame=Metric(plain.op2, opkernel=plain.root),
        tame_range=_tame_range(space, 2, w),
        quadratic=Quadratic(w, np.sqrt, np.sqrt),
    )


@metric("sqeuclid", "sqe")
def sqeuclidean(space: Space, w: Weights = None) -> Formula:
    plain = squares(space.dtype, True, w)
    return Formula(Metric(plain.op2), quadratic=Quadratic(w, plain.squared, plain.squared))


@metric("se", "s")
def seuclidean(space: Space, V: Weights = None) -> Formula:
    with np.errstate(divide="ignore", over="ignore"):
        w = 1 / (embeddings.variances(space.population) if V is None else V.astype(np.float64))
    return euclidean(space, w.astype(space.dtype)) if _fits(w, space.dtype) else _in_float64(euclidean, space, w)


def _fits(w: np.ndarray, dtype: np.dtype) -> bool:
    least, greatest = magnitudes(w[None])
    return float(np.finfo(dtype).smallest_normal) <= least and greatest <= float(np.finfo(dtype).max)


def _in_float64(definition: Callable[..., Formula], space: Space, *parameters: Any) -> Formula:
    formula = definition(space._replace(dtype=np.dtype(np.float64)), *parameters)
    return formula._replace(embed=lambda points: points.astype(np.float64, copy=False))


@metric("mahal", "mah")
def mahalanobis(space: Space, VI: Weights = None) -> Formula:
    embed, signs = embeddings.whitening(_inverse_covariance(space) if VI is None else VI, space.population[-1])
    formula = _in_float64(euclidean, space, signs)._replace(embed=embed)
    return formula if signs is None else formula._replace(quadratic=None)


def _inverse_covariance(space: Space) -> np.ndarray:
    count = sum(map(len, space.population))
    if count <= space.dimension:
        raise ValueError(f"VI cannot be estimated from {count} points with {space.dimension} coordinates; pass it")
    covariance = embeddings.covariance(space.population)
    if not np.isfinite(covariance).all():
        raise ValueError("VI cannot be estimated, because the points' covariance is not finite; pass it")
    try:
        return np.linalg.inv(covariance)
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError("VI cannot be estimated, because the covariance is singular; pass it") from None


@metric()
def nan_euclidean(space: Space, squared: bool = False, missing_values: float = math.nan) -> Formula:
    if not isinstance(missing_values, numbers.Real):
        raise TypeError(f"missing_values must be a number, not {type(missing_values).__name__}")
    zero, one, dimension, marker = map(space.dtype.type, (0, 1, space.dimension, missing_values))
    marked_by_nan = math.isnan(marker)

    def present(x: Any, y: Any) -> Any:
        return (x == x) & (y == y) if marked_by_nan else (x != marker) & (y != marker)

    def ops(tame: bool) -> Metric:
        op2, _, root = squares(space.dtype, tame, None, lambda x, y: np.where(present(x, y), x - y, zero))

        def terms(x: Any, y: Any, p: Any) -> Any:
            count = np.where(present(x, y), one, zero)
            return (count, op2(x, y, p)) if tame else (count, *op2(x, y, p))

        def distance(v: Any) -> Any:
            if not tame and not np.finfo(space.dtype).smallest_normal <= v[1] <= limit:
                return root(v[1:]) * np.sqrt(dimension / v[0])
            return v[1] / v[0] * dimension if squared else np.sqrt(v[1] / v[0] * dimension)

        return Metric(terms, opkernel=distance)

    limit = np.finfo(space.dtype).max / max(dimension, 1)
    return Formula(ops(bool(squared)), None, ops(True), _tame_range(space, 2, None))


@metric("cblock", "cb", "c", "manhattan", "l1")
def cityblock(space: Space, w: Weights = None) -> Formula:
    return Formula(Metric(_weighted(lambda x, y: abs(x - y), w)))


@metric("chebychev", "cheby", "cheb", "ch")
def chebyshev(space: Space, w: Weights = None) -> Formula:
    op2 = lambda x, y, p: abs(x - y) if w is None or w[p] > 0 else 0
    return Formula(Metric(op2, np.maximum, init_v=0), finite_op1=max)


@metric("pnorm", "mi", "m")
def minkowski(space: Space, p: float = 2, w: Weights = None) -> Formula:
    if not isinstance(p, numbers.Real) or not float(p) > 0:
        raise ValueError(f"p must be a number greater than 0, not {p!r}")
    if p in (1, 2, math.inf):
        return (cityblock if p == 1 else euclidean if p == 2 else chebyshev)(space, w)
    power, inverse = int(p) if float(p).is_integer() and p < 2**31 else float(p), 1 / float(p)
    tiny, huge = np.finfo(space.dtype).smallest_normal, np.finfo(space.dtype).max
    zero, one = space.dtype.type(0), space.dtype.type(1)

    def term(x: Any, y: Any, p: Any) -> Any:
        return (abs(x - y), one) if w is None else (abs(x - y) if w[p] > 0 else zero, w[p])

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
    return Formula(guarded, None, Metric(term, plain_step, root, zero), _tame_range(space, power, w))


# Angles


@metric("cos")
def cosine(space: Space, w: Weights = None) -> Formula:
    return _angular(space, embeddings.directions(space.dtype, w, centre=False))


@metric("co")
def correlation(space: Space, w: Weights = None, centered: bool = True) -> Formula:
    return _angular(space, embeddings.directions(space.dtype, w, centre=bool(centered)))


def _angular(space: Space, embed: embeddings.Embedding) -> Formula:
    """Between unit vectors, 1 - x·y is exact at right angles, and |x - y|² / 2 is exact at small ones."""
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
    return Formula(Metric(_weighted(mul, w)), descending=True)


# Ratios


@metric()
def braycurtis(space: Space, w: Weights = None) -> Formula:
    return Formula(Metric(_weighted(lambda x, y: (abs(x - y), abs(x + y)), w), opkernel=lambda v: v[0] / v[1]))


@metric()
def canberra(space: Space, w: Weights = None) -> Formula:
    least = np.finfo(space.dtype).smallest_subnormal  # Makes 0 / 0 come out as 0.
    return Formula(Metric(_weighted(lambda x, y: abs(x - y) / max(abs(x) + abs(y), least), w)))


@metric("js")
def jensenshannon(space: Space) -> Formula:
    least = np.finfo(space.dtype).smallest_subnormal

    def term(x: Any, y: Any) -> Any:
        high, low = max(x, y), min(x, y)
        gap = abs(x - y) / max(x + y, least)  # x and y are their mean times 1 ± gap.
        return math.inf if low < 0 else high * np.log1p(gap) + (low * np.log1p(-gap) if gap < 1 else 0)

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
    if packed or all(dtype.kind == "b" for dtype in space.given):
        return _counting(space, w, lambda x, y: (x ^ y,), lambda total, one: one / total, packed)
    total, real = _total(space, w), space.dtype.type
    return Formula(Metric(_weighted(lambda x, y: real(1) if x != y else real(0), w), opkernel=lambda v: v / total))


@metric("jacc", "ja", "j")
def jaccard(space: Space, w: Weights = None, packed: bool = False) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: one / (both + one) if one else one, packed)


@metric()
def dice(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: one / (2 * both + one))


@metric("sokalmichener")
def rogerstanimoto(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, lambda x, y: (x ^ y,), lambda total, one: 2 * one / (total + one))


@metric()
def russellrao(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, lambda x, y: (x & y,), lambda total, both: (total - both) / total)


@metric()
def sokalsneath(space: Space, w: Weights = None) -> Formula:
    return _counting(space, w, _both_and_one, lambda _, both, one: 2 * one / (both + 2 * one))


@metric()
def yule(space: Space, w: Weights = None) -> Formula:
    def distance(total: Any, both: Any, first: Any, second: Any) -> Any:
        discord = first * second
        return 2 * discord / (both * max(total - both - first - second, 0) + discord) if discord else discord

    return _counting(space, w, lambda x, y: (x & y, x & ~y, ~x & y), distance)
