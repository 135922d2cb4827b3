"""A simulated GPU, which stands in for CuPy where there is no device.

It runs the generated CUDA source itself, compiled for the CPU, and its arrays refuse what CuPy's do. So it checks the
kernels' logic and that nothing mixes the two memories. It says nothing of speed, streams or NVIDIA's own arithmetic.
"""

from types import SimpleNamespace

import numpy as np

from tests.support.simulator import kernels
from tests.support.simulator.arrays import Device, asarray, asnumpy, broadcast_to, current_device, empty, ndarray

__all__ = ["asarray", "asnumpy", "broadcast_to", "cuda", "empty", "full", "ndarray", "ones", "zeros"]


def full(shape, value, dtype=None):
    return ndarray(np.full(shape, value, dtype))


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


cuda = SimpleNamespace(
    Device=Device,
    runtime=SimpleNamespace(getDevice=current_device, getDeviceCount=lambda: 2),
    Module=kernels.Module,
    compiler=SimpleNamespace(compile_using_nvrtc=kernels.compiled),
    driver=SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8, funcSetAttribute=kernels.allow_shared),
)
