"""Generates a sweep that walks a binary tree over its rows, and takes only the leaves that may matter to its lanes.

A leaf is `leaf` consecutive rows. Nodes are numbered in order, so the tree needs no pointers::

    level 2            3           node t spans s = (t + 1) & -(t + 1) leaves,
    level 1        1       5       of which the first is (t + 1 - s) / 2,
    leaves       0   2   4   6     and its children are t - s / 2 and t + s / 2

There is no fold over p: the problem's work is all in `finish`.
"""

from __future__ import annotations

from hmlp.jit.ir import I64, Function, Value, Variable
from hmlp.microkernels.sweep import Epilogue, Sweep, named

_TEST_WORK = 4  # A test, with its mispredicted branch, takes about as long as this many rows.


def root_of(rows: int, leaf: int) -> int:
    """The tree then has the nodes from 0 to twice this. Those that begin past the last row are never read."""
    return (1 << (max(1, -(-rows // leaf)) - 1).bit_length()) - 1


def generate(sweep: Sweep) -> Function:
    code, kernel = sweep.code, sweep.kernel
    assert kernel.descent is not None
    graph, leaf = kernel.descent
    sweep.begin_finish()
    epilogue = kernel.ending.epilogue(sweep)
    index = code.vector(range(kernel.lanes), I64) + sweep.first_lane
    test = sweep.scope(graph, "test").given({"i": (index,), "p": (sweep.first_lane,)}, consecutive="i")
    pending, count = code.buffer(64 * I64.itemsize), Variable(code.constant(0, I64))

    def push(node: Value) -> None:
        (pending + count.get() * I64.itemsize).store(node)
        count.set(count.get() + 1)

    push(sweep.shared.root)
    with code.loop_while(lambda: count.get() > 0):
        count.set(count.get() - 1)
        node = (pending + count.get() * I64.itemsize).load(I64)
        span = (node + 1) & ~node
        first = ((node + 1 - span) >> 1) * leaf
        begin = first.intrinsic("smax", sweep.first_row)
        end = (first + span * leaf).intrinsic("smin", sweep.first_row + sweep.rows)
        with code.when(begin < end):
            sweep.count_work(_TEST_WORK)
            (some,), (every,), (goes_left,) = test.given({"j": (node,)} | named("c", epilogue.state())).results
            with code.when((some & sweep.live).any()):
                for is_taken in code.either(span.eq(1) | (every | ~sweep.live).all()):
                    if is_taken:
                        _take(epilogue, begin, end)
                    else:
                        step = goes_left.lane(0).select(span >> 1, -(span >> 1))
                        push(node + step)
                        push(node - step)
    sweep.frame.walked += sweep.work.get()
    epilogue.close()
    return code


def _take(epilogue: Epilogue, begin: Value, end: Value) -> None:
    sweep = epilogue.sweep
    sweep.count_work(end - begin)
    if not epilogue.sums_rows:
        return epilogue.consume(begin, end - begin)
    with sweep.code.loop(begin, end, sweep.window_rows) as first:
        epilogue.consume(first, (end - first).intrinsic("smin", sweep.window_rows))
