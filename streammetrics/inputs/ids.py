"""Encodes case ids and group names as the bytes of JSON text, because a state holds only numbers.

Each row has one JSON item, followed by a comma: its id, or one of two placeholders. To avoid a synchronization, integer
ids on a device stay there, in a separate table with the same row order.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs.batch import has_rows
from streammetrics.inputs.classes import Name, to_builtin
from streammetrics.inputs.convert import unwrap_dtensor
from streammetrics.kernels.spec import Array

NO_ID, ID_IN_INTEGER_TABLE = b"null,", b"true,"


def encode_ids(ids: Any, row_count: int, unpadded_row_count: int) -> tuple[Array, Tensor | None]:
    """Encode the ids of the unpadded rows. Return a column of bytes, and a column of any integer ids on a device."""
    integers, ids = None, unwrap_dtensor(ids, "ids")
    if ids is None:
        text = NO_ID * unpadded_row_count
    elif has_rows(ids) and len(ids) != row_count:
        raise ValueError(
            f"ids has {len(ids)} values, but there are {row_count} rows. Give one for each, or one for all."
        )
    elif isinstance(ids, Tensor) and not ids.is_cpu:
        if ids.is_floating_point() or ids.dtype == torch.bool or ids.numel() not in {1, row_count}:
            raise ValueError(f"ids is {ids.dtype} of shape {tuple(ids.shape)}, but must hold one integer for each row.")
        text, integers = (
            ID_IN_INTEGER_TABLE * unpadded_row_count,
            ids.reshape(-1, 1).expand(row_count, 1)[:unpadded_row_count].long(),
        )
    else:
        values = list(to_builtin(ids))[:unpadded_row_count] if has_rows(ids) else [ids] * unpadded_row_count
        if not {int, str}.issuperset(map(type, values)):
            values = list(map(_validate_id, values))
        return encode_names(values), None
    return np.frombuffer(text, np.uint8).reshape(-1, 1), integers


def encode_names(names: Sequence[Name]) -> Array:
    """Encode `names` as a column of bytes. The concatenation of such columns encodes the concatenation of the names."""
    text = json.dumps(names, separators=(",", ":"))[1:-1].encode() + b"," * bool(names)
    return np.frombuffer(text, np.uint8).reshape(-1, 1)


def decode_names(text: Array) -> list[Any]:
    """The inverse of `encode_names`."""
    return json.loads(b"[" + text.tobytes()[:-1] + b"]")  # type: ignore[no-any-return]


def _validate_id(value: Any) -> Name:
    value = os.fspath(value) if isinstance(value, os.PathLike) else to_builtin(value)
    if isinstance(value, list) and len(value) == 1:  # a column of shape (rows, 1)
        return _validate_id(value[0])
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"ids holds {value!r}, but an id must be an integer or a string.")
    return value


def decode_ids(text: Array, integers: Array) -> list[Name | None]:
    """Return each row's id, or None for a row without one."""
    integer_ids = iter(integers.ravel().tolist())
    return [next(integer_ids) if item is True else item for item in decode_names(text)]
