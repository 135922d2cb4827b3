"""Products over named semirings, and the shortest paths that the min-plus one gives."""

from hmlp._semirings.named import SEMIRINGS, matmul
from hmlp._semirings.paths import shortest_paths

__all__ = ["SEMIRINGS", "matmul", "shortest_paths"]
