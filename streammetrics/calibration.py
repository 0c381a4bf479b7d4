"""Accumulators of log loss, Brier score and calibration error."""

from typing import Literal

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.definition import get_or_create_definition
from streammetrics.definitions import calibration
from streammetrics.inputs.classes import ClassDeclaration
from streammetrics.inputs.options import RaiseOrSkip
from streammetrics.results.calibration import CalibrationResult


class BinaryCalibration(Accumulator[CalibrationResult]):
    """Log loss, Brier score and calibration error for two classes, in constant memory.

    `preds` holds the positive class's score in the target's shape, or two columns on axis 1.

    Args:
        scores: What the predictions are: "probabilities" or "logits".
        bins: How many bins of equal width the positive class's probability is sorted into.
        classes: The labels as (negative, positive), if they are not 0 and 1.
        one_hot: Whether a target with two columns is one-hot or soft. By default its values must prove it.
            The loss and the Brier score use a whole soft target, and the bins its likelier class.
        ignore_index: A target that marks padding, which is left out.
        on_invalid: The invalid-sample policy. "raise" is an error, and "skip" leaves it out.

    >>> metric = BinaryCalibration(scores="probabilities")
    >>> metric.update([0.75, 0.75, 0.75, 0.75], [1, 1, 1, 0])
    >>> result = metric.compute()
    >>> result.brier(), result.ece()
    (0.1875, 0.0)
    """

    def __init__(
        self,
        *,
        scores: Literal["probabilities", "logits"],
        bins: int = 15,
        classes: ClassDeclaration | None = None,
        one_hot: bool | None = None,
        ignore_index: int | str | None = -100,
        on_invalid: RaiseOrSkip = "raise",
    ) -> None:
        super().__init__(
            get_or_create_definition(
                calibration.make_binary_definition, scores, bins, classes, one_hot, ignore_index, on_invalid
            )
        )


class MulticlassCalibration(Accumulator[CalibrationResult]):
    """Log loss, perplexity, Brier score and calibration error, in constant memory.

    `preds` holds a score for each class.

    Args:
        classes: A count, a list of names, a list of integer labels, or an `id2label` or `label2id` mapping.
        scores: What the predictions are: "logits", which log-probabilities are too, or "probabilities" that sum to 1.
        bins: How many bins of equal width the predicted class's probability is sorted into.
        class_dim: The axis of the classes: 1 for (N, C) and (N, C, H, W), and -1 for (B, T, C).
        one_hot: Whether a target in the shape of the scores is one-hot or soft. By default it is.
            The loss and the Brier score use a whole soft target, and the bins its likeliest class.
        ignore_index: A target that marks padding, which is left out.
        on_invalid: The invalid-sample policy. "raise" is an error, and "skip" leaves it out.

    >>> metric = MulticlassCalibration(4, scores="logits")
    >>> metric.update([[0.0, 0.0, 0.0, 0.0], [9.0, 1.0, 2.0, 3.0]], [2, -100])
    >>> round(metric.compute().perplexity(), 6)
    4.0
    """

    def __init__(
        self,
        classes: ClassDeclaration,
        *,
        scores: Literal["probabilities", "logits"],
        bins: int = 15,
        class_dim: int = 1,
        one_hot: bool | None = None,
        ignore_index: int | str | None = -100,
        on_invalid: RaiseOrSkip = "raise",
    ) -> None:
        super().__init__(
            get_or_create_definition(
                calibration.make_multiclass_definition,
                classes,
                scores,
                bins,
                class_dim,
                one_hot,
                ignore_index,
                on_invalid,
            )
        )
