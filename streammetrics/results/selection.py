"""The `scores=` and `intervals=` arguments of `to_dict`, `report` and `to_frame`."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Name
from streammetrics.kernels.spec import Array
from streammetrics.results.report import Report, build_truncated_rows, format_count

# A mapping from member name is for a collection.
ScoreSelection: TypeAlias = "str | Iterable[str | tuple[str, Mapping[str, Any]]] | Mapping[str, Any] | None"

SCORE_ALIASES = {"iou": "jaccard", "miou": "jaccard", "dice": "f1", "sensitivity": "recall"}
SCORE_ALIASES |= {"fpr": "false_positive_rate", "fnr": "false_negative_rate"}


class ScoreRequest(NamedTuple):
    """A score's method name, and the keywords to call it with."""

    name: str
    arguments: Mapping[str, Any]

    @property
    def key(self) -> str:
        return "_".join(map(str, (self.name, *self.arguments.values())))


class ReportLayout(NamedTuple):
    """The rows of a result's report, whichever scores its columns are."""

    classes: Sequence[Name] = ()
    class_supports: Array = np.zeros(0)
    class_mask: Array = np.zeros(0, bool)  # the classes to prefer when truncating
    averages: Mapping[str, str] = {}  # from row label to `average` argument
    support: float = 0


def check_score_name(name: Any, declared_names: Collection[str]) -> str:
    if isinstance(name, str) and name not in declared_names and SCORE_ALIASES.get(name.lower()) in declared_names:
        raise ValueError(f"The score {name!r} is named {SCORE_ALIASES[name.lower()]!r} here.")
    return checks.check_choice("score", name, *declared_names)  # type: ignore[no-any-return]


def parse_requests(scores: Any) -> list[ScoreRequest]:
    items = [scores] if isinstance(scores, str) else list(scores) if isinstance(scores, Iterable) else [None]
    pairs: list[Any] = [(item, {}) if isinstance(item, str) else item for item in items]
    if isinstance(scores, Mapping) or not all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Mapping) for pair in pairs
    ):
        raise ValueError(
            f'scores is {scores!r}, but must be a list of names or (name, arguments) pairs, such as ["f1", '
            '("fbeta", {"beta": 2})]. Only a Collection takes a mapping, from member name.'
        )
    return [ScoreRequest(*pair) for pair in pairs]


def materialize_selection(scores: ScoreSelection) -> ScoreSelection:
    """Return `scores` in a form that can be read several times."""
    return scores if scores is None or isinstance(scores, Mapping) else parse_requests(scores)


def resolve_requests(result: Any, scores: Any) -> list[ScoreRequest]:
    """Validate `scores` against the declared scores of `result`."""
    requests = []
    for request in parse_requests(scores):
        check_score_name(request.name, result.declared_scores())
        for variant in [request] if request.arguments else result._list_score_variants(request.name):
            if variant.arguments.get("average", "") is None:
                raise ValueError(f"scores has {variant.name!r} with average=None. For each class, pass per_class=True.")
            try:
                inspect.signature(getattr(result, variant.name)).bind(**variant.arguments)
            except TypeError as error:
                raise ValueError(
                    f'scores has {variant.name!r}, but {error}. Pass a pair, as in ("fbeta", {{"beta": 2}}).'
                ) from None
            requests.append(variant)
    return requests


def _is_per_class(result: Any, request: ScoreRequest) -> bool:
    """Whether the score has a value for each class, and the request leaves the choice of classes open."""
    has_average = "average" in inspect.signature(getattr(result, request.name)).parameters
    return has_average and request.arguments.keys().isdisjoint({"average", "labels"})


def build_score_dict(result: Any, requests: Sequence[ScoreRequest], per_class: bool) -> dict[str, float]:
    scores, classes = {}, result._get_report_layout().classes if per_class else ()
    for request in requests:
        method = getattr(result, request.name)
        scores[request.key] = float(method(**request.arguments))
        if classes and _is_per_class(result, request):
            values = method(average=None, **request.arguments).tolist()
            scores |= {f"{request.key}/{name}": value for name, value in zip(classes, values, strict=True)}
    return scores


class IntervalColumns:
    """Computes the interval cells of one table. A cell is blank where the result has no valid interval."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = checks.check_choice("intervals", is_enabled, False, True)
        self._has_interval = False
        self._errors: list[ValueError] = []

    def make_header(self, name: str) -> list[str]:
        return [name, f"{name} low", f"{name} high"] if self.is_enabled else [name]

    def compute_cells(self, result: Any, score: str, arguments: Mapping[str, Any]) -> list[Any]:
        if not self.is_enabled:
            return []
        try:
            if not hasattr(result, "interval"):
                raise ValueError(f"intervals=True, but a {type(result).__name__} has no intervals. Omit the argument.")
            bounds = [np.asarray(bound).item() for bound in result.interval(score, **arguments)]
        except ValueError as error:
            self._errors.append(error)
            return ["", ""]
        self._has_interval = True
        return bounds

    def check_any_interval(self) -> None:
        """Raise the reason why, if every cell is blank."""
        if self._errors and not self._has_interval:
            raise self._errors[0]


def build_score_report(
    result: Any, requests: Sequence[ScoreRequest], intervals: bool, digits: int, max_rows: int | None
) -> Report:
    """Return a table with a column for each request, and a row for each class, each average and "overall"."""
    layout, columns = result._get_report_layout(), IntervalColumns(intervals)
    class_requests = [request for request in requests if layout.classes and _is_per_class(result, request)]
    blank_cells = [""] * len(columns.make_header(""))

    def make_row(label: Any, support: Any, selected: Sequence[ScoreRequest], class_index: Any, **arguments: Any) -> Any:
        row = [label]
        for index, request in enumerate(requests):
            if request not in selected:
                row += blank_cells
                continue
            keywords = {**request.arguments, **arguments}
            is_class_row = class_index is not None
            row.append(class_values[index][class_index] if is_class_row else getattr(result, request.name)(**keywords))
            row += columns.compute_cells(result, request.name, keywords)
        return [*row, format_count(support)]

    def make_class_row(index: int) -> Any:
        name = layout.classes[index]
        return make_row(name, layout.class_supports[index], class_requests, index, average=None, labels=[name])

    class_values = {
        index: getattr(result, request.name)(average=None, **request.arguments)
        for index, request in enumerate(requests)
        if request in class_requests
    }
    rows = []
    if class_requests:
        sign = 1 if result.declared_scores()[class_requests[0].name].higher_is_better else -1
        sort_scores = sign * next(iter(class_values.values()))
        rows += [*build_truncated_rows(make_class_row, sort_scores, layout.class_mask, max_rows), [""]]
        rows += [
            make_row(label, layout.support, class_requests, None, average=average)
            for label, average in layout.averages.items()
        ]
    if scalar_requests := [request for request in requests if request not in class_requests]:
        rows.append(make_row("overall", layout.support, scalar_requests, None))
    columns.check_any_interval()
    header = [name for request in requests for name in columns.make_header(request.key)]
    return Report.from_rows(["", *header, "support"], rows, digits)
