"""The Triton kernels that write rows: class indices, the scores that curves store, or zeroed per-case counters."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels.cuda.classifying import (
    ARGMAX,
    classify_columns,
    classify_samples,
    load_group_indices,
    load_prediction,
    validate_samples,
)
from streammetrics.kernels.cuda.counting import add_flags, count_invalid_samples
from streammetrics.kernels.cuda.loading import load_scores, load_tile, to_number
from streammetrics.kernels.cuda.split_reduction import get_step_range

COUNTERS_PER_STEP = tl.constexpr(1024)  # counters cleared per step


@triton.jit
def write_samples(batch, outputs, scratch, flags, plan):
    """Write the true classes of all samples, then the predicted classes, then any top-k ranks."""
    class_indices = outputs[0]
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        truth, predicted, rank, is_complete = classify_samples(batch, scratch, tile_start, plan)
        if is_complete:
            sample_index = tile_start + tl.arange(0, plan.tile_rows)
            in_bounds = sample_index < batch.sample_count
            tl.store(class_indices + sample_index, validate_samples(batch, tile_start, truth, plan)[0], in_bounds)
            tl.store(class_indices + batch.sample_count + sample_index, predicted, in_bounds)
            if len(plan.top_k) > 0:
                tl.store(class_indices + 2 * batch.sample_count + sample_index, rank, in_bounds)
        tile_start += tl.num_programs(0) * plan.tile_rows


@triton.jit
def write_columns(batch, outputs, scratch, flags, plan):
    """Write the truth and the predictions of a multilabel batch."""
    class_indices = outputs[0]
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        group_index = load_group_indices(batch, tile_start, plan)
        step, end_step = get_step_range(plan)
        while step < end_step:
            truth, predicted, _sample_weight, columns = classify_columns(batch, tile_start, step, group_index, plan)
            offsets, mask = compute_table_offsets(tile_start, batch.sample_count, columns, plan)
            tl.store(class_indices + offsets, truth, mask)
            tl.store(class_indices + batch.sample_count * plan.class_count + offsets, predicted, mask)
            step += 1
        tile_start += tl.num_programs(0) * plan.tile_rows


@triton.jit
def store_samples(batch, outputs, scratch, flags, plan):
    """Write each sample's scores, true class, weight and group to a chunk's tables, starting at `first_row_index`."""
    header, score_table, truth_table, weights, first_row = outputs[0], outputs[1], outputs[2], outputs[3], outputs[5]
    add_flags(header, flags)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        sample_index = tile_start + tl.arange(0, plan.tile_rows)
        in_bounds = sample_index < batch.sample_count
        if plan.rule == ARGMAX:
            step, end_step = get_step_range(plan)
            while step < end_step:
                values, classes = load_scores(batch.preds, tile_start, batch.sample_count, in_bounds, step, plan)
                offsets, mask = compute_table_offsets(tile_start, batch.sample_count, classes, plan)
                tl.store(score_table + first_row * plan.class_count + offsets, to_number(values), mask)
                step += 1
        else:
            tl.store(
                score_table + first_row + sample_index, to_number(load_prediction(batch, tile_start, plan)), in_bounds
            )
        truth, _predicted, _rank, is_complete = classify_samples(batch, scratch, tile_start, plan)
        if is_complete:
            truth, sample_weight, group_index = validate_samples(batch, tile_start, truth, plan)
            if plan.grouped:
                tl.store(outputs[4] + first_row + sample_index, group_index, in_bounds)
            count_invalid_samples(header, truth)
            tl.store(truth_table + first_row + sample_index, truth, in_bounds)
            if plan.weighted:
                tl.store(weights + first_row + sample_index, sample_weight, in_bounds)
        tile_start += tl.num_programs(0) * plan.tile_rows


@triton.jit
def store_columns(batch, outputs, scratch, flags, plan):
    """Write a multilabel batch to a chunk's tables, starting at `first_row_index`."""
    header, score_table, truth_table, weights, first_row = outputs[0], outputs[1], outputs[2], outputs[3], outputs[5]
    add_flags(header, flags)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        group_index = load_group_indices(batch, tile_start, plan)
        if plan.grouped:
            sample_index = tile_start + tl.arange(0, plan.tile_rows)
            tl.store(
                outputs[4] + first_row + sample_index,
                group_index,
                (sample_index < batch.sample_count) & (tl.program_id(1) == 0),
            )
        step, end_step = get_step_range(plan)
        while step < end_step:
            truth, _predicted, sample_weight, columns = classify_columns(batch, tile_start, step, group_index, plan)
            count_invalid_samples(header, truth)
            offsets, mask = compute_table_offsets(tile_start, batch.sample_count, columns, plan)
            offsets += first_row * plan.class_count
            tl.store(
                score_table + offsets,
                to_number(load_tile(batch.preds, tile_start, batch.sample_count, step, plan)),
                mask,
            )
            tl.store(truth_table + offsets, truth, mask)
            if plan.weighted:
                tl.store(weights + offsets, sample_weight, mask)
            step += 1
        tile_start += tl.num_programs(0) * plan.tile_rows


@triton.jit
def initialize_rows(table, body_size, first_row, row_count, row_weights, weights, weight_stride):
    """Zero the counters of `row_count` new rows. Any `row_weights` are set to `weights`, or to 1 without them."""
    tile_start = tl.program_id(0).to(tl.int64) * COUNTERS_PER_STEP
    while tile_start < row_count * body_size:
        offsets = tile_start + tl.arange(0, COUNTERS_PER_STEP)
        tl.store(table + first_row * body_size + offsets, 0, offsets < row_count * body_size)
        if weights is not None:
            weight = tl.load(weights + offsets * weight_stride, offsets < row_count, 0)
            tl.store(row_weights + first_row + offsets, to_number(weight), offsets < row_count)
        elif row_weights is not None:
            tl.store(row_weights + first_row + offsets, 1, offsets < row_count)
        tile_start += tl.num_programs(0) * COUNTERS_PER_STEP


@triton.jit
def compute_table_offsets(tile_start, sample_count, columns, plan):
    """Return a tile's offsets in a table with one row per sample, and its bounds mask."""
    sample_index = (tile_start + tl.arange(0, plan.tile_rows))[:, None]
    return sample_index * plan.class_count + columns, (sample_index < sample_count) & (columns >= 0) & (
        columns < plan.class_count
    )
