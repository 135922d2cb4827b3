"""Lets a repeated call skip all that it decided the last time. `hmlp.tape` says why that is sound.

A call's *key* is all of it but its *inputs*: the contents of its arrays and the values of its floats, whether those are
arguments or were captured by its ops. The third call with one key is run twice, the second time on a tape. If both runs
ask the same of the engine and give the same bits, the tape's replay serves later calls with that key. Of a
result on a GPU only the layout is compared.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from hmlp.gate.device import on_their_gpu
from hmlp.gkmx.settings import current
from hmlp.ops.fingerprint import Changeable
from hmlp.ops.inputs import key_of, with_inputs
from hmlp.tape import is_cupys
from hmlp.tape.recording import Tape, Unrepeatable
from hmlp.tape.script import MISS
from hmlp.tape.steps import current_watch, watching

P = ParamSpec("P")
T = TypeVar("T")
Replay = Callable[..., Any]

FIRST_RECORDING = 3  # A recording takes as long as some ten calls. Each further one waits twice as long as the last.
LONGEST_CALL = 0.01  # Seconds. A longer call would gain little, and a replay shows no progress bar.
MAX_KEYS = 512
_PAYING_HITS = 32  # So many replays have paid for their recording.
_MAX_REPLAYS = 4  # Of one key, for data that takes different branches.
_MAX_FAILURES = 8  # In a row. The replays are then dropped, since each may do much of the work before it fails.


class _Record:
    """What is known of the calls that have one key. Threads may race here, which can only delay or lose a replay."""

    __slots__ = ("failures", "floats", "hits", "misses", "next_recording", "replays", "varying")

    def __init__(self, first_recording: int) -> None:
        self.replays: tuple[Replay, ...] = ()
        self.hits = self.misses = self.failures = 0
        self.next_recording = first_recording
        self.floats: dict[int, str] = {}  # Their first values, by place among the inputs.
        self.varying: set[int] = set()

    def note_floats(self, inputs: list[Any]) -> None:
        for place, value in enumerate(inputs):
            if (
                isinstance(value, float | np.floating)
                and self.floats.setdefault(place, text := float(value).hex()) != text
            ):
                self.varying.add(place)

    def is_due(self, inputs: list[Any]) -> bool:
        """Counts a call that no replay has served, and says whether to record it."""
        self.note_floats(inputs)
        if self.hits >= _PAYING_HITS:
            self.hits, self.misses, self.next_recording = 0, 0, FIRST_RECORDING
        self.misses, self.failures = self.misses + 1, self.failures + 1
        if self.failures >= _MAX_FAILURES:
            self.replays = ()
        if self.misses < self.next_recording:
            return False
        self.next_recording = 2 * self.misses
        return True

    def put_first(self, replay: Replay) -> None:
        self.replays = (replay, *[other for other in self.replays if other is not replay])[:_MAX_REPLAYS]
        self.failures = 0


class _Records(dict[Hashable, _Record]):
    """By key."""

    patience = FIRST_RECORDING  # For a new key.

    def add(self, key: Hashable) -> _Record:
        """If the keys are so many that replays are dropped before they pay, later ones are recorded less soon."""
        if len(self) >= MAX_KEYS:
            recorded = [record.hits for record in list(self.values()) if record.replays]
            if sum(recorded) < len(recorded) * _PAYING_HITS:
                self.patience = min(2 * self.patience, _PAYING_HITS)
            self.clear()
        record = self[key] = _Record(self.patience)
        return record

    def forget(self) -> None:
        self.clear()
        self.patience = FIRST_RECORDING


_ndarray = np.ndarray  # NumPy has a `__getattr__`, so Python is slow to find its names.
_records = _Records()
forget = _records.forget


class Owner:
    """An object that never changes what its methods give. Their replays may hold its arrays, and so go when it goes."""

    def __init__(self) -> None:
        self.records = _Records()


def reusing(function: Callable[P, T], *, is_owned: bool = False) -> Callable[P, T]:
    """Marks a public function. Its result must follow from its arguments, the options and the steps that it takes.

    It can be replayed if it writes only to `out` or, as in BLAS, to an argument x for which it gets `overwrite_x`.
    If it `is_owned`, its first argument is an `Owner`, which has no part in the key.
    """
    function = on_their_gpu(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> T:
        inputs: list[Any] = []
        if current_watch() or (key := _key(function, args[1:] if is_owned else args, options, inputs)) is None:
            return function(*args, **options)
        records = args[0].records if is_owned else _records
        record = records.get(key) or records.add(key)
        replays = record.replays
        for replay in replays:
            if (result := replay(*inputs)) is not MISS:
                record.hits += 1
                if record.failures or replay is not replays[0]:
                    record.put_first(replay)
                return result
        if not record.is_due(inputs) or current().progress:
            return function(*args, **options)
        return _recorded(_Call(function, args[:is_owned], args[is_owned:], options), key, inputs, record)

    return call


def _key(function: Any, args: Sequence[Any], options: Mapping[str, Any], inputs: list[Any]) -> Hashable:
    """None if the call has none. Arrays and strings take a quicker way to what `key_of` does."""
    key = [function, current(), len(args), *options]
    try:
        for x in (*args, *options.values()) if options else args:
            if (cls := type(x)) is _ndarray:
                key.append((x.dtype, x.shape, x.strides))
                inputs.append(x)
            else:
                key.append(x if cls is str else key_of(x, inputs))
    except Changeable:
        return None
    return tuple(key)


class _Call(NamedTuple):
    function: Callable[..., Any]
    owners: Sequence[Owner]  # One or none.
    args: Sequence[Any]
    options: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.function(*self.owners, *self.args, **self.options)

    def with_inputs(self, inputs: Iterator[Any]) -> _Call:
        args = [with_inputs(x, inputs) for x in self.args]
        return self._replace(args=args, options={name: with_inputs(x, inputs) for name, x in self.options.items()})


def _recorded(call: _Call, key: Hashable, inputs: list[Any], record: _Record) -> Any:
    """Makes the call, and gives the record its replay if there is one. A failure on the tape is not raised."""
    varying, record.varying, record.floats = record.varying, set(), {}  # If they cannot vary, they may yet settle.
    with Tape() as tape:
        taped = None
        with suppress(Unrepeatable, Exception):  # Before the call changes its outputs.
            taped = call.with_inputs(iter(tape.inputs(inputs, varying, _outputs(call))))
        with watching() as plain:
            started = time.thread_time()
            result = call()
        if taped is None or time.thread_time() - started >= LONGEST_CALL:
            return result
        with suppress(Unrepeatable, Exception), watching(tape) as recorded, tape.errstate():
            if _key(call.function, taped.args, taped.options, []) == key:  # Another thread may have changed an op.
                replay, again = tape.finish(taped())
                if recorded.launches == plain.launches and _bits(again) == _bits(result):
                    record.put_first(replay)
                    record.varying |= varying
                    record.note_floats(inputs)
    return result


def _outputs(call: _Call) -> set[int]:
    """The ids of the arrays that the call may write to."""
    names = inspect.signature(call.function).parameters
    given = {**dict(zip(names, [*call.owners, *call.args], strict=False)), **call.options}
    found: list[Any] = []
    for name, value in given.items():
        if name == "out" or given.get(f"overwrite_{name}"):
            key_of(value, found)
    return set(map(id, found))


def _bits(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result), *map(_bits, result)
    if isinstance(result, np.ndarray):
        return result.dtype, result.shape, result.strides, result.tobytes()
    if is_cupys(result):  # Its contents stay where they are.
        return result.dtype, result.shape, result.strides, result.device.id
    return pickle.dumps(result)
