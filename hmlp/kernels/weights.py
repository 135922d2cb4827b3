"""Checks the arguments that have a value for each row of Y."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.gate.arrays import Array, as_array, same_device
from hmlp.programs.batches import Batch, Side


def checked_weights(
    X: Array, Y: Array, weights: Any, log_weights: Any, exclude_self: bool = False, batch: Batch | None = None
) -> tuple[Any, Any]:
    """Checks these arguments of `kernel_sum`, and gives both kinds of weights as arrays or None."""
    if exclude_self:
        for m, n in [(len(X), len(Y))] if batch is None else np.column_stack([batch.m, batch.n]).tolist():
            if m != n:
                raise ValueError(f"exclude_self pairs row i of X with row i of Y, but X has {m} rows and Y has {n}")
    if weights is not None:
        weights = per_row(weights, "weights", Y, batch, columns=True)
    return weights, None if log_weights is None else per_row(log_weights, "log_weights", Y, batch)


def per_row(values: Any, name: str, Y: Array, batch: Batch | None = None, *, columns: bool = False) -> Array:
    """Checks one real number for each row of Y or, with `columns`, one or several numbers of any kind.

    Those of a batch are joined as its points are in Y.
    """
    if batch is not None and batch.y.is_ragged:
        values = _joined_list(values, name, batch.y, columns)
    elif batch is not None and batch.y.shape:
        values = _joined_stack(as_array(values, name, device=True), name, batch.y, columns)
    else:
        values = _of_shape(as_array(values, name, device=True), name, (len(Y),), columns)
    if values.dtype.kind == "c" and not columns:
        raise TypeError(f"{name} must be real, but has dtype {values.dtype}")
    same_device(**{"X": Y, name: values})
    return values


def _of_shape(values: Array, name: str, shape: tuple[int, ...], columns: bool) -> Array:
    if values.shape[: len(shape)] != shape or values.ndim > len(shape) + columns:
        shapes = f"{shape}" + f" or ({', '.join(map(str, shape))}, r)" * columns
        raise ValueError(f"{name} must have shape {shapes}, to match the rows of Y, but has shape {values.shape}")
    return values


def _joined_stack(values: np.ndarray, name: str, Y: Side, columns: bool) -> np.ndarray:
    shape = (*Y.shape, Y.size)
    if values.shape == shape[-1:]:  # The same for every member. With more axes that would be ambiguous.
        values = np.broadcast_to(values, shape)
    return _of_shape(values, name, shape, columns).reshape(Y.lines, *values.shape[len(shape) :])


def _joined_list(values: Any, name: str, Y: Side, columns: bool) -> np.ndarray:
    if not hasattr(values, "__len__") or len(values) != len(Y.sizes):
        raise ValueError(f"{name} must be a list of {len(Y.sizes)} arrays, one for each member of Y")
    members = [
        _of_shape(as_array(member, f"{name}[{n}]", device=True), f"{name}[{n}]", (size,), columns)
        for n, (member, size) in enumerate(zip(values, Y.sizes.tolist(), strict=True))
    ]
    for n, member in enumerate(members):
        same_device(**{"Y": Y.first, f"{name}[{n}]": member})
        if member.shape[1:] != members[0].shape[1:]:
            raise ValueError(
                f"the members of {name} must have the same columns, "
                f"but {name}[0] has shape {members[0].shape} and {name}[{n}] has shape {member.shape}"
            )
    return np.concatenate(members)
