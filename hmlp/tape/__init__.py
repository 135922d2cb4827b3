"""Records what a call does to its data, so that the next call like it can do just that.

While a call is recorded, each of its arrays, and each float that varies, is hidden in a `Tracked`. Whatever is computed
from one becomes a *step* on the tape, and is tracked in turn. Whatever the code learns from one, such as the outcome
of a comparison, becomes a *guard*. Any other attempt to reach the data ends the recording. So all that is not on the
tape follows from the call's key, and a replay whose guards hold does what the call would have done.

Code therefore needs to know nothing of tapes to be right, as long as it asks for a float's class by `isinstance` or
`class_of` and not by `type`. To be replayed as well, it makes the arrays that the engine writes with `empty` or `full`,
and marks as a `step` any function that hands data to compiled code or takes Python numbers from it.
"""

from hmlp.tape.steps import as_step, empty, full, is_recording, refuse_replay, renewed, step
from hmlp.tape.tracked import TrackedArray, TrackedDeviceArray, TrackedScalar, class_of, is_cupys

__all__ = [
    "TrackedArray",
    "TrackedDeviceArray",
    "TrackedScalar",
    "as_step",
    "class_of",
    "empty",
    "full",
    "is_cupys",
    "is_recording",
    "refuse_replay",
    "renewed",
    "step",
]
