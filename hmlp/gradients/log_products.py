"""The loss of a product over the log semiring: each term's share of its sum C[i, j], times the cotangent.

A share exp(a + b - C) costs an exponential for each term. With r and s the greatest elements of the two rows, it is
also exp(a - r) * exp(b - s) * exp(r + s - C), whose sum over p is an ordinary product. That serves unless r + s is so
far above C that a factor could underflow where the share does not.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hmlp.gradients.calls import Derivative, Layout
from hmlp.gradients.drafts import Arrays, Variable, drafting
from hmlp.gradients.stages import Helper, Loss, row_fold
from hmlp.ops.derivatives.rules import share
from hmlp.ops.kinds import BOOL

_WIDEST_GAP = 25.0  # A share whose factor underflows in float32 is then below 1e-26.


def of_log_product(layout: Layout, cotangent: Variable, result: Variable) -> Derivative:
    pairs, dtype, sides = layout.pairs(are_points=False), result.computed, (layout.x.flat, layout.y.flat)
    peaks, gaps = [Variable(side.shape[:1], dtype) for side in sides], Variable((pairs.rows,), dtype)
    is_narrow, is_wide = Variable((), BOOL), Variable((), BOOL)
    with drafting() as d:
        place, (p,) = pairs.place(d), d.indices([layout.x.width])
        lines, at = (layout.line_of_x(d, place), layout.line_of_y(d, place)), layout.in_matrix(d, place)
        a, b = (d.load(side, line, p).astype(dtype) for side, line in zip(sides, lines, strict=True))
        r, s = map(d.load, peaks, lines)
        weight, total = d.load(cotangent, *at), d.load(result, *at)
        gap = np.where(total == -math.inf, -math.inf, r + s - total)
        by_terms = weight * d.total(share(a + b, total))
        by_factors = weight * np.exp(gap) * d.total(np.exp(a - r) * np.exp(b - s))
        stages = [
            *(Helper({side}, peak, partial(_peaks, side, dtype)) for side, peak in zip(sides, peaks, strict=True)),
            row_fold(d, pairs, gap, "max", gaps),
            Helper({gaps}, is_narrow, lambda arrays: (arrays[gaps] <= _WIDEST_GAP).all()),
            Helper({is_narrow}, is_wide, lambda arrays: ~arrays[is_narrow]),
        ]
        forms = (is_narrow, by_factors), (is_wide, by_terms)
        return Derivative([Loss(replace(pairs, only_if=flag), d.op([loss])) for flag, loss in forms], stages)


def _peaks(side: Variable, dtype: np.dtype, arrays: Arrays) -> Any:
    values = arrays[side].astype(dtype, copy=False)
    peaks = values.max(axis=1) if side.shape[1] else values.sum(axis=1)  # Zeros.
    return np.where(peaks == -math.inf, 0, peaks)
