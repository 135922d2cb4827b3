"""Checks of gradients in PyTorch."""

import torch
from torch.autograd import gradcheck, gradgradcheck


def tensors(*shapes, seed=0, dtype=torch.float64):
    """Their elements lie between 0.1 and 1.1, where every metric and kernel is smooth."""
    generator = torch.Generator().manual_seed(seed)
    return [(torch.rand(shape, generator=generator, dtype=dtype) + 0.1).requires_grad_() for shape in shapes]


def floats_in(result):
    if isinstance(result, tuple | list):
        return tuple(x for member in result for x in floats_in(member))
    return (result,) if result.is_floating_point() else ()


def check(function, *inputs, twice=True):
    """Against finite differences."""
    torch.manual_seed(0)
    flat = lambda *args: floats_in(function(*args))
    assert gradcheck(flat, inputs, fast_mode=True, check_undefined_grad=False)
    assert not twice or gradgradcheck(flat, inputs, fast_mode=True, check_undefined_grad=False)


def gradients(function, *inputs):
    """For cotangents that follow from the results' sizes."""
    results = [x for x in floats_in(function(*inputs)) if x.requires_grad]
    cotangents = [torch.arange(x.numel()).reshape(x.shape).mul(1.7).cos().add(0.3).to(x) for x in results]
    return torch.autograd.grad(results, inputs, cotangents, materialize_grads=True)


def assert_same_gradients(ours, dense, *inputs, tolerance=1e-9):
    """`dense` is plain PyTorch, and is given the inputs in float64."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for found, expected, given in zip(gradients(ours, *inputs), gradients(dense, *wide), inputs, strict=True):
        assert found.dtype == given.dtype
        size = float(expected.abs().max()) if expected.numel() else 0
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * size + 1e-13)
