"""The Triton kernel for calibration. It mirrors `portable`; `spec.CalibrationSpec` describes its counters."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import spec
from streammetrics.kernels.cuda.classifying import (
    ARGMAX,
    INVALID_PREDS,
    classify_samples,
    load_prediction,
    validate_samples,
)
from streammetrics.kernels.cuda.counting import (
    HEADER_SIZE,
    add_atomically,
    add_flags,
    add_to_local_counters,
    count_invalid_samples,
)
from streammetrics.kernels.cuda.loading import compute_offsets, load_scores, to_number

MIN_PROBABILITY = tl.constexpr(spec.MIN_PROBABILITY)


@triton.jit
def add_calibration_sums(batch, outputs, scratch, flags, plan):
    totals, bin_edges = outputs[0], outputs[1]
    add_flags(totals, flags)
    # Total sample weight per bin.
    bin_weights = tl.zeros((plan.local_counter_count if plan.local_counter_count else 1,), tl.float64)
    bin_confidences, bin_correct = bin_weights, bin_weights
    loss_sums, error_sums = tl.zeros((plan.tile_rows,), tl.float64), tl.zeros((plan.tile_rows,), tl.float64)
    tile_start = tl.program_id(0).to(tl.int64) * plan.tile_rows
    while tile_start < batch.sample_count:
        truth, predicted, _rank, is_complete = classify_samples(batch, scratch, tile_start, plan)
        if is_complete:
            if plan.rule == ARGMAX:
                is_correct = truth == predicted
                truth, confidence, loss, squared_error = _compute_multiclass_calibration(
                    batch, tile_start, truth, predicted, plan
                )
            else:
                is_correct = truth == 1
                confidence, loss, squared_error = _compute_binary_calibration(
                    load_prediction(batch, tile_start, plan), is_correct, plan
                )
            truth, sample_weight, _group = validate_samples(batch, tile_start, truth, plan)
            count_invalid_samples(totals, truth)
            sample_weight = sample_weight.to(tl.float64)
            # An excluded sample may have any values, so mask them: 0 times infinity is NaN.
            confidence = tl.where(sample_weight > 0, confidence, 0)
            loss_sums += sample_weight * tl.where(sample_weight > 0, loss, 0)
            error_sums += sample_weight * tl.where(sample_weight > 0, squared_error, 0)
            bin_index = _compute_confidence_bin(confidence, bin_edges, plan)
            bin_weights = _add_to_bins(totals + HEADER_SIZE, bin_weights, bin_index, sample_weight, plan)
            bin_confidences = _add_to_bins(
                totals + HEADER_SIZE + 1, bin_confidences, bin_index, sample_weight * confidence, plan
            )
            bin_correct = _add_to_bins(
                totals + HEADER_SIZE + 2, bin_correct, bin_index, tl.where(is_correct, sample_weight, 0), plan
            )
        tile_start += tl.num_programs(0) * plan.tile_rows
    if plan.local_counter_count:
        counter_index = HEADER_SIZE + 3 * tl.arange(0, plan.local_counter_count)
        add_atomically(totals, counter_index, bin_weights)
        add_atomically(totals, counter_index + 1, bin_confidences)
        add_atomically(totals, counter_index + 2, bin_correct)
    add_atomically(totals, HEADER_SIZE + plan.table_size - 2, tl.sum(loss_sums))
    add_atomically(totals, HEADER_SIZE + plan.table_size - 1, tl.sum(error_sums))


@triton.jit
def _add_to_bins(first_counter, local_counters, bin_index, sample_weight, plan):
    if plan.local_counter_count:
        local_counters = add_to_local_counters(local_counters, bin_index, sample_weight)
    else:
        add_atomically(first_counter, 3 * bin_index, sample_weight)
    return local_counters


@triton.jit
def _compute_confidence_bin(confidence, bin_edges, plan):
    """Return the bin of each confidence. `bin_edges` are rounded, so `estimated_bin` can be off by one."""
    rounded = confidence.to(bin_edges.dtype.element_ty)
    estimated_bin = tl.minimum(tl.maximum((confidence * plan.confidence_bins).to(tl.int32), 0), plan.confidence_bins)
    return (
        estimated_bin
        - (rounded < tl.load(bin_edges + estimated_bin)).to(tl.int32)
        + (rounded >= tl.load(bin_edges + estimated_bin + 1)).to(tl.int32)
    )


@triton.jit
def _compute_binary_calibration(values, is_positive, plan):
    """Return each sample's positive-class probability, log loss and squared error."""
    score = to_number(values).to(tl.float64)
    if plan.logits:
        odds = tl.exp(-tl.abs(score))  # of the less likely class
        confidence = tl.where(score >= 0, 1, odds) / (1 + odds)
        loss = tl.maximum(tl.where(is_positive, -score, score), 0) + _compute_log1p(odds)
    else:
        confidence = _clamp_probability(score)
        loss = _compute_log_loss(tl.where(is_positive, confidence, 1 - confidence))
    residual = confidence - is_positive.to(tl.float64)
    return confidence, loss, residual * residual


@triton.jit
def _compute_multiclass_calibration(batch, tile_start, truth, predicted, plan):
    """Return `truth`, and each sample's maximum probability, log loss and squared error.

    `truth` becomes INVALID_PREDS where the probabilities do not sum to 1.
    """
    row_mask = truth >= 0
    row_pointers = batch.preds.pointer + compute_offsets(batch.preds, tile_start + tl.arange(0, plan.tile_rows))
    max_score = _to_compute_dtype(
        tl.load(row_pointers + predicted.to(tl.int64) * batch.preds.class_stride, row_mask, 0)
    )
    true_score = _to_compute_dtype(
        tl.load(row_pointers + truth.to(tl.int64) * batch.preds.class_stride, row_mask, 0)
    ).to(tl.float64)
    other_sum, square_sum = _sum_other_classes(batch, tile_start, row_mask, predicted, max_score, plan)
    max_score = max_score.to(tl.float64)
    if plan.logits:
        confidence, loss = 1 / (1 + other_sum), _compute_logit_gap(true_score, max_score) + _compute_log1p(other_sum)
        true_score, square_sum = tl.exp(-loss), square_sum * confidence * confidence
    else:
        truth = tl.where(row_mask & (tl.abs(max_score + other_sum - 1) > plan.sum_tolerance), INVALID_PREDS, truth)
        confidence, true_score = _clamp_probability(max_score), _clamp_probability(true_score)
        loss = _compute_log_loss(true_score)
    squared_error = tl.where(
        truth == predicted, (1 - confidence) * (1 - confidence), confidence * confidence + 1 - 2 * true_score
    )
    return truth, confidence, loss, square_sum + squared_error


@triton.jit
def _sum_other_classes(batch, tile_start, row_mask, predicted, max_score, plan):
    """Return the sum and the sum of squares of the probabilities of all classes except `predicted`.

    It reloads the rows. For logits, each probability is relative to that of the predicted class. For probabilities,
    the first sum uses the unclamped values.
    """
    other_sum, square_sum = (
        tl.zeros((plan.tile_rows, plan.tile_columns), max_score.dtype),
        tl.zeros((plan.tile_rows, plan.tile_columns), max_score.dtype),
    )
    step = 0
    while step < plan.step_count:
        values, classes = load_scores(batch.preds, tile_start, batch.sample_count, row_mask, step, plan)
        probability = _to_compute_dtype(values)
        if plan.logits:
            probability = tl.exp(-_compute_logit_gap(probability, max_score[:, None]))
        probability = tl.where(
            (classes >= 0) & (classes < plan.class_count) & (classes != predicted[:, None]), probability, 0
        )
        other_sum += probability
        square_sum += _clamp_probability(probability) * _clamp_probability(probability)
        step += 1
    return tl.sum(other_sum, 1).to(tl.float64), tl.sum(square_sum, 1).to(tl.float64)


@triton.jit
def _to_compute_dtype(values):
    """Convert floats to at least float32, and integers to float64."""
    return to_number(values) if values.dtype.is_floating() else values.to(tl.float64)


@triton.jit
def _compute_logit_gap(logit, max_score):
    """Return `max_score - logit`. Equal infinities give 0, so they get equal probabilities."""
    return tl.where(logit == max_score, 0, max_score) - tl.where(logit == max_score, 0, logit)


@triton.jit
def _clamp_probability(probability):
    return tl.minimum(tl.maximum(probability, 0), 1)


@triton.jit
def _compute_log_loss(probability):
    return -tl.log(tl.maximum(probability, MIN_PROBABILITY))


@triton.jit
def _compute_log1p(value):
    """Return log(1 + value). The second factor corrects the rounding error, which would dominate a small loss."""
    rounded = 1 + value
    return tl.where(rounded == 1, 1, tl.log(rounded)) * (value / tl.where(rounded == 1, 1, rounded - 1))
