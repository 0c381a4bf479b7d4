"""`PerCase` updates: per-row counters, `ids` and `max_bytes`."""

import pickle
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings

import streammetrics as sm
from tests.helpers import (
    ROOT,
    assert_close,
    choose_random,
    compute_with_random_batching,
    randomize_strides,
    rngs,
    run_python,
    to_tensor,
)
from tests.kinds import TAGS
from tests.result_factories import update_and_compute


def test_labels_argument_excludes_background(backend):
    result = backend.update_and_compute(
        sm.PerCase(sm.Multiclass(2)), to_tensor([[1, 1, 1, 1]]), to_tensor([[0, 0, 0, 1]])
    )
    assert_close([result.f1(labels=[1]), result.pooled.f1(labels=[1])], [0.4, 0.4])


@settings(max_examples=10)
@given(rngs)
def test_dice_matches_monai(backend, rng):
    from monai.metrics import DiceMetric

    class_count, shape = choose_random(rng, [3, 9, 20]), choose_random(rng, [(5, 4, 3, 2), (5, 9, 8, 7)])
    y_true = to_tensor(rng.integers(0, class_count, shape) * (rng.random((5, 1, 1, 1)) < 0.8))
    y_true[0, 0, 0, 0] = 1
    y_pred = torch.where(to_tensor(rng.random(shape) < 0.6), y_true, to_tensor(rng.integers(0, class_count, shape)))
    one_hot_inputs = [
        torch.nn.functional.one_hot(labels, class_count).movedim(-1, 1).float() for labels in (y_pred, y_true)
    ]
    inputs = choose_random(rng, [(y_pred, y_true), (one_hot_inputs[0], y_true[:, None]), one_hot_inputs])
    result = compute_with_random_batching(
        backend,
        rng,
        lambda: sm.PerCase(sm.Multiclass(class_count, one_hot=inputs is one_hot_inputs)),
        *inputs,
        ids=to_tensor(range(5)),
    )
    for include_background in (True, False):
        for skip in ("empty_target", None):
            monai_metric = DiceMetric(include_background=include_background, ignore_empty=skip is not None)
            score_options = {"labels": None if include_background else range(1, class_count), "skip": skip}
            assert_close(result.table("f1", **score_options), monai_metric(*one_hot_inputs)[result.ids], 1e-6)
            assert_close(result.f1(**score_options), monai_metric.aggregate().item(), 1e-6)


def make_task(rng, task_name):
    """Return an accumulator factory for `task_name`, with 8 rows of predictions and targets."""
    if task_name == "spans":
        return (
            lambda: sm.Spans(TAGS),
            to_tensor(rng.integers(0, 5, (8, 9))),
            to_tensor(rng.choice([0, 1, 2, 3, 4, -100], (8, 9))),
        )
    if task_name in {"binary", "multilabel"}:
        preds = to_tensor(np.where(rng.random((8, 3, 5)) < 0.1, np.nan, rng.random((8, 3, 5)))).float()
        class_and_arguments = (sm.Binary, ()) if task_name == "binary" else (sm.Multilabel, (3,))
        return (
            lambda: class_and_arguments[0](*class_and_arguments[1], on_invalid="wrong"),
            preds,
            to_tensor(rng.choice([0, 1, -100], (8, 3, 5))),
        )
    class_count, length = {"matrix": (4, 6), "margins": (9, 6), "long rows": (20, 600), "short rows": (20, 1)}[
        task_name
    ]
    preds = to_tensor(
        np.where(rng.random((8, class_count, length)) < 0.01, np.nan, rng.random((8, class_count, length)))
    ).float()
    options = {"top_k": 2, "on_invalid": "wrong", "per_sample": task_name == "matrix"}
    return lambda: sm.Multiclass(class_count, **options), preds, to_tensor(rng.integers(0, class_count, (8, length)))


@pytest.mark.parametrize("task_name", ["binary", "multilabel", "matrix", "margins", "long rows", "short rows", "spans"])
@pytest.mark.parametrize("weighted", [False, True])
def test_case_counters_match_standalone_accumulator(backend, task_name, weighted):
    rng = np.random.default_rng(0)
    make_metric, preds, target = make_task(rng, task_name)
    ids, weight = to_tensor([7, 3, 7, 1, 3, 7, 2, 5]), to_tensor(rng.integers(1, 5, 8) / 2)

    def compute_on_rows(metric, row_selector, **keywords):
        keywords |= {"weight": weight[row_selector]} if weighted else {}
        return backend.update_and_compute(
            metric, randomize_strides(rng, preds[row_selector]), target[row_selector], **keywords
        )

    metric = sm.PerCase(make_metric())
    compute_on_rows(metric, slice(3), ids=ids[:3])
    result, pooled_result = compute_on_rows(metric, slice(3, 8), ids=ids[3:]), compute_on_rows(make_metric(), slice(8))
    assert result.ids == [7, 3, 1, 2, 5]
    assert_close(result.pooled._counters.body, pooled_result._counters.body)
    for index, case_id in enumerate(result.ids):
        case_result, cases = compute_on_rows(make_metric(), ids == case_id), result.pooled._cases
        for count_name in ("tp", "fp", "fn"):
            assert_close(getattr(cases._counts, count_name)[index], getattr(case_result._counts, count_name))
        top_k_options = {"top_k": 2} if case_result._schema.spec.top_k else {}
        assert_close(
            [counts[index] for counts in cases._compute_accuracy_ratio(**top_k_options)],
            case_result._compute_accuracy_ratio(**top_k_options),
        )


def test_multithreaded_update_with_many_or_large_rows():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for shape in ((300, 500), (2, 200_000)):
            y_pred, y_true = to_tensor(np.random.default_rng(0).integers(0, 8, (2, *shape)))
            metric = sm.PerCase(sm.Multiclass(8))
            expected_dice = (
                2 * ((y_pred == 3) & (y_true == 3)).sum(1).double() / ((y_pred == 3).sum(1) + (y_true == 3).sum(1))
            )
            assert_close(update_and_compute(metric, y_pred, y_true).table()[:, 3], expected_dice)
            y_true[-1, -1] = 8
            with pytest.raises(ValueError, match=f"target holds 8 in row {shape[0] - 1}"):
                metric.update(y_pred, y_true)
            assert metric.compute().n == shape[0]
    finally:
        torch.set_num_threads(thread_count)


def test_ids_round_trip_through_merge_checkpoint_and_pickle():
    first_metric, second_metric, restored = (sm.PerCase(sm.Binary()) for _ in range(3))
    unusual_ids = ['é, "null"\n', "", "7", "\udc80" + "long" * 100]
    first_metric.update([1] * 4, [1] * 4, ids=unusual_ids)
    first_metric.update([1, 0], [1, 1], ids=np.array([7, 2**40]), weight=2)
    first_metric.update([1], [1])
    second_metric.update([[0], [0]], [[1], [1]], ids="7")
    second_metric.update([1, 1], [1, 1], ids=[Path("scan"), np.int32(-1)])
    second_metric.update([1], [1], ids=pandas.Series(["last"], index=[5]))
    restored.load_state_dict((first_metric + pickle.loads(pickle.dumps(second_metric))).state_dict())
    result = pickle.loads(pickle.dumps(restored.compute()))
    assert result.ids == [*unusual_ids, 7, 2**40, 6, "scan", -1, "last"]
    assert result.worst(2) == [(2**40, 0), ("7", 0.5)]


@pytest.mark.parametrize(
    "ids", [[1], [0.5, 1.5], [None, 1], [True, False], [[1, 2], [3, 4]], to_tensor([1.0, 2])], ids=str
)
def test_invalid_ids_reject_the_batch(ids):
    metric = sm.PerCase(sm.Binary())
    with pytest.raises(ValueError, match=r"ids h"):
        metric.update([[1], [0]], [[1], [1]], ids=ids)
    assert update_and_compute(metric, [[1]], [[1]], ids=["a"]).ids == ["a"] and metric.compute().pooled.n == 1


def test_device_ids_require_no_host_sync():
    masks = torch.zeros(3, 4, dtype=torch.long, device="meta")
    metric = sm.PerCase(sm.Binary())
    metric.update(masks, masks, ids=torch.arange(3, device="meta"))  # Reading a meta tensor's values would raise.
    assert metric.compute().ids == []


def test_ragged_rows(backend):
    masks = [torch.ones(2, 2, 2).long(), torch.ones(0, 2, 2).long(), to_tensor([[[1, 0, 0]]])]
    metric = sm.PerCase(sm.Binary(one_hot=False))
    result = update_and_compute(
        metric, [torch.ones_like(mask) for mask in masks], masks, ids=list("abc"), weight=[3, 1, 1]
    )
    assert result.worst() == [("c", 0.5), ("a", 1)] and result.f1() == 0.875
    spans = update_and_compute(
        sm.PerCase(sm.Spans(TAGS)), [["B-x"], [], ["O", "B-y"]], [["B-x"], [], ["B-y", "O"]], ids=[4, 5, 6]
    )
    assert spans.worst() == [(6, 0), (4, 1)]


def test_per_sample_weights_apply_within_each_case(backend):
    preds, target, weight = (
        to_tensor([[1, 1], [1, 1]]),
        to_tensor([[1, 0], [1, 1]]),
        to_tensor([[6.0, 2], [1, 1]]).double(),
    )
    assert (
        backend.update_and_compute(sm.PerCase(sm.Binary(one_hot=False)), preds, target, weight=weight).precision()
        == 0.875
    )


def test_drop_padding_removes_ids_of_padded_rows():
    metric = sm.PerCase(sm.Binary())
    metric.drop_padding(torch.utils.data.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False))
    assert update_and_compute(metric, [[1], [1], [0]], [[1], [1], [1]], ids=["b", "d", "a"], weight=[1, 2, 3]).ids == [
        "b",
        "d",
    ]


def test_per_case_nested_in_wrappers():
    def make_metric():
        return sm.PerCase(sm.Binary())

    inputs, ids = ([[1], [0], [1]], [[1], [1], [1]]), list("abc")
    grouped = update_and_compute(sm.Grouped(make_metric(), 2), *inputs, ids=ids, groups=[1, 0, 1])
    assert (grouped[0].ids, grouped[1].ids, grouped.overall.n, grouped.worst("f1")) == (["b"], ["a", "c"], 3, (0, 0))
    collection_result = update_and_compute(
        sm.Collection({"cases": make_metric(), "pooled": sm.Binary()}), *inputs, ids=ids
    )
    assert collection_result["cases"].worst(1) == [("b", 0)] and collection_result["pooled"].n == 3
    window = sm.Window(make_metric(), 2)
    for case_id in ids:
        window.update([1], [1], ids=case_id)
    assert pickle.loads(pickle.dumps(window)).compute().ids == ["b", "c"]
    with pytest.raises(ValueError, match="not a Grouped"):
        sm.PerCase(sm.Grouped(sm.Binary(), 2))


def test_exceeding_max_bytes_raises_and_preserves_state(backend):
    metric, masks = sm.PerCase(sm.Binary(), max_bytes=200), torch.ones(4, 3).long()
    backend.update(metric, masks, masks)
    for full_metric in (metric, pickle.loads(pickle.dumps(metric))):
        with pytest.raises(ValueError, match=r"max_bytes=200.*4 earlier rows"):
            backend.update(full_metric, masks, masks)
        assert (full_metric.compute().n, full_metric.compute().pooled.n) == (4, 12)
    metric.reset()
    assert backend.update_and_compute(metric, masks, masks).n == 4


def test_segmentation_example_prints_expected_output():
    assert re.search(
        r"Dice per patient: 0\.\d+.*worst: patient-07", run_python(ROOT / "examples/segmentation.py"), re.DOTALL
    )


def test_weight_semantics_depend_on_shape_not_strides(backend):
    preds, target, expanded = (
        to_tensor([[1, 1, 1], [1, 0, 0]]),
        to_tensor([[1, 1, 1], [1, 1, 1]]),
        to_tensor([[1.0], [9.0]]).expand(2, 3),
    )
    for weight in (expanded, expanded.contiguous()):
        assert backend.update_and_compute(sm.PerCase(sm.Binary()), preds, target, weight=weight).f1() == 0.75
    ragged = backend.update_and_compute(sm.PerCase(sm.Binary()), [[1, 1], [0]], [[1, 1], [1]], weight=[[1, 1], [5]])
    assert ragged.f1() == 0.5
