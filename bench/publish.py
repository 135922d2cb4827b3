"""Writes docs/performance.md and its plots from results: python -m bench.publish cpu.json [gpu.json]."""

from __future__ import annotations

import argparse
import json
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from bench.__main__ import duration

DOCS = Path(__file__).parent.parent / "docs"
Result = dict[str, Any]

HEAD = """# Performance

`bench/` measures every figure here, and writes this page and its plots:

```sh
.venv/bin/pip install -e '.[bench]'
.venv/bin/python -m bench --json cpu.json          # or name topics, or pieces of a row's name
.venv/bin/python -m bench gpu --json gpu.json      # on a machine with CuPy and PyTorch
.venv/bin/python -m bench.publish cpu.json gpu.json
```

In each row hmlp and its peers take turns in one process, on the same threads, with a pause in which idle threads
stop spinning, and their results are compared. A time is the least of three turns, but a peer that takes seconds
runs once. A ratio is our rate over the other's, so more is better. A *limit* is the measured rate of the row's
inner instructions alone, in registers. The CPU is a shared virtual machine, on which a ratio moves by about a tenth
between runs.

![add/mul against OpenBLAS](gemm.svg)

![Speed-up over each peer](speedups.svg)
"""


def _machine(facts: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    hardware = facts.get("gpu") or (
        f"{facts['cpu']} ({facts['isa']}), {facts['threads']} threads, OpenBLAS's {'/'.join(facts['blas'])} kernels"
    )
    return f"{hardware}, {facts['system']}; {versions}."


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _figure(figure: Result) -> str:
    text = f"{_number(figure['value'])}{'' if figure['unit'] in '×%' else ' '}{figure['unit']}"
    text += f" {figure['label']}" if "seconds" in figure or figure["label"].endswith("limit") else ""
    bound = figure["at_most"] if figure["at_least"] is None else figure["at_least"]
    return text if figure["met"] is None else f"{text} (aim {bound:g}{'' if figure['met'] else ', **missed**'})"


def _table(rows: list[Result]) -> list[str]:
    lines = ["| Work | Time | Result |", "|---|--:|---|"]
    for row in rows:
        time = duration(row["seconds"]) if "seconds" in row else ""
        lines.append(f"| {row['name']} | {time} | {'; '.join(map(_figure, row['figures']))} |")
    return lines


def _rivals(row: Result) -> list[Result]:
    """The figures against someone else's way to get the same result."""
    return [figure for figure in row["figures"] if figure.get("is_rival")]


def _plot_gemm(rows: list[Result]) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for axis, dtype in zip(axes, ("float32", "float64"), strict=True):
        chosen = [r for r in rows if r["topic"] == "sizes" and r["name"].startswith(f"add/mul {dtype}")]
        sizes = [int(re.findall(r"\d+", row["name"])[-1]) for row in chosen]
        ours = [2e-9 * row["terms"] / row["seconds"] for row in chosen]
        axis.semilogx(sizes, ours, "o-", label="hmlp")
        axis.semilogx(sizes, [2e-9 * r["terms"] / r["figures"][0]["seconds"] for r in chosen], "s--", label="OpenBLAS")
        peak = max(rate / row["figures"][-1]["value"] for rate, row in zip(ours, chosen, strict=True))
        axis.set(title=dtype, xlabel="m = n = k", ylabel="GFLOP/s, up to the measured peak", ylim=(0, peak))
        axis.set_xticks(sizes, map(str, sizes))
        axis.set_xticks([], minor=True)
    axes[0].legend(loc="lower right")
    figure.savefig(DOCS / "gemm.svg", metadata={"Date": None})


def _plot_speedups(rows: list[Result]) -> None:
    bars = {
        f"{row['name']} / {figure['label']}": figure["value"]
        for row in rows
        for figure in _rivals(row)
        if (figure["at_least"] or 0) > 1 and not row["name"].startswith("metric")
    }
    figure, axis = plt.subplots(figsize=(10, 0.6 + 0.22 * len(bars)), layout="constrained")
    axis.bar_label(
        axis.barh(list(bars), list(bars.values()), log=True), fmt=lambda value: f" {_number(value)}×", fontsize=8
    )
    axis.set(xlabel="our rate over the peer's", xlim=(1, 3 * max(bars.values())), ylim=(len(bars), -1))
    axis.tick_params(labelsize=8)
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="as `python -m bench --json` writes them")
    runs = [json.loads(file.read_text()) for file in parser.parse_args().files]
    # A later file's row replaces an earlier one's, so one topic can be measured again.
    latest = {
        (row["topic"], row["name"]): row | {"machine": _machine(run["machine"])}
        for run in runs
        for row in run["rows"]
        if "error" not in row
    }
    rows = sorted(latest.values(), key=lambda row: [topic for topic, _ in latest].index(row["topic"]))
    behind = [row | {"figures": lost} for row in rows if (lost := [f for f in _rivals(row) if f["value"] < 0.95])]
    lines, described = [HEAD, "## Where a peer wins\n", "By more than 5%:\n", *_table(behind)], None
    for topic, group in groupby(rows, lambda row: row["topic"]):
        members = list(group)
        lines.append(f"\n## {topic}\n")
        if members[0]["machine"] != described:
            described = members[0]["machine"]
            lines.append(f"From here on: {described}\n")
        lines += _table(members)
    (DOCS / "performance.md").write_text("\n".join(lines) + "\n")
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "hmlp"}
    _plot_gemm(rows)
    _plot_speedups(rows)


if __name__ == "__main__":
    main()
