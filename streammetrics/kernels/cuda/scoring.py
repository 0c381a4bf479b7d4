"""The Triton kernel that ends a step: it scores one batch's counts, adds them to several totals, and clears them."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

from typing import NamedTuple

import triton
import triton.language as tl

from streammetrics.kernels import spec
from streammetrics.kernels.cuda.counting import HEADER_SIZE, INVALID_COUNTER_COUNT, add_atomically

INVALID_PREDS_INDEX = tl.constexpr(spec.INVALID_TARGET - spec.INVALID_PREDS)
PER_CLASS, MICRO, MACRO, WEIGHTED, INVALID_COUNT = (tl.constexpr(int(average)) for average in spec.Averaging)
COUNTERS_PER_STEP = tl.constexpr(1024)
FACTOR_COUNT = tl.constexpr(9)  # per score: 4 for the numerator, 4 for the denominator, 1 undefined value


class StepPlan(NamedTuple):
    """The constants of the kernel."""

    counter_count: int
    class_count: int  # that are scored: the columns, or 1 for a binary task
    block_size: int  # classes at a time
    has_columns: bool  # or is binary
    matrix: bool
    table_size: int
    has_top_k: bool
    averages: tuple[int, ...]
    offsets: tuple[int, ...]  # of each score among the values


@triton.jit
def finish_step(values, batch_counts, totals, factors, coverage, plan):
    """`batch_counts` has one counter vector per score type: either one, or logits and probabilities.

    `totals` has that many vectors per metric, or is None. If there are scores to write, the grid must be one program.
    """
    SCORE_TYPE_COUNT: tl.constexpr = len(batch_counts)
    for score_index in tl.static_range(len(plan.averages)):
        if plan.averages[score_index] == INVALID_COUNT:
            tl.store(
                values + plan.offsets[score_index],
                _sum_invalid_counts(batch_counts, factors + score_index * FACTOR_COUNT, plan),
            )
        else:
            counts = batch_counts[0]
            if SCORE_TYPE_COUNT > 1:  # The scores are logits if any so far was outside the probability range.
                out_of_range_count = tl.load(batch_counts[1] + INVALID_PREDS_INDEX) - tl.load(
                    batch_counts[0] + INVALID_PREDS_INDEX
                )
                if totals is not None:
                    out_of_range_count += tl.load(totals[2 * score_index + 1] + INVALID_PREDS_INDEX)
                    out_of_range_count -= tl.load(totals[2 * score_index] + INVALID_PREDS_INDEX)
                counts = tl.where(out_of_range_count > 0, batch_counts[0], batch_counts[1])
            score_factors, score_coverage = (
                factors + score_index * FACTOR_COUNT,
                coverage + score_index * plan.class_count,
            )
            _write_score(
                values + plan.offsets[score_index],
                counts + HEADER_SIZE,
                score_factors,
                score_coverage,
                plan,
                plan.averages[score_index],
            )
    tl.debug_barrier()
    start = tl.program_id(0) * COUNTERS_PER_STEP
    while start < plan.counter_count:
        counter_indices = start + tl.arange(0, COUNTERS_PER_STEP)
        for score_type in tl.static_range(SCORE_TYPE_COUNT):
            increments = tl.load(batch_counts[score_type] + counter_indices, counter_indices < plan.counter_count, 0)
            if totals is not None:
                for metric_index in tl.static_range(len(totals) // SCORE_TYPE_COUNT):
                    add_atomically(totals[metric_index * SCORE_TYPE_COUNT + score_type], counter_indices, increments)
            tl.store(batch_counts[score_type] + counter_indices, 0, increments != 0)
        start += tl.num_programs(0) * COUNTERS_PER_STEP


@triton.jit
def _sum_invalid_counts(batch_counts, factors, plan):
    """Return the invalid count, plus `out_of_range_count` if `factors[0] * out_of_range_count <= in_range_count`."""
    invalid_count = tl.sum(tl.load(batch_counts[0] + tl.arange(0, INVALID_COUNTER_COUNT)))
    if len(batch_counts) > 1:
        out_of_range_count, in_range_count = tl.load(batch_counts[1] + INVALID_PREDS_INDEX), tl.zeros((), tl.int64)
        start = 0
        while start < plan.class_count:
            tp, fp, fn, tn = _load_counts(batch_counts[1] + HEADER_SIZE, start + tl.arange(0, plan.block_size), plan)
            in_range_count += tl.sum(tp + fp + fn + tn)
            start += plan.block_size
        invalid_count += tl.where(tl.load(factors) * out_of_range_count <= in_range_count, out_of_range_count, 0)
    return invalid_count.to(tl.float32)


@triton.jit
def _load_counts(body, classes, plan):
    """Return tp, fp and fn of `classes`, and tn if `plan.has_columns`. It mirrors `compat.tables`."""
    in_bounds, tn = classes < plan.class_count, tl.zeros(classes.shape, tl.int64)
    if plan.has_columns:
        tn, fp = tl.load(body + 4 * classes, in_bounds, 0), tl.load(body + 4 * classes + 1, in_bounds, 0)
        fn, tp = tl.load(body + 4 * classes + 2, in_bounds, 0), tl.load(body + 4 * classes + 3, in_bounds, 0)
    elif plan.matrix:  # One block covers all classes.
        matrix = tl.load(
            body + classes[:, None] * plan.class_count + classes[None, :], in_bounds[:, None] & in_bounds[None, :], 0
        )
        tp = tl.load(body + classes * (plan.class_count + 1), in_bounds, 0)
        fp, fn = tl.sum(matrix, 0) - tp, tl.sum(matrix, 1) - tp
    else:
        tp, fn = tl.load(body + classes, in_bounds, 0), tl.load(body + plan.class_count + classes, in_bounds, 0)
        fp = tl.load(body + 2 * plan.class_count + classes, in_bounds, 0)
    if plan.has_top_k:
        top_k_by_truth = tl.load(body + plan.table_size + classes, in_bounds, 0)
        top_k_by_prediction = tl.load(body + plan.table_size + plan.class_count + classes, in_bounds, 0)
        tp, fp, fn = tp + top_k_by_truth, fp - top_k_by_prediction, fn - top_k_by_truth
    return tp, fp, fn, tn


@triton.jit
def _combine_counts(factors, tp, fp, fn, tn):
    return tl.load(factors) * tp + tl.load(factors + 1) * fp + tl.load(factors + 2) * fn + tl.load(factors + 3) * tn


@triton.jit
def _compute_quotient(numerator, denominator, undefined_value):
    return tl.where(denominator == 0, undefined_value, numerator / tl.where(denominator == 0, 1, denominator))


@triton.jit
def _write_score(values, body, factors, coverage, plan, AVERAGE: tl.constexpr):
    """Compute one score and store it in `values`. It mirrors the averaging in `compat.counted`."""
    sample_count, undefined_value = tl.zeros((), tl.int64), tl.load(factors + FACTOR_COUNT - 1)
    start = 0
    while start < (0 if plan.has_columns else plan.class_count):
        tp, fp, fn, tn = _load_counts(body, start + tl.arange(0, plan.block_size), plan)
        sample_count += tl.sum(tp + fn)
        start += plan.block_size
    numerator_sum, denominator_sum = tl.zeros((plan.block_size,), tl.float64), tl.zeros((plan.block_size,), tl.float64)
    start = 0
    while start < plan.class_count:
        classes = start + tl.arange(0, plan.block_size)
        tp, fp, fn, tn = _load_counts(body, classes, plan)
        if not plan.has_columns:
            tn = sample_count - tp - fp - fn
        numerator, denominator = _combine_counts(factors, tp, fp, fn, tn), _combine_counts(factors + 4, tp, fp, fn, tn)
        quotient = _compute_quotient(numerator, denominator, undefined_value)
        presence_bits = (tp > 0).to(tl.int32) | (fp > 0).to(tl.int32) << 1 | (fn > 0).to(tl.int32) << 2 | 8
        is_covered = (presence_bits & tl.load(coverage + classes, classes < plan.class_count, 0)) != 0
        if AVERAGE == PER_CLASS:
            tl.store(values + classes, quotient.to(tl.float32), classes < plan.class_count)
        elif AVERAGE == MICRO:
            numerator_sum += tl.where(is_covered, numerator, 0)
            denominator_sum += tl.where(is_covered, denominator, 0)
        else:
            weight = (tp + fn if AVERAGE == WEIGHTED else is_covered).to(tl.float64)
            numerator_sum += tl.where(quotient == quotient, quotient * weight, 0)
            denominator_sum += tl.where(quotient == quotient, weight, 0)
        start += plan.block_size
    if AVERAGE != PER_CLASS:
        tl.store(
            values,
            _compute_quotient(
                tl.sum(numerator_sum), tl.sum(denominator_sum), undefined_value if AVERAGE == MICRO else 0.0
            ).to(tl.float32),
        )
