"""The result of each group, and of all together."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Classes, Name, format_truncated_list, to_builtin
from streammetrics.kernels.counter_view import get_invalid_counts
from streammetrics.kernels.spec import HEADER_SIZE, Array
from streammetrics.results.base import BaseResult, materialize_iterators
from streammetrics.results.classification import SUMMARY_SCORE_NAMES, ClassScores, Result
from streammetrics.results.flat import add_scores, flatten_scores
from streammetrics.results.grouped_curves import CurvesByGroup
from streammetrics.results.report import Report, build_truncated_rows, format_count
from streammetrics.results.selection import (
    IntervalColumns,
    ScoreRequest,
    ScoreSelection,
    check_score_name,
    materialize_selection,
    resolve_requests,
)

R = TypeVar("R", covariant=True)
MAX_COUNTERS_PER_CHUNK = 2**20
# The scores of classifiers that are computed for all groups at once, along a leading axis.
STACKABLE_SCORE_NAMES = {*SUMMARY_SCORE_NAMES, "accuracy", "fbeta", "jaccard", "specificity"}
MAX_LOGGED_GROUPS = 1000  # With more discovered groups, `to_dict()` omits the scores of each.


class DiscoveredGroups:
    """The sorted groups that the data had, with the lookup methods of `Classes`. An integer is never an index."""

    def __init__(self, names: list[Name]) -> None:
        self.names = self.setting = names

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return format_truncated_list(self.names)

    @cached_property
    def _index_by_name(self) -> dict[Any, int]:
        return {name: index for index, name in enumerate(self.names)}

    def find_index(self, name: Any) -> int | None:
        return self._index_by_name.get(name) if isinstance(name := to_builtin(name), int | float | str) else None


class GroupedResult(BaseResult, Mapping[Name, R], Generic[R]):
    """What `Grouped.compute()` returns: a mapping from each group to its result.

    Attributes:
        overall: The result of all groups together.

    >>> import streammetrics as sm
    >>> by_site = sm.Grouped(sm.BinaryCurves(), ["north", "south"])
    >>> by_site.update([0.1, 0.9, 0.6, 0.4], [0, 1, 0, 1], groups=["north", "north", "south", "south"])
    >>> result = by_site.compute()
    >>> result["north"].auroc(), result.overall.auroc(), result.worst("auroc")
    (1.0, 0.75, ('south', 0.0))
    """

    overall: R
    _groups: Classes | DiscoveredGroups
    _bodies: Array | Sequence[R]

    def __init__(self, overall: R, groups: Classes | DiscoveredGroups, bodies: Array | Sequence[R]) -> None:
        """`bodies` has each group's result, or for a classifier each group's body of counters."""
        header = overall._header if isinstance(overall, BaseResult) else np.zeros(HEADER_SIZE, np.int64)
        self._set_attributes(_header=header, overall=overall, _groups=groups, _bodies=bodies)

    def _to_pickle_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"overall": self.overall, "groups": self._groups.setting, "bodies": self._bodies}
        if isinstance(self._bodies, CurvesByGroup):
            fields["bodies"] = {"offsets": self._bodies.offsets}
        return fields | ({"is_discovered": True} if isinstance(self._groups, DiscoveredGroups) else {})

    def _restore_fields(self, **fields: Any) -> None:
        names = fields["groups"]
        groups = DiscoveredGroups(names) if fields.pop("is_discovered", False) else Classes(names, min_count=1)
        if isinstance(fields["bodies"], dict):
            fields["bodies"] = CurvesByGroup(fields["overall"], **fields["bodies"])
        super()._restore_fields(**fields | {"groups": groups})

    def __getitem__(self, group: Name) -> R:
        if isinstance(self._groups, Classes):
            self._groups.check_unambiguous_label(group, "The key")
        group_index = self._groups.find_index(group)
        if group_index is None:
            raise KeyError(f"{group!r} is not among the groups, which are {self._groups}.")
        return self._get_result(group_index)

    def _get_result(self, group_index: int) -> R:
        if not isinstance(self._bodies, np.ndarray):
            return self._bodies[group_index]
        overall: Any = self.overall
        header = self._header.copy()
        get_invalid_counts(header)[:] = 0  # An invalid sample may have no group, so only `overall` counts them.
        return type(overall)(overall._schema, header, self._bodies[group_index])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._groups.names)

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def _main_score(self) -> str | None:
        declarations = self.overall.declared_scores() if isinstance(self.overall, BaseResult) else {}
        return "f1" if "f1" in declarations else next(iter(declarations), None)

    def _compute_group_scores(self, score: str, arguments: dict[str, Any]) -> tuple[Array, int]:
        """Return each group's `score`, and the sign that makes higher values better."""
        overall: Any = self.overall
        declarations = overall.declared_scores()
        sign = 1 if declarations[check_score_name(score, declarations)].higher_is_better else -1
        if isinstance(self._bodies, CurvesByGroup):
            return self._bodies.stacked.score_or_nan(score, **arguments), sign
        is_stackable = score in STACKABLE_SCORE_NAMES and arguments.get("average") != "samples"
        if isinstance(self._bodies, np.ndarray) and len(self) and is_stackable:
            scores = np.concatenate([result.score_or_nan(score, **arguments) for result in self._stack_results()])
            scores[~self._bodies.any(1)] = math.nan  # A result is empty only if all of its stacked groups are.
            return scores, sign
        results: Iterator[Any] = map(self._get_result, range(len(self)))
        return np.array([result.score_or_nan(score, **arguments) for result in results]), sign

    def _stack_results(self) -> Iterator[Any]:
        """Yield a classifier's results with a leading axis of groups, in chunks that limit the scratch memory."""
        overall: Any = self.overall
        chunk_length = max(1, MAX_COUNTERS_PER_CHUNK // overall._schema.spec.body_size)
        for start in range(0, len(self), chunk_length):
            yield type(overall)(overall._schema, self._header, self._bodies[start : start + chunk_length])

    def _compute_scalar_scores(self, method: str, score: str | None, arguments: dict[str, Any]) -> tuple[Array, int]:
        """Like `_compute_group_scores`, but validates for the public `method` that each group has one number."""
        if self._main_score is None:
            raise ValueError(
                f"{method}() needs results that declare their scores, and these do not say whether higher is better. "
                "Use min() or max() over their items(), or a Collection of Grouped accumulators."
            )
        scores, sign = self._compute_group_scores(score or self._main_score, materialize_iterators(arguments))
        if scores.ndim > 1:
            raise ValueError(
                f"{method}() needs one number for each group. Choose an average, with labels= for one class."
            )
        return scores, sign

    def _compute_group_sizes(self) -> Array:
        if isinstance(self._bodies, CurvesByGroup):
            return np.asarray(self._bodies.stacked.n)
        if isinstance(self._bodies, np.ndarray) and len(self):
            row_counts = (
                result._counters.exact_match_counts if result._schema.spec.columns else result._counts.support
                for result in self._stack_results()
            )
            return np.concatenate([counts.sum(-1) for counts in row_counts])
        results: Iterator[Any] = map(self._get_result, range(len(self)))
        return np.array([result.n for result in results])

    def mean(self, score: str, *, weighted: bool = False, **arguments: Any) -> float:
        """The mean of a score over the groups in which it is defined, or NaN if there are none.

        Args:
            score: The name of a result's method, such as "auroc".
            weighted: Whether to weight each group by its `n`: the number of rows counted, or their total weight.
                `mean("auroc", weighted=True)` over users is GAUC.
            **arguments: For that method, such as `labels=`.

        >>> import streammetrics as sm
        >>> by_site = sm.Grouped(sm.Binary())
        >>> by_site.update([1, 1, 1, 0], [1, 1, 1, 1], groups=["north", "north", "north", "south"])
        >>> by_site.compute().mean("recall"), by_site.compute().mean("recall", weighted=True)
        (0.5, 0.75)
        """
        checks.check_choice("weighted", weighted, False, True)
        scores, _ = self._compute_scalar_scores("mean", score, arguments)
        weights = self._compute_group_sizes() if weighted else np.ones(len(scores))
        is_included = ~np.isnan(scores) & (weights > 0)
        return float(np.average(scores[is_included], weights=weights[is_included])) if is_included.any() else math.nan

    def gap(self, score: str, **arguments: Any) -> float:
        """The distance between the best and the worst group's score, which is never negative.

        Groups in which the score is undefined are skipped, and it is NaN if fewer than two remain.

        Args:
            score: The name of a result's method. For "recall", the gap is the equal opportunity difference.
            **arguments: For that method, such as `labels=`.

        >>> import streammetrics as sm
        >>> by_site = sm.Grouped(sm.Binary())
        >>> by_site.update([1, 1, 1, 0], [1, 1, 1, 1], groups=["north", "north", "south", "south"])
        >>> by_site.compute().gap("recall")
        0.5
        """
        scores, _ = self._compute_scalar_scores("gap", score, arguments)
        scores = scores[~np.isnan(scores)]
        return float(scores.max()) - float(scores.min()) if len(scores) > 1 else math.nan

    def worst(self, score: str | None = None, **arguments: Any) -> tuple[Name | None, float]:
        """The group that does worst, and its score. Groups in which the score is undefined are skipped.

        Args:
            score: The name of a result's method. By default it is "f1", or the first score of a result without one.
            **arguments: For that method, such as `labels=`.
        """
        scores, sign = self._compute_scalar_scores("worst", score, arguments)
        if np.isnan(scores).all():
            return None, math.nan
        group_index = int(np.nanargmin(sign * scores))
        return self._groups.names[group_index], float(scores[group_index])

    def _list_selectable_scores(self) -> set[str]:
        return self.overall._list_selectable_scores() if isinstance(self.overall, BaseResult) else set()

    def _iterate_parts(self) -> Iterator[tuple[str, Any]]:
        yield "", self.overall
        if not self._has_too_many_groups:
            yield from ((f"groups/{group}/", result) for group, result in self.items())

    @property
    def _has_too_many_groups(self) -> bool:
        return isinstance(self._groups, DiscoveredGroups) and len(self) > MAX_LOGGED_GROUPS

    def _find_ranking_request(self, scores: ScoreSelection) -> ScoreRequest | None:
        """Return the score that determines the worst group: the first of `scores`, or else the main one."""
        if scores is not None and not isinstance(self.overall, BaseResult):
            raise ValueError(f"scores is {scores!r}, but these groups' results declare no scores. Omit it.")
        if self._main_score is None:
            return None
        return (
            ScoreRequest(self._main_score, {})
            if scores is None
            else next(iter(resolve_requests(self.overall, scores)), None)
        )

    def to_dict(self, prefix: str = "", per_class: bool = False, *, scores: ScoreSelection = None) -> dict[str, float]:
        """Floats for a logger: the overall scores, the worst group's, and each group's under "groups/<name>/".

        A group's score is NaN where it is undefined, which is where `worst()` skips it. Above 1,000 discovered
        groups, each group's scores are omitted, and "mean_<score>" has the mean of the score that "worst_<score>" has.
        `scores` chooses the scores by name, and the first of them determines the worst group.
        """
        request = self._find_ranking_request(scores := materialize_selection(scores))
        values = flatten_scores(self.overall, prefix, per_class, scores)
        if request:
            values[f"{prefix}worst_{request.key}"] = self.worst(request.name, **request.arguments)[1]
        if request and self._has_too_many_groups:
            values[f"{prefix}mean_{request.key}"] = self.mean(request.name, **request.arguments)
        for group_prefix, result in islice(self._iterate_parts(), 1, None):
            add_scores(values, _flatten_defined_scores(result, prefix + group_prefix, per_class, scores))
        return values

    def report(
        self, digits: int = 4, max_rows: int | None = 40, *, scores: ScoreSelection = None, intervals: bool = False
    ) -> Report:
        """A table with a row for each group, to `digits` decimals. Past `max_rows`, it keeps the best and the worst.

        `scores` chooses the columns by name, and `intervals` adds their 95% intervals.
        """
        request = self._find_ranking_request(selection := materialize_selection(scores))
        interval_columns = IntervalColumns(intervals)
        if selection is None and isinstance(self.overall, Result):
            selection = self.overall._list_main_scores()

        def collect_columns(result: Any) -> dict[str, Any]:
            has_intervals = intervals and isinstance(result, BaseResult)
            columns: dict[str, Any] = {}
            sources = {key: source for key, *source in result._iterate_scores(selection)} if has_intervals else {}
            for key, value in _flatten_defined_scores(result, "", False, selection).items():
                if key in sources:
                    cells = interval_columns.compute_cells(sources[key][0], *sources[key][1])
                    columns |= dict(zip(interval_columns.make_header(key), [value, *cells], strict=True))
                else:
                    columns[key] = format_count(value) if key == "unanswered" else value
            return columns | ({"n": format_count(result.n)} if hasattr(result, "n") else {})

        def make_row(name: object, result: Any) -> list[Any]:
            return [name, *collect_columns(result).values()]

        names = self._groups.names
        values, sign = (
            self._compute_group_scores(request.name, dict(request.arguments)) if request else (np.zeros(len(names)), 0)
        )
        is_defined = ~np.isnan(values)
        rows = build_truncated_rows(
            lambda group_index: make_row(names[group_index], self._get_result(group_index)),
            sign * values,
            is_defined,
            max_rows,
        )
        rows += [[""], make_row("overall", self.overall)]
        if sign and is_defined.any():
            worst_group = names[int(np.nanargmin(sign * values))]
            rows.append(make_row(f"worst: {worst_group}", self[worst_group]))
        interval_columns.check_any_interval()
        return Report.from_rows(["", *collect_columns(self.overall)], rows, digits)


def _flatten_defined_scores(result: Any, prefix: str, per_class: bool, scores: ScoreSelection) -> dict[str, float]:
    values = flatten_scores(result, prefix, per_class, scores)
    if isinstance(result, ClassScores):  # Other results have no `zero_division` substitute.
        for key, _, (name, arguments) in result._iterate_scores(scores):
            values[prefix + key] = result.score_or_nan(name, **arguments)
    return values
