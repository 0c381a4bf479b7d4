"""Exact curves are computed on the device that stores the scores. Without a GPU, that code runs on CPU tensors."""

import pickle

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import streammetrics as sm
from streammetrics.kernels import devices
from tests.helpers import assert_close, to_tensor


@pytest.fixture
def device_backend(backend, monkeypatch):
    if backend.name == "cpu":
        pytest.skip("the CPU back end ranks NumPy arrays, not tensors")
    monkeypatch.setattr("streammetrics.kernels.ranking.MAX_SCORES_PER_CHUNK", 2000)
    if backend.name == "cuda":
        monkeypatch.setattr("streammetrics.kernels.cuda.ranking.MAX_SCORES_TO_SORT_ALL", 2000)
    return backend


def make_columns(row_count, column_count, decimals, dtype):
    """Scores with ties and infinities, and labels with ignored rows whose scores are NaN."""
    rng = np.random.default_rng(row_count)
    target = (rng.random((row_count, column_count)) < rng.uniform(0.2, 0.8, column_count)).astype(int)
    scores = (rng.normal(size=target.shape) + target).round(decimals).astype(dtype)
    scores[:4:2], scores[1:4:2], target[:2], target[2:4] = np.inf, -np.inf, 0, 1
    scores[-3:], target[-3:] = np.nan, -100
    return scores, target


@pytest.mark.parametrize(
    ("row_count", "column_count", "decimals", "dtype"),
    [(2500, 1, 2, np.float32), (700, 3, 0, np.float32), (30, 70, 9, np.float64)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_areas_match_sklearn(device_backend, row_count, column_count, decimals, dtype, weighted):
    scores, target = make_columns(row_count, column_count, decimals, dtype)
    weight = np.random.default_rng(0).random(row_count) if weighted else None
    metric = sm.MultilabelCurves(column_count, scores="raw")
    result = device_backend.update_and_compute(
        metric, to_tensor(scores), to_tensor(target), weight=None if weight is None else to_tensor(weight)
    )
    assert isinstance(result._stored_rows[0], torch.Tensor)
    reference_inputs = {"y_true": target[:-3], "y_score": scores[:-3].clip(-99, 99).astype(float)}
    reference_inputs["sample_weight"] = None if weight is None else weight[:-3]
    for average in (None, "micro", "weighted"):
        assert_close(np.squeeze(result.auroc(average)), sk.roc_auc_score(**reference_inputs, average=average))
        assert_close(
            np.squeeze(result.average_precision(average)),
            sk.average_precision_score(**reference_inputs, average=average),
        )
    assert_close(result.auroc(max_fpr=0.3), sk.roc_auc_score(**reference_inputs, max_fpr=0.3))
    host_result = pickle.loads(pickle.dumps(result))
    for constraints in ({}, {"min_recall": 0.8}, {"min_specificity": 0.0}):
        assert result.best_threshold(label=0, **constraints) == host_result.best_threshold(label=0, **constraints)


def test_areas_without_positives_or_negatives(device_backend):
    target = to_tensor([[1, 0, -100, 1], [1, 0, -100, 0]])
    result = device_backend.update_and_compute(sm.MultilabelCurves(4), to_tensor([[0.5] * 4, [0.25] * 4]), target)
    assert_close([result.auroc(None), result.average_precision(None)], [[np.nan] * 3 + [1], [1, np.nan, np.nan, 1]])


@pytest.mark.parametrize(
    ("wrap_metric", "keywords"),
    [
        (lambda inner_metric: inner_metric, {}),
        (lambda inner_metric: sm.Window(inner_metric, 2), {}),
        (lambda inner_metric: sm.Grouped(inner_metric, 2), {"groups": torch.arange(300) % 2}),
    ],
)
def test_host_transfers_are_bounded_per_class(device_backend, monkeypatch, wrap_metric, keywords):
    metric, generator = wrap_metric(sm.MulticlassCurves(3, scores="logits")), torch.Generator().manual_seed(0)
    for _ in range(3):
        scores, target = torch.randn(300, 3, generator=generator), torch.randint(3, (300,), generator=generator)
        device_backend.update(metric, scores, target, **keywords)
    transfer_sizes, to_array = [], devices.to_array
    monkeypatch.setattr(
        devices, "to_array", lambda tensor: (transfer_sizes.append(tensor.numel()), to_array(tensor))[1]
    )
    result = metric.compute()
    result = getattr(result, "overall", result)
    assert result.n >= 600 and 0 < result.auroc() < 1 and len(result.best_threshold()) == 3 and str(result)
    assert 0 < max(transfer_sizes) <= 5 * 3
