"""The input gate, through every public function that takes an array."""

import array
import sys
from importlib import import_module
from importlib.util import find_spec
from itertools import combinations
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import hmlp
from hmlp.estimators import KernelDensity, KernelRidge, KNeighborsTransformer
from hmlp.gate.arrays import as_array
from hmlp.gate.outputs import check_disjoint, check_out
from hmlp.gate.overlap import detached

# Integer-valued, so that every container and dtype below holds the same numbers.
CLEAN = np.random.default_rng(0).integers(1, 9, (6, 6)) + 30.0 * np.eye(6)
VECTOR = CLEAN[0].copy()

# name: (the argument under test, a call that passes x as that argument)
CALLS = {
    "gkmm": ("A", lambda x: hmlp.gkmm("T", "N", x, CLEAN)),
    "gkrm": ("B", lambda x: hmlp.gkrm("N", "N", CLEAN, x)),
    "gkmm_ref": ("B", lambda x: hmlp.gkmm_ref("N", "N", CLEAN, x)),
    "gkrm_ref": ("A", lambda x: hmlp.gkrm_ref("N", "N", x, CLEAN)),
    "explain": ("A", lambda x: hmlp.explain(hmlp.gkmm, "N", "N", x, CLEAN).vectorized),
    "matmul": ("B", lambda x: hmlp.matmul(CLEAN, x, "min_plus")),
    "shortest_paths": ("W", lambda x: hmlp.shortest_paths(x)),
    "cdist": ("Y", lambda x: hmlp.cdist(CLEAN, x)),
    "pdist": ("X", lambda x: hmlp.pdist(x, "cityblock")),
    "knn": ("X", lambda x: hmlp.knn(x, CLEAN, k=2)),
    "radius_neighbors": ("Y", lambda x: hmlp.radius_neighbors(CLEAN, x, radius=42).toarray()),
    "Neighbors": ("Y", lambda x: hmlp.Neighbors(x).knn(CLEAN, 2)),
    "Neighbors.knn": ("X", lambda x: hmlp.Neighbors(CLEAN).knn(x, 2)),
    "kernel_matrix": ("X", lambda x: hmlp.kernel_matrix(x, CLEAN, gamma=0.001)),
    "kernel_sum": ("Y", lambda x: hmlp.kernel_sum(CLEAN, x, VECTOR, gamma=0.001)),
    "kernel_sum weights": ("weights", lambda x: hmlp.kernel_sum(CLEAN, CLEAN, x, gamma=0.001)),
    "kernel_logsumexp": ("X", lambda x: hmlp.kernel_logsumexp(x, CLEAN, gamma=0.001)),
    "KernelOperator": ("X", lambda x: hmlp.KernelOperator(x, gamma=0.001) @ VECTOR),
    "gemm": ("b", lambda x: hmlp.blas.gemm(2, CLEAN, x)),
    "symm": ("a", lambda x: hmlp.blas.symm(2, x, CLEAN)),
    "hemm": ("b", lambda x: hmlp.blas.hemm(2, CLEAN + 0j, x)),
    "syrk": ("a", lambda x: hmlp.blas.syrk(2, x)),
    "herk": ("a", lambda x: hmlp.blas.herk(2, x)),
    "trsm": ("a", lambda x: hmlp.blas.trsm(2, x, CLEAN)),
}
ESTIMATORS = {
    "KNeighborsTransformer.fit": ("X", lambda x: KNeighborsTransformer(n_neighbors=2).fit(x).kneighbors(CLEAN)),
    "KNeighborsTransformer.transform": (
        "X",
        lambda x: KNeighborsTransformer(n_neighbors=2).fit(CLEAN).transform(x).toarray(),
    ),
    "KernelRidge.fit": ("X", lambda x: KernelRidge().fit(x, VECTOR).predict(CLEAN)),
    "KernelRidge.fit y": ("y", lambda x: KernelRidge().fit(CLEAN, x).predict(CLEAN)),
    "KernelRidge.predict": ("X", lambda x: KernelRidge().fit(CLEAN, VECTOR).predict(x)),
    "KernelDensity.fit": ("X", lambda x: KernelDensity(bandwidth=20).fit(x).score_samples(CLEAN)),
    "KernelDensity.score_samples": ("X", lambda x: KernelDensity(bandwidth=20).fit(CLEAN).score_samples(x)),
}
CALLS |= ESTIMATORS
WITH_OUT = {
    "gkmm": ((6, 6), lambda out: hmlp.gkmm("N", "N", CLEAN, CLEAN, out=out)),
    "gkrm": ((6,), lambda out: hmlp.gkrm("N", "N", CLEAN, CLEAN, out=out)),
    "matmul": ((6, 6), lambda out: hmlp.matmul(CLEAN, CLEAN, "min_plus", out=out)),
    "cdist": ((6, 6), lambda out: hmlp.cdist(CLEAN, CLEAN + 1, out=out)),
    "pdist": ((15,), lambda out: hmlp.pdist(CLEAN, out=out)),
    "kernel_matrix": ((6, 6), lambda out: hmlp.kernel_matrix(CLEAN, gamma=0.001, out=out)),
}


class Tensor:
    """Another library's array, known only through DLPack."""

    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, **options):
        assert self.device == 1, "the memory of a device array was asked for"
        return self.values.__dlpack__(**options)


class TracksGradients:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("call detach() first")


def never_computed(block):
    raise AssertionError("a lazy array was computed")


def faithful_forms(folder):
    np.save(folder / "points.npy", CLEAN)
    unaligned = np.empty(CLEAN.nbytes + 1, np.uint8)[1:].view(float).reshape(CLEAN.shape)
    unaligned[...] = CLEAN
    fields = np.zeros(CLEAN.shape, [("tag", "u1"), ("value", "f8")])
    fields["value"] = CLEAN
    frame = pd.DataFrame(CLEAN)
    return {
        "Fortran": np.asfortranarray(CLEAN),
        "reversed": np.flip(np.flip(CLEAN).copy()),
        "stepped": np.kron(CLEAN, [[1, np.nan], [np.nan, np.nan]])[::2, ::2],
        "read-only": np.broadcast_to(CLEAN, CLEAN.shape),
        "big-endian": CLEAN.astype(">f8"),
        "unaligned": unaligned,
        "a field": fields["value"],
        "memory-mapped": np.load(folder / "points.npy", mmap_mode="r"),
        "lists": CLEAN.tolist(),
        "a tuple of rows": tuple(CLEAN),
        "matrix": CLEAN.view(np.matrix),
        "frame": frame,
        "mixed frame": frame.astype({0: "i1", 1: "f4", 2: "u4"}),
        "nullable frame": frame.astype({0: "Int64", 1: "Float32", 2: "UInt8"}),
        "tensor": Tensor(CLEAN),
    }


LAZY = [import_module("dask.array").ones((6, 6)).map_blocks(never_computed, meta=CLEAN)] if find_spec("dask") else []
ENDLESS = []
ENDLESS += [ENDLESS, ENDLESS]
REFUSED = [
    (np.ma.masked_greater(CLEAN, 8), TypeError, "masked.*filled"),
    (list(np.ma.masked_greater(CLEAN, 8)), TypeError, "masked"),
    ([[1.0, np.ma.masked]], TypeError, "masked"),
    (sparse.csr_array(CLEAN), TypeError, "sparse.*toarray"),
    (sparse.dok_matrix(CLEAN), TypeError, "sparse"),
    (CLEAN.astype(str), TypeError, "text"),
    ("points.csv", TypeError, "text"),
    (CLEAN.astype(object), TypeError, "object"),
    ([[1, None]], TypeError, "object"),
    ((row for row in CLEAN), TypeError, "object"),
    (CLEAN.astype("M8[s]"), TypeError, "datetime"),
    (np.zeros((6, 6), "f8,f8"), TypeError, "dtype"),
    ([[1, 2], [3]], ValueError, "ragged"),
    (ENDLESS, ValueError, "nested"),
    (pd.DataFrame(CLEAN).assign(city="Oslo"), TypeError, "column 'city'"),
    (pd.DataFrame(CLEAN).astype({2: "category"}), TypeError, "column 2"),
    *[(lazy, TypeError, "lazy.*hmlp.distributed") for lazy in LAZY],
    *[(list(lazy), TypeError, "lazy") for lazy in LAZY],
    (Tensor(CLEAN, device=8), TypeError, "device array"),
    (TracksGradients(), TypeError, "detach"),
    *[(CLEAN.astype(np.longdouble), TypeError, "longdouble")] * (np.dtype(np.longdouble).itemsize > 8),
]


@pytest.mark.parametrize("name", CALLS)
def test_input_as_people_hold_it(name, tmp_path):
    _, call = CALLS[name]
    want = call(CLEAN)
    for form, x in faithful_forms(tmp_path).items():
        got = call(x)
        assert type(got) is type(want), form
        assert_allclose(got, want, rtol=1e-14, strict=True, err_msg=form)
        assert_array_equal(as_array(x, "x"), CLEAN, err_msg=f"{form} was overwritten")
    repeated = np.broadcast_to(VECTOR, (6, 6))
    assert_allclose(call(repeated), call(repeated.copy()), rtol=1e-14)


@pytest.mark.parametrize("name", CALLS)
def test_what_cannot_be_read_faithfully_is_refused_by_name(name):
    argument, call = CALLS[name]
    for x, error, cause in REFUSED:
        holds_objects = cause == "column 2" or (type(x) is np.ndarray and x.dtype == object)
        if name in ESTIMATORS and holds_objects:  # scikit-learn's protocol.
            assert_allclose(call(x), call(CLEAN), rtol=1e-14)
        elif not (name == "shortest_paths" and sparse.issparse(x)):
            with pytest.raises(error, match=rf"\b{argument}\b.*{cause}"):
                call(x)


@pytest.mark.parametrize("estimator", [KernelDensity, KernelRidge])
def test_sample_weights_pass_the_gate(estimator):
    lazy_rows = [(lazy[0], "lazy") for lazy in LAZY]
    for weights, cause in ((np.ma.masked_greater(VECTOR, 8), "masked"), (["1"] * 6, "text"), *lazy_rows):
        with pytest.raises(TypeError, match=f"sample_weight.*{cause}"):
            estimator().fit(CLEAN, VECTOR, sample_weight=weights)


@pytest.mark.parametrize("name", ["gkmm_ref", "gkrm_ref", "explain", "gemm"])
def test_host_functions_do_not_fetch_cuda_arrays(name):
    argument, call = CALLS[name]
    with pytest.raises(TypeError, match=f"{argument} is a device array"):
        call(Tensor(CLEAN, device=2))


@pytest.mark.skipif(sys.platform == "win32", reason="the file would not be sparse")
@pytest.mark.parametrize("name", CALLS)
def test_elements_gigabytes_apart(name, tmp_path):
    _, call = CALLS[name]
    far = np.memmap(tmp_path / "far", float, "w+", shape=(6, 2**28 + 1))[:, :6]
    far[...] = CLEAN
    for x in (far, far.T, far[::-1]):
        assert_allclose(call(x), call(np.array(x)), rtol=1e-14)
    (tmp_path / "far").unlink()


@pytest.mark.parametrize("name", WITH_OUT)
def test_out(name):
    shape, call = WITH_OUT[name]
    for dtype in ("<f8", ">f8"):
        whole = np.full([2 * n for n in shape], np.nan, dtype)
        out = whole[(slice(None, None, -2),) * len(shape)]
        assert call(out) is out
        assert_array_equal(out, call(None))
        assert np.isnan(whole).sum() == whole.size - out.size
    memory = np.full(100, 7.0)
    fitting = memory[: np.prod(shape)].reshape(shape)
    for out, error, cause in [
        (np.broadcast_to(fitting, shape), ValueError, "read-only"),
        (as_strided(memory, shape, (0,) * len(shape)), ValueError, "overlaps itself"),
        (as_strided(memory, shape, (4,) * len(shape)), ValueError, "overlaps itself"),
        (fitting[1:], ValueError, "shape"),
        (fitting.view(np.int64), TypeError, "dtype"),
        (np.ma.array(fitting), TypeError, "masked"),
        (fitting.tolist(), TypeError, "list"),
    ]:
        with pytest.raises(error, match=f"out.*{cause}"):
            call(out)
        assert (memory == 7).all()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-14, 14)), min_size=1, max_size=3))
def test_self_overlap_is_judged_exactly(axes):
    shape, strides = zip(*axes, strict=True)
    out = as_strided(np.zeros(400, np.int16)[200:], shape, strides)
    offsets = np.sort(np.tensordot(strides, np.indices(shape), 1), axis=None)
    if (np.diff(offsets) < 2).any():
        with pytest.raises(ValueError, match="overlaps itself"):
            check_out(out, shape, np.int16)
    else:
        assert check_out(out, shape, np.int16) is out


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 90), st.sampled_from("bhi"), st.integers(0, 3)), max_size=9))
def test_overlap_between_interleaved_outs_is_judged_exactly(members):
    memory = np.zeros(400, np.uint8)
    outs = [np.ndarray(size, code, memory, offset, (64,))[::-1] for offset, code, size in members]
    if any(np.shares_memory(x, y) for x, y in combinations(outs, 2)):
        with pytest.raises(ValueError, match="arrays in out overlap"):
            check_disjoint(outs)
    else:
        check_disjoint(outs)


def test_many_interleaved_outs_are_not_compared_in_pairs():
    blocks = np.hsplit(np.empty((4, 4000)), 1000)
    with mock.patch.object(np, "shares_memory", wraps=np.shares_memory) as compare:
        check_disjoint(blocks)
    assert compare.call_count < 2 * len(blocks)
    with pytest.raises(ValueError, match="arrays in out overlap"):
        check_disjoint([*blocks, blocks[-1][-1:, -1:]])


def test_arrays_are_not_copied(tmp_path):
    for form, x in faithful_forms(tmp_path).items():
        if isinstance(x, np.ndarray):
            assert np.shares_memory(as_array(x, "x"), x), form
    assert np.shares_memory(as_array(Tensor(CLEAN), "x"), CLEAN)


def test_only_what_overlaps_is_detached():
    Z = np.arange(40.0).reshape(4, 10)
    left = Z[:, :5]
    assert detached(left, [Z[:, 5:]]) is left
    repeated = np.broadcast_to(left, (10**9, 4, 5))
    copy = detached(repeated, [Z[:, 4:]])
    assert copy.shape == repeated.shape and not np.may_share_memory(copy, Z)
    assert_array_equal(copy[-1], left)


def test_columns_keep_their_meaning():
    def read(x):
        return as_array(x, "x")

    big = 2**60 + 1
    assert_array_equal(read(pd.DataFrame({"a": pd.array([big]), "b": [True]})), [[big, 1]], strict=True)
    assert_array_equal(read(pd.DataFrame({"a": pd.array([1, None]), "b": [2, 3]})), [[1, 2], [np.nan, 3]])
    assert_array_equal(read(pd.Series([1, None], dtype="Float32")), np.float32([1, np.nan]), strict=True)
    assert_array_equal(read(pd.array([True, False])), [True, False], strict=True)
    assert_array_equal(read(array.array("h", [1, 2])), np.int16([1, 2]), strict=True)
