"""How large an op may be, and how much tracing remembers."""

MAX_PATHS = 256  # Ways through one op's branches. Past it the op runs as a scalar function.
MAX_NODES = 4096  # Distinct operations over all those paths. Likewise.
MAX_TUPLE = 64  # Members of an accumulator or a result. Past it the call is refused.
MAX_UNROLLED = 4  # A vector of at most this length is a few scalars. A longer one is a loop.
MAX_MEMBERS = 8  # Of a packed operand's element, and of the folds that share a pass. Others are loops in `opkernel`.
MAX_STACK = 2**17  # Bytes of stack for a scalar function's recursion. Threads may have as little as 2**19.
MAX_INDEX = 2**40  # Overflow checks assume that i, j, p and batch stay below this.

# A float32 sum of n like terms drifts by up to n / 4 roundings. Past this many it is kept in float64.
LONGEST_FLOAT32_SUM = 2048

# `min` and `max` of differing types split the path, which is exact, until it has this many decisions.
MAX_TYPE_FORKS = 3
# An int with at most this many possible values, as in `(x, y, z)[j % 3]`, takes a path for each.
MAX_INDEX_FORKS = 16

CACHED_TRACES = 512  # In each cache. An entry is a few kilobytes.
CACHED_NATIVES = 32
