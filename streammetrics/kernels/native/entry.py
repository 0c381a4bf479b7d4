"""The only entry point from Python to the fast paths. One call runs several requests atomically.

It is a CPython built-in function, since Numba's call overhead would equal the time to count a small batch.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numba import types

from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.native.intrinsics import (
    Code,
    allocate_stack,
    call_address,
    call_predicate,
    compile_stage,
    decrement_reference,
    is_error_set,
    register_jitable,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.records import (
    LAUNCH_FAILED,
    LAUNCH_FAILED_MESSAGE,
    NO_MEMORY,
    NO_MEMORY_MESSAGE,
    REJECTED,
    make_record_dtype,
    make_records,
)
from streammetrics.kernels.spec import DRY_RUN, NO_LIMIT, OPERAND_COUNT, PROGRESS, RAISE_ON_INVALID
from streammetrics.kernels.transaction import InvalidBatchError

MAX_REQUESTS = 64

# The leading fields of every fast path's template. Its function takes a REQUEST and `is_dry_run`; a dry run modifies
# nothing. It returns the row count, 0 if the batch does not match, or a driver's negated status.
TEMPLATE_FIELDS = ("function", "store_attribute", "checks_negation")
ADDRESS, FLOAT_ADDRESS, DEVICE_ADDRESS = range(3)  # values of `store_attribute`
TEMPLATE = make_record_dtype(*TEMPLATE_FIELDS)
# The objects that Python passes for one request, as `spec.FastPath` describes them.
ARGUMENTS = make_record_dtype("fast_path", "preds", "target", "weight", "groups", "progress", "store", "strict")
# The decoded arguments. The inputs come first, so that they can be indexed, and are object addresses or 0.
# `number_mask` has a bit for each input that is a Python number, and not a tensor.
REQUEST = make_record_dtype(
    "preds", "target", "weight", "groups", "number_mask", "template", "progress", "destination", "strict", "max_rows"
)
ARGUMENTS_BYTES, REQUEST_BYTES = ARGUMENTS.itemsize, REQUEST.itemsize
REQUESTS_BYTES = REQUEST_BYTES * MAX_REQUESTS

# Object addresses differ between processes, so they cannot be constants of cached code.
_PYTHON_OBJECTS: dict[str, object] = {
    "none": None,
    "tensor": torch.Tensor,
    "int": int,
    "float": float,
    "invalid_batch_error": InvalidBatchError,
}
_PYTHON_OBJECTS |= {
    "is_neg": "is_neg",
    "address": "address",
    "float_address": "float_address",
    "device_address": "device_address",
}
_PYTHON_OBJECTS |= {"memory_error": MemoryError, "no_memory": NO_MEMORY_MESSAGE}
_PYTHON_OBJECTS |= {"runtime_error": RuntimeError, "launch_failed": LAUNCH_FAILED_MESSAGE}
PYTHON_OBJECTS = make_record_dtype(*_PYTHON_OBJECTS)
_PYTHON_OBJECT_ADDRESSES = make_records(PYTHON_OBJECTS, {name: id(value) for name, value in _PYTHON_OBJECTS.items()})
TYPE_OFFSET = object.__basicsize__ - 8  # An object's header ends with its type.
METH_FASTCALL = 0x80

to_integer = types.ExternalFunction("PyLong_AsSsize_t", types.int64(types.int64))
from_integer = types.ExternalFunction("PyLong_FromSsize_t", types.int64(types.int64))
get_attribute = types.ExternalFunction("PyObject_GetAttr", types.int64(types.int64, types.int64))
set_error = types.ExternalFunction("PyErr_SetObject", types.void(types.int64, types.int64))


@register_jitable
def _get_address_attribute(owner: int, name: int, integer_type: int) -> Any:
    """Return the integer attribute `name` of `owner`, or `owner`'s own value if it is an integer."""
    if to_pointer(owner + TYPE_OFFSET, "int64")[0] == integer_type:
        return to_integer(owner)
    attribute = get_attribute(owner, name)
    address = to_integer(attribute)
    decrement_reference(attribute)
    return address


@register_jitable
def _is_negated(tensor: int, method_name: int) -> Any:
    """Return whether `tensor` is lazily negated, which DLPack does not expose, or True if the query raised."""
    method = get_attribute(tensor, method_name)
    is_negated = call_predicate(method)
    decrement_reference(method)
    return is_negated


def make_entry() -> Code:
    def run_requests(constants_address: int, arguments: int, argument_count: int) -> Any:
        constants, requests = to_record(to_integer(constants_address), PYTHON_OBJECTS), allocate_stack(REQUESTS_BYTES)
        request_count = 8 * argument_count // ARGUMENTS_BYTES
        is_supported = request_count <= MAX_REQUESTS
        for request_index in range(request_count if is_supported else 0):
            arguments_address, request_address = (
                arguments + request_index * ARGUMENTS_BYTES,
                requests + request_index * REQUEST_BYTES,
            )
            request_arguments, request = to_record(arguments_address, ARGUMENTS), to_record(request_address, REQUEST)
            request.number_mask = 0
            for operand in range(OPERAND_COUNT):
                value = to_pointer(arguments_address, "int64")[1 + operand]
                value_type = to_pointer(value + TYPE_OFFSET, "int64")[0]
                is_number = value_type == constants.int or value_type == constants.float
                to_pointer(request_address, "int64")[operand] = 0 if value == constants.none else value
                is_supported &= value == constants.none or value_type == constants.tensor or is_number
                request.number_mask |= is_number << operand
            if not is_supported or request_arguments.fast_path == constants.none:
                is_supported = False
                break
            request.template, request.strict = (
                _get_address_attribute(request_arguments.fast_path, constants.address, constants.int),
                to_integer(request_arguments.strict),
            )
            name = (constants.address, constants.float_address, constants.device_address)[
                to_record(request.template, TEMPLATE).store_attribute
            ]
            for operand in range(OPERAND_COUNT if to_record(request.template, TEMPLATE).checks_negation else 0):
                tensor = to_pointer(request_address, "int64")[operand]
                if tensor and not request.number_mask >> operand & 1 and _is_negated(tensor, constants.is_neg):
                    return 0 if is_error_set() else from_integer(0)
            request.destination = _get_address_attribute(request_arguments.store, name, constants.int)
            request.progress, request.max_rows = (
                _get_address_attribute(request_arguments.progress, constants.address, constants.int),
                NO_LIMIT,
            )
            if request.progress:
                progress = to_record(request.progress, PROGRESS)
                request.max_rows = progress.max_rows - progress.rows if progress.batches < progress.max_batches else 0
            is_supported = request.destination != 0

        # Dry-run the requests, then count them. The first needs no dry run, since nothing is modified if it fails.
        row_count = 0
        for step_index in range(1, 2 * request_count if is_supported else 0):
            is_dry_run = step_index < request_count
            request_address = requests + (step_index if is_dry_run else step_index - request_count) * REQUEST_BYTES
            request = to_record(request_address, REQUEST)
            row_count = call_address(
                to_record(request.template, TEMPLATE).function,
                (request_address, int(is_dry_run or request.destination == DRY_RUN)),
            )
            if row_count == -NO_MEMORY:
                set_error(constants.memory_error, constants.no_memory)
                return 0
            if row_count == -LAUNCH_FAILED:
                set_error(constants.runtime_error, constants.launch_failed)
                return 0
            if row_count == -REJECTED and request.strict == RAISE_ON_INVALID:
                set_error(constants.invalid_batch_error, constants.none)
                return 0
            if row_count <= 0:
                break
            if is_dry_run:
                request.strict = 0  # Stays atomic even if another thread now writes invalid values to the batch.
            elif request.progress:
                progress = to_record(request.progress, PROGRESS)
                progress.rows, progress.batches = progress.rows + row_count, progress.batches + 1
        return from_integer(max(row_count, 0))

    return run_requests


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def get_entry_function() -> Callable[..., int]:
    """Return the built-in function behind `FastPath.run_requests`."""
    method_definition = _MethodDefinition(b"run_requests", compile_stage(make_entry).address, METH_FASTCALL, None)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    make_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    # The function stores only the definition's address, so pass the definition as `__module__` to keep it alive.
    return make_builtin(ctypes.addressof(method_definition), get_address(_PYTHON_OBJECT_ADDRESSES), method_definition)  # type: ignore[no-any-return]
