"""matmul: the local function on each pair of blocks, merged by a tree."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import hmlp
from hmlp.distributed._arrays import read
from hmlp.distributed._layout import Layout, operand_pairs
from hmlp.distributed._primitives import gkmm
from hmlp.distributed._tasks import Members, Tasks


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
        tasks, blocks = Tasks("matmul", partial(dict, options)), {}
        multiply = partial(tasks.add, _multiply, dtypes=[x.dtype for x in pair])
        for row in layout.rows():
            for tile in row:
                parts = [multiply(a, b, p=p) for a, b, p in layout.factors(tasks, tile)]
                blocks[tile.position] = tasks.tree(_merge, parts)
        arrays = layout.arrays(tasks, blocks, dtypes)
        results.append(arrays if return_arg else arrays[0])
    return results if is_list else results[0]


def _multiply(options: dict[str, Any], a: Any, b: Any, *, p: int, dtypes: list[np.dtype]) -> Members:
    result = hmlp.matmul(read(a, dtypes[0]), read(b, dtypes[1]).mT, **options)
    if not options["return_arg"]:
        return (result,)
    values, args = result
    return values, np.where(args < 0, args, args + p)


def _merge(options: dict[str, Any], best: Members, *others: Members) -> Members:
    """The earlier part keeps a tie, and the first NaN wins."""
    beats = np.less if options["semiring"].startswith("min") else np.greater
    for other in others:
        if options["semiring"] == "log":
            best = (np.logaddexp(best[0], other[0]),)
        else:
            wins = beats(other[0], best[0]) | (np.isnan(other[0]) & ~np.isnan(best[0]))
            best = tuple(np.where(wins, new, old) for new, old in zip(other, best, strict=True))
    return best
