"""`Grouped` without declared groups, and the means and gaps over groups."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk
from torch.utils.data import DistributedSampler

import streammetrics as sm
from streammetrics.inputs import checks
from streammetrics.results import grouped_curves
from tests.helpers import assert_close, randomize_strides
from tests.kinds import ACCUMULATOR_FACTORIES, make_update_arguments

# One accumulator for each implementation: rows with IDs, fused counters, and a store for each group.
INNER_FACTORIES = [sm.BinaryCurves, sm.Binary, ACCUMULATOR_FACTORIES["binary calibration"]]
for_each_implementation = pytest.mark.parametrize("make_inner", INNER_FACTORIES, ids=["rows", "fused", "stores"])
INNER_KINDS = [
    "binary", "multiclass", "no matrix", "multilabel", "binary curves", "multiclass curves", "multilabel curves",
    "spans", "window", "window of binary curves", "paired", "mean", "collection", "binary calibration", "cases",
]  # fmt: skip
EXTREME_IDS = [-(2**63), -1, 0, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]


def make_rows(row_count, group_count, seed=0):
    rng = np.random.default_rng(seed)
    group_ids = rng.integers(-(2**63), 2**63 - 1, group_count)
    scores = rng.random(row_count, np.float32).round(2)
    return scores, (rng.random(row_count) < scores).astype(np.int64), rng.choice(group_ids, row_count)


def get_sizes(result):
    return [(name, group_result.n) for name, group_result in result.items()]


def update_kind(metric, kind, rows, names):
    arguments, keywords = make_update_arguments(kind, rows, weighted=rows.start > 0)
    metric.update(*arguments, **keywords, groups=[names[row // 7 % len(names)] for row in rows])
    return metric


def assert_same_dicts(actual, expected):
    actual_scores, expected_scores = actual.to_dict(per_class=True), expected.to_dict(per_class=True)
    assert list(actual_scores) == list(expected_scores)
    assert_close(list(actual_scores.values()), list(expected_scores.values()))


@pytest.mark.parametrize("kind", INNER_KINDS)
def test_shards_with_different_groups_match_declared_groups(kind):
    names, inner = ["d", "b", "c", "a"], ACCUMULATOR_FACTORIES[kind]()
    declared, shards = sm.Grouped(inner, sorted(names)), []
    for rows in (range(10), range(10, 18), range(18, 40)):
        update_kind(declared, kind, rows, names)
        shards.append(update_kind(sm.Grouped(inner), kind, rows, names))
    resumed = sm.Grouped(inner)
    resumed.load_state_dict(shards[0].state_dict())
    result = sum([resumed, pickle.loads(pickle.dumps(shards[1])), shards[2]]).compute()
    assert list(result) == sorted(names)
    assert_same_dicts(result, declared.compute())
    assert_same_dicts(pickle.loads(pickle.dumps(result)), declared.compute())


@pytest.mark.parametrize("is_weighted", [False, True])
def test_scores_over_groups_match_scikit_learn(backend, is_weighted, monkeypatch):
    monkeypatch.setattr(grouped_curves, "MAX_SMALL_GROUP_SCORES", 9)
    monkeypatch.setattr(grouped_curves, "MAX_SCORES_PER_CHUNK", 32)
    monkeypatch.setattr(grouped_curves, "MIN_ROWS_PER_THREAD", 1)
    monkeypatch.setattr(grouped_curves, "INITIAL_DISTINCT_CAPACITY", 1)
    scores, target, users = make_rows(150, 25)
    target[::11], weight = -100, np.arange(150) % 4 / 2 if is_weighted else np.ones(150)
    metric = sm.Grouped(sm.BinaryCurves())
    for rows in np.array_split(np.arange(150), 4):
        batch = [torch.from_numpy(array[rows]) for array in (scores, target, users, weight)]
        backend.update(metric, *batch[:2], groups=batch[2], weight=batch[3] if is_weighted else None)
    result, aurocs, sizes = metric.compute(), {}, []
    for user in np.unique(users).tolist():
        mask = (users == user) & (target >= 0) & (weight > 0)
        if len(set(target[mask])) == 2:
            aurocs[user] = sk.roc_auc_score(target[mask], scores[mask], sample_weight=weight[mask])
            sizes.append(weight[mask].sum())
    values = list(aurocs.values())
    assert list(result) == np.unique(users).tolist() and len(aurocs) < len(result)
    assert_close([result[user].auroc() for user in aurocs], values)
    assert_close(result.mean("auroc"), np.mean(values))
    assert_close(result.mean("auroc", weighted=True), np.average(values, weights=sizes))
    assert_close([result.gap("auroc"), result.worst("auroc")[1]], [np.ptp(values), min(values)])


@pytest.mark.parametrize("kind", ["multiclass curves", "multilabel curves"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_vectorized_scores_take_the_arguments_of_each_result(kind, is_weighted):
    arguments, keywords = make_update_arguments(kind, range(200), is_weighted)
    discovered, declared = (sm.Grouped(ACCUMULATOR_FACTORIES[kind](), groups) for groups in (None, 30))
    for metric in (discovered, declared):
        metric.update(*arguments, **keywords, groups=torch.arange(200) % 30)
    actual, expected = discovered.compute(), declared.compute()
    for score, options in (
        ("auroc", {"max_fpr": 0.3}),
        ("auroc", {"average": "micro", "labels": [3, 1]}),
        ("average_precision", {"average": "weighted"}),
        ("average_precision", {"average": "micro"}),
        ("average_precision", {"labels": [2]}),
    ):
        assert_close(actual.mean(score, weighted=True, **options), expected.mean(score, weighted=True, **options))
        assert_close(actual.gap(score, **options), expected.gap(score, **options))
    with pytest.raises(ValueError, match=r"mean\(\) needs one number for each group"):
        actual.mean("auroc", average=None)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "no matrix", "multilabel"])
def test_vectorized_classifier_scores_match_each_result(kind, monkeypatch):
    monkeypatch.setattr("streammetrics.results.grouped.MAX_COUNTERS_PER_CHUNK", 150)
    arguments, keywords = make_update_arguments(kind, range(40), weighted=True)
    metric = sm.Grouped(ACCUMULATOR_FACTORIES[kind](), 30)
    metric.update(*arguments, **keywords, groups=torch.arange(40) ** 2 % 23)
    result = metric.compute()
    sizes = np.array([group_result.n for group_result in result.values()])
    cases = [(score, {"beta": 2} if score == "fbeta" else {}) for score in result.overall._list_selectable_scores()]
    cases += [("recall", {"labels": [1], "average": "macro"}), ("precision", {"zero_division": 1})]
    for score, options in cases + [("f1", {"average": "samples"})] * (kind in {"multiclass", "multilabel"}):
        if kind == "no matrix" and score not in {"precision", "recall", "f1", "accuracy"}:
            continue
        scores = np.array([group_result.score_or_nan(score, **options) for group_result in result.values()])
        is_defined = ~np.isnan(scores)
        assert_close(result.mean(score, **options), scores[is_defined].mean())
        assert_close(
            result.mean(score, weighted=True, **options), np.average(scores[is_defined], weights=sizes[is_defined])
        )


def test_mean_and_gap_of_declared_groups_skip_undefined_scores():
    metric = sm.Grouped(sm.Binary(), ["a", "b", "no positives", "empty"])
    assert math.isnan(metric.compute().mean("recall")) and math.isnan(metric.compute().gap("recall"))
    metric.update([1, 1, 1, 0, 1], [1, 1, 1, 1, 0], groups=["a", "a", "a", "b", "no positives"])
    result = metric.compute()
    assert (result.mean("recall"), result.mean("recall", weighted=True), result.gap("recall")) == (0.5, 0.75, 1)
    loss = sm.Grouped(sm.Mean())
    loss.update([1.0, 3.0, 7.0], groups=[5, 5, 9])
    assert (loss.compute().gap("mean"), loss.compute().mean("mean")) == (5, 4.5)
    with pytest.raises(ValueError, match="score is 'auc', but must be one of"):
        sm.Grouped(sm.BinaryCurves()).compute().mean("auc")


@for_each_implementation
def test_all_64_bit_ids_and_texts_stay_distinct(backend, make_inner):
    metric = sm.Grouped(make_inner())
    for groups in (
        torch.tensor(EXTREME_IDS[:5]),
        torch.from_numpy(np.array(EXTREME_IDS[2:], np.uint64)),
        ["é", "", "<b>", *EXTREME_IDS],
    ):
        backend.update(metric, torch.full((len(groups),), 0.5), torch.ones(len(groups)).long(), groups=groups)
    result = pickle.loads(pickle.dumps(metric)).compute()
    assert get_sizes(result) == [*zip(EXTREME_IDS, [2, 2, 3, 3, 3, 2, 2], strict=True), ("", 1), ("<b>", 1), ("é", 1)]
    assert 1 not in result and result[np.int64(-1)].n == 2 and "<b>" not in result._repr_html_()


@for_each_implementation
def test_containers_give_the_same_groups(make_inner):
    integers, texts = [7, 3, 7], ["y", "x", "y"]
    common = [tuple, np.array, pd.Series, pl.Series, pa.array, pd.Categorical, lambda values: np.array(values)[:, None]]
    common += [lambda values: pd.Series(values, dtype="category"), lambda values: pd.Series(values).convert_dtypes()]
    numeric = [torch.tensor, lambda values: np.array(values, float), lambda values: np.array(values, ">i2")]
    for values, converters in ((integers, common + numeric), (texts, common)):
        for convert in converters:
            metric = sm.Grouped(make_inner())
            metric.update([0.2, 0.4, 0.9], [0, 1, 1], groups=convert(values))
            metric.update([0.2, 0.4], [0, 1], groups=values[0])
            assert get_sizes(metric.compute()) == [(values[1], 1), (values[0], 4)]


@for_each_implementation
@pytest.mark.parametrize(
    ("target", "groups", "match"),
    [
        ([0, 1], ["new", None], "groups holds None.*missing"),
        ([0, 1], pd.Series([1, None], dtype="Int64"), "groups holds .*missing"),
        ([0, 1], pd.Series(["new", None]), "groups holds .*missing"),
        ([0, 1], [1.5, 2], "groups holds 1.5"),
        ([0, 1], torch.tensor([2.0**24, 1]), "Floats round large IDs"),
        ([0, 1], [2**64, 1], "at most 64 bits"),
        ([0, 1], [1, 2, 3], "groups has"),
        ([0, 1], None, "needs each row's group"),
        ([0, 7], ["new", "other"], "target holds 7"),
    ],
)
def test_rejected_batch_adds_no_group(make_inner, target, groups, match):
    metric = sm.Grouped(make_inner())
    metric.update([0.9], [1], groups="first")
    with pytest.raises(ValueError, match=match):
        metric.update([0.1, 0.2], target, groups=groups)
    metric.update([0.9], [1], groups=["new"])
    assert get_sizes(metric.compute()) == [("first", 1), ("new", 1)]


@for_each_implementation
def test_rows_with_several_samples(backend, make_inner):
    rng, names = np.random.default_rng(0), [50, 20, 50, 90]
    scores, target = torch.tensor(rng.random((4, 3, 5))), torch.tensor(rng.integers(0, 2, (4, 3, 5)))
    discovered, declared = sm.Grouped(make_inner()), sm.Grouped(make_inner(), [20, 50, 90])
    for metric in (discovered, declared):
        strided_inputs = randomize_strides(rng, scores), randomize_strides(rng, target)
        backend.update(metric, *strided_inputs, groups=torch.tensor(names))
        metric.update([[0.1], [], [0.7, 0.3, 0.4], [0.2, 0.6]], [[1], [], [0, 1, 1], [0, 1]], groups=names)
    assert_same_dicts(discovered.compute(), declared.compute())


def test_classifier_takes_a_group_for_each_sample():
    metric = sm.Grouped(sm.Binary())
    metric.update(torch.ones(2, 3), torch.ones(2, 3).long(), groups=torch.tensor([[9, 9, 4], [4, 9, 70]]))
    assert get_sizes(metric.compute()) == [(4, 2), (9, 3), (70, 1)]


@pytest.mark.slow
def test_curves_do_not_read_ids_on_a_device():
    metric, scores = sm.Grouped(sm.BinaryCurves()), torch.empty(4, 3, device="meta")
    metric.update(scores, scores.long(), groups=torch.empty(4, dtype=torch.int64, device="meta"))
    assert len(metric.compute()) == 0


@for_each_implementation
def test_limits_reject_the_batch_and_keep_the_counts(make_inner, monkeypatch):
    metric = sm.Grouped(sm.BinaryCurves(max_bytes=10_000) if make_inner is sm.BinaryCurves else make_inner())
    monkeypatch.setattr(checks, "MAX_STATE_BYTES", 10_000)
    metric.update([0.9], [1], groups=5)
    with pytest.raises(ValueError, match=r"above max_bytes=10,000|1,001 distinct values.*limit"):
        metric.update(torch.ones(1000), torch.ones(1000).long(), groups=torch.arange(10, 1010))
    metric.update([0.9], [1], groups=5)
    assert get_sizes(metric.compute()) == [(5, 2)]


def test_loaded_window_steps_expire_in_each_group():
    source, resumed = (sm.Grouped(sm.Window(sm.Mean(), 2)) for _ in range(2))
    for value in (1.0, 2.0):
        source.update([value, value], groups=["a", "b"])
    resumed.load_state_dict(source.state_dict())
    resumed.update([6.0, 9.0], groups=["a", "c"])
    assert {name: result.mean() for name, result in resumed.compute().items()} == {"a": 4, "b": 1.5, "c": 9}


@pytest.mark.slow
def test_many_groups_have_short_output_and_bounded_memory():
    scores, target, users = make_rows(200_000, 8000)
    warm_up, metric = sm.Grouped(sm.BinaryCurves()), sm.Grouped(sm.BinaryCurves())
    warm_up.update(scores[:9], target[:9], groups=users[:9])
    warm_up.compute().mean("auroc")
    tracemalloc.start()
    for rows in np.split(np.arange(200_000, dtype=np.int32), 10):
        metric.update(scores[rows], target[rows], groups=users[rows])
    gauc = (result := metric.compute()).mean("auroc", weighted=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    frame = pd.DataFrame({"target": target, "rank": pd.Series(scores).groupby(users).rank() * target, "n": 1})
    sums = frame.groupby(users).sum().query("0 < target < n")
    aurocs = (sums["rank"] - sums["target"] * (sums["target"] + 1) / 2) / (sums["target"] * (sums.n - sums["target"]))
    assert_close(gauc, np.average(aurocs, weights=sums.n))
    assert peak_bytes < 64 * len(scores)
    assert len(str(result).splitlines()) < 50
    assert [*result.to_dict()] == ["average_precision", "auroc", "worst_average_precision", "mean_average_precision"]
    assert_close(result.to_frame()["auroc"].iloc[: len(result)].dropna().to_numpy(), aurocs.to_numpy())


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_three_ranks_with_different_groups_resume_on_two(rank):
    pair_group = dist.new_group([0, 1])
    for kind in ("binary curves", "multiclass", "collection", "cases"):
        for names in (list("fedcba"), EXTREME_IDS):
            inner, shards = ACCUMULATOR_FACTORIES[kind](), [range(9), range(9, 24), range(24, 30)]
            metric, reference = update_kind(sm.Grouped(inner), kind, shards[rank], names), sm.Grouped(inner)
            for rows in shards:
                update_kind(reference, kind, rows, names)
            assert_same_dicts(metric.compute(), reference.compute(sync=False))
            state, shards = metric.state_dict(), [range(30, 38), range(38, 60)]
            if rank < 2:
                (resumed := sm.Grouped(inner)).load_state_dict(state)
                update_kind(resumed, kind, shards[rank], names)
                for rows in shards:
                    update_kind(reference, kind, rows, names)
                assert_same_dicts(resumed.compute(group=pair_group), reference.compute(sync=False))


@pytest.mark.ranks(3)
def test_padding_rows_add_no_group(rank):
    for make_inner in INNER_FACTORIES:
        for groups in (["padding"], "padding", [-1]):
            metric = sm.Grouped(make_inner())
            metric.drop_padding(DistributedSampler(range(1), shuffle=False))
            metric.update([0.9], [1], groups=groups if rank else ["real"])
            assert get_sizes(metric.compute()) == [("real", 1)]


def test_gap_needs_two_groups_with_a_defined_score():
    metric = sm.Grouped(sm.Binary())
    metric.update([1, 0], [1, 0], groups=["a", "b"])
    assert np.isnan(metric.compute().gap("recall")) and metric.compute().gap("accuracy") == 0
