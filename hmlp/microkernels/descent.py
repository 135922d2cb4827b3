"""Generates a sweep that walks a binary tree over its rows, and takes only the leaves that may matter to its lanes.

A leaf is `leaf` consecutive rows. Nodes are numbered in order, so the tree needs no pointers::

    level 2            3           node t spans s = (t + 1) & -(t + 1) leaves,
    level 1        1       5       of which the first is (t + 1 - s) / 2,
    leaves       0   2   4   6     and its children are t - s / 2 and t + s / 2

There is no fold over p: the problem's work is all in `finish`.
"""

from __future__ import annotations

from hmlp.jit.ir import I64, Function, Value, Variable
from hmlp.microkernels.lower import Scope
from hmlp.microkernels.sweep import Epilogue, Sweep, named

_TEST_WORK = 4  # A test, with its mispredicted branch, takes about as long as this many rows.
_LEAST_HOME = 4  # Leaves.
_LISTED = 240  # Rows.


def root_of(rows: int, leaf: int) -> int:
    """The tree then has the nodes from 0 to twice this. Those that begin past the last row are never read."""
    return (1 << (max(1, -(-rows // leaf)) - 1).bit_length()) - 1


def generate(sweep: Sweep) -> Function:
    code, kernel = sweep.code, sweep.kernel
    assert kernel.descent is not None
    sweep.begin_finish()
    epilogue, leaf = kernel.ending.epilogue(sweep), kernel.descent.leaf
    lanes = {"i": (code.vector(range(kernel.lanes), I64) + sweep.first_lane,), "p": (sweep.first_lane,)}
    test = sweep.scope(kernel.descent.test, "test").given(lanes, consecutive="i")
    screen = kernel.descent.screen and sweep.scope(kernel.descent.screen, "screen").given(lanes, consecutive="i")
    taker, pending = _Screener(epilogue, screen, leaf) if screen else _Taker(epilogue), _List(code, 64)

    def split(node: Value, span: Value, goes_left: Value) -> None:
        step = goes_left.lane(0).select(span >> 1, -(span >> 1))
        pending.push(node + step)
        pending.push(node - step)

    pending.push(sweep.shared.root)
    with code.loop_while(lambda: pending.count.get() > 0):
        node = pending.pop()
        span = (node + 1) & ~node
        first = ((node + 1 - span) >> 1) * leaf
        begin = first.intrinsic("smax", sweep.first_row)
        end = (first + span * leaf).intrinsic("smin", sweep.first_row + sweep.rows)
        with code.when(begin < end):
            # The large nodes around the lanes' own numbers nearly always matter, so they are not tested.
            for is_home in code.either((begin <= sweep.first_lane) & (sweep.first_lane < end) & (span > _LEAST_HOME)):
                (some,), (every,), (goes_left,) = test.given({"j": (node,)} | named("c", epilogue.state())).results
                if is_home:
                    split(node, span, goes_left)
                    continue
                sweep.count_work(_TEST_WORK)
                with code.when((some & sweep.live).any()):
                    for is_taken in code.either(span.eq(1) | (every | ~sweep.live).all()):
                        taker.take(begin, end) if is_taken else split(node, span, goes_left)
    taker.close()
    sweep.frame.walked += sweep.work.get()
    epilogue.close()
    return code


class _List:
    """Of int64s, on the stack."""

    def __init__(self, code: Function, room: int) -> None:
        self.memory, self.count = code.buffer(room * I64.itemsize), Variable(code.constant(0, I64))

    def push(self, number: Value, counts: Value | int = 1) -> None:
        (self.memory + self.count.get() * I64.itemsize).store(number)
        self.count.set(self.count.get() + counts)

    def pop(self) -> Value:
        self.count.set(self.count.get() - 1)
        return (self.memory + self.count.get() * I64.itemsize).load(I64)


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
        self.screen, self.rows = screen, _List(self.code, _LISTED + leaf)
        self.sweep.listed = self.rows.memory

    def take(self, begin: Value, end: Value) -> None:
        self.sweep.count_work(end - begin)
        with self.code.loop(begin, end) as row:
            ((matters,),) = self.screen.given({"j": (row,)}).results
            self.rows.push(row, (matters & self.sweep.live).any().cast(I64))
        with self.code.when(self.rows.count.get() >= _LISTED):
            self.close()

    def close(self) -> None:
        self._in_windows(self.code.constant(0, I64), self.rows.count.get())
        self.rows.count.set(self.code.constant(0, I64))
