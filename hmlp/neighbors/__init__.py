"""Exact neighbour searches."""
