"""Evaluates a graph with NumPy, so that tracing is tested apart from any code generator."""

import ctypes
import itertools

import numpy as np
import scipy.special

from hmlp.ops import kinds
from hmlp.ops.algebra import _term, gkmm_algebra
from hmlp.ops.graph import UFUNCS
from hmlp.ops.trace import INDEX, arity
from hmlp.reference.meaning import meaning

_NATIVE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)


def _call(native, dtypes, args):
    arguments, results = np.zeros((len(args), 16), np.uint8), np.zeros((len(dtypes), 16), np.uint8)
    for cell, x in zip(arguments, args, strict=True):
        cell.view(x.dtype)[0] = x
    status = _NATIVE(native.address)(native.context, arguments.ctypes.data, results.ctypes.data)
    return np.int32(status), [cell.view(dtype)[0] for cell, dtype in zip(results, dtypes, strict=True)]


def evaluate(op, **inputs):
    """The op's results for one element, or the exception of its first fault."""
    nodes, members, free = op.graph.nodes, {}, []  # For each node, the indices that its value depends on.
    for at, (name, _, positions, _) in enumerate(nodes):
        found = {at} if name == "index" else set().union(*[free[position] for position in positions])
        free.append(found - {positions[0]} if name == "fold" else found)

    def advance(known, end):
        """Adds the value of each node before `end` whose indices all have one."""
        for at, (name, dtype, positions, attr) in enumerate(nodes[:end]):
            if at in known or not free[at] <= known.keys():
                continue
            if name == "fold":
                index, element, start = positions
                outside, value = {n: x for n, x in known.items() if index not in free[n]}, known[start]
                for turn in range(nodes[index].attr[1]):
                    value = getattr(np, attr)(value, advance(outside | {index: np.int64(turn)}, at)[element])
            else:
                value = _compute(op, at, [known[position] for position in positions], inputs, members)
            assert value.dtype == dtype, (name, value.dtype, dtype)
            known[at] = value
        return known

    known = advance({}, len(nodes))
    for fault, error in zip(op.graph.faults, op.errors, strict=True):
        if known[fault]:
            raise error()
    return tuple(known[result] for result in op.graph.results)


def _compute(op, at, args, inputs, members):
    name, dtype, positions, attr = op.graph.nodes[at]
    if name in UFUNCS:
        assert len({x.dtype for x in args}) == 1, name
        undefined = name == "power" and dtype.kind == "i" and args[1] < 0
        return dtype.type(0) if undefined else getattr(np if hasattr(np, name) else scipy.special, name)(*args)
    if name == "call":
        status, members[at] = _call(op.values[attr[0]], attr[1], args)
        return status
    if name == "load":
        assert not args[0] or all(x >= 0 for x in args[1:])
        return op.values[attr][tuple(args[1:])] if args[0] else dtype.type(0)
    return _other(op, name, dtype, attr, args, inputs, members.get(positions[0]) if args else None)


def _other(op, name, dtype, attr, args, inputs, members):
    return {
        "input": lambda: dtype.type(inputs[attr]),
        "const": lambda: dtype.type(attr),
        "param": lambda: op.values[attr],
        "cast": lambda: args[0].astype(dtype),
        "bitcast": lambda: args[0].view(dtype),
        "select": lambda: args[1] if args[0] else args[2],
        "fma": lambda: args[0] * args[1] + args[2],
        "complex": lambda: dtype.type(complex(*args)),
        "real": lambda: args[0].real,
        "imag": lambda: args[0].imag,
        "member": lambda: members[attr],
    }[name]()


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return [np.False_, np.True_]
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return [dtype.type(x) for x in sorted({low, -3, -1, 0, 2, 7, high}) if x >= low]
    if dtype.kind == "c":
        return [dtype.type(x) for x in (0, 2, 1 - 2j, -0.5 + 3j)]
    return [dtype.type(x) for x in (-np.inf, -2.5, -0.0, 0.75, 3, np.inf, np.nan)]


def outcome(function, *args, **options):
    try:
        result = function(*args, **options)
    except Exception as error:
        return next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
    return result if isinstance(result, tuple) else (result,)


def assert_same(found, expected, context):
    if isinstance(found, type) or isinstance(expected, type):
        assert found is expected, context
        return
    for x, y in zip(found, expected, strict=True):
        if x.dtype.kind in "fc":
            close = 4 * np.finfo(x.dtype).eps * abs(x) if np.isfinite(x) else 0
            y = x.dtype.type(y)
            assert x == y or abs(x - y) <= close or (x != x and y != y), (context, x, y)
        else:
            assert int(x) == y, (context, x, y)


def check_op2(op, a_dtype, b_dtype, *, typed=True, values=edges, indices=(0, 1, 5)):
    """op(a, b) or op(a, b, p), traced, does what it does in Python. `typed` if all paths give one type."""
    count, python = max(arity(op, "op2"), 2), meaning(op)
    forms = [kinds.form([kinds.of_dtype(dtype, "dtype")]) for dtype in (a_dtype, b_dtype)]
    term = outcome(lambda: (_term(op, (("a", forms[0]), ("b", forms[1]), ("p", INDEX))[:count], None),))
    with np.errstate(all="ignore"):
        for a, b, p in itertools.product(values(a_dtype), values(b_dtype), indices[: 1 if count == 2 else None]):
            expected, context = outcome(python, *(a, b, p)[:count]), (op, a, b, p)
            found = term if isinstance(term, type) else outcome(evaluate, term[0].op, a=a, b=b, p=p)
            assert_same(found, expected, (*context, found, expected))
            if typed and not isinstance(found, type):
                names = [kinds.OF_CLASS[type(kinds.number(x))] for x in expected]
                traced = [kind for kind, _ in term[0].form.types]
                assert [kinds.COMPUTED[k] for k in traced] == [kinds.COMPUTED[k] for k in names], context
                assert [k in kinds.WEAK for k in traced] == [k in kinds.WEAK for k in names], context


def finish(opkernel, dtype=np.float32, **options):
    return gkmm_algebra(dtype, dtype, opkernel=opkernel, **options).finish


def operations(op):
    return [node.op for node in op.graph.nodes if node.op not in ("input", "const", "param")]
