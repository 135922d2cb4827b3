"""An op gets Python's answers about what it captured, and is told when it asks for something that ops cannot do."""

import collections
import copy
import ctypes
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import os
import random
import subprocess
import sys
import time
import types
import warnings
from collections.abc import Hashable, Mapping, Sized

import numba
import numpy as np
import pandas as pd
import pytest

import hmlp
from hmlp.ops import trace
from hmlp.ops.algebra import gkmm_algebra, gkrm_algebra
from tests.support.interpreter import evaluate, finish

ONE = np.ones((2, 1))
scalar_route = pytest.mark.filterwarnings("ignore::hmlp.PerformanceWarning")


class Plain:
    def __init__(self, g=2):
        self.g, self.f, self.marker = g, math.exp, np.nan

    def method(self):
        return self.g


@dataclasses.dataclass
class Settings:
    g: float = 2.0


class Mode(enum.Enum):
    SLOW, FAST = 1, 2


def helper(v):
    """Documented."""
    return v


def matches(subject):
    match subject:
        case {"g": g} | [g, _]:
            return g
    return 1


def questions():
    p, f, settings, mode, cls = Plain(), math.exp, Settings(), Mode.FAST, np.float32
    table, items, known = {"g": 2, math.exp: 3}, [2.0, 5.0], {math.exp, helper, p}
    ordered, space = collections.OrderedDict(f=math.exp), types.SimpleNamespace(g=2)
    w, pair = np.arange(3.0), (2.0, 5.0)
    return [
        lambda: hasattr(w, "__module__") + len(repr(w) + w.__class__.__name__) + (pair.__len__ == pair.__len__),
        lambda: vars(p).get("g", 1),
        lambda: vars(space)["g"] + len(p.__dict__) + len(dir(p)),
        lambda: callable(p) + 2 * callable(math) + 4 * callable(p.method) + 8 * callable(table),
        lambda: hasattr(p, "__len__") + 2 * hasattr(items, "__len__") + 4 * hasattr(p, "hidden"),
        lambda: isinstance(p, Sized) + 2 * isinstance(table, Mapping) + 4 * isinstance(items, Hashable),
        lambda: isinstance(cls, type) + 2 * issubclass(cls, (int, np.floating)) + 4 * isinstance(1, float | int),
        lambda: {math.exp: 2}.get(f, 1) + table.get(f, 0) + (f == math.exp) + (p.f is math.exp),
        lambda: len(f.__name__ + helper.__doc__ + min.__name__ + p.method.__qualname__ + repr(f) + p.__module__),
        lambda: (f in known) + 2 * (helper in known) + 4 * (p in known) + 8 * (ordered["f"] is math.exp),
        lambda: inspect.isbuiltin(f) + 2 * inspect.isfunction(f) + 4 * inspect.ismodule(math),
        lambda: dataclasses.is_dataclass(settings) + dataclasses.asdict(settings)["g"] + copy.copy(p).g,
        lambda: hash(p) % 1009,
        lambda: (type(p) is Plain) + 2 * (type(table) is dict) + 4 * (mode is Mode.FAST),
        lambda: (p.marker is np.nan) + 2 * (p.marker is float("nan")),
        lambda: matches(table) + 10 * matches(items) + 100 * matches(p),
        lambda: (
            sum([1.0] + items + items[1:])
            + np.array(items).sum()
            + (items == [2, 5])
            + len(items + items)
            + max(*items)
        ),
        lambda: sum(table.values()) + len({**table}) + Plain(**vars(space)).g,
        lambda: np.logaddexp.reduce(items) + hmlp.cdist([[0.0]], [[3.0]])[0, 0],
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("question", questions())
def test_an_op_gets_pythons_answer(question):
    assert evaluate(finish(lambda v: v * question(), np.float64), v0=1) == (question(),)


def test_an_index_has_the_attributes_of_an_int():
    op = finish(lambda v, i, j: hasattr(j, "astype") + 2 * hasattr(v, "astype") + getattr(j, "ndim", 4))
    assert evaluate(op, v0=1, i=0, j=0) == (6,)


G = 1.0


def test_globals_read_by_name_are_refused():
    with pytest.raises(TypeError, match="it calls globals"):
        finish(lambda v: v * globals().get("G", 5))


def test_a_global_that_changes_during_a_trace_is_not_remembered_under_its_old_value(monkeypatch):
    """What another thread can do between the making of a cache key and the trace."""
    op, recorder = lambda v: v * G + 0.125, trace.Recorder

    def rebinding(*args):
        monkeypatch.setitem(globals(), "G", 7.0)
        return recorder(*args)

    monkeypatch.setattr(trace, "Recorder", rebinding)
    finish(op)
    monkeypatch.undo()
    assert evaluate(finish(op), v0=1) == (1.125,)
    monkeypatch.setitem(globals(), "G", 7.0)
    assert evaluate(finish(op), v0=1) == (7.125,)


def test_unread_entries_cost_nothing():
    def calls(history):
        cfg, count = {"g": 2.0, "history": history} | dict.fromkeys(range(len(history)), []), itertools.count()
        sys.setprofile(lambda *event: next(count))
        try:
            op = finish(lambda v: v * cfg["g"] + cfg.get("g") + cfg["history"][-1]["loss"] + ("g" in cfg))
        finally:
            sys.setprofile(None)
        assert evaluate(op, v0=3) == (10,)
        return next(count)

    short = calls([{"loss": 1.0}])
    assert calls([{"loss": 1.0} for _ in range(20_000)]) < short + 1000


def impure_ops():
    rng, count, p, box, table, n = np.random.default_rng(0), itertools.count(), Plain(), [0], {"n": 0}, 0

    def closure(v):
        nonlocal n
        n += 1
        return v + n

    def attribute(v):
        p.g += 1
        return v + p.g

    def item(v):
        table["n"] += 1
        return v + table["n"]

    draws = [lambda v: v + rng.normal(), lambda v: v + random.random(), lambda v: v + np.random.rand()]
    changes = [closure, attribute, item, lambda v: v + next(count), lambda v: box.append(v) or len(box)]
    return [(op, "random") for op in [*draws, lambda v: v + time.time()]] + [(op, "changes") for op in changes]


@pytest.mark.parametrize(("op", "cause"), impure_ops())
def test_an_impure_op_warns_on_every_call(op, cause):
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"opkernel .*{cause}.* traced .* array beforehand") as caught:
            finish(op)
        assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_an_op_may_change_what_it_made():
    items = [1.0, 2.0]

    def op(v):
        p, mine, filled = Plain(v), items.copy(), np.zeros(2, np.float32)
        p.g += 1
        mine.append(v)
        filled[0] = 4
        return p.method() + sum(mine) + filled.sum()

    assert evaluate(finish(op), v0=10) == (28,) and items == [1, 2]


@pytest.mark.parametrize("total", [np.sum, np.max, np.mean, lambda x: x.sum()])
def test_a_function_of_whole_points_warns(total):
    metric = hmlp.Metric(lambda x, y: np.sqrt(total((x - y) ** 2)))
    with pytest.warns(UserWarning, match="op2 takes the .* one coordinate .*opkernel=math.sqrt") as caught:
        assert hmlp.cdist([[0.0, 0.0]], [[3.0, 4.0]], metric) == 7
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    "op2",
    [
        lambda x, y: x[0] - y[0],
        lambda x, y: sum(x - y),
        lambda x, y: x / len(x),
        lambda x, y: x @ y,
        lambda x, y: np.linalg.norm(x - y),
    ],
)
def test_a_number_taken_for_a_point_is_explained(op2):
    with pytest.raises(TypeError, match="op2.* one coordinate .*Metric") as caught:
        gkmm_algebra("f8", "f8", op2=op2)
    assert "Symbol" not in str(caught.value)


@pytest.mark.parametrize("hist", [np.zeros(4), [0] * 4])
@pytest.mark.parametrize("loops", [False, True])
def test_writing_to_a_captured_array_is_explained(hist, loops):
    def op(v):
        while loops and v > 3:
            v -= 1
        hist[int(v)] += 1
        return v

    with pytest.raises((TypeError, ValueError), match="opkernel.* cannot write .*np.bincount"):
        finish(op)
    assert not any(hist)


def test_adding_bools_into_a_number_warns():
    near = lambda v: v < 100
    for options in ({"dtype": np.int64}, {"out": np.empty(2, np.int64)}):
        with pytest.warns(UserWarning, match="init_c=0") as caught:
            assert hmlp.gkrm("N", "T", ONE, ONE, opkernel=near, **options).tolist() == [1, 1]
        assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="init_v=0"):
        gkmm_algebra("f8", "f8", op2=np.not_equal, dtype=np.int64)
    with warnings.catch_warnings(action="error"):
        assert hmlp.gkrm("N", "T", ONE, ONE, opkernel=near, init_c=0).tolist() == [2, 2]
        gkrm_algebra("f8", "f8", opkernel=near)
        gkrm_algebra("f8", "f8", opkernel=near, init_c=False, dtype=np.int64)
        gkrm_algebra("f8", "f8", opkernel=near, opreduce=np.logical_or, dtype=np.int64)


def halved(v):
    while v > 1:
        v = v / 2
    return v


@scalar_route
@pytest.mark.parametrize(
    "maker", ["jax.numpy.array", "torch.tensor", "pandas.Series", "polars.Series", "xarray.DataArray"]
)
def test_other_libraries_arrays_are_read_as_operands_are(maker):
    module, name = maker.rsplit(".", 1)
    w = getattr(pytest.importorskip(module), name)(np.array([10, 20, 30], np.float32))
    vector, scalar = finish(lambda v, i, j: w[0] * v * w[j] + len(w)), finish(lambda v, i, j: halved(v) * w[j] + len(w))
    assert [node.op for node in vector.graph.nodes].count("load") == 1
    assert evaluate(vector, v0=2, i=0, j=1) == (403,)
    assert evaluate(scalar, v0=2, i=0, j=1) == (23,)
    assert vector.graph.dtypes == scalar.graph.dtypes == (np.float32,)
    with pytest.raises(IndexError):
        evaluate(vector, v0=2, i=0, j=3)


@scalar_route
@pytest.mark.parametrize("first", [abs, halved])
def test_labels_are_never_taken_for_positions(first):
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})
    shuffled = pd.Series([1.0, 2.0], index=[1, 0])
    op = finish(lambda v, i, j: first(v) * frame["b"][j] + frame.iloc[j, i] + shuffled.iloc[j] + shuffled.values[j])
    assert evaluate(op, v0=1, i=0, j=1) == (11,)
    for w in (shuffled, frame):
        with pytest.raises(TypeError, match="by label.*to_numpy"):
            finish(lambda v, i, j, w=w: first(v) * w[j])


@scalar_route
def test_dask_sends_a_scalar_op_with_its_series():
    pytest.importorskip("dask.array")
    w = pd.Series([1.0, 2.0])
    lazy = hmlp.distributed.gkmm("N", "T", ONE, ONE, opkernel=lambda v, i, j: halved(v) * w[j] + w.values[i])
    assert lazy.compute().tolist() == [[2, 3], [3, 4]]


def test_a_captured_array_is_refused_as_an_operand_is():
    w = np.ma.array([1.0, 2.0], mask=[0, 1])
    with pytest.raises(TypeError, match="captured MaskedArray is masked"):
        finish(lambda v, i, j: w[j])


SOURCE = """
import math
def op(v): return math.exp(v)
class Op:
    def __call__(self, v): return math.exp(v)
"""


def test_an_op_is_traced_wherever_it_was_defined(tmp_path):
    for scope in ({}, {"__name__": "profile", "__file__": str(tmp_path / "profile.py")}):
        exec(SOURCE, scope)
        for op in (scope["op"], scope["Op"](), scope["Op"]().__call__):
            assert evaluate(finish(op), v0=0) == (1,)
    wrapped = functools.wraps(math.exp)(lambda v: 2 * math.exp(v))
    assert evaluate(finish(wrapped), v0=0) == (2,)


@scalar_route
def test_an_njit_op_may_call_c():
    triple = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(lambda x: 3 * x)
    assert evaluate(finish(numba.njit(lambda v: triple(v) + 1), np.float64), v0=2) == (7,)


SCALAR_OP = """
import numpy as np
from tests.support.interpreter import evaluate, finish
w = np.ones(3, np.float32)
def op(v, i, j):
    while v > 1:
        v = v // 2
    return v + w[j]
op = finish(op)
assert evaluate(op, v0=4, i=0, j=1) == (2,)
try:
    evaluate(op, v0=4, i=0, j=10**12)
except IndexError:
    print("refused")
"""


@pytest.mark.parametrize("setting", [{"NUMBA_BOUNDSCHECK": "0"}, {"NUMBA_DISABLE_JIT": "1"}])
def test_numbas_settings_do_not_reach_a_scalar_op(setting):
    environment = os.environ | setting | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SCALAR_OP], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "refused", done.stderr


@pytest.mark.parametrize("cls", [functools.partial, type, Plain])
@pytest.mark.parametrize("use", [lambda cls: cls[int].__origin__ is not None, lambda cls: next(iter(cls))])
def test_a_class_is_subscripted_as_in_python(cls, use):
    def op(v):
        try:
            return v * use(cls)
        except TypeError:
            return -v

    assert evaluate(finish(op, np.float64), v0=2) == (op(2),)


@pytest.mark.parametrize(
    "op",
    [
        lambda v: v * (ONE.__float__ == ONE.__float__),
        lambda v: v * (ONE.__getitem__ in (ONE.__getitem__,)),
        lambda v: v * (ONE.__iter__.__self__ in (ONE,)),
        lambda v: v * isinstance(np.float64.dtype, np.dtype),
        lambda v: v * isinstance(getattr(np.float64, "dtype", None), np.dtype),
        lambda v: v * hasattr(float, "dtype"),
    ],
)
def test_stand_ins_have_pythons_methods_and_dtype_attribute(op):
    assert evaluate(finish(op, np.float64), v0=2) == (op(2),)
