"""Any matrix-multiply-shaped computation, written in Python, at the speed of a tuned BLAS."""

import importlib as _importlib
import typing as _typing

from hmlp.distances.matrices import cdist, pdist
from hmlp.explanation import explain
from hmlp.gkmx.settings import Blocking, options
from hmlp.kernels.functions import kernel_logsumexp, kernel_matrix, kernel_sum
from hmlp.neighbors.functions import Neighbors, knn, radius_neighbors
from hmlp.ops.errors import PerformanceWarning
from hmlp.pairs.metric import Metric
from hmlp.products.primitives import add, gkmm, gkrm, mul, opC, opN, opT
from hmlp.programs.function import Histogram, TopK, pairwise
from hmlp.reference import gkmm_ref, gkrm_ref, pairwise_ref
from hmlp.semirings import closure, matmul, scan, shortest_paths

if _typing.TYPE_CHECKING:
    from hmlp.kernels.linear_operator import KernelOperator

__all__ = [
    "Blocking",
    "Histogram",
    "KernelOperator",
    "Metric",
    "Neighbors",
    "PerformanceWarning",
    "TopK",
    "add",
    "cdist",
    "closure",
    "explain",
    "gkmm",
    "gkmm_ref",
    "gkrm",
    "gkrm_ref",
    "kernel_logsumexp",
    "kernel_matrix",
    "kernel_sum",
    "knn",
    "matmul",
    "mul",
    "opC",
    "opN",
    "opT",
    "options",
    "pairwise",
    "pairwise_ref",
    "pdist",
    "radius_neighbors",
    "scan",
    "shortest_paths",
]


def __getattr__(name: str) -> _typing.Any:
    """Imports on demand the parts that need SciPy, scikit-learn, Dask, PyTorch or JAX."""
    if name == "KernelOperator":
        return _importlib.import_module("hmlp.kernels.linear_operator").KernelOperator
    if name in ("blas", "distributed", "estimators", "jax", "torch"):
        return _importlib.import_module(f"hmlp.{name}")
    raise AttributeError(f"module 'hmlp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
