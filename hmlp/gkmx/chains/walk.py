"""The loop over a chain's steps. Like the nest, it works on addresses and knows nothing of ops or dtypes.

Workers take groups of chains from a shared counter. A group's chains advance together, so that they are the rows of
one product. Chains are in order of falling length, so those that have not ended are the group's first ones.
A worker can return to Python after any step, so that Ctrl-C is seen, and resume.

A few chains with a large matrix are one group instead, which worker 0 walks. It returns after every step, and all the
workers are then launched to compute a part of the next product each.
"""

from __future__ import annotations

from ctypes import Structure, sizeof
from functools import cache
from typing import Any

from hmlp.gkmx.launch import Routine
from hmlp.jit import raw
from hmlp.jit.compiled import internal
from hmlp.jit.records import Address, offset, reader, record
from hmlp.microkernels.frame import Frame, View
from hmlp.microkernels.link import Constants, Link

LINK_COST = 512  # Of one link, in terms.
_REDO_COST = 16  # Of a term that takes an exponential.


@record
class Member(Structure):
    """One chain. Its vectors are adjacent, and so are their weights."""

    length: int
    start: Address  # Padded to whole slivers.
    weights: Address
    target: Address
    path: Address


@record
class Walk(Structure):
    constants: Constants
    link: Address
    usual_sweep: Address  # For one vector without a hazardous element,
    tall_sweep: Address  # and for a multiple of `tall_rows` of them.
    usual_shared: Address
    usual_slivers: Address
    tall_rows: int
    lanes: int
    item_size: int
    is_matrix_hazardous: int
    was_hazardous: int  # Set if the matrix or any vector has been.
    back_sweep: Address  # If it is not 0, the walk runs backwards and fills in the paths.
    back_shared: Address
    members: Address
    groups: int
    group_edges: Address
    group_rows: int  # The most.
    line_bytes: int  # Of a vector in scratch.
    workers: Address
    worker_bytes: int
    parts: int  # Into which each product is cut: 1, or the number of workers.
    is_for_product: int  # Whether this launch computes those parts.
    budget: int  # The cost after which workers return to Python.
    stop: int
    counter: int  # Of the groups taken so far.


@record
class Worker(Structure):
    """In memory, its lines follow it: for each row a product, then for each an operand, then the peaks."""

    frame: Frame
    output: View  # The frame's two views.
    args: View
    operands: View
    link: Link
    first_member: int
    rows: int  # The chains of the group that have not ended.
    step: int
    done: int  # Steps of single chains, for the progress bar.


_MEMBER_BYTES, _COUNTER_AT = sizeof(Member), offset(Walk, "counter")
LINES_AT = -(-sizeof(Worker) // 64) * 64
_member_at, _walk_at, _worker_at = map(reader, (Member, Walk, Worker))


@internal
def _member(walk: Any, worker: Any, row: int) -> Any:
    return _member_at(walk.members + (worker.first_member + row) * _MEMBER_BYTES)


@internal
def _set_frame(walk: Any, frame: Any, output: Any, lanes: int) -> None:
    """For a product of one row and one sliver, in a single pass."""
    frame.views, frame.rows, frame.lanes, frame.depth = raw.address_of(output), 1, lanes, walk.constants.states
    frame.lane_step, frame.is_first_pass, frame.is_last_pass = walk.lanes * walk.item_size, 1, 1
    output.across, output.along = walk.item_size, walk.line_bytes


@internal
def _multiply(walk: Any, worker: Any, first: int, end: int) -> None:
    """Each row's product from its operand, for the states from `first` to `end`."""
    frame, constants = worker.frame, walk.constants
    sweep, shared, tall = walk.usual_sweep, walk.usual_shared, 0
    if worker.link.is_hazardous:
        sweep, shared = constants.exact_sweep, constants.exact_shared
        if not walk.was_hazardous:
            walk.was_hazardous = 1
    elif worker.rows >= walk.tall_rows:
        tall = worker.rows - worker.rows % walk.tall_rows
    arguments = raw.address_of(frame), shared
    while first < end:
        frame.first_lane, frame.lane_sliver = first, walk.usual_slivers + first * constants.states * walk.item_size
        if tall:
            frame.first_row, frame.rows = 0, tall
            raw.call(walk.tall_sweep, arguments)
        for row in range(tall, worker.rows):
            frame.first_row, frame.rows, frame.row_slivers = row, 1, worker.operands.address + row * walk.line_bytes
            raw.call(sweep, arguments)
        first += walk.lanes


@internal
def _multiply_part(walk: Any, worker: Any, number: int) -> None:
    """Works on the lines of worker 0, unless its chains have all ended."""
    owner, slivers = _worker_at(walk.workers), (walk.constants.states + walk.lanes - 1) // walk.lanes
    if owner.step < _member(walk, owner, 0).length:
        worker.rows, worker.link.is_hazardous = owner.rows, owner.link.is_hazardous
        first, end = number * slivers // walk.parts, (number + 1) * slivers // walk.parts
        _multiply(walk, worker, first * walk.lanes, end * walk.lanes)


@internal
def _step_forward(walk: Any, worker: Any) -> None:
    link, at = worker.link, worker.step * walk.constants.states * walk.item_size
    if worker.step and walk.parts == 1:
        _multiply(walk, worker, 0, walk.constants.states)
    link.is_first, link.is_hazardous = worker.step == 0, walk.is_matrix_hazardous
    for row in range(worker.rows):
        member, line = _member(walk, worker, row), row * walk.line_bytes
        link.product = worker.output.address + line if worker.step else member.start
        link.weights, link.target = member.weights + at, member.target + at
        link.operand = worker.operands.address + line
        link.peak = worker.operands.address + walk.group_rows * walk.line_bytes + 8 * row
        raw.call(walk.link, (raw.address_of(link), raw.address_of(walk.constants)))


@internal
def _step_back(walk: Any, worker: Any) -> None:
    """The state before j is the arg of the product of the vector before and the matrix's column j."""
    frame, states = worker.frame, walk.constants.states
    for row in range(worker.rows):
        member = _member(walk, worker, row)
        path, t = raw.words(member.path), member.length - 1 - worker.step
        if t == 0 or path[t] < 0:
            continue
        lane = path[t] % walk.lanes
        frame.lane_sliver = walk.constants.slivers + ((path[t] - lane) * states + lane) * walk.item_size
        frame.row_slivers = member.target + (t - 1) * states * walk.item_size
        worker.args.address = member.path + 8 * (t - 1)
        raw.call(walk.back_sweep, (raw.address_of(frame), walk.back_shared))
        if path[t - 1] < 0:
            for later in range(t, member.length):
                path[later] = -1


def _work(walk_address: int, number: int) -> None:
    """Takes steps until no group is left or the walk is told to stop."""
    walk, spent = _walk_at(walk_address), 0
    worker, states = _worker_at(walk.workers + number * walk.worker_bytes), walk.constants.states
    _set_frame(walk, worker.frame, worker.output, 1 if walk.back_sweep else walk.lanes)
    _set_frame(walk, worker.link.frame, worker.link.output, walk.lanes)
    lines = (walk.workers if walk.is_for_product else raw.address_of(worker)) + LINES_AT
    worker.frame.row_view, worker.output.address = raw.address_of(worker.operands), lines
    worker.operands.address = lines + walk.group_rows * walk.line_bytes
    worker.operands.across = walk.line_bytes
    if walk.is_for_product:
        _multiply_part(walk, worker, number)
        return
    while not walk.stop:
        if worker.rows == 0:
            group, edges = raw.take_number(walk_address + _COUNTER_AT), raw.words(walk.group_edges)
            if group >= walk.groups:
                return
            worker.first_member, worker.rows, worker.step = edges[group], edges[group + 1] - edges[group], 0
        elif _member(walk, worker, worker.rows - 1).length <= worker.step:
            worker.rows -= 1
        else:
            if walk.back_sweep:
                _step_back(walk, worker)
                spent += worker.rows * (LINK_COST + walk.lanes * states)
            else:
                _step_forward(walk, worker)
                spent += worker.rows * (LINK_COST + states**2) + worker.link.redone * walk.lanes * states * _REDO_COST
            worker.step, worker.done, worker.link.redone = worker.step + 1, worker.done + worker.rows, 0
            if spent >= walk.budget or walk.parts > 1:
                walk.stop = 1


@cache
def walker() -> Routine:
    return Routine(_work)
