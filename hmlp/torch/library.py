"""What the shared code needs to know of PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hmlp.torch import autograd, spellings, watching

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}


class Torch:
    xp: Any = torch
    functions, methods = spellings.FUNCTIONS, spellings.METHODS
    apply, watching = staticmethod(autograd.apply), staticmethod(watching.watching)
    is_recording, together = staticmethod(torch.is_grad_enabled), staticmethod(autograd.together)

    def is_tensor(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def is_function(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module) or str(getattr(value, "__module__", "")).partition(".")[0] == "torch"

    def layers(self, function: Any) -> Sequence[Any]:
        if not isinstance(function, torch.nn.Module) or type(function).__call__ is not torch.nn.Module.__call__:
            return ()
        if function._forward_hooks or function._forward_pre_hooks:  # Only PyTorch's own call runs those.
            return ()
        return list(function) if type(function) is torch.nn.Sequential else [function.forward]

    def is_weak(self, tensor: Any) -> bool:
        return True

    def readable(self, tensor: Any, name: str) -> tuple[Any, np.dtype]:
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            raise TypeError(f"{name} is on {tensor.device}, but hmlp.torch runs on the CPU or CUDA; use .cpu()")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse or nested; convert it with .to_dense() or .unbind()")
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to a bool, integer, float or complex dtype")
        return tensor, _DTYPES[tensor.dtype]

    def numpy_dtype(self, dtype: Any) -> Any:
        if isinstance(dtype, tuple | list):
            return tuple(map(self.numpy_dtype, dtype))
        return _DTYPES.get(dtype, dtype) if isinstance(dtype, torch.dtype) else dtype

    def of_numpy(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array)

    def device_of(self, tensor: Any) -> str | None:
        """PyTorch lets a number on the CPU meet tensors anywhere."""
        return None if tensor.is_meta or (tensor.is_cpu and not tensor.ndim) else str(tensor.device)

    def constant(self, tensor: Any, name: str) -> np.ndarray:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{name} requires a gradient, but there is none by it; pass it with .detach()")
        return np.array(tensor.tolist(), self.readable(tensor, name)[1]).reshape(tuple(tensor.shape))

    def held(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def split(self, tensor: Any, sizes: Sequence[int]) -> Sequence[Any]:
        return tensor.split(sizes)

    def narrowed(self, tensor: Any) -> Any:
        return tensor.bfloat16()


LIBRARY = Torch()
