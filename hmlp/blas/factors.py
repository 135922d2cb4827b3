"""Operands that are converted, conjugated, negated or mirrored while the engine packs them."""

from __future__ import annotations

from typing import Any

import numpy as np

from hmlp.ops.algebra import prepare_op
from hmlp.problem.problem import Operand


def general(array: np.ndarray, dtype: np.dtype, *, conjugate: bool = False, negate: bool = False) -> Operand:
    """`array`, of shape (width, depth), in `dtype`."""
    conjugate = conjugate and array.dtype.kind == "c"
    if array.dtype == dtype and not conjugate and not negate:
        return Operand((array,))
    convert = dtype.type

    def element(x: Any) -> Any:
        x = convert(x)
        x = np.conjugate(x) if conjugate else x
        return -x if negate else x

    return Operand((array,), prepare_op(element, (array.dtype,)))


def mirrored(array: np.ndarray, dtype: np.dtype, *, lower: bool, hermitian: bool) -> Operand:
    """The symmetric or Hermitian matrix of which `array` holds one triangle."""
    hermitian = hermitian and array.dtype.kind == "c"
    convert = dtype.type

    def element(pair: Any, i: Any, p: Any) -> Any:
        stored, image = convert(pair[0]), convert(pair[1])
        if hermitian:
            image = convert(image.real) if i == p else np.conjugate(image)
        return stored if (i > p if lower else i < p) else image

    return Operand((array, array.T), prepare_op(element, (array.dtype, array.dtype)))
