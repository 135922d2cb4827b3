"""strassen=True against the classical product. Small whole numbers make both exact."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
from hmlp import add, gkmm, opC, opN, opT
from hmlp.products import strassen


def whole(*shape, dtype=np.float64, seed=0):
    parts = np.random.default_rng([seed, *shape]).integers(-9, 10, (2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def agree(*args, **options):
    result, expected = gkmm(*args, strassen=True, **options), gkmm(*args, **options)
    for pair in zip(result, expected, strict=True) if isinstance(result, tuple | list) else [(result, expected)]:
        np.testing.assert_array_equal(*pair, strict=True)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40), st.booleans(), st.sampled_from("CF"))
def test_any_shape(m, n, k, transposed, order):
    A, B, out = whole(m, k), whole(k, n, seed=1), np.full((m, n), np.nan, order=order)
    with hmlp.options(blocking=hmlp.Blocking(kc=4)):
        gkmm(opT if transposed else opN, opN, A.T.copy() if transposed else A, B, out=out, strassen=True)
    np.testing.assert_array_equal(out, A @ B)


def test_conjugated_operands():
    A, B = whole(51, 7, dtype=np.complex64), whole(9, 51, dtype=np.complex64)
    np.testing.assert_array_equal(gkmm(opC, opC, A, B, strassen=True), A.conj().T @ B.conj().T)


def test_operands_are_widened_before_they_are_summed():
    A = 14 * whole(6, 50, dtype=np.int8)
    agree(opN, opT, A, whole(7, 50, dtype=np.float32))
    agree(opN, opT, A, A, acc_dtype=np.float32)


def test_lambdas_that_add_and_multiply_are_accepted():
    agree(opN, opT, whole(6, 50), whole(7, 50), op1=lambda v, x: v + x, op2=lambda a, b: b * a)


def test_init_and_opkernel_apply_once_with_true_indices():
    A, B = whole(2, 1, 7, 51), whole(3, 51, 9)
    agree(opN, opN, A, B, init_v=5.0, opkernel=lambda v, i, j, batch: (v * v + i, 10 * j + batch))


def test_lists():
    A, B = [whole(4, 50), whole(7, 41)], [whole(50, 5), whole(41, 2)]
    agree(opN, opN, A, B, opkernel=lambda v, i, j, batch: v + batch)


def test_an_output_that_cannot_hold_the_accumulators(monkeypatch):
    monkeypatch.setattr(strassen, "_PANEL_BYTES", 6 * 9 * 8)
    agree(opN, opN, 1e6 * whole(19, 50), whole(50, 9), opkernel=lambda v, i, j: v % 7 + i, dtype=np.int8)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "f4"])
def test_accumulate(dtype):
    A, B, C = whole(7, 50), whole(50, 9), whole(7, 9, dtype=dtype)
    expected = C + A @ B
    gkmm(opN, opN, A, B, out=C, accumulate=True, strassen=True)
    np.testing.assert_array_equal(C, expected)


def test_out_may_overlap_what_is_read():
    A = whole(51, 51)
    expected = A @ A + 2 * A
    gkmm(opN, opN, A, A, opkernel=lambda v, i, j: v + 2 * A[i, j], out=A, strassen=True)
    np.testing.assert_array_equal(A, expected)


def test_rounding_is_strassens_and_within_its_bound():
    k = 200
    A, B = np.random.default_rng(0).standard_normal((2, k, k), np.float32)
    A[: k // 2] *= 1e6
    exact, u = A.astype(float) @ B, np.finfo(np.float32).eps / 2
    error = abs(gkmm(opN, opN, A, B, strassen=True) - exact)
    assert error.max() <= (3 * k**2 + 25 * k) * u * abs(A).max() * abs(B).max()
    assert (error > k * u * (abs(A) @ abs(B))).any()


def test_no_quadrant_is_stored():
    A, out = whole(1000, 1000), np.empty((1000, 1000))
    with hmlp.options(blocking=hmlp.Blocking(mc=48, nc=96, kc=64), threads=1):
        gkmm(opN, opN, A, A, out=out, strassen=True)
        tracemalloc.start()
        gkmm(opN, opN, A, A, out=out, strassen=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < A.nbytes / 8


@pytest.mark.parametrize(
    ("dtype", "ops"),
    [
        (np.int32, {}),
        (np.int32, {"init_v": np.float64(0)}),
        (bool, {}),
        (float, {"op1": min}),
        (float, {"op2": add}),
        (float, {"op2": lambda a, b: a * a}),
        (float, {"op2": lambda a, b: a * b * 2}),
        (float, {"op2": lambda a, b: a * b + 1}),
        (float, {"op2": lambda a, b: np.int8(a) * b}),
        (float, {"op2": lambda a, b: (a * b, a)}),
        (float, {"op1": lambda v, x: x - v, "init_v": 0.0}),
    ],
)
def test_other_ops_and_dtypes_are_refused(dtype, ops):
    A = np.ones((2, 2), dtype)
    with pytest.raises(ValueError, match="strassen"):
        gkmm(opN, opN, A, A, strassen=True, **ops)
