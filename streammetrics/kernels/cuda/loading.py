"""Triton functions that load a tile of an input, 16 bytes per thread where its `InputConstants` allow.

Triton vectorizes a load only if it can prove that the address is aligned and the mask is uniform across the vector.
`x // VECTOR_SIZE * VECTOR_SIZE`, for an `x` that is already a multiple, provides that proof.
"""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import Any, NamedTuple

import triton
import triton.language as tl

MIN_INT64 = tl.constexpr(-(2**63))


class Input(NamedTuple):
    """One tensor, as a kernel receives it. Strides and offsets are in elements.

    Pass it as an argument, but never assign it to a variable: that converts its constants to run-time values.
    """

    pointer: Any
    lookup: Any  # `Labels.lookup`, the thresholds for scores, or None
    shape: Any  # of the samples
    strides: Any
    class_stride: Any  # along the classes
    extent: Any  # from the first element to just past the last
    constants: Any  # `InputConstants`, as constexprs


class Batch(NamedTuple):
    preds: Any
    target: Any
    weight: Any  # or None
    groups: Any  # or None
    sample_count: Any


@triton.jit
def compute_strided_offsets(shape, strides, sample_index):
    offset = tl.zeros_like(sample_index)
    for axis in tl.static_range(len(strides) - 1, 0, -1):
        offset += sample_index % shape[axis] * strides[axis]
        sample_index = sample_index // shape[axis]
    return offset + sample_index * strides[0]


@triton.jit
def compute_offsets(operand, sample_index):
    return compute_strided_offsets(operand.shape, operand.strides, sample_index)


@triton.jit
def load_samples(operand, tile_start, sample_count, ROW_COUNT: tl.constexpr):
    """Load one value for each of `ROW_COUNT` samples."""
    VECTOR_SIZE: tl.constexpr = operand.constants.vector_size
    if VECTOR_SIZE == 1:
        sample_index = tile_start + tl.arange(0, ROW_COUNT)
        values = tl.load(operand.pointer + compute_offsets(operand, sample_index), sample_index < sample_count, 0)
    else:
        # Loads of equal shape would share one layout, which makes the loads of the wider dtype uncoalesced.
        vector_start, lane = (
            tile_start + tl.arange(0, ROW_COUNT // VECTOR_SIZE) * VECTOR_SIZE,
            tl.arange(0, VECTOR_SIZE)[None, :],
        )
        pointers = (
            operand.pointer + (compute_offsets(operand, vector_start) // VECTOR_SIZE * VECTOR_SIZE)[:, None] + lane
        )
        if (tile_start + ROW_COUNT <= sample_count) | (sample_count % VECTOR_SIZE == 0):
            vectors = tl.load(pointers, vector_start[:, None] < sample_count, 0)
        else:
            vectors = tl.load(pointers, vector_start[:, None] + lane < sample_count, 0)
        values = tl.reshape(vectors, (ROW_COUNT,))
    return values


@triton.jit
def load_tile(operand, tile_start, sample_count, step, plan):
    """Load one step of a tile's classes or columns, shaped (tile_rows, tile_columns)."""
    VECTOR_SIZE: tl.constexpr = operand.constants.vector_size
    # Vectors are numbered in memory order, so that the loads are coalesced.
    tile_offset = tl.arange(0, plan.tile_rows * plan.tile_columns // VECTOR_SIZE) * VECTOR_SIZE
    if operand.constants.adjacent_classes:
        row, lane = tile_offset // plan.tile_columns, tile_offset % plan.tile_columns
    else:
        row, lane = tile_offset % plan.tile_rows, tile_offset // plan.tile_rows
    sample_index, column = tile_start + row, lane + step * plan.tile_columns
    offsets = (
        (compute_offsets(operand, sample_index) + column.to(tl.int64) * operand.class_stride)
        // VECTOR_SIZE
        * VECTOR_SIZE
    )
    mask = (sample_index < sample_count) & (column < plan.class_count)
    vectors = tl.load(operand.pointer + offsets[:, None] + tl.arange(0, VECTOR_SIZE)[None, :], mask[:, None], 0)
    if operand.constants.adjacent_classes:
        values = tl.reshape(vectors, (plan.tile_rows, plan.tile_columns))
    else:
        values = tl.trans(tl.reshape(vectors, (plan.tile_columns, plan.tile_rows)))
    return values


@triton.jit
def load_scores(operand, tile_start, sample_count, row_mask, step, plan):
    """Like `load_tile`, but rows may have any length, and rows outside `row_mask` may be skipped.

    It also returns each value's class index. Indices outside [0, `plan.class_count`) are padding.
    """
    VECTOR_SIZE: tl.constexpr = operand.constants.vector_size
    lanes = (step * plan.tile_columns + tl.arange(0, plan.tile_columns))[None, :]
    if not operand.constants.adjacent_classes:
        values, classes = load_tile(operand, tile_start, sample_count, step, plan), lanes
    else:
        offsets = compute_offsets(operand, tile_start + tl.arange(0, plan.tile_rows))
        aligned_offsets = offsets // VECTOR_SIZE * VECTOR_SIZE
        pointers = operand.pointer + aligned_offsets[:, None] + lanes
        if operand.constants.max_misalignment == 0:
            values, classes = tl.load(pointers, row_mask[:, None] & (lanes < plan.class_count), 0), lanes
        else:
            # A row can start and end inside a vector, so the load includes values of the adjacent rows.
            misalignment = (offsets - aligned_offsets).to(tl.int32)
            padded_length = (misalignment + plan.class_count + VECTOR_SIZE - 1) // VECTOR_SIZE * VECTOR_SIZE
            classes = lanes - misalignment[:, None]
            max_end_offset = tl.max(tl.where(row_mask, aligned_offsets + padded_length, 0))
            if ((step + 1) * plan.tile_columns <= plan.class_count) | (max_end_offset <= operand.extent):
                values = tl.load(pointers, row_mask[:, None] & (lanes < padded_length[:, None]), 0)
            else:  # the last vector would reach past the tensor's memory
                values = tl.load(pointers, row_mask[:, None] & (classes < plan.class_count), 0)
    return values, classes


@triton.jit
def to_sort_key(values):
    """Convert `values` to float32, float64 or int64, preserving their order."""
    if values.dtype == tl.float64:
        sort_keys = values
    elif values.dtype.is_floating():
        sort_keys = values.to(tl.float32)
    elif values.dtype == tl.uint64:
        sort_keys = values.to(tl.int64) ^ MIN_INT64
    else:
        sort_keys = values.to(tl.int64)
    return sort_keys


@triton.jit
def to_float(values):
    """Convert `values` to float32, unless they are float64."""
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def to_number(values):
    """Convert floats to at least float32. Some GPUs and Triton versions cannot convert them directly to float64."""
    return to_float(values) if values.dtype.is_floating() else values
