"""The engine below the public functions: thin and split problems, converters, and other CPUs' tiles."""

import math
import re
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
from hmlp.gkmx import plan
from hmlp.jit import compiler, cpu
from hmlp.microkernels import tile
from hmlp.ops.algebra import gkmm_algebra, prepare_op
from hmlp.ops.graph import Shortcut
from hmlp.problem.problem import Operand
from hmlp.problem.sinks import Store
from hmlp.products import primitives
from hmlp.run import run
from tests.support.problems import F32, blockings, product, seeds, sizes, whole_numbers


def kernel_for(problem, machine, blocking=None):
    return plan.schedule([problem], machine, 1, blocking, 1).code.kernel


@settings(max_examples=150)
@given(st.sampled_from([1, 2, 7, 40, 70]), st.sampled_from([1, 2, 16, 70, 130]), st.integers(0, 300), seeds)
def test_thin_and_split_products(as_if_large, m, n, k, seed):
    a, b, out = whole_numbers(seed, (m, k), (n, k), (m, n))
    with as_if_large(), hmlp.options(blocking=hmlp.Blocking(), threads=2):
        run(product(a, b, Store((out,)), init_v=3))
    np.testing.assert_array_equal(out, a @ b.T + 3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_matrix_times_vector_reads_in_place_and_keeps_the_order_of_the_sum(dtype, order):
    rng = np.random.default_rng(0)
    a, x = np.asarray(rng.random((1003, 701)), dtype, order=order), rng.random((40, 701)).astype(dtype)
    thin, wide = np.empty((1003, 1), dtype), np.empty((1003, 40), dtype)
    problem = product(a, x[:1], Store((thin,)))
    assert kernel_for(problem, cpu.host()).reading == {"C": "transposed", "F": "runs"}[order]
    run(problem)
    run(product(a, x, Store((wide,))))
    np.testing.assert_array_equal(thin, wide[:, :1])


@given(sizes, sizes, sizes, seeds, blockings)
def test_prepare_sees_true_indices_and_several_arrays(m, n, k, seed, blocking):
    a, other, b, out, scale = whole_numbers(seed, (m, k), (m, k), (n, k), (m, n), (m,))
    prepare = prepare_op(lambda x, i, p: x[0] * scale[i] if i < p else x[1], (F32, F32))
    with hmlp.options(blocking=blocking):
        run(product(a, b, Store((out,)))._replace(a=Operand((a, other), prepare)))
    np.testing.assert_array_equal(out, np.where(np.tri(m, k, dtype=bool), other, a * scale[:, None]) @ b.T)


def test_a_shortcut_is_taken_only_in_blocks_without_a_hazard():
    a, b, out = np.ones((12, 4), F32), np.ones((20, 4), F32), np.empty((12, 20), F32)
    a[7, 3] = -1
    doubled = gkmm_algebra(F32, F32, op2=lambda x, y: x * y + x * y).fold.step
    with hmlp.options(blocking=hmlp.Blocking(mr=3, mc=6, kc=2), threads=1):
        run(product(a, b, Store((out,)))._replace(shortcut=Shortcut(doubled, prepare_op(lambda x: x < 0, (F32,)))))
    np.testing.assert_array_equal(out, np.tile([8] * 6 + [6, 4, 6, 6, 6, 6], (20, 1)).T)


def test_float16_is_read_and_written_exactly():
    halves = np.arange(1 << 16, dtype="u2").view("f2")[None]
    singles = halves.astype(F32)
    read = hmlp.gkmm("N", "N", np.ones((1, 1), F32), halves)
    np.testing.assert_array_equal(read, singles)
    with np.errstate(all="ignore"):
        between = (singles[:, 1:] + singles[:, :-1]) / 2
        values = np.hstack(
            [between, np.nextafter(between, 0), np.nextafter(between, np.inf), [[65520, 1e30]]], dtype=F32
        )
        written = hmlp.gkmm("N", "N", np.ones((1, 1), F32), values, dtype="f2")
        np.testing.assert_array_equal(written, values.astype("f2"))


@pytest.mark.parametrize("isa", cpu.ISAS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_other_cpus_tiles_give_the_same_results(monkeypatch, isa, dtype):
    a, b = whole_numbers(0, (29, 21), (21, 75), dtype=dtype)
    shaped = cpu.host()._replace(isa=cpu.ISAS[isa])
    monkeypatch.setattr(cpu, "host", lambda: shaped)
    ops = {"op2": lambda x, y: (x - y) ** 2, "opkernel": lambda v: math.exp(-v / 256)}
    with hmlp.options(blocking=hmlp.Blocking(mc=12, nc=32, kc=9)):
        assert isa in repr(hmlp.explain(hmlp.gkmm, "N", "N", a, b))
        least = hmlp.gkmm("N", "N", a, b, op1=min, op2=add)
        sums = hmlp.gkrm("N", "N", a, b, **ops)
    np.testing.assert_array_equal(least, (a[:, :, None] + b).min(axis=1))
    np.testing.assert_allclose(sums, np.exp(-((a[:, :, None] - b) ** 2).sum(axis=1) / 256).sum(axis=1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("depth", [9, 130, 400])
def test_the_wide_tile_gives_the_same_results(monkeypatch, dtype, depth):
    a, b = whole_numbers(0, (253, 301), (301, 251), dtype=dtype)
    shaped = cpu.host()._replace(isa=cpu.ISAS["avx512"])
    monkeypatch.setattr(cpu, "host", lambda: shaped)
    blocking = hmlp.Blocking(mc=30, nc=128, kc=depth)
    kernel = kernel_for(product(a, b.T, Store((np.empty((253, 251), dtype),))), shaped, blocking)
    assert (kernel.rows, kernel.lanes) == (6, 4 * kernel.vector)
    with hmlp.options(blocking=blocking):
        np.testing.assert_array_equal(hmlp.gkmm("N", "N", a, b), a @ b)
        np.testing.assert_array_equal(
            hmlp.gkmm("N", "N", a, b, op1=min, op2=add), [(row[:, None] + b).min(axis=0) for row in a]
        )


@pytest.mark.parametrize(("isa", "size"), [("avx2", 200), ("avx512", 200), ("avx512", 256), ("neon", 200)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("ops", [{}, {"op1": min, "op2": add}, {"op2": lambda x, y: (x - y) ** 2}])
def test_inner_loops_keep_the_tile_in_registers(isa, size, dtype, ops):
    other = cpu.host()._replace(isa=cpu.ISAS[isa], target=cpu.ISAS[isa].target)
    square = np.empty((size, size), dtype)
    kernel = kernel_for(product(square, square, Store((square,)), **ops), other)
    assembly = compiler.assembly(tile.generate(kernel), other.target)
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz)\t.*\1$", assembly, re.MULTILINE)
    inner = max((body for _, body in loops), key=len)
    arithmetic = re.findall(r"\t(?:vfmadd\w+|vminp.)\t.*%[yz]mm|\t(?:fmla|fcmgt)\tv", inner)
    assert len(arithmetic) == kernel.unroll * kernel.rows * kernel.lanes // kernel.vector
    assert not re.search(r"%rsp|%rbp\).*mm|\[sp|\[x29", inner)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rows_that_stay_in_cache_are_read_where_they_lie(dtype):
    rng = np.random.default_rng(0)
    for m, n, k in [(64, 64, 64), (67, 101, 33), (45, 70, 700)]:
        A, B = rng.integers(-9, 9, (m, k + 1)).astype(dtype)[::-1, 1:], rng.integers(-9, 9, (k, n)).astype(dtype)
        problem = primitives.largest_problem(hmlp.gkmm, "N", "N", A, B)
        code = plan.schedule([problem], cpu.host()._replace(isa=cpu.ISAS["avx2"], l2=1 << 20), 1, None, 1).code
        assert code.kernel.row_reading == "cached"
        np.testing.assert_array_equal(hmlp.gkmm("N", "N", A, B), A @ B)
