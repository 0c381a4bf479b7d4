"""Calibration stages, equivalent to `portable.make_calibration_kernel`.

A reader writes each sample's confidence, log loss and squared error to the tile, and a count stage sums them. The
readers run before the tile is validated, so they must tolerate invalid samples, whose outputs are never used.
"""

from typing import Any

import numpy as np

from streammetrics.kernels.cpu.exp_log import compute_log, compute_negative_exp
from streammetrics.kernels.cpu.readers import TILE_SIZE
from streammetrics.kernels.cpu.records import CONFIDENCES, ERRORS, LOSSES, PLAN, PREDICTED, READER, WEIGHTS
from streammetrics.kernels.native.intrinsics import (
    STORAGE_DTYPES,
    Code,
    allocate_stack,
    register_jitable,
    to_number,
    to_pointer,
    to_record,
)
from streammetrics.kernels.spec import HEADER_SIZE, MIN_PROBABILITY

MIN_CLASSES_TO_VECTORIZE_ROWS = 64  # With fewer classes, loops are vectorised across samples.
# The number of classes summed in the scores' precision before accumulating in float64. A row has many SIMD lanes.
CLASSES_PER_PARTIAL_SUM, PLANES_PER_PARTIAL_SUM = 2048, 32
TILE_BYTES = 8 * (TILE_SIZE + 40)  # Arrays a power of 2 apart would compete for the same lines of the cache.


@register_jitable
def _get_output_pointers(output: int, slot_stride: int) -> tuple[Any, Any, Any]:
    losses, errors = output + (LOSSES - CONFIDENCES) * slot_stride, output + (ERRORS - CONFIDENCES) * slot_stride
    return to_pointer(output, "float64"), to_pointer(losses, "float64"), to_pointer(errors, "float64")


def make_binary_calibration_stage(dtype: str, compute_dtype: str, is_logits: bool) -> Code:
    """Return the stage for one score per sample, that of the positive class."""
    cast = getattr(np, compute_dtype)

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        values, truth = to_pointer(source, dtype), to_pointer(tile, "int32")
        confidences, losses, errors = _get_output_pointers(output, slot_stride)
        for index in range(sample_count):
            score, is_positive = cast(to_number(values[index], dtype)), truth[index] == 1
            if is_logits:
                odds = np.float64(compute_negative_exp(-abs(score)))  # of the less likely class
                confidence = (1.0 if score >= 0 else odds) / (1 + odds)
                logit_gap = max(np.float64(-score if is_positive else score), 0.0)
                losses[index] = logit_gap + compute_log(1 + odds, odds)
            else:
                confidence = np.float64(min(max(score, cast(0)), cast(1)))
                true_probability = max(confidence if is_positive else 1 - confidence, MIN_PROBABILITY)
                losses[index] = -compute_log(true_probability, confidence - 1 if is_positive else -confidence)
            residual = 1 - confidence if is_positive else confidence
            confidences[index], errors[index] = confidence, residual * residual
        return 0

    return read_tile


def make_multiclass_calibration_stage(
    dtype: str, compute_dtype: str, is_logits: bool, vectorize_rows: bool, is_contiguous: bool
) -> Code:
    """Return the stage for per-class scores, after an arg-max. `is_contiguous`: the sample stride is 1."""
    cast, item_bytes = getattr(np, compute_dtype), np.dtype(STORAGE_DTYPES.get(dtype, dtype)).itemsize

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, values = to_record(reader_address, READER), to_pointer(source, dtype)
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        class_count, sample_stride, class_stride = reader.size, 1 if is_contiguous else reader.stride, reader.step
        max_scores, plane = (
            to_pointer(allocate_stack(TILE_BYTES), compute_dtype),
            to_pointer(allocate_stack(TILE_BYTES), compute_dtype),
        )
        other_sums, other_square_sums = (
            to_pointer(allocate_stack(TILE_BYTES), "float64"),
            to_pointer(allocate_stack(TILE_BYTES), "float64"),
        )
        zero, one = cast(0), cast(1)

        def compute_term(score: Any, max_score: Any) -> Any:
            """Return one term of `portable._sum_other_classes`."""
            if is_logits:
                return compute_negative_exp(zero if score == max_score else score - max_score)
            return min(max(score, zero), one)

        for index in range(sample_count):
            max_scores[index] = to_number(
                values[index * sample_stride + max(predicted[index], 0) * class_stride], dtype
            )
            other_sums[index] = other_square_sums[index] = 0.0
        if vectorize_rows:
            for index in range(sample_count):
                for start in range(0, class_count if truth[index] >= 0 else 0, CLASSES_PER_PARTIAL_SUM):
                    row = to_pointer(source + (index * sample_stride + start) * item_bytes, dtype)
                    max_score, predicted_index, partial_sum, partial_square_sum = (
                        max_scores[index],
                        np.int32(predicted[index] - start),
                        zero,
                        zero,
                    )
                    for class_index in range(min(CLASSES_PER_PARTIAL_SUM, class_count - start)):
                        term = compute_term(cast(to_number(row[class_index], dtype)), max_score)
                        term = zero if np.int32(class_index) == predicted_index else term
                        partial_sum, partial_square_sum = partial_sum + term, partial_square_sum + term * term
                    other_sums[index] += partial_sum
                    other_square_sums[index] += partial_square_sum
        else:
            partial_sums, partial_square_sums = (
                to_pointer(allocate_stack(TILE_BYTES), compute_dtype),
                to_pointer(allocate_stack(TILE_BYTES), compute_dtype),
            )
            for start in range(0, class_count, PLANES_PER_PARTIAL_SUM):
                for index in range(sample_count):
                    partial_sums[index] = partial_square_sums[index] = zero
                for class_index in range(start, min(start + PLANES_PER_PARTIAL_SUM, class_count)):
                    scores = to_pointer(source + class_index * class_stride * item_bytes, dtype)
                    for index in range(
                        0 if is_contiguous else sample_count
                    ):  # The next loop vectorises only if contiguous.
                        plane[index] = to_number(scores[index * sample_stride], dtype)
                    for index in range(sample_count):
                        term = compute_term(
                            cast(to_number(scores[index], dtype)) if is_contiguous else plane[index], max_scores[index]
                        )
                        term = zero if np.int32(class_index) == predicted[index] else term
                        partial_sums[index] += term
                        partial_square_sums[index] += term * term
                for index in range(sample_count):
                    other_sums[index] += partial_sums[index]
                    other_square_sums[index] += partial_square_sums[index]

        for index in range(sample_count):
            plane[index] = to_number(values[index * sample_stride + max(truth[index], 0) * class_stride], dtype)
        confidences, losses, errors = _get_output_pointers(output, slot_stride)
        for index in range(sample_count):
            true_probability = np.float64(compute_term(plane[index], max_scores[index]))
            if is_logits:
                confidence = 1 / (1 + other_sums[index])
                logit_gap = (
                    0.0
                    if plane[index] == max_scores[index]
                    else np.float64(max_scores[index]) - np.float64(plane[index])
                )
                losses[index] = logit_gap + compute_log(1 + other_sums[index], other_sums[index])
                true_probability, other_error = (
                    true_probability * confidence,
                    other_square_sums[index] * confidence * confidence,
                )
            else:
                confidence, other_error = (
                    np.float64(compute_term(max_scores[index], max_scores[index])),
                    other_square_sums[index],
                )
                losses[index] = -compute_log(max(true_probability, MIN_PROBABILITY), true_probability - 1)
            error_if_correct, error_if_incorrect = (
                (1 - confidence) * (1 - confidence),
                confidence * confidence + 1 - 2 * true_probability,
            )
            confidences[index], errors[index] = (
                confidence,
                other_error + (error_if_correct if truth[index] == predicted[index] else error_if_incorrect),
            )
        return 0

    return read_tile


def make_bin_sum_stage(is_weighted: bool, is_binary: bool, compare_dtype: str) -> Code:
    cast = getattr(np, compare_dtype)

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, counters_address: int, hints: int
    ) -> int:
        plan, counters = to_record(plan_address, PLAN), to_pointer(counters_address + 8 * HEADER_SIZE, "float64")
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        weights, edges, bin_count = (
            to_pointer(tile + WEIGHTS * slot_stride, "float64"),
            to_pointer(plan.edges, compare_dtype),
            plan.bins,
        )
        confidences, losses, errors = _get_output_pointers(tile + CONFIDENCES * slot_stride, slot_stride)
        loss_sum = error_sum = 0.0
        for index in range(sample_count):
            # An excluded sample may have any values, and 0 * inf must not add NaN.
            weight = weights[index] if is_weighted else 1.0
            is_included = (truth[index] >= 0) & (weight > 0)
            weight, confidence = weight if is_included else 0.0, confidences[index] if is_included else 0.0
            loss_sum += weight * (losses[index] if is_included else 0.0)
            error_sum += weight * (errors[index] if is_included else 0.0)
            # The edges are rounded, so the product may be off by one bin.
            bin_index, rounded_confidence = int(confidence * bin_count), cast(confidence)
            bin_index += int(rounded_confidence >= edges[bin_index + 1]) - int(rounded_confidence < edges[bin_index])
            counters[3 * bin_index] += weight
            counters[3 * bin_index + 1] += weight * confidence
            counters[3 * bin_index + 2] += weight * (truth[index] == (1 if is_binary else predicted[index]))
        counters[plan.table_size - 2] += loss_sum
        counters[plan.table_size - 1] += error_sum
        return 0

    return count_tile
