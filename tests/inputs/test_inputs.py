"""Every supported container type gives the same counts as contiguous tensors."""

import math
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import streammetrics as sm
from streammetrics.kernels.native import dlpack
from tests.helpers import assert_close, run_python, to_tensor

PREDS, TARGET = [0, 2, 1, 1, 2, 0], [0, 2, 2, 1, 0, 0]
EXPECTED_MATRIX = [[2, 0, 1], [0, 1, 0], [0, 1, 1]]
CLASS_NAMES = ["cat", "狗", "eel"]


def make_read_only_array(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


NUMERIC_CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "floats": lambda elements: [float(element) for element in elements],
    "tensors": lambda elements: [to_tensor(element) for element in elements],
    "read-only": make_read_only_array,
    "reversed": lambda elements: np.array(elements[::-1])[::-1],
    "reversed unit axis": lambda elements: np.array(elements)[:, None][:, ::-1],
    "big-endian": lambda elements: np.array(elements, ">i4"),
    "long double": lambda elements: np.array(elements, np.longdouble),
    "record field": lambda elements: np.array([(1, element) for element in elements], "i1,i8")["f1"],
    "objects": lambda elements: np.array(elements, object),
    "column": lambda elements: to_tensor(elements)[:, None],
    "series": lambda elements: pd.Series(elements, index=range(9, 3, -1)),
    "nullable": lambda elements: pd.Series(elements, dtype="Int64"),
    "categorical": lambda elements: pd.Series(elements, dtype="category"),
    "frame": lambda elements: pd.DataFrame({"x": elements}),
    "polars": pl.Series,
    "polars frame": lambda elements: pl.DataFrame({"x": elements}),
    "arrow": pa.array,
    "arrow chunks": lambda elements: pa.chunked_array([elements[:2], elements[2:]]),
    "arrow dictionary": lambda elements: pa.array(elements).dictionary_encode(),
    "arrow batch": lambda elements: pa.record_batch({"x": elements}),
    "parameter": lambda elements: torch.nn.Parameter(to_tensor(elements).float()),
    "sparse": lambda elements: to_tensor(elements).to_sparse(),
    "float8": lambda elements: to_tensor(elements).to(torch.float8_e4m3fn),
    "negated view": lambda elements: (to_tensor(elements) * -1j).conj().imag,
}
STRING_CONTAINERS = {
    "list": list,
    "array": np.array,
    "objects": lambda elements: np.array(elements, object),
    "series": pd.Series,
    "categorical": lambda elements: pd.Series(pd.Categorical(elements, categories=[*sorted(CLASS_NAMES), "unused"])),
    "column": lambda elements: [[element] for element in elements],
    "polars": pl.Series,
    "polars categorical": lambda elements: pl.Series(elements, dtype=pl.Categorical),
    "polars enum": lambda elements: pl.Series(elements, dtype=pl.Enum([*sorted(CLASS_NAMES), "unused"])),
    "polars frame": lambda elements: pl.DataFrame({"x": elements}, {"x": pl.Categorical}),
    "arrow": pa.array,
    "arrow dictionary": lambda elements: pa.chunked_array(
        [pa.array(chunk).dictionary_encode() for chunk in (elements[:1], elements[1:])]
    ),
}


@pytest.mark.parametrize("make_container", NUMERIC_CONTAINERS.values(), ids=NUMERIC_CONTAINERS)
def test_numeric_containers(make_container):
    metric = sm.Multiclass(3)
    metric.update(to_tensor(PREDS).float(), to_tensor(TARGET).float())  # caches a plan for this shape
    metric.update(make_container(PREDS), make_container(TARGET))
    metric.update(make_container(PREDS), TARGET, weight=make_container([2] * 6))
    assert_close(metric.compute().confusion_matrix(), 4 * np.array(EXPECTED_MATRIX))


@pytest.mark.parametrize("make_container", STRING_CONTAINERS.values(), ids=STRING_CONTAINERS)
def test_string_containers(make_container):
    metric = sm.Multiclass(CLASS_NAMES)
    metric.update(
        make_container([CLASS_NAMES[index] for index in PREDS]),
        make_container([CLASS_NAMES[index] for index in TARGET]),
    )
    metric.update(PREDS, make_container([CLASS_NAMES[index] for index in TARGET]))
    assert_close(metric.compute().confusion_matrix(), 2 * np.array(EXPECTED_MATRIX))
    with pytest.raises(ValueError, match=r"target holds 'unused' in row 1.*'cat'"):
        metric.update([0, 0], make_container(["cat", "unused"]))


@pytest.mark.parametrize("class_values", [[1, 2, 3], [30, -5, 2**40]])
def test_integer_label_values(backend, class_values):
    result = backend.update_and_compute(
        sm.Multiclass(class_values), to_tensor(class_values)[PREDS], to_tensor(class_values)[TARGET]
    )
    assert_close(result.confusion_matrix(), EXPECTED_MATRIX)
    assert_close(result.recall(None, labels=class_values[::-1]), [0.5, 1, 2 / 3])
    assert result.classes == class_values


def test_ignore_index_accepts_class_names():
    for ignore_index, target in (("pad", ["cat", "pad"]), ("eel", ["cat", "eel"]), (-100, ["cat", -100])):
        metric = sm.Multiclass(CLASS_NAMES, ignore_index=ignore_index)
        metric.update(["cat", "狗"], target)
        assert (metric.compute().n, metric.compute().f1()) == (1, 1)
    binary = sm.Binary(classes=("bad", "good"))
    binary.update([0.9, 0.2], ["good", "good"])
    assert binary.compute().recall() == 0.5


@pytest.mark.parametrize(
    ("target", "error_pattern"),
    [
        (["a", "b"], "holds 'a', but must hold numbers"),
        (pd.Series([1, None], dtype="Int64"), "holds <NA>"),
        ([1, None], "holds None"),
        (None, "holds a NoneType"),
        ({"labels": [0, 1]}, "holds a dict"),
        ((element for element in [0, 1]), "holds a generator"),
        ([[0], [1, 0]], "different lengths"),
        (to_tensor([1j, 0]), "real numbers"),
        (np.ma.array([0, 1], mask=[0, 1]), "masked"),
    ],
)
def test_unsupported_containers_raise(target, error_pattern):
    with pytest.raises(ValueError, match=f"target .*{error_pattern}"):
        sm.Binary().update([0, 1], target)


def test_inputs_are_not_mutated_or_retained(backend):
    logits = torch.randn(8, 3, requires_grad=True) * 2
    original_logits, weak_reference, metric = (
        logits.clone(),
        weakref.ref(logits),
        sm.Multiclass(3, top_k=2, per_sample=True),
    )
    backend.update(metric, logits, torch.zeros(8))
    assert torch.equal(logits, original_logits)
    del logits, original_logits
    assert weak_reference() is None and metric.compute().n == 8


def test_weight_row_vector_is_rejected():
    with pytest.raises(ValueError, match=r"weight has shape \(1, 3\)"):
        sm.Multilabel(3).update(torch.ones(3, 3), torch.ones(3, 3), weight=torch.ones(1, 3))


def test_multilabel_ignores_individual_elements(backend):
    result = backend.update_and_compute(
        sm.Multilabel(2), to_tensor([[1, 1], [0, 1], [1, 1]]), to_tensor([[1, -100], [1, 1], [-100, -100]])
    )
    assert (result.n, result.accuracy(), result.support.tolist(), result.hamming_loss()) == (2, 0.5, [2, 1], 1 / 3)


def test_update_ignores_default_device_and_autocast():
    y_pred, y_true = to_tensor([[0.9, 0.1, 0.2]]), to_tensor([[1, 1, 0]])
    metric = sm.Multilabel(3, per_sample=True)
    with torch.device("meta"), torch.autocast("cpu"):
        metric.update(y_pred, y_true)
        assert_close((metric + metric).compute().f1("samples"), 2 / 3)


@pytest.mark.parametrize(
    "make_container",
    [
        list,
        lambda elements: pd.Series(elements).convert_dtypes(),
        lambda elements: pd.Series(pd.Categorical(elements)),
        lambda elements: pd.DataFrame({"x": elements}).convert_dtypes(),
        lambda elements: pd.DataFrame({"x": pd.Categorical(elements)}),
        lambda elements: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(elements))),
        lambda elements: pd.Series([[element] for element in elements]),
        pl.Series,
        lambda elements: pl.Series([[element] for element in elements]),
        lambda elements: pl.DataFrame({"x": elements}),
        pa.array,
        lambda elements: pa.array([[element] for element in elements]),
        lambda elements: pa.array(elements).dictionary_encode(),
        lambda elements: pa.table({"x": elements}),
        lambda elements: pa.table({"x": pa.array(elements).dictionary_encode()}),
    ],
)
@pytest.mark.parametrize("decisions", [[False, False, True, None], [1, 1, 2, None]])
def test_missing_value_does_not_convert_labels_to_scores(make_container, decisions):
    metric = sm.Binary(scores="logits", classes=(1, 2), on_invalid="skip")
    metric.update(make_container(decisions), [1, 1, 2, -100])
    metric.update(make_container(decisions), [1, 1, 2, 2])
    assert (metric.compute().confusion_matrix().tolist(), metric.compute().skipped) == ([[4, 0], [0, 2]], 1)


def test_named_classes_accept_scores_in_object_columns():
    multiclass_metric, binary_metric = sm.Multiclass(CLASS_NAMES), sm.Binary(classes=("no", "yes"), threshold=0.7)
    multiclass_metric.update(pd.Series([np.array([0.1, 0.2, 0.7]), [0.9, 0, 0.1]]), [2, "cat"])
    multiclass_metric.update([1], np.array(["狗".encode()]))
    binary_metric.update(pd.Series([0.1, 0.9], dtype=object), ["no", "yes"])
    binary_metric.update(pd.DataFrame([0.7], dtype="Float32"), ["yes"])
    assert (multiclass_metric.compute().tp.tolist(), binary_metric.compute().accuracy()) == ([1, 1, 1], 1)


@pytest.mark.parametrize(
    "make_metric", [sm.Multilabel, sm.MultilabelCurves, lambda names: sm.Window(sm.Multilabel(names), 2)]
)
def test_dataframe_columns_are_matched_by_name(make_metric):
    frame, metric, multiclass_metric = (
        pd.DataFrame(np.eye(3), columns=CLASS_NAMES),
        make_metric(CLASS_NAMES),
        sm.Multiclass(CLASS_NAMES),
    )
    metric.update(frame[CLASS_NAMES[::-1]], frame)
    multiclass_metric.update(frame[CLASS_NAMES[::-1]], CLASS_NAMES)
    assert set(metric.compute().to_dict().values()) == {1} and multiclass_metric.compute().accuracy() == 1


def test_classes_from_mapping():
    for classes in ({"neg": 1, "pos": 0}, {1: "neg", 0: "pos"}, pa.chunked_array([["pos"], ["neg"]])):
        assert sm.Multiclass(classes).compute().classes == ["pos", "neg"]
    with pytest.raises(ValueError, match="one id from 0 up"):
        sm.Multiclass({"neg": 1, "pos": 5})


def test_squeezed_target_counts_as_one_sample():
    metric, mask = sm.Binary(per_sample=True), torch.eye(4)
    metric.update(mask[None] * to_tensor([1, 0, 0, 0]), mask)
    assert_close(metric.compute().f1("samples"), 0.4)


def test_fast_path_detects_layout_changes():
    """A fast path cached for one layout must not run on another dtype, stride or sparse layout."""
    metric, y_pred, y_true = sm.Multiclass(3), torch.eye(3), torch.arange(3)
    rolled_preds = y_pred.roll(1, 0)
    layout_variants = [
        (rolled_preds.T, y_true.roll(-1)),
        (y_pred.double(), y_true),
        (y_pred.view(torch.int32), y_true.int()),
        (y_pred[:2], y_true[:2]),
        (y_pred.to_sparse(), y_true),
    ]
    for variant_inputs in layout_variants:
        for _ in range(3):
            metric.update(rolled_preds, y_true.roll(1))
        assert metric._local_states[0].fast_path or not dlpack.find_describe_function()
        metric.update(*variant_inputs)
    for _ in range(3):
        metric.update(y_pred, y_true)
    with pytest.raises(ValueError, match="target holds 3"):
        metric.update(y_pred, y_true + 1)
    assert (metric.compute().n, metric.compute().accuracy()) == (68, 1)


@pytest.mark.parametrize("typecode", np.typecodes["AllInteger"] + np.typecodes["Float"])
def test_all_real_numpy_dtypes(typecode):
    """NumPy distinguishes dtypes of equal size, such as long and long long, and torch supports only some."""
    metric = sm.Multiclass(3)
    metric.update(np.array(PREDS, typecode), np.repeat(np.array(TARGET, typecode), 2)[::2])
    assert_close(metric.compute().confusion_matrix(), EXPECTED_MATRIX)


@pytest.mark.parametrize(
    "make_container",
    [
        lambda rows: pd.Series(list(rows)),
        lambda rows: pd.DataFrame({"x": list(rows)}),
        pl.Series,
        lambda rows: pl.Series(rows).arr.to_list(),
        lambda rows: pl.DataFrame({"x": rows}),
        lambda rows: pa.array(list(rows)),
        lambda rows: pa.array(list(rows), pa.list_(pa.from_numpy_dtype(rows.dtype), 2)),
        lambda rows: pa.table({"x": list(rows)}),
    ],
)
def test_list_valued_columns(make_container):
    metric = sm.Multilabel(2, threshold=0.7)  # float32(0.7) < 0.7
    scores, target = np.float32([[0.7, 0.1], [0.2, 0.9], [0.8, 0.8]]), np.array([[1, 0], [0, 1], [1, 0]])
    metric.update(make_container(scores), make_container(target))
    metric.update(make_container(scores >= np.float32(0.7)), make_container(target == 1))
    assert (metric.compute().tp.tolist(), metric.compute().fp.tolist()) == ([4, 2], [0, 2])


@pytest.mark.parametrize(
    "make_container",
    [
        pd.Series,
        pl.Series,
        lambda elements: pl.Series(elements, dtype=pl.Enum(CLASS_NAMES)),
        lambda elements: pa.array(elements).dictionary_encode(),
    ],
)
def test_missing_values_in_string_labels_are_skipped(make_container):
    metric = sm.Multiclass(CLASS_NAMES, on_invalid="skip")
    metric.update(make_container([None, "eel", "cat", None]), ["cat", "eel", "cat", "eel"])
    assert (metric.compute().tp.tolist(), metric.compute().skipped) == ([1, 0, 1], 2)


def test_narwhals_is_imported_only_for_tables():
    program = """if True:
        import sys, numpy, torch, streammetrics as sm
        sys.modules["narwhals"] = None
        metric = sm.Grouped(sm.Multiclass(["a", "b"]), ["x"])
        for preds in (torch.eye(2), numpy.eye(2), [0, 1], ["a", "b"], range(2)):
            metric.update(preds, ("a", "b"), weight=2, groups="x")
        print(float(metric.compute().overall.n))
    """
    assert run_python("-c", program).strip() == "20.0"


def test_ignored_long_rows_may_contain_nan(backend):
    logits = torch.randn(12, 200, generator=torch.manual_seed(0))
    target, is_unpadded = logits.argmax(1).where(torch.arange(12) % 4 > 0, 7), torch.arange(12) % 3 > 0
    padded_inputs = logits.where(is_unpadded[:, None], math.nan), target.where(is_unpadded, -100)
    for make_metric in (lambda: sm.Multiclass(200, top_k=3), lambda: sm.MulticlassCalibration(200, scores="logits")):
        actual, expected = (
            backend.update_and_compute(make_metric(), *padded_inputs),
            backend.update_and_compute(make_metric(), logits[is_unpadded], target[is_unpadded]),
        )
        assert_close([*actual.to_dict().values()], [*expected.to_dict().values()], 1e-6)


@pytest.mark.parametrize("preds", [[[0.9, 0.1, 0.1], [0.1, 0.9, 0.9]], torch.rand(2, 3)])
def test_ragged_label_lists_raise_with_multilabel_hint(preds):
    with pytest.raises(ValueError, match="one column of 0 or 1 for each label") as exc_info:
        sm.Multilabel(3).update(preds, [[0], [1, 2]])
    assert "ignore_index" not in str(exc_info.value)


@pytest.mark.parametrize("threshold", [0, 1.0, [0.5, 0.0]])
def test_threshold_of_0_or_1_is_rejected_for_logits(threshold):
    with pytest.raises(ValueError, match=r'logit of 0 is threshold=0\.5.*scores="raw"'):
        sm.Multilabel(2, scores="logits", threshold=threshold)
