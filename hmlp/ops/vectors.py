"""The 1-D arrays that an op computes with while it is traced.

A vector is one symbol, its element at an `index` node, so its length costs nothing. Elementwise work is a
scalar's. Taking an element or a slice substitutes for the index, and a reduction is a `fold` over it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.host import by_position, is_array, on_host
from hmlp.ops import kinds
from hmlp.ops.builder import TRUE
from hmlp.ops.captured import HostArray, Position, Selection, Whole, load
from hmlp.ops.compose import fused
from hmlp.ops.kinds import COMPUTED, INT64, NOMINAL, RANGE
from hmlp.ops.limits import MAX_UNROLLED
from hmlp.ops.loops import descend, substituted
from hmlp.ops.mirror import original
from hmlp.ops.recorder import Recorder, Value, kind_of, operand


class Point(NamedTuple):
    """An argument that is a row of X or of Y. In `Op.values` it stands for that whole array."""

    side: str  # The input that numbers the points: "row" or "column".
    kind: str
    length: int


class Vector(Whole):
    ndim = 1

    def __init__(self, element: Any, length: int, is_own: bool = True) -> None:
        self._recorder, self.element, self.length = element._recorder, element, length
        self.is_own = is_own  # Whether it shares its memory with nothing, so that the op may change it.

    shape = property(lambda self: (self.length,))  # type: ignore[assignment]
    size = property(lambda self: self.length)
    dtype = property(lambda self: self.element.dtype)
    T = property(lambda self: self)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(self.length))

    def __bool__(self) -> bool:
        if self.length != 1:
            raise ValueError(f"a vector of length {self.length} has no truth value; use .any(), .all() or np.where")
        return bool(self[0])

    def at(self, position: int) -> Any:
        """The element at the value of that int64 node, which is in range."""
        r = self._recorder
        r.check_size()
        (node,) = substituted(r, [self.element._node], {index(r, self.length): position})
        return r.symbol(node, self.element._kind)

    def __getitem__(self, key: Any) -> Any:
        r, key = self._recorder, key[0] if type(key) is tuple and len(key) == 1 else key
        if key is ...:
            return self
        if operand(key) is None and (isinstance(key, list | range) or is_array(key)):
            return self._picked(as_array(r, key))
        if type(key) is not slice:
            return self.at(self._position(key))
        taken, self.is_own = range(self.length)[key], False
        position = index(r, len(taken))
        if taken.step != 1:
            position = r.math("multiply", position, r.const(taken.step, INT64))
        if taken.start:
            position = r.math("add", position, r.const(taken.start, INT64))
        return Vector(self.at(position), len(taken), is_own=False)

    def _picked(self, key: Any) -> Vector:
        """The elements that a constant array of integers or bools picks."""
        r = self._recorder
        if isinstance(key, Whole) or key.ndim != 1:  # A sealed array too: the trace depends on its contents.
            r.refuse("it indexes a vector with an array that is not one constant list; choose with np.where")
        places = np.arange(self.length)[np.asarray(key) if len(key) else []]
        return Vector(self.at(element_of(r, places, index(r, len(places)))._node), len(places))

    def __setitem__(self, key: Any, value: Any) -> None:
        r = self._recorder
        if operand(value) is None or type(key) is slice:
            r.refuse("it assigns to a slice of a vector; build the vector with np.where or np.concatenate")
        here = r.test("equal", index(r, self.length), self._position(key))
        new = r.convert(operand(value), self.element._kind)
        self.change(r.symbol(r.select(here, new, self.element._node), self.element._kind))

    def change(self, element: Any) -> None:
        if not self.is_own:
            self._recorder.refuse("it changes a point, a row or a slice in place; write d = d - e, not d -= e")
        self.element = element

    def _position(self, key: Any) -> int:
        r, at = self._recorder, operand(key)
        if at is None or kind_of(at) not in RANGE or COMPUTED[kind_of(at)].kind == "b":
            r.refuse("it indexes a vector with something other than an integer or a slice; choose with np.where")
        message = f"an index is out of range for a vector of length {self.length}"
        if not self.length:
            raise IndexError(message)
        if not isinstance(at, Value):
            if not -self.length <= at < self.length:
                raise IndexError(f"{message}: {at}")
            return r.const(int(at) % self.length, INT64)
        inside = r.truth((key >= -self.length) & (key < self.length))
        r.fault(r.negate(inside), IndexError, message)
        node = r.force(at, "int64")
        wrapped = r.select(r.signed(at), r.math("add", node, r.const(self.length, INT64)), node)
        return r.emit("select", INT64, (inside, wrapped, r.const(0, INT64)))


def index(r: Recorder, length: int, level: int = 0) -> int:
    """The node that runs over a vector's elements. Only the inner loop of a matrix product is above level 0."""
    return r.emit("index", INT64, (), (level, length))


def point(r: Recorder, described: Point) -> Vector:
    r.values.append(described)
    place = (TRUE, r.emit("input", INT64, (), described.side), index(r, described.length))
    element = r.symbol(r.emit("load", COMPUTED[described.kind], place, len(r.values) - 1), described.kind)
    return Vector(element, described.length, is_own=False)


def as_array(r: Recorder, x: Any) -> Any:
    """A vector, a `Selection` or an ndarray for anything that NumPy would take as an array. A scalar stays."""
    x = original(x) if r.tensors is None else r.tensors.adopted(original(x))
    if isinstance(x, Whole) or operand(x) is not None:
        return x
    if isinstance(x, HostArray) or type(x) is np.ndarray:
        return x.copy() if x.flags.writeable else x  # The op made it, and may yet change it.
    if isinstance(x, list | tuple | range):
        is_symbolic = any(isinstance(member, Value | Whole) for member in x)
        return of_scalars(r, x) if is_symbolic else on_host(x, "a list in an op")
    if not is_array(x):
        r.refuse(f"it combines a value with an object of type {x.__class__.__name__}")
    return by_position(x, 1)


def as_vector(r: Recorder, x: Any) -> Any:
    """`x` as a `Vector`, or as a scalar if it is one."""
    x = as_array(r, x)
    if type(x) is Vector or operand(x) is not None:
        return x if type(x) is Vector else operand(x)
    if x.ndim != 1:
        r.refuse(f"it computes with an array of {x.ndim} axes, but only M @ v takes a matrix; index a row first")
    return Vector(element_of(r, x, index(r, len(x))), len(x), is_own=False)


def element_of(r: Recorder, array: Any, *positions: int) -> Any:
    """The element of an ndarray or a `Selection` at the values of those int64 nodes, which are in range."""
    key = tuple(map(Position, positions))
    return array.take_at(key) if isinstance(array, Selection) else load(r, array, list(key))


def of_scalars(r: Recorder, members: Sequence[Any], dtype: Any = None) -> Vector:
    """As `np.array` of them."""
    scalars = [operand(member) for member in members]
    if any(scalar is None for scalar in scalars):
        r.refuse("it makes a matrix, but only vectors can be computed; use np.array on scalars, or np.concatenate")
    kind = kinds.of_dtype(dtype or np.result_type(*[NOMINAL[kind_of(x)] for x in scalars]), "the dtype of a vector")
    return joined(r, [Vector(r.symbol(r.convert(x, kind), kind), 1) for x in scalars])


def joined(r: Recorder, pieces: Sequence[Vector]) -> Vector:
    """As `np.concatenate`."""
    kind = kinds.of_dtype(np.result_type(*[NOMINAL[piece.element._kind] for piece in pieces]), "a vector's dtype")
    end = length = sum(map(len, pieces))
    position, node = index(r, length), r.const(0, COMPUTED[kind])
    for piece in reversed([piece for piece in pieces if len(piece)]):
        inside, within = r.test("less", position, r.const(end, INT64)), r.const(0, INT64)
        if len(piece) > 1:  # Every piece is read at every position, so each must stay in its range.
            moved = r.math("add", position, r.const(len(piece) - end, INT64))
            within = r.math("minimum", r.math("maximum", moved, within), r.const(len(piece) - 1, INT64))
        value = r.force(piece.at(within), kind)
        node = value if end == length else r.emit("select", COMPUTED[kind], (inside, value, node))
        end -= len(piece)
    return Vector(r.symbol(node, kind), length)


def common_length(vectors: Sequence[Any], deed: str, *, broadcasts: bool = True) -> int:
    lengths = [len(vector) for vector in vectors]
    distinct = set(lengths) - {1} if broadcasts else set(lengths)
    if len(distinct) > 1:
        raise ValueError(f"{deed} vectors of differing lengths: {' and '.join(map(str, dict.fromkeys(lengths)))}")
    return distinct.pop() if distinct else 1


def elementwise(r: Recorder, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A function of scalars, applied to the elements of the vectors among `args`. None stays as it is."""
    args = [x if x is None and not isinstance(function, np.ufunc) else as_vector(r, x) for x in args]
    length = common_length([x for x in args if type(x) is Vector], "it combines")
    scalars = [x if type(x) is not Vector else x.element if len(x) == length else x[0] for x in args]
    # The scalar function's faults are about one element. Python raises if any element has one.
    outer, catches, r.faults, r.catches = r.faults, r.catches, {}, False
    try:
        result = function(*scalars)
    finally:
        faults, r.faults, r.catches = r.faults, outer, catches
    key: Any  # The error's class and its message.
    for key, condition in faults.items():
        r.fault(fold(Vector(r.symbol(condition, "bool_"), length), "bitwise_or", False)._node, *key)

    def vector(element: Any) -> Vector:
        kind = kinds.strong(kind_of(element))
        return Vector(r.symbol(r.convert(element, kind), kind), length)

    return tuple(map(vector, result)) if isinstance(result, tuple) else vector(result)


def fold(vector: Vector, ufunc: str, start: Any, over: int | None = None) -> Any:
    """The elements combined in order by the graph's ufunc, from its identity `start`. A short loop is unrolled.

    `over` is the index to run through, if the vector's element has another one that is to stay free.
    """
    r, element, kind = vector._recorder, vector.element._node, vector.element._kind
    over = index(r, len(vector)) if over is None else over
    first = (
        r.force(COMPUTED[kind].type(start).item(), kind) if start not in (0, 1) else r.const(int(start), COMPUTED[kind])
    )
    if len(vector) > MAX_UNROLLED:
        return r.symbol(r.emit("fold", COMPUTED[kind], (over, element, first), ufunc), kind)

    def step(total: int, term: int) -> int:
        return fused(r, r.math(ufunc, total, term), term)

    terms = [substituted(r, [element], {over: r.const(at, INT64)})[0] for at in range(len(vector))]
    return r.symbol(functools.reduce(step, terms) if terms else first, kind)


def folded(element: Any, over: int, ufunc: str, start: Any) -> Any:
    """The same for a symbol, and any index."""
    return fold(Vector(element, element._recorder.nodes[over][3][1]), ufunc, start, over)


def inner_index(vector: Vector) -> int:
    """An index over the vector that none of the loops in its element uses."""
    r = vector._recorder
    nodes = (r.nodes[position] for position in descend(r.nodes, [vector.element._node])[0])
    return index(r, len(vector), 1 + max((attr[0] for op, _, _, attr in nodes if op == "index"), default=0))
