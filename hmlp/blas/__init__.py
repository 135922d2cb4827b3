"""Level-3 BLAS on hmlp's engine, with the signatures of `scipy.linalg.blas` and no type letter."""

from hmlp.blas.products import gemm, hemm, herk, symm, syrk
from hmlp.blas.solve import trsm

__all__ = ["gemm", "hemm", "herk", "symm", "syrk", "trsm"]
