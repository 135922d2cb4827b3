"""A short run of the fuzzer, and the faults that longer runs found."""

import collections
import functools

import numpy as np
import pytest

import hmlp
from tests.support import fuzz, fuzz_captured


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_random_ops_agree_with_the_references(first):
    tally = collections.Counter()
    reports = [fuzz.run(seed, tally) for seed in range(first, first + 15)]
    assert not any(reports), "\n\n".join(filter(None, reports))
    assert tally["cases"] > 5000


def test_the_fuzzer_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(hmlp, "gkmm", lambda *args, **ops: hmlp.gkmm_ref(*args[:3], args[3][:, ::-1], **ops))
    assert any(" is np." in (fuzz.run(seed, collections.Counter()) or "") for seed in range(10))


def test_ops_on_captured_objects_agree_with_python_or_are_refused():
    tally = collections.Counter()
    reports = [fuzz_captured.run(seed, tally, compiled=seed % 40 == 0) for seed in range(400)]
    assert not any(reports), "\n\n".join(filter(None, reports))
    assert tally["cases"] > 1000 and fuzz_captured.mostly_values(tally)


def test_the_references_agree_with_python_on_captured_objects(monkeypatch):
    monkeypatch.setattr(fuzz_captured, "interpreted", lambda op: fuzz_captured.whole(hmlp.gkmm_ref, op))
    tally = collections.Counter()
    reports = [fuzz_captured.run(seed, tally) for seed in range(20)]
    assert not any(reports), "\n\n".join(filter(None, reports))
    assert fuzz_captured.mostly_values(tally)


def test_the_fuzzer_notices_a_stale_captured_value(monkeypatch):
    monkeypatch.setattr(fuzz_captured, "interpreted", functools.cache(fuzz_captured.interpreted))
    assert any("n()" in (fuzz_captured.run(seed, collections.Counter()) or "") for seed in range(100))


def outer(op, a, b):
    return hmlp.gkmm("N", "N", np.asarray(a)[:, None], np.asarray(b)[None], op2=op).tolist()


def test_a_returned_constant_is_not_confused_with_an_earlier_one():
    assert outer(lambda a, b: a if a < 7.5 else -2.5, [1.0, 9.0], [0.0]) == [[1.0], [-2.5]]


def test_python_complex_numbers_divide_as_in_python():
    want = [[complex(x) / (2 - 3j)] for x in range(9)]
    assert outer(lambda a, b: complex(a) / (2 - 3j), range(9), [0]) == want


def test_a_python_int_reaches_float32_through_float64():
    x = 2**62 + 2**38 + 1
    assert outer(lambda a, b: np.float32(int(a)), [x], [0]) == [[np.float32(x)]]


def test_an_untraceable_op_keeps_pythons_bools_and_signed_zeros():
    def op(a, b):
        for _ in range(int(a)):
            pass
        return (bool(a) + bool(b)) * np.copysign(1.0, a % -2.5)

    with pytest.warns(hmlp.PerformanceWarning):
        assert outer(op, [5.0], [1.0]) == [[-2.0]]


def test_python_compares_its_ints_and_floats_exactly():
    def op(a, b):
        x, y = int(a), float(b)
        return (x < y) + 2 * (x == y) + 4 * (x <= y) + 8 * (y < x) + 16 * (x != y) + 32 * (y < 2**53 + 1)

    ints = [-(2**63), 1 - 2**63, 0, 2**53, 2**53 + 1, 2**53 + 3, 2**63 - 1]
    floats = [*map(float, ints), 0.5, np.inf, np.nan]
    assert outer(op, ints, floats) == [[op(x, y) for y in floats] for x in ints]
