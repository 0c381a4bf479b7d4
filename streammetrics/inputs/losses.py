"""Aligns the values of a `Mean` in a `Collection`, usually a loss, with the batch's targets.

The rule is implemented only here. A fast path reuses the alignment that was inferred for an earlier batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streammetrics.inputs.batch import Batch
from streammetrics.inputs.convert import UNKNOWN_NAME_CODE
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.errors import AMBIGUOUS_FIX
from streammetrics.inputs.label_lists import LabelListTargetDispatcher
from streammetrics.inputs.shapes import broadcast_weight, get_class_axis, is_same_shape
from streammetrics.kernels.devices import get_widest_float, upload_tensor
from streammetrics.kernels.spec import Labels, MeanMask


class TargetMask(NamedTuple):
    """The mask of a batch's targets that differ from `ignore_index`."""

    elements: Tensor  # booleans in the target's shape; concatenated if the rows are ragged
    axis: int | None = None  # the class axis of a one-hot target, or the label axis of a multilabel target
    is_one_hot: bool = False
    ragged_row_counts: Tensor | None = None

    @classmethod
    def from_batch(cls, dispatcher: Dispatcher, batch: Batch) -> TargetMask:
        """Compute the mask of `batch.target`, as converted by a collection member's `dispatcher`."""
        if isinstance(dispatcher, LabelListTargetDispatcher):  # Label lists specify every label, so none is ignored.
            preds = torch.atleast_2d(dispatcher.read_preds(batch))
            row_counts = torch.full(preds.shape[:1], preds.shape[1], device=preds.device)
            return cls(preds.new_ones((), dtype=torch.bool).expand(preds.shape), 1, ragged_row_counts=row_counts)
        batch = Batch(batch.preds, batch.target, context=replace(batch.context))
        row_batches = batch.split_ragged_rows()
        if row_batches is None:
            return cls._from_dense_batch(dispatcher, batch)
        dispatcher.infer_target_encoding(row_batches)
        masks = [cls._from_dense_batch(dispatcher, row_batch).targets.reshape(-1) for row_batch in row_batches]
        return cls(torch.cat(masks), ragged_row_counts=torch.stack([mask.sum() for mask in masks]))

    @classmethod
    def _from_dense_batch(cls, dispatcher: Dispatcher, batch: Batch) -> TargetMask:
        (target, is_one_hot), spec = dispatcher.read_target(batch), dispatcher.spec
        axis = get_class_axis(spec, target.ndim) if is_one_hot or (spec.columns and target.ndim > 1) else None
        elements = torch.atleast_1d(_compute_unignored_mask(target, spec.target))
        if is_one_hot and spec.target.ignored_index >= 0:
            class_indices = target.float().argmax(axis, keepdim=True)
            elements = elements.any(axis, keepdim=True) & (class_indices != spec.target.ignored_index)
        elif is_one_hot:
            elements = elements.any(axis, keepdim=True)
        return cls(elements.expand(target.shape) if is_one_hot else elements, axis, is_one_hot)

    @property
    def samples(self) -> Tensor:
        """The mask without an axis of classes or labels."""
        return self.elements if self.axis is None else self.elements.any(self.axis)

    @property
    def targets(self) -> Tensor:
        """The mask of what a loss function averages over: one-hot rows, or else elements."""
        return self.samples if self.is_one_hot else self.elements

    def count_targets_by_row(self) -> Tensor:
        if self.ragged_row_counts is not None:
            return self.ragged_row_counts
        targets = self.targets
        return targets.flatten(1).sum(1) if targets.ndim > 1 else targets

    def describe_mask(self, target: Tensor, labels: Labels) -> MeanMask | None:
        """Return the elementwise comparison that finds the ignored elements of `target`, or None if none does."""
        if not target.ndim or target.dtype == torch.bool or (self.is_one_hot and labels.ignored_index >= 0):
            return None
        return MeanMask(
            target.ndim, UNKNOWN_NAME_CODE if labels.ignore is None else labels.ignore, labels.size * self.is_one_hot
        )


def _compute_unignored_mask(target: Tensor, labels: Labels) -> Tensor:
    if labels.ignore is None or (target.dtype == torch.bool and labels.boolean_labels != (0, 1)):
        return torch.ones_like(target, dtype=torch.bool)
    if target.dtype not in (torch.int64, torch.float32, torch.float64):  # A narrow dtype would wrap or round the index.
        target = target.float() if target.is_floating_point() else target.long()
    return target != labels.ignore


def match_values(
    name: str, values: Tensor, target_mask: TargetMask, weight: Tensor | None, needs_rows: bool
) -> tuple[Tensor, Tensor | None]:
    """Return `values` with the row axis first, and their weights, which are 0 for ignored targets.

    Args:
        name: The `Mean`'s name, for errors.
        values: The values passed for that `Mean`.
        target_mask: The batch's counted targets.
        weight: The weight that all members share.
        needs_rows: Whether each value must be assigned to a row, as groups require.
    """
    targets, row_counts = target_mask.targets, target_mask.count_targets_by_row()
    is_vector = values.ndim > 0 and len(values) == values.numel()
    has_value_per_row = is_vector and len(values) == len(row_counts)
    if values.numel() == 1 and not has_value_per_row:
        is_weight_per_row = weight is None or weight.numel() in (1, len(row_counts))
        return _apply_mask(values.reshape(()), row_counts if is_weight_per_row else targets, weight)
    for mask in (target_mask.elements, target_mask.samples) if target_mask.axis is not None else (targets,):
        if is_same_shape(values.shape, mask.shape) or (is_vector and values.numel() == mask.numel()):
            return _apply_mask(values.reshape(mask.shape), mask, weight)
    if has_value_per_row:
        # If every row has one counted target, per-row and per-target alignment are identical.
        is_ambiguous = (row_counts.sum() == len(row_counts)) & (row_counts == 0).any()
        message = (
            f"{name} has {len(values)} values, which could be one for each row or one for each counted target, "
            f"and some rows have no counted target. {AMBIGUOUS_FIX}."
        )
        return _reject_if_invalid(is_ambiguous, message, *_apply_mask(values.reshape(-1), row_counts > 0, weight))
    if not is_vector:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but the targets have shape {tuple(targets.shape)}. Pass one "
            "number, or one value for each target, for each counted target or for each row. If the loss is shifted or "
            "transposed, do the same to preds and target. Only if none of its values belongs to an ignored target, "
            f"pass weight={{{name!r}: 1}} to count them all."
        )
    values = values.reshape(-1)
    if not (needs_rows or (weight is not None and weight.ndim)):
        return values, weight
    message = (
        f"{name} has {len(values)} values, which is not the number of rows, of targets or of counted targets, "
        f"so they cannot be matched to weight or groups. {AMBIGUOUS_FIX}."
    )
    # Value i belongs to the i-th counted target. Ignored targets index a prepended zero.
    indices = (targets.reshape(-1).cumsum(0) * targets.reshape(-1)).clamp(max=len(values))
    aligned_values = torch.nn.functional.pad(upload_tensor(values, targets.device), (1, 0))[indices].reshape(
        targets.shape
    )
    return _reject_if_invalid(targets.sum() != len(values), message, *_apply_mask(aligned_values, targets, weight))


def _apply_mask(values: Tensor, mask: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `values` and their weights. `mask` is boolean, or holds the target count of each value."""
    if weight is not None:
        weight = upload_tensor(broadcast_weight(weight, mask.shape), mask.device)
        # Ignored targets may have any weight. A low-precision float could not represent the product.
        mask = torch.where(mask > 0, weight, 0) if mask.dtype == torch.bool else _scale_counts(mask, weight)
    return values.expand(mask.shape), mask


def _scale_counts(counts: Tensor, weight: Tensor) -> Tensor:
    return torch.where(counts > 0, weight.to(get_widest_float(weight.device)), 0) * counts


def _reject_if_invalid(is_invalid: Tensor, message: str, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Raise `message` if `is_invalid`. On a device, set `weight` to NaN instead, so that `compute()` raises."""
    if not is_invalid.is_cpu:
        return values, torch.where(is_invalid, math.nan, weight.to(get_widest_float(weight.device)))
    if is_invalid:
        raise ValueError(message)
    return values, weight


def combine_task_masks(tasks: Sequence[tuple[TargetMask, Any]], values: Tensor) -> tuple[TargetMask, Any]:
    """Return the mask for a loss that may sum over several tasks, and a target with its rows.

    A value counts if any task that has its shape, or else its number of rows, counts the corresponding target.
    """
    if len(tasks) == 1:
        return tasks[0]
    matches = [
        (mask.samples.reshape(values.shape), target)
        for mask, target in tasks
        if values.ndim and (is_same_shape(mask.samples.shape, values.shape) or values.shape == (mask.samples.numel(),))
    ]
    if not matches:
        row_masks = [(mask.count_targets_by_row() > 0, target) for mask, target in tasks]
        row_count = values.numel() if values.numel() > 1 else max(len(rows) for rows, _ in row_masks)
        matches = [(rows, target) for rows, target in row_masks if len(rows) == row_count]
    if not matches:  # It is a vector such as `loss[mask]`, or an error.
        matches = [(mask.samples, target) for mask, target in tasks if mask.samples.shape == tasks[0][0].samples.shape]
    device = matches[0][0].device
    return TargetMask(reduce(torch.logical_or, (upload_tensor(mask, device) for mask, _ in matches))), matches[0][1]


def compute_plain_task_mask(tasks: Sequence[tuple[Dispatcher | None, Any, Any]], values: Any) -> Tensor | None:
    """Return what `combine_task_masks` would, if each (dispatcher, preds, target) has one label for each value."""
    masks = []
    for dispatcher, preds, target in tasks:
        if not (dispatcher and type(preds) is type(target) is type(values) is Tensor and target.shape == values.shape):
            return None
        if (
            dispatcher.spec.columns
            or (target.device, target.layout) != (values.device, torch.strided)
            or not (target.ndim == 1 or preds.ndim > target.ndim > 0)
        ):
            return None
        masks.append(_compute_unignored_mask(target, dispatcher.spec.target))
    return reduce(torch.logical_or, masks) if masks else None
