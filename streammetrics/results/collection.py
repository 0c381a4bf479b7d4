"""The results of several accumulators, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streammetrics.kernels.spec import HEADER_SIZE
from streammetrics.results.base import BaseResult
from streammetrics.results.flat import add_scores, flatten_named_scores
from streammetrics.results.mean import MeanResult
from streammetrics.results.report import Report
from streammetrics.results.selection import (
    IntervalColumns,
    ScoreRequest,
    ScoreSelection,
    check_score_name,
    materialize_selection,
    parse_requests,
)


class CollectionResult(BaseResult, Mapping[str, Any]):
    """What `Collection.compute()` returns: a mapping from each member's name to its result.

    >>> import streammetrics as sm
    >>> val = sm.Collection({"class": sm.Binary(), "loss": sm.Mean()})
    >>> val.update([0.9, 0.2], [1, 1], loss=[0.1, 1.6])
    >>> result = val.compute()
    >>> result["class"].recall(), round(result.to_dict("val/")["val/loss"], 2)
    (0.5, 0.85)
    """

    _results: dict[str, Any]

    def __init__(self, results: dict[str, Any]) -> None:
        self._set_attributes(_header=np.zeros(HEADER_SIZE), _results=results)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"results": self._results}

    def __getitem__(self, name: str) -> Any:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def skipped(self) -> int:
        """The largest number of invalid samples that any member skipped."""
        return max(getattr(result, "skipped", 0) for result in self.values())

    def _list_selectable_scores(self) -> set[str]:
        return {name for result in self.values() for name in _list_member_scores(result)}

    def _route_scores(self, scores: ScoreSelection) -> dict[str, Any]:
        """Return the `scores` argument of each member to report. None stands for its main scores."""
        if scores is None:
            return dict.fromkeys(self)
        if isinstance(scores, Mapping):
            for name in scores:
                if name not in self._results:
                    raise ValueError(f"scores has the key {name!r}, but its keys must be among the members {[*self]}.")
                if not isinstance(self[name], BaseResult) and scores[name] is not None:
                    raise ValueError(f"The member {name!r} declares no scores. Omit it from scores.")
            return {name: scores.get(name) for name in self}
        requests = parse_requests(scores)
        for request in requests:
            check_score_name(request.name, sorted(self._list_selectable_scores()))
        routes: dict[str, Any] = {}
        for name, result in self.items():
            available_names = _list_member_scores(result)
            has_choice = bool(available_names - set(MeanResult.declared_scores()))
            routes[name] = [request for request in requests if request.name in available_names] if has_choice else None
        return routes

    def _iterate_scores(self, scores: ScoreSelection) -> Iterator[tuple[str, Any, ScoreRequest]]:
        for name, member_scores in self._route_scores(scores).items():
            if isinstance(self[name], BaseResult):
                for key, result, request in self[name]._iterate_scores(member_scores):
                    yield f"{name}/{key}", result, request

    def to_dict(self, prefix: str = "", per_class: bool = False, *, scores: ScoreSelection = None) -> dict[str, float]:
        """Every member's scores as floats for a logger, under keys such as "val/class/f1" and "val/loss".

        Args:
            prefix: Starts every key.
            per_class: Whether to add the scores of each class.
            scores: Names, of which each member gives those that it has. Means and `Sums` are always given.
                Or a mapping from member name to names, where a member that it omits gives its main scores.
        """
        values: dict[str, float] = {}
        for name, member_scores in self._route_scores(scores).items():
            add_scores(values, flatten_named_scores(self[name], prefix + name, per_class, member_scores))
        return values

    def report(
        self, digits: int = 4, max_rows: int | None = 40, *, scores: ScoreSelection = None, intervals: bool = False
    ) -> Report:
        """A table with a row for each key of `to_dict(scores=scores)`, to `digits` decimals, cut after `max_rows`.

        `intervals` adds each score's 95% interval, which is blank where the member has none.
        """
        scores = materialize_selection(scores)
        rows: list[Any] = [[key, value] for key, value in self.to_dict(scores=scores).items()]
        if max_rows is not None and len(rows) > max_rows:
            rows[max_rows:] = [[f"... {len(rows) - max_rows:,} more"]]
        columns, rows_by_key = IntervalColumns(intervals), {row[0]: row for row in rows}
        for key, result, request in self._iterate_scores(scores) if intervals else ():
            if key in rows_by_key:
                rows_by_key[key] += columns.compute_cells(result, *request)
        columns.check_any_interval()
        return Report.from_rows(["", "value", *["low", "high"] * intervals], rows, digits)


def _list_member_scores(result: Any) -> set[str]:
    return result._list_selectable_scores() if isinstance(result, BaseResult) else set()
