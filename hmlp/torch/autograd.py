"""An operation as one of PyTorch's: an opaque operator, inside an `autograd.Function`.

The operator alone would do for `backward`, but `torch.func` does not take its `register_autograd`.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hmlp.gate.device import adopt, on_stream
from hmlp.gradients.operations import Operation

# An operator takes only tensors and plain values, so it finds its operation here.
_OPERATIONS = weakref.WeakValueDictionary[str, Operation]()
_RECORDED: set[Operation] = set()  # Those that a compiled graph may run at any time.


@torch.library.custom_op("hmlp::run", mutates_args=(), device_types="cpu")
def _run(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.from_numpy, _OPERATIONS[key].run([tensor.numpy(force=True) for tensor in inputs])))


@_run.register_kernel("cuda")
def _run_on_gpu(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """On PyTorch's current stream, into PyTorch's own memory."""
    gpu, outputs = inputs[0].device, _empty_outputs(_OPERATIONS[key], inputs[0])
    with on_stream(gpu.index, torch.cuda.current_stream(gpu).cuda_stream):
        views = (
            [adopt(x.detach().resolve_conj().resolve_neg(), "a tensor") for x in each] for each in (inputs, outputs)
        )
        _OPERATIONS[key].fill(*views)
    return outputs


@_run.register_fake
def _shapes(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    _RECORDED.add(operation := _OPERATIONS[key])
    return _empty_outputs(operation, inputs[0])


def _empty_outputs(operation: Operation, like: torch.Tensor) -> list[torch.Tensor]:
    return [like.new_empty(out.shape, dtype=getattr(torch, out.dtype.name)) for out in operation.outputs]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        _OPERATIONS[operation.key] = operation
        return tuple(_run(operation.key, list(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.operation, *tensors = inputs
        ctx.save_for_backward(*tensors, *[output[n] for n in ctx.operation.kept])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *ctx.operation.pullback(apply, ctx.saved_tensors, cotangents, ctx.needs_input_grad[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], operation: Operation, *inputs: torch.Tensor) -> tuple[Any, Any]:
        def member(n: int) -> list[torch.Tensor]:
            return [x if axis is None else x.select(axis, n) for x, axis in zip(inputs, in_dims[1:], strict=True)]

        results = [apply(operation, member(n)) for n in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(operation.outputs)


def together(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    gpu = next((x.device for x in tensors if x.is_cuda), None)
    return [x if gpu is None else x.to(gpu) for x in tensors]


def apply(operation: Operation, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return _Function.apply(operation, *together(inputs))
