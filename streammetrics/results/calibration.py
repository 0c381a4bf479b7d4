"""The calibration result: the losses, and the gap between confidence and accuracy."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from streammetrics.inputs import checks
from streammetrics.kernels.spec import WEIGHTED_FLAG, Array
from streammetrics.results.base import BaseResult, declare_score
from streammetrics.results.report import Report, format_count


class Reliability(NamedTuple):
    """The bins that hold samples, from the least confident to the most. Each field has a value for each bin.

    A bin runs from `low` up to, but not including, `high`. The last bin includes 1.
    """

    low: Array
    high: Array
    confidence: Array  # the mean probability of the predicted class, or for two classes, of the positive one
    frequency: Array  # how often that class was the true one
    support: Array  # the samples, or their total weight


class CalibrationResult(BaseResult):
    """What `BinaryCalibration` and `MulticlassCalibration` compute. Lower is better, and with no samples all is NaN.

    >>> import streammetrics as sm
    >>> calibration = sm.BinaryCalibration(scores="probabilities")
    >>> calibration.update([0.75, 0.75, 0.75, 0.75], [1, 1, 0, 0])
    >>> calibration.compute().ece()
    0.25
    """

    _by_bin: Array
    _loss: float
    _squared_error: float
    _binary: bool

    def __init__(self, header: Array, by_bin: Array, loss: float, squared_error: float, binary: bool) -> None:
        """The rows of `by_bin` are the sample count, confidence sum and correct count. Both losses are sums."""
        self._set_attributes(_header=header, _by_bin=by_bin, _loss=loss, _squared_error=squared_error, _binary=binary)

    def _to_pickle_fields(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in ("header", "by_bin", "loss", "squared_error", "binary")}

    @property
    def n(self) -> float:
        """How many samples were counted, or their total weight."""
        total = float(self._by_bin[0].sum())
        return total if self._header[WEIGHTED_FLAG] else int(total)

    def _divide_by_count(self, total: float) -> float:
        return total / self.n if self.n else math.nan

    @declare_score(higher_is_better=False, max_value=math.inf)
    def log_loss(self) -> float:
        """Cross-entropy: the mean of minus the natural logarithm of the true class's probability.

        From logits it is exact, so it is infinite if a true class had a logit of minus infinity. A probability counts
        as at least 2.2e-16, whatever its dtype, as scikit-learn counts one in float64.
        """
        return self._divide_by_count(self._loss)

    @declare_score(higher_is_better=False, min_value=1.0, max_value=math.inf)
    def perplexity(self) -> float:
        """e to the power of the log loss: the size of a uniform distribution with the same loss."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_loss()))

    @declare_score(higher_is_better=False, max_value=2.0)
    def brier(self) -> float:
        """The mean squared error of the probabilities.

        As in scikit-learn, it is that of one class if there are two, from 0 to 1. With more it is the sum over the
        classes, from 0 to 2.
        """
        return self._divide_by_count(self._squared_error)

    @declare_score(higher_is_better=False)
    def ece(self, norm: Literal["l1", "l2", "max"] = "l1") -> float:
        """Expected calibration error: the gap between confidence and frequency in the bins of `reliability()`.

        With `norm` "l1" it is the mean gap over the samples, with "l2" the root of the mean squared gap, and with
        "max" the widest gap of any bin.
        """
        return self._compute_ece(self.reliability(), checks.check_choice("norm", norm, "l1", "l2", "max"))

    def _compute_ece(self, bins: Reliability, norm: str) -> float:
        if not self.n:
            return math.nan
        gaps, bin_weights = np.abs(bins.frequency - bins.confidence), bins.support / self.n
        return float(
            gaps.max() if norm == "max" else bin_weights @ gaps if norm == "l1" else np.sqrt(bin_weights @ gaps**2)
        )

    def reliability(self) -> Reliability:
        """The bins that hold samples, as arrays `low`, `high`, `confidence`, `frequency` and `support`.

        Confidence is the probability of the predicted class, or for `BinaryCalibration`, of the positive one.
        Frequency is how often that class was true. For a calibrated model they are equal.
        """
        bin_sums = self._by_bin[:, :-1].copy()
        bin_sums[:, -1] += self._by_bin[:, -1]
        return self._describe_bins(bin_sums)

    def _describe_bins(self, bin_sums: Array) -> Reliability:
        """Describe the nonempty bins. As in torchmetrics, `_by_bin` has an extra bin for a confidence of 1."""
        nonempty_bins, bin_count = np.flatnonzero(bin_sums[0]), self._by_bin.shape[1] - 1
        support, confidence, correct_counts = bin_sums[:, nonempty_bins]
        typed_support = support if self._header[WEIGHTED_FLAG] else support.astype(np.int64)
        return Reliability(
            nonempty_bins / bin_count,
            np.minimum((nonempty_bins + 1) / bin_count, 1),
            confidence / support,
            correct_counts / support,
            typed_support,
        )

    def _build_default_report(self, digits: int, max_rows: int | None) -> Report:
        rows = [[name, value, format_count(self.n)] for name, value in self.to_dict().items()]
        return Report.from_rows(["", "score", "support"], rows, digits)
