"""The confusion matrix and the scores computed from it, under torchmetrics' names."""

from typing import Any

from torchmetrics.utilities.plot import plot_confusion_matrix

from streammetrics.compat.counted import CountedMetric
from streammetrics.compat.signatures import check_optional_choice
from streammetrics.compat.tables import CountTable
from streammetrics.core.accumulator import Accumulator
from streammetrics.results import formulas
from streammetrics.results.formulas import Counts, Values, get_array_namespace


class _MatthewsCorrCoef(CountedMetric):
    """The correlation of predictions and targets, from -1 to 1. Several labels are pooled."""

    def _compute_value(self, table: CountTable) -> Values:
        if table.spec.target.size > 2:
            return formulas.compute_mcc(table.counts)
        counts = Counts.from_matrix(table.matrix.reshape(-1, 2, table.spec.width).sum(0))
        # With a single class, torchmetrics returns 1 if all predictions are correct and -1 if none is.
        has_correct, has_incorrect = counts.tp.sum() > 0, counts.fn.sum() > 0
        return get_array_namespace(table.body).where(
            has_correct & has_incorrect, formulas.compute_mcc(counts), 1.0 * has_correct - 1.0 * has_incorrect
        )


class _CohenKappa(CountedMetric):
    """The agreement of predictions and targets beyond chance: 1 at best, and 0 by chance."""

    weights: Any = None

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        self._needs_matrix = check_optional_choice("weights", self.weights, "linear", "quadratic") is not None
        return super()._create_accumulators()

    def _compute_value(self, table: CountTable) -> Values:
        if self.task == "multiclass" and self.weights in {None, "none"}:
            return formulas.compute_kappa(table.counts)
        return formulas.compute_weighted_kappa(table.matrix, 2 if self.weights == "quadratic" else 1)


class _ConfusionMatrix(CountedMetric):
    """The sample counts by true class (rows) and predicted class (columns). Multilabel has one matrix per label."""

    _needs_matrix = True

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        check_optional_choice("normalize", self.normalize, "true", "pred", "all")
        return super()._create_accumulators()

    def _compute_value(self, table: CountTable) -> Values:
        # `* 1` copies, since other metrics may not have added this batch's table to their totals yet.
        return formulas.normalize_matrix(table.matrix * 1, None if self.normalize == "none" else self.normalize)

    def plot(self, val: Any = None, ax: Any = None, add_text: bool = True, labels: Any = None, cmap: Any = None) -> Any:
        """Plot the matrix `val`, by default that of `compute()`. Return the figure and its axes."""
        return plot_confusion_matrix(self.compute() if val is None else val, ax, add_text, labels, cmap)


class BinaryMatthewsCorrCoef(_MatthewsCorrCoef): ...


class MulticlassMatthewsCorrCoef(_MatthewsCorrCoef): ...


class MultilabelMatthewsCorrCoef(_MatthewsCorrCoef): ...


class BinaryCohenKappa(_CohenKappa): ...


class MulticlassCohenKappa(_CohenKappa): ...


class BinaryConfusionMatrix(_ConfusionMatrix): ...


class MulticlassConfusionMatrix(_ConfusionMatrix): ...


class MultilabelConfusionMatrix(_ConfusionMatrix): ...
