"""The records of a job's table, which is all that the loop nest knows of a problem.

    Job | for each problem: Entry, its views, its batch axes | for each worker: Worker, its views | captured values

A batch axis is its length, and then its byte stride in each view. The last axis comes first.
"""

from ctypes import Structure, sizeof

from hmlp.jit.records import Address, offset, reader, record
from hmlp.microkernels.frame import Frame, Shared, View

# The lane operand is packed; or read where it lies, but for a ragged last sliver; or never packed.
PACK, IN_PLACE, TRANSPOSED = range(3)


@record
class Side(Structure):
    """How one operand becomes slivers."""

    first_view: int
    sources: int  # How many views it has.
    sliver_width: int  # NR or MR.
    packed_size: int  # Of one element.
    panel_at: int  # In bytes from the start of a worker's scratch.
    converter: Address  # Or 0.
    is_staged: int  # Whether the converter changes the elements, and so reads them from the stage.
    slot: int  # Of its `prepare`, in bytes into `Slots`.


@record
class Job(Structure):
    shared: Shared
    packer: Address
    sweep: Address
    fast_sweep: Address  # For blocks without a hazardous element; 0 if there is none.
    lane_side: Side
    row_side: Side
    lanes_along_j: int
    lane_access: int
    packs_rows: int
    streams: int  # Whether one sweep may take many slivers.
    tile_pitch: int  # Bytes in one row of a tile.
    row_block: int  # MC
    lane_block: int  # NC
    depth_block: int  # KC
    row_chunk: int  # Rows that go through every pass before the next ones do; a multiple of MC.
    step_cost: int  # Of one element.
    finish_cost: int
    budget: int  # The cost after which workers return to Python.
    tasks: int
    grab: int  # Tasks that a worker takes at a time.
    counter_at: int  # Of the grabs so far. All workers write it, so it has a cache line to itself.
    parts_along_depth: int  # Whether partial results are by tasks along k, rather than along j.
    views: int
    batch_axes: int
    entries: int
    entries_at: int  # These and `counter_at` count bytes from the start of the job.
    entry_bytes: int
    workers_at: int
    worker_bytes: int
    scratch: Address  # The first worker's.
    scratch_bytes: int
    tiles_at: int  # These count bytes from the start of a worker's scratch.
    buffer_at: int
    stage_at: int  # Where slivers wait to be converted.
    stage_bytes: int  # For each source array.


@record
class Cut(Structure):
    """An axis, in `count` tasks of length `span`."""

    extent: int
    span: int
    count: int


@record
class Entry(Structure):
    """One problem."""

    first_task: int
    first_batch: int
    lanes: Cut
    rows: Cut
    depth: Cut
    row_edges: Address  # These are the arrays of `Ranges`, or 0. Its blocks are then the tasks along i.
    range_edges: Address
    columns: Address
    walked: Address  # For a descent: each block's work. Otherwise 0.


@record
class Span(Structure):
    begin: int
    end: int


@record
class Packed(Structure):
    """What an operand's panel holds."""

    block: int  # -1 for nothing.
    is_hazardous: int


@record
class Worker(Structure):
    """All that a worker needs to resume after a return to Python."""

    frame: Frame
    scratch: Address
    tasks: Span  # Those that it has taken, and not yet begun.
    ranges: Span  # The addresses of the task's ranges of columns that it has not yet begun.
    steps: Span  # Those left in the current rectangle,
    lanes: Span  # which is this.
    rows: Span
    depth: Span
    packed_lanes: Packed
    packed_rows: Packed
    walked: Address  # The current block's word of `Entry.walked`, or 0.
    done: int  # Terms, for the progress bar.


ENTRY_BYTES, SPAN_BYTES, WORKER_BYTES = sizeof(Entry), sizeof(Span), sizeof(Worker)
HAZARD_AT = offset(Packed, "is_hazardous")
job_at, entry_at, span_at, view_at, worker_at = map(reader, (Job, Entry, Span, View, Worker))
