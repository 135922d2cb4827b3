"""The loops of one product, and the dtypes that they run in.

Only tracing knows the types on the branches that no element takes, and the identity of a known op, so the
tracer proposes the dtypes. It never has the last word. If it fails on an op, or an op gives a value that its
dtype cannot hold, it is asked again with a constant of the type that the op really gave in that op's place.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp.gate.arrays import native
from hmlp.gate.outputs import allocate
from hmlp.ops.algebra import gkmm_algebra
from hmlp.ops.fingerprint import held_cautions
from hmlp.ops.graph import Algebra
from hmlp.ops.trace import arity
from hmlp.products.arguments import Product, check_types
from hmlp.reference.leaving_out import Exists, predicate
from hmlp.reference.meaning import meaning

# How many arguments each op may take, the fewest first.
_COUNTS = {"op2": (2, 3), "opkernel": (1, 3, 4), "op1": (2,), "opreduce": (2,)}
_INITS = {"op1": "init_v", "opreduce": "init_c"}


class _Misfit(Exception):
    """An op gave a value that the proposed dtypes cannot hold."""


class _State(NamedTuple):
    """How a fold starts, and what it keeps its running value in."""

    first: Any  # A scalar or a tuple. None to start from the first term.
    dtypes: Sequence[np.dtype] | None = None  # None to keep whatever the op gives.
    is_forced: bool = False  # Whether the user chose the dtypes, which may then lose something.


class Evaluation:
    """One product, by its definition. `ops` has the ops, the initial values and the dtypes."""

    def __init__(
        self, product: Product, ops: dict[str, Any], accumulate: bool, first_batch: int, exists: Exists
    ) -> None:
        self._product, self._ops, self._accumulate, self._first_batch = product, ops, accumulate, first_batch
        self._exists = exists
        # For each op, one result of each type that it has given.
        self._seen: dict[str, dict[Any, Any]] = {name: {} for name in _COUNTS if ops.get(name) is not None}

    def run(self) -> tuple[Algebra, tuple[np.ndarray, ...]]:
        """The types, and a new array for each member of the result."""
        complaint: Exception | None = None
        for replaced in self._ops_to_replace():
            if replaced and not any(self._seen.values()):
                self._survey(complaint)
            ops = self._ops | {name: _constant(list(self._seen[name].values())) for name in replaced}
            try:
                with held_cautions():  # They are about tracing, and these loops call the ops for each element.
                    algebra = check_types(self._product, ops, self._accumulate)
            except Exception as error:
                complaint = complaint or error
                continue
            try:
                return algebra, self._results(algebra, ops)
            except _Misfit:
                self._survey(complaint)
        raise complaint or TypeError("the ops must give numbers, or flat tuples of numbers of one length")

    def _ops_to_replace(self) -> Iterator[tuple[str, ...]]:
        """None at first, then as few as possible. A fold with no initial value has to be recognised, so it stays."""
        has_start = {name: self._ops.get(init) is not None for name, init in _INITS.items()}
        has_start["op1"] |= self._accumulate
        names = [name for name in self._seen if has_start.get(name, True)]
        for count in range(len(names) + 1):
            yield from itertools.combinations(names, count)

    def _survey(self, complaint: Exception | None) -> None:
        """Runs the ops with no casts between them, to see their types. An empty product is replaced by ones."""
        a, b, exists = self._product.a, self._product.b, self._exists
        if not a.size or not b.size:
            a, b = (np.ones([max(length, 1) for length in x.shape], x.dtype) for x in (a, b))
            exists = predicate(None)
        try:
            self._values(a, b, _State(self._ops["init_v"]), _State(self._ops.get("init_c")), exists)
        except Exception as error:
            if isinstance(complaint, TypeError | ValueError) and isinstance(error, TypeError | IndexError):
                raise complaint from None  # A bad argument, which the complaint names.
            raise

    def _results(self, algebra: Algebra, ops: dict[str, Any]) -> tuple[np.ndarray, ...]:
        product = self._product
        results = tuple(allocate(product.shape, dtype) for dtype in algebra.dtypes)
        v = _state(algebra.fold.init, self._v_is_tuple(algebra, ops), ops["acc_dtype"] is not None)
        c = _State(None) if algebra.reduce is None else _state(algebra.reduce.init, algebra.is_tuple, False)
        is_forced = ops["dtype"] is not None or product.out is not None
        for position, value in enumerate(self._values(product.a, product.b, v, c, self._exists)):
            for result, scalar in zip(results, _members(_cast(value, algebra.dtypes, is_forced)), strict=True):
                result.flat[position] = scalar
        return results

    def _v_is_tuple(self, algebra: Algebra, ops: dict[str, Any]) -> bool:
        """The algebra does not tell a scalar from a tuple of one."""
        if len(algebra.fold.init) > 1:
            return True
        if self._accumulate or ops["init_v"] is not None:
            return isinstance(self._product.out if self._accumulate else ops["init_v"], tuple)
        a, b = native(self._product.a.dtype), native(self._product.b.dtype)
        with held_cautions():
            return gkmm_algebra(a, b, op1=ops["op1"], op2=ops["op2"], acc_dtype=ops["acc_dtype"]).is_tuple

    def _values(self, a: np.ndarray, b: np.ndarray, v: _State, c: _State, exists: Exists) -> list[Any]:
        """The elements of the result, in C order."""
        product, acc = self._product, _acc_dtypes(self._ops["acc_dtype"])
        op1, op2, opkernel, opreduce = map(self._watched, ("op1", "op2", "opkernel", "opreduce"))
        a, b = _elements(a, product.conjugate_a, acc), _elements(b, product.conjugate_b, acc)
        (*batch_shape, m, k), n = a.shape, b.shape[-2]
        starts = [out.reshape(*batch_shape, m, n) for out in product.outs or () if self._accumulate and out.size]

        def term(member: tuple[int, ...], i: int, j: int, p: int) -> Any:
            value = op2(a[(*member, i, p)], b[(*member, j, p)], p)
            casts = acc * len(_members(value)) if len(acc) == 1 else acc
            return _cast(value, casts, True) if len(casts) == len(_members(value)) else value

        def element(member: tuple[int, ...], i: int, j: int, batch: int) -> Any:
            state = v
            if starts:
                first = tuple(start[(*member, i, j)] for start in starts)
                state = v._replace(first=first if len(first) > 1 or isinstance(v.first, tuple) else first[0])
            return opkernel(_fold(op1, state, [term(member, i, j, p) for p in range(k)]), i, j, batch)

        values = []
        for batch, member in enumerate(np.ndindex(*batch_shape), self._first_batch):
            rows = [[element(member, i, j, batch) for j in range(n) if exists(i, j, batch)] for i in range(m)]
            if "opreduce" not in self._ops:
                values += [value for row in rows for value in row]
            elif product.folds_rows:
                values.append(_fold(opreduce, c, [value for row in rows for value in row]))
            else:
                values += [_fold(opreduce, c, row) for row in rows]
        return values

    def _watched(self, name: str) -> Callable[..., Any]:
        """The op as a function that is offered every index, passes on those that it asks for, and notes types."""
        if name not in self._seen:
            return lambda v, *indices: v
        function, seen, count = meaning(self._ops[name]), self._seen[name], arity(self._ops[name], name)
        count = count if count in _COUNTS[name] else _COUNTS[name][0]

        def call(*arguments: Any) -> Any:
            value = function(*arguments[:count])
            if not isinstance(value, np.generic):
                value = _plain(value)
            # A Python int's type is not all: how far it reaches decides which dtypes hold it.
            seen[tuple((x < 0, x.bit_length()) if type(x) is int else type(x) for x in _members(value))] = value
            return value

        return call


def _state(init: tuple[np.generic, ...], is_tuple: bool, is_forced: bool) -> _State:
    return _State(init if is_tuple else init[0], [x.dtype for x in init], is_forced)


def _fold(op: Callable[..., Any], state: _State, terms: list[Any]) -> Any:
    value, dtypes, is_forced = state
    if value is None:
        if not terms:  # A mask left none, in a run whose result is not used.
            return None
        value, *terms = terms
        value = _cast(value, [np.asarray(x).dtype for x in _members(value)], True)
    if dtypes is not None:
        value = _cast(value, dtypes, True)
    for term in terms:
        value = op(value, term) if dtypes is None else _cast(op(value, term), dtypes, is_forced)
    return value


def _constant(results: list[Any]) -> Callable[..., Any]:
    """An op whose result has the promoted type of these."""
    if not results:  # The op was never called.
        return lambda first, *_: first
    members = tuple(_promoted(column) for column in zip(*map(_members, results), strict=False))
    result = members if isinstance(results[0], tuple) else members[0]
    return lambda *_: result


def _promoted(values: Sequence[Any]) -> Any:
    """A number of the type that holds all of these, or else one of them that is no number."""
    for x in values:
        if np.ndim(x) or np.asarray(x).dtype.kind not in "biufc":
            return x
    dtype = np.result_type(*values)
    if not all(fits(x, dtype) for x in values):
        dtype = np.promote_types(dtype, np.int64)
    if any(isinstance(x, np.generic) for x in values):
        return dtype.type(1)
    return int(max(values, key=abs)) if dtype.kind in "iu" else dtype.type(1).item()


def _plain(value: Any) -> Any:
    """An op's result with a NumPy scalar for each array of no axes, which is what indexing a tensor gives."""
    if isinstance(value, tuple):
        return value if all(np.isscalar(x) for x in value) else tuple(map(_plain, value))
    if np.isscalar(value) or getattr(value, "ndim", None) != 0:
        return value
    return np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)[()]


def fits(x: Any, dtype: np.dtype) -> bool:
    if type(x) is int and dtype.kind in "iu":
        return np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
    if isinstance(x, np.generic):
        return bool(np.can_cast(x.dtype, dtype))
    python = next((cls for cls in (bool, int, float, complex) if isinstance(x, cls)), None)
    return python is not None and np.result_type(dtype, python()) == dtype


def _cast(value: Any, dtypes: Sequence[np.dtype], is_forced: bool) -> Any:
    members = list(_members(value))
    if len(members) != len(dtypes):
        raise _Misfit
    for at, (x, dtype) in enumerate(zip(members, map(computed, dtypes), strict=True)):
        if type(x) is not dtype.type:
            if not is_forced and not fits(x, dtype):
                raise _Misfit
            members[at] = np.asarray(x).astype(dtype)[()]
    return tuple(members) if isinstance(value, tuple) else members[0]


def _members(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def computed(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.type is np.float16 else native(dtype)


def _acc_dtypes(acc_dtype: Any) -> list[np.dtype]:
    """None, one for all members, or one for each."""
    if acc_dtype is None:
        return []
    dtypes = [np.dtype(each) for each in (acc_dtype if isinstance(acc_dtype, tuple | list) else [acc_dtype])]
    return dtypes[:1] if len(set(dtypes)) == 1 else dtypes


def _elements(operand: np.ndarray, conjugate: bool, acc: list[np.dtype]) -> np.ndarray:
    widens = len(acc) == 1 and np.can_cast(operand.dtype, acc[0])
    return (operand.conj() if conjugate else operand).astype(computed(acc[0] if widens else operand.dtype))
