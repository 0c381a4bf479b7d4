"""Intervals that resample whole cases, such as images or sentences, whose samples are not independent."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from streammetrics.kernels.counter_view import CounterView
from streammetrics.kernels.spec import Array
from streammetrics.results import resampling
from streammetrics.results.base import ScoreDeclaration
from streammetrics.results.formulas import Ratio
from streammetrics.results.resampling import Arguments
from streammetrics.results.uncertainty import BootstrapSample, ResamplingSettings

if TYPE_CHECKING:
    from streammetrics.results.classification import ClassScores

PROPORTION_DECLARATION = ScoreDeclaration(higher_is_better=True, min_value=0.0, max_value=1.0)
DIFFERENCE_DECLARATION = PROPORTION_DECLARATION._replace(min_value=-1.0)


def compute_proportion_interval(
    estimate: float, case_ratios: Ratio, settings: ResamplingSettings
) -> tuple[float, float]:
    """Return the interval of sum(numerators) / sum(denominators), with pseudo-cases that score 0 and 1."""
    sample = BootstrapSample.from_units(np.stack(case_ratios, -1)[case_ratios.denominator > 0])
    typical_size = compute_size_weighted_mean(case_ratios.denominator)
    pseudo_observations = [np.array([0, typical_size]), np.array([typical_size, typical_size])]
    return settings.compute_interval(
        estimate, lambda sums: sums[:, 0] / sums[:, 1], sample, pseudo_observations, PROPORTION_DECLARATION
    )


def compute_pooled_interval(
    pooled: ClassScores, score: str, arguments: Arguments, settings: ResamplingSettings
) -> tuple[Any, Any]:
    """Return the interval of `score` on the counts pooled over all cases."""
    estimate, cases = resampling.compute_estimate(pooled, score, arguments), pooled._cases
    assert cases is not None
    if arguments.get("average") == "samples":
        raise ValueError("The mean over cases has its interval on the result itself. Use result.interval(score).")
    class_indices = resampling.select_class_indices(pooled, arguments)
    if np.ndim(estimate):
        intervals = [
            _compute_class_interval(estimate[index], cases, class_index, score, arguments, settings)
            for index, class_index in enumerate(class_indices)
        ]
        return resampling.stack_intervals(intervals)
    if math.isnan(estimate):
        return math.nan, math.nan
    if score == "accuracy":
        return compute_proportion_interval(estimate, cases._compute_accuracy_ratio(**arguments), settings)
    if len(class_indices) == 1:
        return _compute_class_interval(estimate, cases, class_indices[0], score, arguments, settings)
    if cases._task != "spans" and not cases._schema.spec.matrix and resampling.needs_matrix(cases, score, arguments):
        raise ValueError(f"This {score} needs the confusion matrix, which is not kept for each case.")
    return _compute_case_interval(estimate, cases, score, arguments, settings)


def _compute_class_interval(
    estimate: float,
    cases: ClassScores,
    class_index: int,
    score: str,
    arguments: Arguments,
    settings: ResamplingSettings,
) -> tuple[float, float]:
    if math.isnan(estimate):
        return math.nan, math.nan
    tables = resampling.build_one_vs_rest_table(cases, class_index)
    binary_result = cases._make_binary_result(tables.reshape(len(tables), -1), unanswered=True)
    return _compute_case_interval(
        estimate, binary_result, score, resampling.drop_averaging_arguments(arguments), settings
    )


def _compute_case_interval(
    estimate: float, cases: ClassScores, score: str, arguments: Arguments, settings: ResamplingSettings
) -> tuple[float, float]:
    def make_result(sums: Array) -> ClassScores:
        return type(cases)(cases._schema, cases._header, sums)

    def compute_scores(sums: Array) -> Any:
        return getattr(make_result(sums), score)(**arguments)

    pseudo_observations = _make_pseudo_observations(cases, make_result(cases._counters.body.sum(0)), score, arguments)
    sample = BootstrapSample.from_units(cases._counters.body)
    return settings.compute_interval(
        estimate, compute_scores, sample, pseudo_observations, cases.declared_scores()[score]
    )


def _make_pseudo_observations(cases: ClassScores, pooled: ClassScores, score: str, arguments: Arguments) -> list[Array]:
    """Return four pseudo-cases of typical size, whose samples are all TN, FP, FN and TP respectively."""
    counts, spec = cases._counts, cases._schema.spec
    case_sizes = counts.support + counts.fp
    case_counts = np.minimum(np.count_nonzero(counts.support, axis=0), np.count_nonzero(counts.predicted, axis=0))
    class_indices, fractions = resampling.allocate_pseudo_counts(pooled, case_counts, score, arguments)
    # A class's fraction is at least the fraction of observed cases that contain it.
    fractions = np.maximum(fractions, np.count_nonzero(case_sizes, axis=0)[class_indices] / len(case_sizes))
    typical_sizes = compute_size_weighted_mean(case_sizes)
    typical_sizes[typical_sizes == 0] = typical_sizes[typical_sizes > 0].min() if typical_sizes.any() else 1
    if cases._task == "multiclass" and len(typical_sizes) > 2:
        # An error is also a false positive of another class, so cap the largest class, such as background.
        largest_class = typical_sizes.argmax()
        typical_sizes[largest_class] = min(typical_sizes[largest_class], np.delete(typical_sizes, largest_class).sum())
    weights = fractions * typical_sizes[class_indices]

    pseudo_observations = CounterView(spec, np.zeros((4, spec.body_size)))
    for outcome_index, (is_true, is_predicted) in enumerate(itertools.product((0, 1), repeat=2)):
        if spec.columns:
            pseudo_observations.matrix[outcome_index, class_indices, is_true, is_predicted] = weights
        else:
            classes_by_label = (
                resampling.find_most_frequent_other_class(pooled._counts.support, class_indices),
                class_indices,
            )
            resampling.add_rows(
                pseudo_observations,
                np.full(len(class_indices), outcome_index),
                classes_by_label[is_true],
                classes_by_label[is_predicted],
                weights,
            )
    return list(pseudo_observations.body)


def compute_size_weighted_mean(sizes: Array) -> Any:
    """Return the mean of `sizes` along axis 0, weighted by size, because large cases dominate a pooled score."""
    weights = Ratio(sizes, sizes.sum(0)).compute_quotient(0.0)
    return (weights * sizes).sum(0)
