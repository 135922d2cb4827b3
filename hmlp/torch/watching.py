"""Notices, while an op is traced, what PyTorch would do to a gradient behind the tracer's back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hmlp.ops.recorder import Recorder

_TO_NUMBERS = (torch.Tensor.__float__, torch.Tensor.__complex__, torch.Tensor.item, torch.Tensor.tolist)


class _NoNumbers(TorchFunctionMode):
    """The tracer itself answers an op's own `float(gamma)`. This sees the rest, such as one in a property."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _TO_NUMBERS and args[0].requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{self._name} turns a tensor into Python numbers, which would lose its gradient; "
                "compute with the tensor itself, or with its .detach()"
            )
        return function(*args, **(kwargs or {}))


@contextmanager
def watching(r: Recorder) -> Iterator[None]:
    if not torch.is_grad_enabled():
        yield
        return
    plain = r.symbol

    def symbol(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            raise TypeError(f"{r.name} computes under torch.no_grad, which a trace cannot follow; use .detach()")
        return plain(*args)

    r.symbol = symbol
    with _NoNumbers(r.name):
        yield
