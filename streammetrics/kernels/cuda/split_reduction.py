"""Triton functions that reduce rows split across programs, for batches with too few rows to fill the GPU.

Grid axis 1 indexes the partitions of a row, and each program has one tile. Each program stores its partial result in
scratch memory, and the last to arrive completes the tile. No program blocks on another.
"""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels.cuda import plans

ARRIVAL_COUNTER_COUNT, SCRATCH_FIELD_COUNT = (
    tl.constexpr(plans.ARRIVAL_COUNTER_COUNT),
    tl.constexpr(plans.SCRATCH_FIELD_COUNT),
)


@triton.jit
def get_step_range(plan):
    """Return this program's range of steps through the classes. Later partitions have higher class indices."""
    partition, partition_count = tl.program_id(1), tl.num_programs(1)
    return partition * plan.step_count // partition_count, (partition + 1) * plan.step_count // partition_count


@triton.jit
def _get_slot_pointers(scratch, field, partition, plan):
    return (
        scratch
        + ARRIVAL_COUNTER_COUNT
        + ((tl.program_id(0) * tl.num_programs(1) + partition) * SCRATCH_FIELD_COUNT + field) * plan.tile_rows
    )


@triton.jit
def store_partial(scratch, field, values, plan):
    """Store one partial result per row. Slots are always written before they are read, so they need no clearing."""
    tl.store(
        _get_slot_pointers(scratch, field, tl.program_id(1), plan) + tl.arange(0, plan.tile_rows), values.to(tl.float64)
    )


@triton.jit
def signal_arrival(scratch):
    """Increment the tile's arrival counter, and return whether all other partitions have stored their results."""
    arrival_counter = scratch.to(tl.pointer_type(tl.int32)) + tl.program_id(0)
    # One thread does the atomic. The barriers extend its release to the stores of the whole program, and its acquire
    # to the loads.
    tl.debug_barrier()
    is_last = tl.atomic_add(arrival_counter, 1, sem="acq_rel", scope="gpu") == tl.num_programs(1) - 1
    tl.debug_barrier()
    tl.store(arrival_counter, 0, is_last)  # for the next launch, which its stream starts only after this one
    return is_last


@triton.jit
def load_partials(scratch, field, first_partition, plan):
    """Load the partial results from `first_partition` on, shaped (rows, partitions) and padded with zeros."""
    partition = first_partition + tl.arange(0, plan.partitions_per_load)[None, :]
    slots = _get_slot_pointers(scratch, field, partition, plan) + tl.arange(0, plan.tile_rows)[:, None]
    return tl.load(slots, partition < tl.num_programs(1), 0, volatile=True)  # bypasses the L1 cache


@triton.jit
def reduce_partition_sum(scratch, field, plan):
    total, first_partition = tl.zeros((plan.tile_rows,), tl.float64), 0
    while first_partition < tl.num_programs(1):
        total += tl.sum(load_partials(scratch, field, first_partition, plan), 1)
        first_partition += plan.partitions_per_load
    return total


@triton.jit
def reduce_partition_max(scratch, field, plan):
    """Return the maximum across partitions. The values must be non-negative."""
    maximum, first_partition = tl.zeros((plan.tile_rows,), tl.float64), 0
    while first_partition < tl.num_programs(1):
        maximum = tl.maximum(maximum, tl.max(load_partials(scratch, field, first_partition, plan), 1))
        first_partition += plan.partitions_per_load
    return maximum
