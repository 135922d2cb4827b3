"""gkmm and gkrm: one task for each block of the fold, joined by a tree or, for an unknown op, by a chain."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add, mul
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hmlp.distributed.layout import Layout, Tile, operand_pairs
from hmlp.distributed.tasks import Key, Members, Parcel, Tasks
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Algebra, Fold, Op
from hmlp.ops.rewrite import reindexed, unfinished
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Reduce, Store, merge_into
from hmlp.products.arguments import check_product
from hmlp.products.evaluate import pose
from hmlp.products.primitives import recipe_for
from hmlp.products.strassen import by_strassen, term_dtype
from hmlp.run import run


def gkmm(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    out: None = None,
    accumulate: bool = False,
    dtype: DTypeLike | None = None,
    acc_dtype: DTypeLike | None = None,
    strassen: bool = False,
) -> Any:
    """`hmlp.gkmm` on Dask or NumPy arrays, as a lazy Dask array or a tuple of them.

    The arguments mean what they mean there, and ops see global indices. `out` and `accumulate` are
    refused, because nothing is written until the result is computed.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp import add, opN
    >>> from hmlp.distributed import gkmm
    >>> D = da.from_array([[0, 1, 9], [1, 0, 2], [9, 2, 0]], chunks=2)
    >>> gkmm(opN, opN, D, D, op1=min, op2=add).compute()
    array([[0, 1, 3],
           [1, 0, 2],
           [3, 2, 0]])
    """
    if accumulate:
        raise ValueError("accumulate=True needs out, which a lazy result cannot have; add the arrays instead")
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "acc_dtype": acc_dtype}
    return _products(trans_a, trans_b, A, B, out, ops, dtype, strassen)


def gkrm(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    *,
    op1: Callable[..., Any] = add,
    op2: Callable[..., Any] = mul,
    opkernel: Callable[..., Any] | None = None,
    init_v: Any = None,
    opreduce: Callable[..., Any] = add,
    init_c: Any = None,
    out: None = None,
    dtype: DTypeLike | None = None,
    acc_dtype: DTypeLike | None = None,
    mask: Callable[..., Any] | None = None,
) -> Any:
    """`hmlp.gkrm` on Dask or NumPy arrays, as a lazy Dask array or a tuple of them.

    The arguments mean what they mean there, and ops see global indices. `out` is refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp import opN, opT
    >>> from hmlp.distributed import gkrm
    >>> X = da.from_array([[0.0], [1.0], [5.0]], chunks=2)
    >>> gkrm(opN, opT, X, X, op2=lambda x, y: abs(x - y), opreduce=max).compute()
    array([5., 4., 5.])
    """
    ops = {"op1": op1, "op2": op2, "opkernel": opkernel, "init_v": init_v, "acc_dtype": acc_dtype}
    ops["opreduce"], ops["init_c"] = opreduce, init_c
    return _products(trans_a, trans_b, A, B, out, ops, dtype, False, mask_op(mask))


def _products(
    trans_a: str,
    trans_b: str,
    A: Any,
    B: Any,
    out: Any,
    ops: dict[str, Any],
    dtype: Any,
    strassen: bool,
    mask: Op | None = None,
) -> Any:
    pairs, is_list = operand_pairs(A, B, out)
    described: dict[Any, tuple[Algebra, Parcel]] = {}
    results = []
    for number, pair in enumerate(pairs):
        kinds = tuple((x.dtype, x.ndim) for x in pair)
        if kinds not in described:
            template = _template(trans_a, trans_b, kinds, ops, dtype, strassen, mask)
            described[kinds] = template.algebra, Parcel(template)
        algebra, parcel = described[kinds]
        itemsize = max(sum(v.itemsize for v in algebra.fold.init), sum(t.itemsize for t in algebra.dtypes))
        layout = Layout(trans_a, trans_b, *pair, itemsize, algebra.reduce is not None)
        tasks = Tasks("gkrm" if algebra.reduce else "gkmm", parcel)
        blocks = _blocks(tasks, layout, algebra, stack=layout.stack, first_batch=number, strassen=strassen)
        arrays = layout.arrays(tasks, blocks, algebra.dtypes)
        results.append(arrays if algebra.is_tuple else arrays[0])
    return results if is_list else results[0]


def _template(
    trans_a: str, trans_b: str, kinds: Any, ops: dict[str, Any], dtype: Any, strassen: bool, mask: Op | None
) -> Problem:
    """The problem for operands of one element. Each task puts its own arrays in it."""
    A, B = (np.zeros((1,) * ndim, kind) for kind, ndim in kinds)
    product = check_product(trans_a, trans_b, A, B, None, reduces="opreduce" in ops, device=False)
    recipe = recipe_for(product, ops | {"dtype": dtype}, False, mask)
    if strassen:
        term_dtype(recipe.algebra.fold)
    return pose(product, recipe, tuple(np.zeros(product.shape, kind) for kind in recipe.algebra.dtypes))


def _blocks(tasks: Tasks, layout: Layout, algebra: Algebra, **shared: Any) -> dict[tuple[int, ...], Key]:
    """Writes the tasks, and gives the key of each block of the result."""

    def finished(tile: Tile, c: Key | None = None) -> Key:
        block = partial(tasks.add, _fold, tile=tile, **shared)
        *leading, (last_a, last_b, last_p) = factors = layout.factors(tasks, tile)
        v = None
        if leading and algebra.fold.merge is not None:
            v = tasks.tree(_merge, [block(a, b, None, None, p=p, last=False) for a, b, p in factors], of="fold")
            return block(None, None, v, c, p=0, last=True)
        for a, b, p in leading:
            v = block(a, b, v, None, p=p, last=False)
        return block(last_a, last_b, v, c, p=last_p, last=True)

    blocks: dict[tuple[int, ...], Key] = {}
    for row in layout.rows():
        if algebra.reduce is None:
            blocks |= {tile.position: finished(tile) for tile in row}
        elif algebra.reduce.merge is not None:
            blocks[row[0].position[:-1]] = tasks.tree(_merge, list(map(finished, row)), of="reduce")
        else:
            c = None
            for tile in row:
                blocks[tile.position[:-1]] = c = finished(tile, c)
    return blocks


def _fold(
    template: Problem,
    a: Any,
    b: Any,
    v: Members | None,
    c: Members | None,
    *,
    tile: Tile,
    p: int,
    last: bool,
    stack: tuple[int, ...],
    first_batch: int,
    strassen: bool,
) -> Members:
    """Folds one block of terms, if any, into `v`. Gives `v` or, if `last`, the tile or its rows' `c`.

    Without `v` or `c`, the first block starts from the caller's initial value and others from the identity.
    """
    *batch, rows, columns = tile.spans
    numbers = np.ravel_multi_index(np.ix_(*batch), stack).ravel() if batch and all(batch) else np.zeros(1)
    origin = {"i": rows.start, "j": columns.start, "p": p, "batch": numbers + first_batch}

    def positioned(fold: Fold, is_first: bool) -> Fold:
        return fold._replace(
            step=reindexed(fold.step, origin), init=fold.init if is_first else fold.identity or fold.init
        )

    def operand(model: Operand, block: Any, width: int) -> Operand:
        array = np.empty((width, 0), model.arrays[0].dtype) if block is None else block
        return model._replace(arrays=(np.broadcast_to(array, (*tile.shape[:-2], width, array.shape[-1])),))

    algebra, shortcut = template.algebra, template.shortcut
    algebra = algebra._replace(fold=positioned(algebra.fold, p == 0), finish=reindexed(algebra.finish, origin))
    if not last:
        algebra = unfinished(algebra)
    sink: Store | Reduce
    if algebra.reduce is None:
        sink = Store(tuple(np.empty(tile.shape, dtype) for dtype in algebra.dtypes))
    else:
        reduce = positioned(algebra.reduce, columns.start == 0)
        algebra = algebra._replace(reduce=reduce, dtypes=tuple(member.dtype for member in reduce.init))
        sink = Reduce(tuple(np.empty(tile.shape[:-1], dtype) for dtype in algebra.dtypes), c)
    factors = operand(template.a, a, len(rows)), operand(template.b, b, len(columns))
    mask = template.mask and reindexed(template.mask, origin)
    (by_strassen if strassen else run)(Problem(algebra, *factors, sink, v, shortcut, mask=mask))
    return sink.out


def _merge(template: Problem, *parts: Members, of: str) -> Members:
    """Merges states of the algebra's `fold` or `reduce`."""
    fold: Fold = getattr(template.algebra, of)
    merged, stacked = tuple(map(np.empty_like, parts[0])), [np.stack(member, -1) for member in zip(*parts, strict=True)]
    if rest := merge_into(merged, stacked, fold.merge, is_sum=fold.known == "add"):
        run(rest)
    return merged
