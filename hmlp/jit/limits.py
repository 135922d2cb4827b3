"""The cores and the memory that the machine, and any Linux control groups, allow this process."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those around it, since the limits of each apply."""
    try:
        lines = os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        # Version 2 has one tree, and lists no controllers. Version 1 has a tree for each controller.
        if not controllers or controller in controllers.split(","):
            tree, group = _MOUNT / controller if controllers else _MOUNT, PurePosixPath(name.lstrip("/"))
            yield from (tree / folder for folder in (group, *group.parents))


def _settings(controller: str, *choices: list[str]) -> Iterator[list[int]]:
    """The numbers in each choice of files, for each group that sets a limit there. "max" and -1 mean none."""
    for group in _groups(controller):
        for files in choices:
            with suppress(OSError, ValueError):
                numbers = [int(word) for file in files for word in (group / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


@cache
def cpu_limit() -> int:
    """The cores that this process may keep busy."""
    quotas = _settings("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((math.ceil(quota / period) for quota, period in quotas), default=sys.maxsize)


@cache
def memory_limit() -> int:
    """The most bytes worth asking for.

    Linux hands out more memory than it has and kills the process that uses it. Windows refuses by itself.
    """
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else sys.maxsize
    return min([installed, *(limit for (limit,) in _settings("memory", ["memory.max"], ["memory.limit_in_bytes"]))])
