"""Parses the `groups` argument of a `Grouped` that has no declared groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs import tables
from streammetrics.inputs.batch import has_rows, is_list_of_rows
from streammetrics.inputs.classes import Name, to_builtin
from streammetrics.inputs.convert import convert_to_array, convert_to_tensor, is_missing
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import to_array, to_host_array
from streammetrics.kernels.spec import Array

MIN_ID, MAX_SIGNED_ID, MAX_ID = -(2**63), 2**63 - 1, 2**64 - 1


class GroupIds(NamedTuple):
    """The group of a batch, or of each of its rows or samples."""

    values: Values  # integer IDs, or indices into `names`: an array, or a tensor that is not on the CPU
    names: list[Name] | None = None  # distinct

    def select_rows(self, row_count: int, unpadded_row_count: int) -> "GroupIds":
        """Return one group for each unpadded row. Raise unless there is one group in total or one for each row."""
        shape = tuple(self.values.shape)
        if shape not in {(), (row_count,), (row_count, 1)}:
            raise ValueError(
                f"groups has shape {shape}, but the batch has {row_count} rows. "
                "Pass one group for each row, or one for the batch."
            )
        if shape:
            return GroupIds(self.values.reshape(-1)[:unpadded_row_count], self.names)
        broadcast_to = torch.broadcast_to if isinstance(self.values, Tensor) else np.broadcast_to
        return GroupIds(broadcast_to(self.values, (unpadded_row_count,)), self.names)

    def factorize(self) -> tuple[list[Name], Array]:
        """Return the distinct groups, and each value's index among them. It synchronizes with a device."""
        values = to_host_array(self.values)
        distinct_values, indices = np.unique(values, return_inverse=True)
        names = distinct_values.tolist()
        return names if self.names is None else list(map(self.names.__getitem__, names)), indices.reshape(values.shape)


def parse_group_ids(groups: Any) -> GroupIds:
    """Parse `groups` without synchronizing with a device."""
    if isinstance(groups, Tensor) or (isinstance(groups, list | tuple) and groups and isinstance(groups[0], Tensor)):
        tensor = convert_to_tensor(groups, "groups").detach()
        if tensor.is_floating_point() and not (tensor.is_cpu and tensor.itemsize >= 4):
            raise ValueError(f"groups is {tensor.dtype}, which rounds large IDs. Pass an integer tensor.")
        if not tensor.is_cpu:
            return GroupIds(tensor.byte() if tensor.dtype == torch.bool else tensor)
        array = to_array(tensor)
    elif isinstance(groups, list | tuple) or not has_rows(groups):
        # NumPy would convert integers to text beside a string, and to floats beside an integer above 2**63.
        array = np.array(groups if has_rows(groups) else to_builtin(groups), object)
    elif tables.is_pandas_column(groups) and groups.dtype.kind == "O" and not is_list_of_rows(groups):
        indices, distinct_values = groups.factorize(use_na_sentinel=False)
        values, names = _index_objects(np.asarray(distinct_values, object))
        return GroupIds(values[indices], names)
    else:
        array = convert_to_array(groups, "groups")
    if array.dtype.kind in "biu":
        return GroupIds(array.view(np.uint8) if array.dtype == bool else array)
    if array.dtype.kind == "f":
        return GroupIds(_convert_floats_to_ids(array))
    if array.dtype.kind not in "OUST":
        raise ValueError(f"groups is {array.dtype}, but must hold integers or text. Convert it with astype(str).")
    return _index_objects(array)


def _convert_floats_to_ids(array: Array) -> Array:
    """Accept the floats that exactly one integer rounds to."""
    is_valid = (abs(array) < 2.0 ** (np.finfo(array.dtype).nmant + 1)) & (np.floor(array) == array)
    if not is_valid.all():
        raise _make_name_error(array[~is_valid][0].item())
    return array.astype(np.int64)


def _index_objects(array: Array) -> GroupIds:
    values = array.ravel().tolist()
    value_types = set(map(type, values))
    if value_types <= {int} and min(values, default=0) >= MIN_ID and max(values, default=0) <= MAX_SIGNED_ID:
        return GroupIds(array.astype(np.int64))
    if value_types != {str}:
        values = list(map(_validate_name, values))
    index_by_name = {name: index for index, name in enumerate(dict.fromkeys(values))}
    indices = np.fromiter(map(index_by_name.__getitem__, values), np.int64, len(values))
    return GroupIds(indices.reshape(array.shape), list(index_by_name))


def _validate_name(value: Any) -> Name:
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, not its repr
    if isinstance(value, float | np.floating):
        return int(_convert_floats_to_ids(np.array([value]))[0])
    if isinstance(value := to_builtin(value), bytes):
        return value.decode()
    if isinstance(value, int) and MIN_ID <= value <= MAX_ID:
        return int(value)
    raise _make_name_error(value)


def _make_name_error(value: Any) -> ValueError:
    if is_missing(value):
        fix = 'Replace missing values with a group of their own, such as "unknown" or -1.'
    elif isinstance(value, float):
        fix = "Floats round large IDs, so keep IDs in an integer dtype, and bin a continuous value."
    else:
        fix = "Convert each group to one string."
    return ValueError(f"groups holds {value!r}, but a group must be text or an integer of at most 64 bits. {fix}")


def argsort_names(names: Array | Sequence[Name]) -> Array:
    """Return the indices that sort `names`: integers in ascending order, then text in code point order."""
    if isinstance(names, np.ndarray) and names.dtype != object:
        return names.argsort()
    values, indices = list(names), range(len(names))
    integer_indices = [index for index in indices if not isinstance(values[index], str)]
    text_indices = [index for index in indices if isinstance(values[index], str)]
    return np.array(
        [*sorted(integer_indices, key=values.__getitem__), *sorted(text_indices, key=values.__getitem__)], np.int64
    )
