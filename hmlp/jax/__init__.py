"""hmlp's functions on JAX's arrays, with gradients. See docs/gradients.md."""

from hmlp.gradients import interface as _interface
from hmlp.jax.library import LIBRARY as _LIBRARY

__all__ = sorted(_interface.FUNCTIONS)

cdist = _interface.public("cdist", _LIBRARY, __name__)
gkmm = _interface.public("gkmm", _LIBRARY, __name__)
gkrm = _interface.public("gkrm", _LIBRARY, __name__)
kernel_logsumexp = _interface.public("kernel_logsumexp", _LIBRARY, __name__)
kernel_matrix = _interface.public("kernel_matrix", _LIBRARY, __name__)
kernel_sum = _interface.public("kernel_sum", _LIBRARY, __name__)
knn = _interface.public("knn", _LIBRARY, __name__)
matmul = _interface.public("matmul", _LIBRARY, __name__)
pairwise = _interface.public("pairwise", _LIBRARY, __name__)
pdist = _interface.public("pdist", _LIBRARY, __name__)
