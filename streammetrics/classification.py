"""Accumulators of binary, multiclass and multilabel classification counts."""

from collections.abc import Iterable, Mapping
from typing import Literal

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.definition import get_or_create_definition
from streammetrics.definitions import counts, multilabel
from streammetrics.inputs.classes import ClassDeclaration, Name
from streammetrics.inputs.options import OnInvalid, Scores, Targets
from streammetrics.results.classification import BinaryResult, MultilabelResult, Result


class Binary(Accumulator[BinaryResult]):
    """Precision, recall, F1 and the rest, for two classes. Scores are those of the positive class.

    `preds` holds a score or a decision for each sample, in the target's shape, or two columns on axis 1.

    Args:
        threshold: A score at or above it is positive. It is a probability, 0.5 by default, unless `scores` is "raw".
        scores: What float predictions are: "probabilities", "logits", or "raw" for any other unit.
        classes: The labels as (negative, positive), if they are not 0 and 1.
        one_hot: Whether a target with two columns is one-hot or soft. By default its values must prove it.
        per_sample: Whether to score each row too, such as each image, for `average="samples"`.
        ignore_index: A target that marks padding, which is left out.
        on_invalid: The invalid-sample policy. "raise" is an error, "wrong" counts a missing prediction as a mistake,
            and "skip" leaves the sample out.
        resize: With "bilinear", images of scores are resized to the target's height and width, as by
            `interpolate(align_corners=False)`. A one-hot target then needs `one_hot=True`.

    >>> metric = Binary(scores="logits")
    >>> metric.update([2.1, -0.3, 0.4, -1.5], [1, 1, 0, 0])
    >>> metric.compute().f1()
    0.5
    """

    def __init__(
        self,
        *,
        threshold: float | None = None,
        scores: Scores = "probabilities",
        classes: ClassDeclaration | None = None,
        one_hot: bool | None = None,
        per_sample: bool = False,
        ignore_index: int | str | None = -100,
        on_invalid: OnInvalid = "raise",
        resize: Literal["bilinear"] | None = None,
    ) -> None:
        settings = threshold, scores, classes, one_hot, per_sample, ignore_index, on_invalid, resize
        super().__init__(get_or_create_definition(counts.make_binary_definition, *settings))


class Multiclass(Accumulator[Result]):
    """Accuracy, precision, recall, F1 and the rest, where each sample has one class. Averages are macro by default.

    `preds` holds labels in the target's shape, or logits or probabilities with one more axis for the classes.

    Args:
        classes: A count, a list of names, a list of integer labels, or an `id2label` or `label2id` mapping.
        top_k: The values of k that `accuracy(top_k=k)` will be asked for.
        class_dim: The axis of the classes: 1 for (N, C) and (N, C, H, W), and -1 for (B, T, C).
        confusion_matrix: Whether to keep the full matrix. By default it is kept up to 256 classes.
        one_hot: Whether a target in the shape of the scores is one-hot or soft, and not a map of labels.
            By default its values must prove it.
        per_sample: Whether to score each row too, such as each image, for `average="samples"`.
        ignore_index: A target that marks padding, which is left out. If it is a class, it also leaves the averages.
        on_invalid: The invalid-sample policy. "raise" is an error, "wrong" counts a missing prediction as a mistake,
            and "skip" leaves the sample out.
        resize: With "bilinear", images of scores are resized to the target's height and width, as by
            `interpolate(align_corners=False)`. A one-hot target then needs `one_hot=True`.

    >>> metric = Multiclass(["cat", "dog", "ferret"])
    >>> metric.update([[2.0, 0.1, 0.3], [0.2, 1.5, 0.1], [0.9, 0.1, 0.2]], ["cat", "dog", "ferret"])
    >>> metric.compute().recall(average=None).tolist()
    [1.0, 1.0, 0.0]
    """

    def __init__(
        self,
        classes: ClassDeclaration,
        *,
        top_k: int | Iterable[int] = (),
        class_dim: int = 1,
        confusion_matrix: bool | None = None,
        one_hot: bool | None = None,
        per_sample: bool = False,
        ignore_index: int | str | None = -100,
        on_invalid: OnInvalid = "raise",
        resize: Literal["bilinear"] | None = None,
    ) -> None:
        settings = classes, top_k, class_dim, confusion_matrix, one_hot, per_sample, ignore_index, on_invalid, resize
        super().__init__(get_or_create_definition(counts.make_multiclass_definition, *settings))


class Multilabel(Accumulator[MultilabelResult]):
    """Precision, recall, F1 and the rest, where a row may have any number of labels. Averages are macro by default.

    `preds` and `target` have the same shape, with a score or decision, and a 0 or 1, for each label. With
    `targets="indices"`, `preds` has the shape (rows, labels), and `target` lists the true labels of each row.

    Args:
        classes: A count of the labels, or a list of their names.
        top_k: The values of k that `precision_at(k)` and `recall_at(k)` will be asked for, up to the label count.
        targets: What `target` holds: "indicators" is a 0 or 1 for each label. "indices" is a list or set of labels or
            their names for each row, or an array of them padded with `ignore_index`. A repeated label counts once.
        threshold: A score at or above it is positive: one number, a list, or a mapping from the labels' names.
            It is a probability, 0.5 by default, unless `scores` is "raw".
        scores: What float predictions are: "probabilities", "logits", or "raw" for any other unit.
        class_dim: The axis of the labels: 1 for (N, C) and (N, C, H, W), and -1 for (B, T, C).
        per_sample: Whether to score each row too, for `average="samples"`.
        ignore_index: A target that marks a label as unknown, which is left out, also of the ranking for `top_k`.
            With `targets="indices"` it is the padding value.
        on_invalid: The invalid-element policy. "raise" is an error, "wrong" counts a missing prediction as a mistake,
            and "skip" leaves the element out.

    >>> metric = Multilabel(["spam", "urgent"], threshold={"spam": 0.9, "urgent": 0.3})
    >>> metric.update([[0.8, 0.4], [0.95, 0.1]], [[0, 1], [1, 0]])
    >>> metric.compute().f1()
    1.0
    >>> metric = Multilabel(["news", "sport", "tech"], top_k=[1, 2], targets="indices")
    >>> metric.update([[0.9, 0.1, 0.4], [0.2, 0.3, 0.7]], [["news", "tech"], ["sport"]])
    >>> metric.compute().precision_at(1), metric.compute().recall_at(2)
    (0.5, 1.0)
    """

    def __init__(
        self,
        classes: ClassDeclaration,
        *,
        top_k: int | Iterable[int] = (),
        targets: Targets = "indicators",
        threshold: float | Iterable[float] | Mapping[Name, float] | None = None,
        scores: Scores = "probabilities",
        class_dim: int = 1,
        per_sample: bool = False,
        ignore_index: int | None = -100,
        on_invalid: OnInvalid = "raise",
    ) -> None:
        settings = classes, top_k, targets, threshold, scores, class_dim, per_sample, ignore_index, on_invalid
        super().__init__(get_or_create_definition(multilabel.make_multilabel_definition, *settings))
