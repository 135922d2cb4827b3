"""Level-3 BLAS against SciPy's, and Strassen's method against our classical product."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg.blas

import hmlp.blas
from bench.harness import Peer, Race, Rows

LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


def random_matrix(n: int, dtype: str, seed: int) -> np.ndarray:
    """In Fortran order, so that SciPy does not copy it."""
    parts = np.random.default_rng(seed).standard_normal((2, n, n))
    return np.asfortranarray(parts[0] + 1j * parts[1] if dtype.startswith("complex") else parts[0], dtype)


def routine(name: str, dtype: str, n: int, **flags: Any) -> Race:
    a, b = random_matrix(n, dtype, 0), random_matrix(n, dtype, 1)
    if name == "trsm":
        a[np.diag_indices(n)] += 2 * np.sqrt(n)  # Well conditioned, so that the solutions can be compared.
    operands = (a,) if name in ("syrk", "herk") else (a, b)
    ours, theirs = getattr(hmlp.blas, name), getattr(scipy.linalg.blas, LETTERS[dtype] + name)
    return Race(
        lambda: ours(1.5, *operands, **flags),
        [Peer("SciPy", lambda: theirs(1.5, *operands, **flags), target=0.9 if name == "gemm" else 0.8)],
    )


def strassen(n: int) -> Race:
    A, B = random_matrix(n, "float64", 0).T, random_matrix(n, "float64", 1).T
    product = partial(hmlp.gkmm, hmlp.opN, hmlp.opN)
    for choice in (False, True):
        product(A[:600, :600], B[:600, :600], strassen=choice)
    return Race(
        lambda: product(A, B, strassen=True),
        [Peer("our classical product", lambda: product(A, B), target=1.05, is_ours=True)],
    )


ROWS: Rows = {
    f"{name} {dtype} n={n}": partial(routine, name, dtype, n)
    for name in hmlp.blas.__all__
    for dtype in LETTERS
    if name not in ("hemm", "herk") or dtype.startswith("complex")
    for n in (1300, 2000)
}
ROWS["trsm from the right float64 n=2000"] = partial(routine, "trsm", "float64", 2000, side=1)
ROWS["strassen float64 n=6000"] = partial(strassen, 6000)
