"""The CPU back end: a pipeline of small Numba stages, which a driver calls by address over tiles of a batch."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch

from streammetrics.kernels.cpu import calibration, count_stages, driver, fast_path, rows, sums
from streammetrics.kernels.cpu.records import (
    CALIBRATION_SLOT_COUNT,
    PLAN,
    PREDICTED,
    RANKS,
    READER,
    SLOT_COUNT,
    TRUTH,
    WEIGHTS,
)
from streammetrics.kernels.cpu.row_scores import score_rows as score_rows
from streammetrics.kernels.cpu.spans import count_spans as count_spans
from streammetrics.kernels.cpu.stages import Stages
from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.devices import CPU
from streammetrics.kernels.native import entry, matching
from streammetrics.kernels.native.intrinsics import CACHE_LINE_BYTES, compile_stage
from streammetrics.kernels.native.records import make_records
from streammetrics.kernels.portable import decline_call, get_weights
from streammetrics.kernels.ranking import sum_areas as sum_areas  # `results.steps` ranks rows in arrays.
from streammetrics.kernels.spec import (
    DRY_RUN,
    HEADER_SIZE,
    RAISE_ON_INVALID,
    Array,
    BatchLayout,
    ClassIndexKernel,
    ClassIndices,
    CountSpec,
    FastPath,
    MeanMask,
    PredictionRule,
    RowCountOutputs,
    Tensors,
)
from streammetrics.kernels.sums import add_mean as add_mean
from streammetrics.kernels.threads import IS_FORKED
from streammetrics.kernels.torch_internals import find_c_function
from streammetrics.kernels.transaction import ErrorFactory, InvalidBatchError, Transaction

FUSES_ROW_SCORES, MAX_COUNTERS_TO_COPY = False, 1024
try_count_pair = try_count_span_rows = decline_call
Purpose = Literal["count", "keep", "decide", "calibrate"]


@cache
def find_thread_functions() -> dict[str, int]:
    """Return the addresses of torch's parallel loop in its stable C interface, which avoids a second thread pool.

    Torch before 2.10 lacks it, so the addresses are 0 and the kernels use one thread.
    """
    names = {"parallel_for": "torch_parallel_for", "thread_count": "torch_get_num_threads"}
    addresses = {field: find_c_function(name) for field, name in names.items()}
    return addresses if all(addresses.values()) else dict.fromkeys(names, 0)


class Pipeline:
    """The stages and geometry for every batch with one layout. Calling it is a `Launch`."""

    def __init__(self, spec: CountSpec, layout: BatchLayout, purpose: Purpose) -> None:
        self.spec, self.layout, self.sample_count = spec, layout, math.prod(layout.shape)
        self.can_reorder = purpose in {"count", "calibrate"}  # Sums do not depend on the order of the samples.
        axes = self._get_axes()
        self.stages = stages = Stages(spec, layout, axes[-1][1:])
        self.item_bytes = [operand.dtype.itemsize if operand else 0 for operand in layout.operands]
        is_weighted, is_grouped = layout.weight is not None, layout.groups is not None

        self.readers = stages.make_validating_readers()
        plan = {"validator_count": len(self.readers), "flags": layout.flags, "slots": SLOT_COUNT}
        self.is_floating = (is_weighted and purpose == "count") or purpose == "calibrate"
        self.row_format = layout.get_row_format(spec) if purpose == "keep" else None
        if self.row_format:
            self.readers.append(score_reader := stages.make_stored_score_reader())
            plan["count_stage"] = compile_stage(
                count_stages.make_truth_store_stage, self.row_format[1][1], is_weighted, is_grouped
            ).address
            plan["stored_score_bytes"], plan["row_format_hash"] = (
                score_reader["per_sample"] * score_reader["out_size"],
                hash(self.row_format),
            )
            plan["flags"] = layout.get_stored_flags()
        elif purpose == "calibrate":
            assert spec.calibration
            edges = spec.calibration.as_float64 if layout.uses_float64_bins else spec.calibration.as_float32
            self.readers.append(stages.make_calibration_reader())
            plan["count_stage"] = compile_stage(
                calibration.make_bin_sum_stage, is_weighted, bool(spec.threshold_spec), edges.dtype.name
            ).address
            plan |= {"slots": CALIBRATION_SLOT_COUNT, "bins": spec.calibration.bins, "edges": stages.keep_alive(edges)}
        elif purpose == "count":
            self.readers += [stages.make_rank_reader()] if spec.top_k else []
            count_stage = stages.select_count_stage()
            plan["count_stage"] = compile_stage(*count_stage).address
            plan["supports_copies"] = (
                count_stage[0] is count_stages.make_matrix_count_stage and spec.size <= MAX_COUNTERS_TO_COPY
            )
            plan["only_labels"] = layout.rule is PredictionRule.LABEL and not layout.one_hot

        scores_per_sample = spec.preds.size if layout.rule is PredictionRule.ARGMAX or layout.one_hot else 1
        plan |= find_thread_functions() | {
            "readers": stages.keep_alive(make_records(READER, *self.readers)),
            "reader_count": len(self.readers),
            "operands": 2 + is_weighted + is_grouped,
            "axes": stages.keep_alive(np.array(axes, np.int64) * [1, *self.item_bytes]),
            "axis_count": len(axes),
            "samples": self.sample_count,
            "tile": stages.tile_size,
            "columns": stages.column_count,
            "gathered_values": max(reader["per_sample"] if "gather" in reader else 0 for reader in self.readers),
            "sample_bytes": stages.column_count * (scores_per_sample * self.item_bytes[0] + 8),
            "validation_stage": compile_stage(
                count_stages.make_validation_stage, is_weighted, is_grouped, spec.unanswered
            ).address,
            "worker": compile_stage(driver.make_worker).address,
            "forked": ctypes.addressof(IS_FORKED),
            "width": spec.width,
            "classes": spec.preds.size,
            "column_step": spec.column_stride,
            "table_size": spec.table_size,
            "body_size": spec.body_size,
            "size": spec.size,
            "top_k": stages.keep_alive(np.array(spec.top_k, np.int64)) if spec.top_k else 0,
            "top_k_count": len(spec.top_k),
        }
        self.plan = stages.keep_alive(make_records(PLAN, plan))
        self.driver = compile_stage(driver.make_driver, "float64" if self.is_floating else "int64").address
        self._call_driver = compile_stage(driver.make_driver_entry, from_python=True)
        self._fast_path: PipelineFastPath | None = None

    def _get_axes(self) -> list[list[int]]:
        """Return each axis' size and input strides. The last axis is the one that is split into tiles."""
        sizes, strides = self.layout.get_merged_axes()
        axes = [list(axis) for axis in zip(sizes, *strides, strict=True)]
        if self.can_reorder and sizes[-1] < fast_path.MIN_TILE_AXIS_SIZE:
            longest_axis = sizes.index(max(sizes))
            axes[-1], axes[longest_axis] = axes[longest_axis], axes[-1]
        return axes

    def bind_driver(self, tensors: Tensors, tile_address: int = 0) -> "partial[int]":
        """Return the driver with `tensors` bound, as a function of the destination address and `strict`."""
        return partial(self._call_driver, self.driver, self.plan, *self.get_addresses(tensors), tile_address)

    def get_addresses(self, tensors: Tensors) -> list[int]:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if addresses.count(0) > self.item_bytes.count(0):
            raise ValueError(
                f"An input has a shape but no memory: data_ptr() of (preds, target, weight, groups) is {addresses}. "
                "Pass tensors whose storage is allocated."
            )
        return addresses

    def __call__(
        self, tensors: Tensors, destination: Any, make_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        run_driver, destination_address = (
            self.bind_driver(tensors),
            self.get_destination_address(destination, self.sample_count, transaction),
        )
        transaction.keep_alive(self, tensors)
        if make_error:
            transaction.add_validating_operation(
                partial(run_driver, destination_address, True), partial(run_driver, 0, True), make_error
            )
        else:
            transaction.add_operation(run_driver, destination_address, False)

    def get_destination_address(self, destination: Any, sample_count: int, transaction: Transaction) -> int:
        """Return the address that the driver writes to, which is valid for the lifetime of `transaction`."""
        transaction.keep_alive(destination)
        if not self.row_format:
            return get_address(destination.floats) if self.is_floating else int(destination.address)
        transaction.keep_alive(chunk := destination.reserve_rows(sample_count, self.row_format, CPU, transaction)[0])
        return chunk.address  # type: ignore[no-any-return]

    def get_fast_path(self, tensors: Tensors) -> "PipelineFastPath | None":
        if self._fast_path is None and matching.is_layout_supported(self.layout):
            self._fast_path = PipelineFastPath(self, tensors)
        return self._fast_path


class PipelineFastPath(matching.MatchingFastPath):
    """The `BatchFastPath` of a pipeline."""

    on_host = True

    def __init__(self, pipeline: Pipeline, tensors: Tensors) -> None:
        super().__init__(pipeline.layout, tensors)
        self._pipeline = pipeline
        template = self._batch_fields | {
            "function": compile_stage(fast_path.make_fast_path_driver).address,
            "store_attribute": entry.FLOAT_ADDRESS if pipeline.is_floating else entry.ADDRESS,
            "driver": pipeline.driver,
            "plan": pipeline.plan,
            "reorders": pipeline.can_reorder,
        }
        # DLPack does not expose lazy negation, but the only public such view, `conj().imag`, has non-dense floats.
        is_float = [tensor is not None and tensor.is_floating_point() for tensor in tensors]
        self.dense = all(
            1 in (reader["stride"], reader["step"]) for reader in pipeline.readers if is_float[reader["operand"]]
        )
        self.address = self._keep_alive(make_records(fast_path.TEMPLATE, template))

    def try_fast_update(self, tensors: Tensors, store: Any, progress: Any, strict: bool) -> int:
        if self._pipeline.is_floating and store != DRY_RUN:
            store = get_address(store.floats)  # allocated by an epoch's first weighted batch
        return super().try_fast_update(tensors, store, progress, strict)

    def launch_batch(
        self, tensors: Tensors, destination: Any, make_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        destination_address = self._pipeline.get_destination_address(
            destination, self._count_samples(tensors), transaction
        )
        operation = partial(
            self.run_requests, self, *tensors, 0, destination_address, RAISE_ON_INVALID if make_error else False
        )
        if make_error:
            transaction.add_validating_operation(
                operation, partial(self.run_requests, self, *tensors, 0, DRY_RUN, RAISE_ON_INVALID), make_error
            )
        else:
            transaction.add_operation(operation)


class RowCounter:
    """Runs the pipeline of one row over each row in turn. Calling it is a `Launch`."""

    def __init__(self, spec: CountSpec, layout: BatchLayout) -> None:
        self._row_count, self._layout, self._row_spec = layout.shape[0], layout, spec.row_spec
        row_layout = layout._replace(shape=(1, *layout.shape[1:]))
        # The per-row matrices sum to the pooled one. If they would be larger than the batch, it is read twice.
        is_single_pass = self._row_spec.matrix == spec.matrix or spec.size <= max(
            math.prod(row_layout.shape), MAX_COUNTERS_TO_COPY // 4
        )
        self._pooled_pipeline = None if is_single_pass else Pipeline(spec, layout, "count")
        self._pipeline = pipeline = Pipeline(spec if is_single_pass else self._row_spec, row_layout, "count")
        job_fields = {
            "driver": pipeline.driver,
            "plan": pipeline.plan,
            "worker": compile_stage(rows.make_row_worker).address,
        }
        for name, operand in zip(("preds", "target", "weight"), layout.operands, strict=False):
            job_fields[f"{name}_stride"] = operand.strides[0] * operand.dtype.itemsize if operand else 0
        job_address = pipeline.stages.keep_alive(make_records(rows.JOB, job_fields))
        self._count_rows = partial(compile_stage(rows.make_row_entry, from_python=True), job_address, self._row_count)

    def __call__(
        self, tensors: Tensors, outputs: RowCountOutputs, make_error: ErrorFactory | None, transaction: Transaction
    ) -> None:
        table = outputs.allocate_table(self._row_count, get_weights(self._row_spec, self._layout, tensors), CPU)
        row_counters = np.zeros((self._row_count, self._pipeline.spec.size), table.dtype)
        try:
            self._count_rows(
                *self._pipeline.get_addresses(tensors)[:3], get_address(row_counters), make_error is not None
            )
        except InvalidBatchError:
            assert make_error
            raise make_error() from None
        if outputs.counter_buffer is not None and self._pooled_pipeline:
            self._pooled_pipeline(tensors, outputs.counter_buffer, None, transaction)
        elif outputs.counter_buffer is not None:
            outputs.counter_buffer.add_counts(np.add.reduce(row_counters), transaction)
        if self._pipeline.spec.matrix == self._row_spec.matrix:
            table[:] = row_counters[:, HEADER_SIZE : HEADER_SIZE + table.shape[1]]
        else:
            self._write_margins(row_counters[:, HEADER_SIZE:], table)

    def _write_margins(self, bodies: Array, table: Array) -> None:
        """Write `bodies` to `table` with each matrix reduced to its tp, fn and fp. It overwrites `bodies`."""
        spec, row_spec = self._pipeline.spec, self._row_spec
        class_count, width = spec.target.size, spec.width
        diagonal = bodies[:, : spec.table_size : width + 1]
        table[:] = 0
        table[:, :class_count], diagonal[:] = diagonal, 0
        off_diagonal = bodies[:, : spec.table_size].reshape(-1, class_count, width)
        table[:, width : width + class_count] = np.einsum("rtp->rt", off_diagonal)
        table[:, 2 * width : 3 * width] = np.einsum("rtp->rp", off_diagonal)
        table[:, row_spec.table_size :] = bodies[:, spec.table_size : spec.body_size - spec.extra_counter_count]


make_count_kernel, make_score_append_kernel, make_calibration_kernel = (
    partial(Pipeline, purpose=purpose) for purpose in ("count", "keep", "calibrate")
)
make_row_count_kernel = RowCounter


def find_mean_fast_path(inputs: Sequence[Any], mask: MeanMask | None, device: torch.device) -> FastPath | None:
    return sums.make_mean_fast_path(mask)


def make_class_index_kernel(spec: CountSpec, layout: BatchLayout) -> ClassIndexKernel:
    pipeline = Pipeline(spec, layout, "decide")
    shape = (*layout.shape, spec.columns) if spec.columns else layout.shape
    value_count, slot_count = math.prod(shape), RANKS if layout.weight or layout.groups else WEIGHTS
    slot_stride = math.ceil(4 * value_count / CACHE_LINE_BYTES) * CACHE_LINE_BYTES

    def compute_class_indices(tensors: Tensors, strict: bool) -> ClassIndices:
        tiles = np.empty((slot_count, slot_stride // 4), np.int32)
        pipeline.bind_driver(tensors, get_address(tiles))(0, strict)
        return ClassIndices(
            *(torch.from_numpy(tiles[slot, :value_count].reshape(shape)) for slot in (TRUTH, PREDICTED))
        )

    return compute_class_indices
