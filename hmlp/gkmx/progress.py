"""The progress bar of a long call."""

from __future__ import annotations

import sys
import threading
import time
from functools import cache
from typing import Any

from hmlp.gkmx.settings import current

DELAY = 3.0  # Seconds before a bar appears unasked.


class _Local(threading.local):
    bar: Bar | None = None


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

    __slots__ = ("_done", "_shown", "_started", "_total")

    def __init__(self, total: float) -> None:
        self._total, self._done = total, 0.0
        self._shown: Any = None

    def __enter__(self) -> Bar:
        if _local.bar is None:
            _local.bar, self._started = self, time.monotonic()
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
        if self._shown is not None:
            self._shown.update(work)
        elif self._is_wanted():
            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            self._shown = _tqdm()(total=self._total, initial=self._done, desc="hmlp", bar_format=layout, miniters=0)


tracking = Bar
