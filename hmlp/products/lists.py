"""A long list of plain products as one problem, with no Python object made for a member but its result.

Any other list, and so every one that is wrong, goes member by member through `check_products`.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.outputs import allocate, check_room
from hmlp.jit.headers import CONTIGUOUS, WRITEABLE, matrix_headers
from hmlp.problem.problem import Members
from hmlp.problem.sinks import Reduce
from hmlp.products.arguments import Product, check_product, is_list_batch, opN
from hmlp.products.evaluate import Recipe, pose
from hmlp.run import run

LEAST_MEMBERS = 17  # A shorter list is replayed, and does not repay compiling the reader of headers.
_GREATEST_DEPTH = 4096  # No product is summed in another way for being up to this long.


class Listed(NamedTuple):
    """Checked products that differ only in their arrays' shapes and places."""

    largest: Product
    members: Members  # Without the sink's arrays.
    out: tuple[np.ndarray, ...] | None


def listed_products(trans_a: Any, trans_b: Any, A: Any, B: Any, out: Any, *, reduces: bool) -> Listed | None:
    """None unless the operands give a long list, and the members of each are ndarrays of one dtype."""
    count = max([len(x) for x in (A, B) if type(x) is list], default=0)
    if count < LEAST_MEMBERS or not all(type(flag) is str for flag in (trans_a, trans_b)):
        return None
    sides = [tuple(x) if type(x) is list else (x,) * count for x in (A, B)]
    a, b = (_like_headers(side, count) for side in sides)
    if a is None or b is None or not (type(A) is type(B) or is_list_batch(A, B, out)):
        return None
    (a_places, (m, k)), (b_places, (n, depth)) = _viewed(a, trans_a.upper() != opN), _viewed(b, trans_b.upper() == opN)
    if (k != depth).any() or k.max() > _GREATEST_DEPTH:
        return None
    outs = tuple(out) if type(out) is list and not reduces else None
    start = None if outs is None else _places_of_outputs(outs, m, n)
    if start is None and out is not None:
        return None
    at = int((m * (n * (k + 1.0))).argmax())
    try:
        largest = check_product(
            trans_a, trans_b, sides[0][at], sides[1][at], outs and outs[at], reduces=reduces, device=False
        )
    except (TypeError, ValueError):
        return None
    if largest.a.dtype != sides[0][at].dtype or largest.b.dtype != sides[1][at].dtype:  # The gate has converted it.
        return None
    return Listed(largest, Members(np.column_stack([m, n, k]), a_places, b_places, (sides, outs), start), outs)


def evaluate_listed(listed: Listed, recipe: Recipe) -> list[Any]:
    """As `evaluate_list`."""
    (largest, members, outs), algebra = listed, recipe.algebra
    m, n, _ = members.shapes.T
    size = float(m.sum(dtype=float) if algebra.reduce else (m * n.astype(float)).sum())
    check_room(int(size) * sum(dtype.itemsize for dtype in algebra.dtypes))
    problem = pose(largest, recipe, tuple([allocate(largest.shape, dtype) for dtype in algebra.dtypes]))
    if algebra.reduce:
        rows, ends = tuple([allocate((int(size),), dtype) for dtype in algebra.dtypes]), m.cumsum()
        run(problem._replace(sink=Reduce(rows), members=members))
        parts = list(map(slice, (ends - m).tolist(), ends.tolist()))
        results = [list(map(each.__getitem__, parts)) for each in rows]
    else:
        shapes = list(zip(m.tolist(), n.tolist(), strict=True))
        results = [list(map(np.empty, shapes, repeat(dtype))) for dtype in algebra.dtypes]
        places = tuple([matrix_headers(each)["place"] for each in results])  # type: ignore[index]
        run(problem._replace(members=members._replace(out=places, held=(members.held, results))))
    if outs is not None:  # Any of them may overlap any operand, so none was written until all were computed.
        for target, result in zip(outs, results[0], strict=True):
            target[...] = result
        return list(outs)
    return list(zip(*results, strict=True)) if algebra.is_tuple else results[0]


def _like_headers(arrays: tuple[Any, ...], count: int) -> np.ndarray | None:
    """If there are so many matrices, of one dtype."""
    if len(arrays) != count or (headers := matrix_headers(arrays)) is None:
        return None
    others = np.flatnonzero(headers["dtype"] != headers["dtype"][0]).tolist()  # Equal dtypes may be distinct objects.
    return headers if all(arrays[at].dtype == arrays[0].dtype for at in others) else None


def _viewed(headers: np.ndarray, is_transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The places, and the lengths of the two axes."""
    places, lengths = headers["place"], headers["shape"].T
    return (places[:, [0, 2, 1]], lengths[::-1]) if is_transposed else (places, lengths)


def _places_of_outputs(outs: tuple[Any, ...], m: np.ndarray, n: np.ndarray) -> np.ndarray | None:
    """If they are writable, have those shapes and one dtype, and are contiguous and apart."""
    if (headers := _like_headers(outs, len(m))) is None or (headers["shape"].T != (m, n)).any():
        return None
    begins = headers["place"][:, 0]
    are_apart = (np.sort(begins + m * n * outs[0].itemsize)[:-1] <= np.sort(begins)[1:]).all()
    are_plain = (headers["flags"] & WRITEABLE).all() and (headers["flags"] & CONTIGUOUS).all()
    return headers["place"] if are_apart and are_plain else None
