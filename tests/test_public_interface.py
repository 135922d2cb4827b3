"""Pins the public names and signatures to docs/reference.md. What is listed there may grow, and never break."""

import inspect
import pickle
import re
from pathlib import Path

import pytest

import hmlp
import hmlp.blas
import hmlp.estimators

pytest.importorskip("dask")

MODULES = [hmlp, hmlp.blas, hmlp.distributed, hmlp.estimators]
CONSTANTS = {"opN", "opT", "opC", "add", "mul", "PerformanceWarning"}


def spelled(name, function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return name + re.sub(r"<built-in function (\w+)>", r"\1", str(inspect.Signature(parameters)))


def signatures():
    for module in MODULES:
        for name in sorted(set(module.__all__) - CONSTANTS):
            yield spelled(f"{module.__name__}.{name}", getattr(module, name))
    for cls in (hmlp.Neighbors, *(getattr(hmlp.estimators, name) for name in hmlp.estimators.__all__)):
        for name, member in vars(cls).items():
            if inspect.isfunction(member) and not name.startswith("_") and not name.endswith("_request"):
                yield spelled(f"{cls.__name__}.{name}", member)


def test_signatures_are_those_of_the_reference():
    page = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()
    listed = "".join(re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    assert sorted(re.sub(r"\n +", " ", listed).splitlines()) == sorted(signatures())


def test_constants():
    assert CONSTANTS <= set(hmlp.__all__)
    assert (hmlp.add(2, 3), hmlp.mul(2, 3)) == (5, 6)
    assert [hmlp.gkmm(flag, hmlp.opN, [[1j]], [[1]]).item() for flag in (hmlp.opN, hmlp.opT, hmlp.opC)] == [1j, 1j, -1j]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_pickles_name_classes_by_their_public_path(module):
    classes = [member for name in module.__all__ if inspect.isclass(member := getattr(module, name))]
    assert [pickle.dumps(cls, 0).split()[0] for cls in classes] == [f"c{module.__name__}".encode()] * len(classes)
