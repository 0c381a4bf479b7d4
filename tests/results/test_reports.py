"""Text, HTML and DataFrame reports."""

import pytest
import torch
from wcwidth import wcswidth

import streammetrics as sm
from tests.kinds import ACCUMULATOR_FACTORIES, make_updated_accumulator
from tests.result_factories import SPECIAL_CHARACTER_NAMES, make_multiclass_results


def test_report_lists_classes_and_averages():
    metric = sm.Multiclass(["猫", "长颈鹿", "dog"])
    metric.update([0, 1, 1, 2], [0, 1, 2, 2])
    lines = [line for line in str(metric.compute()).splitlines() if line]
    assert len({wcswidth(line) for line in lines}) == 1
    assert lines[3].split() == ["长颈鹿", "0.5000", "1.0000", "0.6667", "1"]
    assert lines[6].split() == ["macro", "avg", "0.8333", "0.8333", "0.7778", "4"]


def test_report_truncates_thousands_of_classes():
    metric, target = sm.Multiclass(5000), torch.arange(5000)
    metric.update(torch.where(target == 1234, 0, target), target)
    lines = str(metric.compute()).splitlines()
    assert len(lines) < 50 and "4,960 more" in lines[22] and lines[42].split()[0] == "1234"
    assert len(metric.compute().report(max_rows=None).splitlines()) > 5000


def test_class_names_are_escaped():
    grouped = sm.Grouped(sm.Binary(), SPECIAL_CHARACTER_NAMES)
    grouped.update([1] * 5, [1] * 5, groups=SPECIAL_CHARACTER_NAMES)
    for result in (*make_multiclass_results(SPECIAL_CHARACTER_NAMES), grouped.compute()):
        html, text = result._repr_html_(), str(result)
        assert "<script>" not in html and "&lt;script&gt;" in html and "<span>$</span>" in html
        assert "007" in text and r"two\nlines\x1b[31m" in text


@pytest.mark.parametrize(
    ("query_result", "error_pattern"),
    [
        (lambda result: result.f1("mean"), "average is 'mean'"),
        (lambda result: result.f1(labels=["z"]), "labels holds 'z'"),
        (lambda result: result.f1(labels="a"), r"labels=\['a'\]"),
        (lambda result: result.f1(labels=[]), "at least one"),
        (lambda result: result.f1(zero_division="warn"), "zero_division"),
        (lambda result: result.fbeta(-1), "beta is -1"),
        (lambda result: result.accuracy(top_k=2), r"top_k=\(2,\)"),
        (lambda result: result.confusion_matrix(), "confusion_matrix=True"),
        (lambda result: result.kappa("quadratic"), "confusion_matrix=True"),
    ],
)
def test_invalid_result_arguments_raise(query_result, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        query_result(sm.Multiclass(list("abc"), confusion_matrix=False).compute())


@pytest.mark.filterwarnings("ignore:The scores were binned")
@pytest.mark.parametrize("metric_kind", ACCUMULATOR_FACTORIES)
def test_to_frame_is_numeric_for_every_accumulator(metric_kind):
    result = make_updated_accumulator(metric_kind, range(60), weighted=True).compute()
    frame = result.to_frame()
    assert len(frame) and all(dtype.kind in "if" for dtype in frame.dtypes)
    assert all(str(name) in str(result) for name in frame.index)


def test_frame_lists_every_class_with_jaccard_and_support():
    names = [f"{'long ' * 20}\n{index}" for index in range(100)]
    scores, curves = make_multiclass_results(names)
    frame = scores.to_frame()
    assert list(frame.index) == [*names, "micro avg", "macro avg", "weighted avg", "accuracy"]
    assert list(frame.columns) == ["precision", "recall", "f1", "jaccard", "support"]
    assert list(frame.jaccard[:100]) == list(scores.jaccard(None)) and frame.support["macro avg"] == 3000
    assert frame.f1["accuracy"] == scores.accuracy() and frame.loc["accuracy"].isna().sum() == 3
    assert list(curves.to_frame()["AUROC"][:100]) == list(curves.auroc(None))


def test_report_includes_unanswered_row():
    metric = sm.Multiclass(3, on_invalid="wrong")
    metric.update([0, 1], [0, 1])
    assert "unanswered" not in str(metric.compute())
    metric.update([7, 7], [0, 1])
    assert str(metric.compute()).splitlines()[-1].split() == ["unanswered", "2"]


def test_most_confused_lists_largest_off_diagonal_counts():
    metric = sm.Multiclass(list("abc"), on_invalid="wrong")
    metric.update(list("aaaabbbac????"), list("aaaacccbaaaaa"))
    assert metric.compute().most_confused(2) == [("c", "b", 3), ("a", "c", 1)]
    assert len(metric.compute().most_confused()) == 3 and sm.Binary().compute().most_confused() == []
    with pytest.raises(ValueError, match="read fp and fn"):
        sm.Multilabel(2).compute().most_confused()
