"""Settings that several accumulators share: which samples to ignore, and the unit of scores and thresholds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import ClassDeclaration, Classes, format_truncated_list, to_builtin
from streammetrics.inputs.convert import IGNORED_NAME_CODE, Vocabulary, convert_to_array, is_missing
from streammetrics.inputs.headers import find_class_columns
from streammetrics.kernels.spec import Array, ThresholdSpec

Scores: TypeAlias = Literal["probabilities", "logits", "raw"]
Targets: TypeAlias = Literal["indicators", "indices"]
OnInvalid: TypeAlias = Literal["raise", "wrong", "skip"]
RaiseOrSkip: TypeAlias = Literal["raise", "skip"]

DEFAULT_THRESHOLD = 0.5
PROBABILITY_TOLERANCE = 0.01  # for probabilities that were rounded, or summed in low precision


class StoredIndex(int):
    """An `ignore_index` from stored settings. With named classes it is a class index, even if names are numerals."""


class IgnorePolicy(NamedTuple):
    """The parsed `ignore_index` and `on_invalid` settings."""

    settings: dict[str, Any]
    value: int | None  # the target value that kernels ignore
    name: str | None
    class_index: int | None  # None unless `ignore_index` is one of the classes
    strict: bool

    @classmethod
    def from_settings(cls, ignore_index: int | str | None, on_invalid: str, classes: Classes) -> IgnorePolicy:
        checks.check_choice("on_invalid", on_invalid, "raise", "wrong", "skip")
        index = to_builtin(ignore_index)
        if type(index) is int and classes.has_numeral_conflict and 0 <= index < len(classes):
            raise ValueError(
                f"ignore_index is {index}, and the names {format_truncated_list(classes.names)} "
                "are numbers too: names or positions? "
                f"Pass the name as text. For position {index}, which a stored state means, "
                f"pass {classes.names[index]!r}."
            )
        if not isinstance(index, StoredIndex):
            classes.check_unambiguous_label(index, "ignore_index")
        class_index, name = classes.find_index(index), None
        if isinstance(index, str) and classes.has_names:
            value, name = IGNORED_NAME_CODE if class_index is None else class_index, index
            index = index if class_index is None else class_index
        else:
            value = index = None if index is None else checks.check_integer("ignore_index", index)  # type: ignore[assignment]
        return cls({"ignore_index": index, "on_invalid": on_invalid}, value, name, class_index, on_invalid != "skip")

    def reject_on_invalid_wrong(self, reason: str) -> None:
        if self.settings["on_invalid"] == "wrong":
            raise ValueError(
                f'on_invalid is "wrong", but {reason}. Count such samples with Binary, Multiclass or Multilabel.'
            )


def make_one_hot_setting(one_hot: bool | None) -> dict[str, bool]:
    """Omit the default, None, since torch.distributed.checkpoint rejects an older checkpoint that lacks a key."""
    return {} if checks.check_choice("one_hot", one_hot, None, True, False) is None else {"one_hot": bool(one_hot)}


def get_score_range(scores: str) -> tuple[float, float]:
    checks.check_choice("scores", scores, "probabilities", "logits", "raw")
    return (-PROBABILITY_TOLERANCE, 1 + PROBABILITY_TOLERANCE) if scores == "probabilities" else (-math.inf, math.inf)


def to_score_unit(thresholds: Array, scores: str) -> Array:
    """Convert `thresholds` from the unit that users pass to the unit of `scores`."""
    with np.errstate(divide="ignore"):
        if scores == "logits":
            thresholds = thresholds / (1 - thresholds)
        return np.log(thresholds) if scores in {"logits", "log_softmax"} else thresholds


def validate_thresholds(threshold: Any, scores: str, columns: Classes | None) -> list[float]:
    """Return one validated threshold, or one per column if they differ. No score reaches a threshold of NaN."""
    values = _parse_thresholds(threshold, scores, columns)
    if scores == "logits" and (extremes := {0, 1}.intersection(values)):
        raise ValueError(
            f'threshold is {min(extremes):g}, but with scores="logits" it is a probability between 0 and 1, and a '
            'logit of 0 is threshold=0.5. For a threshold in logits, use scores="raw".'
        )
    return values


def _parse_thresholds(threshold: Any, scores: str, columns: Classes | None) -> list[float]:
    if threshold is None and scores == "raw":
        raise ValueError('scores="raw" needs a threshold, in the unit of the scores.')
    limits = () if scores == "raw" else (0, 1, ' It is a probability; for any other unit, use scores="raw".')
    if not columns or not isinstance(to_builtin(threshold), Iterable) or isinstance(threshold, str | set):
        return [checks.check_number("threshold", DEFAULT_THRESHOLD if threshold is None else threshold, *limits)]

    # `best_threshold()` gives NaN for a label with no positives. Raw scores have no default to fall back on.
    fallback = math.nan if scores == "raw" else DEFAULT_THRESHOLD
    values = [
        fallback if is_missing(value) else checks.check_number("threshold", value, *limits)
        for value in _parse_label_thresholds(threshold, columns)
    ]
    return values[:1] if all(value == values[0] for value in values) else values


def _parse_label_thresholds(threshold: Any, labels: Classes) -> list[Any]:
    if hasattr(type(threshold), "columns"):  # a table of one row
        values = convert_to_array(threshold, "threshold", Vocabulary(columns=labels)).ravel().tolist()
    elif hasattr(threshold, "items"):  # a dict or a Series
        headers, values = tuple(threshold.keys()), [value for _, value in threshold.items()]
        order = find_class_columns(headers, labels, "threshold")
        if order is None and isinstance(threshold, Mapping):
            raise ValueError(f"threshold has the keys {format_truncated_list(headers)}, but the labels are {labels}.")
        values = values if order is None else [values[index] for index in order]
    else:
        values = to_builtin(threshold) if isinstance(threshold, Sized) else list(islice(threshold, len(labels) + 1))
    if len(values) != len(labels):
        raise ValueError(f"threshold has {len(values)} values, but there are {len(labels)} labels. Give one for each.")
    return list(map(to_builtin, values))


def make_threshold_spec(
    threshold: Any, scores: str, columns: Classes | None
) -> tuple[float | list[float | None], ThresholdSpec]:
    """Return the `threshold` setting, and the `ThresholdSpec` in the unit of `scores`."""
    (low, high), values = get_score_range(scores), validate_thresholds(threshold, scores, columns)
    threshold_spec = ThresholdSpec(
        tuple(to_score_unit(np.array(values), scores).tolist()), low, high, scores != "raw", unit=scores
    )
    if len(values) == 1 and not math.isnan(values[0]):
        return values[0], threshold_spec
    return [
        None if math.isnan(value) else value for value in values
    ], threshold_spec  # Settings with NaN would never be equal.


def make_range_only_spec(scores: str) -> ThresholdSpec:
    """Return a `ThresholdSpec` that only validates the score range, for definitions that use the scores themselves."""
    return ThresholdSpec((0.0,), *get_score_range(scores), accepts_labels=False, unit=scores)


def make_binary_classes(classes: ClassDeclaration | None) -> Classes:
    class_pair = Classes(2 if classes is None else classes, min_count=2)
    if len(class_pair) != 2:
        raise ValueError(
            f"classes has {len(class_pair)} entries, but must be (negative, positive). For more, use Multiclass."
        )
    return class_pair
