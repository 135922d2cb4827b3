"""Joins `op2` and `op1` into the one step that the micro-kernel repeats."""

from __future__ import annotations

import functools

import numpy as np

from hmlp.ops.builder import Builder
from hmlp.ops.graph import Graph, Op
from hmlp.ops.limits import CACHED_TRACES


def compose(op1: Op, op2: Op, fuse: bool) -> Op:
    """op1, which takes c0.. and x0.., as a function of v0.. and op2's inputs. `fuse` if it is an add."""
    graph, slots = _compose(op1.graph, op2.graph, len(op2.values), fuse)
    values = op2.values + op1.values
    return Op(graph, tuple([values[slot] for slot in slots]), op2.errors + op1.errors)


@functools.lru_cache(CACHED_TRACES)
def _compose(op1: Graph, op2: Graph, shift: int, fuse: bool) -> tuple[Graph, list[int]]:
    b = Builder()
    terms, faults = b.inline(op2, {}, 0)
    inputs = {
        name: terms[int(name[1:])] if name[0] == "x" else b.emit("input", dtype, (), f"v{name[1:]}")
        for name, dtype in op1.inputs.items()
    }
    results, more_faults = b.inline(op1, inputs, shift)
    if fuse:
        results = [_fused(b, total, term) for total, term in zip(results, terms, strict=True)]
    return b.finish(results, faults + more_faults)


def _fused(b: Builder, total: int, term: int) -> int:
    (outer, dtype, addends, _), (inner, _, factors, _) = b.nodes[total], b.nodes[term]
    if outer != "add" or inner != "multiply" or term not in addends or dtype.kind not in "fc":
        return total
    v = addends[addends[0] == term]
    if dtype.kind == "f":
        return b.math("fma", *factors, v)
    (xr, xi), (yr, yi), (vr, vi) = ((b.part("real", z), b.part("imag", z)) for z in (*factors, v))
    real = b.math("fma", b.math("negative", xi), yi, b.math("fma", xr, yr, vr))
    return b.complex(real, b.math("fma", xi, yr, b.math("fma", xr, yi, vi)))


def with_inputs(op: Op, dtypes: dict[str, np.dtype]) -> Op:
    """The op, taking inputs of these dtypes and first casting them to those that it was traced with."""
    graph, slots = _with_inputs(op.graph, tuple([dtypes[name] for name in op.graph.inputs]))
    return Op(graph, tuple([op.values[slot] for slot in slots]), op.errors)


@functools.lru_cache(CACHED_TRACES)
def _with_inputs(graph: Graph, dtypes: tuple[np.dtype, ...]) -> tuple[Graph, list[int]]:
    b = Builder()
    inputs = {
        name: b.cast(b.emit("input", source, (), name), dtype)
        for (name, dtype), source in zip(graph.inputs.items(), dtypes, strict=True)
    }
    return b.finish(*b.inline(graph, inputs, 0))
