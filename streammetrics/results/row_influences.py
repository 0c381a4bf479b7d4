"""Maps the influences of a curve's steps back to the rows that its samples came from."""

import numpy as np

from streammetrics.kernels.native.jit_cache import compile_on_first_call
from streammetrics.kernels.spec import Array


def argsort_scores(scores: Array) -> Array:
    """Return the indices that sort the contiguous vector `scores`. NaN may sort to either end."""
    if scores.dtype != np.float32 or len(scores) >= 2**32:
        return np.argsort(scores)
    # Sorting integers that hold a score's ordered bits and its index is several times faster than argsort.
    bits = scores.view(np.int32)
    keys = (bits ^ ((bits >> 31) & (2**31 - 1))).astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= 2**32 - 1
    return keys


@compile_on_first_call
def add_row_influences(
    ascending_indices: Array,
    truth: Array,
    step_sizes: Array,
    negative_influences: Array,
    positive_influences: Array,
    coefficients: Array,
    influences: Array,
    row_fractions: Array,
) -> None:
    """Add each sample's term to its row of `influences`, and of `row_fractions[label]`. `truth` is flattened by row.

    `coefficients[label]` holds the scale and the offset of the step's influence, and the sample's fraction.
    """
    column_count, step, remaining_count = len(truth) // len(influences), -1, 0
    for rank in range(len(ascending_indices) - 1, -1, -1):
        index = ascending_indices[rank]
        label = truth[index]
        if label < 0:
            continue
        if remaining_count == 0:
            step += 1
            remaining_count = step_sizes[step]
        remaining_count -= 1
        row = index if column_count == 1 else index // column_count
        step_influence = positive_influences[step] if label else negative_influences[step]
        influences[row] += coefficients[label, 0] * step_influence + coefficients[label, 1]
        row_fractions[label, row] += coefficients[label, 2]
