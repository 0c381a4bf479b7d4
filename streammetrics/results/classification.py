"""The results of the classifiers: scores computed from immutable counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias, cast, overload

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Classes, Name
from streammetrics.kernels.counter_view import CounterView
from streammetrics.kernels.spec import Array, CountSpec, Labels
from streammetrics.results import formulas, per_sample
from streammetrics.results.base import BaseResult, append_protocol_docstring, declare_score, materialize_iterators
from streammetrics.results.case_resampling import compute_pooled_interval
from streammetrics.results.formulas import Counts, Formula, Ratio
from streammetrics.results.report import Report, build_truncated_rows, format_count, to_data_frame
from streammetrics.results.resampling import compute_row_interval
from streammetrics.results.selection import ReportLayout, ScoreRequest, ScoreSelection
from streammetrics.results.top_k import SCORE_NAMES as TOP_K_SCORE_NAMES
from streammetrics.results.top_k import TopKRatios
from streammetrics.results.uncertainty import ResamplingSettings

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped,unused-ignore]

ScalarAverage: TypeAlias = Literal["default", "macro", "micro", "weighted", "samples"]
Average: TypeAlias = ScalarAverage | None
LabelSelection: TypeAlias = Iterable[Name] | None

SUMMARY_SCORE_NAMES = ("precision", "recall", "f1")


class Schema(NamedTuple):
    """The metadata needed to interpret a body of counters."""

    classes: Classes
    spec: CountSpec  # the layout of the counters
    ignored: int | None = None  # the index of the class that is also the ignore_index
    per_sample: bool = False
    whole_rows: bool = True  # False for binned curves, which do not count fully correct multilabel rows
    label_top_k: tuple[int, ...] = ()  # the values of k whose `results.top_k` sums end a multilabel body


class Confusion(NamedTuple):
    """One confusion matrix entry: samples of class `true` were predicted as `predicted`, this many `times`."""

    true: Name
    predicted: Name
    times: float  # with weights, their total


class ClassScore(Protocol):
    """The arguments say how the classes' scores are chosen and combined:

    - `average`: "macro" weights the classes equally, "micro" pools their counts, and "weighted" weights by support.
      "samples" is the mean of the rows' own scores, and needs `per_sample=True`. None gives an array, with a value
      for each class. The default is macro, except that it is the positive class for `Binary`, and micro for `Spans`.
    - `labels`: the classes to score, spelled as in the targets. Rows of other classes still count as errors against
      them. Without it, a multiclass average covers the classes seen in the targets or the predictions.
    - `zero_division`: what a class scores when that would be 0 / 0. It is 0, 1, or NaN to leave the class out.
    """

    @overload
    def __call__(
        self, average: ScalarAverage = "default", labels: LabelSelection = None, zero_division: float = 0.0
    ) -> float: ...
    @overload
    def __call__(self, average: None, labels: LabelSelection = None, zero_division: float = 0.0) -> Array: ...


def declare_class_score(*, higher_is_better: bool) -> Callable[[Callable[..., Any]], ClassScore]:
    """Declare a per-class score in [0, 1], with the signature and argument documentation of `ClassScore`."""
    return lambda method: cast(
        ClassScore, declare_score(higher_is_better=higher_is_better)(append_protocol_docstring(ClassScore, method))
    )


class ClassScores(BaseResult):
    """The scores that need no true negatives, which the results of classifiers and of spans share.

    For resampling, the body may have leading axes, and then so does every score.
    """

    _default_average: ClassVar[str] = "macro"
    _task: ClassVar[str] = "spans"  # or "multiclass", "binary" or "multilabel"
    _schema: Schema
    _counters: CounterView
    _counts: Counts
    _cases: ClassScores | None = None  # from `PerCase`: the same counts, with a leading axis of cases

    def __init__(self, schema: Schema, header: Array, body: Array) -> None:
        counters = CounterView(schema.spec, body)
        self._set_attributes(_schema=schema, _header=header, _counters=counters, _counts=self._extract_counts(counters))

    def _to_pickle_fields(self) -> dict[str, Any]:
        schema, spec = self._schema, self._schema.spec
        spec_fields = {
            "columns": spec.columns,
            "matrix": spec.matrix,
            "top_k": spec.top_k,
            "unanswered": spec.unanswered,
        }
        schema_fields: dict[str, Any] = {
            "ignored": schema.ignored,
            "per_sample": schema.per_sample,
            "whole_rows": schema.whole_rows,
        }
        schema_fields |= {"label_top_k": schema.label_top_k} if schema.label_top_k else {}
        count_fields = {"header": self._header, "body": self._counters.body, "cases": self._cases}
        return {"classes": schema.classes.setting} | count_fields | spec_fields | schema_fields

    def _restore_fields(self, **fields: Any) -> None:
        classes, header, body = Classes(fields.pop("classes"), min_count=1), fields.pop("header"), fields.pop("body")
        self._set_attributes(_cases=fields.pop("cases", None))
        schema_fields = {name: fields.pop(name) for name in ("ignored", "per_sample", "whole_rows")}
        schema_fields["label_top_k"] = fields.pop("label_top_k", ())
        labels = Labels(2 if fields["columns"] else len(classes))
        spec = CountSpec(labels, labels, **fields)
        spec = replace(spec, extra_counter_count=body.shape[-1] - spec.body_size)
        ClassScores.__init__(self, Schema(classes, spec, **schema_fields), header, body)

    def _make_binary_result(self, body: Array, unanswered: bool) -> BinaryResult:
        """Return a binary result with this header and `body`, such as the one-vs-rest counts of a class."""
        spec = CountSpec(Labels(2), Labels(2), unanswered=unanswered)
        return BinaryResult(Schema(Classes(2, min_count=2), spec), self._header, body)

    def _extract_counts(self, counters: CounterView) -> Counts:
        return Counts.from_counters(counters)

    def _export_counts(self, counts: Array) -> Any:
        """Convert per-class `counts` to the value that the public properties return."""
        return counts.copy()

    @property
    def classes(self) -> list[Name]:
        """Every declared class, in the order of every array of this result."""
        return list(self._schema.classes.names)

    @property
    def tp(self) -> Any:
        """True positives for each class. For `Binary` it is one number, of the positive class."""
        return self._export_counts(self._counts.tp)

    @property
    def fp(self) -> Any:
        """False positives for each class. For `Binary` it is one number, of the positive class."""
        return self._export_counts(self._counts.fp)

    @property
    def fn(self) -> Any:
        """False negatives for each class. For `Binary` it is one number, of the positive class."""
        return self._export_counts(self._counts.fn)

    @property
    def support(self) -> Any:
        """The samples in the targets, for each class. For `Binary` it is one number, of the positive class."""
        return self._export_counts(self._counts.support)

    @property
    def n(self) -> Any:
        """How many samples were counted, or their total weight."""
        return self._counts.support.sum().item()

    @property
    def unanswered(self) -> Any:
        """How many predictions were missing or invalid, and counted as wrong under `on_invalid="wrong"`."""
        return self._counters.unanswered.sum().item() if self._schema.spec.unanswered else 0

    @property
    def _is_empty(self) -> bool:
        return not np.count_nonzero(self._counters.body)

    def _get_default_class_mask(self) -> Array:
        """Return the mask of the classes that an average includes when `labels` is None."""
        class_mask: Array = self._counts.seen
        if self._schema.ignored is not None:
            class_mask[..., self._schema.ignored] = False
        return class_mask

    def _finalize_score(self, values: Any) -> Any:
        """Return `values` as a public score: NaN if nothing was counted, and a float if it is 0-dimensional."""
        if self._is_empty:
            values = values * math.nan
        return values if values.ndim else float(values)

    def _finalize_scalar_score(self, values: Any) -> float:
        """`_finalize_score`, typed as float for a score that has axes only during resampling."""
        return self._finalize_score(values)  # type: ignore[no-any-return]

    def _compute_score(
        self, formula: Formula, average: str | None, labels: LabelSelection, zero_division: float
    ) -> Any:
        """Apply `formula` to each class, and reduce the values as `average` specifies."""
        _check_zero_division(zero_division)
        if average == "default":
            average = self._default_average
        else:
            checks.check_choice("average", average, "macro", "micro", "weighted", "samples", None)
        if average == "samples":
            if not self._schema.per_sample or labels is not None:
                raise ValueError(
                    'average="samples" needs a classifier with per_sample=True, and takes no labels. '
                    f"Got per_sample={self._schema.per_sample}, labels={labels!r}."
                )
            return self._finalize_score(
                per_sample.compute_sample_average(self._counters.extra_counters, formula, zero_division)
            )
        counts = self._counts
        if labels is None:
            class_mask = self._get_default_class_mask()
        else:
            class_indices = self._schema.classes.select_indices(labels)
            counts, class_mask = (
                counts.map_arrays(lambda count: count[..., class_indices]),
                np.ones(len(class_indices), bool),
            )
        return self._finalize_score(
            formulas.compute_class_average(formula(counts), average, counts, class_mask, zero_division)
        )

    @declare_class_score(higher_is_better=True)
    def precision(self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0) -> Any:
        """Of the samples predicted to be in a class, the fraction that are."""
        return self._compute_score(formulas.compute_precision, average, labels, zero_division)

    @declare_class_score(higher_is_better=True)
    def recall(self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0) -> Any:
        """Of the samples in a class, the fraction that were predicted to be in it."""
        return self._compute_score(formulas.compute_recall, average, labels, zero_division)

    @declare_class_score(higher_is_better=True)
    def f1(self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0) -> Any:
        """The harmonic mean of precision and recall, also called Dice."""
        return self._compute_score(formulas.compute_f1, average, labels, zero_division)

    @overload
    def fbeta(
        self, beta: float, average: ScalarAverage = ..., labels: LabelSelection = ..., zero_division: float = ...
    ) -> float: ...
    @overload
    def fbeta(self, beta: float, average: None, labels: LabelSelection = ..., zero_division: float = ...) -> Array: ...
    @declare_score(higher_is_better=True)
    @partial(append_protocol_docstring, ClassScore)
    def fbeta(
        self, beta: float, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0
    ) -> Any:
        """Like F1, with recall `beta` times as important as precision."""
        formula = partial(formulas.compute_fbeta, beta=checks.check_number("beta", beta, 0))
        return self._compute_score(formula, average, labels, zero_division)

    @declare_class_score(higher_is_better=True)
    def jaccard(self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0) -> Any:
        """Intersection over union."""
        return self._compute_score(formulas.compute_jaccard, average, labels, zero_division)

    @declare_class_score(higher_is_better=False)
    def false_negative_rate(
        self, average: Average = "default", labels: LabelSelection = None, zero_division: float = math.nan
    ) -> Any:
        """Of the samples in a class, the fraction that were missed: 1 - recall. By default 0 / 0 is NaN, not 0."""
        return self._compute_score(formulas.compute_false_negative_rate, average, labels, zero_division)

    def interval(
        self, score: str, level: float = 0.95, seed: int | None = 0, *, resamples: int = 1000, **arguments: Any
    ) -> tuple[Any, Any]:
        """The (low, high) interval of the score with this name, called with `arguments`, as in `interval("f1")`.

        `level` is the fraction of such intervals that should contain the true score. It makes `resamples` random draws
        from `seed`. With `average=None` both bounds are arrays, and an undefined score has NaN for both.
        Rows must be independent and unweighted. For pixels, tokens, spans and multilabel averages, use `PerCase`.
        """
        compute_interval = compute_row_interval if self._cases is None else compute_pooled_interval
        return compute_interval(
            self, score, materialize_iterators(arguments), ResamplingSettings.from_arguments(level, seed, resamples)
        )

    def _compute_accuracy_ratio(self) -> Ratio:
        """Return the numerator and denominator of the accuracy."""
        raise NotImplementedError

    def _compute_overall_scores(self) -> dict[str, float]:
        """Return the scores that `to_dict` and `report` list after the averages."""
        return {}

    def _list_main_scores(self) -> list[str]:
        return [*SUMMARY_SCORE_NAMES, "accuracy"]

    def _get_logged_counts(self) -> dict[str, float]:
        return {"unanswered": float(self.unanswered)} if self._schema.spec.unanswered else {}

    def _get_report_layout(self) -> ReportLayout:
        support, averages = self._counts.support, {f"{name} avg": name for name in ("micro", "macro", "weighted")}
        return ReportLayout(
            self._schema.classes.names, support, self._get_default_class_mask(), averages, support.sum()
        )

    def _build_default_dict(self, per_class: bool) -> dict[str, float]:
        scores = {name: getattr(self, name)() for name in SUMMARY_SCORE_NAMES} | self._compute_overall_scores()
        if self._schema.per_sample:
            scores |= {f"{name}_samples": getattr(self, name)("samples") for name in SUMMARY_SCORE_NAMES}
        if per_class:
            for name in SUMMARY_SCORE_NAMES:
                scores |= make_per_class_dict(name, self.classes, getattr(self, name)(None))
        return scores

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        return Report.from_rows(
            ["", *SUMMARY_SCORE_NAMES, "support"], self._build_report_rows(SUMMARY_SCORE_NAMES, max_rows), digits
        )

    def to_frame(self, *, scores: ScoreSelection = None, intervals: bool = False) -> pandas.DataFrame:
        """Every row of `report()`, with these arguments, as a pandas DataFrame of unrounded numbers.

        It is indexed by class, and then by "macro avg" and the like. Without arguments, it also has IoU in the
        column "jaccard", and accuracy is under "f1", as in the report.
        """
        if scores is not None or intervals:
            return super().to_frame(scores=scores, intervals=intervals)
        names = (*SUMMARY_SCORE_NAMES, "jaccard")
        return to_data_frame(["", *names, "support"], self._build_report_rows(names, None))

    def _build_report_rows(self, scores: Sequence[str], max_rows: int | None) -> list[list[Any]]:
        """Return the report's rows, each with a name, the values of `scores` and the support."""
        names, support = self._schema.classes.names, self._counts.support
        columns = {name: getattr(self, name)(None) for name in scores}

        def make_class_row(class_index: int) -> list[Any]:
            if class_index == self._schema.ignored:
                return [names[class_index], *("" for _ in scores), "ignored"]
            return [
                names[class_index],
                *(column[class_index] for column in columns.values()),
                format_count(support[class_index]),
            ]

        rows = [*build_truncated_rows(make_class_row, columns["f1"], self._get_default_class_mask(), max_rows), [""]]
        averages = ["micro", "macro", "weighted", *(["samples"] if self._schema.per_sample else [])]
        for average in averages:
            rows.append(
                [f"{average} avg", *(getattr(self, name)(average) for name in scores), format_count(support.sum())]
            )
        for name, value in self._compute_overall_scores().items():
            score_column, score_support = self._get_report_column_and_support(name)
            rows.append(
                [name, *(value if column == score_column else "" for column in scores), format_count(score_support)]
            )
        for name, count in (("unanswered", self.unanswered), ("skipped", self.skipped)):
            if count:
                rows.append([name, *("" for _ in scores), format_count(count)])
        return rows

    def _get_report_column_and_support(self, name: str) -> tuple[str, Any]:
        """Return the report column and the support of the overall score `name`."""
        return "f1", self._accuracy_support

    @property
    def _accuracy_support(self) -> Any:
        """The denominator of the accuracy, shown as its support."""
        return self.n


class Result(ClassScores):
    """What `Multiclass.compute()` returns, and the base of the other classifiers' results. It never changes.

    Scores are methods and counts are attributes. With nothing counted, every score is NaN.

    >>> import streammetrics as sm
    >>> metric = sm.Multiclass(["cat", "dog"])
    >>> metric.update(["cat", "cat", "cat", "dog"], ["cat", "cat", "dog", "dog"])
    >>> result = metric.compute()
    >>> result.recall(), result.recall(average=None), result.recall(labels=["dog"])
    (0.75, array([1. , 0.5]), 0.5)
    >>> result.most_confused(1)
    [Confusion(true='dog', predicted='cat', times=1)]
    """

    _task = "multiclass"

    def _require_matrix(self, purpose: str) -> Array:
        """Return the confusion matrix. If it is not stored, raise a ValueError that names `purpose`."""
        class_count = len(self._schema.classes)
        if not self._schema.spec.matrix:
            raise ValueError(
                f"{purpose} needs the confusion matrix, which was not kept for these {class_count:,} classes. "
                "Use Multiclass(..., confusion_matrix=True)."
            )
        return self._counters.matrix  # type: ignore[no-any-return]

    @property
    def tn(self) -> Any:
        """True negatives for each class. For `Binary` it is one number, of the positive class."""
        return self._export_counts(self._counts.tn)

    @declare_class_score(higher_is_better=True)
    def specificity(
        self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0
    ) -> Any:
        """Of the samples outside a class, the fraction that were predicted to be outside it."""
        return self._compute_score(formulas.compute_specificity, average, labels, zero_division)

    @declare_class_score(higher_is_better=False)
    def false_positive_rate(
        self, average: Average = "default", labels: LabelSelection = None, zero_division: float = math.nan
    ) -> Any:
        """1 - specificity, so an unanswered negative counts as an error. By default 0 / 0 is NaN, not 0."""
        return self._compute_score(formulas.compute_false_positive_rate, average, labels, zero_division)

    @declare_class_score(higher_is_better=True)
    def npv(self, average: Average = "default", labels: LabelSelection = None, zero_division: float = 0.0) -> Any:
        """Of the samples predicted to be outside a class, the fraction that are."""
        return self._compute_score(formulas.compute_npv, average, labels, zero_division)

    def _get_extra_top_k_counts(self, top_k: int) -> Array:
        """Return, for each true class, the top-1 errors that had it among the `top_k` highest scores."""
        if top_k not in self._schema.spec.top_k:
            raise ValueError(f"top_k={top_k!r} was not counted. Use Multiclass(..., top_k=({top_k!r},)).")
        return self._counters.get_top_k_hits(top_k).by_truth  # type: ignore[no-any-return]

    def _compute_accuracy_ratio(self, top_k: int = 1) -> Ratio:
        correct_counts = self._counts.tp if top_k == 1 else self._counts.tp + self._get_extra_top_k_counts(top_k)
        return Ratio(correct_counts.sum(-1), self._counts.support.sum(-1))

    @declare_score(higher_is_better=True)
    def accuracy(self, top_k: int = 1) -> float:
        """The fraction of correct samples. For `Multilabel` it is the fraction of rows with every label correct.

        With `top_k`, which must be one that `Multiclass` was given, the true class may be any of the best k.
        """
        return self._finalize_scalar_score(self._compute_accuracy_ratio(top_k).compute_quotient())

    @declare_score(higher_is_better=False)
    def hamming_loss(self) -> float:
        """The fraction of single decisions that are wrong, so lower is better."""
        return self._finalize_scalar_score(
            Ratio(self._counts.fn.sum(-1), self._counts.support.sum(-1)).compute_quotient()
        )

    @declare_score(higher_is_better=True)
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes in the targets."""
        return self._finalize_scalar_score(_compute_balanced_accuracy(self._counts))

    @property
    def _multiclass_counts(self) -> Counts:
        """The counts in multiclass form, even if there are only two classes."""
        return self._counts

    @declare_score(higher_is_better=True, min_value=-1.0)
    def mcc(self, zero_division: float = 0.0) -> float:
        """Matthews' correlation between predictions and targets: 1 if they agree, and 0 for chance or a constant.

        If the targets are all of one class it is `zero_division`, which is 0, 1 or NaN.
        """
        return self._finalize_scalar_score(_compute_mcc(self._multiclass_counts, zero_division))

    @declare_score(higher_is_better=True, min_value=-1.0)
    def kappa(self, weights: Literal["linear", "quadratic"] | None = None) -> float:
        """Cohen's agreement beyond chance: 1 for perfect agreement, and 0 for chance.

        For classes that have an order, `weights` makes an error cost the distance between them, or the square of that.
        """
        if checks.check_choice("weights", weights, None, "linear", "quadratic") is None:
            return self._finalize_scalar_score(formulas.compute_kappa(self._multiclass_counts))
        power = 2 if weights == "quadratic" else 1
        return self._finalize_scalar_score(
            formulas.compute_weighted_kappa(self._require_matrix("Weighted kappa"), power)
        )

    def confusion_matrix(self, normalize: Literal["true", "pred", "all"] | None = None) -> Array:
        """The counts with the truth in rows and predictions in columns. `Multilabel` has a 2 x 2 for each label.

        `normalize` gives fractions instead: of each row ("true"), of each column ("pred") or of the whole ("all").
        Unanswered samples have no column, so a row's fractions then add up to less than 1.
        """
        checks.check_choice("normalize", normalize, None, "true", "pred", "all")
        matrix = formulas.normalize_matrix(self._require_matrix("confusion_matrix()"), normalize)
        return np.array(matrix[..., : matrix.shape[-2]])

    def most_confused(self, k: int = 10) -> list[Confusion]:
        """The `k` most frequent errors, in descending order, each as (true class, predicted class, times)."""
        k, names = checks.check_integer("k", k, 1), self._schema.classes.names
        matrix = self._require_matrix("most_confused()")[:, : len(names)]
        true_indices, predicted_indices = np.nonzero(matrix)
        is_error = true_indices != predicted_indices
        true_indices, predicted_indices = true_indices[is_error], predicted_indices[is_error]
        counts = matrix[true_indices, predicted_indices]
        top_indices = np.argsort(-counts, kind="stable")[:k]
        return [
            Confusion(
                names[true_indices[class_index]], names[predicted_indices[class_index]], counts[class_index].item()
            )
            for class_index in top_indices
        ]

    def _compute_overall_scores(self) -> dict[str, float]:
        return {"accuracy": self.accuracy()} | {f"accuracy_top{k}": self.accuracy(k) for k in self._schema.spec.top_k}


def make_per_class_dict(score: str, classes: list[Name], values: Array) -> dict[str, float]:
    return {f"{score}/{name}": value for name, value in zip(classes, values.tolist(), strict=True)}


def _compute_mcc(counts: Counts, zero_division: float) -> Any:
    has_single_class = np.count_nonzero(counts.support, axis=-1) < 2
    return np.where(has_single_class, _check_zero_division(zero_division), formulas.compute_mcc(counts))


def _check_zero_division(value: float) -> float:
    if value not in {0, 1} and value == value:
        raise ValueError(f"zero_division is {value!r}, but must be 0, 1 or float('nan').")
    return value


def _compute_balanced_accuracy(counts: Counts) -> Any:
    return formulas.compute_weighted_mean(formulas.compute_recall(counts).compute_quotient(), counts.support > 0)


class BinaryResult(Result):
    """What `Binary.compute()` returns. Counts and scores are the positive class's, unless an average is named.

    >>> import streammetrics as sm
    >>> metric = sm.Binary()
    >>> metric.update([0.9, 0.2, 0.1, 0.3], [1, 1, 0, 0])
    >>> result = metric.compute()
    >>> result.tp, result.fn, result.recall(), result.recall("macro")
    (1, 1, 0.5, 0.75)
    """

    _task = "binary"

    def _export_counts(self, counts: Array) -> Any:
        return counts[1].item()

    def _extract_counts(self, counters: CounterView) -> Counts:
        # The fp of one class is the fn of the other, and its tp is the other's tn.
        matrix = counters.matrix
        tp, fp = matrix.diagonal(0, -2, -1), matrix[..., ::-1, :].diagonal(0, -2, -1)
        fn, tn = fp[..., ::-1], tp[..., ::-1]
        if not counters.spec.unanswered:
            return Counts(tp, fp, fn, tn)
        unanswered = matrix[..., -1]
        return Counts(tp, fp, fn + unanswered, tn, unanswered_negatives=unanswered[..., ::-1])

    @property
    def _multiclass_counts(self) -> Counts:
        return Counts.from_counters(self._counters)

    def _compute_score(
        self, formula: Formula, average: str | None, labels: LabelSelection, zero_division: float
    ) -> Any:
        if average == "default" and labels is None:
            return self._finalize_score(
                formula(self._counts).compute_quotient(_check_zero_division(zero_division))[..., 1]
            )
        return super()._compute_score(formula, average, labels, zero_division)


class MultilabelResult(Result):
    """What `Multilabel.compute()` returns. Each label is a binary problem, and an average covers every label.

    Accuracy is the fraction of fully correct rows. Balanced accuracy, MCC and kappa are means over the labels.

    >>> import streammetrics as sm
    >>> metric = sm.Multilabel(["news", "sport"])
    >>> metric.update([[1, 0], [1, 1]], [[1, 1], [1, 1]])
    >>> result = metric.compute()
    >>> result.recall(average=None), result.accuracy(), result.hamming_loss()
    (array([1. , 0.5]), 0.5, 0.25)
    """

    _task = "multilabel"

    def _get_default_class_mask(self) -> Array:
        class_mask: Array = np.arange(len(self._schema.classes)) != self._schema.ignored
        return class_mask

    @property
    def n(self) -> Any:
        """How many rows were counted, or their total weight."""
        return self._counters.exact_match_counts.sum().item()

    def _compute_accuracy_ratio(self, top_k: int = 1) -> Ratio:
        if top_k != 1:
            raise ValueError(
                f"top_k is {top_k!r}, but only Multiclass has a top-k accuracy. Use precision_at or recall_at."
            )
        row_counts = self._counters.exact_match_counts
        # Without `whole_rows`, the denominator is 0, which makes the accuracy NaN.
        return Ratio(row_counts[..., 1], row_counts.sum(-1) * self._schema.whole_rows)

    def _get_top_k_ratios(self, k: int) -> TopKRatios:
        return TopKRatios.from_body(self._counters.body, self._schema.label_top_k, k)

    @declare_score(higher_is_better=True)
    def precision_at(self, k: int) -> float:
        """Precision@k: the mean over rows of the number of true labels among the `k` highest scores, divided by `k`.

        `k` must be in the `top_k` of `Multilabel`. Ties go to the lowest label, and a row with no labels scores 0.

        >>> import streammetrics as sm
        >>> metric = sm.Multilabel(3, top_k=2, targets="indices")
        >>> metric.update([[0.9, 0.1, 0.4], [0.2, 0.7, 0.3]], [[0, 2], [1]])
        >>> metric.compute().precision_at(2)
        0.75
        """
        return self._finalize_scalar_score(self._get_top_k_ratios(k).precision.compute_quotient())

    @declare_score(higher_is_better=True)
    def recall_at(self, k: int) -> float:
        """Recall@k: the mean over rows of the fraction of a row's true labels that are among its `k` highest scores.

        `k` must be in the `top_k` of `Multilabel`. Ties go to the lowest label. Rows with no labels are skipped, and
        if no row has a label, it is NaN.

        >>> import streammetrics as sm
        >>> metric = sm.Multilabel(3, top_k=1, targets="indices")
        >>> metric.update([[0.9, 0.1, 0.4], [0.2, 0.7, 0.3]], [[0, 2], []])
        >>> metric.compute().recall_at(1)
        0.5
        """
        return self._finalize_scalar_score(self._get_top_k_ratios(k).recall.compute_quotient())

    def _compute_overall_scores(self) -> dict[str, float]:
        scores = super()._compute_overall_scores()
        for k in self._schema.label_top_k:
            scores |= {f"precision_at_{k}": self.precision_at(k), f"recall_at_{k}": self.recall_at(k)}
        return scores

    def _list_selectable_scores(self) -> set[str]:
        return super()._list_selectable_scores() - (set() if self._schema.label_top_k else set(TOP_K_SCORE_NAMES))

    def _list_score_variants(self, name: str) -> list[ScoreRequest]:
        if name not in TOP_K_SCORE_NAMES:
            return super()._list_score_variants(name)
        return [ScoreRequest(name, {"k": k}) for k in self._schema.label_top_k or (1,)]  # Without top_k, it raises.

    def _get_report_column_and_support(self, name: str) -> tuple[str, Any]:
        column, _, k = name.partition("_at_")
        if not k:
            return super()._get_report_column_and_support(name)
        return column, getattr(self._get_top_k_ratios(int(k)), column).denominator[()]

    def hamming_loss(self) -> float:
        """The fraction of single labels that are wrong, over all rows, so lower is better."""
        correct_counts, total = formulas.compute_binary_accuracy(self._counts)
        return self._finalize_scalar_score(Ratio((total - correct_counts).sum(-1), total.sum(-1)).compute_quotient())

    def _average_over_labels(self, compute_score: Callable[[Counts], Any]) -> float:
        matrices = self._counters.matrix
        return self._finalize_scalar_score(
            formulas.compute_weighted_mean(compute_score(Counts.from_matrix(matrices)), matrices.any((-2, -1)))
        )

    def balanced_accuracy(self) -> float:
        """The mean over the labels of each one's mean of recall and specificity."""
        return self._average_over_labels(_compute_balanced_accuracy)

    def mcc(self, zero_division: float = 0.0) -> float:
        """The mean of the labels' Matthews correlations. A label whose targets are constant scores `zero_division`."""
        return self._average_over_labels(partial(_compute_mcc, zero_division=zero_division))

    def kappa(self, weights: Literal["linear", "quadratic"] | None = None) -> float:
        """The mean of the labels' Cohen's kappas. `weights` changes nothing, as a label has only two values."""
        checks.check_choice("weights", weights, None, "linear", "quadratic")
        return self._average_over_labels(formulas.compute_kappa)

    def most_confused(self, k: int = 10) -> list[Confusion]:
        """Raises ValueError, because labels are predicted independently. `fp` and `fn` hold each label's errors."""
        raise ValueError("most_confused() needs one class for each sample. For each label's errors, read fp and fn.")
