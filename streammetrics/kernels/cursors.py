"""The record from which compiled code reads a store's addresses, and in which it advances the write offset."""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from streammetrics.kernels.devices import get_current_stream
from streammetrics.kernels.spec import NO_LIMIT, Array

_FIELDS = (
    "used_row_count",  # rows written
    "batches",
    "capacity",
    "format",  # the hash of a CPU chunk's RowFormat
    "header",  # addresses, as are the next five
    "scores",
    "truth",
    "weights",
    "group_indices",  # each row's group, or 0
    "batch_ends",  # on the host, the row at which each batch ends, or 0
    "first_batch",  # the index of the batch that `batch_ends` starts with
    "device_key",  # for a GPU: see `compute_device_key`
    "device_header",  # the address of the counters on the GPU
    "step_bytes",  # stride between consecutive batches' counters, or 0 if all batches share them
)
CURSOR = np.dtype([(name, np.int64) for name in _FIELDS])
USED_ROW_COUNT, BATCH_COUNT, CAPACITY, FORMAT, HEADER_ADDRESS, TABLES = range(6)
GROUP_INDICES, BATCH_ENDS, FIRST_BATCH, DEVICE_KEY, DEVICE_HEADER, STEP_BYTES = range(
    _FIELDS.index("group_indices"), len(_FIELDS)
)


def get_address(array: Array) -> int:
    buffer: Any = array
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # a third the cost of `array.ctypes`


def compute_device_key(device: torch.device, contents: Hashable) -> int:
    """Return a key for memory with `contents` (a dtype or row format) on the current stream of `device`."""
    return hash((contents, device, get_current_stream(device)))


class Cursor:
    __slots__ = ("address", "cursor_fields")

    def __init__(self) -> None:
        self.cursor_fields = np.zeros(len(_FIELDS), np.int64)
        self.address = get_address(self.cursor_fields)


class CounterCursor(Cursor):
    """Points at a vector of counters that every batch adds to."""

    __slots__ = ("counters",)

    def __init__(self, counters: torch.Tensor) -> None:
        super().__init__()
        self.counters, self.cursor_fields[CAPACITY] = counters, NO_LIMIT
        self.cursor_fields[DEVICE_KEY] = compute_device_key(counters.device, counters.dtype)
        self.cursor_fields[DEVICE_HEADER] = counters.data_ptr()
