"""A kernel's row sums: weighted, normalised or logarithmic, and safe from overflow and underflow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, is_host
from hmlp.gate.outputs import allocate
from hmlp.kernels.dropping import thinned
from hmlp.kernels.terms import Kernel, Term
from hmlp.programs.monoids import scaled_sum, unless_negligible
from hmlp.run import run
from hmlp.tape import step

# Up to this many instructions, measuring each pair twice costs less than keeping a running peak.
_CHEAP_MEASURE = 12

_LARGEST_EXPONENT = 700.0  # exp of this and of its negative are normal float64 numbers.
_HEADROOM = np.float64(2**32)  # More than the number of terms in a sum.


def sums(kernel: Kernel, weights: Array | None, log_weights: Array | None = None) -> Array:
    """The (m, r) products of the kernel's rows with `weights`, which default to one column of ones."""
    if log_weights is not None:
        if weights is not None:
            weights, log_weights = _balanced(in_use(weights, log_weights), log_weights, kernel.real)
        kernel = kernel.scaled(log_weights.astype(kernel.real, copy=False))
    value = kernel.value()
    if kernel.dtype.kind != "c":
        return _real_sums(kernel, value, weights)
    real = _real_sums(kernel, lambda t, i, j: value(t, i, j).real, weights)
    return real + 1j * _real_sums(kernel, lambda t, i, j: value(t, i, j).imag, weights)


def means(kernel: Kernel, weights: Array | None, log_weights: Array | None) -> Array:
    """As `sums`, with each row divided by its total."""
    return ratios(lowered_sums(kernel, weights, log_weights)[0], weights is not None)


def lowered_sums(kernel: Kernel, weights: Array | None, log_weights: Array | None) -> tuple[Array, Any, Array | None]:
    """As `sums`, with each row's total as a last column, over exp(offset + peaks[i]). Gives those two as well.

    The offset is one number, or a column with one for each row. There may be no peaks. An empty row's peak is
    the least finite number.
    """
    offset: Any = 0.0
    peaks = None
    if log_weights is not None:
        kernel, offset = _offset_by_row(kernel, log_weights)
    if kernel.exponent is not None and (log_weights is None or not kernel.decays):
        peaks = _peaks(kernel)
        kernel = kernel.lowered(peaks)
    if weights is None:
        return sums(kernel, None), offset, peaks
    ones = np.ones_like(weights, shape=(len(weights), 1))
    columns = np.concatenate([in_use(weights, log_weights), ones], axis=1)
    is_huge = (abs(columns) > np.finfo(kernel.real).max / _HEADROOM) & np.isfinite(columns)
    if is_huge.any():  # A sum can overflow where its mean does not.
        columns, offset = columns / _HEADROOM, offset + math.log(_HEADROOM)
    return sums(kernel, columns), offset, peaks


def _offset_by_row(kernel: Kernel, log_weights: Array) -> tuple[Kernel, Array]:
    """The weighted kernel, with row i over exp(offsets[i]), and those offsets as a float64 column.

    In float32, an exponent of -0.09 plus a log weight of 1e6 is off by 0.03. So such sums serve only to find
    each row's greatest. That offset is taken from the log weights, and then the kernel's exponents are added.
    """
    limits = np.finfo(kernel.real)
    log_weights = np.minimum(log_weights.astype(kernel.real), limits.max)  # inf could not be taken from itself.
    offsets = _peaks(kernel.scaled(log_weights))
    # Unless rounding has moved an offset by about 1 or more, it is as good as the row's true peak.
    coarse = 1 / float(limits.eps)
    are_peaks = not any(((abs(x) > coarse) & np.isfinite(x)).any() for x in (offsets, log_weights))
    offsets[offsets == limits.min] = 0  # An empty row.
    return kernel.scaled(log_weights, offsets)._replace(decays=are_peaks), offsets.astype(np.float64)[:, None]


def ratios(totals: Array, weighted: bool) -> Array:
    """The means, from `lowered_sums`."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return (totals[:, :-1] if weighted else totals) / totals[:, -1:]


def scaled_part(kernel: Kernel, totals: np.ndarray, offset: Any, peak: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Sums over some of the columns, as `lowered_sums` gives them, in three float64 arrays for `added_scaled`.

    The offset and the peak stay apart because a huge offset, from the log weights, would round the peak away.
    """
    peak = np.zeros(len(totals)) if peak is None else np.where(peak == np.finfo(kernel.real).min, -math.inf, peak)
    wide = np.promote_types(totals.dtype, np.float64)
    return totals.astype(wide), np.full((len(totals), 1), offset, np.float64), peak[:, None].astype(np.float64)


def added_scaled(parts: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    totals, offsets, peaks = map(np.stack, zip(*parts, strict=True))
    offset = np.take_along_axis(offsets, (offsets + peaks).argmax(axis=0)[None], 0)[0]  # The heaviest part's.
    terms = zip(offsets - offset + peaks, totals, strict=True)
    peak, total = reduce(scaled_sum, terms, (np.full_like(offset, np.finfo(float).min), np.zeros_like(totals[0])))
    return total, offset, peak


def log_sums(kernel: Kernel, log_weights: Array | None) -> Array:
    """The logarithm of each row's total, in float64."""
    return logarithms(*scaled_totals(kernel, log_weights))


def logarithms(totals: Array, offset: Any, peaks: Array) -> Array:
    """From `scaled_totals`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return peaks + np.log(totals, dtype=np.float64) + offset


def scaled_totals(kernel: Kernel, log_weights: Array | None) -> tuple[Array, float, Array]:
    """Each row's total over exp(offset + peaks[i]), and those two. An empty row's peak is the least finite number."""
    offset = 0.0
    if log_weights is not None:
        log_weights, offset = _recentred(log_weights, kernel.real)
        kernel = kernel.scaled(log_weights)
    factor, exponent, limits = kernel.factor, kernel.exponent, np.finfo(kernel.real)
    if exponent is None:
        totals = sums(kernel, None)[:, 0]
        return totals, offset, np.zeros_like(totals)
    is_on_host = is_host(kernel.measured.a.arrays[0])
    if is_on_host and factor is None and kernel.measure_cost() <= _CHEAP_MEASURE:
        peaks = _peaks(kernel)
        lowered = kernel._replace(exponent=lambda t, i, j: unless_negligible(exponent(t, i, j) - peaks[i]), decays=True)
        totals = sums(lowered, None)[:, 0]
    else:
        term = lambda t, i, j: (exponent(t, i, j), np.float64(1 if factor is None else factor(t, i, j)))
        has_runs = not is_on_host and factor is None and kernel.real == np.float32
        in_runs = (_counted, (limits.min, np.float32(0))) if has_runs else None
        merge = partial(scaled_sum, are_alike=factor is None)
        peaks, totals = kernel.fold(term, merge, (limits.min, np.float64(0)), in_runs)
    peaks[peaks == limits.max] = math.inf
    return totals, offset, peaks


def _counted(c: Any, x: Any) -> Any:
    """As `scaled_sum` for a factor of 1, in fewer instructions. Its rounding errors pile up, so it suits short runs."""
    (peak, total), (exponent, _) = c, x
    ratio = np.exp(-abs(exponent - peak))
    return np.fmax(peak, exponent), np.where(exponent > peak, total * ratio + 1, total + ratio)


def require_real(dtype: np.dtype) -> None:
    """For the dtype of a kernel whose logarithm is wanted."""
    if dtype.kind == "c":
        raise TypeError("kernel has complex values, but kernel_logsumexp needs real ones")


def _peaks(kernel: Kernel) -> Array:
    """Each row's greatest exponent, or the least finite number."""
    assert kernel.exponent is not None
    peaks = allocate(kernel.shape[:1], kernel.real, like=kernel.measured.a.arrays[0])
    run(kernel.peak_problem(kernel.exponent, peaks))
    return peaks


def _real_sums(kernel: Kernel, term: Term, weights: Array | None) -> Array:
    if weights is None or weights.dtype.kind != "c":
        weights = None if weights is None else weights.astype(kernel.real, order="C", copy=False)
        return kernel.weigh(thinned(kernel, term, weights), weights)
    dtype = np.result_type(kernel.real, np.complex64)  # A complex column is summed as two real ones.
    return _real_sums(kernel, term, weights.astype(dtype, order="C").view(kernel.real)).view(dtype)


def in_use(weights: Array, log_weights: Array | None) -> Array:
    """With 0 for the points that are left out, whose weights may be NaN."""
    if log_weights is None:
        return weights
    return np.where((log_weights == -math.inf)[:, None], weights.dtype.type(0), weights)


@step
def _recentred(log_weights: Array, dtype: np.dtype) -> tuple[Array, float]:
    """Takes out an offset that all the columns share, which would round away the kernel's own exponents.

    Infinity becomes the largest number, so that it can be subtracted from itself.
    """
    finite = log_weights[np.isfinite(log_weights)]
    offset = min(max(0.0, float(finite[finite.argmin()])), float(finite[finite.argmax()])) if finite.size else 0.0
    return np.minimum(log_weights.astype(dtype, copy=False) - offset, np.finfo(dtype).max), offset


def _balanced(weights: Array, log_weights: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Moves the weights' sizes into their logarithms, so that an exp overflows only if its term does.

    A weight of 1e-300 with a log weight of 800 becomes a weight of 1 with 109.2. A log weight moves by at most
    its own size, so its rounding error at most doubles.
    """
    weights = weights.astype(np.result_type(weights.dtype, np.float64))
    log_weights = log_weights.astype(np.float64)
    if not weights.size:
        return weights, log_weights
    sizes = abs(weights).max(axis=1)
    unused = sizes == 0
    room = np.minimum(abs(log_weights), _LARGEST_EXPONENT)
    with np.errstate(invalid="ignore"):
        moved = (log_weights + np.clip(np.log(np.where(unused, 1, sizes)), -room, room)).astype(dtype)
        weights *= np.exp(np.where(np.isfinite(moved), log_weights - moved, 0))[:, None]
    return weights, np.where(unused, -math.inf, moved)
