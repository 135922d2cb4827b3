"""Gradients for any array library. `hmlp.torch` and `hmlp.jax` only move arrays in and out.

A call is an `Operation`: its result comes from the top-level function, and its derivative from a *loss*, which is one
scalar for each pair with the result's cotangent folded in. The derivative of a loss is a list of *stages*, each of
which has a loss of its own, so any order follows.
"""
