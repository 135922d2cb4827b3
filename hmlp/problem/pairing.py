"""A value for each pair of two point sets: a problem that has no sink yet."""

from __future__ import annotations

from typing import NamedTuple

from hmlp.ops.graph import Algebra, Op, Shortcut
from hmlp.problem.domains import Ranges
from hmlp.problem.problem import Cloud, Operand, Problem, Sink


class Pairing(NamedTuple):
    algebra: Algebra
    a: Operand
    b: Operand
    shortcut: Shortcut | None = None
    ranges: Ranges | None = None  # For a batch.
    mask: Op | None = None  # These two are as in `Problem`.
    clouds: tuple[Cloud, Cloud] | None = None

    def problem(self, sink: Sink) -> Problem:
        """It has the pairs that the sink has room for."""
        domain = sink.domain if self.ranges is None else self.ranges._replace(band=sink.domain)
        return Problem(
            self.algebra, self.a, self.b, sink, None, self.shortcut, domain, mask=self.mask, clouds=self.clouds
        )
