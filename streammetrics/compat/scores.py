"""Scores of each class, under torchmetrics' names."""

from typing import Any

from streammetrics.compat.counted import AveragedMetric, CountedMetric
from streammetrics.compat.tables import CountTable, TorchmetricsTables, TorchmetricsWholeRows
from streammetrics.core.accumulator import Accumulator
from streammetrics.inputs import checks
from streammetrics.results import formulas
from streammetrics.results.formulas import Counts, Ratio, Values, get_array_namespace


def _compute_accuracy(counts: Counts, task: str) -> Ratio:
    return formulas.compute_recall(counts) if task == "multiclass" else formulas.compute_binary_accuracy(counts)


class _Accuracy(AveragedMetric):
    """The fraction of predictions that are correct. For each of several classes, that is its recall."""

    _top_k_needs_support = True

    def _compute_ratio(self, counts: Counts) -> Ratio:
        return _compute_accuracy(counts, self.task)


class _HammingDistance(AveragedMetric):
    """The fraction of predictions that are incorrect."""

    _undefined_value = 1.0

    def _compute_ratio(self, counts: Counts) -> Ratio:
        correct, total = _compute_accuracy(counts, self.task)
        return Ratio(total - correct, total)


class _Precision(AveragedMetric):
    """The fraction of predicted positives that are correct."""

    _supports_zero_division = _top_k_needs_support = True
    _compute_ratio = staticmethod(formulas.compute_precision)


class _Recall(AveragedMetric):
    """The fraction of positives that are predicted positive."""

    _supports_zero_division = _top_k_needs_support = True
    _compute_ratio = staticmethod(formulas.compute_recall)


class _F1Score(AveragedMetric):
    """The harmonic mean of precision and recall."""

    _supports_zero_division = True
    _compute_ratio = staticmethod(formulas.compute_f1)


class _FBetaScore(AveragedMetric):
    """A weighted harmonic mean of precision and recall."""

    _supports_zero_division = True

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        checks.check_number("beta", self.beta, 0)
        return super()._create_accumulators()

    def _compute_ratio(self, counts: Counts) -> Ratio:
        return formulas.compute_fbeta(counts, float(self.beta))


class _Specificity(AveragedMetric):
    """The fraction of negatives that are predicted negative."""

    _compute_ratio = staticmethod(formulas.compute_specificity)


class _NegativePredictiveValue(AveragedMetric):
    """The fraction of predicted negatives that are correct."""

    _supports_zero_division = _top_k_needs_support = True
    _compute_ratio = staticmethod(formulas.compute_npv)


class _JaccardIndex(AveragedMetric):
    """The intersection of the predicted and the true positives, over their union."""

    _supports_zero_division = True
    _compute_ratio = staticmethod(formulas.compute_jaccard)

    def _get_class_mask(self, counts: Counts) -> Values:
        if self.task != "multiclass":
            return True
        class_mask = counts.seen
        if self.ignore_index is not None and self.ignore_index >= 0:
            class_mask[..., self.ignore_index : self.ignore_index + 1] = False
        return class_mask


class _StatScores(CountedMetric):
    """The true positives, false positives, true negatives, false negatives and support, along the last axis."""

    def _compute_value(self, table: CountTable) -> Values:
        counts = table.counts
        stats = get_array_namespace(table.body).stack([counts.tp, counts.fp, counts.tn, counts.fn, counts.support], -1)
        if self.average is None or self.average == "none":
            return stats.squeeze() if self.task == "binary" else stats
        if self.average == "micro":
            return stats.sum(-2)
        return formulas.compute_weighted_mean(
            stats.swapaxes(-1, -2), counts.support[..., None, :] if self.average == "weighted" else True
        )


class _ExactMatch(CountedMetric):
    """The fraction of rows with no incorrect prediction."""

    def _get_global_accumulator_class(self) -> type[TorchmetricsTables]:
        return TorchmetricsWholeRows if self.task == "multiclass" else TorchmetricsTables

    def _compute_value(self, table: CountTable) -> Values:
        if self.task == "multilabel":
            return Ratio(table.exact_match_counts[..., 1], table.exact_match_counts.sum(-1)).compute_quotient(0.0)
        if self.multidim_average == "samplewise":
            return (table.counts.fn.sum(-1) == 0) * 1.0
        return formulas.compute_recall(table.counts).compute_quotient(0.0)[0]


class BinaryAccuracy(_Accuracy): ...


class MulticlassAccuracy(_Accuracy): ...


class MultilabelAccuracy(_Accuracy): ...


class BinaryHammingDistance(_HammingDistance): ...


class MulticlassHammingDistance(_HammingDistance): ...


class MultilabelHammingDistance(_HammingDistance): ...


class BinaryPrecision(_Precision): ...


class MulticlassPrecision(_Precision): ...


class MultilabelPrecision(_Precision): ...


class BinaryRecall(_Recall): ...


class MulticlassRecall(_Recall): ...


class MultilabelRecall(_Recall): ...


class BinaryF1Score(_F1Score): ...


class MulticlassF1Score(_F1Score): ...


class MultilabelF1Score(_F1Score): ...


class BinaryFBetaScore(_FBetaScore): ...


class MulticlassFBetaScore(_FBetaScore): ...


class MultilabelFBetaScore(_FBetaScore): ...


class BinarySpecificity(_Specificity): ...


class MulticlassSpecificity(_Specificity): ...


class MultilabelSpecificity(_Specificity): ...


class BinaryNegativePredictiveValue(_NegativePredictiveValue): ...


class MulticlassNegativePredictiveValue(_NegativePredictiveValue): ...


class MultilabelNegativePredictiveValue(_NegativePredictiveValue): ...


class BinaryJaccardIndex(_JaccardIndex): ...


class MulticlassJaccardIndex(_JaccardIndex): ...


class MultilabelJaccardIndex(_JaccardIndex): ...


class BinaryStatScores(_StatScores): ...


class MulticlassStatScores(_StatScores): ...


class MultilabelStatScores(_StatScores): ...


class MulticlassExactMatch(_ExactMatch): ...


class MultilabelExactMatch(_ExactMatch): ...
