"""Keeps machine code on disk.

Numba's own cache raises on a damaged file, fails at import where no folder is writable, and misses an
edit to a callee in another file. Here each entry is one checksummed file, and any fault is a miss.

The checksum covers the bytecode and the constants in memory, which are what Numba compiles. The source files
may hold something else by then: an upgrade replaces them under a running process.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numba

from hmlp.jit.internals import user_cache_dir

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    chosen = numba.config.CACHE_DIR
    return Path(chosen, "hmlp") if chosen else Path(user_cache_dir("hmlp", appauthor=False))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _describe(value: Any, names: tuple[str, ...], seen: dict[Any, Any]) -> Iterator[str]:
    """Text that changes with `value` and with all that it leads to, for code that uses the attributes `names`."""
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_ours = str(home).partition(".")[0] == "hmlp"
    if isinstance(value, tuple | list | dict):
        yield f"{len(value)} items"
        for item in value.items() if isinstance(value, dict) else value:
            yield from _describe(item, names, seen)
    elif not is_ours or isinstance(value, int | float | str):
        yield f"{home}.{value.__qualname__}" if isinstance(value, FunctionType) else repr(value)
    if not is_ours:
        return
    value = getattr(value, "__wrapped__", value)  # The function behind an intrinsic or a dispatcher.
    visit = id(value), () if isinstance(value, FunctionType) else names
    if visit in seen:
        yield f"as number {list(seen).index(visit)}"
        return
    seen[visit] = value  # Held, so that no other object takes its id.
    if isinstance(value, FunctionType):
        codes = list(_with_nested(value.__code__))
        for code in codes:
            constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
            yield repr((code.co_code, constants, code.co_names, code.co_varnames))
        names = tuple(name for code in codes for name in code.co_names)
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from _describe((used, cells, value.__defaults__, value.__kwdefaults__), names, seen)
    elif isinstance(value, MethodType):
        yield from _describe((value.__func__, value.__self__), names, seen)
    else:
        attributes = {name: getattr(value, name) for name in names if hasattr(value, name)}
        if not isinstance(value, ModuleType):  # An object may be passed on to code that uses other names.
            attributes |= {name: item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"}
        yield from _describe(attributes, names, seen)


class DiskStore:
    """The files of one function, compiled with `options`."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def _path(self, variant: str) -> Path:
        key = repr((self._function.__code__.co_filename, variant))
        return cache_folder() / f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.bin"

    def _seal(self, code: bytes) -> bytes:
        """A checksum of the machine code and of what it was compiled from."""
        origin = "\n".join(_describe((self._function, self._options), (), {}))
        return hashlib.sha256(code + origin.encode()).digest()

    def load(self, variant: str) -> bytes | None:
        with suppress(OSError):
            content = self._path(variant).read_bytes()
            seal, code = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
            if seal == self._seal(code):
                return code
        return None

    def save(self, variant: str, code: bytes) -> None:
        path = self._path(variant)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(self._seal(code) + code)
                os.replace(draft, path)
