"""The Triton kernels against the portable back end, on shapes that cover each code path.

Without a GPU they run in Triton's interpreter.
"""

import math
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch

from streammetrics.kernels import portable
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.spec import BatchLayout, CountSpec, Labels, Operand, PredictionRule, ThresholdSpec
from streammetrics.kernels.transaction import Transaction
from tests.gpu import DEVICE, HAS_GPU, require_gpu
from tests.kernels.triton_inputs import (
    make_exact_weights,
    make_scores_and_labels,
    seed_torch,  # noqa: F401
    to_device,
    to_misaligned_layout,
    to_planar_layout,
)

triton = pytest.importorskip("triton", minversion="3.6")
cuda = pytest.importorskip("streammetrics.kernels.cuda")

pytestmark = [pytest.mark.gpu] * HAS_GPU
BINARY_LABELS = Labels(2, ignore=-1)


def make_batch_layout(spec, rule, shape, tensors, **options):
    """Each tensor has the axes of `shape`, and then any classes."""
    label_specs = spec.preds if rule is PredictionRule.LABEL else None, spec.target, None, spec.groups
    operands = [
        None
        if tensor is None
        else Operand(
            tensor.dtype, tensor.stride()[: len(shape)], tensor.stride(-1) * (tensor.ndim > len(shape)), operand_labels
        )
        for tensor, operand_labels in zip(tensors, label_specs, strict=True)
    ]
    return BatchLayout(rule, shape, *operands, **options)


def run_count_kernel(launch, tensors, counter_buffer):
    transaction = Transaction()
    launch(tensors, counter_buffer, None, transaction)
    transaction.commit()
    return counter_buffer


def assert_backends_match(spec, rule, shape, preds, target, weight=None, groups=None, **options):
    tensors = preds, target, weight, groups
    layout = make_batch_layout(spec, rule, shape, tensors, **options)
    actual, expected = (
        run_count_kernel(
            backend_module.make_count_kernel(spec, layout), tensors, CounterBuffer(spec.size)
        ).compute_total()
        for backend_module in (cuda, portable)
    )
    np.testing.assert_array_equal(actual, expected)


CLASS_SCORE_CASES = [
    (to_device, (301,), 3, torch.float32),
    (to_device, (3, 50), 10, torch.bfloat16),
    (to_device, (70,), 40, torch.int8),
    (to_misaligned_layout, (70,), 33, torch.float16),
    (to_planar_layout, (2, 20, 16), 21, torch.float32),
    (to_planar_layout, (3, 47), 5, torch.float64),
    # Each of these rows is split among several programs.
    (to_device, (6,), 8003, torch.float32),
    (to_device, (6,), 4100, torch.int64),
    (to_planar_layout, (2, 36), 130, torch.float32),
]


@pytest.mark.parametrize(("to_layout", "shape", "class_count", "dtype"), CLASS_SCORE_CASES)
@pytest.mark.parametrize("uses_options", [False, True])
def test_argmax_of_class_scores(to_layout, shape, class_count, dtype, uses_options):
    scores, target = make_scores_and_labels(shape, class_count, dtype)
    spec, weight_and_groups = (
        CountSpec(Labels(class_count, ignore=-1), Labels(class_count), matrix=class_count < 200),
        (),
    )
    if uses_options:
        spec = replace(spec, top_k=(2,), groups=Labels(2, values=(2, 0)), unanswered=True)
        weight_and_groups = make_exact_weights(*shape), torch.randint(3, shape, device=DEVICE)
    assert_backends_match(spec, PredictionRule.ARGMAX, shape, to_layout(scores), to_device(target), *weight_and_groups)


@pytest.mark.parametrize(("to_layout", "shape", "class_count", "dtype"), CLASS_SCORE_CASES[::2])
@pytest.mark.parametrize("is_soft", [False, True])
def test_one_hot_and_soft_targets(to_layout, shape, class_count, dtype, is_soft):
    scores, labels = make_scores_and_labels(shape, class_count, dtype)
    target = torch.nn.functional.one_hot(labels.flatten() % class_count, class_count)
    target = target * 0.75 + 0.25 / class_count if is_soft else target
    target[1], target[2] = -1, 0  # an ignored row, and a row that sums to 0
    target[3, 0], target[3, -1] = target[3, 0] + 2, target[3, -1] - 2  # sums to 1 with a negative element
    spec = CountSpec(
        Labels(class_count, ignore=-1), Labels(class_count), matrix=class_count < 200, top_k=(2,) * is_soft
    )
    target = (to_layout if is_soft else to_device)(target.view(scores.shape))
    assert_backends_match(spec, PredictionRule.ARGMAX, shape, to_layout(scores), target, one_hot=True)
    assert_backends_match(
        replace(spec, target=Labels(class_count, ignore=1)),
        PredictionRule.ARGMAX,
        shape,
        to_layout(scores),
        target,
        one_hot=True,
    )


@pytest.mark.parametrize(("to_layout", "shape", "class_count", "dtype"), CLASS_SCORE_CASES[::2])
def test_one_hot_targets_with_label_preds(to_layout, shape, class_count, dtype):
    labels = torch.randint(class_count, shape)
    target = to_layout(torch.nn.functional.one_hot(labels, class_count).to(dtype))
    spec = CountSpec(Labels(class_count, ignore=-1), Labels(class_count), matrix=class_count < 200)
    assert_backends_match(
        spec, PredictionRule.LABEL, shape, to_device(labels.clamp(max=class_count - 2)), target, one_hot=True
    )


@pytest.mark.parametrize(
    ("to_layout", "shape"), [(to_device, (301,)), (to_planar_layout, (2, 40)), (to_planar_layout, (2, 7))]
)
@pytest.mark.parametrize(
    "threshold_spec", [ThresholdSpec((0.5,), 0, 1, unit="probabilities"), ThresholdSpec((0.0,), unit="logits")]
)
def test_two_column_binary_inputs(to_layout, shape, threshold_spec):
    spec, scores = (
        CountSpec(BINARY_LABELS, Labels(2), threshold_spec=threshold_spec),
        to_layout(torch.rand(*shape, 2).half() * 1.1),
    )
    target = torch.randint(2, shape, device=DEVICE)
    one_hot = torch.nn.functional.one_hot(target, 2)
    assert_backends_match(spec, PredictionRule.THRESHOLD, shape, scores, target, two_columns=True)
    assert_backends_match(
        spec, PredictionRule.THRESHOLD, shape, scores, to_layout(one_hot), two_columns=True, one_hot=True
    )
    assert_backends_match(spec, PredictionRule.THRESHOLD, shape, scores[..., 1], to_layout(one_hot), one_hot=True)
    assert_backends_match(spec, PredictionRule.LABEL, shape, to_layout(one_hot), target.flip(0), two_columns=True)


@pytest.mark.parametrize("class_count", [2, 20, 64, 1100])  # a program sums all counters, the diagonal, or none
@pytest.mark.parametrize("weighted", [False, True])
def test_label_preds_with_groups(class_count, weighted):
    target = torch.randint(-1, class_count + 1, (1501,), device=DEVICE)
    preds = torch.where(torch.rand(1501, device=DEVICE) < 0.7, target, target.flip(0)).short()
    spec = CountSpec(Labels(class_count, ignore=-1), Labels(class_count), matrix=class_count < 200, groups=Labels(2))
    groups = torch.randint(2, (1501,), device=DEVICE).bool()
    assert_backends_match(
        spec, PredictionRule.LABEL, (1501,), preds, target, make_exact_weights(1501) if weighted else None, groups
    )


@pytest.mark.parametrize(
    ("to_layout", "shape", "column_count"),
    [(to_device, (40,), 100), (to_device, (99,), 7), (to_planar_layout, (2, 48), 5), (to_device, (4,), 2600)],
)
@pytest.mark.parametrize("uses_options", [False, True])
def test_multilabel_counts_and_exact_match(to_layout, shape, column_count, uses_options):
    target = torch.randint(-1, 2, (math.prod(shape), column_count))
    scores = target.clamp(min=0).float()
    target[1, 0], scores[1, 0], target[2, -1], scores[2, -1], scores[3, 1] = 1, 0, 0, 1, 7
    spec, weight_and_groups = (
        CountSpec(BINARY_LABELS, Labels(2), threshold_spec=ThresholdSpec((0.5,), 0, 1), columns=column_count),
        (),
    )
    if uses_options:
        spec = replace(spec, groups=Labels(2))
        weight_and_groups = make_exact_weights(*shape, column_count), torch.randint(2, shape, device=DEVICE)
    assert_backends_match(
        spec,
        PredictionRule.THRESHOLD,
        shape,
        to_layout(scores.view(*shape, -1)),
        to_layout(target.view(*shape, -1)),
        *weight_and_groups,
    )


def test_backend_probe_rejects_old_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1+git0a1b2c3")
    with pytest.raises(RuntimeError, match=r"3\.6 or later"):
        import_module("streammetrics.kernels.cuda.guard").get_backend.__wrapped__(DEVICE)


@require_gpu
def test_split_rows_on_concurrent_streams_and_cuda_graph():
    """Run many concurrent launches, because a race in the cross-program reduction is intermittent."""
    spec = CountSpec(Labels(50_257, ignore=-1), Labels(50_257), matrix=False, top_k=(2,))
    batches = [(*map(to_device, make_scores_and_labels((32,), 50_257, torch.float32)), None, None) for _ in range(2)]
    layout = make_batch_layout(spec, PredictionRule.ARGMAX, (32,), batches[0])
    launch, actual, expected = cuda.make_count_kernel(spec, layout), CounterBuffer(spec.size), CounterBuffer(spec.size)
    for batch in batches:
        run_count_kernel(launch, batch, actual)
        run_count_kernel(portable.make_count_kernel(spec, layout), batch, expected)
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(2)]
    with torch.cuda.graph(graph):
        for batch in batches:
            run_count_kernel(launch, batch, actual)
    torch.cuda.synchronize()
    for _ in range(500):
        with torch.cuda.stream(streams[0]):
            graph.replay()
        for batch in batches:
            run_count_kernel(launch, batch, actual)
            with torch.cuda.stream(streams[1]):
                run_count_kernel(launch, batch, actual)
    np.testing.assert_array_equal(actual.compute_total(), expected.compute_total() * 1501)
