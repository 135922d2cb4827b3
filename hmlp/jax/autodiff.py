"""An operation as one of JAX's: a callback on XLA's own buffers, with a custom reverse rule.

The callback never calls JAX, which could deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from hmlp.gate.host import is_on_cuda
from hmlp.gradients.operations import Operation

_ON_THE_CPU = "hmlp.jax runs on the CPU; move the arrays there with jax.device_put"


def require_cpu(array: jax.Array, name: str) -> None:
    if any(device.platform != "cpu" for device in array.devices()):
        raise TypeError(f"{name} is on an accelerator, but {_ON_THE_CPU}")


def _fill(operation: Operation, context: Any, outs: Sequence[Any], *inputs: Any) -> None:
    if is_on_cuda(outs[0], "the result"):
        raise TypeError(f"the function was compiled for a GPU, but {_ON_THE_CPU}")
    buffers = list(map(np.asarray, outs))
    for buffer, result in zip(buffers, operation.run(list(map(np.asarray, inputs)), buffers), strict=True):
        if not np.may_share_memory(buffer, result):
            buffer[...] = result


def _run(operation: Operation, *inputs: jax.Array) -> list[jax.Array]:
    if not any(isinstance(x, jax.core.Tracer) for x in inputs):  # A callback would be compiled anew for each call.
        for array in inputs:
            require_cpu(array, "an argument")
        results, device = operation.run(list(map(np.asarray, inputs))), next(iter(inputs[0].devices()))
        return [jax.device_put(result, device, may_alias=True) for result in results]
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in operation.outputs]
    return buffer_callback(partial(_fill, operation), shapes, vmap_method="sequential")(*inputs)


def apply(operation: Operation, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    function = jax.custom_vjp(lambda *arrays: _run(operation, *arrays))

    def forward(*primals: Any) -> tuple[Any, Any]:
        arrays = [primal.value for primal in primals]
        results = function(*arrays)
        wanted = [() if primal.perturbed else None for primal in primals]  # In the tree's structure, so not traced.
        return results, ([*arrays, *[results[n] for n in operation.kept]], wanted)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        saved, wanted = residuals
        cotangents = [None if type(x) is SymbolicZero else x for x in cotangents]
        return tuple(operation.pullback(apply, saved, cotangents, [x is not None for x in wanted]))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*inputs)
