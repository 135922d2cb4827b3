"""Generates the micro-kernel, inside the loop that sweeps it down the rows of a block.

For each tile of `rows` x `lanes` accumulators, held in registers::

    v = init_v or start on the first pass, else the tile that the pass before left
    for p in range(depth):
        v[row, lane] = step(v[row, lane], row_sliver[p, row], lane_sliver[p, lane])
    leave v for the next pass (rank-k), or on the last pass hand it to the epilogue (fused)

Three rules: p runs in order and is never padded; accumulators are reloaded and not added, so the
blocking does not change the arithmetic; and padded rows and lanes never reach a result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hmlp.microkernels import frame
from hmlp.microkernels.epilogues import EPILOGUES
from hmlp.microkernels.ir import POINTER, Function, Value, Variable
from hmlp.microkernels.lower import Planes, Scope
from hmlp.microkernels.memory import computed_as, copy_element, load_members, read, store_members
from hmlp.microkernels.sweep import Kernel, Sweep, named, word
from hmlp.ops.graph import Graph, Node


def _cast(sweep: Sweep, value: Planes, source: np.dtype, target: np.dtype) -> Planes:
    if source == target:
        return value
    graph = Graph([Node("input", source, (), "x0"), Node("cast", target, (0,))], [1])
    return sweep.scope(graph, frame.STEP).given({"x0": value}).results[0]


def _load_start(sweep: Sweep, first: Value, rows: Value) -> None:
    """Fills the temporary tile from the start arrays; padding repeats the last row and lane."""
    code, kernel = sweep.code, sweep.kernel
    with code.loop(0, kernel.rows) as n:
        members = []
        for number, (dtype, wanted) in enumerate(zip(kernel.start, kernel.state, strict=True)):
            view, gathered = sweep.view(number), code.buffer(kernel.lanes * dtype.itemsize)
            address = view.at(sweep.first_lane, first + n.intrinsic("smin", rows - 1))
            whole = sweep.is_whole(view, dtype)
            with code.when(~whole), code.loop(0, kernel.lanes) as lane:
                source = address + lane.intrinsic("smin", sweep.lanes - 1) * view.lane_stride
                copy_element(gathered + lane * dtype.itemsize, source, dtype.itemsize)
            value = read(whole.select(address, gathered), dtype, kernel.lanes)
            members.append(_cast(sweep, value, computed_as(dtype), wanted))
        store_members(sweep.tile + n * sweep.pitch, members, kernel.lanes)
    for number, dtype in enumerate(kernel.start):
        sweep.prefetch_tile(sweep.view(number), dtype, first + kernel.rows)


def _initial_row(sweep: Sweep) -> Value:
    """One row of a tile that holds `init_v`."""
    cells, row = sweep.job + word(sweep.job, frame.VALUES + frame.INIT), sweep.code.buffer(sweep.pitch)
    members = [read(cells + 16 * n, dtype, 1) for n, dtype in enumerate(sweep.kernel.state)]
    store_members(row, members, sweep.kernel.lanes)
    return row


def _fold(
    sweep: Sweep, step: Scope, tile: list[Sequence[Planes]], row_sliver: Value
) -> list[Sequence[Planes]]:
    """Loop 1 of 6, over p: the micro-kernel."""
    code, kernel = sweep.code, sweep.kernel
    lane_name, row_name = "ba" if kernel.lanes_along_j else "ab"
    depth, first_p, lane_step = map(sweep.word, (frame.DEPTH, frame.FIRST_P, frame.LANE_STEP))
    lane_sliver = Variable(sweep.word(frame.LANE_SLIVER, POINTER))
    registers = [[[Variable(plane) for plane in member] for member in row] for row in tile]
    row_plane = kernel.row_dtype.itemsize // (2 if kernel.row_dtype.kind == "c" else 1)

    def current(row: list[list[Variable]]) -> list[Planes]:
        return [tuple(plane.get() for plane in member) for member in row]

    def advance(p: Value) -> None:
        (vector,) = load_members(lane_sliver.get(), [kernel.lane_dtype], kernel.lanes)
        lane_sliver.set(lane_sliver.get() + lane_step)
        shared = step.given({"p": (first_p + p,), lane_name: vector})
        scalars = row_sliver + p * (kernel.rows * kernel.row_dtype.itemsize)
        for n, row in enumerate(registers):
            (scalar,) = load_members(scalars + n * row_plane, [kernel.row_dtype], 1, kernel.rows)
            results = shared.given({row_name: scalar} | named("v", current(row))).results
            for member, result in zip(row, results, strict=True):
                for plane, value in zip(member, result, strict=True):
                    plane.set(value)

    unrolled: Value | int = 0
    if kernel.unroll > 1:
        unrolled = depth - depth % kernel.unroll
        with code.loop(0, unrolled, kernel.unroll) as p:
            for offset in range(kernel.unroll):
                advance(p + offset)
    with code.loop(unrolled, depth) as p:
        advance(p)
    return [current(row) for row in registers]


def generate(kernel: Kernel) -> Function:
    sweep = Sweep(kernel)
    code, pitch = sweep.code, sweep.code.constant(sweep.pitch, np.int64)
    is_first, is_last = sweep.word(frame.IS_FIRST_PASS).ne(0), sweep.word(frame.IS_LAST_PASS).ne(0)
    tiles, row_slivers = sweep.word(frame.TILES, POINTER), sweep.word(frame.ROW_SLIVERS, POINTER)
    row_bytes = sweep.word(frame.DEPTH) * kernel.row_dtype.itemsize
    initial, initial_pitch = (sweep.tile, sweep.pitch) if kernel.start else (_initial_row(sweep), 0)
    step = sweep.scope(kernel.step, kernel.step_slot)
    sweep.begin_finish()
    epilogue = EPILOGUES[kernel.epilogue](sweep)

    with code.loop(0, sweep.rows, kernel.rows) as offset:  # Loop 2 of 6, over the tiles of the sweep.
        first, rows = sweep.first_row + offset, (sweep.rows - offset).intrinsic("smin", kernel.rows)
        waiting = tiles + offset * pitch
        with code.when(~(is_first & is_last)):
            for line in range(0, kernel.rows * sweep.pitch, 64):
                (waiting + (kernel.rows * sweep.pitch + line)).prefetch()
        if kernel.start:
            with code.when(is_first):
                _load_start(sweep, first, rows)
        with code.when(is_last):
            epilogue.prefetch(first)

        source, source_pitch = is_first.select(initial, waiting), is_first.select(initial_pitch, pitch)
        tile: list[Sequence[Planes]] = [
            load_members(source + source_pitch * n, kernel.step.dtypes, kernel.lanes)
            for n in range(kernel.rows)
        ]
        tile = _fold(sweep, step, tile, row_slivers + offset * row_bytes)

        in_place, target, target_pitch = epilogue.destination(first, rows)
        target, target_pitch = is_last.select(target, waiting), is_last.select(target_pitch, pitch)
        for n, row in enumerate(tile):
            store_members(target + target_pitch * n, row, kernel.lanes)
        with code.when(is_last & ~in_place):
            epilogue.consume(first, rows)

    with code.when(is_last):
        epilogue.close()
    return code
