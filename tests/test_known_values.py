"""Edge cases that metric libraries often mishandle, with their expected values."""

import math

import numpy as np
import pytest
import torch

import streammetrics as sm
from tests.helpers import assert_close, to_tensor

NAN = math.nan


def test_binary_scores_match_known_values(backend):
    result = backend.update_and_compute(
        sm.Binary(), to_tensor([1, 0, 1, 1, 1, 1, 1, 0, 0, 0]), to_tensor([1] * 5 + [0] * 5)
    )
    assert_close(
        [result.precision(), result.recall(), result.f1(), result.fbeta(2), result.accuracy()],
        [4 / 6, 4 / 5, 8 / 11, 10 / 13, 0.7],
    )
    assert (result.tp, result.fp, result.fn, result.tn, result.support, result.n) == (4, 2, 1, 3, 5, 10)
    assert type(result.tp) is int and type(result.f1()) is float
    assert (result.fbeta(0), result.fbeta(math.inf)) == (result.precision(), result.recall())


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_score_equal_to_threshold_is_positive(backend, dtype):
    result = backend.update_and_compute(
        sm.Binary(scores="raw", threshold=140), to_tensor([139, 140, 141], dtype=dtype), to_tensor([0, 1, 1])
    )
    assert result.accuracy() == 1


def test_accuracy_and_balanced_accuracy_on_imbalanced_data(backend):
    result = backend.update_and_compute(sm.Binary(), torch.ones(100), to_tensor([1] * 90 + [0] * 10))
    assert (result.accuracy(), result.balanced_accuracy()) == (0.9, 0.5)


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_logits_require_explicit_score_type(backend, batch_size):
    preds, target, metric = to_tensor([-2, 0.2, 0.3, 3]), to_tensor([0, 1, 1, 1]), sm.Binary(scores="logits")
    for batch_inputs in zip(preds.split(batch_size), target.split(batch_size), strict=True):
        backend.update(metric, *batch_inputs)
    assert metric.compute().f1() == 1
    backend.assert_rejects_batch(sm.Binary(), preds, target, match='-2.0.*scores="logits"')


@pytest.mark.parametrize(
    ("preds", "dtype", "settings", "target"),
    [
        ([1.0000001, 0.1, 0.2], torch.float32, {}, [1, 0, 0]),
        ([0.005, -2], torch.bfloat16, {"scores": "logits"}, [1, 0]),
        ([-0.0004, 2], torch.float16, {"scores": "logits"}, [0, 1]),
        ([math.inf, -math.inf], torch.float32, {"scores": "logits"}, [1, 0]),
        ([0.30078125, 0.1], torch.bfloat16, {"threshold": 0.3}, [1, 0]),
        ([0.9, 0.69921875], torch.bfloat16, {"threshold": 0.7}, [1, 0]),
        ([0.7, 0.1], torch.float32, {"threshold": 0.7}, [1, 0]),
        ([0.9, 0.1], torch.float32, {"classes": (-1, 1)}, [1, -1]),
        ([0.9, 0.1], torch.float32, {"classes": (0, 255)}, [255, 0]),
        ([0.9, 0.1], torch.float32, {"classes": (1, 0)}, [0, 1]),
        ([-1, 1], torch.int8, {"classes": (-1, 1)}, [-1, 1]),
        ([0, 1], torch.bool, {"classes": (-1, 1)}, [-1, 1]),
    ],
)
def test_perfect_binary_predictions(backend, preds, dtype, settings, target):
    result = backend.update_and_compute(sm.Binary(**settings), to_tensor(preds, dtype=dtype), to_tensor(target))
    assert (result.f1(), result.accuracy()) == (1, 1)


@pytest.mark.parametrize(
    ("make_metric", "preds", "target", "error_pattern"),
    [
        (sm.Binary, [0.9, 0.2, 0.1, NAN], [1, 0, 0, 1], "preds holds nan in row 3"),
        (sm.Binary, [0.9, 0.2], [1, -1], "target holds -1.*classes"),
        (sm.Binary, [0.9, 0.2], [255, 0], "target holds 255"),
        (sm.Binary, [1, 0], [0.9, 0.2], "target holds 0.9.*swapped.*smoothed"),
        (sm.Binary, [-0.1, -2.3], [1, 0], r"log-probabilities, pass their exp\(\)"),
        (sm.Binary, [140, 0], [1, 0], 'preds holds 140.*scores="raw"'),
        (lambda: sm.Multiclass(3), [[1, 2, 3], [NAN] * 3], [0, 1], "preds holds nan in row 1"),
        (lambda: sm.Multiclass(3), [4, 1], [0, 1], "preds holds 4.*0 to 2"),
        (lambda: sm.Multiclass(3), [0, 1], [0, 3], "target holds 3"),
        (lambda: sm.Multiclass(3), [0, 1], [0, -1], "target holds -1.*ignore_index"),
        (lambda: sm.Multiclass(3), [0, 1], [0, 2**32], "target holds 4294967296"),
        (lambda: sm.Multiclass(3), [0, 1], [0, NAN], "target holds nan"),
        (lambda: sm.Multiclass(3), [0, 1.5], [0, 1], "preds holds 1.5"),
        (lambda: sm.Multiclass(3, one_hot=True), [[0.7, 0.2, 0.1]], [[1, 1, 0]], "one-hot"),
        (lambda: sm.Multiclass([10, 30, 20]), [10, 20], [10, 15], r"target holds 15.*\[10, 30, 20\]"),
        (lambda: sm.Multilabel(2), [[0.1, 1.5]], [[0, 1]], "preds holds 1.5"),
        (lambda: sm.Multilabel(2), [[0.1, 0.5]], [[0, 2]], "target holds 2"),
    ],
)
def test_invalid_samples_are_rejected(backend, make_metric, preds, target, error_pattern):
    backend.assert_rejects_batch(make_metric(), to_tensor(preds), to_tensor(target), match=error_pattern)


@pytest.mark.parametrize("weight", [-1.0, NAN, math.inf, -1])
def test_invalid_weights_are_rejected(backend, weight):
    backend.assert_rejects_batch(
        sm.Binary(), to_tensor([0, 1]), to_tensor([0, 1]), weight=to_tensor([1, weight]), match="weight holds.*finite"
    )


def test_invalid_last_sample_rolls_back_large_batch():
    metric, target = sm.Multiclass(10), torch.zeros(10**6, dtype=torch.long)
    metric.update(target[:5], target[:5])
    with pytest.raises(ValueError, match="row 999999"):
        metric.update(target, torch.cat([target[1:], to_tensor([10])]))
    assert metric.compute().n == 5


def test_invalid_samples_are_skipped_or_reported_at_compute(backend):
    preds, target, weight = (
        to_tensor([0.9, NAN, 0.2, 0.8, 0.7, NAN]),
        to_tensor([1, 1, 0, 7, 1, -100]),
        to_tensor([1, 1, 1, 1, -1, NAN]),
    )
    result = backend.update_and_compute(sm.Binary(on_invalid="skip"), preds, target, weight=weight)
    assert (result.n, result.skipped, result.f1()) == (2, 3, 1)
    if backend.name != "cpu":
        metric = backend.update(sm.Binary(), preds, target, weight=weight)
        with pytest.raises(ValueError, match="3 samples were left out") as exc_info:
            metric.compute(reset=True)
        assert (exc_info.value.result.n, metric.compute().n) == (2, 0)


@pytest.mark.parametrize(
    ("make_metric", "preds_shape", "target_shape", "error_pattern"),
    [
        (sm.Binary, (4, 3), (4,), "two columns"),
        (sm.Binary, (4,), (5,), "must be the same"),
        (sm.Binary, (0,), (5,), "must be the same"),
        (lambda: sm.Multiclass(5), (2, 7, 5), (2, 7), "class_dim=-1"),
        (lambda: sm.Multiclass(5), (2, 4), (2,), "4 scores a sample, but there are 5"),
        (lambda: sm.Multiclass(5, top_k=2), (2,), (2,), "top_k needs a score"),
        (lambda: sm.Multilabel(5), (2, 4), (2, 4), "one column of 0 or 1 for each label"),
        (lambda: sm.Multilabel(5), (2, 5), (2,), "use Multiclass"),
    ],
)
def test_mismatched_shapes_raise(make_metric, preds_shape, target_shape, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        make_metric().update(torch.zeros(preds_shape), torch.zeros(target_shape))


def test_predictions_at_ignored_targets_are_not_validated(backend):
    result = backend.update_and_compute(sm.Multiclass(3), to_tensor([0, 1, 2, 2, 99]), to_tensor([0, 1, 2, -100, -100]))
    assert (result.accuracy(), result.n) == (1, 3)


def test_uint8_labels_do_not_overflow(backend):
    target = to_tensor([19, 3], dtype=torch.uint8)
    assert np.argwhere(backend.update_and_compute(sm.Multiclass(20), target, target).confusion_matrix()).tolist() == [
        [3, 3],
        [19, 19],
    ]
    target = to_tensor([156], dtype=torch.uint8)  # -100 as a byte
    assert backend.update_and_compute(sm.Multiclass(200), target, target).n == 1


def test_float_targets(backend):
    result = backend.update_and_compute(sm.Binary(), to_tensor([0.9, 0.2, 0.7]), to_tensor([1.0, 0.0, 0.0]))
    assert result.confusion_matrix().tolist() == [[1, 1], [0, 1]]


def test_absent_classes_are_excluded_from_macro_average(backend):
    result = backend.update_and_compute(sm.Multiclass(4), to_tensor([0, 1, 1, 1]), to_tensor([0, 0, 1, 1]))
    assert_close(result.f1(), 11 / 15)
    assert_close(result.recall(None, zero_division=NAN), [0.5, 1, NAN, NAN])


def test_ignored_class_is_excluded_from_averages(backend):
    result = backend.update_and_compute(
        sm.Multiclass(3, ignore_index=0), to_tensor([1, 0, 2, 2, 1]), to_tensor([1, 1, 2, 2, 0])
    )
    assert_close([result.recall(), result.f1()], [0.75, 5 / 6])


def test_label_subset_includes_false_positives_from_other_classes(backend):
    result = backend.update_and_compute(sm.Multiclass(3), to_tensor([1, 0, 2, 2, 1, 2]), to_tensor([1, 1, 2, 2, 0, 0]))
    assert_close(result.f1("micro", labels=[1, 2]), 2 / 3)


def test_mcc_of_constant_prediction_is_zero(backend):
    assert backend.update_and_compute(sm.Binary(), to_tensor([1, 1, 1, 1]), to_tensor([1, 1, 1, 0])).mcc() == 0


def test_ties_resolve_to_lowest_class_index(backend):
    result = backend.update_and_compute(sm.Multiclass(10, top_k=(2,)), torch.zeros(10, 10), torch.arange(10))
    assert (result.accuracy(), result.accuracy(top_k=2)) == (0.1, 0.2)


def test_counts_are_exact_beyond_float32_precision():
    metric, true_tensor = sm.Binary(), torch.ones(1, dtype=torch.bool)
    metric.update(true_tensor.expand(2**24), true_tensor.expand(2**24))
    for _ in range(1000):
        metric.update(~true_tensor, true_tensor)
    assert (metric.compute().tp, metric.compute().fn, metric.compute().n) == (2**24, 1000, 2**24 + 1000)


def test_products_of_counts_do_not_overflow():
    metric = sm.Binary()
    metric.update([1, 1, 0, 0, 1], [1, 1, 0, 0, 0])
    small_result = metric.compute()
    for _ in range(40):
        metric.merge(metric)
    large_result = metric.compute()
    assert large_result.n == 5 * 2**40
    assert_close(
        [large_result.mcc(), large_result.kappa(), large_result.kappa("linear")],
        [small_result.mcc(), small_result.kappa(), small_result.kappa()],
    )


def test_empty_and_single_sample_batches(backend):
    metric = sm.Multiclass(3, top_k=2)
    for empty_inputs in ((torch.empty(0, 3), torch.empty(0)), ([], [])):
        result = backend.update_and_compute(metric, *empty_inputs)
        assert (
            result.n == 0
            and np.isnan(
                [*result.to_dict(per_class=True).values(), result.mcc(), result.kappa(), result.hamming_loss()]
            ).all()
        )
    assert backend.update_and_compute(metric, to_tensor([0.0, 2, 1]), to_tensor(1)).accuracy() == 1
    assert backend.update_and_compute(sm.Binary(), to_tensor(0.9), to_tensor(1)).tp == 1


@pytest.mark.parametrize("class_count", [50_000, 1_000_000])
def test_many_classes_in_deterministic_mode(backend, class_count, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    metric = backend.update(
        sm.Multiclass(class_count), to_tensor([0, class_count - 1, 5]), to_tensor([0, class_count - 1, 6])
    )
    assert metric.compute().f1() == 0.5
    assert metric.state_dict()["shared"][0].nbytes < 25 * class_count


@pytest.mark.parametrize(
    ("make_metric", "error_pattern"),
    [
        (lambda: sm.Multiclass(3, top_k=(-2,)), "top_k is -2"),
        (lambda: sm.Multiclass(3, top_k=4), "top_k is 4"),
        (lambda: sm.Binary(threshold=1.5), 'threshold is 1.5.*"raw"'),
        (lambda: sm.Binary(threshold=NAN, scores="raw"), "threshold is nan"),
        (lambda: sm.Binary(scores="raw"), "needs a threshold"),
        (lambda: sm.Binary(scores="logit"), "scores is 'logit'"),
        (lambda: sm.Binary(on_invalid="ignore"), "on_invalid"),
        (lambda: sm.Binary(classes=3), "negative, positive"),
        (lambda: sm.Binary(ignore_index=0.5), "ignore_index"),
        (lambda: sm.Multiclass([4, 5, 4]), "4 more than once"),
        (lambda: sm.Multiclass({"a", "b"}), "ordered list"),
        (lambda: sm.Multiclass(["a", 1]), "all names or all integers"),
        (lambda: sm.Multiclass(1), "at least 2"),
        (lambda: sm.Multiclass(50_000, confusion_matrix=True), "18.6 GiB"),
        (lambda: sm.Multiclass(10**12), "GiB"),
        (lambda: sm.Multilabel(3, threshold=[0.1, 0.2]), "2 values.*3 labels"),
    ],
)
def test_invalid_settings_raise(make_metric, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        make_metric()


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_scores_are_invariant_to_weight_scale(scale):
    unweighted_metric, scaled_metric = sm.Multiclass(3), sm.Multiclass(3)
    unweighted_metric.update([0, 2, 2, 1, 0, 0], [0, 1, 2, 2, 1, 0])
    scaled_metric.update([0, 2, 2, 1, 0, 0], [0, 1, 2, 2, 1, 0], weight=scale)
    assert_close(
        *(
            [result.f1(), result.mcc(), result.kappa(), result.kappa("linear")]
            for result in (scaled_metric.compute(), unweighted_metric.compute())
        )
    )
    assert max(map(len, str(scaled_metric.compute()).splitlines())) < 80
