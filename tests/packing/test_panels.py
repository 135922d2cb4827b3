"""The packer on its own."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hmlp.packing.panels import packer
from tests.support.problems import seeds, sizes


@settings(max_examples=400)
@given(sizes, sizes, st.integers(1, 33), st.sampled_from(["u1", "u2", "u4", "u8", "c16"]), st.integers(0, 3), seeds)
def test_packer_lays_out_slivers_and_repeats_the_last_element(width, depth, lanes, dtype, layout, seed):
    source = np.arange(width * depth).reshape(width, depth).astype(dtype)
    source = [source, np.asfortranarray(source), source[::-1, ::-1], source.repeat(2, 1)[:, ::2]][layout]
    picks = np.random.default_rng(seed).integers(width, size=width) if seed % 2 else np.arange(width)
    slivers = -(-width // lanes)
    target = np.zeros(slivers * lanes * depth + 64, dtype)
    block = (source.ctypes.data, *source.strides, width, depth)
    packer().ctypes(target.ctypes.data, *block, lanes, source.itemsize, picks.ctypes.data * (seed % 2))
    expected = source[picks[np.arange(slivers * lanes).clip(max=width - 1)]].reshape(slivers, lanes, depth)
    np.testing.assert_array_equal(target[:-64], expected.transpose(0, 2, 1).ravel())
    assert not target[-32:].any()
