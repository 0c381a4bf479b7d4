"""The Triton kernels that count. They mirror `portable`, the reference implementation.

`outputs[0]` is the totals. For per-row counts, four more outputs follow: a table with one body of counters per row,
the batch's first row in that table, the body size, and the number of samples per row.
"""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spec
from streammetrics.kernels.cuda.classifying import (
    IGNORED,
    INVALID_TARGET,
    classify_columns,
    classify_samples,
    load_group_indices,
    validate_samples,
)
from streammetrics.kernels.cuda.row_scores import add_row_scores, count_outcomes_by_row, flush_row_sums, make_row_sums
from streammetrics.kernels.cuda.split_reduction import (
    get_step_range,
    reduce_partition_max,
    reduce_partition_sum,
    signal_arrival,
    store_partial,
)

HEADER_SIZE, INVALID_COUNTER_COUNT = tl.constexpr(spec.HEADER_SIZE), tl.constexpr(spec.INVALID_COUNTER_COUNT)
MAX_INT64 = tl.constexpr(2**63 - 1)
MAX_WEIGHT_FIELD, HAS_ERROR_FIELD, TP_FIELD, FP_FIELD, FN_FIELD = map(
    tl.constexpr, range(5)
)  # fields of scratch memory


@triton.jit
def count_samples(batch, outputs, scratch, flags, plan):
    """Count binary or multiclass samples."""
    totals = outputs[0]
    add_flags(totals, flags)
    local_counters = make_local_counters(plan)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        truth, predicted, rank, is_complete = classify_samples(batch, scratch, tile_start, plan)
        if is_complete:
            truth, increment, group_index = validate_samples(batch, tile_start, truth, plan)
            local_counters = count_tile(totals, local_counters, truth, predicted, rank, increment, group_index, plan)
            if len(outputs) > 1:
                bodies, row_offset = _get_row_bodies(outputs, tile_start, plan)
                _add_samples(
                    bodies, local_counters, row_offset, truth, predicted, rank, increment, plan, plan.row_matrix, False
                )
        tile_start += tl.num_programs(0) * plan.tile_rows
    flush_local_counters(totals, local_counters, plan)


@triton.jit
def make_local_counters(plan):
    """Return zeroed program-local counters."""
    return tl.zeros(
        (plan.local_counter_count if plan.local_counter_count else 1,), tl.float64 if plan.weighted else tl.int32
    )


@triton.jit
def flush_local_counters(totals, local_counters, plan):
    if plan.local_counter_count:
        counter_index = tl.arange(0, plan.local_counter_count)
        if not plan.is_fully_local:
            group_index, class_index = counter_index // plan.width, counter_index % plan.width
            counter_index = (
                HEADER_SIZE + group_index * plan.body_size + class_index * (plan.width + 1 if plan.matrix else 1)
            )
        add_atomically(totals, counter_index, local_counters)


@triton.jit
def count_tile(totals, local_counters, truth, predicted, rank, increment, group_index, plan):
    WIDTH: tl.constexpr = plan.width
    # An invalid sample adds 1 to the header.
    increment = tl.where(truth >= 0, increment, tl.where(truth == IGNORED, 0, 1))
    if plan.local_counter_count > 0 and not plan.is_fully_local:
        is_correct = (truth >= 0) & (truth == predicted)
        local_counters = add_to_local_counters(
            local_counters, group_index * WIDTH + truth, tl.where(is_correct, increment, 0)
        )
        increment = tl.where(is_correct, 0, increment)
    body_offset = HEADER_SIZE + group_index * plan.body_size
    return _add_samples(
        totals, local_counters, body_offset, truth, predicted, rank, increment, plan, plan.matrix, plan.is_fully_local
    )


@triton.jit
def _add_samples(
    totals,
    local_counters,
    body_offset,
    truth,
    predicted,
    rank,
    increment,
    plan,
    HAS_MATRIX: tl.constexpr,
    IS_LOCAL: tl.constexpr,
):
    WIDTH: tl.constexpr = plan.width
    TABLE_SIZE: tl.constexpr = plan.table_size if HAS_MATRIX else 3 * WIDTH
    is_wrong = (truth >= 0) & (truth != predicted)
    error_increment = tl.where(is_wrong, increment, 0)
    counter_index = truth * WIDTH + predicted if HAS_MATRIX else truth + tl.where(is_wrong, WIDTH, 0)
    local_counters = _add_increments(
        totals,
        local_counters,
        tl.where(truth >= 0, body_offset + counter_index, INVALID_TARGET - truth),
        increment,
        IS_LOCAL,
    )
    if not HAS_MATRIX:
        local_counters = _add_increments(
            totals, local_counters, body_offset + 2 * WIDTH + predicted, error_increment, IS_LOCAL
        )
    for top_k_index in tl.static_range(len(plan.top_k)):
        # A NaN has no ranking.
        top_k_increment = tl.where(
            (rank < plan.top_k[top_k_index]) & (predicted < plan.class_count), error_increment, 0
        )
        top_k_offset = body_offset + TABLE_SIZE + 2 * top_k_index * WIDTH
        local_counters = _add_increments(totals, local_counters, top_k_offset + truth, top_k_increment, IS_LOCAL)
        local_counters = _add_increments(
            totals, local_counters, top_k_offset + WIDTH + predicted, top_k_increment, IS_LOCAL
        )
    return local_counters


@triton.jit
def count_columns(batch, outputs, scratch, flags, plan):
    """Count a multilabel batch: the confusion matrix of each column, and the exact-match rows."""
    totals = outputs[0]
    add_flags(totals, flags)
    COUNTER_DTYPE: tl.constexpr = tl.float64 if plan.weighted else tl.int32
    # Holds each column's confusion matrix, if one step covers all columns.
    local_counters = tl.zeros((plan.tile_columns, 4), COUNTER_DTYPE)
    SCORES_ROWS: tl.constexpr = len(plan.row_factors) > 0
    if SCORES_ROWS:
        row_sums = make_row_sums(plan)
    first_step, end_step = get_step_range(plan)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        group_index = load_group_indices(batch, tile_start, plan)
        body_offset = HEADER_SIZE + group_index * plan.body_size
        max_weight, has_error = tl.zeros((plan.tile_rows,), COUNTER_DTYPE), tl.zeros((plan.tile_rows,), tl.int32)
        tp, fp, fn, step = max_weight, max_weight, max_weight, first_step
        while step < end_step:
            truth, predicted, increment, columns = classify_columns(batch, tile_start, step, group_index, plan)
            count_invalid_samples(totals, truth)
            max_weight = tl.maximum(max_weight, tl.max(increment, 1))
            has_error |= tl.max(((increment > 0) & (truth != predicted)).to(tl.int32), 1)
            if SCORES_ROWS:
                tile_tp, tile_fp, tile_fn = count_outcomes_by_row(truth, predicted, increment)
                tp, fp, fn = tp + tile_tp, fp + tile_fp, fn + tile_fn
            counter_index = truth * plan.width + predicted
            if plan.local_counter_count:
                local_counters += _compute_column_tables(counter_index, increment)
            elif plan.width == 2 and plan.tile_rows > 1 and not plan.grouped:
                _flush_column_tables(totals, step, _compute_column_tables(counter_index, increment))
            else:  # adjacent threads have different columns, so atomics rarely contend
                add_atomically(
                    totals, body_offset[:, None] + columns.to(tl.int64) * 2 * plan.width + counter_index, increment
                )
            if len(outputs) > 1:
                _count_columns_by_row(outputs, tile_start, columns, counter_index, increment, plan)
            step += 1
        if plan.can_split:  # noqa: SIM102, since this condition is a compile-time constant
            if tl.num_programs(1) > 1:
                max_weight, has_error, tp, fp, fn = _reduce_partitions(scratch, max_weight, has_error, tp, fp, fn, plan)
        if SCORES_ROWS:
            row_sums = add_row_scores(row_sums, tp, fp, fn, max_weight, plan)
        add_with_aggregation(totals, body_offset + plan.table_size + 1 - has_error, max_weight)
        if len(outputs) > 1:
            bodies, row_offset = _get_row_bodies(outputs, tile_start, plan)
            add_with_aggregation(bodies, row_offset + plan.table_size + 1 - has_error, max_weight)
        tile_start += tl.num_programs(0) * plan.tile_rows
    if plan.local_counter_count:
        _flush_column_tables(totals, 0, local_counters)
    if SCORES_ROWS:
        flush_row_sums(totals + HEADER_SIZE + plan.table_size + 2, row_sums)


@triton.jit
def _get_row_bodies(outputs, tile_start, plan):
    """Return a pointer to the body of the tile's first row, and the offset from it of each sample's body."""
    table, first_row, body_size, row_length = outputs[1], outputs[2], outputs[3], outputs[4]
    relative_rows = (tile_start % row_length + tl.arange(0, plan.tile_rows)) // row_length
    return table + (first_row + tile_start // row_length) * body_size, (relative_rows * body_size).to(tl.int32)


@triton.jit
def _count_columns_by_row(outputs, tile_start, columns, counter_index, increment, plan):
    bodies, row_offset = _get_row_bodies(outputs, tile_start, plan)
    if tl.max(row_offset) == 0:  # the whole tile is in one row, as in most of an image
        count_by_column(bodies, columns, counter_index, increment, 2 * plan.width)
    else:
        add_atomically(bodies, row_offset[:, None] + columns * 2 * plan.width + counter_index, increment)


@triton.jit
def count_by_column(body, columns, counter_index, increment, COUNTERS_PER_COLUMN: tl.constexpr):
    """Add a tile to `body`, which has `COUNTERS_PER_COLUMN` counters per column."""
    column_offset = columns.to(tl.int64) * COUNTERS_PER_COLUMN
    if counter_index.shape[0] > COUNTERS_PER_COLUMN:  # many rows contend for each counter, so reduce first
        for outcome in tl.static_range(COUNTERS_PER_COLUMN):
            add_atomically(
                body, column_offset + outcome, tl.sum(tl.where(counter_index == outcome, increment, 0), 0)[None, :]
            )
    else:
        add_atomically(body, column_offset + counter_index, increment)


@triton.jit
def _compute_column_tables(counter_index, increment):
    """Return the four confusion-matrix counts of each column, summed over the tile's rows."""
    tables = tl.zeros((counter_index.shape[1], 4), increment.dtype)
    for outcome in tl.static_range(4):
        total = tl.sum(tl.where(counter_index == outcome, increment, 0), 0)
        tables = tl.where(tl.arange(0, 4)[None, :] == outcome, total[:, None], tables)
    return tables


@triton.jit
def _flush_column_tables(totals, step, tables):
    columns = step * tables.shape[0] + tl.arange(0, tables.shape[0])
    add_atomically(totals, HEADER_SIZE + 4 * columns[:, None] + tl.arange(0, 4)[None, :], tables)


@triton.jit
def _reduce_partitions(scratch, max_weight, has_error, tp, fp, fn, plan):
    """Reduce the row statistics across partitions. `max_weight` is 0 in all programs but the last to arrive."""
    store_partial(scratch, MAX_WEIGHT_FIELD, max_weight, plan)
    store_partial(scratch, HAS_ERROR_FIELD, has_error, plan)
    if len(plan.row_factors) > 0:
        store_partial(scratch, TP_FIELD, tp, plan)
        store_partial(scratch, FP_FIELD, fp, plan)
        store_partial(scratch, FN_FIELD, fn, plan)
    if signal_arrival(scratch):
        max_weight = reduce_partition_max(scratch, MAX_WEIGHT_FIELD, plan).to(max_weight.dtype)
        has_error = reduce_partition_max(scratch, HAS_ERROR_FIELD, plan).to(tl.int32)
        if len(plan.row_factors) > 0:
            tp, fp = (
                reduce_partition_sum(scratch, TP_FIELD, plan).to(tp.dtype),
                reduce_partition_sum(scratch, FP_FIELD, plan).to(tp.dtype),
            )
            fn = reduce_partition_sum(scratch, FN_FIELD, plan).to(tp.dtype)
    else:
        max_weight = tl.zeros_like(max_weight)
    return max_weight, has_error, tp, fp, fn


@triton.jit
def _add_increments(totals, local_counters, counter_index, increment, IS_LOCAL: tl.constexpr):
    if IS_LOCAL:
        local_counters = add_to_local_counters(local_counters, counter_index, increment)
    else:
        add_with_aggregation(totals, counter_index, increment)
    return local_counters


@triton.jit
def add_to_local_counters(local_counters, counter_index, increment):
    """Return `local_counters` plus the increments. Without weights, each `increment` is 0 or 1."""
    if local_counters.dtype == tl.int32:
        local_counters += tl.histogram(
            tl.where(increment != 0, counter_index, 0), local_counters.shape[0], mask=increment != 0
        )
    else:
        local_counters += tl.sum(
            tl.where(counter_index[:, None] == tl.arange(0, local_counters.shape[0])[None, :], increment[:, None], 0), 0
        )
    return local_counters


@triton.jit
def add_atomically(totals, counter_index, increment):
    """Atomically add `increment` to `totals`. Where `increment` is 0, `counter_index` may be out of bounds."""
    tl.atomic_add(totals + counter_index, increment.to(totals.dtype.element_ty), increment != 0, sem="relaxed")


@triton.jit
def add_with_aggregation(totals, counter_index, increment):
    """Add like `add_atomically`, but first sum the increments of the first four distinct counter indices.

    Atomics on one address are serialized, and a dominant counter is likely to be among those four.
    """
    if counter_index.shape[0] >= 32:
        # In the high 32 bits, so that the minimum selects the first sample.
        sample_key = tl.arange(0, counter_index.shape[0]).to(tl.int64) << 32
        for _ in tl.static_range(4):
            first_index = tl.min(tl.where(increment != 0, sample_key | counter_index, MAX_INT64)).to(tl.int32)
            add_atomically(totals, first_index, tl.sum(tl.where(counter_index == first_index, increment, 0)))
            increment = tl.where(counter_index == first_index, 0, increment)
    add_atomically(totals, counter_index, increment)


@triton.jit
def count_invalid_samples(totals, truth):
    if tl.min(truth) <= INVALID_TARGET:
        for error_type in tl.static_range(INVALID_COUNTER_COUNT):
            add_atomically(totals, error_type, tl.sum((truth == INVALID_TARGET - error_type).to(tl.int32)))


@triton.jit
def add_flags(totals, flags):
    """Add 1 to each header counter whose bit is set in `flags`, once per launch."""
    if (flags != 0) & (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        counter_index = tl.arange(0, HEADER_SIZE)
        add_atomically(totals, counter_index, (flags >> counter_index) & 1)
