"""Runs a graph on arrays through the code generator alone, without the engine."""

import ctypes

import numpy as np

from hmlp.jit import compiler
from hmlp.jit.cpu import ISAS, host
from hmlp.jit.ir import I64, POINTER, Function
from hmlp.microkernels.captured import encode
from hmlp.microkernels.lanes import plane_dtypes
from hmlp.microkernels.lower import Scope
from hmlp.ops.graph import Graph, Node, Op

# The host, and on x86 its oldest relative, which has no fused multiply-add and no rounding instruction.
TARGETS = {"host": host().target}
if host().target.triple.startswith("x86_64"):
    TARGETS["sse2"] = host().target._replace(cpu=ISAS["sse2"].target.cpu, features="")


def graph_of(dtype, ops):
    """One result for each (name, argument count, result dtype), of the inputs x0, x1 and x2."""
    nodes = [Node("input", np.dtype(dtype), (), f"x{n}") for n in range(max(op[1] for op in ops))]
    first = len(nodes)
    nodes += [Node(name, np.dtype(result), tuple(range(count))) for name, count, result in ops]
    return Graph(nodes, range(first, len(nodes)))


def function_of(graph, lanes, uniform=()):
    """f(values, fault, table, count). The table holds the address of each input and result plane.

    The input i is the element's position. Inputs named in `uniform` take each vector's first element.
    """
    code = Function("each", [POINTER, POINTER, POINTER, I64])
    values, fault, table, count = code.arguments
    with code.loop(0, count, lanes) as start:
        addresses = ((table + 8 * n).load(POINTER) for n in range(1000))
        index = start + code.vector(range(lanes), I64)
        inputs = {
            name: tuple(
                (next(addresses) + start * part.itemsize).load(part, 1 if name in uniform else lanes)
                for part in plane_dtypes(dtype)
            )
            for name, dtype in graph.inputs.items()
            if name != "i"
        }
        scope = Scope(code, graph, values, fault, index < count).given({"i": (index,)}, consecutive="i")
        for planes, dtype in zip(scope.given(inputs).results, graph.dtypes, strict=True):
            assert tuple(plane.dtype for plane in planes) == plane_dtypes(dtype)
            for plane in planes:
                (next(addresses) + start * plane.dtype.itemsize).store(plane.broadcast(lanes))
    return code


class Lowered:
    def __init__(self, graph, lanes=8, target=TARGETS["host"], uniform=()):
        self.graph, self.lanes = graph, lanes
        self.compiled = compiler.Compiled(function_of(graph, lanes, uniform), target)
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(self.compiled.address)
        self.fault = np.zeros(1, np.int64)

    def __call__(self, *arrays, values=(), count=None):
        count = len(arrays[0]) if count is None else count
        padding = -count % self.lanes
        parts = [part for x in arrays for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        planes = [np.pad(part, (0, padding)) for part in parts]
        outputs = [[np.empty(count + padding, part) for part in plane_dtypes(d)] for d in self.graph.dtypes]
        table = np.array([x.ctypes.data for x in planes + sum(outputs, [])], np.uint64)
        self.fault[0] = 0
        self.call(encode(Op(self.graph, values)), self.fault.ctypes.data, table.ctypes.data, count)
        pairs = zip(outputs, self.graph.dtypes, strict=True)
        return [np.stack(output, axis=1).view(dtype)[:count, 0] for output, dtype in pairs]


def edge_values(dtype):
    """The values at which arithmetic in this dtype changes its behaviour."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 8, 100, info.bits - 1, info.bits, info.bits + 1, info.max // 2 + 1, info.max]
        sizes += [2**24 + 1, 2**53 + 1, 2**62 + 2**38 + 1, info.max - 1, info.min]
        return np.array(sorted({x for n in sizes for x in (n, -n) if info.min <= x <= info.max}), dtype)
    info = np.finfo(dtype)
    sizes = [0, 1, 2, 0.3, info.max, info.smallest_subnormal, np.inf]
    if dtype.kind == "f":
        sizes += [
            0.5,
            1.5,
            2.5,
            3,
            7,
            100,
            255.5,
            2**31,
            2**63,
            1e30,
            info.tiny,
            info.eps,
            0.5 - info.eps / 4,
        ]
        sizes += [1 / info.eps + offset for offset in (-0.5, 0, 1)]
    parts = np.array([*sizes, np.nan, *(-float(x) for x in sizes)], info.dtype)
    if dtype.kind == "f":
        return parts
    return np.stack(np.meshgrid(parts, parts), axis=-1).view(dtype).ravel()
