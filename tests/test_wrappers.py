"""Per-sample averages, groups and windows."""

import copy
import math
import pickle
import tracemalloc
from random import Random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from sklearn import metrics as sk

import streammetrics as sm
from tests.helpers import (
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    rngs,
    to_tensor,
)
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
    update_with_rows,
)

CLASSIFIER_KINDS = ["binary", "multiclass", "no matrix", "multilabel"]
pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


@settings(max_examples=15)
@given(rng=rngs)
def test_per_sample_scores_match_sklearn(backend, rng):
    shape, class_count = (rng.integers(1, 6), *choose_random(rng, [(), (2, 3), (1,)])), choose_random(rng, [2, 4])
    y_true, y_pred, weight = (
        rng.integers(-1, class_count, shape),
        rng.integers(0, class_count, shape),
        make_random_weights(rng, shape[0]),
    )
    y_true.flat[0], is_binary = 1, class_count == 2 and rng.random() < 0.7
    metric_options = {"per_sample": True, "ignore_index": -1, "one_hot": False}
    result = compute_with_random_batching(
        backend,
        rng,
        lambda: sm.Binary(**metric_options) if is_binary else sm.Multiclass(class_count, **metric_options),
        to_tensor(y_pred),
        to_tensor(y_true),
        weight=weight,
    )
    valid_row_indices = [index for index in range(len(y_true)) if (y_true[index] >= 0).any()]
    for name in ("precision", "recall", "f1", "jaccard"):
        zero_division = choose_random(rng, [0, 1] if name == "jaccard" else [0, 1, math.nan])
        reference_function, average = getattr(sk, f"{name}_score"), "binary" if is_binary else "macro"
        pairs = [
            (
                y_true[index : index + 1][y_true[index : index + 1] >= 0],
                y_pred[index : index + 1][y_true[index : index + 1] >= 0],
            )
            for index in valid_row_indices
        ]
        image_scores = np.ma.masked_invalid(
            [reference_function(*pair, average=average, zero_division=zero_division) for pair in pairs]
        )
        expected = np.ma.average(
            image_scores, weights=None if weight is None else weight.double().numpy()[valid_row_indices]
        )
        assert_close(getattr(result, name)("samples", zero_division=zero_division), np.ma.filled(expected, math.nan))


def test_ignored_class_is_excluded_from_per_sample_scores():
    metric = sm.Multiclass(3, ignore_index=0, per_sample=True)
    metric.update([[1, 0, 2, 2, 1]], [[1, 1, 2, 2, 0]])
    assert_close(metric.compute().f1("samples"), 5 / 6)
    metric.update([0, 2], [2, 2])
    assert_close(metric.compute().f1("samples", zero_division=1), (5 / 6 + 0 + 1) / 3)


def test_unsupported_samples_average_raises():
    with pytest.raises(ValueError, match="per_sample=True"):
        sm.Multilabel(2).compute().f1("samples")
    with pytest.raises(ValueError, match="precision, recall, f1 and jaccard only"):
        sm.Multilabel(2, per_sample=True).compute().npv("samples")


@pytest.mark.parametrize("metric_kind", CLASSIFIER_KINDS)
@pytest.mark.parametrize("weighted", [False, True])
def test_groups_match_standalone_accumulators(backend, metric_kind, weighted):
    metric, group_names = sm.Grouped(ACCUMULATOR_FACTORIES[metric_kind](), [30, 10, 20, 99]), to_tensor([30, 10, 20])

    def update_with_groups(metric, *args, **kwargs):
        backend.update(metric, *args, groups=group_names[torch.arange(50) % 3], **kwargs)

    result = update_with_rows(metric, metric_kind, range(50), weighted, update_with_groups).compute()
    for group_result, row_range in ((result.overall, range(50)), (result[10], range(1, 50, 3)), (result[99], [])):
        assert_close(
            [*group_result.to_dict(per_class=True).values()],
            compute_score_list(make_updated_accumulator(metric_kind, row_range, weighted)),
        )
    assert result.worst("recall") == min(
        ((name, result[name].recall()) for name in (30, 10, 20)), key=lambda name_and_score: name_and_score[1]
    )


def test_many_groups_match_sklearn():
    rng = np.random.default_rng(0)
    y_true, y_pred, groups = (rng.integers(0, value_count, 100_000) for value_count in (5, 5, 1000))
    metric = sm.Grouped(sm.Multiclass(5), 1000)
    metric.update(y_pred, y_true, groups=groups)
    result = metric.compute()
    for group in (0, 517, 999):
        assert_close(result[group].f1(), sk.f1_score(y_true[groups == group], y_pred[groups == group], average="macro"))
    assert len(str(result).splitlines()) < 50


def test_groups_per_row_per_batch_and_per_element(backend):
    metric = sm.Grouped(sm.Binary(), ["en", "fr"])
    metric.update([1, 0], [1, 1], groups=["fr", "en"])
    metric.update([1, 1], [1, 1], groups="en")
    metric.update([[1, 1]], [[1, 0]], groups=[["en", "fr"]])
    result = metric.compute()
    assert {name: group_result.n for name, group_result in result.items()} == {"en": 4, "fr": 2}
    assert result.worst("hamming_loss") == ("fr", 0.5) and "worst: fr" in str(result)
    backend.assert_rejects_batch(metric, to_tensor([1]), to_tensor([1]), groups=["de"], match="groups holds 'de'")
    with pytest.raises(ValueError, match="groups="):
        metric.update([1], [1])
    with pytest.raises(KeyError, match="'de'"):
        result["de"]


@pytest.mark.parametrize("metric_kind", CLASSIFIER_KINDS)
def test_window_contains_most_recent_batches(backend, metric_kind):
    metric = sm.Window(ACCUMULATOR_FACTORIES[metric_kind](), 3)
    for step in range(8):
        update_with_rows(metric, metric_kind, range(10 * step, 10 * step + 10), update=backend.update)
        update_with_rows(metric, metric_kind, [])
        if step == 2:
            metric.load_state_dict(metric.state_dict())
        metric = pickle.loads(pickle.dumps(metric)) if step % 2 else metric
        assert_close(
            compute_score_list(metric),
            compute_score_list(make_updated_accumulator(metric_kind, range(max(0, 10 * step - 20), 10 * step + 10))),
        )


def test_windows_merge_by_step_and_expire_weights_and_invalid_counts():
    first_window, second_window = (sm.Window(sm.Binary(on_invalid="skip"), 2) for _ in range(2))
    first_window.update([1, 7], [1, 1], weight=0.5)
    first_window.update([1] * 2, [1] * 2)
    second_window.update([1] * 4, [1] * 4)
    assert (first_window.merge(second_window).compute().n, first_window.compute().skipped) == (6.5, 1)
    first_window.update([1] * 8, [1] * 8)
    assert (repr(first_window.compute().n), first_window.compute().skipped) == ("14", 0)


@pytest.mark.parametrize("inner_metric", [sm.Mean(), sm.Spans(["O", "B-x"]), sm.Window(sm.Binary(), 2), sm.Binary])
def test_paired_rejects_non_classifiers(inner_metric):
    with pytest.raises(ValueError, match="wraps a Binary, Multiclass or Multilabel"):
        sm.Paired(inner_metric)


@pytest.mark.parametrize("wrapper_class", [sm.Window, sm.Grouped])
def test_wrappers_reject_accumulator_class(wrapper_class):
    with pytest.raises(ValueError, match="takes an accumulator"):
        wrapper_class(sm.Binary, 2)


@pytest.mark.parametrize(
    "make_metric", [lambda: sm.Window(sm.Multiclass(200), 10**6), lambda: sm.Grouped(sm.Multiclass(200), 10**6)]
)
def test_wrappers_exceeding_memory_limit_raise(make_metric):
    with pytest.raises(ValueError, match="GiB"):
        make_metric()


@pytest.mark.parametrize("metric_kind", ["binary curves", "multiclass bins", "spans", "paired", "window", "mean"])
def test_grouped_supports_every_accumulator_type(backend, metric_kind):
    metric, (arguments, keywords) = (
        sm.Grouped(ACCUMULATOR_FACTORIES[metric_kind](), ["p", "q", "none"]),
        make_update_arguments(metric_kind, range(120), True),
    )
    result = backend.update_and_compute(metric, *arguments, groups=["p", "q", "q"] * 40, **keywords)
    for group_result, row_range in (
        (result.overall, range(120)),
        (result["p"], range(0, 120, 3)),
        (result["none"], []),
    ):
        assert_close(
            [*group_result.to_dict(per_class=True).values()],
            compute_score_list(make_updated_accumulator(metric_kind, row_range, True)),
        )


@pytest.mark.parametrize("metric_kind", ["binary bins", "multiclass curves", "spans", "paired", "grouped", "mean"])
def test_window_supports_every_accumulator_type(metric_kind):
    metric = sm.Window(ACCUMULATOR_FACTORIES[metric_kind](), 3)
    for step in range(6):
        update_with_rows(metric, metric_kind, range(10 * step, 10 * step + 10))
        if step == 1:
            metric.load_state_dict(metric.state_dict())
        metric = pickle.loads(pickle.dumps(metric))
        assert_close(
            compute_score_list(metric),
            compute_score_list(make_updated_accumulator(metric_kind, range(max(0, 10 * step - 20), 10 * step + 10))),
        )


@pytest.mark.parametrize("make_container", [list, pd.Series, pl.Series])
def test_grouped_spans_with_ragged_containers(make_container):
    metric = sm.Grouped(sm.Spans(["O", "B-x"]), ["en", "fr"])
    predicted_tags, true_tags = (
        make_container([["B-x"], ["O", "O"], ["B-x", "O", "O"]]),
        make_container([["B-x"], ["O", "B-x"], ["B-x", "O", "O"]]),
    )
    metric.update(predicted_tags, true_tags, groups=make_container(["en", "fr", "fr"]))
    assert metric.compute().worst("recall") == ("fr", 0.5)


def test_invalid_groups_of_curves_raise_or_are_skipped():
    raising_metric, skipping_metric = (
        sm.Grouped(sm.BinaryCurves(on_invalid=on_invalid), ["a"]) for on_invalid in ("raise", "skip")
    )
    skipping_metric.update([0.1, 0.9], [0, 1], groups=["a", "z"])
    assert (skipping_metric.compute().skipped, skipping_metric.compute().overall.n) == (1, 1)
    for groups, error_pattern in ((["a", "z"], "groups holds 'z' in row 1"), (["a"] * 3, "groups has shape")):
        with pytest.raises(ValueError, match=error_pattern):
            raising_metric.update([0.1, 0.9], [0, 1], groups=groups)
    with pytest.raises(ValueError, match="cannot wrap another Grouped"):
        sm.Grouped(sm.Window(raising_metric, 2), 2)


def test_worst_group_excludes_undefined_scores():
    metric = sm.Grouped(sm.Binary(), ["a", "b"])
    metric.update([0, 0, 1, 0], [0, 0, 1, 1], groups=["a", "a", "b", "b"])
    assert metric.compute().worst("recall") == ("b", 0.5)


@pytest.mark.parametrize("metric_kind", ["multiclass curves", "multiclass bins", "multilabel curves"])
def test_queued_rows_are_flushed_to_their_groups(metric_kind, monkeypatch):
    monkeypatch.setattr("streammetrics.core.queues.MAX_QUEUED_BYTES", 1500)
    metric, reference_metric = sm.Grouped(ACCUMULATOR_FACTORIES[metric_kind](), 2), ACCUMULATOR_FACTORIES[metric_kind]()
    for start in range(0, 200, 20):
        arguments, keywords = make_update_arguments(metric_kind, range(start, start + 20), weighted=start == 60)
        metric.update(*arguments, groups=torch.arange(20) % 2, **keywords)
        update_with_rows(reference_metric, metric_kind, range(start + 1, start + 20, 2), weighted=start == 60)
        assert_close(
            [*pickle.loads(pickle.dumps(metric)).compute()[1].to_dict(per_class=True).values()],
            compute_score_list(reference_metric),
        )
    with pytest.raises(ValueError, match="groups holds 2"):
        metric.update(*arguments, groups=torch.arange(20) % 3)
    assert metric.compute()[1].n == reference_metric.compute().n


@pytest.mark.parametrize("make_container", [pa.array, pl.Series, pd.Series, np.array])
def test_grouped_accepts_every_container_type(make_container):
    metric = sm.Grouped(sm.BinaryCurves(one_hot=False), 2)
    metric.update(make_container([0.1, 0.9, 0.4]), make_container([0, 1, 1]), groups=make_container([0, 1, 1]))
    metric.update(torch.ones(1, 2, 3), torch.ones(2, 3), groups=0)  # one image, with a squeezed target
    assert [group_result.n for group_result in metric.compute().values()] == [7, 2]


@given(rng=rngs)
def test_queued_updates_match_portable_backend(rng, monkeypatch):
    """Only the CPU back end queues rows, so the portable back end is the reference."""
    monkeypatch.setattr("streammetrics.core.queues.MAX_QUEUED_BYTES", choose_random(rng, [100, 1000, 10**6]))
    max_bytes, group_or_step_count, is_grouped, seed = (
        choose_random(rng, [600, 10**6]),
        int(rng.integers(1, 7)),
        rng.random() < 0.4,
        rng.random(),
    )

    def generate_step_scores(backend_name):
        monkeypatch.setenv("STREAMMETRICS_BACKEND", backend_name)
        metric, random_source = (
            (sm.Grouped if is_grouped else sm.Window)(sm.BinaryCurves(max_bytes=max_bytes), group_or_step_count),
            Random(seed),
        )
        torch.manual_seed(0)
        for _ in range(30):
            shape = (random_source.randrange(12), *random_source.choice([()] * 8 + [(1,), (3,)]))
            preds = torch.rand(shape, dtype=random_source.choice([torch.float32] * 9 + [torch.float64]))
            keywords = {"groups": torch.randint(group_or_step_count, shape[:1])} if is_grouped else {}
            keywords |= {"weight": torch.randint(3, shape[:1])} if random_source.random() < 0.1 else {}
            metric.update(preds, to_tensor([0, 1, 1, -100])[torch.randint(4, shape)], **keywords)
            match random_source.randrange(30):
                case 0:
                    metric.load_state_dict(metric.state_dict())
                case 1:
                    metric = pickle.loads(pickle.dumps(metric))
                case 2:
                    metric.merge(copy.copy(metric))
                case 3:
                    metric.reset()
            result = metric.compute()
            yield [*result.to_dict().values(), getattr(result, "overall", result).n]

    assert_close([*generate_step_scores("cpu")], [*generate_step_scores("portable")])


def test_queued_update_without_groups_raises():
    metric, preds, target = sm.Grouped(sm.BinaryCurves(), 2), torch.rand(4), to_tensor([0, 1, 0, 1])
    for _ in range(3):
        metric.update(preds, target, groups=target)
        metric.update(preds.tolist(), target.tolist(), groups=target)
    with pytest.raises(ValueError, match="needs each row's group"):
        metric.update(preds, target)
    assert metric.compute()[1].n == 12


def test_window_of_curves_has_bounded_queue_memory():
    window, preds, target = sm.Window(sm.BinaryCurves(), 3), torch.rand(5000), torch.ones(5000)
    for _ in range(3):
        window.update(preds, target)
    tracemalloc.start()
    for _ in range(1000):
        window.update(preds, target)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert window.compute().n == 15_000 and peak_bytes < 4 * 2**20


def test_undefined_group_score_is_nan_and_excluded_from_worst():
    grouped = sm.Grouped(sm.Binary(), ["some", "none"])
    grouped.update([1, 0], [1, 0], groups=["some", "none"])
    scores = grouped.compute().to_dict()
    assert_close([scores[key] for key in ("worst_f1", "groups/none/f1", "groups/none/accuracy")], [1, np.nan, 1])
