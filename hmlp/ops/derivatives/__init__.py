"""Derivatives of graphs: one table of rules, and the reverse pass that applies it."""
