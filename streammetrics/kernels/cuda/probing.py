"""Probes that Triton must pass at first use. A kernel can launch and still miscount, so results are compared."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton

from streammetrics.kernels import cuda, portable, ranking, span_rows
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import CounterView, get_body
from streammetrics.kernels.devices import CPU, to_host_array
from streammetrics.kernels.row_buffer import ChunkedRowBuffer, RowChunk
from streammetrics.kernels.spans import NO_ENTITY, Grammar
from streammetrics.kernels.spec import (
    CLASS_AXIS,
    Array,
    Averaging,
    BatchLayout,
    Bins,
    CalibrationSpec,
    ClassIndices,
    CountSpec,
    Labels,
    LinearScore,
    Operand,
    PredictionRule,
    RowCountOutputs,
    ThresholdSpec,
)
from streammetrics.kernels.threads import import_module_once
from streammetrics.kernels.transaction import Transaction

MIN_TRITON_VERSION = (3, 6)
TOLERANCE = 1e-5  # for the float32 arithmetic of calibration; a count that is off by one exceeds it

ProbeBatch: TypeAlias = tuple[CountSpec, BatchLayout, list[Array]]  # the arrays are preds, target, and perhaps weights
Results: TypeAlias = list[Any]  # arrays and tensors


class Family(NamedTuple):
    """The variants of a kernel that one probe covers."""

    kernel: str  # the name of a function of `Backend`, or "finish_step"
    task: str = "multiclass"
    bins: Bins | None = None
    row_factors: tuple[int, ...] = ()
    is_fast_launch: bool = False

    def __str__(self) -> str:
        return f"{'the fast launch of ' * self.is_fast_launch}{self.kernel}"


def check_version() -> None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON_VERSION:
        raise RuntimeError(f"Triton is version {triton.__version__}, but 3.6 or later is required. Upgrade torch.")


def check_family(family: Family, device: torch.device) -> None:
    """Raise unless Triton's results on `device` match the portable back end's results on the CPU."""
    run_probe = _PROBE_RUNNERS[family.kernel]
    with _allow_synchronization(device):
        results = zip(run_probe(cuda, family, device), run_probe(portable, family, CPU), strict=True)
        if not all(
            np.allclose(to_host_array(actual), to_host_array(expected), TOLERANCE, equal_nan=True)
            for actual, expected in results
        ):
            raise RuntimeError(f"Triton {triton.__version__} miscounted a probe batch of {family} on {device}.")


def _upload_inputs(arrays: Sequence[Array], device: torch.device) -> Any:
    return (*(torch.from_numpy(array).to(device) for array in arrays), None, None)[:4]


def _make_row_outputs(counter_buffer: CounterBuffer, body_size: int) -> tuple[RowCountOutputs, ChunkedRowBuffer]:
    row_buffer = ChunkedRowBuffer()

    def reserve_rows(row_count: int, is_weighted: bool, device: torch.device) -> tuple[RowChunk, int]:
        row_format = (body_size, "float64" if is_weighted else "int64"), (int(is_weighted), "float64")
        chunk, first_row = row_buffer.reserve_rows(row_count, row_format, device, transaction := Transaction())
        chunk.commit_rows(first_row + row_count, transaction)
        transaction.commit()
        return chunk, first_row

    def reserve_table(row_count: int, weights: object, device: torch.device) -> Any:
        chunk, first_row = reserve_rows(row_count, weights is not None, device)
        return chunk.tables[0][first_row : first_row + row_count]

    return RowCountOutputs(counter_buffer, reserve_table, reserve_rows), row_buffer


def _read_rows(row_buffer: ChunkedRowBuffer, table_count: int) -> Results:
    tables = [[to_host_array(table) for table in chunk[:table_count]] for chunk in row_buffer.iterate_tables()]
    return list(map(np.concatenate, zip(*tables, strict=True)))


def _run_launches(backend: Any, family: Family, device: torch.device) -> Results:
    results: Results = []
    for spec, layout, arrays in _make_probe_batches(family):
        tensors, counter_buffer = _upload_inputs(arrays, device), CounterBuffer(spec.size)
        row_output, row_buffer = _make_row_outputs(counter_buffer, spec.row_spec.body_size)
        destination = {"make_score_append_kernel": row_buffer, "make_row_count_kernel": row_output}.get(
            family.kernel, counter_buffer
        )
        launch = getattr(backend, family.kernel)(spec, layout)
        launch(tensors, destination, None, transaction := Transaction())
        if family.is_fast_launch and backend is cuda and (fast_path := launch.get_fast_path(tensors)):
            launch = fast_path.launch_batch
        # The second launch checks that the first one reset its scratch memory.
        launch(tensors, destination, None, transaction)
        transaction.commit()
        results += (
            counter_buffer.compute_total(),
            row_buffer.header.compute_total(),
            *_read_rows(row_buffer, 3 if destination is row_buffer else 1),
        )
    return results


def _run_class_indices(backend: Any, family: Family, device: torch.device) -> Results:
    spec, layout, arrays = _make_probe_batches(family)[0]
    truth, predicted = map(
        to_host_array, backend.make_class_index_kernel(spec, layout)(_upload_inputs(arrays, device), False)
    )
    return [truth, np.where(truth >= 0, predicted, 0)]


def _run_pair(backend: Any, family: Family, device: torch.device) -> Results:
    """The portable back end has no such kernel, so the expected tables are counted from its classes."""
    spec, layout, arrays = _make_probe_batches(family)[0]
    layout, batch_a = layout._replace(weight=None), _upload_inputs(arrays[:2], device)
    batch_b, decider = (1 - batch_a[0], *batch_a[1:]), backend.make_class_index_kernel(spec, layout)
    joint_spec = CountSpec(Labels(spec.target.size), Labels(spec.width**2), columns=spec.columns)
    counter_buffers = [
        CounterBuffer(buffer_spec.size) for buffer_spec in (spec, spec, CountSpec(Labels(1), Labels(4)), joint_spec)
    ]
    if backend.try_count_pair((decider, decider), batch_a, batch_b, counter_buffers, transaction := Transaction()):
        transaction.commit()
        *bodies, table = (get_body(counter_buffer.compute_total()) for counter_buffer in counter_buffers)
        return [*bodies, table[: joint_spec.table_size]]
    for batch, counter_buffer in zip((batch_a, batch_b), counter_buffers, strict=False):
        backend.make_count_kernel(spec, layout)(batch, counter_buffer, None, transaction)
    transaction.commit()
    class_indices = *decider(batch_a, False), decider(batch_b, False).predicted
    truth, predicted_a, predicted_b = (
        to_host_array(classes).reshape(-1, spec.columns or 1) for classes in class_indices
    )
    is_valid, column_offsets = truth >= 0, np.arange(truth.shape[1]) * joint_spec.column_stride
    outcomes = 2 * (is_valid & (predicted_a != truth)).any(1) + (is_valid & (predicted_b != truth)).any(1)
    counter_indices = column_offsets + (truth * spec.width + predicted_a) * spec.width + predicted_b
    tables = (
        np.bincount(outcomes[is_valid.any(1)], minlength=4),
        np.bincount(counter_indices[is_valid], minlength=joint_spec.table_size),
    )
    return [*(get_body(counter_buffer.compute_total()) for counter_buffer in counter_buffers[:2]), *tables]


def _run_spans(backend: Any, family: Family, device: torch.device) -> Results:
    """IOB2 tags of two types, in sentences longer than one step of the kernel, with ignored tokens."""
    grammar = Grammar(np.array([NO_ENTITY, (0, 0, -2, 1, 1), (0, 0, 0, 0, 1), (1, 1, -2, 1, 1), (1, 1, 1, 0, 1)]), 2)
    rng, counter_buffer, transaction = np.random.default_rng(0), CounterBuffer(grammar.spec.size), Transaction()
    truth, noise = rng.integers(-1, 5, (3, 70), np.int32), rng.integers(0, 5, (3, 70), np.int32)
    class_indices = ClassIndices(*_upload_inputs([truth, np.where(truth > noise, truth, noise)], device)[:2])
    row_output, row_buffer = _make_row_outputs(counter_buffer, grammar.spec.body_size)
    if family.kernel == "count_spans":
        backend.count_spans(counter_buffer, grammar, class_indices, None, None, transaction)
    else:
        span_rows.count_span_rows(row_output, grammar, class_indices, None, None, transaction, backend)
    transaction.commit()
    return [counter_buffer.compute_total(), *_read_rows(row_buffer, 1)]


def _run_mean(backend: Any, family: Family, device: torch.device) -> Results:
    rng, counter_buffer = (
        np.random.default_rng(0),
        CounterBuffer(CountSpec(Labels(1), Labels(2)).size, is_floating=True),
    )
    values, weight = _upload_inputs([rng.random(1100, np.float32) for _ in range(2)], device)[:2]
    if family.is_fast_launch and (fast_path := backend.find_mean_fast_path((values, weight, None), None, device)):
        cursor = counter_buffer.get_cursor(device, torch.float64)
        fast_path.run_requests(fast_path, values, None, weight, None, 0, cursor.address, False)
    else:
        backend.add_mean(counter_buffer, values, weight, transaction := Transaction())
        transaction.commit()
    return [get_body(counter_buffer.compute_total())]


def _run_ranking(backend: Any, family: Family, device: torch.device) -> Results:
    rng = np.random.default_rng(0)
    arrays: list[Array] = [rng.integers(20, size=(300, 3)).astype(np.float32), rng.integers(-1, 2, (300, 3), np.int8)]
    table = to_host_array(backend.sum_areas(*_upload_inputs(arrays, device)[:3], 1.0, False))
    numerators = table[[ranking.AP_NUMERATOR, ranking.ROC_NUMERATOR]]
    return [numerators / table[[ranking.AP_DENOMINATOR, ranking.ROC_DENOMINATOR]], table[ranking.POSITIVES]]


def _run_scoring(backend: Any, family: Family, device: torch.device) -> Results:
    """Return the totals after two batches, and the macro recall of one batch."""
    spec, layout, arrays = _make_planar_batch()
    tensors, counter_buffer, launch = (
        _upload_inputs(arrays, device),
        CounterBuffer(spec.size),
        backend.make_count_kernel(spec, layout),
    )
    for _ in range(1 if backend is cuda else 2):
        launch(tensors, counter_buffer, None, transaction := Transaction())
        transaction.commit()
    if backend is not cuda:
        matrix = CounterView(spec, get_body(counter_buffer.compute_total())).matrix
        return [counter_buffer.compute_total(), (matrix.diagonal() / matrix.sum(1)).mean()]
    recall = LinearScore((1, 0, 0, 0), (1, 0, 1, 0), 0.0, Averaging.MACRO, 15)
    fused_step = import_module_once(f"{__package__}.fast_steps").FusedStep(
        spec, [launch.get_fast_path(tensors)], 1, [recall]
    )
    values = fused_step.run_batch(*tensors[:2], [*fused_step.metric_templates, *tensors, 0, counter_buffer, False])
    return [counter_buffer.compute_total(), *values]


_PROBE_RUNNERS: dict[str, Callable[[Any, Family, torch.device], Results]] = {
    **dict.fromkeys(
        ("make_count_kernel", "make_score_append_kernel", "make_row_count_kernel", "make_calibration_kernel"),
        _run_launches,
    ),
    **dict.fromkeys(("count_spans", "try_count_span_rows"), _run_spans),
    "make_class_index_kernel": _run_class_indices,
    "try_count_pair": _run_pair,
    "add_mean": _run_mean,
    "sum_areas": _run_ranking,
    "finish_step": _run_scoring,
}


def _make_probe_batches(family: Family) -> list[ProbeBatch]:
    spec, layout, arrays = (
        _make_planar_batch()
        if family.task == "multiclass"
        else _make_thresholded_batch(4 * (family.task == "multilabel"))
    )
    if family.kernel == "make_calibration_kernel":
        spec = replace(spec, calibration=CalibrationSpec(7, logits=True))
    elif family.bins:
        spec, layout = (
            replace(spec, bins=Bins(family.bins.probabilities, shift=10)),
            layout._replace(rule=PredictionRule.BIN),
        )
    elif family.row_factors:  # Each formula has six factors, and four sums in two units. One more sum counts the rows.
        spec = replace(spec, row_factors=family.row_factors, extra_counter_count=8 * len(family.row_factors) // 6 + 2)
    return [
        (spec, layout, arrays),
        *([_make_long_row_batch()] if family[:2] == ("make_count_kernel", "multiclass") else []),
    ]


def _make_planar_batch() -> ProbeBatch:
    """Return a probe of vector loads along the samples and the histogram, with ties, NaN and invalid labels."""
    rng, labels = np.random.default_rng(0), Labels(5, ignore=-1)
    scores, target = rng.integers(4, size=(2, 5, 300)).astype(np.float32), rng.integers(-1, 6, (2, 300))
    scores[0, 2, :9] = np.nan
    preds = Operand(torch.float32, (1500, 1), 300, roles=(0, CLASS_AXIS, 1))
    layout = BatchLayout(
        PredictionRule.ARGMAX, (2, 300), preds, Operand(torch.int64, (300, 1), 0, labels, (0, 1)), None, None
    )
    return CountSpec(labels, Labels(5)), layout, [scores, target]


def _make_long_row_batch() -> ProbeBatch:
    """Return a top-k probe with rows of odd length that are split across programs."""
    rng, labels = np.random.default_rng(0), Labels(8001)
    scores = rng.random((3, labels.size), np.float32)
    target = scores.argsort()[range(3), [-1, -2, -9]]  # correct, within the top 2, and wrong
    preds = Operand(torch.float32, (labels.size,), 1, roles=(0, CLASS_AXIS))
    layout = BatchLayout(PredictionRule.ARGMAX, (3,), preds, Operand(torch.int64, (1,), 0, labels, (0,)), None, None)
    return CountSpec(labels, labels, matrix=False, top_k=(2,)), layout, [scores, target]


def _make_thresholded_batch(column_count: int) -> ProbeBatch:
    """Return a thresholded probe whose weights sum exactly in any order. It is binary if `column_count` is 0."""
    rng, labels, shape = np.random.default_rng(0), Labels(2), (300, column_count) if column_count else (300,)
    arrays: list[Array] = [rng.random(shape, np.float32), rng.integers(2, size=shape), rng.integers(8, size=300) / 4]
    preds = Operand(torch.float32, (column_count or 1,), len(shape) - 1, roles=(0, CLASS_AXIS)[: len(shape)])
    target, weight = preds._replace(dtype=torch.int64, labels=labels), Operand(torch.float64, (1,), roles=(0,))
    spec = CountSpec(labels, labels, threshold_spec=ThresholdSpec((0.5,), 0, 1), columns=column_count)
    return spec, BatchLayout(PredictionRule.THRESHOLD, (300,), preds, target, weight, None), arrays


@contextmanager
def _allow_synchronization(device: torch.device) -> Iterator[None]:
    """Disable torch's sync debug mode, so that the probe's synchronization does not fail the kernel family."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
