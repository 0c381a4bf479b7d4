"""The back end for any device, in plain torch operations. It never copies from the device to the host."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels.bins import compute_bin_indices
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import (
    PerStreamCache,
    get_summation_device,
    get_widest_float,
    to_tensor,
    upload_tensor,
)
from streammetrics.kernels.ranking import sum_areas as sum_areas
from streammetrics.kernels.row_buffer import ChunkedRowBuffer
from streammetrics.kernels.spans import (
    CAN_END,
    CAN_START,
    ENTITY_TYPE,
    INCOMING_LINK,
    OUTGOING_LINK,
    SPECIAL_TYPE,
    Grammar,
)
from streammetrics.kernels.spec import (
    DISTRIBUTION_SUM_TOLERANCE,
    HEADER_SIZE,
    IGNORED,
    INVALID_COUNTER_COUNT,
    INVALID_GROUP,
    INVALID_PREDS,
    INVALID_TARGET,
    INVALID_WEIGHT,
    MIN_PROBABILITY,
    NO_ANSWER,
    OUT_OF_RANGE,
    ROW_SCORE_UNIT,
    WEIGHTED_FLAG,
    Array,
    BatchLayout,
    ClassIndexKernel,
    ClassIndices,
    CountSpec,
    Labels,
    Launch,
    Operand,
    PredictionRule,
    RowCountOutputs,
    Tensors,
)
from streammetrics.kernels.sums import add_mean as add_mean
from streammetrics.kernels.transaction import ErrorFactory, Transaction

FUSES_ROW_SCORES = False
MAX_SCORES_PER_CHUNK = {"cpu": 2**18, "device": 2**24}  # fits a CPU's caches; needs few launches on an accelerator


def make_count_kernel(spec: CountSpec, layout: BatchLayout) -> Launch:
    return partial(_count_batch, spec, layout)


def make_class_index_kernel(spec: CountSpec, layout: BatchLayout) -> ClassIndexKernel:
    return lambda tensors, strict: ClassIndices(*_classify_samples(spec, layout, tensors)[:2])


def make_score_append_kernel(spec: CountSpec, layout: BatchLayout) -> Launch:
    return partial(_append_scores, spec, layout)


def make_row_count_kernel(spec: CountSpec, layout: BatchLayout) -> Launch:
    return partial(_count_rows, spec, layout)


def make_calibration_kernel(spec: CountSpec, layout: BatchLayout) -> Launch:
    return partial(_add_calibration_sums, spec, layout)


def decline_call(*arguments: object) -> None:
    """Do nothing and return None, in place of an optional kernel that a back end lacks."""


find_mean_fast_path = try_count_pair = try_count_span_rows = decline_call


def get_device_constant(owner: object, name: str, values: Array, device: torch.device) -> Tensor:
    """Return `values` on `device`. The upload is cached for the lifetime of `owner`."""
    cache: PerStreamCache = vars(owner).setdefault("uploaded", PerStreamCache())
    return cache.get_or_create(name, device, lambda: upload_tensor(torch.from_numpy(values), device))


def view_operand(tensor: Tensor, layout: BatchLayout, operand: Operand, class_count: int = 0) -> Tensor:
    """Return a view of `tensor` in the layout's shape, with a last axis of `class_count` if that is nonzero."""
    if class_count:
        return tensor.detach().as_strided((*layout.shape, class_count), (*operand.strides, operand.class_stride))
    return tensor.detach().as_strided(layout.shape, operand.strides)


def get_weights(spec: CountSpec, layout: BatchLayout, tensors: Tensors) -> Tensor | None:
    """Return the weights in the layout's shape with any columns last, or None."""
    weight = tensors[2]
    return (
        None if weight is None or layout.weight is None else view_operand(weight, layout, layout.weight, spec.columns)
    )


def add_increments(
    counter_buffer: CounterBuffer, counter_indices: Tensor, increments: Tensor, transaction: Transaction
) -> None:
    """Add `increments` to the counters at `counter_indices`, in int64 or float64."""
    dtype = torch.float64 if increments.is_floating_point() else torch.int64
    counter_indices, increments = (
        counter_indices.flatten(),
        increments.expand(counter_indices.shape).flatten().to(dtype),
    )
    transaction.add_operation(
        counter_buffer.get_device_buffer(counter_indices.device, dtype).index_add_, 0, counter_indices, increments
    )


def add_header(counter_buffer: CounterBuffer, truth: Tensor, flags: int, transaction: Transaction) -> None:
    """Count the invalid samples in `truth`, and set `flags` in the header."""
    counter_indices = torch.arange(HEADER_SIZE, device=truth.device)
    invalid_counts = (truth.reshape(-1, 1) == INVALID_TARGET - counter_indices[:INVALID_COUNTER_COUNT]).sum(0)
    flag_values = (torch.full_like(counter_indices, flags) >> counter_indices) & 1
    add_increments(
        counter_buffer, counter_indices, torch.cat([invalid_counts, flag_values[INVALID_COUNTER_COUNT:]]), transaction
    )


def to_class_indices(values: Tensor, labels: Labels) -> Tensor:
    if values.is_floating_point():
        label = torch.where(values.abs() < 2.0**62, values, 0).long()
        is_integer = label.to(values.dtype) == values
    else:
        label = values.long()
        is_integer = label >= (0 if values.dtype == torch.uint64 else -(2**63))
    if labels.values:
        sorted_values, sorted_class_indices = get_device_constant(
            labels, "lookup", labels.lookup_table, values.device
        ).chunk(2)
        lookup_index = torch.searchsorted(sorted_values, label.contiguous()).clamp(max=labels.size - 1)
        class_index, is_known = sorted_class_indices[lookup_index], sorted_values[lookup_index] == label
    else:
        class_index = label - labels.first
        is_known = (class_index >= labels.min_index) & (class_index < labels.size)
    class_index = torch.where(is_known & is_integer, class_index, INVALID_TARGET)
    if labels.ignore is None:
        return class_index
    return torch.where(is_integer & (label == labels.ignore), IGNORED, class_index)


def decode_distributions(distributions: Tensor, labels: Labels) -> Tensor:
    """Return the class index of each one-hot or soft target on the last axis. A row of all `ignore` is ignored."""
    distributions = distributions if distributions.dtype == torch.float64 else distributions.float()
    min_value, (max_value, class_index) = distributions.amin(-1), distributions.max(-1)
    class_index = torch.where(class_index == labels.ignored_index, IGNORED, class_index)
    class_index = torch.where(
        (min_value >= 0) & ((distributions.sum(-1) - 1).abs() <= DISTRIBUTION_SUM_TOLERANCE),
        class_index,
        INVALID_TARGET,
    )
    if labels.ignore is None:
        return class_index
    return torch.where((min_value == float(labels.ignore)) & (max_value == min_value), IGNORED, class_index)


def get_scores(spec: CountSpec, layout: BatchLayout, preds: Tensor) -> Tensor:
    """Return `preds` in the layout's shape, with any classes or columns last, and two columns reduced to one."""
    if not layout.two_columns:
        return view_operand(
            preds, layout, layout.preds, spec.preds.size if layout.rule is PredictionRule.ARGMAX else spec.columns
        )
    assert spec.threshold_spec
    score_pairs = view_operand(preds, layout, layout.preds, 2)
    if layout.rule is PredictionRule.LABEL:
        return score_pairs[..., 1]
    negative_score, positive_score = score_pairs.to(
        get_widest_float(score_pairs.device) if layout.uses_float64 else torch.float32
    ).unbind(-1)
    if spec.threshold_spec.unit == "logits":
        return positive_score - negative_score
    # Propagate an invalid value in the first column, so that it is detected.
    return torch.where(
        (negative_score >= spec.threshold_spec.low) & (negative_score <= spec.threshold_spec.high),
        positive_score,
        negative_score,
    )


def to_comparable(values: Tensor) -> Tensor:
    """Convert `values`, preserving order, to a dtype that has comparisons and maxima on every device."""
    if values.is_floating_point():
        return values
    return values.long() ^ -(2**63) if values.dtype == torch.uint64 else values.long()


def _predict_classes(spec: CountSpec, layout: BatchLayout, preds: Tensor) -> Tensor:
    if layout.preds.labels:
        return to_class_indices(preds, layout.preds.labels)
    if spec.threshold_spec is None:
        max_score, predicted = to_comparable(preds).max(-1)
        if spec.bounds and math.isfinite(spec.bounds[0]):
            dtype = torch.float64 if preds.dtype == torch.float64 else torch.float32
            values = preds if preds.is_floating_point() else preds.float()
            is_out_of_range = (values.amin(-1).to(dtype) < spec.bounds[0]) | (
                values.amax(-1).to(dtype) > spec.bounds[1]
            )
            if spec.calibration:
                is_out_of_range |= (values.sum(-1, dtype=dtype) - 1).abs() > spec.calibration.sum_tolerance
            predicted = torch.where(is_out_of_range, OUT_OF_RANGE, predicted)
        return torch.where(max_score.isnan(), NO_ANSWER, predicted)
    if not (preds.is_floating_point() or spec.bins):  # matches float64, which a device may lack
        rounded_limits = np.r_[
            np.ceil(spec.threshold_spec.as_float64[:1]),
            np.floor(spec.threshold_spec.as_float64[1:2]),
            np.ceil(spec.threshold_spec.as_float64[2:]),
        ]
        integer_limits = np.array([int(min(max(limit, -(2**63)), 2**63 - 1)) for limit in rounded_limits.tolist()])
        limits, preds = get_device_constant(spec.threshold_spec, "whole", integer_limits, preds.device), preds.long()
    elif layout.uses_float64 and get_widest_float(preds.device) == torch.float64:
        limits, preds = (
            get_device_constant(spec.threshold_spec, "as_float64", spec.threshold_spec.as_float64, preds.device),
            preds.double(),
        )
    else:
        limits, preds = (
            get_device_constant(spec.threshold_spec, "as_float32", spec.threshold_spec.as_float32, preds.device),
            preds.float(),
        )
    predicted = compute_bin_indices(preds, spec.bins).long() if spec.bins else preds >= limits[2:]
    predicted = torch.where((preds >= limits[0]) & (preds <= limits[1]), predicted, OUT_OF_RANGE)
    return torch.where(preds.isnan(), NO_ANSWER, predicted) if spec.unanswered else predicted


def _classify_samples(spec: CountSpec, layout: BatchLayout, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each sample's true class or code, predicted class, increment, and the offset of its group's body."""
    preds, target, _, groups = tensors
    predicted = _predict_classes(spec, layout, get_scores(spec, layout, preds))
    if spec.unanswered:
        predicted = torch.where(predicted == NO_ANSWER, spec.preds.size, predicted)
    assert layout.target.labels
    if layout.one_hot:
        truth = decode_distributions(view_operand(target, layout, layout.target, spec.target.size), spec.target)
    else:
        truth = to_class_indices(view_operand(target, layout, layout.target, spec.columns), layout.target.labels)
    truth = torch.where((truth >= 0) & (predicted < 0), INVALID_PREDS, truth)
    increment, body_offset = torch.ones_like(truth), torch.full_like(truth, HEADER_SIZE)
    if (weights := get_weights(spec, layout, tensors)) is not None:
        increment = weights if weights.is_floating_point() else weights.long()
        truth = torch.where((truth >= 0) & ~((increment >= 0) & (increment < math.inf)), INVALID_WEIGHT, truth)
    if groups is not None and layout.groups and layout.groups.labels:
        group = to_class_indices(view_operand(groups, layout, layout.groups, spec.columns and 1), layout.groups.labels)
        truth = torch.where((truth >= 0) & (group < 0), INVALID_GROUP, truth)
        body_offset = body_offset + group.clamp(min=0) * spec.body_size
    return truth, predicted, torch.where(truth >= 0, increment, 0), body_offset


def _append_scores(
    spec: CountSpec,
    layout: BatchLayout,
    tensors: Tensors,
    row_buffer: ChunkedRowBuffer,
    make_error: ErrorFactory | None,
    transaction: Transaction,
) -> None:
    truth, _, increment, body_offset = _classify_samples(spec, layout, tensors)
    add_header(row_buffer.header, truth, layout.get_stored_flags(), transaction)
    sample_count, widest_dtype = math.prod(layout.shape), str(get_widest_float(truth.device)).removeprefix("torch.")
    tables = (get_scores(spec, layout, tensors[0]), truth, increment)
    row_buffer.append_rows(
        [
            table.reshape(sample_count, -1)[:, :width].to(getattr(torch, dtype))
            for table, (width, dtype) in zip(tables, layout.get_row_format(spec, widest_dtype), strict=True)
        ],
        transaction,
        None
        if layout.groups is None
        else (body_offset.reshape(sample_count, -1)[:, 0] - HEADER_SIZE) // spec.body_size,
    )


def _count_batch(
    spec: CountSpec,
    layout: BatchLayout,
    tensors: Tensors,
    counter_buffer: CounterBuffer,
    make_error: ErrorFactory | None,
    transaction: Transaction,
) -> None:
    truth, predicted, increment, body_offset = _classify_samples(spec, layout, tensors)
    add_header(counter_buffer, truth, layout.flags, transaction)
    for counter_indices, increments in _iterate_increments(
        spec, layout, tensors[0], truth, predicted, increment, body_offset
    ):
        add_increments(counter_buffer, counter_indices, increments, transaction)
    if spec.row_factors:
        truth, predicted, increment = (tensor.reshape(-1, spec.columns) for tensor in (truth, predicted, increment))
        increment = increment.double() if increment.is_floating_point() else increment
        weight = increment.amax(1, keepdim=True)
        outcomes = (truth == 1) & (predicted == 1), (truth == 0) & (predicted == 1), (truth == 1) & (predicted != 1)
        # The negative class only signals that the row is included.
        tp, fp, fn = (torch.cat([weight, (increment * outcome).sum(1, keepdim=True)], 1) for outcome in outcomes)
        fixed_point_scores = score_rows(tp, fp, fn, np.array(spec.row_factors), True, ROW_SCORE_UNIT).to(weight.dtype)
        add_increments(
            counter_buffer,
            torch.arange(spec.size - spec.extra_counter_count, spec.size, device=truth.device),
            (fixed_point_scores * weight).sum(0),
            transaction,
        )


def _count_rows(
    spec: CountSpec,
    layout: BatchLayout,
    tensors: Tensors,
    outputs: RowCountOutputs,
    make_error: ErrorFactory | None,
    transaction: Transaction,
) -> None:
    truth, predicted, increment, body_offset = _classify_samples(spec, layout, tensors)
    device, weights = truth.device, get_weights(spec, layout, tensors)
    increment = increment if weights is None else increment.double()
    table = to_tensor(outputs.allocate_table(len(truth), weights, device)).view(-1).zero_()
    row_offsets = torch.arange(0, len(table), spec.row_spec.body_size, device=device).view(-1, *[1] * (truth.ndim - 1))
    for counter_indices, increments in _iterate_increments(
        spec.row_spec, layout, tensors[0], truth, predicted, increment, row_offsets
    ):
        table.index_add_(0, counter_indices.flatten(), increments.flatten())
    if outputs.counter_buffer is not None:
        add_header(outputs.counter_buffer, truth, layout.flags, transaction)
        for counter_indices, increments in _iterate_increments(
            spec, layout, tensors[0], truth, predicted, increment, body_offset
        ):
            add_increments(outputs.counter_buffer, counter_indices, increments, transaction)


def _iterate_increments(
    spec: CountSpec,
    layout: BatchLayout,
    preds: Tensor,
    truth: Tensor,
    predicted: Tensor,
    increment: Tensor,
    body_offset: Tensor,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of counter indices and increments. `body_offset` is the start of each sample's body."""
    truth, predicted, width = truth.clamp(min=0), predicted.clamp(min=0), spec.width
    miss_increment = increment * (truth != predicted)
    if spec.columns:
        is_row_correct = miss_increment.amax(-1) == 0
        yield body_offset[..., 0] + spec.table_size + is_row_correct, increment.amax(-1)
        body_offset = body_offset + torch.arange(spec.columns, device=body_offset.device) * spec.column_stride
    if spec.matrix:
        yield body_offset + truth * width + predicted, increment
    else:
        yield body_offset + truth + width * (truth != predicted), increment
        yield body_offset + 2 * width + predicted, miss_increment
    if spec.top_k:
        scores = to_comparable(view_operand(preds, layout, layout.preds, spec.preds.size))
        true_score = scores.gather(-1, truth[..., None])
        is_lower_class = torch.arange(spec.preds.size, device=truth.device) < truth[..., None]
        rank = torch.where(is_lower_class, scores >= true_score, scores > true_score).sum(-1)
        miss_increment = miss_increment * (predicted < spec.preds.size)  # a row with a NaN has no ranking
        for k_index, k in enumerate(spec.top_k):
            start = body_offset + spec.table_size + 2 * k_index * width
            yield start + truth, miss_increment * (rank < k)
            yield start + width + predicted, miss_increment * (rank < k)


def _add_calibration_sums(
    spec: CountSpec,
    layout: BatchLayout,
    tensors: Tensors,
    counter_buffer: CounterBuffer,
    make_error: ErrorFactory | None,
    transaction: Transaction,
) -> None:
    calibration = spec.calibration
    assert calibration
    truth, predicted, increment, _ = _classify_samples(spec, layout, tensors)
    add_header(counter_buffer, truth, layout.flags, transaction)
    scores, device = get_scores(spec, layout, tensors[0]), get_summation_device(truth.device)
    if spec.threshold_spec:
        is_hit = truth.to(device) == 1
        confidence, loss, squared_error = _compute_binary_calibration(
            scores.to(device).double(), is_hit, calibration.logits
        )
    else:
        is_hit = (truth == predicted).to(device)
        truth, predicted = truth.clamp(min=0), predicted.clamp(min=0)
        confidence, loss, squared_error = _compute_multiclass_calibration(
            scores, truth, predicted, calibration.logits, layout
        )

    edges_name = "as_float64" if layout.uses_float64_bins else "as_float32"
    edges = get_device_constant(calibration, edges_name, getattr(calibration, edges_name), device)
    bin_index = torch.bucketize(confidence.to(edges.dtype).contiguous(), edges, right=True) - 1
    # An excluded sample may have any values, and 0 * inf must not add NaN.
    increment = increment.to(device).double()
    values = torch.stack([torch.ones_like(confidence), confidence, is_hit.double(), loss, squared_error], -1)
    increments = torch.where(increment[..., None] > 0, increment[..., None] * values, 0).reshape(-1, 5)
    bin_offsets = HEADER_SIZE + 3 * bin_index.clamp(0, calibration.bins).reshape(-1, 1)
    add_increments(counter_buffer, bin_offsets + torch.arange(3, device=device), increments[:, :3], transaction)
    add_increments(
        counter_buffer, torch.arange(spec.size - 2, spec.size, device=device), increments[:, 3:].sum(0), transaction
    )


def _compute_binary_calibration(score: Tensor, is_positive: Tensor, is_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sample's positive-class probability, log loss and squared error."""
    if is_logits:
        confidence, loss = score.sigmoid(), -torch.nn.functional.logsigmoid(torch.where(is_positive, score, -score))
    else:
        confidence = score.clamp(0, 1)
        loss = -torch.where(is_positive, confidence, 1 - confidence).clamp(min=MIN_PROBABILITY).log()
    return confidence, loss, (confidence - is_positive.double()).square()


def _compute_multiclass_calibration(
    scores: Tensor, truth: Tensor, predicted: Tensor, is_logits: bool, layout: BatchLayout
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sample's maximum probability, log loss and squared error over all classes."""
    dtype, device = (
        get_widest_float(scores.device) if layout.uses_float64 else torch.float32,
        get_summation_device(scores.device),
    )
    scores = scores if scores.is_floating_point() else scores.to(dtype)
    max_score, true_score = (
        scores.gather(-1, class_index[..., None])[..., 0].to(device).double() for class_index in (predicted, truth)
    )
    other_sum, other_square_sum = _sum_other_classes(scores, predicted[..., None], is_logits, dtype).to(device).double()
    if is_logits:
        logit_gap = torch.where(
            true_score == max_score, 0, max_score - true_score
        )  # Equal infinities share the probability.
        confidence, loss = 1 / (1 + other_sum), logit_gap + other_sum.log1p()
        true_score, other_square_sum = (-loss).exp(), other_square_sum * confidence.square()
    else:
        confidence, true_score = max_score.clamp(0, 1), true_score.clamp(0, 1)
        loss = -true_score.clamp(min=MIN_PROBABILITY).log()
    is_correct = (truth == predicted).to(device)
    return (
        confidence,
        loss,
        other_square_sum + torch.where(is_correct, (1 - confidence).square(), confidence.square() + 1 - 2 * true_score),
    )


def _sum_other_classes(scores: Tensor, predicted: Tensor, is_logits: bool, dtype: torch.dtype) -> Tensor:
    """Return the sum of the terms and the sum of their squares, over all classes but the predicted one.

    A term is a probability, or for logits, its ratio to the predicted class's. Excluding that class keeps rounding
    error from dominating the small loss of a confident sample.
    """
    sample_shape = scores.shape[:-1]
    if scores.numel() > MAX_SCORES_PER_CHUNK["cpu" if scores.is_cpu else "device"] and max(sample_shape) > 1:
        axis = next(axis for axis, size in enumerate(sample_shape) if size > 1)
        halves = zip(scores.chunk(2, axis), predicted.chunk(2, axis), strict=True)
        return torch.cat([_sum_other_classes(*half, is_logits, dtype) for half in halves], 1 + axis)
    if is_logits:
        max_score = scores.gather(-1, predicted).to(dtype)
        terms = (scores - max_score).exp_().nan_to_num_(1.0)  # NaN comes from equal infinities.
    else:
        terms = scores.to(dtype).clamp(0, 1)
    terms.scatter_(-1, predicted, 0)
    return torch.stack([terms.sum(-1), terms.square_().sum(-1)])


def count_spans(
    counter_buffer: CounterBuffer,
    grammar: Grammar,
    class_indices: ClassIndices,
    sentence_ends: Tensor | None,
    weight: Tensor | None,
    transaction: Transaction,
) -> None:
    truth, predicted = class_indices.truth.reshape(-1), class_indices.predicted.reshape(-1)
    add_header(counter_buffer, truth, (weight is not None) << WEIGHTED_FLAG, transaction)
    order = (truth < 0).byte().argsort(stable=True)  # moves excluded tokens to the end
    is_included, token_indices = truth[order] >= 0, torch.arange(len(order), device=order.device)
    sentence_indices = (
        order // class_indices.truth.shape[1]
        if sentence_ends is None
        else torch.searchsorted(sentence_ends, order, right=True)
    )
    table = get_device_constant(grammar, "table", grammar.table, order.device)

    def find_spans(tags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each token whether a span ends there, the span's start index, and its type."""
        tag_properties = table[tags[order].clamp(min=0)]
        continues_span = (tag_properties.roll(1, 0)[:, OUTGOING_LINK] == tag_properties[:, INCOMING_LINK]) & (
            sentence_indices.roll(1) == sentence_indices
        )
        continues_span &= is_included & (token_indices > 0)
        start = torch.where(continues_span, 0, token_indices).cummax(0).values
        is_span_end = (
            is_included & ~continues_span.roll(-1) & (tag_properties[start, CAN_START] * tag_properties[:, CAN_END] > 0)
        )
        return is_span_end, start, tag_properties[:, ENTITY_TYPE].clamp(min=0)

    (is_true_end, true_start, true_type), (is_predicted_end, predicted_start, predicted_type) = (
        find_spans(truth),
        find_spans(predicted),
    )
    is_match = is_true_end & is_predicted_end & (true_start == predicted_start) & (true_type == predicted_type)
    type_count = grammar.type_count
    token_counter_indices = torch.full_like(token_indices, 3 * type_count)
    counter_indices = torch.stack(
        [
            true_type + type_count * ~is_match,
            predicted_type + 2 * type_count,
            token_counter_indices,
            token_counter_indices + 1,
        ]
    )
    is_token = is_included & (table[truth[order].clamp(min=0), ENTITY_TYPE] != SPECIAL_TYPE)
    is_counted = torch.stack(
        [is_true_end, is_predicted_end & ~is_match, is_token, is_token & (truth == predicted)[order]]
    )
    increments = is_counted if weight is None else torch.where(is_counted, weight[sentence_indices], 0)
    add_increments(counter_buffer, HEADER_SIZE + counter_indices, increments, transaction)


def score_rows(tp: Tensor, fp: Tensor, fn: Tensor, factors: Array, is_binary: bool, unit: int) -> Tensor:
    tp, fp, fn = torch.stack([tp, fp, fn]).to(get_widest_float(tp.device))
    present_count = (tp + fp + fn).sign().sum(1, keepdim=True)
    is_counted = present_count.sign()
    if is_binary:
        tp, fp, fn, present_count = tp[:, 1:], fp[:, 1:], fn[:, 1:], is_counted
    ratio_terms = torch.stack(
        [
            tp_factor * tp + fp_factor * fp + fn_factor * fn
            for tp_factor, fp_factor, fn_factor in factors.reshape(-1, 3).tolist()
        ],
        1,
    )
    numerator, denominator, class_count = ratio_terms[:, ::2], ratio_terms[:, 1::2], present_count.clamp(min=1)
    score_sum, defined_count = (
        torch.where(denominator > 0, numerator / denominator, 0).sum(2),
        denominator.sign().sum(2),
    )
    sums = [
        score_sum / class_count,
        (present_count - defined_count) / class_count,
        score_sum / defined_count.clamp(min=1),
        defined_count.sign(),
        is_counted,
    ]
    scaled_sums = torch.cat(sums, 1) * unit
    return torch.cat([scaled_sums.floor(), (scaled_sums.frac() * unit).floor()], 1)
