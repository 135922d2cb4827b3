"""The layout of a job: the array of int64 words that is all the loop nest knows of a problem.

header | one record for each problem | one record for each worker | captured values
"""

from hmlp.microkernels import frame

# The header follows the words that generated code reads.
(
    PACKER,  # Addresses of code.
    SWEEP,
    FAST_SWEEP,  # For blocks without a hazardous element; 0 if there is none.
    TILE_ROWS,  # MR
    TILE_LANES,  # NR
    TILE_PITCH,  # Bytes in one row of a tile.
    ROW_BLOCK,  # MC
    LANE_BLOCK,  # NC
    DEPTH_BLOCK,  # KC
    ROW_CHUNK,  # Rows that go through every pass before the next ones do; a multiple of MC.
    LANE_ACCESS,  # One of the four below.
    STREAMS,  # Whether one sweep may take many slivers.
    STEP_COST,  # Of one element.
    FINISH_COST,
    BUDGET,  # The cost after which workers return to Python.
    STOP,  # Set by the first worker that has reason to.
    TASKS,
    GRAB,  # Tasks that a worker takes at a time.
    NEIGHBOURS,  # The length of each row's heap, or 0.
    HIT_ROOM,  # A worker returns to Python when it holds more hits than this.
    AXES,  # Of the grid of tasks: the batch axes, then depth, rows and lanes.
    VIEW_COUNT,
    PROBLEMS,
    PROBLEMS_AT,  # In words from the start of the job.
    PROBLEM_WORDS,
    WORKERS_AT,
    WORKER_WORDS,
    SCRATCH,  # Address of the first worker's scratch, which begins with the panel of lanes.
    SCRATCH_BYTES,
    ROWS_AT,  # In bytes from the start of a worker's scratch.
    TILES_AT,
    BUFFER_AT,
    STAGE_AT,  # Where slivers wait to be converted.
    STAGE_BYTES,  # For each source array.
    SIDES,
) = range(frame.SHARED_WORDS, frame.SHARED_WORDS + 35)
# The lane operand is packed; or read where it lies, but for a ragged last sliver; or never packed.
PACK, IN_PLACE, PREPACKED, TRANSPOSED = range(4)

# SIDES holds these for the lane operand, and then for the row operand.
FIRST_VIEW, SOURCES, PACKED_SIZE, IS_STAGED, CONVERTER, SIDE_WORDS = range(6)

NEXT_GRAB = SIDES + 2 * SIDE_WORDS + 8  # Written by all workers, so on a cache line of its own.
ITEM_SIZES = NEXT_GRAB + 8  # One for each view. The header ends with them.

# A problem's record. EXTENTS and SPANS (a task's share) are each (lanes, rows, depth). After the GRID's
# lengths come the views, each followed by its byte strides over the grid's axes.
FIRST_TASK, FIRST_BATCH, EXTENTS, SPANS, GRID = 0, 1, 2, 5, 8

# A worker's record: all that it needs to resume after a return to Python. Its frame follows.
(
    TASK,
    LAST_TASK,
    STEP,  # Within the task.
    STEPS,
    DONE,  # Elements times depth, for the progress bar.
    LANE_BEGIN,
    LANE_END,
    ROW_BEGIN,
    ROW_END,
    DEPTH_BEGIN,
    DEPTH_END,
    LANE_HELD,  # Which block is packed.
    ROW_HELD,
    LANE_HAZARD,  # Whether that block has a hazardous element.
    ROW_HAZARD,
    FRAME,
) = range(16)
