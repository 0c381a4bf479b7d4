"""The fast path of a CPU pipeline: compiled code matches a batch, adapts the plan to its sizes, and runs it."""

from typing import Any

from streammetrics.kernels.cpu.driver import READER_BYTES
from streammetrics.kernels.cpu.records import PLAN, READER
from streammetrics.kernels.cursors import CURSOR
from streammetrics.kernels.native.entry import REQUEST
from streammetrics.kernels.native.intrinsics import (
    Code,
    acquire_gil,
    allocate_stack,
    call_address,
    release_gil,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.matching import (
    AXES_BYTES,
    BATCH_FIELDS,
    INPUT,
    INPUT_BYTES,
    OPERANDS_BYTES,
    match_batch,
    update_flags,
)
from streammetrics.kernels.native.records import DONE, make_record_dtype
from streammetrics.kernels.spec import DRY_RUN, WORDS_PER_AXIS

MAX_READERS = 10
MIN_TILE_AXIS_SIZE = 16  # Tiles split the last axis, so a shorter one is swapped with the longest.
MAX_BYTES_WITH_GIL = 2**22

TEMPLATE = make_record_dtype(*BATCH_FIELDS, "driver", "plan", "reorders")
PLAN_BYTES, READERS_BYTES = PLAN.itemsize, READER_BYTES * MAX_READERS


def make_fast_path_driver() -> Code:
    def run_request(request_address: int, is_dry_run: int) -> Any:
        """Run one request, as `entry` describes a template's function. The caller must hold the GIL."""
        request, axes_address = to_record(request_address, REQUEST), allocate_stack(AXES_BYTES)
        template, axes = to_record(request.template, TEMPLATE), to_pointer(axes_address, "int64")
        data_addresses, class_strides = (
            to_pointer(allocate_stack(OPERANDS_BYTES), "int64"),
            to_pointer(allocate_stack(OPERANDS_BYTES), "int64"),
        )
        row_count, sample_count, axis_count = match_batch(request_address, axes, data_addresses, class_strides)
        if not row_count:
            return 0
        last_offset, longest_offset = WORDS_PER_AXIS * (axis_count - 1), 0
        for offset in range(0, WORDS_PER_AXIS * axis_count, WORDS_PER_AXIS):
            longest_offset = offset if axes[offset] > axes[longest_offset] else longest_offset
        for word_index in range(WORDS_PER_AXIS if template.reorders and axes[last_offset] < MIN_TILE_AXIS_SIZE else 0):
            axes[last_offset + word_index], axes[longest_offset + word_index] = (
                axes[longest_offset + word_index],
                axes[last_offset + word_index],
            )

        plan_address, readers_address = allocate_stack(PLAN_BYTES), allocate_stack(READERS_BYTES)
        for word_index in range(PLAN_BYTES // 8):
            to_pointer(plan_address, "int64")[word_index] = to_pointer(template.plan, "int64")[word_index]
        plan = to_record(plan_address, PLAN)
        for word_index in range(plan.reader_count * READER_BYTES // 8):
            to_pointer(readers_address, "int64")[word_index] = to_pointer(plan.readers, "int64")[word_index]
        plan.readers, plan.axes, plan.axis_count, plan.samples = readers_address, axes_address, axis_count, sample_count
        plan.flags = update_flags(plan.flags, row_count, sample_count)
        for stage_index in range(plan.reader_count):
            reader = to_record(readers_address + stage_index * READER_BYTES, READER)
            stride = (
                axes[last_offset + 1 + reader.operand]
                // to_record(template.inputs + reader.operand * INPUT_BYTES, INPUT).item_bytes
            )
            class_stride = class_strides[reader.operand]
            # The stage was selected by these three conditions.
            has_same_contiguity = (stride == 1) == (reader.stride == 1) and (class_stride == 1) == (reader.step == 1)
            if not has_same_contiguity or (stride == reader.per_sample) != (reader.stride == reader.per_sample):
                return 0
            reader.stride, reader.step = stride, class_stride

        if plan.stored_score_bytes and request.destination != DRY_RUN:
            cursor = to_record(request.destination, CURSOR)
            if cursor.format != plan.row_format_hash or cursor.used_row_count + sample_count > cursor.capacity:
                return 0
            if (
                cursor.group_indices or cursor.batch_ends
            ) and sample_count > row_count:  # A queue takes one sample for each row.
                return 0
        if is_dry_run and not request.strict:
            return row_count
        thread_state = release_gil() if sample_count * plan.sample_bytes > MAX_BYTES_WITH_GIL else 0
        destination = 0 if is_dry_run else request.destination
        status = call_address(
            template.driver,
            (
                plan_address,
                data_addresses[0],
                data_addresses[1],
                data_addresses[2],
                data_addresses[3],
                0,
                destination,
                request.strict,
            ),
        )
        if thread_state:
            acquire_gil(thread_state)
        return row_count if status == DONE else -status

    return run_request
