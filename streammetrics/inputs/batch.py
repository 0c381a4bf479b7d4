"""The arguments of one `update()`, and the context that derived batches share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from streammetrics.kernels.spec import FastPath


@dataclass(slots=True)
class UpdateContext:
    """Per-update flags, shared by a batch and the batches derived from it."""

    can_raise: bool = True  # False under torch.compile, where invalid samples are counted and `compute()` raises
    one_hot: bool | None = None  # the encoding of a target with the shape of the scores, or None if unknown
    label_ndim: int = 0  # `ndim` of the latest target whose shape allowed only label maps
    has_proved_labels: bool = False  # If True, batches derived from this one skip the one-hot check.
    fast_path: FastPath | None = None  # set by the dispatcher, for later batches with this layout


@dataclass(slots=True)
class Batch:
    preds: Any
    target: Any
    weight: Any = None
    groups: Any = None
    named_inputs: Mapping[str, Any] = field(default_factory=dict)  # further inputs, such as another model's predictions
    context: UpdateContext = field(default_factory=UpdateContext)
    count_unpadded_rows: Callable[[int], int] | None = None  # maps the row count to the unpadded row count
    # Used in error messages.
    preds_name: str = "preds"
    row_description: str = "in row"
    first_row_index: int = 0
    aligned_targets: Mapping[str, Any] | None = None  # by `preds_name`: the target that a mean is aligned to

    @property
    def inputs(self) -> tuple[Any, Any, Any, Any]:
        return self.preds, self.target, self.weight, self.groups

    @property
    def row_count(self) -> int:
        """The length of the first input that has a row axis, or 1 if none has."""
        preds = self.preds
        if isinstance(preds, Tensor) and preds.ndim > getattr(self.target, "ndim", 0) > 1 and len(preds) == 1:
            return 1  # one image, whose target was squeezed
        inputs = (self.target, preds, *self.named_inputs.values(), self.weight)
        columns: Any = (next(iter(value.values()), None) if isinstance(value, Mapping) else value for value in inputs)
        return next((len(value) for value in columns if has_rows(value)), 1)

    @property
    def row_labels(self) -> Any:
        """The input that identifies the rows: `target`, else the entry in `aligned_targets`, else `preds`."""
        return (self.aligned_targets or {}).get(self.preds_name, self.preds) if self.target is None else self.target

    def get_unpadded_row_count(self, row_count: int) -> int:
        return self.count_unpadded_rows(row_count) if self.count_unpadded_rows else row_count

    def split_ragged_rows(self) -> list[Batch] | None:
        """Return one batch per unpadded row if `preds` and `target` are ragged lists, and otherwise None."""
        if type(self.target) is Tensor or not (is_list_of_rows(self.target) and is_list_of_rows(self.preds)):
            return None
        preds, target = to_row_list(self.preds), to_row_list(self.target)
        if len(preds) != len(target) or len(set(map(_get_row_shape, target))) == 1:
            return None

        def slice_row(value: Any, name: str, row_index: int) -> Any:
            if not has_rows(value):
                return value
            if len(value) != len(target):
                raise ValueError(
                    f"{name} has {len(value)} values, but there are {len(target)} rows. Give one for each."
                )
            return [value[row_index]]

        weight, groups = (to_row_list(value) if has_rows(value) else value for value in (self.weight, self.groups))
        return [
            replace(
                self,
                preds=[preds[row_index]],
                target=[target[row_index]],
                weight=slice_row(weight, "weight", row_index),
                groups=slice_row(groups, "groups", row_index),
                count_unpadded_rows=None,
                first_row_index=row_index,
            )
            for row_index in range(self.get_unpadded_row_count(len(target)))
        ]


def has_rows(value: Any) -> bool:
    """Return whether `value` has a row axis, as opposed to being a scalar for the whole batch."""
    if type(value) is Tensor:
        return value.ndim > 0
    return (
        value is not None
        and isinstance(value, Sized)
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def to_row_list(rows: Any) -> list[Any]:
    """Convert `rows` to a list. Elements of a polars or Arrow column become built-in objects."""
    return getattr(rows, "to_list", getattr(rows, "to_pylist", lambda: list(rows)))()


def is_list_of_rows(value: Any) -> bool:
    """Return whether `value` is a list or column whose items are lists, arrays or tensors."""
    if isinstance(value, Tensor | Mapping) or not has_rows(value) or len(getattr(value, "shape", ())) > 1:
        return False
    if isinstance(value, np.ndarray) and value.dtype != object:
        return False
    return has_rows(next(iter(value), None))


def _get_row_shape(row: Any) -> tuple[int, ...]:
    if hasattr(row, "shape"):
        return tuple(row.shape)
    return (len(row), *_get_row_shape(next(iter(row), None))) if has_rows(row) else ()
