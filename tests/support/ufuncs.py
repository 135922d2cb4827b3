"""Every ufunc that a graph may hold: its loops, inputs to try, and whether a result agrees with NumPy's."""

import numpy as np
import scipy.special

from hmlp.jit.ir import BOOL
from hmlp.ops.graph import UFUNCS, Algebra, Fold, Graph, Node, Op
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Store
from tests.support.lowered import edge_values, graph_of

DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()]
REAL = [dtype for dtype in DTYPES if dtype.kind != "c"]
ON_BOOLS = "less less_equal equal not_equal invert bitwise_and bitwise_or bitwise_xor".split()
SPECIAL = {"erf", "erfc", "gamma", "gammaln"}
ROUNDED = SPECIAL | {
    *"power cbrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh".split(),
    *(name for name in UFUNCS if name.startswith("arc")),
}


def ufunc(name):
    return getattr(scipy.special if name in SPECIAL else np, name)


def loops(dtype):
    """(name, argument count, result dtype) of each ufunc that a graph may apply to this dtype."""
    names = ON_BOOLS if dtype == BOOL else sorted(UFUNCS - SPECIAL if dtype.kind == "c" else UFUNCS)
    return [
        (name, ufunc(name).nin, np.dtype(types[-1]))
        for name in names
        for types in dict.fromkeys(ufunc(name).types)
        if types.startswith(dtype.char * ufunc(name).nin + "->")
    ]


def pairs(dtype):
    edge = edge_values(dtype)
    x, y = np.repeat(edge, len(edge)), np.tile(edge, len(edge))
    if dtype.kind in "bc":
        return x, y
    noise = np.frombuffer(np.random.default_rng(0).bytes(4000 * dtype.itemsize), dtype).reshape(2, -1)
    noise = np.where(np.isnan(noise), 1, noise)  # NumPy itself is inconsistent on signalling NaNs.
    return np.concatenate([x, noise[0], noise[0]]), np.concatenate([y, noise[1], np.resize(edge, 2000)])


def identical(got, want):
    if got.dtype.kind == "c":
        return identical(got.real, want.real) & identical(got.imag, want.imag)
    if got.dtype.kind != "f":
        return got == want
    return ((got == want) & (np.signbit(got) == np.signbit(want))) | (np.isnan(got) & np.isnan(want))


def agrees(name, got, args):
    dtype = args[0].dtype
    if name == "power" and dtype.kind == "i":
        return (args[1] < 0) | (got == args[0] ** np.maximum(args[1], 0))
    if name == "multiply" and dtype.kind == "c":  # Arrays fuse the products; scalars do not.
        return identical(got, np.array([x * y for x, y in zip(*args, strict=True)]))
    want = ufunc(name)(*args)
    if (name, dtype) in [("hypot", "f4"), ("sqrt", "c8")]:  # On Windows these overflow too early.
        want = ufunc(name)(*(x.astype(np.result_type(x, "f8")) for x in args)).astype(dtype)
    if name in ("minimum", "maximum", "fmin", "fmax"):  # Which of two zeros wins depends on the CPU.
        return identical(got, want) | (got == want)
    if dtype.kind in "biu" or not (name in ROUNDED or (dtype.kind == "c" and name in "sqrt absolute sign")):
        return identical(got, want)
    # tests/microkernels/test_elementary.py holds the accuracy; here both sides have their errors.
    info = np.finfo(dtype)
    tolerance = info.eps * (1000 if name in SPECIAL else 8)
    scale = abs(want)
    if dtype.kind == "c" and name == "power":
        scale = scale * (1 + abs(args[1] * np.log(args[0])))
    elif name == "logaddexp" or (dtype.kind == "c" and name in ("log1p", "expm1")):
        scale = scale + 1
    limit = tolerance * np.nan_to_num(scale, posinf=info.max) + info.tiny
    parts = [identical(x, y) | (abs(x - y) <= limit) for x, y in ((got.real, want.real), (got.imag, want.imag))]
    good = parts[0] & parts[1]
    if name == "gammaln" or (name == "power" and dtype == "c8"):
        # At the ends of the range the oracle overflows on its way to these results.
        for part in (abs(part) for x in args for part in (x.real, x.imag)):
            good |= (part == info.max) | ((part > 0) & (part < info.tiny))
    return good


def every_ufunc(x, y, empty):
    """The problem whose batch member q gets every ufunc of x[q] and y[q]."""
    dtype = np.dtype(x.dtype)
    graph = graph_of(dtype, loops(dtype))
    nodes = [node._replace(attr=f"v{node.attr[1]}") if node.op == "input" else node for node in graph.nodes]
    step = Op(Graph([Node("input", dtype, (), "a"), Node("input", dtype, (), "b")], [0, 1]))
    algebra = Algebra(Fold(step, (dtype.type(0),) * 2), Op(Graph(nodes, graph.results)), None, graph.dtypes, True)
    outs = tuple(empty((len(x), 1, 1), out) for out in graph.dtypes)
    return Problem(algebra, Operand((x[:, None, None],)), Operand((y[:, None, None],)), Store(outs))
