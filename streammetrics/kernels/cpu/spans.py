"""Counts spans in a single pass over the tokens, equivalent to `portable.count_spans`."""

import numpy as np
from torch import Tensor

from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.native.intrinsics import compile_on_first_call
from streammetrics.kernels.spans import (
    CAN_END,
    CAN_START,
    ENTITY_TYPE,
    INCOMING_LINK,
    OUTGOING_LINK,
    SPECIAL_TYPE,
    Grammar,
)
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_TARGET, WEIGHTED_FLAG, Array, ClassIndices
from streammetrics.kernels.transaction import Transaction


def count_spans(
    counter_buffer: CounterBuffer,
    grammar: Grammar,
    class_indices: ClassIndices,
    sentence_ends: Tensor | None,
    weight: Tensor | None,
    transaction: Transaction,
) -> None:
    truth, predicted = class_indices.truth.numpy(), class_indices.predicted.numpy()
    end_indices = (
        np.arange(1, len(truth) + 1, dtype=np.int64) * truth.shape[1]
        if sentence_ends is None
        else sentence_ends.numpy()
    )
    counts = np.zeros(counter_buffer.size, np.int64 if weight is None else np.float64)
    weights = None if weight is None else weight.double().contiguous().numpy()
    _scan_tokens(counts, grammar.table, truth.reshape(-1), predicted.reshape(-1), end_indices, weights)
    counter_buffer.add_counts(counts, transaction)


@compile_on_first_call
def _scan_tokens(
    counts: Array, tag_table: Array, truth: Array, predicted: Array, sentence_ends: Array, weights: Array | None
) -> None:
    counts[WEIGHTED_FLAG], counters = weights is not None, counts[HEADER_SIZE:]
    type_count, start = len(counters) // 3 - 1, 0
    for sentence_index in range(len(sentence_ends)):
        weight = 1 if weights is None else weights[sentence_index]
        end = sentence_ends[sentence_index]
        true_tag = predicted_tag = -1  # of the previous token
        true_start = predicted_start = token_count = error_count = 0
        for index in range(start, end + 1):  # the extra iteration closes any open span
            if index < end and truth[index] < 0:
                if truth[index] <= INVALID_TARGET:
                    counts[INVALID_TARGET - truth[index]] += 1
                continue
            if (
                index < end
                and true_tag >= 0
                and true_tag == predicted_tag == truth[index] == predicted[index]
                and tag_table[true_tag, ENTITY_TYPE] < 0
            ):
                token_count += tag_table[true_tag, ENTITY_TYPE] != SPECIAL_TYPE  # the common case: outside all spans
                continue
            has_previous_token = index < end and true_tag >= 0
            is_true_boundary = not (
                has_previous_token and tag_table[true_tag, OUTGOING_LINK] == tag_table[truth[index], INCOMING_LINK]
            )
            is_predicted_boundary = not (
                has_previous_token
                and tag_table[predicted_tag, OUTGOING_LINK] == tag_table[predicted[index], INCOMING_LINK]
            )
            if true_tag >= 0 and tag_table[true_tag, CAN_END] | tag_table[predicted_tag, CAN_END]:
                is_true_span = is_true_boundary & tag_table[true_tag, CAN_END] & tag_table[truth[true_start], CAN_START]
                is_predicted_span = (
                    is_predicted_boundary
                    & tag_table[predicted_tag, CAN_END]
                    & tag_table[predicted[predicted_start], CAN_START]
                )
                is_match = (
                    is_true_span
                    & is_predicted_span
                    & (true_start == predicted_start)
                    & (tag_table[true_tag, ENTITY_TYPE] == tag_table[predicted_tag, ENTITY_TYPE])
                )
                counters[max(tag_table[true_tag, ENTITY_TYPE], 0) + type_count * (1 - is_match)] += (
                    weight * is_true_span
                )
                counters[max(tag_table[predicted_tag, ENTITY_TYPE], 0) + 2 * type_count] += weight * (
                    is_predicted_span - is_match
                )
            if index < end:
                true_start, predicted_start = (
                    index if is_true_boundary else true_start,
                    index if is_predicted_boundary else predicted_start,
                )
                true_tag, predicted_tag, is_token = (
                    truth[index],
                    predicted[index],
                    tag_table[truth[index], ENTITY_TYPE] != SPECIAL_TYPE,
                )
                token_count, error_count = (
                    token_count + is_token,
                    error_count + (is_token & (true_tag != predicted_tag)),
                )
        if token_count:
            counters[3 * type_count] += weight * token_count
            counters[3 * type_count + 1] += weight * (token_count - error_count)
        start = end
