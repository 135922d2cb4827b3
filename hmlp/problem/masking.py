"""The meaning of a problem's mask, on all pairs. The back ends know nothing of masks."""

from __future__ import annotations

import numpy as np

from hmlp.ops.masks import masked_finish, masked_fold, with_deferred_faults
from hmlp.problem.problem import Problem


def folded_in(problem: Problem) -> Problem:
    """An equal problem without a mask."""
    algebra, mask = problem.algebra, problem.mask
    if mask is None:
        return problem
    if algebra.fold.step.graph.faults:
        algebra = with_deferred_faults(algebra)
        start = problem.start and (*problem.start, np.broadcast_to(algebra.fold.init[-1], problem.start[0].shape))
        problem = problem._replace(start=start, shortcut=None)
    fillers, needs_mask = problem.sink.absence(algebra)
    if needs_mask and algebra.reduce is not None:
        algebra = algebra._replace(reduce=masked_fold(algebra.reduce, len(algebra.finish.graph.results)))
    finish = masked_finish(algebra.finish, mask, fillers, gives_mask=needs_mask)
    return problem._replace(algebra=algebra._replace(finish=finish), mask=None)
