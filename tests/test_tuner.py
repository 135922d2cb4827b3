"""The tuner, its profile, and the command line."""

import json
import math
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import hmlp
from hmlp import tuner
from hmlp.gkmx import engine, profile

SQUARE = np.random.default_rng(0).random((300, 300), dtype="f4")


@pytest.fixture
def profile_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HMLP_PROFILE", str(tmp_path / "folder" / "profile.json"))
    monkeypatch.setattr(engine, "_runners", {})
    profile.load.cache_clear()
    yield profile.path()
    profile.load.cache_clear()


def blocking():
    return hmlp.explain(hmlp.gkmm, "N", "N", SQUARE, SQUARE).blocking


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "hmlp", *arguments], capture_output=True, text=True)


def test_a_version_1_profile_is_used_and_changes_no_result(profile_file):
    with hmlp.options(blocking=hmlp.Blocking()):
        expected = hmlp.matmul(SQUARE, SQUARE)
    sizes = {"mr": 4, "nr": None, "mc": 20, "nc": None, "kc": 72, "unroll": 2}
    profile_file.parent.mkdir()
    profile_file.write_text(
        json.dumps({"version": 1, "cpu": profile._cpu(), "entries": {"float32 cost=1 fma=1": sizes}})
    )
    assert (blocking().mr, blocking().mc, blocking().kc, blocking().unroll) == (4, 20, 72, 2)
    np.testing.assert_array_equal(hmlp.matmul(SQUARE, SQUARE), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 99'),
        lambda text: text.replace('"cpu": "', '"cpu": "another '),
        lambda text: text.replace("72", "-1"),
        lambda text: text.replace("72", "999999"),
        lambda text: text.replace('"kc"', '"depth"'),
    ],
)
def test_a_damaged_or_foreign_profile_gives_one_warning_and_the_defaults(profile_file, damage):
    default = blocking()
    profile.save({"float32 cost=1 fma=1": hmlp.Blocking(kc=72)})
    profile_file.write_text(damage(profile_file.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert blocking() == blocking() == default
    assert [str(profile_file) in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("gain", "noise", "is_right", "is_kept"),
    [(0.2, 0.01, True, True), (0.2, 0.01, False, False), (0.005, 0, True, False), (0, 0.2, True, False)],
)
def test_the_search_keeps_only_right_candidates_that_beat_the_noise(monkeypatch, gain, noise, is_right, is_kept):
    rng = np.random.default_rng(0)

    def simulated(sizes):
        is_special = sizes.nc == 512
        return 1 - gain * is_special + noise * rng.random(), np.array(is_special and not is_right)

    monkeypatch.setattr(tuner, "_trial", lambda *args: simulated)
    assert tuner.search("float32", {}, math.inf, lambda: None) == hmlp.Blocking(nc=512 if is_kept else None)


def test_tune_saves_what_it_finds_under_the_name_that_the_engine_looks_up(profile_file, monkeypatch):
    monkeypatch.setattr(tuner, "search", lambda *args: hmlp.Blocking(kc=72))
    assert tuner.tune(1000).keys() == tuner.CLASSES.keys()
    for dtype, ops in tuner.CLASSES.values():
        assert hmlp.explain(hmlp.gkmm, "N", "N", *[SQUARE.astype(dtype)] * 2, **ops).blocking.kc == 72
    assert os.listdir(profile_file.parent) == [profile_file.name]


def test_command_line(profile_file):
    assert command("tune", "--seconds", "2").returncode == 0
    assert json.loads(profile_file.read_text())["version"] == 1
    info = command("info")
    assert str(profile_file) in info.stdout and "kc=" in info.stdout and not info.stderr
    assert "--seconds must be a positive number" in command("tune", "--seconds", "nan").stderr
