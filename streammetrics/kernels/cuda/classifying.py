"""Triton functions that compute a tile's true classes, predicted classes and weights, as `portable` does."""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl

from streammetrics.kernels import bins, spec
from streammetrics.kernels.cuda.loading import MIN_INT64, load_samples, load_tile, to_float, to_number
from streammetrics.kernels.cuda.scanning import INFINITY, reduce_partition_argmax, scan_distributions, scan_scores
from streammetrics.kernels.cuda.split_reduction import (
    get_step_range,
    reduce_partition_max,
    reduce_partition_sum,
    signal_arrival,
    store_partial,
)

IGNORED, INVALID_TARGET, INVALID_PREDS = map(tl.constexpr, (spec.IGNORED, spec.INVALID_TARGET, spec.INVALID_PREDS))
INVALID_WEIGHT, INVALID_GROUP = tl.constexpr(spec.INVALID_WEIGHT), tl.constexpr(spec.INVALID_GROUP)
NO_ANSWER, OUT_OF_RANGE = tl.constexpr(spec.NO_ANSWER), tl.constexpr(spec.OUT_OF_RANGE)
LABEL, ARGMAX, THRESHOLD = (tl.constexpr(int(spec.PredictionRule[name])) for name in ("LABEL", "ARGMAX", "THRESHOLD"))
PROBABILITY_PIVOT, LOGIT_PIVOT, FINE_SHIFT = map(
    tl.constexpr, (bins.PROBABILITY_PIVOT, bins.LOGIT_PIVOT, bins.FINE_SHIFT)
)
FINE_OFFSET, COARSE_OFFSET, MAX_REGION_OFFSET = map(
    tl.constexpr, (bins.FINE_OFFSET, bins.COARSE_OFFSET, bins.MAX_REGION_OFFSET)
)
DISTRIBUTION_SUM_TOLERANCE = tl.constexpr(spec.DISTRIBUTION_SUM_TOLERANCE)
PREDICTED_FIELD, RANK_FIELD, TARGET_ARGMAX_FIELD, TARGET_SUM_FIELD, HAS_TARGET_FIELD = map(
    tl.constexpr, range(5)
)  # fields of scratch memory


@triton.jit
def classify_samples(batch, scratch, tile_start, plan):
    """Return the true class, predicted class and top-k rank of each binary or multiclass sample in a tile.

    The fourth result is whether this program completes the tile. If it is false, the other results are undefined.
    """
    NEEDS_RANK: tl.constexpr = len(plan.top_k) > 0
    in_bounds = tile_start + tl.arange(0, plan.tile_rows) < batch.sample_count
    step, end_step = get_step_range(plan)
    if plan.one_hot:
        target_argmax, target_sum, has_target = scan_distributions(
            batch.target, batch.sample_count, tile_start, in_bounds, step, end_step, plan
        )
        truth = tl.where(in_bounds, 0, IGNORED)  # provisional until all partitions are reduced
    else:
        labels = load_samples(batch.target, tile_start, batch.sample_count, plan.tile_rows)
        truth = tl.where(in_bounds, to_class_indices(labels, batch.target), IGNORED)

    if plan.rule == ARGMAX:
        RANKS_IN_FIRST_PASS: tl.constexpr = NEEDS_RANK and not plan.one_hot
        predicted, rank = scan_scores(
            batch.preds, batch.sample_count, tile_start, truth, step, end_step, plan, RANKS_IN_FIRST_PASS
        )
    else:
        predicted, rank = (
            predict_classes(load_prediction(batch, tile_start, plan), batch.preds, 0, plan),
            tl.zeros_like(truth),
        )

    is_complete = tl.num_programs(1) == 1
    if plan.can_split and tl.num_programs(1) > 1:
        store_partial(scratch, PREDICTED_FIELD, predicted, plan)
        store_partial(scratch, RANK_FIELD, rank, plan)
        if plan.one_hot:
            store_partial(scratch, TARGET_ARGMAX_FIELD, target_argmax, plan)
            store_partial(scratch, TARGET_SUM_FIELD, target_sum, plan)
            store_partial(scratch, HAS_TARGET_FIELD, has_target, plan)
        is_complete = signal_arrival(scratch)
        if is_complete:
            if plan.rule == ARGMAX:
                predicted = reduce_partition_argmax(batch.preds, scratch, PREDICTED_FIELD, tile_start, truth >= 0, plan)
            if NEEDS_RANK:
                rank = reduce_partition_sum(scratch, RANK_FIELD, plan).to(tl.int32)
            if plan.one_hot:
                target_argmax = reduce_partition_argmax(
                    batch.target, scratch, TARGET_ARGMAX_FIELD, tile_start, in_bounds, plan
                )
                target_sum = reduce_partition_sum(scratch, TARGET_SUM_FIELD, plan)
                has_target = reduce_partition_max(scratch, HAS_TARGET_FIELD, plan).to(tl.int32)

    if plan.one_hot:
        truth = tl.where(
            in_bounds, _decode_distribution(target_argmax, target_sum, has_target, batch.target.constants), IGNORED
        )
        if NEEDS_RANK and is_complete:  # the true class was not known during the first pass
            rank = scan_scores(
                batch.preds, batch.sample_count, tile_start, truth, tl.zeros_like(step), plan.step_count, plan, True
            )[1]
    truth, predicted = _handle_missing_predictions(truth, predicted, plan)
    return truth, predicted, rank, is_complete


@triton.jit
def _decode_distribution(target_argmax, target_sum, has_target, constants):
    truth = tl.where(target_argmax == constants.ignored_class_index, IGNORED, target_argmax)
    truth = tl.where(tl.abs(target_sum - 1) <= DISTRIBUTION_SUM_TOLERANCE, truth, INVALID_TARGET)
    if constants.has_ignore_index:
        truth = tl.where(has_target == 0, IGNORED, truth)
    return truth


@triton.jit
def load_prediction(batch, tile_start, plan):
    """Load one label or score per sample, reducing two-column input to one value."""
    if plan.two_columns:
        first_column, values = tl.split(load_tile(batch.preds, tile_start, batch.sample_count, 0, plan))
        if plan.rule != LABEL:
            thresholds = batch.preds.lookup
            first_column, values = (
                _to_threshold_dtype(first_column, thresholds),
                _to_threshold_dtype(values, thresholds),
            )
            if plan.logits:
                values -= first_column
            else:  # propagate an invalid value of the first column
                values = tl.where(
                    (first_column >= tl.load(thresholds)) & (first_column <= tl.load(thresholds + 1)),
                    values,
                    first_column,
                )
    else:
        values = load_samples(batch.preds, tile_start, batch.sample_count, plan.tile_rows)
    return values


@triton.jit
def _to_threshold_dtype(values, thresholds):
    return to_number(values).to(thresholds.dtype.element_ty)


@triton.jit
def validate_samples(batch, tile_start, truth, plan):
    """Return `truth` with error codes for invalid weights and groups, and each sample's weight and group index."""
    if plan.weighted:
        truth, sample_weight = validate_weights(
            truth, load_samples(batch.weight, tile_start, batch.sample_count, plan.tile_rows)
        )
    else:
        sample_weight = tl.full(truth.shape, 1, tl.int32)
    group_index = load_group_indices(batch, tile_start, plan)
    truth = tl.where((truth >= 0) & (group_index < 0), INVALID_GROUP, truth)
    return truth, tl.where(truth >= 0, sample_weight, 0), group_index


@triton.jit
def classify_columns(batch, tile_start, step, group_index, plan):
    """Return the truth, predictions, weights and column indices of one tile of a multilabel batch."""
    in_bounds = tile_start + tl.arange(0, plan.tile_rows) < batch.sample_count
    columns = (step * plan.tile_columns + tl.arange(0, plan.tile_columns))[None, :]
    labels = load_tile(batch.target, tile_start, batch.sample_count, step, plan)
    values = load_tile(batch.preds, tile_start, batch.sample_count, step, plan)
    truth = tl.where(in_bounds[:, None] & (columns < plan.class_count), to_class_indices(labels, batch.target), IGNORED)
    threshold_index = 0 if plan.has_single_threshold else tl.minimum(columns, plan.class_count - 1)
    truth, predicted = _handle_missing_predictions(
        truth, predict_classes(values, batch.preds, threshold_index, plan), plan
    )
    if plan.weighted:
        truth, sample_weight = validate_weights(
            truth, load_tile(batch.weight, tile_start, batch.sample_count, step, plan)
        )
    else:
        sample_weight = tl.full(truth.shape, 1, tl.int32)
    truth = tl.where((truth >= 0) & (group_index[:, None] < 0), INVALID_GROUP, truth)
    return truth, predicted, tl.where(truth >= 0, sample_weight, 0), columns


@triton.jit
def validate_weights(truth, weights):
    """Return `truth` with INVALID_WEIGHT where a weight is invalid, and `weights` as float64."""
    sample_weight = to_number(weights).to(tl.float64)
    return tl.where(
        (truth >= 0) & ~((sample_weight >= 0) & (sample_weight < INFINITY)), INVALID_WEIGHT, truth
    ), sample_weight


@triton.jit
def load_group_indices(batch, tile_start, plan):
    """Return each sample's group index, or a negative error code."""
    if not plan.grouped:
        group_index = tl.zeros((plan.tile_rows,), tl.int32)
    else:
        group_index = to_class_indices(
            load_samples(batch.groups, tile_start, batch.sample_count, plan.tile_rows), batch.groups
        )
    return group_index


@triton.jit
def to_class_indices(values, operand):
    """Return the class index of each label, or IGNORED or INVALID_TARGET."""
    if values.dtype.is_floating():
        number = to_float(values)
        label = tl.where(tl.abs(number) < 2.0**62, number, 0).to(tl.int64)
        is_integer = label.to(number.dtype) == number
    else:
        label = values.to(tl.int64)
        is_integer = label >= (0 if values.dtype == tl.uint64 else MIN_INT64)
    if operand.lookup is None:
        class_index = label - operand.constants.first_label
        is_known = (class_index >= operand.constants.min_class_index) & (class_index < operand.constants.class_count)
    else:
        index, remaining = tl.zeros_like(label), tl.full((), operand.constants.class_count, tl.int32)
        while remaining > 1:  # a binary search
            half_length = remaining // 2
            index += tl.where(tl.load(operand.lookup + index + half_length) <= label, half_length, 0)
            remaining -= half_length
        class_index, is_known = (
            tl.load(operand.lookup + operand.constants.class_count + index),
            tl.load(operand.lookup + index) == label,
        )
    class_index = tl.where(is_known & is_integer, class_index.to(tl.int32), INVALID_TARGET)
    if operand.constants.has_ignore_index:
        class_index = tl.where(is_integer & (label == operand.constants.ignore_index), IGNORED, class_index)
    return class_index


@triton.jit
def predict_classes(values, operand, threshold_index, plan):
    """Return the class index or bin index of each value, or a negative error code."""
    if plan.rule == LABEL:
        predicted = to_class_indices(values, operand)
    else:
        thresholds = operand.lookup
        score = _to_threshold_dtype(values, thresholds)
        if plan.rule == THRESHOLD:
            predicted = (score >= tl.load(thresholds + 2 + threshold_index)).to(tl.int32)
        else:
            predicted = _compute_bin_indices(score, plan)
        predicted = tl.where(
            (score >= tl.load(thresholds)) & (score <= tl.load(thresholds + 1)), predicted, OUT_OF_RANGE
        )
        predicted = tl.where(score != score, NO_ANSWER, predicted)
    return predicted


@triton.jit
def _compute_bin_indices(score, plan):
    """Return the histogram bin of each score. `kernels.bins` explains the algorithm."""
    bins_per_region: tl.constexpr = plan.width // 4
    if plan.probabilities:
        region = (score >= 0.25).to(tl.int32) + (score >= 0.5).to(tl.int32) + (score >= 0.75).to(tl.int32)
        distance = tl.abs(score - ((region + 1) >> 1).to(score.dtype) * 0.5)
    else:
        region = (score >= -2).to(tl.int32) + (score >= 0).to(tl.int32) + (score >= 2).to(tl.int32)
        distance = tl.abs(score)
    bits = distance.to(tl.float32).to(tl.int32, bitcast=True)
    pivot_distance = tl.abs(bits - (PROBABILITY_PIVOT if plan.probabilities else LOGIT_PIVOT)) >> FINE_SHIFT
    region_bin = tl.minimum(
        tl.minimum(pivot_distance, FINE_OFFSET + (pivot_distance >> 1)),
        tl.minimum(COARSE_OFFSET + (pivot_distance >> 6), MAX_REGION_OFFSET),
    )
    region_bin = tl.where(
        distance == 0, bins_per_region - 2, tl.minimum(region_bin >> plan.bin_shift, bins_per_region - 3)
    )
    if plan.probabilities:
        region_bin = tl.where((score < 0) | (score > 1), bins_per_region - 1, region_bin)
    return region * bins_per_region + tl.where((region & 1) == 1, region_bin, bins_per_region - 1 - region_bin)


@triton.jit
def _handle_missing_predictions(truth, predicted, plan):
    """Map a missing prediction to the last predicted class if `plan.unanswered`; otherwise mark it INVALID_PREDS."""
    if plan.unanswered:
        predicted = tl.where(predicted == NO_ANSWER, plan.width - 1, predicted)
    return tl.where((truth >= 0) & (predicted < 0), INVALID_PREDS, truth), predicted
