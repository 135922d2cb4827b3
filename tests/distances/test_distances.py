import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import distance
from sklearn.metrics import pairwise

import hmlp
from hmlp import Metric, cdist, pdist
from hmlp.distances import repair

REAL = "braycurtis canberra chebyshev cityblock correlation cosine euclidean hamming sqeuclidean".split()
BOOLEAN = "dice hamming jaccard rogerstanimoto russellrao sokalsneath yule".split()
ALIASES = {
    "chebyshev": "chebychev cheby cheb ch",
    "cityblock": "cblock cb c manhattan l1",
    "correlation": "co",
    "cosine": "cos",
    "euclidean": "euclid eu e l2 Euclidean",
    "hamming": "matching hamm ha h",
    "jaccard": "jacc ja j",
    "jensenshannon": "js",
    "mahalanobis": "mahal mah",
    "minkowski": "pnorm mi m",
    "seuclidean": "se s",
    "sqeuclidean": "sqeuclid sqe",
}
QUADRATIC = ["euclidean", "sqeuclidean", "cosine", "correlation"]
TINY_BLOCKS = hmlp.Blocking(mc=12, nc=16, kc=3)


def clouds(m=13, n=21, d=7, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((m, d)).astype(dtype), rng.standard_normal((n, d)).astype(dtype)


def weights(d):
    return np.arange(d) % 4 * 0.7


def exact(X, Y, p=2):
    """Minkowski distances in decimal arithmetic, which has the range for any scale."""
    one = lambda x, y: sum(abs(Decimal(a) - Decimal(b)) ** p for a, b in zip(x, y, strict=True))
    return np.array([[float(one(x, y) ** (Decimal(1) / p)) for y in Y.tolist()] for x in X.tolist()])


@pytest.fixture
def by_products(monkeypatch):
    """Sends small matrices the way of large ones, whatever their data."""
    for name, value in {"LEAST_DIMENSION": 1, "LEAST_POINTS": 1, "_BLOCK_ROWS": 16, "_BLOCK_ENTRIES": 1}.items():
        monkeypatch.setattr(repair, name, value)
    monkeypatch.setattr(repair, "_share_of_marks", lambda *_: 0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("metric", "params"), [*((name, {}) for name in REAL), *(("minkowski", {"p": p}) for p in (0.5, 1, 3, np.inf))]
)
def test_real_metrics_agree_with_scipy(metric, params, weighted):
    X, Y = (points.round(1) for points in clouds())
    X[0], X[1], Y[0] = Y[3], 0, 0
    params = params | ({"w": weights(7)} if weighted else {})
    with np.errstate(all="ignore"):
        expected = distance.cdist(X, Y, metric, **params)
    if metric == "braycurtis":
        expected[1, 0] = 0  # SciPy has NaN between two origins.
    with hmlp.options(blocking=TINY_BLOCKS):
        assert_allclose(cdist(X, Y, metric, **params), expected, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("metric", BOOLEAN)
@pytest.mark.parametrize("d", [0, 5, 64, 131])
def test_boolean_metrics_agree_with_scipy(metric, d):
    X, Y = (points > 0.3 for points in clouds(d=d))
    X[0], X[1], Y[0], Y[1] = False, True, False, True
    for params in ({}, {"w": weights(d)}):
        expected = np.nan_to_num(distance.cdist(X, Y, metric, **params))  # 0 / 0 is 0 here.
        assert_allclose(cdist(X, Y, metric, **params), expected, rtol=1e-13, atol=1e-15)
    if metric != "hamming":
        assert_array_equal(cdist(X * -2.5, Y * 7, metric), cdist(X, Y, metric))


@pytest.mark.parametrize("metric", ALIASES)
def test_aliases(metric):
    X, Y = map(abs, clouds())
    expected = distance.cdist(X, Y, metric)
    for alias in ALIASES[metric].split():
        assert_allclose(cdist(X, Y, alias), expected, rtol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "jaccard", "seuclidean", "mahalanobis"])
def test_pdist_agrees_with_scipy(metric):
    X = np.maximum(clouds(m=37)[0], 0) + [1, 0, 0, 0, 0, 0, 0]
    with hmlp.options(blocking=TINY_BLOCKS):
        assert_allclose(pdist(X, metric), distance.pdist(X, metric), rtol=1e-12)


def test_given_variances_and_quadratic_forms():
    X, Y = clouds()
    A = clouds(m=7, seed=1)[0]
    scales = 10.0 ** np.arange(-12, 16, 4)
    assert_allclose(cdist(X, Y, "se", V=weights(7) + 1), distance.cdist(X, Y, "se", V=weights(7) + 1), rtol=1e-14)
    for VI in (A @ A.T, A[:, :3] @ A[:, :3].T, A @ A.T + A - A.T, A @ A.T - 2 * np.eye(7)):
        expected = distance.cdist(X, Y, "mahalanobis", VI=VI)
        assert_allclose(cdist(X, Y, "mahalanobis", VI=VI), expected, rtol=1e-11)
        scaled = cdist(X * scales, Y * scales, "mahalanobis", VI=VI / scales / scales[:, None])
        assert_allclose(scaled, expected, rtol=1e-11)


def test_standardising_survives_variances_beyond_float32():
    X, Y = (points * np.float32(1e-25) for points in clouds(dtype="f4"))
    result = cdist(X, Y, "seuclidean")
    assert result.dtype == np.float32
    assert_allclose(result, distance.cdist(X, Y, "seuclidean"), rtol=1e-6)


def test_jensen_shannon_at_the_edges():
    X = np.array([[0, 0, 0], [1, 0, 0], [2, 2, 0], [1, -2, 3], [np.nan, 1, 1], [1e-30, 0, 1]])
    Y = np.array([[0, 1, 1.0], [3, 3, 0]])
    assert_allclose(cdist(X, Y, "js"), distance.cdist(X, Y, "js"), rtol=1e-14)
    assert_allclose(cdist([[1, 1]], [[1 + 1e-9, 1 - 1e-9]], "js"), 1e-9 / math.sqrt(8), rtol=1e-6)


def test_extra_metrics():
    X, Y = clouds()
    assert_allclose(cdist(X, Y, "inner_product"), X @ Y.T, atol=1e-14)
    a, b = X[:, :2] / 3, np.vstack([Y[:, :2] / 3, X[:1, :2] / 3 + 1e-12])
    assert_allclose(cdist(a, b, "haversine"), pairwise.haversine_distances(a, b), rtol=1e-13)
    X[X > 0.5], Y[Y > 0.5], X[0] = np.nan, np.nan, np.nan
    expected = pairwise.nan_euclidean_distances(X, Y)
    assert_allclose(cdist(X, Y, "nan_euclidean"), expected, rtol=1e-9)
    assert_allclose(cdist(X, Y, "nan_euclidean", squared=True), expected**2, rtol=1e-9)
    assert_allclose(cdist(X * 1e200, Y * 1e200, "nan_euclidean"), expected * 1e200, rtol=1e-9)
    X, Y = np.nan_to_num(X, nan=-9), np.nan_to_num(Y, nan=-9)
    assert_allclose(cdist(X, Y, "nan_euclidean", missing_values=-9), expected, rtol=1e-9)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("dtype", ["u1", ">u2", "u4", "u8"])
@pytest.mark.parametrize("size", [8, 24])
def test_packed_bits(metric, dtype, size):
    X, Y = (points > 0 for points in clouds(d=8 * size))
    words = [np.packbits(points, axis=1).view(dtype)[:, -3:] for points in (X, Y)]
    bits = 8 * words[0][0].nbytes
    expected = distance.cdist(X[:, -bits:], Y[:, -bits:], metric)
    assert_array_equal(cdist(words[0], words[1].astype(dtype[-2:]), metric, packed=True), expected)


def test_a_metric_of_ones_own_sees_the_points_unconverted():
    X, Y = np.uint8([[3, 200]]), np.uint8([[250, 100], [3, 0]])
    scale = np.array([1.0, 10.0])
    assert cdist(X, Y, Metric(lambda x, y: x + y, max)).tolist() == [[253, 200]]
    assert cdist(X, Y, Metric(min, acc_dtype=np.int64, opkernel=lambda v, i, j: v * scale[j])).tolist() == [[103, 30]]
    both = Metric(lambda x, y: (x == y, min(x, y)), init_v=(0, 0.0))
    out = np.empty((1, 2), np.int64), np.empty((1, 2))
    assert_array_equal(cdist(X, Y, both), [[[0, 1]], [[103, 3]]])
    assert cdist(X, Y, both, out=out) is out
    assert_array_equal(out, [[[0, 1]], [[103, 3]]])


@pytest.mark.parametrize(
    ("x", "y", "w", "expected"),
    [
        ("f4", "f4", None, "f4"),
        ("f4", "f8", None, "f8"),
        ("f4", "f4", "f4", "f4"),
        ("f4", "f4", "f8", "f8"),
        ("f2", "f2", None, "f2"),
        ("u1", "u1", None, "f8"),
        ("?", "i8", "f4", "f8"),
    ],
)
def test_result_dtype(x, y, w, expected):
    params = {} if w is None else {"w": np.ones(1, w)}
    result = cdist(np.array([[1]], x), np.array([[250]], y), "cityblock", **params)
    assert result.dtype == expected and result.item() == 249


@pytest.mark.parametrize("metric", [*REAL, "jaccard", "js", "mahalanobis", "minkowski", "nan_euclidean", "se"])
def test_float32_stays_float32_and_equal_points_are_at_zero(metric):
    X = abs(clouds(dtype="f4")[0]) + 100
    params = {"p": 2.5} if metric == "minkowski" else {}
    result = cdist(X, metric=metric, **params)
    assert result.dtype == np.float32
    assert_array_equal(result, result.T)
    assert not result.diagonal().any()
    assert_allclose(result, cdist(X.astype(float), metric=metric, **params), rtol=2e-4)


@pytest.mark.parametrize(("dtype", "base"), [("f4", 8192), ("f8", 2**27)])
def test_no_cancellation(dtype, base):
    x, y = np.array([[base]], dtype), np.array([[base + 1]], dtype)
    assert cdist(x, y).item() == 1
    assert cdist(x, y, w=np.array([9], dtype)).item() == 3
    assert cdist(x, y, "mahalanobis", VI=np.array([[9]], dtype)).item() == 3
    X, Y = clouds(70, 1100, 128, dtype)
    X[5] = Y[7] = base
    Y[7, 100] += 1
    X[6] = Y[8]
    result = cdist(X, Y)
    assert result[5, 7] == 1 and result[6, 8] == 0
    assert_allclose(result, distance.cdist(X, Y), rtol=16 * np.finfo(dtype).eps)


def test_angles_do_not_cancel_or_overflow():
    assert_allclose(cdist([[1, 0]], [[1, 1e-10]], "cosine"), 5e-21, rtol=1e-12)
    assert cdist([[1, 1, 0, 0, 0]], [[0, 0, 1, 2, 3]], "cosine").item() == 1
    X, Y = (points.round(1) * 10 for points in clouds())
    for metric in ("cosine", "correlation"):
        assert_allclose(cdist(X * 1e306, Y * 1e-310, metric), cdist(X, Y, metric), rtol=1e-12)
    assert_allclose(cdist(X.round() + 2**50, Y, "correlation"), cdist(X, Y, "correlation"), rtol=1e-12)
    assert np.isnan(cdist([[0.1] * 7], Y, "correlation")).all()


def test_no_overflow():
    assert cdist([[30, 1]], [[0, 0]], "minkowski", p=400).item() == 30
    assert_allclose(cdist(np.float32([[3e30, 4e30]]), np.zeros((1, 2), "f4")), 5e30, rtol=2e-7)
    assert cdist([[1e300, 3e-300]], [[0, 0]], w=[0, 4]).item() == 6e-300
    assert cdist([[np.inf, 1]], [[0, 0]], "minkowski", p=3).item() == np.inf


@settings(max_examples=25)
@given(st.sampled_from(["f4", "f8"]), st.sampled_from([2, 3]), st.data())
def test_any_mix_of_scales(dtype, p, data):
    info = np.finfo(dtype)
    exponents = data.draw(st.lists(st.integers(info.minexp - 20, info.maxexp - 6), min_size=1, max_size=3))
    X, Y = (np.ldexp(points, np.resize(exponents, (len(points), 1))) for points in clouds(9, 10, 3, dtype))
    result = cdist(X, Y, "minkowski", p=p)
    assert_allclose(result, exact(X, Y, p), rtol=(4 if p == 2 else 200) * info.eps, atol=info.smallest_subnormal)
    assert_array_equal(cdist(X[:1], Y[:1], "minkowski", p=p), result[:1, :1])


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "chebyshev", "canberra", "cosine", "minkowski"])
def test_nan_propagates_from_any_coordinate(metric):
    X = np.where(np.eye(7), np.nan, 1)
    with hmlp.options(blocking=TINY_BLOCKS):
        assert np.isnan(cdist(X, clouds()[1], metric, **({"p": 3} if metric == "minkowski" else {}))).all()


def test_long_float32_sums():
    x = np.full((1, 1_000_000), 0.1, np.float32)
    assert_allclose(cdist(x, 0 * x, "cityblock"), 1e5, rtol=1e-6)
    assert_allclose(cdist(x, 0 * x), 100, rtol=1e-6)


@pytest.mark.parametrize("metric", QUADRATIC)
@pytest.mark.parametrize("close", [1, 60], ids=["few marks", "many marks"])
def test_products_are_repaired(by_products, metric, close):
    X, Y = clouds(70, 150, 40, "f4")
    X[:close] = 1000 * Y[0] + X[:close]
    Y[-close:] += 1000 * Y[0]
    X[66], X[67], X[68, 3], Y[5] = Y[1], 0, np.nan, 0
    if metric == "euclidean":
        X[69] *= 1e30
    result = cdist(X, Y, metric)
    assert_allclose(result, cdist(X.astype(float), Y, metric), rtol=1e-4 if metric[0] == "c" else 2e-6)
    assert result[66, 1] == 0
    for row in (0, 65, 66):
        assert_array_equal(cdist(X[[row]], Y, metric)[0], result[row])
    square = cdist(Y, metric=metric)
    assert_array_equal(square, square.T)
    assert_array_equal(pdist(Y, metric), distance.squareform(square, checks=False))


def test_products_with_weights_tiny_points_and_aliasing(by_products):
    X, Y = clouds(40, 40, 40)
    Y[3] = X[2] + 1e-9
    assert_allclose(cdist(X, Y, w=weights(40)), distance.cdist(X, Y, w=weights(40)), rtol=1e-14)
    expected = distance.cdist(X, Y)
    assert_allclose(cdist(X * 2.0**-530, Y * 2.0**-530), expected * 2.0**-530, rtol=1e-14)
    out = np.full((80, 120), np.nan, ">f8")
    assert_array_equal(cdist(X, Y, out=out[::-2, ::3]), cdist(X, Y))
    assert np.isnan(out).sum() == out.size - 1600
    assert_allclose(cdist(X, Y, out=Y.T), expected, rtol=1e-14)


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "jaccard", "mahalanobis"])
def test_layouts_and_containers(metric):
    import pandas

    X, Y = (np.maximum(points, -0.5) + 0.5 for points in clouds(d=9))
    expected = cdist(X, Y, metric)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)
    stepped = np.repeat(X[::-1, ::-1], 2, axis=1)[::-1, ::-2]
    for held in (np.asfortranarray(X), X.astype(">f8"), unaligned, stepped, X.tolist(), pandas.DataFrame(X)):
        assert_array_equal(cdist(held, Y, metric), expected)


@pytest.mark.parametrize(("x", "y", "d"), [("f4", "f4", 2049), ("f4", "f8", 3), ("f8", "f4", 3), ("f2", "f2", 3)])
def test_a_marker_is_found_as_each_array_holds_it(x, y, d):
    X, Y = np.zeros((1, d), x), np.zeros((1, d), y)
    X[0, 0], Y[0, 1], Y[0, 2] = -999.9, 1, -999.9
    result = cdist(X, Y, "nan_euclidean", missing_values=-999.9)
    assert_allclose(result, math.sqrt(d / (d - 2)), rtol=np.finfo(result.dtype).eps)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("seed", range(4))
def test_a_covariance_that_only_rounding_makes_regular_is_singular(dtype, seed):
    rng = np.random.default_rng(seed)
    shares, one_hot = rng.dirichlet(np.ones(4), 50), np.eye(3)[rng.integers(3, size=20_000)]
    for X in (shares, shares + 10, one_hot, np.c_[shares[:, :2], np.full(50, 0.1)]):
        with pytest.raises(np.linalg.LinAlgError, match="singular: column"):
            cdist(X[:2].astype(dtype), X.astype(dtype), "mahalanobis")


def test_a_covariance_that_is_nearly_singular_or_far_away_is_regular():
    X = clouds(50, 1, 3)[0]
    close = np.c_[X[:, :2], X[:, 0] + 1e-5 * X[:, 2]]
    assert_allclose(pdist(close, "mahalanobis"), distance.pdist(X, "mahalanobis"), rtol=1e-4)
    whole = (2 * X).round()
    assert_allclose(pdist(np.float32(whole + 2**23), "mahalanobis"), distance.pdist(whole, "mahalanobis"), rtol=1e-6)


@pytest.mark.parametrize("value", [7, 0.1])
def test_a_constant_column_cannot_be_standardised(value):
    X = [[1, 0, value], [9, 0, value], [2, 1, value]]
    for function in (cdist, pdist, hmlp.knn, hmlp.Neighbors):
        with pytest.raises(ValueError, match="column 2 of the points is constant; drop"):
            function(X, metric="seuclidean")
    assert pdist(X[:1], "seuclidean").shape == (0,)
    assert cdist(np.empty((0, 3)), X, "mahalanobis").shape == (0, 3)


@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "dice", "jaccard", "sokalsneath", "yule"])
def test_a_point_of_zeros_is_its_own_neighbour(metric):
    X = np.array([[1.0, 1], [0, 0]])
    assert not cdist(X, metric=metric).diagonal().any()
    assert hmlp.knn(X[1:], X, metric=metric)[0].item() == 0


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_one_set_is_counted_once_in_estimates(metric):
    X = [[0], [1], [2]]
    assert_allclose(cdist(X, metric=metric)[0], [0, 1, 2])
    assert_allclose(cdist(X, X, metric), distance.cdist(X, X, metric))


@pytest.mark.parametrize(
    ("metric", "params"),
    [
        *((name, {}) for name in "hamming cityblock euclidean sqeuclidean chebyshev correlation se mahal".split()),
        ("minkowski", {"p": 3}),
        ("nan_euclidean", {}),
        ("hamming", {"w": [1, 0, 2]}),
    ],
    ids=str,
)
def test_integers_beyond_float64_keep_their_differences(metric, params):
    X, Y = ((300 * points).astype(np.int64) for points in clouds(d=3))
    Y[0] = X[0] + [1, 0, 0]
    expected = cdist(X.astype(float), Y.astype(float), metric, **params)
    assert_allclose(cdist(X - 2**60, Y - 2**60, metric, **params), expected, rtol=1e-12)
    assert_allclose(cdist(X + 2**62, (Y + 2**62).astype(">u8"), metric, **params), expected, rtol=1e-12)


def test_integers_at_the_ends_of_their_range():
    low, high, top = np.int64([[-(2**63)]]), np.int64([[2**63 - 1]]), np.uint64([[2**64 - 1]])
    assert cdist(low, high, "cityblock") == 2.0**64 and cdist(top, top - 1) == 1
    assert cdist(high, [[2.0**63]]) == 1 and cdist(high, low, "inner_product") == -(2.0**126)
    assert cdist(high, high - 1, "canberra") == cdist(high, high - 1, "braycurtis") == 2.0**-64
    assert cdist(high, low, "braycurtis") == 2.0**64
    X = np.int64([[2**63 - 1, 2**63 - 2], [0, 2**63 - 5]])
    assert pdist(X, "nan_euclidean", missing_values=2**63 - 1, squared=True) == 18
    index = hmlp.Neighbors([[2**53 - 1]], "cityblock")
    assert [index.knn([[x]])[0].item() for x in (2**53 - 2, 2**53 + 1, 2**53 - 2)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("metric", "params"), [*((name, {}) for name in [*REAL, "inner_product"]), ("minkowski", {"p": 3})], ids=str
)
def test_a_coordinate_of_weight_zero_may_hold_anything(metric, params):
    X, Y = clouds()
    expected = cdist(X, Y, metric, w=weights(7), **params)
    X[0, 0], Y[1, 4] = np.nan, np.inf
    assert np.isfinite(expected).all()
    assert_array_equal(cdist(X, Y, metric, w=weights(7), **params), expected)


def test_without_any_weight_there_is_no_distance_and_no_angle():
    assert cdist([[1, 2]], [[3, 5]], w=[0, 0]) == cdist([[1, 2]], [[3, 5]], "hamming", w=[0, 0]) == 0
    assert np.isnan(cdist([[1, 2]], [[3, 5]], "cosine", w=[0, 0]))


@pytest.mark.filterwarnings("error")
def test_float16_overflows_with_a_warning():
    X = np.full((2, 384), 20, "f2")
    for call in (
        lambda: cdist(X, X, "inner_product"),
        lambda: pdist(X, Metric(lambda x, y: x * y)),
        lambda: hmlp.knn(X, metric="inner_product")[0],
        lambda: cdist(X.astype(float), X, "inner_product", out=np.empty((2, 2), "f2")),
    ):
        with pytest.warns(RuntimeWarning, match="overflow encountered.*153600.*float32") as caught:
            assert np.isinf(call()).all()
        assert [warning.filename for warning in caught] == [__file__]
        with np.errstate(over="ignore"):
            call()
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            call()
    assert cdist(X, -X, "braycurtis")[0, 0] == np.inf  # Truly infinite.


@pytest.mark.filterwarnings("error")
def test_haversine_warns_of_degrees():
    with pytest.warns(UserWarning, match=r"\(latitude, longitude\).*radians.*48.85") as caught:
        cdist([[0, 0]], [[48.85, 2.35]], "haversine")
    assert caught[0].filename == __file__
    assert_allclose(pdist(np.float32([[np.pi / 2, 6], [-np.pi / 2, 0]]), "haversine"), np.pi, rtol=1e-3)


def test_out_of_another_dtype():
    X = clouds(dtype="f4")[0]
    out = np.empty(78)
    assert pdist(X, out=out) is out
    assert_allclose(out, distance.pdist(X), rtol=1e-15)
    assert_array_equal(pdist(X.astype(float), out=np.empty(78, "f4")), out.astype("f4"))
    assert cdist([[1, 5]], [[3, 2]], Metric(min), out=np.empty((1, 1))) == 3


@pytest.mark.parametrize(("function", "shape"), [(cdist, (4, 4)), (pdist, (6,))])
def test_the_members_of_a_tuple_out_must_not_overlap(function, shape):
    out = np.full(shape, 7.0)
    with pytest.raises(ValueError, match="overlap"):
        function(np.ones((4, 2)), metric=Metric(lambda x, y: (x, y)), out=(out, out))
    assert (out == 7).all()


def test_out_and_empty_sets():
    X, Y = clouds(7, 7, 7)
    expected = cdist(X, Y)
    assert cdist(X, Y, out=X) is X
    assert_array_equal(X, expected)
    out = np.full(42, np.nan)
    pdist(Y, out=out[::-2])
    assert_array_equal(out[::-2], pdist(Y))
    assert np.isnan(out[::2]).all()
    for metric in ("euclidean", "correlation", "jaccard", "js"):
        assert cdist(X[:0], Y, metric).shape == (0, 7) and cdist(X, Y[:0], metric).shape == (7, 0)
        assert pdist(X[:1], metric).shape == pdist(X[:0], metric).shape == (0,)
    assert_array_equal(cdist(X[:, :0], Y[:, :0]), np.zeros((7, 7)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": np.ones(3)}, ValueError, r"X\[None\].*X\[:, None\]"),
        ({"Y": np.ones((2, 4))}, ValueError, "same number of coordinates"),
        ({"Y": np.ones((2, 3), complex)}, TypeError, "Y is complex"),
        ({"metric": "euclidian"}, ValueError, "did you mean 'euclidean'"),
        ({"metric": "Tanimoto"}, ValueError, "did you mean 'jaccard'"),
        ({"metric": "seuclidean", "V": [1, 0, 1]}, ValueError, r"V\[1\] is 0"),
        ({"metric": "seuclidean", "Y": [[0, 0, 0], [2, np.nan, 2]]}, ValueError, "column 1 is not finite"),
        ({"metric": 0}, TypeError, "hmlp.Metric"),
        ({"metric": None}, TypeError, "metric must be"),
        ({"p": 3}, TypeError, "no parameter 'p'; it takes w"),
        ({"space": 3}, TypeError, "no parameter 'space'"),
        ({"metric": Metric(min), "w": 1}, TypeError, "no parameter 'w'"),
        ({"w": [1, 2]}, ValueError, r"w must have shape \(3,\)"),
        ({"w": [1, -2, 1]}, ValueError, r"w\[1\] is -2"),
        ({"w": [1, np.nan, 1]}, ValueError, "w must be finite"),
        ({"metric": "minkowski", "p": 0}, ValueError, "p must be"),
        ({"metric": "minkowski", "p": np.nan}, ValueError, "p must be"),
        ({"metric": "mahalanobis", "VI": np.eye(2)}, ValueError, "VI must have shape"),
        ({"metric": "mahalanobis"}, np.linalg.LinAlgError, "singular"),
        ({"metric": "haversine"}, ValueError, "latitude"),
        ({"metric": "hamming", "packed": True}, TypeError, "unsigned"),
        ({"out": np.empty((2, 3))}, ValueError, "out has shape"),
        ({"out": np.empty((2, 2), int)}, TypeError, "out has dtype"),
    ],
)
def test_bad_input(change, error, message):
    out = np.full((2, 2), 7.0)
    with pytest.raises(error, match=message):
        cdist(**{"X": np.ones((2, 3)), "Y": np.ones((2, 3)), "out": out} | change)
    assert (out == 7).all()


@pytest.mark.parametrize("function", [cdist, pdist])
def test_a_result_too_large_is_refused(function):
    with pytest.raises(MemoryError, match=r"GiB.*hmlp\.knn"):
        function(np.broadcast_to(1.0, (10**7, 3)))
