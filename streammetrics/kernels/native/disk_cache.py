"""A disk cache for Numba that loads faster than its own, and tolerates corrupt files.

Only this module uses Numba's private names. `jit_cache` falls back to the public API if anything here raises.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback
from numba.core.runtime import rtsys


class ChecksummedCacheFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Treats a corrupt file, such as one left by a killed job or a full disk, as missing. Numba would crash on it."""

    def _dump(self, contents: Any) -> bytes:
        pickled_bytes: bytes = super()._dump(contents)
        return pickled_bytes + zlib.crc32(pickled_bytes).to_bytes(4, "little")  # Unpickling stops before the checksum.

    def _load_data(self, name: str) -> Any:
        stored_bytes = Path(self._data_path(name)).read_bytes()
        is_intact = len(stored_bytes) > 4 and zlib.crc32(stored_bytes[:-4]).to_bytes(4, "little") == stored_bytes[-4:]
        return super()._load_data(name) if is_intact else None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # A corrupt pickle can raise nearly any exception.
            return {}


class DiskCache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        _require_attributes(self, "_cache_file")
        _require_attributes(caching.IndexDataCacheFile, "_dump", "_load_data", "_load_index")
        self._cache_file = ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it can compile, which takes longer than the rest of a first update.
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # On a full disk, the next process compiles again.
            super().save_overload(signature, result)


def _require_attributes(owner: object, *names: str) -> None:
    """Raise if `owner` lacks one of `names`: overriding a member that Numba has renamed would fail silently."""
    for name in names:
        getattr(owner, name)


def _attach_cache(compiler: Any, function: Callable[..., Any]) -> Any:
    _require_attributes(compiler, "_cache")
    with suppress(RuntimeError, OSError):  # Neither the package directory nor the home directory is writable.
        compiler._cache = DiskCache(function)
    return compiler


def make_dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return _attach_cache(numba.njit(**options)(function), function)


def compile_function(function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    """Return the compiled function itself, which has less call overhead than a dispatcher."""
    return make_dispatcher(function, options | {"no_cfunc_wrapper": True}).compile(signature)


def compile_callback(function: Callable[..., Any], signature: Any, options: dict[str, Any]) -> Any:
    callback = ccallback.CFunc(function, (signature.args, signature.return_type), {}, dict(options))
    _attach_cache(callback, function).compile()
    return callback
