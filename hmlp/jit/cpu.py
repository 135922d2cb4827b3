"""The facts about a CPU that shape tiles and blocks."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from hmlp.jit.internals import compiling


class Target(NamedTuple):
    """What LLVM compiles for."""

    triple: str
    cpu: str
    features: str

    @property
    def can_round(self) -> bool:
        """SSE2 has no instruction for it, and would call the C library."""
        return self.cpu != "x86-64" and "-sse4.1" not in self.features

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def can_widen_half(self) -> bool:
        return self.is_arm or self.has("f16c")

    def has(self, feature: str) -> bool:
        """Whether `features` names it. What `cpu` implies does not count."""
        return f"+{feature}" in self.features.split(",")


class Isa(NamedTuple):
    """A family of vector instructions."""

    name: str
    vector_bytes: int
    registers: int
    target: Target  # A typical CPU of the family, for cross-compiling.


ISAS = {
    isa.name: isa
    for isa in (
        Isa("sse2", 16, 16, Target("x86_64-unknown-linux-gnu", "x86-64", "")),
        Isa("avx2", 32, 16, Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c")),
        Isa("avx512", 64, 32, Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512bw,+f16c")),
        Isa("neon", 16, 32, Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod")),
    )
}


class Cpu(NamedTuple):
    """Tiles are shaped for `isa` and compiled for `target`; any shape runs correctly on any target."""

    isa: Isa
    target: Target
    l1: int  # Bytes of data cache for one core.
    l2: int


def _cache_bytes(index: int, usual: int) -> int:
    """Linux lists cache sizes; elsewhere the smallest size in common use is safe."""
    try:
        text = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return 1024 * int(text.strip().removesuffix("K")) or usual
    except (OSError, ValueError):
        return usual


@cache
def may_use_amx() -> bool:
    """Asks Linux, once, to keep the large registers of Intel's matrix unit for this process."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def _has_dot_product() -> bool:
    """LLVM does not list this feature of Arm's, so NumPy is asked."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    return "ASIMDDP" in [*extensions.get("baseline", ()), *extensions.get("found", ())]


@cache
@compiling()
def host() -> Cpu:
    features = llvm.get_host_cpu_features()
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())
    if target.is_arm and _has_dot_product():
        target = target._replace(features=",".join(filter(None, [target.features, "+dotprod"])))
    name = "neon" if target.is_arm else "avx512" if target.has("avx512bw") else "avx2" if target.has("avx2") else "sse2"
    return Cpu(ISAS[name], target, _cache_bytes(0, 32 << 10), _cache_bytes(2, 256 << 10))
