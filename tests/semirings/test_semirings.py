"""`matmul` against NumPy's reduction of the broadcast terms, and against Python's exact integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import hmlp
from hmlp import add, gkmm, matmul, mul, opN
from hmlp.semirings import boolean, logspace, tropical

UFUNCS = {
    "min_plus": (np.minimum, np.add),
    "max_plus": (np.maximum, np.add),
    "max_times": (np.maximum, np.multiply),
    "min_max": (np.minimum, np.maximum),
    "max_min": (np.maximum, np.minimum),
    "or_and": (np.logical_or, np.logical_and),
}
SMALL_BLOCKS = hmlp.Blocking(kc=5)
INT_MAX = np.iinfo(np.int32).max
inf, nan = np.inf, np.nan

seeds = st.integers(0, 2**32 - 1)
sizes = st.tuples(st.integers(0, 14), st.integers(0, 35), st.integers(0, 17))
some = settings(max_examples=15, deadline=None, derandomize=True)


def identity(semiring, dtype):
    least = semiring.startswith("min")
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if least else np.iinfo(dtype).min
    return least if dtype.kind == "b" else inf if least else -inf


def expected(A, B, semiring):
    """(values, args)"""
    fold, term = UFUNCS[semiring]
    a, b = A[..., :, :, None], B[..., None, :, :]
    with np.errstate(all="ignore"):
        terms = term(a, b)
    start = identity(semiring, terms.dtype)
    if term is np.add and terms.dtype.kind in "iu":
        limits = np.iinfo(terms.dtype)
        sums = np.clip(a.astype(object) + b.astype(object), limits.min, limits.max).astype(terms.dtype)
        infinite = (a == identity(semiring, A.dtype)) | (b == identity(semiring, B.dtype))
        terms = np.where(infinite, terms.dtype.type(start), sums)
    terms = np.insert(terms, 0, start, axis=-2)
    args = terms.argmin(axis=-2) if fold is np.minimum else terms.argmax(axis=-2)
    return fold.reduce(terms, axis=-2), args - 1


def awkward(rng, shape, dtype, rate):
    """Small numbers, so that there are ties, and a share of extreme ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    x = rng.integers(0 if dtype.kind == "u" else -6, 7, shape).astype(dtype)
    if dtype.kind == "f":
        extremes = [inf, inf, -inf, nan, -0.0]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        extremes = [low, low + 1, low // 2, low // 2 - (low < 0), high // 2, high // 2 + 1, high - 1, high]
    return np.where(rng.random(shape) < rate, rng.choice(np.array(extremes, dtype), shape), x)


def check(A, B, semiring):
    values, args = expected(A, B, semiring)
    assert_array_equal(matmul(A, B, semiring), values, strict=True)
    if A.ndim == 2:  # A batch never takes the path for tiny calls.
        assert_array_equal(matmul(A[None], B, semiring)[0], values, strict=True)
    got = matmul(A, B, semiring, return_arg=True)
    assert_array_equal(got[0], values, strict=True)
    assert_array_equal(got[1], args.astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("semiring", "a_dtype", "b_dtype"),
    [(name, dtype, dtype) for name in UFUNCS for dtype in ("f4", "i4")]
    + [("min_plus", *pair.split()) for pair in ("f8 f8", "i1 i1", "u1 u1", "i8 i8", "i2 >i4", "? ?", "f4 f8")]
    + [("max_plus", *pair.split()) for pair in ("f2 f2", "u2 u2", "u1 i1")]
    + [("or_and", "?", "?"), ("or_and", "c8", "?")],
)
@some
@given(seeds, sizes, st.sampled_from([0, 0.01, 0.3]))
def test_values_and_args(semiring, a_dtype, b_dtype, seed, size, rate):
    rng, (m, n, k) = np.random.default_rng(seed), size
    A = 1j * awkward(rng, (m, k), "?", 0) if a_dtype == "c8" else awkward(rng, (m, k), a_dtype, rate)
    with hmlp.options(blocking=SMALL_BLOCKS):
        check(A, awkward(rng, (k, n), b_dtype, rate), semiring)


@pytest.mark.parametrize("op1", [np.minimum, np.maximum])
@pytest.mark.parametrize("op2", [add, mul, np.maximum])
@some
@given(seeds, sizes)
def test_gkmm_with_numpys_minimum_keeps_nan(op1, op2, seed, size):
    rng, (m, n, k) = np.random.default_rng(seed), size
    A, B, C = (awkward(rng, shape, "f4", 0.02) for shape in ((m, k), (k, n), (m, n)))
    with np.errstate(invalid="ignore"):
        want = op1.reduce(np.concatenate([C[:, None], op2(A[:, :, None], B)], axis=1), axis=1)
    with hmlp.options(blocking=SMALL_BLOCKS):
        assert_array_equal(gkmm(opN, opN, A, B, op1=op1, op2=op2, out=C, accumulate=True), want)


@pytest.mark.parametrize("semiring", ["min_plus", "max_plus"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i4"])
@pytest.mark.parametrize("beyond", [0, 1, 2])
def test_integer_graphs_at_the_edge_of_the_plain_add(semiring, dtype, beyond, monkeypatch):
    monkeypatch.setattr(tropical, "_SCAN_WIDTH", 1)
    monkeypatch.setattr(tropical, "_SCAN_TERMS", 1)
    dtype = np.dtype(dtype)
    edge = (1 << (8 * dtype.itemsize - 4)) - 1 + beyond
    choices = [0, 1, edge, *[-edge] * (dtype.kind == "i"), *[identity(semiring, dtype)] * 3]
    A, B = (np.random.default_rng(0).choice(np.array(choices, dtype), shape) for shape in ((2, 40, 2), (2, 41)))
    check(A, B, semiring)


@pytest.mark.parametrize("k", [1, 31, 32, 33, 64, 65, 100])
def test_or_and_on_words(k, monkeypatch):
    monkeypatch.setattr(boolean, "_WORDS_WIDTH", 1)
    monkeypatch.setattr(boolean, "_WORDS_TERMS", 1)
    rng = np.random.default_rng(0)
    A, B = rng.choice([0, -0.0, 0.5, nan], (2, 9, k), p=[0.5, 0.4, 0.05, 0.05]), rng.random((k, 11)) < 0.1
    check(A, B, "or_and")
    check(A, np.broadcast_to(B[:1] | (np.arange(11) == 3), B.shape), "or_and")
    identity_matrix = np.eye(k, dtype=bool)
    assert_array_equal(matmul(identity_matrix, identity_matrix, "or_and", out=identity_matrix), np.eye(k))


def test_a_large_integer_graph_in_place():
    rng = np.random.default_rng(0)
    W = np.where(rng.random((170, 170)) < 0.03, rng.integers(-9, 99, (170, 170)), INT_MAX).astype(np.int32)
    want = expected(*[np.where(W == INT_MAX, inf, W)] * 2, "min_plus")[0]
    assert_array_equal(matmul(W, W, "min_plus", out=W), np.minimum(want, INT_MAX))


def test_sentinels_and_nan():
    assert matmul(np.int32([INT_MAX, 4]), np.int32([5, 6]), "min_plus") == 10
    assert matmul(np.int32([INT_MAX]), np.int32([-5]), "min_plus") == INT_MAX
    assert matmul(np.int32([INT_MAX]), [-5.0], "min_plus") == inf
    assert np.isnan(matmul([nan, 1], [0, 0], "min_plus"))
    assert np.isnan(matmul([1, nan], [0, 0], "min_plus"))
    assert_array_equal(matmul(np.full((2, 3), -inf), np.zeros((3, 2)), "log"), np.full((2, 2), -inf))
    assert_array_equal(matmul(np.ones((2, 0)), np.ones((0, 2))), np.zeros((2, 2)))
    assert_array_equal(matmul(np.ones((2, 0)), np.ones((0, 2)), "min_plus"), np.full((2, 2), inf))
    assert matmul(np.ones(256, bool), np.ones(256, bool)) is np.True_


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "f2", "f8", "c8"])
def test_plus_times_is_numpys_matmul(dtype):
    rng = np.random.default_rng(0)
    A, B = (rng.integers(-9, 10, shape).astype(dtype) for shape in ((2, 1, 7, 9), (3, 9, 18)))
    assert_array_equal(matmul(A, B), A @ B, strict=True)


@pytest.fixture(params=["term by term", "shifted"])
def log_route(request, monkeypatch):
    if request.param == "shifted":
        sizes = {"_SHIFT_WIDTH": 1, "_CALL_TERMS": 1, "_BAND": 3, "_SLICE_ELEMENTS": 50}
        for name, value in sizes.items():
            monkeypatch.setattr(logspace, name, value)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spread", [1, 40, 400, 1e5])
@pytest.mark.usefixtures("log_route")
def test_log(dtype, spread):
    rng = np.random.default_rng(0)
    for special, rate in ((0, 0), (-inf, 0.7), (inf, 0.01), (nan, 0.01), (np.finfo(dtype).min, 0.3)):
        for shapes in (((13, 6), (6, 21)), ((2, 1, 5, 9), (3, 9, 4)), ((4, 0), (0, 4)), ((7,), (7, 5))):
            A, B = (np.where(rng.random(s) < rate, special, spread * rng.normal(size=s)) for s in shapes)
            A, B = A.astype(dtype), B.astype(dtype)
            B[..., 0] = -inf
            with np.errstate(all="ignore"):
                terms = A[..., None].astype(np.longdouble) + (B[..., None, :, :] if A.ndim > 1 else B)
                want = np.logaddexp.reduce(terms, axis=-2).astype(dtype)
            eps = np.finfo(dtype).eps
            got = matmul(A, B, "log")
            assert got.dtype == dtype
            assert_allclose(got, want, rtol=4 * eps, atol=eps * min(16 * spread, 1500))


def test_a_large_log_product_in_place_with_entries_thousands_apart():
    A = np.random.default_rng(0).normal(size=(110, 110))
    A[:40, 0] = A[1, 50:] = 3000
    A[0], A[:40, 1], A[7] = -4000, -5000, -inf
    want = logsumexp(A[:, :, None] + A, axis=1)
    assert_allclose(matmul(A, A, "log", out=A), want, rtol=1e-14)


@pytest.mark.usefixtures("log_route")
def test_log_of_other_dtypes_and_of_lists():
    A = np.arange(-60, 60).reshape(10, 12)
    want = logsumexp(A[:, :, None] + A.T, axis=1)
    assert_allclose(matmul(A.astype("i1"), A.T.astype(">i4"), "log"), want, rtol=1e-14, strict=True)
    assert_allclose(matmul(A.astype("f2"), A.T.astype("f2"), "log"), want.astype("f2"), rtol=1e-3, strict=True)
    first, second = matmul([A[:3], A], [A.T, A.T], "log")
    assert_allclose(first, want[:3], rtol=1e-14)
    assert_allclose(second, want, rtol=1e-14)


def test_batches_and_out():
    rng = np.random.default_rng(0)
    A, B = awkward(rng, (3, 1, 4, 5), "f4", 0.05), awkward(rng, (2, 5, 6), "f4", 0.05)
    check(A, B, "max_plus")
    out = np.full((3, 2, 4, 6), nan), np.empty((3, 2, 4, 6), np.int32)
    assert matmul(A, B, "max_plus", return_arg=True, out=out) is out
    np.testing.assert_equal(out, expected(A, B, "max_plus"))
    lefts, rights = [A[0, 0], A[1, 0, :2, :3]], [B[0], B[1, :3]]
    want = [expected(a, b, "max_plus") for a, b in zip(lefts, rights, strict=True)]
    np.testing.assert_equal(matmul(lefts, rights, "max_plus", return_arg=True), want)


@pytest.mark.parametrize("semiring", ["min_plus", "max_plus"])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("i4", "i1"), ("i4", ">i8"), ("i4", "f2"), ("u4", "i4")])
@pytest.mark.parametrize("scan_terms", [1, 1000])
def test_an_out_of_another_dtype_keeps_infinity_and_saturates(semiring, dtype, out_dtype, scan_terms, monkeypatch):
    monkeypatch.setattr(tropical, "_SCAN_WIDTH", 1)
    monkeypatch.setattr(tropical, "_SCAN_TERMS", scan_terms)
    A, B = np.array([[identity(semiring, np.dtype(dtype))], [5], [999]], dtype), np.ones((1, 1), dtype)
    want = [[identity(semiring, np.dtype(out_dtype))], [6], [127 if out_dtype == "i1" else 1000]]
    assert matmul(A, B, semiring, out=np.empty((3, 1), out_dtype)).tolist() == want
    values, args = matmul(A, B, semiring, return_arg=True, out=(np.empty((3, 1), out_dtype), np.empty((3, 1), "i1")))
    assert values.tolist() == want and args.tolist() == [[-1], [0], [0]]


@pytest.mark.parametrize("width", [1, 4])
def test_float32_sums_of_a_million_terms(width):
    A, B = (np.broadcast_to(np.float32(x), shape) for x, shape in ((0.1, (width, 10**6)), (1, (10**6, width))))
    assert_allclose(matmul(A, B), np.full((width, width), 1e5, "f4"), rtol=1e-6, strict=True)
    A = np.full(A.shape, -2.3, "f4")
    A[:, 0] = 0
    want = np.full((width, width), 1 + logsumexp(A[0].astype(float)), "f4")
    assert_allclose(matmul(A, B, "log"), want, rtol=2e-7, strict=True)


def test_a_list_has_one_progress_bar(capsys):
    members = [np.ones((3, 3), dtype) for dtype in ("f4", "i4", "f4")]
    with hmlp.options(progress=True):
        matmul(members, members, "min_plus")
    assert capsys.readouterr().err.count("\n") == 1


def test_errors():
    A = np.ones((2, 2))
    for unknown in ("minplus", None, ["min_plus"]):
        with pytest.raises(ValueError, match="semiring must be one of plus_times, min_plus, .*log"):
            matmul(A, A, unknown)
    for semiring in ("plus_times", "log"):
        with pytest.raises(ValueError, match="return_arg .*min_plus"):
            matmul(A, A, semiring, return_arg=True)
    with pytest.raises(TypeError, match="B is complex"):
        matmul(A, A + 1j, "min_plus")
    with pytest.raises(ValueError, match="out must be a tuple of 2"):
        matmul(A, A, "min_plus", return_arg=True, out=A.copy())
    with pytest.raises(TypeError, match="out has dtype int8 for the args.*129"):
        matmul(np.ones(129), np.ones(129), "min_plus", return_arg=True, out=(np.empty(()), np.empty((), "i1")))
    with pytest.raises(ValueError, match="do not broadcast"):
        matmul(np.ones((2, 2, 2)), np.ones((3, 2, 2)), "min_plus")
