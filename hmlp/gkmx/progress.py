"""The progress bar of a long call."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hmlp.gkmx.settings import current

DELAY = 3.0  # Seconds before a bar appears unasked.


class _Local(threading.local):
    bar: Bar | None = None
    part: _Part | None = None


_local = _Local()


@cache
def _tqdm() -> Any:
    """tqdm without its monitor thread, or its lock between processes, which would fix the start method."""
    from tqdm.auto import tqdm
    from tqdm.std import TqdmDefaultWriteLock

    class LocalBar(tqdm):
        monitor_interval = 0

    LocalBar.set_lock(TqdmDefaultWriteLock.th_lock)
    return LocalBar


class Bar:
    """A context manager. The outermost one on a thread shows the work of all those inside it."""

    __slots__ = ("_done", "_part", "_shown", "_started", "_total")

    def __init__(self, total: float) -> None:
        self._total, self._done = total, 0.0
        self._shown: Any = None

    def __enter__(self) -> Bar:
        if _local.bar is None:
            _local.bar, self._part, self._started = self, _local.part, time.monotonic()
        return _local.bar

    def __exit__(self, *exception: object) -> None:
        if _local.bar is self:
            _local.bar = None
            if self._shown is not None:
                self._shown.close()

    def _is_wanted(self) -> bool:
        chosen = current().progress
        if chosen is not None:
            return chosen
        return time.monotonic() - self._started >= DELAY and (
            "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        )

    def advance(self, work: float) -> None:
        work = min(work, self._total - self._done)
        self._done += work
        if self._part is not None:
            self._part.advance(work / max(self._total, 1))
        elif self._shown is not None:
            self._shown.update(work)
        elif self._is_wanted():
            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            self._shown = _tqdm()(total=self._total, initial=self._done, desc="hmlp", bar_format=layout, miniters=0)


tracking = Bar


class _Part:
    def __init__(self, whole: Bar | None, work: float) -> None:
        self._whole, self._work, self._left = whole, work, 1.0

    def advance(self, fraction: float) -> None:
        fraction = min(fraction, self._left)
        self._left -= fraction
        if self._whole is not None and self._work:
            self._whole.advance(fraction * self._work)


@contextmanager
def counted_as(work: float) -> Iterator[None]:
    """What runs inside shows no bar of its own, and moves the one that is open by so much work: 0 for preparations."""
    outer, part = (_local.bar, _local.part), _Part(_local.bar, work)
    try:
        _local.bar, _local.part = None, part
        yield
        part.advance(1)
    finally:
        _local.bar, _local.part = outer
