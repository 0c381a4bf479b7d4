"""Confidence intervals for AP and AUROC.

Sorting the scores for each resample would be slow. Each row's influence on the area is computed once, and each
bootstrap replicate is a randomly weighted sum of the influences. The bootstrap undercovers with few positives, so each
bound adds `PSEUDO_COUNT` worst-case observations.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streammetrics.kernels.spec import CLUSTERED_FLAG, WEIGHTED_FLAG, Array
from streammetrics.results import formulas, uncertainty
from streammetrics.results.steps import Steps
from streammetrics.results.uncertainty import PSEUDO_COUNT, ResamplingSettings

if TYPE_CHECKING:
    from streammetrics.results.curves import CurvesResult

# Only the largest influences are resampled. The sum of the many small ones is approximated as normal.
MAX_RESAMPLED_INFLUENCES = 100


def compute_area_interval(
    result: CurvesResult, score: str, arguments: dict[str, Any], resampling: ResamplingSettings
) -> tuple[Any, Any]:
    """Implement `CurvesResult.interval`."""
    areas = np.atleast_1d(result.score_or_nan(score, **arguments))
    check_independent_rows(result._header)
    low, high = np.full((2, len(areas)), math.nan)
    for index, influences in enumerate(iterate_row_influences(result, score, areas, arguments)):
        if influences is not None:
            low[index], high[index] = influences.compute_interval(areas[index], resampling)
    # With binned scores, the sample's own area is known only to within its bounds.
    lower_bound, upper_bound = getattr(result, f"{score}_bounds")(**arguments)
    low, high = (low - (areas - lower_bound)).clip(0, 1), (high + (upper_bound - areas)).clip(0, 1)
    return (low, high) if np.ndim(lower_bound) else (low.item(), high.item())


def check_independent_rows(header: Array) -> None:
    if header[WEIGHTED_FLAG]:
        reason = "weighted scores do not say how many rows they stand for"
    elif header[CLUSTERED_FLAG]:
        reason = "the pixels or tokens of one row are not independent"
    else:
        return
    raise ValueError(
        f"These curves cannot give a valid interval: {reason}. "
        "Resample whole rows yourself, and compute the score again for each resample."
    )


def iterate_row_influences(
    result: CurvesResult, score: str, areas: Array, arguments: dict[str, Any], in_row_order: bool = False
) -> Iterator[RowInfluences | None]:
    """Yield the rows' influences on each of `areas`, or None for an area that is NaN.

    `in_row_order` gives one influence for each stored row, even for a single curve. It needs a scalar area.
    """
    average, labels = arguments.get("average", "macro"), arguments.get("labels")
    selected_columns = result._select_columns(labels)

    def compute_influences(*columns: int) -> ThresholdInfluences:
        steps = result._compute_host_steps(*columns)
        return (
            compute_auroc_influences(steps, float(arguments.get("max_fpr") or 1))
            if score == "auroc"
            else compute_ap_influences(steps)
        )

    if not in_row_order and (average is None or len(selected_columns) == 1):
        for column, area in zip(selected_columns, areas, strict=True):
            yield None if np.isnan(area) else RowInfluences.from_curve(compute_influences(column))
        return
    if np.isnan(areas[0]):
        yield None
        return
    if not result.exact:
        raise ValueError(
            "Binned scores cannot give a valid interval for an average over classes, because bins do not say "
            "which scores shared a row. Raise max_bytes, use average=None, or choose one class with labels=."
        )
    scores, truth, _ = result._host_rows
    if average == "micro" or len(selected_columns) == 1:
        pooled_columns = selected_columns if len(selected_columns) == 1 else result._select_pooled_columns(labels)
        curve = AverageTerm(
            compute_influences(*pooled_columns),
            scores[:, pooled_columns],
            truth[:, pooled_columns],
            weight=1.0,
            deviation=0.0,
        )
        yield RowInfluences.from_average([curve], len(scores), by_support=False)
        return
    column_areas = getattr(result, score)(**arguments | {"average": None, "labels": None})
    defined_columns = [column for column in selected_columns if not np.isnan(column_areas[column])]
    weights = result._areas_and_support[1][defined_columns] if average == "weighted" else np.ones(len(defined_columns))
    curves = (
        AverageTerm(
            compute_influences(column), scores[:, [column]], truth[:, [column]], weight, column_areas[column] - areas[0]
        )
        for column, weight in zip(defined_columns, weights / weights.sum(), strict=True)
    )
    yield RowInfluences.from_average(curves, len(scores), by_support=average == "weighted")


class ThresholdInfluences(NamedTuple):
    """The change in a curve's area from one more positive or negative sample at each step."""

    steps: Steps
    positive_influences: Array
    negative_influences: Array
    bias: float  # an upper bound on the area's expected overestimate
    negative_fraction: float  # the fraction of the negatives that the area depends on
    estimated_bias: float = 0.0


def compute_ap_influences(steps: Steps) -> ThresholdInfluences:
    """Return the influence function of average precision."""
    counts, positive_counts = steps.compute_counts(), steps.positive_counts.astype(np.float64)
    positive_count, predicted_counts, precision = (
        counts.tp[-1],
        counts.predicted,
        formulas.compute_precision(counts).compute_quotient(),
    )
    area = positive_counts @ precision / positive_count
    # A sample changes the precision at each positive that it ties with or outscores.
    gain = _compute_suffix_sums(positive_counts * (1 - precision) / predicted_counts)
    loss = _compute_suffix_sums(positive_counts * precision / predicted_counts)
    # A positive counts toward its own precision, which biases it upward. Leave-one-out precision is unbiased.
    leave_one_out_precision = formulas.Ratio(counts.tp - 1, predicted_counts - 1).compute_quotient(0.0)
    bias = float(positive_counts @ (precision - leave_one_out_precision)) / positive_count
    # A positive that outscores all samples has no leave-one-out precision. The bound takes it as 0, the estimate as 1.
    estimated_bias = bias - float(positive_counts[0] * (predicted_counts[0] == 1) / positive_count)
    return ThresholdInfluences(
        steps, (precision - area + gain) / positive_count, -loss / positive_count, bias, 1.0, estimated_bias
    )


def compute_auroc_influences(steps: Steps, max_fpr: float) -> ThresholdInfluences:
    """Return the influence function of the standardised ROC area up to `max_fpr`."""
    if max_fpr == 1:
        return _compute_placement_influences(steps)
    fpr, tpr = steps.compute_rates()
    width, height, remaining_fpr = np.diff(fpr), np.diff(tpr), np.maximum(max_fpr - fpr[:-1], 0)
    # the fraction of each step below max_fpr
    included_fraction = np.where(
        remaining_fpr >= width, remaining_fpr > 0, formulas.Ratio(remaining_fpr, width).compute_quotient(0.0)
    )
    # A positive adds the FPR range to its right. A negative shifts the lower-scored positives to the right.
    area_gain = included_fraction * (remaining_fpr - included_fraction * width / 2)
    area_loss = _compute_suffix_sums(height * included_fraction) - height * included_fraction * (
        1 - included_fraction / 2
    )
    scale = max_fpr * (2 - max_fpr)  # the change in the raw area that changes the standardised area by 1
    positive_influences = (area_gain - area_gain @ height) / steps.positive_counts.sum() / scale
    negative_influences = (area_loss @ width - area_loss) / steps.negative_counts.sum() / scale
    return ThresholdInfluences(steps, positive_influences, negative_influences, 0.0, max_fpr)


def _compute_placement_influences(steps: Steps) -> ThresholdInfluences:
    """Return the influence function of the whole ROC area, DeLong's centred placement values, in fewer passes."""
    positives_above, negatives_above = (
        step_counts.cumsum(dtype=np.int64) - step_counts / 2
        for step_counts in (steps.positive_counts, steps.negative_counts)
    )
    positive_count, negative_count = float(steps.positive_counts.sum()), float(steps.negative_counts.sum())
    pair_count, inversion_count = positive_count * negative_count, (negatives_above * steps.positive_counts).sum()
    positive_influences = (inversion_count / positive_count - negatives_above) / pair_count
    negative_influences = (positives_above - (pair_count - inversion_count) / negative_count) / pair_count
    return ThresholdInfluences(steps, positive_influences, negative_influences, 0.0, 1.0)


def _compute_suffix_sums(values: Array) -> Array:
    return values[::-1].cumsum()[::-1]


class AverageTerm(NamedTuple):
    """One curve's term in an average."""

    influences: ThresholdInfluences
    scores: Array  # shaped (rows, the columns that the curve pools)
    truth: Array
    weight: float
    deviation: float  # its area minus the average


class RowInfluences(NamedTuple):
    """The per-row statistics from which an interval is computed."""

    influences: Array
    multiplicities: Array  # the number of rows with each influence
    bias: float
    effective_positives: float  # effective sample sizes, in independent rows
    effective_negatives: float
    estimated_bias: float

    @classmethod
    def from_curve(cls, curve: ThresholdInfluences) -> RowInfluences:
        """Build from one curve. No rows are needed, since samples with equal step and label have equal influence."""
        positive_counts, negative_counts = curve.steps.positive_counts, curve.steps.negative_counts
        positive_count, negative_count = float(positive_counts.sum()), float(negative_counts.sum())
        influences = np.r_[
            curve.positive_influences * _compute_bessel_correction(positive_count),
            curve.negative_influences * _compute_bessel_correction(negative_count),
        ]
        multiplicities = np.r_[positive_counts, negative_counts]
        return cls(
            influences[multiplicities > 0],
            multiplicities[multiplicities > 0],
            curve.bias,
            positive_count,
            negative_count * curve.negative_fraction,
            curve.estimated_bias,
        )

    @classmethod
    def from_average(cls, columns: Iterable[AverageTerm], row_count: int, by_support: bool) -> RowInfluences:
        """Build from several curves. A row affects all of them, so its influences are summed before resampling."""
        from streammetrics.results import row_influences

        influences, bias, estimated_bias = np.zeros(row_count), 0.0, 0.0
        row_fractions = np.zeros((2, row_count))  # each row's fraction of the negatives and positives
        for curve, scores, truth, weight, deviation in columns:
            label_counts = curve.steps.negative_counts, curve.steps.positive_counts
            coefficients = np.zeros((2, 3))
            for label, sample_count in enumerate(int(step_counts.sum()) for step_counts in label_counts):
                if sample_count:
                    # The class's weight depends on this sample if no other has its label, or if weights are supports.
                    changes_weight = sample_count == 1 or (by_support and label == 1)
                    coefficients[label] = (
                        weight * _compute_bessel_correction(sample_count),
                        weight * changes_weight * deviation / sample_count,
                        weight * (1 if label == 1 else curve.negative_fraction**-0.5) / sample_count,
                    )
            row_influences.add_row_influences(
                row_influences.argsort_scores(scores.ravel()),
                truth.ravel(),
                np.add(*label_counts, dtype=np.int64),
                curve.negative_influences,
                curve.positive_influences,
                coefficients,
                influences,
                row_fractions,
            )
            bias += weight * curve.bias
            estimated_bias += weight * curve.estimated_bias
        effective_negatives, effective_positives = formulas.Ratio(
            np.ones(2), np.einsum("ij,ij->i", row_fractions, row_fractions)
        ).compute_quotient(0.0)
        return cls(
            influences, np.ones(row_count, np.int64), bias, effective_positives, effective_negatives, estimated_bias
        )

    def _draw_area_shifts(self, replicate_count: int, rng: np.random.Generator) -> Array:
        """Return the change in area of each replicate. A row's random weight has mean 1 and variance 1."""
        variances = self.multiplicities * self.influences**2
        approximated_count = max(len(variances) - MAX_RESAMPLED_INFLUENCES, 0)
        order = np.argpartition(variances, approximated_count)
        influences, multiplicities = (
            self.influences[order[approximated_count:]],
            self.multiplicities[order[approximated_count:]],
        )
        resampled_sum = (
            rng.gamma(multiplicities, size=(replicate_count, len(multiplicities))) - multiplicities
        ) @ influences
        return np.asarray(
            resampled_sum + rng.normal(0, math.sqrt(variances[order[:approximated_count]].sum()), replicate_count)
        )

    def compute_interval(self, area: float, resampling: ResamplingSettings) -> tuple[float, float]:
        """Return the interval around `area`."""
        rng = np.random.default_rng(resampling.seed)

        def draw_replicates(replicate_count: int) -> Array:
            areas = (area + self._draw_area_shifts(replicate_count, rng)).clip(0, 1)
            # A pseudo-observation contributes an area of 0 to the lower bound, and of 1 to the upper bound.
            observed_fraction = np.ones(replicate_count)
            for effective_count in (self.effective_positives, self.effective_negatives):
                observed_fraction *= rng.beta(effective_count, PSEUDO_COUNT, replicate_count) if effective_count else 1
            return np.column_stack([(areas - self.bias) * observed_fraction, 1 - (1 - areas) * observed_fraction])

        draws = uncertainty.collect_replicates(draw_replicates, resampling.resamples, MAX_RESAMPLED_INFLUENCES)
        lows, highs = uncertainty.compute_percentiles(draws, resampling.level)
        return min(float(lows[0]), area), max(float(highs[1]), area)


def _compute_bessel_correction(sample_count: float) -> float:
    """Return Bessel's correction of a standard deviation that is estimated from `sample_count` samples."""
    return math.sqrt(sample_count / (sample_count - 1)) if sample_count > 1 else 1.0
