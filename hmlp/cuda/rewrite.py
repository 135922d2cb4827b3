"""Graphs that the GPU's kernel needs beyond those that the tracer gives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from hmlp.gkmx.problem import Array
from hmlp.ops.graph import Fold, Graph, Node, Op

_FLOAT32, _FLOAT64, _INDEX = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def constants(values: Sequence[np.generic]) -> Op:
    """The op without inputs that gives `values`."""
    return Op(_parameters(*(value.dtype for value in values)), tuple(values))


@lru_cache(256)
def _parameters(*dtypes: np.dtype) -> Graph:
    return Graph([Node("param", dtype, attr=n) for n, dtype in enumerate(dtypes)], range(len(dtypes)))


@cache
def unchanged(dtype: np.dtype) -> Op:
    """The `prepare` of an operand that has none."""
    return Op(Graph([Node("input", _FLOAT32 if dtype == np.float16 else dtype, attr="x0")], [0]))


def single_instruction(fold: Fold) -> Op | None:
    """The step of a fold by Python's `min` or `max`, with `fmin` or `fmax` for its comparison and select.

    Both pass over a NaN term, so they agree while v is not NaN, which it never is from the identity.
    The kernel merges the real initial value in afterwards. As in any reordering, a tie of 0 and -0 may
    go either way. There is no such instruction for float64.
    """
    graph = fold.step.graph
    if fold.known not in ("min", "max") or fold.merge is None or graph.dtypes != (_FLOAT32,):
        return None
    nodes, result = list(graph.nodes), graph.results[0]
    if nodes[result].op != "select":
        return None
    condition, term, state = nodes[result].args
    compared = (term, state) if fold.known == "min" else (state, term)
    if nodes[state].attr != "v0" or (nodes[condition].op, nodes[condition].args) != ("less", compared):
        return None
    nodes[result] = Node(f"f{fold.known}", _FLOAT32, (state, term))
    return fold.step._replace(graph=Graph(nodes, graph.results, graph.faults))


def widened(merge: Op) -> Op:
    """The merge of a sum, with float64 wherever it had float32."""
    graph = merge.graph
    nodes = [node._replace(dtype=_FLOAT64) if node.dtype == _FLOAT32 else node for node in graph.nodes]
    return merge._replace(graph=Graph(nodes, graph.results, graph.faults))


def weighted_sums(weights: Array) -> Fold:
    """The fold over j whose member r adds up `x0 * weights[j, r]`."""
    fold = _weighted_sums(weights.dtype, weights.shape[1])
    return fold._replace(step=fold.step._replace(values=(weights,)))


@cache
def _weighted_sums(dtype: np.dtype, count: int) -> Fold:
    step = [
        Node("input", dtype, attr="x0"),
        Node("input", _INDEX, attr="j"),
        Node("const", np.dtype(bool), attr=1),
    ]
    merge: list[Node] = []
    for r in range(count):
        at = len(step)
        step += [
            Node("const", _INDEX, attr=r),
            Node("load", dtype, (2, 1, at), 0),
            Node("input", dtype, attr=f"c{r}"),
            Node("fma", dtype, (0, at + 1, at + 2)),
        ]
        merge += [
            Node("input", dtype, attr=f"c{r}"),
            Node("input", dtype, attr=f"x{r}"),
            Node("add", dtype, (3 * r, 3 * r + 1)),
        ]
    zeros = (dtype.type(0),) * count
    return Fold(
        step=Op(Graph(step, range(6, len(step), 4))),
        init=zeros,
        known="add",
        identity=zeros,
        merge=Op(Graph(merge, range(2, len(merge), 3))),
    )
