"""The Triton kernels that count a pair of models: a's class indices are precomputed, and `batch` is b's.

`outputs` holds those class indices, a's totals, b's totals, the four outcome counts, and the joint table if
`plan.matrix`.
"""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels.cuda.classifying import (
    IGNORED,
    classify_columns,
    classify_samples,
    load_group_indices,
    validate_samples,
)
from streammetrics.kernels.cuda.counting import (
    HEADER_SIZE,
    add_flags,
    add_with_aggregation,
    count_by_column,
    count_invalid_samples,
    count_tile,
    flush_local_counters,
    make_local_counters,
)
from streammetrics.kernels.cuda.split_reduction import (
    get_step_range,
    reduce_partition_max,
    signal_arrival,
    store_partial,
)
from streammetrics.kernels.cuda.writing import compute_table_offsets

# The status of a multilabel row is the maximum status of its columns.
EXCLUDED, CORRECT, WRONG_WITH_ZERO_WEIGHT, WRONG = map(tl.constexpr, range(4))
MAX_WEIGHT_FIELD, STATUS_A_FIELD, STATUS_B_FIELD = map(tl.constexpr, range(3))  # fields of scratch memory


@triton.jit
def count_paired_samples(batch, outputs, scratch, flags, plan):
    class_indices_a, totals_a, totals_b, outcomes = outputs[0], outputs[1], outputs[2], outputs[3]
    add_flags(totals_a, flags)
    add_flags(totals_b, flags)
    if plan.matrix:
        add_flags(outputs[4], flags)
    local_counters_a, local_counters_b = make_local_counters(plan), make_local_counters(plan)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        truth, predicted_b, rank_b, is_complete = classify_samples(batch, scratch, tile_start, plan)
        if is_complete:
            sample_index = tile_start + tl.arange(0, plan.tile_rows)
            in_bounds = sample_index < batch.sample_count
            truth_a, predicted_a = (
                tl.load(class_indices_a + sample_index, in_bounds, IGNORED),
                tl.load(class_indices_a + batch.sample_count + sample_index, in_bounds, 0),
            )
            rank_a = (
                tl.load(class_indices_a + 2 * batch.sample_count + sample_index, in_bounds, 0)
                if len(plan.top_k) > 0
                else rank_b
            )
            truth, sample_weight, group_index = validate_samples(
                batch, tile_start, tl.where(truth_a < 0, truth_a, truth), plan
            )
            local_counters_a = count_tile(
                totals_a, local_counters_a, truth, predicted_a, rank_a, sample_weight, group_index, plan
            )
            local_counters_b = count_tile(
                totals_b, local_counters_b, truth, predicted_b, rank_b, sample_weight, group_index, plan
            )
            _count_outcomes(outcomes, predicted_a != truth, predicted_b != truth, truth >= 0)
            if plan.matrix:
                add_with_aggregation(
                    outputs[4],
                    (truth * plan.width + predicted_a) * plan.width + predicted_b + HEADER_SIZE,
                    sample_weight,
                )
        tile_start += tl.num_programs(0) * plan.tile_rows
    flush_local_counters(totals_a, local_counters_a, plan)
    flush_local_counters(totals_b, local_counters_b, plan)


@triton.jit
def count_paired_columns(batch, outputs, scratch, flags, plan):
    class_indices_a, totals_a, totals_b, outcomes, joint_totals = (
        outputs[0],
        outputs[1],
        outputs[2],
        outputs[3],
        outputs[4],
    )
    WIDTH: tl.constexpr = plan.width
    EXACT_MATCH_OFFSET: tl.constexpr = HEADER_SIZE + plan.table_size
    add_flags(totals_a, flags)
    add_flags(totals_b, flags)
    add_flags(joint_totals, flags)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        max_weight = tl.zeros((plan.tile_rows,), tl.float64 if plan.weighted else tl.int32)
        status_a, status_b = tl.zeros((plan.tile_rows,), tl.int32), tl.zeros((plan.tile_rows,), tl.int32)
        step, end_step = get_step_range(plan)
        while step < end_step:
            truth, predicted_b, sample_weight, columns = classify_columns(
                batch, tile_start, step, load_group_indices(batch, tile_start, plan), plan
            )
            offsets, mask = compute_table_offsets(tile_start, batch.sample_count, columns, plan)
            truth_a = tl.load(class_indices_a + offsets, mask, IGNORED)
            predicted_a = tl.load(class_indices_a + batch.sample_count * plan.class_count + offsets, mask, 0)
            truth, sample_weight = tl.where(truth_a < 0, truth_a, truth), tl.where(truth_a < 0, 0, sample_weight)
            count_invalid_samples(totals_a, truth)
            count_invalid_samples(totals_b, truth)
            count_by_column(totals_a + HEADER_SIZE, columns, truth * WIDTH + predicted_a, sample_weight, 2 * WIDTH)
            count_by_column(totals_b + HEADER_SIZE, columns, truth * WIDTH + predicted_b, sample_weight, 2 * WIDTH)
            count_by_column(
                joint_totals + HEADER_SIZE,
                columns,
                (truth * WIDTH + predicted_a) * WIDTH + predicted_b,
                sample_weight,
                2 * WIDTH * WIDTH,
            )
            max_weight = tl.maximum(max_weight, tl.max(sample_weight, 1))
            status_a = tl.maximum(status_a, _compute_row_status(truth, predicted_a, sample_weight))
            status_b = tl.maximum(status_b, _compute_row_status(truth, predicted_b, sample_weight))
            step += 1
        is_complete = tl.num_programs(1) == 1
        if plan.can_split and tl.num_programs(1) > 1:
            store_partial(scratch, MAX_WEIGHT_FIELD, max_weight, plan)
            store_partial(scratch, STATUS_A_FIELD, status_a, plan)
            store_partial(scratch, STATUS_B_FIELD, status_b, plan)
            is_complete = signal_arrival(scratch)
            if is_complete:
                max_weight = reduce_partition_max(scratch, MAX_WEIGHT_FIELD, plan).to(max_weight.dtype)
                status_a = reduce_partition_max(scratch, STATUS_A_FIELD, plan).to(tl.int32)
                status_b = reduce_partition_max(scratch, STATUS_B_FIELD, plan).to(tl.int32)
        if is_complete:
            add_with_aggregation(totals_a, tl.where(status_a == WRONG, 0, 1) + EXACT_MATCH_OFFSET, max_weight)
            add_with_aggregation(totals_b, tl.where(status_b == WRONG, 0, 1) + EXACT_MATCH_OFFSET, max_weight)
            _count_outcomes(outcomes, status_a != CORRECT, status_b != CORRECT, status_a != EXCLUDED)
        tile_start += tl.num_programs(0) * plan.tile_rows


@triton.jit
def _compute_row_status(truth, predicted, sample_weight):
    status = tl.where(truth == predicted, CORRECT, tl.where(sample_weight > 0, WRONG, WRONG_WITH_ZERO_WEIGHT))
    return tl.max(tl.where(truth >= 0, status, EXCLUDED), 1)


@triton.jit
def _count_outcomes(outcomes, is_wrong_a, is_wrong_b, is_counted):
    add_with_aggregation(
        outcomes, is_wrong_a.to(tl.int32) * 2 + is_wrong_b.to(tl.int32) + HEADER_SIZE, is_counted.to(tl.int32)
    )
