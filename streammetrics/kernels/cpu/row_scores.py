"""Scores each row from its counts, like `portable.score_rows`. NumPy would take longer than the counting."""

import numpy as np

from streammetrics.kernels.native.intrinsics import compile_on_first_call
from streammetrics.kernels.spec import Array


@compile_on_first_call
def score_rows(tp: Array, fp: Array, fn: Array, factors: Array, is_binary: bool, unit: int) -> Array:
    """The counts have shape (rows, classes). `factors[i]` has formula i's numerator and denominator factors."""
    formula_count = len(factors)
    sum_count = 4 * formula_count + 1
    sums, fixed_point_sums = np.zeros(sum_count), np.zeros((len(tp), 2 * sum_count))
    for row in range(len(tp)):
        present_count = 0
        for class_index in range(tp.shape[1]):
            present_count += tp[row, class_index] + fp[row, class_index] + fn[row, class_index] > 0
        if not present_count:
            continue
        present_count, sums[-1] = 1 if is_binary else present_count, 1
        for formula_index in range(formula_count):
            numerator_factors, denominator_factors, score_sum, defined_count = (
                factors[formula_index, 0],
                factors[formula_index, 1],
                0.0,
                0,
            )
            for class_index in range(int(is_binary), tp.shape[1]):
                denominator = (
                    denominator_factors[0] * tp[row, class_index]
                    + denominator_factors[1] * fp[row, class_index]
                    + denominator_factors[2] * fn[row, class_index]
                )
                if denominator > 0:
                    score_sum += (
                        numerator_factors[0] * tp[row, class_index]
                        + numerator_factors[1] * fp[row, class_index]
                        + numerator_factors[2] * fn[row, class_index]
                    ) / denominator
                    defined_count += 1
            sums[formula_index], sums[formula_count + formula_index] = (
                score_sum / present_count,
                (present_count - defined_count) / present_count,
            )
            sums[2 * formula_count + formula_index], sums[3 * formula_count + formula_index] = (
                score_sum / max(defined_count, 1),
                defined_count > 0,
            )
        for sum_index in range(sum_count):
            fixed_point_sums[row, sum_index] = high_part = np.floor(sums[sum_index] * unit)
            fixed_point_sums[row, sum_count + sum_index] = np.floor((sums[sum_index] * unit - high_part) * unit)
    return fixed_point_sums
