"""The CUDA back end: one or two Triton launches per batch, with no device-to-host copies.

`plans` partitions a batch into tiles, and `launching` and `compiling` launch a kernel on them. The kernels are in
`counting`, `writing`, `pairs`, `calibration`, `spans` and `sums`. They call device functions from `classifying`,
`scanning`, `split_reduction` and `loading`. `guard` verifies them with the probe batches in `probing`, unless
STREAMMETRICS_BACKEND forces this back end.

All loops over run-time ranges are `while` loops, because Triton 3.6's interpreter cannot run such `for` loops with
recent versions of NumPy.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from streammetrics.kernels import portable
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.cuda import calibration, counting, pairs, spans, sums, writing
from streammetrics.kernels.cuda.compiling import is_compiled
from streammetrics.kernels.cuda.launching import (
    Launcher,
    OutputConfig,
    get_stream_handle,
    is_device_current,
    make_plain_call,
)
from streammetrics.kernels.cuda.ranking import sum_areas as sum_areas
from streammetrics.kernels.cursors import DEVICE_HEADER, DEVICE_KEY, Cursor, compute_device_key
from streammetrics.kernels.devices import to_tensor
from streammetrics.kernels.row_buffer import ChunkedRowBuffer, RowChunk
from streammetrics.kernels.spans import Grammar
from streammetrics.kernels.spec import (
    FLOAT64_FLAG,
    BatchFastPath,
    BatchLayout,
    ClassIndices,
    CountSpec,
    FastPath,
    Launch,
    MeanMask,
    RowCountOutputs,
    Tensors,
)
from streammetrics.kernels.threads import import_module_once
from streammetrics.kernels.transaction import ErrorFactory, Transaction


class CountKernel:
    """The `Launch` of a kernel that adds counts or calibration sums to one `CounterBuffer`."""

    def __init__(self, spec: CountSpec, layout: BatchLayout) -> None:
        self._spec, self._layout = spec, layout
        kernel = counting.count_columns if spec.columns else counting.count_samples
        self._launcher = Launcher(
            calibration.add_calibration_sums if spec.calibration else kernel, spec, layout, layout.flags
        )
        self._dtype = _get_counter_dtype(spec.calibration or layout.weight)

    def __call__(
        self,
        tensors: Tensors,
        counter_buffer: CounterBuffer,
        explain_error: ErrorFactory | None,
        transaction: Transaction,
    ) -> None:
        device = tensors[0].device
        transaction.add_operation(
            *self._launcher.make_call(
                tensors, (counter_buffer.get_device_buffer(device, self._dtype), *self._get_constants(device))
            )
        )

    def _get_constants(self, device: torch.device) -> list[Tensor]:
        attribute_name, bins = "as_float64" if self._layout.uses_float64_bins else "as_float32", self._spec.calibration
        return (
            [portable.get_device_constant(bins, attribute_name, getattr(bins, attribute_name), device)] if bins else []
        )

    def _describe_outputs(self, device: torch.device) -> OutputConfig:
        dtype = self._dtype

        def reserve_cursor(counter_buffer: CounterBuffer, sample_count: int, transaction: Transaction) -> Cursor:
            return counter_buffer.get_cursor(device, dtype)

        device_key = compute_device_key(device, dtype)
        return OutputConfig(device_key, reserve_cursor, False, dtype.is_floating_point, *self._get_constants(device))

    def get_fast_path(self, tensors: Tensors) -> BatchFastPath | None:
        return self._launcher.find_fast_path(tensors, self._describe_outputs)


class ScoreAppendKernel:
    """The `Launch` of a kernel that appends rows to a `ChunkedRowBuffer`."""

    def __init__(self, spec: CountSpec, layout: BatchLayout) -> None:
        kernel = writing.store_columns if spec.columns else writing.store_samples
        self._launcher = Launcher(kernel, spec, layout, layout.get_stored_flags())
        self._sample_count, self._row_format = math.prod(layout.shape), layout.get_row_format(spec)

    def __call__(
        self,
        tensors: Tensors,
        row_buffer: ChunkedRowBuffer,
        explain_error: ErrorFactory | None,
        transaction: Transaction,
    ) -> None:
        device = tensors[0].device
        chunk, first_row = self._reserve_rows(device, row_buffer, self._sample_count, transaction)
        group_indices = None if tensors[3] is None else to_tensor(chunk.group_indices)
        transaction.add_operation(
            *self._launcher.make_call(
                tensors,
                (row_buffer.header.get_device_buffer(device), *_get_table_tensors(chunk), group_indices, first_row),
            )
        )
        row_buffer.commit_batch(chunk, first_row + self._sample_count, transaction)

    def _reserve_rows(
        self, device: torch.device, row_buffer: ChunkedRowBuffer, sample_count: int, transaction: Transaction
    ) -> tuple[RowChunk, int]:
        chunk, first_row = row_buffer.reserve_rows(sample_count, self._row_format, device, transaction)
        if not chunk.cursor_fields[DEVICE_KEY]:
            chunk.cursor_fields[DEVICE_HEADER] = row_buffer.header.get_device_buffer(device).data_ptr()
            chunk.cursor_fields[DEVICE_KEY] = compute_device_key(device, self._row_format)
        return chunk, first_row

    def _describe_outputs(self, device: torch.device) -> OutputConfig:
        device_key = compute_device_key(device, self._row_format)
        return OutputConfig(device_key, lambda *arguments: self._reserve_rows(device, *arguments)[0], stores_rows=True)

    def get_fast_path(self, tensors: Tensors) -> BatchFastPath | None:
        return self._launcher.find_fast_path(tensors, self._describe_outputs)


make_count_kernel = make_calibration_kernel = CountKernel
make_score_append_kernel, score_rows, FUSES_ROW_SCORES = ScoreAppendKernel, portable.score_rows, True


def make_row_count_kernel(spec: CountSpec, layout: BatchLayout) -> Launch:
    launcher = Launcher(counting.count_columns if spec.columns else counting.count_samples, spec, layout, layout.flags)
    row_count, row_length, body_size = layout.shape[0], math.prod(layout.shape[1:]), spec.row_spec.body_size
    weight = layout.weight
    has_row_weights = weight is not None and not any((*weight.strides[1:], weight.class_stride))

    def launch_kernels(
        tensors: Tensors, row_output: RowCountOutputs, explain_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        # The kernel's counter indices are 32-bit.
        if row_output.reserve_rows is None or row_output.counter_buffer is None or row_count * body_size >= 2**31:
            portable.make_row_count_kernel(spec, layout)(tensors, row_output, explain_error, transaction)
            return
        device = tensors[0].device
        totals = row_output.counter_buffer.get_device_buffer(device, _get_counter_dtype(weight))
        weight_arguments = tensors[2] if has_row_weights else None, weight.strides[0] if weight else 0
        program_count = math.ceil(row_count * body_size / writing.COUNTERS_PER_STEP.value)

        def make_calls(first_row: int, bodies: Any, row_weights: Any) -> list[tuple[Any, ...]]:
            clear_call = make_plain_call(
                writing.initialize_rows,
                program_count,
                device,
                bodies,
                body_size,
                first_row,
                row_count,
                row_weights,
                *weight_arguments,
            )
            return [clear_call, launcher.make_call(tensors, (totals, bodies, first_row, body_size, row_length))]

        # Compile before reserving: compilation can fail, and reserved rows cannot be released.
        if not launcher.is_prepared(tensors):
            make_calls(0, totals, weight and totals)
        chunk, first_row = row_output.reserve_rows(row_count, weight is not None, device)
        for call in make_calls(first_row, *_get_table_tensors(chunk)):
            transaction.add_operation(*call)

    return launch_kernels


class ClassIndexWriter:
    """Computes class indices. It can also count a pair of models without storing the second model's indices."""

    def __init__(self, spec: CountSpec, layout: BatchLayout) -> None:
        self._spec, self._layout = spec, layout
        self._writer = Launcher(writing.write_columns if spec.columns else writing.write_samples, spec, layout, 0)
        self._shape = (3 if spec.top_k else 2, *layout.shape, *([spec.columns] if spec.columns else []))

    def __call__(self, tensors: Tensors, strict: bool) -> ClassIndices:
        return ClassIndices(*self.write_classes(tensors).unbind()[:2])

    def write_classes(self, tensors: Tensors) -> Tensor:
        """Return the true classes, the predicted classes and any top-k ranks, stacked along axis 0."""
        class_indices = torch.empty(self._shape, dtype=torch.int32, device=tensors[0].device)
        launch, *arguments = self._writer.make_call(tensors, (class_indices,))
        launch(*arguments)
        return class_indices

    @cached_property
    def pair_launcher(self) -> Launcher:
        kernel = pairs.count_paired_columns if self._spec.columns else pairs.count_paired_samples
        return Launcher(kernel, self._spec, self._layout, self._layout.flags & ~(1 << FLOAT64_FLAG))


make_class_index_kernel = ClassIndexWriter


def try_count_pair(
    deciders: Sequence[Any],
    tensors_a: Tensors,
    tensors_b: Tensors,
    counter_buffers: Sequence[CounterBuffer],
    transaction: Transaction,
) -> bool:
    decider_a, decider_b = deciders
    # A plan may belong to another back end.
    if is_supported := isinstance(decider_a, ClassIndexWriter) and isinstance(decider_b, ClassIndexWriter):
        dtype = _get_counter_dtype(tensors_b[2])
        dtypes = dtype, dtype, torch.int64, dtype  # The outcomes are never weighted.
        buffers = [
            counter_buffer.get_device_buffer(tensors_b[0].device, buffer_dtype)
            for counter_buffer, buffer_dtype in zip(counter_buffers, dtypes, strict=False)
        ]
        transaction.add_operation(
            *decider_b.pair_launcher.make_call(tensors_b, (decider_a.write_classes(tensors_a), *buffers))
        )
    return is_supported


def try_count_span_rows(
    row_output: RowCountOutputs,
    grammar: Grammar,
    class_indices: ClassIndices,
    sentence_ends: Tensor | None,
    weight: Tensor | None,
    transaction: Transaction,
) -> bool:
    if row_output.reserve_rows and row_output.counter_buffer:
        count_spans(
            row_output.counter_buffer,
            grammar,
            class_indices,
            sentence_ends,
            weight,
            transaction,
            row_output.reserve_rows,
        )
    return bool(row_output.reserve_rows and row_output.counter_buffer)


def count_spans(
    counter_buffer: CounterBuffer,
    grammar: Grammar,
    class_indices: ClassIndices,
    sentence_ends: Tensor | None,
    weight: Tensor | None,
    transaction: Transaction,
    reserve_rows: Callable[[int, bool, torch.device], tuple[RowChunk, int]] | None = None,
) -> None:
    """Count spans into `counter_buffer`. With `reserve_rows`, also store the counts of each sentence."""
    device = class_indices.truth.device
    sentence_count, sentence_length = class_indices.truth.shape if sentence_ends is None else (len(sentence_ends), 0)
    totals, tag_table = (
        counter_buffer.get_device_buffer(device, _get_counter_dtype(weight)),
        portable.get_device_constant(grammar, "table", grammar.table, device),
    )
    token_arguments, weight_arguments = (
        (*class_indices, sentence_count, sentence_length, sentence_ends),
        (weight, 0 if weight is None else weight.stride(0)),
    )
    make_call = partial(
        make_plain_call,
        spans.count_spans,
        sentence_count,
        device,
        totals,
        tag_table,
        grammar.type_count,
        *token_arguments,
        *weight_arguments,
    )
    if reserve_rows:  # Compile before reserving: compilation can fail, and reserved rows cannot be released.
        make_call(totals, None if weight is None else totals, 0)
    chunk, first_row = reserve_rows(sentence_count, weight is not None, device) if reserve_rows else (None, 0)
    transaction.add_operation(*make_call(*(_get_table_tensors(chunk) if chunk else (None, None)), first_row))


def add_mean(counter_buffer: CounterBuffer, values: Tensor, weight: Tensor | None, transaction: Transaction) -> None:
    value_count, device = values.numel(), values.device
    strided_arguments: tuple[object, ...]
    if values.is_contiguous() and (weight is None or weight.is_contiguous()):
        strided_arguments = (value_count,), values, (1,), weight, None if weight is None else (1,)
    else:
        strided_arguments = (
            tuple(values.shape),
            values,
            values.stride(),
            weight,
            None if weight is None else weight.stride(),
        )
    program_count = math.ceil(value_count / sums.VALUES_PER_STEP.value)
    totals = counter_buffer.get_device_buffer(device, torch.float64)
    transaction.add_operation(
        *make_plain_call(sums.sum_values, program_count, device, totals, value_count, *strided_arguments, None, None)
    )


def find_mean_fast_path(inputs: Sequence[Any], mask: MeanMask | None, device: torch.device) -> FastPath | None:
    if not (is_compiled(sums.sum_values) and is_device_current(device)) or (mask and mask.one_hot_classes):
        return None
    if any(type(value) is Tensor and not (value.device == device and value.is_contiguous()) for value in inputs):
        return None

    dtypes = tuple(None if value is None else getattr(value, "dtype", float) for value in inputs)
    fast_sums = import_module_once(f"{__name__}.fast_sums")
    return fast_sums.make_mean_fast_path(dtypes, mask, device, get_stream_handle(device))  # type: ignore[no-any-return]


def _get_table_tensors(chunk: RowChunk) -> list[Tensor | None]:
    """Return the tables of `chunk` as tensors, with None for a table that has no columns."""
    return [to_tensor(table) if table.shape[1] else None for table in chunk.tables]


def _get_counter_dtype(weight: object) -> torch.dtype:
    return torch.int64 if weight is None else torch.float64
