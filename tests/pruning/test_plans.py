"""What is decided and reported, and that settings change no result."""

import numpy as np
import pytest

import hmlp
from tests.support.pruning import MASK, SORTED, TREE, assert_as_all_pairs, assert_same, clustered, skipping

X, WIDE = clustered(1100), clustered(1100, 20)
LABELS, WEIGHTS = np.random.default_rng(0).integers(0, 30, 1100), clustered(1100, 5)


def square(x, y):
    return np.sum((x - y) ** 2)


def same_label(i, j):
    return LABELS[i] == LABELS[j]


CALLS = {
    "knn": (lambda: hmlp.knn(X, k=5), TREE),
    "radius": (lambda: hmlp.radius_neighbors(X, radius=0.05), TREE),
    "sum": (lambda: hmlp.kernel_sum(X, gamma=2e4), TREE),
    "vectors": (lambda: hmlp.kernel_sum(X, None, WEIGHTS, gamma=2e4), TREE),
    "bins": (lambda: hmlp.pairwise(lambda x, y: (square(x, y), y[0]), X, None, hmlp.Histogram([0, 0.01])), TREE),
    "causal": (lambda: hmlp.kernel_sum(WIDE, mask=lambda i, j: j <= i), MASK),
    "labels": (lambda: hmlp.knn(WIDE, k=3, mask=same_label), SORTED),
}


@pytest.mark.parametrize("name", CALLS)
def test_threads_change_no_bit(name):
    (call, route), results = CALLS[name], []
    for threads in (1, 2, 3):
        with skipping(route), hmlp.options(threads=threads):
            results.append(call())
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("sizes", [{"mc": 7, "nc": 5, "kc": 2}, {"mr": 3, "nr": 32}, {"nr": 2}], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_blocking_changes_no_result(name, sizes):
    with hmlp.options(blocking=hmlp.Blocking(**sizes)):
        assert_as_all_pairs(*CALLS[name], 1e-12)


RNG = np.random.default_rng(1)
CUBE, MANY, GROUPS = RNG.random((12_000, 3)), RNG.random((4000, 40)), RNG.integers(0, 50, 4000)
PAIRS = RNG.random((4000, 4000), np.float32) < 0.5


@pytest.mark.parametrize(
    ("function", "args", "keywords", "words"),
    [
        (hmlp.knn, [CUBE], {}, "yes, by a k-d tree"),
        (hmlp.kernel_sum, [CUBE], {"gamma": 1e6}, "yes, by a k-d tree"),
        (hmlp.pairwise, [square, CUBE, None, "max"], {}, "yes, by a k-d tree"),
        (hmlp.gkrm, ["N", "T", MANY, MANY], {"mask": lambda i, j: j <= i}, "yes, by the mask, for"),
        (hmlp.knn, [MANY], {"mask": lambda i, j: GROUPS[i] == GROUPS[j]}, "yes, by the mask, after sorting"),
        (hmlp.knn, [CUBE[:100]], {}, "too small"),
        (hmlp.knn, [MANY], {}, "at most 16 coordinates"),
        (hmlp.knn, [CUBE], {"k": 257}, "cannot take its pairs in another order"),
        (hmlp.knn, [MANY[:, :12]], {}, "a tree would cost more"),
        (hmlp.kernel_sum, [CUBE], {}, "too many of the pairs"),
        (hmlp.pairwise, [lambda x, y: (square(x, y), y), CUBE, None, "softmax"], {}, "every pair enters"),
        (hmlp.pairwise, [square, CUBE[:3000]], {}, "every pair has a place"),
        (hmlp.gkmm, ["N", "T", MANY, MANY], {}, "every pair has a place"),
        (hmlp.gkrm, ["N", "N", np.stack([MANY, MANY]), MANY.T], {"mask": lambda i, j: j <= i}, "a stack"),
        (hmlp.knn, [MANY], {"mask": lambda i, j: PAIRS[i, j]}, "ruled out by the mask"),
        (hmlp.knn, [MANY], {"mask": lambda i, j: i != j}, "too little is ruled out"),
    ],
)
def test_explain(function, args, keywords, words):
    plan = hmlp.explain(function, *args, **keywords)
    assert words in plan.skipping and plan.skipping in str(plan)
    assert plan.skips == words.startswith("yes")


def test_explain_leaves_out_untouched():
    out = np.full(4000, 7.0)
    assert hmlp.explain(hmlp.gkrm, "N", "T", MANY[:, :4], MANY[:, :4], mask=lambda i, j: j == i, out=out).skips
    assert (out == 7).all()


def test_explain_refuses_other_functions():
    with pytest.raises(TypeError, match="function must be"):
        hmlp.explain(hmlp.cdist, X, X)
