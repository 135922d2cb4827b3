"""Bfloat16 from any library is read as the float32 numbers that it stands for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hmlp
from hmlp.gate.arrays import as_array

# The low 16 bits are 0, so bfloat16 holds these exactly.
SINGLES = (np.random.default_rng(0).random((6, 6), np.float32).view(np.uint32) >> 16 << 16).view(np.float32)


def ml_dtypes(singles):
    return singles.astype(pytest.importorskip("ml_dtypes").bfloat16)


def torch(singles):
    return pytest.importorskip("torch").tensor(singles).bfloat16()


def jax(singles):
    return pytest.importorskip("jax.numpy").asarray(singles, "bfloat16")


libraries = pytest.mark.parametrize("library", [ml_dtypes, torch, jax])
CALLS = {
    "gkmm": lambda x: hmlp.gkmm("T", "N", x, x),
    "gkmm_ref": lambda x: hmlp.gkmm_ref("T", "N", x, x),
    "matmul": lambda x: hmlp.matmul(x, x, "min_plus"),
    "gemm": lambda x: hmlp.blas.gemm(x[0, 0], x, x),
    "cdist": lambda x: hmlp.cdist(x.T, x, w=x[0]),
    "cdist of rows": lambda x: hmlp.cdist([x[0], x[1]], x),
    "knn": lambda x: hmlp.knn(x, k=2)[0],
    "Neighbors": lambda x: hmlp.Neighbors(x).knn(x, 2)[0],
    "kernel_sum": lambda x: hmlp.kernel_sum(x, x, x),
    "pairwise": lambda x: hmlp.pairwise(lambda a, b: a @ b, x, x, "max"),
    "a captured array": lambda x: hmlp.pairwise(lambda a, b, i, j: a @ b * x[i, j] + x[j] @ a, SINGLES),
    "a captured number": lambda x: (lambda s: hmlp.gkmm("N", "N", SINGLES, SINGLES, opkernel=lambda v: v * s))(x[0, 1]),
    "a ragged batch": lambda x: hmlp.cdist([x[:2], x], x)[0],
    "Dask": lambda x: pytest.importorskip("hmlp.distributed").cdist(x).compute(),
}


@libraries
@pytest.mark.parametrize("call", CALLS)
def test_results_are_those_of_float32(library, call):
    assert_array_equal(CALLS[call](library(SINGLES)), CALLS[call](SINGLES), strict=True)


def test_every_number_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(pytest.importorskip("ml_dtypes").bfloat16)
    assert_array_equal(as_array(halves[::-1], "x"), halves[::-1].astype(np.float32), strict=True)


def test_a_broadcast_axis_takes_no_memory():
    assert as_array(np.broadcast_to(ml_dtypes(SINGLES[0]), (2**40, 6)), "x").strides == (0, 4)


def test_it_is_not_written():
    with pytest.raises(TypeError, match="out is bfloat16"):
        hmlp.cdist(SINGLES, out=ml_dtypes(SINGLES))


def test_a_gradient_is_not_dropped():
    with pytest.raises(TypeError, match="grad"):
        hmlp.cdist(torch(SINGLES).requires_grad_())


def test_a_lazy_array():
    lazy = pytest.importorskip("dask.array").from_array(ml_dtypes(SINGLES), chunks=4)
    assert_array_equal(hmlp.distributed.cdist(lazy).compute(), hmlp.cdist(SINGLES), strict=True)
