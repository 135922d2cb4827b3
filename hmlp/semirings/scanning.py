"""scan: a chain of vector-matrix products over a named semiring, as in a hidden Markov model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hmlp.gate.arrays import as_array
from hmlp.gate.outputs import allocate, check_room
from hmlp.gkmx.chains.code import ChainCode, ChainOps, Shape, shape_for
from hmlp.gkmx.chains.runner import Chains, Matrix, Runner
from hmlp.gkmx.progress import counted_as
from hmlp.gkmx.settings import Blocking, current
from hmlp.jit import cpu
from hmlp.microkernels.captured import data_address
from hmlp.ops.algebra import prepare_op
from hmlp.packing.panels import prepack
from hmlp.programs.batches import is_ragged
from hmlp.reuse import reusing
from hmlp.semirings import logspace, tropical
from hmlp.semirings.common import Types
from hmlp.semirings.named import SEMIRINGS, check_real, check_semiring
from hmlp.tape import step

_NO_BLOCKING = Blocking()


@reusing
def scan(start: ArrayLike, A: ArrayLike, weights: Any, semiring: str = "max_plus", *, return_path: bool = False) -> Any:
    """Run a chain of vector-matrix products over a named semiring, as Viterbi's and the forward algorithm do.

    With ⊗ the semiring's term::

        v[0] = start ⊗ weights[0]
        v[t] = matmul(v[t - 1], A, semiring) ⊗ weights[t]

    Parameters
    ----------
    start : (..., s) array_like
        One value for each state. Leading axes broadcast to those of `weights`, or to the length of its list.
    A : (s, s) array_like
        ``A[i, j]`` belongs to the move from state i to state j.
    weights : (..., T, s) array_like, or a list of 2-D arrays
        Leading axes, or a list whose members may differ in T, hold chains that run in parallel.
    semiring : str, default "max_plus"
        Any of `matmul`'s. On logarithms of probabilities, "max_plus" is Viterbi's algorithm and "log" the
        forward algorithm.
    return_path : bool, default False
        Also give the best sequence of states. Not for "plus_times" or "log".

    Returns
    -------
    v : (..., T, s) ndarray
        A list of `weights` gives a list: with `return_path`, of pairs (v, path).
    path : (..., T) int64 ndarray
        Only with `return_path`. It ends at the best state of ``v[-1]``, and goes back through `matmul`'s args, so
        the lowest state wins each tie. It is all -1 if no sequence is possible.

    See Also
    --------
    matmul : One product, and the semirings.

    Examples
    --------
    >>> import numpy as np
    >>> import hmlp
    >>> move, emit = np.log([[0.9, 0.1], [0.2, 0.8]]), np.log([[0.9, 0.2], [0.1, 0.8]])
    >>> v, path = hmlp.scan(np.log([0.5, 0.5]), move, emit[[0, 0, 1, 1, 1]], return_path=True)
    >>> path
    array([0, 0, 1, 1, 1])
    """
    check_semiring(semiring, "return_path" if return_path else None)
    start, A = as_array(start, "start"), as_array(A, "A")
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(
            f"A must be one square matrix, with a row and a column for each state, but has shape {A.shape}"
        )
    check_real(semiring, start=start.dtype, A=A.dtype)
    if is_ragged(weights):
        return _scan_list(start, A, weights, semiring, return_path)
    weights = _checked_weights(weights, "weights", len(A), semiring, may_be_stack=True)
    starts = _starts(start, weights.shape[:-2], len(A))
    v, paths = _scan(starts, A, [weights], semiring, return_path)
    v = v.reshape(weights.shape)
    return v if paths is None else (v, paths.reshape(weights.shape[:-1]))


def _scan_list(start: np.ndarray, A: np.ndarray, given: list, semiring: str, return_path: bool) -> list[Any]:
    """Members of one dtype run together."""
    members = [_checked_weights(x, f"weights[{n}]", len(A), semiring, may_be_stack=False) for n, x in enumerate(given)]
    starts, groups = _starts(start, (len(members),), len(A)), dict[np.dtype, list[int]]()
    for number, member in enumerate(members):
        groups.setdefault(member.dtype, []).append(number)
    results: list[Any] = [None] * len(members)
    for numbers in groups.values():
        weights, end = [members[number] for number in numbers], 0
        v, paths = _scan(starts if len(starts) == 1 else starts[numbers], A, weights, semiring, return_path)
        for number in numbers:
            begin, end = end, end + len(members[number])
            results[number] = v[begin:end] if paths is None else (v[begin:end], paths[begin:end])
    return results


def _checked_weights(given: Any, name: str, states: int, semiring: str, may_be_stack: bool) -> np.ndarray:
    weights = as_array(given, name)
    if weights.ndim < 2 or weights.shape[-1] != states or (weights.ndim > 2 and not may_be_stack):
        raise ValueError(
            f"{name} has shape {weights.shape}, but A has {states} states, so weights must be an array of shape "
            f"(T, {states}) or (..., T, {states}), or a list of arrays of shape (T, {states})"
        )
    check_real(semiring, **{name: weights.dtype})
    return weights


def _starts(start: np.ndarray, batch: tuple[int, ...], states: int) -> np.ndarray:
    """One line for each chain, or one for all."""
    if start.shape == (states,):
        return start[None]
    whole = (*batch, states)
    pairs = zip(start.shape[::-1], whole[::-1], strict=False)
    if start.shape[-1:] != (states,) or start.ndim > len(whole) or any(own not in (1, other) for own, other in pairs):
        choices = f"({states},)" + (
            f", or one that broadcasts to {whole} for a start of each chain's own" * bool(batch)
        )
        raise ValueError(f"start has shape {start.shape}, but A has {states} states, so it must have shape {choices}")
    return np.broadcast_to(start, whole).reshape(math.prod(batch), states)


@step
def _scan(
    starts: np.ndarray, A: np.ndarray, weights: Sequence[np.ndarray], semiring: str, return_path: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The vectors and the paths, end to end, for one stack or for several matrices of one dtype."""
    result = np.result_type(starts, A, weights[0])
    if semiring == "or_and":
        result = np.dtype(bool)
    elif semiring == "log" and result.kind != "f":
        result = np.dtype(np.float64)
    dtype, states = np.dtype(np.float32) if result == np.float16 else result, len(A)
    counts = [math.prod(x.shape[:-1]) for x in weights]
    check_room(sum(counts) * (states * dtype.itemsize + 8 * return_path))
    v, paths = allocate((sum(counts), states), dtype), np.full(sum(counts), -1, np.int64) if return_path else None
    if v.size:
        with counted_as(0):
            starts, A = (_as_dtype(x, dtype, semiring) for x in (starts, A))
            addresses = _place_weights(weights, v, semiring)
        lengths = np.array(counts, np.int64)
        if weights[0].ndim > 2:
            length = weights[0].shape[-2]
            lengths, addresses = (
                np.full(len(v) // length, length),
                addresses + np.arange(0, v.nbytes, v[:length].nbytes),
            )
        _run(semiring, A, Chains(lengths, starts, addresses, v, paths, weights))
    if result != dtype:
        with np.errstate(over="ignore"):
            v = v.astype(result)
    return v, paths


def _as_dtype(x: np.ndarray, dtype: np.dtype, semiring: str) -> np.ndarray:
    if x.dtype == dtype:
        return x
    tropical.convert(*SEMIRINGS[semiring].ops, x, converted := allocate(x.shape, dtype))
    return converted


def _place_weights(weights: Sequence[np.ndarray], v: np.ndarray, semiring: str) -> np.ndarray:
    """Their addresses. Those that cannot be read where they lie wait in the place of their vectors."""
    addresses, end = [], 0
    for x in weights:
        begin, end = end, end + math.prod(x.shape[:-1])
        if x.dtype != v.dtype or not x.flags.c_contiguous:
            tropical.convert(*SEMIRINGS[semiring].ops, x, x := v[begin:end].reshape(x.shape))
        addresses.append(data_address(x))
    return np.array(addresses, np.int64)


def _run(semiring: str, A: np.ndarray, chains: Chains) -> None:
    if semiring == "or_and":  # On bytes of 0 and 1, "or" is the maximum and "and" the minimum.
        semiring, A = "max_min", A.view(np.uint8)
        chains = chains._replace(starts=chains.starts.view(np.uint8), vectors=chains.vectors.view(np.uint8))
    shape = shape_for(len(A), A.dtype, cpu.host(), current().blocking or _NO_BLOCKING)
    code = _code(semiring, A.dtype, len(A), shape)
    runner = Runner(code, _packed(semiring, A, shape.lanes), chains)
    runner.forward()
    if chains.paths is not None:
        ends = chains.lengths.cumsum()[chains.lengths > 0] - 1
        last, is_least = chains.vectors[ends], SEMIRINGS[semiring].ops[0] is np.minimum
        is_possible = (last != code.ops.exact.fold.init[0]).any(axis=1)
        chains.paths[ends] = np.where(is_possible, last.argmin(axis=1) if is_least else last.argmax(axis=1), -1)
        with counted_as(0):
            runner.back()


def _packed(semiring: str, A: np.ndarray, lanes: int) -> Matrix:
    slivers = prepack(A.T, lanes)
    if semiring == "log":
        factors = prepack(A.T, lanes)
        return Matrix(slivers, factors, logspace.to_factors(factors))
    if A.dtype.kind == "c":  # A micro-kernel reads the real parts of its lanes, and then the imaginary ones.
        for sliver in slivers:
            sliver.view(sliver.real.dtype)[...] = np.hstack([sliver.real, sliver.imag])
    return Matrix(slivers)


@lru_cache(maxsize=64)
def _code(semiring: str, dtype: np.dtype, states: int, shape: Shape) -> ChainCode:
    named = SEMIRINGS[semiring]
    recipe, term = named.recipe(Types(dtype, dtype)), tropical.term(*named.ops, dtype)
    ops = ChainOps(recipe.algebra, prepare_op(lambda x: term(x[0], x[1]), (dtype, dtype)), recipe.shortcut)
    if semiring == "log":
        ops = ops._replace(shifting=logspace.shifting(dtype, states))
    if named.selects:
        with_arg = named.recipe(Types(dtype, dtype, np.dtype(np.int32)))
        ops = ops._replace(with_arg=(with_arg.algebra, with_arg.shortcut))
    return ChainCode(ops, shape)
