"""The code generator against NumPy, node by node."""

import ctypes
import itertools
import mmap
import re

import numpy as np
import pytest

from hmlp.jit import compiler
from hmlp.jit.cpu import ISAS
from hmlp.jit.ir import BOOL, F32, I32, I64, POINTER, Function
from hmlp.microkernels.lower import Scope, cost
from hmlp.ops.graph import UFUNCS, Graph, Native, Node
from tests.support.lowered import TARGETS, Lowered, edge_values, function_of, graph_of
from tests.support.ufuncs import (
    DTYPES,
    agrees,
    identical,
    loops,
    pairs,
    ufunc,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("lanes", "target", "uniform"), [(1, "host", ()), (4, [*TARGETS][-1], ()), (8, "host", ("x1",))]
)
def test_every_ufunc(dtype, lanes, target, uniform):
    x, y = pairs(dtype)
    if uniform:
        y = np.repeat(y[::lanes], lanes)[: len(x)]
    results = Lowered(graph_of(dtype, loops(dtype)), lanes, TARGETS[target], uniform)(x, y)
    wrong = {}
    for (name, count, _), got in zip(loops(dtype), results, strict=True):
        args = (x, y)[:count]
        if len(bad := np.flatnonzero(~agrees(name, got, args))):
            wrong[name] = len(bad), [arg[bad[0]] for arg in args], got[bad[0]]
    assert not wrong


def test_every_ufunc_has_a_loop_under_test():
    assert {name for dtype in DTYPES for name, _, _ in loops(dtype)} == UFUNCS


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_all_pairs_of_bytes(dtype):
    x, y = np.indices((256, 256)).reshape(2, -1).astype(dtype)
    names = "floor_divide remainder fmod left_shift right_shift multiply minimum".split()
    results = Lowered(graph_of(dtype, [(name, 2, dtype) for name in names]), 64)(x, y)
    for name, got in zip(names, results, strict=True):
        np.testing.assert_array_equal(got, ufunc(name)(x, y), name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", TARGETS)
def test_float_division_is_exact_beside_whole_and_half_quotients(dtype, target):
    rng = np.random.default_rng(0)
    y = (rng.uniform(-2, 2, 30000) * rng.choice([1, np.finfo(dtype).tiny / 99, 1e30], 30000)).astype(dtype)
    x = y * (np.floor(2 ** rng.uniform(0, 28, len(y))) / 2).astype(dtype)
    x = np.nextafter(x, x * rng.integers(0, 3, len(y)).astype(dtype))
    names = ["fmod", "remainder", "floor_divide"]
    results = Lowered(graph_of(dtype, [(name, 2, dtype) for name in names]), 4, TARGETS[target])(x, y)
    for name, got in zip(names, results, strict=True):
        assert identical(got, ufunc(name)(x, y)).all(), name


@pytest.mark.parametrize("dtype", DTYPES[1:9], ids=str)
def test_division_by_constants(dtype):
    x, divisors = pairs(dtype)[0], [0, 1, 2, 7, -1, -3]
    nodes = [Node("input", dtype, (), "x0"), *(Node("const", dtype, (), n) for n in divisors)]
    nodes += [Node(name, dtype, (0, 1 + n)) for n in range(6) for name in ("floor_divide", "remainder")]
    want = [part for y in np.array(divisors).astype(dtype) for part in np.divmod(x, y)]
    np.testing.assert_array_equal(Lowered(Graph(nodes, range(7, 19)), 4)(x), want)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    x = pairs(dtype)[0]
    results = Lowered(graph_of(dtype, [("cast", 1, target) for target in DTYPES]), 4)(x)
    for got in results:
        fits = np.ones(len(x), bool)
        if dtype.kind in "fc" and got.dtype.kind in "iu":
            info = np.iinfo(got.dtype)
            fits = np.array([info.min - 1 < value < info.max + 1 for value in x.real.tolist()])
        assert identical(got, x.astype(got.dtype))[fits].all(), got.dtype


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_parameters_and_constants(dtype):
    value = edge_values(dtype)[-1]
    nodes = [Node("param", dtype, (), 1), Node("const", dtype, (), 1)]
    parameter, one = Lowered(Graph(nodes, [0, 1]))(values=(np.zeros((2, 2)), value), count=3)
    np.testing.assert_array_equal(parameter, [value] * 3)
    np.testing.assert_array_equal(one, [1] * 3)


def test_complex_fma():
    x, y, z = np.random.default_rng(0).integers(-99, 99, (3, 50, 2)) @ [1, 1j]
    np.testing.assert_array_equal(Lowered(graph_of("c16", [("fma", 3, "c16")]))(x, y, z)[0], x * y + z)


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
@pytest.mark.parametrize("dtype", ["i1", "i8", "u8", "f4", "f8", "c8"])
def test_machine_code_names_no_outside_symbol(isa, dtype):
    ops = loops(np.dtype(dtype)) + [("cast", 1, target) for target in DTYPES]
    assembly = compiler.assembly(function_of(graph_of(dtype, ops), 2), isa.target)
    # Each library call goes through a register, which is loaded with a number.
    assert not re.findall(r"^\s+(?:bl|callq?)\s+[\w$]+|[$:](?:abs_g\w+:)?[a-z_]\w+(?:, %|$)", assembly, re.M)


@pytest.mark.parametrize(
    ("dtype", "name", "wanted", "instructions"),
    [("f4", "smaller", "vminps", 1), ("f4", "minimum", "vminps", 3), ("i1", "minimum", "vpminsb", 1)]
    + [("u2", "maximum", "vpmaxuw", 1), ("u1", "bitwise_count", "vpshufb", 6), ("f4", "exp", "vfmadd", 16)],
)
def test_short_instruction_sequences(dtype, name, wanted, instructions):
    if name == "smaller":
        graph = Graph([*graph_of(dtype, [("less", 2, BOOL)]).nodes, Node("select", F32, (2, 0, 1))], [3])
    else:
        graph = graph_of(dtype, [(name, ufunc(name).nin, dtype)])
    assembly = compiler.assembly(function_of(graph, 32 // np.dtype(dtype).itemsize), ISAS["avx2"].target)
    work = re.findall(r"^\s+(v(?!mov|p?broadcast|zero|xorp)\w+)", assembly, re.M)
    assert len(work) <= instructions and any(wanted in word for word in work), work


def fenced(array, at_end):
    """A copy that touches an inaccessible page."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for offset in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    start = 2 * page - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "c16"])
@pytest.mark.parametrize("index", ["consecutive", "shifted", "reversed", "data", "uniform"])
def test_loads_touch_only_guarded_live_elements(dtype, index):
    dtype = np.dtype(dtype)
    nodes = [Node("input", I64, (), "i"), Node("input", I64, (), "x0")]
    nodes += [Node("param", I64, (), 1), Node("const", I64, (), 0), Node("const", I64, (), 3)]
    nodes += [Node("subtract", I64, (0, 4)), Node("subtract", I64, (2, 0))]
    at = {"consecutive": 0, "shifted": 5, "reversed": 6}.get(index, 1)
    nodes += [
        Node("less", BOOL, (at, 2)),
        Node("less_equal", BOOL, (3, at)),
        Node("bitwise_and", BOOL, (7, 8)),
    ]
    nodes += [
        Node("load", dtype, (9, 3, at), 0),
        Node("const", dtype, (), 0),
        Node("select", dtype, (9, 10, 11)),
    ]
    run = Lowered(Graph(nodes, [12]), uniform=["x0"] if index == "uniform" else ())
    rng = np.random.default_rng(0)
    for size, step, at_end in itertools.product([0, 1, 8, 21, 32], [1, 2, -1], [False, True]):
        array = fenced(rng.integers(0, 3, (1, size * abs(step))).astype(dtype), at_end)[:, ::step]
        for count, limit in ((40, size), (size - 3, size)):
            i, data = np.arange(max(count, 0)), rng.choice([-(2**50), -1, 0, size // 2, size - 1, size], 40)
            where = {"consecutive": i, "shifted": i - 3, "reversed": limit - i, "data": data[i]}
            want = [array[0, n] if 0 <= n < size else 0 for n in where.get(index, data[i // 8 * 8])]
            np.testing.assert_array_equal(run(data[i], values=(array, np.int64(limit)))[0], want)
        if index == "consecutive":  # Only the lanes' being dead protects the page.
            got = run(np.arange(size), values=(array, np.int64(99)))[0]
            np.testing.assert_array_equal(got, array[0])


def test_the_first_fault_of_a_live_lane_is_recorded():
    nodes = [Node("input", I64, (), "i"), Node("param", I64, (), 0), Node("param", I64, (), 1)]
    run = Lowered(Graph([*nodes, Node("equal", BOOL, (0, 1)), Node("equal", BOOL, (0, 2))], [0], [3, 4]))
    for first, second, want in [(-1, -1, 0), (10, 15, 0), (9, -1, 1), (-1, 0, 2), (2, 2, 1), (9, 2, 2)]:
        run(values=(np.int64(first), np.int64(second)), count=10)
        assert run.fault[0] == want


def test_a_fault_without_inputs_waits_for_an_element():
    graph = Graph([Node("param", BOOL, (), 0)], [0], [0])
    for elements in (0, 1):
        code = Function("f", [POINTER, POINTER])
        scope = Scope(code, graph, *code.arguments, None)
        with code.loop(0, elements):
            scope.given({})
        compiled, fault = compiler.Compiled(code, TARGETS["host"]), np.zeros(1, np.int64)
        ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(compiled.address)(b"\1", fault.ctypes.data)
        assert fault[0] == elements


def test_a_scalar_function_runs_on_live_lanes_only():
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)
    def function(context, arguments, results):
        def cell(address, dtype):
            return np.frombuffer((ctypes.c_char * 16).from_address(address), dtype)

        seen.append(i := int(cell(arguments, I64)[0]))
        cell(results, BOOL)[0], cell(results + 16, "c8")[0] = i % 2, cell(arguments + 16, "c8")[0] * context
        return i

    c8 = np.dtype("c8")
    nodes = [
        Node("input", I64, (), "i"),
        Node("input", c8, (), "x0"),
        Node("call", I32, (0, 1), (0, (BOOL, c8))),
    ]
    graph = Graph([*nodes, Node("member", BOOL, (2,), 0), Node("member", c8, (2,), 1)], [2, 3, 4])
    native = Native(ctypes.cast(function, ctypes.c_void_p).value, 5, function, "")
    z = np.arange(11, dtype=c8) + 1j
    status, odd, product = Lowered(graph)(z, values=(native,))
    assert seen == status.tolist() == list(range(11))
    np.testing.assert_array_equal(odd, np.arange(11) % 2)
    np.testing.assert_array_equal(product, 5 * z)


def test_cost_ranks_ops():
    costs = [cost(graph_of("f8", [(name, 1, "f8")])) for name in ("negative", "sqrt", "exp", "gamma")]
    assert costs == sorted(set(costs))
