"""End-to-end updates on the CUDA back end match the portable back end, with a bounded launch count.

Without a GPU the kernels run in Triton's interpreter.
"""

import math

import numpy as np
import pytest
import torch

import streammetrics as sm
from streammetrics.kernels.spec import HEADER_SIZE
from tests.gpu import HAS_GPU, OperationLog
from tests.kernels.triton_inputs import (
    make_exact_weights,
    make_scores_and_labels,
    seed_torch,  # noqa: F401
    to_device,
    to_misaligned_layout,
    to_planar_layout,
)
from tests.kinds import ACCUMULATOR_FACTORIES, TAGS, make_update_arguments

pytest.importorskip("triton", minversion="3.6")
pytest.importorskip("streammetrics.kernels.cuda.compiling")
pytestmark = [pytest.mark.gpu] * HAS_GPU
SKIP_INVALID_OPTIONS = {"ignore_index": -1, "on_invalid": "skip"}


@pytest.fixture
def assert_backends_match(monkeypatch):
    """Return a function that compares both back ends' state after two updates. `Paired` uses only its first header."""

    def collect_state(backend_name, make_metric, arguments, keywords):
        monkeypatch.setenv("STREAMMETRICS_BACKEND", backend_name)
        metric = make_metric()
        for _ in range(2):
            metric.update(*arguments, **keywords)
        first_snapshot, *other_snapshots = metric._local_states[0].store.take_snapshot()
        return [
            first_snapshot.counts,
            *first_snapshot.tables,
            *(snapshot.counts[HEADER_SIZE:] for snapshot in other_snapshots),
        ]

    def compare_backends(make_metric, *arguments, rtol=0, unused_counter_count=0, **keywords):
        actual, expected = (
            collect_state(backend_name, make_metric, arguments, keywords) for backend_name in ("cuda", "portable")
        )
        actual[-1], expected[-1] = (
            last_array[: len(last_array) - unused_counter_count] for last_array in (actual[-1], expected[-1])
        )
        for actual_array, expected_array in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_array, expected_array, rtol=rtol, atol=0, strict=True)

    return compare_backends


CLASS_SCORE_CASES = [
    (to_device, (301,), 3, torch.float32),
    (to_misaligned_layout, (3, 20), 33, torch.bfloat16),
    (to_planar_layout, (2, 36), 5, torch.float64),
    (to_device, (6,), 8003, torch.float32),  # Each row is split among several programs.
]


def make_probabilities_and_labels(shape, class_count, dtype):
    """Some rows have a NaN, a value below 0, or a sum that is not 1."""
    scores, target = make_scores_and_labels(shape, class_count, dtype)
    probabilities = scores.double().softmax(-1).to(dtype).view(-1, class_count)
    probabilities[3, -1], probabilities[4] = -0.02, probabilities[4] / 2
    return probabilities.view(scores.shape), target


def make_multilabel_batch(shape, column_count):
    """Return mostly exact-match rows, with one fully ignored row and one invalid score."""
    target = torch.randint(-1, 2, (math.prod(shape), column_count))
    scores = torch.where(torch.rand(target.shape) < 0.5 / column_count, 1 - target, target).clamp(0, 1) * 0.8 + 0.1
    target[0], scores[1, -1] = -1, 7
    return scores.view(*shape, -1), target.view(*shape, -1)


@pytest.mark.parametrize(("to_layout", "shape", "class_count", "dtype"), CLASS_SCORE_CASES)
@pytest.mark.parametrize("score_type", ["logits", "probabilities"])
def test_multiclass_curves_and_calibration(assert_backends_match, to_layout, shape, class_count, dtype, score_type):
    scores, target = (make_scores_and_labels if score_type == "logits" else make_probabilities_and_labels)(
        shape, class_count, dtype
    )
    inputs, weight = (
        (to_layout(scores), to_device(target)),
        make_exact_weights(*shape) if score_type == "logits" else None,
    )
    settings = {"scores": score_type, "class_dim": -1, **SKIP_INVALID_OPTIONS}
    assert_backends_match(lambda: sm.MulticlassCurves(class_count, **settings), *inputs, weight=weight)
    assert_backends_match(
        lambda: sm.MulticlassCalibration(class_count, bins=7, **settings), *inputs, weight=weight, rtol=1e-5
    )


def test_integer_probabilities_out_of_range(assert_backends_match):
    scores = torch.nn.functional.one_hot(torch.arange(4), 4100)
    scores[1, 4000], scores[2, 5] = 2, -1
    assert_backends_match(
        lambda: sm.MulticlassCurves(4100, **SKIP_INVALID_OPTIONS), to_device(scores), to_device(torch.arange(4))
    )


@pytest.mark.parametrize("score_type", ["logits", "probabilities"])
@pytest.mark.parametrize(("dtype", "bin_count"), [(torch.float32, 10), (torch.float64, 1000), (torch.float16, 1)])
def test_binary_curves_and_calibration(assert_backends_match, score_type, dtype, bin_count):
    edges = torch.linspace(0, 1, 11, dtype=dtype)
    extremes = torch.tensor([math.nan, math.inf, -math.inf, 40, -40, 1.0001], dtype=dtype)
    scores = to_device(torch.cat([edges, edges * (1 - torch.finfo(dtype).eps), extremes, torch.rand(1100).to(dtype)]))
    target, weight = to_device(torch.randint(-1, 3, scores.shape)), make_exact_weights(len(scores))
    for preds in [scores, torch.stack([1 - scores, scores], 1)][: 1 + (bin_count == 10)]:
        assert_backends_match(
            lambda: sm.BinaryCurves(scores=score_type, **SKIP_INVALID_OPTIONS), preds, target, weight=weight
        )
        assert_backends_match(
            lambda: sm.BinaryCalibration(scores=score_type, bins=bin_count, **SKIP_INVALID_OPTIONS),
            preds,
            target,
            rtol=1e-9,
        )


def test_small_log_loss_retains_relative_precision(assert_backends_match):
    assert_backends_match(
        lambda: sm.BinaryCalibration(scores="logits"), to_device(torch.tensor([30.0])), [1], rtol=1e-9
    )
    assert_backends_match(
        lambda: sm.MulticlassCalibration(2, scores="logits"), to_device(torch.tensor([[0, 45.0]])), [1], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("to_layout", "shape", "column_count"),
    [(to_device, (99,), 7), (to_planar_layout, (2, 48), 5), (to_device, (6,), 2600)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_multilabel_curves_and_paired(assert_backends_match, to_layout, shape, column_count, weighted):
    scores, target = make_multilabel_batch(shape, column_count)
    other_scores = torch.where(torch.rand(scores.shape) < 0.5 / column_count, 1 - scores, scores).half()
    other_scores.view(-1)[-1] = math.nan
    weight = make_exact_weights(*shape, column_count) if weighted else None
    settings = {"class_dim": -1, **SKIP_INVALID_OPTIONS}
    assert_backends_match(
        lambda: sm.MultilabelCurves(column_count, **settings), to_layout(scores), to_layout(target), weight=weight
    )
    settings["on_invalid"] = "wrong" if weighted else "skip"
    inputs = to_device(other_scores), to_layout(scores), to_layout(target)
    # The joint table ends with two exact-match counters, which `Paired` does not use.
    assert_backends_match(
        lambda: sm.Paired(sm.Multilabel(column_count, **settings)), *inputs, weight=weight, unused_counter_count=2
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(99, 7), (40, 1), (6, 2600)])
@pytest.mark.parametrize("on_invalid", ["skip", "wrong"])
def test_multilabel_per_sample_scores(assert_backends_match, row_count, column_count, on_invalid):
    scores, target = map(to_device, make_multilabel_batch((row_count,), column_count))
    scores[2:4], target[3], scores[4, 0] = 0.1, 0, math.nan
    weight = make_exact_weights(row_count, column_count) if on_invalid == "wrong" else None
    settings = SKIP_INVALID_OPTIONS | {"on_invalid": on_invalid, "per_sample": True}
    assert_backends_match(lambda: sm.Multilabel(column_count, **settings), scores, target, weight=weight)


@pytest.mark.parametrize(("to_layout", "shape", "class_count", "dtype"), CLASS_SCORE_CASES)
@pytest.mark.parametrize("uses_options", [False, True])
def test_paired_multiclass(assert_backends_match, to_layout, shape, class_count, dtype, uses_options):
    scores, target = make_scores_and_labels(shape, class_count, dtype)
    other_scores = scores.float() + torch.randn(scores.shape)
    other_scores.view(-1, class_count)[4] = math.nan
    settings = {"class_dim": -1, **SKIP_INVALID_OPTIONS} | ({"top_k": 2, "on_invalid": "wrong"} if uses_options else {})
    inputs = (
        to_device(other_scores if uses_options else other_scores.argmax(-1) - 1),
        to_layout(scores),
        to_device(target),
    )
    assert_backends_match(
        lambda: sm.Paired(sm.Multiclass(class_count, **settings)),
        *inputs,
        weight=make_exact_weights(*shape) if uses_options else None,
    )


@pytest.mark.parametrize(
    ("to_layout", "shape", "class_count"),
    [(to_device, (70,), 3), (to_planar_layout, (3, 2, 20), 7), (to_device, (2, 3), 8003)],
)
@pytest.mark.parametrize("uses_options", [False, True])
def test_per_case_multiclass(assert_backends_match, to_layout, shape, class_count, uses_options):
    scores, target = make_scores_and_labels(shape, class_count, torch.float32)
    settings = {"class_dim": -1, **SKIP_INVALID_OPTIONS} | ({"top_k": 2, "on_invalid": "wrong"} if uses_options else {})
    weight = make_exact_weights(*shape[: 1 if class_count == 7 else None]) if uses_options else None
    assert_backends_match(
        lambda: sm.PerCase(sm.Multiclass(class_count, **settings)), to_layout(scores), to_device(target), weight=weight
    )


@pytest.mark.parametrize(
    ("to_layout", "shape", "column_count"),
    [(to_device, (99,), 7), (to_planar_layout, (2, 400), 3), (to_device, (4,), 2600)],
)
def test_per_case_multilabel(assert_backends_match, to_layout, shape, column_count):
    scores, target = map(to_layout, make_multilabel_batch(shape, column_count))
    weight = make_exact_weights(*shape, column_count) if column_count == 7 else None
    assert_backends_match(
        lambda: sm.PerCase(sm.Multilabel(column_count, class_dim=-1, **SKIP_INVALID_OPTIONS)),
        scores,
        target,
        weight=weight,
    )


@pytest.mark.parametrize("wrap_metric", [lambda inner_metric: inner_metric, sm.PerCase])
@pytest.mark.parametrize("scheme", [None, "IOB2"])
def test_spans_and_ignored_runs_longer_than_a_block(assert_backends_match, wrap_metric, scheme):
    target = torch.randint(-1, len(TAGS) + 1, (4, 192))
    target[0, 10], target[0, 11:150], target[1, 30:170], target[2], target[3, -2:] = 1, 2, -1, -1, 3
    target[1, 29], target[1, 170] = 3, 4
    preds = torch.where(torch.rand(target.shape) < 0.95, target, target.flip(1)).clamp(0, len(TAGS) - 1)
    preds[0, 10:150] = target[0, 10:150]
    assert_backends_match(
        lambda: wrap_metric(sm.Spans(TAGS, scheme=scheme, **SKIP_INVALID_OPTIONS)), to_device(preds), to_device(target)
    )
    ragged = (
        [row[:length] for row, length in zip(to_device(tag_ids), (192, 0, 1, 64), strict=True)]
        for tag_ids in (preds, target)
    )
    assert_backends_match(
        lambda: wrap_metric(sm.Spans(TAGS, scheme=scheme, **SKIP_INVALID_OPTIONS)),
        *ragged,
        weight=to_device(torch.tensor([0.5, 1, math.inf, 3])),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float64])
def test_mean_of_each_dtype(assert_backends_match, dtype):
    values = to_device(torch.randint(8, (3, 700)).to(dtype))
    assert_backends_match(sm.Mean, values)
    assert_backends_match(sm.Mean, to_misaligned_layout(values)[:, 1:].T, weight=make_exact_weights(699).abs())


OPERATION_LIMITED_KINDS = ("curves", "calibration", "spans", "mean", "paired", "cases")


@pytest.mark.skipif(HAS_GPU, reason="counts the interpreter's launches")
@pytest.mark.parametrize(
    "metric_kind",
    [
        name
        for name in ACCUMULATOR_FACTORIES
        if any(word in name for word in OPERATION_LIMITED_KINDS)
        and "grouped" not in name
        and "paired cases" not in name
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_update_runs_at_most_four_operations(monkeypatch, metric_kind, weighted):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setenv("STREAMMETRICS_BACKEND", "cuda")
    operations, metric = OperationLog(), ACCUMULATOR_FACTORIES[metric_kind]()
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: operations.names.append(kernel.__name__))
    arguments, keywords = make_update_arguments(metric_kind, range(4), weighted)
    keywords.pop("ids", None)
    metric.update(*arguments, **keywords)
    operations.names.clear()
    with operations:
        metric.update(*arguments, **keywords)
    assert 1 <= len(operations.names) <= 4, operations.names
