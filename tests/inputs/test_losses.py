"""How a `Collection` matches a loss to the batch's targets."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn.functional import cross_entropy, one_hot

import streammetrics as sm
from tests.helpers import assert_close, choose_random, rngs, to_tensor

LOSS_FORMATS = ["mean", "float", "tokens", "flattened", "masked", "rows", "own weight"]


def make_collection(class_count=2, **options):
    return sm.Collection({"class": sm.Multiclass(class_count, **options), "loss": sm.Mean()})


def make_loss_keywords(loss_format, losses, valid_mask):
    """Return the keyword arguments of `update` that pass the token `losses` in `loss_format`."""
    mean_loss = losses.sum() / valid_mask.sum()
    if loss_format == "own weight":
        return {"loss": mean_loss, "weight": {"loss": int(valid_mask.sum())}}
    row_means = losses.sum(1) / valid_mask.sum(1)
    losses_by_format = {"mean": mean_loss, "float": mean_loss.item(), "tokens": losses, "flattened": losses.flatten()}
    return {"loss": (losses_by_format | {"masked": losses[valid_mask], "rows": row_means})[loss_format]}


@given(rng=rngs)
def test_every_loss_format_matches_dataset_loss(backend, rng):
    loss_format, ignore_index, is_one_hot = (
        choose_random(rng, LOSS_FORMATS),
        choose_random(rng, [-100, 0]),
        rng.random() < 0.3,
    )
    logits, target = to_tensor(rng.normal(size=(12, 4, 5))), to_tensor(rng.integers(1, 4, (12, 5)))
    valid_mask = torch.arange(5) < to_tensor(rng.integers(0, 6, (12, 1)))
    valid_mask[0, 0] = True
    target = target.where(valid_mask, ignore_index)
    losses = cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")
    encoded_target = one_hot(target.clamp(min=0), 4).where(target[..., None] >= 0, -100).mT if is_one_hot else target
    collection, accepted_row_indices = make_collection(4, ignore_index=ignore_index, one_hot=is_one_hot), []
    for row_indices in np.split(np.arange(12), np.unique(rng.integers(1, 12, 4))):
        valid_counts = valid_mask[row_indices].sum(1)
        arguments, keywords = (
            (logits[row_indices], encoded_target[row_indices]),
            make_loss_keywords(loss_format, losses[row_indices], valid_mask[row_indices]),
        )
        is_ambiguous = (
            loss_format in {"masked", "rows"} and valid_counts.sum() == len(row_indices) and not valid_counts.all()
        )
        if is_ambiguous and backend.device == "cpu":
            with pytest.raises(ValueError, match="one for each row or one for each counted target"):
                backend.update(collection, *arguments, **keywords)
        elif not is_ambiguous:
            backend.update(collection, *arguments, **keywords)
            accepted_row_indices += row_indices.tolist()
    expected = cross_entropy(logits[accepted_row_indices], target[accepted_row_indices], ignore_index=ignore_index)
    if loss_format == "rows":
        expected = (losses.sum(1) / valid_mask.sum(1))[accepted_row_indices].nanmean()
    assert_close(collection.compute()["loss"].mean(), expected.item())


def test_fully_masked_batch_does_not_change_mean_loss(backend):
    collection, logits = make_collection(), torch.zeros(2, 2)
    for target in [to_tensor([0, 1]), to_tensor([-100, -100])] * 4:
        backend.update(collection, logits, target, loss=cross_entropy(logits, target))
    assert_close(collection.compute()["loss"].mean(), math.log(2), 1e-7)


def test_scalar_loss_is_weighted_by_valid_target_count(backend):
    collection, logits = make_collection(), torch.zeros(4, 2)
    for _ in range(3):
        backend.update(collection, logits, to_tensor([0, -100, -100, -100]), loss=1.0)
        backend.update(collection, logits, to_tensor([0, 0, 0, 0]), loss=6.0)
    assert (collection.compute()["loss"].mean(), collection.compute()["loss"].n) == (5, 15)


@pytest.mark.parametrize(
    "wrap_metric", [lambda inner_metric: inner_metric, lambda inner_metric: sm.Window(inner_metric, 9)]
)
def test_weight_mapping_applies_per_member(backend, wrap_metric):
    collection = wrap_metric(make_collection())
    for _ in range(3):
        backend.update(collection, to_tensor([0, 0]), to_tensor([0, -100]), loss=to_tensor(1.0), weight={"loss": 3})
        backend.update(collection, to_tensor([1, 1]), to_tensor([0, 0]), loss=to_tensor(5.0), weight={"loss": 1})
    result = collection.compute()
    assert (result["loss"].mean(), result["loss"].n, result["class"].accuracy(), result["class"].n) == (2, 12, 1 / 3, 9)


def test_groups_mapping_applies_per_member():
    collection = sm.Collection({"site": sm.Grouped(sm.Binary(), ["x", "y"]), "sex": sm.Grouped(sm.Binary(), 2)})
    collection.update(
        [1, 0, 0], [1, 1, 1], groups={"site": ["x", "x", "y"], "sex": [1, 0, 0]}, weight={"sex": [2, 1, 1]}
    )
    result = collection.compute()
    assert (result["site"]["x"].recall(), result["sex"][1].n, result["site"].overall.n) == (0.5, 2, 3)
    with pytest.raises(ValueError, match="'sex' needs each row's group"):
        collection.update([1], [1], groups={"site": ["x"]})


def test_weight_mapping_supports_torch_compile():
    collection = make_collection()
    compiled_step = torch.compile(
        lambda y_true, loss_weight: collection.update(y_true, y_true, loss=y_true.sum(), weight={"loss": loss_weight}),
        fullgraph=True,
        backend="eager",
    )
    compiled_step(to_tensor([0, 1, 1]), to_tensor(4))
    assert (collection.compute()["loss"].n, collection.compute()["class"].n) == (4, 3)


@pytest.mark.parametrize(
    ("target", "keywords", "error_pattern"),
    [
        (to_tensor([[0, 1, -100, -100]]), {"loss": to_tensor([[3.0, 0, 0]])}, r"shape \(1, 3\).*shifted"),
        (to_tensor([[0, 1, -100], [0, 0, 0]]), {"loss": torch.ones(3, 2)}, "transposed"),
        (
            to_tensor([[0, 1, -100], [-100] * 3]),
            {"loss": to_tensor([1.0, 9])},
            "one for each row or one for each counted",
        ),
        (
            to_tensor([[0, 1, -100], [1] * 3]),
            {"loss": torch.ones(3), "weight": to_tensor([1, 2])},
            "cannot be matched to weight",
        ),
        (to_tensor([0, 1]), {"loss": 1.0, "weight": {"los": 2}}, r"'los'.*\['class', 'loss'\]"),
    ],
)
def test_ambiguous_or_mismatched_loss_is_rejected(target, keywords, error_pattern):
    collection = make_collection(one_hot=False)
    with pytest.raises(ValueError, match=error_pattern):
        collection.update(target.clamp(min=0), target, **keywords)
    assert collection.compute()["class"].n == collection.compute()["loss"].n == 0


def test_conflicting_ignore_index_raises_only_when_masking_loss():
    collection = sm.Collection({"a": sm.Multiclass(2, ignore_index=0), "b": sm.Multiclass(2), "loss": sm.Mean()})
    with pytest.raises(ValueError, match=r"ignore_index values \[-100, 0\]"):
        collection.update([0, 1], [0, 1], loss=[0.0, 2])
    collection.update([0, 1], [0, 1], loss=[0.0, 2], weight={"loss": [0, 1]})
    assert collection.compute()["loss"].mean() == 2


def test_loss_is_masked_for_string_targets():
    collection = make_collection(["a", "b"], ignore_index="PAD")
    collection.update(["a", "b", "a"], ["a", "PAD", "b"], loss=[1.0, 0, 3])
    assert collection.compute()["loss"].mean() == 2


def test_masked_loss_uses_row_weights_and_groups(backend):
    collection, target = sm.Grouped(make_collection(one_hot=False), 2), to_tensor([[0, 1, -100], [1, -100, -100]])
    backend.update(
        collection, target.clamp(min=0), target, loss=to_tensor([1.0, 3, 8]), weight=to_tensor([1.0, 2]), groups=[0, 1]
    )
    result = collection.compute()
    assert (result[0]["loss"].mean(), result[1]["loss"].mean(), result.overall["loss"].mean()) == (2, 8, 5)
