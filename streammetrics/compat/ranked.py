"""ROC and precision-recall curves and their areas, under torchmetrics' names."""

import math
import warnings
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor
from torchmetrics import classification
from torchmetrics.utilities.compute import interp

from streammetrics.compat.counted import READ_ONLY_MESSAGE
from streammetrics.compat.score_type_detection import ScoreTypeDetectingMetric, compute_batch_store
from streammetrics.compat.signatures import check_optional_choice
from streammetrics.compat.tables import count_non_probabilities
from streammetrics.core.accumulator import Accumulator
from streammetrics.curves import BinaryCurves, MulticlassCurves, MultilabelCurves
from streammetrics.definitions.curves import MAX_BYTES
from streammetrics.inputs import checks
from streammetrics.kernels.devices import to_tensor
from streammetrics.kernels.spec import Array
from streammetrics.results import formulas
from streammetrics.results.curves import CurvesResult
from streammetrics.results.steps import Steps, compute_device_areas

UNDEFINED_MESSAGE = (
    "{name} is NaN where the samples have no positives, or for AUROC no negatives. Compute it over all samples, and "
    "not for each batch or resample. For a confidence interval, use interval() on the result of streammetrics' curves."
)
CURVE_CLASSES: dict[str, Any] = {"binary": BinaryCurves, "multiclass": MulticlassCurves, "multilabel": MultilabelCurves}


class RankingMetric(ScoreTypeDetectingMetric):
    """Stores every score up to `max_bytes`, even with `thresholds`, which only select the evaluation points."""

    _supported_averages: ClassVar[tuple[str, ...]]

    thresholds: Any = None
    normalization: str | None = "sigmoid"
    max_bytes = MAX_BYTES

    @classmethod
    def _get_extra_keywords(cls) -> dict[str, Any]:
        return super()._get_extra_keywords() | {"max_bytes": MAX_BYTES}

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        check_optional_choice("average", self.average, *self._supported_averages)
        checks.check_choice("normalization", self.normalization, "sigmoid", None)
        vars(self)["thresholds"] = _parse_thresholds(self.thresholds)
        # Logits and probabilities need different bins, even where they rank the samples identically.
        return self._create_score_type_accumulators(CURVE_CLASSES[self.task], max_bytes=self.max_bytes)

    def _to_probability_result(self, result: CurvesResult) -> "ProbabilityCurvesResult":
        return ProbabilityCurvesResult(result, self.thresholds, self.normalization is not None)

    # Users' subclasses read torchmetrics' states in their own `compute`.

    def __getattr__(self, name: str) -> Any:
        if name not in (("preds", "target") if vars(self).get("thresholds") is None else ("confmat",)):
            return super().__getattr__(name)
        result = self._compute_result(
            lambda accumulator: accumulator.compute(sync=self._is_synced, group=self.process_group)
        )
        result, is_pooled = self._to_probability_result(result), self.task == "multiclass" and self.average == "micro"
        if name == "confmat":
            columns = range(self.num_classes or 1)
            curves = [columns] if is_pooled else [[column] for column in columns]
            tables = np.stack([result._compute_confusion_matrices(self.thresholds, *curve) for curve in curves], 1)
            return self._to_tensor(tables[:, 0] if is_pooled or self.task == "binary" else tables, self.device)
        if not result.exact:
            raise ValueError(f"{name} cannot be read, since the scores were binned to fit max_bytes. Raise max_bytes.")
        scores, targets = (to_tensor(table).to(self.device, copy=True) for table in result._stored_rows[:2])
        values = result._to_probabilities(scores) if name == "preds" else targets.long()
        if self.task == "multilabel":
            return _ReadOnlyList([values if name == "preds" else values.where(values >= 0, self.ignore_index or 0)])
        values = values[targets[:, 0] >= 0]
        if is_pooled or self.task == "binary":
            return _ReadOnlyList([values.flatten()])
        return _ReadOnlyList([values if name == "preds" else values.argmax(1)])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "confmat":
            raise AttributeError(READ_ONLY_MESSAGE.format(name=name))
        super().__setattr__(name, value)


class _ReadOnlyList(list[Tensor]):
    def _reject_mutation(self, *arguments: Any) -> NoReturn:
        raise AttributeError(READ_ONLY_MESSAGE.format(name="This state"))

    append = extend = insert = __iadd__ = _reject_mutation


def _parse_thresholds(thresholds: Any) -> Tensor | None:
    if thresholds is None or (isinstance(thresholds, Tensor) and thresholds.ndim == 1 and len(thresholds)):
        return thresholds
    if isinstance(thresholds, list | tuple) and thresholds:
        return torch.tensor(
            [checks.check_number("thresholds", threshold, 0, 1) for threshold in thresholds], device="cpu"
        )
    return torch.linspace(0, 1, checks.check_integer("thresholds", thresholds, 2), device="cpu")


def _count_steps_reached(steps: Steps, thresholds: Tensor) -> Array:
    return np.searchsorted(-steps.min_scores, -thresholds.numpy(force=True).astype(float), side="right")


class ProbabilityCurvesResult(CurvesResult):
    """A result whose step scores are probabilities, rounded down to `thresholds` if those are given."""

    _rounding_thresholds: Array | None  # -inf, then the distinct thresholds in ascending order
    _converts_scores: bool

    def __init__(self, result: CurvesResult, thresholds: Tensor | None, converts_scores: bool) -> None:
        super().__init__(result._schema, result._header, result._body, result._stored_rows)
        rounding_thresholds = (
            None if thresholds is None else np.unique(np.r_[-np.inf, thresholds.numpy(force=True).astype(float)])
        )
        self._set_attributes(_rounding_thresholds=rounding_thresholds, _converts_scores=converts_scores)

    @property
    def _reads_areas_from_rows(self) -> bool:
        return False

    def _to_probabilities(self, scores: Tensor) -> Tensor:
        if self._converts_scores and self._schema.scores in {"logits", "log_softmax"}:
            return scores.sigmoid() if self._schema.scores == "logits" else scores.exp()
        return scores

    def _compute_confusion_matrices(self, thresholds: Tensor, *columns: int) -> Array:
        """Return the pooled confusion matrix of `columns` at each of `thresholds`, with true classes in rows."""
        steps = self._compute_host_steps(*columns)
        step_counts = _count_steps_reached(steps, thresholds)
        totals = [np.r_[0, counts.cumsum()] for counts in (steps.negative_counts, steps.positive_counts)]
        return np.array([[counts[-1] - counts[step_counts], counts[step_counts]] for counts in totals]).transpose(
            2, 0, 1
        )

    def _compute_host_steps(self, *columns: int) -> Steps:
        steps = super()._compute_host_steps(*columns)
        min_scores = self._to_probabilities(to_tensor(steps.min_scores.copy())).numpy()
        if self._rounding_thresholds is None or not len(min_scores):
            return Steps(min_scores, min_scores, steps.positive_counts, steps.negative_counts)
        rounded_scores = self._rounding_thresholds[
            np.searchsorted(self._rounding_thresholds, min_scores, side="right") - 1
        ]
        start_indices = np.flatnonzero(np.r_[True, rounded_scores[1:] != rounded_scores[:-1]])
        positive_counts, negative_counts = (
            np.add.reduceat(counts, start_indices, dtype=counts.dtype)
            for counts in (steps.positive_counts, steps.negative_counts)
        )
        min_scores = rounded_scores[start_indices]
        return Steps(min_scores, min_scores, positive_counts, negative_counts)


class _Area(RankingMetric):
    _score_method_name: ClassVar[str]  # the method of `CurvesResult`
    _supported_averages = ("macro", "weighted", "micro")

    max_fpr: float | None = None

    def _create_accumulators(self) -> list[Accumulator[Any]]:
        if self.task == "multiclass":
            check_optional_choice("average", self.average, "macro", "weighted")
        if self.max_fpr is not None and checks.check_number("max_fpr", self.max_fpr, 0, 1) == 0:
            raise ValueError("max_fpr is 0, so the area is empty. Use a rate above 0, such as 0.1.")
        return super()._create_accumulators()

    def _compute_value(self, result: CurvesResult, device: torch.device) -> Tensor:
        if self.thresholds is not None:
            result = self._to_probability_result(result)
        fpr_options = {} if self.max_fpr is None else {"max_fpr": self.max_fpr}
        value = getattr(result, self._score_method_name)(
            None if self.average == "none" else self.average, **fpr_options
        )
        if (math.isnan(value) if isinstance(value, float) else np.isnan(value).any()) and result.n:
            warnings.warn(UNDEFINED_MESSAGE.format(name=type(self).__name__), stacklevel=4)
        return self._to_tensor(np.float64(value), device)

    def _score_batch_on_device(self, preds: Tensor, target: Tensor) -> Tensor | None:
        if self.thresholds is not None or self.max_fpr is not None:
            return None
        stores = [compute_batch_store(accumulator, preds, target) for accumulator in self.accumulators]
        if any(len(store.chunks) != 1 for store in stores):  # The batch is empty, or was binned.
            return None
        column_tables = [
            store._definition.to_one_vs_rest(tables) for store in stores for tables in store.iterate_tables()
        ]
        scores, targets, _ = map(to_tensor, column_tables[0])
        if len(stores) > 1:  # If every score is a probability, both stores have skipped the same samples.
            are_logits = count_non_probabilities([store.header.get_batch_counts() for store in stores]) > 0
            scores = torch.where(to_tensor(are_logits), scores, to_tensor(column_tables[1][0]))
        if self.average == "micro":
            scores, targets = scores.reshape(-1, 1), targets.reshape(-1, 1)
        average_precision, auroc, positive_counts = compute_device_areas(scores, targets, None, 1.0, to_host=False)
        values = auroc if self._score_method_name == "auroc" else average_precision
        if self.average in {"macro", "weighted"}:
            values = formulas.compute_weighted_mean(values, positive_counts if self.average == "weighted" else True)
        return self._to_tensor(values.squeeze())


class _AUROC(_Area):
    """The area under the ROC curve: the probability that a positive scores higher than a negative."""

    _score_method_name = "auroc"


class _AveragePrecision(_Area):
    """The mean of the precision at each positive."""

    _score_method_name = "average_precision"


class _Curve(RankingMetric):
    _supported_averages = ("macro", "micro")
    _has_descending_thresholds: ClassVar[bool]  # whether the thresholds are returned in descending order

    def _compute_points(self, steps: Steps, step_counts: Array | None) -> tuple[Array, Array, Array]:
        """Return x, y and thresholds. With fixed thresholds, `step_counts` has the steps at or above each, in order."""
        raise NotImplementedError

    def _compute_curve(self, steps: Steps, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        step_counts = None if self.thresholds is None else _count_steps_reached(steps, self.thresholds)
        x, y, thresholds = self._compute_points(steps, step_counts)
        if self.thresholds is None:
            output_thresholds = to_tensor(thresholds.copy())
        else:
            output_thresholds = self.thresholds.flip(0) if self._has_descending_thresholds else self.thresholds.clone()
        return self._to_tensor(x.copy(), device), self._to_tensor(y.copy(), device), output_thresholds.to(device)

    def _compute_value(self, result: CurvesResult, device: torch.device) -> Any:
        result, columns = self._to_probability_result(result), range(self.num_classes or 1)
        if self.task == "binary" or self.average == "micro":
            return self._compute_curve(result._compute_host_steps(*columns), device)
        xs, ys, thresholds = map(
            list,
            zip(*(self._compute_curve(result._compute_host_steps(column), device) for column in columns), strict=True),
        )
        if self.average == "macro":  # Interpolate each class's curve at the x values of all classes.
            x = torch.cat(xs).sort().values
            interpolated_ys = torch.stack([interp(x, *curve) for curve in zip(xs, ys, strict=True)])
            is_defined = torch.stack([~y.isnan().any() for y in ys])
            return (
                x,
                interpolated_ys[is_defined].mean(0),
                torch.cat(thresholds).sort(descending=self._has_descending_thresholds).values,
            )
        return (xs, ys, thresholds) if self.thresholds is None else (torch.stack(xs), torch.stack(ys), thresholds[0])

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """Plot a curve, by default that of `compute()`, with the arguments of torchmetrics' `plot`."""
        torchmetrics_class = getattr(
            classification, self.task.title() + ("ROC" if self._has_descending_thresholds else "PrecisionRecallCurve")
        )
        return torchmetrics_class.plot(self, *args, **kwargs)


class _ROC(_Curve):
    """The false positive rates, the true positive rates and their descending thresholds."""

    _has_descending_thresholds = True

    def _compute_points(self, steps: Steps, step_counts: Array | None) -> tuple[Array, Array, Array]:
        fpr, tpr = steps.compute_rates()
        selection = slice(None) if step_counts is None else step_counts[::-1]
        return fpr[selection], tpr[selection], np.concatenate([np.ones(1, steps.min_scores.dtype), steps.min_scores])


class _PrecisionRecallCurve(_Curve):
    """The precisions, the recalls and their ascending thresholds. A last point, (1, 0), has no threshold."""

    _has_descending_thresholds = False

    def _compute_points(self, steps: Steps, step_counts: Array | None) -> tuple[Array, Array, Array]:
        precision, recall = (
            np.r_[np.nan, formulas.compute_precision(steps.compute_counts()).compute_quotient()],
            steps.compute_rates()[1],
        )
        selection = slice(None, 0, -1) if step_counts is None else step_counts
        return np.r_[precision[selection], 1], np.r_[recall[selection], 0], steps.min_scores[::-1]


class BinaryAUROC(_AUROC): ...


class MulticlassAUROC(_AUROC): ...


class MultilabelAUROC(_AUROC): ...


class BinaryAveragePrecision(_AveragePrecision): ...


class MulticlassAveragePrecision(_AveragePrecision): ...


class MultilabelAveragePrecision(_AveragePrecision): ...


class BinaryROC(_ROC): ...


class MulticlassROC(_ROC): ...


class MultilabelROC(_ROC): ...


class BinaryPrecisionRecallCurve(_PrecisionRecallCurve): ...


class MulticlassPrecisionRecallCurve(_PrecisionRecallCurve): ...


class MultilabelPrecisionRecallCurve(_PrecisionRecallCurve): ...
