"""The sinks of descents. Their epilogues are in `microkernels/searches.py`."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.microkernels import searches
from hmlp.microkernels.frame import Hit
from hmlp.microkernels.sweep import Ending
from hmlp.problem.problem import Opened, Problem, Shape, Sink


@dataclass(slots=True)
class Best(Sink):
    """Row lines[i] gets its least values and their labels, in order, and then (inf, -1)."""

    values: np.ndarray  # These two are (m, count) and contiguous.
    labels: np.ndarray
    lines: np.ndarray

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.values, self.labels

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(searches.KeepBest, False, (self.values.dtype, self.labels.dtype))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return Opened([self.values, self.labels, self.lines[:, None]], extent=self.values.shape[1])


@dataclass(slots=True)
class Appended(Sink):
    """Row i's hits go to flat arrays, from place starts[i] on and in no order. There must be room for them."""

    values: np.ndarray
    labels: np.ndarray
    starts: np.ndarray

    @property
    def outputs(self) -> tuple[Array, ...]:
        return self.values, self.labels

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(searches.AppendHits, False, (self.values.dtype, self.labels.dtype))

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return Opened([self.values[:, None], self.labels[:, None], np.pad(self.starts, (0, lanes))[:, None]])


@dataclass(slots=True)
class Runs(Sink):
    """Collects the runs of columns that each block's slivers take, as `Hit`s of (block, begin, end)."""

    found: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, Hit)])

    @property
    def outputs(self) -> tuple[Array, ...]:
        return ()

    def ending(self, problem: Problem, shape: Shape, width: int) -> Ending:
        return Ending(searches.MarkRanges, False, ())

    def open(self, problem: Problem, ending: Ending, lanes: int, parts: int) -> Opened:
        return Opened([], drain=lambda buffer: self.found.append(buffer.view(Hit).copy()))
