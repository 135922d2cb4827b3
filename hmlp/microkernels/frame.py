"""The records through which the loop nest and the generated code talk.

The engine does not think in rows and columns. One of m and n is the *lane* axis, which runs along the
SIMD vectors; the other is the *row* axis, whose elements are broadcast.
"""

from ctypes import Structure, sizeof

from hmlp.jit.records import Address, record

OVERRUN = 2048  # Bytes past a packed block that the packer, the converter and the matrix unit may touch.


@record
class Slots(Structure):
    """One word for each op of a job. Of several faults, the one in the first slot is raised."""

    lane_prepare: int
    row_prepare: int
    hazard: int
    step: int
    shortcut: int
    finish: int
    reduce: int
    test: int
    screen: int


@record
class View(Structure):
    """An array, as one task sees it."""

    address: Address
    across: int  # Bytes from one lane to the next. In an operand, from one line of its width to the next.
    along: int  # Bytes from one row to the next. In an operand, from one p to the next.
    part_stride: int  # Bytes from one partial result to the next, if the array holds those.
    item_size: int
    picks: Address  # In an operand: the table of the lines to take, or 0.


@record
class Frame(Structure):
    """What one worker tells a sweep, and hears back."""

    views: Address  # Those of `start`, then the sink's, then the operands'.
    lane_sliver: Address
    lane_step: int  # Its bytes from one p to the next; if it is read transposed, from one lane to the next.
    row_slivers: Address
    row_view: Address  # The lane operand's views end where this one begins.
    tiles: Address  # Where the sweep's accumulators wait between passes.
    tiles_gap: int  # Bytes from those to the next sliver's.
    more_slivers: int  # Whole slivers after this one that the sweep takes too.
    lane_ahead: Address  # Two places that will be read soon. Each tile prefetches from them and moves them on.
    row_ahead: Address
    first_lane: int
    lanes: int  # How many are live.
    first_row: int
    rows: int
    first_p: int
    depth: int
    is_first_pass: int
    is_last_pass: int
    batch: int
    block: int  # Of `Ranges`.
    buffer: Address  # The epilogue's scratch,
    buffered: int  # and the bytes that it has left there.
    walked: int  # The work of descents, in rows of pairs.
    faults: Slots  # 0, or 1 + the number of the fault that the op met.


@record
class Shared(Structure):
    """What the sweeps of all workers share. Its offsets count from its own start."""

    values: Slots  # The offset of what each op captured.
    init: int  # The offset of `init_v`, which has 16 bytes for each member.
    band_low: int  # Bounds on lane - row.
    band_high: int
    root: int  # The node at which a descent begins.
    ahead_bytes: int  # How much a tile prefetches from each of the frame's two places.
    buffer_bytes: int
    sink_extent: int  # A number and a function whose meanings the sink and its epilogue agree on.
    sink_routine: Address
    stop: int  # Whoever sets it makes every worker return to Python after its current block.


@record
class Hit(Structure):
    """A value that a selecting epilogue has left in its buffer."""

    row: int
    column: int
    value: float


VIEW_BYTES, HIT_BYTES = sizeof(View), sizeof(Hit)
