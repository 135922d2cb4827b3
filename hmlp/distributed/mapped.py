"""A view of a memory-mapped file that travels by name, so that the workers read their own blocks."""

from __future__ import annotations

import mmap
import os
import platform
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np


class Mapped:
    """`name` is the argument's, and `whole` is the map that `view` is a part of."""

    def __init__(self, name: str, view: np.memmap, whole: Any) -> None:
        self.name, self.path, self.is_read_only = name, os.path.realpath(whole.filename), whole.mode == "r"
        self.host, self.stamp = platform.node(), _stamp(self.path)
        self.offset = whole.offset + view.ctypes.data - whole.ctypes.data
        self.shape, self.ndim, self.dtype, self.strides = view.shape, view.ndim, view.dtype, view.strides

    @classmethod
    def of(cls, view: np.memmap, name: str) -> Mapped | None:
        """None if the file may not hold what the view shows."""
        whole: Any = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or view.size == 0 or not whole.filename:
            return None
        whole.flush()
        mapped = cls(name, view, whole)
        return mapped if mapped.stamp and _maps(whole, mapped.path) else None

    def __getitem__(self, index: Any) -> np.ndarray:
        self._check()
        file = np.memmap(self.path, mode="r")
        block = np.array(np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)[index])
        self._check()
        return block

    def _check(self) -> None:
        known = 3 if platform.node() == self.host else 2  # Another host numbers its inodes in its own way.
        if _stamp(self.path)[:known] != self.stamp[:known]:
            raise OSError(
                f"{self.name} maps {self.path}, which is missing or has changed since the call; leave the file "
                f"as it is, where every worker sees it, or pass numpy.array({self.name})"
            )


def _stamp(path: str) -> tuple[int, ...]:
    """The file's size, time and inode; nothing if there is no file."""
    return attrgetter("st_size", "st_mtime_ns", "st_ino")(os.stat(path)) if os.path.isfile(path) else ()


def _maps(whole: np.memmap, path: str) -> bool:
    """Whether the file now at `path` holds what is mapped. Linux knows; elsewhere the bytes are compared."""
    if os.path.exists("/proc/self/maps"):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")[:-1]:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= whole.ctypes.data < stop:
                return line.split(maxsplit=5)[-1] == path  # A replaced file's name has " (deleted)" added.
    held = np.memmap(path, mode="r")[whole.offset : whole.offset + whole.nbytes]
    return held.data == whole.ravel("K").view(np.uint8).data
