"""A differential fuzzer: random ops that look into the objects they captured, against plain Python.

    python -m tests.support.fuzz_captured --cases 100000

A seed fixes one op. A case is that op on six elements: once as written, and once more after each change to what it
captured. hmlp must give Python's values, raise Python's exception, or refuse the op. Every case runs through the
tracer and the graph interpreter, and a sample also through `gkmm` and `gkmm_ref`.
"""

import argparse
import collections
import itertools
import numbers
import random
import re
import sys
import warnings

import numpy as np

import hmlp
from hmlp.ops import kinds
from hmlp.ops.trace import INDEX, trace
from tests.support.interpreter import evaluate

VALUES, COLUMNS, CHANGES = np.array([0.5, 3.0]), 3, 2
ELEMENTS = [(v, i, j) for i, v in enumerate(VALUES) for j in range(COLUMNS)]
ARGUMENTS = (("v", kinds.form(["float64"])), ("i", INDEX), ("j", INDEX))
REFUSED = "refused"

# Of `math`, only functions that never raise here and have their ufunc's values.
DEFINITIONS = """
import collections, collections.abc, dataclasses, enum, functools, inspect, math, numbers, operator, types
import numpy as np

class Plain:
    "A plain object."
    shared = 4
    def __init__(self, g, f=math.tanh): self.g, self.f = g, f
    def scaled(self, x): return self.g * self.f(x)
    @property
    def twice(self): return 2 * self.g
    @staticmethod
    def static(x): return math.exp(-x)
    @classmethod
    def of_class(cls, x): return cls.shared * x

class Child(Plain):
    shared = 5
    def scaled(self, x): return super().scaled(x) + 1
    def __call__(self, x): return self.scaled(x)

class Slots:
    __slots__ = ("g", "unset")
    def __init__(self, g): self.g = g

class Box:
    def __init__(self, *items): self.items = items
    def __len__(self): return len(self.items)
    def __getitem__(self, at): return self.items[at]

class Amount:
    def __init__(self, g): self.g = g
    def __eq__(self, other): return isinstance(other, Amount) and self.g == other.g
    def __hash__(self): return 7
    def __bool__(self): return bool(self.g > 1)
    def __float__(self): return float(self.g)
    def __mul__(self, x): return self.g * x
    def __mod__(self, x): return self.g + x
    def __str__(self): return "amount"

class Lenient:
    def __getattr__(self, name):
        if name.startswith("_"): raise AttributeError(name)
        return len(name)

class Settings(dict):
    def __missing__(self, key): return 6

class Gain(float):
    g = 3

class Mode(enum.Enum):
    FAST, SLOW = 1, 2

class Level(enum.IntEnum):
    LOW, HIGH = 1, 2

@dataclasses.dataclass
class Record:
    g: float
    w: object = None

@dataclasses.dataclass(frozen=True, order=True)
class Frozen:
    g: float

Pair = collections.namedtuple("Pair", "g f")

def helper(x, g=2.0): return g * math.fabs(x) + number

@functools.wraps(helper)
def wrapper(x): return helper(x) + 1

def scaler(g): return lambda x: g * x

# Holds both objects, since the second of two temporaries may or may not get the address of the first.
def alike(key, x, y): return key(x) == key(y)
"""
# Each captured name, and its value. n() is a random number.
OBJECTS = {
    "number": "n()",
    "w": "np.array([n(), n(), n()])",
    "f": "pick([math.exp, math.tanh, math.floor, np.exp, abs, float, np.float64, helper, operator.neg])",
    "plain": "Plain(n())",
    "alias": "pick([plain, Plain(plain.g)])",
    "child": "Child(n(), f)",
    "slots": "Slots(n())",
    "box": "Box(n(), n(), n())",
    "empty": "pick([Box(), [], {}, (), None, ''])",
    "amount": "Amount(n())",
    "lenient": "Lenient()",
    "gain": "Gain(n())",
    "mode": "pick([*Mode, *Level])",
    "record": "Record(n(), w)",
    "frozen": "Frozen(n())",
    "pair": "Pair(n(), f)",
    "space": "types.SimpleNamespace(g=n(), f=f, plain=plain, w=w)",
    "module": "types.ModuleType('settings')",
    "config": "{'g': n(), 'f': f, 'plain': plain, 'w': w, 0: n(), 1: n(), 2: n()}",
    "mapping": "pick([Settings, collections.OrderedDict, collections.UserDict, types.MappingProxyType])(config)",
    "lookup": "{math.exp: 2, helper: 3, plain: 4, Plain: 5, float: 6, np.float64: 7, math: 8, Mode.FAST: 9, min: 10}",
    "members": "pick([dict.keys, list, tuple])(lookup)",
    "row": "pick([list, tuple, collections.deque])([n(), n(), n()])",
    "things": "pick([list, tuple])([plain, child, record])",
    "functions": "[f, helper, plain.scaled]",
    "cls": "pick([Plain, Child, Record, Frozen, Pair, Amount, float, int, np.float32, tuple, list])",
    "method": "pick([plain.scaled, child.scaled, Plain.static, Child.of_class, config.get])",
    "bound": "pick([functools.partial(helper, g=n()), functools.partial(max, n()), scaler(n()), wrapper])",
    "dtype": "np.dtype(pick('fdq'))",
    "text": "pick(['g', 'f', 'rbf'])",
}


def forms_of(text):
    return [form.strip() for form in re.split("[;\n]", text.strip())]


# o is the object at hand, p another, c a class, a the name of an attribute, and k a key.
CONSTANTS = forms_of("math; np; math.exp; np.exp; min; helper; wrapper; Plain; Child; float; np.float64; Mode.FAST")
CLASSES = forms_of("""
    Plain; Child; Record; Pair; Mode; cls; type; float; int; tuple; list; dict; np.ndarray; np.floating; np.dtype
    np.ufunc; types.FunctionType; types.BuiltinFunctionType; types.MethodType; types.ModuleType; functools.partial
    types.SimpleNamespace; numbers.Real; collections.abc.Callable; collections.abc.Sized; collections.abc.Mapping
    collections.abc.Iterable; collections.abc.Hashable; (list, tuple); int | float
""")
ATTRIBUTES = """g f w plain shared twice scaled static of_class items unset missing value name exp pi shape size ndim
dtype type kind real func args keywords _fields __name__ __qualname__ __module__ __doc__ __class__ __dict__ __len__
__call__ __iter__ __getitem__ __float__ __self__ __func__ __wrapped__ __defaults__ __mro__ __bases__""".split()
KEYS = forms_of("'g'; 'f'; 'plain'; 'w'; 'missing'; text; 0; 1; -1; f; cls; plain; alias; mode; math.exp; helper")
# From an object to an object.
STEPS = forms_of("""
    {o}.{a}; {o}.{a}; {o}.{a}; {o}.{a}; getattr({o}, '{a}', {p}); operator.attrgetter('{a}')({o}); vars({o})
    {o}[{k}]; {o}[{k}]; {o}.get({k}, {p}); {o}[1:]; type({o}); list({o}); tuple({o}); dict({o}); next(iter({o}))
    list({o}.values()); [*reversed({o})]; ({o} or {p}); ({o} + {o}); {o}(2); {o}._asdict(); {o}._replace(g=7)
    dataclasses.asdict({o}); dataclasses.replace({o}, g=7); dataclasses.fields({o}); functools.partial({o})
    ({o} if v > 1 else {p}); ({o}, {p})[j % 2]; {{'x': {o}}}['x']; str({o}); {o}.copy()
""")
# From an object to a number.
QUESTIONS = forms_of("""
    {o}; {o}; {o}(v); {o}(v); {o}[j]; {o}[j - 1]; {o}[j](v); {o}[j].g; {o}.scaled(v); {o}.f(v); {o} * v; {o} % 2
    float({o}); len({o}); sum({o}); max({o}); sum(map({o}, (v, 2))); sum(1 for _ in {o}); np.sum({o}); {o}.get(j, 1)
    bool({o}); not {o}; callable({o}); hasattr({o}, '{a}'); hasattr({o}, '{a}'); '{a}' in dir({o})
    vars({o}).get('g', 1); len(vars({o})); isinstance({o}, {c}); isinstance({o}, {c}); issubclass({o}, {c})
    isinstance({p}, {o}); type({o}) is {c}; type({o}) == {c}; type({o}) is type({p}); type({o}) in ({c}, {c})
    len(type({o}).__name__); {o} is {p}; {o} is not {p}; {o} is None; {o} == {p}; {o} != {p}; {o} < {p}
    alike(id, {o}, {p}); alike(hash, {o}, {p}); operator.is_({o}, {p}); {o} in known; {o} in things; {k} in {o}
    {o} in ({p}, math.exp); lookup.get({o}, 1); {{{p}: 2}}.get({o}, 1); len({{{o}, {p}}}); functions.index({o})
    len(repr({o})); len(format({o})); dataclasses.is_dataclass({o}); inspect.isfunction({o}); inspect.isclass({o})
    inspect.ismodule({o}); len(inspect.signature({o}).parameters); np.isscalar({o}); np.ndim({o}); np.iterable({o})
""")
# Statements that give x a number.
STATEMENTS = [
    "try:\n    x = {q}\nexcept (AttributeError, TypeError, LookupError):\n    x = 9",
    "match {o}:\n    case Child(): x = 2\n    case Plain(g=x) | Record(x) | {{'g': x}}: pass\n    case _: x = 3",
    "match {o}:\n    case [_, _, _]: x = 2\n    case float() | Mode.FAST: x = 4\n    case _: x = 3",
    "x = 2 if {q} else 3",
    "x = {q} if v > 1 else 1",
    *["x = {q}"] * 10,
]
MUTATIONS = forms_of("""
    plain.g = n(); child.f = math.exp; slots.g = n(); slots.unset = n(); amount.g = n(); record.g = n(); space.g = n()
    module.g = n(); module.missing = n(); plain.missing = n(); vars(plain).pop('f', 0); Plain.shared = n(); w[1] = n()
    config['g'] = n(); config['missing'] = n(); config.pop('w', 0); config[1] = n(); lookup[f] = n(); box.items = (n(),)
    functions[0] = math.tanh; functions.append(abs); helper.__defaults__ = (n(),); helper.g = n(); alias = plain
""") + [f"{name} = {value}" for name, value in OBJECTS.items()]
# The ways in which an op may hold `held`. Any other name is a global.
HOLDERS = [
    "def op(v, i, j):\n    held = {name}\n{body}",
    "def op(v, i, j, held={name}):\n{body}",
    "def make(held):\n  def op(v, i, j):\n{body}\n  return op\nop = make({name})",
    "def inner(held, v, i, j):\n{body}\nop = functools.partial(inner, {name})",
    "class Op:\n  def __call__(self, v, i, j):\n    held = self.held\n{body}\nop = Op()\nop.held = {name}",
]

SCOPE = {"__name__": __name__}
exec(DEFINITIONS, SCOPE)
SETUP = compile(
    "\n".join(f"{name} = {value}" for name, value in OBJECTS.items())
    + "\nmodule.g, module.f, Plain.shared, helper.__defaults__ = n(), f, 4, (2.0,)\nvars(helper).clear()"
    + "\nknown = frozenset(lookup)",  # Never walked, since its order differs from run to run.
    "<setup>",
    "exec",
)


class Writer:
    """Writes one op. It tries each piece in Python, and keeps few of those that raise."""

    def __init__(self, rng):
        self.rng, self.held = rng, rng.choice(list(OBJECTS))
        self.names = {"v": VALUES[1], "i": 1, "j": 1, "held": SCOPE[self.held]}

    def root(self):
        chance = self.rng.random()
        return "held" if chance < 0.2 else self.rng.choice(CONSTANTS if chance < 0.35 else list(OBJECTS))

    def value(self, text):
        return eval(text, SCOPE | self.names)

    def filled(self, forms, o):
        rng, value = self.rng, self.value(o)
        present = [name for name in rng.sample(ATTRIBUTES, 12) if hasattr(value, name)]
        a = rng.choice(present if present and rng.random() < 0.6 else ATTRIBUTES)
        p = o if rng.random() < 0.15 else self.root()
        return rng.choice(forms).format(o=o, p=p, a=a, c=rng.choice(CLASSES), k=rng.choice(KEYS))

    def attempt(self, forms, o, accepts, daring=0.0):
        while True:
            text = self.filled(forms, o)
            try:
                if accepts(self.value(text)):
                    return text
            except Exception:
                if self.rng.random() < daring:
                    return text

    def thing(self):
        text = self.root()
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            text = self.attempt(STEPS, text, lambda value: value is not type(np.real))  # Calling that crashes NumPy.
        return text

    def source(self):
        lines = ["total = v"]
        for _ in range(self.rng.choice([1, 1, 2])):
            form, o = self.rng.choice(STATEMENTS), self.thing()
            q = self.attempt(QUESTIONS, o, is_number, 0.5 if form.startswith("try") else 0.02)
            lines += [*form.format(o=o, q=f"({q})").splitlines(), "total = 3 * total + v * x"]
        body = "\n".join(f"    {line}" for line in [*lines, "return total"])
        return self.rng.choice(HOLDERS).format(name=self.held, body=body)


def is_number(x):
    return isinstance(x, numbers.Real | np.bool) and abs(float(x)) < 1e9


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception as error:
        return error


def interpreted(op):
    """The outcome on each element, or REFUSED. An op with no graph is left to Numba, which `compiled` tries."""
    traced = outcome(trace, op, "opkernel", ARGUMENTS)
    if isinstance(traced, str | Exception):
        return REFUSED if isinstance(traced, str) else [traced] * len(ELEMENTS)
    return [outcome(lambda v=v, i=i, j=j: evaluate(traced.op, v0=v, i=i, j=j)[0]) for v, i, j in ELEMENTS]


def whole(function, op):
    """The outcome of gkmm or gkmm_ref on all elements together."""
    result = outcome(function, "N", "N", VALUES[:, None], np.ones((1, COLUMNS)), opkernel=op)
    if isinstance(result, TypeError) and "cannot be vectorised" in str(result) and function is not hmlp.gkmm_ref:
        return REFUSED
    return result if isinstance(result, Exception) else list(result.flat)


def same(got, want):
    if isinstance(got, Exception) or isinstance(want, Exception):
        return isinstance(got, Exception) and isinstance(want, Exception) and isinstance(got, type(want))
    return bool(abs(got - want) <= 1e-6 * abs(want))  # A captured float32 may meet `math`.


def agrees(got, want):
    if isinstance(got, Exception):  # It may come from any element.
        return any(same(got, each) for each in want)
    return got is REFUSED or all(map(same, got, want))


def run(seed, tally, compiled=False):
    """A report if this seed's op does not do what it does in Python, else None."""
    rng = random.Random(seed)
    SCOPE.update(pick=rng.choice, n=lambda: rng.choice([0, 1, 2, 3, 0.5, 2.5, -1.5, np.float64(4), np.float32(0.25)]))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        exec(SETUP, SCOPE)
        source = Writer(rng).source()
        exec(source, SCOPE)
        op, history = SCOPE["op"], [f"seed {seed}:", source]
        used = set(re.findall(r"\w+", source))
        relevant = [text for text in MUTATIONS if used & set(re.findall(r"\w+", text.partition("=")[0]))]
        for change in [
            "",
            *(rng.choice(rng.choice([relevant or MUTATIONS] * 3 + [MUTATIONS])) for _ in range(CHANGES)),
        ]:
            exec(change, SCOPE)
            history.append(change)
            want = [outcome(op, *element) for element in ELEMENTS]
            if not all(isinstance(x, Exception) or is_number(x) for x in want):
                break
            found = {"the graph": interpreted(op)}
            if compiled:
                found |= {"gkmm_ref": whole(hmlp.gkmm_ref, op), "gkmm": whole(hmlp.gkmm, op)}
            count(tally, want, [*found.values()][-1], compiled)
            for name, got in found.items():
                if not agrees(got, want):
                    tally["failures"] += 1
                    shown = {name: SCOPE[name] for name in OBJECTS if name in used}
                    return "\n".join([*filter(None, history), f"with {shown}", f"{name}: {got}", f"Python: {want}"])
    return None


def count(tally, want, got, compiled):
    raises = any(isinstance(x, Exception) for x in want)
    tally["cases"] += 1
    tally["refused" if got is REFUSED else "raised on both sides" if raises else "gave values on both sides"] += 1
    tally["also run by gkmm and gkmm_ref"] += compiled


def mostly_values(tally):
    """A fuzzer whose ops mostly raise, or are mostly refused, shows nothing."""
    return tally["gave values on both sides"] > tally["cases"] / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=3000, help="how many cases to run")
    parser.add_argument("--compile-every", type=int, default=100, help="one seed in this many is compiled; 0 for none")
    arguments, tally = parser.parse_args(), collections.Counter(cases=0, failures=0)
    for seed in itertools.count(arguments.first):
        if tally["cases"] >= arguments.cases:
            break
        if report := run(seed, tally, bool(arguments.compile_every) and seed % arguments.compile_every == 0):
            print(report, end="\n\n", flush=True)
    print(", ".join(f"{count} {name}" for name, count in tally.items()))
    return bool(tally["failures"]) or not mostly_values(tally)


if __name__ == "__main__":
    sys.exit(main())
