"""Makes Ctrl-C wait for code that cannot survive it."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Libraries such as polars put a C handler in front of Python's. `signal.signal` drops it, so it is saved as well.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_SIGACTION_BYTES = 512  # More than any system's `struct sigaction`.


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """A Ctrl-C inside the block takes effect at its end."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # No handler written in Python can run here.
        return
    interrupted: list[FrameType | None] = []
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, lambda number, frame: interrupted.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        _sigaction(signal.SIGINT, action, None)
        if interrupted:
            handler(signal.SIGINT, interrupted.pop())
