"""Level-3 BLAS on hmlp's engine, with the signatures of `scipy.linalg.blas` and no type letter."""

from hmlp.blas._products import gemm, hemm, herk, symm, syrk
from hmlp.blas._solve import trsm

__all__ = ["gemm", "hemm", "herk", "symm", "syrk", "trsm"]
