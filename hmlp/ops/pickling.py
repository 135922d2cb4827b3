"""Pickles traced ops for another process, which needs hmlp but none of the user's modules."""

from __future__ import annotations

import hashlib
import io
import pickle
import weakref
from typing import Any

import cloudpickle  # Comes with Dask, the one user of this module.
import numpy as np

from hmlp.ops import code
from hmlp.ops.graph import Graph, Native
from hmlp.ops.scalar.frozen import Freezer
from hmlp.ops.scalar.route import ScalarOp

_SENT_CLASSES: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()  # By their digests.


def dumps(content: Any) -> bytes:
    """A pickle of something that holds `Op`s, with their values as they are now."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(content)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise TypeError(f"an op reads something that cannot be sent to a worker: {error}") from error
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Graph):  # Its hash is valid only in this process.
            return Graph, (obj.nodes, obj.results, obj.faults)
        if isinstance(obj, np.dtype) and obj.kind in "biufc":  # NumPy's own pickle gives a copy of the dtype.
            return np.dtype, (obj.str,)
        if isinstance(obj, Native):
            return ScalarOp.native, (obj.owner,)
        if isinstance(obj, ScalarOp):  # The other process compiles it again.
            return ScalarOp, (Freezer(obj.compiled.captures, obj.op).root, obj.name, obj.arguments, obj.reason)
        if isinstance(obj, type) and not code.in_library(obj) and obj.__module__.partition(".")[0] != "hmlp":
            payload = cloudpickle.dumps(obj)
            _SENT_CLASSES[hashlib.sha256(payload).digest()] = obj
            return _users_class, (payload, obj.__name__, next(filter(code.in_library, obj.__mro__)))
        return super().reducer_override(obj)


def _users_class(payload: bytes, name: str, base: type) -> type:
    """A user's class, as a rule that of an exception which an op may raise.

    Where it was sent from, it is not unpickled, because cloudpickle would replace the methods of the original.
    Where its module is missing, an exception is stood in for by one with its name and its built-in base.
    """
    if (original := _SENT_CLASSES.get(hashlib.sha256(payload).digest())) is not None:
        return original
    try:
        return pickle.loads(payload)
    except (ImportError, AttributeError):
        if not issubclass(base, BaseException):
            raise
        return type(name, (base,), {})
