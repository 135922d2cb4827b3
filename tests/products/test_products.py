"""gkmm and gkrm against their references, and the references against NumPy.

Floats here are small integers, so that sums are exact however they are grouped and results must be equal.
"""

import math
import operator
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr

import hmlp
from hmlp import Blocking, add, explain, gkmm, gkmm_ref, gkrm, gkrm_ref, mul, opC, opN, opT

REFERENCE = {gkmm: gkmm_ref, gkrm: gkrm_ref}
TINY = Blocking(mr=2, nr=4, mc=4, nc=8, kc=3)
LAYOUTS = ["C", "F", "reversed", "stepped", "repeated", "unaligned"]
every_gkmm = pytest.mark.parametrize("function", [gkmm, gkmm_ref])
seeds = st.integers(0, 2**32 - 1)
flags = st.sampled_from([opN, opT, opC, "n", "t"])


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True)


def numbers(rng, shape, dtype):
    dtype = np.dtype(dtype)
    x = rng.integers(0 if dtype.kind in "ub" else -3, 2 if dtype.kind == "b" else 4, shape)
    return np.asarray(x + 1j * rng.integers(-3, 4, shape) if dtype.kind == "c" else x).astype(dtype)


def laid_out(x, layout):
    """The array in another place in memory; "repeated" also changes its values."""
    if layout == "repeated":
        return np.broadcast_to(x[..., :1], x.shape)
    if layout == "unaligned":
        copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    else:
        step = {"reversed": -1, "stepped": 3}.get(layout, 1)
        whole = np.zeros([abs(step) * n for n in x.shape], x.dtype, order="F" if layout == "F" else "C")
        copy = whole[(*[slice(None, None, step)] * x.ndim, ...)]
    copy[...] = x
    return copy


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for member, other in zip(got, want, strict=True):
            assert_same(member, other)
    else:
        assert_array_equal(got, want, strict=True)


def check(function, *args, **kwargs):
    got = function(*args, **kwargs)
    assert_same(got, REFERENCE[function](*args, **kwargs))
    return got


@st.composite
def products(draw, a_dtype="f8", b_dtype=None, most=(9, 18, 7)):
    """(trans_a, trans_b, A, B), with sizes on either side of every edge of `TINY`."""
    rng = np.random.default_rng(draw(seeds))
    m, n, k = (draw(st.integers(0, limit)) for limit in most)
    trans_a, trans_b = draw(flags), draw(flags)
    A = numbers(rng, (m, k) if trans_a in "Nn" else (k, m), a_dtype)
    B = numbers(rng, (k, n) if trans_b in "Nn" else (n, k), b_dtype or a_dtype)
    return trans_a, trans_b, *(laid_out(x, draw(st.sampled_from(LAYOUTS))) for x in (A, B))


def tiny_blocks(threads=2):
    return hmlp.options(blocking=TINY, threads=threads)


# The references


def test_the_references_agree_with_numpy():
    rng = np.random.default_rng(0)
    A, B = numbers(rng, (2, 1, 4, 3), "c16"), numbers(rng, (3, 5, 3), "c16")
    C = A @ B.conj().swapaxes(-1, -2)
    assert_same(gkmm_ref(opN, opC, A, B), C)
    assert_same(gkrm_ref(opN, opC, A, B), C.sum(axis=-1))
    X, Y = A[0, 0].real, B[0].real
    assert_same(gkmm_ref(opN, opT, X, Y, op1=min, op2=add), (X[:, None] + Y).min(axis=2))
    indexed = gkmm_ref(opN, opT, A.real, B.real, op2=lambda a, b, p: p, opkernel=lambda v, i, j, q: (v, i, j, q))
    outer, inner, i, j = np.indices(C.shape)
    assert_same(indexed, (np.full(C.shape, 0 + 1 + 2), i, j, 3 * outer + inner))


def test_the_references_fold_in_order():
    digits = {"op1": lambda v, t: 10 * v + t, "init_v": 9}
    A, B = [[1, 2]], [[1, 3], [1, 2]]
    assert gkmm_ref(opN, opN, A, B, **digits).tolist() == [[912, 934]]
    assert gkrm_ref(opN, opN, A, B, opreduce=lambda c, v: 1000 * c + v, init_c=7, **digits) == [7_912_934]


# Shapes, layouts and threads

W = np.arange(-20.0, 20.0)
ALGEBRAS = {
    "add/mul": (gkmm, {}),
    "min/add": (gkmm, {"op1": min, "op2": add}),
    "in order": (gkmm, {"op1": lambda v, t: t - 2 * v, "op2": lambda a, b, p: a * p - b, "init_v": 1.0}),
    "indices": (gkmm, {"opkernel": lambda v, i, j: v * W[i] - W[j]}),
    "argmin": (gkmm, {"op1": min, "op2": lambda a, b, p: (a + b, p), "init_v": (math.inf, -1)}),
    "ratio": (gkmm, {"op2": lambda a, b: (abs(a - b), abs(a + b)), "opkernel": lambda v: v[0] / v[1]}),
    "row sums": (gkrm, {"opkernel": lambda v, i, j: v * W[j], "init_c": 5.0}),
    "rows in order": (gkrm, {"op1": max, "init_v": 0.0, "opreduce": lambda c, v: v - 2 * c, "init_c": 1.0}),
    "nearest": (gkrm, {"opkernel": lambda v, i, j: (v, j), "opreduce": min, "init_c": (math.inf, -1)}),
    "forces": (gkrm, {"opkernel": lambda v, i, j: (v * W[i], v * W[j], v > 0)}),
}


@pytest.mark.parametrize("name", ALGEBRAS)
@examples(40)
@given(products(), st.integers(1, 3))
def test_tiny_blocks(name, product, threads):
    function, ops = ALGEBRAS[name]
    with tiny_blocks(threads):
        check(function, *product, **ops)


@pytest.mark.parametrize("name", ["add/mul", "in order", "row sums", "nearest"])
@examples(15)
@given(products(most=(4, 40, 40)))
def test_the_paths_for_thin_and_deep_problems(as_if_large, name, product):
    function, ops = ALGEBRAS[name]
    with as_if_large():
        check(function, *product, **ops)


@pytest.mark.parametrize("name", ["in order", "nearest"])
@examples(25)
@given(products(most=(20, 35, 9)))
def test_default_blocks(name, product):
    function, ops = ALGEBRAS[name]
    check(function, *product, **ops)


@pytest.mark.parametrize(
    "size", [(1, 1, 70_001), (1, 5000, 3), (5000, 1, 3), (1, 700, 600), (16, 16, 9001), (257, 513, 515)]
)
def test_large_and_skinny_shapes(size):
    m, n, k = size
    rng = np.random.default_rng(0)
    A, B = numbers(rng, (m, k), "f8"), numbers(rng, (k, n), "f8")
    assert_same(gkmm(opN, opN, A, B, init_v=7.0), A @ B + 7)
    assert_same(gkrm(opN, opN, A, B, init_v=7.0, init_c=5.0), (A @ B + 7).sum(axis=1) + 5)


@pytest.mark.parametrize("size", [(150, 170, 300), (3, 2000, 40), (5, 4, 30_000), (1, 300, 900)])
@pytest.mark.parametrize("function", [gkmm, gkrm])
def test_bits_depend_on_neither_threads_nor_layout(function, size):
    m, n, k = size
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(m, k)), rng.normal(size=(k, n))
    with hmlp.options(threads=1):
        want = function(opN, opN, A, B)
    for threads, layout in ((2, "C"), (3, "F"), (5, "reversed"), (2, "stepped")):
        with hmlp.options(threads=threads):
            out = laid_out(want * np.nan, layout)
            assert_same(function(opN, opN, laid_out(A, layout), laid_out(B, layout), out=out), want)


# Composed ops

BINARY = ["{} + {}", "{} - {}", "{} * {}", "min({}, {})", "max({}, {})", "{} ^ {}", "np.minimum({}, {})"]


def expressions(*names):
    def combined(parts):
        return st.one_of(
            st.builds(lambda form, x, y: f"({form.format(x, y)})", st.sampled_from(BINARY), parts, parts),
            st.builds("({} if {} < {} else {})".format, parts, parts, parts, parts),
            st.builds("abs({})".format, parts),
        )

    leaves = st.sampled_from(names)
    return combined(st.recursive(leaves, combined, max_leaves=3))


@examples(40)
@given(
    products("i4", most=(6, 10, 7)).filter(lambda product: product[2].size and product[3].size),
    expressions("a", "b", "np.int32(p)"),
    expressions("v", "t", "three").map("v * three - {}".format),
    expressions("v", "table[i]", "table[j]"),
    st.none() | expressions("c", "v").map("c * three + {}".format),
)
def test_composed_ops(product, op2, op1, opkernel, opreduce):
    scope = {"np": np, "three": np.int32(3), "table": np.arange(40, dtype=np.int32) ** 2}
    sources = {"op2": f"a, b, p: {op2}", "op1": f"v, t: {op1}", "opkernel": f"v, i, j: {opkernel}"}
    ops = {name: eval(f"lambda {source}", scope) for name, source in sources.items()} | {"init_v": 2}
    if opreduce:
        ops |= {"opreduce": eval(f"lambda c, v: {opreduce}", scope), "init_c": -1}
    with tiny_blocks():
        check(gkrm if opreduce else gkmm, *product, **ops)


@every_gkmm
def test_each_call_sees_current_captured_values(function):
    A, w = np.ones((2, 2)), np.ones(2)
    for scale in (2.0, 3.0):
        w[1] = scale
        C = function(opN, opN, A, A, opkernel=lambda v, i, j: scale * v * w[j])  # noqa: B023
        assert C[0].tolist() == [2 * scale, 2 * scale**2]
    with pytest.raises(IndexError):
        function(opN, opN, A, A, opkernel=lambda v, i, j: w[j + 1])


@every_gkmm
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_that_are_spelled_out_in_ufuncs(function, dtype):
    x = np.array([0, 0.5, -1.5, 1, 2, 2.5, -7, 1e-40, 1e30, 2e38, 3e38, np.inf, np.nan], dtype)

    def on_pairs(op):  # With op1 keeping the term as it is.
        return function(opN, opT, x[:, None], x[:, None], op2=op, op1=lambda v, t: t, init_v=0)

    exact = [[math.remainder(a, b) if b and abs(a) < math.inf else math.nan for b in x] for a in x]
    assert_same(on_pairs(math.remainder), np.array(exact, dtype))
    for modf in (math.modf, np.modf):
        assert_same(function(opN, opN, x[:, None], np.ones(1, dtype), opkernel=modf), np.modf(x))
    assert function(opN, opN, x[:1], x[:1], opkernel=lambda v, i, j: v + math.modf(j + 0.5)[0]).dtype == dtype
    with np.errstate(all="ignore"):
        want = np.hypot(x[:, None] - x, 2)
    assert_allclose(on_pairs(lambda a, b: math.dist((a, 3), (b, 1))), want, rtol=1e-6, strict=True)
    assert_allclose(on_pairs(rel_entr), rel_entr(x[:, None], x), rtol=1e-6, atol=1e-44, strict=True)


@pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")
def test_math_functions_that_numba_lacks():
    assert check(gkmm, opN, opN, [4, 3], [6, 5], op2=math.lcm) == 27
    with pytest.raises(TypeError, match="opkernel.*it calls frexp"):
        gkmm(opN, opN, [4.0], [6.0], opkernel=np.frexp)


@every_gkmm
def test_an_op_may_be_a_falsy_object(function):
    class Negation(list):
        def __call__(self, v):
            return -v

    assert function(opN, opN, [2.0], [3.0], opkernel=Negation()) == -6


@pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")
def test_an_untraceable_op_reads_the_original_out():
    def gcd_with_out(v, i, j):
        other = C[j, i]
        while other:
            v, other = other, v % other
        return v

    A = np.arange(81).reshape(9, 9)
    C = A + 1
    with tiny_blocks():
        want = np.gcd(A @ A, C.T)
        assert_same(gkmm_ref(opN, opN, A, A, opkernel=gcd_with_out), want)
        assert_same(gkmm(opN, opN, A, A, opkernel=gcd_with_out, out=C), want)


# Types


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "keywords"),
    [(dtype, dtype, {}) for dtype in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 c8 c16".split()]
    + [
        ("i1", "u1", {}),
        (">f4", ">i2", {}),
        ("u8", "i8", {}),
        ("f2", ">c8", {}),
        ("?", "f8", {"dtype": "f2"}),
        ("f4", "f4", {"dtype": "i2"}),
        ("i1", "i1", {"op2": lambda a, b: a * b * 100, "dtype": "i8"}),
        ("i1", "i1", {"op2": lambda a, b: a * b * 100, "acc_dtype": "i4"}),
        ("u8", "u8", {"op2": lambda a, b: np.bitwise_count(a - b), "acc_dtype": "i4"}),
        ("?", "?", {"acc_dtype": "u2", "dtype": "f4"}),
        ("f8", "f4", {"acc_dtype": "f4"}),
        ("f4", "f4", {"op2": lambda a, b: 0.5 * a + b, "init_v": 0.25}),
        ("i2", "i2", {"op2": lambda a, b: (a, b), "acc_dtype": ("f4", "i8")}),
        ("i2", "i2", {"op2": lambda a, b: (a * b,)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@examples(8)
@given(st.data())
def test_types(a_dtype, b_dtype, keywords, data):
    product = data.draw(products(a_dtype, b_dtype, most=(6, 10, 8)))
    with tiny_blocks():
        check(gkmm, *product, **keywords)
        if keywords:
            check(gkrm, *product, **keywords)


@every_gkmm
def test_types_that_trip_other_libraries(function):
    assert_same(function(opN, opN, np.uint8([200, 100]), np.uint8([100, 0]), op1=max, op2=add), np.uint8(100))
    assert function(opN, opN, np.ones(256, bool), np.ones(256, bool)) is np.True_
    ones = np.ones(3000, np.float16)  # A float16 total would stop at 2048.
    assert_same(function(opN, opN, ones, ones), np.float16(3000))
    assert_same(function(opN, opN, np.ones((2, 0)), np.ones((0, 2))), np.zeros((2, 2)))
    assert_same(function(opN, opN, np.ones((2, 0)), np.ones((0, 2)), op1=min, op2=add), np.full((2, 2), np.inf))


@pytest.mark.parametrize("rows", [1, 100, 3000])
def test_a_float32_logaddexp_of_many_terms(rows):
    logits = np.random.default_rng(0).normal(size=(1, 256_000 if rows < 3000 else 20_000)).astype("f4")
    totals = hmlp.gkrm("N", "N", np.ones((rows, 1), "f4"), logits, opreduce=np.logaddexp)
    assert totals.dtype == "f4"
    np.testing.assert_allclose(totals, np.log(np.exp(logits.astype("f8")).sum()), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("op1", "op2", "named"),
    [
        (np.minimum, lambda a, b: a + b, (np.minimum, np.add)),
        (lambda v, t: np.maximum(t, v), lambda a, b: b * a, (np.maximum, np.multiply)),
        (np.maximum, lambda a, b: np.minimum(b, a), (np.maximum, np.minimum)),
    ],
)
def test_a_shortcut_is_found_whatever_the_spelling(op1, op2, named):
    A = np.random.default_rng(0).integers(-9, 9, (40, 40)).astype("f4")
    A[3, 4], A[20, 7], A[30, 31] = np.nan, np.inf, -np.inf
    spelled, builtin = (hmlp.explain(hmlp.gkmm, "N", "N", A, A, op1=f, op2=g) for f, g in ((op1, op2), named))
    assert spelled._kernel.step_slot == builtin._kernel.step_slot == "shortcut"
    with hmlp.options(blocking=hmlp.Blocking(mc=6, nc=16, kc=8)), np.errstate(invalid="ignore"):
        result = hmlp.gkmm("N", "N", A, A, op1=op1, op2=op2)
        np.testing.assert_array_equal(result, named[0].reduce(named[1](A[:, :, None], A), axis=1))


def test_a_float32_sum_of_a_million_terms():
    terms = np.full((1_000_000, 1), 0.1, np.float32)
    total = gkrm(opN, opT, np.ones((1, 1), np.float32), terms)
    assert total.dtype == np.float32
    assert_allclose(total, [100_000], rtol=1e-6)


# Batches and vectors


@st.composite
def stacks(draw):
    rng = np.random.default_rng(draw(seeds))
    batch = draw(st.lists(st.sampled_from([0, 1, 2, 2, 3, 3]), max_size=2))
    m, n, k = (draw(st.integers(0, 5)) for _ in range(3))
    arrays = []
    for core in ((m, k), (k, n)):
        axes = [draw(st.sampled_from([1, size, size])) for size in batch][draw(st.integers(0, 2)) :]
        shape = (k,) if draw(st.integers(0, 3)) == 0 else (*axes, *core)
        arrays.append(laid_out(numbers(rng, shape, "i8"), draw(st.sampled_from(LAYOUTS))))
    return arrays


ASYMMETRIC = {
    "op2": lambda a, b: a - 2 * b,
    "opkernel": lambda v, i, j, batch: v + 9 * i + 99 * j + 999 * batch,
}


@examples(120)
@given(stacks())
def test_stacks_and_vectors(arrays):
    want = np.matmul(*arrays)
    with tiny_blocks():
        assert_same(gkmm(opN, opN, *arrays), want)
        C = check(gkmm, opN, opN, *arrays, **ASYMMETRIC)
        assert_same(check(gkrm, opN, opN, *arrays, **ASYMMETRIC), C.sum(axis=-1) if C.ndim else C)
        out = laid_out(np.full(want.shape, 5), "stepped")
        assert gkmm(opN, opN, *arrays, out=out, accumulate=True) is out
        assert_array_equal(out, want + 5)


def test_a_vector_is_conjugated_but_not_transposed():
    z = np.array([1j, 2])
    assert check(gkmm, opC, opT, z, z) == 5
    assert_same(check(gkrm, opN, opC, np.outer(z, z), z), (np.outer(z, z) @ z.conj()).sum())


@examples(30)
@given(seeds, st.lists(st.tuples(*[st.integers(0, 9)] * 3, st.sampled_from(["i8", "i8", "f8"])), max_size=6))
def test_lists(seed, members):
    rng = np.random.default_rng(seed)
    A = [numbers(rng, (k, m), dtype) for m, _, k, dtype in members]
    B = [numbers(rng, (k, n), dtype) for _, n, k, dtype in members]
    with tiny_blocks():
        assert_same(gkmm(opT, opN, A, B), [a.T @ b for a, b in zip(A, B, strict=True)])
        check(gkmm, opT, opN, A, B, **ASYMMETRIC)
        check(gkrm, opT, opN, A, B, **ASYMMETRIC)


@pytest.mark.parametrize("function", [gkmm, gkmm_ref, gkrm, gkrm_ref])
def test_one_matrix_goes_with_every_member_of_a_list(function):
    rng = np.random.default_rng(0)
    M, ragged = numbers(rng, (4, 3), "f8"), [numbers(rng, (m, 3), "f8") for m in (2, 0, 5)]
    call = lambda A, B, **out: function(opN, opT, A, B, opkernel=lambda v, i, j, batch: v + batch, **out)

    def expected(pairs):
        products = [a @ b.T + batch for batch, (a, b) in enumerate(pairs)]
        return [product.sum(axis=1) for product in products] if function in (gkrm, gkrm_ref) else products

    for got, pairs in (
        (call(ragged, M), [(a, M) for a in ragged]),
        (call(M.tolist(), ragged), [(M, b) for b in ragged]),
    ):
        assert type(got) is list
        assert_same(got, expected(pairs))
    assert call([], M) == call(M, []) == []

    # Members of one shape are a stack, as in NumPy, unless `out` asks for a list.
    alike, want = [M, 2 * M], expected([(M, M), (2 * M, M)])
    assert type(call(alike, M)) is np.ndarray
    assert_same(call(alike, M), np.stack(want))
    out = list(map(np.empty_like, want))
    assert all(got is given for got, given in zip(call(alike, M, out=out), out, strict=True))
    assert_same(out, want)


def test_a_list_with_one_matrix_elsewhere():
    ragged, M = [np.ones((2, 3)), np.ones((5, 3))], np.ones((3, 4))
    assert [C.tolist() for C in hmlp.matmul(ragged, M, "min_plus")] == [[[2] * 4] * 2, [[2] * 4] * 5]
    assert str(hmlp.explain(gkmm, opN, opN, ragged, M)) == str(hmlp.explain(gkmm, opN, opN, ragged[1], M))
    assert gkmm(opN, opN, [], M[:0]).tolist() == [0] * 4  # Here [] is a vector.


@every_gkmm
def test_a_list_out_may_overlap_any_member(function):
    X, Y = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3) - 4
    want = [Y + X @ X, X + Y @ Y]
    got = function(opN, opN, [X, Y], [X, Y], out=[Y, X], accumulate=True)
    assert got[0] is Y and got[1] is X
    assert_same(got, want)


# out


@pytest.mark.parametrize("name", ["add/mul", "argmin", "nearest"])
@pytest.mark.parametrize("order", "<>")
@examples(15)
@given(products())
def test_out_is_not_read_and_its_gaps_are_kept(name, order, product):
    function, ops = ALGEBRAS[name]
    want = REFERENCE[function](*product, **ops)
    members = want if isinstance(want, tuple) else (want,)
    wholes = [np.full([2 * n for n in x.shape], np.nan, order + "f8") for x in members]
    views = tuple(whole[(slice(None, None, -2),) * whole.ndim] for whole in wholes)
    out = views if isinstance(want, tuple) else views[0]
    with tiny_blocks():
        assert function(*product, out=out, **ops) is out
    for view, whole, member in zip(views, wholes, members, strict=True):
        assert_array_equal(view, member)
        assert np.isnan(whole).sum() == whole.size - view.size


@pytest.mark.parametrize("name", ["add/mul", "in order", "indices", "argmin"])
@examples(15)
@given(products(), seeds)
def test_accumulate(name, product, seed):
    ops = {key: value for key, value in ALGEBRAS[name][1].items() if key != "init_v"}
    shape = gkmm(*product).shape

    def start():
        rng = np.random.default_rng(seed)
        first = numbers(rng, shape, "f8")
        return (first, numbers(rng, shape, "i8")) if name == "argmin" else first

    with tiny_blocks():
        got = gkmm(*product, out=start(), accumulate=True, **ops)
    assert_same(got, gkmm_ref(*product, out=start(), accumulate=True, **ops))


@every_gkmm
def test_out_of_another_dtype(function):
    A = np.full((2, 2), 1.5)
    assert_same(function(opN, opN, A, A, out=np.empty((2, 2), "f4")), np.full((2, 2), 4.5, "f4"))
    assert_same(function(opN, opN, A, A, out=np.empty((2, 2), "i2"), dtype="i2"), np.full((2, 2), 4, "i2"))
    assert_same(function(opN, opN, A, A, out=np.ones((2, 2), "f4"), accumulate=True), np.full((2, 2), 5.5, "f4"))


@every_gkmm
@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip])
def test_out_may_overlap_operands_and_captured_arrays(function, view):
    original = numbers(np.random.default_rng(0), (11, 11), "f8")
    with tiny_blocks():
        A = original.copy()
        assert_same(function(opN, opN, A, A, out=view(A)), original @ original)
        A = original.copy()
        assert_same(function(opN, opN, A, A, out=view(A), accumulate=True), view(original) + original @ original)
        C = original.copy()
        function(opN, opN, original, original, opkernel=lambda v, i, j: v + 2 * C[i, j], out=view(C))
        assert_same(view(C), original @ original + 2 * original)
        C = original.copy()
        function(opN, opN, original, original, op2=lambda a, b, p: a * b * C[0, p], out=view(C))
        assert_same(view(C), original * original[0] @ original)


@pytest.mark.parametrize("function", [gkrm, gkrm_ref])
def test_row_results_may_overlap_operands_and_captured_arrays(function):
    A = numbers(np.random.default_rng(0), (11, 11), "f8")
    w, want = A[:, 0], A @ A @ A[:, 0]
    with tiny_blocks():
        assert_same(function(opN, opN, A, A, opkernel=lambda v, i, j: v * w[j], out=w), want)


# Errors

SQUARE = np.ones((3, 3))
BAD_CALLS = [
    ({"trans_a": "X"}, ValueError, "trans_a must be opN, opT or opC"),
    ({"trans_b": True}, ValueError, "trans_b must be"),
    ({"trans_a": SQUARE}, ValueError, "trans_a must be"),
    ({"A": 2.0}, ValueError, "A must have at least one axis"),
    ({"B": np.ones((4, 3))}, ValueError, r"A of shape \(3, 3\).*k = 3.*B of shape \(4, 3\).*k = 4"),
    ({"A": np.ones((2, 3, 3)), "B": np.ones((4, 3, 3))}, ValueError, "batch axes .* do not broadcast"),
    ({"A": [SQUARE], "B": [SQUARE] * 2}, ValueError, "lists A and B must have one length"),
    ({"A": [SQUARE], "B": [SQUARE]}, TypeError, "out must be a list"),
    ({"A": [SQUARE] * 2, "B": [SQUARE, SQUARE[:2]], "out": None}, ValueError, r"B\[1\] of shape \(2, 3\)"),
    ({"A": [SQUARE, SQUARE[:, :2]], "out": None}, ValueError, r"A\[1\] of shape \(3, 2\).* but B of shape"),
    ({"A": [SQUARE, SQUARE[:2]], "B": SQUARE[0]}, ValueError, r"B has shape \(3,\), but a ragged list goes with"),
    ({"A": [SQUARE, SQUARE[:2]]}, TypeError, "out must be a list"),
    ({"op1": lambda v, t: v - t}, TypeError, "init_v"),
    ({"op1": "min"}, TypeError, "op1"),
    ({"op2": lambda a: a}, TypeError, "op2"),
    ({"opkernel": lambda v, i: v}, TypeError, "opkernel"),
    ({"init_v": "0"}, TypeError, "init_v"),
    ({"init_v": (0, 0)}, TypeError, "init_v is a tuple of 2, and each term is a scalar"),
    ({"dtype": "U3"}, TypeError, "dtype"),
    ({"acc_dtype": object}, TypeError, "acc_dtype"),
    ({"dtype": "f4"}, TypeError, "out has dtype float64, but dtype is float32"),
    ({"A": SQUARE * 1j}, TypeError, "out has dtype float64.*complex128"),
    ({"op2": lambda a, b: (a, b)}, ValueError, "out must be a tuple of 2"),
    ({"out": np.ones((2, 2))}, ValueError, r"out has shape \(2, 2\)"),
    ({"out": ()}, ValueError, "out is an empty tuple"),
    ({"out": (1, 2)}, TypeError, "out must be an array"),
]
BAD_GKMM_CALLS = [
    ({"out": None, "accumulate": True}, ValueError, "accumulate=True needs out"),
    ({"op2": lambda a, b: (a, b), "accumulate": True}, TypeError, "out is a scalar, and each term is a tuple of 2"),
    ({"out": (SQUARE.copy(),)}, ValueError, "out must be one array"),
    ({"op2": lambda a, b: (a, b), "out": (SQUARE.copy(),) * 2}, ValueError, "arrays in out overlap"),
    ({"A": [SQUARE] * 2, "B": [SQUARE] * 2, "out": [SQUARE.copy()] * 2}, ValueError, "arrays in out overlap"),
    ({"op1": min, "op2": add, "strassen": True}, ValueError, "strassen"),
]
BAD_GKRM_CALLS = [
    ({"opreduce": operator.sub}, TypeError, "init_c"),
    ({"opreduce": abs}, TypeError, "opreduce"),
]


@pytest.mark.parametrize("function", [gkmm, gkmm_ref, gkrm, gkrm_ref])
def test_bad_arguments_are_named_before_anything_is_written(function):
    reduces = function in (gkrm, gkrm_ref)
    out = np.full((3,) if reduces else (3, 3), 7.0)
    for changes, error, message in BAD_CALLS + (BAD_GKRM_CALLS if reduces else BAD_GKMM_CALLS):
        with pytest.raises(error, match=message):
            function(**{"trans_a": opN, "trans_b": opN, "A": SQUARE, "B": SQUARE, "out": out} | changes)
        assert (out == 7).all()


def test_a_result_beyond_memory_is_refused_with_its_size():
    column = np.broadcast_to(1.0, (2**25, 1))
    with pytest.raises(MemoryError, match="8,388,608.0 GiB.*gkrm"):
        gkmm(opN, opT, column, column)


def test_results_that_fit_only_one_at_a_time_are_refused(monkeypatch):
    monkeypatch.setattr("hmlp.gate.outputs._MEMORY", SQUARE.nbytes + 1)
    assert gkmm(opN, opN, SQUARE, SQUARE).shape == hmlp.shortest_paths(SQUARE).shape
    with pytest.raises(MemoryError, match="GiB.*gkrm"):
        gkmm(opN, opN, SQUARE, SQUARE, op2=lambda a, b: (a, b))
    with pytest.raises(MemoryError, match="GiB"):
        gkmm(opN, opN, [SQUARE] * 2, [SQUARE] * 2)
    with pytest.raises(MemoryError, match="GiB.*dijkstra"):
        hmlp.shortest_paths(SQUARE, return_predecessors=True)


# explain


def test_explain_neither_allocates_nor_writes_the_result():
    column = np.broadcast_to(1.0, (2**20, 8))
    explain(gkmm, opN, opT, column[:99], column[:99])
    tracemalloc.start()
    try:
        assert explain(gkmm, opN, opT, column, column, op1=min, op2=add).vectorized
        assert explain(gkrm, opN, opT, A=column, B=column, op2=mul).vectorized
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    out = np.full((3, 3), 7.0)
    assert explain(gkmm, opN, opN, SQUARE, SQUARE, out=out, accumulate=True).assembly
    assert explain(gkmm, opN, opN, [SQUARE], [SQUARE], out=[out]).vectorized
    assert (out == 7).all()


def test_explain_checks_its_arguments():
    with pytest.raises(TypeError, match="function must be hmlp.gkmm or hmlp.gkrm"):
        explain(hmlp.matmul, SQUARE, SQUARE)
    with pytest.raises(TypeError, match="opreduce"):
        explain(gkmm, opN, opN, SQUARE, SQUARE, opreduce=min)
    with pytest.raises(ValueError, match="strassen"):
        explain(gkmm, opN, opN, SQUARE, SQUARE, op1=min, strassen=True)
    with pytest.raises(ValueError, match="inner sizes"):
        explain(gkrm, opN, opN, SQUARE, SQUARE[:2])
