"""Which pairs (i, j) of a problem exist. The others reach no sink, and `opkernel` raises nothing for them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

FAR = 1 << 60  # No j - i is as large.


class Band(NamedTuple):
    """The pairs with low <= j - i <= high. The fold over p may run, and raise, for pairs close beside them."""

    low: int = -FAR
    high: int = FAR

    @property
    def band(self) -> Band:
        return self


ALL_PAIRS = Band()


class Ranges(NamedTuple):
    """For each block of rows, ranges of columns. The arrays are contiguous int64.

    Block b has the rows from `row_edges[b]` to `row_edges[b + 1]`, and the ranges from `range_edges[b]` to
    `range_edges[b + 1]`, which rise and do not overlap. One thread takes a whole block.
    """

    row_edges: np.ndarray  # (blocks + 1,)
    range_edges: np.ndarray  # (blocks + 1,)
    columns: np.ndarray  # (ranges, 2): where each begins and ends.
    band: Band = ALL_PAIRS  # Of those pairs, only the ones in it exist.

    def extent(self) -> tuple[int, int, int]:
        """The number of blocks, and the most rows and the most columns that one block and one range have."""
        heights, widths = np.diff(self.row_edges), self.columns[:, 1] - self.columns[:, 0]
        return len(heights), int(heights.max(initial=0)), int(widths.max(initial=0))

    def pairs(self) -> int:
        heights = np.diff(self.row_edges).repeat(np.diff(self.range_edges))
        return int((heights * (self.columns[:, 1] - self.columns[:, 0])).sum())


Domain = Band | Ranges
