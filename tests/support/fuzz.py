"""A differential fuzzer: random Python ops, on edge values of every dtype, against the references.

    python -m tests.support.fuzz --first 0 --count 500

A program is one call of gkmm or gkrm with up to four random ops, and is fixed by its seed. It runs on
several draws of operands and captured values. A case is one element of an output, compared with the
reference's.
"""

import argparse
import collections
import functools
import itertools
import math
import random
import re
import sys
import traceback
import warnings

import numpy as np

import hmlp
from hmlp.reference.meaning import meaning
from tests.support.lowered import edge_values

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
TYPES = [np.bool, *INTEGERS, *[np.float32, np.float64] * 3, np.complex64, np.complex128]
LITERALS = [0, 1, 2, 3, 7, -1, -2, 63, 100, True, 0.0, -0.0, 0.5, 0.1, -2.5, 1e30, math.inf, math.nan, 1j]
M, N, DRAWS = 19, 13, 3
RAISED = (ArithmeticError, ValueError, IndexError)


def forms_of(text):
    return [form.strip() for form in re.split("[;\n]", text.strip())]


# Each form has exact results. A letter limits the kinds that may fill its place, and T is a NumPy type.
# Left out, as NumPy leaves them open: a NaN's sign, which zero np.minimum picks, floats cast out of range.
KINDS = {"x": "biufc", "y": "biufc", "r": "biuf", "s": "biuf", "n": "iu", "m": "iu", "f": "f", "z": "c"}
FORMS = forms_of("""
    {x} + {y}; {x} - {y}; {x} * {y}; {x} / {y}; {r} + {s}; {r} - {s}; {r} * {s}; {z} * {x}; {x} / {z}
    {x} & {y}; {x} | {y}; {x} ^ {y}; {n} & {m}; {n} | {m}; {n} ^ {m}; {n} << {m}; {n} >> {m}
    {r} // {s}; {r} % {s}; {f} // {s}; {f} % {s}; {n} // {m}; {n} % {m}; divmod({r}, {s})[0]
    -{x}; +{x}; ~{n}; abs({r}); {n} ** 2; {n} ** 5; {n} ** ({m} & 3); {n} << ({m} & 7)
    min({r}, {s}); max({r}, {s}); min({r}, {s}, {r}); max(({r}, {n}), ({s}, {m}))[1]
    np.minimum({r}, {s}) + 0; np.maximum({r}, {s}) + 0; np.fmin({r}, {s}) + 0; np.fmax({r}, {s}) + 0
    np.fmod({r}, {s}); np.sign({r}); np.square({r}); np.clip({r}, 1, 100); np.bitwise_count({n})
    np.floor({f}); np.rint({f}); math.ceil({r}); math.trunc({f}); math.sqrt({r}); math.fabs({r})
    np.copysign({f}, np.nan_to_num({s})); np.where({x}, {r}, {s}) + 0; np.heaviside({f}, {s})
    np.add({r}, {s}); np.subtract({r}, {s}); np.floor_divide({r}, {s}); np.right_shift({n}, {m})
    {T}({n}); {n}.astype({T}); np.float32({r}); np.float64({r}); np.complex64({x}); np.bool({x})
    int({n}); float({r}); bool({x}); {n}.bit_count(); {r}.item(); np.int32({n}).view(np.uint32)
    {x}.real; {x}.imag; {z}.conjugate(); complex({r}, {s})
    float({r}) + float({s}); float({r}) // 0.3; float({r}) % -2.5; bool({x}) + bool({y})
    int({n}) % 1000 * 7; int({n}) // -3; int({n}) % 99 / 7; int({n}) >> 3 ^ int({m})
    complex({x}) * complex({y}); complex({x}) / (2 - 3j)
    table[{n} & 7]; table[-({n} % 7 > 2) * 1]; table[int({n} % 8) - 8]; grid[{n} % 3, {m} & 7]
""")
TESTS = forms_of("""
    {r} < {s}; {r} <= {s}; {r} > {s}; {r} >= {s}; {f} < {r}; {n} > {m}; {x} == {y}; {x} != {y}
    math.isnan({r}); np.isinf({x}); np.isfinite({x}); {n} & 1 == 0; np.logical_xor({x}, {y})
    ({r} < {s}) | ({n} == 0); np.less({z}, {x}); int({n}) < float({r}); float({r}) == int({n})
    isinstance({x}, float)
""")
BRANCHING = forms_of("""
    {x} if {r} < {s} else {y}; {x} and {y}; {x} or {y}; not {x}; 0 <= {r} < {s}; ({r}, {n}) < ({s}, {m})
    {r} // {s} if {s} else {r}; {n} % {m} if {m} != 0 else 0; table[{n}] if -8 <= {n} < 8 else {x}
    {T}({f}) if 0 <= {f} < 100 else {T}(1); int({f}) if abs({f}) < 1e9 else 0
    round({f}) if abs({f}) < 99 else -1; {n} ** {m} if 0 <= {m} < 5 else {n}; {n} in (0, 1, -1)
""")
RISKY = forms_of("table[{n}]; int({f}); {n} ** {m}; {n} + 200; int({n}) // int({m}); {T}(int({n}))")
BY_INDEX = {
    "i": forms_of("rows[i]; rows[-1 - i]; rows[i - 1]; rows[i + 2] if i + 2 < len(rows) else rows[0]"),
    "j": forms_of("columns[j]; matrix[i, j]; matrix.T[j][i]; columns[j - 1] if j else columns[0]; i - j"),
    "p": forms_of("table[p]; grid[p % 3, p]"),
}
NOT_IN_NUMBA = r"\.(astype|view|clip|heaviside|bitwise_count|bit_count|item)\("
# These are rounded, so nothing more is computed from them.
ROUNDED = forms_of("""
    math.exp({r}); np.log({r}); math.tanh({r}); np.sin({r}); np.hypot({f}, {s}); abs({z}); np.sqrt({z})
    np.power({f}, {s}); np.log1p({f}); math.atan2({r}, {s}); np.float32({r}) ** 3
""")


def kind(cls):
    return np.dtype(cls).kind


def spelled(cls):
    return f"np.{np.dtype(cls).name}"


edges_of = functools.cache(edge_values)


def draw(rng, cls, *shape):
    """Edge values, and small ones so that comparisons go both ways."""
    edges, count = edges_of(cls), math.prod(shape)
    small = np.array([rng.randint(-9, 9) / rng.choice([1, 1, 4, 7]) for _ in range(count)])
    small = (small.astype(int) if kind(cls) in "biu" else small).astype(cls)
    picks = [edges[rng.randrange(len(edges))] if rng.random() < 0.6 else x for x in small]
    return np.array(picks, cls).reshape(shape)


class Writer:
    """Writes one op, statement by statement. It knows every type that each variable may have."""

    def __init__(self, rng, namespace, arguments, scalar):
        self.rng, self.namespace, self.lines, self.branches = rng, namespace, [], 0
        self.types = {name: {cls} for name, cls in arguments.items()}
        self.most_types = 1 if scalar else 3  # Numba gives each variable one type.
        if scalar:
            self.lines.append(f"    for _ in range(int({[*arguments][-1]} == 0)): pass")
        self.names = (f"t{n}" for n in itertools.count())

    def operand(self, kinds):
        rng = self.rng
        if rng.random() < 0.22:
            text = rng.choice([repr(rng.choice(LITERALS)), rng.choice(["scalar", "number"])])
            classes = {type(eval(text, self.namespace))}
            return f"({text})", classes
        fitting = [name for name, classes in self.types.items() if all(kind(c) in kinds for c in classes)]
        name = rng.choice(fitting[-4:] if rng.random() < 0.5 else fitting) if fitting else None
        return (name, self.types[name]) if name else ("(3)", {int})

    def results(self, form, operands):
        """The form's types, found by running it. None if it is ill-typed, and mostly none if it raises."""
        indices = dict.fromkeys("ijp", 1)
        function = meaning(eval(f"lambda {', '.join(operands)}: {form}", self.namespace | indices))
        samples = [
            [eval(text, self.namespace), *(cls(x) for cls in classes for x in (1, 2))]
            if text.startswith("(") and text not in ("(scalar)", "(number)")
            else [cls(x) for cls in classes for x in (0, 1, 2, -300 if cls is int else 120)]
            for text, classes in operands.values()
        ]
        found, daring = set(), self.rng.random() < 0.1
        for values in itertools.product(*samples):
            try:
                found.add(type(function(*values)))
            except (TypeError, AttributeError):
                return set()
            except RAISED:
                if not daring:
                    return set()
        return {np.dtype(cls).type if issubclass(cls, np.generic) else cls for cls in found}

    def expression(self, forms):
        for attempt in itertools.count():  # There may be no variable that these forms take.
            form = self.rng.choice(forms if attempt < 200 else TESTS)
            if self.most_types == 1 and re.search(NOT_IN_NUMBA, form):
                continue
            form = form.replace("{T}", spelled(self.rng.choice(TYPES)))
            operands = {x: self.operand(KINDS[x]) for x in dict.fromkeys(re.findall(r"{(\w)}", form))}
            if any(kind(cls) not in KINDS[x] for x, (_, classes) in operands.items() for cls in classes):
                continue
            if operands and all(text.startswith("(") for text, _ in operands.values()):
                continue
            found = self.results(form.replace("{", "").replace("}", ""), operands)
            if not 0 < len(found) <= self.most_types or np.float16 in found:
                continue
            if re.match("min|max", form) and (len(found) > 1 or "[" in form):
                if self.branches >= 2:  # Deeper than this the two types are promoted, as documented.
                    continue
                self.branches += 2
            return form.format(**{x: text for x, (text, _) in operands.items()}), found

    def assign(self, indent, forms=None):
        chance, indexed = (
            self.rng.random(),
            [form for x in BY_INDEX if x in self.types for form in BY_INDEX[x]],
        )
        if forms is None:
            forms = FORMS
            if chance < 0.15 and self.branches < 5:
                forms, self.branches = BRANCHING, self.branches + 2
            elif chance > 0.85:
                forms = TESTS
            elif chance > 0.75 and indexed and self.branches < 5:
                forms, self.branches = indexed, self.branches + 1
            elif 0.5 < chance < 0.51:
                forms = RISKY
        text, classes = self.expression(forms)
        name = next(self.names)
        self.lines.append(f"{indent}{name} = {text}")
        self.types[name] = classes
        return name

    def block(self, indent, length):
        for _ in range(length):
            if self.rng.random() > 0.15 or self.branches >= 5:
                name = self.assign(indent)
                continue
            self.branches += 1
            name, outer, classes = next(self.names), self.types, set()
            for line in (f"if {self.expression(TESTS)[0]}:", "else:"):
                self.lines.append(indent + line)
                self.types = dict(outer)
                text = self.block(indent + "    ", self.rng.randint(1, 2))
                text, found = self.operand("biufc") if self.rng.random() < 0.4 else (text, self.types[text])
                if self.most_types == 1:
                    sources, found = found, classes or {np.dtype(*found).type}
                    self.types.setdefault(text, sources)
                    text = self.converted(text, *found)
                self.lines.append(f"{indent}    {name} = {text}")
                classes |= found
            if self.rng.random() < 0.05:
                self.lines.append(f"{indent}    if {self.expression(TESTS)[0]}: raise ValueError")
            self.types = outer | {name: classes}
        return name

    def converted(self, name, cls):
        """The variable as exactly this type, whatever its value."""
        kinds = {kind(source) for source in self.types[name]}
        if self.types[name] == {cls}:
            return name
        if kind(cls) in "iu" and kinds & set("fc"):
            return f"{spelled(cls)}(np.int64(np.fmin(np.fmax(np.float64({name}.real), -1e9), 1e9)))"
        if kind(cls) in "iu" and int in self.types[name]:
            return f"{spelled(cls)}(np.int64({name}))"
        return f"{spelled(cls)}({name}{'.real' if 'c' in kinds and kind(cls) == 'f' else ''})"

    def function(self, header, count, classes=None, final=False, rounded=False):
        """The source and the results' types. Only the final op may return differing types."""
        self.block("    ", self.rng.randint(3, 9))
        names = [name for name in self.types if re.fullmatch(r"t\d+", name)][::-1][:count]
        if rounded:
            self.types["t"], self.lines = {np.float32}, [*self.lines, "    t = np.float32(0.7)"]
            names.append(self.assign("    ", ROUNDED))
        classes = classes or [np.dtype(min(self.types[name], key=repr)).type for name in names]
        members = names if final else map(self.converted, names, classes)
        result = ", ".join(members)
        return "\n".join([f"def {header}:", *self.lines, f"    return {result}"]), classes


def members(name, classes):
    return {name if len(classes) == 1 else f"{name}[{n}]": cls for n, cls in enumerate(classes)}


class Program:
    def __init__(self, seed, scalar):
        self.rng = rng = random.Random(seed)
        self.scalar = scalar
        self.a, self.b, *self.captured = (rng.choice(TYPES) for _ in range(6))
        self.a = rng.choice([self.a, self.b])
        self.number = rng.choice([np.int8, np.float64])
        self.namespace = {"np": np, "math": math, "inf": math.inf, "nan": math.nan}
        self.capture()
        self.sources, self.options, self.depth, self.rounded = [], {}, 1, False
        roles = ["op2", "op1", "opkernel", "opreduce"]
        chosen = {rng.choice([*roles, "op2", "opkernel"])} | {role for role in roles if rng.random() < 0.15}
        self.reduces = "opreduce" in chosen or rng.random() < 0.1

        classes = [self.a, self.b]
        self.options["op2"] = lambda a, b: (a, b)
        if "op2" in chosen:
            classes = self.write("op2", "a, b, p", {"a": self.a, "b": self.b, "p": int}, rng.randint(1, 3))
        classes = self.fold("op1", "init_v", classes, "op1" in chosen)
        if "opkernel" in chosen:
            self.rounded = not self.reduces and rng.random() < 0.4
            arguments = {"i": int, "j": int} | members("v", classes)
            style = {"final": not self.reduces, "rounded": self.rounded}
            classes = self.write("opkernel", "v, i, j", arguments, rng.randint(1, 3), **style)
        if self.reduces:
            self.fold("opreduce", "init_c", classes, "opreduce" in chosen)
        tile = rng.choice([{}, {}, {"mr": 2, "nr": 8}, {"mr": 3, "nr": 16}, {"mr": 1, "nr": 32}])
        self.blocking = hmlp.Blocking(kc=rng.choice([2, 256]), **tile)

    def write(self, role, parameters, arguments, count, classes=None, **style):
        writer = Writer(self.rng, self.namespace, arguments, self.scalar)
        source, classes = writer.function(f"{role}({parameters})", count, classes, **style)
        exec(source, self.namespace)
        self.sources.append(source)
        self.options[role] = self.namespace[role]
        return classes

    def fold(self, role, init, terms, is_random):
        rng, state = self.rng, terms
        kinds = {kind(cls) for cls in terms}
        known = [] if "c" in kinds else [min, max]
        if not kinds & set("fc"):  # Sums of floats may be regrouped.
            known += [hmlp.add] + [hmlp.mul, np.bitwise_xor, np.maximum] * (len(terms) == 1)
        if is_random:
            state = [rng.choice([*terms, *TYPES[::3]]) for _ in range(rng.randint(1, 3))]
            self.write(role, "c, x", members("c", state) | members("x", terms), len(state), state)
        elif known and (role == "opreduce" or rng.random() < 0.3):
            self.options[role] = rng.choice(known)
        else:
            self.options[role] = last
        if role == "op1" and self.options[role] is not last:
            self.depth = rng.randint(2, 5)
        first = tuple(draw(rng, cls, 1)[0] for cls in state)
        self.options[init] = first if len(first) > 1 else first[0]
        return state

    def capture(self):
        rng, (scalar, table, vector, matrix) = self.rng, self.captured
        self.namespace.update(
            scalar=draw(rng, scalar, 1)[0],
            number=draw(rng, self.number, 1)[0].item(),
            table=draw(rng, table, 8),
            grid=draw(rng, matrix, 8, 3).T,
            rows=draw(rng, vector, M)[:: rng.choice([1, -1])],
            columns=draw(rng, table, N),
            matrix=np.asarray(draw(rng, matrix, M, N), order=rng.choice("CF")),
        )

    def outcome(self, function, a, b):
        try:
            with hmlp.options(blocking=self.blocking):
                result = function("N", "N", a, b, **self.options)
        except RAISED as error:
            return error
        return result if isinstance(result, tuple) else (result,)

    def check(self, tally):
        """Runs one draw. Raises AssertionError where the two disagree."""
        self.capture()
        a, b = draw(self.rng, self.a, M, self.depth), draw(self.rng, self.b, self.depth, N)
        fast, slow = (hmlp.gkrm, hmlp.gkrm_ref) if self.reduces else (hmlp.gkmm, hmlp.gkmm_ref)
        got = self.outcome(fast, a, b)
        if isinstance(got, OverflowError) and re.search("64 bits|limit of compiled code", str(got)):
            tally["draws past 64-bit Python integers"] += 1
            return
        want = self.outcome(slow, a, b)
        if isinstance(got, Exception) or isinstance(want, Exception):
            # Different elements may raise different errors, and either may be met first.
            assert isinstance(got, Exception), f"only the reference raised {want!r}"
            assert isinstance(want, Exception), f"the reference did not raise {got!r}"
            tally["draws where both raised"] += 1
        else:
            for number, (x, y) in enumerate(zip(got, want, strict=True)):
                assert x.dtype == y.dtype
                wrong = np.argwhere(~agree(x, y, self.rounded and number == len(got) - 1))
                if len(wrong):
                    at = tuple(wrong[0].tolist())
                    operands = f"a = {a[at[0]]!r}, b = {b.T[at[1:]].tolist()}"
                    raise AssertionError(f"result {number} at {at} is {x[at]!r}, not {y[at]!r}; {operands}")
                tally["cases"] += x.size

    def __str__(self):
        values = {name: self.namespace[name] for name in ("scalar", "number")}
        options = {name: getattr(value, "__name__", value) for name, value in self.options.items()}
        types = " ".join(cls.__name__ for cls in (self.a, self.b, *self.captured[1:]))
        return "\n".join([*self.sources, f"a, b, table, rows, matrix: {types}; {values}; {options}"])


def last(state, term):
    return term


def agree(x, y, rounded):
    if rounded:  # A path may compute in float32 although the result is wider.
        return np.isclose(x, y, rtol=1e-6, atol=1e-37, equal_nan=True)
    if x.dtype.kind == "c":
        return agree(x.real, y.real, False) & agree(x.imag, y.imag, False)
    return ((x == y) & (np.signbit(x) == np.signbit(y))) | ((x != x) & (y != y))


def run(seed, tally, scalar=False):
    """A report if this seed's program disagrees with the reference, else None."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("ignore" if scalar else "error", hmlp.PerformanceWarning)
        program = Program(seed, scalar)
        tally.update(programs=1, ops=len(program.sources))
        try:
            for _ in range(DRAWS):
                program.check(tally)
        except AssertionError as error:
            return f"seed {seed}: {error}\n{program}"
        except Exception as error:
            if scalar and isinstance(error, TypeError) and "Numba" in str(error):
                tally["programs that Numba refused"] += 1
                return None
            return f"seed {seed}: {traceback.format_exc(-2)}{program}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--scalar", action="store_true", help="write ops that cannot be traced (slow)")
    arguments, tally = parser.parse_args(), collections.Counter(failures=0)
    for seed in range(arguments.first, arguments.first + arguments.count):
        if report := run(seed, tally, arguments.scalar):
            tally["failures"] += 1
            print(report, end="\n\n", flush=True)
    print(", ".join(f"{count} {name}" for name, count in tally.items()))
    return bool(tally["failures"])


if __name__ == "__main__":
    sys.exit(main())
