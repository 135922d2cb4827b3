"""The engine below the public functions: the packer, every sink, and other CPUs' tiles."""

import math
import re
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hmlp
from hmlp.gkmx import choice, engine
from hmlp.gkmx.problem import Nearest, Operand, Problem, Reduce, Shortcut, Store, Weigh, Within
from hmlp.microkernels import cpu, jit, tile
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra, prepare_op
from hmlp.packing.panels import packer

F32 = np.dtype("f4")
sizes = st.integers(1, 70)
seeds = st.integers(0, 2**32)
blockings = st.builds(hmlp.Blocking, mc=st.integers(1, 20), nc=st.integers(1, 40), kc=st.integers(1, 20))


def whole_numbers(seed, *shapes, dtype=F32):
    """Sums of these are exact in any order. Each array is in C or Fortran order."""
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(-4, 5, shape), dtype, order=rng.choice(["C", "F"])) for shape in shapes]


def product(a, b, sink, **ops):
    return Problem(gkmm_algebra(a.dtype, b.dtype, **ops), Operand((a,)), Operand((b,)), sink)


@settings(max_examples=300)
@given(sizes, sizes, st.integers(1, 33), st.sampled_from(["u1", "u2", "u4", "u8", "c16"]), st.integers(0, 3))
def test_packer_lays_out_slivers_and_repeats_the_last_element(width, depth, lanes, dtype, layout):
    source = np.arange(width * depth).reshape(width, depth).astype(dtype)
    source = [source, np.asfortranarray(source), source[::-1, ::-1], source.repeat(2, 1)[:, ::2]][layout]
    slivers = -(-width // lanes)
    target = np.zeros(slivers * lanes * depth + 64, dtype)
    packer().ctypes(target.ctypes.data, source.ctypes.data, *source.strides, width, depth, lanes, source.itemsize)
    expected = source[np.arange(slivers * lanes).clip(max=width - 1)].reshape(slivers, lanes, depth)
    np.testing.assert_array_equal(target[:-64], expected.transpose(0, 2, 1).ravel())
    assert not target[-32:].any()


@settings(max_examples=120)
@given(sizes, sizes, sizes, seeds, blockings, st.integers(-70, 70), st.integers(0, 140))
def test_a_band_is_written_and_nothing_else(m, n, k, seed, blocking, low, width):
    a, b, out = whole_numbers(seed, (m, k), (n, k), (m, n))
    offsets = np.arange(n) - np.arange(m)[:, None]
    expected = np.where((low <= offsets) & (offsets <= low + width), a @ b.T, out)
    with hmlp.options(blocking=blocking, threads=3):
        engine.run(product(a, b, Store((out,), band=(low, low + width))))
    np.testing.assert_array_equal(out, expected)


@given(sizes, sizes, seeds, blockings)
def test_condensed_store(n, k, seed, blocking):
    (a,), out = whole_numbers(seed, (n, k)), np.full(n * (n - 1), np.nan, F32)
    with hmlp.options(blocking=blocking):
        engine.run(product(a, a, Store((out[::2],), condensed=True)))
    np.testing.assert_array_equal(out[::2], (a @ a.T)[np.triu_indices(n, 1)])
    assert np.isnan(out[1::2]).all()


@settings(max_examples=150)
@given(st.sampled_from([1, 2, 7, 40, 70]), st.sampled_from([1, 2, 16, 70, 130]), st.integers(0, 300), seeds)
def test_thin_and_split_products(as_if_large, m, n, k, seed):
    a, b, out = whole_numbers(seed, (m, k), (n, k), (m, n))
    with as_if_large(), hmlp.options(blocking=hmlp.Blocking(), threads=2):
        engine.run(product(a, b, Store((out,)), init_v=3))
    np.testing.assert_array_equal(out, a @ b.T + 3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_matrix_times_vector_reads_in_place_and_keeps_the_order_of_the_sum(dtype, order):
    rng = np.random.default_rng(0)
    a, x = np.asarray(rng.random((1003, 701)), dtype, order=order), rng.random((40, 701)).astype(dtype)
    thin, wide = np.empty((1003, 1), dtype), np.empty((1003, 40), dtype)
    problem = product(a, x[:1], Store((thin,)))
    assert choice.choose([problem], cpu.host(), None)[2].kernel.reading == {"C": "transposed", "F": "runs"}[order]
    engine.run(problem)
    engine.run(product(a, x, Store((wide,))))
    np.testing.assert_array_equal(thin, wide[:, :1])


@given(st.sampled_from([1, 3, 40]), st.integers(1, 200), st.sampled_from([2, 50]), seeds, st.booleans())
def test_regrouped_reductions_take_the_start_once_and_keep_nan_rules(as_if_large, m, n, k, seed, adds):
    a, b, start = whole_numbers(seed, (m, k), (n, k), (m,))
    start[0], b[-1, 0] = (1, 1) if adds else (np.nan, np.nan)
    algebra, out = gkrm_algebra(F32, F32, opreduce=add if adds else min), np.empty(m, F32)
    with as_if_large(), hmlp.options(blocking=hmlp.Blocking(), threads=2):
        engine.run(Problem(algebra, Operand((a,)), Operand((b,)), Reduce((out,), (start,))))
    rows = np.column_stack([start, a @ b.T])
    np.testing.assert_array_equal(out, [(sum if adds else min)(row) for row in rows])


@given(sizes, st.integers(1, 150), sizes, st.integers(1, 15), seeds, blockings, st.sampled_from(["f4", "f8"]))
def test_weigh(as_if_large, m, n, k, columns, seed, blocking, dtype):
    a, b, weights, out = whole_numbers(seed, (m, k), (n, k), (n, columns), (m, columns), dtype=dtype)
    with as_if_large(), hmlp.options(blocking=blocking, threads=2):
        engine.run(product(a, b, Weigh(weights, out)))
    np.testing.assert_array_equal(out, a @ b.T @ weights)


@given(sizes, st.integers(2, 150), sizes, seeds, blockings, st.booleans(), st.integers(1, 3), st.data())
def test_nearest_and_within(m, n, k, seed, blocking, prepacked, threads, data):
    a, b, limits = whole_numbers(seed, (m, k), (n, k), (m,))
    b[n // 2, 0], skip, count = np.nan, np.arange(m) % n, data.draw(st.integers(1, n - 1))
    nearest, within = Nearest(np.empty((m, count)), np.empty((m, count), int), skip), Within(limits, [], skip)
    with hmlp.options(blocking=blocking, threads=threads):
        for sink in (nearest, within):
            engine.run(product(a, b, sink)._replace(b=Operand((b,), None, engine.prepack(b) if prepacked else None)))
    values = a @ b.T
    order = np.array([row[row != own][:count] for row, own in zip(values.argsort(stable=True), skip, strict=True)])
    np.testing.assert_array_equal(nearest.indices, order)
    np.testing.assert_array_equal(nearest.values, np.take_along_axis(values, order, 1))
    found = sorted(hit for piece in within.found for hit in zip(*piece, strict=True))
    assert found == [(i, j, values[i, j]) for i, j in np.argwhere(values <= limits[:, None]) if j != skip[i]]


@given(sizes, sizes, sizes, seeds, blockings)
def test_prepare_sees_true_indices_and_several_arrays(m, n, k, seed, blocking):
    a, other, b, out, scale = whole_numbers(seed, (m, k), (m, k), (n, k), (m, n), (m,))
    prepare = prepare_op(lambda x, i, p: x[0] * scale[i] if i < p else x[1], (F32, F32))
    with hmlp.options(blocking=blocking):
        engine.run(product(a, b, Store((out,)))._replace(a=Operand((a, other), prepare)))
    np.testing.assert_array_equal(out, np.where(np.tri(m, k, dtype=bool), other, a * scale[:, None]) @ b.T)


def test_a_shortcut_is_taken_only_in_blocks_without_a_hazard():
    a, b, out = np.ones((12, 4), F32), np.ones((20, 4), F32), np.empty((12, 20), F32)
    a[7, 3] = -1
    doubled = gkmm_algebra(F32, F32, op2=lambda x, y: x * y + x * y).fold.step
    with hmlp.options(blocking=hmlp.Blocking(mr=3, mc=6, kc=2), threads=1):
        engine.run(
            product(a, b, Store((out,)))._replace(shortcut=Shortcut(doubled, prepare_op(lambda x: x < 0, (F32,))))
        )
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
    kernel = choice.choose([product(a, b.T, Store((np.empty((253, 251), dtype),)))], shaped, blocking)[2].kernel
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
    kernel = choice.choose([product(square, square, Store((square,)), **ops)], other, None)[2].kernel
    assembly = jit.assembly(tile.generate(kernel), other.target)
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz)\t.*\1$", assembly, re.MULTILINE)
    inner = max((body for _, body in loops), key=len)
    arithmetic = re.findall(r"\t(?:vfmadd\w+|vminp.)\t.*%[yz]mm|\t(?:fmla|fcmgt)\tv", inner)
    assert len(arithmetic) == kernel.unroll * kernel.rows * kernel.lanes // kernel.vector
    assert not re.search(r"%rsp|%rbp\).*mm|\[sp|\[x29", inner)
