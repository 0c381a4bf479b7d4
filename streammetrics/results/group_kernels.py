"""Numba kernels that sort the rows of curves by group, and rank the scores within each small group."""

import math
from typing import Any

import numpy as np

from streammetrics.kernels.native.jit_cache import compile_on_first_call
from streammetrics.kernels.spec import Array

to_unsigned: Any = np.uint64  # Numba omits the negative-index check for unsigned indices.
to_int32: Any = np.int32
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
BLOCK_SIZE = 32  # The vectorized loop compares this many scores in each iteration, and a remainder would be scalar.


@compile_on_first_call
def assign_codes(ids: Array, slots: Array, distinct_ids: Array, codes: Array) -> int:
    """Fill `distinct_ids` in first-seen order, and `codes` with each ID's index in it. Return the distinct count.

    `slots` is a hash table of -1, whose length is a power of 2 above that of `distinct_ids`. The return value is -1
    if `distinct_ids` is too short.
    """
    mask, distinct_count = to_unsigned(len(slots) - 1), 0
    for row in range(len(ids)):
        key = ids[row]
        mixed = to_unsigned(key) * to_unsigned(HASH_MULTIPLIER)
        mixed = (mixed ^ (mixed >> to_unsigned(32))) * to_unsigned(HASH_MULTIPLIER)
        slot = (mixed >> to_unsigned(32)) & mask
        while slots[slot] >= 0 and distinct_ids[to_unsigned(slots[slot])] != key:
            slot = (slot + to_unsigned(1)) & mask
        if slots[slot] < 0:
            if distinct_count == len(distinct_ids):
                return -1
            slots[slot], distinct_ids[distinct_count] = distinct_count, key
            distinct_count += 1
        codes[row] = slots[slot]
    return distinct_count


@compile_on_first_call
def count_codes(codes: Array, sizes: Array) -> None:
    """Add to `sizes` the number of rows with each code. Unlike `np.bincount`, it does not copy `codes` to int64."""
    for row in range(len(codes)):
        sizes[to_unsigned(codes[row])] += 1


@compile_on_first_call
def assign_sorted_indices(codes: Array, next_indices: Array) -> None:
    """Replace each row's code with its index in a stable counting sort. `next_indices` has each code's first index."""
    for row in range(len(codes)):
        code = to_unsigned(codes[row])
        codes[row] = next_indices[code]
        next_indices[code] += 1


@compile_on_first_call
def scatter_values(values: Array, indices: Array, out: Array) -> None:
    """Compute `out[indices] = values`, without copying `indices` to int64."""
    for row in range(len(indices)):
        out[to_unsigned(indices[row])] = values[row]


@compile_on_first_call
def count_steps(
    scores: Array,
    truth: Array,
    weights: Array | None,
    offsets: Array,
    scratch: Array,
    ranks: Array,
    positive_counts: Array,
    negative_counts: Array,
    end_offsets: Array,
) -> None:
    """Write the steps of each group's curve, in the form that `ranking.compute_areas` takes. The counts must be zero.

    `offsets` delimits the groups' samples, and `weights` must be finite. `scratch` and `ranks` are `BLOCK_SIZE` longer
    than the largest group. A sample's rank is the number of higher scores in its group. That is quadratic, but has no
    branches and vectorizes, so it is faster than a sort of a small group.
    """
    step = to_unsigned(0)
    for group in range(len(end_offsets)):
        start, size = to_unsigned(offsets[group]), to_unsigned(offsets[group + 1] - offsets[group])
        for index in range(size):
            scratch[index] = scores[start + index]
        for index in range(to_unsigned(BLOCK_SIZE)):
            scratch[size + index] = -math.inf
        padded_size = (size + to_unsigned(BLOCK_SIZE - 1)) // to_unsigned(BLOCK_SIZE) * to_unsigned(BLOCK_SIZE)
        for sample in range(size):
            score, rank = scratch[sample], to_int32(0)
            for index in range(padded_size):
                rank = to_int32(rank + to_int32(scratch[index] > score))
            ranks[sample] = rank
        for sample in range(size):
            index, label = start + to_unsigned(ranks[sample]), truth[start + sample]
            weight = 1 if weights is None else weights[start + sample]
            positive_counts[index] += weight * (label == 1)
            negative_counts[index] += weight * (label == 0)
        for index in range(start, start + size):  # Remove the empty steps that ties and excluded samples leave.
            positive_count, negative_count = positive_counts[index], negative_counts[index]
            positive_counts[step], negative_counts[step] = positive_count, negative_count
            step += to_unsigned(positive_count + negative_count > 0)
        end_offsets[group] = step
