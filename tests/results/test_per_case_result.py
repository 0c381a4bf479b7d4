"""Scores, exports and intervals of `PerCaseResult`."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from sklearn import metrics as sk

import streammetrics as sm
from benchmarks.coverage import (
    measure_case_coverage,
    sample_lesions,
    sample_multilabel_rows,
    sample_organs,
    sample_sentences,
)
from tests.helpers import assert_close, choose_random, rngs, to_tensor
from tests.result_factories import update_and_compute

NAN = math.nan


def compute_per_case_result(make_metric, preds, target, ids=None, weights=None):
    return update_and_compute(sm.PerCase(make_metric()), preds, target, ids=ids, weight=weights)


def make_four_case_result(**options):
    """Return a result of four cases: recall 0.5, one false positive, only true negatives, and only ignored targets."""
    preds, target = (
        to_tensor([[1, 0, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1]]),
        to_tensor([[1, 1, 0], [0, 0, 0], [0, 0, 0], [-100] * 3]),
    )
    return compute_per_case_result(sm.Binary, preds, target, list("abcd"), **options)


@settings(max_examples=15)
@given(rng=rngs)
def test_dice_matches_monai(rng):
    from monai.metrics import DiceMetric

    class_count, include_background = choose_random(rng, [3, 6]), choose_random(rng, [True, False])
    y_true = to_tensor(rng.integers(0, class_count, (5, 3, 2)) * (rng.random((5, 1, 1)) < 0.8))
    y_true[0, 0, 0] = 1
    y_pred = torch.where(
        to_tensor(rng.random(y_true.shape) < 0.6), y_true, to_tensor(rng.integers(0, class_count, y_true.shape))
    )
    result = compute_per_case_result(
        lambda: sm.Multiclass(class_count, confusion_matrix=False, one_hot=False), y_pred, y_true
    )
    one_hot_inputs = [torch.nn.functional.one_hot(labels, class_count).movedim(-1, 1) for labels in (y_pred, y_true)]
    for skip in ("empty_target", None):
        monai_metric = DiceMetric(include_background=include_background, ignore_empty=skip is not None)
        score_options = {"labels": None if include_background else range(1, class_count), "skip": skip}
        assert_close(result.table("f1", **score_options), monai_metric(*one_hot_inputs), 1e-6)
        assert_close(result.f1(**score_options), monai_metric.aggregate().item(), 1e-6)
        assert_close(np.nan_to_num(result.f1(None, **score_options)), monai_metric.aggregate("mean_batch"), 1e-6)


def test_multilabel_rows_match_sklearn():
    rng = np.random.default_rng(0)
    y_true, y_pred = rng.integers(0, 2, (2, 12, 4))
    y_true[:, 0], weights = 1, rng.random(12)
    result = compute_per_case_result(lambda: sm.Multilabel(4), y_pred, y_true, weights=weights)
    assert_close(result.jaccard(), sk.jaccard_score(y_true, y_pred, average="samples", sample_weight=weights))
    assert_close(result.pooled.f1(), sk.f1_score(y_true, y_pred, average="macro", sample_weight=weights))


def test_skip_modes_for_class_absent_from_case():
    result = make_four_case_result()
    assert (result.ids, result.n, result.pooled.n) == (list("abc"), 3, 9)
    assert_close(result.table(labels=[1]), [[2 / 3], [0], [NAN]])
    assert_close([result.f1(), result.f1(skip="empty_target"), result.f1(skip=None)], [1 / 3, 2 / 3, 5 / 9])
    assert_close([result.precision(), result.recall(), result.jaccard()], [0.5, 0.25, 0.25])
    assert_close(result.f1("macro"), np.mean([2 / 3, 0.4, 1]))
    assert result.worst(9) == [("b", 0), ("a", 2 / 3)] and result.worst(1, "recall", skip="empty_target") == [
        ("a", 0.5)
    ]
    assert_close(make_four_case_result(weights=np.array([3.0, 1, 1, 1])).f1(), 0.5)


def test_excluded_background_still_contributes_false_positives():
    assert (
        compute_per_case_result(lambda: sm.Multiclass(2), to_tensor([[1, 1, 1, 1]]), to_tensor([[0, 0, 0, 1]])).f1(
            labels=[1]
        )
        == 0.4
    )


def test_ignored_class_score_is_nan():
    result = compute_per_case_result(
        lambda: sm.Multiclass(3, ignore_index=0), to_tensor([[1, 0, 2, 2, 1]]), to_tensor([[1, 1, 2, 2, 0]])
    )
    assert_close([result.f1(), result.f1(skip=None), *result.f1(None)], [5 / 6, 5 / 6, NAN, 2 / 3, 1])


def test_result_exports_and_pickle_round_trip():
    result = make_four_case_result()
    assert result.to_dict("val/", per_class=True)["val/f1/1"] == result.to_frame().f1["mean of cases"] == 1 / 3
    assert result.to_dict()["pooled/f1"] == 0.5
    unpickled, pooled = pickle.loads(pickle.dumps([result, result.pooled]))
    assert str(unpickled) == str(result) and unpickled.worst() == result.worst()
    assert unpickled.interval("f1") == result.interval("f1") and pooled.interval("f1") == result.pooled.interval("f1")


def test_result_without_cases():
    result = compute_per_case_result(lambda: sm.Multiclass(3), to_tensor([[1, 1]]), to_tensor([[-100, -100]]))
    assert (result.n, result.worst(), result.table().shape) == (0, [], (0, 3)) and "nan" in str(result)
    for checked_result in (result, result.pooled):
        assert (
            np.isnan([checked_result.f1(), *checked_result.interval("f1")]).all()
            and np.isnan(checked_result.interval("f1", average=None)).all()
        )


@pytest.mark.parametrize(
    ("sample_cases", "score_name", "arguments"),
    [
        (sample_lesions, "f1", {}),
        (sample_lesions, "pooled f1", {}),
        (sample_organs, "f1", {"labels": [1, 2, 3]}),
        (sample_organs, "pooled jaccard", {}),
        (sample_sentences, "pooled f1", {}),
        (sample_sentences, "pooled accuracy", {}),
        (sample_multilabel_rows, "pooled f1", {}),
    ],
)
def test_interval_coverage_with_30_cases(sample_cases, score_name, arguments):
    measurement = measure_case_coverage(sample_cases, 30, score_name, arguments, trials=100, resamples=400)
    assert measurement.coverage >= 0.92 and measurement.width < 0.4


def test_single_row_cases_match_row_level_intervals():
    rng = np.random.default_rng(0)
    y_true = rng.integers(0, 3, 1200)
    logits, metric = rng.normal(size=(1200, 3)) + 2 * np.eye(3)[y_true], sm.Multiclass(3, top_k=2)
    metric.update(logits, y_true)
    pooled = compute_per_case_result(lambda: sm.Multiclass(3, top_k=2, confusion_matrix=False), logits, y_true).pooled
    for score_name, arguments in (("f1", {}), ("mcc", {}), ("accuracy", {"top_k": 2}), ("npv", {"average": None})):
        assert_close(
            pooled.interval(score_name, **arguments), metric.compute().interval(score_name, **arguments), 0.006
        )


def test_per_class_interval_matches_single_label_interval():
    result = sample_organs(np.random.default_rng(0), 30)
    for checked_result in (result, result.pooled):
        low, high = checked_result.interval("f1", average=None)
        assert_close((low[2], high[2]), checked_result.interval("f1", labels=[2]))


@pytest.mark.parametrize(
    ("query_result", "error_pattern"),
    [
        (lambda result: result.table("mcc"), "score is 'mcc'"),
        (lambda result: result.f1(skip=True), "skip is True"),
        (lambda result: result.f1("micro"), "average is 'micro'"),
        (lambda result: result.worst("f1"), "k is 'f1'"),
        (lambda result: result.interval("f1", 95), "use 0.95"),
    ],
)
def test_invalid_result_arguments_raise(query_result, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        query_result(make_four_case_result())


def test_unsupported_interval_error_suggests_per_case():
    pixels, labels = sm.Binary(one_hot=False), sm.Multilabel(2)
    for metric in (pixels, labels):
        metric.update([[1, 0]], [[1, 1]])
    for metric in (pixels, labels, sm.Spans(["O", "B-x"])):
        with pytest.raises(ValueError, match="PerCase"):
            metric.compute().interval("f1")
