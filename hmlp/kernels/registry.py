"""The kernels by name. Each is a function of a `Setting`; its keywords are the kernel's parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hmlp.distances.embeddings import directions
from hmlp.gate.arrays import Array, as_array, same_device
from hmlp.kernels.exponents import split_exponent
from hmlp.kernels.terms import Kernel, Term
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.graph import Algebra
from hmlp.pairs.euclidean import Squares, is_tame, squares
from hmlp.pairs.metric import Metric
from hmlp.pairs.names import suggestion
from hmlp.pairs.points import magnitudes, operand, pieces, result_dtype, working_dtype
from hmlp.pairs.problems import algebra_of
from hmlp.pairs.wide import WIDE, coordinate_dtype, subtraction
from hmlp.problem.problem import Operand

PER_DIMENSION = None  # The default gamma of some of scikit-learn's kernels: 1 / d.


class Setting(NamedTuple):
    """The points, and the dtype in which their kernel is computed."""

    X: Array
    Y: Array
    dtype: np.dtype
    extreme: bool = False  # Whether distances matter whose squares are beyond the dtype.
    rescaled: bool = False  # Whether values matter that are beyond the dtype.
    wide: bool = False  # Whether ops see the points as `WIDE`.

    @property
    def coordinates(self) -> np.dtype:
        return WIDE if self.wide else self.dtype

    def squares(self, *, tame: bool) -> Squares:
        return squares(self.dtype, tame, None, subtraction(self.coordinates))

    def widened(self) -> Setting:
        return self._replace(dtype=np.dtype(np.float64))

    def kernel(self, op2: Callable[..., Any], finish: Any = None, **parts: Term) -> Kernel:
        measure = gkmm_algebra(self.coordinates, self.coordinates, op2=op2, opkernel=finish)
        a, b = operand(self.X, self.coordinates), operand(self.Y, self.coordinates)
        return Kernel(measure, a, b, self.dtype, parts.get("factor"), parts.get("exponent"), decays=True)

    def of_product(self, factor: Callable[[Any], Any]) -> Kernel:
        return self._replace(wide=False).kernel(lambda x, y: x * y, factor=lambda t, i, j: factor(t))

    def of_distance(self, **parts: Term) -> Kernel:
        ops = self.squares(tame=not self.extreme)
        return self.kernel(ops.op2, ops.root, **parts)

    def of_square(self, gamma: Any, factor: Callable[[Any], Any]) -> Kernel:
        """A function of the square of gamma times the distance."""
        if self.extreme:
            rate = self.rates(gamma, lambda g: g)
            return self.of_distance(factor=lambda t, i, j: factor((rate(j) * t) ** 2))
        rate = self.rates(gamma, lambda g: g * g)
        return self.kernel(self.squares(tame=True).op2, factor=lambda t, i, j: factor(rate(j) * t))

    def is_tame(self, *, near: bool = False) -> bool:
        """Whether no squared distance overflows and, with `near`, none underflows."""
        ranges = map(magnitudes, (self.X,) if self.X is self.Y else (self.X, self.Y))
        return is_tame(self.dtype, *((low if near else 1.0, high) for low, high in ranges))

    def scalar(self, value: Any, name: str) -> Any:
        """As a NumPy scalar, which is a run-time parameter whatever its value."""
        return self.dtype.type(_number(value, name))

    def rate(self, gamma: Any) -> Any:
        return self.dtype.type(_number(gamma, "gamma", least=0))

    def rates(self, gamma: Any, form: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """From j to `form` of that column's gamma, worked out in float64."""
        if np.isscalar(gamma) or getattr(gamma, "ndim", 1) == 0:
            rate = self.dtype.type(form(_number(gamma, "gamma", least=0)))
            return lambda j: rate
        gamma = per_row(gamma, "gamma", self.Y).astype(np.float64)
        if not (np.isfinite(gamma) & (gamma >= 0)).all():
            raise ValueError("gamma must be finite and at least 0 for every row of Y")
        rates = form(gamma).astype(self.dtype)
        return lambda j: rates[j]


def linear(on: Setting) -> Kernel:
    return on.of_product(lambda t: t)


def polynomial(on: Setting, *, degree: Any = 3, gamma: Any = PER_DIMENSION, coef0: Any = 1) -> Kernel:
    on = on.widened() if on.rescaled else on  # A power soon leaves float32, where its logarithm does not.
    scale, offset = on.rate(gamma), on.scalar(coef0, "coef0")
    degree = _number(degree, "degree", least=0)
    power = int(degree) if degree.is_integer() and degree < 2**31 else degree
    return on.of_product(lambda t: (scale * t + offset) ** power)


def sigmoid(on: Setting, *, gamma: Any = PER_DIMENSION, coef0: Any = 1) -> Kernel:
    scale, offset = on.rate(gamma), on.scalar(coef0, "coef0")
    return on.of_product(lambda t: np.tanh(scale * t + offset))


def cosine(on: Setting) -> Kernel:
    return linear(on)._replace(a=_directions(on.X, on.dtype), b=_directions(on.Y, on.dtype))


def additive_chi2(on: Setting) -> Kernel:
    return on.kernel(_chi2_term(on), factor=lambda t, i, j: -t)


def chi2(on: Setting, *, gamma: Any = 1.0) -> Kernel:
    rate = -on.rate(gamma)
    return on.kernel(_chi2_term(on), exponent=lambda t, i, j: rate * t)


def rbf(on: Setting, *, gamma: Any = PER_DIMENSION) -> Kernel:
    rate = on.rates(gamma, lambda g: -g)
    if on.extreme:
        return on.of_distance(exponent=lambda t, i, j: rate(j) * t * t)
    return on.kernel(on.squares(tame=True).op2, exponent=lambda t, i, j: rate(j) * t)


def laplacian(on: Setting, *, gamma: Any = PER_DIMENSION) -> Kernel:
    rate, difference = on.rates(gamma, lambda g: -g), subtraction(on.coordinates)
    return on.kernel(lambda x, y: abs(difference(x, y)), exponent=lambda t, i, j: rate(j) * t)


def exponential(on: Setting, *, gamma: Any = 1.0) -> Kernel:
    return matern(on, gamma=gamma, nu=0.5)


def matern(on: Setting, *, gamma: Any = 1.0, nu: Any = 1.5) -> Kernel:
    if _number(nu, "nu") not in (0.5, 1.5, 2.5):
        raise ValueError(f"nu must be 0.5, 1.5 or 2.5, not {nu}")
    rate = on.rates(gamma, lambda g: -math.sqrt(2 * nu) * g)
    kernel = on.of_distance(exponent=lambda t, i, j: rate(j) * t)
    far = -100 / np.finfo(on.dtype).eps  # From here on the exponent's rounding hides the polynomial.
    third = on.dtype.type(1 / 3)

    def first_order(t: Any, i: Any, j: Any) -> Any:
        return 1 - max(rate(j) * t, far)

    def second_order(t: Any, i: Any, j: Any) -> Any:
        s = max(rate(j) * t, far)
        return 1 - s + s * s * third

    return kernel._replace(factor={0.5: None, 1.5: first_order, 2.5: second_order}[float(nu)])


def epanechnikov(on: Setting, *, gamma: Any = 1.0) -> Kernel:
    return on.of_square(gamma, lambda s2: max(1 - s2, 0))


def quartic(on: Setting, *, gamma: Any = 1.0) -> Kernel:
    return on.of_square(gamma, lambda s2: max(1 - s2, 0) ** 2)


def multiquadric(on: Setting, *, gamma: Any = 1.0) -> Kernel:
    if on.is_tame() and not on.extreme:
        return on.of_square(gamma, lambda s2: np.sqrt(1 + s2))
    rate = on.rates(gamma, lambda g: g)
    return on._replace(extreme=True).of_distance(factor=lambda t, i, j: np.hypot(1, rate(j) * t))


def coulomb(on: Setting) -> Kernel:
    if not on.is_tame(near=True):
        on = on.widened()
        on = on._replace(extreme=not on.is_tame(near=True))
    return on.of_distance(factor=lambda t, i, j: t if t == 0 else 1 / t)


KERNELS: dict[str, Callable[..., Kernel]] = {"poly": polynomial} | {
    kernel.__name__: kernel
    for kernel in (
        *(linear, polynomial, sigmoid, cosine, additive_chi2, chi2, rbf, laplacian),
        *(exponential, matern, epanechnikov, quartic, multiquadric, coulomb),
    )
}


def parameters(name: Any) -> Mapping[str, Any]:
    """The named kernel's parameters with their defaults."""
    if callable(name):
        raise TypeError(
            "kernel cannot be a function of whole rows; describe it coordinate by coordinate with hmlp.Metric"
        )
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a name or a hmlp.Metric, not {type(name).__name__}")
    if name not in KERNELS:
        names = ", ".join(sorted(KERNELS))
        raise ValueError(f"kernel {name!r} is unknown{suggestion(name, KERNELS)}; use a hmlp.Metric or one of {names}")
    return KERNELS[name].__kwdefaults__ or {}


def describe(
    X: Array, Y: Array, kernel: Any, params: Mapping[str, Any], *weights: Array, rescaled: bool = False
) -> tuple[Kernel, np.dtype]:
    """The kernel on checked points, and the dtype of its sums with `weights`.

    `rescaled` says that values too small for the dtype will count, and with them huge distances.
    """
    if isinstance(kernel, Metric):
        return _users(X, Y, kernel, params, weights, rescaled)
    known = parameters(kernel)
    for name in params.keys() - known.keys():
        raise TypeError(f"the {kernel} kernel has no parameter {name!r}; it takes {', '.join(known) or 'none'}")
    dtype = result_dtype(X, Y, *weights)
    params = {**known, **params}
    if "gamma" in params and params["gamma"] is None:
        params["gamma"] = known["gamma"] or 1 / max(1, X.shape[1])
    working = working_dtype(np.finfo(dtype).dtype, X.shape[1])
    on = Setting(X, Y, working, rescaled=rescaled, wide=coordinate_dtype(working, X, Y) == WIDE)
    gamma = as_array(params.get("gamma", 1.0), "gamma", device=True)
    sizes = abs(gamma).astype(np.float64)

    def is_extreme(on: Setting) -> bool:
        """Whether gamma's square, or that of a distance which counts, comes close to leaving the dtype."""
        greatest = float(np.finfo(on.dtype).max) ** 0.4
        if ((sizes > greatest) | ((sizes > 0) & (sizes < 1 / greatest))).any():
            return True
        return (rescaled or not sizes.all()) and not on.is_tame()

    if is_extreme(on):
        on = on.widened()
        on = on._replace(extreme=is_extreme(on))
    return KERNELS[kernel](on, **params), dtype


def per_row(values: Any, name: str, Y: Array, *, columns: bool = False) -> Array:
    """Checks one real number for each row of Y or, with `columns`, one or several numbers of any kind."""
    values = as_array(values, name, device=True)
    if values.shape[:1] != (len(Y),) or values.ndim > 1 + columns:
        shapes = f"({len(Y)},)" + f" or ({len(Y)}, r)" * columns
        raise ValueError(f"{name} must have shape {shapes}, to match the rows of Y, but has shape {values.shape}")
    if values.dtype.kind == "c" and not columns:
        raise TypeError(f"{name} must be real, but has dtype {values.dtype}")
    same_device(**{"X": Y, name: values})
    return values


def own_measure(X: Array, Y: Array, metric: Metric, dtype: np.dtype | None = None) -> Algebra:
    measure = algebra_of(metric, X.dtype, Y.dtype, dtype)
    if measure.is_tuple:
        raise TypeError("kernel is a Metric that gives a tuple; give it an opkernel that returns one number")
    return measure


def _users(
    X: Array, Y: Array, metric: Metric, params: Mapping[str, Any], weights: tuple[Array, ...], rescaled: bool
) -> tuple[Kernel, np.dtype]:
    for name in params:
        raise TypeError(f"a Metric has no parameter {name!r}; let its ops capture the value")
    measure = own_measure(X, Y, metric)
    (value,) = measure.dtypes
    dtype = np.result_type(value if value.kind in "fc" else np.float64, *(w.dtype for w in weights))
    real = np.result_type(np.finfo(dtype).dtype, np.float32)
    working = np.result_type(real, np.complex64) if value.kind == "c" else real
    a, b, convert = Operand((X,)), Operand((Y,)), working.type
    finish = split_exponent(measure.finish) if rescaled else None
    if finish is None:
        return Kernel(measure, a, b, working, lambda t, i, j: convert(t)), dtype
    to_real, greatest = real.type, np.finfo(real).max

    def exponent(t: Any, i: Any, j: Any) -> Any:
        """Never inf, which could not be subtracted from itself. A term that is 0 must not be a row's peak."""
        return np.minimum(to_real(t[1]), greatest) - (math.inf if t[0] == 0 else 0)

    measure = measure._replace(finish=finish, dtypes=finish.graph.dtypes, is_tuple=True)
    return Kernel(measure, a, b, working, lambda t, i, j: convert(t[0]), exponent), dtype


def _number(value: Any, name: str, least: float = -math.inf) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be one real number for this kernel, not {type(value).__name__}")
    if not (math.isfinite(value) and float(value) >= least):
        raise ValueError(f"{name} must be finite{f' and at least {least}' * (least > -math.inf)}, not {value}")
    return float(value)


def _chi2_term(on: Setting) -> Callable[[Any, Any], Any]:
    """The op2 of the chi-squared kernels, once it is known that no coordinate is negative."""
    for name, points in (("X", on.X), ("Y", on.Y)):
        for start, piece in pieces(points):
            if (piece < 0).any():
                row = start + int((piece < 0).any(axis=1).argmax())
                raise ValueError(f"the chi-squared kernels take no negative values, but {name} has one in row {row}")

    difference = subtraction(on.coordinates)

    def term(x: Any, y: Any) -> Any:
        total, gap = x.real + y.real, difference(x, y)
        return total if total == 0 else gap * (gap / total)

    return term if on.is_tame() else lambda x, y: 2 * term(x / 2, y / 2)  # x + y could overflow.


def _directions(points: Array, dtype: np.dtype) -> Operand:
    """Unit vectors. The origin stays where it is."""
    units = directions(dtype, None, centre=False)(points)
    units[~points.any(axis=1)] = 0
    return Operand((units,))
