"""Traces an op that may capture the tensors of PyTorch or JAX, and may call that library's functions.

A tensor's contents are never read, since under `grad`, `vmap` or `jit` it has none. It becomes a `Tensor` among the
op's values, which the caller makes an input. What the op computes from tensors alone, such as `-gamma`, the library
computes, and so knows the derivative of. Where a symbol takes part, the call is spelled in NumPy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any, Protocol

import numpy as np

from hmlp.ops import kinds, weak
from hmlp.ops.captured import HostArray, Selection, Whole, load
from hmlp.ops.mirror import original
from hmlp.ops.recorder import Recorder, Value
from hmlp.ops.standins import Tracing
from hmlp.ops.symbol import Symbol

_NUMPY_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert".split()
_ARITHMETIC = {id(getattr(operator, f"__{name}__")) for name in "add sub mul truediv pow neg abs".split()}


class Library(Protocol):
    """What tracing needs to know of PyTorch or JAX."""

    functions: dict[int, Callable[..., Any]]  # By the id of each of its functions: the same on symbols.
    methods: dict[str, Callable[..., Any]]  # Likewise for its tensors' methods, by name.
    xp: Any  # Its namespace.

    def is_tensor(self, value: Any) -> bool: ...

    def is_function(self, value: Any) -> bool: ...

    def is_weak(self, tensor: Any) -> bool:
        """Whether a float tensor without axes leaves the dtype of a result to the other operand."""

    def readable(self, tensor: Any, name: str) -> tuple[Any, np.dtype]:
        """The tensor in a dtype that NumPy has, and that dtype."""

    def is_recording(self) -> bool:
        """Whether what the library computes now has gradients."""

    def layers(self, function: Any) -> Sequence[Any]:
        """What a call of one of the library's modules runs in turn, where that may be a user's code. Else nothing."""

    def watching(self, r: Recorder) -> AbstractContextManager[None]:
        """While the op runs, it refuses what would change a gradient unseen."""


@dataclass(frozen=True, eq=False)
class WithTensors:
    """An op that is to be traced in this way. Its trace is never reused."""

    op: Any
    library: Library

    def __call__(self, *args: Any) -> Any:
        return self.op(*args)


def with_tensors(op: Any, library: Library) -> Any:
    """Ufuncs and builtins stay as they are: they capture nothing, and some are known by their identity."""
    if op is None or isinstance(op, np.ufunc | BuiltinFunctionType):
        return op
    layers = library.layers(op)
    return WithTensors(layers[0] if len(layers) == 1 else op, library)  # Only its `forward` shows a module's arity.


def as_given(op: Any) -> Any:
    return op.op if type(op) is WithTensors else op


class Tensor:
    """A tensor, with as much of an ndarray's interface as a load needs."""

    def __init__(self, tensor: Any, dtype: np.dtype) -> None:
        self.tensor, self.dtype, self.shape, self.ndim = tensor, dtype, tuple(map(int, tensor.shape)), tensor.ndim

    def __getitem__(self, slices: tuple[slice, ...]) -> Tensor:
        return self if all(each == slice(None) for each in slices) else Tensor(self.tensor[slices], self.dtype)

    @property
    def T(self) -> Tensor:
        return self if self.ndim < 2 else Tensor(self.tensor.T, self.dtype)

    def astype(self, dtype: np.dtype) -> Tensor:
        """Its contents are converted once they are known."""
        return self


class _Captured:
    """What an op gets for a tensor. The library does whatever needs no symbol."""

    _recorder: Recorder
    _tensor: Any

    def __getattr__(self, name: str) -> Any:
        tensors = self._recorder.tensors
        if name == "item" and self._tensor.ndim:
            return tensors.computed(_call_method, (self, "reshape", ()), {}).item
        if name.startswith("_") or name == "dtype" or not hasattr(self._tensor, name):
            return super().__getattr__(name)  # type: ignore[misc]
        if not callable(getattr(self._tensor, name)):
            return tensors.computed(getattr, (self, name), {})

        def method(*args: Any, **options: Any) -> Any:
            if is_symbolic((args, options)):
                return super(_Captured, self).__getattr__(name)(*args, **options)  # type: ignore[misc]
            return tensors.computed(_call_method, (self, name, *args), options)

        return method


def _call_method(tensor: Any, name: str, *args: Any, **options: Any) -> Any:
    return getattr(tensor, name)(*args, **options)


def _forward_operator(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def method(self: _Captured, *others: Any) -> Any:
        if is_symbolic(others) or any(issubclass(type(other), np.ndarray) for other in others):
            return getattr(super(_Captured, self), name)(*others)
        return self._recorder.tensors.computed(function, (*others, self) if is_reflected else (self, *others), {})

    setattr(_Captured, name, method)


for _name in _BINARY + _OTHER_OPERATORS:
    _forward_operator(f"__{_name}__", getattr(operator, f"__{_name}__"))
for _name in _BINARY:
    _forward_operator(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)


class _CapturedScalar(_Captured, Symbol):
    pass


class _CapturedArray(_Captured, Selection):
    is_indexed = True  # Its contents are known only at run time, so NumPy's functions must take it as a vector.

    def __getitem__(self, key: Any) -> Any:
        if is_symbolic(key):
            return super().__getitem__(key)
        return self._recorder.tensors.computed(operator.getitem, (self, key), {})


def is_symbolic(x: Any) -> bool:
    """Whether `x` has a symbol or a vector that is not just a tensor."""
    if type(x) in (tuple, list, dict):
        return any(map(is_symbolic, x.values() if type(x) is dict else x))
    return isinstance(x, Value | Whole) and not isinstance(x, _Captured)


def _is_float(x: Any) -> bool:
    return type(x) is _CapturedScalar and x._recorder.dtype(x._node).kind == "f"


def _concrete(x: Any) -> Any:
    """As the library takes it."""
    if isinstance(x, _Captured):
        return x._tensor
    if isinstance(x := original(x), tuple | list):
        return (list if isinstance(x, list) else tuple)(map(_concrete, x))
    return np.array(x) if isinstance(x, HostArray) else x


def _key(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x), *map(_key, x)
    return (type(x), repr(x)) if type(x) in (*kinds.OF_CLASS, str, slice) else id(x)


class TensorTracing(Tracing):
    def __init__(self, r: Recorder, keeps_floats: bool, library: Library) -> None:
        super().__init__(r, False, keeps_floats)
        r.tensors, self._library, self._watch = self, library, ExitStack()
        self._watch.enter_context(library.watching(r))

    def forget(self) -> None:
        self._watch.close()
        super().forget()

    def is_tensor(self, value: Any) -> bool:
        return not isinstance(value, Value | Whole) and self._library.is_tensor(value)

    def adopted(self, value: Any) -> Any:
        """The counterpart of a tensor that library code has handed over. Anything else stays as it is."""
        return self(value) if self.is_tensor(value) else value

    def _counterpart(self, value: Any) -> Any:
        if id(value) in self._library.functions:  # A class too, such as `jnp.float32`.
            return self.proxy(value)
        if not self.is_tensor(value):
            return super()._counterpart(value)
        r = self._recorder
        array = Tensor(*self._library.readable(value, f"a tensor that {r.name} captured"))
        if array.ndim:
            counterpart: Any = _CapturedArray(r, array, (None,) * array.ndim)
        else:
            number = load(r, array, [])
            number = weak.weaken(number) if array.dtype == np.float64 and self._library.is_weak(value) else number
            counterpart = _CapturedScalar(r, number._node, number._kind)
        counterpart._tensor = value
        return counterpart

    def computed(self, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """The library's own result. It is the same object on every path, as the paths' conditions must be."""
        concrete, options = _concrete(tuple(args)), {name: _concrete(x) for name, x in options.items()}
        key = id(function), self._library.is_recording(), _key((*concrete, *options.items()))
        if key not in self.attributes:
            self.attributes[key] = function(*concrete, **options), function, concrete, options  # Their ids stay taken.
        result = self(self.attributes[key][0])
        return self._in_graph(result, function, args) if self._recorder.depth and not options else result

    def _in_graph(self, result: Any, function: Any, args: Sequence[Any]) -> Any:
        """A result inside a branch, as a node of the graph if it is plain arithmetic on floats.

        Were the branch not taken, the library would multiply 0 by the derivative of, say, 1 / sigma at 0, and get NaN.
        """
        r = self._recorder
        if function is _call_method:
            function, args = self._library.methods.get(args[1]), (args[0], *args[2:])
        function = self._library.functions.get(id(function), function)
        is_plain = id(function) in _ARITHMETIC or (isinstance(function, np.ufunc) and function.nin == len(args))
        if not (is_plain and all(_is_float(x) or type(x) in (int, float) for x in args) and _is_float(result)):
            return result
        if not any(map(_is_float, args)):  # Nothing in it has a derivative.
            return result
        number = function(*[r.typed(x._node) if _is_float(x) else x for x in args])
        recorded = _CapturedScalar(r, r.force(number, result._kind), result._kind)
        recorded._tensor = result._tensor
        return recorded

    def answered(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if not is_symbolic((args, options)) and self._library.is_function(function):
            self.check_purity(function)
            return self.computed(function, args, options)
        if layers := self._library.layers(function):  # They are traced as the op itself is.
            return reduce(lambda x, layer: self(layer)(x), layers[1:], self(layers[0])(*args, **options))
        if id(function) not in self._library.functions:
            return super().answered(function, args, options)
        return self._spelled(self._library.functions[id(function)], *args, **options)

    def method(self, value: Any, name: str) -> Callable[..., Any] | None:
        """A symbol's or a vector's method, if the library's tensors have one of that name."""
        return partial(self._spelled, self._library.methods[name], value) if name in self._library.methods else None

    def _spelled(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        options = {_NUMPY_KEYWORDS.get(name, name): self.adopted(x) for name, x in options.items()}
        is_numpys = getattr(function, "__module__", None) == "numpy"  # Some of those need their stand-ins.
        return (self(function) if is_numpys else function)(*map(self.adopted, args), **options)

    def arrays_of(self, members: Sequence[Any]) -> list[Tensor] | None:
        """None unless all the members of a captured list are tensors with axes."""
        return [x._array for x in members] if all(type(x) is _CapturedArray for x in members) else None

    def joined(self, arrays: Sequence[Tensor]) -> Tensor:
        return Tensor(self._library.xp.concatenate([array.tensor.reshape(-1) for array in arrays]), arrays[0].dtype)
