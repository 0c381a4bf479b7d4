"""Intervals, and differences between two models. benchmarks/coverage.py has the fuller simulation."""

import numpy as np
import pytest
import torch
from scipy import stats

import streammetrics as sm
from benchmarks.coverage import SETTINGS, make_paired_result, make_population, make_result, measure_coverage
from tests.helpers import assert_close, to_tensor
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    SCORES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
)
from tests.result_factories import update_and_compute

POPULATION_MATRIX = np.array([[0.45, 0.04, 0.01], [0.05, 0.25, 0.03], [0.02, 0.03, 0.12]])


@pytest.mark.parametrize("score_name", ["f1", "accuracy", "mcc"])
def test_interval_coverage_is_nominal(score_name):
    assert 0.93 <= measure_coverage(POPULATION_MATRIX, 1000, score_name, {}, trials=500).coverage <= 0.97


@pytest.mark.parametrize(
    ("setting", "row_count", "score_name", "arguments"),
    [
        ("binary, 99% right", 100, "accuracy", {}),
        ("binary, 1% positive", 100, "balanced_accuracy", {}),
        ("binary, 1% positive", 500, "f1", {}),
        ("binary, 1% positive", 100, "mcc", {}),
        ("binary, 10% unanswered", 20, "specificity", {}),
        ("3 classes, 10% unanswered", 20, "kappa", {}),
        ("3 classes, one rare", 100, "f1", {"labels": [1, 2]}),
        ("3 classes, one never found", 800, "precision", {}),
        ("3 classes, one never found", 800, "recall", {}),
        ("10 classes, 99% right", 100, "kappa", {"weights": "quadratic"}),
        ("10 classes, long tail", 100, "recall", {}),
        ("100 classes, 80% right", 500, "f1", {}),
        ("100 classes, long tail", 100, "precision", {"average": "weighted"}),
        ("paired binary, 99% right", 100, "accuracy", {}),
        ("paired binary, 1% positive", 500, "f1", {}),
        ("paired 10 classes, long tail", 100, "f1", {}),
    ],
)
def test_coverage_of_small_imbalanced_and_high_accuracy_samples(setting, row_count, score_name, arguments):
    assert (
        measure_coverage(SETTINGS[setting][0], row_count, score_name, arguments, trials=100, resamples=400).coverage
        >= 0.92
    )


@pytest.mark.parametrize(("row_count", "true_recall"), [(50, 0.98), (100, 0.99), (20, 0.8), (30, 0.5), (300, 0.99)])
def test_exact_binomial_coverage_of_recall(row_count, true_recall):
    intervals = [
        make_result(np.array([[0, 0], [row_count - true_positive_count, true_positive_count]])).interval("recall")
        for true_positive_count in range(row_count + 1)
    ]
    is_covered = [low <= true_recall <= high for low, high in intervals]
    assert stats.binom.pmf(range(row_count + 1), row_count, true_recall) @ is_covered >= 0.93


def test_extreme_score_has_nonzero_interval_width():
    assert_close(update_and_compute(sm.Binary(), [1] * 20, [1] * 20).interval("recall"), (0.84, 1), 0.02)
    assert_close(update_and_compute(sm.Binary(), [0] * 8, [1] * 8).interval("recall"), (0, 0.32), 0.02)
    assert_close(update_and_compute(sm.Multiclass(300), range(20), range(20)).interval("accuracy"), (0.84, 1), 0.02)
    value, low, high, _ = update_and_compute(sm.Paired(sm.Binary()), [0] * 3, [1] * 3, [1] * 3).difference("accuracy")
    assert low < 0 < value == high == 1


@pytest.mark.parametrize(("class_count", "row_count"), [(2, 10_000), (10, 10_000), (100, 20_000)])
def test_large_sample_interval_matches_standard_bootstrap(class_count, row_count):
    rng = np.random.default_rng(0)
    matrix = rng.multinomial(row_count, make_population(np.ones(class_count), 0.8).ravel())
    replicates = rng.multinomial(row_count, matrix / row_count, 300).reshape(-1, class_count, class_count)
    scores = [make_result(replicate).f1() for replicate in replicates]
    low, high = make_result(matrix.reshape(class_count, class_count)).interval("f1")
    assert 0.85 < (high - low) / (2 * 1.96 * np.std(scores)) < 1.15


def test_undefined_score_has_nan_interval():
    result = update_and_compute(sm.Binary(), [0, 1, 0], [0, 0, 0])
    for bounds in (result.interval("recall"), result.interval("recall", zero_division=1), result.interval("mcc")):
        assert np.isnan(bounds).all()
    for bounds in update_and_compute(sm.Multiclass(3), [0, 1], [0, 0]).interval("recall", average=None):
        assert np.isnan(bounds).tolist() == [False, True, True]
    assert np.isnan(
        update_and_compute(sm.Paired(sm.Binary()), [0, 0], [1, 1], [1, 1]).difference("precision")[1:]
    ).all()


def test_per_class_interval_matches_single_label_interval():
    result = make_updated_accumulator("multiclass", range(200)).compute()
    for score_name in ("f1", "npv"):
        low, high = result.interval(score_name, average=None, labels=iter("db"))
        assert (low[1], high[1]) == result.interval(score_name, labels=["b"])
    assert_close(
        make_updated_accumulator("no matrix", range(200)).compute().interval("f1", average=None),
        result.interval("f1", average=None),
    )


@pytest.mark.parametrize("score_name", ["f1", "accuracy"])
def test_type_i_error_rate_is_nominal(score_name):
    rng, probabilities, trial_count = (
        np.random.default_rng(1),
        make_population([1, 1], 0.8, 0.8, copy_probability=0.3),
        600,
    )
    joint_tables = rng.multinomial(1000, probabilities.ravel(), trial_count).reshape(-1, 2, 2, 2)
    differences = [
        make_paired_result(joint_table).difference(score_name, seed=seed)
        for seed, joint_table in enumerate(joint_tables)
    ]
    assert 0.03 <= np.mean([difference.p_value < 0.05 for difference in differences]) <= 0.07
    assert 0.93 <= np.mean([difference.low <= 0 <= difference.high for difference in differences]) <= 0.97


def test_bucketed_resampling_matches_exact_resampling():
    joint_table = np.random.default_rng(0).multinomial(50_000, make_population(np.ones(30), 0.8, 0.804, 0.2).ravel())
    result = make_paired_result(joint_table.reshape(30, 30, 30))
    bucketed_difference, exact_difference = result.difference("recall", average="micro"), result.difference("accuracy")
    assert_close(bucketed_difference[:3], exact_difference[:3], 0.1 * (exact_difference.high - exact_difference.low))
    assert_close(bucketed_difference.p_value, exact_difference.p_value, 0.05)


@pytest.mark.parametrize("store_matrix", [True, False])
def test_accuracy_p_value_matches_mcnemar(backend, store_matrix):
    preds_a, preds_b = (
        to_tensor([0] * 100 + [0] * 12 + [1] * 25 + [2] * 9),
        to_tensor([0] * 100 + [2] * 12 + [0] * 25 + [1] * 9),
    )
    result = backend.update_and_compute(
        sm.Paired(sm.Multiclass(3, confusion_matrix=store_matrix)), preds_a, preds_b, torch.zeros(146)
    )
    difference = result.difference("accuracy", resamples=50_000)
    assert_close(difference.value, 13 / 146)
    assert_close(difference.p_value, stats.binomtest(12, 37).pvalue, 0.003)
    assert difference.low < difference.value < difference.high and "b - a" in str(result)


@pytest.mark.parametrize("metric_kind", ["multiclass", "multilabel", "no matrix"])
def test_paired_results_match_standalone_accumulators(backend, metric_kind):
    (preds, target), keywords = make_update_arguments(metric_kind, range(60), weighted=True)
    result, reference_metric = (
        backend.update_and_compute(
            sm.Paired(ACCUMULATOR_FACTORIES[metric_kind]()), preds, SCORES[:60, 1], target, **keywords
        ),
        ACCUMULATOR_FACTORIES[metric_kind](),
    )
    reference_metric.update(SCORES[:60, 1], target, **keywords)
    assert_close(
        [*result.a.to_dict(per_class=True).values()],
        compute_score_list(make_updated_accumulator(metric_kind, range(60), True)),
    )
    assert_close([*result.b.to_dict(per_class=True).values()], compute_score_list(reference_metric))


def test_sample_invalid_for_one_model_is_excluded_from_both(backend):
    inputs = to_tensor([0.9, 0.9, 0.1]), to_tensor([0.9, np.nan, 0.9]), to_tensor([1, 1, 1])
    result = backend.update_and_compute(sm.Paired(sm.Binary(on_invalid="skip")), *inputs)
    assert (result.a.n, result.b.n, result.skipped, result.difference("recall").value) == (2, 2, 1, 0.5)
    backend.assert_rejects_batch(sm.Paired(sm.Binary()), *inputs, match="preds_b holds nan")


def test_single_label_difference_matches_binary():
    (preds_a, preds_b, y_true), _ = make_update_arguments("paired multilabel", range(200))
    multilabel_result = make_updated_accumulator("paired multilabel", range(200)).compute()
    binary_result = update_and_compute(sm.Paired(sm.Binary(threshold=0.2)), preds_a[:, 3], preds_b[:, 3], y_true[:, 3])
    assert multilabel_result.difference("f1", labels=[3]) == binary_result.difference("f1")
    assert_close(
        np.array(multilabel_result.a.interval("f1", average=None, resamples=20_000))[:, 3],
        binary_result.a.interval("f1", resamples=20_000),
        0.01,
    )
    assert_close(
        multilabel_result.difference("accuracy").value, multilabel_result.b.accuracy() - multilabel_result.a.accuracy()
    )


def test_accuracy_intervals_match_binomial_quantiles():
    for metric_kind, arguments in (("multiclass", {"top_k": 2}), ("multilabel", {})):
        result = make_updated_accumulator(metric_kind, range(200)).compute()
        expected = np.array(stats.binom.interval(0.9, 200, result.accuracy(**arguments))) / 200
        assert_close(result.interval("accuracy", 0.9, resamples=20_000, **arguments), expected, 0.008)
    assert result.interval("accuracy") == result.interval("accuracy")
    assert np.isnan(sm.Binary().compute().interval("f1")).all()


@pytest.mark.parametrize(
    ("invalid_call", "error_pattern"),
    [
        (lambda: make_updated_accumulator("multiclass", range(9), True).compute().interval("f1"), "weighted"),
        (lambda: make_updated_accumulator("binary", range(9)).compute().interval("f1"), "pixels or tokens"),
        (lambda: make_updated_accumulator("multilabel", range(9)).compute().interval("f1"), "average over labels"),
        (
            lambda: make_updated_accumulator("multilabel", range(9)).compute().interval("hamming_loss"),
            "average over labels",
        ),
        (lambda: make_updated_accumulator("no matrix", range(9)).compute().interval("f1"), "confusion_matrix=True"),
        (
            lambda: make_updated_accumulator("multiclass", range(9)).compute().interval("f1", average="samples"),
            "sum of the rows",
        ),
        (lambda: make_updated_accumulator("multiclass", range(9)).compute().interval("f1", level=95), "use 0.95"),
        (lambda: make_updated_accumulator("multiclass", range(9)).compute().interval("auc"), "score is 'auc'"),
        (lambda: make_updated_accumulator("paired", range(9), True).compute().difference("f1"), "weighted"),
        (lambda: make_updated_accumulator("paired", range(9)).compute().difference("accuracy", top_k=2), "no top_k"),
        (
            lambda: make_updated_accumulator("paired multilabel", range(9)).compute().difference("f1"),
            "average over labels",
        ),
        (lambda: sm.Paired(sm.Multiclass(300)).compute().difference("f1"), "confusion_matrix=True"),
    ],
)
def test_unsupported_interval_requests_raise(invalid_call, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        invalid_call()
