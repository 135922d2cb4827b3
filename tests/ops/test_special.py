"""Bessel functions, constant powers, and tables, in compiled code."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import hmlp
from hmlp import gkmm, gkmm_ref, opN
from hmlp.ops.graph import Op
from hmlp.ops.tables import count_at_most
from hmlp.ops.trace import recording
from tests.support.interpreter import evaluate, finish, operations
from tests.support.special import BESSEL, ROWS, TABLES, around, bessel_arguments

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def mapped(f, x, function=gkmm):
    """f of each element, as an opkernel."""
    ones = np.ones((1, 1), np.float32)
    return function(opN, opN, ones, np.ones((1, len(x)), np.float32), opkernel=lambda v, i, j: f(x[j]))[0]


def assert_same_special_values(got, want):
    is_special = ~np.isfinite(want) | (want == 0)
    assert_array_equal(got[is_special], want[is_special], strict=True)
    assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BESSEL)
def test_bessel_functions_are_within_4_ulp(name, dtype):
    mp = pytest.importorskip("mpmath")
    x = bessel_arguments(name, dtype, 60)
    for at, got in zip(x.tolist(), mapped(getattr(scipy.special, name), x).tolist(), strict=True):
        with mp.workdps(25):
            want = getattr(mp, f"bessel{name[0]}")(int(name[1]), at)
            want *= mp.exp(at if name[0] == "k" else -at) if name.endswith("e") else 1
            size = max(abs(want), math.sqrt(2 / math.pi / at)) if name[0] in "jy" and at > 0.5 else abs(want)
            assert abs(got - want) <= 4 * float(np.spacing(dtype(size))), at


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BESSEL)
def test_bessel_functions_have_scipys_special_values(name, dtype):
    x = np.array([0, 1e-30, 0.5, 1, 2, 3, 9, 91, 93, 700, 711, 800, np.inf, np.nan], dtype)
    x, f = np.concatenate([x, -x]), getattr(scipy.special, name)
    assert_same_special_values(mapped(f, x), f(x))
    assert_allclose(mapped(f, x), f(x), rtol=1e-11 if dtype is np.float64 else 2e-7, atol=1e-44)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "f4", "f8"])
@pytest.mark.parametrize("f", [scipy.special.k1e, np.i0], ids=["k1e", "np.i0"])
def test_bessel_functions_have_their_libraries_types(f, dtype):
    x = np.array([0, 1, 5], dtype)
    for function in (gkmm, gkmm_ref):
        assert_allclose(mapped(f, x, function), f(x), rtol=1e-6, strict=True)


def test_all_bessel_functions_fit_in_one_op():
    functions = [getattr(scipy.special, name) for name in BESSEL]
    op = finish(lambda v: tuple(f(v) for f in functions), np.float64)
    assert "call" not in operations(op)
    assert_allclose(evaluate(op, v0=2.5), [f(2.5) for f in functions], rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bessel_functions_on_the_scalar_route(dtype):
    def op(v):
        while v > 4:
            v = v / 2
        return scipy.special.j1(v) + scipy.special.k0e(v)

    x = np.array([[0.5, 3, 100]], dtype)
    with pytest.warns(hmlp.PerformanceWarning):
        got = gkmm(opN, opN, np.ones((1, 1), dtype), x, opkernel=op)
    assert_array_equal(got[0], np.array([op(v) for v in x[0]]), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-3, -2.5, -2, -1.5, -1, -0.5, 0.5, 1.5, 2.5])
def test_constant_powers_over_the_whole_range(exponent, dtype):
    info = np.finfo(dtype)
    x = np.exp2(np.random.default_rng(0).uniform(info.minexp - info.nmant, info.maxexp, 50000)).astype(dtype)
    x = np.concatenate([x, np.array([0, 1, info.max, np.inf, np.nan], dtype)])
    x = np.concatenate([x, -x])
    exact = x.astype(np.longdouble) ** np.full(len(x), exponent, np.longdouble)
    got, want = mapped(lambda v: v**exponent, x), exact.astype(dtype)
    is_finite = np.isfinite(want)
    assert_array_equal(got[~is_finite], want[~is_finite], strict=True)
    assert_array_equal(np.signbit(got[is_finite]), np.signbit(want[is_finite]))
    assert (abs(got - exact) <= 4 * np.spacing(abs(want)))[is_finite & (abs(want) < info.max)].all()


def test_gravity_costs_one_root():
    found = operations(finish(lambda v: v**1.5))
    assert sorted(found) == ["equal", "multiply", "select", "sqrt"]
    assert operations(finish(lambda v: v**-1.5)).count("divide") == 1


@pytest.mark.parametrize("kind", ["float32", "float64", "float", "int32", "int64"])
@pytest.mark.parametrize("name", TABLES)
def test_count_at_most_is_searchsorted(name, kind):
    table, dtype = TABLES[name], np.dtype(kind)
    with recording("op") as r:
        count = count_at_most(r, table, r.symbol(r.emit("input", dtype, (), "v0"), kind))
        graph, slots = r.finish([count._node], [])
    op, x = Op(graph, tuple(r.values[slot] for slot in slots)), around(table, dtype)
    got = np.array([evaluate(op, v0=each)[0] for each in x])
    assert_array_equal(got, np.where(np.isnan(x), 0, np.searchsorted(table, x, side="right")), strict=True)


@pytest.mark.parametrize("name", TABLES)
def test_interp_gives_numpys_bits(name):
    xp = TABLES[name]
    x, smooth = around(xp, np.float64), np.random.default_rng(0).normal(size=len(xp))
    wild = np.resize([1, np.inf, np.inf, 2, np.nan, -np.inf, np.inf, 1e308, -1e308, 0], len(xp))
    for fp in (smooth, wild):
        assert_allclose(mapped(lambda v, fp=fp: np.interp(v, xp, fp), x), np.interp(x, xp, fp), rtol=0, strict=True)


XP, FP = np.array([-1, 0.5, 2, 7]), np.array([3, -1, 4, 10], np.int8)
XP_LIST, FP_LIST = XP.tolist(), FP.tolist()


@pytest.mark.parametrize(
    "f",
    [
        lambda v: np.interp(v, XP, FP, -5, np.nan),
        lambda v: np.interp(v, xp=XP, fp=FP, right=0),
        lambda v: np.interp(x=v, xp=XP_LIST, fp=FP_LIST),
        lambda v: np.interp(v, [0, 1, 3], (2, 0.5, 7)),
        lambda v: np.interp(v, range(4), FP),
        lambda v: np.interp(v, XP, FP, period=3.25),
        lambda v: np.interp(v, XP[::-1], FP, left=99, period=-360),
        lambda v: np.interp(v, XP, FP * (1 + 2j), right=3j),
        lambda v: np.interp(v, XP, FP, left=2 * v),
        lambda v: np.interp(v / 2, XP, [v, 2, 3 * v, 1]),
        lambda v: np.interp(v, XP, FP) if v > 1 else np.interp(v, 2 * XP, -FP),
        lambda v: np.interp(v * XP, XP, FP).sum(),
        lambda v: np.interp(v * TABLES["uneven"], TABLES["uneven"], np.cos(TABLES["uneven"])).max(),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_interp_in_its_other_forms(f, dtype):
    x = around(XP, dtype)
    assert_allclose(mapped(f, x), np.array([f(v) for v in x]), rtol=1e-15, strict=True)


def test_interp_takes_a_row_of_values():
    F, x = np.random.default_rng(0).normal(size=(3, 4)), np.linspace(-2, 8, 11)
    got = gkmm(opN, opN, np.ones((3, 1)), x[None], opkernel=lambda v, i, j: np.interp(v, XP, F[i]))
    assert_array_equal(got, [np.interp(x, XP, row) for row in F])


@pytest.mark.parametrize("holder", [np.array, list])
def test_interp_sees_a_changed_table(holder):
    xp, fp, x = holder([0.0, 1, 2, 3]), holder([0.0, 1, 4, 9]), np.linspace(-1, 6, 15)

    def op(v):
        return np.interp(v, xp, fp)

    for table, at, value in ((xp, 0, 0.0), (xp, 3, 5.0), (fp, 1, -2.0), (xp, 1, 1.75)):
        table[at] = value
        assert_array_equal(gkmm(opN, opN, np.ones((1, 1)), x[None], opkernel=op)[0], np.interp(x, xp, fp))
    xp[2] = -1.0
    with pytest.warns(hmlp.PerformanceWarning, match=r"xp\[2\] is -1"):
        gkmm(opN, opN, np.ones((1, 1)), x[None], opkernel=op)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda v: np.interp(v, XP, FP[:3]), ValueError, "fp of xp's shape"),
        (lambda v: np.interp(v, XP, 3), ValueError, "fp of xp's shape"),
        (lambda v: np.interp(v, [], []), ValueError, "one or more"),
        (lambda v: np.interp(v, XP.reshape(2, 2), FP), ValueError, "1-D xp"),
        (lambda v: np.interp(v, XP * 1j, FP), ValueError, "real numbers"),
        (lambda v: np.interp(v, XP, FP, period=0), ValueError, "period"),
        (lambda v: np.interp(v * 1j, XP, FP), TypeError, "real x"),
        (lambda v: np.interp(v, XP, FP, left=1j), TypeError, "left and right"),
    ],
)
def test_interp_names_what_is_wrong(f, error, message):
    with pytest.raises(error, match=message):
        mapped(f, XP)


@pytest.mark.parametrize("name", ROWS)
def test_the_interpreter_runs_folds(name):
    rng = np.random.default_rng(0)
    op = ROWS[name](rng.normal(size=(3, 7)), rng.normal(size=(4, 7)), rng.normal(size=(7, 7)))
    traced = finish(op, np.float64)
    assert "fold" in operations(traced)
    for i, j in np.ndindex(3, 4):
        assert_allclose(evaluate(traced, v0=0.5, i=i, j=j)[0], op(np.float64(0.5), i, j), rtol=1e-12)


@pytest.mark.parametrize("xp", [XP[::-1].copy(), np.array([0, np.nan, 2, 3])])
def test_interp_on_knots_that_do_not_rise_is_not_traced(xp):
    with pytest.raises(TypeError, match="an xp that rises"):
        hmlp.pairwise(lambda x, y: np.interp(x @ y, xp, FP), [[1.0]])
    with pytest.warns(hmlp.PerformanceWarning, match="an xp that rises"):
        beyond = hmlp.gkmm("N", "N", [[1e9]], [[1.0]], opkernel=lambda v: np.interp(v, xp, FP))
    assert beyond == np.interp(1e9, xp, FP)
