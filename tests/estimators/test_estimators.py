import inspect
import math
import pickle
import pickletools
import tracemalloc
import warnings

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn import kernel_ridge, neighbors
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import cosine_distances, kernel_metrics, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

import hmlp
from hmlp.estimators import KernelDensity, KernelRidge, KNeighborsTransformer, ridge, solvers

NAMESAKES = {
    KernelRidge: kernel_ridge.KernelRidge,
    KernelDensity: neighbors.KernelDensity,
    KNeighborsTransformer: neighbors.KNeighborsTransformer,
}
DENSITY_KERNELS = ["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"]

rng = np.random.default_rng(0)
X, QUERIES, WEIGHTS = rng.random((300, 3)), rng.random((20, 3)), rng.integers(0, 4, 300)
TARGETS = np.c_[np.sin(5 * X).sum(axis=1), 1e6 * X[:, 0] ** 2, np.zeros(300)]


def both(cls, **params):
    return cls(**params), NAMESAKES[cls](**params)


def assert_columns_close(ours, theirs, tolerance):
    assert ours.shape == theirs.shape
    assert np.all(abs(ours - theirs) <= tolerance * abs(theirs).max(axis=0))


@pytest.fixture(autouse=True, scope="module")
def serial_lapack():
    """Its spinning threads make small factorisations crawl when test processes share the cores."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture
def matrix_free(monkeypatch):
    monkeypatch.setattr(ridge, "_MOST_DENSE", 0)
    monkeypatch.setattr(solvers, "_ROWS_AT_ONCE", 128)


@pytest.mark.parametrize("cls", NAMESAKES)
def test_signatures_are_the_namesakes(cls):
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    for name in dir(NAMESAKES[cls]):
        if name == "__init__" or not name.startswith(("_", "fit_transform")):  # That one is the mixin's.
            assert parameters(getattr(cls, name)) == parameters(getattr(NAMESAKES[cls], name))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(),
        KernelRidge(kernel="precomputed"),
        KernelDensity(),
        KNeighborsTransformer(),
        KNeighborsTransformer(metric="precomputed"),
    ],
    ids=repr,
)
def test_scikit_learn_protocol(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 30
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


@pytest.mark.parametrize("cls", NAMESAKES)
def test_pickles_name_only_what_is_public(cls):
    fitted = cls().fit(X, TARGETS)
    stored = pickle.dumps(fitted, protocol=2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in names if not name.startswith(("numpy", "_codecs"))} == {f"hmlp.estimators {cls.__name__}"}
    method = next(name for name in ("predict", "score_samples", "kneighbors") if hasattr(cls, name))
    np.testing.assert_array_equal(getattr(pickle.loads(stored), method)(X), getattr(fitted, method)(X))


def test_grid_search_in_worker_processes():
    pipeline = make_pipeline(StandardScaler(), KernelRidge(kernel="rbf"))
    grid = {"kernelridge__gamma": [0.01, 0.5, 100]}
    ours = GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(X, TARGETS[:, 0])
    pipeline = make_pipeline(StandardScaler(), kernel_ridge.KernelRidge(kernel="rbf"))
    theirs = GridSearchCV(pipeline, grid, cv=2).fit(X, TARGETS[:, 0])
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.filterwarnings("ignore:Singular matrix")  # scikit-learn's, for an indefinite kernel.
@pytest.mark.parametrize("kernel", kernel_metrics())
@pytest.mark.parametrize("large", [False, True])
def test_ridge(kernel, large, request):
    if large:
        request.getfixturevalue("matrix_free")
    alphas, params = [0.01, 2, 1], {"kernel": kernel, "gamma": 1.5, "degree": 2, "coef0": 0.5}
    ours = KernelRidge(alphas, **params).fit(X, TARGETS, WEIGHTS)
    for t, alpha in enumerate(alphas):
        theirs = kernel_ridge.KernelRidge(alpha, **params).fit(X, TARGETS[:, t], WEIGHTS)
        assert_columns_close(ours.dual_coef_[:, t], theirs.dual_coef_, 1e-5)
        assert_columns_close(ours.predict(QUERIES)[:, t], theirs.predict(QUERIES), 1e-6)


@pytest.mark.parametrize("large", [False, True])
def test_ridge_with_other_kernels(large, request):
    if large:
        request.getfixturevalue("matrix_free")
    y, gauss = TARGETS[:, 0], hmlp.Metric(lambda x, y: (x - y) ** 2, opkernel=lambda v: math.exp(-v))
    expected = kernel_ridge.KernelRidge(kernel="rbf", gamma=1).fit(X, y).predict(QUERIES)
    assert_columns_close(clone(KernelRidge(kernel=gauss)).fit(X, y).predict(QUERIES), expected, 1e-7)
    model = KernelRidge(kernel="precomputed").fit(rbf_kernel(X, gamma=1), y)
    assert_columns_close(model.predict(rbf_kernel(QUERIES, X, 1)), expected, 1e-7)
    model = KernelRidge(kernel="matern", kernel_params={"nu": 0.5}).fit(X, y)
    assert_columns_close(model.dual_coef_, np.linalg.solve(np.exp(-cdist(X, X)) + np.eye(300), y), 1e-7)
    assert not KernelRidge().fit(0 * X, y).predict(QUERIES).any()


def test_ridge_without_a_penalty():
    slopes = np.array([1.0, -2, 3])
    assert_columns_close(KernelRidge(alpha=0).fit(X, X @ slopes).predict(QUERIES), QUERIES @ slopes, 1e-9)


@pytest.mark.parametrize(("alpha", "scale"), [(0, 1), (1e-12, 1), (1e-10, 1), (1, 1e5), (0, 1e5)])
def test_large_ridge_on_a_singular_kernel_is_least_squares(alpha, scale):
    # At a condition number of 3e13, rounding alone leaves a residual about as large as the one that is warned of.
    warnings.simplefilter("ignore" if scale == 1e5 else "error", ConvergenceWarning)
    random = np.random.default_rng(2)
    samples = random.normal(size=(3001, 2))
    y = samples @ [1, -2] + 0.1 * random.normal(size=3001)
    samples[:, 0] *= scale
    slopes = np.linalg.solve(samples.T @ samples + alpha * np.eye(2), samples.T @ y)
    assert_columns_close(KernelRidge(alpha).fit(samples, y).predict(samples[:50]), samples[:50] @ slopes, 1e-5)


def test_small_ridge_on_a_singular_kernel_is_least_squares():
    for seed in range(20):  # For some, rounding lets Cholesky's method through.
        samples, y = np.split(np.random.default_rng(seed).normal(size=(3, 3)), [2], axis=1)
        expected = samples @ np.linalg.lstsq(samples, y)[0]
        assert_columns_close(KernelRidge(0).fit(samples, y).predict(samples), expected, 1e-9)


def test_more_iterations_never_give_a_worse_fit(matrix_free, monkeypatch):
    y, residuals = TARGETS[:, 0] + np.random.default_rng(3).normal(size=300), []
    for most in range(1, 9):
        monkeypatch.setattr(solvers, "MOST_ITERATIONS", most)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            residuals.append(np.linalg.norm(KernelRidge(0, kernel="poly").fit(X, y).predict(X) - y))
    assert (np.diff(residuals) <= 1e-9).all()


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("cls", NAMESAKES)
def test_numbers_in_object_and_categorical_columns(cls, dtype):
    pandas = pytest.importorskip("pandas")
    plain, y = pandas.DataFrame({"a": X[:, 0], "b": WEIGHTS}), pandas.Series(WEIGHTS)
    boxed = plain.astype({"b": dtype})
    weights = [] if cls is KNeighborsTransformer else [y + 1]
    method = next(name for name in ("predict", "score_samples", "kneighbors") if hasattr(cls, name))
    fitted = cls().fit(boxed, y.astype(dtype), *(w.astype(dtype) for w in weights))
    np.testing.assert_array_equal(getattr(fitted, method)(boxed), getattr(cls().fit(plain, y, *weights), method)(plain))
    assert list(fitted.feature_names_in_) == ["a", "b"]
    with pytest.raises(ValueError, match="could not convert"):
        cls().fit(plain.assign(b="text").astype({"b": dtype}), y)


def test_samples_are_not_rounded_before_they_are_compared():
    stamps = 2**60 + np.array([[0], [3], [4]])
    assert KNeighborsTransformer(n_neighbors=1).fit(stamps).kneighbors()[0].ravel().tolist() == [3, 1, 1]
    for model, method in ((KernelDensity(), "score_samples"), (KernelRidge(kernel="rbf"), "predict")):
        far, near = (getattr(model.fit(x, [1, 2, 3]), method)(x) for x in (stamps, stamps - 2**60))
        np.testing.assert_allclose(far, near)
    density = KernelDensity(metric="nan_euclidean", metric_params={"missing_values": -999.9})
    score = density.fit(np.float32([[-999.9, 0]])).score(np.float32([[5, 0]]))
    assert score == pytest.approx(-math.log(2 * math.pi))


def test_ridge_keeps_float32():
    x, y = X.astype(np.float32), TARGETS[:, 0].astype(np.float32)
    ours, theirs = (model.fit(x, y).predict(x) for model in both(KernelRidge, kernel="rbf"))
    assert ours.dtype == theirs.dtype
    assert_columns_close(ours, theirs, 1e-4)


def test_large_ridge_forms_no_matrix_and_needs_few_products(monkeypatch):
    samples = np.random.default_rng(1).random((3100, 3))
    y, products = np.sin(5 * samples).sum(axis=1), []
    monkeypatch.setattr(ridge, "kernel_sum", lambda *a, **k: products.append(1) or hmlp.kernel_sum(*a, **k))
    model = KernelRidge(alpha=1e-3, kernel="rbf", gamma=3).fit(samples, y)
    assert len(products) < 15  # Without the preconditioner, hundreds.
    np.testing.assert_allclose(model.predict(samples) + 1e-3 * model.dual_coef_, y, atol=1e-6)
    tracemalloc.start()
    try:
        model.fit(samples, y)
        assert tracemalloc.get_traced_memory()[1] < 8 * 3100**2 / 2
    finally:
        tracemalloc.stop()


def test_ridge_says_when_it_has_not_converged(matrix_free, monkeypatch):
    monkeypatch.setattr(solvers, "MOST_ITERATIONS", 2)
    with pytest.warns(ConvergenceWarning, match="relative residual"):
        KernelRidge(alpha=1e-6, kernel="laplacian").fit(X, TARGETS)


@pytest.mark.parametrize("kernel", DENSITY_KERNELS)
@pytest.mark.parametrize(("metric", "weights"), [("euclidean", None), ("manhattan", WEIGHTS + 0.5)])
def test_density(kernel, metric, weights):
    models = both(KernelDensity, kernel=kernel, metric=metric, bandwidth=0.4)
    ours, theirs = (model.fit(X, sample_weight=weights).score_samples(QUERIES) for model in models)
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("kernel", DENSITY_KERNELS)
@pytest.mark.parametrize("d", [1, 2, 4, 25])
def test_density_integrates_to_one(kernel, d):
    model = KernelDensity(kernel=kernel, bandwidth=0.5).fit(np.zeros((1, d)))
    nodes, shares = np.polynomial.legendre.leggauss(80)
    reach = {"gaussian": 7, "exponential": 45}.get(kernel, 0.5)
    r = (nodes + 1) * reach / 2
    sphere = 2 * math.pi ** (d / 2) / math.gamma(d / 2) * r ** (d - 1)
    density = np.exp(model.score_samples(r[:, None] * np.eye(1, d)))
    assert (sphere * density * shares).sum() * reach / 2 == pytest.approx(1, rel=1e-9)


def test_density_far_away_and_with_zero_weights():
    far = QUERIES + 1000
    model = KernelDensity().fit(X, sample_weight=WEIGHTS)
    terms = -cdist(far, X, "sqeuclidean") / 2 - 1.5 * math.log(2 * math.pi)
    expected = logsumexp(terms, b=WEIGHTS / WEIGHTS.sum(), axis=1)
    np.testing.assert_allclose(model.score_samples(far), expected, rtol=1e-13)
    assert model.score(far) == pytest.approx(expected.sum())
    assert KernelDensity(kernel="tophat").fit([[0]]).score_samples([[1], [5]]).tolist() == [-np.inf] * 2


@pytest.mark.parametrize(
    "params",
    [
        {"bandwidth": "scott"},
        {"bandwidth": "silverman"},
        {"metric": "minkowski", "metric_params": {"p": 3}},
        {"metric": "infinity"},
        {"metric": "haversine"},
    ],
    ids=str,
)
def test_density_parameters(params):
    samples = X[:, : 2 if params.get("metric") else 3]
    ours, theirs = (model.fit(samples).score_samples(samples[:9] / 2) for model in both(KernelDensity, **params))
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_density_with_own_metric():
    ours = KernelDensity(metric=hmlp.Metric(lambda x, y: abs(x - y))).fit(X)
    np.testing.assert_allclose(ours.score(QUERIES), neighbors.KernelDensity(metric="l1").fit(X).score(QUERIES))


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_density_samples(kernel, weights):
    models = both(KernelDensity, kernel=kernel, bandwidth=0.1)
    ours, theirs = (model.fit(X, sample_weight=weights).sample(50, random_state=3) for model in models)
    np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"mode": "connectivity", "n_neighbors": 1, "n_jobs": -1},
        {"p": 1, "n_jobs": 1},
        {"p": 3},
        {"metric": "cosine"},
        {"metric": "minkowski", "metric_params": {"w": np.array([1.0, 2, 3])}},
        {"metric": "precomputed"},
    ],
    ids=str,
)
def test_neighbour_graphs(params):
    samples, queries = (cdist(X, X), cdist(QUERIES, X)) if "precomputed" in params.values() else (X, QUERIES)
    ours, theirs = both(KNeighborsTransformer, **params)
    for graph in (
        lambda model: model.fit_transform(samples),
        lambda model: model.transform(queries),
        lambda model: model.kneighbors_graph(None, 3, "distance"),
    ):
        mine, expected = graph(ours), graph(theirs)
        assert (type(mine), mine.shape, mine.dtype) == (type(expected), expected.shape, expected.dtype)
        np.testing.assert_array_equal(mine.indptr, expected.indptr)
        np.testing.assert_array_equal(mine.indices, expected.indices)
        np.testing.assert_allclose(mine.data, expected.data, atol=1e-7)
    assert ours.effective_metric_ == theirs.effective_metric_
    np.testing.assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


def test_neighbour_graph_feeds_a_classifier():
    labels = TARGETS[:, 0] > 0.5
    pipeline = make_pipeline(KNeighborsTransformer(), neighbors.KNeighborsClassifier(metric="precomputed"))
    expected = neighbors.KNeighborsClassifier().fit(X, labels).predict_proba(QUERIES)
    np.testing.assert_array_equal(pipeline.fit(X, labels).predict_proba(QUERIES), expected)


@pytest.mark.parametrize(
    ("estimator", "error", "words"),
    [
        (KernelRidge(alpha=-1), ValueError, "alpha must be"),
        (KernelRidge(alpha=[1, 2]), ValueError, "alpha has 2 values"),
        (KernelRidge(gamma=-1), ValueError, "gamma"),
        (KernelRidge(kernel="gauss"), ValueError, "unknown"),
        (KernelRidge(kernel=3), TypeError, "hmlp.Metric"),
        (KernelRidge(kernel="precomputed"), ValueError, "square"),
        (KernelDensity(kernel="rbf"), ValueError, "kernel must be one of gaussian"),
        (KernelDensity(bandwidth=0), ValueError, "bandwidth"),
        (KernelDensity(bandwidth="wide"), ValueError, "bandwidth"),
        (KernelDensity(metric="nearest"), ValueError, "unknown metric"),
        (KNeighborsTransformer(n_neighbors=0), ValueError, "n_neighbors"),
        (KNeighborsTransformer(mode="edges"), ValueError, "mode"),
        (KNeighborsTransformer(metric=3), TypeError, "hmlp.Metric"),
    ],
    ids=lambda value: "",
)
def test_bad_parameters(estimator, error, words):
    with pytest.raises(error, match=words):
        estimator.fit(X, TARGETS)


def test_names_in_any_case():
    def results(spelt):
        yield KernelRidge(kernel=spelt("rbf"), gamma=2).fit(X, TARGETS).predict(QUERIES)
        yield KernelRidge(kernel=spelt("precomputed")).fit(X @ X.T, TARGETS).predict(QUERIES @ X.T)
        yield KernelDensity(kernel=spelt("tophat"), metric=spelt("infinity")).fit(X).score_samples(QUERIES)
        for metric in ("minkowski", "cosine"):
            yield KNeighborsTransformer(metric=spelt(metric), p=3).fit(X).kneighbors(np.r_[QUERIES, 0 * X[:1]])[0]

    for upper, lower in zip(results(str.upper), results(str.lower), strict=True):
        np.testing.assert_array_equal(upper, lower)


def test_bad_data():
    with pytest.raises(TypeError, match="X is masked"):
        KernelDensity().fit(np.ma.array(X))
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        KernelRidge().fit(X, TARGETS, WEIGHTS - 1)
    with pytest.raises(ValueError, match="6 neighbours are needed"):
        KNeighborsTransformer().fit_transform(X[:5])


def test_ridge_on_float32_under_a_small_alpha():
    samples, targets = X[:40, :2].astype(np.float32), X[:40, 2].astype(np.float32)
    ours, theirs = both(KernelRidge, alpha=1e-7, kernel="rbf")
    predicted = ours.fit(samples, targets).predict(samples)
    assert predicted.dtype == np.float32
    assert_columns_close(predicted, theirs.fit(samples.astype(float), targets).predict(samples), 1e-5)


def test_density_heeds_the_weights_of_the_default_metric():
    weighted = KernelDensity(metric_params={"w": [1, 4, 9]}).fit(X).score_samples(QUERIES)
    np.testing.assert_allclose(weighted, KernelDensity().fit(X * [1, 2, 3]).score_samples(QUERIES * [1, 2, 3]))


@pytest.mark.parametrize(("metric", "params"), [("mahalanobis", {"V": np.cov(X.T)}), ("sokalmichener", None)])
def test_metrics_as_scikit_learn_spells_them(metric, params):
    samples, keywords = X * (X > 0.5), {"metric": metric, "metric_params": params, "algorithm": "ball_tree"}
    np.testing.assert_allclose(*(e.fit(samples).score_samples(samples[:9]) for e in both(KernelDensity, **keywords)))
    pair = both(KNeighborsTransformer, n_neighbors=None, **keywords)
    np.testing.assert_allclose(*(e.fit(samples).kneighbors(QUERIES, 3)[0] for e in pair))


@pytest.mark.parametrize("among_itself", [False, True])
def test_cosine_puts_the_origin_at_one(among_itself):
    samples = (X[:9] - 0.5) * np.array([1, 0, 1, 1, 0, 1, 1, 1, 0])[:, None]
    distances, indices = (
        KNeighborsTransformer(metric="cosine").fit(samples).kneighbors(None if among_itself else samples)
    )
    expected = cosine_distances(samples, samples.copy())
    if among_itself:
        np.fill_diagonal(expected, np.inf)
    np.testing.assert_array_equal(indices, expected.argsort(axis=1, kind="stable")[:, :5])
    np.testing.assert_allclose(distances, np.sort(expected, axis=1)[:, :5], atol=1e-15)
