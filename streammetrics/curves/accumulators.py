"""The three accumulators of curves."""

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.definition import get_or_create_definition
from streammetrics.definitions import curves
from streammetrics.inputs.classes import ClassDeclaration
from streammetrics.inputs.options import RaiseOrSkip, Scores
from streammetrics.results.curves import CurvesResult


class BinaryCurves(Accumulator[CurvesResult]):
    """AUROC, average precision and the best threshold, for two classes.

    `preds` holds the positive class's score in the target's shape, or two columns on axis 1.

    Args:
        scores: What the predictions are: "probabilities", "logits", or "raw" for any other unit.
        max_bytes: Results are exact while the scores fit in this much memory, and come with bounds after.
        classes: The labels as (negative, positive), if they are not 0 and 1.
        one_hot: Whether a target with two columns is one-hot or soft. By default its values must prove it.
        ignore_index: A target that marks padding, which is left out.
        on_invalid: The invalid-sample policy. "raise" is an error, and "skip" leaves it out.

    >>> curves = BinaryCurves()
    >>> curves.update([0.2, 0.45, 0.6, 0.65], [0, 1, 0, 1])
    >>> curves.compute().auroc()
    0.75
    """

    def __init__(
        self,
        *,
        scores: Scores = "probabilities",
        max_bytes: int = curves.MAX_BYTES,
        classes: ClassDeclaration | None = None,
        one_hot: bool | None = None,
        ignore_index: int | str | None = -100,
        on_invalid: RaiseOrSkip = "raise",
    ) -> None:
        super().__init__(
            get_or_create_definition(
                curves.make_binary_definition, scores, max_bytes, classes, one_hot, ignore_index, on_invalid
            )
        )


class MulticlassCurves(Accumulator[CurvesResult]):
    """AUROC, average precision and the best threshold of each class against the rest.

    `preds` holds a score for each class. Logits are ranked after a log-softmax.

    Args:
        classes: A count, a list of names, a list of integer labels, or an `id2label` or `label2id` mapping.
        scores: What the predictions are: "probabilities", "logits", or "raw" for any other unit.
        max_bytes: Results are exact while the scores fit in this much memory, and come with bounds after.
        class_dim: The axis of the classes: 1 for (N, C) and (N, C, H, W), and -1 for (B, T, C).
        one_hot: Whether a target in the shape of the scores is one-hot or soft. By default it is.
        ignore_index: A target that marks padding, which is left out.
        on_invalid: The invalid-sample policy. "raise" is an error, and "skip" leaves it out.

    >>> curves = MulticlassCurves(3, scores="logits")
    >>> curves.update([[2.0, 0.1, 0.3], [0.2, 1.5, 0.1], [0.9, 0.1, 0.8]], [0, 1, 2])
    >>> curves.compute().auroc()
    1.0
    """

    def __init__(
        self,
        classes: ClassDeclaration,
        *,
        scores: Scores = "probabilities",
        max_bytes: int = curves.MAX_BYTES,
        class_dim: int = 1,
        one_hot: bool | None = None,
        ignore_index: int | str | None = -100,
        on_invalid: RaiseOrSkip = "raise",
    ) -> None:
        super().__init__(
            get_or_create_definition(
                curves.make_multiclass_definition,
                classes,
                scores,
                max_bytes,
                class_dim,
                one_hot,
                ignore_index,
                on_invalid,
            )
        )


class MultilabelCurves(Accumulator[CurvesResult]):
    """AUROC, average precision and the best threshold of each label.

    `preds` and `target` have the same shape, with a score, and a 0 or 1, for each label.

    Args:
        classes: A count of the labels, or a list of their names.
        scores: What the predictions are: "probabilities", "logits", or "raw" for any other unit.
        max_bytes: Results are exact while the scores fit in this much memory, and come with bounds after.
        class_dim: The axis of the labels: 1 for (N, C) and (N, C, H, W), and -1 for (B, T, C).
        ignore_index: A target that marks a label as unknown, which is left out.
        on_invalid: The invalid-element policy. "raise" is an error, and "skip" leaves it out.

    >>> curves = MultilabelCurves(["spam", "urgent"])
    >>> curves.update([[0.8, 0.4], [0.95, 0.1]], [[0, 1], [1, 0]])
    >>> curves.compute().best_threshold().tolist()
    [0.95, 0.4]
    """

    def __init__(
        self,
        classes: ClassDeclaration,
        *,
        scores: Scores = "probabilities",
        max_bytes: int = curves.MAX_BYTES,
        class_dim: int = 1,
        ignore_index: int | None = -100,
        on_invalid: RaiseOrSkip = "raise",
    ) -> None:
        super().__init__(
            get_or_create_definition(
                curves.make_multilabel_definition, classes, scores, max_bytes, class_dim, ignore_index, on_invalid
            )
        )
