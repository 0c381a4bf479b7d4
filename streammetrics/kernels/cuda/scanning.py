"""Triton functions that scan the classes of a tile for each row's argmax."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spec
from streammetrics.kernels.cuda.loading import compute_offsets, load_scores, to_float, to_sort_key
from streammetrics.kernels.cuda.split_reduction import load_partials

NO_ANSWER = tl.constexpr(spec.NO_ANSWER)
INFINITY, MIN_INT64, MAX_INT64 = tl.constexpr(float("inf")), tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)


@triton.jit
def scan_scores(operand, sample_count, tile_start, truth, step, end_step, plan, NEEDS_RANK: tl.constexpr):
    """Return each row's argmax or NO_ANSWER over [step, end_step), and with `NEEDS_RANK` the true class's rank."""
    row_mask = truth >= 0  # rows of ignored samples are not loaded
    max_score, argmax = _initialize_argmax(operand, (plan.tile_rows, plan.tile_columns))
    rank = tl.zeros(max_score.shape, tl.int32)
    if NEEDS_RANK:
        row_pointers = operand.pointer + compute_offsets(operand, tile_start + tl.arange(0, plan.tile_rows))
        true_score = to_sort_key(tl.load(row_pointers + truth.to(tl.int64) * operand.class_stride, row_mask, 0))[
            :, None
        ]
    while step < end_step:
        values, classes = load_scores(operand, tile_start, sample_count, row_mask, step, plan)
        score, mask = to_sort_key(values), (classes >= 0) & (classes < plan.class_count)
        if plan.bounded:  # Bounded specs count no missing answers, so an out-of-range score is treated as NaN.
            out_of_range = _is_out_of_range(to_float(values), plan)
            score, classes = _mark_invalid_scores(score, out_of_range), tl.where(out_of_range, NO_ANSWER, classes)
        max_score, argmax = _update_argmax(max_score, argmax, score, classes, mask)
        if NEEDS_RANK:
            rank += (mask & ((score > true_score) | ((score == true_score) & (classes < truth[:, None])))).to(tl.int32)
        step += 1
    return _reduce_argmax(max_score, argmax, plan), tl.sum(rank, 1)


@triton.jit
def scan_distributions(operand, sample_count, tile_start, in_bounds, step, end_step, plan):
    """Return each one-hot row's argmax and sum over [step, end_step), and whether any value is not `ignore_index`."""
    max_score, argmax = _initialize_argmax(operand, (plan.tile_rows, plan.tile_columns))
    target_sum, has_target = to_float(tl.zeros_like(max_score)), tl.zeros(max_score.shape, tl.int32)
    while step < end_step:
        values, classes = load_scores(operand, tile_start, sample_count, in_bounds, step, plan)
        probability, mask = to_float(values), (classes >= 0) & (classes < plan.class_count)
        max_score, argmax = _update_argmax(max_score, argmax, to_sort_key(values), classes, mask)
        # A negative probability invalidates the sum.
        target_sum += tl.where(mask, tl.where(probability >= 0, probability, INFINITY), 0)
        has_target |= (mask & (probability != operand.constants.ignore_index * 1.0)).to(tl.int32)
        step += 1
    return _reduce_argmax(max_score, argmax, plan), tl.sum(target_sum, 1).to(tl.float64), tl.max(has_target, 1)


@triton.jit
def reduce_partition_argmax(operand, scratch, field, tile_start, row_mask, plan):
    """Return the argmax across partitions. The scores are reloaded, since float64 scratch may not represent them."""
    row_pointers = operand.pointer + compute_offsets(operand, tile_start + tl.arange(0, plan.tile_rows))
    max_score, argmax = _initialize_argmax(operand, (plan.tile_rows, plan.partitions_per_load))
    first_partition = 0
    while first_partition < tl.num_programs(1):
        # Padded with class 0, which is harmless to compare again.
        classes = load_partials(scratch, field, first_partition, plan).to(tl.int64)
        score = to_sort_key(
            tl.load(row_pointers[:, None] + classes * operand.class_stride, row_mask[:, None] & (classes >= 0), 0)
        )
        score = _mark_invalid_scores(score, classes == NO_ANSWER)
        max_score, argmax = _update_argmax(max_score, argmax, score, classes.to(tl.int32), row_mask[:, None])
        first_partition += plan.partitions_per_load
    return _reduce_argmax(max_score, argmax, plan)


@triton.jit
def _is_out_of_range(score, plan):
    return (score < tl.full((), plan.min_score, score.dtype)) | (score > tl.full((), plan.max_score, score.dtype))


@triton.jit
def _mark_invalid_scores(score, is_invalid):
    """Return `score` with NaN, or the maximum integer, where `is_invalid`."""
    return tl.where(is_invalid, float("nan") if score.dtype.is_floating() else MAX_INT64, score)


@triton.jit
def _initialize_argmax(operand, shape):
    """Return each lane's initial maximum and argmax. If no score is greater, class 0 is the correct argmax."""
    score = to_sort_key(tl.zeros(shape, operand.pointer.dtype.element_ty))
    min_score = tl.full(score.shape, -INFINITY if score.dtype.is_floating() else MIN_INT64, score.dtype)
    return min_score, tl.zeros(score.shape, tl.int32)


@triton.jit
def _update_argmax(max_score, argmax, score, classes, mask):
    """Each lane visits classes in ascending order, so ties keep the lowest index. NaN propagates."""
    is_greater = mask & ((score > max_score) | (score != score))
    return tl.where(is_greater, score, max_score), tl.where(is_greater, classes, argmax)


@triton.jit
def _reduce_argmax(max_score, argmax, plan):
    """Return the lowest class index with the row's maximum score, or NO_ANSWER if the row has a NaN."""
    if max_score.dtype.is_floating():
        argmax = tl.where(max_score != max_score, NO_ANSWER, argmax)
        max_score = tl.where(max_score != max_score, INFINITY, max_score)
    return tl.min(tl.where(max_score == tl.max(max_score, 1)[:, None], argmax, plan.class_count), 1)
