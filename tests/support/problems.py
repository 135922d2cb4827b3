"""Strategies and small problems for tests below the public functions."""

import numpy as np
from hypothesis import strategies as st

import hmlp
from hmlp.ops.algebra import gkmm_algebra
from hmlp.problem.problem import Operand, Problem

F32 = np.dtype("f4")
sizes = st.integers(1, 70)
seeds = st.integers(0, 2**32)
blockings = st.builds(hmlp.Blocking, mc=st.integers(1, 20), nc=st.integers(1, 40), kc=st.integers(1, 20))


def whole_numbers(seed, *shapes, dtype=F32):
    """Sums of these are exact in any order. Each array is in C or Fortran order."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(-4, 5, shape), dtype, order=rng.choice(["C", "F"])) for shape in shapes]


def product(a, b, sink, **ops):
    return Problem(gkmm_algebra(a.dtype, b.dtype, **ops), Operand((a,)), Operand((b,)), sink)
