"""Arguments and ops for the tests of Bessel functions, tables and folds, on the host and on a device."""

import numpy as np

BESSEL = "j0 j1 y0 y1 i0 i1 i0e i1e k0 k1 k0e k1e".split()

TABLES = {
    "even": np.linspace(-1.3, 7.1, 41),
    "even float32": np.linspace(0.1, 3, 30, dtype=np.float32),
    "whole": np.arange(-6, 60, 3),
    "nearly even": np.arange(25) + np.random.default_rng(0).uniform(-0.1, 0.1, 25),
    "far from 0": 1e15 + np.arange(20.0),
    "large integers": 2**60 + 2**30 * np.arange(20) + 1,
    "uneven": np.geomspace(1e-3, 50, 37),
    "uneven float32": np.geomspace(0.1, 50, 32, dtype=np.float32),
    "repeated": np.repeat([0.0, 1, 1.5, 4, 9, 9.5], [2, 1, 9, 3, 1, 2]),
    "short": np.array([0.1, 0.2, 0.2, 5], np.float32),
    "infinite": np.array([-np.inf, -1, 3, np.inf]),
    "widest": np.array([-1.5e308, 0, 1.5e308]),
    "two": np.array([2.0, 3]),
    "one": np.array([2.0]),
}

# Opkernels on rows of P and Q. W is square.
ROWS = {
    "dot": lambda P, Q, W: lambda v, i, j: v * (P[i] @ Q[j]),
    "norm": lambda P, Q, W: lambda v, i, j: np.linalg.norm(P[i] - Q[j]) + abs(P[i] - v).max(),
    "nested": lambda P, Q, W: lambda v, i, j: P[i] @ np.tanh(W @ (W @ Q[j])),
    "centred": lambda P, Q, W: lambda v, i, j: np.sum((P[i] - P[i].mean()) * (Q[j] - Q[j].min())),
    "bools": lambda P, Q, W: lambda v, i, j: (P[i] > Q[j]).sum() + (P[i] > 1).any() + (Q[j] > -1).all(),
    "slices": lambda P, Q, W: lambda v, i, j: P[i][1:] @ Q[j][:-1] if v > 0 else np.prod(Q[j][::-1]),
}


def around(table, dtype):
    """The entries, their neighbours, values between and beyond them, and the type's extremes."""
    with np.errstate(all="ignore"):
        wide = table.astype(np.float64)
        x = np.concatenate([table.astype(dtype), np.r_[wide[1:] / 3 + wide[:-1] / 1.5, wide - 2.5, 0].astype(dtype)])
        if x.dtype.kind == "i":
            return np.concatenate([x, x - 1, x + 1, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)])
        extremes = np.array([-np.inf, np.inf, np.nan], dtype)
        return np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf), extremes])


def bessel_arguments(name, dtype, count):
    """Positive ones, at which the function is a normal float."""
    rng, largest = np.random.default_rng(0), 1e9 if name[0] in "jy" or name.endswith("e") else 80
    spread = np.exp(rng.uniform(np.log(1e-9), np.log(largest), count))
    return np.concatenate([rng.uniform(0, 4, count), rng.uniform(4, 30, count // 3), spread, [1, 2, 3]]).astype(dtype)
