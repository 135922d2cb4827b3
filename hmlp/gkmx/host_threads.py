"""Keeps hmlp's threads within what the host program allows, and the host's own thread counts as they were."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec

import numba

from hmlp.jit.internals import numba_threads
from hmlp.jit.limits import cpu_limit
from hmlp.tape import renewed

_HAS_THREADPOOLCTL = find_spec("threadpoolctl") is not None  # Without it, nobody can have set its limits.
_pool_limit = numba.config.NUMBA_NUM_THREADS

if _HAS_THREADPOOLCTL:
    import threadpoolctl

    class _Controller(threadpoolctl.LibController):
        """Puts hmlp under `threadpool_limits`, whichever threads it uses and before they start."""

        user_api, internal_api = "openmp", "hmlp"
        filename_prefixes = ("libllvmlite", "llvmlite")  # threadpoolctl finds a pool by a library that is loaded.

        def get_num_threads(self) -> int:
            return _pool_limit

        def set_num_threads(self, num_threads: int) -> None:
            global _pool_limit
            _pool_limit = max(1, num_threads)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(_Controller)


@renewed
def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(numba_threads(), _pool_limit, cpu_limit(), (asked.isdecimal() and int(asked)) or sys.maxsize)


def openmp_counts_restored() -> ExitStack:
    """Encloses the start of Numba's threads, which resets the count of an OpenMP that others may share."""
    stack = ExitStack()
    if _HAS_THREADPOOLCTL:
        stack.enter_context(threadpoolctl.ThreadpoolController().select(internal_api="openmp").limit())
    elif torch := sys.modules.get("torch"):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
    return stack
