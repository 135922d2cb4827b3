"""Forward substitution on a small diagonal block, with vector lanes along the right-hand sides.

A complex system is solved as a real one of twice the size, with 2 by 2 blocks on its diagonal, so one
compiled function for each real dtype serves every layout and flag.
"""

from __future__ import annotations

import numpy as np

from hmlp.packing.compiled import cached

WIDTH = 64  # Right-hand sides in a tile, which must stay in L1.


@cached
def substitute(
    triangle: np.ndarray, unit: bool, x: np.ndarray, first: int, row_step: int, column_step: int, count: int
) -> None:
    """Overwrites `count` right-hand sides with their solutions.

    `triangle` is lower, of shape (rows, rows, parts), where a complex number has two parts. Part r of
    element (i, j) of the right-hand sides is `x[first + i * row_step + j * column_step + r]`.
    """
    rows, _, parts = triangle.shape
    size = rows * parts
    real = np.empty((size, size), x.dtype)
    for i in range(rows):
        for p in range(i):
            if parts == 1:
                real[i, p] = triangle[i, p, 0]
            else:
                real[2 * i, 2 * p] = real[2 * i + 1, 2 * p + 1] = triangle[i, p, 0]
                real[2 * i, 2 * p + 1] = -triangle[i, p, 1]
                real[2 * i + 1, 2 * p] = triangle[i, p, 1]
    offsets = np.empty(size, np.int64)
    for i in range(size):
        offsets[i] = first + i // parts * row_step + i % parts
    tile = np.empty((size, WIDTH), x.dtype)

    for column in range(0, count, WIDTH):
        width = min(WIDTH, count - column)
        for i in range(size):
            origin = offsets[i] + column * column_step
            for j in range(width):
                tile[i, j] = x[np.uint64(origin + j * column_step)]

        for row in range(rows):
            solved = row * parts
            for i in range(solved, solved + parts):
                # Four terms at a time, so that the row is loaded and stored a quarter as often.
                for p in range(0, solved - 3, 4):
                    t0, t1, t2, t3 = real[i, p], real[i, p + 1], real[i, p + 2], real[i, p + 3]
                    for j in range(width):
                        near = t0 * tile[p, j] + t1 * tile[p + 1, j]
                        tile[i, j] -= near + (t2 * tile[p + 2, j] + t3 * tile[p + 3, j])
                for p in range(solved - solved % 4, solved):
                    t0 = real[i, p]
                    for j in range(width):
                        tile[i, j] -= t0 * tile[p, j]
            if unit:
                continue

            # A reciprocal of the pivot could overflow, and so could its squared modulus, so scale it first.
            re, im = triangle[row, row, 0], triangle[row, row, parts - 1]
            if parts == 1 or im == 0:
                for i in range(solved, solved + parts):
                    for j in range(width):
                        tile[i, j] /= re
            else:
                larger = max(abs(re), abs(im))
                re, im = re / larger, im / larger
                re, im = re / (re * re + im * im), im / (re * re + im * im)
                for j in range(width):
                    u, v = tile[solved, j], tile[solved + 1, j]
                    tile[solved, j] = (u * re + v * im) / larger
                    tile[solved + 1, j] = (v * re - u * im) / larger

        for i in range(size):
            origin = offsets[i] + column * column_step
            for j in range(width):
                x[np.uint64(origin + j * column_step)] = tile[i, j]
