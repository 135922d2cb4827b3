"""Each spelling that a function may use on vectors, on whole points and on rows of captured arrays."""

import copy

import numpy as np
import pytest
import scipy.special

import hmlp
from hmlp.programs.batches import Side
from hmlp.programs.program import traced

pytestmark = pytest.mark.filterwarnings("error")

SPELLINGS = {
    "totals": """x @ y; np.dot(x, y); x.dot(y); (x - y).sum(); np.sum(x * y, axis=0); sum(x > y); len(x);
        np.prod(1 + x * y / 99); (x > y).any(); np.all(x > y - 3); any(x > y + 3); np.linalg.norm(x - y);
        np.linalg.norm(x - y, 1)""",
    "elements": """(x - y) ** 2 / 3; x < y; np.exp(x - y); np.where(x > y, x, 0); x[::-1] * y[...]; listed * y;
        np.array([x @ y, 1, x @ x]); M @ (x - y); (M @ y) @ M; x[1:] @ y[:-1]""",
    "some elements": """np.mean(x * y); (x - y).min(); np.max(abs(x - y)); max(x * y); x[0] * y[-1]; x[[0, -1]] - y[0];
        np.sum((x - np.mean(x - y)) ** 2)""",
    "three elements": "np.cross(x[:3], y[-3:]); (lambda a, b, c: a * b - c)(*(x - y)[:3])",
}
SHORTEST = {"some elements": 1, "three elements": 3}
CASES = [(name, d) for name in SPELLINGS for d in (0, 1, 3, 50, 5000) if d >= SHORTEST.get(name, 0)]


def made(name, d):
    """The function, and its two point sets."""
    X, Y, M = np.split(np.random.default_rng(d).normal(size=(14, d)), [3, 8])
    body = SPELLINGS[name].replace(";", ",")
    return eval(f"lambda x, y: ({body})", {"np": np, "M": M, "listed": M[0].tolist()}), X, Y


@pytest.mark.parametrize(("name", "d"), CASES)
def test_on_points(name, d):
    f, X, Y = made(name, d)
    values = [f(x, y) for x in X for y in Y]
    for found, column in zip(hmlp.pairwise(f, X, Y, "sum"), zip(*values, strict=True), strict=True):
        expected = np.reshape(column, (len(X), len(Y), *np.shape(column[0]))).sum(axis=1)
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10, strict=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_on_rows(name):
    f, X, Y = made(name, 50)
    opkernel = lambda v, i, j: tuple([np.sum(x * 1.0) if np.ndim(x) else x for x in f(X[i], Y[j, ...])])
    values = np.array([[opkernel(0, i, j) for j in range(len(Y))] for i in range(len(X))])
    found = hmlp.gkmm("N", "T", X[:, :1], Y[:, :1], opkernel=opkernel)
    np.testing.assert_allclose(np.stack(found, axis=-1), values, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_graph_grows_with_the_length(name):
    def size(d):
        f, X, Y = made(name, d)
        return len(traced(f, Side(X, "X"), Side(Y, "Y")).op.graph.nodes)

    assert size(50) == size(300) and size(3000) == size(5000) < 2 * size(50)


def changes_another_name(x, y):
    d = x - y
    same, other = d.conj(), copy.copy(d)
    same *= 2
    other += 1
    return d, other, hasattr(d, "at"), hasattr(d, "argmax")


def test_names_and_attributes_are_an_ndarrays():
    _, X, Y = made("totals", 5)
    np.testing.assert_equal(hmlp.pairwise(changes_another_name, X, Y), hmlp.pairwise_ref(changes_another_name, X, Y))


def assigns_a_part(x, y):
    d = x - y
    d.real = 0
    return d


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, y: 1 + scipy.special.logsumexp(x * y), r"\(at `scipy.special.logsumexp\(x \* y\)`\); write"),
        (lambda x, y: np.full(3, x[0]), r"\(at `np.full\(3, x\[0\]\)`\).*np.array\(\["),
        (lambda x, y: x @ y * float(x), r"\(at `float\(x\)`\)"),
        (lambda x, y: x[y > 0].sum(), r"\(at `x\[y > 0\]`\); choose with np.where"),
        (assigns_a_part, "it assigns to .real"),
    ],
)
def test_a_refusal_quotes_the_construct_and_offers_a_spelling(f, message):
    with pytest.raises(TypeError, match=message):
        hmlp.pairwise(f, np.ones((2, 5)))


def test_reading_a_captured_row_is_not_taken_for_writing_it():
    P = np.ones((2, 5))
    with pytest.raises(TypeError, match="cannot be vectorised") as caught:
        hmlp.gkmm("N", "T", P, P, opkernel=lambda v, i, j: P[i][None] @ P[j][:, None] @ v)
    assert "cannot write" not in str(caught.value)
