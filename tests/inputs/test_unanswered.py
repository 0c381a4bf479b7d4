"""on_invalid="wrong": a missing prediction is a false negative for the true class, and never a false positive."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from sklearn import metrics as sk

import streammetrics as sm
from tests.helpers import (
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    rngs,
    to_tensor,
)

NAN = math.nan
pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")


@pytest.mark.parametrize(
    "make_metric", [sm.Multiclass, lambda names, **extra_options: sm.Binary(classes=names, **extra_options)]
)
def test_missing_and_unknown_string_predictions_count_as_wrong(make_metric):
    metric = make_metric(["no", "yes"], on_invalid="wrong")
    metric.update(["yes", "no", None, "unsure"], ["yes", "no", "no", "yes"])
    result = pickle.loads(pickle.dumps(metric.compute()))
    assert (result.accuracy(), result.n, result.skipped, result.unanswered) == (0.5, 4, 0, 2)
    assert (result.precision(), result.recall()) == (1, 0.5)
    assert_close(result.confusion_matrix("true"), np.eye(2) / 2)


@settings(max_examples=15)
@given(rng=rngs)
def test_unanswered_matches_sklearn_with_extra_predicted_class(backend, rng):
    class_count, row_count = choose_random(rng, [2, 3, 40]), rng.integers(8, 60)
    scores, y_true, is_missing = (
        rng.normal(size=(row_count, class_count)),
        rng.integers(0, class_count, row_count),
        rng.random(row_count) < 0.3,
    )
    y_true[:2], scores[:2, :2], is_missing[:2] = (0, 1), 9 * np.eye(2), False
    y_pred, in_top_2 = (
        np.where(is_missing, class_count, scores.argmax(1)),
        (np.argsort(-scores)[:, :2] == y_true[:, None]).any(1),
    )
    scores[is_missing, rng.integers(class_count)] = NAN
    uses_top_k, weight = rng.random() < 0.5, make_random_weights(rng, row_count)
    options = {
        "top_k": 2 if uses_top_k else (),
        "confusion_matrix": choose_random(rng, [True, False]),
        "on_invalid": "wrong",
    }
    preds = (
        to_tensor(scores)
        if uses_top_k
        else to_tensor(np.where(is_missing, choose_random(rng, [-1, class_count, 99]), y_pred))
    )
    result = compute_with_random_batching(
        backend, rng, lambda: sm.Multiclass(class_count, **options), preds, to_tensor(y_true), weight=weight
    )
    sample_weight, labels = None if weight is None else weight.double().numpy(), np.arange(class_count)
    expected = sk.precision_recall_fscore_support(
        y_true, y_pred, labels=labels, sample_weight=sample_weight, zero_division=0
    )
    assert_close([result.precision(None), result.recall(None), result.f1(None), result.support], expected)
    assert_close(
        result.tn,
        sk.multilabel_confusion_matrix(y_true, y_pred, labels=labels, sample_weight=sample_weight)[:, 0, 0],
        1e-10,
    )
    for name, reference_name in (
        ("accuracy", "accuracy_score"),
        ("mcc", "matthews_corrcoef"),
        ("kappa", "cohen_kappa_score"),
    ):
        assert_close(getattr(result, name)(), getattr(sk, reference_name)(y_true, y_pred, sample_weight=sample_weight))
    if uses_top_k:
        assert_close(result.accuracy(top_k=2), np.average(in_top_2 & ~is_missing, weights=sample_weight))


def test_missing_prediction_is_never_true_negative(backend):
    y_pred, y_true = to_tensor([0.9, 0.1, NAN, NAN, NAN]), to_tensor([1, 0, 0, 0, 1])
    binary_result = backend.update_and_compute(sm.Binary(on_invalid="wrong"), y_pred, y_true)
    assert (
        binary_result.tp,
        binary_result.fp,
        binary_result.fn,
        binary_result.tn,
        binary_result.accuracy(),
        binary_result.specificity(),
    ) == (1, 0, 1, 1, 0.4, 1 / 3)
    assert_close(binary_result.mcc(), sk.matthews_corrcoef(y_true, [1, 0, 2, 2, 2]))
    columns = torch.stack([y_pred, y_true], 1), torch.stack([y_true, y_true], 1)
    multilabel_result = backend.update_and_compute(sm.Multilabel(2, on_invalid="wrong", per_sample=True), *columns)
    assert_close(
        [multilabel_result.specificity(None), multilabel_result.recall(None), multilabel_result.precision(None)],
        [[1 / 3, 1], [0.5, 1], [1, 1]],
    )
    assert_close(
        [
            multilabel_result.accuracy(),
            multilabel_result.hamming_loss(),
            multilabel_result.recall("samples", zero_division=1),
        ],
        [0.4, 0.3, 0.9],
    )


def test_invalid_targets_weights_and_score_ranges_still_raise(backend):
    backend.assert_rejects_batch(
        sm.Binary(on_invalid="wrong"), to_tensor([NAN]), to_tensor([2]), match="target holds 2"
    )
    backend.assert_rejects_batch(
        sm.Binary(on_invalid="wrong"), to_tensor([NAN]), to_tensor([1]), weight=to_tensor([-1]), match="weight holds -1"
    )
    backend.assert_rejects_batch(
        sm.Binary(on_invalid="wrong"), to_tensor([NAN, 3.2]), to_tensor([1, 1]), match='3.2.*scores="logits"'
    )


def test_unanswered_in_paired_per_sample_spans_and_curves(backend):
    options, y_true = {"on_invalid": "wrong"}, to_tensor([0, 1, 2, 2])
    paired_result = backend.update_and_compute(
        sm.Paired(sm.Multiclass(3, **options)), to_tensor([0, 7, 7, 2]), to_tensor([0, 1, 2, 7]), y_true
    )
    assert (paired_result.a.accuracy(), paired_result.b.accuracy(), paired_result.difference("accuracy").value) == (
        0.5,
        0.75,
        0.25,
    )
    assert_close(paired_result.difference("recall").value, 1 / 3)
    per_sample_result = backend.update_and_compute(
        sm.Multiclass(3, per_sample=True, **options), to_tensor([[0, 7, 2, 2]]), y_true[None]
    )
    assert_close(per_sample_result.f1("samples"), 2 / 3)
    span_result = backend.update_and_compute(
        sm.Spans(["O", "B-x"], **options), to_tensor([[1, 7, 7]]), to_tensor([[1, 1, 0]])
    )
    assert (span_result.precision(), span_result.recall()) == (1, 0.5)
    with pytest.raises(ValueError, match="no place on a curve"):
        sm.BinaryCurves(**options)


@pytest.mark.parametrize("make_container", [list, lambda values: np.array(values, object)])
def test_predictions_of_wrong_type_count_as_unanswered(make_container):
    named_metric, numbered_metric = (
        sm.Multiclass(["A", "B", "C"], on_invalid="wrong"),
        sm.Multiclass([1, 2, 3, 4, 5], on_invalid="wrong"),
    )
    named_metric.update(make_container(["A", 1, 2]), ["A", "B", "C"])
    numbered_metric.update(make_container([1, 2, "n/a"]), [1, 2, 3])
    assert (named_metric.compute().accuracy(), numbered_metric.compute().accuracy()) == (1 / 3, 2 / 3)
    numbered_metric.update(make_container(["n/a"]), [1])
    binary_metric = sm.Binary(on_invalid="wrong")
    binary_metric.update(make_container(["refused", 0.9]), [1, 1])
    assert (numbered_metric.compute().unanswered, binary_metric.compute().recall()) == (2, 0.5)
    with pytest.raises(ValueError, match="holds '2', but must hold numbers"):
        numbered_metric.update(make_container([1, "2"]), [1, 2])
