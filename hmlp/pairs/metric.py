"""The public description of a user's own metric or kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any


@dataclass(frozen=True, eq=False)
class Metric:
    """A distance or kernel of your own, given coordinate by coordinate.

    Its value for the points ``x = X[i]`` and ``y = Y[j]`` is::

        v = init_v
        for p in range(len(x)):
            v = op1(v, op2(x[p], y[p]))
        value = opkernel(v)

    The ops may do all that `gkmm`'s may, and see the points in their own dtypes, unconverted.

    Parameters
    ----------
    op2 : callable
        ``op2(x, y)`` or ``op2(x, y, p)``: what one coordinate contributes. It may be a tuple.
    op1 : callable, default ``operator.add``
        Combines the contributions.
    opkernel : callable, optional
        ``opkernel(v)`` or ``opkernel(v, i, j)``: turns the total into one number.
    init_v : scalar or tuple, optional
        Where the total starts. It defaults to the identity of a known `op1`.
    acc_dtype : dtype, optional
        The dtype of the total.

    Examples
    --------
    >>> import hmlp
    >>> overlap = hmlp.Metric(min, opkernel=lambda v: 1 - v)
    >>> hmlp.cdist([[0.5, 0.5]], [[0.25, 0.75], [1.0, 0.0]], overlap)
    array([[0.25, 0.5 ]])
    """

    __module__ = "hmlp"  # Pickles name the class by its public path.

    op2: Callable[..., Any]
    op1: Callable[..., Any] = add
    opkernel: Callable[..., Any] | None = None
    init_v: Any = None
    acc_dtype: Any = None

    def __post_init__(self) -> None:
        for name in ("op2", "op1", "opkernel"):
            op = getattr(self, name)
            if not callable(op) and not (name == "opkernel" and op is None):
                raise TypeError(f"{name} must be callable, not {type(op).__name__}")
