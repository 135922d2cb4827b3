"""Any matrix-multiply-shaped computation, written in Python, at the speed of a tuned BLAS."""

from hmlp.ops.errors import PerformanceWarning

__all__ = ["PerformanceWarning"]
