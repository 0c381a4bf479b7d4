"""Numba kernels for curves. Callers pass the output arrays, because allocation in Numba is slow to compile."""

import math
from typing import Any

import numpy as np

from streammetrics.kernels.native.jit_cache import compile_on_first_call
from streammetrics.kernels.spec import Array

to_unsigned: Any = np.uint64  # Numba omits the negative-index check for unsigned indices.
TILE_ROWS, WIDE_TILE_ROWS, MIN_WIDE_COLUMNS = 512, 16, 256
PARTIAL_SUM_LENGTH = 1024
MAX_WEIGHT_RATIO = 1e300


@compile_on_first_call
def find_min_positive_scores(scores: Array, truth: Array, min_positive_scores: Array, negatives: Array) -> None:
    """Lower `min_positive_scores` to each column's minimum positive score, and add its negatives to `negatives`."""
    for row in range(len(scores)):
        for column in range(len(min_positive_scores)):
            label = truth[row, column]
            min_positive_scores[column] = min(
                min_positive_scores[column], scores[row, column] if label == 1 else min_positive_scores[column]
            )
            negatives[column] += label == 0


@compile_on_first_call
def partition_scores(
    scores: Array, truth: Array, first_column: int, min_positive_scores: Array, out: Array, counts: Array
) -> None:
    """Copy each column from `first_column` on to a row of `out`: positives first, competing negatives last.

    Competing negatives score at least `min_positive_scores[column]`, which must not exceed any positive's score.
    `counts` must be three rows of zeros. The first two receive the numbers of positives and competing negatives, and
    the third is scratch space.
    """
    row_count, column_count, positives, competing_negatives, has_candidates = (
        len(scores),
        len(out),
        counts[0],
        counts[1],
        counts[2],
    )
    # A tile stays in the cache while its columns are read. With many columns, most can be skipped in each tile.
    is_wide = scores.shape[1] >= MIN_WIDE_COLUMNS
    tile_rows = WIDE_TILE_ROWS if is_wide else TILE_ROWS
    for start in range(0, row_count, tile_rows):
        end = min(start + tile_rows, row_count)
        for row in range(start, end if is_wide else 0):
            for column in range(column_count):
                has_candidates[column] |= scores[row, to_unsigned(first_column + column)] >= min_positive_scores[column]
        for column in range(column_count):
            if is_wide and not has_candidates[column]:
                continue
            front_index, back_index = (
                to_unsigned(positives[column]),
                to_unsigned(row_count - 1 - competing_negatives[column]),
            )
            source_column, min_positive_score = to_unsigned(first_column + column), min_positive_scores[column]
            for row in range(to_unsigned(start), to_unsigned(end)):
                # Writing to both ends costs less than a mispredicted branch.
                score = out[column, front_index] = out[column, back_index] = scores[row, source_column]
                front_index += to_unsigned(truth[row, source_column] == 1)
                back_index -= to_unsigned((truth[row, source_column] == 0) & (score >= min_positive_score))
            positives[column], competing_negatives[column], has_candidates[column] = (
                front_index,
                row_count - 1 - np.int64(back_index),
                0,
            )


@compile_on_first_call
def merge_into_steps(
    partitioned_scores: Array,
    positives: Array,
    negatives: Array,
    competing_negatives: Array,
    positive_counts: Array,
    negative_counts: Array,
    end_offsets: Array,
) -> None:
    """Merge each row's sorted positives and competing negatives into the fewest steps that describe its curve.

    The competing negatives are at the end of the row, and all other negatives must be below every positive. Each
    distinct positive score is a step, and so is each run of negatives between two of them. The steps of all rows are
    concatenated in `positive_counts` and `negative_counts`, and delimited by `end_offsets`.
    """
    last_index, step = partitioned_scores.shape[1] - 1, 0
    for column in range(len(partitioned_scores)):
        positive_index, negative_index, first_competing_index = (
            positives[column] - 1,
            last_index,
            last_index + 1 - competing_negatives[column],
        )
        while positive_index >= 0:
            score, start = partitioned_scores[column, positive_index], negative_index
            while negative_index >= first_competing_index and partitioned_scores[column, negative_index] > score:
                negative_index -= 1
            positive_counts[step], negative_counts[step] = 0, start - negative_index
            step += start > negative_index
            first_positive, first_negative = positive_index, negative_index
            while positive_index >= 0 and partitioned_scores[column, positive_index] == score:
                positive_index -= 1
            while negative_index >= first_competing_index and partitioned_scores[column, negative_index] == score:
                negative_index -= 1
            positive_counts[step], negative_counts[step] = (
                first_positive - positive_index,
                first_negative - negative_index,
            )
            step += 1
        positive_counts[step], negative_counts[step] = 0, negatives[column] - (last_index - negative_index)
        step += negative_counts[step] > 0
        end_offsets[column] = step


@compile_on_first_call
def merge_sorted_scores(
    positive_scores: Array, negative_scores: Array, scores: Array, positive_counts: Array, negative_counts: Array
) -> int:
    """Merge two ascending arrays into distinct `scores` in descending order, with both counts of each.

    Returns the number of distinct scores. It uses arithmetic on conditions, because branches would often be
    mispredicted.
    """
    positive_index, negative_index, step = len(positive_scores) - 1, len(negative_scores) - 1, -1
    previous_score, positive_count, negative_count = math.nan, 0, 0
    while positive_index >= 0 or negative_index >= 0:
        is_positive = (
            positive_scores[positive_index] >= negative_scores[negative_index]
            if positive_index >= 0 and negative_index >= 0
            else negative_index < 0
        )
        score = positive_scores[positive_index] if is_positive else negative_scores[negative_index]
        is_tied = score == previous_score
        step += not is_tied
        positive_count = positive_count * is_tied + is_positive
        negative_count = negative_count * is_tied + (not is_positive)
        scores[step], positive_counts[step], negative_counts[step], previous_score = (
            score,
            positive_count,
            negative_count,
            score,
        )
        positive_index -= is_positive
        negative_index -= not is_positive
    return step + 1


@compile_on_first_call
def compute_areas(
    positive_counts: Array,
    negative_counts: Array,
    end_offsets: Array,
    has_score_range: Array | None,
    weighted: bool,
    max_fpr: float,
    out: Array,
) -> None:
    """Fill `out`, shaped (AP or AUROC, 3, curves), with each area and its lower and upper error margins.

    Curves are concatenated in `positive_counts` and `negative_counts`, and delimited by `end_offsets`. A step's samples
    count as tied, and the optional `has_score_range` flags steps whose scores may differ. AUROC is the area up to
    `max_fpr`. Weights are never multiplied together, because the product could overflow or underflow.
    """
    min_weight = 0.0 if weighted else 1.0
    for curve in range(len(end_offsets)):
        first_step, end_step = end_offsets[curve - 1] if curve else 0, end_offsets[curve]
        positive_total = negative_total = 0.0
        for step in range(first_step, end_step):
            positive_total += positive_counts[step]
            negative_total += negative_counts[step]
        scale = positive_total if weighted and positive_total else 1.0  # Unscaled integer counts stay exact.
        max_fp = max_fpr * negative_total if max_fpr < 1 else math.inf
        tp = fp = ap = ap_lower_margin = ap_upper_margin = roc = roc_lower_margin = roc_upper_margin = 0.0
        for start in range(first_step, end_step, PARTIAL_SUM_LENGTH):  # Short partial sums keep rounding errors small.
            ap_partial_sum = roc_partial_sum = 0.0
            for step in range(start, min(start + PARTIAL_SUM_LENGTH, end_step)):
                step_positives, step_negatives = float(positive_counts[step]), float(negative_counts[step])
                tied_ap = step_positives * ((tp + step_positives) / (tp + step_positives + fp + step_negatives))
                ap_partial_sum += tied_ap
                # The step is a line segment of the ROC curve, truncated at `max_fpr`.
                width, height = step_negatives, step_positives
                if fp + step_negatives > max_fp:
                    width = max_fp - fp if max_fp > fp else 0.0
                    height = step_positives * (width / step_negatives) if width else 0.0
                roc_partial_sum += width * ((tp + height / 2) / scale)
                if has_score_range is not None and has_score_range[step] and step_positives:
                    # Worst case: all negatives rank first. The positives after the first one are integrated.
                    min_ap, fp_after_step = step_positives, fp + step_negatives
                    if fp_after_step:
                        preceding_weight, remaining_weight = (
                            tp + fp_after_step + min_weight,
                            step_positives - min_weight,
                        )
                        weight_ratio = (
                            remaining_weight / preceding_weight
                            if remaining_weight / preceding_weight < MAX_WEIGHT_RATIO
                            else MAX_WEIGHT_RATIO
                        )
                        min_ap = (
                            min_weight * (tp + min_weight) / preceding_weight
                            + remaining_weight
                            - fp_after_step * math.log1p(weight_ratio)
                        )
                    ap_lower_margin += tied_ap - min_ap if tied_ap > min_ap else 0.0
                    ap_upper_margin += step_positives * ((tp + step_positives) / (tp + step_positives + fp)) - tied_ap
                    roc_lower_margin += width * (height / 2 / scale)
                    roc_upper_margin += width * ((step_positives - height / 2) / scale)
                tp += step_positives
                fp += step_negatives
            ap += ap_partial_sum
            roc += roc_partial_sum
        # A curve that lacks positives, or for AUROC negatives, gets NaN from 0 / 0.
        pair_count = positive_total / scale * negative_total
        out[0, 0, curve], out[1, 0, curve] = ap / positive_total, roc / pair_count
        out[0, 1, curve], out[1, 1, curve] = ap_lower_margin / positive_total, roc_lower_margin / pair_count
        out[0, 2, curve], out[1, 2, curve] = ap_upper_margin / positive_total, roc_upper_margin / pair_count
