"""The settings that a caller may change: threads, block sizes and the progress bar."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, NamedTuple

from hmlp.gkmx.host_threads import default_threads

MAX_THREADS = 1024


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be positive and at most {most}, got {value}")
    return int(value)


@dataclass(frozen=True)
class Blocking:
    """Tile and block sizes for `options`. The engine chooses any that are left out.

    Where it pays, the engine solves the transposed problem: `nr` and `nc` then run along m.

    Parameters
    ----------
    mr, nr : int, optional
        The register tile: `mr` (at most 32) broadcast rows by `nr` (at most 64) SIMD lanes.
    mc, nc : int, optional
        The packed blocks' widths. Multiples of `mr` and `nr` where those are given; else rounded up.
    kc : int, optional
        The greatest depth of one pass over k.
    unroll : int, optional
        Steps over k in one turn of the micro-kernel's loop, at most 8.

    Examples
    --------
    >>> Blocking(mr=4, mc=10)
    Traceback (most recent call last):
    ValueError: mc must be a multiple of mr, got mc=10 and mr=4
    """

    __module__ = "hmlp"  # Pickles name the class by its public path.

    mr: int | None = None
    nr: int | None = None
    mc: int | None = None
    nc: int | None = None
    kc: int | None = None
    unroll: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                most = {"mr": 32, "nr": 64, "unroll": 8}.get(field.name, 1 << 31)
                object.__setattr__(self, field.name, _count(field.name, value, most))
        for block, tile in (("mc", "mr"), ("nc", "nr")):
            whole, part = getattr(self, block), getattr(self, tile)
            if whole and part and whole % part:
                raise ValueError(f"{block} must be a multiple of {tile}, got {block}={whole} and {tile}={part}")


class Options(NamedTuple):
    chosen_threads: int | None = None
    blocking: Blocking | None = None
    progress: bool | None = None

    @property
    def threads(self) -> int:
        return self.chosen_threads or min(default_threads(), MAX_THREADS)


class _Local(threading.local):
    options = Options()


_local = _Local()


def current() -> Options:
    return _local.options


@contextmanager
def _applied(changes: dict[str, Any]) -> Iterator[None]:
    outer = _local.options
    _local.options = outer._replace(**{name: value for name, value in changes.items() if value is not None})
    try:
        yield
    finally:
        _local.options = outer


def options(*, threads: int | None = None, blocking: Blocking | None = None, progress: bool | None = None) -> Any:
    """Changes settings for the calls that this thread makes inside a ``with`` block.

    Parameters
    ----------
    threads : int, optional
        The most threads that a call uses. By default Numba's count, held to ``OMP_NUM_THREADS``,
        ``threadpoolctl``'s limit and the CPU quota. Results do not depend on it.
    blocking : Blocking, optional
        Tile and block sizes.
    progress : bool, optional
        Always or never show a progress bar. By default a terminal or a notebook gets one once a call has
        lasted three seconds.

    Examples
    --------
    >>> import hmlp
    >>> with hmlp.options(threads=1, blocking=hmlp.Blocking(kc=128)):
    ...     hmlp.matmul([[1, 2]], [[3], [4]])
    array([[11]])
    """
    if blocking is not None and not isinstance(blocking, Blocking):
        raise TypeError(f"blocking must be an hmlp.Blocking, got {blocking!r}")
    if progress not in (None, True, False):
        raise TypeError(f"progress must be True, False or None, got {progress!r}")
    chosen = None if threads is None else _count("threads", threads, MAX_THREADS)
    return _applied({"chosen_threads": chosen, "blocking": blocking, "progress": progress})
