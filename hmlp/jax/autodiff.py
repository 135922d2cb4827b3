"""An operation as one of JAX's: a callback on XLA's own buffers, with a custom reverse rule.

The callback never calls JAX, which could deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.dlpack
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from hmlp.gate.device import adopt, library, on_stream
from hmlp.gate.host import is_on_cuda
from hmlp.gate.outputs import allocate
from hmlp.gradients.operations import Operation


def _fill(operation: Operation, context: Any, outs: Sequence[Any], *inputs: Any) -> None:
    if not is_on_cuda(outs[0], "the result"):
        return operation.fill(list(map(np.asarray, inputs)), list(map(np.asarray, outs)))
    with on_stream(outs[0].__dlpack_device__()[1], context.stream):
        operation.fill(*[list(map(library().asarray, each)) for each in (inputs, outs)])


def device_of(array: jax.Array) -> Any:
    """Of an array that is not traced. One that is spread over several of the CPU's devices can still be read whole."""
    device, *others = array.devices()
    if device.platform not in ("cpu", "gpu") or (others and device.platform != "cpu"):
        raise TypeError(f"hmlp.jax runs on the CPU or on one GPU, but an array is on {array.devices()}")
    return device


def _run_now(operation: Operation, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """As in JAX, an array that is committed to its device decides where. Of the others, one on a GPU does."""
    device = device_of(max(inputs, key=lambda x: (x.committed, device_of(x).platform != "cpu")))
    if device.platform == "cpu":
        return [jax.device_put(x, device, may_alias=True) for x in operation.run(list(map(np.asarray, inputs)))]
    with library().cuda.Device(device.local_hardware_id):
        values = [adopt(jax.device_put(x, device), "an array") for x in inputs]
        operation.fill(values, outs := [allocate(out.shape, out.dtype, like=values[0]) for out in operation.outputs])
        # JAX would give CuPy's memory back while kernels that read it are still queued, so it gets copies.
        return jax.block_until_ready([jax.numpy.array(jax.dlpack.from_dlpack(out), copy=True) for out in outs])


def _run(operation: Operation, *inputs: jax.Array) -> list[jax.Array]:
    if not any(isinstance(x, jax.core.Tracer) for x in inputs):  # A callback would be compiled anew for each call.
        return _run_now(operation, inputs)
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
