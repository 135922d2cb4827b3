"""The tuning profile: block sizes that `python -m hmlp tune` found better than the defaults.

It is JSON: {"version": 1, "cpu": ..., "entries": {kind: {"mr": ..., "nr": ..., ...}}}.
"""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from dataclasses import asdict
from functools import cache
from pathlib import Path

from hmlp.gkmx.settings import Blocking
from hmlp.jit.cpu import host
from hmlp.jit.internals import user_config_dir
from hmlp.microkernels.lower import cost
from hmlp.ops.graph import Graph

VERSION = 1
LEAST_EXTENT = 256  # Tuning measures large products, and says nothing of those with a shorter m, n or k.
_MOST_BLOCK = 1 << 13  # The tuner's are far smaller; this bounds the scratch that an edited file can ask for.


def path() -> Path:
    default = Path(user_config_dir("hmlp", appauthor=False), f"profile-{host().target.cpu}.json")
    return Path(os.environ.get("HMLP_PROFILE") or default)


def _cpu() -> str:
    cpu = host()
    return f"{cpu.target.cpu} {cpu.isa.name} L1={cpu.l1} L2={cpu.l2}"


def kind(step: Graph) -> str:
    """A name that steps share if the same blocking suits them: their state and their instruction mix."""
    fused = sum(node.op == "fma" for node in step.nodes)
    return f"{'+'.join(dtype.name for dtype in step.dtypes)} cost={cost(step)} fma={fused}"


@cache
def load() -> dict[str, Blocking]:
    try:
        content = json.loads(path().read_bytes())
        if content["version"] != VERSION:
            raise ValueError(f"its version is {content['version']!r}, not {VERSION}")
        if content["cpu"] != _cpu():
            raise ValueError(f"it was made on {content['cpu']!r}, not {_cpu()!r}")
        entries = {name: Blocking(**sizes) for name, sizes in content["entries"].items()}
        if any((size or 0) > _MOST_BLOCK for entry in entries.values() for size in asdict(entry).values()):
            raise ValueError(f"a block size is over {_MOST_BLOCK}")
        return entries
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        message = f"hmlp ignores the tuning profile {path()} and uses its defaults: {error!r}"
        warnings.warn(f"{message}. Run `python -m hmlp tune` or delete the file.", stacklevel=2)
        return {}


def save(entries: dict[str, Blocking]) -> None:
    """Replaces the profile in one step, so that no reader sees half of it."""
    content = {"version": VERSION, "cpu": _cpu(), "entries": {name: asdict(e) for name, e in entries.items()}}
    target = path()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_text(json.dumps(content, indent=1) + "\n")
        os.replace(draft, target)
    load.cache_clear()
