"""Kernel sums to a tolerance in up to three dimensions, by proxy points.

`expression` turns a kernel into a function of two places, whose form `symmetry` reads. `planner` descends a `tree` over
each point set, and decides for each pair of cells whether to drop it, to sum it directly, or to let `proxies` stand for
its points, at the `grades` that cost least. It spends each row's error budget (`ledger`) on proved bounds, and on the
estimates of `convergence`. `blocks` and `translations` run the plan on the nest.

This tree is not that of `pruning`, whose boxes fit their points. Here cells lie on a grid, so that their pairs repeat.
"""
