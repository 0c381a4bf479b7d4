"""The Triton kernel that counts spans. It mirrors `portable.count_spans`; each program scans whole sentences."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spans, spec
from streammetrics.kernels.cuda.classifying import IGNORED
from streammetrics.kernels.cuda.counting import HEADER_SIZE, add_atomically, add_flags, count_invalid_samples
from streammetrics.kernels.cuda.loading import to_number

ENTITY_TYPE, OUTGOING_LINK, INCOMING_LINK = map(
    tl.constexpr, (spans.ENTITY_TYPE, spans.OUTGOING_LINK, spans.INCOMING_LINK)
)
CAN_START, CAN_END, TAG_FIELD_COUNT = map(tl.constexpr, (spans.CAN_START, spans.CAN_END, len(spans.NO_ENTITY)))
WEIGHTED_BIT = tl.constexpr(1 << spec.WEIGHTED_FLAG)
TOKENS_PER_STEP = tl.constexpr(64)  # per step
NO_INDEX = tl.constexpr(-1)
SPECIAL_TYPE = tl.constexpr(spans.SPECIAL_TYPE)


@triton.jit
def count_spans(
    totals,
    tag_table,
    type_count,
    truth,
    predicted,
    sentence_count,
    length,
    sentence_ends,
    weights,
    weight_stride,
    bodies,
    row_weights,
    first_row,
):
    """Count spans in sentences of equal `length`, or in sentences delimited by `sentence_ends`.

    If `bodies` is not None, it receives each sentence's counts, starting at `first_row_index`.
    """
    if weights is not None:
        add_flags(totals, tl.full((), WEIGHTED_BIT, tl.int64))
    sentence_index = tl.program_id(0).to(tl.int64)
    while sentence_index < sentence_count:
        if sentence_ends is None:
            start, end = sentence_index * length, (sentence_index + 1) * length
        else:
            start, end = (
                tl.load(sentence_ends + sentence_index - 1, sentence_index > 0, 0),
                tl.load(sentence_ends + sentence_index),
            )
        if weights is None:
            sample_weight = tl.full((), 1, tl.int64)
        else:
            sample_weight = to_number(tl.load(weights + sentence_index * weight_stride)).to(tl.float64)
        if bodies is None:
            _count_sentence(
                totals, None, tag_table, type_count, truth + start, predicted + start, end - start, sample_weight
            )
        else:
            body = _clear_row(bodies, first_row + sentence_index, 3 * type_count + 3)
            _count_sentence(
                totals, body, tag_table, type_count, truth + start, predicted + start, end - start, sample_weight
            )
        if row_weights is not None:
            tl.store(row_weights + first_row + sentence_index, sample_weight)
        sentence_index += tl.num_programs(0)


@triton.jit
def _clear_row(bodies, row_index, body_size):
    body, start = bodies + row_index * body_size, 0
    while start < body_size:
        counter_index = start + tl.arange(0, TOKENS_PER_STEP)
        tl.store(body + counter_index, 0, counter_index < body_size)
        start += TOKENS_PER_STEP
    tl.debug_barrier()  # Other threads of this program will add to these counters.
    return body


@triton.jit
def _add_counts(totals, body, counter_index, sample_weight):
    add_atomically(totals + HEADER_SIZE, counter_index, sample_weight)
    if body is not None:
        add_atomically(body, counter_index, sample_weight)


@triton.jit
def _count_sentence(totals, body, tag_table, type_count, truth, predicted, length, sample_weight):
    """A span is counted at the token after it, so one extra index past the end closes any open span."""
    token_counts, correct_counts = tl.zeros((TOKENS_PER_STEP,), tl.int32), tl.zeros((TOKENS_PER_STEP,), tl.int32)
    last_valid_index = tl.full((), NO_INDEX, tl.int32)
    last_true_start, last_predicted_start = last_valid_index, last_valid_index
    step_start = 0
    while step_start <= length:
        token_index = step_start + tl.arange(0, TOKENS_PER_STEP)
        true_tag = tl.load(truth + token_index, token_index < length, IGNORED)
        count_invalid_samples(totals, true_tag)
        is_valid = true_tag >= 0
        predicted_tag = tl.load(predicted + token_index, is_valid, 0)
        is_token = is_valid & (
            tl.load(tag_table + TAG_FIELD_COUNT * true_tag + ENTITY_TYPE, is_valid, 0) != SPECIAL_TYPE
        )
        token_counts += is_token.to(tl.int32)
        correct_counts += (is_token & (true_tag == predicted_tag)).to(tl.int32)

        previous_index, last_valid_index = _find_previous_index(token_index, is_valid, last_valid_index)
        is_true_span, true_start, true_type, last_true_start = _find_closed_spans(
            tag_table, truth, true_tag, token_index, previous_index, is_valid, token_index == length, last_true_start
        )
        is_predicted_span, predicted_start, predicted_type, last_predicted_start = _find_closed_spans(
            tag_table,
            predicted,
            predicted_tag,
            token_index,
            previous_index,
            is_valid,
            token_index == length,
            last_predicted_start,
        )
        is_match = is_true_span & is_predicted_span & (true_start == predicted_start) & (true_type == predicted_type)
        _add_counts(
            totals, body, true_type + tl.where(is_match, 0, type_count), tl.where(is_true_span, sample_weight, 0)
        )
        _add_counts(
            totals, body, predicted_type + 2 * type_count, tl.where(is_predicted_span & ~is_match, sample_weight, 0)
        )
        step_start += TOKENS_PER_STEP
    # A sentence with an invalid weight has no tokens. Mask its weight: 0 times infinity is NaN.
    _add_counts(totals, body, 3 * type_count, tl.sum(token_counts * tl.where(token_counts > 0, sample_weight, 0)))
    _add_counts(
        totals, body, 3 * type_count + 1, tl.sum(correct_counts * tl.where(correct_counts > 0, sample_weight, 0))
    )


@triton.jit
def _find_closed_spans(tag_table, tags, tag, token_index, previous_index, is_valid, past_end, last_start):
    """Return, for each token, whether a span ended at `previous_index`, its start index and its type."""
    has_previous = (is_valid | past_end) & (previous_index != NO_INDEX)
    previous_entry = tag_table + TAG_FIELD_COUNT * tl.load(tags + previous_index, has_previous, 0)
    continues_span = (
        is_valid
        & has_previous
        & (
            tl.load(previous_entry + OUTGOING_LINK)
            == tl.load(tag_table + TAG_FIELD_COUNT * tag + INCOMING_LINK, is_valid, 0)
        )
    )
    start, last_start = _find_previous_index(token_index, is_valid & ~continues_span, last_start)
    start_entry = tag_table + TAG_FIELD_COUNT * tl.load(tags + start, has_previous, 0)
    is_span = (
        has_previous
        & ~continues_span
        & (tl.load(start_entry + CAN_START) != 0)
        & (tl.load(previous_entry + CAN_END) != 0)
    )
    return is_span, start, tl.load(previous_entry + ENTITY_TYPE), last_start


@triton.jit
def _find_previous_index(token_index, mask, carry):
    """Return the last index in `mask` before each token, and the last overall, which is the next `carry`."""
    candidates = tl.where(mask, token_index, carry)
    prefix_candidates = tl.where(token_index[None, :] < token_index[:, None], candidates[None, :], carry)
    return tl.max(prefix_candidates, 1), tl.max(candidates)
