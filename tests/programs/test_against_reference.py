"""`pairwise` against `pairwise_ref`. `python -m tests.support.fuzz_pairwise` runs the random cases at length."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
from hmlp import Histogram, TopK, pairwise, pairwise_ref
from hmlp.programs.batches import Side
from hmlp.programs.program import traced
from tests.support.fuzz_pairwise import arrays_in, check, scattered

pytestmark = pytest.mark.filterwarnings("error")

X, Y = np.random.default_rng(0).normal(size=(2, 6, 5))
EDGES = Histogram([-3, -1, 0, 0.5, 4])


def assert_as_reference(*arguments, rtol=1e-12):
    for found, expected in arrays_in(pairwise(*arguments), pairwise_ref(*arguments)):
        np.testing.assert_allclose(found, expected, rtol=rtol, strict=True)


def test_random_functions_under_every_reduction():
    gave_values = []

    @settings(max_examples=80)
    @given(st.integers(0, 2**32))
    def run(seed):
        gave_values.append(check(seed, with_keywords=seed % 2 == 1))

    run()
    assert np.mean(gave_values) > 0.8


@pytest.mark.parametrize(
    "reduce", ["sum", "min", "max", "argmin", "argmax", "logsumexp", TopK(3), TopK(3, largest=True), EDGES], ids=str
)
def test_nan_infinities_and_ties(reduce):
    inf, nan = math.inf, math.nan
    M = np.array([[1, nan, 1, nan], [inf, 0, inf, 4], [-inf] * 4, [inf] * 4, [-inf, 2, inf, -3], [nan] * 4])
    assert_as_reference(lambda x, y, i, j: M[i, j], X, Y[:4], reduce)


@pytest.mark.parametrize("width", [1, 5])
def test_softmax_of_scores_of_any_size(width):
    S = np.array([[1e300, 1e300, 0], [-1e300, -1e300, -math.inf], [-math.inf] * 3, [0, 800, 799], [math.nan, 0, 0]])
    assert_as_reference(lambda x, y, i, j: (S[i, j], y[:width]), X[:5], Y[:3], "softmax")


@pytest.mark.parametrize("reduce", [None, "sum", "max"])
@pytest.mark.parametrize("dtype", ["f2", "c16", "?"])
def test_rarer_dtypes(dtype, reduce):
    P = (X + 1j * Y if dtype == "c16" else (X > 0) * (1 + Y**2)).astype(dtype)
    f = (lambda x, y: (abs(x @ y), abs(x + y))) if reduce == "max" else lambda x, y: (x @ y, x * y)
    assert_as_reference(f, P, None, reduce, rtol=2e-3 if dtype == "f2" else 1e-12)


@pytest.mark.parametrize(
    ("f", "reduce"),
    [
        (lambda x, y: (x @ y, np.exp(-np.sum((x - y) ** 2)) * (y - x)), "sum"),
        (lambda x, y: (x @ y, y), "softmax"),
        (lambda x, y: x @ y, "logsumexp"),
        (lambda x, y: (x @ y, x[0] * y[1]), EDGES),
    ],
)
@pytest.mark.parametrize("m", [3, 700])
def test_threads_and_layout_change_no_bit(f, reduce, m):
    P, Q = np.split(np.random.default_rng(1).normal(size=(m + 20_000, 7)).astype(np.float32), [m])
    with hmlp.options(threads=1):
        expected = pairwise(f, P, Q, reduce)
    for threads, layout in ((3, np.asarray), (2, scattered)):
        with hmlp.options(threads=threads):
            for x, y in arrays_in(pairwise(f, layout(P), layout(Q), reduce), expected):
                np.testing.assert_array_equal(x, y, strict=True)


def test_a_long_ragged_list_with_arrays_of_its_own():
    rng = np.random.default_rng(2)
    sets = [rng.normal(size=(n, 5)) for n in rng.integers(0, 4, 5000)]
    W = [rng.random(len(points)) for points in sets]
    found = pairwise(lambda x, y, i, j, batch: W[batch][j] * (x @ y), X, sets, "sum")
    np.testing.assert_allclose(found, [X @ points.T @ w for points, w in zip(sets, W, strict=True)], atol=1e-13)


@pytest.mark.parametrize("function", [pairwise, pairwise_ref])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda x, y, i, j: x if i else y[1:], X, Y), "differing lengths, 4 and 5"),
        ((np.dot, X, Y, "mean"), "reduce must be .* not 'mean'"),
        ((np.dot, X, Y, TopK(7)), "k.*7, but Y has only 6"),
        ((np.dot, [X, X], [Y]), "do not match"),
        ((np.dot, np.stack([X] * 2), np.stack([Y] * 3)), "batch axes of X"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    f, *rest = arguments
    with pytest.raises(ValueError, match=message):
        function((lambda x, y: x @ y) if f is np.dot else f, *rest)


@pytest.mark.parametrize("function", [pairwise, pairwise_ref])
def test_top_k_takes_no_tuple(function):
    with pytest.raises(TypeError, match="TopK.*tuple"):
        function(lambda x, y: (x @ y, x[0]), X, Y, TopK(1))


def test_differing_lengths_and_unsorted_edges_are_named():
    for f in (lambda x, y: x - y, lambda x, y: x @ y):
        with pytest.raises(ValueError, match="f: .*differing lengths: 5 and 3"):
            pairwise(f, X, Y[:, :3])
    with pytest.raises(ValueError, match="edges must be sorted"):
        Histogram([0, 2, 1])


def changes_a_point(x, y):
    x -= y
    return x


def changes_a_slice(x, y):
    d = x - y
    d[1:] *= 2
    return d


def fills_an_array(x, y):
    d = np.zeros(5)
    d += x
    return d


def swallows_the_refusal(x, y):
    try:
        return np.sum(x, where=y > 0)
    except BaseException:
        return 0.0


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: np.sort(x - y),
        lambda x, y: np.argmax(x - y),
        lambda x, y: np.median(x - y),
        lambda x, y: (x - y).cumsum(),
        lambda x, y: x[y > 0].sum(),
        lambda x, y: np.outer(x, y).sum(),
        lambda x, y: (x[:, None] - y).sum(),
        lambda x, y: np.array([x, y]).max(),
        lambda x, y: np.sum(x, initial=3),
        lambda x, y: math.fsum(x * y),
        lambda x, y: len(set(x)),
        lambda x, y: len(str(x)),
        lambda x, y: np.nan_to_num(x - y, copy=False),
        changes_a_point,
        changes_a_slice,
        fills_an_array,
        swallows_the_refusal,
    ],
)
def test_what_cannot_be_traced_is_refused(f):
    with pytest.raises(TypeError, match="f cannot be compiled because"):
        pairwise(f, X, Y)


def test_a_graph_does_not_grow_with_the_points():
    def size(d):
        M = np.ones((d, d))
        f = lambda x, y: np.linalg.norm(M @ (x - y)) * (x - np.mean(x - y)) + max(x * y)
        points = Side(np.ones((1, d)), "X")
        return len(traced(f, points, points).op.graph.nodes)

    assert size(5) == size(70) == size(2000)
