"""Operands become contiguous slivers for the micro-kernel. Private."""
