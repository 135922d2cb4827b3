"""A long list of products runs as one problem."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hmlp
from hmlp import gkmm, gkmm_ref, gkrm, gkrm_ref, matmul
from hmlp.jit.headers import CONTIGUOUS, WRITEABLE, matrix_headers
from hmlp.products import lists, primitives
from hmlp.semirings import named

COUNT = lists.LEAST_MEMBERS + 3
LAYOUTS = (lambda x: x, np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2], lambda x: x[::-1].copy()[::-1])


def operands(trans_a="N", trans_b="N", dtype="f8", most=20):
    """Whole numbers, so that every order of summing gives the same. Some members are empty."""
    rng = np.random.default_rng(0)

    def matrix(shape, trans):
        values = rng.integers(-9, 9, shape if trans == "N" else shape[::-1]) * (1 + 2j if dtype == "c16" else 1)
        return LAYOUTS[rng.integers(len(LAYOUTS))](values.astype(dtype))

    shapes = [(0, 3, 2), (3, 0, 2), (3, 2, 0), *rng.integers(1, most, (COUNT - 3, 3)).tolist()]
    return [matrix((m, k), trans_a) for m, _, k in shapes], [matrix((k, n), trans_b) for _, n, k in shapes]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(ours, theirs, strict=True)


@pytest.fixture
def as_one(monkeypatch):
    """Nothing may go member by member."""
    monkeypatch.delattr(primitives, "evaluate_list")
    monkeypatch.delattr(named, "evaluate_list")


def test_headers_say_what_numpy_does():
    arrays = [layout(np.ones((3, 5), "f4")) for layout in LAYOUTS] + [np.broadcast_to(1.0, (2, 4))]
    for array, header in zip(arrays, matrix_headers(arrays), strict=True):
        assert header["place"].tolist() == [array.ctypes.data, *array.strides]
        assert (tuple(header["shape"]), header["dtype"]) == (array.shape, id(array.dtype))
        assert bool(header["flags"] & CONTIGUOUS) == array.flags.forc
        assert bool(header["flags"] & WRITEABLE) == array.flags.writeable
    for other in (np.ones(3), np.ones((1, 1, 1)), [[1.0]], np.ma.ones((1, 1))):
        assert matrix_headers([*arrays, other]) is None


@pytest.mark.parametrize("flags, dtype", [("NN", "f8"), ("TN", ">f4"), ("NT", "i1"), ("CC", "c16")])
@pytest.mark.parametrize("blocking", [None, hmlp.Blocking(mr=2, nr=4, mc=4, nc=8, kc=3)])
def test_products_and_their_rows(flags, dtype, blocking, as_one):
    A, B = operands(*flags, dtype, most=12)
    ops = {"opkernel": lambda v, i, j, batch: (v, 100 * batch + 10 * i + j)}
    with hmlp.options(threads=2, blocking=blocking):
        assert_same(gkmm(*flags, A, B, **ops), gkmm_ref(*flags, A, B, **ops))
        assert_same(gkrm(*flags, A, B, **ops), gkrm_ref(*flags, A, B, **ops))


def test_a_mask_and_a_fold_in_order(as_one):
    A, B = operands(most=12)
    ops = {"opreduce": lambda c, x: c / 2 + x, "init_c": 1.0, "mask": lambda i, j, batch: (i + j + batch) % 3 > 0}
    assert_same(gkrm("N", "N", A, B, **ops), gkrm_ref("N", "N", A, B, **ops))


def test_few_long_rows_and_large_bytes(as_one):
    rng = np.random.default_rng(0)
    A, B = ([rng.integers(-9, 9, (n + q % 2, 70), "i1") for q in range(COUNT)] for n in (1, 900))
    exact = [a.astype("i4") @ b.T for a, b in zip(A, B, strict=True)]
    assert_same(gkmm("N", "T", A, B, acc_dtype="i4"), exact)
    assert_same(gkrm("N", "T", A, B, acc_dtype="i4", opreduce=max), [each.max(axis=1) for each in exact])


def test_one_matrix_goes_with_every_member(as_one):
    A, B = [np.full((q, 3), q) for q in range(COUNT)], np.arange(6).reshape(3, 2)
    assert_same(matmul(A, B), [a @ B for a in A])
    assert_same(gkmm("T", "T", B, A), [(a @ B).T for a in A])


def test_members_of_one_shape_beside_an_array_are_still_a_stack():
    assert matmul([np.ones((2, 3))] * COUNT, np.ones((3, 4))).shape == (COUNT, 2, 4)


def test_semirings(as_one):
    A, B = operands()
    assert_same(
        matmul(A, B, "min_plus", return_arg=True),
        [matmul(a, b, "min_plus", return_arg=True) for a, b in zip(A, B, strict=True)],
    )


def test_out_may_be_another_members_operand(as_one):
    A = [np.full((3, 3), q, "f8", order="CF"[q % 2]) + np.arange(3) for q in range(COUNT)]
    expected, out = [a @ a + old for a, old in zip(A, A[::-1], strict=True)], A[::-1]
    result = gkmm("N", "N", A, A, out=out, accumulate=True)
    assert_same(out, expected)
    assert all(map(lambda x, y: x is y, result, out))


def test_members_may_differ_in_dtype():
    A, B = operands()
    A[7], B[9] = A[7].astype("f4"), B[9].astype(">f8")
    assert_same(matmul(A, B), [a @ b for a, b in zip(A, B, strict=True)])


def test_what_is_wrong_is_named_before_anything_is_written():
    A = [np.ones((2, 2)) for _ in range(COUNT)]
    out = [np.zeros((2, 2)) for _ in A]

    def but_last(arrays, other):
        return [*arrays[:-1], other]

    for B, given, error, message in [
        (but_last(A, np.ones((3, 2))), out, ValueError, rf"inner sizes differ.*B\[{COUNT - 1}\]"),
        (A[1:], out, ValueError, "must have one length"),
        ([a.astype(object) for a in A], out, TypeError, r"B\[0\] has dtype object"),
        (A, but_last(out, np.zeros((2, 3))), ValueError, rf"out\[{COUNT - 1}\] has shape"),
        (A, but_last(out, out[0].T), ValueError, "overlap"),
        (A, but_last(out, np.frombuffer(bytes(32)).reshape(2, 2)), ValueError, "read-only"),
        (A, [each.astype(int) for each in out], TypeError, "another kind"),
        (A, out[1:], ValueError, "members"),
    ]:
        with pytest.raises(error, match=message):
            gkmm("N", "N", A, B, out=given)
    assert not np.any(out)
