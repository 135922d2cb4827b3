"""Compares `pairwise` with `pairwise_ref` on randomly composed functions of points, masks, blocks and boxes.

    python -m tests.support.fuzz_pairwise --first 0 --cases 500

The data are small whole numbers, so most functions are exact in any order of summation. Only exact values decide
a branch, a ranking or a bin, and only functions that round are compared with a tolerance.
"""

import argparse
import collections
import itertools
import math
import random
import sys
import warnings

import numpy as np

import hmlp

LENGTHS = (0, 1, 3, 3, 5, 5, 17, 17, 70)
DTYPES = ("f8", "f8", "f4", "f4", "f4", "i8", "i4", "i1", "u1")
RANKINGS = ("argmin", "argmax", "TopK", "Histogram")
REDUCTIONS = (None, "sum", "sum", "min", "max", "logsumexp", "softmax", "softmax", *RANKINGS)
MOST_POINTS, MOST_MEMBERS = 37, 6

# In these, V is a vector of the length that is asked for and C a bool one; S is a scalar and T a bool one. U and
# D are vectors and bool vectors of some other length. A field that ends in ! is exact.
VECTORS = """{V} + {V}; {V} - {V}; {V} * {V}; {V} * {S}; {S} - {V}; -{V}; abs({V}); {V} ** 2; np.maximum({V}, {V});
    np.minimum({V}, {S}); np.where({C}, {V}, {V}); np.where({T}, {V}, 2); {C} * {V}; np.clip({V}, 1, 2); {V}[::-1];
    {V!} // 2; {V!} % 3; {V}.astype(np.float64); {V} * 0.5; np.ones_like({V}) + {V}; ({V} if {T} else {V})"""
ROUNDING_VECTORS = "np.tanh({V} / 4); np.exp(-abs({V} / 8)); np.sqrt(abs({V} * 1.0) + 1); {V} / (1 + abs({S} * 1.0))"
SCALARS = """{S} + {S}; {S} - {S}; {S} * {S}; {U} @ {U}; {U} @ {U}; np.dot({U}, {U}); {U}.dot({U}); {U}.sum();
    np.sum({U} * {U}); sum({U}); {D}.sum(); sum({D}); np.count_nonzero({U!}); np.clip({U!}, 0, 1).prod();
    np.prod(1 - 2 * {D}); len({U}) + {S}; np.linalg.norm({U}, 1); ({S} if {T} else {S}); max({S!}, {S!})"""
SCALARS_OF_SOME = """{U}.min(); np.max({U}); max({U!}); min({U!}); {U}[0]; {U}[-1]; {U}[(i + j) % {length}];
    np.linalg.norm({U}, np.inf)"""
ROUNDING_SCALARS = "np.linalg.norm({U}); math.exp(-abs({S} / 16)); np.tanh({S} / 8); np.linalg.norm({U}, 3)"
ROUNDING_SCALARS_OF_SOME = "{U}.mean(); np.mean({U}); np.var({U})"
MASKS = "{V!} < {V!}; {V!} >= {S!}; {V!} == {V!}; ({V!} > 0) & ({V!} != 1); ~({V!} > 1)"
TESTS = "{S!} < {S!}; {S!} > 1; {D}.any(); np.all({D}); any({D}); all({D}); i <= j; (i + j) % 2 == 0"
PAIR_MASKS = "j <= i; abs(i - j) <= batch + 1; (i + j) % 3; i > 2 and j != 1; {p}[i, j] > 0; {q}[i] == {q}[j]; i < 0"
PERIODS = (2, 4, 8, math.inf)  # Powers of two keep whole numbers exact.


class Writer:
    """Writes expressions, and makes the arrays that they capture."""

    def __init__(self, rng, widths, rows):
        self.rng, self.widths, self.rows = rng, widths, rows  # `rows` has the length of each member of Y.
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        self.scope = {"np": np, "math": math}
        self.dtypes = rng.choice([["f8"], ["f4"], DTYPES, DTYPES])
        self.rounds = False

    def array(self, *shape, dtype=None):
        dtype = np.dtype(dtype or self.rng.choice(self.dtypes))
        return self.numbers.integers(0 if dtype.kind == "u" else -3, 4, shape).astype(dtype)

    def captured(self, *shape):
        return self.named(self.array(*shape))

    def named(self, value):
        self.scope[name := f"a{len(self.scope)}"] = value
        return name

    def of_a_point(self, *shape):
        """A captured scalar or row that belongs to x, to y, to the pair or to the batch member."""
        match self.rng.choice("iijjjslbp"):
            case "b":
                return f"{self.captured(MOST_MEMBERS, *shape)}[batch]"
            case "p":
                return f"{self.captured(MOST_POINTS, MOST_POINTS, *shape)}[i, j]"
            case "s":
                return f"{self.captured(MOST_MEMBERS, MOST_POINTS, *shape)}[batch, j]"
            case "l":
                dtype = self.rng.choice(self.dtypes)
                return f"{self.named([self.array(max(n, 1), *shape, dtype=dtype) for n in self.rows])}[batch][j]"
            case index:
                return f"{self.captured(MOST_POINTS, *shape)}[{index}]"

    def length(self):
        return self.rng.choice([*self.widths, *self.widths, *self.widths, self.rng.choice(LENGTHS)])

    def filled(self, templates, depth, exact, length, other=None):
        """One of the templates, with an expression in each of its fields."""
        first, *pieces = self.rng.choice(templates.split(";")).strip().replace("{length}", str(other)).split("{")
        for piece in pieces:
            field, rest = piece.split("}")
            is_exact = exact or field.endswith("!")
            if field[0] in "VU":
                text = self.vector(length if field[0] == "V" else other, depth - 1, is_exact)
            elif field[0] in "CD":
                text = self.filled(MASKS, depth - 1, True, length if field[0] == "C" else other)
            elif field[0] == "T":
                text = self.filled(TESTS, depth - 1, True, None, self.length())
            else:
                text = self.scalar(depth - 1, is_exact)
            first += f"({text}){rest}"
        return first

    def scalar(self, depth, exact):
        rng, other = self.rng, self.length()
        if depth <= 0:
            return rng.choice(["i", "j", "batch", "2", "0.5"]) if rng.random() < 0.5 else self.of_a_point()
        if not exact and rng.random() < 0.3:
            self.rounds = True
            templates = ROUNDING_SCALARS + (f";{ROUNDING_SCALARS_OF_SOME}" if other else "")
        elif other == 3 and rng.random() < 0.1:
            templates = "(lambda p, q, r: p * q - r)(*{U})"
        else:
            templates = SCALARS + (f";{SCALARS_OF_SOME}" if other else "")
        return self.filled(templates, depth, exact, None, other)

    def vector(self, length, depth, exact):
        rng, roll = self.rng, self.rng.random()
        if depth <= 0 or roll < 0.1:
            return self.leaf(length)
        if roll < 0.2:
            other = self.length()
            if rng.random() < 0.5:
                return f"{self.captured(length, other)} @ ({self.vector(other, depth - 1, exact)})"
            return f"({self.vector(other, depth - 1, exact)}) @ {self.captured(other, length)}"
        if roll < 0.25:
            cut = rng.randint(0, length)
            return "np.concatenate([{}, {}])".format(*[self.vector(n, depth - 1, exact) for n in (cut, length - cut)])
        if roll < 0.3:
            return f"({self.vector(length + 2, depth - 1, exact)})[1:-1]"
        if roll < 0.4 and length in (1, 3, 5):
            return f"np.array([{', '.join(self.scalar(depth - 2, exact) for _ in range(length))}])"
        if roll < 0.5 and length == 3:
            return self.filled("np.cross({V}, {V})", depth, exact, 3)
        if roll > 0.8 and not exact:
            self.rounds = True
            return self.filled(ROUNDING_VECTORS, depth, exact, length)
        return self.filled(VECTORS, depth, exact, length)

    def leaf(self, length):
        rng, points = self.rng, []
        for name, width in zip("xy", self.widths, strict=True):
            if width >= length:
                start = rng.randint(0, width - length)
                points += [name] * 3 if width == length else [f"{name}[{start}:{start + length}]"]
        if points and rng.random() < 0.65:
            return rng.choice(points)
        return self.of_a_point(length) if rng.random() < 0.7 else self.captured(length)

    def member(self, exact, is_vector):
        """One member of f's result."""
        rng, depth = self.rng, self.rng.choice([1, 2, 2, 3, 3])
        if not is_vector:
            is_bool = rng.random() < 0.1
            return self.filled(TESTS, depth, True, None, self.length()) if is_bool else self.scalar(depth, exact)
        length = self.length()
        templates = rng.choice(["{V}", "{V}", "{S} * {V}", "{S} * {V}", "{C}", "{V} if {T} else 0"])
        return self.filled(templates, depth + (templates == "{V}"), exact, length)


class Case:
    """One call, made from a seed."""

    def __init__(self, seed, with_keywords=False):
        rng = self.rng = random.Random(seed)
        widths = [rng.choice(LENGTHS)] * 2 if rng.random() < 0.8 else rng.choices(LENGTHS, k=2)
        self.batches = rng.choice(["none", "none", "stacks", "lists"])
        m, n = rng.choices([0, 1, 2, 3, 5, 8, 11, 19, MOST_POINTS], [1, 2, 2, 3, 4, 4, 4, 4, 2], k=2)
        if self.batches != "none":
            m, n = min(m, 8), min(n, 19)
        ragged = self.batches == "lists" and rng.random() < 0.7
        rows = [rng.choice([0, 1, 4, 9, 18]) if ragged else n for _ in range(MOST_MEMBERS)]
        writer = Writer(rng, widths, rows)
        self.X, self.Y = self._points(writer, m, rows, ragged)
        self.reduce, members = self._reduction(writer, min(rows))
        self.source = f"lambda x, y, i, j, batch: ({', '.join(members)})"
        self.f = eval(self.source, writer.scope)
        self.rounds = writer.rounds or self.reduce in ("logsumexp", "softmax")
        self.branches = any(word in self.source for word in (" if ", "max((", "min((", "sum(("))
        self.tolerance = 3e-4 if "f4" in writer.dtypes else 1e-11
        self.report = f"seed {seed}: {self.source}\nreduce={self.reduce}, widths {widths}, {m=}, {n=}, {self.batches}"
        self.keywords = self._keywords(writer, m, n) if with_keywords else {}

    def _keywords(self, writer, m, n):
        rng, (d, e), keywords = self.rng, writer.widths, {}
        if self.reduce is not None and rng.random() < 0.7:
            arrays = {"p": writer.captured(MOST_POINTS, MOST_POINTS), "q": writer.captured(MOST_POINTS)}
            keywords["mask"] = "lambda i, j, batch: " + rng.choice(PAIR_MASKS.split(";")).format(**arrays)
        if self.reduce is not None and self.batches == "none" and rng.random() < 0.7:
            keywords["blocks"] = [(self._indices(m), self._indices(n)) for _ in range(rng.choice([0, 1, 3, 9]))]
        if d == e and rng.random() < 0.5:
            keywords["boxsize"] = rng.choice([rng.choice(PERIODS), rng.choices(PERIODS, k=d)])
        self.report += f"\n{keywords}"
        return keywords | ({"mask": eval(keywords["mask"], writer.scope)} if "mask" in keywords else {})

    def _indices(self, count):
        rng = self.rng
        if not count or rng.random() < 0.5:
            return slice(*rng.choices([None, *range(-count - 1, count + 2)], k=2), rng.choice([None, None, 2, -1]))
        return np.array(rng.choices(range(-count, count), k=rng.randrange(9)), np.int64)

    def _points(self, writer, m, rows, ragged):
        rng, (d, e), n = self.rng, writer.widths, rows[0]
        x_dtype, y_dtype = rng.choices(writer.dtypes, k=2)
        if self.batches == "lists":
            count = rng.choice([1, 3, MOST_MEMBERS])
            x_dtypes = [x_dtype, rng.choice(writer.dtypes) if rng.random() < 0.3 else x_dtype]
            X = [writer.array(rng.randint(0, m), d, dtype=rng.choice(x_dtypes)) for _ in range(count)]
            Y = [writer.array(n, e, dtype=y_dtype) for n in rows[:count]]
            if rng.random() < 0.4:
                return (writer.array(m, d, dtype=x_dtype), Y) if ragged else (X, Y[0])
            return X, Y
        x_axes, y_axes = (), ()
        if self.batches == "stacks":
            x_axes, y_axes = rng.choice([((2,), (2,)), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((1,), (1, 1))])
        X, Y = writer.array(*x_axes, m, d, dtype=x_dtype), writer.array(*y_axes, n, e, dtype=y_dtype)
        if Y.size and Y.dtype.kind == "f" and rng.random() < 0.15:
            Y.flat[rng.randrange(Y.size)] = np.nan
        return X, None if X.shape == Y.shape and rng.random() < 0.5 else Y

    def _reduction(self, writer, fewest):
        rng, reduce = self.rng, self.rng.choice(REDUCTIONS)
        exact = reduce in RANKINGS or rng.random() < 0.4
        if reduce == "softmax":
            return reduce, [writer.member(True, False), writer.member(exact, rng.random() < 0.7)]
        if reduce == "Histogram":
            edges = sorted(rng.sample(range(-12, 13), rng.choice([2, 3, 9])))
            edges = np.linspace(-8, 8, 9) if rng.random() < 0.4 else edges
            weight = [writer.member(False, False)] if rng.random() < 0.4 else []
            return hmlp.Histogram(edges), [writer.member(True, False), *weight]
        if reduce == "TopK":
            reduce = hmlp.TopK(rng.randint(1, fewest), rng.random() < 0.5) if fewest else "argmin"
            return reduce, [writer.member(True, False)]
        return reduce, [writer.member(exact, rng.random() < 0.5) for _ in range(rng.choice([1, 1, 1, 2, 3]))]

    def outcome(self, function, layout=lambda points: points):
        """The result, or the exception."""
        X, Y = ([*map(layout, x)] if isinstance(x, list) else x if x is None else layout(x) for x in (self.X, self.Y))
        try:
            with warnings.catch_warnings(action="error"):
                return function(self.f, X, Y, self.reduce, **self.keywords)
        except (OverflowError, TypeError, ValueError) as error:
            return error

    def options(self):
        """Threads, and blocks so small that the few points fill several."""
        sizes = {name: self.rng.choice([1, 2, 7, 16]) for name in ("mc", "nc", "kc")}
        return hmlp.options(threads=self.rng.choice([1, 2, 3]), blocking=hmlp.Blocking(**sizes))


def arrays_in(result, other):
    """The pairs of arrays in two results, which must have one structure."""
    assert type(result) is type(other), (type(result), type(other))
    if isinstance(result, np.ndarray):
        return [(result, other)]
    return [pair for x, y in zip(result, other, strict=True) for pair in arrays_in(x, y)]


def scattered(points):
    """The same points in reversed, strided, column-major memory of the other byte order."""
    memory = np.empty([2 * length for length in points.shape], points.dtype.newbyteorder(), order="F")
    view = memory[(slice(None, None, -2),) * points.ndim]
    view[...] = points
    return view


def compare(case, found, expected):
    for x, y in arrays_in(found, expected):
        if case.branches and (x.dtype, x.shape) != (y.dtype, y.shape):  # The reference missed a branch's type.
            y = np.broadcast_to(y[..., None], x.shape) if x.ndim > y.ndim else y
            has_empty_rows = case.keywords.keys() & {"mask", "blocks"} or 0 in [Y.shape[-2] for Y in _members(case)]
            if has_empty_rows and (case.reduce in ("min", "max") or isinstance(case.reduce, hmlp.TopK)):
                continue  # The identity is that of the dtype.
        else:
            assert (x.dtype, x.shape) == (y.dtype, y.shape), f"{x.dtype}{x.shape}, not {y.dtype}{y.shape}"
        size = np.abs(y[np.isfinite(y)], dtype=float).max(initial=1)
        is_exact = not case.rounds and (size < 2**20 or x.dtype.kind != "f")
        tolerance = 0 if is_exact else case.tolerance * size
        if tolerance:
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance)
        else:
            np.testing.assert_array_equal(x, y)


def _members(case):
    Y = case.X if case.Y is None else case.Y
    return Y if isinstance(Y, list) else [Y]


def check(seed, with_keywords=False):
    """Raises AssertionError where the two differ. Tells whether the case gave values."""
    case = Case(seed, with_keywords)
    try:
        expected = case.outcome(hmlp.pairwise_ref)
        with case.options():
            found = case.outcome(hmlp.pairwise)
        if isinstance(expected, Exception):
            has_pairs = any(Y.shape[-2] for Y in _members(case))
            assert type(found) is type(expected) or not has_pairs, f"{found!r}, not {expected!r}"
            return False
        if isinstance(found, Exception):
            raise found
        compare(case, found, expected)
        first = case.outcome(hmlp.pairwise)
        with hmlp.options(threads=case.rng.choice([1, 3])):
            for x, y in arrays_in(first, case.outcome(hmlp.pairwise, scattered)):
                np.testing.assert_array_equal(x, y, "Threads or the memory layout changed it.", strict=True)
        compare(case, first, expected)
    except Exception as error:
        error.add_note(case.report)
        raise
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=500, help="how many cases to run")
    parser.add_argument("--keywords", action="store_true", help="also draw mask, blocks and boxsize")
    arguments, tally = parser.parse_args(), collections.Counter()
    for seed in itertools.islice(itertools.count(arguments.first), arguments.cases):
        try:
            tally["gave values" if check(seed, arguments.keywords) else "raised on both sides"] += 1
        except Exception as error:
            tally["failures"] += 1
            print(f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), "", sep="\n", flush=True)
    print(", ".join(f"{count} {name}" for name, count in tally.items()))
    return bool(tally["failures"]) or tally["gave values"] <= arguments.cases / 2


if __name__ == "__main__":
    sys.exit(main())
