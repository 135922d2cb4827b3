"""What all functions of two point sets share: the points, the metrics that measure them, and the results.

`metrics` says what each built-in metric is, as a `formula`, some of them on points that `embeddings` has rewritten
or with defaults from `estimates`. `measure` turns a formula, or a user's `metric`, into the engine's problems.
"""
