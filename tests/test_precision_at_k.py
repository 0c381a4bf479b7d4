"""`Multilabel` with `top_k` and with `targets="indices"`."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import streammetrics as sm
from tests.helpers import FLOAT_DTYPES, assert_close, randomize_strides

NAMES = ["news", "sport", "tech", "art"]
SCORES = torch.tensor([[0.9, 0.1, 0.4, 0.2], [0.2, 0.3, 0.7, 0.1], [0.6, 0.6, 0.1, 0.8]])
LISTS = [[0, 2], [1], []]
PADDED = [[0, 2], [-100, 1], [-100, -100]]
NAME_LISTS = [["news", "tech"], ["sport"], []]


def compute_reference(scores, indicators, k, weights=None):
    """Return precision@k and recall@k. An indicator of -100 is not ranked, and a NaN score is never selected."""
    scores, indicators = scores.double().numpy(), np.asarray(indicators)
    weights = (np.ones(len(scores)) if weights is None else np.asarray(weights)) * (indicators != -100).any(1)
    hit_counts = np.zeros(len(scores))
    for row, (row_scores, truth) in enumerate(zip(scores, indicators, strict=True)):
        order = np.argsort(-row_scores, kind="stable")
        order = order[(truth[order] != -100) & ~np.isnan(row_scores[order])]
        hit_counts[row] = truth[order[:k]].sum()
    label_counts = (indicators == 1).sum(1)
    recalls = hit_counts / np.maximum(label_counts, 1)
    return np.average(hit_counts / k, weights=weights), np.average(recalls, weights=weights * (label_counts > 0))


def assert_matches_reference(result, scores, indicators, top_k, weights=None):
    for k in top_k:
        assert_close((result.precision_at(k), result.recall_at(k)), compute_reference(scores, indicators, k, weights))


def make_tied_batch(rng, row_count, label_count, dtype=torch.float32):
    """Return logits with ties, signed zeros and infinities, and indicators with 0 to `label_count` positives a row."""
    values = np.r_[-np.inf, -0.0, 0.0, np.inf, rng.normal(size=rng.choice([1, 8, 300]))]
    indicators = rng.random((row_count, label_count)) < rng.choice([0, 0.02, 0.3, 1], (row_count, 1))
    indicators[0, rng.integers(label_count)] = True
    return torch.tensor(rng.choice(values, (row_count, label_count))).to(dtype), torch.tensor(indicators).long()


def to_label_lists(indicators):
    return [row.nonzero()[:, 0].tolist() for row in indicators]


def compute_scores(metric, *arguments, **keywords):
    metric.update(*arguments, **keywords)
    return metric.compute().to_dict(per_class=True)


def make_metric(classes=NAMES, **settings):
    return sm.Multilabel(classes, **{"top_k": [1, 2], "targets": "indices"} | settings)


@pytest.mark.parametrize("targets", ["indices", "indicators"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_scores_match_numpy_and_plain_multilabel(backend, targets, is_weighted):
    rng = np.random.default_rng(0)
    for label_count in (37,) if backend.name == "cuda" else (1, 2, 7, 32, 33, 600, 1100):
        scores, indicators = make_tied_batch(rng, 12, label_count)
        top_k = sorted({1, min(3, label_count), int(rng.integers(1, label_count + 1)), label_count})[
            : rng.integers(2, 5)
        ]
        weights = torch.tensor(rng.random(12) * (np.arange(12) != 5)) if is_weighted else None
        settings = {"scores": "logits", "per_sample": True}
        metric = sm.Multilabel(label_count, top_k=top_k, targets=targets, **settings)
        for rows in (slice(0, 5), slice(5, 5), slice(5, 12)):
            target = indicators[rows]
            if targets == "indices":
                target = [rng.permutation(labels + labels[:1]).tolist() for labels in to_label_lists(target)]
            backend.update(
                metric, randomize_strides(rng, scores[rows]), target, weight=weights[rows] if is_weighted else None
            )
        result = metric.compute()
        assert_matches_reference(result, scores, indicators, top_k, weights)
        expected = backend.update_and_compute(
            sm.Multilabel(label_count, **settings), scores, indicators, weight=weights
        )
        assert_close(result.confusion_matrix(), expected.confusion_matrix())
        assert_close([result.to_dict()[name] for name in expected.to_dict()], list(expected.to_dict().values()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.int32])
def test_large_batches_with_per_label_thresholds(dtype):
    rng = np.random.default_rng(1)
    scores, indicators = make_tied_batch(rng, 50, 5000, torch.float64)
    scores[1], scores[2] = scores[1].sort().values, 1.0
    scores = scores.to(dtype) if dtype.is_floating_point else (10 * scores).clamp(-99, 99).to(dtype)
    settings = {"scores": "raw", "threshold": rng.normal(size=5000).tolist()}
    metric, plain_metric = make_metric(5000, top_k=[1, 5, 100], **settings), sm.Multilabel(5000, **settings)
    metric.update(scores, to_label_lists(indicators))
    plain_metric.update(scores, indicators)
    assert_matches_reference(metric.compute(), scores, indicators, [1, 5, 100])
    assert_close(metric.compute().confusion_matrix(), plain_metric.compute().confusion_matrix())


def test_ties_go_to_the_lowest_label(backend):
    metric = make_metric(100, top_k=[1, 2, 70])
    result = backend.update_and_compute(metric, torch.full((1, 100), 0.5), torch.tensor([[70, 69, 1]]))
    assert_close([result.recall_at(k) for k in (1, 2, 70)], [0, 1 / 3, 2 / 3])


def test_ignored_indicators_are_not_ranked(backend):
    rng = np.random.default_rng(2)
    scores, indicators = make_tied_batch(rng, 12, 9)
    indicators[1:][torch.tensor(rng.random((11, 9)) < 0.4)], indicators[3] = -100, -100
    metric = sm.Multilabel(9, top_k=[1, 4, 9], scores="logits", class_dim=-1)
    backend.update(metric, scores[:6], indicators[:6])
    backend.update(metric, scores[6:].view(2, 3, 9), indicators[6:].view(2, 3, 9))
    assert_matches_reference(metric.compute(), scores, indicators, [1, 4, 9])


def test_nan_scores_follow_on_invalid(backend):
    scores, padded = SCORES.clone(), torch.tensor(PADDED)
    scores[0, 0] = math.nan
    backend.assert_rejects_batch(make_metric(), scores, padded, match="preds holds nan in row 0")
    wrong = backend.update_and_compute(make_metric(top_k=4, on_invalid="wrong"), scores, padded)
    skipped = backend.update_and_compute(make_metric(top_k=4, on_invalid="skip"), scores, padded)
    assert (wrong.recall_at(4), wrong.unanswered, skipped.recall_at(4), skipped.skipped) == (0.75, 1, 1, 1)
    assert_close([wrong.precision_at(4), skipped.precision_at(4)], [2 / 12, 2 / 12])


def test_invalid_labels_and_weights_are_rejected(backend):
    target = torch.tensor([[0, 2], [1, -1], [4, -100]])
    backend.assert_rejects_batch(make_metric(), SCORES, target, match="holds -1 in row 1.*ignore_index, which is -100")
    backend.assert_rejects_batch(make_metric(), SCORES, [["news"], [], ["tec"]], match="'tec' in row 2.*spelling")
    backend.assert_rejects_batch(make_metric(), SCORES, LISTS, weight=[1, -1, 1], match="weight holds -1 in row 1")
    result = backend.update_and_compute(make_metric(on_invalid="skip"), SCORES, target)
    assert (result.skipped, result.recall_at(1), result.n) == (2, 0.25, 3)


@pytest.mark.parametrize(
    "target",
    [
        PADDED,
        NAME_LISTS,
        [{"news", "tech"}, "sport", ()],
        [np.array(row) for row in LISTS],
        [torch.tensor(row) for row in LISTS],
        [list(torch.tensor(row)) for row in LISTS],
        [[0, "tech", 0], [1], []],
        np.array(PADDED, np.int8),
        np.array(PADDED, float),
        np.array([["news", "tech"], ["sport", -100], [-100, -100]]),
        torch.tensor(PADDED).T.contiguous().T,
        pd.Series(NAME_LISTS, index=[7, 3, 5]),
        pd.DataFrame(PADDED),
        pl.Series(NAME_LISTS),
        pl.Series(LISTS),
        pl.DataFrame(PADDED, orient="row"),
    ],
    ids=lambda target: type(target).__name__,
)
def test_label_list_containers_give_equal_scores(target):
    expected = compute_scores(make_metric(targets="indicators"), SCORES, [[1, 0, 1, 0], [0, 1, 0, 0], [0] * 4])
    assert compute_scores(make_metric(), SCORES, target) == expected


def test_other_label_and_score_formats():
    expected = list(compute_scores(make_metric(), SCORES, LISTS).values())
    for metric, preds, target in [
        (make_metric([30, 10, 20, 0]), SCORES.tolist(), [[30, 20], [10], []]),
        (make_metric(ignore_index=4), SCORES.clone().requires_grad_(), [[0, 2], [1, 4], [4, 4]]),
        (make_metric(ignore_index=None), pd.DataFrame(SCORES.numpy(), columns=NAMES)[NAMES[::-1]], LISTS),
    ]:
        assert list(compute_scores(metric, preds, target).values()) == expected
    assert compute_scores(make_metric(), SCORES, [0, 1, 3]) == compute_scores(make_metric(), SCORES, [[0], [1], [3]])
    assert math.isnan(compute_scores(make_metric(), SCORES, [[], [], []])["recall_at_1"])
    assert math.isnan(compute_scores(make_metric(), [], [])["precision_at_1"])


def test_label_lists_work_without_top_k(backend):
    decisions, indicators = SCORES >= 0.5, torch.tensor([[1, 0, 1, 0], [0, 1, 0, 0], [0] * 4])
    expected = backend.update_and_compute(sm.Multilabel(4), decisions, indicators).to_dict()
    for preds in (SCORES, decisions):
        assert backend.update_and_compute(make_metric(top_k=()), preds, LISTS).to_dict() == expected


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: make_metric(top_k=5), "top_k is 5, but must be an integer from 1 to 4"),
        (lambda: make_metric(targets="lists"), "targets is 'lists'"),
        (lambda: make_metric(ignore_index=0), "ignore_index is 0.*must not be one of the labels"),
        (lambda: make_metric(class_dim=0), "class_dim is 0"),
        (lambda: make_metric().update(SCORES, LISTS[:2]), r"must have shape \(2, 4\)"),
        (lambda: make_metric().update(SCORES, SCORES > 0.5), "holds booleans"),
        (lambda: make_metric().update(SCORES, (SCORES > 0.5).long()), "4 columns of 0 and 1"),
        (lambda: make_metric().update(SCORES, torch.eye(3, 4).to_sparse()), "sparse matrix"),
        (lambda: make_metric().update(SCORES, [[0], None, [1]]), "None in row 1"),
        (lambda: make_metric().update(SCORES, [[[0]], [[1]], [[1]]]), "flat list"),
        (lambda: make_metric().update(SCORES, {0, 1, 2}), "no row axis"),
        (lambda: make_metric().update(SCORES, LISTS, weight=SCORES), "one weight for each row"),
        (lambda: make_metric(["1", "2", "3", "4"]).update(SCORES, LISTS), "names or positions"),
        (lambda: make_metric().compute().precision_at(3), r"k is 3.*top_k=\[1, 2\]"),
        (lambda: sm.Multilabel(4).compute().recall_at(1), r"Use Multilabel\(..., top_k=\[1\]\)"),
        (lambda: make_metric().compute().interval("recall_at", k=1), "recall_at stores only the sum"),
        (lambda: make_metric().merge(make_metric(top_k=1)), "top_k is"),
        (lambda: sm.Multilabel(4).update(SCORES, LISTS), 'targets="indices"'),
        (lambda: sm.Multilabel(4).update(SCORES.tolist(), LISTS), 'targets "indices"'),
        (lambda: sm.Multilabel(4).update(SCORES, [torch.tensor(row) for row in LISTS]), 'targets="indices"'),
        (lambda: sm.Multilabel(4).update(SCORES, PADDED), 'targets "indices"'),
    ],
)
def test_errors_name_the_argument_and_the_fix(call, match):
    with pytest.raises(ValueError, match=match):
        call()


def test_scores_appear_in_dict_report_and_pickles():
    metric = make_metric(per_sample=True)
    scores, result = compute_scores(metric, SCORES, LISTS), metric.compute()
    assert (scores["precision_at_2"], scores["recall_at_1"]) == (0.5, 0.25)
    frame = result.to_frame()
    assert frame.loc["precision_at_2", ["precision", "support"]].tolist() == [0.5, 3]
    assert frame.loc["recall_at_1", ["recall", "support"]].tolist() == [0.25, 2]
    assert "recall_at_2" in str(result.report()) and result.score_or_nan("recall_at", k=2) == 1
    assert pickle.loads(pickle.dumps(result)).to_dict(per_class=True) == scores
    assert compute_scores(pickle.loads(pickle.dumps(metric)), SCORES, LISTS) == scores
    assert not {"top_k", "targets"} & sm.Multilabel(4).state_dict()["settings"].keys()


@pytest.mark.parametrize("target", [NAME_LISTS, torch.tensor(PADDED)], ids=["lists", "padded"])
def test_wrappers_accept_label_lists(target):
    expected = compute_scores(make_metric(), SCORES, LISTS)
    assert compute_scores(sm.Window(make_metric(), 1), SCORES, target) == expected
    grouped = sm.Grouped(make_metric(), ["a", "b"])
    grouped.update(SCORES, target, groups=["a", "b", "a"])
    assert grouped.compute().overall.to_dict(per_class=True) == expected
    assert grouped.compute().worst("recall_at", k=1) == ("b", 0)
    collection = sm.Collection({"labels": make_metric(), "loss": sm.Mean()})
    collection.update(SCORES, target, loss=1.0)
    collection.update(SCORES[:1].tolist(), target[:1], loss=5.0)
    collection.update(SCORES.tolist(), target, loss=torch.full((3, 4), 2.0))
    assert collection.compute().to_dict()["loss"] == 2  # weighted by rows, whatever their label counts


@pytest.mark.slow
def test_update_does_not_read_device_values():
    scores, padded = SCORES.to("meta"), torch.tensor(PADDED, device="meta")
    for metric, target in [
        (make_metric(), LISTS),
        (make_metric(), padded),
        (make_metric(targets="indicators"), scores),
    ]:
        metric.update(scores, target, weight=torch.ones(3, device="meta"))
        assert metric.compute().n == 0


def test_cpu_update_allocates_no_dense_target():
    scores, target, metric = torch.rand(200, 10_000), [[1, 2]] * 200, make_metric(10_000)
    metric.update(scores, target)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        metric.update(scores, target)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes + sum(max(event.cpu_memory_usage, 0) for event in profile.events()) < scores.numel()


@pytest.mark.slow
def test_compiled_update_takes_padded_labels():
    metric = make_metric()
    torch.compile(lambda *batch: metric.update(*batch), fullgraph=True, backend="aot_eager")(
        SCORES, torch.tensor(PADDED)
    )
    assert metric.compute().to_dict(per_class=True) == compute_scores(make_metric(), SCORES, LISTS)


def test_padding_rows_are_dropped(backend):
    metric = make_metric()
    metric._local_states[0].set_padding_callback(lambda batch, row_count: 2)
    result = backend.update_and_compute(metric, SCORES, [*NAME_LISTS[:2], ["unknown"]])
    assert (result.n, result.precision_at(2), result.recall_at(1)) == (2, 0.75, 0.25)


@pytest.mark.parametrize("wrap", [sm.Paired, sm.PerCase])
def test_unsupported_wrappers_name_the_setting(wrap):
    with pytest.raises(ValueError, match="only without top_k"):
        wrap(sm.Multilabel(3, top_k=1))


def test_a_selected_score_has_a_key_for_each_k():
    metric = sm.Multilabel(3, top_k=[1, 2], targets="indices")
    metric.update([[0.9, 0.1, 0.4]], [[0, 1]])
    assert metric.compute().to_dict(scores=["precision_at"]) == {"precision_at_1": 1, "precision_at_2": 0.5}
