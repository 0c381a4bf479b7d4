"""`scores=` and `intervals=`, and the error rates."""

import math

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, matthews_corrcoef, multilabel_confusion_matrix

import streammetrics as sm
from tests.helpers import assert_close
from tests.kinds import ACCUMULATOR_FACTORIES, LABELS, SCORES, make_updated_accumulator
from tests.result_factories import update_and_compute

Y_TRUE, Y_PRED = LABELS[:, 0].numpy(), SCORES[:, 0].argmax(1).numpy()


def compute_result(kind="multiclass"):
    return make_updated_accumulator(kind, range(200)).compute()


@pytest.mark.filterwarnings("ignore:The scores were binned")
@pytest.mark.parametrize("kind", ACCUMULATOR_FACTORIES)
def test_every_declared_score_can_be_selected(kind):
    for result in (compute_result(kind), ACCUMULATOR_FACTORIES[kind]().compute()):
        for name in sorted(result._list_selectable_scores() - {"fbeta", "mean"}):
            scores = result.to_dict("val/", per_class=True, scores=[name])
            assert any(name in key for key in scores) and all(type(value) is float for value in scores.values())
            assert name in result.report(scores=[name]) and len(result.to_frame(scores=name))


def test_selected_scores_match_sklearn():
    result = compute_result()
    scores = result.to_dict("val/", scores=iter(["jaccard", "mcc", ("fbeta", {"beta": 2})]))
    assert list(scores) == ["val/jaccard", "val/mcc", "val/fbeta_2"]
    expected = [jaccard_score(Y_TRUE, Y_PRED, average="macro"), matthews_corrcoef(Y_TRUE, Y_PRED), result.fbeta(2)]
    assert_close(list(scores.values()), expected)
    frame = result.to_frame(scores=["jaccard", "mcc"])
    assert_close(frame["jaccard"][:5], jaccard_score(Y_TRUE, Y_PRED, average=None))
    assert frame["mcc"]["overall"] == result.mcc() and frame["jaccard"]["micro avg"] == result.jaccard("micro")


@pytest.mark.parametrize(
    ("kind", "score", "row", "arguments"),
    [
        ("multiclass", "specificity", "b", {"labels": ["b"]}),
        ("multiclass", "false_positive_rate", "macro avg", {}),
        ("multiclass", "accuracy", "overall", {}),
        ("multiclass curves", "auroc", 3, {"labels": [3]}),
        ("cases", "f1", "mean of cases", {}),
    ],
)
def test_interval_columns_equal_interval(kind, score, row, arguments):
    result = compute_result(kind)
    frame = result.to_frame(scores=[score], intervals=True)
    assert_close(frame.loc[row, [f"{score} low", f"{score} high"]], result.interval(score, **arguments))
    assert frame[f"{score} low"][row] < frame[score][row] < frame[f"{score} high"][row]


def test_unavailable_intervals_are_blank_or_raise():
    frame = compute_result("multilabel").to_frame(intervals=True)
    assert math.isnan(frame["f1 low"]["macro avg"]) and frame["f1 low"][0] > 0
    with pytest.raises(ValueError, match="weight"):
        make_updated_accumulator("multiclass", range(9), True).compute().report(intervals=True)
    with pytest.raises(ValueError, match="MeanResult has no intervals"):
        compute_result("mean").report(intervals=True)


def test_collection_members_give_the_scores_that_they_have():
    result = compute_result("plain collection")
    assert list(result.to_dict(scores=["mcc", "auroc"])) == ["class/mcc", "curves/auroc", "loss", "recent"]
    assert list(result.to_dict(scores=["mcc"])) == ["class/mcc", "loss", "recent"]
    by_member = result.to_dict(scores={"class": ["kappa"], "recent": []})
    assert list(by_member) == ["class/kappa", "curves/average_precision", "curves/auroc", "loss"]
    frame = result.to_frame(scores=["mcc"], intervals=True)
    assert_close(frame.loc["class/mcc"], [result["class"].mcc(), *result["class"].interval("mcc")])
    assert math.isnan(frame["low"]["loss"])
    for scores, message in ((["ece"], "score is 'ece'"), ({"clas": ["f1"]}, "'clas'"), ({"curves": ["f1"]}, "'f1'")):
        with pytest.raises(ValueError, match=message):
            result.to_dict(scores=scores)


def test_wrapper_results_pass_scores_to_their_parts():
    grouped, paired = compute_result("grouped"), compute_result("paired")
    scores = grouped.to_dict(scores=["mcc"])
    assert list(scores) == ["mcc", "worst_mcc", "groups/p/mcc", "groups/q/mcc", "groups/r/mcc"]
    assert scores["worst_mcc"] == grouped.worst("mcc")[1] and scores["groups/q/mcc"] == grouped["q"].mcc()
    frame = grouped.to_frame(scores=["recall"], intervals=True)
    assert_close(frame.loc["q"][:3], [grouped["q"].recall(), *grouped["q"].interval("recall")])
    assert paired.to_dict(scores=["mcc"]) == {"a/mcc": paired.a.mcc(), "b/mcc": paired.b.mcc()}
    frame = paired.to_frame(scores=["mcc"], intervals=True)
    assert frame["b - a"]["mcc"] == paired.difference("mcc").value
    assert_close(frame.loc["mcc", ["a low", "a high"]], paired.a.interval("mcc"))


@pytest.mark.parametrize(("alias", "name"), [("iou", "jaccard"), ("dice", "f1"), ("sensitivity", "recall")])
def test_other_names_point_to_the_declared_one(alias, name):
    for result in (compute_result(), compute_result("cases")):
        with pytest.raises(AttributeError, match=rf"named {name}\(\)"):
            getattr(result, alias)
    for kind in ("multiclass", "cases", "plain collection", "grouped"):
        with pytest.raises(ValueError, match=f"named '{name}'"):
            compute_result(kind).to_dict(scores=[alias])


@pytest.mark.parametrize(
    ("scores", "message"),
    [(["fbeta"], "beta"), ([("f1", {"average": None})], "per_class"), (3, "list of names"), ({"a": []}, "Collection")],
)
def test_invalid_selections_raise(scores, message):
    with pytest.raises(ValueError, match=message):
        compute_result().report(scores=scores)


def test_error_rates_match_the_confusion_matrices():
    result, (tn, fp, fn, tp) = compute_result(), multilabel_confusion_matrix(Y_TRUE, Y_PRED).reshape(-1, 4).T
    assert_close(result.false_positive_rate(None), fp / (fp + tn))
    assert_close(result.false_negative_rate(), np.mean(fn / (fn + tp)))
    assert math.isnan(update_and_compute(sm.Binary(), [0, 0], [0, 0]).false_negative_rate())


def test_unanswered_samples_are_logged_and_count_as_errors():
    result = update_and_compute(sm.Binary(on_invalid="wrong"), [math.nan, 0.1, math.nan, 0.9], [0, 0, 1, 1])
    assert (result.false_positive_rate(), result.false_negative_rate()) == (0.5, 0.5)
    assert result.to_dict()["unanswered"] == result.to_dict(scores=["f1"])["unanswered"] == 2
    assert "unanswered" not in compute_result().to_dict()
