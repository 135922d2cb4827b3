"""The public `explain`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from hmlp import run
from hmlp.gkmx.report import Plan
from hmlp.kernels.approximate import checked_rtol, proxies_in, takes_rtol
from hmlp.kernels.functions import kernel_sum
from hmlp.neighbors.functions import knn
from hmlp.products.primitives import gkmm, gkrm, largest_problem
from hmlp.programs.function import pairwise


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Describe how a call would run on the CPU, without running it.

    Parameters
    ----------
    function : {gkmm, gkrm, pairwise, kernel_sum, knn}
    *args, **kwargs
        The arguments of that call. `out` is not touched. For lists of matrices, the plan is that of the largest
        product; with `strassen`, that of the classical one; and for a call that makes several passes over the pairs,
        that of the first. To know what can be skipped it does what the call would: it may build a tree, and
        evaluate a sample of the pairs.

    Returns
    -------
    Plan
        Print it for the tile and block sizes, the thread grid, the scratch memory and the pairs that are skipped.
        `vectorized` says whether the ops run as vector code, and `assembly` holds that code.

    Examples
    --------
    >>> import numpy as np
    >>> from hmlp import add, explain, gkmm, knn, opN
    >>> A = np.ones((100, 100))
    >>> explain(gkmm, opN, opN, A, A, op1=min, op2=add).vectorized
    True
    >>> explain(knn, A, k=3).skipping
    'no, the problem is too small for that to pay'
    """
    if function is gkmm or function is gkrm:
        return run.explain(largest_problem(function, *args, **kwargs))
    if not any(function is each for each in (pairwise, kernel_sum, knn)):
        raise TypeError(f"function must be hmlp.gkmm or hmlp.gkrm, or pairwise, kernel_sum or knn, not {function!r}")
    has_tolerance = function is kernel_sum and not takes_rtol(args[3] if len(args) > 3 else kwargs.get("kernel"))
    exactly = {"rtol": 0} if has_tolerance else {}
    problem = run.first_problem(partial(function, *args, **kwargs | exactly))
    if problem is None:
        raise ValueError("the call has no pairs, so there is nothing to explain")
    plan = run.explain(problem)
    if kwargs.get("blocks") is not None and not plan.skips:
        plan.skipping = "no, beyond the pairs that blocks leaves out"
    elif has_tolerance and checked_rtol(kwargs.get("rtol", 0)):
        if summary := proxies_in(partial(function, *args, **kwargs)):
            plan.skips, plan.skipping = True, summary
        else:
            plan.skipping += "; no proxy points, but terms within rtol are dropped if that pays"
    return plan
