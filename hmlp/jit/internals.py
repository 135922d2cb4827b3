"""The private names of Numba and llvmlite that the engine uses. Check them before allowing a new version of either."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import llvmlite
import numba
from llvmlite.binding.newpassmanagers import NewPassManager
from numba.core import compiler, serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.misc import appdirs
from numba.np.ufunc import parallel

from hmlp.jit.interrupts import ctrl_c_deferred

user_cache_dir, user_config_dir = appdirs.user_cache_dir, appdirs.user_config_dir

if hasattr(os, "register_at_fork"):
    # A child forked during another thread's compile would inherit LLVM half-way through a change.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextmanager
def compiling() -> Iterator[None]:
    """Encloses, or decorates, every use of LLVM and of Numba's compiler.

    One thread compiles at a time. Ctrl-C waits, because llvmlite's finalisers and callbacks would swallow it, or
    it would leave their lock held. `NUMBA_DISABLE_JIT` is lifted, because code on bare addresses cannot run as Python.
    """
    with ctrl_c_deferred(), global_compiler_lock:
        was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


def dispose_passes(manager: Any) -> None:
    """llvmlite's pass managers inherit `_dispose` too late to call it, and so leak their passes."""
    NewPassManager._dispose(manager)
    manager.detach()


def threads_have_started() -> bool:
    return parallel._is_initialized


def numba_threads() -> int:
    """`numba.get_num_threads()`, without starting the threads or taking a lock that forked processes share."""
    return parallel._get_num_threads() if parallel._is_initialized else numba.config.NUMBA_NUM_THREADS


class Store(Protocol):
    """Keeps one function's machine code. A `variant` names the signature, the CPU and the compiler."""

    def load(self, variant: str) -> bytes | None: ...

    def save(self, variant: str, code: bytes) -> None: ...


class _Cache(NullCache):
    def __init__(self, store: Store) -> None:
        self._store = store

    @staticmethod
    def _variant(signature: Any, codegen: Any) -> str:
        versions = sys.version, numba.__version__, llvmlite.__version__
        settings = int(numba.config.OPT), numba.config.BOUNDSCHECK
        return repr((str(signature), codegen.magic_tuple(), versions, settings))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        code = self._store.load(self._variant(signature, context.codegen()))
        return None if code is None else compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # Those are addresses that belong to this process.
            self._store.save(self._variant(signature, result.codegen), serialize.dumps(result._reduce()))


class _Dispatcher(CPUDispatcher):
    compile = compiling()(CPUDispatcher.compile)


def dispatcher(function: Callable[..., Any], options: dict[str, Any], store: Store) -> Any:
    """`numba.njit(**options)(function)`, cached in `store`."""
    lazy = _Dispatcher(function, locals={}, targetoptions={"nopython": True, **options})
    lazy._cache = _Cache(store)
    return lazy


@compiling()
def c_callback(function: Callable[..., None], arguments: tuple[Any, ...], options: dict[str, Any], store: Store) -> Any:
    """`numba.cfunc(void(*arguments), **options)(function)`, cached in `store`."""
    callback = CFunc(function, (arguments, numba.void), locals={}, options=options)
    callback._cache = _Cache(store)
    callback.compile()
    return callback
