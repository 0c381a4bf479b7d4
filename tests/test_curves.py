import math
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from sklearn import metrics as sk

import streammetrics as sm
from streammetrics.kernels.bins import compute_bin_indices
from streammetrics.kernels.spec import Bins
from streammetrics.results.steps import Steps, compute_bin_ranges
from tests.helpers import (
    FLOAT_DTYPES,
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    rngs,
    to_tensor,
)
from tests.result_factories import update_and_compute

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


def compute_sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def make_binary_data(rng, score_type, row_count):
    y_true = rng.integers(0, 2, row_count)
    y_true[:2] = 0, 1
    logits = ((rng.normal(size=row_count) + y_true) * choose_random(rng, [1e-3, 1, 4])).round(
        choose_random(rng, [0, 1, 8])
    )
    return to_tensor(compute_sigmoid(logits) if score_type == "probabilities" else logits).to(
        choose_random(rng, FLOAT_DTYPES)
    ), y_true


@given(rng=rngs)
def test_exact_binary_curves_match_sklearn(backend, rng):
    score_type, row_count = choose_random(rng, ["probabilities", "logits", "raw"]), rng.integers(2, 80)
    (scores, y_true), weight = make_binary_data(rng, score_type, row_count), make_random_weights(rng, row_count)
    result = compute_with_random_batching(
        backend, rng, lambda: sm.BinaryCurves(scores=score_type), scores, to_tensor(y_true), weight=weight
    )
    reference_inputs, weight_keywords = (
        (y_true, scores.double().numpy()),
        {"sample_weight": None if weight is None else weight.double().numpy()},
    )
    assert result.exact and result.auroc_bounds() == (result.auroc(),) * 2
    assert_close(result.average_precision(), sk.average_precision_score(*reference_inputs, **weight_keywords))
    assert_close(result.auroc(), sk.roc_auc_score(*reference_inputs, **weight_keywords))
    precision, recall, thresholds = sk.precision_recall_curve(*reference_inputs, **weight_keywords)
    assert_close(result.pr_curve()[:2], [precision[:-1], recall[:-1]])
    assert_close(
        result.roc_curve()[:2], sk.roc_curve(*reference_inputs, drop_intermediate=False, **weight_keywords)[:2]
    )
    if score_type != "logits":
        assert_close(result.pr_curve().thresholds, thresholds)
    beta = choose_random(rng, [0.5, 1, 2])
    best_fbeta = max(
        sk.fbeta_score(y_true, reference_inputs[1] >= threshold, beta=beta, **weight_keywords)
        for threshold in thresholds[:: 1 if row_count < 15 else 10**6]
    )
    actual_fbeta = result.at(result.best_threshold(beta)).fbeta(beta)
    assert actual_fbeta >= best_fbeta - 1e-12 and (row_count >= 15 or actual_fbeta <= best_fbeta + 1e-12)


@given(rng=rngs)
def test_bounds_contain_exact_areas_and_thresholds_round_trip(backend, rng):
    score_type, row_count = choose_random(rng, ["probabilities", "logits", "raw"]), rng.integers(2, 900)
    (scores, y_true), weight = make_binary_data(rng, score_type, row_count), make_random_weights(rng, row_count)
    settings = {"scores": score_type, "max_bytes": choose_random(rng, [600, 2100, 4100, 10**6])}
    result = compute_with_random_batching(
        backend, rng, lambda: sm.BinaryCurves(**settings), scores, to_tensor(y_true), weight=weight
    )
    single_batch_result = backend.update_and_compute(
        sm.BinaryCurves(**settings), scores, to_tensor(y_true), weight=weight
    )
    assert result.exact == single_batch_result.exact
    assert_close(result.pr_curve(), single_batch_result.pr_curve())
    reference_inputs, sample_weight = (
        (y_true, scores.double().numpy()),
        None if weight is None else weight.double().numpy(),
    )
    for name, reference_function in (("average_precision", sk.average_precision_score), ("auroc", sk.roc_auc_score)):
        low, high = getattr(result, f"{name}_bounds")()
        assert (
            low - 1e-13 <= reference_function(*reference_inputs, sample_weight=sample_weight) <= high + 1e-13
            and low <= getattr(result, name)() <= high
        )
    curve = result.pr_curve()
    for index in rng.integers(len(curve.recall), size=3):
        thresholded_result = backend.update_and_compute(
            sm.Binary(scores=score_type, threshold=curve.thresholds[index]), scores, to_tensor(y_true), weight=weight
        )
        assert_close(
            [thresholded_result.precision(), thresholded_result.recall()], [curve.precision[index], curve.recall[index]]
        )
        assert_close(result.at(curve.thresholds[index]).confusion_matrix(), thresholded_result.confusion_matrix())


@given(rng=rngs)
def test_multiclass_and_multilabel_curves_match_sklearn(backend, rng):
    class_count, row_count, is_multiclass = rng.integers(2, 6), rng.integers(12, 200), rng.random() < 0.5
    y_true = np.r_[np.arange(class_count), rng.integers(0, class_count, row_count - class_count)]
    indicator_target = np.eye(class_count, dtype=int)[y_true]
    logits, weight = (
        to_tensor((rng.normal(size=(row_count, class_count)) + indicator_target).round(1)).float(),
        make_random_weights(rng, row_count),
    )
    score_type, max_bytes = choose_random(rng, ["logits", "probabilities"]), choose_random(rng, [2500, 10**6])
    scores = logits if score_type == "logits" else logits.softmax(1)
    metric_class = sm.MulticlassCurves if is_multiclass else sm.MultilabelCurves
    result = compute_with_random_batching(
        backend,
        rng,
        lambda: metric_class(class_count, scores=score_type, max_bytes=max_bytes),
        scores,
        to_tensor(y_true if is_multiclass else indicator_target),
        weight=weight,
    )
    ranking_scores = (
        backend.move_to_device(scores).log_softmax(1).cpu() if is_multiclass and score_type == "logits" else scores
    )
    sample_weight = None if weight is None else weight.double().numpy()
    for average in ("macro", "micro", "weighted", None):
        for name, reference_function in (
            ("average_precision", sk.average_precision_score),
            ("auroc", sk.roc_auc_score),
        ):
            low, high = getattr(result, f"{name}_bounds")(average)
            expected = reference_function(
                indicator_target, ranking_scores.double().numpy(), average=average, sample_weight=sample_weight
            )
            assert np.all((low - 1e-12 <= expected) & (expected <= high + 1e-12))
            assert not result.exact or np.array_equal(low, high)
    best_thresholds = result.best_threshold()
    curves = result.pr_curve()
    assert_close(
        result.at(best_thresholds).f1(None),
        [np.nanmax(2 * precision * recall / (precision + recall + 1e-300)) for precision, recall, _ in curves],
    )
    if not is_multiclass:
        thresholded_result = backend.update_and_compute(
            sm.Multilabel(class_count, scores=score_type, threshold=best_thresholds),
            scores,
            to_tensor(indicator_target),
            weight=weight,
        )
        assert_close(thresholded_result.confusion_matrix(), result.at(best_thresholds).confusion_matrix())
        assert_close(result.at(best_thresholds).accuracy(), thresholded_result.accuracy() if result.exact else math.nan)
        assert_close(result.n, thresholded_result.n)


@pytest.mark.parametrize("score_type", ["probabilities", "logits"])
@pytest.mark.parametrize(
    ("positive_rate", "scale"),
    [(0.5, 1), (0.002, 1), (0.3, 12), (0.5, 1e-4)],
    ids=["balanced", "rare", "overconfident", "flat"],
)
def test_binned_areas_are_accurate_within_4_mib(score_type, positive_rate, scale):
    rng = np.random.default_rng(1)
    y_true = rng.random(2_000_000) < positive_rate
    logits = scale * (rng.normal(size=len(y_true)) + 1.5 * y_true - 0.5)
    scores = (logits if score_type == "logits" else compute_sigmoid(logits)).astype(np.float32)
    binned_metric, exact_metric = (
        sm.BinaryCurves(scores=score_type, max_bytes=4 * 2**20),
        sm.BinaryCurves(scores=score_type),
    )
    for batch_inputs in zip(np.split(scores, 20), np.split(y_true, 20), strict=True):
        binned_metric.update(*batch_inputs)
        exact_metric.update(*batch_inputs)
        assert sum(tensor.nbytes for tensor in binned_metric.state_dict()["shared"]) <= 4 * 2**20
    result, exact_result = binned_metric.compute(), exact_metric.compute()
    assert exact_result.exact and not result.exact
    assert_close(
        [result.average_precision(), result.auroc()], [exact_result.average_precision(), exact_result.auroc()], 5e-5
    )


@pytest.mark.parametrize("is_probability", [True, False])
@pytest.mark.parametrize("is_float64", [True, False])
def test_bin_edges_match_across_backends(backend, is_probability, is_float64):
    bins = Bins(is_probability, 0)
    lower_edges, upper_edges = (edges[::97] for edges in compute_bin_ranges(bins, is_float64))
    is_reachable = (lower_edges <= upper_edges) & ((lower_edges >= 0) & (upper_edges <= 1) if is_probability else True)
    scores = to_tensor(np.r_[lower_edges[is_reachable], upper_edges[is_reachable], 0, -0.0, 0.5, 1, 1.005, -0.005]).to(
        torch.float64 if is_float64 else torch.float32
    )
    assert (compute_bin_indices(scores.sort().values, bins).diff() >= 0).all()
    metric = sm.BinaryCurves(scores="probabilities" if is_probability else "raw")
    metric._local_states[0].store.bin_stored_rows()
    counts = backend.update_and_compute(metric, scores, torch.zeros(len(scores)))._histogram_tables[0, 0]
    assert_close(counts, np.bincount(compute_bin_indices(scores, bins), minlength=len(counts)))


@pytest.mark.parametrize(
    ("score_type", "batches", "expected_auroc"),
    [
        ("logits", [([0.9, 0.8], [0, 0]), ([1.1, 1.3], [1, 1])], 1),
        ("logits", [([20.0, 22, 25, 30], [0, 0, 1, 1])], 1),
        ("logits", [(to_tensor([7, 8, 9, 10], dtype=torch.bfloat16), [0, 0, 1, 1])], 1),
        ("logits", [([math.inf, math.inf, -math.inf, 1], [1, 0, 0, 1])], 0.625),
        ("probabilities", [([0.001, 0.002, 0.003, 0.004], [0, 0, 1, 1])], 1),
        ("probabilities", [([0.1, math.nan, 0.9], [0, -100, 1])], 1),
    ],
)
def test_auroc_of_known_inputs(backend, score_type, batches, expected_auroc):
    metric = sm.BinaryCurves(scores=score_type)
    for y_pred, y_true in batches:
        backend.update(metric, torch.as_tensor(y_pred), to_tensor(y_true))
    assert metric.compute().auroc() == expected_auroc


def test_inputs_are_copied_and_not_retained():
    metric, buffer = sm.BinaryCurves(), to_tensor([0.1, 0.9])
    metric.update(buffer, [0, 1])
    metric.update(buffer.copy_(to_tensor([0.8, 0.2])), [0, 1])
    assert metric.compute().auroc() == 0.75
    source_tensor = torch.rand(4, 1000, requires_grad=True).sigmoid()
    weak_references = [weakref.ref(source_tensor), weakref.ref(source_tensor.untyped_storage())]
    metric.update(source_tensor[:, 3], [0, 1, 0, 1])
    del source_tensor
    assert [weak_reference() for weak_reference in weak_references] == [None, None]


def test_absent_class_is_nan_and_excluded_from_averages(backend):
    logits = to_tensor([[math.inf, 0, 0], [-math.inf, 3, 0], [2, 1, 0]])
    result = backend.update_and_compute(sm.MulticlassCurves(3, scores="logits"), logits, to_tensor([0, 1, 0]))
    assert (result.auroc(), result.average_precision()) == (1, 1)
    assert_close([result.auroc(None), result.average_precision(None)], [[1, 1, math.nan]] * 2)


def test_images_with_ignored_pixels(backend):
    rng = np.random.default_rng(0)
    scores, y_true = to_tensor(rng.random((2, 3, 4, 5))), to_tensor(rng.integers(-1, 3, (2, 4, 5)))
    result = backend.update_and_compute(
        sm.MulticlassCurves(3, ignore_index=-1), scores, y_true, weight=to_tensor([1, 3])
    )
    weight, valid_scores = (
        to_tensor([1, 3])[:, None, None].expand_as(y_true)[y_true >= 0],
        scores.movedim(1, -1)[y_true >= 0],
    )
    assert_close(
        result.auroc(None),
        sk.roc_auc_score(np.eye(3)[y_true[y_true >= 0]], valid_scores, average=None, sample_weight=weight),
    )


def test_best_threshold_with_and_without_constraints():
    y_pred, y_true, metric = [0.2, 0.45, 0.6, 0.65], [0, 1, 0, 1], sm.BinaryCurves()
    metric.update(y_pred, y_true)
    result, thresholded_metric = metric.compute(), sm.Binary(threshold=metric.compute().best_threshold())
    thresholded_metric.update(y_pred, y_true)
    assert thresholded_metric.compute().f1() == result.at(0.45).f1() == 0.8
    assert [result.best_threshold(min_precision=minimum) for minimum in (0.5, 0.7)] == [0.45, 0.65]
    assert [result.best_threshold(min_recall=minimum) for minimum in (0.5, 0.6)] == [0.65, 0.45]
    with pytest.raises(ValueError, match=r"No threshold reaches min_precision=0.7 and min_recall=0.6"):
        result.best_threshold(min_precision=0.7, min_recall=0.6)
    saturated_metric = sm.BinaryCurves(scores="logits")
    saturated_metric.update([50.0, 60.0], [0, 1])
    with pytest.raises(ValueError, match='scores="raw"'):
        saturated_metric.compute().best_threshold()


@pytest.mark.parametrize("max_bytes", [600, 10**6])
def test_invalid_scores_are_rejected(backend, max_bytes):
    y_true = torch.arange(200) % 2
    for metric, y_pred in (
        (sm.BinaryCurves(max_bytes=max_bytes), y_true * 0.5),
        (sm.MulticlassCurves(2, max_bytes=2 * max_bytes), torch.ones(200, 2)),
    ):
        backend.update(metric, y_pred, y_true)
        backend.assert_rejects_batch(metric, -y_pred, y_true, match='preds holds -.*scores="logits"')
    backend.assert_rejects_batch(sm.BinaryCurves(), to_tensor([3, 0]), to_tensor([1, 0]), match="preds holds 3")
    with pytest.raises(ValueError, match="a score for each class"):
        sm.MulticlassCurves(3).update([0, 1], [0, 1])


def test_small_max_bytes_warns_once_and_insufficient_max_bytes_raises(recwarn):
    metric = sm.MultilabelCurves(10, max_bytes=5000)
    metric.update(torch.rand(500, 10), torch.rand(500, 10) > 0.5)
    with pytest.warns(UserWarning, match="max_bytes=5,000"):
        metric.compute()
    metric.compute()
    assert not recwarn
    with pytest.raises(ValueError, match="max_bytes is 5,000, but these classes need"):
        sm.MultilabelCurves(100, max_bytes=5000)


def test_large_multiclass_logits_do_not_tie(backend):
    logits = to_tensor([[0, 20.0], [0, 22], [0, 25], [0, 30]])
    result = backend.update_and_compute(sm.MulticlassCurves(2, scores="logits"), logits, to_tensor([0, 0, 1, 1]))
    assert_close([result.auroc(None), result.at(result.best_threshold()).f1(None)], np.ones((2, 2)))


def test_label_without_samples_does_not_affect_other_thresholds():
    metric = sm.MultilabelCurves(2)
    metric.update([[0.2, 0.2], [0.3, 0.3]], [[0, -100], [1, -100]])
    assert metric.compute().at(metric.compute().best_threshold()).f1(labels=[0]) == 1


@pytest.mark.parametrize("max_bytes", [4100, 10**6])
@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e160, 1e300])
def test_results_are_invariant_to_weight_scale(backend, scale, max_bytes):
    rng = np.random.default_rng(0)
    y_true = rng.integers(0, 2, (300, 2))
    scores, weight = compute_sigmoid(rng.normal(size=y_true.shape) + y_true), rng.random(300) + 0.1
    unscaled_result, scaled_result = (
        backend.update_and_compute(
            sm.MultilabelCurves(2, max_bytes=max_bytes),
            to_tensor(scores),
            to_tensor(y_true),
            weight=to_tensor(weight * factor),
        )
        for factor in (1, scale)
    )
    assert scaled_result.exact == (max_bytes > 4100)
    for average in ("macro", "micro", "weighted", None):
        for name in ("average_precision", "auroc", "average_precision_bounds", "auroc_bounds"):
            assert_close(getattr(scaled_result, name)(average), getattr(unscaled_result, name)(average))
        assert_close(
            scaled_result.auroc_bounds(average, max_fpr=0.3), unscaled_result.auroc_bounds(average, max_fpr=0.3)
        )
    for constraints in ({}, {"beta": 2}, {"min_precision": 0.7}, {"min_recall": 0.7}, {"min_specificity": 0.7}):
        assert_close(scaled_result.best_threshold(**constraints), unscaled_result.best_threshold(**constraints))
    assert_close(scaled_result.pr_curve(0), unscaled_result.pr_curve(0))
    assert_close(scaled_result.roc_curve(0), unscaled_result.roc_curve(0))
    assert_close(scaled_result.n / scale, unscaled_result.n)
    if scaled_result.exact:
        assert_close(
            scaled_result.average_precision(), sk.average_precision_score(y_true, scores, sample_weight=weight * scale)
        )
        assert_close(scaled_result.auroc(), sk.roc_auc_score(y_true, scores, sample_weight=weight * scale))


def test_areas_with_extreme_positive_to_negative_weight_ratio():
    result = update_and_compute(
        sm.BinaryCurves(), [0.2, 0.45, 0.6, 0.65], [0, 1, 0, 1], weight=[1e160, 1e-170, 1e160, 1e-170]
    )
    assert_close([result.auroc(), result.average_precision()], [0.75, 0.5])


@pytest.mark.parametrize("score_type", ["probabilities", "logits", "raw"])
def test_best_threshold_is_nan_without_positives(score_type):
    scores, y_true = [[0.2, 0.2], [0.3, 0.7]], [[0, 0], [1, 0]]
    result = update_and_compute(sm.MultilabelCurves(2, scores=score_type), scores, y_true)
    for constraints in ({}, {"min_precision": 0.9}, {"min_recall": 0.9}, {"min_specificity": 0.9}):
        best_thresholds = result.best_threshold(**constraints)
        assert np.isnan(best_thresholds).tolist() == [False, True]
        thresholded_result = update_and_compute(
            sm.Multilabel(2, scores=score_type, threshold=best_thresholds), scores, y_true
        )
        assert result.at(best_thresholds).f1(labels=[0]) == thresholded_result.f1(labels=[0]) == 1
    assert math.isnan(update_and_compute(sm.BinaryCurves(scores=score_type), [0.2, 0.7], [0, 0]).best_threshold())


@given(rng=rngs)
def test_min_specificity_threshold_maximizes_recall(rng):
    (scores, y_true), min_specificity = (
        make_binary_data(rng, "raw", rng.integers(2, 80)),
        choose_random(rng, [0, 0.5, 0.9, 1]),
    )
    result = update_and_compute(sm.BinaryCurves(scores="raw"), scores, y_true)
    fpr, tpr, _ = (curve_values[1:] for curve_values in sk.roc_curve(y_true, scores.double(), drop_intermediate=False))
    meets_constraint = fpr <= 1 - min_specificity + 1e-12
    if meets_constraint.any():
        thresholded_result = result.at(result.best_threshold(min_specificity=min_specificity))
        assert_close(thresholded_result.recall(), tpr[meets_constraint].max())
        assert_close(1 - thresholded_result.specificity(), fpr[tpr == tpr[meets_constraint].max()].min())
    else:
        with pytest.raises(ValueError, match=r"No threshold reaches min_specificity=.*The best specificity is"):
            result.best_threshold(min_specificity=min_specificity)


def test_min_specificity_requires_negatives_and_combines_with_constraints():
    assert math.isnan(update_and_compute(sm.BinaryCurves(), [0.2, 0.7], [1, 1]).best_threshold(min_specificity=0.5))
    result = update_and_compute(sm.BinaryCurves(), [0.2, 0.45, 0.6, 0.65], [0, 1, 0, 1])
    assert result.best_threshold(min_specificity=0.5, min_precision=0.9) == 0.65
    assert result.best_threshold(min_specificity=0.5, min_recall=0.5) == 0.45


@given(rng=rngs)
def test_label_subsets_and_partial_areas_match_sklearn(rng):
    row_count, max_fpr, names = rng.integers(4, 300), choose_random(rng, [0.01, 0.25, 0.5, 0.9, 1]), list("abcd")
    y_true = rng.integers(0, 2, (row_count, 4))
    y_true[:2] = [[0], [1]]
    scores, weight = (
        (rng.normal(size=y_true.shape) + y_true).round(choose_random(rng, [0, 1, 8])),
        make_random_weights(rng, row_count),
    )
    metric = sm.MultilabelCurves(names, scores="raw", max_bytes=choose_random(rng, [2500, 10**6]))
    result, label_indices = (
        update_and_compute(metric, scores, y_true, weight=weight),
        rng.permutation(4)[: rng.integers(2, 5)],
    )
    labels, reference_inputs = (
        [names[index] for index in label_indices],
        (y_true[:, label_indices], scores[:, label_indices]),
    )
    for average in ("macro", "micro", "weighted", None):
        reference_options = {"average": average, "sample_weight": None if weight is None else weight.double().numpy()}
        for name, reference_function, area_options in (
            ("average_precision", sk.average_precision_score, {}),
            ("auroc", sk.roc_auc_score, {"max_fpr": max_fpr}),
        ):
            expected, actual = (
                reference_function(*reference_inputs, **reference_options, **area_options),
                getattr(result, name)(average, labels, **area_options),
            )
            low, high = getattr(result, f"{name}_bounds")(average, labels, **area_options)
            assert np.all((low - 1e-12 <= expected) & (expected <= high + 1e-12) & (low <= actual) & (actual <= high))
            assert not result.exact or np.array_equal(low, high)


@pytest.mark.parametrize("shape", [(3000, 400), (1, 3), (5000, 1)])
def test_vectorized_areas_match_per_column_areas(shape):
    rng = np.random.default_rng(0)
    y_true = (rng.random(shape) < rng.random(shape[1]) ** 8 + 0.5 * (shape[1] == 1)).astype(int)
    scores = (rng.normal(size=shape) + 2 * y_true).round(1).astype(np.float32)
    scores[rng.random(shape) < 0.001], scores[rng.random(shape) < 0.001] = math.inf, -math.inf
    y_true[rng.random(shape) < 0.1] = -100
    result = update_and_compute(sm.MultilabelCurves(shape[1], scores="raw"), scores, y_true)
    per_column_areas = [
        Steps.from_scores(column_scores, column_target.astype(np.int8), None).compute_areas(False)[:, 0]
        for column_scores, column_target in zip(scores.T, y_true.T, strict=True)
    ]
    assert_close([result.average_precision(None), result.auroc(None)], np.transpose(per_column_areas))


@pytest.mark.parametrize("max_bytes", [2500, 10**6])
@pytest.mark.parametrize("weight_shape", [None, (400,), (400, 3)])
def test_n_counts_each_row_once(max_bytes, weight_shape):
    rng = np.random.default_rng(0)
    scores, y_true = rng.random((400, 3)), rng.choice([0, 1, -100], (400, 3))
    weight = weight_shape and rng.random(weight_shape)
    multilabel_result = update_and_compute(sm.MultilabelCurves(3, max_bytes=max_bytes), scores, y_true, weight=weight)
    binary_result = update_and_compute(sm.BinaryCurves(max_bytes=max_bytes), scores, y_true, weight=weight)
    for result in (multilabel_result, binary_result, sm.BinaryCurves().compute()):
        assert_close(result.n, result.at(0.5).n)
        assert type(result.n) is type(result.at(0.5).n)


@pytest.mark.parametrize(
    ("query_result", "error_pattern"),
    [
        (lambda result: result.auroc(max_fpr=0), "max_fpr is 0"),
        (lambda result: result.auroc(max_fpr=10), "use 0.1"),
        (lambda result: result.auroc(labels=[0]), "only the positive class"),
        (lambda result: result.average_precision(labels=["z"]), "labels holds 'z'"),
        (lambda result: result.best_threshold(min_specificity=95), "min_specificity is 95"),
    ],
)
def test_invalid_result_arguments_raise(query_result, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        query_result(sm.BinaryCurves().compute())


@pytest.mark.parametrize("class_count", [2, 7, 12, 40, 300])
def test_stored_log_probabilities_and_areas_are_invariant_to_batching(class_count):
    """Integer logits tie across rows, so batch-dependent rounding in log-softmax would change the areas."""
    rng = np.random.default_rng(class_count)
    target = to_tensor(rng.permutation(np.arange(1501) % class_count))
    logits = to_tensor(rng.integers(-2, 3, (1501, class_count))).float()
    logits[torch.arange(1501), target] += to_tensor(rng.choice([0.0, 3, 30], 1501)).float()
    target[::17] = -100
    single_batch_metric, merged_metric = (sm.MulticlassCurves(class_count, scores="logits") for _ in range(2))
    single_batch_metric.update(logits, target)
    for row_indices in torch.arange(1501).split(137):
        (batch_metric := sm.MulticlassCurves(class_count, scores="logits")).update(
            logits[row_indices], target[row_indices]
        )
        merged_metric.merge(batch_metric)
    result, valid_mask = single_batch_metric.compute(), target.numpy() >= 0
    assert merged_metric.compute().to_dict(per_class=True) == result.to_dict(per_class=True)
    indicator_target, scores = np.eye(class_count)[target[valid_mask]], result._host_rows[0][valid_mask].astype(float)
    assert_close(scores, logits[valid_mask].double().log_softmax(1), 1e-5)
    assert_close(result.auroc(None), sk.roc_auc_score(indicator_target, scores, average=None))
    assert_close(result.average_precision(None), sk.average_precision_score(indicator_target, scores, average=None))


@pytest.mark.parametrize("is_multiclass", [False, True])
def test_best_logit_threshold_reproduces_f1_on_probabilities(is_multiclass):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        target = to_tensor(rng.integers(0, 2, 40))
        logits = to_tensor(rng.normal(size=(40, 2))).float() + torch.eye(2)[target]
        if is_multiclass:
            result, probabilities = (
                update_and_compute(sm.MulticlassCurves(2, scores="logits"), logits, target),
                logits.softmax(1),
            )
        else:
            result, probabilities = (
                update_and_compute(sm.BinaryCurves(scores="logits"), logits[:, 1], target),
                logits.sigmoid(),
            )
        threshold = result.best_threshold()
        expected = result.at(threshold).f1(None)[-1]
        assert_close(sk.f1_score(target, probabilities[:, 1] >= float(np.ravel(threshold)[-1])), expected)
