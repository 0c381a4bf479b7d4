"""Stages that convert the values of one input into a tile of class indices or weights.

Each factory fixes what the compiler must know to vectorise, and returns a function of `(reader_address, source,
value_count, output, tile, slot_stride)`. That returns true if a value was invalid, so that other tiles skip the
validation stage.
"""

import numpy as np

from streammetrics.kernels.bins import (
    COARSE_OFFSET,
    FINE_OFFSET,
    FINE_SHIFT,
    LOGIT_PIVOT,
    MAX_REGION_OFFSET,
    PROBABILITY_PIVOT,
)
from streammetrics.kernels.cpu.records import PREDICTED, READER
from streammetrics.kernels.native.intrinsics import (
    INFINITY_BITS,
    Code,
    allocate_stack,
    find_max_key,
    get_sort_key_dtype,
    prefetch_line,
    to_number,
    to_pointer,
    to_record,
    to_sort_key,
)
from streammetrics.kernels.spec import DISTRIBUTION_SUM_TOLERANCE, IGNORED, OUT_OF_RANGE
from streammetrics.kernels.spec import INVALID_TARGET as INVALID

TILE_SIZE = 2048  # samples; all of a tile's stages stay in the nearest caches
PREFETCH_BYTES = 4096  # between the address that is read and the one that is prefetched


def make_gather_stage(storage_dtype: str) -> Code:
    def gather_values(reader_address: int, source: int, sample_count: int, output: int) -> int:
        reader, values, gathered = (
            to_record(reader_address, READER),
            to_pointer(source, storage_dtype),
            to_pointer(output, storage_dtype),
        )
        column_count, sample_stride, class_stride = reader.per_sample, reader.stride, reader.step
        if column_count < 16 or sample_stride < class_stride:
            for column in range(column_count):
                for index in range(sample_count):
                    gathered[index * column_count + column] = values[index * sample_stride + column * class_stride]
        else:
            for index in range(sample_count):
                for column in range(column_count):
                    gathered[index * column_count + column] = values[index * sample_stride + column * class_stride]
        return 0

    return gather_values


def make_positive_gather_stage(
    dtype: str, output_dtype: str, is_logits: bool, min_score: float, max_score: float
) -> Code:
    """Return the stage that gathers one score from each pair of columns, like `portable.get_scores`."""
    cast = getattr(np, output_dtype)

    def gather_values(reader_address: int, source: int, sample_count: int, output: int) -> int:
        reader, values, gathered = (
            to_record(reader_address, READER),
            to_pointer(source, dtype),
            to_pointer(output, output_dtype),
        )
        sample_stride, class_stride = reader.stride, reader.step
        for index in range(sample_count):
            negative_score, positive_score = (
                cast(to_number(values[index * sample_stride], dtype)),
                cast(to_number(values[index * sample_stride + class_stride], dtype)),
            )
            if is_logits:
                gathered[index] = positive_score - negative_score
            else:
                gathered[index] = positive_score if min_score <= negative_score <= max_score else negative_score
        return 0

    return gather_values


def make_label_stage(dtype: str, uses_lookup: bool, compute_dtype: str) -> Code:
    is_float, is_uint64, cast = dtype in INFINITY_BITS, dtype == "uint64", getattr(np, compute_dtype)
    has_fast_loop, unsigned = not (is_float or is_uint64 or uses_lookup), getattr(np, f"u{compute_dtype}")

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, values, class_indices = (
            to_record(reader_address, READER),
            to_pointer(source, dtype),
            to_pointer(output, "int32"),
        )
        first_value, min_index, class_count, ignore_value = (
            cast(reader.first),
            cast(reader.min_index),
            cast(reader.size),
            cast(reader.ignore),
        )
        ignored_code, lookup, min_code = (
            np.int32(reader.ignored_code),
            to_pointer(reader.constants, "int64"),
            np.int32(0),
        )
        if has_fast_loop and not first_value <= ignore_value < first_value + class_count:
            max_offset = unsigned(0)
            for index in range(value_count):  # most tiles have only valid labels, which is half the work to check
                offset = unsigned(cast(values[index]) - first_value)
                class_indices[index], max_offset = offset, max(max_offset, offset)
            if max_offset < unsigned(class_count):
                return 0
        for index in range(value_count):
            value = to_number(values[index], dtype)
            if is_float:
                label = cast(value if abs(value) < 2.0**62 else 0.0)
                is_integer = label == value
            else:
                label = cast(value)
                is_integer = label >= 0 if is_uint64 else True
            if uses_lookup:
                lookup_index, remaining_count = 0, class_count
                while remaining_count > 1:
                    half = remaining_count >> 1
                    lookup_index += half * (lookup[lookup_index + half] <= label)
                    remaining_count -= half
                class_index = lookup[class_count + lookup_index]
                is_known = lookup[lookup_index] == label
            else:
                class_index = cast(label - first_value)
                is_known = (class_index >= min_index) & (class_index < class_count)
            code = np.int32(class_index) if is_known & is_integer else np.int32(INVALID)
            code = ignored_code if is_integer & (label == ignore_value) else code
            class_indices[index], min_code = code, min(min_code, code)
        return bool(min_code <= INVALID)

    return read_tile


def make_weight_stage(dtype: str) -> Code:
    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        values, weights, has_invalid = to_pointer(source, dtype), to_pointer(output, "float64"), 0
        for index in range(value_count):
            weight = weights[index] = np.float64(to_number(values[index], dtype))
            has_invalid |= not (weight >= 0) & (weight < np.inf)
        return has_invalid

    return read_tile


def make_threshold_stage(dtype: str, compare_dtype: str, is_single_threshold: bool) -> Code:
    cast = getattr(np, compare_dtype)

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        values, decisions = to_pointer(source, dtype), to_pointer(output, "int32")
        limits = to_pointer(to_record(reader_address, READER).constants, compare_dtype)
        min_score, max_score, shared_threshold, min_code = limits[0], limits[1], limits[2], np.int32(0)
        for index in range(value_count):
            score = cast(to_number(values[index], dtype))
            is_positive = np.int32(score >= (shared_threshold if is_single_threshold else limits[2 + index]))
            code = is_positive if (score >= min_score) & (score <= max_score) else np.int32(INVALID)
            decisions[index], min_code = code, min(min_code, code)
        for index in range(value_count if min_code < 0 else 0):
            score = cast(to_number(values[index], dtype))
            decisions[index] = OUT_OF_RANGE if (score < min_score) | (score > max_score) else decisions[index]
        return bool(min_code < 0)

    return read_tile


def make_bin_stage(dtype: str, compare_dtype: str, probabilities: bool) -> Code:
    """Return the stage equivalent to `bins.compute_bin_indices`."""
    cast = getattr(np, compare_dtype)
    edges = (0.25, 0.5, 0.75) if probabilities else (-2.0, 0.0, 2.0)
    pivot = PROBABILITY_PIVOT if probabilities else LOGIT_PIVOT

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, values, bin_indices = (
            to_record(reader_address, READER),
            to_pointer(source, dtype),
            to_pointer(output, "int32"),
        )
        bins_per_region, shift, limits = reader.size, reader.first, to_pointer(reader.constants, compare_dtype)
        min_score, max_score, min_code = limits[0], limits[1], np.int32(0)
        for index in range(value_count):
            score = cast(to_number(values[index], dtype))
            region = (score >= edges[0]) + (score >= edges[1]) + (score >= edges[2])
            anchor = cast((region + 1) >> 1) * cast(0.5) if probabilities else cast(0)
            distance = abs(score - anchor)
            pivot_distance = abs(np.float32(distance).view(np.int32) - pivot) >> FINE_SHIFT
            region_offset = min(
                min(pivot_distance, FINE_OFFSET + (pivot_distance >> 1)),
                min(COARSE_OFFSET + (pivot_distance >> 6), MAX_REGION_OFFSET),
            )
            region_offset = bins_per_region - 2 if distance == 0 else min(region_offset >> shift, bins_per_region - 3)
            if probabilities:
                region_offset = bins_per_region - 1 if (score < 0) | (score > 1) else region_offset
            bin_index = region * bins_per_region + (
                region_offset if region & 1 else bins_per_region - 1 - region_offset
            )
            code = np.int32(bin_index if (score >= min_score) & (score <= max_score) else INVALID)
            bin_indices[index], min_code = code, min(min_code, code)
        return bool(min_code < 0)

    return read_tile


def make_row_argmax_stage(dtype: str, lane_count: int, fits_one_span: bool) -> Code:
    """Return the arg-max stage for contiguous class scores, which reduces each row with SIMD."""
    bits_dtype, max_valid_key = get_sort_key_dtype(dtype), INFINITY_BITS.get(dtype, 2**63 - 1)
    item_bytes = np.dtype(bits_dtype).itemsize
    span_length = 2 * lane_count

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, predicted, has_invalid = to_record(reader_address, READER), to_pointer(output, "int32"), False
        class_count, row_bytes, truth, has_truth = (
            reader.size,
            reader.stride * item_bytes,
            to_pointer(tile, "int32"),
            reader.slot == PREDICTED,
        )
        for index in range(sample_count):
            row_address = source + index * row_bytes
            if fits_one_span:
                max_key, max_index = find_max_key(
                    to_pointer(row_address, bits_dtype), class_count - lane_count, lane_count, dtype
                )
            elif has_truth and truth[index] == IGNORED:  # Padding is often most of a language model's rows.
                max_key, max_index = 0, 0
            else:
                max_key, start = -(2**63), 0
                for span_start in range(0, class_count, span_length):
                    span_start = min(span_start, class_count - span_length)  # the last span overlaps the one before
                    for line_offset in range(0, span_length * item_bytes, 64):
                        prefetch_line(row_address + span_start * item_bytes + line_offset + PREFETCH_BYTES)
                    span_max_key = find_max_key(
                        to_pointer(row_address + span_start * item_bytes, bits_dtype), lane_count, lane_count, dtype
                    )[0]
                    start = span_start if span_max_key > max_key else start
                    max_key = max(max_key, span_max_key)
                max_index = (
                    start
                    + find_max_key(
                        to_pointer(row_address + start * item_bytes, bits_dtype), lane_count, lane_count, dtype
                    )[1]
                )
            predicted[index] = INVALID if max_key > max_valid_key else max_index
            has_invalid |= max_key > max_valid_key
        return has_invalid

    return read_tile


def make_planar_argmax_stage(dtype: str, is_contiguous: bool) -> Code:
    """Return the arg-max stage for any other layout, such as (N, C, H, W), which loops over class planes."""
    bits_dtype, max_valid_key = get_sort_key_dtype(dtype), INFINITY_BITS.get(dtype, 2**63 - 1)
    item_bytes, min_key = np.dtype(bits_dtype).itemsize, np.iinfo(bits_dtype).min
    max_keys_bytes = TILE_SIZE * item_bytes

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, predicted, max_keys = (
            to_record(reader_address, READER),
            to_pointer(output, "int32"),
            to_pointer(allocate_stack(max_keys_bytes), bits_dtype),
        )
        sample_stride, last_class, class_stride = (
            1 if is_contiguous else reader.stride,
            reader.size - 1,
            reader.step * item_bytes,
        )
        for index in range(sample_count):
            max_keys[index], predicted[index] = min_key, 0
        for class_index in range(0, reader.size, 4):  # four planes at once keep more of the memory bus busy
            plane0, plane1 = (
                to_pointer(source + class_index * class_stride, bits_dtype),
                to_pointer(source + min(class_index + 1, last_class) * class_stride, bits_dtype),
            )
            plane2, plane3 = (
                to_pointer(source + min(class_index + 2, last_class) * class_stride, bits_dtype),
                to_pointer(source + min(class_index + 3, last_class) * class_stride, bits_dtype),
            )
            class0, class1, class2, class3 = (
                np.int32(class_index),
                np.int32(class_index + 1),
                np.int32(class_index + 2),
                np.int32(class_index + 3),
            )
            for start in range(0, sample_count, 64):
                for plane in range(class_index + 4, class_index + 8):  # wraps to the next tile's first planes
                    prefetch_address = (
                        source
                        + start * item_bytes
                        + (
                            plane * class_stride
                            if class_index + 4 <= last_class
                            else (plane - class_index - 4) * class_stride + sample_count * item_bytes
                        )
                    )
                    for line_offset in range(0, 64 * item_bytes * is_contiguous, 64):
                        prefetch_line(prefetch_address + line_offset)
                for index in range(start, min(start + 64, sample_count)):
                    key0, key1 = (
                        to_sort_key(plane0[index * sample_stride], dtype),
                        to_sort_key(plane1[index * sample_stride], dtype),
                    )
                    key2, key3 = (
                        to_sort_key(plane2[index * sample_stride], dtype),
                        to_sort_key(plane3[index * sample_stride], dtype),
                    )
                    max_key, previous_max = max(max(key0, key1), max(key2, key3)), max_keys[index]
                    max_class = (
                        class0
                        if key0 == max_key
                        else class1
                        if key1 == max_key
                        else class2
                        if key2 == max_key
                        else class3
                    )
                    # A maximum replaces the select, because class indices only increase.
                    predicted[index] = max(predicted[index], max_class if max_key > previous_max else np.int32(0))
                    max_keys[index] = max(max_key, previous_max)
        min_code = np.int32(0)
        for index in range(sample_count):
            code = np.int32(INVALID) if max_keys[index] > max_valid_key else predicted[index]
            predicted[index], min_code = code, min(min_code, code)
        return bool(min_code < 0)

    return read_tile


def make_rank_stage(dtype: str, is_contiguous: bool) -> Code:
    """Return the stage that counts the classes ranked above the true one. The lowest class index wins a tie."""
    bits_dtype = get_sort_key_dtype(dtype)
    item_bytes = np.dtype(bits_dtype).itemsize

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, ranks = to_record(reader_address, READER), to_pointer(output, "int32")
        truth, predicted = to_pointer(tile, "int32"), to_pointer(tile + PREDICTED * slot_stride, "int32")
        class_stride = 1 if is_contiguous else reader.step
        for index in range(sample_count):
            row, true_class, rank = (
                to_pointer(source + index * reader.stride * item_bytes, bits_dtype),
                truth[index],
                np.int32(0),
            )
            if true_class > IGNORED and true_class != predicted[index]:
                true_key = to_sort_key(row[true_class * class_stride], dtype)
                for class_index in range(reader.size):
                    score_key = to_sort_key(row[class_index * class_stride], dtype)
                    rank = np.int32(
                        rank
                        + ((score_key > true_key) | ((score_key == true_key) & (np.int32(class_index) < true_class)))
                    )
            ranks[index] = rank
        return 0

    return read_tile


def make_distribution_check_stage(dtype: str) -> Code:
    """Return the stage that flags ignored and invalid target rows, like `portable.decode_distributions`."""
    cast: Code = np.float64 if dtype == "float64" else np.float32

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, values, truth, has_invalid = (
            to_record(reader_address, READER),
            to_pointer(source, dtype),
            to_pointer(tile, "int32"),
            False,
        )
        class_count, ignore_value = reader.size, cast(reader.ignore)
        for row in range(value_count // class_count):
            row_sum, has_negative, start = cast(0), np.int32(0), np.uint64(row * class_count)
            for class_index in range(np.uint64(class_count)):
                value = cast(to_number(values[start + class_index], dtype))
                row_sum, has_negative = row_sum + value, np.int32(has_negative | np.int32(value < 0))
            if not has_negative and abs(row_sum - 1) <= DISTRIBUTION_SUM_TOLERANCE:
                truth[row] = IGNORED if truth[row] == reader.first else truth[row]
                continue
            code = reader.ignored_code
            for class_index in range(np.uint64(class_count)):
                code = code if cast(to_number(values[start + class_index], dtype)) == ignore_value else INVALID
            truth[row] = code
            has_invalid |= code == INVALID
        return has_invalid

    return read_tile


def make_bounds_check_stage(dtype: str, min_score: float, max_score: float, sum_tolerance: float) -> Code:
    """Return the stage that flags rows with a score outside the valid range, or with |sum - 1| > `sum_tolerance`."""
    cast, checks_sums = getattr(np, "float64" if dtype == "float64" else "float32"), sum_tolerance < np.inf

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        values, predicted = to_pointer(source, dtype), to_pointer(tile + PREDICTED * slot_stride, "int32")
        class_count, is_out_of_range = to_record(reader_address, READER).size, np.int32(0)
        for index in range(value_count):
            score = cast(to_number(values[index], dtype))
            is_out_of_range = np.int32(
                is_out_of_range | np.int32((score < cast(min_score)) | (score > cast(max_score)))
            )
        for index in range(value_count if is_out_of_range else 0):
            score = cast(to_number(values[index], dtype))
            if (score < cast(min_score) or score > cast(max_score)) and predicted[index // class_count] >= 0:
                predicted[index // class_count] = OUT_OF_RANGE
        for row in range(value_count // class_count if checks_sums else 0):
            row_sum, start = cast(0), np.uint64(row * class_count)
            for class_index in range(np.uint64(class_count)):
                row_sum += cast(to_number(values[start + class_index], dtype))
            if abs(row_sum - 1) > cast(sum_tolerance):
                predicted[row], is_out_of_range = OUT_OF_RANGE, np.int32(1)
        return int(is_out_of_range)

    return read_tile


def make_planar_check_stage(
    dtype: str, is_target: bool, min_score: float, max_score: float, sum_tolerance: float
) -> Code:
    """Return the distribution check or the bounds check for a layout such as (N, C, H, W), with no gather stage."""
    compute_dtype = "float64" if dtype == "float64" else "float32"
    cast, item_bytes, tile_bytes = (
        getattr(np, compute_dtype),
        np.dtype(get_sort_key_dtype(dtype)).itemsize,
        8 * TILE_SIZE,
    )

    def read_tile(reader_address: int, source: int, sample_count: int, output: int, tile: int, slot_stride: int) -> int:
        reader, class_indices, min_code = to_record(reader_address, READER), to_pointer(output, "int32"), np.int32(0)
        row_sums, min_values = (
            to_pointer(allocate_stack(tile_bytes), compute_dtype),
            to_pointer(allocate_stack(tile_bytes), compute_dtype),
        )
        max_values, ignore_value, ignored_code = (
            to_pointer(allocate_stack(tile_bytes), compute_dtype),
            cast(reader.ignore),
            np.int32(reader.ignored_code),
        )
        for index in range(sample_count):
            row_sums[index], min_values[index], max_values[index] = 0, np.inf, -np.inf
        for class_index in range(reader.size):
            plane = to_pointer(source + class_index * reader.step * item_bytes, dtype)
            for index in range(sample_count):
                value = cast(to_number(plane[index], dtype))
                row_sums[index], min_values[index], max_values[index] = (
                    row_sums[index] + value,
                    min(min_values[index], value),
                    max(max_values[index], value),
                )
        ignored_class = np.int32(reader.first)
        for index in range(sample_count):
            code = class_indices[index]
            is_out_of_range = (
                (min_values[index] < cast(min_score))
                | (max_values[index] > cast(max_score))
                | (abs(row_sums[index] - cast(1)) > cast(sum_tolerance))
            )
            if is_target:  # The arg-max stage has flagged any row with a NaN.
                is_padding = (min_values[index] == ignore_value) & (max_values[index] == ignore_value) & (code >= 0)
                code = np.int32(IGNORED) if code == ignored_class else code
                code = (ignored_code if is_padding else np.int32(INVALID)) if is_out_of_range else code
            else:
                code = np.int32(OUT_OF_RANGE) if is_out_of_range & (code >= 0) else code
            class_indices[index], min_code = code, min(min_code, code)
        return bool(min_code <= INVALID)

    return read_tile


def make_score_store_stage(dtype: str, stored_dtype: str) -> Code:
    cast = getattr(np, stored_dtype)

    def read_tile(reader_address: int, source: int, value_count: int, output: int, tile: int, slot_stride: int) -> int:
        values, stored_scores = to_pointer(source, dtype), to_pointer(output, stored_dtype)
        for index in range(value_count):
            stored_scores[index] = cast(to_number(values[index], dtype))
        return 0

    return read_tile
