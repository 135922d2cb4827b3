"""The public functions as `torch.compile` sees them. It never looks inside one.

It records a call on plain arguments in its graph, and leaves one with a user's function, or with a tensor
that must be a constant, to Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from hmlp.gradients import interface
from hmlp.torch.library import LIBRARY

_CONSTANTS = ("boxsize", "blocks", "k", "p", "degree", "nu", "init_v", "init_c")  # Their contents shape the graph.


def _is_plain(x: Any, name: str = "") -> bool:
    if isinstance(x, list | tuple):
        return all([_is_plain(member, name) for member in x])
    if isinstance(x, torch.Tensor):
        return name not in _CONSTANTS
    return x is None or isinstance(x, str | int | float | torch.dtype)


def _fixed(x: Any) -> Any:
    """A graph is compiled again when such a number changes."""
    if isinstance(x, list | tuple):
        return type(x)(map(_fixed, x))
    return guard_scalar(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x


def public(name: str) -> Callable[..., Any]:
    function = interface.public(name, LIBRARY, "hmlp.torch")
    left_out = torch.compiler.disable(function)

    @torch.compiler.allow_in_graph
    def recorded(*args: Any, **options: Any) -> Any:
        return function(*_fixed(args), **{key: _fixed(value) for key, value in options.items()})

    def call(*args: Any, **options: Any) -> Any:
        is_recorded = torch.compiler.is_compiling() and _is_plain(args)
        if not (is_recorded and all([_is_plain(value, key) for key, value in options.items()])):
            return left_out(*args, **options)
        if isinstance(options.get("gamma"), float):  # As a tensor it may change from call to call.
            options["gamma"] = torch.ones((), dtype=torch.float64) * options["gamma"]
        return recorded(*args, **options)

    return interface.described(call, name, "hmlp.torch")
