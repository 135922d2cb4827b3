"""Derives the polynomials of the Bessel functions. Needs mpmath.

python tools/fit_bessel.py > hmlp/ops/bessel_polynomials.py

Each function is expanded in Chebyshev polynomials on its interval. The series is cut where the rest is below
the tolerance, and rewritten in powers. hmlp/ops/bessel.py has the formulas that these are solved from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mpmath as mp

mp.mp.dps = 60
Real = Any  # mpmath.mpf
Fit = tuple[str, Callable[[Real], Real], tuple[int, int]]  # A name, a function and its interval.

NODES = 64
TOLERANCES = {4: 2.0**-28, 8: 2.0**-56}  # Absolute, by the result's size in bytes. The functions are near 1/2.
# Where the series at 0 ends, and how far left of 0 the variable of the other polynomial has its pole.
CUTS = {"j": 2, "k": 1, "i": 3}
POLES = {"j": 2, "k": 1, "i": 7}

besselj, bessely, besseli, besselk = map(functools.cache, (mp.besselj, mp.bessely, mp.besseli, mp.besselk))


def near(name: str, function: Callable[[Real], Real], family: str) -> Fit:
    """A function of x up to the cut, in terms of x^2."""
    return name, lambda square: function(mp.sqrt(square)), (0, CUTS[family] ** 2)


def far(name: str, function: Callable[[Real], Real], family: str) -> Fit:
    """A function of x past the cut, in terms of t = 1 - 2 (cut + pole) / (x + pole)."""
    cut, pole = CUTS[family], POLES[family]
    return name, lambda t: function(2 * (cut + pole) / (1 - t) - pole), (-1, 1)


def fits(n: int) -> Iterator[Fit]:
    j, y, i, k = (functools.partial(function, n) for function in (besselj, bessely, besseli, besselk))

    def second_kind(name: str, function: Any, factor: Any, residue: Real, family: str) -> Iterator[Fit]:
        yield near(f"{name}_log", lambda x: factor(x) / x**n, family)
        yield near(f"{name}_rest", lambda x: (function(x) - mp.log(x) * factor(x) - n * residue / x) / x**n, family)

    yield near("j", lambda x: j(x) / x**n, "j")
    yield near("i", lambda x: i(x) / x**n, "i")
    yield from second_kind("y", y, lambda x: 2 / mp.pi * j(x), -2 / mp.pi, "j")
    yield from second_kind("k", k, lambda x: i(x) if n else -i(x), 1, "k")
    yield far("u", lambda x: mp.sqrt(x) * (j(x) * mp.cos(x) + y(x) * mp.sin(x)), "j")
    yield far("v", lambda x: mp.sqrt(x) * (j(x) * mp.sin(x) - y(x) * mp.cos(x)), "j")
    yield far("k_far", lambda x: mp.sqrt(x) * mp.exp(x) * k(x), "k")
    yield far("i_far", lambda x: mp.sqrt(x) * mp.exp(-x) * i(x), "i")


def chebyshev(function: Callable[[Real], Real], low: int, high: int) -> list[Real]:
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [function(low + (high - low) * (1 + mp.cos(angle)) / 2) for angle in angles]
    return [mp.fdot(values, [mp.cos(n * angle) for angle in angles]) * (2 if n else 1) / NODES for n in range(NODES)]


def in_powers(series: list[Real], low: int, high: int) -> list[float]:
    """By T(n + 1) = 2 t T(n) - T(n - 1), where t = slope * x + offset runs from -1 to 1."""
    slope, offset = mp.mpf(2) / (high - low), mp.mpf(low + high) / (low - high)
    zeros = [0] * len(series)
    rows = [[1, 0, *zeros], [offset, slope, *zeros]]
    while len(rows) < len(series):
        columns = zip(rows[-1], [0, *rows[-1]], rows[-2], strict=False)
        rows.append([2 * (offset * same + slope * lower) - before for same, lower, before in columns])
    return [float(mp.fdot(series, [row[power] for row in rows])) for power in range(len(series))]


def main() -> None:
    print('"""The polynomials of bessel.py, lowest power first. Written by tools/fit_bessel.py.\n')
    print("Each is a Chebyshev series from mpmath's values, cut at an error of 2^-28 for float32 and 2^-56 for")
    print('float64. A key is the name, the order, and the size of the result in bytes.\n"""\n\n# fmt: off\n')
    print(f"CUTS = {CUTS}\nPOLES = {POLES}\n".replace("'", '"'))
    print("POLYNOMIALS: dict[tuple[str, int, int], tuple[float, ...]] = {")
    for order in (0, 1):
        for name, function, interval in fits(order):
            series = chebyshev(function, *interval)
            for size, tolerance in TOLERANCES.items():
                terms = next(n for n in range(NODES - 8) if sum(map(abs, series[n:])) < tolerance)
                numbers = in_powers(series[:terms], *interval)
                lines = [", ".join(map(repr, numbers[n : n + 4])) for n in range(0, terms, 4)]
                print(f'    ("{name}", {order}, {size}): (\n        ' + ",\n        ".join(lines) + "),")
    print("}")


if __name__ == "__main__":
    main()
