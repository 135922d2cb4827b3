"""matmul: the local function on each pair of blocks, merged by a tree."""

from __future__ import annotations

from typing import Any

import numpy as np

import hmlp
from hmlp.distributed.layout import Layout, operand_pairs
from hmlp.distributed.primitives import gkmm
from hmlp.distributed.tasks import Members, Parcel, Tasks


def matmul(A: Any, B: Any, semiring: str = "plus_times", *, out: None = None, return_arg: bool = False) -> Any:
    """`hmlp.matmul` on Dask or NumPy arrays, as a lazy Dask array; with `return_arg`, two of them.

    The args are global indices. `out` is refused.

    Examples
    --------
    >>> import dask.array as da
    >>> from hmlp.distributed import matmul
    >>> D = da.from_array([[0, 1, 9], [1, 0, 2], [9, 2, 0]], chunks=2)
    >>> lengths, via = da.compute(*matmul(D, D, "min_plus", return_arg=True))
    >>> lengths[0], via[0]
    (array([0, 1, 3]), array([0, 0, 1]))
    """
    hmlp.matmul([], [], semiring, return_arg=return_arg)  # Checks the options.
    if semiring == "plus_times":
        return gkmm(hmlp.opN, hmlp.opN, A, B, out=out)
    pairs, is_list = operand_pairs(A, B, out)
    results = []
    for pair in pairs:
        options = {"semiring": semiring, "return_arg": return_arg}
        nothing = hmlp.matmul(np.empty((0, 0), pair[0].dtype), np.empty((0, 0), pair[1].dtype), **options)  # type: ignore[arg-type]
        dtypes = [member.dtype for member in (nothing if return_arg else (nothing,))]
        layout = Layout(hmlp.opN, hmlp.opN, *pair, sum(dtype.itemsize for dtype in dtypes))
        tasks, blocks = Tasks("matmul", Parcel(options)), {}
        for row in layout.rows():
            for tile in row:
                parts = [tasks.add(_multiply, a, b, p=p) for a, b, p in layout.factors(tasks, tile)]
                blocks[tile.position] = tasks.tree(_merge, parts)
        arrays = layout.arrays(tasks, blocks, dtypes)
        results.append(arrays if return_arg else arrays[0])
    return results if is_list else results[0]


def _multiply(options: dict[str, Any], a: Any, b: Any, *, p: int) -> Members:
    result = hmlp.matmul(a, b.mT, **options)
    return (result[0], np.where(result[1] < 0, -1, result[1] + p)) if options["return_arg"] else (result,)


def _merge(options: dict[str, Any], *parts: Members) -> Members:
    """Reduces the parts' values by a product with zeros, over the semiring that has that reduction and add."""
    values, *args = (np.stack(member).reshape(len(parts), member[0].size) for member in zip(*parts, strict=True))
    semiring = {"log": "log", "min": "min_plus"}.get(options["semiring"][:3], "max_plus")  # "or" is max on bools.
    zeros = np.full(len(parts), -0.0).astype(values.dtype)  # Adding -0.0 changes nothing, not even a sign.
    merged = hmlp.matmul(zeros, values, semiring, return_arg=bool(args))
    if args:  # Where no part wins, every part's arg is -1.
        merged = merged[0], np.take_along_axis(args[0], merged[1][None], 0)
    return tuple(member.reshape(parts[0][0].shape) for member in (merged if args else (merged,)))
