"""Any matrix-multiply-shaped computation, written in Python, at the speed of a tuned BLAS."""

from hmlp._metric import Metric
from hmlp._paths import shortest_paths
from hmlp._primitives import add, explain, gkmm, gkrm, mul, opC, opN, opT
from hmlp._reference import gkmm_ref, gkrm_ref
from hmlp._semirings import matmul
from hmlp.gkmx.options import Blocking, options
from hmlp.ops.errors import PerformanceWarning

__all__ = [
    "Blocking",
    "Metric",
    "PerformanceWarning",
    "add",
    "explain",
    "gkmm",
    "gkmm_ref",
    "gkrm",
    "gkrm_ref",
    "matmul",
    "mul",
    "opC",
    "opN",
    "opT",
    "options",
    "shortest_paths",
]
