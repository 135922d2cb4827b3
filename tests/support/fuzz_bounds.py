"""Random graphs, boxes and points: nothing that an op gives inside a box may lie outside its bounds.

python -m tests.support.fuzz_bounds FIRST_SEED LAST_SEED [compiled]
"""

import sys

import numpy as np

from hmlp.ops.bounds import Range, decided, ranges
from hmlp.ops.builder import TRUE, Builder
from hmlp.ops.graph import UFUNCS, Graph, Op
from hmlp.ops.periodic import wrapped
from tests.support.interpreter import evaluate
from tests.support.lowered import TARGETS, Lowered, edge_values

BOOL, INT64 = np.dtype("?"), np.dtype("i8")
FLOATS = [np.dtype("f4"), np.dtype("f8")]
INTEGERS = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
COMPARISONS = "less less_equal equal not_equal".split()
TESTS = "isnan isinf isfinite signbit".split()
BITWISE = "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count".split()
COMMON = "add subtract multiply fma negative absolute minimum maximum".split()
ON_INTEGERS = [*COMMON, *BITWISE, *"floor_divide remainder fmod sign fmin fmax".split()]
ON_FLOATS = sorted(UFUNCS - {*COMPARISONS, *TESTS, *BITWISE})
BINARY = """add subtract multiply divide floor_divide remainder fmod power copysign minimum maximum fmin fmax hypot
logaddexp arctan2 bitwise_and bitwise_or bitwise_xor left_shift right_shift""".split()
EDGES = {dtype: edge_values(dtype) for dtype in [BOOL, *FLOATS, *INTEGERS]}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, dtype, count, wild):
    """`wild` is the share of edge values."""
    if dtype == BOOL:
        return rng.random(count) < pick(rng, [0, 0.5, 0.5, 1])
    if dtype.kind == "f":
        centre, scale = pick(rng, [0, 0, 1, -2, np.pi / 2, 40, -104, -745]), pick(rng, [1e-6, 0.3, 1, 1, 5, 100])
        x = centre + scale * rng.standard_normal(count)
        x = pick(rng, [x, x, abs(x), np.rint(x), np.maximum(x, 0)]).astype(dtype)
    else:
        x = rng.integers(pick(rng, [0, -9]) if dtype.kind == "i" else 0, pick(rng, [3, 9, 100]), count).astype(dtype)
    return np.where(rng.random(count) < wild, rng.choice(EDGES[dtype], count), x)


class RandomGraph:
    def __init__(self, rng, size, is_compiled):
        self.is_compiled = is_compiled
        self.rng, self.b, self.values, self.wild = rng, Builder(), [], pick(rng, [0, 0, 0.1, 0.5])
        self.dtypes = [pick(rng, FLOATS), pick(rng, [*FLOATS, *FLOATS, INT64, *INTEGERS])]
        self.inputs = {f"{side}{n}": dtype for side in "xy" for n, dtype in enumerate([*self.dtypes * 2, BOOL])}
        self.pool = [self.b.emit("input", dtype, (), name) for name, dtype in self.inputs.items()]
        self.first = len(self.pool)
        for _ in range(size):
            self.pool.append(self.node(pick(rng, self.dtypes)) if rng.random() < 0.8 else self.condition())

    def param(self, value):
        self.values.append(value)
        return self.b.emit("param", value.dtype, (), len(self.values) - 1)

    def some(self, dtype):
        rng, found = self.rng, [x for x in self.pool if self.b.dtype(x) == dtype]
        if not found or (dtype != BOOL and rng.random() < 0.2):
            return self.constant(dtype)
        return pick(rng, found[-3:] if rng.random() < 0.6 else found)

    def constant(self, dtype):
        rng = self.rng
        if rng.random() < 0.5:
            return self.param(dtype.type(pick(rng, [0, 0, 1, 2, 3, 6])))
        return self.param(numbers(rng, dtype, 1, self.wild)[0])

    def condition(self):
        rng, b, dtype = self.rng, self.b, pick(self.rng, self.dtypes)
        x, kind = self.some(dtype), rng.integers(10)
        if kind == 0 and dtype.kind == "f":
            # The sign of a computed NaN is not specified.
            name = pick(rng, TESTS)
            return b.test(name, self.without_nan(x) if name == "signbit" else x)
        if kind == 1:
            return b.test(pick(rng, [*BITWISE[:3], *COMPARISONS]), self.some(BOOL), self.some(BOOL))
        if kind == 2:
            return pick(rng, [b.test("invert", self.some(BOOL)), b.emit("cast", BOOL, (x,)), self.choice(BOOL)])
        if kind == 3:
            return b.test(pick(rng, COMPARISONS[2:]), x, b.zero(x))
        alike = [arg for arg in b.nodes[x][2] if b.dtype(arg) == dtype]
        if kind == 4 and alike and b.nodes[x][0] != "fold":  # A fold's element has no value outside it.
            return b.test(pick(rng, COMPARISONS[2:]), x, pick(rng, alike))
        return b.test(pick(rng, COMPARISONS), x, self.some(dtype))

    def without_nan(self, x):
        return x if self.b.nodes[x][0] == "input" else self.b.select(self.b.test("isnan", x), self.b.zero(x), x)

    def choice(self, dtype):
        return self.b.emit("select", dtype, (self.some(BOOL), self.some(dtype), self.some(dtype)))

    def converted(self, x, dtype):
        b, source = self.b, self.b.dtype(x)
        if source.kind == "f" and dtype.kind in "iu":  # It is not specified for a float that does not fit.
            x = b.math(
                "fmin",
                b.math("fmax", x, self.param(source.type(-9 * (dtype.kind == "i")))),
                self.param(source.type(99)),
            )
        return b.cast(x, dtype)

    def load(self, dtype):
        rng, b = self.rng, self.b
        array = numbers(rng, dtype, 24, self.wild).reshape(pick(rng, [(24,), (4, 6)]))
        indices, inside = [], TRUE
        for length in array.shape:
            at = self.converted(self.some(pick(rng, self.dtypes)), INT64)
            at = b.math(pick(rng, ["floor_divide", "remainder"]), at, self.param(np.int64(length)))
            inside = b.both(inside, b.test("less_equal", b.zero(at), at))
            inside = b.both(inside, b.test("less", at, self.param(np.int64(length))))
            indices.append(at)
        self.values.append(array)
        element = b.emit("load", dtype, (inside, *indices), len(self.values) - 1)
        return b.emit("select", dtype, (inside, element, self.constant(dtype)))

    def node(self, dtype):
        rng, b, kind = self.rng, self.b, self.rng.integers(24)
        x, y = self.some(dtype), self.some(dtype)
        if kind == 0:
            return self.converted(self.some(pick(rng, [*self.dtypes, BOOL])), dtype)
        if kind == 1:
            return self.choice(dtype)
        if kind == 2:
            return b.emit("select", dtype, (self.condition(), x, b.zero(x)))
        if kind == 3:
            return b.emit("select", dtype, (b.test(pick(rng, COMPARISONS[:2]), x, y), *pick(rng, [(x, y), (y, x)])))
        if kind == 4:
            factor = pick(rng, [x, b.math("multiply", x, y), b.math("multiply", y, x)])
            return pick(rng, [b.math("multiply", factor, x), b.math("fma", x, factor, self.some(dtype))])
        if kind == 5:
            return self.load(dtype) if rng.random() < 0.7 else b.cast(self.load(BOOL), dtype)
        if kind == 6 and dtype.kind == "f":
            period = dtype.type(pick(rng, [0, 0.7, 1, 3, 10, 250]))
            d = wrapped(b, x, self.param(period), self.param(period and 1 / period))
            d = pick(rng, [d, d, b.emit("select", dtype, (self.some(BOOL), x, d))])
            d = pick(rng, [d, d, b.math("negative", d), b.math("multiply", d, y), b.math("divide", d, y)])
            return pick(rng, [b.math("absolute", d), b.math("multiply", d, d)])
        if kind == 8 and dtype.kind == "f":  # Terms that are 0 in places.
            one, zero = self.param(dtype.type(1)), b.zero(x)
            clamps = [
                b.math("maximum", x, zero),
                b.math("subtract", one, b.math("minimum", b.math("absolute", x), one)),
            ]
            term = pick(rng, [*clamps, b.math("exp", x), b.math("exp2", x), b.cast(self.some(BOOL), dtype)])
            if rng.random() < 0.1:
                term = b.emit(
                    "real",
                    dtype,
                    (b.emit("select", b.dtype(z := b.complex(term, zero)), (self.some(BOOL), z, b.zero(z))),),
                )
            return b.math(pick(rng, ["multiply", "multiply", "divide", "power", "fmax", "add"]), term, y)
        if kind == 7 and rng.random() < 0.3:
            index = b.emit("index", INT64, (), (len(self.pool), 3))
            ruleless = [b.emit("fold", dtype, (index, b.math("add", x, b.cast(index, dtype)), y), "add")]
            if dtype.kind == "f":
                word = b.emit("bitcast", np.dtype(f"i{dtype.itemsize}"), (b.math("absolute", self.without_nan(x)),))
                ruleless += [b.cast(word, dtype), b.emit("imag", dtype, (b.math("negative", b.complex(x, y)),))]
            else:
                ruleless.append(b.math("power", x, self.param(dtype.type(3))))
            return pick(rng, ruleless)
        name = pick(rng, COMMON if kind < 14 else ON_FLOATS if dtype.kind == "f" else ON_INTEGERS)
        if name == "erfc" and not self.is_compiled:  # Further out, SciPy's is off by hundreds of ulp.
            x = b.math("minimum", x, self.param(dtype.type(3)))
        if name == "bitwise_count":
            return b.cast(b.emit(name, np.dtype("u1"), (x,)), dtype)
        if name in ("power", "floor_divide", "remainder", "fmod", "left_shift", "right_shift") and rng.random() < 0.6:
            y = self.constant(dtype)
        args = (x, y, self.some(dtype)) if name == "fma" else (x, y) if name in BINARY else (x,)
        return b.math(name, x, self.without_nan(y)) if name == "copysign" else b.math(name, *args)

    def op(self, results, faults=()):
        graph, slots = self.b.finish(results, faults)
        return Op(graph, tuple(self.values[slot] for slot in slots), (ArithmeticError,) * len(faults))


def range_of(x):
    if x.dtype.kind != "f":
        return Range(x.min(), x.max(), False)
    plain = x[~np.isnan(x)]
    return Range(plain.min(initial=np.inf), plain.max(initial=-np.inf), len(plain) < len(x))


def random_box(rng, pool, count):
    """Values whose range is the box: its ends, the numbers next to them, and others between."""
    x = np.sort(pool)
    first = rng.integers(len(x))
    x = x[first : first + pick(rng, [1, 2, 3, 6, len(x)])]
    low, high, _ = range_of(x)
    if x.dtype.kind == "f" and low < high:
        between = (low + (high - low) * rng.random(4)).astype(x.dtype)
        more = np.array([np.nextafter(low, high), np.nextafter(high, low), 0, -0.0, *between], x.dtype)
        x = np.concatenate([x, [low, high] * 2, more[(low <= more) & (more <= high)]])
    return rng.choice(x, count)


def interpreted(op, columns, count):
    rows = [evaluate(op, **{name: columns[name][n] for name in op.graph.inputs}) for n in range(count)]
    return [np.array(column) for column in zip(*rows, strict=True)]


def compiled(target):
    def run(op, columns, count):
        return Lowered(op.graph, target=target)(*[columns[n] for n in op.graph.inputs], values=op.values, count=count)

    return run


def box_inputs(points, boxed):
    """The inputs of a `decided` op, from an array for each input with a row of points for each box."""
    columns = {name: x[:, 0].copy() for name, x in points.items() if name not in boxed}
    for name in boxed:
        for end, column in zip(Range._fields, zip(*map(range_of, points[name]), strict=True), strict=True):
            columns[f"{name}_{end}"] = np.array(column)
    return columns


def assert_within(found, values, context):
    plain = values[values == values]
    assert found.low.dtype == found.high.dtype == values.dtype, context
    assert found.nan or len(plain) == len(values), (context, found, values)
    assert ((found.low <= plain) & (plain <= found.high)).all(), (context, found, values)


def check(seed, is_compiled=False):
    """Gives the number of boxes that `decided` was asked about, and how many of them it settled."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        run = compiled(pick(rng, list(TARGETS.values()))) if is_compiled else interpreted
        boxes, count = (64, 16) if is_compiled else (4, 6)
        g = RandomGraph(rng, 14 if is_compiled else pick(rng, [1, 2, 4, 8]), is_compiled)
        b, boxed = g.b, [name for name in g.inputs if name[0] == "y" or rng.random() < 0.2]
        points = {}
        for name, dtype in g.inputs.items():
            pool = numbers(rng, dtype, 12, g.wild)
            rows = [random_box(rng, pool, count) for _ in range(boxes)]
            points[name] = np.array(rows if name in boxed else [row[:1].repeat(count) for row in rows])
        whole = {name: range_of(x.ravel()) for name, x in points.items() if rng.random() < 0.95}

        # Each node is compared with a limit, which is one of its own values in the box. That makes a sharp test.
        nodes = g.pool[g.first :]
        flat = {name: x.ravel() for name, x in points.items()}
        values = [x.reshape(boxes, count) for x in run(g.op(nodes), flat, boxes * count)]
        for box in [slice(None), *range(min(boxes, 8))]:
            given = whole if box == slice(None) else {name: range_of(x[box]) for name, x in points.items()}
            for node, found, x in zip(nodes, ranges(g.op(nodes), given)[0], values, strict=True):
                assert_within(found, x[box].ravel(), (seed, b.nodes[node], given))

        questions = []
        for n, (node, x) in enumerate(zip(nodes, values, strict=True)):
            if x.dtype == BOOL:
                questions.append((node, x))
                continue
            ordered = np.sort(x, axis=1)
            for name, limit in (("least", ordered[:, :1]), ("most", np.fmax.reduce(x, axis=1, keepdims=True))):
                points[f"{name}{n}"] = limit
                at = b.emit("input", x.dtype, (), f"{name}{n}")
                args, truth = ((node, at), x <= limit) if name == "least" else ((at, node), limit <= x)
                questions.append((b.test("less_equal", *args), truth))
            questions.append((b.test("not_equal", node, b.zero(node)), x != 0))
            if x.dtype.kind == "f":
                questions.append((b.test("isnan", node), np.isnan(x)))

        # All the answers are joined in one op, to compile it once.
        joined, results, captured, expected = Builder(), [], [], []
        for node, truth in questions if is_compiled else questions[-8:]:
            fault, raises = pick(rng, questions) if rng.random() < 0.1 else (None, False)
            op = g.op([node], [] if fault is None else [fault])
            assert ranges(op, whole)[1] or not np.any(raises), seed
            answer = decided(op, boxed, whole)
            assert not answer.graph.faults and answer.graph.dtypes == (BOOL, BOOL)
            results += joined.inline(answer.graph, {}, len(captured))[0]
            captured += answer.values
            expected.append((op, (truth | raises).any(axis=1), (truth & ~np.bool_(raises)).all(axis=1)))
        graph, slots = joined.finish(results, ())
        found = run(Op(graph, tuple(captured[slot] for slot in slots)), box_inputs(points, boxed), boxes)
        settled = 0
        for (op, some, every), may, surely in zip(expected, found[::2], found[1::2], strict=True):
            wrong = np.flatnonzero((some & ~may) | (surely & ~every))
            assert not len(wrong), (seed, described(op, whole, points, boxed, wrong[0]))
            settled += int((~may | surely).sum())
        return boxes * len(expected), settled


def check_function(name, dtype, boxes, target=TARGETS["host"]):
    """One compiled function, on boxes a few steps wide, where only its rounding errors decide what is least."""
    rng, b, count = np.random.default_rng(0), Builder(), 8
    word, points = f"i{dtype.itemsize}", {}
    with np.errstate(all="ignore"):
        for input_name in ("y0", "y1")[: 1 + (name in BINARY)]:
            kinds = [rng.standard_normal(boxes) * scale for scale in (1, 3, 100, 10 ** rng.uniform(-45, 38, boxes))]
            kinds += [rng.integers(-99, 99, boxes) * step for step in (np.pi / 2, 0.5, np.log(2) / 2)]
            first = np.choose(rng.integers(len(kinds), size=boxes), kinds).astype(dtype)
            steps = rng.integers(-3, 4, (boxes, count)) * rng.choice([0, 1, 1, 50], (boxes, 1))
            points[input_name] = (first.view(word)[:, None] + steps).astype(word).view(dtype)
        boxed, run = list(points), compiled(target)
        whole = {key: range_of(x.ravel()) for key, x in points.items()}
        value = b.math(name, *[b.emit("input", dtype, (), key) for key in boxed])
        (x,) = run(Op(b.finish([value], ())[0]), {key: x.ravel() for key, x in points.items()}, boxes * count)
        x = x.reshape(boxes, count)
        for box in range(min(boxes, 2000)):
            (found,), _ = ranges(Op(b.finish([value], ())[0]), {key: range_of(points[key][box]) for key in boxed})
            assert_within(found, x[box], (name, [points[key][box] for key in boxed]))
        least, most = (b.emit("input", dtype, (), key) for key in ("least", "most"))
        reaches = b.both(b.test("less_equal", value, least), b.test("less_equal", most, value))
        points |= {"least": np.fmin.reduce(x, axis=1, keepdims=True), "most": np.fmax.reduce(x, axis=1, keepdims=True)}
        may, _ = run(decided(Op(b.finish([reaches], ())[0]), boxed, whole), box_inputs(points, boxed), boxes)
        wrong = ~may & ~np.isnan(x).all(axis=1)
        assert not wrong.any(), (name, [points[key][wrong][0] for key in boxed])


def described(op: Op, whole, points, boxed, box):
    graph: Graph = op.graph
    lines = [f"{n} {node.op} {node.dtype} {node.args} {node.attr}" for n, node in enumerate(graph.nodes)]
    lines += [f"{name} boxed={name in boxed} {points[name][box]} of {whole.get(name)}" for name in graph.inputs]
    return [*lines, op.values, graph.results, graph.faults]


if __name__ == "__main__":
    totals = np.zeros(2, int)
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        totals += check(seed, len(sys.argv) > 3)
    print(f"{totals[0]} boxes, {totals[1]} settled")
