"""Token accuracy, computed from the extra counters of a `SpanResult`."""

import math
import pickle

import numpy as np
import pytest

from streammetrics.inputs.classes import Classes
from streammetrics.kernels.spec import HEADER_SIZE, CountSpec, Labels
from streammetrics.results.classification import Schema
from streammetrics.results.spans import SpanResult


def make_span_result(*token_counts):
    schema = Schema(
        Classes(["PER"], min_count=1),
        CountSpec(Labels(1), Labels(1), matrix=False, extra_counter_count=len(token_counts)),
    )
    return pickle.loads(
        pickle.dumps(SpanResult(schema, np.zeros(HEADER_SIZE, np.int64), np.array([1, 1, 0, *token_counts])))
    )


def test_token_accuracy_is_fraction_of_correct_tokens():
    result = make_span_result(8, 6, 0)
    assert result.accuracy() == result.to_dict()["accuracy"] == 0.75
    assert str(result).splitlines()[-1].split() == ["accuracy", "0.7500", "8"]


@pytest.mark.parametrize("token_counts", [(8,), (8, 6, 2)])
def test_token_accuracy_is_nan_if_state_predates_token_counts(token_counts):
    assert math.isnan(make_span_result(*token_counts).accuracy()) and make_span_result(*token_counts).recall() == 0.5
