"""Curves as steps: each distinct score or bin, from the highest down, with its positives and negatives."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from streammetrics.kernels import select_backend
from streammetrics.kernels.bins import compute_bin_indices
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.ranking import count_by_score
from streammetrics.kernels.spec import Array, Bins
from streammetrics.kernels.threads import make_fork_safe
from streammetrics.results.formulas import Counts, Ratio, Values, get_array_namespace

# Fewer columns do not fill a SIMD vector, and have so many positives that few negatives can be pruned.
MIN_COLUMNS_FOR_PRUNING = 8
MAX_SCORES_PER_CHUNK = 2**19  # Columns are processed in chunks of about this size, which fit the CPU cache.


class Steps(NamedTuple):
    """One column's curve, in arrays or in tensors on one device."""

    min_scores: Values  # the minimum score that each step contains, or can contain if it is a bin
    max_scores: Values
    positive_counts: Values  # positives in each step
    negative_counts: Values  # negatives

    @classmethod
    def from_scores(cls, scores: Values, truth: Values, weight: Values | None) -> "Steps":
        """Build a step for each distinct score. Samples with `truth < 0` are skipped."""
        if isinstance(scores, torch.Tensor):
            distinct_scores, *label_counts = count_by_score(scores, truth, weight)
            return cls(distinct_scores, distinct_scores, *label_counts)
        from streammetrics.results import ranking

        if weight is not None:
            valid_indices = np.flatnonzero((truth >= 0) & (weight > 0))
            order = valid_indices[np.argsort(scores[valid_indices])[::-1]]
            scores, weight, truth = scores[order], weight[order], truth[order]
            starts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1]][: len(scores)])
            positive_counts, negative_counts = (
                np.add.reduceat(weight * label_mask, starts) for label_mask in (truth, 1 - truth)
            )
            return cls(scores[starts], scores[starts], positive_counts, negative_counts)
        scores, truth = (np.ascontiguousarray(table).reshape(-1, 1) for table in (scores, truth))
        [partitioned_scores], [positive_count], [negative_count] = _partition_and_sort_scores(
            scores, truth, 0, np.full(1, -np.inf, scores.dtype)
        )
        positive_scores, negative_scores = (
            partitioned_scores[:positive_count],
            partitioned_scores[len(partitioned_scores) - negative_count :],
        )
        distinct_scores = np.empty_like(partitioned_scores)
        positive_counts, negative_counts = _allocate_step_counts(len(partitioned_scores), len(partitioned_scores))
        step_count = ranking.merge_sorted_scores(
            positive_scores, negative_scores, distinct_scores, positive_counts, negative_counts
        )
        distinct_scores = distinct_scores[:step_count]
        return cls(distinct_scores, distinct_scores, positive_counts[:step_count], negative_counts[:step_count])

    @classmethod
    def from_histogram(cls, table: Array, bins: Bins, is_float64: bool) -> "Steps":
        """Build a step for each nonempty bin of `table`, shaped (truth, bins)."""
        nonempty_bins = np.flatnonzero(table[0] + table[1])[::-1]
        min_scores, max_scores = compute_bin_ranges(bins, is_float64)
        return cls(
            min_scores[nonempty_bins], max_scores[nonempty_bins], table[1, nonempty_bins], table[0, nonempty_bins]
        )

    def to_host(self, step_slice: slice = slice(None)) -> "Steps":
        min_scores, positive_counts, negative_counts = (
            to_host_array(values[step_slice])
            for values in (self.min_scores, self.positive_counts, self.negative_counts)
        )
        return Steps(
            min_scores,
            min_scores if self.min_scores is self.max_scores else to_host_array(self.max_scores[step_slice]),
            positive_counts,
            negative_counts,
        )

    def compute_counts(self) -> Counts:
        """Return the confusion counts with each step as the threshold."""
        tp, fp = (
            step_counts.cumsum(0, dtype=get_array_namespace(step_counts).float64)
            for step_counts in (self.positive_counts, self.negative_counts)
        )
        return Counts(tp, fp, tp[-1:] - tp, fp[-1:] - fp)

    def compute_rates(self) -> tuple[Array, Array]:
        """The false and true positive rates, at the origin and then with each step as the threshold."""
        fp, tp = (
            np.r_[0, step_counts.cumsum(dtype=np.float64)]
            for step_counts in (self.negative_counts, self.positive_counts)
        )
        return Ratio(fp, fp[-1]).compute_quotient(), Ratio(tp, tp[-1]).compute_quotient()

    def compute_areas(self, weighted: bool, max_fpr: float = 1.0) -> Array:
        """Return rows for AP and the ROC area up to `max_fpr`, each (value, lower margin, upper margin)."""
        has_score_range = None if self.min_scores is self.max_scores else self.min_scores < self.max_scores
        return _compute_areas(
            self.positive_counts,
            self.negative_counts,
            np.array([len(self.positive_counts)]),
            has_score_range,
            weighted,
            max_fpr,
        )[..., 0]


def compute_device_areas(
    scores: torch.Tensor, truth: torch.Tensor, weight: torch.Tensor | None, max_fpr: float, to_host: bool
) -> tuple[Values, Values, Values]:
    """Return each column's AP, ROC area and positive count. `to_host=False` returns tensors, with no sync."""
    table = select_backend(scores.device).sum_areas(scores, truth, weight, max_fpr, may_wait=to_host)
    ap_numerator, ap_denominator, roc_numerator, roc_denominator, positives = to_host_array(table) if to_host else table
    return (
        Ratio(ap_numerator, ap_denominator).compute_quotient(),
        Ratio(roc_numerator, roc_denominator).compute_quotient(),
        positives,
    )


def compute_column_areas(scores: Values, truth: Values, weight: Values | None, max_fpr: float) -> tuple[Array, Array]:
    """Return `Steps.compute_areas` of each column along a last axis, and each column's positive count.

    `weight` must be None for NumPy arrays. Consecutive negatives share one step, and negatives below every positive are
    not sorted.
    """
    if isinstance(scores, torch.Tensor):
        areas = np.zeros((2, 3, scores.shape[1]))
        areas[0, 0], areas[1, 0], support = compute_device_areas(scores, truth, weight, max_fpr, to_host=True)
        return areas + 0 * areas[:, :1], support.astype(np.float64)  # An undefined area has undefined bounds.
    from streammetrics.results import ranking

    row_count, column_count = scores.shape
    scores, truth = np.ascontiguousarray(scores), np.ascontiguousarray(truth)
    areas, support = np.empty((2, 3, column_count)), np.empty(column_count)
    uses_min_scores = column_count >= MIN_COLUMNS_FOR_PRUNING
    min_positive_scores, negatives = (
        np.full(column_count, np.inf if uses_min_scores else -np.inf, scores.dtype),
        np.zeros(column_count, np.int64),
    )
    if uses_min_scores:
        ranking.find_min_positive_scores(scores, truth, min_positive_scores, negatives)
    chunk_width = max(1, MAX_SCORES_PER_CHUNK // max(row_count, 1))
    for first_column in range(0, column_count, chunk_width):
        column_slice = slice(first_column, first_column + chunk_width)
        partitioned_scores, positives, competing_negatives = _partition_and_sort_scores(
            scores, truth, first_column, min_positive_scores[column_slice]
        )
        positive_counts, negative_counts = _allocate_step_counts(
            2 * sum(positives.tolist()) + len(partitioned_scores), row_count
        )
        end_offsets = np.empty(len(partitioned_scores), np.int64)
        ranking.merge_into_steps(
            partitioned_scores,
            positives,
            negatives[column_slice] if uses_min_scores else competing_negatives,
            competing_negatives,
            positive_counts,
            negative_counts,
            end_offsets,
        )
        areas[..., column_slice], support[column_slice] = (
            _compute_areas(positive_counts, negative_counts, end_offsets, None, False, max_fpr),
            positives,
        )
    return areas, support


def _partition_and_sort_scores(
    scores: Array, truth: Array, first_column: int, min_positive_scores: Array
) -> tuple[Array, Array, Array]:
    """Run `ranking.partition_scores` on `len(min_positive_scores)` columns, and sort both partitions ascending."""
    from streammetrics.results import ranking

    partitioned_scores, counts = (
        np.empty((len(min_positive_scores), len(scores)), scores.dtype),
        np.zeros((3, len(min_positive_scores)), np.int64),
    )
    ranking.partition_scores(scores, truth, first_column, min_positive_scores, partitioned_scores, counts)
    for column_scores, positive_count, competing_count, _ in zip(partitioned_scores, *counts.tolist(), strict=True):
        column_scores[:positive_count].sort()
        column_scores[len(column_scores) - competing_count :].sort()
    return partitioned_scores, counts[0], counts[1]


def _allocate_step_counts(step_count: int, sample_count: int) -> Array:
    return np.empty((2, step_count), np.int32 if sample_count < 2**31 else np.int64)


def _compute_areas(
    positive_counts: Array,
    negative_counts: Array,
    end_offsets: Array,
    has_score_range: Array | None,
    weighted: bool,
    max_fpr: float,
) -> Array:
    from streammetrics.results import ranking

    areas = np.empty((2, 3, len(end_offsets)))
    ranking.compute_areas(positive_counts, negative_counts, end_offsets, has_score_range, weighted, max_fpr, areas)
    return areas


@lru_cache(maxsize=4)
@make_fork_safe
def compute_bin_ranges(bins: Bins, is_float64: bool) -> tuple[Array, Array]:
    """Return each bin's minimum and maximum score, by bisection, so that `compute_bin_indices` is the only mapping."""
    float_dtype, integer_dtype = (torch.float64, torch.int64) if is_float64 else (torch.float32, torch.int32)

    def decode_key(key: torch.Tensor) -> torch.Tensor:
        return key.abs().view(float_dtype).copysign(key)

    bin_indices = torch.arange(4 * bins.bins_per_region + 1, device="cpu")
    infinity_key = int(torch.tensor(torch.inf, dtype=float_dtype, device="cpu").view(integer_dtype))
    low, high = (torch.full_like(bin_indices, key, dtype=integer_dtype) for key in (-infinity_key, infinity_key + 1))
    for _ in range(8 * float_dtype.itemsize):
        midpoint = ((low >> 1) + (high >> 1) + (low & high & 1)).clamp(max=infinity_key)
        is_at_or_above_bin = compute_bin_indices(decode_key(midpoint), bins) >= bin_indices
        low, high = torch.where(is_at_or_above_bin, low, midpoint + 1), torch.where(is_at_or_above_bin, midpoint, high)
    return decode_key(low[:-1].clamp(max=infinity_key)).numpy(), decode_key(low[1:] - 1).numpy()
