"""Products over named semirings, and the shortest paths that the min-plus one gives."""

from hmlp.semirings.named import SEMIRINGS, matmul
from hmlp.semirings.paths import shortest_paths

__all__ = ["SEMIRINGS", "matmul", "shortest_paths"]
