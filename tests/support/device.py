"""What the tests of the GPU back end share. `cp` is CuPy if there is a GPU, and else the simulator."""

import platform
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hmlp.cuda.tiling import Tiling

HAS_GPU = bool(find_spec("cupy")) and import_module("cupy").cuda.is_available()
CAN_SIMULATE = (sys.platform, platform.machine()) == ("linux", "x86_64") and bool(shutil.which("g++"))

cp = import_module("cupy" if HAS_GPU else "tests.support.simulator")

needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="the simulator has no streams, and is slow")

# Small enough that small problems cross every boundary.
TINY = [
    Tiling(8, 4, 2, 4, 4),
    Tiling(4, 8, 4, 8, 2, stages=1),
    Tiling(4, 2, 2, 2, 2, stages=0),
    Tiling(2, 1, 1, 1, 8, vector=1),
]
SPLIT = [
    Tiling(8, 16, 2, 2, 4, split_k=3, split_n=2),
    Tiling(4, 8, 1, 1, 2, stages=1, split_n=3),
    Tiling(4, 4, 2, 1, 2, stages=0, split_k=2),
]


def label(value):
    return "-".join(map(str, value)) if isinstance(value, Tiling) else None


def numbers(*shape, dtype=np.float32, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def points(count, width, dtype="f4"):
    return np.random.default_rng([count, width]).random((count, width)).astype(dtype)


def sent(x):
    if isinstance(x, list) and x and isinstance(x[0], np.ndarray):
        return list(map(sent, x))
    return cp.asarray(x) if isinstance(x, np.ndarray) else x


def fetched(x):
    """A result, all of whose arrays must be on the device."""
    return type(x)(map(fetched, x)) if isinstance(x, tuple | list) else x.get()


def same(got, want, rtol=0.0, atol=0.0):
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for member, other in zip(got, want, strict=True):
            same(member, other, rtol, atol)
        return
    assert isinstance(got, cp.ndarray)
    if rtol:
        assert_allclose(got.get(), np.asarray(want), rtol, atol, strict=True)
    else:
        assert_array_equal(got.get(), np.asarray(want), strict=True)


def check_with_host(function, *args, rtol=0.0, atol=0.0, **keywords):
    got = function(*map(sent, args), **{name: sent(value) for name, value in keywords.items()})
    same(got, function(*args, **keywords), rtol, atol)
