"""Any matrix-multiply-shaped computation, written in Python, at the speed of a tuned BLAS."""

from hmlp._metric import Metric
from hmlp.ops.errors import PerformanceWarning

__all__ = ["Metric", "PerformanceWarning"]
