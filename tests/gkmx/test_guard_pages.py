"""Generated code touches no byte outside its arrays: each one here lies against an inaccessible page."""

import ctypes
import mmap
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

import hmlp
from hmlp.gkmx import job
from hmlp.problem import sinks

pytestmark = pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")

sizes = st.integers(0, 40)
blockings = st.builds(hmlp.Blocking, mc=st.integers(1, 20), nc=st.integers(1, 40), kc=st.integers(1, 20))


def fenced_bytes(size, at_end):
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    first = (pages + 1) * mmap.PAGESIZE - size if at_end else mmap.PAGESIZE
    return memory[first : first + size]


class Fencer:
    """Makes arrays of small whole numbers, in a random order and direction, against a random end."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, shape, dtype):
        values = self.rng.integers(0, 5, shape).astype(dtype)
        memory = fenced_bytes(values.nbytes, self.rng.random() < 0.6).view(dtype)
        array = memory.reshape(shape, order=self.rng.choice(["C", "F"]))
        array = np.flip(array) if self.rng.random() < 0.2 else array
        array[...] = values
        return array


@pytest.fixture(scope="module", autouse=True)
def fenced_engine():
    """Puts the scratch and the sinks' own arrays against a page too."""

    def scratch(size):
        memory = fenced_bytes(size, True)
        return memory, memory.ctypes.data

    class FencedNumPy:
        def __getattr__(self, name):
            return getattr(np, name)

        def full(self, shape, value, dtype=None):
            like = np.full(shape, value, dtype)
            array = fenced_bytes(like.nbytes, True).view(like.dtype).reshape(shape)
            array[...] = like
            return array

        def zeros(self, shape):
            return self.full(shape, 0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "_take_scratch", scratch)
        patch.setattr(job, "_spare_scratch", [])
        patch.setattr(sinks, "np", FencedNumPy())
        yield


fencers = st.builds(Fencer, st.integers(0, 2**32))


@settings(max_examples=60)
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", ">f4", "f8", "c8", "c16"])
@given(sizes, sizes, sizes, fencers, blockings, st.booleans())
def test_gkmm(dtype, m, n, k, fenced, blocking, accumulate):
    A, B, out = fenced((m, k), dtype), fenced((k, n), dtype), fenced((m, n), np.dtype(dtype).newbyteorder("="))
    expected = A @ B + (out if accumulate else 0)
    with hmlp.options(blocking=blocking):
        hmlp.gkmm("N", "N", A, B, out=out, accumulate=accumulate)
    np.testing.assert_array_equal(out, expected)


@given(sizes, sizes, sizes, fencers, blockings)
def test_captured_arrays_and_tuples(m, n, k, fenced, blocking):
    A, B, u, w, t, M = (fenced(shape, "f4") for shape in [(m, k), (k, n), (m,), (n,), (k,), (m, n)])
    ops = {
        "op2": lambda a, b, p: a * b * t[p],
        "opkernel": lambda v, i, j: (v * u[i] + M[i, j], w[j - 1] if j > 0 else v),
    }
    matrices, sums = (fenced((m, n), "f4"), fenced((m, n), "f4")), (fenced((m,), "f4"), fenced((m,), "f4"))
    with hmlp.options(blocking=blocking):
        hmlp.gkmm("N", "N", A, B, out=matrices, **ops)
        hmlp.gkrm("N", "N", A, B, out=sums, **ops)
    v = A * t @ B
    expected = (v * u[:, None] + M, np.where(np.arange(n) > 0, np.roll(w, 1), v))
    np.testing.assert_array_equal(matrices, expected)
    np.testing.assert_array_equal(sums, np.sum(expected, axis=2))


@given(st.integers(1, 40), st.integers(1, 40), fencers)
def test_an_index_out_of_range_reads_nothing(m, n, fenced):
    A, B, u, w = fenced((m, 2), "f4"), fenced((2, n), "f4"), fenced((m - 1,), "f4"), fenced((n - 1,), "f4")
    for function in (hmlp.gkmm, hmlp.gkrm):
        for opkernel in (lambda v, i, j: v * u[i], lambda v, i, j: v * w[j], lambda v, i, j: w[-2 - j]):
            with pytest.raises(IndexError):
                function("N", "N", A, B, opkernel=opkernel)


@settings(max_examples=150)
@given(st.sampled_from([1, 2, 37]), st.sampled_from([1, 19, 70]), st.integers(1, 300), fencers)
def test_thin_products_read_in_place(as_if_large, m, n, k, fenced):
    A, B = fenced((m, k), "f4"), fenced((k, n), "f4")
    with as_if_large():
        np.testing.assert_array_equal(hmlp.gkmm("N", "N", A, B, out=fenced((m, n), "f4")), A @ B)
        least = hmlp.gkrm("N", "N", A, B, op2=add, opreduce=min)
    np.testing.assert_array_equal(least, (A[:, :, None] + B).sum(axis=1).min(axis=1))


@given(st.integers(1, 40), st.integers(2, 40), st.integers(1, 20), fencers, blockings)
def test_distances_kernels_and_neighbours(m, n, d, fenced, blocking):
    X, Y, weights = fenced((m, d), "f8"), fenced((n, d), "f8"), fenced((n, 7), "f8")
    distances = cdist(X, Y, "cityblock")
    with hmlp.options(blocking=blocking):
        condensed = hmlp.pdist(Y, "cityblock", out=fenced((n * (n - 1) // 2,), "f8"))
        sums = hmlp.kernel_sum(X, Y, weights, "laplacian", gamma=0.1)
        nearest, _ = hmlp.Neighbors(Y, "cityblock").knn(X, 2)
        graph = hmlp.radius_neighbors(X, Y, radius=d, metric="cityblock")
        least = hmlp.matmul(X, Y.T, "min_plus")
    np.testing.assert_array_equal(condensed, pdist(Y, "cityblock"))
    np.testing.assert_allclose(sums, np.exp(-0.1 * distances) @ weights)
    np.testing.assert_array_equal(nearest, np.sort(distances)[:, :2])
    assert graph.nnz == (distances <= d).sum()
    np.testing.assert_array_equal(least, (X[:, None] + Y).min(axis=2))
