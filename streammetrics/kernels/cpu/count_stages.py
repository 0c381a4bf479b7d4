"""Stages that validate a tile of class indices, and count it into a table.

A tile is several arrays, `slot_stride` bytes apart. Each count stage takes `(plan_address, tile, slot_stride,
sample_count, counters_address, hints_address)`. For a multilabel spec, `sample_count` is the row count.
"""

from typing import Any

import numpy as np

from streammetrics.kernels.cpu.records import GROUPS, HINTS, PLAN, PREDICTED, RANKS, WEIGHTS
from streammetrics.kernels.cursors import CURSOR
from streammetrics.kernels.native.intrinsics import Code, prefetch_line, to_pointer, to_record
from streammetrics.kernels.native.matching import advance_cursor
from streammetrics.kernels.spec import (
    HEADER_SIZE,
    INVALID_GROUP,
    INVALID_PREDS,
    INVALID_TARGET,
    INVALID_WEIGHT,
    NO_ANSWER,
)


def make_validation_stage(is_weighted: bool, is_grouped: bool, counts_unanswered: bool) -> Code:
    """Return the stage that replaces each invalid sample's truth by its code, and counts the codes."""

    def validate_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, invalid_counts_address: int
    ) -> int:
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        weights, groups = (
            to_pointer(tile + WEIGHTS * slot_stride, "float64"),
            to_pointer(tile + GROUPS * slot_stride, "int32"),
        )
        plan, min_code = to_record(plan_address, PLAN), np.int32(0)
        column_count, class_count = plan.columns, np.int32(plan.classes)
        for index in range(sample_count * column_count):
            if counts_unanswered:
                predicted[index] = class_count if predicted[index] == NO_ANSWER else predicted[index]
            code = INVALID_PREDS if (truth[index] >= 0) & (predicted[index] < 0) else truth[index]
            if is_weighted:
                code = INVALID_WEIGHT if (code >= 0) & ~((weights[index] >= 0) & (weights[index] < np.inf)) else code
            if is_grouped:
                code = INVALID_GROUP if (code >= 0) & (groups[index // column_count] < 0) else code
            truth[index], min_code = code, min(min_code, np.int32(code))
        for index in range(sample_count * column_count if min_code <= INVALID_TARGET else 0):
            if truth[index] <= INVALID_TARGET:
                to_pointer(invalid_counts_address, "int64")[INVALID_TARGET - truth[index]] += 1
        return 0

    return validate_tile


def make_general_count_stage(is_weighted: bool, is_grouped: bool, has_matrix: bool, has_top_k: bool) -> Code:
    dtype = "float64" if is_weighted else "int64"

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, counters_address: int, hints_address: int
    ) -> int:
        plan, counters = to_record(plan_address, PLAN), to_pointer(counters_address + 8 * HEADER_SIZE, dtype)
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        weights, groups = (
            to_pointer(tile + WEIGHTS * slot_stride, "float64"),
            to_pointer(tile + GROUPS * slot_stride, "int32"),
        )
        ranks, top_k = to_pointer(tile + RANKS * slot_stride, "int32"), to_pointer(plan.top_k, "int64")
        width, body_size, table_size, top_k_count = plan.width, plan.body_size, plan.table_size, plan.top_k_count
        for index in range(sample_count):
            # An excluded sample adds zero to counter 0, since a branch would be mispredicted.
            is_included = truth[index] >= 0
            true_class, predicted_class = truth[index] * is_included, predicted[index] * is_included
            increment = (weights[index] if is_included else 0.0) if is_weighted else np.int64(is_included)
            body_offset = groups[index] * is_included * body_size if is_grouped else 0
            if has_matrix:
                counters[body_offset + true_class * width + predicted_class] += increment
            else:
                counters[body_offset + true_class + width * (true_class != predicted_class)] += increment
                counters[body_offset + 2 * width + predicted_class] += increment * (true_class != predicted_class)
            if has_top_k:
                for k_index in range(top_k_count):
                    top_k_increment = increment * (
                        (true_class != predicted_class)
                        & (ranks[index] < top_k[k_index])
                        & (predicted_class < plan.classes)
                    )
                    counters[body_offset + table_size + 2 * k_index * width + true_class] += top_k_increment
                    counters[body_offset + table_size + (2 * k_index + 1) * width + predicted_class] += top_k_increment
        return 0

    return count_tile


def make_matrix_count_stage(is_grouped: bool) -> Code:
    """Return the common case of `make_general_count_stage`, with the counter indices computed in SIMD."""

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, counters_address: int, hints_address: int
    ) -> int:
        plan, counters = to_record(plan_address, PLAN), to_pointer(counters_address, "int64")
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        groups = to_pointer(tile + GROUPS * slot_stride, "int32")
        width, body_size, counter_count = np.int32(plan.width), np.int32(plan.body_size), np.int32(plan.size)
        hints = to_record(hints_address, HINTS)
        copy_mask = hints.copies - 1
        # Excluded samples increment header counters, which are restored afterwards.
        saved_header = counters[0], counters[1], counters[2], counters[3]
        for index in range(sample_count):
            # Consecutive samples use different copies, so a dominant class does not serialize on one counter.
            counter_index = np.int32(
                HEADER_SIZE
                + np.int32(truth[index] * width)
                + predicted[index]
                + np.int32(np.int32(index & copy_mask) * counter_count)
            )
            if is_grouped:
                counter_index = np.int32(counter_index + np.int32(groups[index] * body_size))
            truth[index] = counter_index if truth[index] >= 0 else np.int32(index & 3)
        preds, target = hints.next_preds, hints.next_target
        for start in range(
            0, sample_count - sample_count % 8, 8
        ):  # the memory bus is idle, so prefetch the next labels
            prefetch_line(preds + 8 * start)
            prefetch_line(target + 8 * start)
            for index in range(4):
                index_pair = to_pointer(tile, "int64")[start // 2 + index]  # one load for two samples
                counters[index_pair & 0xFFFF_FFFF] += 1
                counters[index_pair >> 32] += 1
        for index in range(sample_count - sample_count % 8, sample_count):
            counters[truth[index]] += 1
        counters[0], counters[1], counters[2], counters[3] = saved_header
        return 0

    return count_tile


def make_binary_count_stage() -> Code:
    """Return the stage for a 2x2 matrix, which needs only sums and no scatter."""

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, counters_address: int, hints_address: int
    ) -> int:
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        included_count = positive_count = predicted_count = tp_count = np.int32(0)
        for index in range(sample_count):  # at most one tile, so int32 is enough
            predicted_class = predicted[index] if truth[index] >= 0 else np.int32(0)
            included_count, positive_count = (
                np.int32(included_count + (truth[index] >= 0)),
                np.int32(positive_count + (truth[index] > 0)),
            )
            predicted_count, tp_count = (
                np.int32(predicted_count + predicted_class),
                np.int32(tp_count + (predicted_class & truth[index])),
            )
        counters = to_pointer(counters_address + 8 * HEADER_SIZE, "int64")
        counters[0] += included_count - positive_count - predicted_count + tp_count
        counters[1] += predicted_count - tp_count
        counters[2] += positive_count - tp_count
        counters[3] += tp_count
        return 0

    return count_tile


def make_multilabel_count_stage(is_weighted: bool, is_grouped: bool) -> Code:
    dtype = "float64" if is_weighted else "int64"
    zero: Any = 0.0 if is_weighted else 0

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, row_count: int, counters_address: int, hints_address: int
    ) -> int:
        plan, counters = to_record(plan_address, PLAN), to_pointer(counters_address + 8 * HEADER_SIZE, dtype)
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        weights, groups = (
            to_pointer(tile + WEIGHTS * slot_stride, "float64"),
            to_pointer(tile + GROUPS * slot_stride, "int32"),
        )
        column_count, width, column_step = plan.columns, plan.width, plan.column_step
        for row in range(row_count):
            body_offset = max(groups[row], 0) * plan.body_size if is_grouped else 0
            max_weight, has_error = zero, False
            for column in range(column_count):
                index = row * column_count + column
                is_included = truth[index] >= 0
                increment = (weights[index] if is_included else 0.0) if is_weighted else np.int64(is_included)
                counters[
                    body_offset + column * column_step + (truth[index] * width + predicted[index]) * is_included
                ] += increment
                max_weight = max(max_weight, increment)
                has_error |= (increment > 0) & (truth[index] != predicted[index])
            counters[body_offset + plan.table_size + (not has_error)] += max_weight
        return 0

    return count_tile


def make_packed_count_stage() -> Code:
    """Return the common case of `make_multilabel_count_stage`: a column's four counters are the bytes of one word."""

    def count_tile(
        plan_address: int, tile: int, slot_stride: int, row_count: int, counters_address: int, hints_address: int
    ) -> int:
        plan, counters = to_record(plan_address, PLAN), to_pointer(counters_address + 8 * HEADER_SIZE, "int64")
        column_count, words = plan.columns, to_pointer(tile + RANKS * slot_stride, "uint32")
        included_row_count = error_row_count = 0
        for start in range(0, row_count, 255):  # before a byte overflows
            for column in range(column_count):
                words[column] = 0
            for row in range(start, min(start + 255, row_count)):
                truth = to_pointer(tile + 4 * row * column_count, "int32")
                predicted = to_pointer(tile + PREDICTED * slot_stride + 4 * row * column_count, "int32")
                outcome_bits = np.uint32(0)
                for column in range(column_count):
                    word = np.uint32(0x100 if predicted[column] else 1)
                    word = np.uint32(word << 16) if truth[column] else word
                    word = word if truth[column] >= 0 else np.uint32(0)
                    words[column] += word
                    outcome_bits = np.uint32(outcome_bits | word)
                included_row_count += outcome_bits != 0
                error_row_count += outcome_bits & 0x00FF_FF00 != 0
            packed_counts = to_pointer(tile + RANKS * slot_stride, "uint8")
            for counter_index in range(4 * column_count):
                counters[counter_index] += packed_counts[counter_index]
        counters[plan.table_size] += error_row_count
        counters[plan.table_size + 1] += included_row_count - error_row_count
        return 0

    return count_tile


def make_truth_store_stage(dtype: str, is_weighted: bool, is_grouped: bool) -> Code:
    """Return the stage that writes the truth and weights to a row chunk and commits the rows, instead of counting."""

    def store_tile(
        plan_address: int, tile: int, slot_stride: int, sample_count: int, cursor_address: int, hints_address: int
    ) -> int:
        cursor, column_count = to_record(cursor_address, CURSOR), to_record(plan_address, PLAN).columns
        truth, weights = to_pointer(tile, "int32"), to_pointer(tile + WEIGHTS * slot_stride, "float64")
        stored_truth, stored_weights, start = (
            to_pointer(cursor.truth, dtype),
            to_pointer(cursor.weights, "float64"),
            cursor.used_row_count,
        )
        start *= column_count
        for index in range(sample_count * column_count):
            stored_truth[start + index] = truth[index]
            if is_weighted:
                stored_weights[start + index] = weights[index] if truth[index] >= 0 else 0.0
        groups, stored_groups = (
            to_pointer(tile + GROUPS * slot_stride, "int32"),
            to_pointer(cursor.group_indices + 4 * cursor.used_row_count, "int32"),
        )
        for index in range(sample_count if is_grouped and cursor.group_indices else 0):
            stored_groups[index] = groups[index]
        advance_cursor(cursor_address, sample_count)
        return 0

    return store_tile
