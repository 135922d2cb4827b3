"""However code treats its data, a repeated call is right: it is replayed with guards, or not at all."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hmlp import reuse
from hmlp.microkernels.captured import data_address
from hmlp.tape import empty, full, step
from tests.support.replays import as_a_first_call, outcome, replays_so_far

pytestmark = pytest.mark.usefixtures("recording_any_call")


@step
def peak_and_sign(x):
    return float(x.max()), bool(x[0] < 0)


def by_a_step(x, t):
    peak, is_negative = peak_and_sign(x)
    return -x * peak if is_negative else x + t


def by_a_step_that_may_give_none(x, t):
    return x if step(lambda y: y[0] or None)(x) is None else -x


def into_a_new_array(x, t):
    total = full(len(x), t, x.dtype)
    total[::2] += x[1::2]
    np.add.at(total, [0, 0], x[:2])
    return total


def silently(x, t):
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log(x)
    return logs, np.sqrt(x)


def into_an_untracked_array(x, t):
    total = np.zeros(len(x))
    total += x
    return x + total


def at_an_untracked_array(x, t):
    total = np.zeros(1)
    np.add.at(total, [0], x[:1])
    return x + total


def with_a_constant_that_changes(x, t):
    weights = np.zeros(len(x))
    first = x * weights
    weights += 1
    return first + x * weights


def after_an_error(x, t):
    try:
        return x * (1 / x.item(0))
    except ZeroDivisionError:
        return -x


def hidden_from_a_step(x, t):
    return step(lambda y, get: y + get())(empty(0, float).sum(), lambda: x.sum())


def on_another_thread(x, t):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(np.negative, x).result()


def in_a_shape_from_the_data(x, t):
    return x + len(full(((x > 0).sum(),), 0, float))


def after_a_step_that_may_give_its_argument(x, t):
    return x if step(lambda y: y if y.any() else y.copy())(x) is x else -x


REPLAYED = [
    in_a_shape_from_the_data,
    after_a_step_that_may_give_its_argument,
    lambda x, t: x if step(lambda y: complex(y[0]))(x) == 0 else -x,
    lambda x, t: x if step(lambda y: complex(y[0]))(x) != 0 else -x,
    by_a_step,
    by_a_step_that_may_give_none,
    into_a_new_array,
    silently,
    lambda x, t: x * t if x.sum() > t else x - t,
    lambda x, t: np.full(1, len(x[x > 0])) * x,
    lambda x, t: x * max(t, 0.5) * math.sqrt(abs(t)),
    lambda x, t: x[int(x.argmax())] * x.astype("f4").reshape(2, -1).T[::-1],
    lambda x, t: (x * {t: 1}[t], f"{t}" == "0.0"),
]
REFUSED = [
    into_an_untracked_array,
    at_an_untracked_array,
    with_a_constant_that_changes,
    after_an_error,
    hidden_from_a_step,
    on_another_thread,
    lambda x, t: x if step(lambda y: complex(y[0]))(x) in {0} else -x,
    lambda x, t: x + np.float32(1e300),
    lambda x, t: np.zeros(3),
    lambda x, t: bytearray(3),
    lambda x, t: x * np.asarray(x).sum(),
    lambda x, t: x * np.frombuffer(x.data)[0],
    lambda x, t: x * sum(x.flat),
    lambda x, t: x * copy.copy(x),
    lambda x, t: x * (data_address(x) % 8),
    lambda x, t: x * np.float64(1.1) ** x[0],
]


@pytest.mark.parametrize("function", REPLAYED + REFUSED)
def test_a_recording_on_zeros_misleads_no_later_call(function):
    """On zeros, most mistakes would give the right result."""
    call, rng = reuse.reusing(function), np.random.default_rng(0)
    for turn in range(30):
        x, t = (np.zeros(200), 0.0) if turn < 5 else (rng.normal(size=200), float(rng.integers(3)))
        assert outcome(lambda: call(x, t)) == as_a_first_call(lambda: call(x, t))  # noqa: B023
        if turn == 4:
            assert replays_so_far() == (2 if function in REPLAYED else 0)


def test_no_guard_may_follow_a_write_to_out():
    @reuse.reusing
    def call(x, out):
        out += x
        return out if out[0] < 100 else -out

    out = np.zeros(2)
    results = [call(np.full(2, 15.0), out)[0] for _ in range(8)]
    assert results == [15, 30, 45, 60, 75, 90, -105, -120] and not replays_so_far()


def test_an_argument_that_is_not_named_as_an_output_is_written_once():
    @reuse.reusing
    def call(x):
        x += 1

    x = np.zeros(2)
    for _ in range(8):
        call(x)
    assert x.tolist() == [8, 8]
