"""A repeated call must do just what a first call would, whatever has changed since the last."""

import gc
import math
import multiprocessing
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import hmlp
from hmlp import blas, reuse
from hmlp.ops import trace
from hmlp.ops.fingerprint import held_cautions
from hmlp.tape import is_recording
from tests.support.replays import agrees_with_a_first_call, as_a_first_call, outcome, replays_so_far

ODD_NUMBERS = [np.nan, np.inf, -np.inf, 0.0, -0.0, -1.0, 1e300, 1e-300, 5e-324, 1e160, 1e-160, 1e30, 800.0, 0.25]

pytestmark = pytest.mark.usefixtures("recording_any_call")


class Data:
    """Calling it gives a new array, or with no shape a float. If it `is_odd`, a third of them are hostile."""

    def __init__(self, seed=0):
        self.rng, self.is_odd = np.random.default_rng(seed), False

    def __call__(self, *shape, dtype=float):
        rng = self.rng
        values = rng.uniform(0.1, 0.9, shape)
        if self.is_odd and rng.random() < 1 / 3:
            odd, way = rng.choice(ODD_NUMBERS), rng.integers(4)
            with np.errstate(all="ignore"):
                one = np.where(values == values.max(), odd, values)
                values = np.asarray([one, values * odd, values + odd, values.round()][way])
        with np.errstate(all="ignore"):
            return values.astype(dtype) if shape else float(values)


def gaussian(x, y):
    return np.exp(-np.sum((x - y) ** 2))


def captured_values(d):
    gamma, w = d(), d(7)
    kernel = lambda v, i, j: math.exp(-gamma * v) * w[j] / math.sqrt(2 * gamma)
    return hmlp.gkrm("N", "T", d(5, 3), d(7, 3), op2=lambda a, b: (a - b) ** 2, opkernel=kernel)


def branch_on_a_captured_float(d):
    limit = d()
    return hmlp.gkmm("N", "T", d(5, 3), d(7, 3), opkernel=lambda v: v / limit if 0 < limit < 1 else -v)


def captured_indices(d):
    table, places = d(3), (3 * d(7)).clip(-9, 9).round().astype(int) % (3 + d.is_odd)
    out = d(5, 7)
    return hmlp.gkmm("N", "T", d(5, 3), d(7, 3), opkernel=lambda v, i, j: v * table[places[j]], out=out)


def through_a_helper(d):
    scale = partial(lambda v, by: v * by, by=np.float32(d()))
    shift = d()
    return hmlp.gkmm("N", "T", d(5, 3), d(7, 3), opkernel=lambda v, *, by=shift: scale(v) + by)


def into_an_operand(d):
    A = d(6, 6)
    return hmlp.gkmm("N", "N", A, d(6, 6), out=A, accumulate=True)


def into_what_may_overlap(d):
    memory = d(20, 6)
    first = d.rng.integers(7) if d.is_odd else 10
    hmlp.gkmm("N", "N", memory[:6], memory[:6].T, out=memory[first : first + 6], accumulate=True)
    return memory


def into_what_may_be_read_only(d):
    out = d(5, 7)
    out.flags.writeable = not d.is_odd or d.rng.random() < 0.5
    return hmlp.cdist(d(5, 3), d(7, 3), out=out)


def with_itself_or_another(d):
    X = d(9, 3)
    return hmlp.knn(X, X if d.is_odd and d.rng.random() < 0.5 else d(9, 3), 2)


def weighted_vectors(d):
    width, V = d(), d(7, 6)
    return hmlp.pairwise(lambda x, y, i, j: np.exp(-np.sum((x - y) ** 2) / width) * V[j], d(5, 3), d(7, 3), "sum")


def attention(d):
    V = d(7, 6)
    return hmlp.pairwise(lambda q, k, i, j: (q @ k / 8, V[j]), d(7, 5), d(7, 5), "softmax", mask=lambda i, j: j <= i)


def forces(d):
    mass = d(7)
    return hmlp.pairwise(lambda x, y, i, j: mass[j] * (y - x) / (np.sum((y - x) ** 2) + 1e-3), d(7, 3), reduce="sum")


def settings_in_an_array(d):
    settings = d(2) if d.is_odd else np.array([0.5, 2.0])
    return hmlp.pairwise(lambda x, y: settings[0] * (x @ y) + settings.sum(), d(5, 3), d(7, 3))


def in_a_box(d):
    return hmlp.cdist(d(5, 3), d(7, 3), boxsize=d(3) if d.is_odd else np.array([0.5, 1, np.inf]))


class Model:
    offset = 1.0

    def __init__(self, d):
        self.gamma, self.cloud, self.options = d(), SimpleNamespace(mass=d(7)), {"shift": d()}
        self.unused, self.is_on = object(), d.rng.random() < 0.5 or not d.is_odd

    def decay(self, s):
        return np.exp(-self.gamma * s)

    def pull(self, x, y, i, j):
        return self.cloud.mass[j] * self.decay(np.sum((x - y) ** 2)) + self.options["shift"] + self.offset

    @property
    def doubled(self):
        return 2 * self.gamma

    def __bool__(self):
        return bool(self.is_on)


def a_method(d):
    return hmlp.pairwise(Model(d).pull, d(5, 3), d(7, 3), "sum")


def gemm_in_place(d):
    c = d(7, 5).T
    return blas.gemm(d(), d(5, 3), d(3, 7), d(), c, overwrite_c=1), c


CALLS = {
    "gkmm": lambda d: hmlp.gkmm("N", "T", d(5, 3), d(7, 3)),
    "views": lambda d: hmlp.gkmm("T", "N", d(6, 9)[::-2, 1::2], d(4, 7, dtype=">f4")[1:]),
    "vectors": lambda d: hmlp.gkmm("N", "N", d(3), d(3)),
    "stack": lambda d: hmlp.gkmm("N", "T", d(2, 5, 3), d(7, 3), op1=min, op2=hmlp.add, init_v=d()),
    "gkrm": lambda d: hmlp.gkrm("N", "T", d(5, 3), d(7, 3), out=d(5, dtype="f4"), mask=lambda i, j: i < j),
    "matmul": lambda d: hmlp.matmul(d(5, 3), d(3, 7), "min_plus", return_arg=True),
    "cdist": lambda d: hmlp.cdist(d(9, 3), d(10, 3)),
    "cdist of halves": lambda d: hmlp.cdist(d(9, 3, dtype="e"), d(10, 3, dtype="e"), "sqeuclidean"),
    "cdist of a stack": lambda d: hmlp.cdist(d(2, 5, 3), d(7, 3), "cosine"),
    "cdist with weights": lambda d: hmlp.cdist(d(9, 3), d(10, 3), w=d(3)),
    "seuclidean": lambda d: hmlp.cdist(d(9, 3), d(10, 3), "seuclidean"),
    "pdist": lambda d: hmlp.pdist(d(9, 3), hmlp.Metric(min)),
    "kernel_matrix": lambda d: hmlp.kernel_matrix(d(5, 3), d(7, 3), "poly", gamma=d(), coef0=d()),
    "kernel_sum": lambda d: hmlp.kernel_sum(d(5, 3), d(7, 3), d(7), gamma=d()),
    "kernel_sum in float32": lambda d: hmlp.kernel_sum(d(5, 3, dtype="f4"), gamma=d(), exclude_self=True),
    "log weights": lambda d: hmlp.kernel_sum(d(5, 3), d(7, 3), d(7, 2), log_weights=d(7), gamma=0.5),
    "blocks": lambda d: hmlp.kernel_sum(d(5, 3), d(7, 3), d(7), blocks=[(slice(2), slice(1, 6)), (slice(5), slice(2))]),
    "means": lambda d: hmlp.kernel_sum(d(5, 3), d(7, 3), d(7), gamma=d(7), normalize=True),
    "kernel_logsumexp": lambda d: hmlp.kernel_logsumexp(d(5, 3), d(7, 3), d(7) - 0.5, gamma=d()),
    "KernelOperator": lambda d: hmlp.KernelOperator(d(7, 3), gamma=d(), shift=0.5).H @ d(7),
    "knn": lambda d: hmlp.knn(d(9, 3), d(10, 3), 3),
    "nearest": lambda d: hmlp.knn(d(33, 3, dtype="f4"), metric="cosine"),
    "radius_neighbors": lambda d: hmlp.radius_neighbors(d(9, 3, dtype="f4"), radius=d()),
    "pairwise": lambda d: hmlp.pairwise(gaussian, d(5, 3), d(7, 3)),
    "argmax": lambda d: hmlp.pairwise(gaussian, d(5, 3), d(7, 3), "argmax"),
    "top k": lambda d: hmlp.pairwise(gaussian, d(5, 3), d(7, 3), hmlp.TopK(2)),
    "histogram": lambda d: hmlp.pairwise(gaussian, d(5, 3), d(7, 3), hmlp.Histogram([0, 0.5, 0.7 + d.is_odd / 9, 1])),
    "scan": lambda d: hmlp.scan(d(3), d(3, 3), d(6, 3), return_path=True),
    "scan of a stack": lambda d: hmlp.scan(d(3), d(3, 3, dtype="f4"), d(2, 6, 3), "log"),
    "closure": lambda d: hmlp.closure(d(6, 6), "max_min"),
    "shortest_paths": lambda d: hmlp.shortest_paths(d(6, 6), directed=False, return_predecessors=True),
    "symm": lambda d: blas.symm(d(), d(5, 5), d(5, 3), d(), d(5, 3)),
    "syrk": lambda d: blas.syrk(d(), d(5, 3)),
    "trsm": lambda d: blas.trsm(d(), d(5, 5), d(5, 3)),
    **{
        call.__name__: call
        for call in (
            *(captured_values, branch_on_a_captured_float, captured_indices, through_a_helper),
            *(into_an_operand, into_what_may_overlap, into_what_may_be_read_only, with_itself_or_another),
            *(weighted_vectors, attention, forces, settings_in_an_array, in_a_box, a_method, gemm_in_place),
        )
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_gives_the_bits_the_errors_and_the_warnings_of_a_first_one(name):
    data = Data()
    with np.errstate(all="ignore") if name in ("captured_indices", "through_a_helper") else np.errstate():
        replayed = [agrees_with_a_first_call(CALLS[name], data) for _ in range(6)]
        assert replayed == [False] * 3 + [True] * 3
        for turn in range(int(os.environ.get("HMLP_REUSE_TURNS", 60))):
            data.is_odd = turn % 4 != 3  # A plain call now and then keeps its replay in use.
            agrees_with_a_first_call(CALLS[name], data)


@pytest.mark.parametrize("name", ["cdist", "kernel_sum", "kernel_logsumexp", "knn", "forces", "gemm_in_place"])
def test_a_replay_recorded_on_hostile_data_serves_only_data_like_it(name):
    for seed in range(8):
        reuse.forget()
        data = Data(seed)
        for turn in range(14):
            data.is_odd = turn < 7
            agrees_with_a_first_call(CALLS[name], data)


def repeat(call, times=5):
    """The last result, which must have been replayed."""
    for _ in range(times):
        before, result = replays_so_far(), call()
    assert replays_so_far() == before + 1
    return result


SCALE, TABLE, POWER = 2.0, np.arange(4.0), 1


def of_globals(v, i, j):
    return (SCALE * v + TABLE[j]) ** POWER


def test_changed_globals_and_changed_code_are_seen():
    global SCALE, TABLE, POWER
    A = np.ones((4, 1))
    first_row = lambda: hmlp.gkmm("N", "T", A, A, opkernel=of_globals)[0].tolist()
    assert repeat(first_row) == [2, 3, 4, 5]
    SCALE = 3.0
    assert first_row() == repeat(first_row) == [3, 4, 5, 6]
    TABLE[0] = 7
    assert first_row() == [10, 4, 5, 6]
    TABLE = np.zeros(4)
    assert first_row() == [3, 3, 3, 3]
    POWER = 2
    assert first_row() == repeat(first_row) == [9, 9, 9, 9]
    of_globals.__code__ = (lambda v, i, j: -v).__code__
    assert first_row() == [-1, -1, -1, -1]


def helper(model):
    return model.gamma


@pytest.mark.parametrize(
    "op",
    [
        lambda model: lambda v: v * model.doubled,
        lambda model: lambda v: v * helper(model),
        lambda model: lambda v: v * model.offset if model else -v,
        lambda model: lambda v: v * model.__dict__["gamma"] + model.offset,
        lambda model: lambda v: v * len(f"{model.gamma}"),
        lambda model: lambda v: v * len(model.cloud.mass.nonzero()[0]) + model.offset,
    ],
)
def test_whatever_an_op_takes_from_an_object_is_seen(op):
    """At first all the models are alike, so only the recording can tell what the op depends on."""
    X, hostile = Data()(5, 3), Data(1)
    hostile.is_odd = True
    for turn in range(24):
        model = Model(Data() if turn < 7 else hostile)
        call = partial(hmlp.gkmm, "N", "T", X, X, opkernel=op(model))
        assert outcome(call) == as_a_first_call(call)


def test_the_sign_of_a_captured_zero_is_seen():
    A = np.ones((1, 1))
    signed = lambda zero: hmlp.gkmm("N", "N", A, A, opkernel=lambda v: np.copysign(v, zero)).item()
    assert repeat(lambda: signed(0.0)) == 1
    assert signed(-0.0) == -1


def test_complex_factors_that_become_zero_leave_their_matrices_unread():
    A = np.full((2, 2), np.nan, complex)
    for factor in [2j] * 5 + [0j]:
        product = blas.gemm(np.array(factor), A, A, np.array(factor), A.copy())
    assert (product == 0).all()


def test_an_error_that_names_a_captured_float_names_the_present_one():
    def call(d):
        limit = d()

        def checked(v):
            if v > 5:
                raise ValueError(limit)
            return v * limit

        return hmlp.gkmm("N", "N", d(2, 2) + 9 * d.is_odd, d(2, 2) + 1, opkernel=checked, out=d(2, 2))

    data = Data()
    for turn in range(12):
        data.is_odd = turn > 8
        agrees_with_a_first_call(call, data)


@pytest.mark.parametrize("name", ["kernel_matrix", "kernel_sum", "kernel_logsumexp"])
def test_a_new_gamma_is_not_traced_again_even_without_a_replay(name, monkeypatch):
    data = Data()
    CALLS[name](data)
    monkeypatch.setattr(trace, "_attempt", None)
    CALLS[name](data)


@pytest.mark.parametrize("name", ["captured_values", "weighted_vectors", "a_method"])
def test_a_new_captured_float_is_not_traced_again(name, monkeypatch):
    data = Data()
    repeat(lambda: CALLS[name](data))
    monkeypatch.delattr(trace, "_attempt")
    repeat(lambda: CALLS[name](data))


def test_a_gamma_that_starts_to_change_late_is_soon_replayed_too():
    X, gammas = Data()(5, 3), iter(np.linspace(1, 2, 9).tolist())
    repeat(lambda: hmlp.kernel_sum(X, gamma=0.5))
    repeat(lambda: hmlp.kernel_sum(X, gamma=next(gammas)))


def test_an_index_replays_its_searches_until_it_grows():
    data = Data()
    Y = data(30, 3)
    index = hmlp.Neighbors(Y)
    for _ in range(2):
        for turn in range(12):
            data.is_odd, X, radius = turn > 7, data(4, 3), data()
            assert outcome(partial(index.knn, X, 3)) == as_a_first_call(partial(hmlp.knn, X, Y, 3))
            within = partial(hmlp.radius_neighbors, X, Y, radius=radius)
            assert outcome(partial(index.radius, X, radius)) == as_a_first_call(within)
        search, data.is_odd = weakref.ref(index._index.search(Y)), False
        assert [record.hits >= 5 for record in search().records.values()] == [True, True]
        index.add(more := data(5, 3))
        Y = np.vstack([Y, more])
    del index
    assert search() is None


def test_an_index_sees_what_its_metric_captured():
    scale, X = np.ones(3), np.eye(3)
    index = hmlp.Neighbors(X, lambda x, y: np.sum(scale * abs(x - y)))
    for turn in range(6):
        scale[:] = turn
        assert index.knn(X, 2)[0][0, 1] == 2 * turn


def test_results_are_new_arrays():
    X = Data()(9, 3)
    for call in (lambda: hmlp.cdist(X), lambda: hmlp.kernel_sum(X), lambda: hmlp.knn(X)[1]):
        first, second = repeat(call), call()
        assert not np.shares_memory(first, second) and second.flags.writeable


def test_a_call_that_warns_warns_every_time():
    A = np.ones((2, 2), bool)
    for _ in range(8):
        with pytest.warns(UserWarning, match="the terms are bools") as caught:
            hmlp.gkmm("N", "N", A, A, dtype=int)
        assert [each.filename for each in caught] == [__file__]


def test_a_warning_that_was_held_back_from_earlier_calls_is_given():
    A = np.ones((2, 2), bool)
    with held_cautions():
        for _ in range(5):
            hmlp.gkmm("N", "N", A, A, dtype=int)
    with pytest.warns(UserWarning, match="the terms are bools"):
        hmlp.gkmm("N", "N", A, A, dtype=int)


def test_numpys_error_modes_hold_in_a_replay():
    X = np.full((1, 1), 100, np.float16)
    call = lambda scale: hmlp.cdist(X * scale, -X, "sqeuclidean")
    repeat(lambda: call(1))
    for mode in ("raise", "ignore", "warn"):
        with np.errstate(over=mode):
            assert outcome(lambda: call(3)) == as_a_first_call(lambda: call(3))


def test_options_and_explain_are_not_bypassed(capsys):
    X, w = Data()(300, 3).astype(np.float32), Data()(300).astype(np.float32)
    call = lambda: hmlp.kernel_sum(X[:20], X, w)
    usual = repeat(call)
    with hmlp.options(blocking=hmlp.Blocking(mr=1, mc=1)):  # It regroups the sum.
        assert outcome(call) == as_a_first_call(call) == outcome(lambda: repeat(call)) != outcome(lambda: usual)
    for _ in range(6):
        with hmlp.options(progress=True):
            call()
        assert "hmlp" in capsys.readouterr().err
    assert hmlp.explain(hmlp.kernel_sum, X[:20], X, w).vectorized


def test_a_changed_thread_limit_is_seen():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    if hmlp.gkmx.settings.current().threads < 2:
        pytest.skip("there is one thread")
    A = np.ones((200, 200))
    repeat(lambda: hmlp.gkmm("N", "N", A, A))
    with threadpoolctl.threadpool_limits(1):
        before = replays_so_far()
        assert (hmlp.gkmm("N", "N", A, A) == 200).all() and replays_so_far() == before


def test_no_array_of_the_callers_is_kept_alive():
    def call():
        X, V, out, gamma = np.ones((7, 3)), np.ones(7), np.ones(7), next(gammas)
        hmlp.gkrm("N", "T", X, X, opkernel=lambda v, i, j: gamma * v * V[j], out=out)
        references.extend(map(weakref.ref, (X, V, out)))

    references, gammas = [], iter(np.linspace(1, 2, 9).tolist())
    repeat(call)
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_too_many_kinds_of_call_are_not_recorded_over_and_over():
    recordings = []

    @reuse.reusing
    def scaled(x, kind):
        recordings.append(is_recording())
        return x * kind

    for kind in np.random.default_rng(0).integers(reuse.MAX_KEYS + 99, size=20_000).tolist():
        assert scaled(np.ones(1), kind) == kind
    assert len(reuse._records) <= reuse.MAX_KEYS
    assert 0 < sum(recordings) < 500


def test_threads_share_replays():
    def work(seed):
        data = Data(seed)
        for turn in range(40):
            data.is_odd = turn % 5 == 4
            for name in ("knn", "captured_values", "into_an_operand"):
                found.append((seed, turn, name, quietly(name, data)))

    def quietly(name, data):
        try:
            return [np.asarray(x).tobytes() for x in CALLS[name](data)]
        except (ValueError, ArithmeticError) as error:
            return str(error)

    found = []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert replays_so_far()
    together, found = sorted(found), []
    as_a_first_call(lambda: [work(seed) for seed in range(4)])
    assert together == sorted(found)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_replays_on_threads_of_its_own():
    def call():
        with hmlp.options(threads=2):
            return hmlp.gkmm("N", "N", A, A)

    A = np.ones((200, 200))
    repeat(call)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int((repeat(call, 1) != 200).any())))
    child.start()
    child.join(60)
    assert child.exitcode == 0
