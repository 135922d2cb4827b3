"""Runs a `Problem` on an NVIDIA GPU. Importing this package does not import CuPy."""

from hmlp.cuda.device import adopt
from hmlp.cuda.launch import run

__all__ = ["adopt", "run"]
