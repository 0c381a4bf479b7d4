"""Compiles stages with Numba, through a disk cache whose failures are never fatal."""

import gc
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numba
from numba import types

from streammetrics.kernels.threads import LOAD_LOCK, import_module_once

Code = Callable[..., Any]
P = ParamSpec("P")
T = TypeVar("T")

# Reassociation allows sums to be vectorised. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc"}}


_disk_cache_errors: list[Exception] = []


@cache
def _compute_source_digest() -> int:
    """Return a checksum of the kernel sources. Numba checks only a function's own file, not its imports."""
    patterns = "*.py", "cpu/*.py", "native/*.py", "cuda/plans.py", "cuda/fast_*.py"
    files = [file for pattern in patterns for file in sorted(Path(__file__).parent.parent.glob(pattern))]
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


@contextmanager
def _guard_compilation() -> Iterator[None]:
    """Hold the load lock and disable the GC: the compiler's allocations trigger full scans of torch's objects."""
    with LOAD_LOCK:
        was_gc_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_gc_enabled:
                gc.enable()


def _compile_with_fallback(
    compile_with_disk_cache: Callable[[Any], T], compile_with_public_api: Callable[[bool], T]
) -> T:
    """Compile through the module `disk_cache`, which uses Numba's private names, or else through Numba's `cache=`."""
    with _guard_compilation():
        error = None
        if not _disk_cache_errors:
            try:
                return compile_with_disk_cache(import_module_once(f"{__package__}.disk_cache"))
            except Exception as cache_error:
                error = cache_error
        try:
            result = compile_with_public_api(True)
        except Exception:  # Numba's cache raises for a damaged file, or if no directory is writable.
            result = compile_with_public_api(False)
        if error:  # The public API succeeded, so the cache caused the error and not the function.
            _disk_cache_errors.append(error)
            message = f"streammetrics uses the public cache of Numba {numba.__version__}, which loads slower: {error!r}"
            warnings.warn(message, stacklevel=1)
        return result


def _name_variant(function: Code, *options: object) -> Code:
    # Numba names cache files after the function. A name for each variant keeps processes that
    # start together from overwriting each other's.
    function.__name__ = function.__qualname__ = "_".join(map(str, [*options, f"{_compute_source_digest():x}"]))
    return function


@cache
def compile_stage(factory: Callable[..., Code], *options: object, from_python: bool = False) -> Any:
    """Compile `factory(*options)`, a function of integers, or load it from disk."""
    function = _name_variant(factory(*options), factory.__name__, *options)
    signature = types.int64(*(types.int64,) * function.__code__.co_argcount)
    decorator, flags = (numba.njit, OPTIONS | {"nogil": True}) if from_python else (numba.cfunc, OPTIONS)
    return _compile_with_fallback(
        lambda disk_cache: (disk_cache.compile_function if from_python else disk_cache.compile_callback)(
            function, signature, flags
        ),
        lambda cache: decorator(signature, cache=cache, **flags)(function),
    )


def compile_on_first_call(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function of arrays so that it is compiled on first use, once for each combination of dtypes."""
    variants: dict[Any, Callable[P, T]] = {}

    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        argument_types = tuple([getattr(arg, "dtype", type(arg)) for arg in args])
        if argument_types in variants:
            return variants[argument_types](*args, **kwargs)
        type_names = (getattr(argument_type, "__name__", argument_type) for argument_type in argument_types)
        function_copy = _name_variant(
            FunctionType(function.__code__, function.__globals__), function.__name__, *type_names
        )
        flags: dict[str, Any] = {"nogil": True, "error_model": "numpy"}

        def call_variant(dispatcher: Callable[P, T]) -> T:
            result = dispatcher(*args, **kwargs)  # The first call compiles.
            variants[argument_types] = dispatcher
            return result

        return _compile_with_fallback(
            lambda disk_cache: call_variant(disk_cache.make_dispatcher(function_copy, flags)),
            lambda cache: call_variant(numba.njit(cache=cache, **flags)(function_copy)),
        )

    return call_function
