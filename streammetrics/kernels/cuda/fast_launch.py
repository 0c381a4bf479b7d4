"""Launches a Triton kernel from compiled host code, through the CUDA driver API.

Triton's launcher parses Python objects, which costs more than the launch. Every kernel parameter has 64 bits, so a
fast path writes the parameters to an int64 array.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from streammetrics.kernels.cuda.compiling import LaunchEntry
from streammetrics.kernels.cursors import CURSOR
from streammetrics.kernels.native import dlpack
from streammetrics.kernels.native.intrinsics import (
    acquire_gil,
    allocate_stack,
    call_address,
    call_predicate,
    register_jitable,
    release_gil,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.matching import advance_cursor
from streammetrics.kernels.native.records import DONE, LAUNCH_FAILED, make_record_dtype, make_records
from streammetrics.kernels.spec import DRY_RUN, Array
from streammetrics.kernels.torch_internals import find_determinism_getter

MAX_PARAMETERS = 160
PARAMETER_BYTES = 8 * MAX_PARAMETERS
TRITON_PARAMETER_COUNT = 2  # trailing null pointers for Triton's unused scratch memory

# A compiled kernel, and the device, context and stream that it may be launched on.
KERNEL = make_record_dtype(
    "handle",
    "threads",
    "shared_bytes",
    "device_type",
    "device_index",
    "context",
    "stream",
    "launch",  # addresses of functions
    "get_context",
    "get_capture_status",
    "get_stream",
    "is_deterministic",  # a built-in function of torch's, or 0 if the kernel adds only integers
)
# The driver's CUlaunchConfig.
LAUNCH_CONFIG = np.dtype(
    [*((name, "u4") for name in ("x", "y", "z", "threads", "threads_y", "threads_z", "shared_bytes"))]
    + [(name, "i8") for name in ("stream", "attributes", "attribute_count")],
    align=True,
)
LAUNCH_CONFIG_BYTES = LAUNCH_CONFIG.itemsize


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def describe_kernel(entry: LaunchEntry, tensor: torch.Tensor, stream: int, adds_floats: bool) -> Array | None:
    """Return the KERNEL record for the device of `tensor`, which must be current.

    Return None if the kernel needs Triton's launcher.
    """
    if not (entry.supports_fast_launch and dlpack.find_describe_function()) or (
        adds_floats and not find_determinism_getter()
    ):
        return None
    driver, context, metadata = _load_driver(), ctypes.c_int64(), entry.compiled_kernel.metadata
    driver.cuCtxGetCurrent(ctypes.byref(context))
    device_index, device_type = divmod(dlpack.describe_tensor(tensor)["device"], 2**32)
    symbol_names = {
        "launch": "cuLaunchKernelEx",
        "get_context": "cuCtxGetCurrent",
        "get_capture_status": "cuStreamIsCapturing",
    }
    fields = {
        field: ctypes.cast(driver[symbol_name], ctypes.c_void_p).value or 0
        for field, symbol_name in symbol_names.items()
    }
    fields |= {
        "handle": entry.compiled_kernel.function,
        "threads": 32 * metadata.num_warps,
        "shared_bytes": metadata.shared,
    }
    fields |= {"device_type": device_type, "device_index": device_index, "context": context.value, "stream": stream}
    fields |= {"get_stream": dlpack.find_stream_getter(), "is_deterministic": adds_floats * find_determinism_getter()}
    return make_records(KERNEL, fields)


@register_jitable
def can_launch(kernel_address: int) -> bool:
    """Whether the kernel's context and stream are current, outside graph capture and deterministic mode."""
    kernel, output_address = to_record(kernel_address, KERNEL), allocate_stack(8)
    output = to_pointer(output_address, "int64")
    output[0] = 0
    if np.int32(call_address(kernel.get_context, (output_address,))) or output[0] != kernel.context:
        return False
    output[0] = 0
    if np.int32(call_address(kernel.get_stream, (kernel.device_type, kernel.device_index, output_address))):
        dlpack.clear_error()
        return False
    if output[0] != kernel.stream:
        return False
    output[0] = 0
    if kernel.stream and (
        np.int32(call_address(kernel.get_capture_status, (kernel.stream, output_address))) or output[0]
    ):
        return False
    return not (kernel.is_deterministic and call_predicate(kernel.is_deterministic))


@register_jitable
def launch_kernel(kernel_address: int, grid_x: int, grid_y: int, parameters_address: int, parameter_count: int) -> Any:
    """Launch `grid_x` by `grid_y` programs with the int64 values at `parameters_address`, and return a status."""
    kernel, config_address, addresses = (
        to_record(kernel_address, KERNEL),
        allocate_stack(LAUNCH_CONFIG_BYTES),
        allocate_stack(PARAMETER_BYTES),
    )
    config, null_address = to_record(config_address, LAUNCH_CONFIG), allocate_stack(8)
    config.x, config.y, config.z, config.threads, config.threads_y, config.threads_z = (
        grid_x,
        grid_y,
        1,
        kernel.threads,
        1,
        1,
    )
    config.shared_bytes, config.stream = kernel.shared_bytes, kernel.stream
    config.attributes = config.attribute_count = to_pointer(null_address, "int64")[0] = 0
    for index in range(parameter_count + TRITON_PARAMETER_COUNT):
        to_pointer(addresses, "int64")[index] = (
            parameters_address + 8 * index if index < parameter_count else null_address
        )
    thread_state = release_gil()  # A launch blocks while the stream's queue is full.
    error_code = np.int32(call_address(kernel.launch, (config_address, kernel.handle, addresses, 0)))
    acquire_gil(thread_state)
    return LAUNCH_FAILED if error_code else DONE


@register_jitable
def has_capacity(cursor_address: int, device_key: int, row_count: int) -> Any:
    """Return whether the cursor matches `device_key` and has capacity for `row_count` more rows."""
    cursor = to_record(cursor_address, CURSOR)
    return cursor_address == DRY_RUN or (
        cursor.device_key == device_key and cursor.used_row_count + row_count <= cursor.capacity
    )


@register_jitable
def reserve_counters(cursor_address: int) -> Any:
    """Advance the cursor by one batch, and return the address of the counters for that batch."""
    cursor = to_record(cursor_address, CURSOR)
    return cursor.device_header + advance_cursor(cursor_address, 1) * cursor.step_bytes
