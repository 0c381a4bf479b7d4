"""Counting in `Paired`, and the differences of curves and cases."""

import io
import itertools
import math
import pickle
from functools import partial
from statistics import NormalDist

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import streammetrics as sm
from benchmarks.paired import draw_masks, draw_scores, simulate_setting
from tests.helpers import assert_close, to_tensor

Z_95 = NormalDist().inv_cdf(0.975)
TAGS = ["O", "B-x", "I-x"]


def compute_paired(accumulator, *batch, **keywords):
    paired = sm.Paired(accumulator)
    paired.update(*batch, **keywords)
    return paired.compute()


def compute_delong(scores_a, scores_b, target):
    """Return the difference and its standard error from all pairs, as DeLong et al. (1988) define them."""
    kernels = [(np.sign(scores[target, None] - scores[~target]) + 1) / 2 for scores in (scores_a, scores_b)]
    covariance = sum(
        np.cov([kernel.mean(axis, dtype=float) for kernel in kernels]) / kernels[0].shape[1 - axis] for axis in (0, 1)
    )
    contrast = np.array([-1, 1])
    return contrast @ [kernel.mean(dtype=float) for kernel in kernels], math.sqrt(contrast @ covariance @ contrast)


def assert_same_scores(result, expected):
    assert_close([*result.to_dict(per_class=True).values()], [*expected.to_dict(per_class=True).values()], 1e-6)


def test_raw_scores_are_thresholded_once(backend):
    paired_binary = sm.Paired(sm.Binary(scores="raw", threshold=140))
    result = backend.update_and_compute(
        paired_binary, to_tensor([150, 130, 150]), to_tensor([150.0, 150.0, 20.0]), to_tensor([1, 0, 1])
    )
    assert (result.a.accuracy(), result.b.accuracy()) == (1, 1 / 3)
    paired_multilabel = sm.Paired(sm.Multilabel(2, scores="raw", threshold=[-5, 140]))
    result = backend.update_and_compute(
        paired_multilabel, to_tensor([[-9, 150]]), to_tensor([[-9, 130]]), to_tensor([[0, 1]])
    )
    assert (result.a.tp.tolist(), result.a.fp.tolist(), result.b.fn.tolist()) == ([0, 1], [0, 0], [0, 1])


@pytest.mark.parametrize(("correlation", "decimals"), [(0, 6), (0.8, 6), (0.5, 0)])
def test_auroc_difference_agrees_with_delong(correlation, decimals):
    *scores, target = draw_scores(np.random.default_rng(0), 1500, (0.8, 0.81), correlation, 2)
    scores = [values.round(decimals) for values in scores]
    value, standard_error = compute_delong(*scores, target)
    difference = compute_paired(sm.BinaryCurves(scores="raw"), *scores, target).difference()
    assert_close(difference.value, value)
    assert_close(
        np.array(difference[1:3]) - value, np.array([-Z_95, Z_95]) * standard_error, 0.005 * standard_error * Z_95
    )
    assert difference.p_value == pytest.approx(2 * NormalDist().cdf(-abs(value) / standard_error), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "reference", "average"),
    [
        ("auroc", roc_auc_score, "weighted"),
        ("auroc", roc_auc_score, "micro"),
        ("average_precision", average_precision_score, "macro"),
    ],
)
def test_averaged_difference_agrees_with_row_bootstrap(score, reference, average):
    rng = np.random.default_rng(0)
    *scores, target = draw_scores(rng, 300, (0.75, 0.8), 0.6, 3, label_count=3)
    for table in (*scores, target):
        table[:600, 2] = table[:600, 0]  # dependence within a row

    def compute_reference(rows):
        return np.diff([reference(target[rows, ::2], values[rows, ::2], average=average) for values in scores]).item()

    def compute_value(rows):
        result = compute_paired(sm.MultilabelCurves(3, scores="raw"), *(table[rows] for table in (*scores, target)))
        return np.diff([getattr(model, score)(average, [0, 2]) for model in (result.a, result.b)]).item()

    result = compute_paired(sm.MultilabelCurves(3, scores="raw"), *scores, target)
    value, low, high, _ = result.difference(score, average=average, labels=iter([0, 2]))
    assert_close(value, compute_reference(slice(None)))
    standard_error = np.std([compute_value(rng.integers(len(target), size=len(target))) for _ in range(300)])
    assert (high - low) / 2 == pytest.approx(Z_95 * standard_error, rel=0.12)


def test_one_class_difference_equals_binary_difference():
    rng = np.random.default_rng(0)
    scores, target = rng.normal(size=(2, 200, 3)), rng.integers(3, size=200)
    multiclass = compute_paired(sm.MulticlassCurves(list("xyz"), scores="raw"), *scores, target)
    binary = compute_paired(sm.BinaryCurves(scores="raw"), *scores[..., 2], target == 2)
    for score, arguments in (("auroc", {"max_fpr": 0.3}), ("average_precision", {})):
        assert_close(multiclass.difference(score, labels=["z"], **arguments), binary.difference(score, **arguments))


@pytest.mark.slow
@pytest.mark.parametrize("is_null", [True, False])
@pytest.mark.parametrize("has_cases", [False, True])
def test_small_sample_coverage_and_false_positive_rate(has_cases, is_null):
    if has_cases:
        accumulator, scores = sm.PerCase(sm.Binary()), ["f1"]
        draw_batch = partial(draw_masks, qualities=(1.5, 1.5 if is_null else 2), correlation=0.5, failure_rate=0.03)
    else:
        accumulator, scores = sm.BinaryCurves(scores="raw"), ["auroc", "average_precision"]
        draw_batch = partial(draw_scores, aurocs=(0.95 if is_null else 0.85, 0.95), correlation=0.5, negative_ratio=4)
    queries = {score: {"score": score, "resamples": 200} for score in scores}
    for *_, coverage, rejection_rate in simulate_setting(
        np.random.default_rng(0), sm.Paired(accumulator), draw_batch, 20_000, [20], queries, is_null, 300
    ):
        assert coverage >= 0.92
        assert rejection_rate <= 0.07 if is_null else rejection_rate > 0.15


def test_case_difference_agrees_with_paired_z_interval_and_exact_permutation_test():
    *masks, target = draw_masks(np.random.default_rng(0), 3000, (1.0, 1.05), 0.3)
    dice_a, dice_b = (2 * (mask & target).sum(1) / (mask.sum(1) + target.sum(1)) for mask in masks)
    differences = dice_b - dice_a
    value, low, high, _ = compute_paired(sm.PerCase(sm.Binary()), *masks, target).difference()
    assert_close(value, differences.mean())
    assert (high - low) / 2 == pytest.approx(Z_95 * differences.std() / math.sqrt(3000), rel=0.15)
    permuted_sums = np.array([*itertools.product([-1, 1], repeat=10)]) @ differences[:10]
    result = compute_paired(sm.PerCase(sm.Binary()), *(table[:10] for table in (*masks, target)))
    assert_close(
        result.difference(resamples=10_000).p_value,
        np.mean(abs(permuted_sums) >= abs(differences[:10].sum()) - 1e-9),
        0.02,
    )


def test_case_that_only_one_model_scores():
    result = compute_paired(
        sm.PerCase(sm.Binary(one_hot=False)), [[1, 0], [0, 0]], [[1, 0], [1, 0]], [[1, 0], [0, 0]], weight=[1, 3]
    )
    assert (result.difference().value, result.difference(skip="empty_target").value) == (-0.75, 0)


def test_sentence_that_is_empty_for_one_model():
    target = [["[CLS]"], ["B-x", "O"]]
    result = compute_paired(sm.PerCase(sm.Spans([*TAGS, "[CLS]"])), [["B-x"], ["B-x", "O"]], target, target)
    value, low, high, p_value = result.difference()
    assert (result.a.ids, result.b.ids, value, p_value) == ([0, 1], [1], 0.5, 1) and low < 0 < high


ACCUMULATORS = {
    "binary curves": sm.BinaryCurves,
    "multiclass curves": partial(sm.MulticlassCurves, 3, scores="logits", class_dim=-1),
    "multilabel curves": partial(sm.MultilabelCurves, 3, class_dim=-1),
    "binary cases": lambda **settings: sm.PerCase(sm.Binary(threshold=0.3, **settings)),
    "multiclass cases": lambda **settings: sm.PerCase(
        sm.Multiclass(3, class_dim=-1, top_k=2, per_sample=True, **settings)
    ),
    "multilabel cases": lambda **settings: sm.PerCase(sm.Multilabel(3, class_dim=-1, **settings)),
    "span cases": lambda **settings: sm.PerCase(sm.Spans(TAGS, **settings)),
}


def make_batch(kind, sample_shape=None):
    """Return both models' scores, and a target of which a tenth is ignored."""
    rng, sample_shape = np.random.default_rng(0), sample_shape or ((40, 4) if "cases" in kind else (40,))
    score_shape = sample_shape if "binary" in kind else (*sample_shape, 3)
    target = (
        rng.integers(2, size=score_shape)
        if "binary" in kind or "multilabel" in kind
        else rng.integers(3, size=sample_shape)
    )
    target[rng.random(target.shape) < 0.1] = -100
    return *to_tensor(rng.random((2, *score_shape))).float(), to_tensor(target)


@pytest.mark.parametrize("kind", ACCUMULATORS)
def test_sample_invalid_for_one_model_is_excluded_from_both(backend, kind):
    scores_a, scores_b, target = (table[:12] for table in make_batch(kind))
    target[:6], weight = 1, torch.arange(12.0) % 5 if "cases" in kind else None
    scores_a[:3] = scores_b[2:5] = math.nan
    if "cases" in kind:
        scores_b[5, 0] = math.nan
    is_invalid = (scores_a + scores_b).isnan().reshape(*target.shape, -1).any(-1)
    scores_b = scores_b.transpose(0, -1).contiguous().transpose(0, -1)
    result = backend.update_and_compute(
        sm.Paired(ACCUMULATORS[kind](on_invalid="skip")), scores_a, scores_b, target, weight=weight
    )
    assert result.skipped == result.a.skipped == result.b.skipped == is_invalid.sum()
    for model, scores in ((result.a, scores_a), (result.b, scores_b)):
        assert_same_scores(
            model,
            backend.update_and_compute(
                ACCUMULATORS[kind](), scores, target.masked_fill(is_invalid, -100), weight=weight
            ),
        )
    assert math.isfinite(result.difference().low)
    backend.assert_rejects_batch(
        sm.Paired(ACCUMULATORS[kind]()), scores_a.nan_to_num(), scores_b, target, match="preds_b holds nan"
    )


@pytest.mark.parametrize("kind", ACCUMULATORS)
def test_rows_stay_paired_across_dtypes_merges_and_checkpoints(kind):
    scores_a, scores_b, target = make_batch(kind)
    expected = compute_paired(ACCUMULATORS[kind](), scores_a, scores_b, target)
    first, second, resumed = (sm.Paired(ACCUMULATORS[kind]()) for _ in range(3))
    for index, rows in enumerate(torch.arange(40).split(5)):
        batch = scores_a[rows], scores_b[rows].double() if index % 2 else scores_b[rows].numpy(), target[rows]
        (first if index < 3 else second if index > 4 else resumed).update(*batch)
        if index == 2:
            torch.save(first.state_dict(), file := io.BytesIO())
            resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    result = pickle.loads(pickle.dumps((resumed + pickle.loads(pickle.dumps(second))).compute()))
    assert_same_scores(result, expected)
    assert_close(result.difference(), expected.difference())
    assert str(result) == str(expected) and result.to_frame().notna().all(axis=None)


@pytest.mark.parametrize("kind", ACCUMULATORS)
def test_ragged_rows_equal_padded_rows(kind):
    batch, lengths = make_batch(kind, (6, 4)), [0, 4, 2, 0, 3, 1]
    keywords = {"ids": list("uvwuvx")} if "cases" in kind else {}
    ragged_batch = ([row[:length] for row, length in zip(table, lengths, strict=True)] for table in batch)
    result = compute_paired(ACCUMULATORS[kind](), *ragged_batch, **keywords)
    batch[2][torch.arange(4) >= to_tensor(lengths)[:, None]] = -100
    assert_same_scores(result, compute_paired(ACCUMULATORS[kind](), *batch, **keywords))
    assert not keywords or result.a.ids == result.b.ids == ["u", "v", "w", "x"][1:]


@pytest.mark.parametrize("kind", ["multiclass curves", "binary cases"])
def test_grouped_and_window_keep_rows_paired(kind):
    batch = make_batch(kind)
    grouped, window = sm.Grouped(sm.Paired(ACCUMULATORS[kind]()), 2), sm.Window(sm.Paired(ACCUMULATORS[kind]()), 2)
    for rows in torch.arange(40).split(10):
        grouped.update(*(table[rows] for table in batch), groups=rows // 20)
        window.update(*(table[rows] for table in batch))
    expected = compute_paired(ACCUMULATORS[kind](), *(table[20:] for table in batch)).difference()
    assert_close([grouped.compute()[1].difference(), window.compute().difference()], [expected] * 2)


@pytest.mark.ranks(3)
def test_rows_stay_paired_across_ranks(rank):
    for kind, make_accumulator in ACCUMULATORS.items():
        scores_a, scores_b, target = make_batch(kind)
        scores_b[30] = math.nan
        paired, expected = (sm.Paired(make_accumulator(on_invalid="skip")) for _ in range(2))
        rows = [slice(15), slice(0), slice(15, None)][rank]
        paired.update(scores_a[rows], scores_b[rows].double() if rank else scores_b[rows], target[rows])
        expected.update(scores_a, scores_b, target)
        assert_close(paired.compute().difference(), expected.compute(sync=False).difference())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ACCUMULATORS)
def test_update_reads_no_device_values(kind):
    paired = sm.Paired(ACCUMULATORS[kind]())
    paired.update(*(table.to("meta") for table in make_batch(kind)))
    assert paired.compute().a.n == 0


@pytest.mark.parametrize(
    ("kind", "accumulator"),
    [("binary curves", sm.BinaryCurves(max_bytes=600)), ("binary cases", sm.PerCase(sm.Binary(), max_bytes=4000))],
)
def test_batch_past_max_bytes_is_rejected_and_merges_stay_exact(kind, accumulator):
    paired, batch = sm.Paired(accumulator), make_batch(kind)
    with pytest.raises(ValueError, match=r"max_bytes=.*not counted"):
        for _ in range(10):
            checksum = paired.state_dict(sync=False)["checksum"]
            paired.update(*batch)
    assert paired.state_dict(sync=False)["checksum"] == checksum
    result, total = paired.compute(), sum([paired] * 4).compute()
    assert total.a.n == 4 * result.a.n > 0
    assert result.difference().low < total.difference().low < total.difference().value


def test_unsupported_differences_raise_and_reports_omit_them():
    for result, match in (
        (compute_paired(sm.BinaryCurves(), *make_batch("binary curves"), weight=2), "weighted scores"),
        (compute_paired(sm.BinaryCurves(), *make_batch("binary curves", (10, 4))), "pixels or tokens"),
    ):
        with pytest.raises(ValueError, match=match):
            result.difference()
        assert result.to_frame().loc["auroc"].notna().tolist() == [True] * 3 + [False] * 3
    for kind in ("multiclass curves", "multiclass cases"):
        result = compute_paired(ACCUMULATORS[kind](), *make_batch(kind))
        with pytest.raises(ValueError, match="compares one number"):
            result.difference(average=None)
        with pytest.raises(ValueError, match="score"):
            result.difference("mcc")
    with pytest.raises(ValueError, match=r"ids needs Paired\(PerCase"):
        compute_paired(sm.BinaryCurves(), [0.1], [0.2], [1], ids=[0])
    with pytest.raises(ValueError, match="2 samples when read with preds_a, and 4 with preds_b"):
        compute_paired(sm.MulticlassCurves(2), torch.eye(2), torch.ones(2, 2, 2) / 2, torch.eye(2))


def test_undefined_and_identical_curves():
    assert np.isnan(compute_paired(sm.BinaryCurves(), [0.1, 0.2], [0.3, 0.1], [1, 1]).difference()).all()
    assert np.isnan(sm.Paired(sm.MulticlassCurves(3)).compute().difference()).all()
    scores, _, target = make_batch("binary curves")
    value, low, high, p_value = compute_paired(sm.BinaryCurves(), scores, scores**2, target).difference()
    assert (value, p_value) == (0, 1) and low == -high < 0
