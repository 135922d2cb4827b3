"""The route for ops that cannot be traced: Numba compiles them, one element at a time.

Left to itself Numba would freeze captured values and widen float32 and small integers. `rewrite` edits
its IR so that captures are read at run time (`captures`, `runtime`) and arithmetic is NumPy's
(`numbers`, `operations`).
"""
