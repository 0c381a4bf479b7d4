"""`average="samples"`: the layout of the sums of row scores, and their mean."""

import math
from typing import Any

from streammetrics.kernels.spec import ROW_SCORE_UNIT, Array
from streammetrics.results import formulas
from streammetrics.results.formulas import Formula, Ratio

FORMULAS = (formulas.compute_precision, formulas.compute_recall, formulas.compute_f1, formulas.compute_jaccard)
# For each formula, a row adds: its score with zero_division=0, the fraction of its classes that are undefined, its
# score with zero_division=NaN, and whether that score is defined. The last sum is the row count.
SUM_COUNT = 4 * len(FORMULAS) + 1
# Each sum is two fixed-point integers, in units of 2^-26 and 2^-52, so it is independent of row order.
FIXED_POINT_SCALE = ROW_SCORE_UNIT
COUNTER_COUNT = 2 * SUM_COUNT


def compute_sample_average(fixed_point_sums: Array, formula: Formula, zero_division: float) -> Any:
    """Return the mean row score of `formula`, from the first `COUNTER_COUNT` integers in `fixed_point_sums`."""
    if formula not in FORMULAS:
        raise ValueError('average="samples" is kept for precision, recall, f1 and jaccard only.')
    high_parts, low_parts = fixed_point_sums[:COUNTER_COUNT].reshape(2, SUM_COUNT)
    sums = high_parts + low_parts / FIXED_POINT_SCALE
    formula_sums, row_count = sums[:-1].reshape(4, len(FORMULAS)), sums[-1]
    score, undefined_fraction, score_if_defined, defined_row_count = formula_sums[:, FORMULAS.index(formula)]
    if math.isnan(zero_division):
        return Ratio(score_if_defined, defined_row_count).compute_quotient()
    return Ratio(score + zero_division * undefined_fraction, row_count).compute_quotient()
