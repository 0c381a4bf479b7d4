"""Table columns and thresholds keyed by class name are matched by name, in any order."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings

import streammetrics as sm
from tests.helpers import assert_close, choose_random, rngs, to_tensor

CLASS_NAMES = ["cat", "狗", "sea lion"]


def stringify_keys(columns):
    return {str(name): column for name, column in columns.items()}


TABLE_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": lambda columns: pl.DataFrame(stringify_keys(columns)),
    "polars struct": lambda columns: pl.DataFrame(stringify_keys(columns)).to_struct(),
    "arrow table": lambda columns: pa.table(stringify_keys(columns)),
    "arrow batch": lambda columns: pa.record_batch(stringify_keys(columns)),
    "dict": dict,
    "structured": lambda columns: np.rec.fromarrays(list(columns.values()), names=list(stringify_keys(columns))),
}
parametrize_tables = pytest.mark.parametrize("make_table", TABLE_FACTORIES.values(), ids=TABLE_FACTORIES)


@parametrize_tables
@settings(max_examples=25, deadline=None)
@given(rng=rngs)
def test_named_columns_match_positional_columns(make_table, rng):
    classes = choose_random(rng, [CLASS_NAMES, [0, 1, 2], [30, -5, 1], [2, 0, 1], ["3", "1", "2"]])
    metric_class = choose_random(rng, [sm.Multiclass, sm.MulticlassCurves, sm.Multilabel, sm.MultilabelCurves])
    is_multilabel, row_count = metric_class in (sm.Multilabel, sm.MultilabelCurves), rng.integers(1, 30)
    scores, weight = rng.random((row_count, 3)), rng.random((row_count, 3) if is_multilabel else row_count)
    target = rng.random((row_count, 3)) < 0.5 if is_multilabel else rng.choice(classes, row_count)

    def to_shuffled_table(array):
        if array.ndim == 1:
            return array
        columns = [*zip(classes, array.T, strict=True), ("id", np.full(len(array), "x"))][: rng.integers(3, 5)]
        return make_table(dict(columns[index] for index in rng.permutation(len(columns))))

    array_metric, table_metric = metric_class(classes), metric_class(classes)
    array_metric.update(scores, target, weight=weight)
    for row_indices in np.split(np.arange(row_count), np.sort(rng.integers(row_count + 1, size=2))):
        table_metric.update(
            to_shuffled_table(scores[row_indices]),
            to_shuffled_table(target[row_indices]),
            weight=to_shuffled_table(weight[row_indices]),
        )
    assert_close(*([*metric.compute().to_dict(per_class=True).values()] for metric in (table_metric, array_metric)))


@parametrize_tables
@pytest.mark.parametrize(
    ("classes", "headers", "error_pattern"),
    [
        (CLASS_NAMES, ["狗", "cat"], r"lacks \['sea lion'\]"),
        (CLASS_NAMES, ["id", "狗", "cat"], r"lacks \['sea lion'\]"),
        (CLASS_NAMES, ["Cat", "狗", "sea lion"], "'Cat', but the class is spelled 'cat'"),
        (["a", "b c"], ["B_C", "A"], "'A', but the class is spelled 'a'"),
        ([1, 2, 3], [4, 3, 2], r"lacks \[1\]"),
    ],
)
def test_partially_matching_headers_raise(make_table, classes, headers, error_pattern):
    with pytest.raises(ValueError, match=f"preds .*{error_pattern}"):
        sm.Multiclass(classes).update(make_table(dict.fromkeys(headers, np.ones(1))), classes[:1])


@pytest.mark.parametrize("classes", [3, CLASS_NAMES, [1, 2, 3], ["1", "2", "3"]])
@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, lambda rows: pd.DataFrame(rows, columns=[*"xxy"])])
def test_non_class_headers_are_matched_by_index(make_table, classes):
    metric = sm.Multilabel(classes)
    metric.update(make_table(np.eye(3)), np.eye(3))
    assert metric.compute().accuracy() == 1
    with pytest.raises(ValueError, match="shape"):
        metric.update(pd.DataFrame(np.eye(3, 4)), np.eye(3))


@pytest.mark.parametrize(
    "preds",
    [
        pl.Series("pet", CLASS_NAMES).to_dummies(),
        pd.get_dummies(pd.Series(CLASS_NAMES), prefix="is_a"),
        pd.DataFrame(np.eye(3))[[2, 0, 1]],
        dict(zip(CLASS_NAMES[::-1], to_tensor(np.eye(3)[::-1].copy()).bfloat16().requires_grad_(), strict=True)),
    ],
)
def test_prefixed_integer_and_dict_column_names(preds):
    metric = sm.Multilabel(CLASS_NAMES)
    metric.update(preds, np.eye(3))
    assert metric.compute().accuracy() == 1


@pytest.mark.parametrize("make_table", [dict, pl.DataFrame])
def test_error_reports_missing_value(make_table):
    with pytest.raises(ValueError, match="target holds None in row 0"):
        sm.Multilabel(["a", "b"]).update(np.eye(2), make_table({"b": [None, 1], "a": [1, 0]}))


def test_single_sample_keyed_by_class_name():
    scores, multilabel_metric, multiclass_metric = (
        {"b": 0.1, "a": 0.9},
        sm.Multilabel(["a", "b"]),
        sm.Multiclass(["a", "b"]),
    )
    for named_scores in (scores, pd.Series(scores)):
        multilabel_metric.update(named_scores, pd.Series({"b": 0, "a": 1}))
        multiclass_metric.update(named_scores, "a")
    multiclass_metric.update(pd.Series({"b": 1, "a": 0}), ["b", "a"])
    assert multilabel_metric.compute().accuracy() == multiclass_metric.compute().accuracy() == 1


def test_binary_single_column_must_be_positive_class():
    metric = sm.Binary(classes=("ham", "spam"))
    metric.update(pl.DataFrame({"spam": [0.9]}), pd.DataFrame({"spam": [1]}))
    with pytest.raises(ValueError, match=r"lacks \['spam'\]"):
        metric.update(pl.DataFrame({"ham": [0.1]}), ["spam"])
    assert metric.compute().recall() == 1


@pytest.mark.parametrize(
    ("classes", "preds", "error_pattern"),
    [
        (["a", "b"], pd.DataFrame([[1, 0, 1]], columns=[*"aba"]), "more than one column named 'a'"),
        (["1", "0"], pd.DataFrame([[1, 0]]), "names or positions"),
        (["a", "b"], {"a": [1], "b": [0, 1]}, "shapes"),
        (["a", "b"], pa.table({}), "no columns"),
        (["a", "b"], pl.LazyFrame({"a": [1], "b": [0]}), "Collect it"),
    ],
)
def test_invalid_tables_raise(classes, preds, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        sm.Multiclass(classes).update(preds, classes[:1])


@pytest.mark.parametrize(
    "make_container",
    [
        dict,
        pd.Series,
        lambda elements: pd.DataFrame([elements]),
        lambda elements: pa.Table.from_pylist([stringify_keys(elements)]),
    ],
)
@pytest.mark.parametrize(("first_label", "second_label"), [("a", "b"), (0, 1), (7, 3)])
def test_thresholds_keyed_by_class_name(make_container, first_label, second_label):
    threshold, scores, target = make_container({second_label: 0.95, first_label: 0.2}), [[0.3, 0.9]], [[1, 0]]
    metric, curves = (
        sm.Multilabel([first_label, second_label], threshold=threshold),
        sm.MultilabelCurves([first_label, second_label]),
    )
    metric.update(scores, target)
    curves.update(scores, target)
    assert metric.compute().accuracy() == curves.compute().at(threshold).accuracy() == 1


@pytest.mark.parametrize(
    ("threshold", "error_pattern"),
    [
        ({"a": 0.2}, r"lacks \['b'\]"),
        (pd.Series({"B": 0.2, "A": 0.3}), "spelled 'a'"),
        ({"x": 0.2, "y": 0.3}, r"keys \['x', 'y'\]"),
        (range(10**9), "1000000000 values"),
        (math.nan, "threshold is nan"),
    ],
)
def test_invalid_thresholds_raise(threshold, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        sm.Multilabel(["a", "b"], threshold=threshold)


@pytest.mark.parametrize(
    ("score_type", "preds", "expected_tp"),
    [("probabilities", [0.5, 0.4], 1), ("logits", [0.0, -0.1], 1), ("raw", [math.inf, 0.6], 0)],
)
def test_nan_label_threshold_uses_default(backend, score_type, preds, expected_tp):
    for threshold in ([math.nan], [math.nan, math.nan], [math.nan, 0.3]):
        label_count = len(threshold)
        metric = pickle.loads(
            pickle.dumps(sm.Multilabel(label_count, threshold=np.array(threshold), scores=score_type))
        )
        result = backend.update_and_compute(
            metric, to_tensor(preds)[:, None].expand(2, label_count), to_tensor([[1] * label_count] * 2)
        )
        assert result.tp[0] == expected_tp


def test_integer_dummy_columns_in_lexicographic_order():
    metric = sm.Multiclass(12)
    metric.update(np.eye(12), pl.Series("y", range(12)).to_dummies())  # y_0, y_1, y_10, y_11, y_2
    assert metric.compute().accuracy() == 1


@pytest.mark.parametrize(
    "headers",
    [["dog_prob", "cat_prob"], ["P(dog)", "P(cat)"], ["pdog", "pcat"], ["dog_prob", "cat_prob", "row_id"]],
)
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_class_names_with_common_prefix_and_suffix_are_matched(make_frame, headers):
    metric = sm.Multiclass(["cat", "dog"])
    metric.update(make_frame(dict(zip(headers, [[0.9, 0.2], [0.1, 0.8], [7, 8]], strict=False))), ["dog", "cat"])
    assert metric.compute().accuracy() == 1


@pytest.mark.parametrize(
    ("classes", "headers"),
    [
        (["cat", "dog"], ["Prob_Dog", "Prob_Cat"]),
        (["cat", "dog"], ["probDog", "cat score"]),
        (["cat", "dog"], ["dog_prob", "other"]),
        (["cat", "dog"], ["cat_prob"]),
        (2, ["p_1", "score_0"]),
    ],
)
def test_inconsistent_headers_containing_class_names_are_rejected(classes, headers):
    with pytest.raises(ValueError, match="contains the class name"):
        sm.Binary(classes=classes).update(pd.DataFrame([[0.5] * len(headers)] * 2, columns=headers), [0, 1])


@pytest.mark.parametrize(("classes", "headers"), [(["cat", "dog"], ["category", "dogma"]), (2, ["logit1", "logit2"])])
def test_unrelated_headers_are_matched_by_index(classes, headers):
    metric = sm.Multiclass(classes)
    metric.update(pd.DataFrame([[0.9, 0.1]], columns=headers), [0])
    assert metric.compute().accuracy() == 1


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("names", [("a", "b"), ("pred_a", "pred_b"), ("A", "B")])
def test_preds_and_weights_are_aligned_with_target_columns(make_table, names):
    preds, weight = (make_table(dict(zip(names, columns, strict=True))) for columns in ([[0.9], [0.1]], [[3.0], [1.0]]))
    metric = sm.Multilabel(2)
    metric.update(preds, make_table({"b": [0], "a": [1]}), weight=weight)
    assert (metric.compute().tp.tolist(), metric.compute().accuracy()) == ([0, 3], 1)


def test_reordered_partially_overlapping_headers_are_rejected():
    with pytest.raises(ValueError, match="share only some names"):
        sm.Multilabel(2).update(pd.DataFrame({"a": [0.9], "b": [0.1]}), pd.DataFrame({"c": [0], "a": [1]}))


def test_series_with_class_names_in_index_is_ambiguous():
    with pytest.raises(ValueError, match="two samples or the classes of one row"):
        sm.Binary(classes=["cat", "dog"]).update(pd.Series([0.9, 0.1], index=["dog.jpg", "cat.jpg"]), ["dog", "cat"])


def test_mapping_with_ambiguous_direction_is_rejected():
    assert sm.Multiclass({0: 1, 1: 0, 2: 2}).compute().classes == [1, 0, 2]
    with pytest.raises(ValueError, match="id2label or a label2id"):
        sm.Multiclass({0: 1, 1: 2, 2: 0})
