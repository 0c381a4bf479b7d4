"""Triton functions that compute the per-sample scores of a multilabel batch while it is counted."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spec

ROW_SCORE_UNIT = tl.constexpr(spec.ROW_SCORE_UNIT)


@triton.jit
def count_outcomes_by_row(truth, predicted, sample_weight):
    """Return each row's tp, fp and fn within one tile."""
    tp = tl.sum(tl.where((truth == 1) & (predicted == 1), sample_weight, 0), 1)
    fp = tl.sum(tl.where((truth == 0) & (predicted == 1), sample_weight, 0), 1)
    return tp, fp, tl.sum(tl.where((truth == 1) & (predicted != 1), sample_weight, 0), 1)


@triton.jit
def make_row_sums(plan):
    """Return zeroed sums per row and formula: coarse score, fine score, defined weight and total weight."""
    zeros = tl.zeros((plan.tile_rows, len(plan.row_factors) // 6), tl.float64 if plan.weighted else tl.int64)
    return zeros, zeros, zeros, zeros


@triton.jit
def _combine_outcomes(tp, fp, fn, FACTOR_OFFSET: tl.constexpr, plan):
    """Return each formula's numerator or denominator, whose three factors start at `FACTOR_OFFSET` of its six."""
    formula_indices = tl.arange(0, len(plan.row_factors) // 6)[None, :]
    combinations = tl.zeros((plan.tile_rows, len(plan.row_factors) // 6), tl.float64)
    for formula_index in tl.static_range(len(plan.row_factors) // 6):
        combination = (
            plan.row_factors[6 * formula_index + FACTOR_OFFSET] * tp
            + plan.row_factors[6 * formula_index + FACTOR_OFFSET + 1] * fp
        )
        combination += plan.row_factors[6 * formula_index + FACTOR_OFFSET + 2] * fn
        combinations = tl.where(formula_indices == formula_index, combination.to(tl.float64)[:, None], combinations)
    return combinations


@triton.jit
def add_row_scores(sums, tp, fp, fn, row_weight, plan):
    coarse_sum, fine_sum, defined_weight, total_weight = sums
    numerator, denominator = _combine_outcomes(tp, fp, fn, 0, plan), _combine_outcomes(tp, fp, fn, 3, plan)
    scaled_score, weight = (
        numerator / tl.where(denominator > 0, denominator, 1) * ROW_SCORE_UNIT,
        row_weight.to(coarse_sum.dtype)[:, None],
    )
    coarse_sum += tl.floor(scaled_score).to(coarse_sum.dtype) * weight
    fine_sum += tl.floor((scaled_score - tl.floor(scaled_score)) * ROW_SCORE_UNIT).to(coarse_sum.dtype) * weight
    return coarse_sum, fine_sum, defined_weight + tl.where(denominator > 0, weight, 0), total_weight + weight


@triton.jit
def flush_row_sums(extra_counters, sums):
    """Add `sums` to the counters that `results.per_sample` lists."""
    coarse_sum, fine_sum, defined_weight, total_weight = sums
    FORMULA_COUNT: tl.constexpr = coarse_sum.shape[1]
    counters, undefined_weight = (
        extra_counters + tl.arange(0, FORMULA_COUNT),
        tl.sum(total_weight - defined_weight, 0) * ROW_SCORE_UNIT,
    )
    for variant in tl.static_range(2):  # A row has one class to score, so both ways to treat an undefined score agree.
        tl.atomic_add(counters + 2 * variant * FORMULA_COUNT, tl.sum(coarse_sum, 0), sem="relaxed")
        tl.atomic_add(counters + (4 + 2 * variant) * FORMULA_COUNT + 1, tl.sum(fine_sum, 0), sem="relaxed")
    tl.atomic_add(counters + FORMULA_COUNT, undefined_weight, sem="relaxed")
    tl.atomic_add(counters + 3 * FORMULA_COUNT, tl.sum(defined_weight, 0) * ROW_SCORE_UNIT, sem="relaxed")
    tl.atomic_add(extra_counters + 4 * FORMULA_COUNT, tl.max(tl.sum(total_weight, 0)) * ROW_SCORE_UNIT, sem="relaxed")
