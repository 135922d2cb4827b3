"""Arrays and sequences that an op has captured, made so that a symbol can index them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from hmlp.ops import kinds, weak
from hmlp.ops.builder import FALSE, TRUE
from hmlp.ops.kinds import COMPUTED, INT64, RANGE
from hmlp.ops.mirror import Mirror
from hmlp.ops.recorder import Recorder, Value, kind_of, operand, recorder_of


def _attribute(plain: Any, indexable: Any, name: str) -> Any:
    """The attribute as the plain array or tuple has it, except that `__getitem__` takes symbols."""
    found = getattr(plain, name)
    if getattr(found, "__self__", None) is not plain:
        return found
    method = Mirror({}).proxy(found, (lambda key: indexable[key]) if name == "__getitem__" else found)
    method.__self__ = indexable  # The op knows the object by its stand-in.
    return method


class HostArray(np.ndarray):
    """A read-only view. What is computed from it, such as `w.T` or `2 * w`, can be indexed too."""

    def __getattribute__(self, name: str) -> Any:
        is_telling = name.startswith("__") and not name.startswith("__array")
        if not is_telling:
            return super().__getattribute__(name)
        # Two methods are equal only if bound to one array. A strong reference would make a cycle that is never freed.
        state = super().__getattribute__("__dict__")
        plain = state["__plain__"]() if "__plain__" in state else None
        if plain is None:
            plain = np.asarray(self)
            state["__plain__"] = weakref.ref(plain)
        return _attribute(plain, self, name)

    def __getitem__(self, key: Any) -> Any:
        r = recorder_of(*key) if type(key) is tuple else recorder_of(key)
        return super().__getitem__(key) if r is None else Selection(r, self, (None,) * self.ndim)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if array.ndim == 0 else array.view(HostArray)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def item(self, *key: Any) -> Any:
        return super().item(*key) if recorder_of(*key) is None or len(key) != self.ndim else self[key].item()


class _TypedArray(HostArray):
    """For an op that may call `w.dtype.type`."""

    shown: Any = None

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self.shown or super().dtype


def host_array(array: np.ndarray, r: Recorder) -> HostArray:
    dtype = r.shown(array.dtype)
    view = array.view(HostArray if dtype is array.dtype else _TypedArray)
    if isinstance(view, _TypedArray):
        view.shown = dtype
    view.setflags(write=False)
    return view


def loadable(array: Any) -> Any:
    """The array in the dtype that a graph computes in; a copy only if it is float16 or byte-swapped."""
    array = np.asarray(array) if isinstance(array, np.ndarray) else array
    dtype = COMPUTED[kinds.OF_CLASS[array.dtype.type]]
    return array if array.dtype == dtype else array.astype(dtype)


class Selection:
    """An array, on the host or a device, with some axes already indexed: `M[i]` in `M[i][j]`."""

    def __init__(self, r: Recorder, array: Any, index: tuple[Any, ...]) -> None:
        self._recorder, self._array, self._index = r, array, index  # None marks an open axis.
        self.shape = tuple([n for n, at in zip(array.shape, index, strict=True) if at is None])
        self.ndim, self.dtype = len(self.shape), array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name == "size":
            return int(np.prod(self.shape))
        if name == "T" and self.ndim == len(self._index):
            return type(self)(self._recorder, self._array.T, self._index)
        self._recorder.refuse("it computes with a whole row of a captured array")

    def __eq__(self, other: object = None) -> bool:
        return self.whole

    __bool__ = __ne__ = __eq__

    def __repr__(self) -> str:
        self._recorder.printed = True
        return f"<array of shape {self.shape}>"

    def __getitem__(self, key: Any) -> Any:
        r, array, index = self._recorder, self._array, list(self._index)
        key = key if type(key) is tuple else (key,)
        axes = [axis for axis, at in enumerate(index) if at is None]
        if len(key) > len(axes) and not any(at is None or at is ... for at in key):
            raise IndexError(f"too many indices for a captured array of shape {array.shape}")
        for axis, at in zip(axes + [0] * len(key), key, strict=False):
            if type(at) is slice:
                array = array[(slice(None),) * axis + (at,)]
                continue
            at = operand(at)
            if at is None or COMPUTED[kind_of(at)].kind == "b":
                r.refuse("it indexes a captured array with something other than integers and slices")
            if kind_of(at) not in RANGE:
                raise IndexError(f"only integers are valid indices of a captured array, not {kind_of(at)}")
            index[axis] = at
        if any(at is None for at in index):
            return Selection(r, array, tuple(index))
        return load(r, array, index)


class Sealed(Selection):
    """A host array that gives nothing but its shape, its dtype and loads at indices not yet known."""

    def __getitem__(self, key: Any) -> Any:
        if (recorder_of(*key) if type(key) is tuple else recorder_of(key)) is None:
            self._recorder.refuse("it reads the contents of an array")
        return super().__getitem__(key)


def load(r: Recorder, array: Any, index: list[Any]) -> Any:
    kind = kinds.OF_CLASS.get(array.dtype.type)
    if kind is None:
        r.refuse(f"it indexes a captured array of dtype {array.dtype}")
    slot = r.slot(array, "array", loadable)
    inside, nodes = TRUE, []
    for axis, at in enumerate(index):
        length, node = r.param((slot, axis), array.shape[axis], INT64), r.convert(at, "int64")
        negative = r.signed(at)
        node = r.select(negative, r.math("add", node, length), node)
        if negative != FALSE or kind_of(at) == "uint64":
            inside = r.both(inside, r.test("less_equal", r.zero(node), node))
        inside = r.both(inside, r.test("less", node, length))
        nodes.append(node)
    r.fault(r.negate(inside), IndexError, f"an index is out of range for a captured array of shape {array.shape}")
    # A read within bounds is harmless on any path, so all paths share one load.
    return r.symbol(r.emit("load", COMPUTED[kind], (inside, *nodes), slot), kind)


def _member(sequence: Any, at: Value) -> Any:
    """`sequence[at]`: a load if the members are numbers of one type, else one path for each."""
    r, classes = at._recorder, set(map(type, sequence))
    if at._kind not in RANGE or at._kind == "bool_":
        raise TypeError(f"indices of a list or tuple must be integers, not {at._kind}")
    at = weak.to_int(at) if at._kind == "bool" else at
    if len(classes) == 1 and classes <= kinds.OF_CLASS.keys():
        if id(sequence) not in r.tables:
            r.tables[id(sequence)] = np.array(sequence), sequence
        kind, table = kinds.OF_CLASS[classes.pop()], r.tables[id(sequence)][0]
        if table.dtype == kinds.NOMINAL[kind]:
            bounds = (min(sequence), max(sequence)) if kind == "int" else None
            return r.symbol(load(r, table, [at])._node, kind, bounds)
    for position, member in enumerate(sequence):
        if (at == position) | (at == position - len(sequence)):
            return member
    raise IndexError(f"an index is out of range for a captured sequence of length {len(sequence)}")


class Tuple(tuple):
    def __getattribute__(self, name: str) -> Any:
        return _attribute(super().__getattribute__("__dict__").setdefault("plain", self[:]), self, name)

    def __getitem__(self, at: Any) -> Any:
        return _member(self, at) if isinstance(at, Value) else tuple.__getitem__(self, at)
