"""Sums of floats in float64, for means and for users' own accumulators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels import select_backend
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import CPU, to_array
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_TARGET, INVALID_WEIGHT, WEIGHTED_FLAG, FastPath, MeanMask
from streammetrics.kernels.transaction import Transaction


def find_mean_fast_path(values: Any, weight: Any, target: Any = None, mask: MeanMask | None = None) -> FastPath | None:
    """Return a fast path for a mean of similar inputs, or None. With a `mask`, it takes a target."""
    inputs = values, weight, target
    if not {Tensor, float, int, type(None)}.issuperset(map(type, inputs)):
        return None
    device = next((value.device for value in inputs if type(value) is Tensor and not value.is_cpu), CPU)
    return select_backend(device, adds_floats=True).find_mean_fast_path(inputs, mask, device)


def add_mean(counter_buffer: CounterBuffer, values: Tensor, weight: Tensor | None, transaction: Transaction) -> None:
    """`Backend.add_mean` in NumPy or in plain torch operations."""
    if weight is not None:
        ones = torch.ones(values.numel(), 1, dtype=torch.uint8, device=values.device)
        add_column_sums(counter_buffer, [values.reshape(-1, 1), ones], weight.reshape(-1), transaction)
    elif values.is_cpu:
        counts = np.zeros(counter_buffer.size)
        counts[HEADER_SIZE], counts[HEADER_SIZE + 1] = np.add.reduce(to_array(values), None, np.float64), values.numel()
        counter_buffer.add_counts(counts, transaction)
    else:  # The count is also added on the device, so that replays of a CUDA graph add it.
        total, value_count = counter_buffer.get_device_buffer(values.device, torch.float64)[HEADER_SIZE:]
        transaction.add_operation(total.add_, values.sum(dtype=torch.float64))
        transaction.add_operation(value_count.add_, values.numel())


def add_column_sums(
    counter_buffer: CounterBuffer, tables: Sequence[Tensor], weight: Tensor | None, transaction: Transaction
) -> None:
    """Add each column's sum of the (rows, columns) `tables` to consecutive counters.

    A row whose weight is 0 or invalid is excluded, whatever its values. Invalid weights are counted in the header.
    """
    is_on_host = tables[0].is_cpu  # NumPy has less call overhead than torch
    xp: Values = np if is_on_host else torch
    header = (
        np.zeros(HEADER_SIZE) if is_on_host else torch.zeros(HEADER_SIZE, dtype=torch.float64, device=tables[0].device)
    )
    arrays = [to_array(table) if is_on_host else table for table in tables]
    if weight is not None:
        weights = to_array(weight).astype(np.float64) if is_on_host else weight.double()
        is_valid = (weights >= 0) & (weights < math.inf)
        header[INVALID_TARGET - INVALID_WEIGHT], header[WEIGHTED_FLAG] = (~is_valid).sum(), 1
        weights = xp.where(is_valid, weights, 0.0)[:, None]
        arrays = [xp.where(weights > 0, table, 0) * weights for table in arrays]
    counter_buffer.add_counts(
        xp.concatenate([header, *(table.sum(0, dtype=xp.float64) for table in arrays)]), transaction
    )
