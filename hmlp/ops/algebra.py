"""Types the ops of one call together, and gives them as an `Algebra`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hmlp import tape
from hmlp.ops import kinds
from hmlp.ops.compose import compose, with_inputs
from hmlp.ops.errors import PerformanceWarning
from hmlp.ops.fingerprint import caution, remembered
from hmlp.ops.graph import Algebra, Fold, Native, Op
from hmlp.ops.kinds import COMPUTED, NOMINAL, RANGE, WEAK, Form
from hmlp.ops.known import recognise
from hmlp.ops.loops import with_columns_contiguous
from hmlp.ops.tensors import as_given
from hmlp.ops.trace import INDEX, Arguments, Target, Traced, arity, holdable, members_of, trace

_SIGNATURES = {
    "op1": {2: "(v, term)"},
    "op2": {2: "(a, b)", 3: "(a, b, p)"},
    "opkernel": {1: "(v)", 3: "(v, i, j)", 4: "(v, i, j, batch)"},
    "opreduce": {2: "(c, value)"},
    "mask": {2: "(i, j)", 3: "(i, j, batch)"},
    "prepare": {1: "(x)", 3: "(x, i, p)", 4: "(x, i, p, batch)"},
}


def gkmm_algebra(
    a_dtype: Any,
    b_dtype: Any,
    *,
    op1: Any = operator.add,
    op2: Any = operator.mul,
    opkernel: Any = None,
    init_v: Any = None,
    dtype: Any = None,
    acc_dtype: Any = None,
    start_dtypes: Sequence[Any] | None = None,
) -> Algebra:
    """The algebra of a gkmm. With `start_dtypes`, arrays of those dtypes take the place of `init_v`."""
    start = None if start_dtypes is None else tuple(start_dtypes)

    def build() -> Algebra:
        fold, state = _product(a_dtype, b_dtype, op1, op2, init_v, acc_dtype, start)
        finish = _finish(opkernel, state, _target(dtype, "dtype"))
        if opkernel is None and init_v is None and acc_dtype is None and start is None:
            _check_count(op1, state, finish.form, "init_v")
        return _algebra(fold, finish.op, None, finish.form)

    given = (a_dtype, b_dtype, op1, op2, opkernel, init_v, dtype, acc_dtype, start)
    return remembered("gkmm", given, build)


def gkrm_algebra(
    a_dtype: Any,
    b_dtype: Any,
    *,
    op1: Any = operator.add,
    op2: Any = operator.mul,
    opkernel: Any = None,
    init_v: Any = None,
    opreduce: Any = operator.add,
    init_c: Any = None,
    dtype: Any = None,
    acc_dtype: Any = None,
) -> Algebra:
    """The algebra of a gkrm."""

    def build() -> Algebra:
        fold, state = _product(a_dtype, b_dtype, op1, op2, init_v, acc_dtype, None)
        finish = _finish(opkernel, state, None)
        reduce, total = _fold(opreduce, "opreduce", finish.form, init_c)
        target = _target(dtype, "dtype")
        result = total if target is None else target.of(total, "opreduce")
        if init_c is None:
            _check_count(opreduce, total, result, "init_c")
        return _algebra(fold, finish.op, reduce, result)

    given = (a_dtype, b_dtype, op1, op2, opkernel, init_v, opreduce, init_c, dtype, acc_dtype)
    return remembered("gkrm", given, build)


def prepare_op(fn: Callable[..., Any], dtypes: Sequence[Any]) -> Op:
    """An op on the elements of arrays: `fn(x)`, `fn(x, i, p)` or `fn(x, i, p, batch)`.

    x is a tuple if there are several dtypes.
    """
    x = kinds.form([kinds.of_dtype(dtype, "an operand's dtype") for dtype in dtypes], len(dtypes) > 1)
    arguments = (("x", x), ("i", INDEX), ("p", INDEX), ("batch", INDEX))
    return _typed(fn, "prepare", arguments[: _count(fn, "prepare")], None).op


def mask_op(mask: Any) -> Op | None:
    """The argument `mask`, as an op that takes i, j and batch and gives one bool."""
    if mask is None or type(mask) is Op:
        return mask
    arguments = (("i", INDEX), ("j", INDEX), ("batch", INDEX))[: mask_arity(mask)]
    traced = _typed(mask, "mask", arguments, Target("mask", ("bool_",), False))
    if traced.form.is_tuple:
        raise TypeError("mask must give one truth value, but gives a tuple; join its members with `and` or `or`")
    _warn_if_scalar(traced.op.values)
    return with_columns_contiguous(traced.op)


def mask_arity(mask: Any) -> int:
    """How many arguments to pass to it."""
    if not callable(mask):
        raise TypeError(
            f"mask must be a function of (i, j) or (i, j, batch), not {type(mask).__name__}; "
            "for an array M of bools, pass mask=lambda i, j: M[i, j]"
        )
    return _count(mask, "mask")


def _check_count(op: Any, total: Form, result: Form, init_name: str) -> None:
    """Warn where bools are added and then cast to a number, as if that counted them."""
    for (kind, _), (cast, _) in zip(total.types, result.types, strict=True):
        if (op is operator.add or op is np.add) and kind == "bool_" != cast:
            caution(
                f'the terms are bools, whose sum is "or", and dtype or out only casts that 0 or 1 to {cast}; '
                f"pass {init_name}=0 to count them, or {init_name}=False if you mean it"
            )


def _algebra(fold: Fold, finish: Op, reduce: Fold | None, result: Form) -> Algebra:
    _warn_if_scalar(fold.step.values + finish.values + (reduce.step.values if reduce else ()))
    return Algebra(fold, finish, reduce, tuple([NOMINAL[kind] for kind, _ in result.types]), result.is_tuple)


def _warn_if_scalar(values: Sequence[Any]) -> None:
    """Warns once if any of the ops that have these values runs as a scalar function."""
    if reasons := [value.reason for value in values if type(value) is Native]:
        caution(f"{'; '.join(reasons)}. It runs one element at a time, which is far slower.", PerformanceWarning)


def _target(dtype: Any, option: str) -> Target | None:
    if dtype is None:
        return None
    several = isinstance(dtype, tuple | list)
    return Target(option, tuple([kinds.of_dtype(d, option) for d in (dtype if several else [dtype])]), several)


def _count(op: Any, name: str) -> int:
    """How many arguments to pass."""
    count, allowed = arity(op, name), _SIGNATURES[name]
    if count == -1:
        return min(allowed)
    if count not in allowed:
        raise TypeError(f"{name} must take {' or '.join(allowed.values())}, but it requires {count} arguments")
    return count


def _typed(op: Any, name: str, arguments: Arguments, target: Target | None) -> Traced:
    traced = trace(op, name, arguments, target)
    if isinstance(traced, Traced):
        for message in traced.cautions:
            caution(message)
        return traced
    tape.refuse_replay(f"{name} runs as a scalar function, which holds its own copies of what it captured")
    from hmlp.ops.scalar.route import ScalarOp  # Imports Numba.

    return ScalarOp(as_given(op), name, arguments, f"{name} cannot be vectorised because {traced}").traced(target)


def _finish(opkernel: Any, state: Form, target: Target | None) -> Traced:
    if opkernel is None:
        return _typed(_unchanged, "op1", (("v", state),), target)
    arguments = (("v", state), ("i", INDEX), ("j", INDEX), ("batch", INDEX))
    traced = _typed(opkernel, "opkernel", arguments[: _count(opkernel, "opkernel")], target)
    return traced._replace(op=with_columns_contiguous(traced.op))


def _unchanged(v: Any) -> Any:
    return v


def _product(
    a_dtype: Any, b_dtype: Any, op1: Any, op2: Any, init_v: Any, acc_dtype: Any, start: Any
) -> tuple[Fold, Form]:
    """The fold over p, and the form of its accumulator."""

    def build() -> tuple[Fold, Form]:
        a, b = kinds.of_dtype(a_dtype, "the dtype of A"), kinds.of_dtype(b_dtype, "the dtype of B")
        acc = _target(acc_dtype, "acc_dtype")
        arguments = (("a", kinds.form([a])), ("b", kinds.form([b])), ("p", INDEX))[: _count(op2, "op2")]
        term = _term(op2, arguments, acc)
        fold, state = _fold(op1, "op1", term.form, init_v, acc, start)
        return compose(fold, term.op), state

    return remembered("product", (a_dtype, b_dtype, op1, op2, init_v, acc_dtype, start), build)


def _term(op2: Any, arguments: Arguments, acc: Target | None) -> Traced:
    """op2, with the casts that `acc_dtype` puts before and after it."""
    if acc is None:
        return _typed(op2, "op2", arguments, None)
    if acc.is_tuple:  # Operands are widened only to a sole dtype, and only a like tuple is cast.
        if len(set(acc.kinds)) == 1:
            return _term(op2, arguments, Target(acc.option, acc.kinds[:1], False))
        term = _typed(op2, "op2", arguments, None)
        alike = term.form.matches(kinds.form(acc.kinds, True))
        return _typed(op2, "op2", arguments, acc) if alike else term
    (wide,) = acc.kinds
    widened = tuple(
        (name, kinds.form([wide]))
        if name != "p" and np.can_cast(NOMINAL[form.types[0].kind], NOMINAL[wide])
        else (name, form)
        for name, form in arguments
    )
    term = _typed(op2, "op2", widened, acc)
    sources = {name: COMPUTED[form.types[0].kind] for name, form in arguments}
    return term._replace(op=with_inputs(term.op, sources))


class _Start(NamedTuple):
    """Where a fold starts."""

    option: str  # The argument that gives it, or could: "init_v", "init_c" or "out".
    form: Form
    values: list[Any] | None = None  # Those of `init_v` or `init_c`.

    @property
    def is_given(self) -> bool:
        return self.values is not None or self.option == "out"

    def required(self, name: str) -> TypeError:
        known = "add, mul, min, max, and, or, xor or logaddexp"
        return TypeError(f"{self.option} is required, because {name} is not {known}")


def _start(option: str, term: Form, init: Any, out_dtypes: Any) -> _Start:
    if out_dtypes is not None:
        is_tuple = len(out_dtypes) > 1 or (term.is_tuple and len(term.types) == 1)
        return _Start("out", kinds.form([kinds.of_dtype(d, "the dtype of out") for d in out_dtypes], is_tuple))
    if init is None:
        return _Start(option, term.strong())
    values = members_of(init, option)
    types = tuple([holdable(kinds.type_of(x), option) for x in values])
    return _Start(option, Form(types, isinstance(init, tuple)), values)


def _fold(
    op: Any, name: str, term: Form, init: Any, acc: Target | None = None, out_dtypes: Any = None
) -> tuple[Fold, Form]:
    """A fold whose step takes c0.. and x0.., and the form of its state."""

    def build() -> tuple[Fold, Form]:
        _count(op, name)
        start = _start("init_v" if name == "op1" else "init_c", term, init, out_dtypes)
        step = functools.partial(_typed_step, op, name, term, start)
        if acc is None:
            state, traced = _settled(step, start)
        else:
            state = acc.of(start.form, name)
            traced = step(state, acc)
        known = None if traced.op.values else recognise(traced.op.graph, state, term)
        if known is None and not start.is_given:
            raise start.required(name)
        fold = known or Fold(traced.op, tuple([COMPUTED[kind].type(0) for kind, _ in state.types]))
        if start.values is not None:
            fold = fold._replace(init=tuple(map(functools.partial(_initial, start.option), start.values, state.types)))
        return fold._replace(step=traced.op), state

    return remembered((name, term, acc), (op, init, out_dtypes), build)


def _typed_step(op: Any, name: str, term: Form, start: _Start, state: Form, target: Target | None = None) -> Traced:
    """A fold's op, with errors that blame the start where that is the likely cause."""
    try:
        traced = _typed(op, name, (("c", state), ("x", term)), target)
    except (TypeError, IndexError) as error:
        if not start.is_given and not term.is_tuple and "subscript" in str(error):
            raise start.required(name) from error
        if type(error) is TypeError and not state.matches(term):
            raise TypeError(f"{error} ({start.option} is {state}, and each term is {term})") from error
        raise
    if traced.form.matches(state):
        return traced
    if not start.is_given:
        raise start.required(name)
    raise TypeError(f"{name} gives {traced.form}, but {start.option} is {state}")


def _settled(step: Callable[..., Traced], start: _Start) -> tuple[Form, Traced]:
    """The narrowest form that holds the initial state and every later one, with the step for it."""
    state, traced = start.form, step(start.form)
    if start.option != "out":  # A default or a Python literal takes the step's type if it can.
        given = start.values or [None] * len(state.types)
        types = [
            new if x is None or (old.kind in WEAK and _holds(new.kind, x, traced.op)) else kinds.join((old, new))
            for old, new, x in zip(state.types, traced.form.types, given, strict=True)
        ]
        first = Form(tuple(types), state.is_tuple).strong()
        if first != state:
            state, traced = first, step(first)
    while True:
        pairs = zip(state.types, traced.form.types, strict=True)
        wider = Form(tuple(map(kinds.join, pairs)), state.is_tuple)
        if wider == state:
            break
        state, traced = wider, step(wider)
    if traced.form != state:
        traced = step(state, Target("acc_dtype", tuple([kind for kind, _ in state.types]), True))
    return state, traced


def _holds(kind: str, value: Any, step: Op) -> bool:
    """Whether a Python number becomes this kind. An int too large for it does if the step says so."""
    if COMPUTED[kind].kind == "b":
        return value in (0, 1)
    if kind in RANGE and type(value) is int and not kinds.within((value, value), kind):
        return bool(step.graph.faults)  # 1000 + int8 is an error, but min(1000, int8) is not.
    return kinds.promote(kind, kinds.OF_CLASS[tape.class_of(value)]) == kind


@tape.step
def _initial(name: str, value: Any, member: kinds.Type) -> np.generic:
    kind, dtype = member.kind, COMPUTED[member.kind]
    if dtype.kind != "c" and value.imag == 0:
        value = value.real
    if kind in RANGE:
        fits = value.imag == 0 and RANGE[kind][0] <= np.asarray(value).item() <= RANGE[kind][1] and value % 1 == 0
    else:
        fits = dtype.kind == "c" or value.imag == 0
    if not fits:
        raise ValueError(f"{name} has the value {value}, which the accumulator's dtype {dtype} cannot hold")
    with np.errstate(over="ignore"):
        return dtype.type(value)
