"""Writes task graphs: single tasks, trees that merge their results in order, and the arrays at the end."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from hmlp.distributed.arrays import Chunks, digest
from hmlp.gkmx.settings import options
from hmlp.ops import pickling

Key = tuple[Any, ...]
Members = tuple[np.ndarray, ...]  # What every task gives. A plain result is a tuple of one.

_FAN_IN = 4  # Partial results that one task merges, and so must hold at once.
_OPENING = threading.Lock()  # One thread unpickles a parcel and compiles its scalar ops; the others wait.


class Parcel:
    """What all the tasks of a call need, pickled at once. As one key of the graph, it travels once to each worker."""

    def __init__(self, content: Any) -> None:
        self.payload = pickling.dumps(content)

    @cached_property
    def content(self) -> Any:
        return pickle.loads(self.payload)

    def __getstate__(self) -> dict[str, bytes]:
        return {"payload": self.payload}

    def __sizeof__(self) -> int:
        return len(self.payload)


class Tasks:
    """The tasks of one call. Each takes the parcel's content, then the values of its keys.

    A key is a digest of all that its task is given, so equal calls share their results and no others do.
    """

    def __init__(self, name: str, parcel: Parcel) -> None:
        self._name, self._token = name, digest(parcel.payload)
        self._parcel = f"{name}-ops-{self._token}"
        self._graph: dict[Any, Any] = {self._parcel: parcel}
        self._inputs: dict[str, Any] = {}

    def block(self, array: da.Array, *index: int) -> Key:
        """The key of an input's block. An axis with one block is broadcast."""
        self._inputs[array.name] = array
        return (array.name, *(at if count > 1 else 0 for at, count in zip(index, array.numblocks, strict=True)))

    def add(self, function: Callable[..., Any], *keys: Key | None, **constants: Any) -> Key:
        """Each constant's `repr` must say all about it."""
        group = f"{self._name}-{function.__name__.strip('_')}-{self._token}"
        key = (group, len(self._graph), digest(repr((keys, constants)).encode()))
        self._graph[key] = (partial(_run, function, constants), self._parcel, *keys)
        return key

    def tree(self, merge: Callable[..., Any], keys: Sequence[Key], **constants: Any) -> Key:
        """Merges neighbours, level by level, so that `merge` always sees its parts in order."""
        while len(keys) > 1:
            groups = [keys[first : first + _FAN_IN] for first in range(0, len(keys), _FAN_IN)]
            keys = [self.add(merge, *group, **constants) if len(group) > 1 else group[0] for group in groups]
        return keys[0]

    def arrays(
        self,
        results: Mapping[Any, Key],
        chunks: Sequence[Chunks],
        dtypes: Sequence[np.dtype],
        inner_shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> tuple[da.Array, ...]:
        """One array for each member of the results, which are listed by the index of their block.

        After the axes that `chunks` cuts, each member may have an inner shape, which is not cut.
        """
        token = digest(repr((results, chunks, dtypes, inner_shapes)).encode())
        shared = f"{self._name}-tasks-{token}"
        base = HighLevelGraph.from_collections(shared, self._graph, list(self._inputs.values()))
        arrays = []
        for member, (dtype, inner) in enumerate(zip(dtypes, inner_shapes or [()] * len(dtypes), strict=True)):
            name, pick, zeros = f"{self._name}-{member}-{token}", partial(_member, member, dtype), [0] * len(inner)
            layer: Any = {(name, *index, *zeros): (pick, key) for index, key in results.items()}
            graph = HighLevelGraph({**base.layers, name: layer}, {**base.dependencies, name: {shared}})
            cuts = (*chunks, *[(size,) for size in inner])
            arrays.append(da.Array(graph, name, cuts, meta=np.empty((0,) * len(cuts), dtype)))
        return tuple(arrays)


def _run(function: Callable[..., Any], constants: dict[str, Any], parcel: Parcel, *values: Any) -> Any:
    with _OPENING:
        content = parcel.content
    # Dask gives each core a thread of its own, so more threads in a task would oversubscribe them.
    with options(threads=1, progress=False), np.errstate(all="ignore"):
        return function(content, *values, **constants)


def _member(member: int, dtype: np.dtype, members: Members) -> np.ndarray:
    with np.errstate(all="ignore"):
        return members[member].astype(dtype, copy=False)
