"""Repeated GPU updates launch from compiled host code, and must match the portable back end."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

import streammetrics as sm
from streammetrics import compat
from tests.gpu import DEVICE, NEEDS_DRIVER, OperationLog, move_batch, record_launches
from tests.helpers import assert_close, choose_random, randomize_strides, to_tensor
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_update_arguments

pytestmark = [*NEEDS_DRIVER, pytest.mark.filterwarnings("ignore:The scores were binned")]


@pytest.fixture
def assert_backends_match(monkeypatch):
    """Return a function that runs its argument on the Triton and portable back ends, and compares the outputs."""

    def compare_backends(function, tolerance=1e-12):
        actual = function()
        with monkeypatch.context() as patch:
            patch.setenv("STREAMMETRICS_BACKEND", "portable")
            assert_close(actual, function(), tolerance)

    torch.manual_seed(0)
    return compare_backends


@contextmanager
def forbid_slow_path(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("streammetrics.kernels.transaction.Transaction.commit")
        yield


def make_logits(row_count, class_count=7, *spatial_shape):
    scores = torch.randn(row_count, class_count, *spatial_shape, device=DEVICE)
    return scores, torch.randint(class_count, (row_count, *spatial_shape), device=DEVICE)


def make_probabilities(*shape):
    return torch.rand(shape, device=DEVICE), torch.randint(2, shape, device=DEVICE)


def make_compat_collection():
    metric_classes = (
        compat.MulticlassAccuracy,
        compat.MulticlassPrecision,
        compat.MulticlassRecall,
        compat.MulticlassF1Score,
    )
    return compat.MetricCollection([metric_class(7) for metric_class in metric_classes])


def make_collection(**members):
    return sm.Collection({"class": sm.Multiclass(7), "loss": sm.Mean(), **members})


def make_loss(*shape):
    return torch.rand(shape, device=DEVICE)


# Each value is (update factory, input factory taking row_count, expected launch count, expected torch operation count).
FAST_PATH_CASES = {
    "classifier": (lambda: sm.Multiclass(7).update, lambda row_count: (make_logits(row_count), {}), 1, 0),
    "window": (lambda: sm.Window(sm.Multiclass(7), 20).update, lambda row_count: (make_logits(row_count), {}), 1, 0),
    "mean": (lambda: sm.Mean().update, lambda row_count: ([make_loss()], {"weight": row_count}), 1, 0),
    "curves": (lambda: sm.BinaryCurves().update, lambda row_count: (make_probabilities(row_count), {}), 1, 0),
    "window of curves": (
        lambda: sm.Window(sm.BinaryCurves(), 3).update,
        lambda row_count: (make_probabilities(row_count), {}),
        1,
        0,
    ),
    "compat AUROC": (lambda: compat.BinaryAUROC().update, lambda row_count: (make_probabilities(row_count), {}), 2, 0),
    "collection": (
        lambda: make_collection().update,
        lambda row_count: (make_logits(row_count), {"loss": make_loss(row_count)}),
        2,
        0,
    ),
    "collection of four": (
        lambda: (
            make_collection(
                curves=sm.MulticlassCurves(7, scores="logits"), calibration=sm.MulticlassCalibration(7, scores="logits")
            ).update
        ),
        lambda row_count: (make_logits(row_count), {"loss": make_loss()}),
        4,
        0,
    ),
    "compat collection": (
        lambda: make_compat_collection().update,
        lambda row_count: (make_logits(row_count), {}),
        2,
        0,
    ),
    "compat collection's forward": (make_compat_collection, lambda row_count: (make_logits(row_count), {}), 2, 2),
    "compat forward": (lambda: compat.MulticlassF1Score(7), lambda row_count: (make_logits(row_count), {}), 2, 1),
    "compat binary forward": (compat.BinaryF1Score, lambda row_count: (make_probabilities(row_count), {}), 3, 1),
    "grouped curves": (
        lambda: sm.Grouped(sm.BinaryCurves(), 9).update,
        lambda row_count: (make_probabilities(row_count), {"groups": torch.randint(9, (row_count,), device=DEVICE)}),
        1,
        0,
    ),
    "per_sample": (
        lambda: sm.Multilabel(7, per_sample=True).update,
        lambda row_count: (make_probabilities(row_count, 7), {}),
        1,
        0,
    ),
}


@pytest.mark.parametrize("name", FAST_PATH_CASES)
def test_new_batch_size_uses_fast_path(name, monkeypatch):
    make_update, make_inputs, launch_count, operation_count = FAST_PATH_CASES[name]
    update_metric = make_update()
    for row_count in (12, 12, 12, 11):
        arguments, keywords = make_inputs(row_count)
        update_metric(*arguments, **keywords)
    arguments, keywords = make_inputs(33)
    with record_launches() as launches, forbid_slow_path(monkeypatch), OperationLog() as operations:
        update_metric(*arguments, **keywords)
    assert (len(launches), len(operations.names)) == (launch_count, operation_count), (launches, operations.names)


FAST_PATH_KINDS = ["binary", "no matrix", "multilabel", "binary bins", "grouped multilabel", "window", "mean"]
FAST_PATH_KINDS += [
    "plain collection",
    "window of multiclass curves",
    "grouped multiclass curves",
    "binary calibration",
]


@pytest.mark.parametrize("metric_kind", FAST_PATH_KINDS)
@pytest.mark.parametrize("weighted", [False, True])
def test_epochs_with_sampler_padding(assert_backends_match, metric_kind, weighted):
    def run_epochs():
        metric, sampler, outputs = (
            ACCUMULATOR_FACTORIES[metric_kind](),
            DistributedSampler(range(99), num_replicas=2, rank=1),
            [],
        )
        metric.drop_padding(sampler)
        for _ in range(2):
            for row_indices in np.split(np.array(list(sampler)), [7, 14, 21, 22, 35, 44]):
                arguments, keywords = move_batch(DEVICE, *make_update_arguments(metric_kind, row_indices, weighted))
                metric.update(*arguments, **keywords)
            outputs += compute_score_list(metric, reset=True)
        return outputs

    assert_backends_match(run_epochs, 1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_varying_sizes_strides_and_alignment(assert_backends_match, seed):
    """A kernel compiled for vector loads must never receive a misaligned or strided batch."""
    rng, batches = np.random.default_rng(seed), []
    class_dim, class_count, dtype = [1, -1][seed % 2], [4, 5, 8][seed % 3], [torch.float32, torch.bfloat16][seed < 2]
    for index in range(14):
        shape = [2, 16] if index < 3 else [int(rng.integers(1, 4)), choose_random(rng, [1, 3, 8, 16, 24])]
        scores = to_tensor(rng.normal(size=(*shape, class_count))).to(dtype).movedim(-1, class_dim).contiguous()
        target = to_tensor(rng.integers(0, class_count, shape))
        if index > 3 and rng.random() < 0.3:  # The same strides, with storage_offset=1.
            scores = torch.cat([scores.flatten()[:1], scores.flatten()]).to(DEVICE)[1:].view(scores.shape)
        elif index > 9:
            target = randomize_strides(rng, target)
        batches.append((scores.to(DEVICE), target.to(DEVICE)))

    def compute_scores():
        metric = sm.Multiclass(class_count, class_dim=class_dim, one_hot=False)
        for scores, target in batches:
            metric.update(scores, target)
        return metric.compute().confusion_matrix()

    assert_backends_match(compute_scores)


def test_split_row_reduction_with_varying_batch_sizes(assert_backends_match):
    batches = [make_logits(row_count, 8003) for row_count in (3, 3, 1, 5)]
    for scores, target in batches:
        scores[0, target[0]] = 9

    def compute_scores():
        metric = sm.Multiclass(8003)
        for arguments in batches:
            metric.update(*arguments)
        return metric.compute().recall(None)

    assert_backends_match(compute_scores)


def test_fast_path_resolves_negated_views():
    metric, mean, target = sm.Binary(scores="logits"), sm.Mean(), torch.ones(1, device=DEVICE)
    for preds in [target] * 3 + [to_tensor([-1j], device=DEVICE).conj().imag] * 3:
        metric.update(preds, target)
        mean.update(preds)
    assert (metric.compute().recall(), mean.compute().mean()) == (1, 1)


@pytest.mark.parametrize("loss_format", ["number", "scalar", "tokens", "flattened", "own weight"])
def test_losses_of_padded_tokens(assert_backends_match, loss_format):
    batches = []
    for length in (4, 4, 4, 6, 1, 5):
        (scores, target), losses = make_logits(3, 7, length), make_loss(3, length).bfloat16()
        target[length % 3, 1:] = -100
        target = target.fill_(-100) if length == 6 else target
        loss = {"number": length / 3, "tokens": losses, "flattened": losses.flatten()}.get(loss_format, losses.mean())
        batches.append(
            (scores, target, {"loss": loss, "weight": {"loss": length} if loss_format == "own weight" else None})
        )

    def compute_scores():
        collection = make_collection()
        for scores, target, keywords in batches:
            collection.update(scores, target, **keywords)
        return [*compute_score_list(collection), collection.compute()["loss"].n]

    assert_backends_match(compute_scores)


@pytest.mark.parametrize("make_inner_metric", [sm.Binary, sm.BinaryCurves])
def test_window_expires_batches_and_invalid_counts(assert_backends_match, monkeypatch, make_inner_metric):
    monkeypatch.setattr("streammetrics.core.queues.MAX_QUEUED_BYTES", 1000)
    batches = [make_probabilities(40) for _ in range(24)]
    batches[5][1][0] = 7

    def compute_step_scores():
        window, outputs = sm.Window(make_inner_metric(), 4), []
        for step, arguments in enumerate(batches):
            window.update(*arguments)
            if step == 14:
                window.load_state_dict(window.state_dict())
            if 5 <= step < 9:
                with pytest.raises(sm.InvalidSamplesError, match="1 samples"):
                    window.compute()
            elif step % 4 == 1:
                outputs += [window.compute().n, *compute_score_list(window)]
        assert len(getattr(window._local_states[0].store, "chunks", ())) <= 4
        return outputs

    assert_backends_match(compute_step_scores)


def test_grouped_curves_report_invalid_groups_and_flush_queue(assert_backends_match, monkeypatch):
    monkeypatch.setattr("streammetrics.core.queues.MAX_QUEUED_BYTES", 1000)
    batches = [(make_probabilities(40), torch.randint(3, (40,), device=DEVICE)) for _ in range(12)]
    batches[-2][1][0] = 3

    def compute_scores():
        grouped = sm.Grouped(sm.BinaryCurves(max_bytes=1500), 3)
        for arguments, groups in batches:
            grouped.update(*arguments, groups=groups)
        with pytest.raises(sm.InvalidSamplesError, match="1 had groups") as exc_info:
            grouped.compute()
        return list(exc_info.value.result.to_dict().values())

    assert_backends_match(compute_scores)


@pytest.mark.parametrize(
    ("task", "class_count", "options"),
    [
        ("multiclass", 5, {"ignore_index": 1}),
        ("multiclass", 1100, {"top_k": 2}),
        ("binary", 1, {}),
        ("multilabel", 3, {"scores": "logits"}),
    ],
)
def test_fused_forward_matches_portable_backend(assert_backends_match, task, class_count, options):
    size_options = {"num_classes": class_count, "num_labels": class_count}
    score_specs = [
        ("Accuracy", "micro", {}),
        ("Precision", "macro", {"zero_division": math.nan}),
        ("Recall", "none", {}),
    ]
    score_specs += [("Specificity", "weighted", {}), ("FBetaScore", "macro", {"beta": 2.0})]
    score_specs += [("HammingDistance", "macro", {}), ("JaccardIndex", "macro", {}), ("StatScores", "micro", {})]
    batches = [
        make_logits(row_count, class_count)
        if task == "multiclass"
        else [tensor.squeeze(1) for tensor in make_probabilities(row_count, class_count)]
        for row_count in (6, 6, 6, 2, 40, 9)
    ]
    batches[-2][0].mul_(4)  # From this batch on, undeclared scores are detected as logits.

    def run_steps():
        metrics = {
            name: getattr(compat, name)(task, average=average, **size_options, **options, **extra_options)
            for name, average, extra_options in score_specs
            if name != "JaccardIndex" or "top_k" not in options
        }
        collection, reference_metric, outputs = compat.MetricCollection(metrics), metrics["Recall"].clone(), []
        for arguments in batches:
            collection.update(*arguments)
            outputs += [*collection(*arguments).values(), reference_metric(*arguments)]
            outputs.append(compat.functional.f1_score(*arguments, task, average="macro", **size_options, **options))
        outputs += [*collection.compute().values(), reference_metric.compute()]
        return np.concatenate([[value.ndim, *value.flatten().tolist()] for value in outputs])

    assert_backends_match(run_steps, 1e-6)


def test_fused_functional_reports_invalid_samples():
    scores, target = make_logits(9)
    for _ in range(4):
        compat.functional.classification.multiclass_f1_score(scores, target, 7)
    with pytest.raises(sm.InvalidSamplesError, match="9 samples"):
        compat.functional.classification.multiclass_f1_score(scores, target + 7, 7)


def test_fused_functional_reports_ambiguous_logits():
    scores, target = make_probabilities(99)
    for scale in (1, 1, 1, 9):
        compat.functional.classification.binary_accuracy(scores * scale, target)
    scores[0] = 1.02
    with pytest.raises(ValueError, match="1 of 99 scores"):
        compat.functional.classification.binary_accuracy(scores, target)


def test_deterministic_mode_disables_float_atomics():
    metrics = sm.Collection({"class": sm.Multiclass(7), "calibration": sm.MulticlassCalibration(7, scores="logits")})
    mean, (scores, target), weight = sm.Mean(), make_logits(9), make_loss(9)
    try:
        for is_deterministic in (False, False, False, True):
            torch.use_deterministic_algorithms(is_deterministic)
            with record_launches() as launches:
                metrics.update(scores, target, weight=weight)
                mean.update(weight)
            assert bool({"count_samples", "add_calibration_sums", "sum_values"} & set(launches)) != is_deterministic
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(metrics.compute()["class"].n, 4 * weight.double().sum().item())
