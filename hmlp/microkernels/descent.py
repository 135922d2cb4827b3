"""Generates a sweep that walks a binary tree over its rows, and takes only the leaves that may matter to its lanes.

A leaf is `leaf` consecutive rows. Nodes are numbered in order, so the tree needs no pointers::

    level 2            3           node t spans s = (t + 1) & -(t + 1) leaves,
    level 1        1       5       of which the first is (t + 1 - s) / 2,
    leaves       0   2   4   6     and its children are t - s / 2 and t + s / 2

There is no fold over p: the problem's work is all in `finish`.
"""

from __future__ import annotations

from collections.abc import Callable

from hmlp.jit.ir import I64, Function, Value, Variable
from hmlp.microkernels.lower import Scope
from hmlp.microkernels.sweep import Epilogue, Sweep, named

_TEST_WORK = 4  # A test, with its mispredicted branch, takes about as long as this many rows.
_LEAST_HOME = 4  # Leaves.
_DEEPEST = 64  # Levels.
_HANDFUL = 32  # Nodes.
_LISTED = 240  # Rows.


def root_of(rows: int, leaf: int) -> int:
    """The tree then has the nodes from 0 to twice this. Some may begin past the last row."""
    return (1 << (max(1, -(-rows // leaf)) - 1).bit_length()) - 1


def generate(sweep: Sweep) -> Function:
    code, kernel = sweep.code, sweep.kernel
    assert kernel.descent is not None
    sweep.begin_finish()
    epilogue, (test, screen, leaf, is_ordered) = kernel.ending.epilogue(sweep), kernel.descent
    own = code.vector(range(kernel.lanes), I64).intrinsic("smin", sweep.lanes - 1)  # Dead lanes repeat the last.
    lanes = {"i": (own + sweep.first_lane,), "p": (sweep.first_lane,)}
    taker = _Taker(epilogue)
    if screen:
        taker = _Screener(epilogue, sweep.scope(screen, "screen", is_masked=False).given(lanes), leaf)
    walk = _in_order if is_ordered else _in_any_order
    walk(sweep, sweep.scope(test, "test", is_masked=False).given(lanes), taker)
    taker.close()
    sweep.frame.walked += sweep.work.get()
    epilogue.close()
    return code


def _extent(sweep: Sweep, node: Value) -> tuple[Value, Value, Value]:
    """How many leaves the node spans, and where its rows begin and end within the sweep's."""
    assert sweep.kernel.descent is not None
    span, leaf = (node + 1) & ~node, sweep.kernel.descent.leaf
    first, last = ((node + 1 - span) >> 1) * leaf, sweep.first_row + sweep.rows
    return span, first.intrinsic("smax", sweep.first_row), (first + span * leaf).intrinsic("smin", last)


def _in_order(sweep: Sweep, test: Scope, taker: _Taker) -> None:
    """Depth first. Each test sees the state that all the earlier leaves have left."""
    code, pending = sweep.code, _List(sweep.code, _DEEPEST)

    def split(node: Value, span: Value, goes_left: Value) -> None:
        step = goes_left.lane(0).select(span >> 1, -(span >> 1))
        pending.push(node + step)
        pending.push(node - step)

    pending.push(sweep.shared.root)
    with code.loop_while(lambda: pending.count.get() > 0):
        span, begin, end = _extent(sweep, node := pending.pop())
        with code.when(begin < end):
            # The large nodes around the lanes' own numbers nearly always matter, so they are not tested.
            for is_home in code.either((begin <= sweep.first_lane) & (sweep.first_lane < end) & (span > _LEAST_HOME)):
                inputs = {"j": (node,)} | named("c", taker.epilogue.state())
                (some,), (every,), (goes_left,) = test.given(inputs).results
                if is_home:
                    split(node, span, goes_left)
                    continue
                sweep.count_work(_TEST_WORK)
                with code.when((some & sweep.live).any()):
                    for is_taken in code.either(span.eq(1) | (every | ~sweep.live).all()):
                        taker.take(begin, end) if is_taken else split(node, span, goes_left)


def _in_any_order(sweep: Sweep, test: Scope, taker: _Taker) -> None:
    """Tests a handful of nodes at a time with no branch on the answers, so that the CPU overlaps them."""
    code = sweep.code
    pending, handful, leaves = _List(code, 2 * _HANDFUL * _DEEPEST), _List(code, _HANDFUL), _List(code, _HANDFUL)
    pending.push(sweep.shared.root)
    with code.loop_while(lambda: pending.count.get() > 0):
        with code.loop(0, count := pending.count.get().intrinsic("smin", _HANDFUL)):
            handful.push(pending.pop())
        sweep.count_work(count * (_TEST_WORK // 2))
        answers = _answers(code, count, lambda n: test.given({"j": (handful.at(n),)}).results[0][0])
        with code.loop(0, count):  # The deepest come last, so their children are the next handful.
            span, begin, end = _extent(sweep, node := handful.pop())
            matters = (answers >> handful.count.get() & 1).ne(0) & (begin < end)
            leaves.push(node, (matters & span.eq(1)).cast(I64))
            for child in (node + (span >> 1), node - (span >> 1)):
                pending.push(child, (matters & span.ne(1)).cast(I64))
        with code.loop(0, leaves.count.get()):
            taker.take(*_extent(sweep, leaves.pop())[1:])


def _answers(code: Function, count: Value, question: Callable[[Value], Value]) -> Value:
    """Bit n says whether the question for n holds in some lane.

    They gather in a register. On some CPUs a store to a place that depends on one would hold up the next one's loads.
    """
    answers = Variable(code.constant(0, I64))
    with code.loop(0, count) as n:
        answers.set(answers.get() | question(n).any().cast(I64) << n)
    return answers.get()


class _List:
    """Of int64s, on the stack."""

    def __init__(self, code: Function, room: int) -> None:
        self.memory, self.count = code.buffer(room * I64.itemsize), Variable(code.constant(0, I64))

    def push(self, number: Value, counts: Value | int = 1) -> None:
        (self.memory + self.count.get() * I64.itemsize).store(number)
        self.count.set(self.count.get() + counts)

    def pop(self) -> Value:
        self.count.set(self.count.get() - 1)
        return self.at(self.count.get())

    def at(self, n: Value) -> Value:
        return (self.memory + n * I64.itemsize).load(I64)


class _Taker:
    """Gives the rows of a node to the epilogue."""

    def __init__(self, epilogue: Epilogue) -> None:
        self.epilogue, self.sweep, self.code = epilogue, epilogue.sweep, epilogue.code

    def take(self, begin: Value, end: Value) -> None:
        self.sweep.count_work(end - begin)
        self._in_windows(begin, end)

    def _in_windows(self, begin: Value, end: Value) -> None:
        if not self.epilogue.sums_rows:
            return self.epilogue.consume(begin, end - begin)
        with self.code.loop(begin, end, self.sweep.window_rows) as first:
            self.epilogue.consume(first, (end - first).intrinsic("smin", self.sweep.window_rows))

    def close(self) -> None:
        pass


class _Screener(_Taker):
    """Lists, without a branch, the rows of leaves that matter to some lane. The epilogue gets them in long runs."""

    def __init__(self, epilogue: Epilogue, screen: Scope, leaf: int) -> None:
        super().__init__(epilogue)
        self.screen, self.leaf, self.rows = screen, leaf, _List(self.code, _LISTED + leaf)
        self.sweep.listed = self.rows.memory

    def take(self, begin: Value, end: Value) -> None:
        self.sweep.count_work(end - begin)
        answers = _answers(self.code, end - begin, lambda n: self.screen.given({"j": (begin + n,)}).results[0][0])
        for n in range(self.leaf):
            self.rows.push(begin + n, answers >> n & 1)
        with self.code.when(self.rows.count.get() >= _LISTED):
            self.close()

    def close(self) -> None:
        self._in_windows(self.code.constant(0, I64), self.rows.count.get())
        self.rows.count.set(self.code.constant(0, I64))
