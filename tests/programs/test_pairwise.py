"""`pairwise` on the inputs that are easy to get wrong: batches, long sums, changing captures and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hmlp
from hmlp import Histogram, TopK, pairwise, pairwise_ref
from hmlp.programs.batches import Side
from hmlp.programs.program import Program
from tests.support.fuzz_pairwise import arrays_in, scattered

pytestmark = pytest.mark.filterwarnings("error")

X, Y = np.random.default_rng(0).integers(-9, 10, (2, 6, 5)).astype(float)


def dot(x, y):
    return x @ y


def assert_as_reference(*arguments):
    for found, expected in arrays_in(pairwise(*arguments), pairwise_ref(*arguments)):
        assert_array_equal(found, expected, strict=True)


def test_members_of_a_list_may_lie_anywhere():
    unaligned = np.zeros(Y.nbytes + 1, np.uint8)[1:].view(float).reshape(Y.shape)
    unaligned[...] = Y
    swapped = Y.astype(Y.dtype.newbyteorder())
    for sets in (
        [Y[::-1], Y[:0], Y[::2], unaligned, np.broadcast_to(Y[0], (4, 5))],
        [swapped[:2], swapped[::-1]],
        [Y, scattered(Y), np.asfortranarray(Y), Y[:, ::-1]],
        [Y[:0], Y[:0]],
    ):
        assert_as_reference(dot, sets, sets[::-1])
        assert_as_reference(dot, X, sets)


@pytest.mark.parametrize("other", [X[:, :3], np.stack([X[:, :3]] * 5), None], ids=["one", "stack", "itself"])
def test_members_of_a_list_keep_their_own_dtypes_and_widths(other):
    sets = [Y.astype("f4"), Y[:2].astype("i1") * 9, np.empty((0, 5)), X[:3].astype("f4"), Y[:, :4].astype("f4")]
    other = other if other is None else other.astype("i1")
    assert_as_reference(lambda x, y, i, j, batch: (x[:3] @ y[:3], batch * len(x)), sets, other)


def test_the_packer_reads_a_list_in_the_dtype_that_an_empty_member_gives_it():
    side = Side([X.astype("f4"), np.empty((0, 5)), Y.astype("f4")], "X")
    assert side.source[0].dtype == side.dtype == np.float64


def test_a_fold_over_a_shared_point_and_the_batch_scales_a_vector():
    W = X[:3]
    for reduce in (None, "sum"):
        assert_as_reference(lambda x, y, i, j, batch: y * (y @ W[batch]), np.stack([X] * 3), Y, reduce)


def test_broadcast_points_give_the_bits_of_their_copy():
    P, Q, W = np.split(np.random.default_rng(3).normal(size=(60, 5)), [7, 57])
    f, stack = lambda x, y, i, j, batch: (y * W[batch], x * W[batch]), np.broadcast_to(Q, (3, *Q.shape))
    assert_array_equal(pairwise(f, P, stack, "sum"), pairwise(f, P, stack.copy(), "sum"))


def test_a_member_without_rows_reads_nothing_out_of_range(monkeypatch):
    tables, table = [], Program.table
    monkeypatch.setattr(Program, "table", lambda *arguments: tables.append(table(*arguments)) or tables[-1])
    assert_as_reference(lambda x, y, i, j: y @ X[j], [X[:0], X, X[:0]], [Y] * 3, "sum")
    assert tables[0].ravel().tolist() == np.sum(X * Y, axis=1).tolist() * 3


def test_arrays_for_each_of_a_thousand_members():
    rng = np.random.default_rng(1)
    P, Q, V = (rng.integers(-9, 10, (1200, n, 5)).astype("f4") for n in (2, 3, 3))
    W = V[..., 0]
    expected = np.einsum("bid,bjd,bj,bjr->bir", P, Q, W, V)
    found = pairwise(lambda x, y, i, j, batch: W[batch][j] * (x @ y) * V[batch, j], P, Q, "sum")
    assert_array_equal(found, expected, strict=True)


def test_ragged_lists_of_a_thousand_members_with_empty_ones_and_two_dtypes():
    rng = np.random.default_rng(2)
    sets = [rng.integers(-9, 10, (n, 5)).astype("f4") for n in rng.integers(0, 4, 1200)]
    W = [points[:, 0] if len(points) else np.array([]) for points in sets]
    V = [points.astype("i1") if at % 3 else points[::-1] for at, points in enumerate(sets)]
    f = lambda x, y, i, j, batch: (W[batch][j] * V[batch][j, 1:], V[batch][j][::-1] @ x)
    assert_as_reference(f, X[:2].astype("f4"), sets, "sum")
    with pytest.raises(TypeError, match="whole member of a list.*compute the rest beforehand"):
        pairwise(lambda x, y, i, j, batch: W[batch].sum(), X, sets)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_single_precision_sums_over_many_coordinates(dtype):
    P = np.full((2, 100_000), 0.1, dtype)
    exact = np.full((2, 2), 100_000 * P[0, 0].item() ** 2, dtype)
    assert_allclose(pairwise(dot, P), exact, rtol=3e-7, strict=True)
    found = hmlp.gkmm("N", "T", P[:, :1], P[:, :1], opkernel=lambda v, i, j: P[i] @ P[j])
    assert_allclose(found, exact, rtol=3e-7, strict=True)


@pytest.mark.parametrize("m", [1, 40])
def test_single_precision_totals_over_many_points(m):
    n, tenth = 300_000, np.float32(0.1)
    P, Q = np.zeros((m, 5), "f4"), np.full((n, 5), tenth)
    scalars, vectors, counts = pairwise(lambda x, y: (x[0] + y[0], x + y, x[0] < y[0]), P, Q, "sum")
    assert scalars.dtype == vectors.dtype == np.float32 and counts.tolist() == [n] * m
    assert_allclose(np.column_stack([scalars, vectors]), n * float(tenth), rtol=1e-6)
    scores = np.linspace(0, 3, n, dtype="f4")
    assert_allclose(pairwise(lambda x, y, i, j: (scores[j], y), P, Q, "softmax"), tenth, rtol=1e-6)
    total = np.exp(scores, dtype=float).sum()
    assert_allclose(pairwise(lambda x, y, i, j: scores[j], P, Q, "logsumexp"), np.log(total), rtol=2e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_of_values_whose_sum_overflows(dtype):
    limits = np.finfo(dtype)
    row = np.array([limits.max / 2, -limits.max / 4, limits.tiny * 1024, np.inf, np.nan], dtype)
    found = pairwise(lambda x, y: (x[0], y), np.array([[0], [-np.inf]], dtype), np.tile(row, (500, 1)), "softmax")
    assert_allclose(found, np.array([row, [0] * 5], dtype), rtol=1e-6, strict=True)


def test_each_call_sees_the_current_captured_values():
    M, V, order, scale = np.eye(5), Y.copy(), np.arange(5), 2.0
    functions = [lambda x, y, i, j: (M @ x) @ y / scale + V[j] @ x, lambda x, y: x[order] @ y + M.T[0] @ y]
    for scale in (2.0, 4.0, 0.0, -3.0):  # noqa: B007
        M[0] += X[0]
        V, order[:] = V[::-1] + 1, np.roll(order, 1)
        for f in functions:
            assert_as_reference(f, X, Y)


@pytest.mark.parametrize("scale", [-3.0, 3.0, 0.0, -0.0, -np.inf, np.nan])
def test_what_signs_rule_out_follows_the_captured_values(scale):
    def f(x, y):
        square = np.sum((x - y) ** 2)
        return (
            np.exp(scale * square),
            np.exp(-square / scale),
            np.exp(square / (scale * square)),
            (scale * square) ** 0.5,
        )

    for found, expected in arrays_in(pairwise(f, X), pairwise_ref(f, X)):
        assert_allclose(found, expected, rtol=1e-15, atol=1e-323)


def test_a_function_near_the_limit_of_operations():
    """The program holds several copies of its graph, whose last steps are a long chain with many ways through it."""

    def f(x, y):
        d = np.sign(x - y)
        for _ in range(40):
            d = d * d
        for _ in range(1500):
            d = -d
        return d / 4 * x

    assert_as_reference(f, X[:2], Y[:3], "sum")
    assert_as_reference(f, np.stack([X[:2]] * 2), Y[:3], "argmax")


def test_an_error_is_raised_only_if_a_pair_reaches_it():
    V = Y[:4]
    assert_as_reference(lambda x, y, i, j: V[j] * x if j < 4 else x, X, Y, "sum")
    with pytest.raises(IndexError, match="f: an index is out of range"):
        pairwise(lambda x, y, i, j: V[j] * x, X, Y, "sum")
    with pytest.raises(IndexError, match="f: an index is out of range"):
        pairwise(lambda x, y, i, j, batch: V[batch] @ x, [X] * 4 + [X.astype("f4")], Y)


@pytest.mark.parametrize("library", ["pandas", "torch"])
def test_other_libraries_arrays(library):
    module = pytest.importorskip(library)
    wrap = module.DataFrame if library == "pandas" else module.tensor
    assert_array_equal(pairwise(dot, wrap(X), wrap(Y)), X @ Y.T, strict=True)
    assert_array_equal(pairwise(dot, [wrap(X), wrap(Y)], Y), [X @ Y.T, Y @ Y.T])
    M, V = wrap(X), wrap(Y).iloc if library == "pandas" else wrap(Y)
    assert_array_equal(
        pairwise(lambda x, y, i, j: (M @ x).sum() * V[j], X, Y, "sum"), (X @ X.T).sum(1)[:, None] * Y.sum(0)
    )


class OnDevice:
    __cuda_array_interface__, shape, ndim, dtype = {}, (6, 5), 2, np.dtype("f8")

    def __array__(self):
        raise AssertionError("It is not to be read.")


DEVICE, MASKED = OnDevice(), np.ma.masked_less(X, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((lambda x, y, i, j: DEVICE[j] @ x, X), TypeError, "f reads a device array"),
        ((dot, X, MASKED), TypeError, "Y is masked"),
        ((lambda x, y, i, j: MASKED[j] @ x, X), TypeError, "masked"),
        ((dot, X[0]), ValueError, "X must be 2-D"),
        ((dot, [X, X[0]]), ValueError, r"X\[1\] must be 2-D"),
        ((dot, [X, X.astype("f4")], [Y]), ValueError, "batches do not match"),
        ((dot, [X, X], np.stack([Y] * 3)), ValueError, "batches do not match"),
        ((dot, X, [Y, Y[:2]], TopK(3)), ValueError, "k is 3, but Y has only 2 points in one member"),
        ((dot, (X, X[:2])), ValueError, "X is ragged; .* a list of 2-D arrays"),
        ((dot, X, [X.tolist(), X[:2].tolist()]), ValueError, "Y is ragged; .* a list of 2-D arrays"),
        ((dot, X, "sum"), TypeError, r"Y must be points, not 'sum'; .*reduce="),
        ((dot, X, Y, np.sum), TypeError, "reduce must be"),
        ((X, X), TypeError, "f must be callable"),
        ((lambda x, y, i: x, X), TypeError, r"f must take \(x, y\) or"),
        ((lambda x, y: None, X), TypeError, "result of f must be a number"),
        ((lambda x, y: X @ x[1:], X), ValueError, r"matrix of shape \(6, 5\) and a vector of length 4"),
        ((lambda x, y: x[5], X), IndexError, "vector of length 5"),
        ((lambda x, y: x if x > y else y, X), ValueError, "no truth value; use .any"),
        ((dot, X, Y, "softmax"), TypeError, r"\(score, value\)"),
        ((np.subtract, X, Y, TopK(1)), TypeError, "TopK needs f to give one scalar, but it gives a vector"),
        ((np.subtract, X, Y, Histogram([0, 1])), TypeError, "Histogram needs f to give a scalar"),
        ((dot, X * 1j, Y, "max"), TypeError, "max needs real values"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pairwise(*arguments)


@pytest.mark.parametrize(
    ("reduction", "argument", "error", "message"),
    [
        (TopK, 0, ValueError, "k must be at least 1"),
        (TopK, 2.0, TypeError, "k must be an integer"),
        (Histogram, 10, ValueError, "edges must be 1-D"),
        (Histogram, [0, np.nan], ValueError, "edges must be sorted"),
        (Histogram, [0, 1j], TypeError, "edges must be real"),
    ],
)
def test_bad_reductions_are_named(reduction, argument, error, message):
    with pytest.raises(error, match=message):
        reduction(argument)
