"""The difference between two models' means over cases, by resampling whole cases."""

import math
from typing import Any

import numpy as np

from streammetrics.kernels.spec import Array
from streammetrics.results.case_resampling import DIFFERENCE_DECLARATION, compute_size_weighted_mean
from streammetrics.results.formulas import Ratio
from streammetrics.results.paired import Difference, PairedResult, check_scalar_score, compute_permutation_p_value
from streammetrics.results.per_case import PerCaseResult
from streammetrics.results.resampling import Arguments
from streammetrics.results.uncertainty import BootstrapSample, ResamplingSettings


class PairedCasesResult(PairedResult[PerCaseResult[Any]]):
    """The `PairedResult` of `PerCase`."""

    # Shaped (models, stored cases). They differ if one model predicts a span in a sentence of only special tokens.
    _case_masks: Array

    def __init__(self, a: PerCaseResult[Any], b: PerCaseResult[Any], case_masks: Array) -> None:
        self._set_attributes(_header=a._header, a=a, b=b, _case_masks=case_masks)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"a": self.a, "b": self.b, "case_masks": self._case_masks}

    def _compute_difference(self, score: str, arguments: Arguments, settings: ResamplingSettings) -> Difference:
        mean_a, mean_b = (result.score_or_nan(score, **arguments) for result in (self.a, self.b))
        check_scalar_score(score, mean_a)
        if math.isnan(value := mean_b - mean_a):
            return Difference(value, math.nan, math.nan, math.nan)
        # `skip` can exclude a case for only one model, so each model has its own denominator.
        scores, weights = np.zeros((2, *self._case_masks.T.shape))
        for model_index, (result, case_mask) in enumerate(zip((self.a, self.b), self._case_masks, strict=True)):
            scores[case_mask, model_index] = case_scores = result._compute_case_scores(score, **arguments)
            weights[case_mask, model_index] = result._weights * ~np.isnan(case_scores)
        is_scored = weights.any(1)
        sample = BootstrapSample.from_units(np.stack([weights * np.nan_to_num(scores), weights], -1)[is_scored])
        # In each pseudo-case, one model scores 0 and the other scores 1.
        pseudo_case = compute_size_weighted_mean(weights.max(1)) * np.array([[0, 1], [1, 1]])
        low, high = settings.compute_interval(
            value, _compute_mean_differences, sample, [pseudo_case, pseudo_case[::-1]], DIFFERENCE_DECLARATION
        )
        return Difference(
            value, low, high, compute_permutation_p_value(value, _compute_mean_differences, sample, settings)
        )


def _compute_mean_differences(sums: Array) -> Array:
    """Return b's mean minus a's, from `sums` shaped (replicates, models, numerator and denominator)."""
    means: Array = Ratio(sums[..., 0], sums[..., 1]).compute_quotient()
    return means[:, 1] - means[:, 0]
