"""Products over named semirings, and what repeats them: chains, closures and shortest paths."""

from hmlp.semirings.closures import closure
from hmlp.semirings.named import SEMIRINGS, matmul
from hmlp.semirings.paths import shortest_paths
from hmlp.semirings.scanning import scan

__all__ = ["SEMIRINGS", "closure", "matmul", "scan", "shortest_paths"]
