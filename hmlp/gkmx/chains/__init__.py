"""Runs chains of vector-matrix products, each of which needs the one before, without returning to Python."""
