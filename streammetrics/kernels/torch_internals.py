"""The only user of torch's private and optional interfaces. Each function returns 0 if its interface is missing."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import BuiltinFunctionType
from typing import Any

import torch


def _guard_lookup(find_address: Callable[..., int]) -> Callable[..., int]:
    @cache
    @wraps(find_address)
    def try_find_address(*arguments: Any) -> int:
        try:
            return find_address(*arguments)
        except Exception:  # The caller falls back to the slower public interface.
            return 0

    return try_find_address


@_guard_lookup
def find_c_function(name: str) -> int:
    """Return the address of the function `name` in torch's stable C interface."""
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@_guard_lookup
def find_dlpack_function(index: int) -> int:
    """Return the address at word `index` of version 1 of DLPack's exchange table."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    is_version_1 = ctypes.c_uint32.from_address(table).value == 1
    return ctypes.c_int64.from_address(table + 8 * index).value if is_version_1 else 0


@_guard_lookup
def find_determinism_getter() -> int:
    """Return the `id` of the built-in function that `torch.are_deterministic_algorithms_enabled` wraps."""
    getter: Any = torch._C._get_deterministic_algorithms
    is_usable = isinstance(getter, BuiltinFunctionType) and getter() is torch.are_deterministic_algorithms_enabled()
    return id(getter) if is_usable else 0


def count_modifications(tensor: torch.Tensor) -> int:
    """Return the number of in-place writes to `tensor`."""
    return getattr(tensor, "_version", 0)
