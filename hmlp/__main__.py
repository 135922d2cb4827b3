"""The command line: `python -m hmlp info` and `python -m hmlp tune`."""

from __future__ import annotations

import argparse
import math
import platform
from importlib.metadata import distributions

import numpy as np

import hmlp
from hmlp.gkmx import launch, profile
from hmlp.gkmx.settings import current
from hmlp.jit.cpu import host
from hmlp.jit.disk import cache_folder
from hmlp.tuner import CLASSES, tune

__all__: list[str] = []


def _sizes(blocking: hmlp.Blocking) -> str:
    return " ".join(f"{name}={size}" for name, size in vars(blocking).items() if size)


def _version(name: str) -> str:
    return next((found.version for found in distributions(name=name)), "(not installed)")


def _info() -> None:
    cpu, entries = host(), len(profile.load())
    lines = {
        "versions": ", ".join(f"{name} {_version(name)}" for name in ("hmlp", "numba", "llvmlite", "numpy", "scipy")),
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{cpu.target.cpu} ({cpu.target.triple})",
        "vectors": f"{cpu.isa.name}: {cpu.isa.registers} registers of {8 * cpu.isa.vector_bytes} bits",
        "caches": f"L1 {cpu.l1 >> 10} KiB, L2 {cpu.l2 >> 10} KiB",
        "threads": f"{current().threads}, on the {launch.layer()} layer",
        "profile": f"{profile.path()} ({f'{entries} in use' if entries else 'none in use'})",
        "code cache": str(cache_folder()),
    }
    for name, (dtype, ops) in CLASSES.items():
        square = np.broadcast_to(np.ones((), dtype), (4096, 4096))
        lines[name] = _sizes(hmlp.explain(hmlp.gkmm, "N", "N", square, square, **ops).blocking)
    for name, text in lines.items():
        print(f"{name + ':':29}{text}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hmlp", description=hmlp.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    tuner = commands.add_parser("tune", help="search for better block sizes, and save them for later runs")
    tuner.add_argument("--seconds", type=float, default=120, help="the time budget (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.command == "info":
        return _info()
    if not 0 < arguments.seconds < math.inf:
        tuner.error(f"--seconds must be a positive number, got {arguments.seconds}")
    try:
        kept = tune(arguments.seconds)
    except OSError as error:
        parser.exit(1, f"cannot write the profile {profile.path()}: {error}. HMLP_PROFILE names another file.\n")
    for name in CLASSES:
        print(f"{name + ':':29}{_sizes(kept[name]) if name in kept else 'the defaults stay'}")
    print(f"saved {profile.path()}")


if __name__ == "__main__":
    _main()
