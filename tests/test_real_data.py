"""Predictions from public datasets reproduce the published scores and scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
import torch

import streammetrics as sm
from tests.helpers import assert_close


def compute_in_batches(metric, *columns, batch_size=777):
    for start in range(0, len(columns[0]), batch_size):
        metric.update(*(column[start : start + batch_size] for column in columns))
    return metric.compute()


def assert_averages_match(result, expected, averages=("macro", "micro", "weighted")):
    for average in averages:
        for name in ("precision", "recall", "f1"):
            assert_close(getattr(result, name)(average), expected[average][name])


def assert_multiclass_scores_match(result, expected):
    assert_averages_match(result, expected)
    assert_close(result.fbeta(2), expected["macro"]["f2"])
    for name in ("accuracy", "balanced_accuracy", "mcc", "kappa"):
        assert_close(getattr(result, name)(), expected[name])


@pytest.mark.parametrize("name", ["cleanlab_cifar10", "cifar10_float16"])
def test_cifar10_matches_reference(load_reference_data, name):
    arrays, expected = load_reference_data(name)
    expected, inputs = (
        expected["recomputed"].get("y_true_vs_y_score", expected["recomputed"]),
        (arrays["y_score"], arrays["y_true"]),
    )
    result, curves = (
        compute_in_batches(sm.Multiclass(10, top_k=5), *inputs),
        compute_in_batches(sm.MulticlassCurves(10), *inputs),
    )
    assert_multiclass_scores_match(result, expected)
    assert_close(result.confusion_matrix(), expected["confusion"])
    if name == "cleanlab_cifar10":  # cifar10_float16 has ties, which scikit-learn resolves to the highest class
        assert_close(result.accuracy(top_k=5), expected["top5_accuracy"])
    assert_close(curves.average_precision(None), expected["ap_per_class"])
    assert_close(
        [curves.average_precision("micro"), curves.auroc()], [expected["ap_ovr_micro"], expected["auroc_ovr_macro"]]
    )
    binned = compute_in_batches(sm.MulticlassCurves(10, max_bytes=800_000), *inputs)
    low, high = binned.average_precision_bounds()
    assert not binned.exact and low <= expected["ap_ovr_macro"] <= high


def test_imagenet_matches_reference(load_reference_data):
    arrays, expected = load_reference_data("imagenet_top1")
    model_names = ("resnet101", "resnext101_32x8d")
    result = compute_in_batches(
        sm.Paired(sm.Multiclass(1000)), *(arrays[f"y_pred_{name}"] for name in model_names), arrays["y_true"]
    )
    for model_result, name in zip((result.a, result.b), model_names, strict=True):
        assert_multiclass_scores_match(model_result, expected["recomputed"][name])
    difference = result.difference("accuracy")
    assert 0 < difference.low < 0.79312 - 0.77374 < difference.high and difference.p_value < 0.01


def test_ecg_matches_reference(load_reference_data):
    arrays, expected = load_reference_data("ecg_multilabel")
    expected, inputs = expected["recomputed"], (arrays["y_score"], arrays["y_true"])
    result = compute_in_batches(sm.Multilabel(6, threshold=arrays["thresholds"], per_sample=True), *inputs)
    assert result.f1(None).round(3).tolist() == [0.897, 0.944, 1.0, 0.882, 0.870, 0.960]
    assert_averages_match(result, expected["pred_dnn"], ("macro", "micro", "weighted", "samples"))
    assert_close(result.specificity(None), expected["pred_dnn"]["per_label"]["Specificity"])
    curves = compute_in_batches(sm.MultilabelCurves(6), *inputs)
    assert_close(curves.average_precision(None), expected["y_score"]["average_precision"]["per_label"])
    assert (curves.at(curves.best_threshold()).f1(None) >= result.f1(None)).all()


def test_stance_matches_reference(load_reference_data):
    data_directory, expected = load_reference_data("tweeteval_stance")
    frame = pd.read_csv(data_directory / "stance.tsv", sep="\t")
    metric = sm.Grouped(sm.Multiclass(["none", "against", "favor"]), frame.target.unique())
    metric.update(frame.pred, frame.gold, groups=frame.target)
    result = metric.compute()
    assert_multiclass_scores_match(result.overall, expected["recomputed"])
    assert_close(result.overall.f1(labels=["against", "favor"]), expected["recomputed"]["official"]["value"])
    assert {topic: group_result.n for topic, group_result in result.items()} == frame.target.value_counts().to_dict()


@pytest.mark.parametrize(("scheme", "mode"), [(None, "conlleval"), ("IOB2", "strict_iob2")])
def test_wnut17(load_reference_data, backend, scheme, mode):
    data_directory, expected = load_reference_data("wnut17")
    header, body = (data_directory / "tags.tsv").read_text().strip().split("\n", 1)
    sentences = [np.array([line.split("\t") for line in block.splitlines()]) for block in body.split("\n\n")]
    tags = np.unique(np.concatenate(sentences))

    def make_tag_ids(column):
        tag_id_rows = [torch.tensor(tags.searchsorted(sentence[:, column])) for sentence in sentences]
        return torch.nn.utils.rnn.pad_sequence(tag_id_rows, batch_first=True, padding_value=-100)

    for column, system_name in list(enumerate(header.split("\t")))[1:]:
        text_result = compute_in_batches(
            sm.Spans(tags, scheme=scheme),
            *([sentence[:, index].tolist() for sentence in sentences] for index in (column, 0)),
        )
        for result in (
            text_result,
            backend.update_and_compute(sm.Spans(tags, scheme=scheme), make_tag_ids(column), make_tag_ids(0)),
        ):
            for average in ("micro", "macro"):
                assert_close(
                    result.f1(average), expected["recomputed"][system_name][mode][f"{average} avg"]["f1-score"]
                )
        published = next(
            comparison
            for comparison in expected["published"]["comparisons"]
            if comparison["figure"].startswith(system_name)
        )
        assert scheme or f"{100 * text_result.f1():.2f}" == published["published"]
