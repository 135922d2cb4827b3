"""The warnings and exceptions that tracing raises."""

import linecache
import re
import sys
import traceback
import warnings

from hmlp.tape import refuse_replay

_ONE_NUMBER = (
    "this op is given single numbers, such as one coordinate x of a point; for a function of whole points use "
    "hmlp.pairwise(f, X, Y), or pass the function itself as metric= or kernel=; or let op2 give one coordinate's "
    "term and put the rest in opkernel, as in Metric(lambda x, y: (x - y) ** 2, opkernel=math.sqrt)"
)
_TWO_INDICES = (
    "a mask is given the row numbers i and j, not the points; read those as X[i] and Y[j], or put a cut-off in the "
    "function itself"
)
_NO_WRITING = (
    "an op cannot write to an array that it captured, since it is not called once for each element; return the "
    "value and reduce it, as hmlp.pairwise does with reduce=hmlp.Histogram(edges), or use np.bincount on the matrix"
)


class PerformanceWarning(UserWarning):
    """An op cannot be vectorised and runs as a scalar function; the message says why."""

    __module__ = "hmlp"


class Untraceable(BaseException):
    """An op did something that a graph cannot mirror. Not an `Exception`, so that ops do not catch it."""


def where(refusal: Untraceable) -> str:
    """The op's own expression that was refused, as " (at `np.sort(x)`)"; "" if its source is not to be found."""
    for error in filter(None, (refusal, refusal.__context__)):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame, place in reversed(list(zip(frames, traceback.extract_tb(error.__traceback__), strict=True))):
            if "__spec__" not in frame.f_globals:  # A copy of the user's function has no module.
                line = linecache.getline(place.filename, place.lineno or 0).encode()
                text = line[place.colno : place.end_colno if place.end_lineno == place.lineno else None]
                return f" (at `{text.decode(errors='replace').strip()}`)" if text.strip() else ""
    return ""


def as_if_a_point(deed: str, op: str = "") -> str:
    """`op` is the argument that the op was given as."""
    return f"{deed}, but {_TWO_INDICES if op == 'mask' else _ONE_NUMBER}"


def misuse(message: str, takes_points: bool = False, op: str = "") -> str | None:
    """In the user's terms, an error of Python's, NumPy's or Numba's that comes from mistaking what an op is."""
    if re.search("read-only|modify readonly|'(Selection|Member)' object does not support item assignment", message):
        return _NO_WRITING
    if "Symbol" in message and re.search(r"subscriptable|len\(\)|iterable|for @", message):
        deed = "it subscripts a number, or takes it for a sequence"
        return deed if takes_points else as_if_a_point(deed, op)
    return None


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line."""
    refuse_replay("it warns")
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "hmlp":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
