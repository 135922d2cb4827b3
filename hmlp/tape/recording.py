"""The tape: a call's steps and guards, as they happen."""

from __future__ import annotations

import operator
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hmlp.jit.headers import DATA_AT, word_at
from hmlp.tape.script import Line, Script
from hmlp.tape.tracked import (
    OPERATORS,
    Tracked,
    TrackedArray,
    TrackedDeviceArray,
    TrackedScalar,
    is_cupys,
    root_of,
    value_of,
)

MAX_LINES = 2000
MAX_PINNED_BYTES = 1 << 10  # Enough for a metric's weights or a box.
MAX_CONSTANT_BYTES = 4 << 20
MAX_COPIED_BYTES = 16 << 20

# If one of these gives a view, it does so for any array of that layout, and otherwise it gives a copy.
_VIEWS = {
    getattr,
    operator.getitem,
    np.broadcast_to,
    np.moveaxis,
    *(getattr(np.ndarray, name) for name in "astype copy ravel reshape squeeze swapaxes transpose view".split()),
}
_READERS = {*_VIEWS, np.may_share_memory, np.shares_memory}  # These write nothing.
_OF_LAYOUTS = {np.ndim, np.shape, np.result_type, np.iscomplexobj}  # These read nothing.
_GUARDED = (bool, int, str, bytes, np.dtype)
_UNTOUCHED = "call"  # A mode of `np.errstate` that the package never sets.
_float_bits = struct.Struct("d").pack
_put_cell = struct.Struct("16s").pack_into


class Unrepeatable(BaseException):
    """The call does something that a replay could not. Not an `Exception`, so that nothing in the call catches it."""


def filled(shape: Any, value: Any, dtype: Any) -> np.ndarray:
    """`np.full` of one number, in a third of the time."""
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


def tracked_in(x: Any) -> list[Tracked]:
    """Those among the members of tuples, lists, dicts and slices."""
    if issubclass(type(x), Tracked):
        return [x]
    return [found for member in _members(x) for found in tracked_in(member)]


def _members(x: Any) -> Sequence[Any]:
    if type(x) is slice:
        return x.start, x.stop, x.step
    return list(x.values()) if type(x) is dict else x if type(x) is list or issubclass(type(x), tuple) else ()


def _assembler(x: Any) -> Callable[..., Any]:
    """The function that makes a container like `x` from its members."""
    cls, names = type(x), tuple(x) if type(x) is dict else ()
    if cls is dict:
        return lambda *members: dict(zip(names, members, strict=True))
    return (lambda *members: cls(members)) if cls in (list, tuple) else cls


def _has_data(x: Any) -> bool:
    return issubclass(type(x), Tracked | np.ndarray | list | dict) or is_cupys(x) or any(map(_has_data, _members(x)))


def _is_made_anew(x: Any) -> bool:
    """Whether a replay would make each part of `x` that its caller could change."""
    if type(x) in (tuple, list):
        return all(map(_is_made_anew, x))
    return issubclass(type(x), Tracked | np.number | np.bool_ | int | float | None)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _layout(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides


class Tape:
    def __init__(self) -> None:
        self.script = Script()
        self.is_in_step, self._thread = False, threading.get_ident()
        self.values: dict[str, Any] = {}  # By the names of their stand-ins.
        self.refusal: str | None = None  # Stays set even if NumPy swallows `Unrepeatable`.
        self._constants: list[tuple[np.ndarray, int]] = []  # The untracked arrays that steps read, with checksums.
        # These hold the names of arrays that are not views.
        self._fixed: set[str] = set()  # The caller's, which are only read.
        self._outputs: set[str] = set()  # The caller's, which may be written.
        self._new: set[str] = set()  # Those that share memory with none that came before them.

    def __enter__(self) -> Tape:
        return self

    def __exit__(self, *exception: object) -> None:
        """Lets go of all arrays, since a cache may have kept a stand-in, and with it the tape."""
        self.script, self._constants, self.values = Script(), [], {}
        self.script.is_finished = True

    def errstate(self) -> np.errstate:
        """To enclose the call, so that steps can tell which of NumPy's error modes it has set."""
        return np.errstate(all=_UNTOUCHED, call=self._on_float_error)  # type: ignore[arg-type]

    def _on_float_error(self, kind: str, flags: int) -> None:
        """A step meets its error again in a replay, under the caller's mode. Other arithmetic is not done again.

        Underflow there is let pass: NumPy is silent about it by default, and it tells the caller nothing.
        """
        if not self.is_in_step and kind != "underflow":
            self.refuse(f"NumPy may report {kind} outside any step")

    def refuse(self, reason: str) -> NoReturn:
        if self.script.is_finished:
            raise RuntimeError("a value of a recorded call has outlived it")
        self.refusal = self.refusal or reason
        raise Unrepeatable(self.refusal)

    def inputs(self, values: Sequence[Any], varying: set[int], outputs: set[int]) -> list[Any]:
        """The call's stand-ins for the replay's arguments: arrays, and floats that stay the same unless `varying`.

        Only the arrays whose ids are in `outputs` can be written, and those are copies.
        """
        script, arrays, given = self.script, dict[int, TrackedArray](), list[Any]()
        for place, value in enumerate(values):
            name = script.parameter()
            if type(value) is not np.ndarray and not is_cupys(value):
                given.append(TrackedScalar(self, name, value))
                given[-1] = given[-1] if place in varying else self.pinned(given[-1])
                continue
            if id(value) in arrays:
                script.guard("{} is {}", name, arrays[id(value)]._name)
            elif is_cupys(value):
                if id(value) in outputs:
                    self.refuse("it writes to an array of the caller's on a GPU")
                self._guard_distinct(name, value, arrays.values())
                arrays[id(value)] = TrackedDeviceArray(self, name, value)
            else:
                self._guard_distinct(name, value, arrays.values())
                is_output = id(value) in outputs
                if value.dtype.hasobject or (is_output and _span(value) > MAX_COPIED_BYTES):
                    self.refuse("an array cannot be copied")
                (self._outputs if is_output else self._fixed).add(name)
                arrays[id(value)] = TrackedArray(self, name, _twin(value) if is_output else _read_only(value))
            given.append(arrays[id(value)])
        return given

    def call(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any] = {}) -> Any:
        """Calls the function on the values, as a step, and gives its result as the call may see it."""
        tracked = self._checked(tracked_in((args, options)))
        if function in _OF_LAYOUTS:
            return function(*map(value_of, args))
        if function is np.may_share_memory and self._are_apart(*args[:2]):
            return False
        line = self.script.call(function, list(map(self._source, args)), {k: self._source(options[k]) for k in options})
        is_allocation = function in (np.empty, filled) and not tracked_in(args[0])  # Of a shape that cannot change.
        args, options = self._unwrapped((tuple(args), dict(options)))
        self.is_in_step = True
        try:
            result = function(*args, **options)
        except Exception as error:  # The call might catch it, and so learn something of the data.
            self.refuse(f"a step raised {error!r}")
        finally:
            self.is_in_step = False
        if function in _VIEWS and (view := self._view(line, tracked, args[0], result)) is not None:
            return view
        line.errors = {kind: mode for kind, mode in np.geterr().items() if mode != _UNTOUCHED}
        if function not in _READERS and any(map(self._is_output, tracked)):
            self.script.begin_writing()
        self.script.add(line)
        if function is operator.setitem or getattr(function, "__annotations__", {}).get("return") == "None":
            return None
        if function in _VIEWS:  # It has made a copy, whose shape may follow from a tracked index.
            is_regular = len(tracked) == 1 and tracked[0]._value is args[0] and type(tracked[0]) is TrackedArray
        else:
            is_regular = is_allocation or type(function) is np.ufunc or function in OPERATORS
        return self._result(line.target, result, tracked, is_regular)

    def launch(
        self, run: Callable[..., None], table: Any, places: Sequence[tuple[int, Tracked]], written: Sequence[Any]
    ) -> None:
        """The engine's step: `run(words, owner)`, where `owner` holds the arrays, and only the `written` ones change.

        The words are the table, with an array's address or a number's bytes at each of those places.
        """
        script, tracked = self.script, self._checked([x for _, x in places])
        if not all(type(x) is TrackedArray and x._value.flags.writeable for x in written if x.size):
            self.refuse("the engine writes an array that is not tracked")
        if any(map(self._is_output, written)):
            script.begin_writing()
        script.add(Line(f"words = {script.constant(table)}[:]"))
        for index, x in places:
            if type(x) is TrackedArray:
                address = f"{script.constant(word_at)}(id({root_of(x)._name}) + {DATA_AT}).value"
                script.add(Line(f"words[{index}] = {address}" + f" + {x._offset}" * bool(x._offset)))
            else:
                script.add(Line(f"{script.constant(_put_cell)}(words, {8 * index}, b''.join([{x._name}]))"))
        owner = "".join(f"{root_of(x)._name}, " for x in tracked if type(x) is TrackedArray)
        script.add(Line(f"{script.constant(run)}(words, ({owner}))"))
        run(table[:], tracked)

    def pinned(self, x: Tracked) -> Any:
        """The value, which a replay must then have too."""
        (x,), value, script = self._checked([x]), x._value, self.script
        if type(x) is TrackedArray:
            if root_of(x)._name not in self._fixed or _span(value) > MAX_PINNED_BYTES:
                self.refuse("it reads an array outside any step")
            value = _read_only(_twin(value))
        elif type(x) is not TrackedScalar:
            self.refuse(f"it looks into a {type(value).__name__}")
        bits = _float_bits if type(value) in (float, np.float64) else type(value).tobytes
        script.guard("{}({}) == {}", script.constant(bits), x._name, script.constant(bits(value)))
        return value

    def constant(self, array: np.ndarray) -> np.ndarray:
        """Notes an untracked array that a step reads. It must be the same at the end of the call."""
        if array.nbytes + sum(other.nbytes for other, _ in self._constants) > MAX_CONSTANT_BYTES:
            self.refuse("a replay would hold large arrays")
        self._constants.append((array, _checksum(array)))
        return _read_only(array)

    def finish(self, result: Any) -> tuple[Callable[..., Any], Any]:
        """The replay, and the values of the call's result."""
        self._checked(tracked_in(result))
        if not _is_made_anew(result):
            self.refuse("every replay would give the same object")
        if any(_checksum(array) != known for array, known in self._constants):
            self.refuse("an array that is not tracked has changed since a step read it")
        return self.script.function(self._source(result)), self._unwrapped(result)

    def _checked(self, tracked: list[Tracked]) -> list[Tracked]:
        if self.script.is_finished or self.is_in_step or any(x._tape is not self for x in tracked):
            self.refuse("a step reaches a tracked value that is not among its arguments")
        if threading.get_ident() != self._thread:
            self.refuse("it works on several threads")
        if self.script.guards_late:
            self.refuse("it looks at the data after it has written to the caller's arrays")
        if self.refusal:
            self.refuse(self.refusal)
        if len(self.script) > MAX_LINES:
            self.refuse("it takes too many steps")
        return tracked

    def _guard_distinct(self, name: str, array: np.ndarray, others: Iterable[Tracked]) -> None:
        """Code may ask whether two arrays are one, and `is` tells the tape nothing."""
        for other in others:
            if issubclass(type(other), TrackedArray) and _layout(other._value) == _layout(array):
                self.script.guard("{} is not {}", name, other._name)

    def _is_output(self, x: Any) -> bool:
        return type(x) is TrackedArray and root_of(x)._name in self._outputs

    def _are_apart(self, x: Any, y: Any) -> bool:
        """Whether the later of two arrays' roots is new memory."""
        names = [root_of(each)._name for each in (x, y) if type(each) is TrackedArray]
        return bool(names) and len(set(names)) == len(names) and max(names, key=self.script.age) in self._new

    def _source(self, x: Any) -> str:
        """The expression that gives `x` in a replay."""
        if issubclass(type(x), Tracked):
            return x._name
        if issubclass(type(x), np.ndarray):
            return self.script.constant(self.constant(x))
        if is_cupys(x):
            self.refuse("a step reaches an array on a GPU that is not tracked")
        if not _has_data(x):
            return self.script.constant(x)
        members = "".join(f"{self._source(member)}, " for member in _members(x))
        if type(x) in (tuple, list):
            return f"({members})" if type(x) is tuple else f"[{members}]"
        return f"{self.script.constant(_assembler(x))}({members})"

    def _unwrapped(self, x: Any) -> Any:
        """An untracked array becomes read-only, since a replay would write to the same one again."""
        if issubclass(type(x), np.ndarray):
            return _read_only(x)
        if issubclass(type(x), Tracked) or not _has_data(x):
            return value_of(x)
        return _assembler(x)(*map(self._unwrapped, _members(x)))

    def _view(self, line: Line, tracked: list[Tracked], array: Any, result: Any) -> TrackedArray | None:
        """If the step gave a view. The engine needs only its address, so a replay may not have to make it."""
        (source, *others) = tracked
        if others or type(source) is not TrackedArray or source._value is not array:
            return None
        if result is array:
            return source
        if type(result) is not np.ndarray or not (np.may_share_memory(result, array) or result.size == array.size == 0):
            return None
        line.is_optional = True
        self.script.add(line)
        offset = source._offset + result.ctypes.data - array.ctypes.data
        return TrackedArray(self, line.target, result, root_of(source), offset)

    def _result(self, name: str, value: Any, tracked: list[Tracked], is_regular: bool) -> Any:
        """A step's result. If the step `is_regular`, the layouts of its arguments settle that of an array it gives."""
        script, cls = self.script, type(value)
        is_on_gpu = is_cupys(value)
        for argument in tracked:
            if value is argument._value and (cls is np.ndarray or is_on_gpu):
                if is_on_gpu or not is_regular:
                    script.guard("{} is {}", name, argument._name)
                return argument
        if value is None or cls is bool:
            script.guard("{} is {}", name, script.constant(value))
            return value
        if cls is np.ndarray and is_regular:
            self._new.add(name)
            return TrackedArray(self, name, value)
        script.guard("type({}) is {}", name, script.constant(cls))
        if cls is np.ndarray or is_on_gpu:
            script.guard("({0}.dtype, {0}.shape, {0}.strides) == {1}", name, script.constant(_layout(value)))
            self._guard_distinct(name, value, tracked)
            return (TrackedDeviceArray if is_on_gpu else TrackedArray)(self, name, value)
        if cls is float or isinstance(value, np.generic):
            return TrackedScalar(self, name, value)
        if isinstance(value, _GUARDED):
            script.guard("{} == {}", name, script.constant(value))
            return value
        if isinstance(value, tuple | list):
            names = script.unpacked(name, len(value))
            members = [self._result(*each, tracked, is_regular) for each in zip(names, value, strict=True)]
            return _assembler(value)(*members)
        return Tracked(self, name, value)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _span(array: np.ndarray) -> int:
    """The bytes from its first element to its last or, if that is more, in all its elements."""
    low, high = byte_bounds(array)
    return max(high - low, array.nbytes) if array.size else 0


def _twin(array: np.ndarray) -> np.ndarray:
    """A copy with the same strides."""
    memory, first = np.empty(_span(array), np.uint8), array.ctypes.data - byte_bounds(array)[0] if array.size else 0
    twin: np.ndarray = np.ndarray(array.shape, array.dtype, memory, first, array.strides)
    twin[...] = array
    twin.flags.writeable = array.flags.writeable
    return twin
