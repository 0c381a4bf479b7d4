"""The Triton kernel that sums values for a mean, following `kernels.sums`."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spec
from streammetrics.kernels.cuda.classifying import IGNORED, validate_weights
from streammetrics.kernels.cuda.counting import HEADER_SIZE, add_atomically, add_flags, count_invalid_samples
from streammetrics.kernels.cuda.loading import compute_strided_offsets, to_number

WEIGHTED_BIT = tl.constexpr(1 << spec.WEIGHTED_FLAG)
VALUES_PER_STEP = tl.constexpr(1024)  # per step


@triton.jit
def sum_values(totals, value_count, shape, values, strides, weights, weight_strides, target, ignore_index):
    """Add the sum of `values` to the first body counter, and their count or total weight to the second.

    Instead of `weights`, a contiguous `target` may be given. Values whose target is `ignore_index` are excluded.
    """
    if weights is not None or target is not None:
        add_flags(totals, tl.full((), WEIGHTED_BIT, tl.int64))
    weighted_sum, weight_sum = tl.zeros((VALUES_PER_STEP,), tl.float64), tl.zeros((VALUES_PER_STEP,), tl.float64)
    tile_start = tl.program_id(0).to(tl.int64) * VALUES_PER_STEP
    while tile_start < value_count:
        index = tile_start + tl.arange(0, VALUES_PER_STEP)
        in_bounds = index < value_count
        value = _load_numbers(values, compute_strided_offsets(shape, strides, index), in_bounds)
        if weights is not None:
            raw_weight = _load_numbers(weights, compute_strided_offsets(shape, weight_strides, index), in_bounds)
            status_code, sample_weight = validate_weights(tl.where(in_bounds, 0, IGNORED), raw_weight)
            count_invalid_samples(totals, status_code)
            sample_weight = tl.where(status_code == 0, sample_weight, 0)
        elif target is not None:
            sample_weight = (in_bounds & (_load_numbers(target, index, in_bounds) != ignore_index.to(tl.float64))).to(
                tl.float64
            )
        else:
            sample_weight = in_bounds.to(tl.float64)
        weighted_sum += tl.where(sample_weight > 0, value, 0) * sample_weight
        weight_sum += sample_weight
        tile_start += tl.num_programs(0) * VALUES_PER_STEP
    add_atomically(totals, HEADER_SIZE, tl.sum(weighted_sum))
    add_atomically(totals, HEADER_SIZE + 1, tl.sum(weight_sum))


@triton.jit
def _load_numbers(source, offsets, mask):
    """Load as float64. If `source` is an integer, it holds the bits of one float64, which is broadcast."""
    if source.dtype.is_ptr():
        numbers = to_number(tl.load(source + offsets, mask, 0)).to(tl.float64)
    else:
        numbers = tl.where(mask, source.to(tl.float64, bitcast=True), 0)
    return numbers
