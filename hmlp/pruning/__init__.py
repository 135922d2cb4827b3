"""Leaves out the pairs that provably change nothing. `plan.py` decides whether, and is the way in."""
