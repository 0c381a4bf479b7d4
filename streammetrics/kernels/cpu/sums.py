"""The CPU's fast path for a mean: compiled code adds the sum and the weight of a small tensor or a number."""

from functools import cache
from typing import Any

import numpy as np
import torch

from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.native.dlpack import describe_tensor, find_describe_function
from streammetrics.kernels.native.entry import FLOAT_ADDRESS, REQUEST, get_entry_function
from streammetrics.kernels.native.intrinsics import (
    Code,
    allocate_stack,
    compile_stage,
    register_jitable,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.records import make_record_dtype, make_records
from streammetrics.kernels.native.values import ABSENT, MEAN_FIELDS, NUMBER, VALUES_BYTES, count_rows, describe_values
from streammetrics.kernels.spec import HEADER_SIZE, PREDS, TARGET, WEIGHT, WEIGHTED_FLAG, MeanMask

MAX_VALUES = 2**20  # The fast path does not release the GIL.
DTYPES = ("float32", "float64", "int64")
TEMPLATE = make_record_dtype(*MEAN_FIELDS, "one_hot_classes", *DTYPES)


@register_jitable
def _is_readable(values: Any, template: Any) -> Any:
    return (
        values.dtype in (ABSENT, NUMBER, template.float32, template.float64, template.int64)
        and values.size <= MAX_VALUES
    )


@register_jitable
def _load_value(values: Any, index: int, template: Any) -> Any:
    if values.dtype == template.float32:
        return np.float64(to_pointer(values.data, "float32")[index])
    if values.dtype == template.int64:
        return np.float64(to_pointer(values.data, "int64")[index])
    return to_pointer(values.data, "float64")[index]


def make_mean_adder() -> Code:
    def run_request(request_address: int, is_dry_run: int) -> Any:
        request = to_record(request_address, REQUEST)
        template, values = (
            to_record(request.template, TEMPLATE),
            describe_values(request_address, PREDS, allocate_stack(VALUES_BYTES)),
        )
        target = describe_values(request_address, TARGET, allocate_stack(VALUES_BYTES))
        weight = describe_values(request_address, WEIGHT, allocate_stack(VALUES_BYTES))
        if not (_is_readable(values, template) and _is_readable(target, template) and _is_readable(weight, template)):
            return 0
        size, row_count, repeat_count, ignored_count = (
            values.size,
            count_rows(request_address, values, target, weight),
            1,
            0,
        )
        for index in range(target.size):
            ignored_count += _load_value(target, index, template) == template.ignore_index
        if ignored_count and template.one_hot_classes:
            return 0
        # Without padding, one value per row is also accepted.
        is_by_row = target.size and target.ndim == template.target_ndim and values.ndim == 1 and size == target.rows
        if is_by_row and not (ignored_count or request.weight or request.groups) and size <= request.max_rows:
            row_count = size
        if not row_count:
            return 0
        if request.target and not values.ndim:
            repeat_count, ignored_count = (target.size - ignored_count) // max(template.one_hot_classes, 1), 0

        value_sum = weight_sum = 0.0
        if request.weight or ignored_count:
            for index in range(size):
                if request.weight:
                    value_weight = _load_value(weight, index if weight.ndim else 0, template)
                else:
                    value_weight = _load_value(target, index, template) != template.ignore_index
                if not 0 <= value_weight < np.inf:
                    return 0
                value_sum, weight_sum = (
                    value_sum + (value_weight * _load_value(values, index, template) if value_weight else 0.0),
                    weight_sum + value_weight,
                )
        elif repeat_count and not is_dry_run:
            weight_sum = size
            for index in range(size):
                value_sum += _load_value(values, index, template)
        if not is_dry_run:
            counters = to_pointer(request.destination, "float64")
            counters[HEADER_SIZE] += value_sum * repeat_count
            counters[HEADER_SIZE + 1] += weight_sum * repeat_count
            counters[WEIGHTED_FLAG] += request.weight != 0 or request.target != 0
        return row_count

    return run_request


class MeanFastPath:
    """A request passes the values as `preds`. With a `mask` it passes a target, or else an optional weight."""

    dense = on_host = True

    def __init__(self, mask: MeanMask | None) -> None:
        tensor_types = {
            name: describe_tensor(torch.empty(1, dtype=getattr(torch, name), device="cpu")) for name in DTYPES
        }
        template = {
            "function": compile_stage(make_mean_adder).address,
            "store_attribute": FLOAT_ADDRESS,
            "checks_negation": True,
        }
        template |= {
            "describe": find_describe_function(),
            "device": tensor_types["int64"]["device"],
            **(mask._asdict() if mask else {}),
        }
        self._template = make_records(
            TEMPLATE, template | {name: tensor_type["dtype"] for name, tensor_type in tensor_types.items()}
        )
        self.address, self.run_requests = get_address(self._template), get_entry_function()


@cache
def make_mean_fast_path(mask: MeanMask | None) -> MeanFastPath | None:
    return MeanFastPath(mask) if find_describe_function() else None
