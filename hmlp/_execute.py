"""Turns checked products into problems, makes them safe against aliasing, and runs them on their device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from hmlp._arguments import Product, returned
from hmlp._operands import Array, allocate, check_room, detached, same_device
from hmlp._rewrite import placed, renamed
from hmlp.gkmx import engine
from hmlp.gkmx.problem import Nearest, Operand, Problem, Reduce, Shortcut, Store, Weigh
from hmlp.gkmx.progress import tracking
from hmlp.ops.graph import Algebra, Fold, Native, Op

Runner = Callable[[Problem], None]

_OTHER_SIDE = {"a": "b", "b": "a", "i": "j", "j": "i"}


class Recipe(NamedTuple):
    """All of a problem but its arrays."""

    algebra: Algebra
    shortcut: Shortcut | None = None
    prepare_a: Op | None = None
    prepare_b: Op | None = None
    accumulate: bool = False


def execute(problem: Problem) -> None:
    """Runs a problem whose sink may overlap what it reads."""
    for out in _written(problem):
        for array in (*problem.a.arrays, *problem.b.arrays):
            if type(array) is not np.ndarray or type(out) is not np.ndarray:
                same_device(**{"an operand": array, "out": out})
    dispatch(unaliased(problem))


def dispatch(*problems: Problem) -> None:
    """Runs problems with one algebra, on one device, whose sinks overlap nothing. A GPU takes only one."""
    if not isinstance(problems[0].a.arrays[0], np.ndarray):
        from hmlp import cuda

        return cuda.run(*problems)
    for array in _captured(problems[0]):
        if not isinstance(array, np.ndarray):
            raise TypeError("an op reads a device array, but the operands are on the host; move one of them")
    engine.run(*problems)


def unaliased(problem: Problem) -> Problem:
    """The problem with copies of all that its sink may overlap, captured arrays included."""
    algebra, a, b, sink, start, shortcut = problem
    written = _written(problem)
    read = [*a.arrays, *b.arrays, *_captured(problem)]
    if start is not None:  # An output may be its own start, element for element.
        read += [x for x in start if not any(x is out for out in written)]
    if isinstance(sink, Weigh):
        read.append(sink.weights)
    copies = {id(x): copy for x in read if (copy := detached(x, written)) is not x}
    if not copies:
        return problem

    def safe(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(copies.get(id(value), value) for value in values)

    def op(old: Any) -> Any:
        return old and old._replace(values=safe(old.values))

    def fold(old: Any) -> Fold:
        return old and old._replace(step=op(old.step))

    return Problem(
        algebra._replace(fold=fold(algebra.fold), finish=op(algebra.finish), reduce=fold(algebra.reduce)),
        a._replace(arrays=safe(a.arrays), prepare=op(a.prepare)),
        b._replace(arrays=safe(b.arrays), prepare=op(b.prepare)),
        sink._replace(weights=safe((sink.weights,))[0]) if isinstance(sink, Weigh) else sink,
        start and safe(start),
        shortcut and shortcut._replace(step=op(shortcut.step)),
    )


def pose(product: Product, recipe: Recipe, results: tuple[Array, ...]) -> Problem:
    """The problem that writes the product into `results`, which have the shape that the caller sees."""
    algebra, shortcut, prepare_a, prepare_b, accumulate = recipe
    a, b = Operand((product.a,), prepare_a), Operand((product.b,), prepare_b)
    if product.folds_rows:
        fold = algebra.fold._replace(step=renamed(algebra.fold.step, _OTHER_SIDE))
        algebra = algebra._replace(fold=fold, finish=renamed(algebra.finish, _OTHER_SIDE))
        a, b, shortcut = b, a, None
    shape = a.arrays[0].shape[:-1]
    if algebra.reduce is not None:
        return Problem(algebra, a, b, Reduce(_with_unit_axes(results, shape)), None, shortcut)
    shape += product.b.shape[-2:-1]
    sink, start = Store(_with_unit_axes(results, shape)), None
    if accumulate:
        assert product.outs is not None
        start = sink.out if results is product.outs else _with_unit_axes(product.outs, shape)
    return Problem(algebra, a, b, sink, start, shortcut)


def evaluate(product: Product, recipe: Recipe, run: Runner | None = None) -> Any:
    """The product's result as the caller gets it. `run` takes the place of `execute`."""
    results = product.outs or _results_for(product, recipe.algebra)
    run = run or (execute if product.outs else dispatch)
    run(pose(product, recipe, results))
    return returned(product, results, recipe.algebra.is_tuple)


def evaluate_list(
    products: Sequence[Product], recipe_for: Callable[[Product], Recipe], run: Runner | None = None
) -> list[Any]:
    """As `evaluate`, for a batch of differing sizes. `recipe_for` is called once for each set of dtypes."""
    recipes: dict[Any, Recipe] = {}
    results, problems = [], []
    for product in products:
        key = (product.a.dtype, product.b.dtype, type(product.out), *(x.dtype for x in product.outs or ()))
        if key not in recipes:
            recipes[key] = recipe_for(product)
        # Any member's `out` may overlap any other's operands, so none is written until all are computed.
        results.append(_results_for(product, recipes[key].algebra))
        problems.append(pose(product, recipes[key], results[-1]))
    check_room(_host_bytes(chain.from_iterable(results)))

    def shared_algebra(q: int) -> int | None:
        """The engine runs neighbours with one algebra in parallel. Other runners take one problem."""
        return id(problems[q].algebra) if run is None and isinstance(products[q].a, np.ndarray) else None

    def starting_at(first: int) -> Algebra:
        algebra = problems[first].algebra
        return algebra._replace(finish=placed(algebra.finish, {"batch": first})) if first else algebra

    with tracking(sum(product.a.size * len(product.b) for product in products)):
        for shared, group in groupby(range(len(products)), shared_algebra):
            members = list(group)
            if shared is None:
                for q in members:
                    (run or dispatch)(problems[q]._replace(algebra=starting_at(q)))
            else:
                algebra = starting_at(members[0])
                dispatch(*(problems[q]._replace(algebra=algebra) for q in members))

    for product, arrays in zip(products, results, strict=True):
        for out, array in zip(product.outs or (), arrays, strict=False):
            out[...] = array
    finished = zip(products, results, problems, strict=True)
    return [returned(product, arrays, problem.algebra.is_tuple) for product, arrays, problem in finished]


def _results_for(product: Product, algebra: Algebra) -> tuple[Array, ...]:
    hint = "" if algebra.reduce else "gkrm folds each row of a product without forming it"
    results = tuple([allocate(product.shape, dtype, like=product.a, hint=hint) for dtype in algebra.dtypes])
    if len(results) > 1:
        check_room(_host_bytes(results), hint)
    return results


def _host_bytes(arrays: Iterable[Array]) -> int:
    return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))


def _written(problem: Problem) -> tuple[Array, ...]:
    sink = problem.sink
    if isinstance(sink, Store | Reduce):
        return sink.out
    if isinstance(sink, Weigh):
        return (sink.out,)
    return (sink.values, sink.indices) if isinstance(sink, Nearest) else ()


def _captured(problem: Problem) -> list[Array]:
    """The arrays that the ops read. An op that could not be traced holds copies of its own."""
    algebra, a, b, _, _, shortcut = problem
    values = algebra.fold.step.values + algebra.finish.values
    for op in (algebra.reduce and algebra.reduce.step, a.prepare, b.prepare, shortcut and shortcut.step):
        if op:
            values += op.values
    return [value for value in values if not isinstance(value, (np.generic, Native))]


def _with_unit_axes(arrays: tuple[Array, ...], shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Restores the axes that 1-D operands leave out of a result. Reshaping so never copies."""
    return arrays if arrays[0].ndim == len(shape) else tuple(array.reshape(shape) for array in arrays)
