"""Runs a driver once for each row of a batch, so that each row has its own counters."""

from streammetrics.kernels.cpu.driver import MIN_BYTES_PER_WORKER
from streammetrics.kernels.cpu.records import PLAN
from streammetrics.kernels.native.intrinsics import Code, allocate_stack, call_address, to_pointer, to_record
from streammetrics.kernels.native.records import DONE, NO_MEMORY_MESSAGE, REJECTED, make_record_dtype
from streammetrics.kernels.transaction import InvalidBatchError

MIN_ROWS_PER_THREAD = 4  # With this many, whole rows balance the load well enough.

# The constants of one layout. The plan is that of one row, and strides are in bytes.
JOB = make_record_dtype("driver", "plan", "worker", "preds_stride", "target_stride", "weight_stride")
# What the workers share during one batch.
BATCH = make_record_dtype("job", "plan", "preds", "target", "weight", "counters", "strict", "status")
BATCH_BYTES, PLAN_BYTES = BATCH.itemsize, PLAN.itemsize


def make_row_worker() -> Code:
    def process_rows(first_row: int, end_row: int, context_address: int) -> int:
        batch = to_record(context_address, BATCH)
        job, counter_bytes = to_record(batch.job, JOB), 8 * to_record(batch.plan, PLAN).size
        for row in range(first_row, end_row):
            preds, target = batch.preds + row * job.preds_stride, batch.target + row * job.target_stride
            weight, counters_address = batch.weight + row * job.weight_stride, batch.counters + row * counter_bytes
            status = call_address(job.driver, (batch.plan, preds, target, weight, 0, 0, counters_address, batch.strict))
            if status != DONE:
                batch.status = status
                break
        return 0

    return process_rows


def make_row_entry() -> Code:
    def count_rows(
        job_address: int, row_count: int, preds: int, target: int, weight: int, counters_address: int, strict: int
    ) -> int:
        """Add each row to its own vector of counters. The vectors are contiguous from `counters_address`."""
        context_address, job = allocate_stack(BATCH_BYTES), to_record(job_address, JOB)
        batch, plan = to_record(context_address, BATCH), to_record(job.plan, PLAN)
        batch.job, batch.plan, batch.preds, batch.target, batch.weight = job_address, job.plan, preds, target, weight
        batch.counters, batch.strict, batch.status = counters_address, strict, DONE

        # Parallelize over rows, unless they are so few and large that the driver should parallelize within each.
        row_bytes, thread_count = plan.samples * plan.sample_bytes, 1
        worker_count = min(row_count, row_count * row_bytes // MIN_BYTES_PER_WORKER)
        if worker_count > 1 and plan.parallel_for and not to_pointer(plan.forked, "int64")[0]:
            thread_count_address = allocate_stack(8)
            call_address(plan.thread_count, (thread_count_address,))
            thread_count = to_pointer(thread_count_address, "int32")[0]
        if thread_count > 1 and (
            row_count >= MIN_ROWS_PER_THREAD * thread_count
            or row_bytes < min(row_count, thread_count) * MIN_BYTES_PER_WORKER
        ):
            batch.plan = allocate_stack(PLAN_BYTES)
            for word_index in range(PLAN_BYTES // 8):
                to_pointer(batch.plan, "int64")[word_index] = to_pointer(job.plan, "int64")[word_index]
            to_record(batch.plan, PLAN).parallel_for = 0
            call_address(plan.parallel_for, (0, row_count, row_count // worker_count, job.worker, context_address))
        else:
            call_address(job.worker, (0, row_count, context_address))

        if batch.status == REJECTED:
            raise InvalidBatchError
        if batch.status != DONE:
            raise MemoryError(NO_MEMORY_MESSAGE)
        return 0

    return count_rows
