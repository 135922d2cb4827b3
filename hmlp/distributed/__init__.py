"""hmlp's functions on Dask arrays. They take Dask or NumPy arrays, and give lazy Dask arrays."""

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise ImportError("hmlp.distributed needs Dask; install hmlp with its extra, as hmlp[dask]") from error

from hmlp.distributed.distances import cdist, knn
from hmlp.distributed.kernels import kernel_logsumexp, kernel_sum
from hmlp.distributed.primitives import gkmm, gkrm
from hmlp.distributed.programs import pairwise
from hmlp.distributed.semirings import matmul

__all__ = ["cdist", "gkmm", "gkrm", "kernel_logsumexp", "kernel_sum", "knn", "matmul", "pairwise"]
