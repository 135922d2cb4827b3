"""Users' own functions: every reduction, batches, pairs left out, and whatever a function may capture."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hmlp
import hmlp.torch as ht
from hmlp.gradients import domains, scatter
from tests.support import pruning
from tests.support.gradients import assert_same_gradients, check, gradients, tensors

EDGES = np.linspace(0, 2, 5)
FUNCTIONS = {
    "scalar": lambda w: lambda x, y, i, j: np.sin(x @ y) * w[j],
    "vector": lambda w: lambda x, y, i, j: np.sin(x @ y) * (x - y * w[j]),
    "pair": lambda w: lambda x, y, i, j: (x @ y, y * w[j]),
    "weighted": lambda w: lambda x, y, i, j: (np.linalg.norm(x - y), x @ y * w[j]),
}
CASES = [
    *[(reduce, "scalar", 3) for reduce in (None, "sum", "min", "max", "logsumexp", hmlp.TopK(2, True))],
    *[(reduce, "vector", 6) for reduce in (None, "sum", "min", "logsumexp")],
    *[(reduce, "pair", 3) for reduce in (None, "sum", "max", "softmax")],
    ("softmax", "pair", 6),
    ("softmax", "weighted", 3),
    (hmlp.Histogram(EDGES), "weighted", 3),
]


def arrays(result):
    return [x.detach().numpy() for x in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize(("reduce", "form", "d"), CASES, ids=str)
def test_reductions(reduce, form, d):
    X, Y, w = tensors((5, d), (7, d), 7)
    ours = lambda X, Y, w: ht.pairwise(FUNCTIONS[form](w), X, Y, reduce)
    x, y, weights = arrays((X, Y, w))
    expected = hmlp.pairwise(FUNCTIONS[form](weights), x, y, reduce)
    pruning.assert_same(arrays(ours(X, Y, w)), expected)
    check(ours, X, Y, w)


@pytest.mark.parametrize("reduce", ["argmin", "argmax", hmlp.Histogram(EDGES)], ids=str)
def test_integer_results(reduce):
    (X,) = tensors((5, 3))
    result = ht.pairwise(lambda x, y: x @ y, X, None, reduce)
    assert not result.requires_grad
    pruning.assert_same(result.numpy(), hmlp.pairwise(lambda x, y: x @ y, *arrays(X), None, reduce))


def test_the_third_derivative():
    X, Y = tensors((4, 3), (5, 3))
    total = lambda X, Y: ht.pairwise(lambda x, y: np.exp(x @ y), X, Y, "logsumexp").square().sum()
    check(lambda X, Y: torch.autograd.grad(total(X, Y), X, create_graph=True), X, Y)


LEAVING_OUT = {
    "mask": {"mask": lambda i, j: (i + j) % 3 != 0},
    "blocks": {"blocks": [(slice(0, 3), slice(1, 6)), (np.array([1, 4, 3]), torch.tensor([0, 2, 2, 6]))]},
    "boxsize": {"boxsize": 0.6},
}


@pytest.mark.parametrize("keyword", LEAVING_OUT)
@pytest.mark.parametrize(("reduce", "form", "d"), [CASES[n] for n in (2, 4, 7, 14, 16)], ids=str)
def test_leaving_pairs_out(keyword, reduce, form, d):
    check(
        lambda X, Y, w: ht.pairwise(FUNCTIONS[form](w), X, Y, reduce, **LEAVING_OUT[keyword]),
        *tensors((5, d), (7, d), 7),
        twice=False,
    )


BATCHES = {
    "stacks": ([(2, 4, 5), (2, 6, 5)], lambda X, Y: (X, Y)),
    "one Y": ([(3, 4, 5), (6, 5)], lambda X, Y: (X, Y)),
    "broadcast": ([(2, 1, 4, 5), (3, 6, 5)], lambda X, Y: (X, Y)),
    "lists": ([(7, 5), (11, 5)], lambda X, Y: (list(X.split([3, 0, 4])), list(Y.split([6, 2, 3])))),
    "one X": ([(4, 5), (9, 5)], lambda X, Y: (X, list(Y.split([6, 3])))),
    "widths": ([(7, 5), (11, 5)], lambda X, Y: ([X[:3], X[3:, :2]], [Y[:6], Y[6:, :2]])),
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("reduce", [None, "sum", "max", "softmax"])
def test_batches(batch, reduce, monkeypatch):
    shapes, arranged = BATCHES[batch]
    monkeypatch.setattr(domains, "_GROUP_LINES", 22)

    def ours(X, Y, w):
        f = lambda x, y, i, j, batch: (x @ y / np.linalg.norm(y), np.sin(x[0] * y[1]) * w[batch, j] * w[0, i])
        return ht.pairwise(f, *arranged(X, Y), reduce)

    check(ours, *tensors(*shapes, (6, 6)), twice=reduce == "sum" and batch == "lists")


@pytest.mark.parametrize("batch", ["broadcast", "lists", "one X"])
def test_batches_in_the_named_functions(batch):
    shapes, arranged = BATCHES[batch]

    def ours(X, Y):
        X, Y = arranged(X, Y)
        w = [y[:, 0] for y in Y] if isinstance(Y, list) else Y[..., 0]
        return (
            ht.cdist(X, Y),
            ht.pdist(Y),
            ht.knn(X, Y, 2),
            ht.kernel_sum(X, Y, w),
            ht.kernel_logsumexp(X, Y, w),
            ht.cdist(Y, metric="seuclidean"),
        )

    inputs = tensors(*shapes)
    check(ours, *inputs, twice=False)
    X, Y = ([arrays(x)[0] for x in side] if isinstance(side, list) else arrays(side)[0] for side in arranged(*inputs))
    distances, condensed = ([x.detach().numpy() for x in each] for each in ours(*inputs)[:2])
    pruning.assert_same(distances + condensed, [*hmlp.cdist(X, Y), *hmlp.pdist(Y)])


def test_no_points():
    X, Y = tensors((0, 3), (4, 3))
    assert ht.pairwise(lambda x, y: x @ y, [], Y) == ht.cdist([]) == ht.kernel_sum([]) == []
    assert not gradients(lambda Y: ht.cdist(X.reshape(0, 2, 3), Y, "seuclidean"), Y)[0].any()
    for reduce in ("sum", "min", "logsumexp"):
        for sides in ((X, Y), (Y, X)):
            found = gradients(lambda X, Y, reduce=reduce: ht.pairwise(lambda x, y: x @ y, X, Y, reduce), *sides)
            torch.testing.assert_close(found, tuple(map(torch.zeros_like, sides)))


def test_a_list_with_a_tensor_for_each_member():
    X, V = tensors((300, 2, 3), (300, 2, 5))
    ours = lambda X, V: (lambda W: ht.pairwise(lambda x, y, i, j, b: (x @ y) * W[b][j], X, None, "sum"))(list(V))
    assert_same_gradients(ours, lambda X, V: X @ X.mT @ V, X, V)


@pytest.mark.parametrize("options", [{}, LEAVING_OUT["blocks"], {"mask": lambda i, j: j <= i}])
def test_arrays_that_both_points_index(options, monkeypatch):
    monkeypatch.setattr(scatter, "ALL_BINS", 80)
    kinds = torch.tensor([0, 1, 1, 2, 0, 2, 1])

    def ours(X, bias, shifts, table):
        f = lambda x, y, i, j: (x @ y + bias[i, j] + shifts[i - j], table[kinds[i], kinds[j]])
        return ht.pairwise(f, X, None, "softmax", **options)

    check(ours, *tensors((7, 3), (7, 7), 13, (3, 3, 5)), twice=not options)


def test_a_table_to_interpolate():
    knots = np.linspace(0, 1, 9)
    check(
        lambda X, fp: ht.pairwise(lambda x, y: np.interp(x @ y / 3, knots, fp), X, None, "sum"), *tensors((3, 4, 3), 9)
    )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.raw, self.L = map(torch.nn.Parameter, tensors((), (6, 6)))
        self.table = torch.nn.Embedding(2, 6, padding_idx=0).double()
        self.block = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Dropout().eval(), torch.nn.ELU()).double()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).double()

    @property
    def width(self):
        return F.softplus(self.raw)


def rectified(x):
    F.relu(x, inplace=True)
    return x


MODEL = Model()
SPELLINGS = [
    lambda x, y: torch.exp(-MODEL.raw * (x - y).pow(2).sum(dim=-1)) + math.pi * (-MODEL.raw.exp()),
    lambda x, y: torch.where((x - y).norm() < MODEL.width, torch.dot(x, y), MODEL.width**2),
    lambda x, y: (x - y) @ ((MODEL.L @ MODEL.L.T * MODEL.raw) @ (x - y)),
    lambda x, y: torch.linalg.norm(MODEL.L[:5].tril() @ (x - y) / MODEL.L[0, 1:], ord=3),
    lambda x, y: torch.sigmoid(MODEL.net(x) @ MODEL.net(y)) + MODEL.net(x * y)[1],
    lambda x, y: F.cosine_similarity(x, y, dim=0) + torch.cat([x, y]).abs().amax() + torch.std(x * y),
    lambda x, y: torch.stack([x[0], y[1]]).clamp(min=0.5).rsqrt().mean() * F.softplus(x - y).prod(),
    lambda x, y: torch.max(x, y).sum() + torch.special.erf(torch.min(x - y)) + F.gelu(x - y) @ F.relu(y - x * x),
    lambda x, y: F.softmax(900 * x, dim=0) @ y.log_softmax(-1) * torch.logsumexp(x * y, 0) + torch.std(x, False),
    lambda x, y: MODEL.block(x) @ MODEL.table((y[0] > 0.5) * 1) + F.logsigmoid(F.pairwise_distance(x, y)),
    lambda x, y: x.detach() @ x.where(x > y, y).masked_fill(y > 0.9, 0) * (x @ y).detach() + rectified(x - y).sum(),
    lambda x, y: torch.where(x[0] < y[0], x @ y, torch.ones_like(x[0])) * (x[1] < y[1]).to(torch.float64),
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_pytorchs_spellings(f):
    X, Y = tensors((3, 6), (4, 6))
    ours, dense = ht.pairwise(f, X, Y), torch.stack([torch.stack([f(x, y) for y in Y]) for x in X])
    torch.testing.assert_close(ours, dense)
    found, expected = (gradients(lambda *_, x=x: x, X, Y, *MODEL.parameters()) for x in (ours, dense))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "spell", [float, math.fabs, np.abs, lambda g: g.item(), lambda g: max(g, 0), lambda g: g if g > 0 else -g]
)
def test_no_spelling_of_a_number_loses_its_gradient(spell):
    X, gamma = tensors((4, 3), ())
    ours = lambda gamma: ht.pairwise(lambda x, y: spell(gamma) * (x @ y) if x[0] < 2 * gamma + 1 else 0, X.detach())
    assert_same_gradients(ours, lambda gamma: gamma * (X @ X.T).detach(), gamma)


class Scaled(torch.nn.Module):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def forward(self, r):
        return math.fabs(self.gamma) * r


class Indexed(Scaled):
    def forward(self, x, y, i, j):
        return self.gamma.item() * (x @ y)


def of_product(net):
    return lambda x, y: net(x @ y)


@pytest.mark.parametrize(
    "make",
    [
        lambda gamma: Indexed(gamma[None]),
        lambda gamma: of_product(Scaled(gamma)),
        lambda gamma: of_product(torch.nn.Sequential(torch.nn.Identity(), Scaled(gamma))),
    ],
)
def test_a_users_module_is_traced_as_a_function_is(make):
    X, gamma = tensors((4, 3), ())
    assert_same_gradients(lambda g: ht.pairwise(make(g), X.detach()), lambda g: g * (X @ X.T).detach(), gamma)


def test_detach_stops_a_gradient():
    X, gamma = tensors((4, 3), ())
    ours = lambda gamma: ht.pairwise(lambda x, y: gamma.detach() * gamma * (x @ y), X.detach())
    assert_same_gradients(ours, lambda gamma: gamma.detach() * gamma * (X @ X.T).detach(), gamma)


def test_numpy_arrays_may_change_before_the_backward_pass():
    (X,), w, Y = tensors((4, 3)), np.ones(4), np.ones((4, 3))
    total = ht.pairwise(lambda x, y, i, j: w[j] * (x @ y), X, Y, "sum").sum()
    w[:], Y[:] = 5, 7
    assert (torch.autograd.grad(total, X)[0] == 4).all()


@pytest.mark.parametrize("d", [3, 6])
def test_dead_branches_and_masked_nan_give_exactly_zero(d):
    X, W = tensors((5, d), (d, d))
    padded = lambda X: torch.cat([X[:4], X[4:] + math.nan])

    def ours(X, W):
        f = lambda x, y: (y - x) / np.linalg.norm(W @ x - W @ y) if np.any(x != y) else 0
        return ht.pairwise(f, padded(X), None, "sum", mask=lambda i, j: i < 4 and j < 4)[:4]

    def dense(X, W):
        gaps = X[None, :4] - X[:4, None]
        return (gaps / ((gaps @ W.T).square().sum(-1, True) + torch.eye(4)[..., None]).sqrt()).sum(1)

    assert_same_gradients(ours, dense, X, W)


@pytest.mark.parametrize("spell", [lambda s: 1 / (2 * s**2), lambda s: (s - 1).sqrt() * 2, torch.log])
def test_a_dead_branch_of_tensors_alone_gives_exactly_zero(spell):
    (X,), sigma = tensors((4, 3), dtype=torch.float32), torch.zeros((), dtype=torch.float64, requires_grad=True)
    ours = lambda s: ht.pairwise(lambda x, y: x[0] * (spell(s) if s > 0 else s.exp()), X.detach())
    assert ours(sigma).dtype == torch.float32
    assert_same_gradients(ours, lambda s: X.detach()[:, :1].expand(4, 4) * s.exp(), sigma, tolerance=1e-5)


def test_ties_go_to_the_lowest_index():
    X, Y = torch.zeros(1, 1), torch.tensor([[2.0], [1.0], [1.0], [2.0]], requires_grad=True)
    for reduce, expected in (("min", [0, 1, 0, 0]), ("max", [1, 0, 0, 0]), (hmlp.TopK(3), [1, 1, 1, 0])):
        result = ht.pairwise(lambda x, y: x[0] + y[0], X, Y, reduce)
        assert torch.autograd.grad(result[0].sum(), Y)[0].ravel().tolist() == expected


def test_a_softmax_of_huge_and_of_no_scores():
    X, V = torch.tensor([[-1e30], [-math.inf], [1e9]]), torch.ones(4, 5, requires_grad=True)
    ht.pairwise(lambda x, y, i, j: (x[0], V[j]), X, V, "softmax").sum().backward()
    assert (V.grad == 0.5).all()


@pytest.mark.parametrize("d", [3, 6])
def test_the_backward_pass_skips_the_same_pairs(d):
    X = torch.from_numpy(pruning.clustered(300, d)).requires_grad_()
    (strengths,), kinds = tensors((2, 2)), torch.arange(300) % 2

    def ours(X, strengths):
        def f(x, y, i, j):
            square = np.sum((x - y) ** 2)
            return strengths[kinds[i], kinds[j]] * (0.02 - square) ** 2 if square < 0.02 else 0

        return ht.pairwise(f, X, None, "sum")

    total = ours(X, strengths).square().sum()
    with pruning.forced() as routes:
        found = torch.autograd.grad(total, [X, strengths])
    assert routes == [pruning.TREE] * 3
    dense = strengths[kinds[:, None], kinds] * (0.02 - (X[:, None] - X).square().sum(-1)).relu() ** 2
    torch.testing.assert_close(found, torch.autograd.grad(dense.sum(1).square().sum(), [X, strengths]))


def test_the_backward_pass_skips_by_the_mask():
    Q, K, V = tensors(*[(400, 8)] * 3)
    result = ht.pairwise(lambda q, k, i, j: (q @ k, V[j]), Q, K, "softmax", mask=lambda i, j: 0 <= i - j < 9)
    with pruning.forced(pruning.MASK) as routes:
        found = gradients(lambda *_: result, Q, K, V)
    assert routes == [pruning.MASK] * 2
    window = torch.ones(400, 400).tril().triu(-8).log()
    torch.testing.assert_close(found, gradients(lambda Q, K, V: (Q @ K.T + window).softmax(1) @ V, Q, K, V))
