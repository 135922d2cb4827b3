"""Joins graphs: above all `op2` and `op1`, into the one step that the micro-kernel repeats."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hmlp.ops.builder import TRUE, Builder
from hmlp.ops.graph import Fold, Graph, Op, operand_name
from hmlp.ops.kinds import INT64
from hmlp.ops.limits import CACHED_TRACES


def _with_values(graph: Graph, slots: list[int], *ops: Op) -> Op:
    """The op of a graph that `Builder.finish` made from these, whose values it numbered in a row."""
    values = [value for op in ops for value in op.values]
    return Op(graph, tuple([values[slot] for slot in slots]), tuple([error for op in ops for error in op.errors]))


def compose(fold: Fold, op2: Op) -> Fold:
    """The fold, whose step takes c0.. and x0.., with a step that takes v0.. and op2's inputs instead."""
    op1 = fold.step
    step = _with_values(*_compose(op1.graph, op2.graph, len(op2.values), fold.known == "add", "v"), op2, op1)
    return fold._replace(step=step, combine=op1.graph, term=op2.graph)


@functools.lru_cache(CACHED_TRACES)
def _compose(op1: Graph, op2: Graph, shift: int, fuse: bool, state: str) -> tuple[Graph, list[int]]:
    """`state` is the new prefix of op1's inputs c0.."""
    b = Builder()
    terms, faults = b.inline(op2, {}, 0)
    inputs = {
        name: terms[int(name[1:])] if name[0] == "x" else b.emit("input", dtype, (), f"{state}{name[1:]}")
        for name, dtype in op1.inputs.items()
        if name[0] in "cx"
    }
    results, more_faults = b.inline(op1, inputs, shift)
    if fuse and len(results) == len(terms):
        results = [fused(b, total, term) for total, term in zip(results, terms, strict=True)]
    return b.finish(results, faults + more_faults)


def fused(b: Builder, total: int, term: int) -> int:
    """`total`, with a fused multiply-add if it adds a `term` that is a float product."""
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
    return _with_values(*_with_inputs(op.graph, tuple([dtypes[name] for name in op.graph.inputs])), op)


@functools.lru_cache(CACHED_TRACES)
def _with_inputs(graph: Graph, dtypes: tuple[np.dtype, ...]) -> tuple[Graph, list[int]]:
    b = Builder()
    inputs = {
        name: b.cast(b.emit("input", source, (), name), dtype)
        for (name, dtype), source in zip(graph.inputs.items(), dtypes, strict=True)
    }
    return b.finish(*b.inline(graph, inputs, 0))


def followed(first: Op, second: Op) -> Op:
    """The op that gives the results of `first` to `second` as v0.."""
    return _with_values(*_followed(first.graph, second.graph, len(first.values)), first, second)


@functools.lru_cache(CACHED_TRACES)
def _followed(first: Graph, second: Graph, shift: int) -> tuple[Graph, list[int]]:
    b = Builder()
    members, faults = b.inline(first, {}, 0)
    results, more_faults = b.inline(second, {f"v{n}": member for n, member in enumerate(members)}, shift)
    return b.finish(results, faults + more_faults)


def reducing(finish: Op, reduce: Fold) -> Op:
    """The step of a fold over j that takes the inputs of `finish` in place of its results."""
    graph, slots = _compose(reduce.step.graph, finish.graph, len(finish.values), reduce.known == "add", "c")
    return _with_values(graph, slots, finish, reduce.step)


@functools.cache
def sum_of_products(dtype: np.dtype) -> Fold:
    """The fold of a `Weigh` that adds up value * weight."""
    b = Builder()
    total, value, weight = (b.emit("input", dtype, (), name) for name in ("c0", "x0", "b"))
    step, merge = (b.finish([x], ())[0] for x in (b.math("fma", value, weight, total), b.math("add", total, value)))
    return Fold(Op(step), (dtype.type(0),), "add", (dtype.type(0),), Op(merge))


def unrolled(fold: Fold, weights: Sequence[Any], length: int) -> Fold:
    """The fold of a `Weigh` with that many columns, as a fold over j alone. It has each column's state in turn."""
    assert fold.identity is not None and fold.merge is not None
    shift, dtypes = len(fold.step.values), tuple([each.dtype for each in weights])
    steps, merges = _unrolled(fold.step.graph, fold.merge.graph, shift, dtypes, length)
    step = _with_values(*steps, fold.step._replace(values=(*fold.step.values, *weights)))
    return Fold(step, fold.identity * length, fold.known, fold.identity * length, _with_values(*merges, fold.merge))


@functools.lru_cache(CACHED_TRACES)
def _unrolled(
    step: Graph, merge: Graph, shift: int, weights: tuple[np.dtype, ...], length: int
) -> list[tuple[Graph, list[int]]]:
    assert not step.faults
    b, steps, merges = Builder(), list[int](), list[int]()
    j = b.emit("input", INT64, (), "j")
    for p in range(length):
        first, at = p * len(step.dtypes), b.const(p, INT64)
        state, other = (
            {f"{name}{n}": b.emit("input", dtype, (), f"{name}{first + n}") for n, dtype in enumerate(step.dtypes)}
            for name in "cx"
        )
        loads = {operand_name("b", n): b.emit("load", x, (TRUE, j, at), shift + n) for n, x in enumerate(weights)}
        steps += b.inline(step, state | loads | {"p": at}, 0)[0]
        merges += b.inline(merge, state | other, 0)[0]
    return [b.finish(steps, ()), b.finish(merges, ())]
