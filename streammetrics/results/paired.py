"""Two models' results on the same samples, and the difference between them."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from streammetrics.kernels.spec import Array
from streammetrics.results import resampling, uncertainty
from streammetrics.results.base import BaseResult, materialize_iterators
from streammetrics.results.classification import MultilabelResult, Result
from streammetrics.results.curves import CurvesResult
from streammetrics.results.per_case import PerCaseResult
from streammetrics.results.report import Report
from streammetrics.results.resampling import Arguments, RowResampler
from streammetrics.results.selection import IntervalColumns, ScoreSelection, materialize_selection
from streammetrics.results.uncertainty import BootstrapSample, ResamplingSettings

ModelResult: TypeAlias = Result | CurvesResult | PerCaseResult[Any]
R = TypeVar("R", bound=ModelResult, covariant=True)

# A report draws this many resamples divided by the class count, so that printing is fast.
REPORT_CLASS_RESAMPLE_COUNT = 50_000
ROUNDING_TOLERANCE = 1e-12


class Difference(NamedTuple):
    """How much higher model b scores than model a.

    `value` is b's score minus a's, and `low` and `high` are its interval. `p_value` is two-sided: from DeLong's
    method for curves, and otherwise from a permutation test that the two models are interchangeable. The last three
    are NaN if either model's score is undefined.
    """

    value: float
    low: float
    high: float
    p_value: float


class PairedResult(BaseResult, Generic[R]):
    """What `Paired.compute()` returns. `a` and `b` are each model's own result.

    >>> import streammetrics as sm
    >>> paired = sm.Paired(sm.Binary())
    >>> paired.update([1] * 70 + [0] * 30, [1] * 85 + [0] * 15, [1] * 100)
    >>> result = paired.compute()
    >>> result.a.recall(), result.b.recall(), result.difference("recall").low > 0
    (0.7, 0.85, True)
    """

    _DEFAULT_SCORE = "f1"

    a: R
    b: R
    _outcomes: Array  # (a is wrong, b is wrong), for each sample or multilabel row
    _joint: Array  # (any columns, truth, a's class, b's class), if there is a confusion matrix

    def __init__(self, a: R, b: R, outcomes: Array, joint: Array) -> None:
        self._set_attributes(_header=a._header, a=a, b=b, _outcomes=outcomes, _joint=joint)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"a": self.a, "b": self.b, "outcomes": self._outcomes, "joint": self._joint}

    def difference(
        self,
        score: str | None = None,
        level: float = 0.95,
        seed: int | None = 0,
        *,
        resamples: int = 1000,
        **arguments: Any,
    ) -> Difference:
        """How much higher b scores, with an interval and a p-value.

        `score` is the name of a method of `a` and `b`, by default "f1", or "auroc" for curves. `arguments` go to it,
        and must select one number. `level` is the fraction of such intervals that should contain the true difference.

        For counts and cases, the interval and the permutation test each make `resamples` random draws from `seed`, so
        the p-value is at least 1 / (`resamples` + 1). Curves use DeLong's method, which makes no draws.
        """
        return self._compute_difference(
            self._DEFAULT_SCORE if score is None else score,
            materialize_iterators(arguments),
            ResamplingSettings.from_arguments(level, seed, resamples),
        )

    def _compute_difference(self, score: str, arguments: Arguments, settings: ResamplingSettings) -> Difference:
        estimate_a, estimate_b = (resampling.compute_estimate(result, score, arguments) for result in (self.a, self.b))
        resampling.check_independent_rows(cast(Result, self.a), score, arguments)
        if np.ndim(estimate_a) or arguments.get("top_k", 1) != 1:
            raise ValueError("difference() compares one number, from the top class. Choose an average, and no top_k.")
        rows, row_arguments = self._make_row_resampler(score, arguments)
        value = getattr(self.b, score)(**arguments) - getattr(self.a, score)(**arguments)
        if math.isnan(estimate_b - estimate_a):
            return Difference(value, math.nan, math.nan, math.nan)
        low, high = rows.compute_interval(value, score, row_arguments, settings)
        return Difference(
            value,
            low,
            high,
            compute_permutation_p_value(value, rows.make_score_function(score, row_arguments), rows.sample, settings),
        )

    def _make_row_resampler(self, score: str, arguments: Arguments) -> tuple[RowResampler, Arguments]:
        """Return the resampler for `score`, and the arguments that compute the score from its results."""
        result_a = cast(Result, self.a)
        if score == "accuracy":  # encoded as a binary problem: every target is 0, and an error predicts 1
            return RowResampler.from_binary_table(result_a, np.stack([self._outcomes, 0 * self._outcomes])), {}
        result_a._require_matrix(f"A difference in {score}")
        if isinstance(result_a, MultilabelResult):
            [column] = resampling.select_class_indices(result_a, arguments)
            return RowResampler.from_binary_table(result_a, self._joint[column]), resampling.drop_averaging_arguments(
                arguments
            )
        if resampling.needs_matrix(result_a, score, arguments):
            return RowResampler.from_result(result_a, self._joint[0], matrix=True), arguments
        return self._marginal_resampler, arguments

    @cached_property
    def _marginal_resampler(self) -> RowResampler:
        """Cached, because most scores share it and the joint table is large."""
        return RowResampler.from_result(cast(Result, self.a), self._joint[0], matrix=False)

    def _list_selectable_scores(self) -> set[str]:
        return self.a._list_selectable_scores()

    def _iterate_parts(self) -> Iterator[tuple[str, Any]]:
        yield from (("a/", self.a), ("b/", self.b))

    def to_dict(self, prefix: str = "", per_class: bool = False, *, scores: ScoreSelection = None) -> dict[str, float]:
        """Both models' scores for a logger, under `prefix` and "a/" or "b/".

        `per_class` adds each class's, and `scores` chooses the scores by name.
        """
        scores = materialize_selection(scores)
        return self.a.to_dict(f"{prefix}a/", per_class, scores=scores) | self.b.to_dict(
            f"{prefix}b/", per_class, scores=scores
        )

    def report(
        self, digits: int = 4, max_rows: int | None = 40, *, scores: ScoreSelection = None, intervals: bool = False
    ) -> Report:
        """A table of both models' scores and their differences, with `digits` decimals. It is never shortened.

        `scores` chooses the rows by name, and `intervals` adds each model's own 95% interval. The difference's interval
        and p-value are blank where `difference()` would raise. Past 50 classes they come from fewer resamples.
        """
        resamples = min(1000, max(200, REPORT_CLASS_RESAMPLE_COUNT // len(self.a.classes)))
        rows, columns = [], IntervalColumns(intervals)
        for key, _, (name, arguments) in self.a._iterate_scores(scores):
            score_a, score_b = (getattr(result, name)(**arguments) for result in (self.a, self.b))
            row = [key, score_a, *columns.compute_cells(self.a, name, arguments)]
            row += [score_b, *columns.compute_cells(self.b, name, arguments)]
            try:
                rows.append([*row, *self.difference(name, resamples=resamples, **arguments)])
            except ValueError:
                rows.append([*row, score_b - score_a])
        columns.check_any_interval()
        header = ["", *columns.make_header("a"), *columns.make_header("b"), "b - a", "95% low", "95% high", "p"]
        return Report.from_rows(header, rows, digits)


def check_scalar_score(score: str, estimate: Any) -> None:
    if np.ndim(estimate):
        raise ValueError(
            f"difference() compares one number, but {score} with average=None has one for each class. "
            "Choose an average, or one class with labels=."
        )


def compute_permutation_p_value(
    observed_difference: float,
    compute_differences: Callable[[Array], Array],
    sample: BootstrapSample,
    settings: ResamplingSettings,
) -> float:
    """Permutation test that swaps the two models' predictions in each unit with probability 0.5."""
    rng = np.random.default_rng(settings.seed)

    def draw_replicates(replicate_count: int) -> Array:
        swapped = sample.compute_weighted_sums(
            rng.binomial(sample.counts, 0.5, (replicate_count, len(sample.counts))).astype(float)
        )
        return compute_differences(total - swapped + swapped[:, ::-1])

    total = sample.compute_weighted_sums(sample.counts[None])
    differences = uncertainty.collect_replicates(
        draw_replicates, settings.resamples, max(total.size, len(sample.counts))
    )
    smaller_count = np.count_nonzero(abs(differences) < abs(observed_difference) - ROUNDING_TOLERANCE)
    return float(settings.resamples - smaller_count + 1) / (settings.resamples + 1)
