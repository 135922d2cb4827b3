"""`scan` against its recurrence, written with NumPy's broadcasting and Python's integers."""

import itertools
import re
import signal
import threading
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import hmlp
from hmlp import scan
from hmlp.gkmx.chains import runner
from hmlp.jit import compiler, cpu
from hmlp.microkernels import link
from hmlp.ops.algebra import prepare_op
from hmlp.semirings import logspace

inf = np.inf
seeds = st.integers(0, 2**32 - 1)
# The reduction, the term and the identity.
SEMIRINGS = {
    "plus_times": (np.add, np.multiply, 0),
    "min_plus": (np.minimum, np.add, inf),
    "max_plus": (np.maximum, np.add, -inf),
    "max_times": (np.maximum, np.multiply, -inf),
    "min_max": (np.minimum, np.maximum, inf),
    "max_min": (np.maximum, np.minimum, -inf),
    "or_and": (np.logical_or, np.logical_and, False),
    "log": (np.logaddexp, np.add, -inf),
}
SELECTING = [name for name in SEMIRINGS if name not in ("plus_times", "log")]
TINY = hmlp.Blocking(mr=2, nr=3)


@np.errstate(all="ignore")
def recurrence(start, A, weights, semiring):
    fold, term, _ = SEMIRINGS[semiring]
    v = []
    for row in weights:
        v.append(term(fold.reduce(term(v[-1][:, None], A), axis=0) if v else start, row))
    return np.array(v).reshape(weights.shape)


@np.errstate(all="ignore")
def backtrack(v, A, semiring):
    fold, term, identity = SEMIRINGS[semiring]
    path = []
    for row in v[::-1]:
        scores = term(row, A[:, path[0]]) if path else row
        if (scores == identity).all():
            return np.full(len(v), -1)
        path.insert(0, scores.argmin() if fold is np.minimum else scores.argmax())
    return np.array(path, np.int64)


def model(seed, states, *shape, dtype="f8"):
    rng = np.random.default_rng(seed)
    return [np.log(rng.random(each)).astype(dtype) for each in (states, (states, states), (*shape, states))]


@pytest.mark.parametrize("semiring", SELECTING)
@settings(max_examples=60)
@given(seeds, st.integers(1, 10), st.lists(st.integers(0, 6), max_size=11), st.sampled_from([0, 0.02]))
def test_ties_missing_moves_and_nan(semiring, seed, states, lengths, odd):
    rng = np.random.default_rng(seed)

    def draw(*shape):
        x = rng.choice([0.0, 1, 2, 3, SEMIRINGS[semiring][2]], shape)
        return np.where(rng.random(shape) < odd, rng.choice([np.nan, inf, -inf, -1], shape), x)

    starts, A, weights = draw(len(lengths), states), draw(states, states), [draw(T, states) for T in lengths]
    with hmlp.options(blocking=TINY, threads=3), pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "THREAD_TERMS", 1)
        results = scan(starts, A, weights, semiring, return_path=True)
    for start, each, (v, path) in zip(starts, weights, results, strict=True):
        assert_array_equal(v, recurrence(start, A, each, semiring))
        assert v.dtype == (bool if semiring == "or_and" else float)
        assert_array_equal(path, backtrack(v, A, semiring), strict=True)


def test_the_path_is_the_best_of_all():
    start, A, weights = model(0, 3, 6)

    def score(path):
        return start[path[0]] + A[path[:-1], path[1:]].sum() + weights[range(6), path].sum()

    paths = list(itertools.product(range(3), repeat=6))
    assert tuple(scan(start, A, weights, return_path=True)[1]) == max(paths, key=score)
    assert_allclose(*map(np.logaddexp.reduce, (scan(start, A, weights, "log")[-1], list(map(score, paths)))))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@settings(max_examples=80)
@given(seeds, st.integers(1, 10), st.integers(1, 5), st.sampled_from([1, 40, 3000]), st.sampled_from([0, 0.5]))
def test_log_is_accurate_however_far_apart_the_terms_lie(dtype, seed, states, chains, spread, missing):
    rng = np.random.default_rng(seed)
    start, A, weights = (spread * x for x in model(seed, states, chains, 8, dtype=dtype))
    for x in (start, A, weights):
        x[rng.random(x.shape) < missing] = -inf
    with hmlp.options(blocking=TINY):
        v = scan(start, A, weights, "log")
    assert v.dtype == dtype
    tolerance = 16 * np.finfo(dtype).eps
    for got, each in zip(v, weights, strict=True):
        want = recurrence(start.astype("f8"), A, each, "log")
        assert_allclose(got, want, rtol=tolerance, atol=tolerance * min(10 * spread, 700))


@pytest.mark.parametrize("bad", [np.nan, inf])
@pytest.mark.parametrize("where", range(3))
def test_log_propagates_nan_and_inf(bad, where):
    arguments = model(1, 5, 4)
    arguments[1][1, 2] = -inf
    arguments[where].flat[1] = bad
    assert_allclose(scan(*arguments, "log"), recurrence(*arguments, "log"), rtol=1e-14)


@pytest.mark.parametrize(("isa", "states"), [*((isa, 37) for isa in cpu.ISAS), (None, 1), (None, 3), (None, 128)])
def test_each_cpus_tiles(monkeypatch, isa, states):
    shaped = cpu.host()._replace(isa=cpu.ISAS.get(isa, cpu.host().isa))
    monkeypatch.setattr(cpu, "host", lambda: shaped)
    start, A, weights = model(2, states, 5, 4)
    v, paths = scan(start, A, weights, return_path=True)
    assert_array_equal(v, [recurrence(start, A, each, "max_plus") for each in weights])
    assert_array_equal(paths, [backtrack(each, A, "max_plus") for each in v])
    assert_allclose(scan(start, A, weights, "log"), [recurrence(start, A, x, "log") for x in weights], atol=1e-13)


@pytest.mark.parametrize("isa", cpu.ISAS)
def test_the_link_compiles_for_each_cpu_without_a_library_call(isa):
    dtype = np.dtype("f4")
    weigh, (_, factor, unshift) = prepare_op(lambda x: x[0] + x[1], (dtype, dtype)), logspace.shifting(dtype, 5)
    routine = link.generate(link.LinkCode(dtype, 8, weigh.graph, None, factor.graph, unshift.graph))
    calls = re.findall(r"^\t(?:callq|bl|blr)\t(.*)", compiler.assembly(routine, cpu.ISAS[isa].target), re.MULTILINE)
    assert len(calls) == 1 and calls[0][0] in "*x"  # The exact micro-kernel, by its address.


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f4", "c8", "c16"])
def test_plus_times_in_any_dtype(dtype):
    rng = np.random.default_rng(3)
    start, A, weights = (rng.integers(-1, 2, (*shape, 2)) @ [1, 1j] for shape in ((7,), (7, 7), (5, 4, 7)))
    start, A, weights = ((x if dtype[0] == "c" else x.real).astype(dtype) for x in (start, A, weights))
    want = [start * weights[:, 0]]
    for t in range(1, 4):
        want.append(want[-1] @ A * weights[:, t])
    assert_array_equal(scan(start, A, weights, "plus_times"), np.stack(want, axis=1), strict=True)


@pytest.mark.parametrize(("semiring", "sign"), [("min_plus", 1), ("max_plus", -1)])
def test_integers_keep_their_infinity_and_saturate(semiring, sign):
    none8, none16 = (np.iinfo(kind).max if sign > 0 else np.iinfo(kind).min for kind in ("i1", "i2"))
    start, A = np.int8([0, none8]), np.int8([[none8, sign * 100], [sign * 100, none8]])
    v, path = scan(start, A, np.zeros((3, 2), ">i2"), semiring, return_path=True)
    assert_array_equal(v, np.int16([[0, none16], [none16, sign * 100], [sign * 200, none16]]), strict=True)
    assert path.tolist() == [0, 1, 0]
    v, path = scan(start, A, np.zeros((3, 2), "i1"), semiring, return_path=True)
    assert v[-1].tolist() == [none8, none8] and path.tolist() == [-1, -1, -1]
    assert scan(start, A, np.zeros((2, 2)), semiring).tolist() == [[0, sign * inf], [sign * inf, sign * 100]]
    assert scan([0.0], [[0.0]], np.int8([[1], [none8]]), semiring).tolist() == [[1], [sign * inf]]


def test_dtypes():
    start, A, weights = model(4, 3, 50, dtype="f2")
    want = recurrence(start.astype("f4"), A, weights, "max_plus").astype("f2")
    assert_array_equal(scan(start, A, weights), want, strict=True)
    assert_array_equal(scan([0], [[2]], [[1], [127]], "log"), [[1.0], [130.0]], strict=True)
    members = [weights, weights.astype("f8"), weights[:7].astype("f4"), weights[1:]]
    starts = np.stack([start, 2 * start, 3 * start, 4 * start])
    for first, member, v in zip(starts, members, scan(starts, A, members), strict=True):
        assert_array_equal(v, scan(first, A, member), strict=True)


def test_input_as_people_hold_it():
    arguments = model(5, 5, 9)
    want = scan(*arguments, return_path=True)
    for held in (
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype(">f8"),
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.frombuffer(b"." + x.tobytes(), offset=1).reshape(x.shape),
        lambda x: pd.DataFrame(x) if x.ndim == 2 else pd.Series(x),
    ):
        assert_equal(scan(*map(held, arguments), return_path=True), want)
    assert_equal(scan(*arguments[:2], [pd.DataFrame(arguments[2])] * 2, return_path=True), [want] * 2)
    assert_equal(arguments, model(5, 5, 9))


def test_starts_broadcast_over_a_stack():
    _, A, weights = model(6, 4, 2, 3, 5)
    starts = weights[:, :1, 0]
    v, paths = scan(starts, A, weights, return_path=True)
    for i, j in np.ndindex(2, 3):
        assert_equal((v[i, j], paths[i, j]), scan(starts[i, 0], A, weights[i, j], return_path=True))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (0, 4, 3), (2, 0, 3)])
def test_empty(shape):
    v, path = scan(np.zeros(shape[-1]), np.zeros(shape[-1:] * 2), np.zeros(shape), return_path=True)
    assert v.shape == shape
    assert_array_equal(path, np.full(shape[:-1], -1), strict=True)
    assert scan([0], [[0]], []) == []


@pytest.mark.parametrize("semiring", ["max_plus", "log"])
def test_threads_neighbours_and_pauses_change_no_bit(monkeypatch, semiring):
    start, A, weights = (300 * x for x in model(7, 21, 40, 12))
    members, path = [each[: n % 13] for n, each in enumerate(weights)], semiring != "log"
    alone = [scan(start, A, each, semiring, return_path=path) for each in members]
    monkeypatch.setattr(runner, "THREAD_TERMS", 1)
    monkeypatch.setattr(runner, "launch", launches := mock.Mock(wraps=runner.launch))
    for threads, budget in (1, runner.BUDGET), (3, runner.BUDGET), (3, 1):
        monkeypatch.setattr(runner, "BUDGET", budget)
        with hmlp.options(threads=threads):
            assert_equal(scan(start, A, members, semiring, return_path=path), alone)
    workers = [call.args[2] for call in launches.call_args_list]
    assert set(workers) == {1, 3} and len(workers) > 12


@pytest.mark.parametrize("semiring", ["max_plus", "log"])
@pytest.mark.parametrize("lengths", [[6], [2, 6, 0, 6, 1]])
def test_threads_share_each_product_of_a_large_matrix(monkeypatch, semiring, lengths):
    start, A, weights = (300 * x for x in model(9, 23, 5, 6))
    weights[0, 3, 4] = np.nan
    members, path = [each[:length] for each, length in zip(weights, lengths, strict=False)], semiring != "log"
    with hmlp.options(threads=3, blocking=TINY):
        whole = scan(start, A, members, semiring, return_path=path)
        monkeypatch.setattr(runner, "PART_BYTES", 1)
        monkeypatch.setattr(runner, "launch", launches := mock.Mock(wraps=runner.launch))
        assert_equal(scan(start, A, members, semiring, return_path=path), whole)
    assert [call.args[2] for call in launches.call_args_list].count(3) >= 5


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_chain_that_would_take_minutes(threads):
    A, weights = np.zeros((4000, 4000), "i1"), np.zeros((500_000, 4000), "i1")
    before = scan(A[0], A, weights[:2])
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), hmlp.options(threads=threads):
            timer.start()
            scan(A[0], A, weights)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert_array_equal(scan(A[0], A, weights[:2]), before)


def test_errors():
    start, A, weights = model(8, 3, 4)
    for arguments, message in (
        ((start, A, weights, "viterbi"), "semiring must be one of plus_times, min_plus"),
        ((start, A[:2], weights), r"A must be one square matrix.*\(2, 3\)"),
        ((start, A[None], weights), "A must be one square matrix"),
        ((start, A, weights.T), r"weights has shape \(3, 4\).*\(T, 3\) or \(\.\.\., T, 3\), or a list"),
        ((start, A, start), r"weights has shape \(3,\)"),
        ((start, A, [weights, weights[None]]), r"weights\[1\] has shape \(1, 4, 3\)"),
        ((start[:1], A, weights), r"start has shape \(1,\).*must have shape \(3,\)$"),
        ((0, A, weights), r"start has shape \(\)"),
        ((A, A, [weights] * 2), r"start has shape \(3, 3\).*broadcasts to \(2, 3\)"),
    ):
        with pytest.raises(ValueError, match=message):
            scan(*arguments)
    with pytest.raises(ValueError, match=r"return_path needs .*\(min_plus, max_plus, .*or_and\), not 'log'"):
        scan(start, A, weights, "log", return_path=True)
    with pytest.raises(TypeError, match="weights is complex"):
        scan(start, A, 1j * weights)
    with pytest.raises(MemoryError):
        scan(start, A, np.broadcast_to(start, (10**13, 3)))
