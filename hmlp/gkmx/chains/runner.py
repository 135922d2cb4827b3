"""Shares a batch of chains among the workers, and runs the walk in slices."""

from __future__ import annotations

import ctypes
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hmlp.gkmx.blocks import round_up
from hmlp.gkmx.chains.code import ChainCode
from hmlp.gkmx.chains.walk import LINES_AT, LINK_COST, Member, Walk, Worker, walker
from hmlp.gkmx.launch import launch
from hmlp.gkmx.progress import tracking
from hmlp.gkmx.settings import current
from hmlp.microkernels.captured import data_address

BUDGET = 1 << 28  # Terms between returns to Python: some hundredths of a second.
THREAD_TERMS = 1 << 20  # Pay for waking one more thread.
PART_BYTES = 2 << 20  # Of the matrix. They pay for waking one more thread at every step.
_GROUP_TILES = 4  # A large matrix is read from memory once for this many tiles of chains.
_MEMBER = np.dtype(Member)


class Matrix(NamedTuple):
    """As `prepack` lays it out, with the columns for lanes."""

    slivers: np.ndarray
    factors: np.ndarray | None = None  # For `Shifting`: the slivers' exponentials,
    column_peaks: np.ndarray | None = None  # and by how much each lane's were shifted.


class Chains(NamedTuple):
    """A batch whose vectors lie end to end. The arrays are contiguous, and have the ops' dtype."""

    lengths: np.ndarray  # int64, one for each chain.
    starts: np.ndarray  # One line for each chain, or one for all.
    weights: np.ndarray  # The address of each chain's, which may be that of its vectors.
    vectors: np.ndarray  # (sum of the lengths, states)
    paths: np.ndarray | None  # One int64 for each vector, all -1.
    owner: object  # Keeps the weights alive.


class Runner:
    """One batch of chains, of which at least one has a step and a state."""

    def __init__(self, code: ChainCode, matrix: Matrix, chains: Chains) -> None:
        (self._steps, states), shape, size = chains.vectors.shape, code.shape, code.dtype.itemsize
        line_bytes = round_up(round_up(states, shape.lanes) * size, 64)
        starts = np.zeros((len(chains.starts), line_bytes // size), code.dtype)
        starts[:, :states] = chains.starts
        members = _members(chains, starts)
        rows = min(len(members), _GROUP_TILES * shape.rows, max(shape.rows, 8 * BUDGET // states**2))
        parts = _threads(matrix.slivers.nbytes // PART_BYTES) if len(members) == rows else 1
        walkers = _threads(min(len(members), self._steps * (LINK_COST + states**2) // THREAD_TERMS))
        self._code, self._walkers = code, 1 if parts > 1 else walkers
        edges = _group_edges(members["length"], rows, self._walkers)
        usual, exact, tall = code.usual.single, code.exact.single, code.usual.tall if rows >= shape.rows else None

        self._walk = walk = Walk(
            link=code.link.address,
            usual_sweep=usual.address,
            tall_sweep=tall.address if tall else 0,
            usual_shared=code.usual.shared,
            usual_slivers=data_address(matrix.slivers if matrix.factors is None else matrix.factors),
            tall_rows=shape.rows,
            lanes=shape.lanes,
            item_size=size,
            is_matrix_hazardous=code.is_hazardous(matrix.slivers),
            members=data_address(members),
            groups=len(edges) - 1,
            group_edges=data_address(edges),
            group_rows=rows,
            line_bytes=line_bytes,
            worker_bytes=LINES_AT + 2 * rows * line_bytes + round_up(8 * rows, 64) + 64,  # With a cache line between.
            parts=parts,
            budget=BUDGET,
        )
        constants = walk.constants
        constants.values, constants.states, constants.slivers = code.link_values, states, data_address(matrix.slivers)
        constants.exact_sweep, constants.exact_shared = exact.address, code.exact.shared
        if matrix.column_peaks is not None:
            constants.column_peaks = data_address(matrix.column_peaks)
        self._kept = [matrix, chains, starts, members, edges, usual, exact, tall]  # What the walk has addresses of.

    def forward(self) -> None:
        """Writes the vectors."""
        self._run()

    def back(self) -> None:
        """Completes each path from its last state."""
        product = self._code.back[self._walk.was_hazardous]
        walk, sweep = self._walk, product.single
        walk.back_sweep, walk.back_shared, walk.parts = sweep.address, product.shared, 1
        self._kept += product, sweep
        self._run()

    def _run(self) -> None:
        walk, reported = self._walk, 0
        scratch = np.zeros(max(self._walkers, walk.parts) * walk.worker_bytes + 64, np.uint8)
        walk.workers, walk.counter = round_up(data_address(scratch), 64), 0
        workers = [Worker.from_address(walk.workers + n * walk.worker_bytes) for n in range(self._walkers)]
        with tracking(self._steps) as bar:
            while True:
                walk.stop = walk.is_for_product = 0
                launch(walker(), ctypes.addressof(walk), self._walkers, (self, scratch))
                done = sum(worker.done for worker in workers)
                bar.advance(done - reported)
                reported = done
                if not walk.stop:
                    return
                if walk.parts > 1:
                    walk.is_for_product = 1
                    launch(walker(), ctypes.addressof(walk), walk.parts, (self, scratch))


def _threads(useful: int) -> int:
    return min(useful, current().threads) if useful > 1 else 1


def _members(chains: Chains, starts: np.ndarray) -> np.ndarray:
    """Their records, the longest first."""
    lengths = chains.lengths
    members, firsts = np.zeros(len(lengths), _MEMBER), lengths.cumsum() - lengths
    members["length"], members["weights"] = lengths, chains.weights
    members["start"] = data_address(starts) + starts.strides[0] * np.arange(len(starts))
    members["target"] = data_address(chains.vectors) + firsts * chains.vectors[0].nbytes
    if chains.paths is not None:
        members["path"] = data_address(chains.paths) + firsts * chains.paths.itemsize
    return members[(-lengths).argsort(kind="stable")]


def _group_edges(lengths: np.ndarray, rows: int, workers: int) -> np.ndarray:
    """Cuts the chains into one share of the steps for each worker, and each share into groups."""
    shares = [0, len(lengths)]
    if workers > 1:
        ends = lengths.cumsum()
        shares[1:1] = np.searchsorted(ends - lengths / 2, ends[-1] / workers * np.arange(1, workers)).tolist()
    return np.concatenate([*(np.arange(low, high, rows) for low, high in pairwise(shares)), [len(lengths)]])
