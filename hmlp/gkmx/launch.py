"""Runs the loop nest on several threads, in the way that is safe in this process.

`prange` is quickest. But under Numba's OpenMP layer it kills a forked child, and under the workqueue layer
two Python threads inside it abort the process. In those cases a private pool runs the same function.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.np.ufunc import parallel

from hmlp.gkmx.options import MAX_THREADS
from hmlp.packing import raw
from hmlp.packing.compiled import cached

# Threads that ran before this import may be those of a parent process.
_may_be_forked = parallel._is_initialized


def _fan_out(entry: int, job: int, workers: int) -> None:
    for worker in numba.prange(workers):
        raw.call(entry, (job, numba.int64(worker)))


_prange = cached(_fan_out, parallel=True)


@cache
def layer() -> str:
    """Starts the threads that large calls use, and gives their name."""
    if _may_be_forked or multiprocessing.parent_process() is not None:
        return "pool"
    with global_compiler_lock:  # Held across a fork.
        method = multiprocessing.get_start_method(allow_none=True)
        numba.get_num_threads()
        multiprocessing.set_start_method(method, force=True)  # Numba has just fixed it, as a side effect.
    return "pool" if numba.threading_layer() == "workqueue" else numba.threading_layer()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="hmlp")


def _after_fork() -> None:
    global _may_be_forked
    _may_be_forked = True
    layer.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def on_pool(work: Callable[[int], Any], workers: int) -> None:
    """Calls work(0), ..., work(workers - 1) side by side. It should release the GIL."""
    futures = [_pool().submit(work, worker) for worker in range(1, workers)]
    try:
        work(0)
    finally:
        wait(futures)
    for future in futures:
        future.result()


def launch(nest: Any, job: int, workers: int, owner: object) -> None:
    """Runs nest(job, worker) for each worker. `owner` keeps the job's memory alive."""
    if workers == 1:
        nest.ctypes(job, 0)
    elif layer() == "pool":
        # A pool thread may outlast this call, if Ctrl-C ends the wait for it.
        on_pool(lambda worker: (nest.ctypes(job, worker), owner), workers)
    else:
        _prange(nest.address, job, workers)
