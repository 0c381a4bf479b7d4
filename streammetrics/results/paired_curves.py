"""The difference between two models' AUROC or AP, by DeLong's method.

A row's influence on the difference is its influence on b's area minus that on a's, and the variance is the sum of the
squares. For one AUROC, that is DeLong's variance. It is too small when few positives or negatives show how the models
differ, so it gets two corrections that vanish as the sample grows.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from streammetrics.results import curve_intervals
from streammetrics.results.curves import CurvesResult
from streammetrics.results.paired import Difference, PairedResult, check_scalar_score
from streammetrics.results.resampling import Arguments
from streammetrics.results.uncertainty import ResamplingSettings

# The variance includes one unobserved positive and one negative, whose contributions to the two areas differ by this.
PSEUDO_DIFFERENCE = 0.5
# The variance is itself estimated. A factor of 1 + this / sample count widens a 95% interval about as Student's t does.
VARIANCE_INFLATION = 3.0


class PairedCurvesResult(PairedResult[CurvesResult]):
    """The `PairedResult` of `BinaryCurves`, `MulticlassCurves` and `MultilabelCurves`."""

    _DEFAULT_SCORE = "auroc"

    def __init__(self, a: CurvesResult, b: CurvesResult) -> None:
        """`a` and `b` must store the same samples in the same order."""
        self._set_attributes(_header=a._header, a=a, b=b)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"a": self.a, "b": self.b}

    def _compute_difference(self, score: str, arguments: Arguments, settings: ResamplingSettings) -> Difference:
        area_a, area_b = (result.score_or_nan(score, **arguments) for result in (self.a, self.b))
        check_scalar_score(score, area_a)
        curve_intervals.check_independent_rows(self._header)
        [rows_a], [rows_b] = (
            curve_intervals.iterate_row_influences(result, score, np.array([area]), arguments, in_row_order=True)
            for result, area in ((self.a, area_a), (self.b, area_b))
        )
        value = area_b - area_a
        if rows_a is None or rows_b is None:
            return Difference(value, math.nan, math.nan, math.nan)
        influences = rows_b.influences - rows_a.influences
        inverse_counts = np.array(
            [1 / count for count in (rows_a.effective_positives, rows_a.effective_negatives) if count]
        )
        variance = np.square(influences).sum() * (1 + VARIANCE_INFLATION * inverse_counts.sum())
        standard_error = math.sqrt(variance + np.square(PSEUDO_DIFFERENCE * inverse_counts).sum())
        # AP is biased upward in small samples. The interval spans both the raw and the bias-corrected difference.
        min_center, max_center = sorted([value, value - float(rows_b.estimated_bias - rows_a.estimated_bias)])
        tail_probability = (1 - settings.level) / 2
        margin = -NormalDist().inv_cdf(tail_probability) * standard_error if tail_probability else math.inf
        z_score = max(min_center, -max_center, 0) / standard_error
        return Difference(
            value, max(min_center - margin, -1.0), min(max_center + margin, 1.0), math.erfc(z_score / math.sqrt(2))
        )
