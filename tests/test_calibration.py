"""Log loss, Brier score and calibration error, against scikit-learn, torch and torchmetrics."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from sklearn.metrics import brier_score_loss, log_loss
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

import streammetrics as sm
from streammetrics import compat
from tests.helpers import assert_close, choose_random, compute_with_random_batching, rngs, to_tensor

NORMS = ("l1", "l2", "max")
INF = math.inf
pytestmark = pytest.mark.filterwarnings("ignore:The y_prob values do not sum to one")  # to within float64


def get_tolerance(dtype):
    return 1e-12 if dtype == torch.float64 else 5e-7


def make_optional_weights(rng, shape):
    return choose_random(rng, [None, to_tensor(rng.random(shape) + 0.1)])


@settings(max_examples=20)
@given(rngs)
def test_multiclass_matches_reference_libraries(backend, rng):
    class_count, score_type = choose_random(rng, [2, 5, 70]), choose_random(rng, ["logits", "probabilities"])
    dtype, shape, bin_count = (
        choose_random(rng, [torch.float32, torch.float64]),
        choose_random(rng, [(40,), (9, 5)]),
        int(rng.integers(1, 20)),
    )
    logits = to_tensor(rng.normal(size=(*shape, class_count)) * choose_random(rng, [1, 3])).to(dtype)
    target = torch.where(
        to_tensor(rng.random(shape) < 0.5), logits.argmax(-1), to_tensor(rng.integers(0, class_count, shape))
    )
    target[to_tensor(rng.random(shape) < 0.2)] = -100
    preds, weight, valid_mask = (
        logits if score_type == "logits" else logits.softmax(-1),
        make_optional_weights(rng, shape),
        target >= 0,
    )

    def make_metric():
        return sm.MulticlassCalibration(class_count, scores=score_type, bins=bin_count)

    result = compute_with_random_batching(backend, rng, make_metric, preds.movedim(-1, 1), target, weight=weight)
    valid_target, probabilities = (
        target[valid_mask],
        logits[valid_mask].double().softmax(-1) if score_type == "logits" else preds[valid_mask],
    )
    valid_weights = torch.ones(len(valid_target)).double() if weight is None else weight[valid_mask]
    arguments = {"labels": range(class_count), "sample_weight": valid_weights}
    loss = log_loss(valid_target, probabilities, **arguments)
    if score_type == "logits":
        loss = (
            cross_entropy(logits[valid_mask].double(), valid_target, reduction="none")
            @ valid_weights
            / valid_weights.sum()
        )
    assert_close(result.log_loss(), float(loss), get_tolerance(dtype))
    assert_close(result.perplexity(), math.exp(result.log_loss()))
    assert_close(result.brier(), brier_score_loss(valid_target, probabilities, **arguments), get_tolerance(dtype))
    assert_close(result.n, valid_weights.sum().item())
    for norm in NORMS if weight is None else ():
        assert_close(
            result.ece(norm),
            multiclass_calibration_error(probabilities, valid_target, class_count, bin_count, norm).item(),
            1e-6,
        )


@settings(max_examples=20)
@given(rngs)
def test_binary_matches_reference_libraries(backend, rng):
    score_type, dtype = (
        choose_random(rng, ["logits", "probabilities"]),
        choose_random(rng, [torch.float32, torch.float64]),
    )
    logits, target = to_tensor(rng.normal(size=(20, 3)) * 3).to(dtype), to_tensor(rng.choice([0, 1, -100], (20, 3)))
    preds, weight, valid_mask = (
        logits if score_type == "logits" else logits.sigmoid(),
        make_optional_weights(rng, (20, 3)),
        target >= 0,
    )
    result = compute_with_random_batching(
        backend, rng, lambda: sm.BinaryCalibration(scores=score_type), preds, target, weight=weight
    )
    valid_target, probabilities = (
        target[valid_mask],
        logits[valid_mask].double().sigmoid() if score_type == "logits" else preds[valid_mask].double(),
    )
    valid_weights = None if weight is None else weight[valid_mask]
    assert_close(
        result.log_loss(), log_loss(valid_target, probabilities, sample_weight=valid_weights), 10 * get_tolerance(dtype)
    )
    assert_close(
        result.brier(), brier_score_loss(valid_target, probabilities, sample_weight=valid_weights), get_tolerance(dtype)
    )
    for norm in NORMS if weight is None else ():
        assert_close(
            result.ece(norm),
            binary_calibration_error(probabilities, valid_target, norm=norm).item(),
            get_tolerance(dtype),
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bin_count", [10, 15, 49])
def test_bin_edge_assignment_matches_torchmetrics(backend, dtype, bin_count):
    edges = (torch.arange(bin_count + 1).double() / bin_count).to(dtype)
    preds = torch.cat([edges, edges.nextafter(edges * 0), edges.nextafter(edges * 0 + 1)])
    target = to_tensor(np.random.default_rng(0).integers(0, 2, len(preds)))
    two_column_preds = torch.stack([1 - preds, preds], 1)
    for norm in NORMS:
        binary_error = backend.update_and_compute(compat.BinaryCalibrationError(bin_count, norm), preds, target)
        multiclass_error = backend.update_and_compute(
            compat.MulticlassCalibrationError(2, bin_count, norm), two_column_preds, target
        )
        assert_close(binary_error.item(), binary_calibration_error(preds, target, bin_count, norm).item(), 1e-6)
        assert_close(
            multiclass_error.item(),
            multiclass_calibration_error(two_column_preds, target, 2, bin_count, norm).item(),
            1e-6,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_log_loss_retains_relative_precision(backend, dtype):
    for logit_margin in np.linspace(0.125, 40, 30).round(1):
        logit = to_tensor([logit_margin], dtype=dtype)
        expected = math.log1p(math.exp(-logit.item()))
        binary_result = backend.update_and_compute(sm.BinaryCalibration(scores="logits"), logit, to_tensor([1]))
        multiclass_result = backend.update_and_compute(
            sm.MulticlassCalibration(2, scores="logits"), to_tensor([[0, logit_margin]], dtype=dtype), to_tensor([1])
        )
        assert_close(
            [binary_result.log_loss() / expected, multiclass_result.log_loss() / expected],
            [1, 1],
            get_tolerance(dtype) / 5,
        )


def test_infinite_logits(backend):
    def compute_result(logits, label, **keywords):
        return backend.update_and_compute(
            sm.MulticlassCalibration(3, scores="logits"), to_tensor([logits]), to_tensor([label]), **keywords
        )

    assert compute_result([INF, 0, -INF], 0).to_dict() == {"log_loss": 0, "perplexity": 1, "brier": 0, "ece": 0}
    assert compute_result([INF, 0, -INF], 1).to_dict() == {"log_loss": INF, "perplexity": INF, "brier": 2, "ece": 1}
    assert_close([compute_result(logits, 1).perplexity() for logits in ([INF, INF, 0], [-INF, 3, 3])], [2, 2])
    assert_close(compute_result([3e38, -3e38, 0], 1).log_loss(), 6e38, 1e-7)
    binary_metric = sm.BinaryCalibration(scores="logits")
    backend.update(
        binary_metric,
        to_tensor([INF, -INF, INF, INF]),
        to_tensor([1, 0, 0, -100]),
        weight=to_tensor([1.0, 1, 0, 1]).double(),
    )
    assert binary_metric.compute().log_loss() == 0
    assert backend.update_and_compute(binary_metric, to_tensor([INF]), to_tensor([0])).log_loss() == INF


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_probability_is_clipped_as_in_sklearn(backend, dtype):
    preds, target = to_tensor([[1, 0], [0, 1], [0.5, 0.5]], dtype=dtype), to_tensor([1, 0, 1])
    multiclass_result = backend.update_and_compute(sm.MulticlassCalibration(2, scores="probabilities"), preds, target)
    binary_result = backend.update_and_compute(
        sm.BinaryCalibration(scores="probabilities"), preds[:, 1].clone(), target
    )
    assert_close(
        [multiclass_result.log_loss(), binary_result.log_loss()],
        [log_loss(target, preds.double())] * 2,
        get_tolerance(dtype),
    )


@pytest.mark.parametrize(
    ("shape", "dtype"), [((90, 5000), torch.bfloat16), ((3, 7, 30_000), torch.float16), ((50_000, 7), torch.float32)]
)
def test_large_batches_and_half_precision(backend, shape, dtype):
    torch.manual_seed(0)
    logits, target = (torch.randn(shape) * 4).to(dtype), torch.randint(shape[1], (shape[0], *shape[2:]))
    metric, thread_count = sm.MulticlassCalibration(shape[1], scores="logits"), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for row_slice in (slice(2), slice(2), slice(4, None)):  # The third update uses the fast path.
            backend.update(metric, logits[row_slice], target[row_slice])
        metric.reset()
        result = backend.update_and_compute(metric, logits, target)
    finally:
        torch.set_num_threads(thread_count)
    assert_close(result.log_loss(), cross_entropy(logits.double(), target).item(), 1e-7)
    assert result.n == target.numel() and isinstance(result.n, int)


def test_two_column_scores_and_one_hot_targets(backend):
    torch.manual_seed(0)
    logits, target = torch.randn(30, 2), torch.randint(2, (30,))
    expected = binary_cross_entropy_with_logits(logits[:, 1] - logits[:, 0], target.float()).item()
    for score_type, preds in (("logits", logits), ("probabilities", logits.softmax(1))):
        for encoded_target in (target, one_hot(target)):
            options = {"scores": score_type, "one_hot": encoded_target.ndim == 2}
            binary_result = backend.update_and_compute(sm.BinaryCalibration(**options), preds, encoded_target)
            multiclass_result = backend.update_and_compute(
                sm.MulticlassCalibration(2, **options), preds, encoded_target
            )
            assert_close(
                [binary_result.log_loss(), multiclass_result.log_loss(), binary_result.brier()],
                [expected, expected, multiclass_result.brier()],
                1e-6,
            )


def test_invalid_samples_are_rejected_or_skipped(backend):
    def make_metric(score_type="probabilities", **options):
        return sm.MulticlassCalibration(2, scores=score_type, **options)

    backend.assert_rejects_batch(make_metric(), to_tensor([[2.0, -1]]), to_tensor([0]), match='scores="logits"')
    backend.assert_rejects_batch(
        make_metric(), to_tensor([[0.5, 0.5], [0.9, 0.8]]), to_tensor([0, 0]), match=r"sums to 1\.7 in row 1"
    )
    backend.assert_rejects_batch(make_metric("logits"), to_tensor([[math.nan, 0]]), to_tensor([0]), match="missing")
    backend.assert_rejects_batch(make_metric(), to_tensor([[0.5, 0.5]]), to_tensor([2]), match="target holds 2")
    preds = to_tensor([[math.nan, 0], [0, 0], [math.nan, 0]])
    result = backend.update_and_compute(make_metric("logits", on_invalid="skip"), preds, to_tensor([0, 1, -100]))
    assert_close([result.n, result.skipped, result.perplexity()], [1, 1, 2])


@pytest.mark.parametrize("options", [{"scores": "raw"}, {"bins": 0}, {"on_invalid": "wrong"}], ids=str)
def test_invalid_settings_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sm.BinaryCalibration(**{"scores": "logits"} | options)


def test_result_accessors_after_pickling():
    metric = sm.BinaryCalibration(scores="probabilities", bins=4, classes=["no", "yes"])
    assert all(map(math.isnan, metric.compute().to_dict().values())) and metric.compute().n == 0
    metric.update([0.1, 0.2, 0.8, 1.0], ["no", "yes", "yes", "no"])
    result = pickle.loads(pickle.dumps(metric.compute()))
    assert_close(result.reliability(), [[0, 0.75], [0.25, 1], [0.15, 0.9], [0.5, 0.5], [2, 2]])
    assert_close([result.ece(), result.ece("max"), result.to_frame().loc["ece", "score"]], [0.375, 0.4, 0.375])
    assert list(result.to_dict("val/")) == ["val/log_loss", "val/perplexity", "val/brier", "val/ece"]


def test_reliability_plot_data_and_legend():
    from matplotlib import pyplot

    metric = sm.BinaryCalibration(scores="probabilities", bins=2)
    ax = sm.plot.reliability(metric.compute())
    metric.update([0.1, 0.3, 0.9], [0, 1, 1])
    assert sm.plot.reliability(metric.compute(), name="_$a$", ax=ax) is ax
    assert_close(ax.lines[-1].get_xydata(), [[0.2, 0.5], [0.9, 1]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["no samples", r" _\$a\$: ECE 0.233"]
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
    with pytest.raises(ValueError, match="not a BinaryResult"):
        sm.plot.reliability(sm.Binary().compute())


def test_last_bin_includes_confidence_1(backend):
    preds, target = to_tensor([0.94, 0.96, 1, 1], dtype=torch.float64), to_tensor([1, 1, 1, 0])
    result = backend.update_and_compute(sm.BinaryCalibration(scores="probabilities"), preds, target)
    assert_close([result.ece(), *result.reliability().support, *result.reliability().high], [0.225, 4, 1])
    assert_close(backend.update_and_compute(compat.BinaryCalibrationError(), preds, target).item(), 0.275, 1e-6)


@pytest.mark.parametrize(("class_count", "is_binary"), [(2, True), (2, False), (5, False)])
@pytest.mark.parametrize("score_type", ["logits", "probabilities"])
def test_soft_targets_use_the_full_distribution(backend, class_count, is_binary, score_type):
    rng = np.random.default_rng(0)
    logits, weight = to_tensor(rng.normal(size=(24, class_count, 3)) * 3), to_tensor(rng.random(24))
    target = to_tensor(rng.dirichlet([0.5] * class_count, (24, 3))).mT.contiguous()
    target[:6] = torch.eye(class_count)[0, :, None]  # The first batches cache a fast path for one-hot targets.
    padded_target = target.clone().index_fill_(0, to_tensor([23]), -100)
    settings = {"scores": score_type, "one_hot": backend.device != "cpu" or None}
    metric = sm.BinaryCalibration(**settings) if is_binary else sm.MulticlassCalibration(class_count, **settings)
    for row_indices in torch.arange(24).split(2):
        backend.update(
            metric,
            (logits if score_type == "logits" else logits.softmax(1))[row_indices],
            padded_target[row_indices],
            weight=weight[row_indices],
        )
    losses = torch.nn.functional.cross_entropy(logits, target, reduction="none")
    squared_errors = (logits.softmax(1) - target).square().sum(1) / (2 if class_count == 2 else 1)
    expected = [
        np.average(per_sample_values[:23].mean(1), weights=weight[:23])
        for per_sample_values in (losses, squared_errors)
    ]
    assert_close([metric.compute().log_loss(), metric.compute().brier()], expected, 1e-9)
