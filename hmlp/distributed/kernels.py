"""kernel_sum: each block of Y gives partial sums, which a tree adds in float64."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from hmlp.distributed.arrays import as_source, blocked, stand_in
from hmlp.distributed.layout import Blocks, checked, first_row, traced
from hmlp.distributed.tasks import Members, Parcel, Tasks
from hmlp.kernels.registry import describe
from hmlp.kernels.sums import lowered_sums, ratios, sums
from hmlp.kernels.terms import Kernel
from hmlp.kernels.weights import checked_weights, per_row
from hmlp.pairs.metric import Metric, TracedMetric
from hmlp.pairs.results import rounded
from hmlp.programs.monoids import scaled_sum


class _Call(NamedTuple):
    kernel: str | TracedMetric
    params: dict[str, Any]
    normalize: bool
    exclude_self: bool
    names: list[str]  # X, Y and the arguments that have a value for each row of Y, in order.


def kernel_sum(
    X: Any,
    Y: Any = None,
    weights: Any = None,
    kernel: str | Metric = "rbf",
    *,
    log_weights: Any = None,
    normalize: bool = False,
    exclude_self: bool = False,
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
    X, Y = checked(X, Y)
    given = {"weights": weights, "log_weights": log_weights}
    if np.ndim(params.get("gamma", 0)):
        given["gamma"] = params.pop("gamma")
    along = {name: as_source(value, name) for name, value in given.items() if value is not None}
    stand_ins = {name: stand_in(value) for name, value in along.items()}
    checked_weights(X, stand_in(Y), stand_ins.get("weights"), stand_ins.get("log_weights"), exclude_self)
    if "gamma" in along:
        per_row(stand_ins["gamma"], "gamma", stand_in(Y))
    call = _Call(traced(kernel, params, X, Y, "kernel"), params, normalize, exclude_self, ["X", "Y", *along])
    _, dtype = _described(call, {n: first_row(x) for n, x in {"X": X, "Y": Y, **along}.items()})

    blocks, tasks = Blocks(X, Y), Tasks("kernel_sum", Parcel(call))
    beside_y = [blocks.Y] + [blocked(x, [blocks.Y.chunks[0], x.shape[1:]][: x.ndim]) for x in along.values()]
    columns = along["weights"].shape[1:] if "weights" in along else ()
    results = {}
    for i, rows in enumerate(blocks.rows):
        parts = []
        for j, span in enumerate(blocks.columns):
            keys = [tasks.block(x, *(j, 0)[: x.ndim]) for x in beside_y]
            parts.append(tasks.add(_partial_sums, tasks.block(blocks.X, i, 0), *keys, rows=rows, columns=span))
        total = tasks.tree(_add_scaled if normalize else _add, parts)
        results[(i, *[0] * len(columns))] = tasks.add(_finish, total, shape=(len(rows), *columns), dtype=dtype)
    return tasks.arrays(results, [blocks.X.chunks[0], *((size,) for size in columns)], [dtype])[0]


def _described(call: _Call, arrays: dict[str, np.ndarray]) -> tuple[Kernel, np.dtype]:
    params = call.params | ({"gamma": arrays["gamma"]} if "gamma" in arrays else {})
    weights = arrays.get("weights"), arrays.get("log_weights")
    rescaled = call.normalize or "log_weights" in arrays
    return describe(arrays["X"], arrays["Y"], call.kernel, params, *weights, rescaled=rescaled)


def _partial_sums(call: _Call, *blocks: Any, rows: range, columns: range) -> Members:
    """(sums,) or, to normalise, (sums, offset, peak) with each row's sums divided by exp(offset + peak).

    The last column of the sums is then the row's total. The two parts of the exponent stay apart because a
    huge offset, from the log weights, would round the kernel's own peak away.
    """
    arrays = dict(zip(call.names, blocks, strict=True))
    if isinstance(call.kernel, TracedMetric):
        call = call._replace(kernel=call.kernel.at(rows.start, columns.start))
    try:
        kernel, _ = _described(call, arrays)
    except ValueError as error:
        error.add_note(f"Rows count from row {rows.start} of X and row {columns.start} of Y.")
        raise
    if call.exclude_self and rows.start < columns.stop and columns.start < rows.stop:
        kernel = kernel.without_diagonal(rows.start - columns.start)
    weights, log_weights = arrays.get("weights"), arrays.get("log_weights")
    if weights is not None and weights.ndim == 1:
        weights = weights[:, None]
    if not call.normalize:
        return (sums(kernel, weights, log_weights),)

    totals, offset, peak = lowered_sums(kernel, weights, log_weights)
    peak = np.zeros(len(rows)) if peak is None else np.where(peak == np.finfo(kernel.real).min, -math.inf, peak)
    return totals, np.full((len(rows), 1), offset, np.float64), peak[:, None]


def _add(call: _Call, *parts: Members) -> Members:
    return (np.sum([totals for (totals,) in parts], axis=0, dtype=np.result_type(*parts[0], np.float64)),)


def _add_scaled(call: _Call, *parts: Members) -> Members:
    totals, offsets, peaks = map(np.stack, zip(*parts, strict=True))
    offset = np.take_along_axis(offsets, (offsets + peaks).argmax(axis=0)[None], 0)[0]  # The heaviest part's.
    terms = zip(offsets - offset + peaks, totals, strict=True)
    peak, total = reduce(scaled_sum, terms, (np.full_like(offset, np.finfo(float).min), np.zeros_like(totals[0])))
    return total, offset, peak


@np.errstate(over="warn")  # Of a float16 result.
def _finish(call: _Call, total: Members, *, shape: tuple[int, ...], dtype: np.dtype) -> Members:
    totals = ratios(total[0], "weights" in call.names) if call.normalize else total[0]
    return (rounded(totals.reshape(shape), dtype),)
