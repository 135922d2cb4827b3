"""Distances and exact neighbours.

`metrics` says what each metric is, as a `formula`, some of them on points that `embeddings` has rewritten
or with defaults from `estimates`. `measure` turns a formula into the engine's problems, which `matrices` and
`neighbors` run. `expansion` is a faster but inexact way to Euclidean distances: `repair` makes a matrix of them
exact, and `selection` a list of neighbours.
"""
