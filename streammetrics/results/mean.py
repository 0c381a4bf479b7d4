"""The mean of a stream of numbers."""

import math
from typing import Any

from streammetrics.kernels.spec import Array
from streammetrics.results.base import BaseResult, declare_score
from streammetrics.results.report import Report, format_count


class MeanResult(BaseResult):
    """What `Mean.compute()` returns. `float(result)` is `result.mean()`.

    >>> import streammetrics as sm
    >>> loss = sm.Mean()
    >>> loss.update([0.25, 0.75])
    >>> result = loss.compute()
    >>> result.mean(), result.n
    (0.5, 2)
    """

    _total: float
    _weight: float

    def __init__(self, header: Array, total: float, weight: float) -> None:
        self._set_attributes(_header=header, _total=total, _weight=weight)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {"header": self._header, "total": self._total, "weight": self._weight}

    @property
    def n(self) -> float:
        """How many values were counted, or their total weight."""
        return int(self._weight) if self._weight.is_integer() else self._weight

    @declare_score(higher_is_better=False, min_value=-math.inf, max_value=math.inf)
    def mean(self) -> float:
        """The mean, or NaN if there were no values or one was NaN. `worst()` treats it as a loss."""
        return self._total / self._weight if self._weight else math.nan

    def score_or_nan(self, score: str, **arguments: Any) -> Any:
        """The mean, as `worst()` compares it: NaN with no values, and infinite if a value was NaN."""
        value = super().score_or_nan(score, **arguments)
        return math.inf if self._weight and math.isnan(value) else value

    def __float__(self) -> float:
        return self.mean()

    def _build_default_dict(self, per_class: bool) -> dict[str, float]:
        return {"mean": self.mean()}

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        return Report.from_rows(["", "value", "n"], [["mean", self.mean(), format_count(self.n)]], digits)
