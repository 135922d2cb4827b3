"""The state of one trace: its nodes, its run-time values, and the path that the op is now taking."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from hmlp.ops import kinds
from hmlp.ops.builder import FALSE, TRUE, Builder
from hmlp.ops.errors import Untraceable
from hmlp.ops.kinds import COMPUTED, FLOAT64, INT64, RANGE, UINT64, Bounds, Type
from hmlp.ops.limits import MAX_NODES, MAX_PATHS
from hmlp.tape import class_of, step

IMPURE = "it takes different steps each time that it is called"


class Value:
    """A scalar that is known only at run time. `symbol.Symbol` gives it a number's behaviour.

    A symbol passes `isinstance` for the class that it stands for, so test for `Value` first.
    """

    __slots__ = ("_bounds", "_kind", "_node", "_recorder")

    def __init__(self, recorder: Recorder, node: int, kind: str, bounds: Bounds | None = None) -> None:
        self._recorder, self._node, self._kind, self._bounds = recorder, node, kind, bounds


def kind_of(x: Any) -> str:
    return x._kind if isinstance(x, Value) else kinds.OF_CLASS[class_of(x)]


def type_of(x: Any) -> Type:
    return Type(x._kind, x._bounds) if isinstance(x, Value) else kinds.type_of(x)


def bounds_of(x: Any) -> Bounds:
    """Of an integer or a bool."""
    return (x._bounds or RANGE[x._kind]) if isinstance(x, Value) else (int(x), int(x))


def operand(x: Any) -> Any:
    """A symbol or a plain number; None for anything else."""
    return x if isinstance(x, Value) else kinds.number(x)


def recorder_of(*args: Any) -> Recorder | None:
    for x in args:
        if isinstance(x, Value):
            return x._recorder
    return None


@step
def _converted(number: Any, dtype: np.dtype) -> Any:
    return dtype.type(number) if dtype.kind in "fc" else np.asarray(number).astype(dtype)[()]


@step
def _differ(x: np.generic, y: np.generic) -> bool:
    return x.data.tobytes() != y.data.tobytes()


def torch_function(function: Any, types: Any, args: tuple[Any, ...] = (), options: Any = None) -> Any:
    """Answers PyTorch where its own code, such as that of `nn.Linear`, meets a symbol or a vector."""
    r = next((x._recorder for x in args if hasattr(type(x), "__torch_function__") and hasattr(x, "_recorder")), None)
    answer = r.tensors.answered(function, args, options or {}) if r and r.tensors else None
    return NotImplemented if answer is None else answer


class Recorder(Builder):
    def __init__(self, name: str, symbol: type[Value]) -> None:
        super().__init__()
        self.name = name
        self.symbol: Callable[..., Any] = functools.partial(symbol, self)
        self.values: list[Any] = []
        self.errors: dict[Hashable, Callable[[], BaseException]] = {}
        self.refusal: str | None = None  # Stays set even if the op or NumPy swallows `Untraceable`.
        self.cautions: list[str] = []  # Warnings for the user.
        self.tables: dict[int, tuple[Any, Any]] = {}  # By id: a sequence as arrays, and itself.
        self.catches = False  # The op has an `except`, so its faults must be raised for real.
        self.shown: Callable[[np.dtype], Any] = lambda dtype: dtype  # What the op gets for `.dtype`.
        self.on_vectors: Callable[..., Any]  # Set by the tracer: takes a function, its arguments and its options.
        self.tensors: Any = None  # A `tensors.TensorTracing`, where the op may use PyTorch or JAX.
        self.takes_points = False  # Whether the op is given whole points.
        self.is_limited = False  # Whether `MAX_NODES` applies: to an op, but not to what is built from its graph.
        self.paths = 1
        self._slots: dict[Hashable, int] = {}
        self._alive: list[Any] = []  # Objects whose ids are keys.
        self.replay([])

    def replay(self, script: list[tuple[int, bool]]) -> None:
        """Start a path that begins with these decisions and takes every later branch as true."""
        self.script = script
        self.depth = 0
        self.faults: dict[Hashable, int] = {}
        self.printed = False
        self._decided = {FALSE: False, TRUE: True}
        self._route, self._lifted, self._tests = 1, 0, 0

    def typed(self, node: int) -> Any:
        """The symbol of a node, of the node's own dtype."""
        return self.symbol(node, kinds.OF_CLASS[self.dtype(node).type])

    def leave(self) -> None:
        """End the last path. What is lifted from here on belongs to none of them."""
        self._route = 0

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Untraceable(self.refusal)

    def check_size(self) -> None:
        if self.is_limited and len(self.nodes) > MAX_NODES:
            self.refuse(f"it has more than {MAX_NODES} operations")

    def decide(self, condition: int) -> bool:
        self._tests += 1
        if self._tests > MAX_NODES:
            self.refuse("it has a loop whose length depends on the data")
        if condition in self._decided:
            return self._decided[condition]
        if self.depth == len(self.script):
            self.paths += 1
            if self.paths > MAX_PATHS:
                self.refuse(f"it has more than {MAX_PATHS} paths, or a loop whose length depends on the data")
            self.script.append((condition, True))
        expected, outcome = self.script[self.depth]
        if expected != condition:
            self.refuse(IMPURE)
        self.depth += 1
        self._route = 2 * self._route + outcome
        self._decided[condition] = outcome
        return outcome

    def fault(self, condition: int, error: type[Exception], message: str) -> None:
        """Python raises here if the condition holds."""
        if condition == FALSE:
            return
        if self.catches or condition == TRUE:
            if self.decide(condition):
                raise error(message)
            return
        key: Any = (error, message)
        self.errors.setdefault(key, functools.partial(error, f"{self.name}: {message}"))
        self.faults[key] = self.either(self.faults.get(key, FALSE), condition)

    def slot(self, source: Any, tag: Hashable, make: Callable[[Any], Any]) -> int:
        """The place in `values` of `make(source)`.

        Never shared for being equal, so a graph's structure does not depend on a float's value: only
        for being the same object, or for coming at the same point of a replay.
        """
        scalar = class_of(source) in kinds.OF_CLASS
        identity: Hashable = id(source), tag
        position = identity
        if scalar or source.shape:  # A 0-d device array is read once, ahead of the replays.
            self._lifted += 1
            position = (self._route, self._lifted), tag
        slot = self._slots.get(position, self._slots.get(identity))
        if slot is None:
            slot = len(self.values)
            self.values.append(make(source))
        elif scalar and _differ(make(source), self.values[slot]):
            self.refuse(IMPURE)
        self._slots[position] = slot
        if class_of(source) is float or not scalar:
            self._slots[identity] = slot
            self._alive.append(source)
        return slot

    def param(self, key: Hashable, value: Any, dtype: np.dtype) -> int:
        """A run-time constant that is the same wherever its key is."""
        slot = self._slots.setdefault(("param", key, dtype), len(self.values))
        if slot == len(self.values):
            self.values.append(dtype.type(value))
        return self.emit("param", dtype, (), slot)

    def lift(self, value: Any, dtype: np.dtype) -> int:
        """A plain number as a node, converted as by `astype`."""
        if kinds.OF_CLASS[class_of(value)] not in RANGE:
            return self.emit("param", dtype, (), self.slot(value, dtype, lambda x: _converted(x, dtype)))
        value = int(value)
        if dtype.kind in "iu":
            low, high = RANGE[kinds.OF_CLASS[dtype.type]]
            value = (value - low) % (high - low + 1) + low
        elif dtype.kind == "b":
            value = int(value != 0)
        return self.const(value, dtype) if -1 <= value <= 1 else self.param(value, value, dtype)

    def force(self, x: Any, kind: str) -> int:
        """A symbol or number as a node of this kind, converted as by `astype`."""
        if isinstance(x, Value):
            if x._kind == "int" and COMPUTED[kind].kind in "fc" and max(map(abs, bounds_of(x))) > 2**53:
                return self.cast(self.cast(x._node, FLOAT64), COMPUTED[kind])  # NumPy rounds twice too.
            return x._node if x._kind == kind else self.cast(x._node, COMPUTED[kind])
        return self.lift(x, COMPUTED[kind])

    def convert(self, x: Any, kind: str) -> int:
        """As `force`, but a Python int must fit, as it must in NumPy's arithmetic."""
        if kind in RANGE and kind != "bool_" and kind_of(x) == "int":
            (low, high), (least, most) = bounds_of(x), RANGE[kind]
            if low < least or high > most:
                message = f"a Python integer is out of bounds for {kinds.strong(kind)}"
                if not isinstance(x, Value):
                    raise OverflowError(f"{message}: {x}")
                under = self.test("less", x._node, self.const(least, INT64)) if low < least else FALSE
                over = self.test("less", self.const(most, INT64), x._node) if high > most else FALSE
                self.fault(self.either(under, over), OverflowError, message)
        return self.force(x, kind)

    def truth(self, x: Any) -> int:
        return self.force(x, "bool_")

    def signed(self, x: Any) -> int:
        """Whether an integer is negative."""
        low, high = bounds_of(x)
        if low >= 0 or high < 0:
            return TRUE if high < 0 else FALSE
        return self.test("less", x._node, self.zero(x._node))

    def compare_integers(self, op: str, x: Any, y: Any) -> int:
        """`less`, `less_equal` or `equal`, exactly, whatever the two types."""
        (x_low, x_high), (y_low, y_high) = bounds_of(x), bounds_of(y)
        if x_high < y_low or y_high < x_low:
            return TRUE if x_high < y_low and op != "equal" else FALSE
        span = min(x_low, y_low), max(x_high, y_high)
        for kind in (kinds.promote(kind_of(x), kind_of(y)), "int64", "uint64"):
            if kind in RANGE and kinds.within(span, kind):
                return self.test(op, self.force(x, kind), self.force(y, kind))
        unsigned = self.test(op, self.force(x, UINT64.name), self.force(y, UINT64.name))
        if op != "equal" and x_low < 0:
            return self.either(self.signed(x), unsigned)
        return self.both(self.negate(self.signed(x if x_low < 0 else y)), unsigned)
