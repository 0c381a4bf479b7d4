"""Score formulas for NumPy arrays and torch tensors. Classes are the last axis, after any leading axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from streammetrics.kernels.counter_view import CounterView
from streammetrics.kernels.counter_view import Values as Values


def get_array_namespace(values: Values) -> Any:
    """Return the module that operates on `values`: NumPy or torch."""
    return np if type(values) is np.ndarray or not isinstance(values, torch.Tensor) else torch


def sum_along_axis(values: Values, axis: int = -1) -> Values:
    """Return `values.sum(axis)`, through the call that is fastest for small arrays."""
    return np.add.reduce(values, axis) if type(values) is np.ndarray else values.sum(axis)


class Counts:
    """The one-vs-rest counts of each class. If `tn` is None, each sample has exactly one class.

    A sample with no prediction counts in the `fn` of its true class. With several classes, `unanswered` is the total of
    such samples. In a binary decision, a negative with no prediction counts in `unanswered_negatives` instead of `tn`.
    """

    def __init__(
        self,
        tp: Values,
        fp: Values,
        fn: Values,
        tn: Values = None,
        unanswered: Values = 0,
        unanswered_negatives: Values = 0,
    ) -> None:
        self.tp, self.fp, self.fn, self.unanswered, self.unanswered_negatives = (
            tp,
            fp,
            fn,
            unanswered,
            unanswered_negatives,
        )
        if tn is not None:
            self.tn = tn

    @classmethod
    def from_counters(cls, counters: CounterView) -> Counts:
        if counters.spec.columns:
            return cls.from_columns(counters.matrix)
        if counters.spec.matrix:
            return cls.from_matrix(counters.matrix)
        tp, fn, fp = counters.margins
        return cls(tp, fp, fn, unanswered=counters.unanswered[..., None] if counters.spec.unanswered else 0)

    @classmethod
    def from_matrix(cls, matrix: Values) -> Counts:
        """Build from a confusion matrix. An extra last column counts the samples with no prediction."""
        tp, predicted, class_count = matrix.diagonal(0, -2, -1), sum_along_axis(matrix, -2), matrix.shape[-2]
        if class_count == matrix.shape[-1]:
            return cls(tp, predicted - tp, sum_along_axis(matrix) - tp)
        return cls(
            tp, predicted[..., :class_count] - tp, sum_along_axis(matrix) - tp, unanswered=predicted[..., class_count:]
        )

    @classmethod
    def from_columns(cls, tables: Values) -> Counts:
        """Build from a 2 x 2 table per binary decision. An extra third column counts samples with no prediction."""
        tp, fp, fn, tn = tables[..., 1, 1], tables[..., 0, 1], tables[..., 1, 0], tables[..., 0, 0]
        if tables.shape[-1] == 2:
            return cls(tp, fp, fn, tn)
        return cls(tp, fp, fn + tables[..., 1, 2], tn, unanswered_negatives=tables[..., 0, 2])

    @cached_property
    def tn(self) -> Values:
        # The two are equal for integer counts. With weights, one of them is exactly 0 where tn should be.
        support, predicted = self.support, self.predicted
        tn_from_targets = support.sum(-1)[..., None] - support - self.fp
        tn_from_predictions = predicted.sum(-1)[..., None] + self.unanswered - predicted - self.fn
        return get_array_namespace(support).minimum(tn_from_targets, tn_from_predictions).clip(min=0)

    @property
    def negatives(self) -> Values:
        return self.tn + self.fp + self.unanswered_negatives

    @property
    def support(self) -> Values:
        return self.tp + self.fn

    @property
    def predicted(self) -> Values:
        return self.tp + self.fp

    @property
    def seen(self) -> Values:
        """Whether each class is in the targets or the predictions."""
        return get_array_namespace(self.tp).logical_or(self.tp, self.fp + self.fn)

    def map_arrays(self, transform: Callable[[Values], Values]) -> Counts:
        """Return these counts with `transform` applied to each array."""
        tp, fp, fn, tn = map(transform, (self.tp, self.fp, self.fn, self.tn))
        open_negatives = (
            self.unanswered_negatives
            if isinstance(self.unanswered_negatives, int)
            else transform(self.unanswered_negatives)
        )
        return Counts(tp, fp, fn, tn, self.unanswered, open_negatives)


class Ratio(NamedTuple):
    """An undivided score, so that a micro average can sum the numerators and denominators first."""

    numerator: Values
    denominator: Values

    def compute_quotient(self, zero_division: float = math.nan) -> Values:
        """Return the quotient, or `zero_division` where the denominator is 0."""
        numerator, denominator = self
        # Zero denominators are rare, so on the host it is faster to check for them first.
        if isinstance(denominator, np.generic):
            return numerator / denominator if denominator else np.full_like(numerator, zero_division, float)[()]
        if type(denominator) is np.ndarray and np.count_nonzero(denominator) == denominator.size:
            return numerator / denominator
        is_zero = denominator == 0
        return get_array_namespace(denominator).where(is_zero, zero_division, numerator / (denominator + is_zero))


Formula: TypeAlias = Callable[[Counts], Ratio]


def compute_precision(counts: Counts) -> Ratio:
    return Ratio(counts.tp, counts.predicted)


def compute_recall(counts: Counts) -> Ratio:
    return Ratio(counts.tp, counts.support)


def compute_fbeta(counts: Counts, beta: float) -> Ratio:
    # Numerator and denominator are divided by 1 + beta², so that an infinite beta gives recall.
    fp_weight = 1 / (1 + beta * beta)
    return Ratio(counts.tp, counts.tp + (1 - fp_weight) * counts.fn + fp_weight * counts.fp)


def compute_f1(counts: Counts) -> Ratio:
    numerator = counts.tp + counts.tp
    return Ratio(numerator, numerator + counts.fn + counts.fp)


def compute_specificity(counts: Counts) -> Ratio:
    return Ratio(counts.tn, counts.negatives)


def compute_false_positive_rate(counts: Counts) -> Ratio:
    return Ratio(counts.fp + counts.unanswered_negatives, counts.negatives)


def compute_false_negative_rate(counts: Counts) -> Ratio:
    return Ratio(counts.fn, counts.support)


def compute_npv(counts: Counts) -> Ratio:
    return Ratio(counts.tn, counts.tn + counts.fn)


def compute_jaccard(counts: Counts) -> Ratio:
    return Ratio(counts.tp, counts.tp + counts.fp + counts.fn)


def compute_binary_accuracy(counts: Counts) -> Ratio:
    """Return the accuracy of each class's one-vs-rest decision."""
    return Ratio(counts.tp + counts.tn, counts.support + counts.negatives)


def compute_weighted_mean(values: Values, weights: Values, empty_value: float = math.nan) -> Values:
    """Return the weighted mean along the last axis, skipping NaN, or `empty_value` if the total weight is 0."""
    if type(values) is type(weights) is np.ndarray and values.ndim == weights.ndim == 1 and weights.dtype == bool:
        # An unweighted macro average is the most frequent call, and this branch halves its time.
        selected_values = values[weights]
        total = np.add.reduce(selected_values)
        if len(selected_values) and not math.isnan(total):
            return total / len(selected_values)
    is_defined = values == values
    weights = weights * is_defined
    total = sum_along_axis(get_array_namespace(values).where(is_defined, values, 0) * weights)
    return Ratio(total, sum_along_axis(weights)).compute_quotient(empty_value)


def compute_class_average(
    ratio: Ratio,
    average: str | None,
    counts: Counts,
    class_mask: Values,
    zero_division: float,
    empty_mean: float = math.nan,
) -> Values:
    """Return scikit-learn's `average` over the classes in `class_mask`, or over all classes if it is True.

    A macro or weighted average with no weight is `empty_mean`. If that is NaN, a weighted one falls back to macro.
    """
    if average == "micro":
        numerator, denominator = (
            ratio if class_mask is True else (ratio.numerator * class_mask, ratio.denominator * class_mask)
        )
        return Ratio(sum_along_axis(numerator), sum_along_axis(denominator)).compute_quotient(zero_division)
    values = ratio.compute_quotient(zero_division)
    if average is None:
        return values
    result = compute_weighted_mean(
        values, class_mask if average == "macro" else counts.support * class_mask, empty_mean
    )
    if average == "macro" or not math.isnan(empty_mean):
        return result
    return get_array_namespace(values).where(result == result, result, compute_weighted_mean(values, class_mask))


def _compute_unit_scale(total: Values) -> Values:
    """Return the power of two that scales `total` to about 1, so that products of counts cannot overflow."""
    xp, total = get_array_namespace(total), total * 1.0
    return xp.exp2(-xp.floor(xp.log2(total + (total == 0))))


def _rescale_counts(counts: Counts) -> Counts:
    scale = _compute_unit_scale(counts.support.sum(-1))[..., None]
    return Counts(*(count * scale for count in (counts.tp, counts.fp, counts.fn, counts.tn, counts.unanswered)))


def compute_mcc(counts: Counts) -> Values:
    """Return the correlation of predictions and targets, or 0 if either is constant."""
    scaled = _rescale_counts(counts)
    # Unanswered samples form an extra predicted class, whose term is their count times the answered count.
    prediction_variance = (scaled.predicted * (scaled.tn + scaled.fn + scaled.unanswered)).sum(-1)
    denominator = prediction_variance**0.5 * (scaled.support * (scaled.tn + scaled.fp)).sum(-1) ** 0.5
    return Ratio((scaled.tp * scaled.tn - scaled.fp * scaled.fn).sum(-1), denominator).compute_quotient(0.0).clip(-1, 1)


def compute_kappa(counts: Counts) -> Values:
    """Return 1 minus the ratio of observed errors to the errors expected by chance."""
    scaled = _rescale_counts(counts)
    expected_errors = (scaled.support * (scaled.tn + scaled.fn)).sum(-1)
    return 1 - Ratio(scaled.fn.sum(-1) * scaled.support.sum(-1), expected_errors).compute_quotient()


def compute_weighted_kappa(matrix: Values, power: int) -> Values:
    """Return kappa where an error costs the distance between the two class indices, raised to `power`."""
    matrix = matrix * _compute_unit_scale(matrix.sum((-2, -1)))[..., None, None]
    # A range on the device of `matrix`.
    class_indices = get_array_namespace(matrix).ones_like(matrix.reshape(-1, matrix.shape[-1])[0]).cumsum(0)
    class_count = matrix.shape[-2]
    costs = abs(class_indices[:class_count, None] - class_indices) ** power
    # A missing prediction has the maximum cost.
    costs[:, class_count:] = get_array_namespace(costs).amax(costs[:, :class_count], -1)[:, None]
    expected_errors = ((matrix.sum(-1)[..., None] * matrix.sum(-2)[..., None, :]) * costs).sum((-2, -1))
    return 1 - Ratio((matrix * costs).sum((-2, -1)) * matrix.sum((-2, -1)), expected_errors).compute_quotient()


def normalize_matrix(matrix: Values, normalize: str | None) -> Values:
    """Divide `matrix` by its row sums ("true"), column sums ("pred") or total ("all")."""
    if normalize is None:
        return matrix
    axes = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}[normalize]
    return Ratio(matrix, matrix.sum(axes, keepdims=True)).compute_quotient(0.0)
