"""Matches the shapes of a batch's tensors, and computes the strides that iterate over them together.

Axes of length 1 are ignored: (N, 1) matches (N,), and (N, 1, H, W) matches (N, H, W).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from streammetrics.kernels.spec import (
    CLASS_AXIS,
    UNIT_AXIS,
    BatchLayout,
    CountSpec,
    Labels,
    Operand,
    PredictionRule,
    Tensors,
)

AxisRoles = tuple[int, ...]


class Axis(NamedTuple):
    size: int
    role: int  # the index among the sample axes, or CLASS_AXIS


def get_class_axis(spec: CountSpec, ndim: int) -> int | None:
    """Return the class or label axis of a tensor with `ndim` axes, or None if `spec.class_dim` is out of range."""
    if ndim == 1:
        return 0  # a single sample
    return spec.class_dim % ndim if -ndim <= spec.class_dim < ndim else None


def is_same_shape(first_shape: Sequence[int], second_shape: Sequence[int]) -> bool:
    return (0 in first_shape and 0 in second_shape) or [size for size in first_shape if size != 1] == [
        size for size in second_shape if size != 1
    ]


def broadcast_weight(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast a scalar, per-row or elementwise `weight` to `shape`."""
    if weight.shape == shape:
        return weight
    if is_same_shape(weight.shape, shape):
        return weight.reshape(shape)
    if weight.ndim and not (is_same_shape(weight.shape, shape[:1]) and len(weight) == shape[0]):
        allowed_shapes = " or ".join(dict.fromkeys([str(tuple(shape[:1])), str(tuple(shape))]))
        raise ValueError(f"weight has shape {tuple(weight.shape)}. Give one number, or the shape {allowed_shapes}.")
    return weight.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)


def infer_layout(spec: CountSpec, tensors: Tensors, one_hot: bool, preds_name: str = "preds") -> BatchLayout:
    """Return the layout of `tensors`. If `one_hot`, the target has one entry per class along `spec.class_dim`."""
    preds, target, weight, groups = tensors
    class_axis_index = (
        get_class_axis(spec, target.ndim)
        if one_hot
        else _find_column_axis(spec, target.shape)
        if spec.columns
        else None
    )
    sample_axis_numbers = iter(range(target.ndim))
    axes = [
        Axis(size, CLASS_AXIS if axis == class_axis_index else next(sample_axis_numbers))
        for axis, size in enumerate(target.shape)
    ]
    sample_axes = [axis for axis in axes if axis.role != CLASS_AXIS]
    element_axes = axes if spec.columns else sample_axes

    preds_roles = _match_axis_roles(element_axes, preds.shape)
    has_class_scores = preds_roles is None
    if preds_roles is None:
        preds_roles = _match_score_roles(spec, sample_axes, preds.shape, target.shape, preds_name)
    elif (spec.top_k or spec.bounds) and target.numel():
        raise ValueError(
            f"{preds_name} has the shape of the labels, {tuple(preds.shape)}, so it holds labels, but "
            f"{'top_k needs' if spec.top_k else 'curves and calibration need'} a score for each class."
        )
    rule = PredictionRule.ARGMAX if has_class_scores and spec.threshold_spec is None else PredictionRule.LABEL
    if spec.threshold_spec and (preds.is_floating_point() or not spec.threshold_spec.accepts_labels):
        rule = PredictionRule.BIN if spec.bins else PredictionRule.THRESHOLD
    has_two_columns = has_class_scores and spec.threshold_spec is not None

    def make_operand(tensor: Tensor, roles: AxisRoles, labels: Labels | None) -> Operand:
        if labels and tensor.dtype == torch.bool and labels.boolean_labels != (0, 1):
            labels = Labels(2)  # True is the second class, whatever its value
        strides_by_role = dict(zip(roles, tensor.stride(), strict=True))
        strides = tuple(strides_by_role.get(axis.role, 0) for axis in sample_axes)
        return Operand(tensor.dtype, strides or (0,), strides_by_role.get(CLASS_AXIS, 0), labels, roles)

    def make_side_operand(
        tensor: Tensor | None, name: str, labels: Labels | None, *candidate_axes: list[Axis]
    ) -> Operand | None:
        return (
            None
            if tensor is None
            else make_operand(tensor, _match_side_input_roles(tensor.shape, name, element_axes, candidate_axes), labels)
        )

    preds_labels = Labels(2) if has_two_columns else spec.preds
    return BatchLayout(
        rule,
        tuple(axis.size for axis in sample_axes) or (min(target.numel(), 1),),
        make_operand(preds, preds_roles, preds_labels if rule is PredictionRule.LABEL else None),
        make_operand(target, _match_axis_roles(axes, target.shape) or (), spec.target),
        make_side_operand(weight, "weight", None, sample_axes[:1], sample_axes, element_axes),
        make_side_operand(groups, "groups", spec.groups, sample_axes[:1], sample_axes),
        one_hot,
        has_two_columns,
    )


def _match_axis_roles(expected_axes: Sequence[Axis], shape: Sequence[int]) -> AxisRoles | None:
    """Return the role of each axis of `shape`, or None unless it equals `expected_axes` up to axes of length 1."""
    if not is_same_shape([axis.size for axis in expected_axes], shape):
        return None
    non_unit_roles = (axis.role for axis in expected_axes if axis.size != 1)
    return tuple(UNIT_AXIS if size == 1 or 0 in shape else next(non_unit_roles) for size in shape)


def _match_side_input_roles(
    shape: Sequence[int], name: str, element_axes: list[Axis], candidate_axes: Sequence[list[Axis]]
) -> AxisRoles:
    if not shape:
        return ()
    for expected_axes in candidate_axes:
        # (1, N) is not one value for each of N rows.
        is_transposed = (
            len(shape) == len(element_axes) > len(expected_axes) > 0
            and shape[element_axes.index(expected_axes[0])] != expected_axes[0].size
        )
        if not is_transposed and (roles := _match_axis_roles(expected_axes, shape)) is not None:
            return roles
    allowed_shapes = dict.fromkeys(str(tuple(axis.size for axis in expected_axes)) for expected_axes in candidate_axes)
    raise ValueError(
        f"{name} has shape {tuple(shape)}, but target has {tuple(axis.size for axis in element_axes)}. "
        f"Give one for each row or each sample: shape {' or '.join(allowed_shapes)}."
    )


def _match_score_roles(
    spec: CountSpec, sample_axes: list[Axis], shape: Sequence[int], target_shape: Sequence[int], name: str
) -> AxisRoles:
    """Return the axis roles of predictions that have one score per class. Raise if the shapes do not match."""
    roles_by_class_axis = {
        axis: _match_axis_roles(sample_axes, [*shape[:axis], *shape[axis + 1 :]]) for axis in range(len(shape))
    }
    candidate_axes = [axis for axis, roles in roles_by_class_axis.items() if roles is not None]
    matching_axes = [axis for axis in candidate_axes if shape[axis] == spec.preds.size]
    axis = get_class_axis(spec, len(shape))
    accepts_scores = spec.threshold_spec is None or (spec.threshold_spec.unit != "raw" and not spec.columns)
    if accepts_scores and axis is not None and axis in matching_axes:
        roles = roles_by_class_axis[axis] or ()
        return *roles[:axis], CLASS_AXIS, *roles[axis:]

    if spec.columns:
        fix = "They must be the same. For one class a row, use Multiclass."
    elif spec.threshold_spec and matching_axes and not accepts_scores:
        fix = 'Two columns of scores="raw" could be combined in many ways. Declare "logits" or "probabilities".'
    elif spec.threshold_spec and matching_axes:
        fix = f"The two columns must be axis 1: pass {name}.movedim({matching_axes[-1]}, 1)."
    elif spec.threshold_spec:
        fix = "They must be the same, or the predictions may have two columns, as (N, 2)."
    elif matching_axes:
        fix = (
            f"But class_dim is {spec.class_dim}. "
            f"Use class_dim={-1 if matching_axes[-1] == len(shape) - 1 else matching_axes[-1]}."
        )
    elif axis is not None and axis in candidate_axes:
        fix = f"That is {shape[axis]} scores a sample, but there are {spec.preds.size} classes."
    else:
        fix = f"Pass labels in the target's shape, or scores with one more axis of {spec.preds.size} classes."
    if len(target_shape) > len(shape) and spec.preds.size in target_shape and not spec.columns:
        fix += " The order is update(preds, target). If it is right and the target is soft, use one_hot=True."
    raise ValueError(f"{name} has shape {tuple(shape)} and target has {tuple(target_shape)}. {fix}")


def _find_column_axis(spec: CountSpec, shape: Sequence[int]) -> int | None:
    axis = get_class_axis(spec, len(shape))
    if axis is not None and shape[axis] == spec.columns:
        return axis
    if not math.prod(shape) or (spec.columns == 1 and len(shape) <= 1):
        return None
    fix = 'Give one column of 0 or 1 for each label. For lists of labels, give sm.Multilabel the targets "indices".'
    fix = "Use class_dim=-1." if shape and shape[-1] == spec.columns else fix
    raise ValueError(
        f"target has shape {tuple(shape)}, but axis {spec.class_dim} should hold the {spec.columns} labels. "
        f"{fix} For one class a row, use Multiclass."
    )
