"""The public functions of an adapter."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from hmlp.gradients import distances, kernels, products, programs
from hmlp.gradients.calls import Library

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdist": distances.cdist,
    "gkmm": products.gkmm,
    "gkrm": products.gkrm,
    "kernel_logsumexp": kernels.kernel_logsumexp,
    "kernel_matrix": kernels.kernel_matrix,
    "kernel_sum": kernels.kernel_sum,
    "knn": distances.knn,
    "matmul": products.matmul,
    "pairwise": programs.pairwise,
    "pdist": distances.pdist,
}


def described(function: Any, name: str, module: str) -> Callable[..., Any]:
    """Gives an adapter's function the signature of the one of that name, less the library, and a docstring."""
    signature = inspect.signature(FUNCTIONS[name])
    function.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    function.__name__, function.__qualname__, function.__module__ = name, name, module
    function.__doc__ = f"As `hmlp.{name}`, on this library's arrays and with gradients. See docs/gradients.md."
    return function


def public(name: str, library: Library, module: str) -> Callable[..., Any]:
    return described(lambda *args, **options: FUNCTIONS[name](library, *args, **options), name, module)
