"""Compiles Triton kernels, and finds the launch function with the lowest overhead.

`kernel[grid](...)` inspects every argument at every launch, which takes longer than a small kernel runs. It also
recompiles whenever an integer becomes 1 or a multiple of 16. So each kernel is compiled once, for placeholder
arguments that trigger no specialization, and is launched through the C function that Triton generates for it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTEGER_PLACEHOLDER = 2**32 + 1  # needs 64 bits, and triggers no divisibility specialization


class CompilationError(RuntimeError):
    """Triton could not compile or load a kernel."""


class LaunchEntry(NamedTuple):
    """A launch function: call `function(*grid, stream, *fixed_arguments, *arguments)`.

    If `is_packed`, pass `arguments` as one tuple.
    """

    function: Callable[..., None]
    fixed_arguments: tuple[Any, ...]
    is_packed: bool
    compiled_kernel: Any  # Triton unloads a kernel that has no references.
    supports_fast_launch: bool = False  # The driver can launch it with no attributes and no scratch memory.


def make_pointer_placeholder(dtype: torch.dtype, aligned: bool = True) -> torch.Tensor:
    """Return a placeholder for a `dtype` tensor. If `aligned`, the kernel may assume 16-byte alignment."""
    tensor = torch.empty(2, dtype=dtype, device="cpu")
    return tensor if aligned else tensor[1:]


def get_argument_type(argument: Any) -> Any:
    """Return the type that `make_placeholder` needs for a tensor, integer, None, constexpr, or tuple of those."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, tl.constexpr):
        return argument.value
    if isinstance(argument, tuple):
        return tuple(map(get_argument_type, argument))
    return None if argument is None else INTEGER_PLACEHOLDER


def make_placeholder(argument_type: Any, aligned: bool) -> Any:
    if isinstance(argument_type, tuple):
        return tuple(make_placeholder(element_type, aligned) for element_type in argument_type)
    if isinstance(argument_type, _Constants):
        return tl.constexpr(argument_type)
    return make_pointer_placeholder(argument_type, aligned) if isinstance(argument_type, torch.dtype) else argument_type


@dataclass(frozen=True)
class _Constants:
    """The fields of a named tuple. It is not a tuple, because the launcher parses tuples element by element."""

    record: Any

    def __post_init__(self) -> None:
        for name, value in self.record._asdict().items():
            vars(self)[name] = tuple(map(tl.constexpr, value)) if isinstance(value, tuple) else tl.constexpr(value)


@lru_cache(maxsize=256, typed=True)
def to_constexpr(record: Any) -> Any:
    """Return a constexpr argument, so that the fields of `record` are compiled into the kernel."""
    return tl.constexpr(_Constants(record))


def to_constexpr_fields(record: Any) -> Any:
    """Wrap each field of `record` in a constexpr. Inside a tuple, Triton 3.6 preserves numbers but not objects."""
    return record._make(map(tl.constexpr, record))


def is_compiled(kernel: Any) -> bool:
    """Return whether `kernel` is JIT-compiled, which is false in Triton's interpreter."""
    return isinstance(kernel, triton.JITFunction)


def get_driver(kernel: Any) -> Any:
    """Return the driver that provides the current device and stream, or a stub in Triton's interpreter."""
    if is_compiled(kernel):
        return triton.runtime.driver.active
    return SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)


def build_kernel(kernel: Any, placeholders: tuple[Any, ...], warp_count: int) -> Any:
    # Without fused multiply-adds, floats round as they do in the other back ends.
    return kernel.warmup(*placeholders, grid=(1,), num_warps=warp_count, enable_fp_fusion=False)


def compile_kernel(kernel: Any, placeholders: tuple[Any, ...], warp_count: int) -> LaunchEntry:
    """Compile and load `kernel` on the current device."""
    if not is_compiled(kernel):
        return LaunchEntry(partial(_interpret_kernel, kernel, placeholders), (), False, None)
    compiled = build_kernel(kernel, placeholders, warp_count)
    launcher = compiled.run  # also loads the kernel, which gives it a `function`
    wrapped_entry = LaunchEntry(
        launcher, (compiled.function, compiled.packed_metadata, None, None, None), False, compiled
    )
    return _make_direct_entry(wrapped_entry) or wrapped_entry


def _make_direct_entry(wrapped_entry: LaunchEntry) -> LaunchEntry | None:
    """Return an entry that bypasses the Python wrapper of the C launcher, or None if the wrapper is needed.

    The C function's arguments differ between Triton versions, so they are recorded from a dry run of the wrapper.
    """
    wrapper: Any = copy.copy(wrapped_entry.function)
    function = getattr(wrapper, "launch", None)
    needs_scratch = any(getattr(wrapper, f"{scope}_scratch_size", None) != 0 for scope in ("global", "profile"))
    if function is None or needs_scratch:
        return None
    recorded_arguments: list[Any] = []
    wrapper.launch = lambda *arguments: recorded_arguments.extend(arguments)
    wrapper(1, 2, 3, 0, *wrapped_entry.fixed_arguments, "arguments")
    if recorded_arguments[:4] != [1, 2, 3, 0] or recorded_arguments[-1] not in ("arguments", ("arguments",)):
        return None
    return LaunchEntry(
        function,
        tuple(recorded_arguments[4:-1]),
        isinstance(recorded_arguments[-1], tuple),
        wrapped_entry.compiled_kernel,
        supports_fast_launch=True,
    )


def _interpret_kernel(
    kernel: Any, placeholders: tuple[Any, ...], grid_x: int, grid_y: int, grid_z: int, stream: int, *arguments: Any
) -> None:
    kernel[grid_x, grid_y, grid_z](*map(_restore_field_names, placeholders, arguments))


def _restore_field_names(placeholder: Any, argument: Any) -> Any:
    """Restore the field names of `placeholder` on `argument`. Only the interpreter needs named tuples."""
    if isinstance(placeholder, tl.constexpr) and isinstance(placeholder.value, _Constants):
        return placeholder.value
    return (
        placeholder._make(map(_restore_field_names, placeholder, argument))
        if hasattr(placeholder, "_fields")
        else argument
    )
