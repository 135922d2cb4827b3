"""Turns checked products into problems, runs them, and gives the results as the caller expects them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import Array
from hmlp.gate.outputs import allocate, check_room
from hmlp.gkmx.progress import tracking
from hmlp.ops.graph import Algebra, Op, Shortcut
from hmlp.ops.rewrite import mirrored, transposed
from hmlp.problem.domains import ALL_PAIRS
from hmlp.problem.problem import Operand, Problem
from hmlp.problem.sinks import Reduce, Store
from hmlp.products.arguments import Product, returned
from hmlp.run import run, terms

Method = Callable[[Problem], None]  # A quicker way to solve a problem, by running others.


class Recipe(NamedTuple):
    """All of a problem but its arrays."""

    algebra: Algebra
    shortcut: Shortcut | None = None
    prepare_a: Op | None = None
    prepare_b: Op | None = None
    accumulate: bool = False
    mask: Op | None = None


def pose(product: Product, recipe: Recipe, results: tuple[Array, ...], first_batch: int = 0) -> Problem:
    """The problem that writes the product into `results`, which have the shape that the caller sees."""
    algebra, shortcut, prepare_a, prepare_b, accumulate, mask = recipe
    a, b = Operand((product.a,), prepare_a), Operand((product.b,), prepare_b)
    if product.folds_rows:
        algebra, a, b, shortcut = transposed(algebra), b, a, None
        mask = mask and mirrored(mask)
    shape = a.arrays[0].shape[:-1]
    if algebra.reduce is not None:
        rows = Reduce(_with_unit_axes(results, shape))
        return Problem(algebra, a, b, rows, None, shortcut, ALL_PAIRS, first_batch, mask=mask)
    shape += product.b.shape[-2:-1]
    sink, start = Store(_with_unit_axes(results, shape)), None
    if accumulate:
        assert product.outs is not None
        start = _with_unit_axes(product.outs, shape)
    return Problem(algebra, a, b, sink, start, shortcut, ALL_PAIRS, first_batch)


def evaluate(product: Product, recipe: Recipe, method: Method | None = None) -> Any:
    """The product's result as the caller gets it."""
    results = product.outs or _results_for(product, recipe.algebra)
    (method or run)(pose(product, recipe, results))
    return returned(product, results, recipe.algebra.is_tuple)


def evaluate_list(
    products: Sequence[Product], recipe_for: Callable[[Product], Recipe], method: Method | None = None
) -> list[Any]:
    """As `evaluate`, for a batch of differing sizes."""
    # Any member's `out` may overlap any other's operands, so none is written until all are computed.
    problems, results = _pose_list(products, recipe_for)
    if method is None:
        run(*problems)
    else:
        with tracking(terms(problems)):
            for problem in problems:
                method(problem)
    for product, arrays in zip(products, results, strict=True):
        for out, array in zip(product.outs or (), arrays, strict=False):
            out[...] = array
    finished = zip(products, results, problems, strict=True)
    return [returned(product, arrays, problem.algebra.is_tuple) for product, arrays, problem in finished]


def _pose_list(
    products: Sequence[Product], recipe_for: Callable[[Product], Recipe]
) -> tuple[list[Problem], list[tuple[Array, ...]]]:
    """The problems, and the new arrays that they write. `recipe_for` is called once for each set of dtypes."""
    recipes: dict[Any, Recipe] = {}
    problems, results = [], []
    for number, product in enumerate(products):
        key = (product.a.dtype, product.b.dtype, type(product.out), *(x.dtype for x in product.outs or ()))
        if key not in recipes:
            recipes[key] = recipe_for(product)
        results.append(_results_for(product, recipes[key].algebra))
        problems.append(pose(product, recipes[key], results[-1], number))
    check_room(_host_bytes(chain.from_iterable(results)))
    return problems, results


def _results_for(product: Product, algebra: Algebra) -> tuple[Array, ...]:
    hint = "" if algebra.reduce else "gkrm folds each row of a product without forming it"
    results = tuple([allocate(product.shape, dtype, like=product.a, hint=hint) for dtype in algebra.dtypes])
    if len(results) > 1:
        check_room(_host_bytes(results), hint)
    return results


def _host_bytes(arrays: Iterable[Array]) -> int:
    return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))


def _with_unit_axes(arrays: tuple[Array, ...], shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Restores the axes that 1-D operands leave out of a result. Reshaping so never copies."""
    return arrays if arrays[0].ndim == len(shape) else tuple(array.reshape(shape) for array in arrays)
