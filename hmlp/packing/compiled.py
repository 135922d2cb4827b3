"""Compiles module-level functions with Numba on first use, and keeps the machine code on disk.

Numba's own cache raises on a damaged file, fails at import where no folder is writable, and misses an
edit to a callee in another file. Here each entry is one checksummed file, and any fault is a miss.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numba
from numba.core import compiler, serialize, types
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.extending import register_jitable
from numba.misc.appdirs import user_cache_dir

# Division by zero cannot raise and arrays are not counted, so no code needs the interpreter or the heap.
_BARE = {"error_model": "numpy", "_nrt": False, "boundscheck": False}


def cache_folder() -> Path:
    chosen = numba.config.CACHE_DIR
    return Path(chosen, "hmlp") if chosen else Path(user_cache_dir("hmlp", appauthor=False))


def _sources(module: ModuleType, found: dict[str, bytes]) -> dict[str, bytes]:
    """The source of this module, and of each module of the package that its globals lead to."""
    if module.__name__ not in found:
        found[module.__name__] = Path(str(module.__file__)).read_bytes()
        for value in list(vars(module).values()):
            name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(name, str) and name.startswith("hmlp."):
                _sources(sys.modules[name], found)
    return found


class _DiskCache(NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        versions = (sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple())
        key = repr((function.__code__.co_filename, str(signature), versions))
        return cache_folder() / f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.bin"

    def _seal(self, payload: bytes) -> bytes:
        """A checksum of the code and of the sources that it came from."""
        sources = _sources(sys.modules[self._function.__module__], {})
        return hashlib.sha256(b"".join([payload, *(sources[name] for name in sorted(sources))])).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with suppress(OSError):
            content = self._path(signature, context.codegen()).read_bytes()
            if content[:32] == self._seal(content[32:]):
                return compiler.CompileResult._rebuild(context, *pickle.loads(content[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # Holds addresses that belong to this process.
            return
        path, payload = self._path(signature, result.codegen), serialize.dumps(result._reduce())
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(self._seal(payload) + payload)
                os.replace(draft, path)


def cached(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """`numba.njit` without the GIL, with NumPy's rules for division."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", parallel=parallel)(function)
    dispatcher._cache = _DiskCache(function)
    return dispatcher


def internal(function: Callable[..., Any]) -> Any:
    """Marks a function that only compiled code calls."""
    return register_jitable(**_BARE)(function)


def entry_point(function: Callable[..., None]) -> CFunc:
    """Compiles a function of int64s for calling by `.address`, or by `.ctypes`, which releases the GIL."""
    arguments = (types.int64,) * function.__code__.co_argcount
    compiled = CFunc(function, (arguments, types.void), locals={}, options=_BARE)
    compiled._cache = _DiskCache(function)
    compiled.compile()
    return compiled
