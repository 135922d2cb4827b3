"""A view of a memory-mapped file that travels by name, so that the workers read their own blocks."""

from __future__ import annotations

import mmap
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass
class Mapped:
    name: str  # Of the argument.
    path: str
    is_read_only: bool
    host: str
    stamp: tuple[int, int, int]  # The file's size, time and inode. Only `host` numbers inodes this way.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    ndim: int

    @classmethod
    def of(cls, view: np.memmap, name: str) -> Mapped | None:
        """None if the file may not hold what the view shows."""
        whole: Any = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or view.size == 0:
            return None
        if not (whole.filename and os.path.isfile(whole.filename)):
            return None
        whole.flush()
        path, offset = os.path.realpath(whole.filename), whole.offset + view.ctypes.data - whole.ctypes.data
        file = (name, path, whole.mode == "r", platform.node(), _stamp(os.stat(path)))
        return cls(*file, offset, view.shape, view.strides, view.dtype, view.ndim) if _maps(whole, path) else None

    def __getitem__(self, index: Any) -> np.ndarray:
        self._check()
        file = np.memmap(self.path, mode="r")
        block = np.array(np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)[index])
        self._check()
        return block

    def _check(self) -> None:
        known = 3 if platform.node() == self.host else 2
        if not os.path.isfile(self.path) or _stamp(os.stat(self.path))[:known] != self.stamp[:known]:
            raise OSError(
                f"{self.name} maps {self.path}, which is missing or has changed since the call; leave the file "
                f"as it is, where every worker sees it, or pass numpy.array({self.name})"
            )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _maps(whole: np.memmap, path: str) -> bool:
    """Whether the file now at `path` holds what is mapped. Linux knows; elsewhere the bytes are compared."""
    if os.path.exists("/proc/self/maps"):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= whole.ctypes.data < stop:
                return line.split(maxsplit=5)[-1] == path  # A replaced file's name has " (deleted)" added.
    held = np.memmap(path, mode="r")[whole.offset : whole.offset + whole.nbytes]
    return held.data == whole.ravel("K").view(np.uint8).data
