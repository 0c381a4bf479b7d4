"""Checks in compiled code that the values of a mean, and their weight or target, match its fast path."""

from typing import Any

from numba import types

from streammetrics.kernels.native.dlpack import DESCRIPTION, DESCRIPTION_BYTES, clear_error, get_data_address
from streammetrics.kernels.native.entry import REQUEST, TEMPLATE_FIELDS
from streammetrics.kernels.native.intrinsics import (
    allocate_stack,
    is_error_set,
    register_jitable,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.records import make_record_dtype

# The leading fields of the template of a mean's fast path. `target_ndim` is 0 if it takes no target.
MEAN_FIELDS = (*TEMPLATE_FIELDS, "describe", "device", "target_ndim", "ignore_index")
MEAN_TEMPLATE = make_record_dtype(*MEAN_FIELDS)
ABSENT, NUMBER = 0, -1  # sentinel values of `dtype`
# One input. Its size is 0 unless it is contiguous. A Python number is copied to `number`, as a float64.
VALUES = make_record_dtype("number", "data", "dtype", "size", "rows", "ndim", "shape_hash")
VALUES_BYTES = VALUES.itemsize

to_float = types.ExternalFunction("PyFloat_AsDouble", types.float64(types.int64))


@register_jitable
def describe_values(request_address: int, operand: int, address: int) -> Any:
    """Write the VALUES record of input `operand` at `address`, and return it."""
    request, input_object, values = (
        to_record(request_address, REQUEST),
        to_pointer(request_address, "int64")[operand],
        to_record(address, VALUES),
    )
    template, description_address = to_record(request.template, MEAN_TEMPLATE), allocate_stack(DESCRIPTION_BYTES)
    values.data, values.dtype, values.size, values.rows, values.ndim, values.shape_hash = 0, ABSENT, 0, 1, 0, 0
    if request.number_mask >> operand & 1:
        to_pointer(address, "float64")[0], values.data, values.dtype, values.size = (
            to_float(input_object),
            address,
            NUMBER,
            1,
        )
        if is_error_set():
            clear_error()
            values.size = 0
    elif input_object:
        values.data = get_data_address(input_object, template.describe, description_address, template.device)
    if values.data and values.dtype != NUMBER:
        description, size = to_record(description_address, DESCRIPTION), 1
        shape, strides = to_pointer(description.shape, "int64"), to_pointer(description.strides, "int64")
        for axis in range(description.ndim - 1, -1, -1):
            size = size * shape[axis] if strides[axis] == size or shape[axis] == 1 else 0
            values.shape_hash = values.shape_hash * 0x1E37_79B9_7F4A_7C15 + shape[axis]
        values.dtype, values.rows, values.ndim = (
            description.dtype,
            shape[0] if description.ndim else 1,
            description.ndim,
        )
        values.size = size
    return values


@register_jitable
def count_rows(request_address: int, values: Any, target: Any, weight: Any) -> Any:
    """Return the request's row count, or 0 if the shapes do not match.

    A weight must be a scalar or have the values' shape. With a target, the values must be a scalar or one per target.
    """
    request = to_record(request_address, REQUEST)
    target_ndim, row_count = to_record(request.template, MEAN_TEMPLATE).target_ndim, values.rows
    if not values.size or request.groups or (request.target != 0) != (target_ndim != 0):
        return 0
    if request.weight and (
        request.target or not weight.size or (weight.ndim and weight.shape_hash != values.shape_hash)
    ):
        return 0
    if request.target:
        is_flattened = values.ndim == 1 and values.size == target.size
        has_matching_shape = not values.ndim or is_flattened or values.shape_hash == target.shape_hash
        row_count = target.rows if has_matching_shape and target.size and target.ndim == target_ndim else 0
    return row_count if row_count <= request.max_rows else 0
