"""Kernel matrices, and sums over their rows that never form them.

`registry` says what each kernel is, as a function of a metric, and gives its `terms`. `sums` weights, normalises and
takes the logarithm of their rows. `approximate` and `dropping` do so to a tolerance, and `routes` chooses.
`functions` and `linear_operator` check the arguments and are the public interface.
"""
