"""kernel_sum and kernel_logsumexp: each block of Y gives partial sums, which a tree adds in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp.distributed.arrays import Source, as_source, blocked, stand_in
from hmlp.distributed.layout import Blocks, Portable, checked, first_row, portable
from hmlp.distributed.shipped import mask_at
from hmlp.distributed.tasks import Members, Parcel, Tasks
from hmlp.kernels.registry import describe
from hmlp.kernels.sums import (
    added_scaled,
    logarithms,
    lowered_sums,
    ratios,
    require_real,
    scaled_part,
    scaled_totals,
    sums,
)
from hmlp.kernels.terms import Kernel
from hmlp.kernels.weights import checked_weights, per_row
from hmlp.ops.algebra import mask_op
from hmlp.ops.graph import Op
from hmlp.pairs.measure import with_boxsize
from hmlp.pairs.metric import Choice, TracedMetric
from hmlp.pairs.results import rounded
from hmlp.programs.monoids import MONOIDS

_Task = Callable[..., Members]


class _Call(NamedTuple):
    kernel: Portable
    params: dict[str, Any]
    is_scaled: bool  # Whether partial sums come with exponents, as means and logarithms need.
    exclude_self: bool
    names: list[str]  # X, Y and the arguments that have a value for each row of Y, in order.
    mask: Op | None


def kernel_sum(
    X: Any,
    Y: Any = None,
    weights: Any = None,
    kernel: Choice = "rbf",
    *,
    log_weights: Any = None,
    normalize: bool = False,
    exclude_self: bool = False,
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> da.Array:
    """`hmlp.kernel_sum` on Dask or NumPy arrays, as a lazy Dask array.

    `weights`, `log_weights` and a `gamma` for each row of `Y` may be Dask arrays too, in any chunks.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import kernel_sum
    >>> X = da.from_array([[0.0], [1.0], [3.0]], chunks=2)
    >>> kernel_sum(X, weights=[6, 12, 18], kernel="coulomb").compute()
    array([18., 15.,  8.])
    """
    given = {"weights": weights, "log_weights": log_weights}
    call, sources, dtype = _prepared(X, Y, kernel, with_boxsize(params, boxsize), given, normalize, exclude_self, mask)
    return _by_rows("kernel_sum", call, sources, dtype, _partial_sums, _finish)


def kernel_logsumexp(
    X: Any,
    Y: Any = None,
    log_weights: Any = None,
    kernel: Choice = "rbf",
    *,
    mask: Any = None,
    boxsize: Any = None,
    **params: Any,
) -> da.Array:
    """`hmlp.kernel_logsumexp` on Dask or NumPy arrays, as a lazy Dask array.

    `log_weights` and a `gamma` for each row of `Y` may be Dask arrays too, in any chunks.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import kernel_logsumexp
    >>> Y = da.from_array([[0.0], [100.0]], chunks=1)
    >>> kernel_logsumexp([[0.0], [1000.0]], Y, gamma=1).compute()
    array([      0., -810000.])
    """
    call, sources, dtype = _prepared(
        X, Y, kernel, with_boxsize(params, boxsize), {"log_weights": log_weights}, True, False, mask
    )
    require_real(dtype)
    return _by_rows("kernel_logsumexp", call, sources, dtype, _partial_totals, _logarithms)


def _prepared(
    X: Any,
    Y: Any,
    kernel: Choice,
    params: dict[str, Any],
    given: dict[str, Any],
    is_scaled: bool,
    exclude_self: bool,
    mask: Any,
) -> tuple[_Call, dict[str, Source], np.dtype]:
    """Checks the arguments, of which `given` has the weights. Gives the call, its arrays and the result's dtype."""
    X, Y = checked(X, Y)
    if isinstance(kernel, str) and np.ndim(params.get("gamma", 0)):
        given["gamma"] = params.pop("gamma")
    along = {name: as_source(value, name) for name, value in given.items() if value is not None}
    stand_ins = {name: stand_in(value) for name, value in along.items()}
    checked_weights(X, stand_in(Y), stand_ins.get("weights"), stand_ins.get("log_weights"), exclude_self)
    if "gamma" in along:
        per_row(stand_ins["gamma"], "gamma", stand_in(Y))
    sources = {"X": X, "Y": Y, **along}
    call = _Call(*portable(kernel, params, X, Y, "kernel"), is_scaled, exclude_self, list(sources), mask_op(mask))
    return call, sources, _described(call, {name: first_row(x) for name, x in sources.items()})[1]


def _by_rows(
    name: str, call: _Call, sources: dict[str, Source], dtype: np.dtype, part: _Task, finish: _Task
) -> da.Array:
    """Runs `part` on each pair of blocks, and `finish` on the total of each block of rows."""
    X, Y, *along = sources.values()
    blocks, tasks = Blocks(X, Y), Tasks(name, Parcel(call))
    beside_y = [blocks.Y] + [blocked(x, [blocks.Y.chunks[0], x.shape[1:]][: x.ndim]) for x in along]
    columns = sources["weights"].shape[1:] if "weights" in sources else ()
    results = {}
    for i, rows in enumerate(blocks.rows):
        parts = []
        for j, span in enumerate(blocks.columns):
            keys = [tasks.block(x, *(j, 0)[: x.ndim]) for x in beside_y]
            parts.append(tasks.add(part, tasks.block(blocks.X, i, 0), *keys, rows=rows, columns=span))
        total = tasks.tree(_add_scaled if call.is_scaled else _add, parts)
        results[(i,)] = tasks.add(finish, total, shape=(len(rows), *columns), dtype=dtype)
    return tasks.arrays(results, [blocks.X.chunks[0]], [dtype], [columns])[0]


def _described(call: _Call, arrays: dict[str, np.ndarray]) -> tuple[Kernel, np.dtype]:
    params = call.params | ({"gamma": arrays["gamma"]} if "gamma" in arrays else {})
    weights = arrays.get("weights"), arrays.get("log_weights")
    rescaled = call.is_scaled or "log_weights" in arrays
    return describe(arrays["X"], arrays["Y"], call.kernel, params, *weights, rescaled=rescaled)


def _of_block(call: _Call, arrays: dict[str, np.ndarray], rows: range, columns: range) -> Kernel:
    if isinstance(call.kernel, TracedMetric):
        call = call._replace(kernel=call.kernel.at(rows.start, columns.start))
    try:
        return _described(call, arrays)[0].masked(mask_at(call.mask, rows.start, columns.start))
    except ValueError as error:
        error.add_note(f"Rows count from row {rows.start} of X and row {columns.start} of Y.")
        raise


def _partial_sums(call: _Call, *blocks: Any, rows: range, columns: range) -> Members:
    """(sums,) or, to normalise, a `scaled_part` whose last column is each row's total."""
    arrays = dict(zip(call.names, blocks, strict=True))
    kernel = _of_block(call, arrays, rows, columns)
    if call.exclude_self and rows.start < columns.stop and columns.start < rows.stop:
        kernel = kernel.without_diagonal(rows.start - columns.start)
    weights, log_weights = arrays.get("weights"), arrays.get("log_weights")
    if weights is not None and weights.ndim == 1:
        weights = weights[:, None]
    if not call.is_scaled:
        return (sums(kernel, weights, log_weights),)
    return scaled_part(kernel, *lowered_sums(kernel, weights, log_weights))


def _partial_totals(call: _Call, *blocks: Any, rows: range, columns: range) -> Members:
    """The same three for the totals alone. A block's total may be negative, and so cannot travel as its logarithm."""
    arrays = dict(zip(call.names, blocks, strict=True))
    kernel = _of_block(call, arrays, rows, columns)
    totals, offset, peak = scaled_totals(kernel, arrays.get("log_weights"))
    peak, factor = MONOIDS["logsumexp"](np.dtype(np.float64)).term(peak, None)  # This makes an infinite peak finite.
    return scaled_part(kernel, (totals * factor)[:, None], offset, peak)


def _add(call: _Call, *parts: Members) -> Members:
    return (np.sum([totals for (totals,) in parts], axis=0, dtype=np.result_type(*parts[0], np.float64)),)


def _add_scaled(call: _Call, *parts: Members) -> Members:
    return added_scaled(parts)


@np.errstate(over="warn")  # Of a float16 result.
def _finish(call: _Call, total: Members, *, shape: tuple[int, ...], dtype: np.dtype) -> Members:
    totals = ratios(total[0], "weights" in call.names) if call.is_scaled else total[0]
    return (rounded(totals.reshape(shape), dtype),)


@np.errstate(over="warn")
def _logarithms(call: _Call, total: Members, *, shape: tuple[int, ...], dtype: np.dtype) -> Members:
    return (rounded(logarithms(*total).reshape(shape), dtype),)
