"""For tests of repeated calls: whether one was replayed, and all that a caller can see of it."""

import copy
import warnings

import numpy as np

from hmlp import reuse
from hmlp.tape.steps import watching


def replays_so_far():
    return sum(record.hits for record in reuse._records.values())


def bits(result):
    if isinstance(result, tuple | list):
        return type(result), [bits(member) for member in result]
    if hasattr(result, "indptr"):
        return result.shape, bits([result.data, result.indices, result.indptr])
    return type(result), np.shape(result), np.asarray(result).dtype, np.asarray(result).tobytes()


def outcome(call):
    """Its result or its error, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = bits(call())
        except Exception as error:
            result = type(error), str(error), getattr(error, "__notes__", None)
    return result, {(each.category, str(each.message)) for each in caught}


def as_a_first_call(call):
    with watching():
        return outcome(call)


def agrees_with_a_first_call(call, data):
    """Asserts that for `call(data)`, where `data` is a source of random input. Gives whether it was replayed."""
    twin, before = copy.deepcopy(data), replays_so_far()
    assert outcome(lambda: call(data)) == as_a_first_call(lambda: call(twin))
    return replays_so_far() > before
