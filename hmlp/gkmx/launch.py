"""Runs the loop nest on several threads, in the way that is safe in this process.

`prange` is quickest. But under Numba's OpenMP layer it kills a forked child, and under the workqueue layer
two Python threads inside it abort the process. In those cases a private pool runs the same function.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_void_p
from functools import cache
from queue import SimpleQueue
from typing import Any

import numba

from hmlp.gkmx.host_threads import openmp_counts_restored
from hmlp.gkmx.settings import current
from hmlp.jit import raw
from hmlp.jit.compiled import cached, entry_point
from hmlp.jit.internals import compiling, threads_have_started

# Threads that ran before this import may be those of a parent process.
_may_be_forked = threads_have_started()
# The inboxes of the pool's idle threads. `concurrent.futures` would refuse work once the main thread has ended.
_idle: list[SimpleQueue] = []


def _fan_out(entry: int, job: int, workers: int) -> None:
    for worker in numba.prange(workers):
        raw.call(entry, (job, numba.int64(worker)))


_prange = cached(_fan_out, parallel=True)


@cache
def layer() -> str:
    """Starts the threads that large calls use, and gives their name."""
    if _may_be_forked or multiprocessing.parent_process() is not None:
        return "pool"
    with compiling(), openmp_counts_restored():
        method = multiprocessing.get_start_method(allow_none=True)
        numba.get_num_threads()
        multiprocessing.set_start_method(method, force=True)  # Numba has just fixed it, as a side effect.
    return "pool" if numba.threading_layer() == "workqueue" else numba.threading_layer()


def _after_fork() -> None:
    global _may_be_forked
    _may_be_forked = True
    layer.cache_clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _serve(inbox: SimpleQueue) -> None:
    while True:
        work, worker, replies = inbox.get()
        failure = None
        try:
            work(worker)
        except BaseException as error:
            failure = error
        del work  # An idle thread must not keep the call's arrays alive.
        _idle.append(inbox)
        replies.put(failure)
        del failure, replies


def _take_thread() -> SimpleQueue | None:
    """The inbox of an idle or a new thread, or None if Python can run no more threads."""
    if sys.is_finalizing():
        return None
    try:
        return _idle.pop()
    except IndexError:
        inbox: SimpleQueue = SimpleQueue()
    try:
        threading.Thread(target=_serve, args=(inbox,), name="hmlp", daemon=True).start()
    except RuntimeError:
        return None
    return inbox


def on_pool(work: Callable[[int], Any], workers: int) -> None:
    """Calls work(0), ..., work(workers - 1), side by side if threads can be had. It should release the GIL."""
    replies: SimpleQueue = SimpleQueue()
    sent = 0
    while sent < workers - 1 and (inbox := _take_thread()):
        inbox.put((work, workers - 1 - sent, replies))
        sent += 1
    try:
        for worker in range(workers - sent):
            work(worker)
    finally:
        failures = [replies.get() for _ in range(sent)]
    for failure in failures:
        if failure is not None:
            raise failure


def in_parallel(work: Callable[[Any], Any], tasks: Sequence[Any]) -> None:
    """Calls `work`, which releases the GIL, on each task. After an exception no further task begins."""
    left = iter(tasks)

    def take_all(worker: int) -> None:
        try:
            for task in left:
                work(task)
        finally:
            list(left)

    on_pool(take_all, min(current().threads, len(tasks)))


class Routine:
    """A function of a job's address and a worker's number, compiled."""

    def __init__(self, function: Callable[[int, int], None]) -> None:
        self._compiled = entry_point(function)
        self.address: int = self._compiled.address
        # It releases the GIL. ctypes converts pointers in half the time that it takes for other integers.
        self.work = CFUNCTYPE(None, c_void_p, c_void_p)(self.address)


def launch(nest: Routine, job: int, workers: int, owner: object) -> None:
    """Runs nest(job, worker) for each worker. `owner` keeps the job's memory alive."""
    if workers == 1:
        nest.work(job, 0)
    elif layer() == "pool":
        # A pool thread may outlast this call, if Ctrl-C ends the wait for it.
        on_pool(lambda worker: (nest.work(job, worker), owner), workers)
    else:
        _prange(nest.address, job, workers)
