"""Runs a plan's stages over a batch, tile by tile, on torch's threads.

The destination is not modified until the whole batch is validated. Until then, workers count into private tables or, if
those would be larger than the batch, write shared tiles that are counted at the end.
"""

from streammetrics.kernels.cpu.records import HINTS, PLAN, READER, STORED_SCORES
from streammetrics.kernels.cursors import CURSOR
from streammetrics.kernels.native.intrinsics import (
    CACHE_LINE_BYTES,
    Code,
    align_to_cache_line,
    allocate_stack,
    call_address,
    free,
    malloc,
    to_pointer,
    to_record,
)
from streammetrics.kernels.native.records import (
    DONE,
    NO_DATA,
    NO_MEMORY,
    NO_MEMORY_MESSAGE,
    REJECTED,
    make_record_dtype,
)
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_COUNTER_COUNT, WORDS_PER_AXIS
from streammetrics.kernels.transaction import InvalidBatchError

STACK_BYTES = 2**14  # Small batches take their scratch space from the stack.
MIN_BYTES_PER_WORKER = 2**17  # A smaller workload finishes before another thread can start.
TABLE_COPY_COUNT = 4  # of a small table, so that increments of a dominant class do not serialize on one counter

# What the workers share during one batch.
RUN_CONTEXT = make_record_dtype(
    "preds",  # The inputs' addresses come first, so that they can be indexed.
    "target",
    "weight",
    "groups",
    "plan",
    "reader_count",
    "worker_count",
    "is_private",  # whether each worker has its own tile and table
    "copies",  # of each private table; 0 if the batch is only validated
    "slot_stride",  # bytes between the slots of a tile
    "tiles",
    "worker_memory",  # each worker's header for invalid counts, then its tables
    "worker_bytes",
    "gather_buffer",  # each worker's space for gathered values
    "gather_bytes",
    "stored_scores",  # address of the batch's scores in a row chunk
    "needs_validation",  # whether the shared tiles may contain invalid samples
)
RUN_CONTEXT_BYTES, READER_BYTES, HINTS_BYTES = RUN_CONTEXT.itemsize, READER.itemsize, HINTS.itemsize


def make_worker() -> Code:
    def process_tiles(first_worker: int, end_worker: int, context_address: int) -> int:
        """Process the samples of the workers in `range(first_worker, end_worker)`."""
        run_context, sources = to_record(context_address, RUN_CONTEXT), to_pointer(context_address, "int64")
        plan = to_record(run_context.plan, PLAN)
        axes, inner_axis_offset = to_pointer(plan.axes, "int64"), WORDS_PER_AXIS * (plan.axis_count - 1)
        sample_index, end = 0, plan.samples
        if run_context.worker_count > 1:
            sample_index, end = (
                plan.samples * first_worker // run_context.worker_count,
                plan.samples * end_worker // run_context.worker_count,
            )
        invalid_counts_address = run_context.worker_memory + first_worker * run_context.worker_bytes
        counters_address, gather_buffer, needs_validation = (
            invalid_counts_address + 8 * HEADER_SIZE,
            run_context.gather_buffer + first_worker * run_context.gather_bytes,
            0,
        )
        hints = allocate_stack(HINTS_BYTES)
        to_record(hints, HINTS).copies = run_context.copies
        while sample_index < end:
            tile_sample_count = min(plan.tile, end - sample_index)
            tile_sample_count = (
                min(tile_sample_count, axes[inner_axis_offset] - sample_index % axes[inner_axis_offset])
                if inner_axis_offset
                else tile_sample_count
            )  # A tile never crosses the inner axis' end.
            offset = 0 if run_context.is_private else sample_index
            tiles = run_context.tiles + (
                first_worker * plan.slots * run_context.slot_stride if run_context.is_private else 0
            )
            tile = tiles + 4 * offset * plan.columns
            for stage_index in range(run_context.reader_count):
                reader_address = plan.readers + stage_index * READER_BYTES
                reader = to_record(reader_address, READER)
                source, remaining_index = sources[reader.operand], sample_index
                for axis_offset in range(inner_axis_offset, 0, -WORDS_PER_AXIS):
                    source += remaining_index % axes[axis_offset] * axes[axis_offset + 1 + reader.operand]
                    remaining_index //= axes[axis_offset]
                source += remaining_index * axes[1 + reader.operand]
                to_pointer(hints, "int64")[reader.operand] = (
                    source + tile_sample_count * axes[inner_axis_offset + 1 + reader.operand]
                )
                if reader.gather:
                    call_address(reader.gather, (reader_address, source, tile_sample_count, gather_buffer))
                    source = gather_buffer
                sample_bytes = reader.per_sample * reader.out_size
                output = tiles + reader.slot * run_context.slot_stride + offset * sample_bytes
                if reader.slot == STORED_SCORES:
                    output = run_context.stored_scores + sample_index * sample_bytes
                needs_validation |= call_address(
                    reader.function,
                    (
                        reader_address,
                        source,
                        tile_sample_count * reader.per_sample,
                        output,
                        tile,
                        run_context.slot_stride,
                    ),
                )
            if run_context.is_private:
                if needs_validation:
                    needs_validation = call_address(
                        plan.validation_stage,
                        (run_context.plan, tile, run_context.slot_stride, tile_sample_count, invalid_counts_address),
                    )
                if run_context.copies:
                    call_address(
                        plan.count_stage,
                        (run_context.plan, tile, run_context.slot_stride, tile_sample_count, counters_address, hints),
                    )
            elif needs_validation:
                run_context.needs_validation = 1
            sample_index += tile_sample_count
        return 0

    return process_tiles


def make_driver(dtype: str) -> Code:
    def run_plan(
        plan_address: int,
        preds: int,
        target: int,
        weight: int,
        groups: int,
        tile_address: int,
        destination: int,
        strict: int,
    ) -> int:
        """Add the batch to `destination`, the address of a `CounterBuffer`'s counters or of a chunk's cursor.

        If `destination` is 0, only validate the batch, and write its tiles to `tile_address` if that is nonzero.
        """
        context_address = allocate_stack(RUN_CONTEXT_BYTES)
        plan, run_context = to_record(plan_address, PLAN), to_record(context_address, RUN_CONTEXT)
        if (preds != 0) + (target != 0) + (weight != 0) + (groups != 0) < plan.operands:
            return NO_DATA
        header, run_context.stored_scores = destination, 0
        if destination and plan.stored_score_bytes:
            cursor = to_record(destination, CURSOR)
            header, run_context.stored_scores = (
                cursor.header,
                cursor.scores + cursor.used_row_count * plan.stored_score_bytes,
            )

        # A private table is faster only if it receives at least as many samples as it has counters.
        worker_count, max_table_count = min(plan.samples, plan.samples * plan.sample_bytes // MIN_BYTES_PER_WORKER), 0
        if destination and not plan.stored_score_bytes and plan.samples > plan.tile:
            max_table_count = plan.samples * plan.columns // plan.size
        if (
            worker_count < 2
            or (plan.only_labels and max_table_count < 2)
            or not plan.parallel_for
            or to_pointer(plan.forked, "int64")[0]
        ):
            worker_count = 1
        else:
            thread_count_address = allocate_stack(8)
            call_address(plan.thread_count, (thread_count_address,))
            worker_count = min(worker_count, to_pointer(thread_count_address, "int32")[0])
        copy_count = (
            TABLE_COPY_COUNT if plan.supports_copies and max_table_count >= 64 else int(worker_count <= max_table_count)
        )
        is_private = copy_count > 0 or not (destination or tile_address)

        run_context.preds, run_context.target, run_context.weight, run_context.groups = preds, target, weight, groups
        run_context.plan, run_context.reader_count = (
            plan_address,
            plan.reader_count if destination else plan.validator_count,
        )
        run_context.worker_count, run_context.is_private, run_context.copies, run_context.needs_validation = (
            worker_count,
            is_private,
            copy_count,
            0,
        )
        run_context.slot_stride = align_to_cache_line(
            4 * (min(plan.tile, plan.samples) if is_private else plan.samples) * plan.columns
        )
        run_context.worker_bytes = align_to_cache_line(8 * (HEADER_SIZE + copy_count * plan.size)) + CACHE_LINE_BYTES
        run_context.gather_bytes = align_to_cache_line(8 * min(plan.tile, plan.samples) * plan.gathered_values)
        tile_bytes = 0 if tile_address else (worker_count if is_private else 1) * plan.slots * run_context.slot_stride
        scratch_bytes = (
            worker_count * (run_context.worker_bytes + run_context.gather_bytes) + tile_bytes + CACHE_LINE_BYTES
        )
        heap_address = malloc(scratch_bytes) if scratch_bytes > STACK_BYTES else 0
        if scratch_bytes > STACK_BYTES and not heap_address:
            return NO_MEMORY
        run_context.worker_memory = align_to_cache_line(heap_address if heap_address else allocate_stack(STACK_BYTES))
        run_context.gather_buffer = run_context.worker_memory + worker_count * run_context.worker_bytes
        run_context.tiles = (
            tile_address if tile_address else run_context.gather_buffer + worker_count * run_context.gather_bytes
        )
        worker_integers, worker_counters, counters_per_worker = (
            to_pointer(run_context.worker_memory, "int64"),
            to_pointer(run_context.worker_memory, dtype),
            run_context.worker_bytes // 8,
        )
        for counter_index in range(worker_count * counters_per_worker):
            worker_integers[counter_index] = 0

        if worker_count > 1:
            call_address(plan.parallel_for, (0, worker_count, 1, plan.worker, context_address))
        else:
            call_address(plan.worker, (0, 1, context_address))
        if run_context.needs_validation:
            call_address(
                plan.validation_stage,
                (plan_address, run_context.tiles, run_context.slot_stride, plan.samples, run_context.worker_memory),
            )

        counters = to_pointer(header, dtype)
        for counter_index in range(worker_count * INVALID_COUNTER_COUNT):
            invalid_count = worker_integers[
                counter_index // INVALID_COUNTER_COUNT * counters_per_worker + counter_index % INVALID_COUNTER_COUNT
            ]
            if invalid_count and strict:
                free(heap_address)
                return REJECTED
            if destination:
                counters[counter_index % INVALID_COUNTER_COUNT] += invalid_count
        if destination:
            for counter_index in range(HEADER_SIZE):
                counters[counter_index] += (plan.flags >> counter_index) & 1
            counter_count = plan.size
            for copy_index in range(worker_count * copy_count):
                start = (
                    copy_index // copy_count * counters_per_worker
                    + HEADER_SIZE
                    + copy_index % copy_count * counter_count
                )
                for counter_index in range(counter_count):
                    counters[counter_index] += worker_counters[start + counter_index]
            if not is_private:
                hints_address = allocate_stack(HINTS_BYTES)
                hints = to_record(hints_address, HINTS)
                hints.next_preds, hints.next_target, hints.copies = preds, target, 1
                call_address(
                    plan.count_stage,
                    (
                        plan_address,
                        run_context.tiles,
                        run_context.slot_stride,
                        plan.samples,
                        destination,
                        hints_address,
                    ),
                )
        free(heap_address)
        return DONE

    return run_plan


def make_driver_entry() -> Code:
    """Return the entry point from Python to a driver, which releases the GIL."""

    def call_driver(
        driver_address: int,
        plan_address: int,
        preds: int,
        target: int,
        weight: int,
        groups: int,
        tile_address: int,
        destination: int,
        strict: int,
    ) -> int:
        status = call_address(
            driver_address, (plan_address, preds, target, weight, groups, tile_address, destination, strict)
        )
        if status == REJECTED:
            raise InvalidBatchError
        if status != DONE:
            raise MemoryError(NO_MEMORY_MESSAGE)
        return 0

    return call_driver
