"""Error messages for invalid samples: the value received, the value expected and the fix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from streammetrics.inputs.batch import Batch
from streammetrics.inputs.convert import IGNORED_NAME_CODE, UNKNOWN_NAME_CODE, convert_to_array, is_missing
from streammetrics.inputs.one_hot import could_be_one_hot
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels import portable, select_backend
from streammetrics.kernels.spec import (
    INVALID_GROUP,
    INVALID_PREDS,
    INVALID_TARGET,
    INVALID_WEIGHT,
    BatchLayout,
    PredictionRule,
    Tensors,
)

ARGUMENT_NAMES = {INVALID_PREDS: "preds", INVALID_TARGET: "target", INVALID_WEIGHT: "weight", INVALID_GROUP: "groups"}
AMBIGUOUS_FIX = (
    'Pass one value for each target, as reduction="none" gives, or give the Mean its own weight that is 0 for padding'
)
ON_INVALID_WRONG_HINT = (
    'To count such predictions as mistakes, use on_invalid="wrong". '
    'on_invalid="skip" would leave them out, and so overstate the scores.'
)
UNMATCHED_VALUES_MESSAGE = (
    ", or were values of a Mean that cannot be matched to the rows or the counted targets in exactly one way "
    f"({AMBIGUOUS_FIX})"
)
LOGITS_HINT = 'For logits, use scores="logits".'


class InvalidSamplesError(ValueError):
    """`compute()` found invalid samples, skipped on a GPU or under torch.compile, where `update()` cannot raise.

    Attributes:
        result: The scores of all the other samples.
    """

    result: Any = None


def make_deferred_error(invalid_counts: Sequence[float], result: Any, has_means: bool) -> InvalidSamplesError:
    causes = {
        INVALID_TARGET: (
            "a target that is not one of the classes, is not one-hot, or could be either one-hot or labels "
            "(check classes, one_hot and ignore_index)"
        ),
        INVALID_PREDS: (
            'preds that are NaN, not a class, or not probabilities (logits need scores="logits", '
            'and a classifier\'s on_invalid="wrong" counts a missing prediction as a mistake)'
        ),
        INVALID_WEIGHT: "a weight that is negative, NaN or infinite" + has_means * UNMATCHED_VALUES_MESSAGE,
        INVALID_GROUP: "groups that were not declared",
    }
    counts = {cause: int(invalid_counts[INVALID_TARGET - code]) for code, cause in causes.items()}
    summary = "; ".join(f"{count:,} had {cause}" for cause, count in counts.items() if count)
    error = InvalidSamplesError(
        f"{sum(counts.values()):,} samples were left out: {summary}. "
        "This error's `.result` has the scores of the others, which may overstate those of the whole."
    )
    error.result = result
    return error


class InvalidSampleReporter(NamedTuple):
    """Builds the error for a batch that a CPU kernel rejected."""

    vocabularies: Vocabularies
    layout: BatchLayout
    tensors: Tensors
    batch: Batch
    supports_on_invalid_wrong: bool  # whether this accumulator takes on_invalid="wrong"

    def make_error(self) -> ValueError:
        """Find the first invalid sample, and return a ValueError that describes it."""
        spec, layout = self.vocabularies.spec, self.layout
        true_indices = (
            select_backend(self.tensors[0].device)
            .make_class_index_kernel(spec, layout)(self.tensors, False)
            .truth.numpy()
        )
        sample_index = np.unravel_index(np.argmax(true_indices <= INVALID_TARGET), true_indices.shape)
        code, location = (
            int(true_indices[sample_index]),
            f"{self.batch.row_description} {sample_index[0] + self.batch.first_row_index}",
        )
        if code == INVALID_TARGET and layout.one_hot:
            row = portable.view_operand(self.tensors[1], layout, layout.target, spec.target.size)[sample_index].double()
            return ValueError(
                f"target runs from {row.min():g} to {row.max():g} {location} and sums to {row.sum():g}, but a one-hot "
                "or soft target is not negative and sums to 1. Fill a row of padding with ignore_index. For several "
                "classes in a row use Multilabel, and if the target holds labels, one_hot=False."
            )
        value = self._get_invalid_value(code, sample_index)
        if code == INVALID_PREDS:
            return ValueError(
                f"{self.batch.preds_name} holds {value!r} {location}, but {self._describe_invalid_prediction(value)}"
            )
        if code == INVALID_TARGET:
            reason = self._describe_invalid_target(value)
        elif code == INVALID_WEIGHT:
            reason = "weights must be finite and not negative."
        else:
            reason = f"the groups are {self.vocabularies.group_names}. Declare it in Grouped(accumulator, groups)."
        return ValueError(f"{ARGUMENT_NAMES[code]} holds {value!r} {location}, but {reason}")

    def _get_invalid_value(self, code: int, sample_index: tuple[Any, ...]) -> Any:
        """Return the invalid value in the form that the user passed."""
        spec, layout, input_index = self.vocabularies.spec, self.layout, list(ARGUMENT_NAMES).index(code)
        tensor, operand, raw_input = (
            self.tensors[input_index],
            layout.operands[input_index],
            self.batch.inputs[input_index],
        )
        assert tensor is not None and operand
        if code != INVALID_PREDS:
            values = portable.view_operand(tensor, layout, operand, spec.columns)[sample_index]
        else:
            values = portable.get_scores(spec, layout, tensor)[sample_index]
        if code == INVALID_PREDS and layout.rule is PredictionRule.ARGMAX:
            values = values[(values.double() - 0.5).abs().argmax()]  # a NaN, or else the farthest from a probability
        value = values.item()
        if not isinstance(raw_input, torch.Tensor) and value in {UNKNOWN_NAME_CODE, IGNORED_NAME_CODE}:
            raw_array = convert_to_array(
                raw_input, ARGUMENT_NAMES[code], getattr(self.vocabularies, ARGUMENT_NAMES[code])
            )
            return raw_array.astype(object).flat[int(np.argmax(tensor.numpy() == value))]
        return float(str(np.float32(value))) if values.dtype == torch.float32 else value  # 3.2, not 3.2000000476837

    def _describe_invalid_prediction(self, value: Any) -> str:
        spec, classes = self.vocabularies.spec, self.vocabularies.classes
        wrong_hint = f" {ON_INVALID_WRONG_HINT}" if self.supports_on_invalid_wrong else ""
        if is_missing(value):
            cause = "" if self.layout.preds.labels else " Check the model for overflow."
            return f"that prediction is missing.{cause}{wrong_hint}"
        if not self.layout.preds.labels:
            if spec.threshold_spec and classes.find_index(value) is not None and not classes.has_names:
                return f"float predictions are probabilities, from 0 to 1. Cast labels to integers. {LOGITS_HINT}"
            if (
                spec.threshold_spec and value < 0 and not self.layout.two_columns
            ):  # Class log-probabilities are valid logits.
                return f"probabilities lie between 0 and 1. {LOGITS_HINT} For log-probabilities, pass their exp()."
            return f"probabilities lie between 0 and 1. {LOGITS_HINT}"
        if isinstance(value, str):
            fix = f"Check its spelling.{wrong_hint}"
        elif spec.threshold_spec:
            fix = (
                f'Integer predictions are decisions; for integer scores, use scores="raw" and a threshold.{wrong_hint}'
            )
        elif value % 1 or value < 0:
            fix = f"Predictions in the target's shape are labels; scores need one more axis.{self._get_one_hot_hint()}"
            fix += "" if value % 1 else wrong_hint
        else:
            fix = f"If it is a real class, add it to the classes.{wrong_hint}"
        return f"the classes are {classes}. {fix}"

    def _describe_invalid_target(self, value: Any) -> str:
        if is_missing(value):
            return (
                "that label is missing. To leave out samples that have no label, fill their targets with ignore_index."
            )
        if isinstance(value, str):
            fix = "Check its spelling, or add it to the classes."
        elif value % 1:
            fix = f"The order is update(preds, target): are they swapped?{self._get_one_hot_hint()}"
            fix += (
                " If the labels were smoothed, pass them as they were before."
                if self.vocabularies.spec.threshold_spec
                else ""
            )
        else:
            fix = "If it is a real class, add it to the classes. Only if it marks padding, make it the ignore_index."
        return f"the classes are {self.vocabularies.classes}. {fix}"

    def _get_one_hot_hint(self) -> str:
        spec = self.vocabularies.spec
        if spec.columns or not could_be_one_hot(spec, *self.tensors[:2]):
            return ""
        return (
            " This target is read as labels, because one_hot is False or some row, here or in an earlier batch, is "
            "not one-hot. For class scores with a one-hot or soft target, use one_hot=True."
        )
