"""Tells whether two operations are the same, so that a training loop derives each pullback once."""

from __future__ import annotations

import io
import pickle
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_LONGEST = 1 << 16  # Bytes. A call with more to it takes far longer than its derivation.


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LONGEST:
            raise OverflowError
        return super().write(data)


class _Writer(pickle.Pickler):
    """Writes a closure as its code and its cells. Those are all hmlp's own: a user's function is a graph by now."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.nbytes > _LONGEST:  # Pickle would first copy it, broadcast or not.
            raise OverflowError
        if type(value) is FunctionType and "<locals>" in value.__qualname__:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return tuple, (), (value.__code__, value.__defaults__, cells)
        if type(value) is MethodType:
            return tuple, (), (value.__func__, value.__self__)
        return (int, (id(value),)) if type(value) is CodeType else NotImplemented


def signature(value: Any) -> bytes | None:
    """All that can be reached from the value, so that equal bytes mean equal behaviour. None if that is much."""
    try:
        _Writer(stream := _Bounded(), protocol=4).dump(value)
    except (OverflowError, pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return stream.getvalue()
