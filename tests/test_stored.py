"""What users stored with each earlier release opens whole, and gives what it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import hmlp
from hmlp.gkmx import engine, profile
from tests.stored.write import TUNED, use

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/profile.json"))
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_each_release_is_kept():
    kept = {release.name: {path.stem for path in release.glob("*.pickle")} for release in RELEASES}
    assert kept["4931b39"] == {"core", "estimators"}
    assert {"core", "estimators", "reductions"} in kept.values()
    assert {"core", "estimators", "reductions", "indexes"} in kept.values()


@pytest.mark.parametrize(
    ("release", "group"),
    [(release, path.stem) for release in RELEASES for path in sorted(release.glob("*.pickle"))],
    ids=lambda part: getattr(part, "name", part),
)
def test_pickles(release, group):
    if group == "estimators":
        pytest.importorskip("sklearn")
    objects, expected = pickle.loads((release / f"{group}.pickle").read_bytes()), np.load(release / f"{group}.npz")
    assert objects.keys() == set(expected)
    for name, stored in objects.items():
        for copy in (stored, pickle.loads(pickle.dumps(stored))):
            result = use(copy)
            assert result.dtype == expected[name].dtype, name
            np.testing.assert_allclose(result, expected[name], rtol=1e-9, err_msg=name)


@releases
def test_tuning_profile(release, monkeypatch):
    monkeypatch.setenv("HMLP_PROFILE", str(release / "profile.json"))
    monkeypatch.setattr(profile, "_cpu", lambda: json.loads((release / "profile.json").read_text())["cpu"])
    monkeypatch.setattr(profile, "load", profile.load.__wrapped__)
    monkeypatch.setattr(engine, "_runners", {})
    for dtype, ops in TUNED:
        square = np.broadcast_to(np.ones((), dtype), (1000, 1000))
        blocking = hmlp.explain(hmlp.gkmm, "N", "N", square, square, **ops).blocking
        assert (blocking.mr, blocking.kc) == (5, 72)
