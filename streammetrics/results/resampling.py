"""Converts a classifier's counts to the units that `uncertainty` resamples, and builds the pseudo-observations."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from streammetrics.kernels.counter_view import CounterView
from streammetrics.kernels.spec import CLUSTERED_FLAG, WEIGHTED_FLAG, Array
from streammetrics.results import top_k, uncertainty
from streammetrics.results.base import BaseResult
from streammetrics.results.formulas import Ratio
from streammetrics.results.uncertainty import BootstrapSample, ResamplingSettings

if TYPE_CHECKING:
    from streammetrics.results.classification import ClassScores, Result, Schema

Arguments = dict[str, Any]

# Tuned by simulation; see `allocate_pseudo_counts`.
SMALL_CLASS_CORRECTION = 2.5
PER_CASE_HINT = "Wrap the accumulator in PerCase, whose result.pooled.interval() resamples whole rows."


def compute_estimate(result: BaseResult, score: str, arguments: Arguments) -> Any:
    """Return the value of `score`, or NaN where it is undefined, regardless of `zero_division`."""
    default_arguments = {name: value for name, value in arguments.items() if name != "zero_division"}
    is_undefined = np.isnan(result.score_or_nan(score, **default_arguments))
    return np.where(is_undefined, math.nan, getattr(result, score)(**arguments))[()]


def select_class_indices(result: ClassScores, arguments: Arguments) -> list[int]:
    """Return the class indices that `arguments["labels"]` selects, or all of them."""
    classes, labels = result._schema.classes, arguments.get("labels")
    return list(range(len(classes))) if labels is None else classes.select_indices(labels)


def check_independent_rows(result: ClassScores, score: str, arguments: Arguments) -> None:
    """Raise ValueError unless the counts suffice to resample independent rows for `score`."""
    is_average = score != "accuracy" and arguments.get("average", "default") is not None
    if score in top_k.SCORE_NAMES:
        raise ValueError(f"The counts cannot give a valid interval: {score} stores only the sum of the rows' scores.")
    if result._task == "spans":
        reason = "the spans of one sentence are not independent"
    elif result._header[WEIGHTED_FLAG]:
        reason = "weighted counts do not say how many rows there were"
    elif result._header[CLUSTERED_FLAG]:
        reason = "the pixels or tokens of one row are not independent"
    elif arguments.get("average") == "samples":
        raise ValueError(
            "The counts cannot give a valid interval: average='samples' stores only the sum of the rows' scores. "
            "Wrap the accumulator in PerCase, whose result has the mean over rows, and its interval."
        )
    elif result._task == "multilabel" and is_average and len(select_class_indices(result, arguments)) > 1:
        reason = "an average over labels needs to know which labels go together"
    else:
        return
    raise ValueError(f"The counts cannot give a valid interval: {reason}. {PER_CASE_HINT}")


def compute_row_interval(
    result: ClassScores, score: str, arguments: Arguments, resampling: ResamplingSettings
) -> tuple[Any, Any]:
    """Return the interval of `score` by resampling independent rows."""
    estimate = compute_estimate(result, score, arguments)
    check_independent_rows(result, score, arguments)
    class_indices = select_class_indices(result, arguments)
    if np.ndim(estimate):
        return stack_intervals(
            [
                _compute_class_interval(result, class_index, score, arguments, resampling)
                for class_index in class_indices
            ]
        )
    if math.isnan(estimate):
        return math.nan, math.nan
    if score == "accuracy":
        correct_count, total = result._compute_accuracy_ratio(**arguments)
        rows = RowResampler.from_binary_table(result, np.array([[correct_count, total - correct_count], [0, 0]]))
        return rows.compute_interval(estimate, score, {}, resampling)
    if len(class_indices) == 1:
        return _compute_class_interval(result, class_indices[0], score, arguments, resampling)
    rows = RowResampler.from_result(
        result, cast("Result", result)._require_matrix("An interval"), needs_matrix(result, score, arguments)
    )
    return rows.compute_interval(estimate, score, arguments, resampling)


def stack_intervals(intervals: list[tuple[float, float]]) -> tuple[Array, Array]:
    lows, highs = np.array(intervals).T
    return lows, highs


def _compute_class_interval(
    result: ClassScores, class_index: int, score: str, arguments: Arguments, resampling: ResamplingSettings
) -> tuple[Any, Any]:
    table, arguments = build_one_vs_rest_table(result, class_index), drop_averaging_arguments(arguments)
    rows = RowResampler.from_binary_table(result, table)
    estimate = compute_estimate(rows.make_result(table.ravel()), score, arguments)
    return rows.compute_interval(estimate, score, arguments, resampling)


def build_one_vs_rest_table(result: ClassScores, class_index: int) -> Array:
    """Return the 2 x 2 one-vs-rest table of `class_index`, with a third column for unanswered samples."""
    table = np.zeros((*result._counts.tp.shape[:-1], 2, 3), result._counts.tp.dtype)
    if result._task == "multilabel":
        table[..., : result._schema.spec.width] = result._counters.matrix[..., class_index, :, :]
        return table
    counts = result._counts.map_arrays(lambda count: count[..., class_index])
    table[..., 0, 0], table[..., 0, 1], table[..., 0, 2] = counts.tn, counts.fp, counts.unanswered_negatives
    table[..., 1, 0], table[..., 1, 1] = counts.fn, counts.tp
    return table


def needs_matrix(result: ClassScores, score: str, arguments: Arguments) -> bool:
    """Return whether `score` raises on a result that has only per-class totals and no confusion matrix."""
    if result._task == "binary":
        return True
    spec = replace(result._schema.spec, matrix=False)
    marginal_result = type(result)(result._schema._replace(spec=spec), result._header, np.zeros(spec.body_size))
    try:
        getattr(marginal_result, score)(**arguments)
    except ValueError:
        return True
    return False


def drop_averaging_arguments(arguments: Arguments) -> Arguments:
    """Remove `average` and `labels`, so that a binary result scores its positive class."""
    return {name: value for name, value in arguments.items() if name not in {"average", "labels"}}


class RowResampler:
    """Resamples the rows of a count table, whose axes are the true class and each of 1 or 2 models' predicted class."""

    def __init__(self, result_type: type[ClassScores], schema: Schema, header: Array, table: Array) -> None:
        self.result_type, self.schema, self.header, self.model_count = result_type, schema, header, table.ndim - 1
        nonzero_indices = np.flatnonzero(table != 0)
        self.classes, self.counts = (
            np.array(np.unravel_index(nonzero_indices, table.shape)),
            table.ravel()[nonzero_indices],
        )
        self.sample = self._build_sample()

    @classmethod
    def from_binary_table(cls, template: ClassScores, table: Array) -> RowResampler:
        """Build a resampler for a `table` with two true classes, with the header of `template`."""
        binary_result = template._make_binary_result(np.zeros(2 * table.shape[-1]), unanswered=table.shape[-1] > 2)
        return cls(type(binary_result), binary_result._schema, template._header, table)

    @classmethod
    def from_result(cls, result: ClassScores, table: Array, matrix: bool) -> RowResampler:
        """Build a resampler with the schema of `result`. `matrix=False` is faster: it draws only class totals."""
        spec = replace(result._schema.spec, matrix=matrix, top_k=(), extra_counter_count=0)
        return cls(type(result), result._schema._replace(spec=spec), result._header, table)

    def make_result(self, bodies: Array) -> ClassScores:
        return self.result_type(self.schema, self.header, bodies)

    def make_score_function(self, score: str, arguments: Arguments) -> Callable[[Array], Array]:
        """Return a function from stacked sums to `score`, or for two models to the second score minus the first."""

        def compute_scores(sums: Array) -> Any:
            scores = getattr(self.make_result(sums), score)(**arguments)
            return scores[:, 0] if self.model_count == 1 else scores[:, 1] - scores[:, 0]

        return compute_scores

    def compute_interval(
        self, estimate: float, score: str, arguments: Arguments, resampling: ResamplingSettings
    ) -> tuple[float, float]:
        if math.isnan(estimate):
            return math.nan, math.nan
        declaration = self.result_type.declared_scores()[score]
        if self.model_count == 2:
            declaration = declaration._replace(
                min_value=declaration.min_value - declaration.max_value,
                max_value=declaration.max_value - declaration.min_value,
            )
        pseudo_observations, unit_count = self._make_pseudo_observations(score, arguments)
        return resampling.compute_interval(
            estimate,
            self.make_score_function(score, arguments),
            self.sample,
            pseudo_observations,
            declaration,
            unit_count,
        )

    def _build_bodies(self, classes: Array, weights: Array, body_indices: Array, body_count: int) -> Array:
        """Return (body_count, models, counters). Column i of `classes` adds `weights[i]` to `body_indices[i]`."""
        bodies = np.zeros((body_count, self.model_count, self.schema.spec.body_size))
        for model, predicted in enumerate(classes[1:]):
            add_rows(CounterView(self.schema.spec, bodies[:, model]), body_indices, classes[0], predicted, weights)
        return bodies

    def _build_sample(self) -> BootstrapSample:
        distinct_count = len(self.counts)
        if distinct_count <= uncertainty.BUCKET_COUNT:
            return BootstrapSample(
                self._build_bodies(self.classes, np.ones(distinct_count), np.arange(distinct_count), distinct_count),
                self.counts,
            )
        unit_indices, bucket_indices, weights = uncertainty.assign_random_buckets(self.counts)
        return BootstrapSample.from_units(
            self._build_bodies(self.classes[:, unit_indices], weights, bucket_indices, uncertainty.BUCKET_COUNT)
        )

    def _make_pseudo_observations(self, score: str, arguments: Arguments) -> tuple[list[Array], float]:
        """Return a pseudo-observation for each outcome (TP, FN, FP or TN, per model), and their unit count."""
        total_result = self.make_result(self.sample.compute_weighted_sums(self.sample.counts[None])[0])
        support, predicted = total_result._counts.support[0], total_result._counts.predicted.min(0)
        class_indices, weights = allocate_pseudo_counts(total_result, np.minimum(support, predicted), score, arguments)
        confusion_classes = find_most_frequent_other_class(support, class_indices)
        if arguments.get("weights") is not None:  # For weighted kappa, the most distant class is the costliest error.
            confusion_classes = np.where(2 * class_indices < len(support) - 1, len(support) - 1, 0)
        body_indices = np.zeros_like(class_indices)
        outcomes = itertools.product((class_indices, confusion_classes), repeat=1 + self.model_count)
        return [
            self._build_bodies(np.array(classes), weights, body_indices, 1)[0] for classes in outcomes
        ], weights.sum()


def add_rows(counters: CounterView, body_indices: Array, truth: Array, predicted: Array, weights: Array) -> None:
    """Add weighted rows to the stacked bodies at `body_indices`, for a spec with no columns."""
    weights = weights.astype(float)
    if counters.spec.matrix:
        np.add.at(counters.matrix, (body_indices, truth, predicted), weights)
        return
    is_correct, has_prediction = truth == predicted, predicted < counters.spec.target.size
    np.add.at(counters.margins.tp, (body_indices, truth), weights * is_correct)
    np.add.at(counters.margins.fn, (body_indices, truth), weights * ~is_correct)
    np.add.at(
        counters.margins.fp,
        (body_indices[has_prediction], predicted[has_prediction]),
        (weights * ~is_correct)[has_prediction],
    )
    if counters.spec.unanswered:
        np.add.at(counters.unanswered, body_indices, weights * ~has_prediction)


def find_most_frequent_other_class(support: Array, class_indices: Array) -> Array:
    """For each of `class_indices`, return the other class with the most support, whose scores change least."""
    second_largest_class, largest_class = np.argsort(support, kind="stable")[-2:]
    confusion_classes: Array = np.where(class_indices == largest_class, second_largest_class, largest_class)
    return confusion_classes


def allocate_pseudo_counts(
    result: ClassScores, unit_counts: Array, score: str, arguments: Arguments
) -> tuple[Array, Array]:
    """Return the class indices that a pseudo-observation covers, and the fraction of it for each.

    `unit_counts` is the number of units behind each class's score. Small classes get the largest fractions, because
    their scores are the most uncertain.
    """
    if len(unit_counts) == 2 and result._task in {"binary", "multiclass"}:
        return np.array([1]), np.ones(1)  # With two classes, the outcomes of one class cover every possible row.
    classes = np.array(select_class_indices(result, arguments))
    if arguments.get("labels") is None:
        # An average excludes unseen classes, but another sample may contain some. Their expected number is about the
        # number of classes that were seen exactly once.
        classes = classes[classes != result._schema.ignored]
        is_averaged = (
            result._get_default_class_mask().reshape(-1, len(unit_counts))[:, classes].any(0)
        )  # for either of two models
        singleton_count = np.count_nonzero(unit_counts[classes] == 1)
        classes = np.concatenate([classes[is_averaged], classes[~is_averaged][: 1 + singleton_count]])
    inverse_sizes = 1 / (1 + unit_counts[classes])

    def allocate_fractions(class_mask: Array | bool) -> Array:
        priorities = inverse_sizes**2 * class_mask
        return Ratio(priorities, priorities.sum()).compute_quotient(0.0)  # type: ignore[no-any-return]

    if not is_class_average(result, score, arguments):
        return classes, allocate_fractions(True)
    # A score cannot fall if tp is 0, or rise if fp and fn are 0, so also allocate among the nonzero classes.
    counts = result._counts
    nonzero_masks = [
        count.reshape(-1, len(unit_counts))[:, classes].all(0) for count in (counts.tp, counts.fp, counts.fn)
    ]
    # Resampling a class of n rows underestimates its spread by about 1 / n. This minimum compensates.
    min_fractions = np.minimum(SMALL_CLASS_CORRECTION * np.sqrt(inverse_sizes / len(classes)), 1)
    return classes, np.max([min_fractions, allocate_fractions(True), *map(allocate_fractions, nonzero_masks)], axis=0)


def is_class_average(result: ClassScores, score: str, arguments: Arguments) -> bool:
    """Return whether `score` is a mean of per-class ratios, as opposed to a ratio of totals."""
    if "average" not in inspect.signature(getattr(result, score)).parameters:
        return score == "balanced_accuracy"
    average = arguments.get("average", "default")
    return bool((result._default_average if average == "default" else average) != "micro")
