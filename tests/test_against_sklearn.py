"""Every score matches scikit-learn, for any batching, memory layout and merge order."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from sklearn import metrics as sk

import streammetrics as sm
from tests.helpers import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    randomize_strides,
    rngs,
    to_tensor,
)

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn", "ignore::sklearn.exceptions.UndefinedMetricWarning")

PER_CLASS_SCORES = [
    ("precision", sk.precision_score, {}),
    ("recall", sk.recall_score, {}),
    ("f1", sk.f1_score, {}),
    ("fbeta", sk.fbeta_score, {"beta": 0.3}),
    ("jaccard", sk.jaccard_score, {}),
]
OVERALL_SCORES = [
    ("accuracy", sk.accuracy_score),
    ("hamming_loss", sk.hamming_loss),
    ("balanced_accuracy", sk.balanced_accuracy_score),
    ("mcc", sk.matthews_corrcoef),
    ("kappa", sk.cohen_kappa_score),
]


def assert_per_class_scores_match(rng, result, y_true, y_pred, sample_weight, class_count):
    all_labels = list(range(class_count))
    for name, reference_function, arguments in PER_CLASS_SCORES:
        average, labels = (
            choose_random(rng, ["macro", "micro", "weighted", None]),
            choose_random(rng, [None, all_labels[::-2]]),
        )
        zero_division = choose_random(rng, [0, 1] if name == "jaccard" else [0, 1, math.nan])
        reference_labels = labels or (all_labels if average is None else None)
        expected = reference_function(
            y_true,
            y_pred,
            average=average,
            labels=reference_labels,
            zero_division=zero_division,
            sample_weight=sample_weight,
            **arguments,
        )
        assert_close(
            getattr(result, name)(average=average, labels=labels, zero_division=zero_division, **arguments), expected
        )
    tn, fp, fn, _ = (
        sk.multilabel_confusion_matrix(y_true, y_pred, labels=all_labels, sample_weight=sample_weight)
        .reshape(-1, 4)
        .T.round(12)
    )
    with np.errstate(invalid="ignore"):
        assert_close(result.specificity(None, zero_division=math.nan), tn / (tn + fp), 1e-10)
        assert_close(result.npv(None, zero_division=math.nan), tn / (tn + fn), 1e-10)


def assert_overall_scores_match(result, y_true, y_pred, sample_weight):
    for name, reference_function in OVERALL_SCORES:
        if name in {"mcc", "kappa"} and min(len(set(y_true)), len(set(y_pred))) == 1:
            continue  # with weights, scikit-learn divides rounding errors here
        assert_close(getattr(result, name)(), reference_function(y_true, y_pred, sample_weight=sample_weight))


def broadcast_weight(weight, shape, valid_mask=...):
    if weight is None:
        return None
    return np.broadcast_to(weight.double().numpy().reshape(weight.shape + (1,) * (len(shape) - weight.ndim)), shape)[
        valid_mask
    ]


@given(rng=rngs)
def test_multiclass_matches_sklearn(backend, rng):
    class_count, shape = (
        choose_random(rng, [2, 3, 5, 17, 40, 70, 300]),
        (rng.integers(1, 40), *choose_random(rng, [(), (), (3,), (2, 5)])),
    )
    scores = to_tensor(rng.normal(size=(*shape, class_count)).round(choose_random(rng, [0, 1, 5]))).to(
        choose_random(rng, [*FLOAT_DTYPES, torch.int32])
    )
    ranking = np.argsort(-scores.double().numpy(), axis=-1, kind="stable")
    y_pred = ranking[..., 0]
    y_true = np.where(rng.random(shape) < 0.5, y_pred, rng.integers(0, class_count, shape))
    valid_mask = rng.random(shape) < 0.8
    valid_mask.flat[0] = True
    target = to_tensor(np.where(valid_mask, y_true, -100)).to(
        choose_random(rng, [torch.int64, torch.int16, torch.float32])
    )
    weight, class_dim = make_random_weights(rng, choose_random(rng, [shape, shape[:1]])), choose_random(rng, [1, -1])
    preds_are_labels, store_matrix = rng.random() < 0.3, choose_random(rng, [None, True, False])
    preds = (
        to_tensor(y_pred).to(choose_random(rng, INTEGER_DTYPES if class_count < 128 else INTEGER_DTYPES[:3]))
        if preds_are_labels
        else scores.movedim(-1, class_dim)
    )
    top_k = () if preds_are_labels else choose_random(rng, [(), (2,), (2, class_count)])

    def make_metric():
        return sm.Multiclass(
            class_count, top_k=top_k, class_dim=class_dim, confusion_matrix=store_matrix, one_hot=False
        )

    result = compute_with_random_batching(backend, rng, make_metric, preds, target, weight=weight)
    y_true, y_pred, sample_weight = y_true[valid_mask], y_pred[valid_mask], broadcast_weight(weight, shape, valid_mask)
    assert_per_class_scores_match(rng, result, y_true, y_pred, sample_weight, class_count)
    assert_overall_scores_match(result, y_true, y_pred, sample_weight)
    assert_close(result.n, len(y_true) if sample_weight is None else sample_weight.sum())
    for k in top_k:
        assert_close(
            result.accuracy(k),
            np.average((ranking[valid_mask][:, :k] == y_true[:, None]).any(1), weights=sample_weight),
        )
    if store_matrix:
        normalize, weights = (
            choose_random(rng, [None, "true", "pred", "all"]),
            choose_random(rng, ["linear", "quadratic"]),
        )
        reference_options = {"labels": np.arange(class_count), "sample_weight": sample_weight}
        assert_close(
            result.confusion_matrix(normalize),
            sk.confusion_matrix(y_true, y_pred, normalize=normalize, **reference_options),
        )
        assert_close(result.kappa(weights), sk.cohen_kappa_score(y_true, y_pred, weights=weights, **reference_options))


def make_random_scores(rng, shape, thresholds):
    """Return predictions of a random score type, the matching `scores` setting, and the expected 0/1 labels."""
    score_type = choose_random(rng, ["probabilities", "logits", "raw", "decisions"])
    if score_type == "decisions":
        y_pred = rng.integers(0, 2, shape)
        return to_tensor(y_pred).to(choose_random(rng, [*INTEGER_DTYPES, torch.bool])), "probabilities", y_pred
    values = rng.random(shape).round(1) if score_type == "probabilities" else rng.normal(size=shape).round(1) * 2
    scores = to_tensor(values).to(choose_random(rng, FLOAT_DTYPES + [torch.int16] * (score_type == "raw")))
    uses_float32 = scores.is_floating_point() and scores.dtype != torch.float64
    cutoffs = np.log(thresholds / (1 - thresholds)) if score_type == "logits" else thresholds
    return (
        scores,
        score_type,
        (scores.double().numpy() >= cutoffs.astype(np.float32 if uses_float32 else np.float64)).astype(int),
    )


@given(rng=rngs)
def test_binary_matches_sklearn(backend, rng):
    shape, threshold = (rng.integers(1, 60), *choose_random(rng, [(), (), (4, 3)])), choose_random(rng, [0.3, 0.5, 0.7])
    preds, score_type, y_pred = make_random_scores(rng, shape, np.array(threshold))
    y_true, weight = rng.integers(0, 2, shape), make_random_weights(rng, shape)
    target = to_tensor(y_true).to(choose_random(rng, [*INTEGER_DTYPES, *FLOAT_DTYPES, torch.bool]))
    result = compute_with_random_batching(
        backend, rng, lambda: sm.Binary(threshold=threshold, scores=score_type), preds, target, weight=weight
    )
    y_true, y_pred, sample_weight = (
        y_true.ravel(),
        y_pred.ravel(),
        None if weight is None else weight.double().numpy().ravel(),
    )
    assert_per_class_scores_match(rng, result, y_true, y_pred, sample_weight, 2)
    assert_overall_scores_match(result, y_true, y_pred, sample_weight)
    assert_close(result.f1(), sk.f1_score(y_true, y_pred, sample_weight=sample_weight, zero_division=0))
    assert_close(
        [result.tn, result.fp, result.fn, result.tp],
        sk.confusion_matrix(y_true, y_pred, labels=[0, 1], sample_weight=sample_weight).ravel(),
    )


@given(rng=rngs)
def test_multilabel_matches_sklearn(backend, rng):
    label_count, sample_shape = (
        choose_random(rng, [2, 5, 33, 150]),
        (rng.integers(1, 30), *choose_random(rng, [(), (), (3,)])),
    )
    thresholds, class_dim = (
        rng.choice([0.3, 0.5, 0.7], choose_random(rng, [(), label_count])),
        choose_random(rng, [1, -1]),
    )
    preds, score_type, y_pred = make_random_scores(rng, (*sample_shape, label_count), np.array(thresholds))
    y_true, weight = (
        np.where(rng.random(y_pred.shape) < 0.9, y_pred, 1 - y_pred),
        make_random_weights(rng, sample_shape[:1]),
    )
    target = to_tensor(y_true).to(choose_random(rng, [torch.int64, torch.bool, torch.float32]))

    def make_metric():
        return sm.Multilabel(
            label_count, threshold=thresholds, scores=score_type, class_dim=class_dim, per_sample=len(sample_shape) == 1
        )

    result = compute_with_random_batching(
        backend, rng, make_metric, preds.movedim(-1, class_dim), target.movedim(-1, class_dim), weight=weight
    )
    y_true, y_pred, sample_weight = (
        y_true.reshape(-1, label_count),
        y_pred.reshape(-1, label_count),
        None if weight is None else broadcast_weight(weight, sample_shape).ravel(),
    )
    assert_per_class_scores_match(rng, result, y_true, y_pred, sample_weight, label_count)
    assert_close(result.accuracy(), sk.accuracy_score(y_true, y_pred, sample_weight=sample_weight))
    assert_close(result.hamming_loss(), sk.hamming_loss(y_true, y_pred, sample_weight=sample_weight))
    assert_close(result.confusion_matrix(), sk.multilabel_confusion_matrix(y_true, y_pred, sample_weight=sample_weight))
    if sample_weight is None and label_count < 10:
        assert_close(
            result.mcc(),
            np.mean([sk.matthews_corrcoef(*label_columns) for label_columns in zip(y_true.T, y_pred.T, strict=True)]),
        )
    for name, reference_function, _ in PER_CLASS_SCORES if len(sample_shape) == 1 else ():
        if name != "fbeta":
            zero_division = choose_random(rng, [0, 1] if name == "jaccard" else [0, 1, math.nan])
            expected = reference_function(
                y_true, y_pred, average="samples", zero_division=zero_division, sample_weight=sample_weight
            )
            assert_close(getattr(result, name)("samples", zero_division=zero_division), expected)


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize(
    ("class_count", "shape"),
    [(2, (70_001,)), (10, (50_003,)), (21, (3, 101, 67)), (1000, (301,)), (200, (9001,)), (70_001, (7,))],
)
def test_large_batches_span_multiple_tiles_and_threads(class_count, shape, thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    rng = np.random.default_rng(class_count)
    scores, y_true = (
        to_tensor(rng.normal(size=(shape[0], class_count, *shape[1:]))).float(),
        to_tensor(rng.integers(0, class_count, shape)),
    )
    y_pred = scores.argmax(1)
    for preds in (scores, randomize_strides(rng, scores), y_pred):
        for weight in (None, torch.full(shape, 2.0)):
            metric = sm.Multiclass(class_count)
            metric.update(preds, y_true, weight=weight)
            result, scale = metric.compute(), 1 if weight is None else 2
            assert_close(result.tp, scale * np.bincount(y_true[y_pred == y_true], minlength=class_count))
            assert_close(result.fp, scale * np.bincount(y_pred[y_pred != y_true], minlength=class_count))
            assert_close(result.support, scale * np.bincount(y_true.flatten(), minlength=class_count))
    multilabel_target = scores.roll(1, 0) > 0
    multilabel_metric = sm.Multilabel(
        class_count, scores="logits", threshold=np.linspace(0.5, 0.5 + 1e-12, class_count)
    )
    multilabel_metric.update(scores, multilabel_target)
    assert_close(multilabel_metric.compute().tp, ((scores > 0) & multilabel_target).movedim(1, 0).flatten(1).sum(1))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("class_count", [2, 3, 7, 16, 33, 64, 65, 129, 5000])
def test_argmax_with_signed_zeros_and_infinities(backend, dtype, class_count):
    rng = np.random.default_rng(class_count)
    choices = [[-0.0, 0.0, -1.0], [-math.inf], [-math.inf, -3.0], [math.inf, 1.0, 2.0], [-1e-7, -0.0]]
    scores = to_tensor(np.array([rng.choice(candidates, class_count) for candidates in choices * 2])).to(dtype)
    expected = to_tensor(scores.double().numpy().argmax(1))
    for strided_scores in (scores, scores.T.contiguous().T):
        assert backend.update_and_compute(sm.Multiclass(class_count), strided_scores, expected).accuracy() == 1
    for nan in (math.nan, -math.nan):
        scores[3, class_count - 1] = nan
        assert backend.update_and_compute(sm.Multiclass(class_count, on_invalid="skip"), scores, expected).skipped == 1


def test_counts_when_tile_count_exceeds_program_count(backend, monkeypatch):
    if backend.name == "cuda":
        monkeypatch.setattr("streammetrics.kernels.cuda.plans.MAX_PROGRAMS", 2)
    rng = np.random.default_rng(0)
    y_true, y_pred = (to_tensor(rng.integers(0, 2, (1100, 5))) for _ in range(2))
    assert_close(
        backend.update_and_compute(sm.Multilabel(5), y_pred, y_true).confusion_matrix(),
        sk.multilabel_confusion_matrix(y_true, y_pred),
    )
    assert_close(
        backend.update_and_compute(sm.Binary(), y_pred, y_true).confusion_matrix(),
        sk.confusion_matrix(y_true.flatten(), y_pred.flatten()),
    )
