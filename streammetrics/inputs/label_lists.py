"""Reads the target of `Multilabel(targets="indices")`: a list, set or padded array of labels for each row."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs.batch import Batch, has_rows, to_row_list
from streammetrics.inputs.classes import Classes, to_builtin
from streammetrics.inputs.convert import UNKNOWN_NAME_CODE, convert_to_array, convert_to_tensor, is_missing
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.vocabularies import Vocabularies, reject_ambiguous_numbers
from streammetrics.kernels.label_lists import LabelLists
from streammetrics.kernels.spec import INVALID_TARGET, Array, CountSpec

ROW_TYPES = frozenset([list, tuple, set, frozenset])
INDICATORS_MESSAGE = (
    'target {description}, which is an indicator matrix, but targets="indices" expects the labels of each row. '
    'Use targets="indicators".'
)


class LabelListReader:
    """Converts a target to `LabelLists`. An entry is a label or its name, or the padding value `ignore_index`."""

    def __init__(self, classes: Classes, ignore_index: int | None) -> None:
        if ignore_index is not None and classes.find_index(ignore_index) is not None:
            raise ValueError(
                f'ignore_index is {ignore_index}, but with targets="indices" it pads the label lists, so it must not '
                f"be one of the labels, {classes}. Pad with another value, such as -100."
            )
        self._classes, self._labels = classes, classes.to_labels(ignore_index)
        vocabulary = Vocabularies(CountSpec(self._labels, self._labels), classes).target
        self._vocabulary = vocabulary._replace(columns=None, ragged_fix="Give one flat list of labels for each row.")

    def read_lists(self, target: Any) -> LabelLists:
        entries, offsets = self._flatten_rows(target)
        values = convert_to_tensor(entries, "target", self._vocabulary).detach()
        if values.ndim != 1:
            raise ValueError(
                f'target has label lists with {values.ndim} axes, but with targets="indices" each row must be a flat '
                "list of labels. Reshape preds to (rows, labels), and give one list for each row."
            )
        if values.dtype == torch.bool:
            raise ValueError(INDICATORS_MESSAGE.format(description="holds booleans"))
        if self._classes.numerals:
            reject_ambiguous_numbers(entries, "target", self._vocabulary, self._classes)
        return LabelLists(self._reject_indicators(values, offsets), offsets, self._labels)

    def _flatten_rows(self, target: Any) -> tuple[Any, Array]:
        """Return the unconverted entries of all rows, and the offset of each row in them."""
        if hasattr(target, "toarray") or getattr(target, "layout", torch.strided) is not torch.strided:
            raise ValueError(INDICATORS_MESSAGE.format(description="is a sparse matrix"))
        if isinstance(target, Mapping | set | frozenset) or not has_rows(target):
            raise ValueError(
                f'target is a {type(target).__name__} with no row axis, but targets="indices" expects a list of labels '
                "for each row, as in [[0, 2], [1]]."
            )
        if isinstance(target, Tensor) or len(getattr(target, "shape", ())) > 1:
            convert = convert_to_tensor if isinstance(target, Tensor) else convert_to_array
            matrix = convert(target, "target", self._vocabulary)
            width = matrix.shape[1] if matrix.ndim > 1 else 1
            entries = matrix.reshape(len(matrix) * width, *matrix.shape[2:])
            return entries, np.arange(len(matrix) + 1, dtype=np.int64) * width

        rows = to_row_list(target)
        row_types = set(map(type, rows))
        has_tensor_rows = row_types == {Tensor} and len({(row.ndim, row.device) for row in rows}) == 1 == rows[0].ndim
        if not (has_tensor_rows or row_types <= ROW_TYPES):
            rows = [_convert_row(row, row_index) for row_index, row in enumerate(rows)]
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=offsets[1:])
        if has_tensor_rows:  # An empty row has a float dtype by default, which would promote the others.
            return torch.cat([row for row in rows if row.numel()] or rows), offsets
        return list(chain.from_iterable(rows)), offsets

    def _reject_indicators(self, values: Tensor, offsets: Array) -> Tensor:
        """Raise if `values` is a 0/1 matrix with a column per label. On a device, make every value invalid instead."""
        label_count = self._labels.size
        is_full_width = 0 < len(values) == label_count * (len(offsets) - 1) and (np.diff(offsets) == label_count).all()
        if label_count <= 2 or not is_full_width:  # [0, 1] is a plausible label list, but [0, 1, 0] is not.
            return values
        values = values if values.is_floating_point() else values.long()
        is_binary = (values == 0) | (values == 1)
        is_matrix = is_binary.all()
        if not values.is_cpu:
            return torch.where(is_matrix, np.nan if values.is_floating_point() else UNKNOWN_NAME_CODE, values)
        if is_matrix:
            raise ValueError(INDICATORS_MESSAGE.format(description=f"has {label_count} columns of 0 and 1"))
        return values

    def check_label_indices(self, batch: Batch, lists: LabelLists, label_indices: Tensor) -> None:
        """Raise a ValueError for the first invalid entry of `label_indices`, a CPU tensor, if there is one."""
        invalid_entries = np.flatnonzero(label_indices.numpy() == INVALID_TARGET)
        if not len(invalid_entries):
            return
        value = to_builtin(self._flatten_rows(batch.target)[0][invalid_entries[0]])
        row_index = np.searchsorted(lists.offsets, invalid_entries[0], side="right") - 1
        fix = (
            "Check its spelling, or add it to the classes."
            if isinstance(value, str)
            else f"If it marks padding, it must equal ignore_index, which is {self._labels.ignore}."
        )
        raise ValueError(
            f"target holds {value!r} {batch.row_description} {row_index}, but the labels are {self._classes}. {fix}"
        )


def _convert_row(row: Any, row_index: int) -> Any:
    """Return the labels of `row` as a built-in collection. A scalar or a string is one label."""
    if is_missing(row := to_builtin(row)) or isinstance(row, Mapping):
        raise ValueError(
            f"target holds {row!r} in row {row_index}, but a list of labels is expected. "
            "For a row with no labels, pass []. If its labels are unknown, drop the row."
        )
    return row if has_rows(row) else [row]


class LabelListTargetDispatcher(Dispatcher):
    """The `target_dispatcher` of a metric whose target holds label lists, which `read_target` cannot convert."""

    def read_preds(self, batch: Batch) -> Tensor:
        """Return `batch.preds` as a tensor, which has the shape of the indicator matrix that the lists describe."""
        return convert_to_tensor(batch.preds, batch.preds_name, self.vocabularies.preds)
