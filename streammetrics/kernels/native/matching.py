"""Checks in compiled code that a batch differs from an earlier one only in its sizes and strides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streammetrics.kernels.cursors import CURSOR, get_address
from streammetrics.kernels.native import dlpack, entry
from streammetrics.kernels.native.dlpack import DESCRIPTION, DESCRIPTION_BYTES, get_data_address
from streammetrics.kernels.native.entry import REQUEST, TEMPLATE_FIELDS
from streammetrics.kernels.native.intrinsics import allocate_stack, register_jitable, to_pointer, to_record
from streammetrics.kernels.native.records import make_record_dtype, make_records
from streammetrics.kernels.spec import (
    CLASS_AXIS,
    CLUSTERED_FLAG,
    DRY_RUN,
    OPERAND_COUNT,
    TARGET,
    UNIT_AXIS,
    WORDS_PER_AXIS,
    Array,
    BatchLayout,
    Tensors,
    merge_axes,
)

MAX_AXES = 8
# The leading fields of the template of a fast path for batches.
BATCH_FIELDS = (*TEMPLATE_FIELDS, "describe", "inputs", "axis_count")
BATCH_TEMPLATE = make_record_dtype(*BATCH_FIELDS)
# The expected properties of one input. `item_bytes` is 0 for an input that must be absent.
INPUT = make_record_dtype("item_bytes", "device", "dtype", "ndim", "roles", "classes", "declined_axis", "declined_size")
INPUT_BYTES, AXES_BYTES, OPERANDS_BYTES = INPUT.itemsize, 8 * WORDS_PER_AXIS * MAX_AXES, 8 * OPERAND_COUNT
register_jitable(merge_axes)


@register_jitable
def match_batch(request_address: int, axes: Any, data_addresses: Any, class_strides: Any) -> tuple[int, int, int]:
    """Return the row, sample and merged-axis counts, or zeros if the batch does not match the template.

    It writes the merged axes to `axes`, and each input's address and class stride to `data_addresses` and
    `class_strides`.
    """
    request, tensors = to_record(request_address, REQUEST), to_pointer(request_address, "int64")
    template, description_address = to_record(request.template, BATCH_TEMPLATE), allocate_stack(DESCRIPTION_BYTES)
    actual, word_count = to_record(description_address, DESCRIPTION), WORDS_PER_AXIS * template.axis_count
    for word_index in range(word_count):
        axes[word_index] = 0

    # Each input must have the template's roles for its axes, and all must agree on the sizes.
    for operand in range(OPERAND_COUNT):
        expected, data_addresses[operand], class_strides[operand] = (
            to_record(template.inputs + operand * INPUT_BYTES, INPUT),
            0,
            0,
        )
        if (tensors[operand] == 0) != (expected.item_bytes == 0) or request.number_mask:
            return 0, 0, 0
        if tensors[operand] == 0:
            continue
        data_addresses[operand] = get_data_address(
            tensors[operand], template.describe, description_address, expected.device
        )
        if not data_addresses[operand] or actual.dtype != expected.dtype or actual.ndim != expected.ndim:
            return 0, 0, 0
        for axis in range(actual.ndim):
            size, stride = to_pointer(actual.shape, "int64")[axis], to_pointer(actual.strides, "int64")[axis]
            role, expected_size = to_pointer(expected.roles, "int64")[axis], 1
            if role == CLASS_AXIS:
                expected_size, class_strides[operand] = expected.classes, stride
            elif role != UNIT_AXIS:
                offset = WORDS_PER_AXIS * role
                expected_size = axes[offset] if axes[offset] else max(size, 1)
                axes[offset], axes[offset + 1 + operand] = size, stride * expected.item_bytes
            if size != expected_size or (axis == expected.declined_axis and size == expected.declined_size):
                return 0, 0, 0

    row_count = max(axes[0], 1)
    axis_count, sample_count = merge_axes(axes, word_count)
    return (row_count, sample_count, axis_count) if row_count <= request.max_rows else (0, 0, 0)


@register_jitable
def update_flags(flags: int, row_count: int, sample_count: int) -> int:
    """Return a template's `flags` with `CLUSTERED_FLAG` recomputed for this batch's sizes."""
    return (flags & ~(1 << CLUSTERED_FLAG)) | ((sample_count > row_count) << CLUSTERED_FLAG)


@register_jitable
def advance_cursor(address: int, row_count: int) -> Any:
    """Commit a batch of `row_count` rows, and return the index of its first row."""
    cursor = to_record(address, CURSOR)
    cursor.used_row_count += row_count
    if cursor.batch_ends:
        to_pointer(cursor.batch_ends, "int32")[cursor.batches - cursor.first_batch] = cursor.used_row_count
    cursor.batches += 1
    return cursor.used_row_count - row_count


def is_layout_supported(layout: BatchLayout) -> bool:
    return len(layout.shape) <= MAX_AXES and bool(dlpack.find_describe_function())


class MatchingFastPath:
    """The base class of the back ends' `BatchFastPath`s. A subclass sets `address` and `dense`."""

    address: int
    dense: bool

    def __init__(self, layout: BatchLayout, tensors: Tensors) -> None:
        self._arrays: list[Array] = []
        inputs: list[dict[str, int]] = []
        for tensor, operand in zip(tensors, layout.operands, strict=True):
            inputs.append({})
            if tensor is not None and operand:
                inputs[-1] = dlpack.describe_tensor(tensor) | {
                    "item_bytes": tensor.itemsize,
                    "roles": self._keep_alive(np.array([*operand.roles, 0], np.int64)),
                    "classes": tensor.shape[operand.roles.index(CLASS_AXIS)] if CLASS_AXIS in operand.roles else 0,
                }
        axis, size = layout.one_hot_size
        inputs[TARGET] |= {"declined_axis": axis + tensors[1].ndim * (axis < 0), "declined_size": size}
        self._batch_fields = {
            "describe": dlpack.find_describe_function(),
            "inputs": self._keep_alive(make_records(INPUT, *inputs)),
            "axis_count": len(layout.shape),
        }
        self._target_values_per_sample = inputs[1]["classes"] or 1
        self.run_requests: Callable[..., int] = entry.get_entry_function()

    def _keep_alive(self, array: Array) -> int:
        """Return the address of `array`, which stays valid for the lifetime of this object."""
        self._arrays.append(array)
        return get_address(array)

    def _count_samples(self, tensors: Tensors) -> int:
        return tensors[1].numel() // self._target_values_per_sample

    def get_row_count(self, tensors: Tensors) -> int:
        return self.try_fast_update(tensors, DRY_RUN, 0, False)

    def try_fast_update(self, tensors: Tensors, store: Any, progress: Any, strict: bool) -> int:
        if not self.dense and any(tensor is not None and tensor.is_neg() for tensor in tensors):
            return 0
        return self.run_requests(self, *tensors, progress, store, strict)
