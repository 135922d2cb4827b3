"""Derives the coefficients of the vector elementary functions. Needs mpmath.

python tools/fit_polynomials.py > hmlp/microkernels/math/polynomials.py
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp

mp.mp.dps = 80
Real = Any  # mpmath.mpf


class Fit(NamedTuple):
    """function(x) = head(x) + x**power * P(x**step) for x in `interval`, with the least relative error."""

    formula: str
    function: Callable[[Real], Real]
    head: Callable[[Real], Real]
    power: int
    step: int
    interval: tuple[float, float]
    terms: tuple[int, ...]  # For float32 and float64, or for a single use.


def twice_atanh(s: Real) -> Real:
    return 2 * mp.atanh(s)


# Each interval is a little wider than the exact reduction gives, for the rounding in the real one.
HALF_LN2, ROOT2_RATIO, QUARTER_PI = (-0.34662, 0.34661), (0, 0.17158), (0, 0.7855)
ATANH = "2 atanh(s) = 2s + s^3 P(s^2)", twice_atanh, lambda s: 2 * s, 3, 2
FITS = {
    "EXP": Fit("exp(r) = 1 + r P(r)", mp.exp, lambda r: 1, 1, 1, HALF_LN2, (5, 10)),
    "EXPM1": Fit("exp(r) - 1 = r + r^2 P(r)", mp.expm1, lambda r: r, 2, 1, HALF_LN2, (5, 10)),
    "LOG": Fit(*ATANH, ROOT2_RATIO, (3, 7)),
    "LOG_TO_TWO": Fit(*ATANH, (0, 0.33334), (4, 10)),
    "LOG_FOR_POWER32": Fit(*ATANH, ROOT2_RATIO, (4,)),
    "LOG_FOR_POWER64": Fit(
        "2 atanh(s) = 2s + 2s^3/3 + s^5 P(s^2)",
        twice_atanh,
        lambda s: 2 * s + 2 * s**3 / 3,
        5,
        2,
        ROOT2_RATIO,
        (7,),
    ),
    "SIN": Fit("sin(r) = r + r^3 P(r^2)", mp.sin, lambda r: r, 3, 2, QUARTER_PI, (3, 6)),
    "COS": Fit("cos(r) = 1 - r^2/2 + r^4 P(r^2)", mp.cos, lambda r: 1 - r * r / 2, 4, 2, QUARTER_PI, (3, 6)),
    "ARCTAN": Fit("atan(t) = t + t^3 P(t^2)", mp.atan, lambda t: t, 3, 2, (0, 0.41422), (5, 11)),
    "ARCSIN": Fit("asin(t) = t + t^3 P(t^2)", mp.asin, lambda t: t, 3, 2, (0, 0.5), (5, 12)),
}


def minimax(fit: Fit, terms: int) -> tuple[list[float], float]:
    """Lawson's iteration: least squares, with the weight moving to wherever the error is largest."""
    low, high, count = *map(mp.mpf, fit.interval), 150
    points = [low + (high - low) * mp.sin(mp.pi * (n + 0.5) / (2 * count)) ** 2 for n in range(count)]
    rows = [[x ** (fit.power + fit.step * n) / fit.function(x) for n in range(terms)] for x in points]
    wanted = [1 - fit.head(x) / fit.function(x) for x in points]
    weights = [mp.mpf(1)] * count
    for _ in range(60):
        scaled = [[weight * row[n] for weight, row in zip(weights, rows, strict=True)] for n in range(terms)]
        normal = [[mp.fdot(left, right) for right in zip(*rows, strict=True)] for left in scaled]
        solution = list(mp.lu_solve(normal, [mp.fdot(left, wanted) for left in scaled]))
        errors = [abs(mp.fdot(row, solution) - y) for row, y in zip(rows, wanted, strict=True)]
        worst = max(errors)
        weights = [weight * error / worst for weight, error in zip(weights, errors, strict=True)]
    return [float(x) for x in solution], float(mp.log(worst, 2))


def parts(number: Real, length: int, count: int) -> tuple[float, ...]:
    """Floats that sum to the number. All but the last have `length` significant bits."""
    if count == 1:
        return (float(number),)
    with mp.workprec(length):
        first = +number
    return float(first), *parts(number - first, length, count - 1)


def main() -> None:
    print('"""Polynomials, lowest power first, and split constants. Written by tools/fit_polynomials.py.\n')
    print('A dict holds the float32 and the float64 version under their sizes in bytes.\n"""\n\n# fmt: off')
    for name, fit in FITS.items():
        found = [minimax(fit, terms) for terms in fit.terms]
        errors = " and ".join(f"2^{error:.1f}" for _, error in found)
        print(f"\n# {fit.formula} on {list(fit.interval)}; relative error {errors}.")
        labels = [f"{name} = "] if len(found) == 1 else ["    4: ", "    8: "]
        texts = []
        for label, (numbers, _) in zip(labels, found, strict=True):
            lines = [", ".join(map(repr, numbers[n : n + 4])) for n in range(0, len(numbers), 4)]
            texts.append(label + "(" + (",\n" + " " * 8).join(lines) + ")")
        print(texts[0] if len(texts) == 1 else f"{name} = {{\n" + ",\n".join(texts) + ",\n}")
    print("\n# The leading parts are short, so that their products with other short numbers are exact.")
    for name, number in {"LN2": mp.ln2, "LOG10_2": mp.log10(2), "LOG10_E": 1 / mp.ln10}.items():
        print(f"{name} = {{4: {parts(+number, 12, 2)}, 8: {parts(+number, 26, 2)}}}")
    print(f"HALF_PI = {{\n    4: {parts(mp.pi / 2, 33, 2)},\n    8: {parts(mp.pi / 2, 33, 4)},\n}}")
    print(f"QUARTER_PI = {{4: {parts(mp.pi / 4, 21, 2)}, 8: {parts(mp.pi / 4, 50, 2)}}}")
    print(f"TWO_THIRDS = {parts(mp.mpf(2) / 3, 14, 2)}")


if __name__ == "__main__":
    main()
