"""Infers a target's encoding: labels, or a distribution over the classes for each sample.

Scores with a one-hot target have the same shapes as label maps whose length on `class_dim` is the class count.
Such a batch is counted only if its encoding is proved:

- One-hot is proved when every row is a distribution or is ignored.
- Labels are proved by a value that no one-hot array can hold, or by an earlier batch with as many axes and another
  length on `class_dim`. An earlier batch proves nothing against one that is itself one-hot.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from streammetrics.inputs.shapes import get_class_axis, is_same_shape
from streammetrics.kernels.portable import decode_distributions
from streammetrics.kernels.spec import INVALID_TARGET, CountSpec, Labels, Tensors

NO_LABEL = -(2**63)  # never a class, nor an ignore_index
UNPROVED_MESSAGE = (
    "target has shape {shape}, with one entry for each class on axis {axis}, so it may be one-hot or hold labels, "
    "and {reason}. If each element is a label of its own, use one_hot=False. If it is one-hot, use one_hot=True, "
    "and fill the rows that are all 0 with ignore_index."
)


def could_be_one_hot(spec: CountSpec, preds: Tensor, target: Tensor) -> bool:
    """Return whether the shapes allow a one-hot `target`. `preds` may have its shape, or lack its class axis."""
    axis = get_class_axis(spec, target.ndim)
    if target.ndim < 2 or axis is None or target.shape[axis] != spec.target.size:
        return False
    sample_shape = [*target.shape[:axis], *target.shape[axis + 1 :]]
    return is_same_shape(preds.shape, target.shape) or is_same_shape(preds.shape, sample_shape)


def are_label_maps(preds: Tensor, target: Tensor) -> bool:
    """Return whether the shapes allow label maps: equal shapes, with several elements per row."""
    return len(target.shape) > 1 and math.prod(target.shape[1:]) > 1 and is_same_shape(preds.shape, target.shape)


def is_encoding_ambiguous(spec: CountSpec, tensors: Tensors) -> bool:
    """Return whether the shapes allow both one-hot rows and labels, so that the target's values must decide."""
    preds, target, weight, groups = tensors
    if not (could_be_one_hot(spec, preds, target) and is_same_shape(preds.shape, target.shape)):
        return False
    # An elementwise weight or group implies labels. `top_k` and `bounds` need scores, so they imply one-hot.
    has_elementwise_input = any(
        side_input is not None and is_same_shape(side_input.shape, target.shape) for side_input in (weight, groups)
    )
    return bool(target.numel()) and not (has_elementwise_input or spec.top_k or spec.bounds or target.is_meta)


def detect_one_hot(spec: CountSpec, tensors: Tensors) -> bool | None:
    """Return True if the batch proves a one-hot target, False if it proves labels, and otherwise None.

    It uses no earlier batch, and may synchronize with the device.
    """
    preds, target = tensors[:2]
    if target.is_meta or not target.numel() or not preds.numel():
        return None
    if is_encoding_ambiguous(spec, tensors):
        row_summary = _summarize_rows(spec, preds, target, spec.class_dim)
        if not (row_summary.all_distributions or row_summary.has_label):
            raise _make_unproved_error(spec, target, "some rows do not sum to 1, but no value can only be a label")
        return None if row_summary.all_ignored else row_summary.all_distributions
    if could_be_one_hot(spec, preds, target):
        if is_same_shape(preds.shape, target.shape):
            return bool(spec.top_k or spec.bounds)
        row_summary = _summarize_rows(spec, preds, target, spec.class_dim)
        # A soft target with label predictions more likely means that the arguments are swapped.
        return (
            True if row_summary.all_distributions and row_summary.all_integers and not row_summary.all_ignored else None
        )
    if not are_label_maps(preds, target):
        return None
    if target.shape[-1] == spec.target.size:
        row_summary = _summarize_rows(spec, preds, target, -1)
        if (row_summary.all_distributions or row_summary.is_zero_padded) and not row_summary.all_ignored:
            fix = "move that axis with movedim(-1, 1)" if spec.threshold_spec else "use class_dim=-1"
            raise ValueError(
                f"target has shape {tuple(target.shape)} and is one-hot along its last axis, but the classes are "
                f"expected on axis {spec.class_dim}. If it is one-hot, {fix}. If it holds labels, use one_hot=False."
            )
    return False


def check_labels(spec: CountSpec, tensors: Tensors, is_proved_by_shape: bool) -> Tensor:
    """Return the target of an ambiguous batch that follows label maps. Raise unless it is proved to hold labels.

    On a device it does not synchronize: it replaces every label by `NO_LABEL`, so that `compute()` raises.
    """
    preds, target = tensors[:2]
    is_distribution, is_ignored, has_label = _classify_rows(spec, target, spec.class_dim)[1:]
    is_one_hot = is_distribution.all()
    is_proved = is_ignored.all() | (~is_one_hot if is_proved_by_shape else has_label)
    if not preds.is_cpu:
        return torch.where(is_proved, target.float() if target.is_floating_point() else target.long(), NO_LABEL)
    if not is_proved:
        reason = "it is one-hot, but an earlier batch held labels" if is_one_hot else "no value can only be a label"
        raise _make_unproved_error(spec, target, reason)
    return target


def _make_unproved_error(spec: CountSpec, target: Tensor, reason: str) -> ValueError:
    return ValueError(UNPROVED_MESSAGE.format(shape=tuple(target.shape), axis=spec.class_dim, reason=reason))


def is_one_hot(spec: CountSpec, preds: Tensor, target: Tensor, encoding: bool | None) -> bool:
    """Return whether to treat `target` as one-hot. If `encoding` is None, an ambiguous target has no samples."""
    if encoding is False:
        return False
    if could_be_one_hot(spec, preds, target):
        return encoding or is_same_shape(preds.shape, target.shape)
    if encoding and target.numel() and are_label_maps(preds, target):
        raise ValueError(
            f"The predictions and target have shape {tuple(target.shape)}, so they can only be labels, but this "
            f"accumulator reads a target in that shape as one-hot, with {spec.target.size} entries on axis "
            f"{spec.class_dim}. If every batch holds labels, use one_hot=False and count them again."
        )
    return False


class _RowSummary(NamedTuple):
    """Properties of a target's rows along one axis."""

    all_distributions: bool  # or ignored
    all_ignored: bool
    all_integers: bool
    has_label: bool  # a value that no one-hot array can hold
    is_zero_padded: bool  # Some are distributions, the rest are zeros, and every prediction is a distribution.


def _classify_rows(spec: CountSpec, target: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows along `axis`, a mask of distribution or ignored rows, a mask of ignored elements, `has_label`."""
    rows = target.detach().movedim(axis, -1).float()
    is_ignored = rows == (math.nan if spec.target.ignore is None else float(spec.target.ignore))
    has_label = (((rows >= 2) | (rows <= -1)) & ~is_ignored).any()
    return rows, decode_distributions(rows, spec.target) > INVALID_TARGET, is_ignored, has_label


def _summarize_rows(spec: CountSpec, preds: Tensor, target: Tensor, axis: int) -> _RowSummary:
    rows, is_distribution, is_ignored, has_label = _classify_rows(spec, target, axis)
    is_zero_row = (rows == 0).all(-1)
    is_zero_padded = (
        (is_distribution | is_zero_row).all()
        & (is_distribution & ~is_zero_row).any()
        & is_same_shape(preds.shape, target.shape)
    )
    if is_same_shape(preds.shape, target.shape):
        scores = preds.detach().reshape(target.shape).movedim(axis, -1)
        is_zero_padded &= (decode_distributions(scores, Labels(spec.target.size)) > INVALID_TARGET).all()
    flags = is_distribution.all(), is_ignored.all(), (rows % 1 == 0).all(), has_label, is_zero_padded
    return _RowSummary(*torch.stack(flags).tolist())  # one device synchronization
