"""The int64 words through which the loop nest and the generated code talk.

The engine does not think in rows and columns. One of m and n is the *lane* axis, which runs along the
SIMD vectors; the other is the *row* axis, whose elements are broadcast.
"""

# Each worker has a frame. The nest fills these words before a sweep.
(
    LANE_SLIVER,  # Address of the lane operand's sliver,
    LANE_STEP,  # and its bytes from one p to the next; if it is read transposed, from one lane to the next.
    ROW_SLIVERS,  # Address of the row operand's first sliver.
    TILES,  # Address of the sweep's accumulator tiles, where they wait between passes.
    TILES_GAP,  # Bytes from those to the next sliver's.
    MORE_SLIVERS,  # Whole slivers after this one that the sweep takes too; see tile._stream.
    LANE_AHEAD,  # Two addresses that will be read soon. Each tile prefetches from them and moves them on.
    ROW_AHEAD,
    FIRST_LANE,
    LANES,  # How many are live.
    FIRST_ROW,
    ROWS,
    FIRST_P,
    DEPTH,
    IS_FIRST_PASS,
    IS_LAST_PASS,
    BATCH,
    BUFFER,  # Address of the epilogue's scratch.
    HITS,  # How many (row, lane, float64 value) records a selecting epilogue has left there.
    FAULTS,  # One word for each op below: 0, or 1 + the number of the fault that it met.
) = range(20)

# The ops of a job. INIT is not one, but its values (one 16-byte cell a member) travel in the same way.
LANE_PREPARE, ROW_PREPARE, HAZARD, STEP, SHORTCUT, FINISH, REDUCE, INIT = range(8)

# A view is an array as the current task sees it: an address, then two byte strides. Those are over
# (lanes, rows) for start and the sink's arrays, which come first, and over (width, depth) for operands.
VIEWS = FAULTS + INIT
VIEW_WORDS = 3

# All workers share the job, which begins with these words.
VALUES = 0  # For each op and INIT, the byte offset from the job to its captured values.
BAND_LOW, BAND_HIGH, EXTENT = range(INIT + 1, INIT + 4)  # The band bounds lane - row.
AHEAD_BYTES = EXTENT + 1  # How much a tile prefetches from each of the frame's two addresses.
SHARED_WORDS = AHEAD_BYTES + 1

HIT_BYTES = 24
OVERRUN = 1024  # Bytes past a packed block that the packer and the converter may touch.
