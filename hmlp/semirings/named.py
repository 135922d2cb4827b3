"""Products over named semirings."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hmlp.gate.arrays import Array, native
from hmlp.ops.algebra import gkmm_algebra
from hmlp.products.arguments import Product, cast_for_out, check_products, is_list_batch, opN
from hmlp.products.evaluate import Method, Recipe, evaluate, evaluate_list
from hmlp.products.lists import evaluate_listed, listed_products
from hmlp.reuse import reusing
from hmlp.run import run
from hmlp.semirings import boolean, logspace, tropical
from hmlp.semirings.common import Types

# A long float32 sum drifts: a million terms of 0.1, by 1e-4. Where so few rows or columns share each element
# that reading it is much of the cost, such a sum is kept in float64.
_LONG_DEPTH = 1 << 16
_THIN_WIDTH = 8


class Semiring(NamedTuple):
    ops: tuple[np.ufunc, np.ufunc]  # The reduction and the term.
    recipe: Callable[[Types], Recipe]
    selects: bool = True  # Whether one term wins, so that there is an arg.
    ordered: bool = True  # Whether it needs real numbers.
    # Whether operands are large enough to repay a look at them, and the method that takes one.
    quicker: tuple[Callable[[Array, Array], bool], Method] | None = None


def _plus_times(types: Types) -> Recipe:
    a, b, _, total, dtype = types
    return Recipe(gkmm_algebra(a, b, acc_dtype=total, dtype=np.result_type(a, b) if dtype is None else dtype))


def _selecting(op1: Any, op2: Any) -> Semiring:
    quicker = (tropical.worth_scanning, partial(tropical.by_plain_add, op1)) if op2 is np.add else None
    return Semiring((op1, op2), partial(tropical.recipe, op1, op2), quicker=quicker)


SEMIRINGS = {
    "plus_times": Semiring((np.add, np.multiply), _plus_times, selects=False, ordered=False),
    "min_plus": _selecting(np.minimum, np.add),
    "max_plus": _selecting(np.maximum, np.add),
    "max_times": _selecting(np.maximum, np.multiply),
    "min_max": _selecting(np.minimum, np.maximum),
    "max_min": _selecting(np.maximum, np.minimum),
    "or_and": Semiring(
        (np.logical_or, np.logical_and), boolean.recipe, ordered=False, quicker=(boolean.worth_words, boolean.by_words)
    ),
    "log": Semiring(
        (np.logaddexp, np.add), logspace.recipe, selects=False, quicker=(logspace.worth_shifting, logspace.by_shifting)
    ),
}


@reusing
def matmul(
    A: ArrayLike, B: ArrayLike, semiring: str = "plus_times", *, out: Any = None, return_arg: bool = False
) -> Any:
    """Multiply two matrices over a named semiring.

    The result equals NumPy's reduction over p of the terms made from ``A[i, p]`` and ``B[p, j]``, so NaN
    propagates wherever it sits.

    Parameters
    ----------
    A, B : array_like
        Leading axes broadcast and 1-D operands behave as in `numpy.matmul`. Two lists of 2-D arrays, of
        any sizes, give a list, and one 2-D array goes with a list as in `gkmm`. CuPy arrays run on their GPU.
    semiring : {"plus_times", "min_plus", "max_plus", "max_times", "min_max", "max_min", "or_and", "log"}
        The first word names the reduction and the second the term; "log" is logaddexp and add. For
        integers, the dtype's maximum in "min_plus" and its minimum in "max_plus" are infinity, and finite
        sums saturate.
    out : ndarray, or a pair of them with `return_arg`, optional
        Receives the result. It may overlap the operands.
    return_arg : bool, default False
        Also give, as int64, the lowest winning p: that of the first NaN if there is one, and -1 where
        the value is the reduction's identity. Not for "plus_times" or "log".

    Returns
    -------
    ndarray, or (values, args) with `return_arg`

    See Also
    --------
    gkmm : Products with your own functions.

    Examples
    --------
    >>> import numpy as np
    >>> import hmlp
    >>> D = np.array([[0, 1, np.inf], [np.inf, 0, 2], [np.inf, np.inf, 0]])
    >>> lengths, via = hmlp.matmul(D, D, "min_plus", return_arg=True)
    >>> lengths[0], via[0]
    (array([0., 1., 3.]), array([0, 0, 1]))
    """
    check_semiring(semiring, "return_arg" if return_arg else None)
    if (listed := listed_products(opN, opN, A, B, out, reduces=False)) and not _method(semiring, [listed.largest]):
        return evaluate_listed(listed, _recipe_for(semiring, return_arg, *_extremes([listed.largest]), listed.largest))
    products = check_products(opN, opN, A, B, out, reduces=False, device=True)
    recipe_for, method = partial(_recipe_for, semiring, return_arg, *_extremes(products)), _method(semiring, products)
    if is_list_batch(A, B, out):
        return evaluate_list(products, recipe_for, method)
    return evaluate(products[0], recipe_for(products[0]), method)


def check_semiring(semiring: Any, winner_option: str | None) -> None:
    """`winner_option` names the argument, if there is one, that asks which term wins."""
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        raise ValueError(
            f"semiring must be one of {', '.join(SEMIRINGS)}, not {semiring!r}; gkmm takes your own functions"
        )
    if winner_option and not SEMIRINGS[semiring].selects:
        choices = ", ".join(name for name, other in SEMIRINGS.items() if other.selects)
        raise ValueError(f"{winner_option} needs a semiring in which one term wins ({choices}), not {semiring!r}")


def check_real(semiring: str, **dtypes: np.dtype) -> None:
    """Refuses complex arguments, given by their names, where the semiring needs an order."""
    for name, dtype in dtypes.items():
        if dtype.kind == "c" and SEMIRINGS[semiring].ordered:
            raise TypeError(f"{name} is complex, but the semiring {semiring!r} needs real numbers")


def _method(semiring: str, products: list[Product]) -> Method | None:
    """None if no product is worth the semiring's quicker method, so that they can run side by side."""
    if (quicker := SEMIRINGS[semiring].quicker) is None:
        return None
    is_worth, method = quicker
    if not any(is_worth(product.a, product.b) for product in products):
        return None
    return lambda problem: method(problem) if is_worth(*problem.a.arrays, *problem.b.arrays) else run(problem)


def _extremes(products: list[Product]) -> tuple[int, bool]:
    """The greatest k, and whether there is a long, thin product."""
    depth, is_long = 0, False
    for a, b, *_ in products:
        depth = max(depth, a.shape[-1])
        is_long |= a.shape[-1] >= _LONG_DEPTH and min(a.shape[-2], b.shape[-2]) <= _THIN_WIDTH
    return depth, is_long


def _recipe_for(semiring: str, return_arg: bool, depth: int, is_long: bool, product: Product) -> Recipe:
    types = Types(product.a.dtype, product.b.dtype)
    if return_arg:
        types = types._replace(arg=np.dtype(np.int32 if depth < 2**31 else np.int64))
    if is_long and (result := np.result_type(types.a, types.b)).kind in "fc":
        types = types._replace(total=np.promote_types(result, np.float64))
    recipe = _recipe(semiring, types)
    cast = cast_for_out(product, recipe.algebra)
    if cast is None:
        return recipe
    if return_arg and not np.can_cast(np.min_scalar_type(-max(depth, 1)), cast[1]):
        raise TypeError(f"out has dtype {cast[1]} for the args, which cannot hold every p below {depth}")
    return _recipe(semiring, types._replace(out=cast))


@cache
def _recipe(semiring: str, types: Types) -> Recipe:
    check_real(semiring, A=types.a, B=types.b)
    return SEMIRINGS[semiring].recipe(types._replace(a=native(types.a), b=native(types.b)))
