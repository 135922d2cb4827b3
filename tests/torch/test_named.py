"""Every built-in metric, kernel and semiring: the top level's values, and derivatives that match differences."""

import math

import numpy as np
import pytest
import torch

import hmlp
import hmlp.torch as ht
from hmlp.kernels.registry import KERNELS
from hmlp.pairs.metrics import METRICS, OF_DIFFERENCES
from hmlp.pairs.names import parameters
from hmlp.semirings.named import SEMIRINGS
from tests.support.gradients import assert_same_gradients, check, gradients, tensors

COUNTING = "hamming jaccard dice rogerstanimoto russellrao sokalsneath yule".split()
ALL_METRICS = sorted({definition.__name__ for definition in METRICS.values()})
ALL_KERNELS = sorted({definition.__name__ for definition in KERNELS.values()})


def plain(*inputs):
    return [x.detach().numpy() for x in inputs]


def assert_equal(tensor, array):
    np.testing.assert_array_equal(tensor.detach().numpy(), array, strict=True)


@pytest.mark.parametrize("name", [name for name in ALL_METRICS if name not in COUNTING])
def test_metrics(name):
    d = 2 if name == "haversine" else 5
    X, Y, w, A = tensors((8, d), (7, d), d, (d, d))
    options = {"p": 3} if name == "minkowski" else {}
    given = {
        key: x for key, x in {"w": w, "V": w, "VI": A + 3 * torch.eye(d)}.items() if key in parameters(METRICS[name])
    }
    assert_equal(ht.cdist(X, Y, name, **options), hmlp.cdist(*plain(X, Y), name, **options))
    check(lambda X, Y: ht.cdist(X, Y, name, **options), X, Y)
    for key, value in given.items():
        check(lambda X, value: ht.cdist(X, Y.detach(), name, **options, **{key: value}), X, value, twice=False)  # noqa: B023


@pytest.mark.parametrize("name", COUNTING)
def test_counting_metrics_are_flat(name):
    X, w = tensors((4, 5), 5)
    assert not gradients(lambda X: ht.cdist(X, metric=name), X)[0].any()
    with pytest.raises(TypeError, match=f"'{name}' has no gradient by w"):
        ht.cdist(X, metric=name, w=w).sum().backward()


@pytest.mark.parametrize("name", [name for name in ALL_METRICS if name not in COUNTING])
def test_equal_points_have_finite_gradients(name):
    (X,) = tensors((8, 2 if name == "haversine" else 5))
    options = {"p": 3} if name == "minkowski" else {}
    (found,) = gradients(lambda X, Y=X: ht.cdist(X, Y.detach(), name, **options), X)
    assert found.isfinite().all() and found.any()


@pytest.mark.parametrize("name", ALL_KERNELS)
def test_kernels(name):
    X, Y, w, *numbers = tensors((5, 3), (7, 3), 7, (), ())
    names = [key for key in ("gamma", "coef0") if key in parameters(KERNELS[name])]
    function = lambda X, Y, w, *numbers: ht.kernel_sum(X, Y, w, name, **dict(zip(names, numbers, strict=True)))
    assert_equal(ht.kernel_sum(X, Y, w, name), hmlp.kernel_sum(*plain(X, Y, w), name))
    check(function, X, Y, w, *numbers[: len(names)])
    assert gradients(lambda X: ht.kernel_matrix(X, kernel=name), X)[0].isfinite().all()


@pytest.mark.parametrize("name", ["rbf", "matern", "polynomial", "own"])
def test_kernel_functions(name):
    kernel = (lambda x, y: (1 + x @ y) * np.exp(-np.sum((x - y) ** 2))) if name == "own" else name
    X, Y, W, logs = tensors((5, 3), (7, 3), (7, 2), 7)
    twice = name == "rbf"
    check(lambda X, Y: ht.kernel_matrix(X, Y, kernel), X, Y, twice=twice)
    check(lambda X, Y, logs: ht.kernel_logsumexp(X, Y, logs, kernel), X, Y, logs)
    check(lambda X, W, logs: ht.kernel_sum(X, Y.detach(), W, kernel, log_weights=logs), X, W, logs, twice=twice)
    check(
        lambda Y, W, logs: ht.kernel_sum(Y, None, W, kernel, log_weights=logs, normalize=True, exclude_self=True),
        Y,
        W,
        logs,
        twice=twice,
    )


def test_a_gamma_for_each_point_and_many_columns():
    X, Y, W, gamma = tensors((2, 5, 6), (2, 7, 6), (2, 7, 9), 7)
    check(lambda X, Y, W, gamma: ht.kernel_sum(X, Y, W, gamma=gamma), X, Y, W, gamma)


@pytest.mark.parametrize(
    "metric", ["euclidean", lambda x, y: np.sum((x - y) ** 4), hmlp.Metric(lambda x, y: x * y * y)]
)
def test_pdist_and_knn(metric):
    X, Y = tensors((6, 3), (7, 3))
    assert_equal(ht.pdist(X, metric), hmlp.pdist(*plain(X), metric))
    assert_equal(ht.knn(X, k=2, metric=metric)[1], hmlp.knn(*plain(X), k=2, metric=metric)[1])
    check(lambda X: ht.pdist(X, metric), X)
    check(lambda X, Y: ht.knn(X, Y, 3, metric), X, Y)


def test_knn_with_missing_neighbours():
    X, Y = tensors((6, 3), (7, 3))
    finite = lambda X, Y: ht.knn(X, Y, 3, mask=lambda i, j: j < i)[0].nan_to_num(posinf=0)
    check(finite, X, Y, twice=False)


@pytest.mark.parametrize("name", sorted(definition.__name__ for definition in OF_DIFFERENCES - {METRICS["hamming"]}))
def test_metrics_in_a_box(name):
    X, Y = tensors((5, 3), (7, 3))
    check(lambda X, Y: ht.cdist(X, Y, name, boxsize=[0.7, math.inf, 0.4]), X, Y, twice=False)


@pytest.mark.parametrize("name", [name for name in SEMIRINGS if name != "or_and"])
def test_semirings(name):
    A, B = tensors((2, 4, 6), (6, 5))
    assert_equal(ht.matmul(A, B, name), hmlp.matmul(*plain(A, B), name))
    check(lambda A, B: ht.matmul(A, B, name), A, B)


def test_or_and_gives_bools():
    assert ht.matmul(*tensors((4, 6), (6, 5)), "or_and").dtype == torch.bool


def test_a_semirings_winner_is_the_one_it_reports():
    A = torch.tensor([[1.0, 1.0, 1.0], [-math.inf] * 3], requires_grad=True)
    values, args = ht.matmul(A, torch.tensor([[0.0], [2.0], [2.0]]), "max_plus", return_arg=True)
    values.backward(torch.ones(2, 1))
    assert (args.tolist(), A.grad.tolist()) == ([[1], [-1]], [[0, 1, 0], [0, 0, 0]])


def test_impossible_states_in_the_log_semiring():
    A = torch.tensor([[0.0, -math.inf], [-math.inf, -math.inf], [-1e30, -1e30]], requires_grad=True)
    ht.matmul(A, torch.zeros(2, 1), "log").backward(torch.tensor([[1.0], [1.0], [0.0]]))
    assert A.grad.tolist() == [[1, 0], [0, 0], [0, 0]]


def test_a_log_product_whose_elements_lie_far_apart():
    ours, dense = lambda A, B: ht.matmul(A, B, "log"), lambda A, B: (A[..., None] + B).logsumexp(-2)
    for spread in (10, 3000):
        A, B = ((x.detach() * spread).requires_grad_() for x in tensors((2, 4, 6), (6, 5)))
        assert_same_gradients(ours, dense, A, B)


def squares(X, Y):
    return ((X[:, None] - Y) ** 2).sum(-1)


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize(
    ("ours", "dense"),
    [
        (lambda X, Y: ht.cdist(X, Y), lambda X, Y: squares(X, Y).sqrt()),
        (lambda X, Y: ht.kernel_sum(X, Y, gamma=0.5), lambda X, Y: (-0.5 * squares(X, Y)).exp().sum(1)),
        (lambda X, Y: ht.knn(X, Y, 2)[0], lambda X, Y: squares(X, Y).sqrt().topk(2, largest=False)[0]),
    ],
)
def test_float32_far_from_the_origin(ours, dense, d):
    X, Y = ((x.detach() + 10_000).requires_grad_() for x in tensors((40, d), (50, d), dtype=torch.float32))
    assert_same_gradients(ours, dense, X, Y, tolerance=1e-5)


def test_log_sums_of_distant_points():
    X, Y, logs = tensors((5, 3), (7, 3), 7, dtype=torch.float32)
    dense = lambda X, Y, logs: (logs - squares(X + 30_000, Y * 100)).logsumexp(1)
    assert_same_gradients(
        lambda X, Y, logs: ht.kernel_logsumexp(X + 30_000, Y * 100, logs, gamma=1), dense, X, Y, logs, tolerance=1e-5
    )


def test_points_that_are_left_out_may_be_nan():
    X, Y, w = tensors((5, 3), (7, 3), 7)
    logs = torch.tensor([0.0] * 6 + [-math.inf], dtype=torch.float64)
    spoiled = lambda x: torch.cat([x[:6], x[6:] + math.nan])
    ours = lambda X, Y, w: ht.kernel_sum(X, spoiled(Y), spoiled(w), log_weights=logs, normalize=True, gamma=1)
    assert_same_gradients(ours, lambda X, Y, w: (-squares(X, Y[:6])).softmax(1) @ w[:6], X, Y, w)


def test_huge_and_tiny_coordinates():
    X, Y = tensors((5, 3), (7, 3), dtype=torch.float32)
    for scale in (1e25, 1e-25):
        for function in (lambda X, Y: ht.knn(X, Y, 2)[0], lambda X, Y: ht.cdist(X, Y, "minkowski", p=40)):
            scaled = lambda X, Y, function=function, scale=scale: function(X * scale, Y * scale) / scale
            assert_same_gradients(scaled, function, X, Y, tolerance=1e-4)
        with pytest.raises(ValueError, match="rescale the points"):
            ht.cdist(X * scale, Y * scale).sum().backward()
