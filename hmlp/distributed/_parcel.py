"""How a call's ops, and all that they capture, reach the workers."""

from __future__ import annotations

import io
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Parcel:
    """A recipe, pickled when the graph is built and run once in each process that needs its result.

    It is one key of the graph, on which the tasks depend, so it travels once to each worker.
    """

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._lock = threading.Lock()
        self._content: Any = None

    @classmethod
    def of(cls, recipe: Callable[[], Any]) -> Parcel:
        stream = io.BytesIO()
        try:
            _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(recipe)
        except (pickle.PicklingError, TypeError, ValueError) as error:
            raise TypeError(f"an op captures something that cannot be sent to a worker: {error}") from error
        return cls(stream.getvalue())

    def open(self) -> Any:
        with self._lock:
            if self._content is None:
                self._content = pickle.loads(self._payload)()
            return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self._payload,)

    def __sizeof__(self) -> int:
        return len(self._payload)


class _Pickler(cloudpickle.Pickler):
    """Sends the user's functions by value, with the globals that they read.

    By name, a worker would import them afresh and miss every global that has changed since.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and _is_users(obj):
            # cloudpickle sends by value any function that its module does not hold, such as a copy.
            copy = FunctionType(obj.__code__, obj.__globals__, obj.__name__, obj.__defaults__, obj.__closure__)
            copy.__kwdefaults__, copy.__dict__ = obj.__kwdefaults__, obj.__dict__
            obj = copy
        return super().reducer_override(obj)


def _is_users(function: FunctionType) -> bool:
    module = function.__module__ or ""
    path = getattr(sys.modules.get(module), "__file__", None)
    is_ours = module.partition(".")[0] in ("hmlp", "cloudpickle", "numba", "numpy")
    return path is not None and not is_ours and not path.startswith(_INSTALLED)
