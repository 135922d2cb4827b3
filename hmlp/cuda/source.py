"""Fills in the kernel template. Needs neither CuPy nor a device."""

from __future__ import annotations

from importlib.resources import files
from typing import NamedTuple

import numpy as np

from hmlp.cuda import lower
from hmlp.cuda.tiling import Tiling
from hmlp.ops.graph import Graph

# Only `fma` nodes fuse, subnormals are kept, and division and square roots round correctly.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

_UNROLL_BUDGET = 2200  # Instructions in the interior loop, which must stay in the instruction cache.

_STEP = {"v": "State", "a": "ElementA", "b": "ElementB", "p": "i64"}
_INDICES = {"i": "i64", "p": "i64", "batch": "i64"}
# The ops that the template calls, with their parameters.
_SIGNATURES: dict[str, dict[str, str]] = {
    "prepare_a": {"x": "RawA", **_INDICES},
    "prepare_b": {"x": "RawB", **_INDICES},
    "init_v": {},
    "identity_v": {},
    "step": _STEP,
    "shortcut": _STEP,
    "hazard": {"x": "Tuple<ElementA>"},
    "merge_v": {"c": "State", "x": "State"},
    "finish": {"v": "State", "i": "i64", "j": "i64", "batch": "i64"},
    "init_c": {},
    "identity_c": {},
    "step_c": {"c": "Running", "x": "Value", "j": "i64"},
    "merge_c": {"c": "Total", "x": "Total"},
}
# The template names these even where it never runs them.
_OPTIONAL = {"identity_v": "State", "shortcut": "State", "hazard": "Tuple<bool>", "merge_v": "State"}
_OPTIONAL_C = {"identity_c": "Running", "merge_c": "Total"}


class Access(NamedTuple):
    """How arrays of one shape are read or written."""

    dtypes: tuple[np.dtype, ...]
    lanes: int = 1  # Elements in one load or store.
    along_columns: bool = True  # Whether those, and neighbouring threads, go along the last axis.


class Specialization(NamedTuple):
    """All that the source depends on."""

    graphs: tuple[tuple[str, Graph], ...]  # By their names in the template, in the order of their values.
    a: Access
    b: Access
    out: Access
    start: Access | None
    axes: int  # Of the batch.
    depth: int  # k, where it is compiled in; else 0.
    tiling: Tiling  # Only whether `split_k` exceeds 1 matters, and `split_n` not at all.
    late_start: bool  # Whether the fold runs from its identity, and the initial value is merged in after.


def generate(kernel: Specialization) -> str:
    """CUDA C++ that defines `product`, and `partial` and `conclude` where the work may be split."""
    folder = files("hmlp.cuda")
    template = "\n".join((folder / f"{name}.cuh").read_text() for name in ("scalars", "operands", "kernel"))
    return template.replace("// @constants", _constants(kernel)).replace("// @ops", _ops(kernel))


def _constants(kernel: Specialization) -> str:
    graphs, tiling = dict(kernel.graphs), kernel.tiling
    counts = [len(access.dtypes) if access else 0 for access in (kernel.a, kernel.b, kernel.out, kernel.start)]
    loop = tiling.tile_m * tiling.tile_n * max(1, lower.cost(graphs.get("shortcut", graphs["step"])))
    sizes = ("block_m", "block_n", "tile_m", "tile_n", "step", "stages", "resident")
    numbers = {name.upper(): getattr(tiling, name) for name in sizes} | {
        "UNROLL": min(tiling.step, 1 << max(0, (_UNROLL_BUDGET // loop).bit_length() - 1)),
        "NO_FAULT": sum(len(graph.faults) for graph in graphs.values()),
        "DEPTH": kernel.depth,
        "AXES": kernel.axes,
        "B_VIEW": counts[0],
        "OUT_VIEW": sum(counts[:2]),
        "START_VIEW": sum(counts[:3]),
        "VIEWS": sum(counts),
        "VALUES": sum(sum(lower.cells(graph).values()) for graph in graphs.values()),
        "OUT_LANES": kernel.out.lanes,
    }
    switches = {
        "HAS_START": kernel.start is not None,
        "LATE_START": kernel.late_start,
        "SHORTCUT": "shortcut" in graphs,
        "SPLITS_K": tiling.split_k > 1,
        "REDUCES": "step_c" in graphs,
        "ORDERED": "merge_c" not in graphs,
        "WIDENS": "merge_c" in graphs and graphs["merge_c"].dtypes != graphs["step_c"].dtypes,
    }
    lines = [f"constexpr int {name} = {value:d};" for name, value in numbers.items()]
    return "\n".join(lines + [f"#define {name} {value:d}" for name, value in switches.items()])


def _ops(kernel: Specialization) -> str:
    graphs = dict(kernel.graphs)
    tuples = {
        "RawA": kernel.a.dtypes,
        "RawB": kernel.b.dtypes,
        "State": graphs["step"].dtypes,
        "Start": kernel.start.dtypes if kernel.start else graphs["step"].dtypes,
        "Value": graphs["finish"].dtypes,
        "Out": kernel.out.dtypes,
    }
    optional = _OPTIONAL
    if "step_c" in graphs:
        tuples |= {
            "Running": graphs["step_c"].dtypes,
            "Total": graphs.get("merge_c", graphs["step_c"]).dtypes,
        }
        optional = optional | _OPTIONAL_C
    lines = [f"using {name} = {lower.tuple_type(dtypes)};" for name, dtypes in tuples.items()]
    for side in "ab":
        lines.append(f"using Element{side.upper()} = {lower.scalar_type(graphs[f'prepare_{side}'].dtypes[0])};")
    cell = fault = 0
    for name, graph in graphs.items():
        lines.append(lower.function(name, graph, _SIGNATURES[name], cell, fault))
        cell += sum(lower.cells(graph).values())
        fault += len(graph.faults)
    for name, result in optional.items():
        if name not in graphs:
            lines.append(f"template <class... Unused> DEVICE {result} {name}(Unused&&...) {{ return {{}}; }}")
    return "\n".join([*lines, _side("A", kernel.a, "0", "m"), _side("B", kernel.b, "B_VIEW", "n")])


def _side(name: str, access: Access, view: str, width: str) -> str:
    return f"""struct Side{name} {{
    using Raw = Raw{name};
    using Element = Element{name};
    static constexpr int VIEW = {view}, LANES = {access.lanes:d}, ALONG_DEPTH = {access.along_columns:d};
    static DEVICE i64 width(const Args& args) {{ return args.{width}; }}
    static DEVICE Element prepare(const Args& args, int& fault, Raw x, i64 i, i64 p, i64 batch) {{
        return prepare_{name.lower()}(args, fault, x, i, p, batch).head;
    }}
}};"""
