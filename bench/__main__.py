"""Runs benchmark rows and prints each figure beside its target."""

from __future__ import annotations

import argparse
import json
import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.harness import machine, measure
from hmlp.gkmx.settings import current

FOLDER = Path(__file__).parent


def topics() -> list[str]:
    """The modules that have a table of rows. Reading them is enough: importing needs their peers."""
    names = [module.name for module in pkgutil.iter_modules([str(FOLDER)]) if not module.ispkg]
    return [name for name in names if "\nROWS" in (FOLDER / f"{name}.py").read_text(encoding="utf-8")]


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def report(result: dict[str, Any]) -> str:
    head = f"{result['topic']}: {result['name']}"
    if "error" in result:
        return f"{head}\n    FAILED: {result['error']}"
    if "seconds" in result:
        head = f"{head:<62} {duration(result['seconds']):>9}"
    if result.get("terms"):
        head += f"  {result['terms'] / result['seconds'] / 1e9:.3g} G terms/s"
    lines = [head]
    for figure in result["figures"]:
        time = duration(figure["seconds"]) if "seconds" in figure else ""
        line = f"    {figure['label']:<58} {time:>9}  {figure['value']:.3g} {figure['unit']}"
        for sign, bound in (("≥", figure["at_least"]), ("≤", figure["at_most"])):
            if bound is not None:
                line += f"  (target {sign} {bound:.3g}: {'met' if figure['met'] else 'MISSED'})"
        lines.append(line)
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=f"{__doc__} A ratio is our rate over the other's: more is better."
    )
    parser.add_argument(
        "filters",
        nargs="*",
        help=f"topics ({', '.join(topics())}; by default all but gpu), and pieces of the rows' names",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--threads", type=int, default=current().threads, help="for hmlp and its peers alike")
    parser.add_argument("--list", action="store_true", help="name the rows without running them")
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)  # Rust's thread pool is beyond threadpoolctl.

    pieces = [piece for piece in args.filters if piece not in topics()]
    rows = [
        (topic, name, set_up)
        for topic in [piece for piece in args.filters if piece in topics()] or [t for t in topics() if t != "gpu"]
        for name, set_up in import_module(f"bench.{topic}").ROWS.items()
        if not pieces or any(piece in name for piece in pieces)
    ]
    if not rows:
        parser.error("no row matches; --list names them all")
    if args.list:
        print("\n".join(f"{topic}: {name}" for topic, name, _ in rows))
        return 0

    facts = machine(args.threads)
    if "gpu" in args.filters:
        import cupy

        facts["gpu"] = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{facts['cpu']} ({facts['isa']}), {facts['threads']} threads, {facts['system']}")
    print(f"OpenBLAS runs its kernels for {', '.join(facts['blas'])}")
    print(", ".join(f"{package} {version}" for package, version in facts["versions"].items()), end="\n\n")
    results = []
    for topic, name, set_up in rows:
        try:
            result = measure(set_up, args.threads)
        except (AssertionError, ImportError) as error:  # A wrong result or a missing peer fails one row.
            result = {"error": f"{type(error).__name__}: {error}"}
        results.append({"topic": topic, "name": name} | result)
        print(report(results[-1]), flush=True)
        if args.json:
            args.json.write_text(json.dumps({"machine": facts, "rows": results}, indent=1, default=float))
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
