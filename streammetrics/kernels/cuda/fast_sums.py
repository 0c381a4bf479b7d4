"""The GPU's fast path for a mean: compiled code matches the values, and launches `sums.sum_values`."""

from functools import cache
from typing import Any

import torch

from streammetrics.kernels.cuda import sums
from streammetrics.kernels.cuda.compiling import INTEGER_PLACEHOLDER
from streammetrics.kernels.cuda.fast_launch import (
    PARAMETER_BYTES,
    can_launch,
    describe_kernel,
    has_capacity,
    launch_kernel,
    reserve_counters,
)
from streammetrics.kernels.cuda.launching import compile_plain_kernel
from streammetrics.kernels.cuda.plans import MAX_PROGRAMS
from streammetrics.kernels.cursors import compute_device_key, get_address
from streammetrics.kernels.native.dlpack import describe_tensor, find_describe_function
from streammetrics.kernels.native.entry import DEVICE_ADDRESS, REQUEST, get_entry_function
from streammetrics.kernels.native.intrinsics import Code, allocate_stack, compile_stage, to_pointer, to_record
from streammetrics.kernels.native.records import DONE, make_record_dtype, make_records
from streammetrics.kernels.native.values import ABSENT, MEAN_FIELDS, NUMBER, VALUES_BYTES, count_rows, describe_values
from streammetrics.kernels.spec import PREDS, TARGET, WEIGHT, Array, MeanMask

TEMPLATE = make_record_dtype(*MEAN_FIELDS, "kernel", "device_key", "values_dtype", "weight_dtype", "target_dtype")
VALUES_PER_STEP = sums.VALUES_PER_STEP.value


def make_mean_launcher() -> Code:
    def run_request(request_address: int, is_dry_run: int) -> Any:
        request, parameters_address = to_record(request_address, REQUEST), allocate_stack(PARAMETER_BYTES)
        template, values = (
            to_record(request.template, TEMPLATE),
            describe_values(request_address, PREDS, allocate_stack(VALUES_BYTES)),
        )
        target = describe_values(request_address, TARGET, allocate_stack(VALUES_BYTES))
        weight = describe_values(request_address, WEIGHT, allocate_stack(VALUES_BYTES))
        if (values.dtype, weight.dtype, target.dtype) != (
            template.values_dtype,
            template.weight_dtype,
            template.target_dtype,
        ):
            return 0
        row_count = count_rows(request_address, values, target, weight)
        if not (
            row_count and can_launch(template.kernel) and has_capacity(request.destination, template.device_key, 1)
        ):
            return 0
        if is_dry_run:
            return row_count
        parameters, parameter_index, value_count = (
            to_pointer(parameters_address, "int64"),
            3,
            max(values.size, target.size),
        )
        parameters[0], parameters[1], parameters[2] = reserve_counters(request.destination), value_count, value_count
        for operand in (values, weight):
            if operand.dtype != ABSENT:
                parameters[parameter_index] = operand.number if operand.dtype == NUMBER else operand.data
                parameters[parameter_index + 1], parameter_index = operand.ndim > 0, parameter_index + 2
        if request.target:
            parameters[parameter_index], parameters[parameter_index + 1], parameter_index = (
                target.data,
                template.ignore_index,
                parameter_index + 2,
            )
        status = launch_kernel(
            template.kernel,
            min((value_count - 1) // VALUES_PER_STEP + 1, MAX_PROGRAMS),
            1,
            parameters_address,
            parameter_index,
        )
        return row_count if status == DONE else -status

    return run_request


class MeanFastPath:
    """Accepts the same requests as the CPU's mean fast path, for one set of dtypes on one stream."""

    dense, on_host = True, False

    def __init__(self, fields: dict[str, int], kernel: Array) -> None:
        fields |= {
            "function": compile_stage(make_mean_launcher).address,
            "store_attribute": DEVICE_ADDRESS,
            "checks_negation": True,
        }
        self._kernel, self._template = kernel, make_records(TEMPLATE, fields | {"kernel": get_address(kernel)})
        self.address, self.run_requests = get_address(self._template), get_entry_function()


@cache
def make_mean_fast_path(
    dtypes: tuple[Any, Any, Any], mask: MeanMask | None, device: torch.device, stream: int
) -> MeanFastPath | None:
    """`dtypes` describes the values, the weight and the target: `float` for a Python number, None if absent."""
    values, weight, target = (INTEGER_PLACEHOLDER if dtype is float else dtype for dtype in dtypes)
    one_axis = (INTEGER_PLACEHOLDER,)
    signature = torch.float64, INTEGER_PLACEHOLDER, one_axis, values, one_axis, weight, weight and one_axis, target
    entry = compile_plain_kernel(sums.sum_values, (*signature, target and INTEGER_PLACEHOLDER), device)
    example_tensor = torch.empty(1, device=device)
    if (kernel := describe_kernel(entry, example_tensor, stream, adds_floats=True)) is None:
        return None
    fields = {
        "describe": find_describe_function(),
        "device": describe_tensor(example_tensor)["device"],
        **(mask._asdict() if mask else {}),
    }
    for name, dtype in zip(("values_dtype", "weight_dtype", "target_dtype"), dtypes, strict=True):
        fields[name] = (
            ABSENT
            if dtype is None
            else NUMBER
            if dtype is float
            else describe_tensor(example_tensor.to(dtype))["dtype"]
        )
    return MeanFastPath(fields | {"device_key": compute_device_key(device, torch.float64)}, kernel)
