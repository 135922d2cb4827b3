"""Chooses the code for a problem: what the packer computes, the tile, the epilogue and how lanes are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hmlp.gkmx import blocks, dots, profile, table
from hmlp.gkmx.blocks import Tile
from hmlp.gkmx.settings import Blocking
from hmlp.jit.cpu import Cpu
from hmlp.jit.ir import U8
from hmlp.microkernels import amx
from hmlp.microkernels.lanes import bundle
from hmlp.microkernels.lower import cost
from hmlp.microkernels.memory import computed_as
from hmlp.microkernels.sweep import Ending, Microkernel
from hmlp.ops.graph import Graph
from hmlp.ops.rewrite import identity, on_bytes, then_cast, without_cast
from hmlp.packing.converters import Converter
from hmlp.problem.domains import ALL_PAIRS, Ranges
from hmlp.problem.problem import Operand, Problem, Shape, shapes_of

# Work is counted in lanes of float32 instructions; a core does some 4e10 a second.
SHAPED_WORK = 1 << 22  # Pays for compiling a kernel that fits a thin problem.
_MATRIX_TILE = Tile(amx.TILE, amx.TILE, 1)
_FEW_ROWS = 6  # Up to here, one more instruction for each row costs less than a second pass over the lanes.
_LINES = 8  # Rows that a tile reads where they lie. Each takes a register for its address.
_LEAST_UNPACKED = 1 << 17  # Terms. Fewer do not repay a kernel of their own.


class Costs(NamedTuple):
    step: int  # Work for one (i, j, p).
    finish: int  # For one (i, j).
    total: int
    has_scalar_call: bool  # Then they are guesses.


class Code(NamedTuple):
    kernel: Microkernel
    fast_kernel: Microkernel | None
    converters: tuple[Converter | None, Converter | None]  # For the lane operand and the row operand.
    lane_access: int
    costs: Costs
    requested: Blocking  # The caller's sizes, or the tuning profile's.


class _Side(NamedTuple):
    operand: Operand
    prepare: Graph  # What the packer computes from its arrays.
    width: int

    @property
    def dtype(self) -> np.dtype:
        return bundle(self.prepare.dtypes)

    @property
    def sources(self) -> tuple[np.dtype, ...]:
        return tuple(array.dtype for array in self.operand.arrays)

    @property
    def is_plain(self) -> bool:
        """Whether its elements are used as they are stored."""
        first, *others = self.sources
        return not others and first.kind != "c" and self.prepare == identity("x", (first,)).graph


class Workload(NamedTuple):
    """Problems that share their ops and dtypes, and are planned as one."""

    largest: Problem  # It has the say on layouts.
    problems: int
    shape: Shape  # Encloses them all. Under `Ranges`, each block is a batch member that has its longest range.
    pairs: int  # That the loops pass over. A band counts as all of them.
    terms: int  # Those pairs' steps over k,
    elements: int  # and the operands' elements.


def workload(problems: Sequence[Problem]) -> Workload:
    shapes = shapes_of(problems).astype(np.float64)
    members, m, n, k = shapes.T
    pairs, elements = members * m * n, int((members * (m + n) * k).sum())
    if isinstance(domain := problems[0].domain, Ranges):  # Such a problem runs alone.
        pairs, (count, m[0], n[0]) = members * domain.pairs(), domain.extent()
        members *= count
    shape = Shape(max(1, int(members.sum())), int(m.max(initial=1)), int(n.max(initial=1)), int(k.max()))
    largest = problems[0 if len(problems) == 1 else pairs.argmax()]
    return Workload(largest, len(shapes), shape, int(pairs.sum()), int((pairs * k).sum()), elements)


def choose(work: Workload, cpu: Cpu, chosen: Blocking | None) -> Code:
    problem, shape, shortcut = work.largest, work.shape, work.largest.shortcut
    step, a, b = _stages(problem, shape)
    usual_step, costs = shortcut.step.graph if shortcut else step, _costs(work, step, b.dtype)
    is_large = costs.total >= SHAPED_WORK and not problem.descent
    ending = problem.sink.ending(problem, shape, blocks.tile(cpu.isa, usual_step, b.dtype).lanes if is_large else 0)
    lane, row = (b, a) if ending.lanes_along_j else (a, b)

    # A reduction's rounding depends on its tile, so only stores are tuned: a profile changes no result.
    is_tunable = chosen is None and ending.epilogue.streams_out and min(shape[1:]) >= profile.LEAST_EXTENT
    requested = (profile.load().get(profile.kind(usual_step)) if is_tunable else chosen) or Blocking()
    if problem.descent:
        requested = Blocking(nr=requested.nr or problem.descent.lanes)
    is_on_words, row_offset, matrix_instruction = dots.is_on_words(step), 0, ""
    if is_on_words:
        requested = dots.bounded(chosen or Blocking())
        if is_large and not costs.has_scalar_call and _suits_matrix_unit(work, lane, row, requested):
            matrix_instruction = dots.matrix_instruction(cpu.target, step, ending.lanes_along_j)
    if is_on_words and not matrix_instruction:
        has_few_rows = is_large and row.width <= _FEW_ROWS
        stages = dots.stages(cpu.target, step, lane.prepare, row.prepare, ending.lanes_along_j, has_few_rows)
        step, usual_step, row_offset = stages.step, stages.step, stages.row_offset
        lane, row = lane._replace(prepare=stages.lane_prepare), row._replace(prepare=stages.row_prepare)
    tile = _MATRIX_TILE if matrix_instruction else _tile(cpu, usual_step, ending, lane, row, requested, is_large)
    is_cached = ending.epilogue.streams_out and not (shortcut or is_on_words) and _is_cached(work, row, cpu)
    if is_cached and lane.width >= tile.lanes and not (requested.mr or requested.nr):
        tile = _cached_tile(cpu, step, lane, row, shape.k)._replace(unroll=tile.unroll)
    access, reading = table.PACK, "slivers"
    if work.problems == 1 and not lane.operand.picks and not matrix_instruction:
        if is_large and _suits_transposing(lane, tile, row.width):
            access, reading, shortcut = table.TRANSPOSED, "transposed", None  # No packer looks for hazards.
        elif not (shortcut or is_on_words) and lane.is_plain:
            access, reading = _reading(lane.operand.arrays[0], tile, row.width, cpu, is_large)
    hazard, is_transposed = shortcut.hazard.graph if shortcut else None, reading == "transposed"
    converters = None if is_transposed else _converter(lane, hazard, tile.lanes), _converter(row, hazard, tile.rows)
    is_read_once = is_large and reading == "slivers" and lane.width <= 2 * tile.lanes < row.width
    row_reading = _row_reading(row.operand) if is_read_once and not converters[1] and work.problems == 1 else "slivers"
    row_reading = "cached" if is_cached and reading == "slivers" else row_reading

    unit = blocks.vector_lanes(cpu.isa, usual_step, lane.dtype)
    kernel = Microkernel(
        step=step,
        step_slot="step",
        finish=problem.algebra.finish.graph,
        state=problem.algebra.fold.step.graph.dtypes,
        lane_dtype=lane.dtype,
        row_dtype=row.dtype,
        rows=tile.rows,
        lanes=tile.lanes,
        unroll=tile.unroll,
        vector=unit if tile.lanes in (2 * unit, 4 * unit) and not costs.has_scalar_call else tile.lanes,
        start=tuple(array.dtype for array in problem.start or ()),
        ending=ending,
        is_restricted=problem.is_restricted,
        is_banded=problem.domain.band != ALL_PAIRS,
        shares_slivers=not ending.lanes_along_j and problem.alignment % tile.lanes != 0,
        reading=reading,
        row_reading="lines" if matrix_instruction else row_reading,
        descent=problem.descent and problem.descent.code,
        lane_sources=lane.sources if is_transposed else (),
        lane_prepare=lane.prepare if is_transposed else None,
        sums_passes=is_on_words,
        row_offset=row_offset,
        matrix_instruction=matrix_instruction,
    )
    fast_kernel = kernel._replace(step=usual_step, step_slot="shortcut") if shortcut else None
    return Code(kernel, fast_kernel, converters, access, costs, requested)


def _stages(problem: Problem, shape: Shape) -> tuple[Graph, _Side, _Side]:
    """Divides the arithmetic between the micro-kernel's step and the packer, which does each element once."""
    step, operands = problem.algebra.fold.step.graph, {"a": problem.a, "b": problem.b}
    prepares = {
        name: (operand.prepare or identity("x", (computed_as(operand.arrays[0].dtype),))).graph
        for name, operand in operands.items()
    }
    if not problem.shortcut and all(len(g.results) == 1 for g in prepares.values()):
        if as_bytes := on_bytes(step):  # LLVM keeps vectors of bools badly across a loop.
            step = as_bytes
            prepares |= {name: then_cast(prepares[name], U8) for name in operands if name in step.inputs}
        for name in operands:
            while hoisted := without_cast(step, name):
                step, prepares[name] = hoisted[0], then_cast(prepares[name], hoisted[1])
    return step, _Side(problem.a, prepares["a"], shape.m), _Side(problem.b, prepares["b"], shape.n)


def _costs(work: Workload, step: Graph, element: np.dtype) -> Costs:
    algebra, sink = work.largest.algebra, work.largest.sink
    ending = [algebra.finish.graph, *([algebra.reduce.step.graph] if algebra.reduce else [])]
    weight = max(4, step.dtypes[0].itemsize, element.itemsize) // 4
    per_term = weight * max(1, cost(step))
    per_pair = weight * (8 + cost(ending[0]) + sink.repeats * sum(map(cost, ending[1:])))
    per_element = 16 * weight  # To read it from memory.
    total = work.terms * per_term + work.pairs * per_pair + work.elements * per_element
    return Costs(per_term, per_pair, total, any(node.op == "call" for g in (step, *ending) for node in g.nodes))


def _tile(cpu: Cpu, step: Graph, ending: Ending, lane: _Side, row: _Side, requested: Blocking, is_large: bool) -> Tile:
    tile, unit = blocks.tile(cpu.isa, step, lane.dtype), blocks.vector_lanes(cpu.isa, step, lane.dtype)
    if is_large:
        if ending.epilogue.streams_out and not (requested.mr or requested.nr or dots.is_on_words(step)):
            tile = blocks.widen(tile, unit, lane.width, row.width)
        tile = blocks.fit(tile, unit, lane.width, row.width)
    return Tile(requested.mr or tile.rows, requested.nr or tile.lanes, requested.unroll or tile.unroll)


def _cached_tile(cpu: Cpu, step: Graph, lane: _Side, row: _Side, depth: int) -> Tile:
    """The wide one, if its sliver of lanes fits L1 at the whole depth."""
    tile = blocks.tile(cpu.isa, step, lane.dtype)
    wide = blocks.widen(tile, blocks.vector_lanes(cpu.isa, step, lane.dtype), lane.width, row.width)
    tile = wide if blocks.fits_l1(cpu, depth * wide.lanes * lane.dtype.itemsize) else tile
    return tile._replace(rows=min(tile.rows, _LINES))


def _converter(side: _Side, hazard: Graph | None, lanes: int) -> Converter | None:
    if side.is_plain and hazard is None:
        return None
    return Converter(side.sources, None if side.is_plain else side.prepare, hazard, lanes)


def _is_cached(work: Workload, row: _Side, cpu: Cpu) -> bool:
    """Whether the rows stay in cache where they lie. Packing them would then take a tenth of the time or more."""
    _, m, n, k = work.shape
    if not cpu.isa.name.startswith("avx"):  # For NEON, LLVM loads a row's elements ahead, and spills the tile.
        return False
    if work.problems > 1 or m * n * k < _LEAST_UNPACKED or row.width < 4 * _LINES or not row.is_plain:
        return False
    return max(m, n) * k * row.dtype.itemsize <= cpu.l2 // 2 and _row_reading(row.operand) == "lines"


def _suits_matrix_unit(work: Workload, lane: _Side, row: _Side, requested: Blocking) -> bool:
    """It reads the rows in place. Since that depends on their layout, its tile must change no result."""
    sink, is_filled = work.largest.sink, min(lane.width, row.width, 2 * work.shape.k) >= amx.TILE
    is_in_place = work.problems == 1 and row.is_plain and not row.operand.picks
    return (
        is_filled and is_in_place and (sink.selects or not sink.combines_columns) and not (requested.mr or requested.nr)
    )


def _suits_transposing(lane: _Side, tile: Tile, rows: int) -> bool:
    """Whether the kernel should take the lanes from their runs along k, and convert them in registers."""
    first, *others = lane.operand.arrays
    has_runs = first.strides[-1] == first.itemsize and first.dtype.isnative and first.dtype.kind != "c"
    tiles = blocks.ceil_div(rows, tile.rows)  # Each converts the lanes again.
    is_light = tiles <= 2 and tiles * cost(lane.prepare) <= blocks.HEAVY and not any(x.strides[-1] for x in others)
    return has_runs and is_light and tile.lanes in (4, 8, 16, 32, 64)


def _reading(source: np.ndarray, tile: Tile, rows: int, cpu: Cpu, is_large: bool) -> tuple[int, str]:
    """Whether the kernel reads a lane operand that needs no conversion where it lies, and in what way."""
    (across, along), size = source.strides[-2:], source.itemsize
    if across == size and blocks.fits_l1(cpu, abs(along) * min(source.shape[-1], 256)):  # As compact as a sliver.
        return table.IN_PLACE, "slivers"
    if across == size and is_large and rows <= 3 * tile.rows:  # Used so little that packing would double the work.
        return table.IN_PLACE, "runs"
    return table.PACK, "slivers"


def _row_reading(operand: Operand) -> str:
    """For a row operand that is used so little that packing it would take a third of the time."""
    source = operand.arrays[0]
    if source.strides[-1] != source.itemsize or source.shape[-1] * source.itemsize < 64:
        return "slivers"
    return "picked" if operand.picks else "lines"
