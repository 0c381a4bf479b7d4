"""Validation of scores and one-hot targets is the same for class-last and planar memory layouts."""

import math

import pytest
import torch

import streammetrics as sm
from tests.helpers import assert_close, to_tensor

CLASS_VECTORS = [[0, 1, 0], [0.2, 0.3, 0.5], [1, 0, 0], [-100] * 3, [0, 0, 0], [1, 1, 0], [2, -1, 0], [-100, 0, 1]]
CLASS_VECTORS += [[math.nan, 1, 0], [-100, math.nan, -100], [math.inf, -math.inf, 0]]


def make_both_layouts(dtype):
    rows = to_tensor(CLASS_VECTORS * 7, dtype=dtype)
    return rows, rows.T.contiguous().T


@pytest.mark.parametrize(("ignore_index", "valid_count", "skipped_count"), [(-100, 3, 7), (0, 2, 7), (None, 3, 8)])
def test_one_hot_validation_is_layout_independent(backend, ignore_index, valid_count, skipped_count):
    for target in make_both_layouts(torch.float32):
        metric = sm.Multiclass(3, one_hot=True, ignore_index=ignore_index, on_invalid="skip")
        result = backend.update_and_compute(metric, torch.ones(len(target), dtype=torch.long), target)
        assert (result.n, result.skipped, result.tp[1]) == (7 * valid_count, 7 * skipped_count, 7)


def test_probability_validation_is_layout_independent(backend):
    for preds in make_both_layouts(torch.float64):
        target = torch.ones(len(preds), dtype=torch.long)
        result = backend.update_and_compute(
            sm.MulticlassCalibration(3, scores="probabilities", on_invalid="skip"), preds, target
        )
        assert_close([result.n, result.skipped, result.brier()], [21, 56, (0.78 + 2) / 3])
        assert backend.update_and_compute(sm.MulticlassCurves(3, on_invalid="skip"), preds, target).n == 35
