"""The GPU fast path for metrics that share counts: it counts a batch once, then launches `finish_step`."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels.cuda import scoring
from streammetrics.kernels.cuda.compiling import make_pointer_placeholder, to_constexpr
from streammetrics.kernels.cuda.fast_launch import describe_kernel, launch_kernel
from streammetrics.kernels.cuda.fast_path import KernelFastPath
from streammetrics.kernels.cuda.launching import compile_on_device, get_stream_handle
from streammetrics.kernels.cuda.plans import MAX_PROGRAMS
from streammetrics.kernels.cursors import CounterCursor, get_address
from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.native.dlpack import (
    DESCRIPTION_BYTES,
    describe_tensor,
    find_describe_function,
    get_data_address,
)
from streammetrics.kernels.native.entry import REQUEST, TEMPLATE_FIELDS
from streammetrics.kernels.native.intrinsics import Code, allocate_stack, compile_stage, to_pointer, to_record
from streammetrics.kernels.native.records import DONE, make_record_dtype, make_records
from streammetrics.kernels.spec import Averaging, CountSpec, LinearScore

TEMPLATE = make_record_dtype(
    *TEMPLATE_FIELDS, "describe", "device", "kernel", "program_count", "parameters", "parameter_count"
)
NO_STORE = 1  # A request needs an address that is not 0.


def make_step_launcher() -> Code:
    def run_request(request_address: int, is_dry_run: int) -> Any:
        """Launch `finish_step`. `request.preds` is the output tensor. Earlier requests have checked the stream."""
        request = to_record(request_address, REQUEST)
        template = to_record(request.template, TEMPLATE)
        if is_dry_run:
            return 1
        if request.preds:
            to_pointer(template.parameters, "int64")[0] = get_data_address(
                request.preds, template.describe, allocate_stack(DESCRIPTION_BYTES), template.device
            )
        status = launch_kernel(
            template.kernel, template.program_count, 1, template.parameters, template.parameter_count
        )
        return 1 if status == DONE else -status

    return run_request


class FusedStep:
    """Counts and scores the batches that `fast_paths` accept. Their stream must be current.

    Args:
        spec: The counter layout.
        fast_paths: One per score type. They count into buffers that this object owns.
        metric_count: The number of metrics that add the batch to their totals.
        scores: The scores to compute from the batch's counts: none, or one per metric if `metric_count` > 0.
    """

    def __init__(
        self, spec: CountSpec, fast_paths: Sequence[KernelFastPath], metric_count: int, scores: Sequence[LinearScore]
    ) -> None:
        self._fast_paths, self._device, self._lock = fast_paths, fast_paths[0].device, threading.RLock()
        class_count, score_type_count = spec.scored_class_count, len(fast_paths)
        self._score_sizes = [class_count if score.average == Averaging.PER_CLASS else 1 for score in scores]
        self._shape = () if self._score_sizes == [1] else (sum(self._score_sizes),)
        with torch.inference_mode(False):
            batch_buffers = [torch.zeros(spec.size, dtype=torch.int64, device=self._device) for _ in fast_paths]
        self._cursors = [CounterCursor(buffer) for buffer in batch_buffers]
        self._count_addresses = [
            (fast_path.address, cursor.address) for fast_path, cursor in zip(fast_paths, self._cursors, strict=True)
        ]
        self._run_requests = fast_paths[0].run_requests
        factors = np.array([[*score.numerator, *score.denominator, score.undefined] for score in scores], np.float64)
        coverage = np.array([np.broadcast_to(score.coverage, class_count) for score in scores], np.int32)
        self._tables = [upload_tensor(torch.from_numpy(table), self._device) for table in (factors, coverage)]

        # The addresses of the values and the totals start as 0, and are set at each call.
        total_count, first_total_index = metric_count * score_type_count, 1 + score_type_count
        addresses = [tensor.data_ptr() for tensor in (*batch_buffers, *self._tables)]
        self._parameters = np.array([0, *addresses[:-2], *[0] * total_count, *addresses[-2:]], np.int64)
        self._templates = [
            fast_paths[index % score_type_count].copy_with_output_address(
                get_address(self._parameters) + 8 * (first_total_index + index)
            )
            for index in range(total_count)
        ]
        self.metric_templates = list(map(get_address, self._templates))

        build, guard = partial(self._build_kernel, spec, total_count, scores), fast_paths[0].guard_scoring
        self._address = guard(build, lambda: 0) if guard else build()

    def _build_kernel(self, spec: CountSpec, total_count: int, scores: Sequence[LinearScore]) -> int:
        """Compile `finish_step`, and return the address of the template that launches it."""
        class_count, score_type_count, example_tensor = (
            spec.scored_class_count,
            len(self._cursors),
            self._cursors[0].counters,
        )
        is_matrix = spec.matrix and spec.threshold_spec is None
        plan = scoring.StepPlan(
            counter_count=spec.size,
            class_count=class_count,
            block_size=min(1 << (class_count - 1).bit_length(), scoring.COUNTERS_PER_STEP.value),
            has_columns=spec.threshold_spec is not None,
            matrix=is_matrix,
            table_size=spec.table_size,
            has_top_k=bool(spec.top_k),
            averages=tuple(int(score.average) for score in scores),
            offsets=tuple(accumulate(self._score_sizes, initial=0)),
        )
        dtypes = torch.float32, torch.int64, torch.float64, torch.int32
        values, counts, *tables = (make_pointer_placeholder(dtype, aligned=False) for dtype in dtypes)
        placeholders = (
            values,
            (counts,) * score_type_count,
            (counts,) * total_count or None,
            *tables,
            to_constexpr(plan),
        )
        self._entry = compile_on_device(self._device, scoring.finish_step, placeholders)
        kernel = describe_kernel(self._entry, example_tensor, get_stream_handle(self._device), adds_floats=False)
        assert kernel is not None  # since the kernels that count could be described
        fields = {"function": compile_stage(make_step_launcher).address, "kernel": get_address(kernel)}
        fields |= {"describe": find_describe_function(), "device": describe_tensor(example_tensor)["device"]}
        fields |= {"parameters": get_address(self._parameters), "parameter_count": len(self._parameters)}
        fields["program_count"] = (
            1 if scores else min(math.ceil(spec.size / scoring.COUNTERS_PER_STEP.value), MAX_PROGRAMS)
        )
        self._kernel, self._template = kernel, make_records(TEMPLATE, fields)
        return get_address(self._template)

    def run_batch(self, preds: Any, target: Any, requests: list[Any]) -> Sequence[Tensor] | None:
        """Return the batch's value of each score, or None if the batch does not match and nothing was counted.

        `requests` has one request per element of `metric_templates`, ordered by metric and then by score type.
        """
        if not self._address:
            return None
        for fast_path, address in self._count_addresses:
            requests += fast_path, preds, target, None, None, 0, address, False
        values = torch.empty(self._shape, dtype=torch.float32, device=self._device) if self._score_sizes else None
        with self._lock:
            requests += self._address, values, None, None, None, 0, NO_STORE, False
            if not self._run_requests(*requests):
                return None
        if values is None or len(self._score_sizes) == 1:
            return () if values is None else (values,)
        if self._shape == (len(self._score_sizes),):
            return values.unbind()
        return [score_values.squeeze() for score_values in values.split(self._score_sizes)]
