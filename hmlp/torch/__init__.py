"""hmlp's functions on PyTorch's tensors, with gradients. See docs/gradients.md."""

from hmlp.gradients.interface import FUNCTIONS as _FUNCTIONS
from hmlp.torch.compiling import public as _public

__all__ = sorted(_FUNCTIONS)

cdist = _public("cdist")
gkmm = _public("gkmm")
gkrm = _public("gkrm")
kernel_logsumexp = _public("kernel_logsumexp")
kernel_matrix = _public("kernel_matrix")
kernel_sum = _public("kernel_sum")
knn = _public("knn")
matmul = _public("matmul")
pairwise = _public("pairwise")
pdist = _public("pdist")
