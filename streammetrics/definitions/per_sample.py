"""`average="samples"`: each row is scored during the update, and only the sums of the scores are stored."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import ClassifiedBatch, Dispatcher
from streammetrics.kernels import Backend, get_batch_converter, portable, select_backend
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import CounterView, get_body
from streammetrics.kernels.devices import CPU, get_device, to_tensor
from streammetrics.kernels.spec import HEADER_SIZE, Array, CountSpec, Labels, RowCountOutputs
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.formulas import Counts, Values, get_array_namespace, sum_along_axis
from streammetrics.results.per_sample import COUNTER_COUNT, FIXED_POINT_SCALE, FORMULAS

MAX_SCRATCH_COUNTERS = (2**17, 2**23)  # (CPU: fits the cache, accelerator: minimizes launches)
MIN_SAMPLES_PER_COUNTER = 64  # From this many samples per row and matrix entry, counting into a matrix is fastest.
# Each numerator and denominator is linear in tp, fp and fn, so unit counts yield the coefficients.
FORMULA_COEFFICIENTS = np.array([formula(Counts(*np.eye(3))) for formula in FORMULAS])


def is_fused(batch: Batch, spec: CountSpec) -> bool:
    """Return whether the count kernel also scores the multilabel rows, which requires one sample per row."""
    preds, target = batch.preds, batch.target
    is_flat = (
        isinstance(preds, Tensor) and isinstance(target, Tensor) and target.ndim == 2 and spec.class_dim in (1, -1)
    )
    return is_flat and select_backend(preds.device, adds_floats=batch.weight is not None).FUSES_ROW_SCORES


def accumulate_row_scores(
    counter_buffer: CounterBuffer, batch: ClassifiedBatch, ignored_index: int | None, transaction: Transaction
) -> None:
    spec, layout = batch.spec, batch.plan.layout
    if layout.groups and any(layout.groups.strides[1:]):
        raise ValueError("groups has a value for each element, but per_sample=True needs one for each row.")
    if batch.is_empty:
        return
    row_count, device, weight, groups = layout.shape[0], batch.true_indices.device, batch.weight, batch.groups
    as_values, class_count, is_binary = get_batch_converter(device), spec.preds.size, spec.threshold_spec is not None
    truth, predicted = (
        as_values(batch.true_indices).reshape(row_count, -1),
        as_values(batch.predicted_indices).reshape(row_count, -1),
    )
    weight = None if weight is None else as_values(weight).reshape(row_count, -1)
    if not is_binary and truth.shape[1] == 1:
        # A one-sample row needs no per-class counters. It is correct (0), wrong (1), or predicts no class (2).
        has_no_class = (predicted == class_count) | (predicted == (-1 if ignored_index is None else ignored_index))
        predicted = (truth != predicted) * (1 + has_no_class)
        class_count, truth, ignored_index = 3, truth.clip(max=0), 2

    chunk_rows = max(1, MAX_SCRATCH_COUNTERS[not batch.true_indices.is_cpu] // (3 * class_count + COUNTER_COUNT))
    for start in range(0, row_count, chunk_rows):
        row_slice = slice(start, start + chunk_rows)
        chunk_truth, weights = truth[row_slice], None if weight is None else weight[row_slice]
        counts = _compute_row_counts(chunk_truth, predicted[row_slice], weights, class_count)
        if ignored_index is not None and not is_binary:
            counts.fp[:, ignored_index] = 0  # Its other counts are 0, so the row's mean excludes it.
        row_scores = select_backend(device).score_rows(
            counts.tp, counts.fp, counts.fn, FORMULA_COEFFICIENTS, is_binary, FIXED_POINT_SCALE
        )
        if weights is not None:
            max_weights = torch.where(to_tensor(chunk_truth) >= 0, to_tensor(weights).double(), 0).amax(1, keepdim=True)
            row_scores = row_scores * as_values(max_weights)
        else:
            row_scores = row_scores.long() if isinstance(row_scores, Tensor) else row_scores.astype(np.int64)
        group_indices = None if groups is None else groups.reshape(row_count, -1)[row_slice, :1].clamp(min=0)
        _add_row_scores(counter_buffer, spec, row_scores, group_indices, transaction)


def sum_multilabel_row_scores(tp: Array, fp: Array, fn: Array, weights: Array) -> Values:
    """Return the increments of the `COUNTER_COUNT` counters, from each row's counts over its labels."""
    # The negative class only signals that the row is included.
    tp, fp, fn = (np.stack([np.ones_like(count), count], 1) for count in (tp, fp, fn))
    row_scores = select_backend(CPU).score_rows(tp, fp, fn, FORMULA_COEFFICIENTS, True, FIXED_POINT_SCALE)
    return np.dot(weights, row_scores.astype(weights.dtype))


def _add_row_scores(
    counter_buffer: CounterBuffer,
    spec: CountSpec,
    row_scores: Values,
    group_indices: Tensor | None,
    transaction: Transaction,
) -> None:
    """Add `row_scores`, shaped (rows, COUNTER_COUNT), to the extra counters of each row's group."""
    if group_indices is None and isinstance(row_scores, np.ndarray):
        totals = counter_buffer.floats if row_scores.dtype == np.float64 else counter_buffer.integers
        transaction.add_operation(
            CounterView(spec, get_body(totals)).extra_counters.__iadd__, sum_along_axis(row_scores, 0)
        )
        return
    row_scores, end = to_tensor(row_scores), HEADER_SIZE + spec.body_size
    counter_indices = torch.arange(end - COUNTER_COUNT, end, device=row_scores.device)
    if group_indices is None:
        portable.add_increments(counter_buffer, counter_indices, row_scores.sum(0), transaction)
    else:
        portable.add_increments(
            counter_buffer, counter_indices + group_indices * spec.body_size, row_scores, transaction
        )


@lru_cache(maxsize=64)
def _get_row_count_dispatcher(class_count: int, matrix: bool, backend: Backend) -> Dispatcher:
    """Cached per `backend`, because a dispatcher's plans are specific to one back end."""
    spec = CountSpec(Labels(class_count), Labels(class_count), matrix=matrix, unanswered=True)
    return Dispatcher.from_class_index_spec(spec).create_variant("make_row_count_kernel")


def _compute_row_counts(truth: Values, predicted: Values, weight: Values | None, class_count: int) -> Counts:
    """Return counts shaped (rows, classes), with the array type of `truth`."""
    uses_matrix = truth.shape[1] >= MIN_SAMPLES_PER_COUNTER * class_count * class_count
    dispatcher = _get_row_count_dispatcher(class_count, uses_matrix, select_backend(get_device(truth)))
    spec, xp = dispatcher.spec.row_spec, get_array_namespace(truth)
    shape, dtype = (len(truth), spec.body_size), xp.int64 if weight is None else xp.float64
    table = np.empty(shape, dtype) if xp is np else truth.new_empty(shape, dtype=dtype)
    batch = Batch(to_tensor(predicted), to_tensor(truth), None if weight is None else to_tensor(weight))
    dispatcher.dispatch_batch(RowCountOutputs(None, lambda *_: table), batch, Transaction())
    return Counts.from_counters(CounterView(spec, table))
