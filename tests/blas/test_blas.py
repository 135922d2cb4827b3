"""hmlp.blas against scipy.linalg.blas, on sizes that straddle tiny blocks."""

from itertools import product

import numpy as np
import pytest
import scipy.linalg.blas
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
from hmlp import blas
from hmlp.microkernels.substitution import MAX_ROWS as BLOCK

LETTERS = {np.float32: "s", np.float64: "d", np.complex64: "c", np.complex128: "z"}
precisions = pytest.mark.parametrize("dtype", LETTERS)


@pytest.fixture(autouse=True)
def tiny_blocks():
    with hmlp.options(blocking=hmlp.Blocking(kc=8)):
        yield


def is_complex(dtype):
    return np.dtype(dtype).kind == "c"


def random(shape, dtype=np.float64, seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asfortranarray(parts[0] + 1j * parts[1] if is_complex(dtype) else parts[0], dtype)


def scalars(dtype):
    return (0.7 - 0.4j, -1.3 + 0.2j) if is_complex(dtype) else (0.7, -1.3)


def outside(n, lower):
    return np.tri(n, k=-1, dtype=bool).T if lower else np.tri(n, k=-1, dtype=bool)


def agree(name, dtype, *args, **flags):
    """Compares with SciPy, checks that no argument changed, and gives our result."""
    real_name = name if is_complex(dtype) else name.replace("he", "sy")
    expected = getattr(scipy.linalg.blas, LETTERS[dtype] + real_name)(*args, **flags)
    before = [np.copy(arg) for arg in args]
    result = getattr(blas, name)(*args, **flags)
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    tolerance = 100 * np.finfo(dtype).eps * scale
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, strict=True, err_msg=str(flags))
    assert result.flags.f_contiguous
    for arg, copy in zip(args, before, strict=True):
        np.testing.assert_array_equal(arg, copy)
    return result


@precisions
def test_gemm_with_every_flag(dtype):
    alpha, beta = scalars(dtype)
    for (m, n, k), trans_a, trans_b in product([(1, 1, 1), (37, 19, 17), (5, 50, 8)], range(3), range(3)):
        a, b = random((k, m) if trans_a else (m, k), dtype), random((n, k) if trans_b else (k, n), dtype, 1)
        agree("gemm", dtype, alpha, a, b, beta, random((m, n), dtype, 2), trans_a, trans_b)


@precisions
@pytest.mark.parametrize("name", ["symm", "hemm"])
def test_symm_and_hemm_with_every_flag(name, dtype):
    alpha, beta = scalars(dtype)
    for shape, side, lower in product([(1, 1), (37, 19), (8, 50)], (0, 1), (0, 1)):
        a = random((shape[side],) * 2, dtype)
        a[outside(len(a), lower)] = np.nan
        if name == "hemm" and is_complex(dtype):
            np.fill_diagonal(a.imag, np.nan)
        b, c = random(shape, dtype, 1), random(shape, dtype, 2)
        assert np.isfinite(agree(name, dtype, alpha, a, b, beta, c, side, lower)).all()


@precisions
@pytest.mark.parametrize("name", ["syrk", "herk"])
def test_syrk_and_herk_with_every_flag(name, dtype):
    alpha, beta = scalars(dtype if name == "syrk" else float)
    transposes = (0, 1, 2) if not is_complex(dtype) else (0, 1) if name == "syrk" else (0, 2)
    for (n, k), trans, lower in product([(1, 1), (37, 17), (50, 8)], transposes, (0, 1)):
        a, c = random((k, n) if trans else (n, k), dtype), random((n, n), dtype, 2)
        result = agree(name, dtype, alpha, a, beta, c, trans, lower)
        np.testing.assert_array_equal(result[outside(n, lower)], c[outside(n, lower)])
        if name == "herk":
            assert not result.diagonal().imag.any()


@precisions
def test_trsm_with_every_flag(dtype):
    sizes = [(1, 1), (BLOCK, 3), (BLOCK + 1, 65), (2 * BLOCK + 7, 19)]
    for (n, count), side, lower, trans_a, diag in product(sizes, (0, 1), (0, 1), range(3), (0, 1)):
        a = random((n, n), dtype) / n
        np.fill_diagonal(a, np.nan if diag else random((n,), dtype) / 4 + 2)
        a[outside(n, lower)] = np.nan
        b = random((count, n) if side else (n, count), dtype, 1)
        assert np.isfinite(agree("trsm", dtype, scalars(dtype)[0], a, b, side, lower, trans_a, diag)).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_any_size_and_thread_count(m, n, threads, side, lower):
    b, c = random((m, n), seed=1), random((m, n), seed=2)
    a = random((b.shape[side],) * 2) / b.shape[side] + np.eye(b.shape[side])
    with hmlp.options(threads=threads):
        agree("gemm", np.float64, 0.5, b, c, trans_b=1)
        agree("symm", np.float64, 0.5, a, b, 2.0, c, side=side, lower=lower)
        agree("syrk", np.float64, 0.5, b, trans=side, lower=lower)
        agree("trsm", np.float64, 0.5, a, b, side=side, lower=lower)


@pytest.mark.parametrize("name", ["gemm", "symm", "syrk", "herk"])
@pytest.mark.parametrize(("alpha", "beta"), [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)])
def test_what_a_zero_scales_is_not_read(name, alpha, beta):
    dtype = np.complex128 if name == "herk" else np.float64
    nan = np.full((9, 9), np.nan, dtype)
    a, c = random((9, 9), dtype) if alpha else nan, random((9, 9), dtype, 2) if beta else nan
    count, written = (1, np.triu) if name.endswith("rk") else (2, np.asarray)
    # SciPy gets zeros for the NaNs: with AVX-512, OpenBLAS's small products do read what alpha = 0 scales.
    expected = agree(name, dtype, alpha, *[np.nan_to_num(a)] * count, beta, np.nan_to_num(c))
    result = getattr(blas, name)(alpha, *[a] * count, beta, c)
    np.testing.assert_array_equal(written(result), written(expected))
    assert np.isfinite(written(result)).all()


def test_trsm_with_alpha_zero_reads_nothing():
    nan = np.full((3, 3), np.nan)
    np.testing.assert_array_equal(blas.trsm(0, nan, nan), np.zeros((3, 3)))


def test_empty_operands():
    empty = np.empty((2, 0))
    np.testing.assert_array_equal(blas.gemm(np.nan, empty, empty.T), np.zeros((2, 2)))
    np.testing.assert_array_equal(blas.syrk(1, empty, 2, np.ones((2, 2))), [[2, 2], [1, 2]])
    assert blas.gemm(1, empty.T, empty).shape == blas.syrk(1, empty.T).shape == (0, 0)
    assert blas.symm(1, np.eye(2), empty).shape == blas.trsm(1, np.eye(2), empty).shape == (2, 0)
    assert blas.trsm(1, np.eye(0), empty.T).shape == (0, 2)


def test_a_vector_is_a_column():
    a, x = random((5, 5)) + 5 * np.eye(5), random((5,))
    agree("gemm", np.float64, 1, x, x, trans_b=1)
    agree("gemm", np.float64, 1, a, x, 1, x)
    agree("symm", np.float64, 1, a, x)
    agree("syrk", np.float64, 1, x)
    agree("trsm", np.float64, 1, a, x)


CALLS = {
    "gemm": lambda a, c, overwrite=0: blas.gemm(2, a, a, 3, c, overwrite_c=overwrite),
    "symm": lambda a, c, overwrite=0: blas.symm(2, a, a, 3, c, overwrite_c=overwrite),
    "syrk": lambda a, c, overwrite=0: blas.syrk(2, a, 3, c, overwrite_c=overwrite),
    "trsm": lambda a, c, overwrite=0: blas.trsm(2, a, c, overwrite_b=overwrite),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def dominant(n=BLOCK + 9):
    return np.asfortranarray(random((n, n)) + n * np.eye(n))


@calls
def test_overwriting_happens_where_scipy_would(call):
    a = dominant()
    c = random(a.shape, seed=2)
    expected = call(a, c)
    read_only = c.copy("F")
    read_only.flags.writeable = False
    for kept in (c.copy("C"), read_only, c.astype(">f8")):
        np.testing.assert_array_equal(call(a, kept, overwrite=1), expected)
        np.testing.assert_array_equal(kept, c)
    assert call(a, c, overwrite=1) is c
    np.testing.assert_array_equal(c, expected)


@calls
@pytest.mark.parametrize("view", [np.asarray, np.transpose])
def test_the_overwritten_array_may_be_an_operand(call, view):
    c = dominant()
    expected = call(view(c).copy(), c.copy())
    np.testing.assert_array_equal(call(view(c), c, overwrite=1), expected)


@calls
def test_layout_and_container_do_not_matter(call):
    a = dominant()
    unaligned = np.zeros(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape)
    unaligned[...] = a
    stepped = np.repeat(a[::-1], 2, axis=1)[::-1, ::2]
    for held in (a.copy("C"), stepped, a.astype(">f8"), unaligned, a.tolist()):
        np.testing.assert_array_equal(call(held, held), call(a, a))


@pytest.mark.parametrize(
    ("alpha", "left", "right", "dtype"),
    [
        (np.float64(2), np.float32, np.float32, np.float32),
        (2, np.int64, np.int64, np.float64),
        (2, np.uint8, np.float16, np.float32),
        (2j, np.float32, np.float32, np.complex64),
        (2, np.complex64, np.float64, np.complex128),
    ],
)
def test_precision_follows_the_arrays(alpha, left, right, dtype):
    a, b = np.array([[200, 3], [1, 100]], left), np.array([[5, 6], [7, 8]], right)
    for name in ("gemm", "symm", "trsm"):
        agree(name, dtype, alpha, a, b)


@precisions
def test_trsm_divides_by_a_pivot_whose_reciprocal_overflows(dtype):
    pivot = 2.0**-1030 if np.finfo(dtype).bits == 64 else 2.0**-135
    for phase in (1, 1j, 1 + 1j) if is_complex(dtype) else (1,):
        L = np.array([[pivot * phase]], dtype)
        np.testing.assert_array_equal(blas.trsm(1, L, 3 * L), [[3]])


def test_trsm_divides_by_a_complex_pivot_whose_modulus_overflows():
    L = np.array([[1.5e308 + 1.5e308j]])
    np.testing.assert_allclose(blas.trsm(1, L, L), [[1]], rtol=1e-15)


@pytest.mark.parametrize("side", [0, 1])
def test_trsm_is_the_same_to_the_bit_on_any_number_of_threads(side):
    a, b = dominant(250), random((257, 250) if side else (250, 257))
    with hmlp.options(threads=1):
        expected = agree("trsm", np.float64, 2, a, b, side)
    with hmlp.options(threads=3):
        np.testing.assert_array_equal(blas.trsm(2, a, b, side), expected)


def test_trsm_gives_infinity_for_a_zero_pivot():
    assert blas.trsm(1, [[0.0]], [[1.0]]) == np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_trsm_is_backward_stable_on_an_ill_conditioned_triangle(dtype):
    n = BLOCK + 5
    L = np.tril(random((n, n), dtype))
    exact = L.astype(complex)
    assert np.linalg.cond(exact) > 1e9
    b = (exact @ random((n, 7))).real.astype(dtype) if dtype is np.float32 else L @ random((n, 7), dtype)
    x = blas.trsm(1, L, b, lower=1)
    assert (abs(exact @ x - b) <= 8 * np.finfo(dtype).eps * (abs(exact) @ abs(x))).all()


def test_herk_warns_that_it_takes_the_real_part_of_a_scalar():
    a = random((3, 2), np.complex128)
    with pytest.warns(np.exceptions.ComplexWarning, match="alpha"):
        agree("herk", np.complex128, 2 + 1j, a)


SQUARE, WIDE = np.ones((2, 2)), np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: blas.gemm(1, SQUARE, SQUARE, trans_a=3), ValueError, "trans_a must be 0, 1 or 2"),
        (lambda: blas.gemm(1, SQUARE, SQUARE, trans_b="T"), ValueError, "trans_b must be"),
        (lambda: blas.gemm(1, WIDE, SQUARE), ValueError, "a and b do not match"),
        (lambda: blas.gemm(1, SQUARE, SQUARE, 1, WIDE), ValueError, "c must have"),
        (lambda: blas.gemm(1, SQUARE[None], SQUARE), ValueError, "a must be a matrix"),
        (lambda: blas.gemm([1, 2], SQUARE, SQUARE), ValueError, "alpha must be one number"),
        (lambda: blas.gemm(1, SQUARE, SQUARE, "x"), TypeError, "beta holds text"),
        (lambda: blas.gemm(1, SQUARE, np.ma.array(SQUARE)), TypeError, "b is masked"),
        (lambda: blas.symm(1, WIDE, SQUARE), ValueError, "a must be square"),
        (lambda: blas.symm(1, SQUARE, WIDE, side=1), ValueError, "b must have 2 columns"),
        (lambda: blas.hemm(1, SQUARE, SQUARE, side=2), ValueError, "side must be 0 or 1"),
        (lambda: blas.syrk(1, SQUARE, lower=-1), ValueError, "lower must be"),
        (lambda: blas.syrk(1, WIDE, 1, SQUARE, trans=1), ValueError, "c must have"),
        (lambda: blas.syrk(1, SQUARE * 1j, trans=2), ValueError, "trans must be 0 or 1"),
        (lambda: blas.herk(1, SQUARE * 1j, trans=1), ValueError, "trans must be 0 or 2"),
        (lambda: blas.trsm(1, SQUARE, WIDE.T), ValueError, "b must have 2 rows"),
        (lambda: blas.trsm(1, SQUARE, SQUARE, diag=0.5), ValueError, "diag must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
