"""Products of 8-bit integers are exact on every family of dot instructions that this CPU can run."""

import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import hmlp
from hmlp.gkmx import dots, job
from hmlp.jit import cpu
from tests.support.problems import blockings, seeds

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# name: the tiles' shape, the target, and what its inner loop must have
FAMILIES = {
    "SSE2": ("sse2", cpu.Target(X86, "x86-64", "+sse2"), r"\tpmaddwd\t"),
    "AVX2": ("avx2", cpu.Target(X86, "haswell", "+avx2"), r"vpmaddwd\t.*ymm"),
    "AVX-VNNI": ("avx2", cpu.Target(X86, "haswell", "+avx2,+avxvnni"), r"\{vex\}\tvpdpbusd\t.*ymm"),
    "AVX-512": ("avx512", cpu.Target(X86, "skylake-avx512", "+avx512bw"), r"vpmaddwd\t.*zmm"),
    "AVX-512 VNNI": ("avx512", cpu.Target(X86, "skylake-avx512", "+avx512bw,+avx512vnni"), r"vpdpbusd\t.*zmm"),
    "Arm": ("neon", cpu.Target(ARM, "generic", "-dotprod"), r"\t(mla|smlal2?)\tv"),
    "Arm dotprod": ("neon", cpu.Target(ARM, "generic", "+dotprod"), r"\tsdot\tv"),
}
SIGNS = [("i1", "i1"), ("u1", "u1"), ("i1", "u1"), ("u1", "i1")]


def pretend(patch, family):
    isa, target, _ = FAMILIES[family]
    machine = cpu.host()._replace(isa=cpu.ISAS[isa], target=target)
    patch.setattr(cpu, "host", lambda: machine)
    patch.setattr(job, "host", lambda: machine)
    patch.setattr(dots, "LEAST_TERMS", 0)


@pytest.fixture(params=FAMILIES)
def family(request, monkeypatch):
    host, target = cpu.host().target, FAMILIES[request.param][1]
    wanted = [feature[1:] for feature in target.features.split(",") if feature[0] == "+"]
    if host.is_arm != target.is_arm or not all(map(host.has, wanted)):
        pytest.skip("this CPU lacks the instructions")
    pretend(monkeypatch, request.param)
    monkeypatch.setattr(job, "compiled", cache(job.compiled.__wrapped__))  # Not what other targets have left.


def extreme(rng, shape, dtype):
    """Half of the elements are at the ends of the range, and the first row has only the larger end."""
    info = np.iinfo(dtype)
    ends, any_ = rng.choice([info.min, info.max], shape), rng.integers(info.min, info.max + 1, shape)
    array = np.where(rng.random(shape) < 0.5, ends, any_).astype(dtype)
    array[..., 0, :] = info.min or info.max
    return array


def exact(a, b):
    return a.astype(np.int64) @ b.astype(np.int64).swapaxes(-1, -2)


@pytest.mark.parametrize(("a_dtype", "b_dtype"), SIGNS)
def test_each_family_is_exact(family, as_if_large, a_dtype, b_dtype):
    rng = np.random.default_rng(0)
    for m, k in ((29, 64), (29, 39), (1, 76)):
        a, b = extreme(rng, (m, k), a_dtype), extreme(rng, (70, k), b_dtype)
        with as_if_large(), hmlp.options(blocking=hmlp.Blocking(kc=9)):
            assert_array_equal(hmlp.gkmm("N", "T", a, b, acc_dtype=np.int32), exact(a, b))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_uses_its_instruction_and_keeps_the_tile_in_registers(monkeypatch, family):
    pretend(monkeypatch, family)
    a = np.empty((512, 512), np.int8)
    assembly = hmlp.explain(hmlp.gkmm, "N", "T", a, a, acc_dtype=np.int32).assembly
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz)\t.*\1$", assembly, re.MULTILINE)
    inner = max((body for _, body in loops), key=lambda body: len(re.findall(FAMILIES[family][2], body)))
    assert len(re.findall(FAMILIES[family][2], inner)) >= 12
    assert family == "Arm" or not re.search(r"%r[sb]p\).*mm|mm.*%r[sb]p\)|\[sp|\[x29", inner)


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(12, 90), st.sampled_from(SIGNS[::2]), seeds, blockings)
def test_any_depth_layout_and_blocks(m, n, k, signs, seed, blocking):
    rng = np.random.default_rng(seed)
    a, b = (extreme(rng, (2, width, k), dtype) for width, dtype in zip((m, n), signs, strict=True))
    a, b = ([x, np.asfortranarray(x), x[:, ::-1, ::-1]][rng.integers(3)] for x in (a, b))
    with pytest.MonkeyPatch.context() as patch, hmlp.options(blocking=blocking):
        patch.setattr(dots, "LEAST_TERMS", 0)
        assert_array_equal(hmlp.gkmm("N", "T", a, b, acc_dtype=np.int32), exact(a, b))


@pytest.mark.parametrize("acc_dtype", ["i1", "i2", "i4", "i8"])
@pytest.mark.parametrize("blocking", [None, hmlp.Blocking(kc=10**6)])
def test_a_long_sum_wraps_only_as_its_accumulator_does(acc_dtype, blocking):
    a = np.full((70, 140_003), -128, np.int8)
    with hmlp.options(blocking=blocking):
        for rows in (a, a[:2]):  # The second is cut along k.
            product = hmlp.gkmm("N", "T", rows, rows, acc_dtype=acc_dtype, init_v=3)
            assert_array_equal(product, np.full(product.shape, 140_003 * 128**2 + 3).astype(acc_dtype), strict=True)


@pytest.mark.parametrize("blocking", [hmlp.Blocking(mr=1, nr=1), hmlp.Blocking(mr=5, nr=21, unroll=3)])
def test_odd_tiles(blocking):
    a = extreme(np.random.default_rng(0), (45, 48), "i1")
    with hmlp.options(blocking=blocking):
        assert_array_equal(hmlp.gkmm("N", "T", a, a, acc_dtype=np.int32), exact(a, a))


def test_epilogues_starts_and_lists():
    rng = np.random.default_rng(0)
    members = [extreme(rng, (50, k), "i1") for k in (40, 41, 42, 45, 64, 3)]
    for a, product in zip(members, hmlp.gkmm("N", "T", members, members, acc_dtype=np.int32), strict=True):
        assert_array_equal(product, exact(a, a))
    a, out = members[1], np.arange(2500, dtype=np.int32).reshape(50, 50)
    expected = exact(a, a) + out
    assert_array_equal(hmlp.gkmm("N", "T", a, a, out=out, accumulate=True, acc_dtype=np.int32), expected)
    best = hmlp.gkrm("N", "T", a, a, opkernel=lambda v, i, j: v / 2 - j, opreduce=max, acc_dtype=np.int32)
    assert_array_equal(best, (exact(a, a) / 2 - np.arange(50)).max(axis=1))


@settings(max_examples=40)
@given(st.integers(32, 100), st.integers(32, 100), st.integers(16, 70), st.sampled_from(SIGNS), seeds, blockings)
def test_the_matrix_unit(as_if_large, m, n, words, signs, seed, blocking):
    rng = np.random.default_rng(seed)
    a, b = (extreme(rng, (2, width, 4 * words), dtype)[:, ::-1] for width, dtype in zip((m, n), signs, strict=True))
    out = np.empty((2, n, m), np.int32).swapaxes(1, 2) if seed % 2 else None
    with as_if_large(), hmlp.options(blocking=blocking if seed % 3 else None):
        assert_array_equal(hmlp.gkmm("N", "T", a, b, acc_dtype=np.int32, out=out), exact(a, b))
        tile = hmlp.explain(hmlp.gkmm, "N", "T", a, b, acc_dtype=np.int32, out=out).blocking
    assert (tile.mr == 32) == (cpu.host().target.has("amx-int8") and cpu.may_use_amx())
