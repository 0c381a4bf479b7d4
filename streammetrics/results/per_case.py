"""The scores of each case, such as an image, a patient or a sentence, and their means."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Name
from streammetrics.kernels.spec import Array
from streammetrics.results import formulas
from streammetrics.results.base import BaseResult, append_protocol_docstring, declare_score
from streammetrics.results.case_resampling import compute_proportion_interval
from streammetrics.results.classification import BinaryResult, ClassScores, LabelSelection, Schema
from streammetrics.results.formulas import Ratio
from streammetrics.results.report import Report, build_truncated_rows, format_count
from streammetrics.results.resampling import stack_intervals
from streammetrics.results.selection import ReportLayout, check_score_name
from streammetrics.results.uncertainty import ResamplingSettings

R = TypeVar("R", bound=ClassScores, covariant=True)
ScalarAverage: TypeAlias = Literal["default", "macro"]
SkipPolicy: TypeAlias = Literal["both_empty", "empty_target"] | None


class CaseScore(Protocol):
    """It is the mean over the chosen classes in each case, and then over the cases, or NaN if none has a score.

    - `average`: None gives an array, with each class's mean over the cases. "macro" is the default, except that
      `Binary` scores its positive class alone.
    - `labels`: the classes to score, spelled as in the targets. Use it to leave background out.
    - `skip`: what to do with a class that a case's target lacks. "both_empty" leaves it out unless it was predicted,
      so a false positive scores 0. "empty_target" always leaves it out, as MONAI does, which ignores false positives.
      None leaves nothing out: it scores 1 if it was not predicted either.
    """

    @overload
    def __call__(
        self, average: ScalarAverage = "default", labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> float: ...
    @overload
    def __call__(self, average: None, labels: LabelSelection = None, skip: SkipPolicy = "both_empty") -> Array: ...


def _declare_case_score(method: Callable[..., Any]) -> CaseScore:
    return cast(CaseScore, declare_score(higher_is_better=True)(append_protocol_docstring(CaseScore, method)))


class PerCaseResult(BaseResult, Generic[R]):
    """What `PerCase.compute()` returns. Its scores are means over the cases, so case size has no effect on weight.

    `pooled` is the ordinary result of all cases together, and its `interval` resamples whole cases.
    A case in which nothing was counted is left out.

    >>> import streammetrics as sm
    >>> dice = sm.PerCase(sm.Binary())
    >>> dice.update([[1, 1, 1, 1], [0, 0, 0, 0]], [[1, 1, 1, 1], [1, 0, 0, 0]])
    >>> result = dice.compute()
    >>> result.f1(), round(result.pooled.f1(), 3)
    (0.5, 0.889)
    """

    pooled: R
    _cases: ClassScores  # with a leading axis of cases
    _ids: list[Name]
    _weights: Array

    def __init__(
        self, pooled: R, case_schema: Schema, bodies: Array, ids: Sequence[Name], weights: Array | None = None
    ) -> None:
        """`bodies` has one row of counters per case, and `weights` has each case's weight in the means."""
        nonempty_indices = np.flatnonzero(bodies.any(-1))
        pooled = copy.copy(pooled)
        pooled._set_attributes(_cases=type(pooled)(case_schema, pooled._header, bodies[nonempty_indices]))
        case_weights = np.ones(len(nonempty_indices)) if weights is None else weights[nonempty_indices].astype(float)
        self._restore_fields(
            pooled=pooled, ids=[ids[case_index] for case_index in nonempty_indices.tolist()], weights=case_weights
        )

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"pooled": self.pooled, "ids": self._ids, "weights": self._weights}

    def _restore_fields(self, **fields: Any) -> None:
        pooled = fields["pooled"]
        self._set_attributes(pooled=pooled, _header=pooled._header, _cases=pooled._cases)
        self._set_attributes(_ids=fields["ids"], _weights=fields["weights"])

    @property
    def ids(self) -> list[Name]:
        """The id of each case, in the order of the rows of `table()`. Without `ids=`, they are row numbers."""
        return list(self._ids)

    @property
    def classes(self) -> list[Name]:
        """Every declared class, in the order of the columns of `table()`."""
        return self.pooled.classes

    @property
    def n(self) -> int:
        """How many cases were counted."""
        return len(self._ids)

    def table(self, score: str = "f1", labels: LabelSelection = None, skip: SkipPolicy = "both_empty") -> Array:
        """The score with this name, shaped (cases, classes). It is NaN where `skip` leaves a class out of a case.

        The columns are `labels`, or else every class, the negative one of `Binary` too. `f1` explains `skip`.
        """
        formula = getattr(formulas, "compute_" + check_score_name(score, self.declared_scores()))
        counts, schema = self._cases._counts, self._cases._schema
        both_empty = ~counts.seen
        values: Array = formula(counts).compute_quotient(0.0)
        if checks.check_choice("skip", skip, "both_empty", "empty_target", None) is None:
            values[both_empty] = 1
        else:
            values[both_empty if skip == "both_empty" else counts.support == 0] = math.nan
        if schema.ignored is not None:
            values[:, schema.ignored] = math.nan
        return values if labels is None else values[:, schema.classes.select_indices(labels)]

    def _compute_case_scores(
        self,
        score: str,
        average: ScalarAverage | None = "default",
        labels: LabelSelection = None,
        skip: SkipPolicy = "both_empty",
    ) -> Array:
        """Return each case's `score` along the last axis. With `average=None`, there is one row per class."""
        table = self.table(score, labels, skip)
        if checks.check_choice("average", average, "default", "macro", None) is None:
            return table.T
        if average == "default" and labels is None and isinstance(self.pooled, BinaryResult):
            return table[:, 1]
        return formulas.compute_weighted_mean(table, 1.0)  # type: ignore[no-any-return]

    def _average_cases(self, case_scores: Array) -> Any:
        means = formulas.compute_weighted_mean(case_scores, self._weights)
        return means if means.ndim else float(means)

    @_declare_case_score
    def precision(
        self, average: ScalarAverage | None = "default", labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> Any:
        """Precision per case: the fraction of a class's predictions that are correct. With no prediction it is 0."""
        return self._average_cases(self._compute_case_scores("precision", average, labels, skip))

    @_declare_case_score
    def recall(
        self, average: ScalarAverage | None = "default", labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> Any:
        """Recall per case: the fraction of a class's targets that were predicted."""
        return self._average_cases(self._compute_case_scores("recall", average, labels, skip))

    @_declare_case_score
    def f1(
        self, average: ScalarAverage | None = "default", labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> Any:
        """Dice per case: the harmonic mean of a case's precision and recall."""
        return self._average_cases(self._compute_case_scores("f1", average, labels, skip))

    @_declare_case_score
    def jaccard(
        self, average: ScalarAverage | None = "default", labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> Any:
        """IoU per case: the intersection of a case's prediction and target, over their union."""
        return self._average_cases(self._compute_case_scores("jaccard", average, labels, skip))

    def worst(
        self, k: int = 5, score: str = "f1", *, labels: LabelSelection = None, skip: SkipPolicy = "both_empty"
    ) -> list[tuple[Name, float]]:
        """The `k` cases with the lowest mean score over `labels`, worst first, each as (id, score).

        Cases with no score are skipped. `f1` explains `labels` and `skip`.
        """
        k, scores = checks.check_integer("k", k, 1), self._compute_case_scores(score, labels=labels, skip=skip)
        lowest_indices = np.argsort(scores, kind="stable")[:k]  # NaN sorts last
        return [
            (self._ids[case_index], float(scores[case_index]))
            for case_index in lowest_indices
            if not math.isnan(scores[case_index])
        ]

    def interval(
        self, score: str, level: float = 0.95, seed: int | None = 0, *, resamples: int = 1000, **arguments: Any
    ) -> tuple[Any, Any]:
        """The (low, high) interval of the mean with this name, called with `arguments`, from resampling whole cases.

        `level` is the fraction of such intervals that should contain the true mean. It makes `resamples` random draws
        from `seed`. It allows for a rare case that scores 0, so with few cases the lower bound is far below the mean.
        With `average=None`, both bounds are arrays.
        """
        settings, scores = (
            ResamplingSettings.from_arguments(level, seed, resamples),
            self._compute_case_scores(score, **arguments),
        )

        def compute_mean_interval(case_scores: Array) -> tuple[float, float]:
            weights = self._weights * ~np.isnan(case_scores)
            return compute_proportion_interval(
                self._average_cases(case_scores), Ratio(weights * np.nan_to_num(case_scores), weights), settings
            )

        return (
            compute_mean_interval(scores)
            if scores.ndim == 1
            else stack_intervals([compute_mean_interval(row) for row in scores])
        )

    def _build_default_dict(self, per_class: bool) -> dict[str, float]:
        return super()._build_default_dict(per_class) | self.pooled.to_dict("pooled/", per_class)

    def _get_report_layout(self) -> ReportLayout:
        case_counts = np.count_nonzero(~np.isnan(self.table("f1")), axis=0)
        return ReportLayout(self.classes, case_counts, case_counts > 0, {"mean of cases": "default"}, self.n)

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        score_names, names, f1_table = list(self.declared_scores()), self.classes, self.table("f1")
        columns = {name: getattr(self, name)(None) for name in score_names}
        case_counts = np.count_nonzero(~np.isnan(f1_table), axis=0)

        def make_class_row(class_index: int) -> list[Any]:
            return [
                names[class_index],
                *(column[class_index] for column in columns.values()),
                format_count(case_counts[class_index]),
            ]

        scored_case_count = np.count_nonzero(~np.isnan(self._compute_case_scores("f1")))
        rows = [*build_truncated_rows(make_class_row, columns["f1"], case_counts > 0, max_rows), [""]]
        rows.append(
            ["mean of cases", *(getattr(self, name)() for name in score_names), format_count(int(scored_case_count))]
        )
        rows.append(["pooled", *(getattr(self.pooled, name)() for name in score_names), format_count(self.n)])
        return Report.from_rows(["", *score_names, "cases"], rows, digits)
