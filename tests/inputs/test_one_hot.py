"""One-hot and soft targets, two columns for a binary problem, and lists of masks."""

import math
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import one_hot

import streammetrics as sm
from streammetrics import compat
from tests.helpers import (
    FLOAT_DTYPES,
    assert_close,
    choose_random,
    compute_with_random_batching,
    make_random_weights,
    rngs,
    to_tensor,
)

PREDS, TARGET = to_tensor([0, 2, 2, 1, 0, 0]), to_tensor([0, 1, 2, 2, 1, 0])
pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


def get_scores_and_count(result):
    return [*result.to_dict(per_class=True).values(), result.n]


@pytest.mark.parametrize(
    "make_container",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.bool(),
        lambda tensor: tensor.float() * 0.9 + 0.1 / 3,
        lambda tensor: tensor.float().reshape(1, 2, 3, 3).movedim(-1, 1),
        lambda tensor: tensor.tolist(),
    ],
)
def test_one_hot_preds_and_target(backend, make_container):
    result = backend.update_and_compute(
        sm.Multiclass(3), make_container(one_hot(PREDS)), make_container(one_hot(TARGET))
    )
    assert (result.accuracy(), result.n) == (0.5, 6)


@settings(max_examples=20)
@given(rng=rngs)
def test_soft_targets_match_argmax_labels(backend, rng):
    class_count, shape = choose_random(rng, [2, 3, 70]), (rng.integers(2, 30), *choose_random(rng, [(), (), (2, 3)]))
    logits, y_true = (
        to_tensor(rng.normal(size=(*shape, class_count))).float(),
        to_tensor(rng.integers(0, class_count, shape)),
    )
    target = one_hot(y_true, class_count).to(choose_random(rng, [*FLOAT_DTYPES, torch.int64, torch.int8]))
    if target.is_floating_point():
        target = (target * 0.8 + 0.2 * to_tensor(rng.dirichlet([1] * class_count, shape))).to(target.dtype)
    padding_mask, weight = to_tensor(rng.random(shape) < 0.2), make_random_weights(rng, shape[0])
    target[padding_mask], y_true[padding_mask] = -100, -100
    options = {"class_dim": choose_random(rng, [1, -1]), "ignore_index": -100}
    make_metric = choose_random(
        rng,
        [
            lambda **extra_options: sm.Multiclass(class_count, per_sample=True, **options, **extra_options),
            lambda **extra_options: sm.Multiclass(class_count, top_k=2, **options, **extra_options),
            lambda **extra_options: sm.MulticlassCurves(class_count, scores="logits", **options, **extra_options),
        ],
    )
    logits, target, declares_one_hot = (
        *(tensor.movedim(-1, options["class_dim"]) for tensor in (logits, target)),
        backend.device != "cpu",
    )
    result = compute_with_random_batching(
        backend, rng, lambda: make_metric(one_hot=declares_one_hot or None), logits, target, weight=weight
    )
    assert_close(
        get_scores_and_count(result),
        get_scores_and_count(backend.update_and_compute(make_metric(), logits, y_true, weight=weight)),
    )


@settings(max_examples=20)
@given(rng=rngs)
def test_two_column_scores_match_positive_scores(backend, rng):
    shape, score_type = (
        (rng.integers(2, 40), *choose_random(rng, [(), (), (3, 4)])),
        choose_random(rng, ["probabilities", "logits"]),
    )
    logits, y_true = to_tensor(rng.normal(size=(shape[0], 2, *shape[1:]))), to_tensor(rng.integers(0, 2, shape))
    two_column_scores = (logits if score_type == "logits" else logits.softmax(1)).to(choose_random(rng, FLOAT_DTYPES))
    promoted_scores = two_column_scores.to(torch.promote_types(two_column_scores.dtype, torch.float32))
    positive_scores = promoted_scores[:, 1] - promoted_scores[:, 0] if score_type == "logits" else promoted_scores[:, 1]
    metric_class, options = choose_random(
        rng, [(sm.Binary, {"threshold": 0.3}), (sm.BinaryCurves, {}), (sm.BinaryCurves, {"max_bytes": 600})]
    )
    options = options | {"scores": score_type, "one_hot": backend.device != "cpu" or None}
    result = compute_with_random_batching(
        backend,
        rng,
        lambda: metric_class(**options),
        two_column_scores,
        choose_random(rng, [y_true, one_hot(y_true, 2).movedim(-1, 1)]),
    )
    assert_close(
        get_scores_and_count(result),
        get_scores_and_count(
            backend.update_and_compute(metric_class(**options | {"one_hot": False}), positive_scores, y_true)
        ),
    )


def test_two_column_scores_without_positive_predictions():
    positive_scores, y_true = to_tensor([0.1, 0.2, 0.3, 0.4]), to_tensor([0, 0, 0, 1])
    two_column_scores = torch.stack([1 - positive_scores, positive_scores], 1)
    for preds, target in [
        (two_column_scores, one_hot(y_true)),
        (two_column_scores, y_true),
        (positive_scores, one_hot(y_true)),
        (one_hot(0 * y_true, 2), y_true),
    ]:
        metric = sm.Binary()
        metric.update(preds, target)
        assert (metric.compute().recall(), metric.compute().n) == (0, 4)


def test_columns_are_matched_by_name():
    names, column_order = ["no", "yes"], ["yes", "no"]
    for metric in (sm.Binary(classes=names), sm.Multiclass(names)):
        metric.update(
            pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], columns=column_order), pd.get_dummies(pd.Series(column_order))
        )
        assert (metric.compute().accuracy(), metric.compute().n) == (1, 2)


def test_one_hot_batch_after_label_maps_raises(backend):
    ambiguous_labels = one_hot(TARGET)
    for first_batch in (
        to_tensor([[0, 1, 2, 2]]),
        to_tensor([[0, 1, 2]]),
    ):  # Its shape, or else its values, rule out one-hot.
        metric = sm.Multiclass(3)
        metric.update(backend.move_to_device(first_batch), backend.move_to_device(first_batch))
        metric.reset()
        state, metric = pickle.loads(pickle.dumps(metric)).state_dict(), sm.Multiclass(3)
        metric.load_state_dict(state)
        assert backend.update_and_compute(metric, 2 * ambiguous_labels, 2 * ambiguous_labels).n == 18
        with pytest.raises(ValueError, match="one_hot"):
            backend.update_and_compute(metric, ambiguous_labels, ambiguous_labels)
    assert backend.update_and_compute(sm.Multiclass(3, one_hot=False), ambiguous_labels, ambiguous_labels).n == 18
    named_metric = sm.Binary(classes=("a", "b"))
    named_metric.update([["a", "b"]], [["a", "b"]])
    assert named_metric.compute().n == 2


@pytest.mark.parametrize("make_metric", [sm.Binary, sm.BinaryCurves, compat.BinaryStatScores])
def test_different_length_establishes_label_encoding(backend, make_metric):
    metric = make_metric()
    for length in (5, 5, 3, 2, 2, 4):
        labels = to_tensor([[1] * length, [0] * length])
        backend.update(metric, labels.float(), labels)
    assert (metric.compute()[:4].sum() if make_metric is compat.BinaryStatScores else metric.compute().n) == 42
    with pytest.raises(ValueError, match="one_hot"):  # It differs from the fast path's last batch only in length.
        backend.update_and_compute(metric, torch.eye(2), torch.eye(2).long())


def test_ambiguous_sentence_uses_encoding_of_its_batch():
    metric, sentences = sm.Binary(), [[0, 1], [1, 1, 0], [1, 0]]
    for _ in range(2):
        metric.update(sentences, sentences)
    assert metric.compute().n == 14


def make_ambiguous_batch(rng, class_count):
    """Return a random encoding, the (preds, target) tensors in that encoding, and the equivalent labels."""
    encoding, sizes = (
        choose_random(rng, ["labels", "one-hot", "masked"]),
        [class_count, class_count, class_count + 1, 1],
    )
    shape = [choose_random(rng, sizes) for _ in range(rng.integers(2 if encoding == "labels" else 1, 4))]
    preds, target = to_tensor(rng.integers(0, choose_random(rng, [2, class_count]), (2, *shape)))
    if encoding == "labels":
        return encoding, (preds, target), (preds, target)
    mask = to_tensor(rng.random(shape) < 0.7) | (encoding == "one-hot")
    one_hot_tensors = [(one_hot(labels, class_count) * mask[..., None]).movedim(-1, 1) for labels in (preds, target)]
    return encoding, one_hot_tensors, (preds[mask], target[mask])


@settings(max_examples=300)
@given(rng=rngs)
def test_ambiguous_shapes_count_correctly_or_raise(rng):
    class_count = choose_random(rng, [2, 3])
    metric, expected = sm.Multiclass(class_count), sm.Multiclass(class_count, one_hot=False)
    proved_ndims = set()
    for _ in range(5):
        encoding, tensors, labels = make_ambiguous_batch(rng, class_count)
        target = tensors[1]
        is_one_hot = target.shape[1] == class_count and (target.sum(1) == 1).all()
        # Skip batches whose values are identical to a valid batch in another encoding.
        if (encoding == "labels" and is_one_hot) or (
            encoding == "masked" and not is_one_hot and target.ndim in proved_ndims
        ):
            continue
        try:
            metric.update(*tensors)
        except ValueError as error:
            assert "one_hot=" in str(error)
            assert expected.compute().n or target.shape[1] == class_count or target.shape[-1] == class_count
        else:
            expected.update(*(label_tensor.flatten() for label_tensor in labels))
            proved_ndims |= {target.ndim} if target.shape[1] != class_count else set()
    assert_close(metric.compute().confusion_matrix(), expected.compute().confusion_matrix())


def test_all_zero_pixel_does_not_imply_label_encoding():
    target = one_hot(torch.arange(32).view(2, 4, 4) % 2).movedim(-1, 1)
    target[0, :, 0, 0] = 0
    for metric, preds in ((sm.Binary(scores="logits"), target * 6.0 - 3), (sm.Multiclass(2), target)):
        with pytest.raises(ValueError, match=r"one_hot=False.*one_hot=True"):
            metric.update(preds, target)


def test_conflicting_target_encodings_raise(backend):
    one_hot_metric, label_metric = sm.Multiclass(3), sm.Multiclass(3)
    one_hot_metric.update(backend.move_to_device(one_hot(PREDS)), backend.move_to_device(one_hot(TARGET)))
    backend.update(one_hot_metric, one_hot(PREDS), TARGET)  # 1-D labels are unambiguous, so they are accepted.
    with pytest.raises(ValueError, match=r"can only be labels.*one_hot=False"):
        one_hot_metric.update(to_tensor([[0, 1, 2, 2]]), to_tensor([[0, 1, 2, 2]]))
    label_metric.update(to_tensor([[0, 1, 2, 2]]), to_tensor([[0, 1, 2, 2]]))
    with pytest.raises(ValueError, match=r"one read a target.*as one-hot"):
        one_hot_metric + label_metric
    backend.assert_rejects_batch(
        one_hot_metric, to_tensor([[0, 1, 2]]), to_tensor([[0, 1, 2]]), match="sums to 3.*one_hot=False"
    )
    with pytest.raises(ValueError, match=r"earlier batch.*one_hot=True|either one-hot or labels"):
        backend.update_and_compute(label_metric, to_tensor([[0.7, 0.2, 0.1]]), to_tensor([[1, 0, 0]]))


def test_rejected_or_ignored_batch_does_not_set_encoding():
    metric = sm.Multiclass(3)
    with pytest.raises(ValueError, match="preds holds 9"):
        metric.update(to_tensor([[9, 1, 2]]), to_tensor([[0, 1, 2]]))
    metric.update(torch.ones(2, 3), torch.full((2, 3), -100))
    metric.update(one_hot(PREDS), one_hot(TARGET))
    assert metric.compute().n == 6 and metric.compute().interval("accuracy")[0] < 0.5


@pytest.mark.parametrize(
    ("metric", "preds", "target", "error_pattern"),
    [
        (sm.Binary(scores="raw", threshold=0), torch.ones(6, 2), TARGET % 2, 'Two columns of scores="raw"'),
        (sm.Binary(scores="raw", threshold=0), torch.ones(6, 2), one_hot(TARGET % 2), 'Two columns of scores="raw"'),
        (sm.Binary(), to_tensor([[-3, 0.5]]), to_tensor([1]), 'holds -3.*scores="logits"'),
        (sm.Binary(), torch.ones(2, 3, 2), torch.ones(2, 3), r"movedim\(2, 1\)"),
        (sm.Multiclass(3), one_hot(PREDS)[None], one_hot(TARGET)[None], "class_dim=-1.*one_hot=False"),
        (
            sm.Multiclass(3),
            one_hot(PREDS),
            one_hot(TARGET) * (TARGET > 0)[:, None],
            "one_hot=False.*all 0 with ignore_index",
        ),
        (
            sm.Binary(),
            to_tensor([[0.9, 0.1], [0.2, 0.8]]),
            to_tensor([[1, 0], [0, 0]]),
            "one_hot=False.*all 0 with ignore_index",
        ),
        (sm.Multiclass(3), TARGET, torch.ones(6, 3) / 3, r"order is update\(preds, target\).*one_hot=True"),
        (sm.MulticlassCurves(3), torch.ones(6, 3) / 3, torch.ones(6, 3), "sums to 3.*Multilabel"),
    ],
)
def test_ambiguous_input_error_names_both_interpretations(metric, preds, target, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        metric.update(preds, target)
    assert metric.compute().n == 0


def test_ignore_index_applies_to_one_hot_targets(backend):
    result = backend.update_and_compute(
        sm.Multiclass([5, 6, 7], ignore_index=5, one_hot=True), one_hot(PREDS), one_hot(TARGET)
    )
    assert (result.n, result.accuracy()) == (4, 0.25)


@pytest.mark.parametrize("make_container", [list, np.array, to_tensor])
def test_ragged_mask_lists(backend, make_container):
    preds, target = (
        [make_container([[1, 1], [0, 0]]), make_container([[1, 1, 1]])],
        [make_container([[1, 0], [0, 1]]), make_container([[1, 1, 1]])],
    )
    result = backend.update_and_compute(sm.Binary(per_sample=True), preds, target)
    assert (result.n, result.tp, result.f1("samples")) == (7, 4, 0.75)
    assert backend.update_and_compute(sm.BinaryCurves(), preds, target, weight=[1, 2]).n == 10
    assert backend.update_and_compute(sm.Grouped(sm.BinaryCurves(), 2), preds, target, groups=[1, 0])[1].n == 4
    assert backend.update_and_compute(sm.Paired(sm.Binary()), preds, target, target).b.accuracy() == 1
    assert backend.update_and_compute(sm.Window(sm.Multiclass(2), 1), preds, target).n == 7


def test_invalid_mask_rejects_entire_list():
    metric = sm.Multiclass(3)
    with pytest.raises(ValueError, match="target holds 7 in row 1"):
        metric.update([[0, 1], [2]], [[0, 1], [7]])
    assert metric.compute().n == 0


@pytest.mark.parametrize("missing_value", [math.nan, None, pd.NA])
def test_missing_prediction_error_suggests_on_invalid(missing_value):
    with pytest.raises(ValueError, match=r'is missing.*on_invalid="wrong".*"skip"') as exc_info:
        sm.Multiclass(["yes", "no"]).update(["yes", missing_value], ["yes", "no"])
    assert "spelling" not in str(exc_info.value)


def test_ragged_arrow_column():
    metric = sm.Multiclass(3)
    metric.update(pa.array([[0, 1, 2], [1]]), pa.array([[0, 1, 1], [1]]))
    assert metric.compute().accuracy() == 0.75
