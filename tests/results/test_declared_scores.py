"""Every function that takes a score name uses the score's single declaration."""

import doctest
import inspect
import math

import pytest

import streammetrics as sm
from streammetrics.results import classification, paired, per_case, spans
from streammetrics.results.base import BaseResult
from tests.result_factories import update_and_compute


def test_declared_scores_lists_score_metadata():
    declared_scores = sm.MultilabelResult.declared_scores()
    assert [name for name, score in declared_scores.items() if not score.higher_is_better] == [
        "false_negative_rate",
        "false_positive_rate",
        "hamming_loss",
    ]
    assert len(declared_scores) == 16 and declared_scores["mcc"].min_value == -1
    assert "f1" in sm.SpanResult.declared_scores() and "mcc" not in sm.SpanResult.declared_scores()


def test_score_or_nan_returns_nan_for_undefined_score():
    result = update_and_compute(sm.Binary(), [0, 1], [0, 0])
    assert result.recall() == 0 and math.isnan(result.score_or_nan("recall"))
    assert result.score_or_nan("recall", zero_division=1) == 1
    with pytest.raises(ValueError, match="score is 'report'"):
        result.score_or_nan("report")


def test_average_includes_never_predicted_classes():
    result = update_and_compute(sm.Multiclass(3), [0, 1, 1], [0, 1, 2])
    assert result.score_or_nan("precision", labels=iter([0, 2])) == result.precision(labels=[0, 2]) == 0.5


def test_worst_group_excludes_undefined_scores():
    result = update_and_compute(sm.Grouped(sm.Binary(), ["a", "b"]), [0, 0, 1, 0], [0, 0, 1, 1], groups=list("aabb"))
    assert result.worst("recall") == ("b", 0.5) and result.worst("hamming_loss") == ("b", 0.5)


@pytest.mark.parametrize("module", [classification, paired, per_case, spans], ids=lambda module: module.__name__)
def test_result_members_are_documented_and_doctests_pass(module):
    assert doctest.testmod(module).failed == 0
    for name, result_class in inspect.getmembers(module, inspect.isclass):
        if result_class.__module__ == module.__name__ and issubclass(result_class, BaseResult):
            public_members = [member for key, member in vars(result_class).items() if not key.startswith("_")]
            assert result_class.__doc__ and all(member.__doc__ for member in public_members), name


def test_score_docstrings_document_all_arguments():
    for method in (sm.Result.f1, sm.Result.fbeta, sm.Result.npv, per_case.PerCaseResult.f1):
        assert all(f"`{name}`" in method.__doc__ for name in list(inspect.signature(method).parameters)[1:])
