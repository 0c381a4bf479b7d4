"""The result of the curve accumulators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import astuple
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np
from torch import Tensor

from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes, Name
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.options import to_score_unit, validate_thresholds
from streammetrics.kernels.counter_view import CounterView, Values, get_body
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.spec import FLOAT64_FLAG, WEIGHTED_FLAG, Array, Bins, CountSpec, Labels, ThresholdSpec
from streammetrics.results import curve_intervals, formulas, thresholds
from streammetrics.results.base import BaseResult, declare_score, materialize_iterators
from streammetrics.results.classification import BinaryResult, LabelSelection, MultilabelResult, Result, Schema
from streammetrics.results.report import Report, build_truncated_rows, format_count
from streammetrics.results.selection import ReportLayout
from streammetrics.results.steps import Steps, compute_bin_ranges, compute_column_areas
from streammetrics.results.uncertainty import ResamplingSettings

ScalarAverage: TypeAlias = Literal["macro", "micro", "weighted"]
Average: TypeAlias = ScalarAverage | None
AP_INDEX, AUROC_INDEX = 0, 1
ROUNDING_TOLERANCE = 1e-12


class CurvesSchema(NamedTuple):
    """The metadata needed to interpret stored scores or their histogram."""

    classes: Classes
    ignored: int | None  # the index of the class that is also the ignore_index
    scores: str  # as declared, or "log_softmax" for multiclass logits
    bins: Bins
    columns: int  # 0 for a binary problem

    def make_spec(self, **settings: Any) -> CountSpec:
        """Return the spec that counts each column against targets of 0 and 1."""
        return CountSpec(Labels(2), Labels(2), columns=self.columns, **settings)


class PRCurve(NamedTuple):
    """Precision and recall at each of the ascending `thresholds`. The three arrays have one length."""

    precision: Array
    recall: Array
    thresholds: Array


class ROCCurve(NamedTuple):
    """The false and true positive rates at each of the descending `thresholds`, from the origin at infinity."""

    fpr: Array
    tpr: Array
    thresholds: Array


class CurvesResult(BaseResult):
    """What `BinaryCurves`, `MulticlassCurves` and `MultilabelCurves` compute: the scores at every threshold.

    With several classes, each is ranked against the rest. A method then gives one value for each class,
    unless it averages or is given a `label`. Scores that were counted on a GPU are read there, and the result
    holds that memory for as long as it lives. A pickled copy is on the host.

    >>> import streammetrics as sm
    >>> curves = sm.BinaryCurves()
    >>> curves.update([0.2, 0.45, 0.6, 0.65], [0, 1, 0, 1])
    >>> result = curves.compute()
    >>> result.auroc(), result.best_threshold(), result.at(0.45).f1()
    (0.75, 0.45, 0.8)
    """

    _schema: CurvesSchema
    _body: Array  # the histogram, if the scores are binned
    _stored_rows: tuple[Values, ...]  # otherwise (scores, truth, weight), as arrays or as device tensors

    def __init__(self, schema: CurvesSchema, header: Array, body: Array, tables: tuple[Values, ...]) -> None:
        self._set_attributes(_schema=schema, _header=header, _body=body, _stored_rows=tables)

    @cached_property
    def _host_rows(self) -> tuple[Array, ...]:
        """The stored rows as NumPy arrays."""
        return tuple(map(to_host_array, self._stored_rows))

    def _to_pickle_fields(self) -> dict[str, Any]:
        schema = self._schema._replace(classes=self._schema.classes.setting, bins=astuple(self._schema.bins))  # type: ignore[arg-type]
        return schema._asdict() | {"header": self._header, "body": self._body, "kept": self._host_rows}

    def _restore_fields(self, **fields: Any) -> None:
        arrays = [fields.pop(name) for name in ("header", "body", "kept")]
        fields |= {"classes": Classes(fields["classes"], min_count=1), "bins": Bins(*fields["bins"])}
        CurvesResult.__init__(self, CurvesSchema(**fields), *arrays)

    @property
    def exact(self) -> bool:
        """Whether every score is stored. If not, the bounds give the maximum binning error of a value."""
        return bool(self._stored_rows)

    @property
    def classes(self) -> list[Name]:
        """The classes' names, in order."""
        return list(self._schema.classes.names)

    @property
    def n(self) -> float:
        """How many samples were counted, or their total weight. A multilabel row counts once."""
        if not self.exact:
            counts = self._histogram.exact_match_counts if self._schema.columns else self._histogram_tables
        else:
            (_, truth, weight), xp = self._stored_rows, formulas.get_array_namespace(self._stored_rows[0])
            counts = xp.amax(xp.where(truth >= 0, weight, 0), 1) if weight.shape[1] else (truth >= 0).any(1)
        return counts.sum().item()  # type: ignore[no-any-return]

    def _count_elements(self) -> float:
        """Return the number of scores counted over all columns, for unweighted rows."""
        return ((self._stored_rows[1] >= 0) if self.exact else self._histogram_tables).sum().item()  # type: ignore[no-any-return]

    @property
    def _column_count(self) -> int:
        return self._schema.columns or 1

    @property
    def _column_names(self) -> list[Name]:
        """The class name of each column. A binary problem has one column, for the positive class."""
        return self.classes[-self._column_count :]

    @property
    def _histogram(self) -> CounterView:
        return CounterView(self._schema.make_spec(bins=self._schema.bins), self._body)

    @property
    def _histogram_tables(self) -> Array:
        """The histogram, shaped (columns, truth, bins)."""
        return self._histogram.matrix.reshape(self._column_count, 2, -1)  # type: ignore[no-any-return]

    def _select_columns(self, labels: LabelSelection) -> list[int]:
        """Return the column indices that `labels` selects."""
        if labels is None:
            return list(range(self._column_count))
        selected_columns = self._schema.classes.select_indices(labels)
        if self._schema.columns:
            return selected_columns
        if selected_columns != [1]:
            raise ValueError(
                f"labels is {labels!r}, but a binary problem has only the positive class's curve. Omit labels."
            )
        return [0]

    def _map_columns(self, label: Name | None, compute_column: Callable[[int], Any]) -> Any:
        """Call `compute_column` on the column of `label` or the only column, or else return a list over all columns."""
        if not self._schema.columns:
            if label is not None:
                raise ValueError(f"label is {label!r}, but a binary problem has only the positive class's curve.")
            return compute_column(0)
        if label is None:
            return [compute_column(column) for column in range(self._column_count)]
        return compute_column(self._select_columns([label])[0])

    def _compute_host_steps(self, *columns: int) -> Steps:
        """Return the curve of `columns`, pooled if there are several, on the host."""
        return self._compute_device_steps(*columns).to_host()

    def _compute_device_steps(self, *columns: int) -> Steps:
        """Return the curve of `columns`, pooled if there are several, on the device of the stored rows."""
        if not self.exact:
            return Steps.from_histogram(
                self._histogram_tables[list(columns)].sum(0), self._schema.bins, bool(self._header[FLOAT64_FLAG])
            )
        return Steps.from_scores(*self._pool_rows(list(columns)))

    def _pool_rows(self, columns: list[int]) -> tuple[Values, Values, Values | None]:
        """Return the scores, truth and optional weights of `columns`, each flattened to a vector."""
        scores, truth, weight = self._stored_rows
        weights = formulas.get_array_namespace(weight).broadcast_to(weight, scores.shape) if weight.shape[1] else None
        return (
            _flatten_columns(scores, columns),
            _flatten_columns(truth, columns),
            None if weights is None else _flatten_columns(weights, columns),
        )

    @property
    def _reads_areas_from_rows(self) -> bool:
        """Whether areas are computed directly from the stored rows, instead of each column's `Steps`."""
        return self.exact and (isinstance(self._stored_rows[0], Tensor) or not self._stored_rows[2].shape[1])

    def _compute_column_areas(self, max_fpr: float) -> tuple[Array, Array]:
        """Return `Steps.compute_areas` of each column along a last axis, and each column's positive count."""
        if self._reads_areas_from_rows:
            scores, truth, weight = self._stored_rows
            return compute_column_areas(scores, truth, weight if weight.shape[1] else None, max_fpr)
        areas, support = np.empty((2, 3, self._column_count)), np.empty(self._column_count)
        for column in range(self._column_count):
            steps = self._compute_host_steps(column)
            areas[..., column] = steps.compute_areas(bool(self._header[WEIGHTED_FLAG]), max_fpr)
            support[column] = steps.positive_counts.sum()
        return areas, support

    @cached_property
    def _areas_and_support(self) -> tuple[Array, Array]:
        return self._compute_column_areas(1.0)

    def _select_pooled_columns(self, labels: LabelSelection) -> list[int]:
        return [
            column for column in self._select_columns(labels) if labels is not None or column != self._schema.ignored
        ]

    def _compute_pooled_areas(self, labels: LabelSelection, max_fpr: float) -> Array:
        columns = self._select_pooled_columns(labels)
        if self._reads_areas_from_rows:
            scores, truth, weight = self._pool_rows(columns)
            return compute_column_areas(
                scores[:, None], truth[:, None], None if weight is None else weight[:, None], max_fpr
            )[0][..., 0]
        return self._compute_host_steps(*columns).compute_areas(bool(self._header[WEIGHTED_FLAG]), max_fpr)

    @cached_property
    def _micro_areas(self) -> Array:
        return self._compute_pooled_areas(None, 1.0)

    def _compute_area_with_bounds(
        self, area_index: int, average: Average, labels: LabelSelection = None, max_fpr: float | None = None
    ) -> list[Any]:
        """Return [value, lower bound, upper bound] of the area at `area_index`."""
        checks.check_choice("average", average, "macro", "micro", "weighted", None)
        fpr_limit = _parse_max_fpr(max_fpr)
        if average == "micro" and self._schema.columns:
            components = (
                self._micro_areas
                if labels is None and fpr_limit == 1
                else self._compute_pooled_areas(labels, fpr_limit)
            )[area_index]
        else:
            areas, support = self._areas_and_support if fpr_limit == 1 else self._compute_column_areas(fpr_limit)
            selected_columns = slice(None) if labels is None else self._select_columns(labels)
            components, support = areas[area_index][..., selected_columns], support[..., selected_columns]
            if not self._schema.columns:
                components = components[..., 0]
            elif average is not None:
                components = formulas.compute_weighted_mean(components, support if average == "weighted" else 1.0)
        value, lower_margin, upper_margin = components
        values = np.array([value, value - lower_margin, value + upper_margin])
        if fpr_limit < 1:  # McClish's standardisation gives chance 0.5 and a perfect ranking 1.
            chance_area = fpr_limit**2 / 2
            values = (1 + (values - chance_area) / (fpr_limit - chance_area)) / 2
        if not self.exact:
            values[1] -= ROUNDING_TOLERANCE
            values[2] += ROUNDING_TOLERANCE
        values = values.clip(0, 1)
        return list(values) if value.ndim else values.tolist()

    @overload
    def average_precision(self, average: ScalarAverage = "macro", labels: LabelSelection = None) -> float: ...
    @overload
    def average_precision(self, average: None, labels: LabelSelection = None) -> Array: ...
    @declare_score(higher_is_better=True)
    def average_precision(self, average: Average = "macro", labels: LabelSelection = None) -> Any:
        """The mean of the precision at each positive. It is NaN, and left out of averages, for a class with none.

        Args:
            average: "macro" is the mean over classes, "weighted" weights them by their positives, "micro" pools
                them into one curve, and None gives an array. A binary problem always gives one float.
            labels: The classes to cover, in order; all of them by default.
        """
        return self._compute_area_with_bounds(AP_INDEX, average, labels)[0]

    @overload
    def auroc(
        self, average: ScalarAverage = "macro", labels: LabelSelection = None, *, max_fpr: float | None = None
    ) -> float: ...
    @overload
    def auroc(self, average: None, labels: LabelSelection = None, *, max_fpr: float | None = None) -> Array: ...
    @declare_score(higher_is_better=True)
    def auroc(self, average: Average = "macro", labels: LabelSelection = None, *, max_fpr: float | None = None) -> Any:
        """The probability that a positive outranks a negative. A class without both is NaN, and not averaged.

        Args:
            average: "macro" is the mean over classes, "weighted" weights them by their positives, "micro" pools
                them into one curve, and None gives an array. A binary problem always gives one float.
            labels: The classes to cover, in order; all of them by default.
            max_fpr: Takes only the area up to this false positive rate. As in scikit-learn, it is standardised
                so that chance is 0.5 and a perfect ranking is 1.
        """
        return self._compute_area_with_bounds(AUROC_INDEX, average, labels, max_fpr)[0]

    @overload
    def average_precision_bounds(
        self, average: ScalarAverage = "macro", labels: LabelSelection = None
    ) -> tuple[float, float]: ...
    @overload
    def average_precision_bounds(self, average: None, labels: LabelSelection = None) -> tuple[Array, Array]: ...
    def average_precision_bounds(self, average: Average = "macro", labels: LabelSelection = None) -> tuple[Any, Any]:
        """Lower and upper bounds on the unbinned value of `average_precision` with these arguments.

        They are equal while the result is exact. For the uncertainty of a small test set, use `interval`.
        """
        _, low, high = self._compute_area_with_bounds(AP_INDEX, average, labels)
        return low, high

    @overload
    def auroc_bounds(
        self, average: ScalarAverage = "macro", labels: LabelSelection = None, *, max_fpr: float | None = None
    ) -> tuple[float, float]: ...
    @overload
    def auroc_bounds(
        self, average: None, labels: LabelSelection = None, *, max_fpr: float | None = None
    ) -> tuple[Array, Array]: ...
    def auroc_bounds(
        self, average: Average = "macro", labels: LabelSelection = None, *, max_fpr: float | None = None
    ) -> tuple[Any, Any]:
        """Lower and upper bounds on the unbinned value of `auroc` with these arguments.

        They are equal while the result is exact. For the uncertainty of a small test set, use `interval`.
        """
        _, low, high = self._compute_area_with_bounds(AUROC_INDEX, average, labels, max_fpr)
        return low, high

    @overload
    def interval(
        self,
        score: str,
        level: float = 0.95,
        seed: int | None = 0,
        *,
        resamples: int = 1000,
        average: ScalarAverage = "macro",
        **arguments: Any,
    ) -> tuple[float, float]: ...
    @overload
    def interval(
        self,
        score: str,
        level: float = 0.95,
        seed: int | None = 0,
        *,
        resamples: int = 1000,
        average: None,
        **arguments: Any,
    ) -> tuple[Array, Array]: ...
    def interval(
        self, score: str, level: float = 0.95, seed: int | None = 0, *, resamples: int = 1000, **arguments: Any
    ) -> tuple[Any, Any]:
        """A confidence interval, `(low, high)`, for the score on the population that the rows were drawn from.

        It contains the score itself, and is NaN where the score is. Rows must be unweighted and independent, so
        pixels and tokens are rejected. Once scores are binned, so is an average over several classes.

        Args:
            score: "auroc" or "average_precision".
            level: The fraction of such intervals that should contain the true score.
            seed: Fixes the resamples. None draws new ones on each call.
            resamples: More make the bounds depend less on the seed.
            arguments: Passed to the score, such as `average`, `labels` or `max_fpr`.
        """
        return curve_intervals.compute_area_interval(
            self, score, materialize_iterators(arguments), ResamplingSettings.from_arguments(level, seed, resamples)
        )

    def _compute_thresholds(self, steps: Steps, selected_columns: slice = slice(None)) -> Array:
        """Return the threshold of each step in `step_slice`, in the unit that `at` accepts."""
        min_scores, next_scores = thresholds.compute_score_gaps(
            steps, self._schema.scores, not self.exact and bool(self._header[FLOAT64_FLAG])
        )
        return thresholds.find_separating_thresholds(
            min_scores[selected_columns], next_scores[selected_columns], self._schema.scores
        )

    @overload
    def pr_curve(self, label: Name) -> PRCurve: ...
    @overload
    def pr_curve(self, label: None = None) -> PRCurve | Any: ...
    def pr_curve(self, label: Name | None = None) -> Any:
        """A `PRCurve` with a point for each distinct score. With several classes and no `label`, a list of them."""

        def compute_column_curve(column: int) -> PRCurve:
            steps = self._compute_host_steps(column)
            counts = steps.compute_counts()
            precision, recall = (
                formulas.compute_precision(counts).compute_quotient(),
                formulas.compute_recall(counts).compute_quotient(),
            )
            return PRCurve(precision[::-1], recall[::-1], self._compute_thresholds(steps)[::-1])

        return self._map_columns(label, compute_column_curve)

    @overload
    def roc_curve(self, label: Name) -> ROCCurve: ...
    @overload
    def roc_curve(self, label: None = None) -> ROCCurve | Any: ...
    def roc_curve(self, label: Name | None = None) -> Any:
        """An `ROCCurve` with a point for each distinct score. With several classes and no `label`, a list of them."""

        def compute_column_curve(column: int) -> ROCCurve:
            steps = self._compute_host_steps(column)
            return ROCCurve(*steps.compute_rates(), np.r_[math.inf, self._compute_thresholds(steps)])

        return self._map_columns(label, compute_column_curve)

    @overload
    def best_threshold(
        self,
        beta: float = 1.0,
        *,
        min_precision: float | None = None,
        min_recall: float | None = None,
        min_specificity: float | None = None,
        label: Name,
    ) -> float: ...
    @overload
    def best_threshold(
        self,
        beta: float = 1.0,
        *,
        min_precision: float | None = None,
        min_recall: float | None = None,
        min_specificity: float | None = None,
        label: None = None,
    ) -> float | Any: ...
    def best_threshold(
        self,
        beta: float = 1.0,
        *,
        min_precision: float | None = None,
        min_recall: float | None = None,
        min_specificity: float | None = None,
        label: Name | None = None,
    ) -> Any:
        """The threshold with the best F-beta, or the best one that meets the minimums, in the unit that `at` takes.

        It is NaN for a class with no positives, and under `min_specificity` for one with no negatives. An
        unreachable minimum is an error. Scores on the rows that chose the threshold are optimistic, so test on others.

        Args:
            beta: How many times as important as precision recall is.
            min_precision: Asks for the best recall at this precision or more.
            min_recall: Asks for the best precision at this recall or more; with another minimum, the best F-beta.
            min_specificity: Asks for the best recall at this specificity or more.
            label: The class. With several classes and no `label`, the thresholds come as an array.
        """
        criterion = thresholds.ThresholdCriterion.from_arguments(
            beta, precision=min_precision, recall=min_recall, specificity=min_specificity
        )

        def find_column_threshold(column: int) -> float:
            steps = self._compute_device_steps(column)
            class_suffix = f" for {self._schema.classes.names[column]!r}" if self._schema.columns else ""
            best_index = criterion.find_best_step(steps.compute_counts(), class_suffix)
            if best_index is None:
                return math.nan
            steps = steps.to_host(
                slice(best_index, best_index + 2)
            )  # The threshold lies between this step and the next.
            [threshold] = self._compute_thresholds(steps, slice(1))
            if math.isnan(threshold):
                raise ValueError(
                    f"The best threshold{class_suffix} is at the score {steps.min_scores[0]:g}, which no "
                    "probability separates from the next score. "
                    'Use scores="raw", here and where the threshold is applied.'
                )
            return float(threshold)

        values = self._map_columns(label, find_column_threshold)
        return np.array(values) if isinstance(values, list) else values

    def at(self, threshold: Any) -> Result:
        """The result that `Binary`, or for several classes `Multilabel`, gives with this threshold.

        Args:
            threshold: One number, or one for each class, as `best_threshold` gives them. It is a probability
                unless the scores are "raw". Once scores are binned, it is rounded up to the next bin's edge.
        """
        schema, column_count = self._schema, self._schema.columns
        thresholds = validate_thresholds(threshold, schema.scores, schema.classes if column_count else None)
        score_thresholds = to_score_unit(np.array(thresholds), schema.scores)
        threshold_spec = ThresholdSpec(tuple(score_thresholds.tolist()), accepts_labels=False)
        if self.exact:
            scores, truth, weight = self._stored_rows
            batch = Batch(scores, truth, weight if weight.shape[1] else None)
            body = get_body(
                Dispatcher.from_class_index_spec(schema.make_spec(threshold_spec=threshold_spec))
                .compute_batch_counts(batch)
                .compute_total()
            )
        else:
            is_float64 = bool(self._header[FLOAT64_FLAG])
            is_predicted_positive = (
                compute_bin_ranges(schema.bins, is_float64)[0]
                >= (threshold_spec.as_float64 if is_float64 else threshold_spec.as_float32)[2:, None, None]
            )
            counters = CounterView(schema.make_spec(), body := np.zeros(schema.make_spec().body_size, self._body.dtype))
            tables = np.stack(
                [
                    self._histogram_tables.sum(-1, where=bin_mask)
                    for bin_mask in (~is_predicted_positive, is_predicted_positive)
                ],
                -1,
            )
            counters.matrix[:] = tables.reshape(counters.matrix.shape)
            counters.exact_match_counts[:] = self._histogram.exact_match_counts
        result_schema = Schema(schema.classes, schema.make_spec(), schema.ignored, whole_rows=self.exact)
        return (MultilabelResult if column_count else BinaryResult)(result_schema, self._header, body)

    def _get_report_layout(self) -> ReportLayout:
        if not self._schema.columns:
            return super()._get_report_layout()
        support, averages = self._areas_and_support[1], {"macro avg": "macro", "weighted avg": "weighted"}
        return ReportLayout(self.classes, support, support > 0, averages, support.sum())

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        (areas, support), names = self._areas_and_support, self._column_names
        rows = build_truncated_rows(
            lambda column: [names[column], *areas[:, 0, column], format_count(support[column])],
            areas[AP_INDEX, 0],
            support > 0,
            max_rows,
        )
        averages: tuple[ScalarAverage, ...] = ("macro", "weighted") if self._schema.columns else ()
        rows += [[""]] if averages else []
        for average in averages:
            rows.append(
                [f"{average} avg", self.average_precision(average), self.auroc(average), format_count(support.sum())]
            )
        if not self.exact:
            rows += zip(("at least", "at most"), self.average_precision_bounds(), self.auroc_bounds(), strict=True)  # type: ignore[arg-type]
        return Report.from_rows(["", "average precision", "AUROC", "support"], rows, digits)


def _flatten_columns(table: Values, columns: list[int]) -> Values:
    """Flatten `columns` of `table`, in the same order for every table. Selecting all columns does not copy."""
    if len(columns) == 1:
        return table[:, columns[0]]
    return (table if len(columns) == table.shape[1] else table[:, columns]).ravel()


def _parse_max_fpr(max_fpr: float | None) -> float:
    if max_fpr is None:
        return 1.0
    fpr_limit = checks.check_number("max_fpr", max_fpr, 0, 1, " For 10%, use 0.1.")
    if fpr_limit == 0:
        raise ValueError("max_fpr is 0, which leaves no area. Use a rate above 0, such as 0.1.")
    return fpr_limit
