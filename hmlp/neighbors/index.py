"""What `Neighbors` holds: one copy of the points, as narrow as they came, and what searches have derived from it.

New points wait in a list until a search wants them. They are then written after the old ones, which never change,
so a search that is under way keeps seeing its own.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.bfloat16 import BFLOAT16
from hmlp.gate.host import numeric
from hmlp.gate.outputs import allocate, beside
from hmlp.neighbors.selection import Search
from hmlp.pairs.measure import Measure, is_estimating, measure_for
from hmlp.pairs.metric import Choice
from hmlp.pairs.points import CENTRE_SAMPLE, sampled_rows
from hmlp.pairs.scans import Magnitudes
from hmlp.pairs.wide import WIDE, is_wide

_SPARE = 8  # A room has space for an eighth more. Each point is then moved some nine times in all.
_TREE_PAIRS = 700  # Putting one point in a k-d tree takes as long as measuring so many pairs.


class _Room:
    """Memory with spare rows at its end."""

    def __init__(self) -> None:
        self._memory: np.ndarray | None = None

    def joined(self, old: np.ndarray, new: Sequence[np.ndarray]) -> np.ndarray:
        """All their rows. `old` is not copied if it came from here and there is space."""
        memory, count = self._memory, len(old) + sum(map(len, new))
        if memory is None or old.base is not memory or count > len(memory):
            memory = allocate((max(count, len(old) + len(old) // _SPARE), old.shape[1]), old.dtype, like=old)
            memory[: len(old)] = old
        np.concatenate(new, out=memory[len(old) : count])
        self._memory = memory
        return memory[:count]


class _Layout(NamedTuple):
    search: Search
    room: _Room | None  # For its points, unless they are a view of the index's own.


# By the queries' dtype and whether they are wide. One is replaced and never changed, so threads need no lock for it.
_Layouts = dict[tuple[np.dtype, bool], _Layout]


class Index:
    """`points` is a checked copy in C order. A default V or VI comes from the `first` of them, by default all."""

    def __init__(
        self, points: np.ndarray, metric: Choice, params: dict[str, Any], known: Magnitudes | None, first: int | None
    ) -> None:
        self.metric, self.params, self.count = metric, params, len(points)
        self.first = len(points) if first is None else first
        self.form = beside(points, np.empty((0, points.shape[1]), points.dtype))  # No points, but like them.
        self._points, self._waiting, self._room = points, list[np.ndarray](), _Room()
        self._layouts: _Layouts = {}
        self._locks = defaultdict[int, threading.Lock](threading.Lock)  # By process: a fork may copy one that is held.
        self._treeless_pairs = 0
        self.search(None, known)

    def add(self, points: np.ndarray) -> None:
        """Takes a checked copy."""
        if not self.first:  # These give the default V or VI, or show that there is none.
            self._measure(None, points, len(points))
        with self._locks[os.getpid()]:
            self.first, self.count = self.first or len(points), self.count + len(points)
            self._waiting.append(points)

    def snapshot(self) -> tuple[np.ndarray, int, _Layouts]:
        """All the points so far, `first`, and the layouts, which may lack the latest points."""
        with self._locks[os.getpid()]:
            if self._waiting:
                self._points, self._waiting = self._room.joined(self._points, self._waiting), []
            return self._points, self.first, self._layouts

    def search(self, X: np.ndarray | None, known: Magnitudes | None = None) -> Search:
        """For queries like X, or for the points themselves. `known` are the magnitudes of all the points."""
        points, first, layouts = self.snapshot()
        if any(len(layout.search.Y) < len(points) for layout in layouts.values()):
            layouts = self._layouts = self._grown(layouts, points)
        kind = (numeric(self.form, "Y").dtype, False) if X is None else (X.dtype, is_wide(X))
        if kind not in layouts:
            layout = _laid_out(self._measure(X, points, first), points, known, list(layouts.values()))
            layouts = self._layouts = layouts | {kind: layout}
        search = layouts[kind].search
        if not search.Y.cloud.is_kept and X is not None and search.suits_a_tree(len(X)):
            self._weigh_new_tree(search, len(X))
        return search

    def _weigh_new_tree(self, search: Search, queries: int) -> None:
        """After `add`, a tree of all the points is made only once going without has cost as much as it will."""
        self._treeless_pairs += queries * (len(search.Y) - len(search.older or ()))
        if self._treeless_pairs >= _TREE_PAIRS * len(search.Y):
            self._treeless_pairs, search.older, search.Y.cloud.is_kept = 0, None, True
            search.records.forget()

    def _measure(self, X: np.ndarray | None, points: np.ndarray, first: int) -> Measure:
        Y = numeric(self.form, "Y") if points.dtype == BFLOAT16 else points
        population = points[: len(points) if self._follows_origin else first] if is_estimating(self.metric) else Y
        return measure_for(self.metric, self.params, Y if X is None else X, Y, (numeric(population, "Y"),))

    @property
    def _follows_origin(self) -> bool:
        """A given VI is applied about the middle of all the points, as a new index would apply it."""
        return isinstance(self.metric, str) and self.params.get("VI") is not None

    def _grown(self, layouts: _Layouts, points: np.ndarray) -> _Layouts:
        """Those that can take the further points. The others are made anew when they are wanted."""
        grown: dict[int, _Layout | None] = {}  # Layouts that share their points still do.
        for layout in layouts.values():
            if id(Y := layout.search.Y) not in grown:
                has_moved = sampled_rows(len(Y), CENTRE_SAMPLE) != sampled_rows(len(points), CENTRE_SAMPLE)
                is_outdated = not len(Y) or (self._follows_origin and has_moved)
                grown[id(Y)] = None if is_outdated else _extended(layout, points)
        return {
            kind: new._replace(search=Search(old.search.measure, new.search.Y, new.search.older))
            for kind, old in layouts.items()
            if (new := grown[id(old.search.Y)])
        }


def _laid_out(measure: Measure, points: np.ndarray, known: Magnitudes | None, others: Sequence[_Layout]) -> _Layout:
    for search, room in others if points.dtype != bool else ():
        # Only among bool points does the queries' dtype matter other than through these two.
        if (search.measure.dtype, search.measure.coordinates) == (measure.dtype, measure.coordinates):
            return _Layout(Search(measure, search.Y, search.older), room)
    Y = measure.points(points, known)
    Y.cloud.is_kept = True
    if measure.formula.unguarded is not None:
        Y.scan()
    return _Layout(Search(measure, Y), None if np.may_share_memory(Y.array, points) else _Room())


def _extended(layout: _Layout, points: np.ndarray) -> _Layout | None:
    """Works on the further points alone. None if they change how the old ones are measured or stored."""
    (search, room), further = layout, points[len(layout.search.Y) :]
    measure, old, new = search.measure, search.Y, search.measure.points(further)
    if new.array.dtype != old.array.dtype or (is_wide(further) and measure.coordinates != WIDE):
        return None
    if room is None and np.may_share_memory(new.array, points):
        array = points.view(old.array.dtype)
    else:
        array = (room := room or _Room()).joined(old.array, [new.array])
    # A user's ops may look at j, so they are given all the points at once.
    older = old if "order" in old.cloud.derived and measure.dtype is not None else search.older
    return _Layout(Search(measure, old.followed_by(new, array), older), room)
