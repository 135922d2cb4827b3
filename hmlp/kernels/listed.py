"""`kernel_sum` over the pairs that `blocks` lists."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.gate.blocks import checked_blocks
from hmlp.kernels.registry import describe
from hmlp.kernels.sums import added_scaled, lowered_sums, ratios, scaled_part, sums
from hmlp.ops.graph import Op
from hmlp.programs.listed import Listed


def listed_sums(
    X: np.ndarray,
    Y: np.ndarray,
    blocks: Any,
    kernel: Any,
    params: dict[str, Any],
    weights: np.ndarray | None,
    log_weights: np.ndarray | None,
    mask: Op | None,
    *,
    normalize: bool,
    exclude_self: bool,
) -> tuple[np.ndarray, np.dtype]:
    """The (m, r) sums or means, and the dtype to round them to. The points and the (n, r) weights are checked."""
    listed = Listed(X, Y, *checked_blocks(blocks, len(X), len(Y)))
    rows, columns = listed.labels["i"], listed.labels["j"]
    if isinstance(kernel, str):
        describe(X, Y, kernel, params)  # Its errors then name the user's rows and shapes.
        if np.ndim(params.get("gamma", 0)):
            params = params | {"gamma": np.asarray(params["gamma"])[columns]}
    weights, logs = (None if each is None else each.take(columns, axis=0) for each in (weights, log_weights))
    rescaled = normalize or logs is not None
    described, dtype = describe(
        listed.x.flat, listed.y.flat, kernel, params, weights, logs, rescaled=rescaled, batch=listed
    )
    described = described.masked(mask and listed.bound(mask))
    if exclude_self:
        described = described.without(lambda i, j: rows[i] == columns[j])
    if not normalize:
        return listed.added(sums(described, weights, logs)), dtype
    totals, _, _ = listed.merged(scaled_part(described, *lowered_sums(described, weights, logs)), added_scaled)
    return ratios(totals, weights is not None), dtype
