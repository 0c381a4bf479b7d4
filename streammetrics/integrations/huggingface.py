"""Hugging Face: a `compute_metrics` for `Trainer`."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.loaders.accelerate import is_padded_stream
from streammetrics.core.loaders.inspection import get_length
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.results.flat import flatten_scores

R = TypeVar("R")

MAX_CLASSES_WITHOUT_SHIFT = 1000  # More are likely to be a vocabulary.
PADDING_LABEL = -100  # in Trainer and in its models' losses
LOSS_MESSAGE = (
    'Trainer can feed a Mean only with its loss. Name the Mean "loss", and give TrainingArguments '
    'include_for_metrics=["loss"].'
)


class ComputeMetrics(Generic[R]):
    """Scores a `Trainer`'s evaluations, with or without `batch_eval_metrics`. `result` is the latest one's result.

    Trainer removes the rows that it repeats on several ranks, except for an iterable data set with
    `dispatch_batches=False`. Then every row counts, with a warning.

    Args:
        accumulator: What to count. It is not modified. Token logits, `(B, T, C)`, need no `class_dim`. In a
            `Collection`, a `Mean` named "loss" gets Trainer's losses, given `include_for_metrics=["loss"]`.
            With token logits and `shift`, it gets their cross-entropy, so that the batch size has no effect.
            With several `label_names`, each other member gets one output and its labels, by name or in order.
        score: Makes the dict to report from the result. By default it is `to_dict()`.
        shift: True for a causal language model, whose output for one token is scored against the next label.
            Token logits or predicted tokens of over 1,000 classes need True or False.

    >>> import numpy as np, streammetrics as sm, types
    >>> logits, tokens = np.eye(3)[None, [1, 2, 0, 0]], np.array([[0, 1, 2, 0]])
    >>> metrics = ComputeMetrics(sm.Multiclass(3), shift=True)
    >>> metrics(types.SimpleNamespace(predictions=logits, label_ids=tokens))["accuracy"]
    1.0
    """

    def __init__(
        self,
        accumulator: Accumulator[R],
        score: Callable[[R], dict[str, float]] | None = None,
        *,
        shift: bool | None = None,
    ) -> None:
        if not (score is None or callable(score)):
            raise ValueError(
                f"score is {score!r}, but must be a function, such as lambda r: r.to_dict(scores={score!r})."
            )
        self._accumulator, self._score, self._shift = accumulator._create_empty_copy(), score, shift
        self.result: R | None = None
        self._evaluation_id: tuple[int, int] | None = None
        self._row_count = 0  # in this evaluation

    def __call__(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        """Under `batch_eval_metrics`, Trainer calls it for each batch, with `compute_result` True for the last."""
        if (evaluation_id := _get_evaluation_id()) != self._evaluation_id:
            self._reset_counts()  # The previous evaluation may have raised before its last batch.
            self._evaluation_id = evaluation_id
        try:
            for preds, target, losses in _iterate_batches(prediction):
                if isinstance(target, tuple | Mapping):
                    self._row_count += self._update_tasks(preds, target, losses)
                else:
                    self._update_accumulator(self._accumulator, preds, target, losses)
                    self._row_count += len(target)
            if not compute_result:
                return {}
            _warn_if_padded(self._row_count)
            self.result = self._accumulator.compute(sync=False)  # Trainer has gathered the ranks.
            self._reset_counts()
        except BaseException:
            self._reset_counts()  # The counts of a failed evaluation must not carry over to the next.
            raise
        return self._score(self.result) if self._score else flatten_scores(self.result)

    def _reset_counts(self) -> None:
        self._accumulator.reset()
        self._row_count = 0

    def _update_tasks(self, preds: Any, targets: Any, losses: Any) -> int:
        """Give each member its own output and labels, by name or else in order. Return the row count."""
        collection: Any = self._accumulator
        members = {name: collection[name] for name in getattr(collection, "_members", ())}
        task_names = [name for name, member in members.items() if not member._definition.takes_values]
        if not isinstance(targets, Mapping):
            _check_task_order(task_names, getattr(_find_loop_variable("self"), "label_names", ()))
        if isinstance(preds, tuple) and isinstance(preds[0], Mapping):
            preds = preds[0]
        outputs, labels = (
            value
            if isinstance(value, Mapping)
            else dict(zip(task_names, value if isinstance(value, tuple) else (), strict=False))
            for value in (preds, targets)
        )
        if len(targets) != len(task_names) or not {*task_names} <= outputs.keys() & labels.keys():
            raise ValueError(
                f"Trainer gave {len(targets)} sets of labels, but the members that take labels are {task_names}. Use a "
                "Collection with one member for each, in the order of label_names and of the model's outputs."
            )
        for name, member in members.items():
            if name in task_names:
                self._update_accumulator(member, outputs[name], labels[name], losses, is_task=True)
            else:
                _update_members(member, name, None, None, lambda _: (_require_losses(losses), None))
        return len(labels[task_names[0]])

    def _update_accumulator(
        self, accumulator: Any, preds: Any, target: Any, losses: Any, is_task: bool = False
    ) -> None:
        if isinstance(preds, tuple | list):
            preds = preds[0]  # Hidden states may follow the logits.
        class_count = preds.shape[-1] if preds.ndim == 3 else _count_classes(accumulator._definition)
        is_image = bool(accumulator._definition.settings.collect_values("resize"))
        is_token_level = (preds.ndim == 3 and not is_image) or (
            preds.ndim == 2 and preds.shape == target.shape and _has_integer_dtype(preds)
        )
        if self._shift is None and is_token_level and class_count > MAX_CLASSES_WITHOUT_SHIFT:
            raise ValueError(
                f"Token predictions of {class_count:,} classes may be a language model's. Give ComputeMetrics "
                "shift=True if each predicts the next label, as in GPT, or shift=False if its own, as in BERT."
            )
        if self._shift and (is_token_level or not is_task):
            if target.ndim < 2:
                raise ValueError("shift=True needs a label for each token, but there is one for each sequence.")
            preds, target = preds[:, :-1], target[:, 1:]
        is_language_model = self._shift is not None and preds.ndim == 3 and target.ndim == 2
        get_losses = (
            partial(_compute_token_losses, preds)
            if is_language_model
            else partial(_compute_row_weights, losses, _list_padding_labels(accumulator._definition))
        )
        _update_members(accumulator, "", preds, target, get_losses)


def _check_task_order(task_names: list[str], label_names: Sequence[str]) -> None:
    """Trainer drops the names of outputs and labels, so raise if `label_names` show that the order is another."""
    for name, label_name in zip(task_names, label_names, strict=False):
        if name not in label_name and any(name in other_name for other_name in label_names):
            raise ValueError(
                f"The members are {task_names}, but label_names is {list(label_names)}. Trainer passes outputs and "
                "labels by position, so declare the members in the order of label_names and of the model's outputs."
            )


def _compute_token_losses(logits: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy and weight. Trainer's own loss is normalized by model and world size."""
    scores = convert_to_tensor(logits, "predictions").detach()
    labels = convert_to_tensor(target, "label_ids").to(scores.device, torch.long)
    losses = [
        cross_entropy(row.float(), row_labels, reduction="none") for row, row_labels in zip(scores, labels, strict=True)
    ]
    return torch.stack(losses), labels != PADDING_LABEL


def _require_losses(losses: Any) -> Any:
    if losses is None:
        raise ValueError(LOSS_MESSAGE)
    return losses


def _compute_row_weights(losses: Any, padding_labels: Sequence[int], target: Any) -> tuple[Any, Tensor | None]:
    """Each row's loss is its batch's mean over the non-padding labels, so weight it by its count of such labels."""
    losses = _require_losses(losses)
    labels = convert_to_tensor(target, "label_ids").float().reshape(len(target), -1)
    label_mask = torch.isin(labels, labels.new_tensor(padding_labels), invert=True)
    return losses, label_mask.sum(1) if tuple(losses.shape) == (len(target),) else None


def _list_padding_labels(definition: Any) -> list[int]:
    """An `ignore_index` that is no class, such as SegFormer's 255, cannot be in the model's loss either."""
    indices = (index for index in definition.settings.collect_values("ignore_index") if isinstance(index, int))
    return [PADDING_LABEL, *(index for index in indices if not 0 <= index < _count_classes(definition))]


def _count_classes(definition: Any) -> int:
    """Return the maximum class count of the targets of `definition` and its members."""
    members = getattr(definition, "members", None)
    if members is not None:
        return max(map(_count_classes, members.values()))
    return definition.target_dispatcher.spec.target.size if definition.target_dispatcher else 0


def _has_integer_dtype(values: Any) -> bool:
    return not convert_to_tensor(values, "predictions").is_floating_point()


def _update_members(accumulator: Any, name: str, preds: Any, target: Any, get_losses: Callable[[Any], Any]) -> None:
    """Update the members one by one, since their class axes may differ."""
    definition = accumulator._definition
    if definition.settings.values["kind"] == "Collection":
        for member in accumulator:
            _update_members(accumulator[member], member, preds, target, get_losses)
    elif definition.takes_values:
        if name not in ("loss", ""):
            raise ValueError(LOSS_MESSAGE)
        losses, weight = get_losses(target)
        accumulator.update(losses, weight=weight)
    elif preds.ndim == 3 and _has_classes_second(definition.settings, preds, target):
        accumulator.update(preds.swapaxes(1, 2), target.swapaxes(1, 2) if target.ndim == 3 else target)
    else:
        accumulator.update(preds, target)


def _has_classes_second(settings: Any, preds: Any, target: Any) -> bool:
    """Whether the accumulator expects `(B, C, T)`, where Trainer gives `(B, T, C)`."""
    if any(kind.startswith("Binary") for kind in settings.kinds):
        return bool(preds.shape[-1] == 2 and target.shape[:2] == preds.shape[:2])
    return bool(settings.collect_values("class_dim") == {1})


def _iterate_batches(prediction: Any) -> Iterator[tuple[Any, Any, Any]]:
    """With `eval_do_concat_batches=False`, Trainer gives a list of batches."""
    preds, target, losses = prediction.predictions, prediction.label_ids, getattr(prediction, "losses", None)
    if isinstance(preds, list) and isinstance(target, list):
        yield from zip(preds, target, [None] * len(target) if losses is None else losses, strict=True)
    else:
        yield preds, target, losses


def _warn_if_padded(row_count: int) -> None:
    dataset = getattr(_find_loop_variable("dataloader"), "dataset", None)
    if dataset is not None and is_padded_stream(dataset) and row_count != get_length(dataset.dataset):
        warnings.warn(
            f"ComputeMetrics may have counted rows that Accelerate repeats to even out the ranks: it got {row_count:,} "
            "rows, and Trainer does not remove the repeats of an iterable data set with dispatch_batches=False. Use "
            "dispatch_batches=True or a map-style data set. Outside Trainer, use sm.EvaluationBatchSampler.",
            stacklevel=3,
        )


def _find_loop_variable(name: str) -> Any:
    """Return a local variable of the running `Trainer.evaluation_loop`, which `compute_metrics` does not receive."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "evaluation_loop":
            return frame.f_locals.get(name)
    return None


def _get_evaluation_id() -> tuple[int, int] | None:
    """Identify the evaluation by Accelerate's active loaders, since Trainer does not signal that one has started."""
    if (state_module := sys.modules.get("accelerate.state")) is None:
        return None
    gradient_state = state_module.GradientState()
    return len(gradient_state.dataloader_references), id(gradient_state.active_dataloader)
