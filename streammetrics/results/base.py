"""The base class of all results, and the decorator that declares their scores."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from streammetrics.kernels.counter_view import get_invalid_counts
from streammetrics.kernels.spec import Array
from streammetrics.results.migrations import migrate_format_1_attributes
from streammetrics.results.report import Report, to_data_frame
from streammetrics.results.selection import (
    SCORE_ALIASES,
    ReportLayout,
    ScoreRequest,
    ScoreSelection,
    build_score_dict,
    build_score_report,
    check_score_name,
    resolve_requests,
)

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped,unused-ignore]

Method = TypeVar("Method", bound=Callable[..., Any])


class ScoreDeclaration(NamedTuple):
    """The direction and range of a score, for code that handles any score by name."""

    higher_is_better: bool
    min_value: float
    max_value: float


def declare_score(
    *, higher_is_better: bool, min_value: float = 0.0, max_value: float = 1.0
) -> Callable[[Method], Method]:
    """Declare a result method as a score with the range `min_value` to `max_value`.

    `worst`, `interval` and `difference` then accept its name. Overrides of the method inherit the declaration.
    """

    def attach_declaration(method: Method) -> Method:
        method.declaration = ScoreDeclaration(higher_is_better, min_value, max_value)  # type: ignore[attr-defined]
        return method

    return attach_declaration


def append_protocol_docstring(protocol: type, method: Method) -> Method:
    """Append the docstring of `protocol`, which documents the arguments, to that of `method`."""
    method.__doc__ = f"{inspect.getdoc(method)}\n\n{inspect.getdoc(protocol)}"
    return method


class BaseResult:
    """Immutability, pickling, score lookup and reporting, shared by all results."""

    _result_types: ClassVar[dict[str, type["BaseResult"]]] = {}
    _header: Array

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._result_types.setdefault(cls.__name__, cls)

    def _set_attributes(self, **fields: Any) -> None:
        """Set attributes, bypassing `__setattr__`. Only constructors may call this."""
        self.__dict__.update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A result cannot be changed, so {name} cannot be set.")

    @property
    def skipped(self) -> int:
        """How many invalid samples were skipped under `on_invalid="skip"`."""
        return int(get_invalid_counts(self._header).sum())

    @classmethod
    def declared_scores(cls) -> dict[str, ScoreDeclaration]:
        """The name of each score of this result, with its range and whether higher is better."""
        return dict(_collect_declarations(cls.__mro__))

    def score_or_nan(self, score: str, **arguments: Any) -> Any:
        """The score with this name, called with `arguments`, but NaN where it is undefined.

        Recall with no positives is NaN here, where `recall()` gives 0. An average that is defined for some class
        keeps its usual value. If `arguments` has a `zero_division`, it is used.
        """
        method = getattr(self, check_score_name(score, self.declared_scores()))
        default_zero_division = _get_default_zero_division(getattr(type(self), score))
        if "zero_division" in arguments or default_zero_division is None:
            return method(**arguments)
        values = method(**(arguments := materialize_iterators(arguments)))
        if type(values) is float and values != default_zero_division:
            return values
        values = np.where(np.isnan(method(**arguments, zero_division=math.nan)), math.nan, values)
        return values if values.ndim else float(values)

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name):
            score = SCORE_ALIASES.get(name.lower())
            hint = f" That score is named {score}() here." if score in self.declared_scores() else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}.{hint}")

    def to_dict(self, prefix: str = "", per_class: bool = False, *, scores: ScoreSelection = None) -> dict[str, float]:
        """The scores as a flat dict of floats for a logger. The keys depend on the settings, and not on the counts.

        Args:
            prefix: Starts every key.
            per_class: Whether to add each class's scores, under keys such as "f1/cat".
            scores: Names from `declared_scores()`, in place of the main ones. A pair such as `("fbeta", {"beta": 2})`
                passes arguments, and gets the key "fbeta_2".
        """
        if scores is None:
            values = self._build_default_dict(per_class)
        else:
            values = build_score_dict(self, resolve_requests(self, scores), per_class)
        return {prefix + key: value for key, value in (values | self._get_logged_counts()).items()}

    def report(
        self, digits: int = 4, max_rows: int | None = 40, *, scores: ScoreSelection = None, intervals: bool = False
    ) -> Report:
        """A table of the scores, with a row for each class if there are classes. Notebooks show it as HTML.

        Args:
            digits: The number of decimals.
            max_rows: Past this many classes, it keeps the best and the worst. None keeps all.
            scores: The scores to show, as `to_dict` takes them.
            intervals: Whether to add each score's 95% interval. A cell is blank where `interval()` would raise, and
                if all would be, that error is raised.
        """
        if scores is None and not intervals:
            return self._build_default_report(digits, max_rows)
        requests = resolve_requests(self, self._list_main_scores() if scores is None else scores)
        return build_score_report(self, requests, intervals, digits, max_rows)

    def to_frame(self, *, scores: ScoreSelection = None, intervals: bool = False) -> "pandas.DataFrame":
        """Every row of `report()`, with these arguments, as a pandas DataFrame of unrounded numbers. Blanks are NaN."""
        report = self.report(max_rows=None, scores=scores, intervals=intervals)
        return to_data_frame(report._header, report._rows)

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def _list_selectable_scores(self) -> set[str]:
        """Return the names that `scores=` takes, which for a wrapper's result are those of the results inside it."""
        return set(self.declared_scores())

    def _iterate_scores(self, scores: ScoreSelection) -> Iterator[tuple[str, Any, ScoreRequest]]:
        """Yield the `to_dict` key, the result and the request of each score that may have an interval."""
        for prefix, part in self._iterate_parts():
            if part is self:
                names = self._list_main_scores()
                requests = (
                    [ScoreRequest(name, {}) for name in names] if scores is None else resolve_requests(self, scores)
                )
                yield from ((request.key, self, request) for request in requests)
            elif isinstance(part, BaseResult):
                yield from ((prefix + key, result, request) for key, result, request in part._iterate_scores(scores))

    def _iterate_parts(self) -> Iterator[tuple[str, Any]]:
        """Yield the results inside a wrapper's result, each with the prefix of its keys."""
        yield "", self

    def _list_main_scores(self) -> list[str]:
        return list(self.declared_scores())

    def _list_score_variants(self, name: str) -> list[ScoreRequest]:
        """Return what a bare `name` in `scores=` stands for."""
        return [ScoreRequest(name, {})]

    def _build_default_dict(self, per_class: bool) -> dict[str, float]:
        return build_score_dict(self, [ScoreRequest(name, {}) for name in self._list_main_scores()], per_class)

    def _get_logged_counts(self) -> dict[str, float]:
        """Return the entries of `to_dict` that are no scores."""
        return {}

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        raise NotImplementedError

    def _get_report_layout(self) -> ReportLayout:
        return ReportLayout(support=getattr(self, "n", 0))

    def _to_pickle_fields(self) -> dict[str, Any]:
        """Return the fields to pickle: plain values, arrays and results, so that no internal class is named."""
        raise NotImplementedError

    def _restore_fields(self, **fields: Any) -> None:
        """Run the constructor on the fields from `_to_pickle_fields`, of this release or an earlier one."""
        self.__init__(**fields)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return open_result, (type(self).__name__, self._to_pickle_fields())

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self._restore_fields(**migrate_format_1_attributes(type(self).__name__, attributes))


@cache
def _collect_declarations(base_classes: tuple[type, ...]) -> dict[str, ScoreDeclaration]:
    return {
        name: member.declaration
        for base_class in reversed(base_classes)
        for name, member in vars(base_class).items()
        if isinstance(getattr(member, "declaration", None), ScoreDeclaration)
    }


@cache
def _get_default_zero_division(method: Callable[..., Any]) -> Any:
    """Return the default of the `zero_division` parameter of `method`, or None if it has none."""
    return getattr(inspect.signature(method).parameters.get("zero_division"), "default", None)


def materialize_iterators(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with each iterator converted to a list, so that they can be passed twice."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in arguments.items()}


def open_result(class_name: str, fields: dict[str, Any]) -> BaseResult:
    """Unpickle a result. Stored pickles reference this function, so its name and module must not change."""
    result = object.__new__(BaseResult._result_types[class_name])
    result._restore_fields(**fields)
    return result
