"""Kernel sums to a tolerance in up to three dimensions, by proxy points.

`expression` turns a kernel into a function of two places. `planner` descends a `tree` over each point set, and decides
for each pair of cells whether to drop it, to sum it directly, or to let `proxies` stand for its points. It spends each
row's error budget (`ledger`) on proved bounds, and on the estimates of `convergence`. `blocks` and `translations`
run the plan on the nest.
"""
