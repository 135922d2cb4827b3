"""Distances and exact neighbours.

`metrics` says what each metric is, as a `formula`, some of them on points that `embeddings` has rewritten.
`measure` turns a formula into the engine's problems, which `matrices` and `neighbors` run. `expansion` is
the faster way to Euclidean distances, and `selection` proves neighbours found that way to be the right ones.
"""
