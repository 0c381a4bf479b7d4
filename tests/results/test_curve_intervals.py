"""Intervals for AP and AUROC."""

import numpy as np
import pytest
from scipy import stats

import streammetrics as sm
from streammetrics.results import curve_intervals
from streammetrics.results.steps import Steps
from tests.helpers import assert_close
from tests.result_factories import update_and_compute

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")

SCORE_NAMES = ["auroc", "average_precision"]


def sample_binary_result(rng, distribution, auroc, positive_count, negative_count, **settings):
    y_true = np.arange(positive_count + negative_count) < positive_count
    scores = rng.normal(size=len(y_true))
    if distribution == "normal":
        scores += y_true * 2**0.5 * stats.norm.ppf(auroc)
    elif distribution == "mixture":  # Most positives are separable; the rest score like negatives.
        scores += 20 * y_true * (rng.random(len(y_true)) < 2 * auroc - 1)
    else:
        scores = 1.0 * (rng.random(len(y_true)) < np.where(y_true, auroc, 1 - auroc))
    return update_and_compute(sm.BinaryCurves(scores="raw", **settings), scores, y_true)


def sample_multiclass_result(rng, class_count, row_count, **settings):
    y_true = rng.integers(class_count, size=row_count)
    logits = rng.normal(size=(row_count, class_count)) + 2 * np.eye(class_count)[y_true]
    return update_and_compute(sm.MulticlassCurves(class_count, scores="logits", **settings), logits, y_true)


def assert_coverage(population, samples, score_name, **arguments):
    population_score, covered_count = getattr(population, score_name)(**arguments), 0
    for seed, sample in enumerate(samples):
        low, high = sample.interval(score_name, seed=seed, resamples=300, **arguments)
        assert 0 <= low <= getattr(sample, score_name)(**arguments) <= high <= 1 and low < high
        covered_count += low <= population_score <= high
    assert covered_count >= 0.92 * len(samples)


@pytest.mark.parametrize("distribution", ["normal", "mixture", "bernoulli"])
@pytest.mark.parametrize("auroc", [0.6, 0.9, 0.99])
@pytest.mark.parametrize("negative_count", [20, 1980])
def test_coverage_with_20_positives(distribution, auroc, negative_count):
    rng, population_factor = np.random.default_rng(0), 10**6 // (20 + negative_count)
    population = sample_binary_result(
        rng, distribution, auroc, 20 * population_factor, negative_count * population_factor
    )
    samples = [sample_binary_result(rng, distribution, auroc, 20, negative_count) for _ in range(100)]
    for score_name in SCORE_NAMES:
        assert_coverage(population, samples, score_name)
    assert_coverage(population, samples, "auroc", max_fpr=0.2)


@pytest.mark.parametrize("positive_count", [5, 20, 50])
def test_coverage_when_positives_rank_first_or_last(positive_count):
    y_true, top_ranked_counts, true_aurocs = (
        np.arange(positive_count + 2000) < positive_count,
        np.arange(positive_count + 1),
        np.linspace(0.5, 0.995, 200),
    )
    results = (
        update_and_compute(sm.BinaryCurves(), np.where(y_true, np.arange(len(y_true)) < top_ranked_count, 0.5), y_true)
        for top_ranked_count in top_ranked_counts
    )
    low, high = np.transpose([result.interval("auroc") for result in results])
    is_covered = (low <= true_aurocs[:, None]) & (true_aurocs[:, None] <= high)
    assert (stats.binom.pmf(top_ranked_counts, positive_count, true_aurocs[:, None]) * is_covered).sum(1).min() >= 0.92


@pytest.mark.parametrize(("class_count", "row_count"), [(3, 30), (12, 40)])
def test_coverage_of_class_averages(class_count, row_count):
    rng = np.random.default_rng(0)
    population, samples = (
        sample_multiclass_result(rng, class_count, 100_000),
        [sample_multiclass_result(rng, class_count, row_count) for _ in range(100)],
    )
    for score_name in SCORE_NAMES:
        for average in ("macro", "micro", "weighted"):
            assert_coverage(population, samples, score_name, average=average)


@pytest.mark.parametrize("score_name", SCORE_NAMES)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_large_sample_interval_matches_standard_bootstrap(score_name, average):
    rng = np.random.default_rng(0)
    y_true = (rng.random((3000, 1)) < [0.1, 0.5, 0.6]).astype(int)
    scores = rng.normal(size=(3000, 1)) + rng.normal(size=y_true.shape) / 2 + y_true * [3, 1, 0]

    def compute_on_rows(row_indices):
        return update_and_compute(sm.MultilabelCurves(3, scores="raw"), scores[row_indices], y_true[row_indices])

    bootstrap_scores = [
        getattr(compute_on_rows(rng.integers(3000, size=3000)), score_name)(average) for _ in range(400)
    ]
    low, high = compute_on_rows(slice(None)).interval(score_name, average=average, resamples=4000)
    assert 0.9 < (high - low) / (2 * 1.96 * np.std(bootstrap_scores)) < 1.2


def test_influences_match_finite_differences():
    positive_counts, negative_counts, epsilon = np.array([3.0, 0, 2, 5, 1]), np.array([1.0, 4, 6, 2, 9]), 1e-6
    steps = Steps(positive_counts, positive_counts, positive_counts, negative_counts)
    for area_index, max_fpr, influences in (
        (0, 1, curve_intervals.compute_ap_influences(steps)),
        (1, 1, curve_intervals.compute_auroc_influences(steps, 1.0)),
        (1, 0.4, curve_intervals.compute_auroc_influences(steps, 0.4)),
    ):
        for field_name, expected in (
            ("positive_counts", influences.positive_influences),
            ("negative_counts", influences.negative_influences),
        ):
            perturbed_steps = [
                steps._replace(**{field_name: getattr(steps, field_name) + perturbation})
                for perturbation in epsilon * np.eye(5)
            ]
            areas = np.array(
                [
                    curve_steps.compute_areas(True, float(max_fpr))[area_index, 0]
                    for curve_steps in [steps, *perturbed_steps]
                ]
            )
            assert_close((areas[1:] - areas[0]) / epsilon / (max_fpr * (2 - max_fpr)), expected, 1e-6)


@pytest.mark.parametrize("score_name", SCORE_NAMES)
def test_duplicated_labels_do_not_narrow_interval(score_name):
    rng = np.random.default_rng(0)
    y_true = rng.integers(0, 2, (60, 1))
    scores = rng.normal(size=y_true.shape) + 2 * y_true
    result = update_and_compute(sm.MultilabelCurves(8, scores="raw"), np.tile(scores, 8), np.tile(y_true, 8))
    assert_close(
        result.interval(score_name, resamples=20_000), result.interval(score_name, resamples=20_000, labels=[3]), 0.01
    )


@pytest.mark.parametrize("score_name", SCORE_NAMES)
def test_binned_scores_widen_the_interval(score_name):
    exact, binned = (
        sample_binary_result(np.random.default_rng(0), "normal", 0.8, 500, 500, max_bytes=max_bytes)
        for max_bytes in (10**6, 600)
    )
    (low, high), (wider_low, wider_high) = exact.interval(score_name), binned.interval(score_name)
    assert not binned.exact and wider_low < low < high < wider_high


def test_interval_is_deterministic_given_seed():
    result = sample_multiclass_result(np.random.default_rng(0), 3, 100)
    assert result.interval("auroc") == result.interval("auroc") != result.interval("auroc", seed=1)


@pytest.mark.parametrize("score_name", SCORE_NAMES)
def test_intervals_of_undefined_and_extreme_scores(score_name):
    result = update_and_compute(sm.MultilabelCurves(3), [[0.1, 0.1, 0.9], [0.9, 0.9, 0.1]], [[0, 0, 0], [1, 0, 1]])
    low, high = result.interval(score_name, average=None, labels=iter([1, 0, 2]))
    assert np.isnan([low[0], high[0]]).all() and low[1] < 0.5 and high[1] == 1 and high[2] > 0.9
    assert np.isnan(sm.BinaryCurves().compute().interval(score_name)).all()
    assert np.isnan(sm.MulticlassCurves(3).compute().interval(score_name)).all()
    assert update_and_compute(sm.MultilabelCurves(2), [[0.1, 0.2]], [[1, 1]]).interval("average_precision")[0] < 0.5


@pytest.mark.parametrize(
    ("invalid_call", "error_pattern"),
    [
        (
            lambda: update_and_compute(sm.BinaryCurves(), [0.1, 0.9], [0, 1], weight=[1, 2]).interval("auroc"),
            "weighted",
        ),
        (lambda: update_and_compute(sm.BinaryCurves(), [[0.1, 0.9, 0.8]], [[0, 1, 1]]).interval("auroc"), "or tokens"),
        (
            lambda: update_and_compute(sm.MulticlassCurves(2), np.ones((1, 2, 3)), [[0, 1, 1]]).interval("auroc"),
            "pixels",
        ),
        (
            lambda: sample_multiclass_result(np.random.default_rng(0), 3, 900, max_bytes=2500).interval("auroc"),
            "Raise max_bytes",
        ),
        (lambda: sm.BinaryCurves().compute().interval("auroc", resamples=0), "resamples is 0"),
        (lambda: sm.BinaryCurves().compute().interval("f1"), "score is 'f1'"),
        (lambda: sm.BinaryCurves().compute().interval("auroc", 95), "use 0.95"),
    ],
)
def test_unsupported_interval_requests_raise(invalid_call, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        invalid_call()
