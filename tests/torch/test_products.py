"""`gkmm` and `gkrm`: each known fold, every shape of operand, and what is refused."""

import math
import operator

import numpy as np
import pytest
import torch

import hmlp
import hmlp.torch as ht
from tests.support.gradients import assert_same_gradients, check, tensors

FOLDS = {"add": operator.add, "mul": operator.mul, "min": min, "max": np.maximum, "logaddexp": np.logaddexp}


@pytest.mark.parametrize("name", FOLDS)
def test_each_op1(name):
    def ours(A, B, w, s):
        op2, opkernel = lambda a, b, p: w[p] * (a - b) ** 2, lambda v, i, j: np.tanh(s * v + j)
        return ht.gkmm("N", "T", A, B, op1=FOLDS[name], op2=op2, opkernel=opkernel, init_v=0.02)

    check(ours, *tensors((4, 6), (3, 6), 6, ()))


@pytest.mark.parametrize("name", FOLDS)
@pytest.mark.parametrize("init_c", [None, 2.1])
def test_each_opreduce(name, init_c):
    ours = lambda A, B: ht.gkrm("N", "N", A, B, opreduce=FOLDS[name], init_c=init_c, mask=lambda i, j: i != j)
    check(ours, *tensors((4, 6), (6, 5)), twice=init_c is None)


def test_a_product_over_j_with_zeros():
    A = torch.tensor([[1.0], [0.0], [2.0]], dtype=torch.float64, requires_grad=True)
    B = torch.tensor([[-1.0, 3.0, -1.0, -2.0]], dtype=torch.float64, requires_grad=True)
    check(lambda A, B: ht.gkrm("N", "N", A, B, op2=operator.add, opreduce=operator.mul), A, B)


def test_tuples():
    A, B = tensors((4, 6), (6, 5))
    viterbi = {"op1": max, "op2": lambda a, b, p: (a + b, p), "init_v": (-math.inf, -1)}
    nearest = {"opkernel": lambda v, i, j: (np.floor(v), v * v, j), "opreduce": min, "init_c": (math.inf, 0.0, -1)}
    check(lambda A, B: ht.gkmm("N", "N", A, B, **viterbi), A, B, twice=False)
    check(lambda A, B: ht.gkrm("N", "N", A, B, **nearest), A, B, twice=False)
    check(lambda A, B: ht.gkmm("N", "N", A, B, op2=lambda a, b: (a * b, a * a), opkernel=lambda v: v[0] / v[1]), A, B)


@pytest.mark.parametrize(
    ("a", "b"),
    [((6,), (6,)), ((6,), (6, 5)), ((4, 6), (6,)), ((2, 1, 4, 6), (3, 6, 5)), ((2, 4, 6), (6,)), ((4, 0), (0, 5))],
)
def test_shapes(a, b):
    A, B = tensors(a, b)
    torch.testing.assert_close(ht.matmul(A, B), A @ B)
    assert_same_gradients(ht.matmul, torch.matmul, A, B)
    assert_same_gradients(lambda A, B: ht.gkmm("N", "N", A, B), torch.matmul, A, B)
    assert_same_gradients(lambda A, B: ht.gkrm("N", "N", A, B), lambda A, B: (A @ B).sum(-1), A, B)


def test_lists_and_transposes():
    inputs = tensors((6, 4), (5, 6), (3, 2), (7, 3))
    ours = lambda A, B, C, D: ht.gkmm("T", "T", [A, C], [B, D], opkernel=lambda v, i, j, batch: v * (batch + 2))
    assert_same_gradients(ours, lambda A, B, C, D: [2 * A.T @ B.T, 3 * C.T @ D.T], *inputs)


def test_dtypes_in_either_librarys_terms():
    A, B = tensors((4, 6), (6, 5), dtype=torch.float32)
    ours = lambda A, B: ht.gkmm("N", "N", A, B, acc_dtype=torch.float64, dtype=np.float16)
    assert ours(A, B).dtype == torch.float16
    assert_same_gradients(ours, torch.matmul, A, B, tolerance=1e-3)


def collatz(v):
    while v > 1:
        v /= 2
    return v


@pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op1": lambda v, t: v / 2 + t, "init_v": 0.0}, "needs op1 to be add"),
        ({"opreduce": lambda c, x: c / 2 + x, "init_c": 0.0}, "needs opreduce to be add"),
        ({"opkernel": collatz}, "opkernel cannot be vectorised"),
        ({"opkernel": lambda v: np.exp(1j * v).real}, "complex"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name(options, message):
    A, B = tensors((4, 6), (6, 5))
    result = ht.gkrm("N", "N", A, B, **options)
    np.testing.assert_array_equal(result.detach(), hmlp.gkrm("N", "N", A.detach(), B.detach(), **options))
    with pytest.raises(TypeError, match=message):
        result.sum().backward()


def test_complex_operands_run_but_have_no_gradient():
    A = torch.tensor([[1 + 2j, 3j]], requires_grad=True)
    result = ht.gkmm("N", "C", A, A)
    assert result.item() == 14
    with pytest.raises(TypeError, match="complex"):
        result.real.sum().backward()
