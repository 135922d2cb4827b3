"""The GPU back end: runs a `Problem` on an NVIDIA GPU. Importing this package does not import CuPy."""
