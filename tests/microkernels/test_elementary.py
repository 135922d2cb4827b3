"""The vector elementary functions, against the C library at a higher precision."""

import re

import numpy as np
import pytest

import hmlp
from hmlp.jit import compiler
from hmlp.jit.cpu import ISAS
from hmlp.ops.graph import Graph
from tests.support.lowered import TARGETS, Lowered, function_of, graph_of

NEVER_SCALAR = "exp exp2 expm1 log log2 log10 log1p logaddexp tanh power sqrt hypot".split()
NEVER_SCALAR += "arcsin arccos arctan arctan2 arctanh".split()
NAMES = [*NEVER_SCALAR, "sin", "cos", "tan", "sinh", "cosh", "arcsinh", "arccosh"]
floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def lowered(name, dtype, **options):
    return Lowered(graph_of(dtype, [(name, getattr(np, name).nin, dtype)]), **options)


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 2**20, 1 / info.eps, info.max]
    sizes += [
        np.log(info.max),
        np.log(info.max) + np.log(2),
        np.log(info.tiny),
        np.log(info.smallest_subnormal),
    ]
    sizes += [info.maxexp, info.minexp - info.nmant, np.sqrt(info.max), np.sqrt(info.tiny), np.pi / 2, np.inf]
    x = np.array(sizes, dtype)
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, np.inf), [dtype(np.nan)]])
    return np.concatenate([x, -x])


def sample(dtype, count, rng):
    """Any bit pattern, and more of them wherever some function is delicate."""
    info, sign = np.finfo(dtype), rng.choice([-1, 1], count)
    reach = -float(np.log(info.smallest_subnormal)) + 2
    kinds = [
        np.frombuffer(rng.bytes(count * info.dtype.itemsize), dtype),
        *(rng.uniform(-limit, limit, count) for limit in (1, 3, 20, reach, 1.5 * reach)),
        sign * 2 ** rng.uniform(-60, 22, count),
        sign + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count),
        rng.integers(1, 2**20, count) * (np.pi / 2),
        rng.integers(-300, 300, count) * float(info.smallest_subnormal),
        rng.integers(-40, 40, count) / 2,
    ]
    return rng.permutation(np.concatenate([kind.astype(dtype) for kind in kinds]))


def arguments(name, dtype, count, seed=0):
    rng, edge = np.random.default_rng(seed), edges(dtype)
    x = sample(dtype, count, rng)
    if getattr(np, name).nin == 1:
        return [np.concatenate([edge, x])]
    y = sample(dtype, count, rng)
    # Pairs whose result is in range: for a power, anywhere in it.
    spread = rng.uniform(-1.1, 1.1, len(x))
    partner = spread * np.log(np.finfo(dtype).max) / np.log(abs(x)) if name == "power" else 3 * spread * x
    return [
        np.concatenate([np.repeat(edge, len(edge)), x, x]),
        np.concatenate([np.tile(edge, len(edge)), y, partner.astype(dtype)]),
    ]


def ulps(name, got, args):
    """The errors. A wrong NaN, infinity or sign of zero counts as infinite."""
    wide = np.float64 if got.dtype == np.float32 else np.longdouble
    exact = getattr(np, name)(*(x.astype(wide) for x in args))
    if name == "arctan2":  # Windows flushes the smallest angles to zero. They equal their tangents.
        exact = np.where((exact == 0) & (args[0] != 0), np.divide(*args, dtype=wide), exact)
    rounded, info = exact.astype(got.dtype), np.finfo(got.dtype)
    size = abs(rounded)
    if name == "logaddexp":  # Its last step is a sum, which may cancel. The gap is rounded, as in NumPy.
        larger, gap = np.maximum(*args), np.where(args[0] == args[1], 0, abs(args[0] - args[1]))
        exact = larger + np.log1p(np.exp(-gap.astype(wide)))
        size = np.maximum(abs(exact), abs(exact - larger)).astype(got.dtype)
    error = abs(got - exact) / np.spacing(np.minimum(size, np.nextafter(info.max, 0)))
    same = ((got == rounded) & np.isinf(got)) | (np.isnan(got) & np.isnan(rounded))
    wrong_zero = (exact == 0) & ((got != 0) | (np.signbit(got) != np.signbit(exact)))
    return np.where(same, 0, np.where(np.isnan(error) | wrong_zero, np.inf, error))


@floats
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_within_four_ulp(name, target, dtype):
    args = arguments(name, dtype, 4000)
    (got,) = lowered(name, dtype, target=TARGETS[target])(*args)
    error = ulps(name, got, args)
    worst = error.argmax()
    # Where long double is double, the oracle has an error of its own.
    allowed = 5 if np.finfo(np.longdouble).eps == np.finfo(dtype).eps else 4
    assert error[worst] <= allowed, ([x[worst] for x in args], got[worst])


@floats
@np.errstate(all="ignore")
def test_a_lane_depends_on_nothing_but_its_arguments(dtype):
    names = ["exp", "log", "tanh", "power", "logaddexp", "sin", "cosh", "fmod"]
    graph = graph_of(dtype, [(name, getattr(np, name).nin, dtype) for name in names])
    x, y = arguments("power", dtype, 500)
    for alone, together in zip(Lowered(graph, 1)(x, y), Lowered(graph, 24)(x, y), strict=True):
        np.testing.assert_array_equal(alone, together)


@floats
@pytest.mark.parametrize("target", TARGETS)
def test_results_that_are_floats_are_exact(target, dtype):
    def run(name, *args):
        return lowered(name, dtype, target=TARGETS[target])(*(np.array(x, dtype) for x in args))[0].tolist()

    info = np.finfo(dtype)
    exact = [(x, y) for x in range(-99, 100) for y in range(54) if abs(x) ** y <= 2 ** (info.nmant + 1)]
    assert run("power", *zip(*exact, strict=True)) == [x**y for x, y in exact]
    assert run("power", np.arange(4000) ** 2, [0.5] * 4000) == list(range(4000))
    twos, tens = range(info.minexp - info.nmant, info.maxexp), range(11 if dtype == np.float32 else 23)
    assert run("exp2", twos) == [2.0**n for n in twos]
    assert run("log2", [2.0**n for n in twos]) == list(twos)
    assert run("log10", [10.0**n for n in tens]) == list(tens)
    assert run("hypot", [3, 5], [4, 12]) == [5, 13]
    assert run("exp", [0, -0.0]) + run("cos", [0]) + run("cosh", [0]) + run("tanh", [50]) == [1] * 5


@floats
@pytest.mark.parametrize("target", TARGETS)
@np.errstate(all="ignore")
def test_bounded_exp_has_the_bits_of_exp(target, dtype):
    x, plain = graph_of(dtype, [("exp", 1, dtype)]).nodes
    run = Lowered(Graph([x, plain, plain._replace(attr="bounded")], [1, 2]), target=TARGETS[target])
    np.testing.assert_array_equal(*run(np.minimum(*arguments("exp", dtype, 4000), 64)))


@floats
def test_exp_in_a_kernel(dtype):
    x = np.array([[0, -1, -1000, 1000, -np.inf, np.nan]], dtype).T
    call = hmlp.opN, hmlp.opN, x, np.ones((1, 1), dtype)
    got = hmlp.gkmm(*call, opkernel=np.exp)[:, 0]
    np.testing.assert_allclose(got, [1, 0.367879, 0, np.inf, 0, np.nan], rtol=2e-6)
    assert not has_call(hmlp.explain(hmlp.gkmm, *call, opkernel=np.exp).assembly)


def has_call(assembly):
    return re.search(r"^\s+(callq?|blr?)\s", assembly, re.MULTILINE)


@floats
@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_no_scalar_call(isa, dtype):
    def assembly(names):
        graph = graph_of(dtype, [(name, getattr(np, name).nin, dtype) for name in names])
        return compiler.assembly(function_of(graph, isa.vector_bytes // np.dtype(dtype).itemsize), isa.target)

    assert not has_call(assembly(NEVER_SCALAR))
    assert has_call(assembly(["cbrt"]))
