"""Duplicate class names, numeric class names, and class counts above the memory limit."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import streammetrics as sm
from tests.helpers import to_tensor

NUMERIC_NAMES = ["1", "2", "3", "4", "5"]
DUPLICATE_NAMES = ["crane", "jay", "crane"]
AMBIGUITY_PATTERN = r"names or positions\?"


@pytest.mark.parametrize(
    "make_container",
    [
        list,
        to_tensor,
        np.array,
        pd.Series,
        pl.Series,
        lambda elements: to_tensor(elements).float(),
        lambda elements: ["1", *elements[1:]],
    ],
)
@pytest.mark.parametrize(
    "make_metric", [sm.Multiclass, lambda names: sm.Window(sm.Multiclass(names, on_invalid="skip"), 9)]
)
def test_numbers_ambiguous_between_names_and_indices_raise(make_metric, make_container):
    metric, text_labels, numeric_labels = make_metric(NUMERIC_NAMES), NUMERIC_NAMES[:4], make_container([1, 2, 3, 4])
    for _ in range(3):  # String labels must not cache a fast path that numeric labels then use.
        metric.update(text_labels, text_labels)
    for preds, target in (
        (numeric_labels, text_labels),
        (text_labels, numeric_labels),
        (numeric_labels, numeric_labels),
        (torch.eye(5)[:4], numeric_labels),
    ):
        with pytest.raises(ValueError, match=AMBIGUITY_PATTERN):
            metric.update(preds, target)
    assert (metric.compute().n, metric.compute().accuracy()) == (12, 1)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: sm.Binary(classes=["1", "0"]).update([0.9], [1]),
        lambda: sm.Binary(classes=["1", "2"]).update([1], ["1"]),
        lambda: sm.BinaryCurves(classes=["1", "2"]).update([0.9], [1]),
        lambda: sm.MulticlassCurves(NUMERIC_NAMES).update(torch.eye(5), to_tensor([1] * 5)),
        lambda: sm.Multiclass(sorted(map(str, range(12)))).update([2], [2]),
        lambda: sm.Multiclass(["01", "02", "none"]).update([1], [1]),
        lambda: sm.Multiclass(["10", "20"], on_invalid="wrong").update([10], ["10"]),
        lambda: sm.Grouped(sm.Binary(), NUMERIC_NAMES).update([1], [1], groups=to_tensor([1])),
        lambda: sm.Grouped(sm.Binary(), NUMERIC_NAMES).update([1], [1], groups=1),
        lambda: sm.Multiclass(NUMERIC_NAMES).compute().f1(labels=[1, 2]),
        lambda: sm.MultilabelCurves(NUMERIC_NAMES).compute().pr_curve(label=1),
    ],
)
def test_ambiguous_numbers_raise_in_every_class_argument(invalid_call):
    with pytest.raises(ValueError, match=AMBIGUITY_PATTERN):
        invalid_call()


@pytest.mark.parametrize(
    ("names", "preds", "target"),
    [
        (NUMERIC_NAMES, torch.eye(5), NUMERIC_NAMES),
        (NUMERIC_NAMES, torch.eye(5).long(), [*NUMERIC_NAMES[:4], -100]),
        (["0", "1", "2"], [0, 1, 2], ["0", "1", "2"]),
        (["2023", "2024", "747"], [0, 1, 2], ["2023", "2024", "747"]),
        ([int(name) for name in NUMERIC_NAMES], [1, 5], [1, 5]),
        ([f"#{name}" for name in NUMERIC_NAMES], [0, 4], ["#1", "#5"]),
    ],
)
def test_unambiguous_numbers_are_accepted(names, preds, target):
    metric = sm.Multiclass(names)
    metric.update(preds, target)
    assert metric.compute().accuracy() == 1 == metric.compute().f1(labels=names[:1])


def test_scores_and_booleans_are_not_treated_as_numeric_names():
    binary, curves = sm.Binary(classes=["1", "2"]), sm.MulticlassCurves(NUMERIC_NAMES)
    binary.update([0.0, 1.0], ["1", "2"])
    binary.update([False, True], ["1", "2"])
    curves.update(torch.eye(5), NUMERIC_NAMES)
    assert binary.compute().accuracy() == curves.compute().auroc() == curves.compute().at(0.5).f1() == 1


def test_numeric_names_support_per_sample_scores():
    metric = sm.Multiclass(NUMERIC_NAMES, per_sample=True)
    metric.update(NUMERIC_NAMES, NUMERIC_NAMES)
    assert metric.compute().f1("samples") == 1


@pytest.mark.parametrize(
    "invalid_call",
    [lambda: sm.Multiclass(NUMERIC_NAMES, ignore_index=1), lambda: sm.Grouped(sm.Binary(), NUMERIC_NAMES).compute()[1]],
)
def test_ambiguous_ignore_index_and_group_key_raise(invalid_call):
    with pytest.raises(ValueError, match=AMBIGUITY_PATTERN):
        invalid_call()


def test_numeric_name_can_be_ignored():
    metric = pickle.loads(pickle.dumps(sm.Multiclass(NUMERIC_NAMES, ignore_index="2")))
    metric.update(["1", "1"], ["1", "2"])
    assert metric.compute().accuracy() == 1


def test_duplicate_class_names_get_index_suffix():
    metric = sm.Multiclass(DUPLICATE_NAMES)
    metric.update([0, 1, 0], [0, 1, 2])
    metric.update(pd.DataFrame(np.eye(3), columns=DUPLICATE_NAMES), ["crane (0)", "jay", "crane (2)"])
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(metric + sm.Multiclass(DUPLICATE_NAMES))).compute()))
    assert result.classes == ["crane (0)", "jay", "crane (2)"] and "crane (2)" in str(result)
    assert metric.state_dict()["settings"]["classes"] == DUPLICATE_NAMES
    assert result.to_dict(per_class=True)["recall/crane (2)"] == result.recall(labels=[2]) == 0.5
    assert len(set(sm.Multiclass(["a", "a", "a (1)"]).compute().classes)) == 3


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: sm.Multiclass(DUPLICATE_NAMES, on_invalid="skip").update(["jay", "crane"], [0, 0]),
        lambda: sm.Multiclass(DUPLICATE_NAMES).update([0], pd.Series(["crane"])),
        lambda: sm.Multiclass(DUPLICATE_NAMES).update(
            pd.DataFrame(np.eye(3), columns=sorted(DUPLICATE_NAMES)), [0, 1, 2]
        ),
        lambda: sm.Multiclass(DUPLICATE_NAMES).compute().f1(labels=["crane"]),
        lambda: sm.Multiclass(DUPLICATE_NAMES, ignore_index="crane"),
        lambda: sm.Multilabel(DUPLICATE_NAMES, threshold={"crane": 0.2, "jay": 0.3}),
        lambda: sm.Grouped(sm.Binary(), DUPLICATE_NAMES).update([1], [1], groups=["crane"]),
    ],
)
def test_lookup_by_duplicate_name_raises(invalid_call):
    with pytest.raises(ValueError, match=r"'crane', but 2 classes have that name.*'crane \(2\)'"):
        invalid_call()


@pytest.mark.parametrize(
    "classes", [range(10**9), range(1, 10**9), range(0, 10**30, 7), range(10**30), np.broadcast_to(1, 10**9)]
)
@pytest.mark.parametrize("make_metric", [sm.Multiclass, sm.Multilabel, lambda groups: sm.Grouped(sm.Binary(), groups)])
def test_excessive_class_count_raises_before_allocation(make_metric, classes):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="2 GiB"):
            make_metric(classes)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
