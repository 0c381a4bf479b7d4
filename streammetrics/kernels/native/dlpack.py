"""DLPack's C exchange interface, which gives compiled code a tensor's metadata in one call.

Reading the shape, strides, dtype, device and address from Python costs several times as much as counting a small batch.
"""

import ctypes

import numpy as np
import torch
from numba import types

from streammetrics.kernels.native.intrinsics import call_address, register_jitable, to_record
from streammetrics.kernels.torch_internals import find_dlpack_function

# DLPack's DLTensor.
DESCRIPTION = np.dtype(
    [
        ("data", "i8"),
        ("device", "i8"),
        ("ndim", "i4"),
        ("dtype", "i4"),
        ("shape", "i8"),
        ("strides", "i8"),
        ("offset", "i8"),
    ]
)
DESCRIPTION_BYTES = DESCRIPTION.itemsize

clear_error = types.ExternalFunction("PyErr_Clear", types.void())


def find_describe_function() -> int:
    """Return the address of DLPack's `dltensor_from_py_object_no_sync`, or 0."""
    return find_dlpack_function(5)


def find_stream_getter() -> int:
    """Return the address of DLPack's `current_work_stream`, which exists whenever the describe function does."""
    return find_dlpack_function(6)


def describe_tensor(tensor: torch.Tensor) -> dict[str, int]:
    """Return the device, dtype and ndim of `tensor` in DLPack's encoding."""
    description = np.zeros(1, DESCRIPTION)
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(find_describe_function())(
        tensor, description.ctypes.data
    )
    return {name: int(description[name][0]) for name in ("device", "dtype", "ndim")}


@register_jitable
def get_data_address(tensor: int, describe_function: int, description_address: int, device: int) -> int:
    """Write the DLTensor at `description_address`. Return the data address, or 0 on failure or another `device`."""
    if np.int32(call_address(describe_function, (tensor, description_address))):
        clear_error()
        return 0
    description = to_record(description_address, DESCRIPTION)
    return description.data + description.offset if description.data and description.device == device else 0
