"""What the rest of the package may say to a tape. Where no call is being recorded, none of it has any effect."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from hmlp.tape.recording import Tape, filled, tracked_in

P = ParamSpec("P")
T = TypeVar("T")


class Watch:
    """One run of a call, which replays nothing. It notes what the engine is asked to do, and may have a tape."""

    def __init__(self, tape: Tape | None) -> None:
        self._tape = tape
        self.launches: list[Hashable] = []

    @property
    def tape(self) -> Tape | None:
        """None inside a step, which sees plain values."""
        return None if self._tape is None or self._tape.is_in_step else self._tape


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
current_watch = _watch.get


@contextmanager
def watching(tape: Tape | None = None) -> Iterator[Watch]:
    token = _watch.set(watch := Watch(tape))
    try:
        yield watch
    finally:
        _watch.reset(token)


def step(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function one step: it sees plain arrays and numbers, and a replay calls it again.

    Data must reach it as arguments, or in tuples, lists or dicts of them, and it may change nothing but those arrays.
    A replay goes on only if it gives the same bools, ints and strings as before, and arrays of the same layout.
    """

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        return as_step(function, *args, **options) if current_watch() else function(*args, **options)

    return call


def as_step(function: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Calls any function as if it were marked a `step`."""
    if (watch := current_watch()) and (tape := watch.tape) and tracked_in((args, options)):
        return tape.call(function, args, options)
    return function(*args, **options)


def renewed(function: Callable[P, T]) -> Callable[P, T]:
    """As `step`, for a function that a replay must call whatever its arguments: it allocates, or reads a setting."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        if (watch := current_watch()) and (tape := watch.tape):
            return tape.call(function, args, options)
        return function(*args, **options)

    return call


empty: Callable[[Any, Any], np.ndarray] = renewed(np.empty)
full = renewed(filled)


def is_recording() -> bool:
    return (watch := current_watch()) is not None and watch.tape is not None


def refuse_replay(reason: str) -> None:
    """Ends any recording, because the call is about to do something that a replay would not."""
    if (watch := current_watch()) and watch._tape:
        watch._tape.refuse(reason)
