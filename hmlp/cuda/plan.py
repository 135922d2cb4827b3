"""Decides which kernel runs a problem. Reads only the arrays' shapes, strides, dtypes and addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.cuda import lower
from hmlp.cuda.source import Access, Specialization
from hmlp.cuda.tiling import Limits, Tiling, Work, choose
from hmlp.gate.arrays import Array
from hmlp.microkernels.memory import computed_as
from hmlp.ops import rewrite
from hmlp.ops.compose import sum_of_products, weighted_sums
from hmlp.ops.graph import Algebra, Op
from hmlp.ops.masks import masked_fold
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Reduce, Store
from hmlp.problem.vector_sinks import Weigh

_WIDEST_LOAD = 16  # Bytes.
_SHALLOW = 4  # Up to this depth a loop would cost as much as its terms, so each depth gets its own kernel.
_SUMS = 8  # Right-hand sides in one launch. The registers for more would come out of the tile.
_FOR_EACH_OUTPUT = ("step", "step", "finish", "step_c")  # The interior and the edge each have the step.


class Launch(NamedTuple):
    kernel: Specialization
    tiling: Tiling
    work: Work
    ops: tuple[Op, ...]  # Those of `kernel.graphs`, with their values.
    arrays: tuple[Array, ...]  # a, b, out and start, each as (batch axes..., rows, columns).


def launches(problem: Problem, limits: Limits, address: Callable[[Array], int]) -> Iterator[Launch]:
    """Those that together solve the problem."""
    if type(problem.sink) not in _SINKS or problem.is_restricted:
        raise TypeError("this function does not run on a GPU; copy its arguments to the host with .get()")
    problem = problem._replace(a=_gathered(problem.a), b=_gathered(problem.b))
    for algebra, outs in _SINKS[type(problem.sink)](problem.algebra, problem.sink):
        yield from _launch(problem._replace(algebra=algebra), outs, limits, address)


def _weighted(algebra: Algebra, sink: Weigh) -> Iterator[tuple[Algebra, Sequence[Array]]]:
    """For the sum of value * weight."""
    (all_weights,), (out,) = sink.weights, sink.out
    is_masked = len(algebra.finish.graph.results) == 2
    assert is_masked or algebra.reduce is sum_of_products(all_weights.dtype)
    for first in range(0, out.shape[1], _SUMS):
        weights = all_weights[:, first : first + _SUMS]
        columns = [out[:, first + r, None] for r in range(weights.shape[1])]
        reduce = weighted_sums(weights)
        yield algebra._replace(reduce=masked_fold(reduce, 1) if is_masked else reduce), columns


# The template stores or reduces. For each sink that runs here: those algebras, and the arrays that they write.
_SINKS: dict[type, Callable[[Algebra, Any], Iterable[tuple[Algebra, Sequence[Array]]]]] = {
    Store: lambda algebra, sink: [(algebra, sink.out)],
    Reduce: lambda algebra, sink: [(algebra, [out[..., None] for out in sink.out])],
    Weigh: _weighted,
}


def _gathered(operand: Operand) -> Operand:
    arrays = tuple(array[..., picks, :] for array, picks in zip(operand.arrays, operand.picks, strict=False))
    return Operand(arrays or operand.arrays, operand.prepare)


def _launch(
    problem: Problem, outs: Sequence[Array], limits: Limits, address: Callable[[Array], int]
) -> Iterator[Launch]:
    ops, late_start = _ops(problem)
    work = _work(problem, ops)
    if outs[0].size == 0:
        return
    tiling = choose(work, limits)

    def access(arrays: Sequence[Array], most_down: int, most_across: int) -> Access:
        return _access(arrays, min(tiling.vector, most_down), min(tiling.vector, most_across), address)

    staged = (tiling.block_m, tiling.block_n, tiling.step) if tiling.stages else (1, 1, 1)
    group = min(tiling.tile_n, 2 if work.element_bytes[1] > 4 else 4)  # A thread's adjacent columns.
    kernel = Specialization(
        graphs=tuple((name, op.graph) for name, op in ops.items()),
        a=access(problem.a.arrays, staged[0], staged[2]),
        b=access(problem.b.arrays, staged[1], staged[2]),
        out=access(outs, 1, group),
        start=access(problem.start, 1, 1) if problem.start else None,
        axes=outs[0].ndim - 2,
        depth=work.k if work.k <= tiling.step <= _SHALLOW and tiling.split_k == 1 else 0,
        tiling=tiling._replace(split_k=min(tiling.split_k, 2), split_n=1),
        late_start=late_start,
    )
    arrays = (*problem.a.arrays, *problem.b.arrays, *outs, *(problem.start or ()))
    yield Launch(kernel, tiling, work, tuple(ops.values()), arrays)


def _ops(problem: Problem) -> tuple[dict[str, Op], bool]:
    """The ops by their names in the template, and whether the initial value must enter last."""
    fold, reduce = problem.algebra.fold, problem.algebra.reduce
    quick = rewrite.with_fmin(fold) if fold.step.graph.dtypes == (np.float32,) else None  # One instruction there.
    ops = {
        "prepare_a": problem.a.prepare or rewrite.identity("x", (computed_as(problem.a.arrays[0].dtype),)),
        "prepare_b": problem.b.prepare or rewrite.identity("x", (computed_as(problem.b.arrays[0].dtype),)),
        "init_v": rewrite.constants(fold.init),
        "step": quick or fold.step,
        "finish": rewrite.reindexed(problem.algebra.finish, {"batch": problem.first_batch}),
    }
    if fold.merge is not None and fold.identity is not None:
        ops |= {"identity_v": rewrite.constants(fold.identity), "merge_v": fold.merge}
    shortcut = problem.shortcut
    if shortcut is not None and ops["prepare_a"].graph.dtypes == ops["prepare_b"].graph.dtypes:
        # A float32 minimum that propagates NaN is one instruction here, so not every shortcut is shorter.
        if lower.cost(shortcut.step.graph) < lower.cost(ops["step"].graph):
            ops |= {"shortcut": shortcut.step, "hazard": shortcut.hazard}
    if reduce is not None:
        ops |= {"init_c": rewrite.constants(reduce.init), "step_c": reduce.step}
        if reduce.identity is not None and (merge := rewrite.total_of(reduce)):
            ops |= {"identity_c": rewrite.constants(reduce.identity), "merge_c": merge}
    for op in ops.values():
        for node in op.graph.nodes:
            if node.op == "call":
                raise TypeError(f"an op cannot run on a GPU unless it is traced: {op.values[node.attr[0]].reason}")
            lower.scalar_type(node.dtype)
    return ops, quick is not None


def _work(problem: Problem, ops: dict[str, Op]) -> Work:
    def size(name: str) -> int:
        """Room for the op's results, however they are padded."""
        dtypes = ops[name].graph.dtypes
        return len(dtypes) * max(dtype.itemsize for dtype in dtypes)

    *batch, m, k = problem.a.arrays[0].shape
    reduces = "step_c" in ops
    return Work(
        m=m,
        n=problem.b.arrays[0].shape[-2],
        k=k,
        batches=math.prod(batch),
        element_bytes=(size("prepare_a"), size("prepare_b")),
        state_bytes=size("step"),
        total_bytes=size("merge_c" if "merge_c" in ops else "step_c") if reduces else 0,
        ordered_k="merge_v" not in ops,
        ordered_n=reduces and "merge_c" not in ops,
        cost=sum(lower.cost(ops[name].graph) for name in _FOR_EACH_OUTPUT if name in ops),
    )


def _access(arrays: Sequence[Array], most_down: int, most_across: int, address: Callable[[Array], int]) -> Access:
    """The widest aligned vectors along the axis whose elements lie closest."""
    dtypes = tuple(np.dtype(array.dtype) for array in arrays)
    shape, strides = arrays[0].shape, arrays[0].strides
    axis = -2 if shape[-1] == 1 or (shape[-2] > 1 and 0 < abs(strides[-2]) < abs(strides[-1])) else -1
    lanes = math.gcd(most_down if axis == -2 else most_across, shape[axis])
    for array, dtype in zip(arrays, dtypes, strict=True):
        lower.scalar_type(dtype)
        steps = [stride * (length > 1) for stride, length in zip(array.strides, shape, strict=True)]
        along = steps.pop(axis)
        alignment = math.gcd(address(array), *steps, _WIDEST_LOAD)
        lanes = min(lanes, max(1, alignment // dtype.itemsize) if along == dtype.itemsize else 1)
    return Access(dtypes, lanes, axis == -1)
