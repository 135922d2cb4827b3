"""Bounds must hold for every point of a box, and be tight and cheap for the usual predicates."""

import collections
import math

import numpy as np
import pytest

from hmlp.ops import kinds
from hmlp.ops.bounds import Range, decided, ranges
from hmlp.ops.bounds.identities import vanishing_point
from hmlp.ops.bounds.rules import RULES
from hmlp.ops.compose import fused
from hmlp.ops.graph import UFUNCS, Graph, Node, Op
from hmlp.ops.loops import descend
from hmlp.ops.periodic import wrapped
from hmlp.ops.trace import INDEX, recording, trace
from hmlp.pairs.formula import Space
from hmlp.pairs.metric import algebra_of
from hmlp.pairs.metrics import METRICS
from hmlp.programs.monoids import MONOIDS
from tests.support import fuzz_bounds
from tests.support.fuzz_bounds import box_inputs, interpreted, range_of
from tests.support.interpreter import evaluate
from tests.support.lowered import Lowered

F32, F64, I64 = np.dtype("f4"), np.dtype("f8"), np.dtype("i8")


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def op_of(f, **dtypes):
    """The op of a function whose arguments have those names, as one path."""
    with recording("f") as r:
        inputs = {
            name: r.symbol(r.emit("input", np.dtype(dtype), (), name), kinds.of_dtype(dtype, name))
            for name, dtype in dtypes.items()
        }
        graph, slots = r.finish([f(**inputs)._node], list(r.faults.values()))
        return Op(graph, tuple(r.values[slot] for slot in slots), tuple(r.errors.values()))


def work(op):
    """How often each operation occurs in the first result."""
    nodes = op.graph.nodes
    found = collections.Counter(nodes[n].op for n in descend(nodes, op.graph.results[:1])[0])
    return {name: count for name, count in found.items() if name not in ("input", "const", "param")}


def constants(op):
    return [bool(node.attr) if node.op == "const" else None for node in (op.graph.nodes[n] for n in op.graph.results)]


def verdicts(f, boxed, **points):
    """For inputs with a row of points for each box: (may, surely), and the truth at each point."""
    boxes, count = next(x.shape for name, x in points.items() if name in boxed)
    points = {name: np.broadcast_to(x, (boxes, count)) for name, x in points.items()}
    op = op_of(f, **{name: x.dtype for name, x in points.items()})
    test = decided(op, boxed, {name: range_of(x.ravel()) for name, x in points.items()})
    may, surely = interpreted(test, box_inputs(points, boxed), boxes)
    (truth,) = interpreted(op, {name: x.ravel() for name, x in points.items()}, boxes * count)
    truth = truth.reshape(boxes, count)
    assert (may >= truth.any(axis=1)).all() and (surely <= truth.all(axis=1)).all()
    return may, surely, truth, test


# Soundness


def test_random_graphs_stay_within_their_bounds():
    asked, settled = np.sum([fuzz_bounds.check(seed) for seed in range(200)], axis=0)
    assert settled > 0.5 * asked


@pytest.mark.parametrize("seed", range(2))
def test_compiled_random_graphs_stay_within_their_bounds(seed):
    asked, settled = fuzz_bounds.check(seed, is_compiled=True)
    assert settled > 0.2 * asked


@pytest.mark.parametrize("name", ["tanh", "logaddexp"])
def test_bounds_allow_for_functions_that_are_not_monotone_to_the_bit(name):
    fuzz_bounds.check_function(name, F32, 1000)


def test_only_the_gamma_functions_lack_a_rule():
    assert UFUNCS - RULES.keys() == {"gamma", "gammaln"}


@pytest.mark.parametrize("dtype", [F32, F64])
def test_compiled_exponentials_are_zero_from_their_vanishing_points(dtype):
    nodes = [Node("input", dtype, (), "x0"), Node("input", dtype, (), "x1")]
    nodes += [Node("exp", dtype, (0,)), Node("exp", dtype, (0,), "bounded"), Node("exp2", dtype, (1,))]
    factors = np.array([1, 1 + np.finfo(dtype).eps, 1.001, 2, 1e30, np.inf], dtype)
    results = Lowered(Graph(nodes, [2, 3, 4]))(*[vanishing_point(op, dtype) * factors for op in ("exp", "exp2")])
    assert not np.any(results)


# Ranges


@pytest.mark.parametrize(
    ("f", "given", "expected"),
    [
        (lambda x: x * x, (-2.0, 3.0, False), (0, 9, False)),
        (lambda x: x * 5 * x, (-2.0, 3.0, False), (0, 45, False)),
        (lambda x: np.sqrt(x), (-1.0, 4.0, False), (0, 2, True)),
        (lambda x: 1 / x, (0.0, 4.0, False), (-math.inf, math.inf, False)),
        (lambda x: x - x, (0.0, math.inf, False), (-math.inf, math.inf, True)),
        (lambda x: np.exp(x), (-math.inf, -800.0, True), (0, 0, True)),
        (lambda x: np.sin(x), (0.0, 7.0, False), (-1, 1, False)),
        (lambda x: np.fmin(x, 7), (1.0, 2.0, True), (1, 7, False)),
        (lambda x: x // 4, (-5, 9, False), (-2, 2, False)),
        (lambda x: x % 8, (17, 20, False), (1, 4, False)),
        (lambda x: x % 8, (17, 24, False), (0, 7, False)),
        (lambda x: (x >> 2) & 3, (0, 99, False), (0, 3, False)),
        (lambda x: x * 2**62, (0, 2, False), (-(2**63), 2**63 - 1, False)),
        (lambda x: abs(x), (-(2**63), 0, False), (-(2**63), 2**63 - 1, False)),
    ],
)
def test_ranges_are_exact(f, given, expected):
    dtype = np.dtype(type(given[0]))
    (found,), may_raise = ranges(op_of(f, x=dtype), {"x": Range(dtype.type(given[0]), dtype.type(given[1]), given[2])})
    assert (tuple(found), may_raise, found.low.dtype) == (expected, False, dtype)


@pytest.mark.parametrize("name", sorted(set(RULES) & set(fuzz_bounds.ON_FLOATS) - {"arctan2"}))
def test_each_rule_is_narrow_on_a_narrow_box(name):
    count = 2 if name in fuzz_bounds.BINARY else 1
    centre = 1.7 if name == "arccosh" else 0.7
    nodes = [Node("input", F64, (), "x"), Node("param", F64, (), 0), Node(name, F64, (0, 1)[:count])]
    op = Op(Graph(nodes, [2]), (np.float64(0.3),))
    (found,), _ = ranges(op, {"x": Range(np.float64(centre), np.float64(centre + 1e-9), False)})
    assert found.low <= evaluate(op, x=centre)[0] <= found.high < found.low + 1e-8 and not found.nan


def test_an_index_that_may_be_out_of_range_may_raise():
    table = np.array([4.0, 1.0, 9.0, np.nan])
    op = trace(lambda j: table[j], "f", (("j", INDEX),)).op
    assert ranges(op, {"j": Range(np.int64(0), np.int64(1), False)}) == ([(1, 4, False)], False)
    assert ranges(op, {"j": Range(np.int64(1), np.int64(3), False)}) == ([(1, 9, True)], False)
    assert ranges(op, {"j": Range(np.int64(0), np.int64(4), False)}) == ([(-math.inf, math.inf, True)], True)


def test_a_box_that_may_raise_is_never_settled():
    allowed = np.array([False, False, True])
    op = trace(lambda j: allowed[j], "f", (("j", INDEX),)).op
    test = decided(op, ["j"], {"j": Range(np.int64(0), np.int64(9), False)})
    answers = [tuple(evaluate(test, j_low=low, j_high=high)) for low, high in ((1, 1), (2, 2), (1, 2), (3, 3), (0, 9))]
    assert answers == [(False, False), (True, True), (True, False), (True, False), (True, False)]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x, y: (x - y) ** 2 < 5, [True, True]),
        (lambda x, y: abs(x - y) > 5, [False, False]),
        (lambda x, y: y.view(np.int32) < x.view(np.int32), [True, False]),
        (lambda x, y: y.view(np.int32) == x.view(np.int32), [True, False]),
        (lambda x, y: (y * 1j).imag + y < x, [True, False]),
        (lambda x, y: np.exp((y * 1j).imag) != 0, [True, False]),
    ],
)
def test_what_is_decided_or_hopeless_is_constant(f, expected):
    unit = Range(np.float32(0), np.float32(1), False)
    assert constants(decided(op_of(f, x=F32, y=F32), ["y"], {"x": unit, "y": unit})) == expected


def test_a_compiled_scalar_function_may_give_anything_or_fail():
    status, yes_or_no = np.dtype("i4"), np.dtype("?")
    nodes = [Node("input", F32, (), "y"), Node("call", status, (0,), (0, (F32,))), Node("member", F32, (1,), 0)]
    nodes += [Node("less", yes_or_no, (2, 0)), Node("const", status, (), 0), Node("not_equal", yes_or_no, (1, 4))]
    op, unit = Op(Graph(nodes, [3], [5]), (None,), (ValueError,)), Range(np.float32(0), np.float32(1), False)
    assert ranges(op, {"y": unit}) == ([(False, True, False)], True)
    assert constants(decided(op, ["y"], {"y": unit})) == [True, False]
    assert work(decided(op, [], {"y": unit}))["call"] == 1


# Distances and terms

BOXED = ["y0", "y1", "y2", "w"]


def scene(dtype=F32, boxes=60):
    """Small boxes of three coordinates, as their corners, each with a point x and signed weights."""
    rng = np.random.default_rng(0)
    points = {"w": rng.standard_normal((boxes, 8)).astype(dtype)}
    for p in range(3):
        points[f"x{p}"] = rng.uniform(-1.5, 1.5, (boxes, 1)).astype(dtype)
        points[f"y{p}"] = (rng.uniform(-1.5, 1.5, (boxes, 1)) + 0.1 * (np.arange(8) >> p & 1)).astype(dtype)
    return points


def differences(inputs, period=None):
    found = [inputs[f"x{p}"] - inputs[f"y{p}"] for p in range(3)]
    if period is None:
        return found
    r = found[0]._recorder
    return [r.symbol(wrapped(r, d._node, r.lift(period, F32), r.lift(1 / period, F32)), d._kind) for d in found]


def squared(ds):
    """As the engine adds it up."""
    r, total = ds[0]._recorder, ds[0] * ds[0]
    for d in ds[1:]:
        total = r.symbol(fused(r, (total + d * d)._node, (d * d)._node), d._kind)
    return total


def assert_tight(may, truth, spare=4):
    """Corners miss the nearest point of a few boxes."""
    assert 5 < truth.any(axis=1).sum() <= may.sum() <= truth.any(axis=1).sum() + spare < len(may) - 5


DISTANCE_TEST = {"subtract": 6, "less": 7, "select": 6, "multiply": 1, "fma": 2}


def test_a_squared_distance_takes_five_instructions_for_each_coordinate():
    limit = np.full((1, 1), 3, F32)
    may, surely, truth, test = verdicts(lambda c, **a: ~(squared(differences(a)) > c), BOXED, c=limit, **scene())
    assert_tight(may, truth)
    assert (surely == truth.all(axis=1)).all()
    assert work(test) == DISTANCE_TEST | {"invert": 1}


def lennard_jones(r2, d, w):
    return np.where(r2 < 3, 24 * (2 / r2**6 - 1 / r2**3) / r2, 0) * d


TERMS = {
    "Lennard-Jones": lennard_jones,
    "Lennard-Jones, or 0 * d": lambda r2, d, w: np.where(r2 < 3, d / r2**4, 0 * d),
    "rbf": lambda r2, d, w: np.exp(r2 * -35) * w,
    "Matern": lambda r2, d, w: (1 + (s := np.sqrt(r2) * 60) + s * s / 3) * np.exp(-s) * w,
    "Epanechnikov": lambda r2, d, w: np.maximum(1 - r2 / 3, 0) * w,
    "quartic": lambda r2, d, w: (np.maximum(1 - r2 / 3, 0) ** 2).astype(np.float64) * w,
    "clamped": lambda r2, d, w: (1 - np.minimum(r2 / 3, 1)) ** 2.3 * w,
    "indicator": lambda r2, d, w: -((r2 < 3) * w) / (1 + r2) + (r2 < 3) * d,
    "complex": lambda r2, d, w: np.where(r2 < 3, np.exp(1j * r2), 0),
}


@pytest.mark.parametrize("name", TERMS)
def test_a_term_is_zero_for_little_more_than_the_distance(name):
    def f(**inputs):
        ds = differences(inputs)
        return TERMS[name](squared(ds), ds[0], inputs["w"]) != 0

    may, _, truth, test = verdicts(f, BOXED, **scene())
    assert_tight(may, truth)
    assert sum(work(test).values()) <= sum(DISTANCE_TEST.values()) + 6


def test_an_infinite_weight_keeps_its_own_box_alone():
    points = scene()
    f = lambda w, **inputs: np.where(squared(differences(inputs)) < 3, 1, 0) * w != 0
    before = verdicts(f, BOXED, **points)[0]
    far = np.flatnonzero(~before)[:2]
    points["w"][far, 0] = np.inf, np.nan
    assert np.flatnonzero(verdicts(f, BOXED, **points)[0] != before).tolist() == far.tolist()


def test_a_nan_coordinate_keeps_its_own_box_alone():
    points, f = scene(), lambda **inputs: ~(squared(differences(inputs)) > 3)
    before = verdicts(f, BOXED, **points)[0]
    far = np.flatnonzero(~before)[:2]
    points["y0"][far[0], 0] = points["y1"][far[1]] = np.nan
    assert np.flatnonzero(verdicts(f, BOXED, **points)[0] != before).tolist() == far.tolist()


@pytest.mark.parametrize("size", [abs, lambda d: d * d, lambda d: abs(-d), lambda d: (d / 2) ** 2, lambda d: d**6])
def test_a_box_across_the_antipode_is_far(size):
    def f(x, y):
        r, d = x._recorder, x - y
        period, inverse = r.lift(10.0, F32), r.lift(0.1, F32)
        return size(r.symbol(r.select((x > 99)._node, d._node, wrapped(r, d._node, period, inverse)), "float32")) < 1

    y = np.array([[4, 6], [-16, -14], [9.5, 9.75], [3, 17], [4, 9.9], [3, 4]], F32)
    may, surely, _, _ = verdicts(f, ["y"], x=np.zeros((1, 1), F32), y=y)
    assert may.tolist() == [False, False, True, True, True, False] and np.flatnonzero(surely).tolist() == [2]


def test_a_periodic_cutoff_is_tight():
    may, _, truth, test = verdicts(lambda **inputs: squared(differences(inputs, 2.0)) < 0.7, BOXED, **scene())
    assert_tight(may, truth)
    assert work(test)["rint"] == 3


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("sqeuclidean", {"w": np.array([1, 2, 0.5])}, 3),
        ("euclidean", {}, 1.7),
        ("cityblock", {}, 2.6),
        ("chebyshev", {}, 1.4),
        ("minkowski", {"p": 3}, 1.6),
        ("minkowski", {"p": 1.7}, 1.8),
        ("haversine", {}, 1.2),
    ],
)
@pytest.mark.parametrize("is_guarded", [False, True])
def test_metrics_are_tight(name, options, limit, is_guarded):
    formula = METRICS[name](Space(2 if name == "haversine" else 3, F64, (F64, F64), (), F64), **options)
    algebra = algebra_of(formula.ops if is_guarded else formula.unguarded or formula.ops, F64, F64)
    points = scene(F64)
    if name == "haversine":
        points["x2"], points["y2"] = np.cos(points["x0"]), np.cos(points["y0"])

    def f(**inputs):
        r = inputs["w"]._recorder

        def inlined(op, state, **given):
            r.values += op.values
            given |= {f"v{n}": node for n, node in enumerate(state)}
            return r.inline(op.graph, given, len(r.values) - len(op.values))[0]

        state = [r.lift(x, x.dtype) for x in algebra.fold.init]
        for p in range(3):
            x, y = inputs[f"x{p}"]._node, inputs[f"y{p}"]._node
            state = inlined(algebra.fold.step, state, a=x, b=y, p=r.const(p, I64))
        return ~(r.symbol(inlined(algebra.finish, state)[0], "float64") > limit)

    may, surely, truth, _ = verdicts(f, BOXED, **points)
    assert_tight(may, truth)
    assert surely.sum() >= truth.all(axis=1).sum() - 4


# Masks and folds

BLOCKS = np.random.default_rng(0).random((4, 4)) < 0.5


@pytest.mark.parametrize(
    ("f", "most"),
    [
        (lambda i, j: j <= i, 1),
        (lambda i, j: abs(i - j) < 20, 7),
        (lambda i, j: i // 24 == j // 24, 6),
        (lambda i, j: j % 32 < 8, 8),
        (lambda i, j: (j >> 4) & 1 == 1, 16),
    ],
)
def test_masks_of_indices_are_exact(f, most):
    j = np.tile(np.arange(64).reshape(8, 8), (4, 1))
    may, surely, truth, test = verdicts(f, ["j"], i=np.repeat([0, 21, 40, 63], 8)[:, None], j=j)
    assert (may == truth.any(axis=1)).all() and (surely == truth.all(axis=1)).all()
    assert sum(work(test).values()) <= most


def test_a_table_of_blocks_is_read_where_a_box_lies_in_one():
    op = trace(lambda i, j: BLOCKS[i // 64, j // 64], "f", (("i", INDEX), ("j", INDEX))).op
    test = decided(op, ["j"], dict.fromkeys("ij", Range(np.int64(0), np.int64(255), False)))
    for (row, column), is_kept in np.ndenumerate(BLOCKS):
        assert evaluate(test, i=64 * row + 5, j_low=64 * column, j_high=64 * column + 63) == (is_kept, is_kept)
    assert evaluate(test, i=0, j_low=60, j_high=70) == (True, False)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f4"])
def test_labels_and_allow_lists_are_exact(dtype):
    theirs, own = np.array([[0, 0], [0, 1], [1, 1]] * 2, dtype), np.repeat([0, 1], 3).astype(dtype)[:, None]
    for f in (lambda x, y: x == y, lambda x, y: y != 0):
        may, surely, truth, _ = verdicts(f, ["y"], x=own, y=theirs)
        assert (may == truth.any(axis=1)).all() and (surely == truth.all(axis=1)).all()


@pytest.mark.parametrize(
    ("name", "state"),
    [("min", [-3.0]), ("max", [-3.0]), ("argmin", [-3.0, 7]), ("argmax", [-3.0, 7]), ("logsumexp", [35.0, 1.5])],
)
def test_a_fold_s_state_is_left_unchanged(name, state):
    monoid = MONOIDS[name](F64)

    def changes(j, **inputs):
        old = [inputs[f"c{n}"] for n in range(len(state))]
        new = monoid.merge(old, monoid.term(-squared(differences(inputs)), j))
        return (new[0] != old[0]) | (new[-1] != old[-1])

    given = {f"c{n}": np.full((1, 1), x) for n, x in enumerate(state)}
    may, _, truth, _ = verdicts(changes, [*BOXED, "j"], **scene(F64), j=np.arange(480).reshape(60, 8), **given)
    assert_tight(may, truth)
