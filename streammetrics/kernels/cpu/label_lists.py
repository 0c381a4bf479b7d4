"""Thresholds and ranks multilabel scores against label lists, in one pass over the scores.

A label's rank is the number of scores that beat it, so only the true labels of a row are sorted. Once `max_k` scores
beat a true label it is dropped, and most blocks then hold no score that beats a remaining one.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.cpu import find_thread_functions
from streammetrics.kernels.cpu.driver import MIN_BYTES_PER_WORKER
from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.label_lists import LabelLists, RankedRows
from streammetrics.kernels.native.intrinsics import (
    CACHE_LINE_BYTES,
    Code,
    compile_stage,
    count_trailing_zeros,
    find_keys_at_least,
    get_sort_key_dtype,
    prefetch_line,
    register_jitable,
    to_number,
    to_pointer,
    to_record,
    to_sort_key,
)
from streammetrics.kernels.native.records import make_record_dtype, make_records
from streammetrics.kernels.spec import FLOAT64_FLAG, HEADER_SIZE, IGNORED, WEIGHTED_FLAG, Array, CountSpec
from streammetrics.kernels.transaction import Transaction

BLOCK_SIZE, LANES = 512, 32
# A block's three counts share one int32, so that it needs one horizontal sum.
COUNT_BITS = 10
COUNT_MASK = 2**COUNT_BITS - 1
PREFETCH_DISTANCE_BYTES = 4096
MIN_ROWS_PER_WORKER = 8  # Each worker has its own counters for every label.
# The columns of the row table. The hit count for each k follows them.
LABEL_COUNT, TRUE_POSITIVE_COUNT, PREDICTED_COUNT, FIRST_HIT_COUNT = range(4)

# The last four fields are outputs. `is_declined` is set if the batch has an invalid score, label or weight.
# An entry's outcome is 0 for padding or a duplicate, 1 for a false negative and 2 for a true positive.
JOB = make_record_dtype(
    *("scores", "row_bytes", "row_count", "label_count", "limits", "weights", "values", "offsets", "padding"),
    *("top_k", "top_k_count", "worker_count", "scratch", "scratch_bytes", "max_entry_count"),
    *("negative_counts", "outcomes", "row_table", "is_declined"),
)


class CountedRows(NamedTuple):
    ranked_rows: RankedRows
    true_positive_counts: Array  # of each row
    predicted_counts: Array


@register_jitable
def _is_ranked_higher(score: Any, label: Any, other_score: Any, other_label: Any) -> Any:
    return (score > other_score) | ((score == other_score) & (label < other_label))


@register_jitable
def _sift_down(scores: Any, labels: Any, parent: int, count: int) -> None:
    """Restore the heap of `count` entries whose root is the lowest ranked."""
    score, label = scores[parent], labels[parent]
    while 2 * parent + 1 < count:
        child = 2 * parent + 1
        if child + 1 < count:
            child += _is_ranked_higher(scores[child], labels[child], scores[child + 1], labels[child + 1])
        if not _is_ranked_higher(score, label, scores[child], labels[child]):
            break
        scores[parent], labels[parent], parent = scores[child], labels[child], child
    scores[parent], labels[parent] = score, label


@register_jitable
def _sort_highest(scores: Any, labels: Any, count: int, kept_count: int) -> None:
    """Move the `kept_count` highest ranked of `count` entries to the front, in rank order."""
    for parent in range(kept_count // 2 - 1, -1, -1):
        _sift_down(scores, labels, parent, kept_count)
    for index in range(kept_count, count if kept_count else 0):
        if _is_ranked_higher(scores[index], labels[index], scores[0], labels[0]):
            scores[0], labels[0] = scores[index], labels[index]
            _sift_down(scores, labels, 0, kept_count)
    for last in range(kept_count - 1, 0, -1):
        scores[0], labels[0], scores[last], labels[last] = scores[last], labels[last], scores[0], labels[0]
        _sift_down(scores, labels, 0, last)


@register_jitable
def _find_first_beaten(score: Any, label: int, scores: Any, labels: Any, count: int) -> int:
    """Return the index of the first of `count` sorted entries that (`score`, `label`) beats. It beats the last."""
    first = 0
    while count > 1:  # Branches on the comparison would be mispredicted.
        half = count >> 1
        first += half * (not _is_ranked_higher(score, label, scores[first + half - 1], labels[first + half - 1]))
        count -= half
    return first


def make_worker(dtype: str, is_weighted: bool, has_label_thresholds: bool) -> Code:
    """Return the function that counts the rows of workers `first_worker` to `end_worker`."""
    score_dtype = "float64" if dtype == "float64" else "float32"
    key_dtype = get_sort_key_dtype(dtype)
    item_bytes = np.dtype(key_dtype).itemsize
    count_dtype, count_bytes = ("float64", 8) if is_weighted else ("int32", 4)

    @register_jitable
    def count_block(
        scores: Any,
        limits: Any,
        false_positives: Any,
        true_negatives: Any,
        start: int,
        end: int,
        cutoff: Any,
        weight: float,
    ) -> Any:
        """Count labels `start` to `end` as negatives. Pack how many are positive, reach `cutoff`, and are invalid."""
        low, high, shared_threshold, packed_counts = limits[0], limits[1], limits[2], np.int32(0)
        for label in range(start, end):
            score = to_number(scores[label], dtype)
            is_positive = score >= (limits[2 + label] if has_label_thresholds else shared_threshold)
            if is_weighted:
                false_positives[label] += weight * is_positive
                true_negatives[label] += weight - weight * is_positive
            else:
                false_positives[label] += is_positive
            flags = np.int32(1 + (1 << COUNT_BITS)) if score >= cutoff else np.int32(1)
            flags = (
                np.int32(flags - (not is_positive))
                if (score >= low) & (score <= high)
                else np.int32(1 << 2 * COUNT_BITS)
            )
            packed_counts = np.int32(packed_counts + flags)
        return packed_counts

    def count_rows(first_worker: int, end_worker: int, job_address: int) -> int:
        job = to_record(job_address, JOB)
        label_count, entry_capacity, top_k_count = job.label_count, job.max_entry_count, job.top_k_count
        limits, top_k = to_pointer(job.limits, score_dtype), to_pointer(job.top_k, "int64")
        values, offsets = to_pointer(job.values, "int64"), to_pointer(job.offsets, "int64")
        outcomes, max_k = to_pointer(job.outcomes, "int8"), top_k[top_k_count - 1] if top_k_count else 0

        counts_address = job.negative_counts + first_worker * (1 + is_weighted) * label_count * count_bytes
        false_positives = to_pointer(counts_address, count_dtype)
        true_negatives = to_pointer(counts_address + label_count * count_bytes, count_dtype)  # only if weighted
        # The scratch holds five 8-byte words for each entry of a row, and then one byte for each label.
        scratch = job.scratch + first_worker * job.scratch_bytes
        true_scores, true_labels = to_pointer(scratch, score_dtype), to_pointer(scratch + 8 * entry_capacity, "int64")
        # `beaten_counts[i]` is the number of scores that beat true label i, but not true label i - 1.
        beaten_counts = to_pointer(scratch + 16 * entry_capacity, "int64")
        saved_counts = to_pointer(scratch + 24 * entry_capacity, count_dtype)
        is_listed = to_pointer(scratch + 40 * entry_capacity, "uint8")

        first_row = first_worker * job.row_count // job.worker_count
        for row in range(first_row, end_worker * job.row_count // job.worker_count):
            row_address = job.scores + row * job.row_bytes
            scores, score_bits = to_pointer(row_address, dtype), to_pointer(row_address, key_dtype)
            row_counts = to_pointer(job.row_table + 8 * row * (FIRST_HIT_COUNT + top_k_count), "int64")
            weight = to_pointer(job.weights, "float64")[row] if is_weighted else 1.0
            if not 0 <= weight < np.inf:
                job.is_declined = 1
                return 0

            first_entry, true_count = offsets[row], 0
            for entry in range(first_entry, offsets[row + 1]):
                label = values[entry]
                if label == job.padding:
                    continue
                if not 0 <= label < label_count:
                    job.is_declined = 1
                    return 0
                if not is_listed[label]:
                    score = to_number(scores[label], dtype)
                    is_positive = score >= limits[2 + label * has_label_thresholds]
                    is_listed[label], outcomes[entry] = 1, 1 + is_positive
                    true_scores[true_count], true_labels[true_count], beaten_counts[true_count] = score, label, 0
                    # The pass below counts every label as negative, and a float subtraction would not undo it exactly.
                    saved_counts[2 * (entry - first_entry)] = false_positives[label]
                    if is_weighted:
                        saved_counts[2 * (entry - first_entry) + 1] = true_negatives[label]
                    row_counts[TRUE_POSITIVE_COUNT] += is_positive
                    true_count += 1
            active_count, last_rank, predicted_count = min(true_count, max_k), 0, 0
            _sort_highest(true_scores, true_labels, true_count, active_count)

            for block_start in range(0, label_count, BLOCK_SIZE):
                start, end = block_start, min(block_start + BLOCK_SIZE, label_count)
                for offset in range(0, BLOCK_SIZE * item_bytes, CACHE_LINE_BYTES):
                    prefetch_line(row_address + start * item_bytes + PREFETCH_DISTANCE_BYTES + offset)
                cutoff = true_scores[max(active_count - 1, 0)]
                packed_counts = count_block(scores, limits, false_positives, true_negatives, start, end, cutoff, weight)
                if packed_counts >> 2 * COUNT_BITS:
                    job.is_declined = 1
                    return 0
                predicted_count += packed_counts & COUNT_MASK

                while packed_counts >> COUNT_BITS and active_count and start < end:
                    cutoff_label, candidate_mask = true_labels[active_count - 1], (1 << min(end - start, LANES)) - 1
                    if end - start >= LANES:
                        # Later labels lose ties, so their keys must exceed that of the cutoff.
                        min_key = to_sort_key(score_bits[cutoff_label], dtype) + (start > cutoff_label)
                        candidate_mask = find_keys_at_least(
                            to_pointer(row_address + start * item_bytes, key_dtype), min_key, LANES, dtype
                        )
                    while candidate_mask and active_count:
                        label = start + count_trailing_zeros(candidate_mask)
                        score, last = to_number(scores[label], dtype), active_count - 1
                        candidate_mask &= candidate_mask - 1
                        if _is_ranked_higher(score, label, true_scores[last], true_labels[last]):
                            beaten_counts[_find_first_beaten(score, label, true_scores, true_labels, active_count)] += 1
                            last_rank += 1
                            while last_rank >= max_k:
                                active_count -= 1
                                last_rank -= beaten_counts[active_count]
                    start += LANES

            hit_count = rank = 0
            for k_index in range(top_k_count):
                while hit_count < active_count and rank + beaten_counts[hit_count] < top_k[k_index]:
                    rank += beaten_counts[hit_count]
                    hit_count += 1
                row_counts[FIRST_HIT_COUNT + k_index] = hit_count
            row_counts[LABEL_COUNT], row_counts[PREDICTED_COUNT] = true_count, predicted_count
            for entry in range(first_entry, offsets[row + 1]):
                if outcomes[entry]:
                    label = values[entry]
                    is_listed[label], false_positives[label] = 0, saved_counts[2 * (entry - first_entry)]
                    if is_weighted:
                        true_negatives[label] = saved_counts[2 * (entry - first_entry) + 1]
        return 0

    return count_rows


def make_commit_entry(is_weighted: bool) -> Code:
    """Return the function that adds the workers' outputs to the header, the tables and the exact-match counters."""
    counter_dtype, count_dtype = ("float64", "float64") if is_weighted else ("int64", "int32")

    def add_counts(job_address: int, counters_address: int, width: int, is_float64: int) -> int:
        job, header = to_record(job_address, JOB), to_pointer(counters_address, counter_dtype)
        header[WEIGHTED_FLAG] += is_weighted
        header[FLOAT64_FLAG] += is_float64
        body, label_count = to_pointer(counters_address + 8 * HEADER_SIZE, counter_dtype), job.label_count
        negative_counts = to_pointer(job.negative_counts, count_dtype)
        for worker in range(job.worker_count):
            start, row_count = worker * (1 + is_weighted) * label_count, job.row_count * (worker == 0)
            for label in range(label_count):
                false_positives = negative_counts[start + label]
                body[2 * width * label + 1] += false_positives
                if is_weighted:
                    body[2 * width * label] += negative_counts[start + label_count + label]
                else:  # The loop below subtracts the rows in which the label is true.
                    body[2 * width * label] += row_count - false_positives

        values, offsets = to_pointer(job.values, "int64"), to_pointer(job.offsets, "int64")
        weights, outcomes = to_pointer(job.weights, counter_dtype), to_pointer(job.outcomes, "int8")
        for row in range(job.row_count):
            for entry in range(offsets[row], offsets[row + 1]):
                if outcomes[entry]:
                    body[2 * width * values[entry] + width + outcomes[entry] - 1] += weights[row]
                    body[2 * width * values[entry]] -= not is_weighted
            counts = to_pointer(job.row_table + 8 * row * (FIRST_HIT_COUNT + job.top_k_count), "int64")
            is_exact_match = counts[LABEL_COUNT] == counts[TRUE_POSITIVE_COUNT] == counts[PREDICTED_COUNT]
            body[2 * width * label_count + is_exact_match] += weights[row]
        return 0

    return add_counts


@cache
def _get_callable(address: int, argument_count: int) -> Any:
    """Return the C function of integers at `address`. A call releases the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * argument_count)(address)


def try_count_batch(
    spec: CountSpec,
    top_k: tuple[int, ...],
    scores: Tensor,
    lists: LabelLists,
    weights: Array | None,
    counter_buffer: CounterBuffer,
    transaction: Transaction,
) -> CountedRows | None:
    """Count the first rows of float `scores`, one for each row of `lists`, except into the extra counters.

    Return None, and add nothing to `transaction`, if any input is invalid.
    """
    assert spec.threshold_spec
    row_count, label_count, labels = len(lists.offsets) - 1, spec.columns, lists.labels
    scores, is_weighted = scores if scores.stride(1) == 1 else scores.detach().contiguous(), weights is not None
    if not scores.data_ptr():
        return None
    if lists.values.dtype != torch.int64 or labels.values or labels.first or labels.ignore is None:
        values, padding = lists.to_label_indices().numpy(), IGNORED
    else:
        values, padding = lists.values.contiguous().numpy(), labels.ignore

    parallel_for, row_bytes = find_thread_functions()["parallel_for"], label_count * scores.itemsize
    max_worker_count = min(row_count // MIN_ROWS_PER_WORKER, row_count * row_bytes // MIN_BYTES_PER_WORKER)
    worker_count = min(torch.get_num_threads(), max_worker_count) if parallel_for and max_worker_count else 1
    max_entry_count = int((lists.offsets[1:] - lists.offsets[:-1]).max()) + 1
    is_float64 = scores.dtype == torch.float64
    limits = spec.threshold_spec.as_float64 if is_float64 else spec.threshold_spec.as_float32
    negative_counts = np.zeros((worker_count, 1 + is_weighted, label_count), np.float64 if is_weighted else np.int32)
    scratch = np.zeros((worker_count, 5 * max_entry_count + label_count // 8 + 1), np.int64)
    outcomes, top_k_values = np.zeros(len(values), np.int8), np.array(top_k, np.int64)
    row_table = np.zeros((row_count, FIRST_HIT_COUNT + len(top_k)), np.int64)
    weights = np.ones(row_count, np.int64) if weights is None else weights

    arrays = {"limits": limits, "weights": weights, "values": values, "offsets": lists.offsets, "top_k": top_k_values}
    arrays |= {"scratch": scratch, "negative_counts": negative_counts, "outcomes": outcomes, "row_table": row_table}
    fields = {name: get_address(array) for name, array in arrays.items() if array.size} | {
        "scores": scores.data_ptr(),
        "row_bytes": scores.stride(0) * scores.itemsize,
        "row_count": row_count,
        "label_count": label_count,
        "padding": padding,
        "top_k_count": len(top_k),
        "worker_count": worker_count,
        "scratch_bytes": scratch.strides[0],
        "max_entry_count": max_entry_count,
    }
    job = make_records(JOB, fields)
    worker = compile_stage(make_worker, str(scores.dtype).removeprefix("torch."), is_weighted, len(limits) > 3).address
    if worker_count == 1:
        _get_callable(worker, 3)(0, 1, get_address(job))
    else:
        _get_callable(parallel_for, 5)(0, worker_count, 1, worker, get_address(job))
    if job[0, -1]:  # is_declined
        return None

    counters = counter_buffer.floats if is_weighted else counter_buffer.integers
    add_counts = compile_stage(make_commit_entry, is_weighted, from_python=True)
    transaction.keep_alive(job, arrays, counters)
    transaction.add_operation(add_counts, get_address(job), get_address(counters), spec.width, is_float64)
    ranked_rows = RankedRows(row_table[:, FIRST_HIT_COUNT:], row_table[:, LABEL_COUNT], weights)
    return CountedRows(ranked_rows, row_table[:, TRUE_POSITIVE_COUNT], row_table[:, PREDICTED_COUNT])
