import math
import pickle

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DistributedSampler

import streammetrics as sm
from tests.helpers import assert_close, to_tensor
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    LABELS,
    SCORES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
)


def make_collection(**options):
    return sm.Collection({"loss": sm.Mean(), "class": sm.Multiclass(5, **options), "curves": sm.MulticlassCurves(5)})


def test_members_match_standalone_accumulators(backend):
    collection, reference_collection, (arguments, keywords) = (
        make_collection(),
        make_collection(),
        make_update_arguments("multiclass", range(50), weighted=True),
    )
    losses = cross_entropy(arguments[0].log(), arguments[1], reduction="none")
    result = backend.update_and_compute(collection, *arguments, loss=losses, **keywords)
    for name in reference_collection:
        reference_collection[name].update(*([losses] if name == "loss" else arguments), **keywords)
        assert_close([*result[name].to_dict().values()], [*reference_collection[name].compute().to_dict().values()])
    assert_close([*result.to_dict().values()], [*reference_collection.compute().to_dict().values()])
    assert list(result.to_dict("val/"))[:2] == ["val/loss", "val/class/precision"] and "curves/auroc" in str(result)


def test_scalar_loss_is_weighted_by_unpadded_row_count():
    collection = make_collection()
    collection.drop_padding(DistributedSampler(range(9), num_replicas=2, rank=1))  # This rank's fifth row is padding.
    collection.update(SCORES[:3, 0], LABELS[:3, 0], loss=1.0)
    collection.update(SCORES[3:5, 0], LABELS[3:5, 0], loss=to_tensor([5.0]))
    result = collection.compute()
    assert (result["loss"].mean(), result["loss"].n, result["class"].n, result["curves"].n) == (2, 4, 4, 4)


@pytest.mark.parametrize("weight", [None, to_tensor([1.0, 1, 1, 1])])
def test_loss_at_ignored_targets_is_excluded(backend, weight):
    scores, target = SCORES[:4].transpose(1, 2), LABELS[:4].where(LABELS[:4] > 1, -100)
    losses = cross_entropy(scores.log(), target, reduction="none")
    result = backend.update_and_compute(make_collection(), scores, target, loss=losses, weight=weight)
    assert_close(result["loss"].mean(), cross_entropy(scores.log(), target).item(), 1e-6)


@pytest.mark.parametrize(
    "corrupt_batch",
    [lambda preds: (preds * 9, 1.0, None), lambda preds: (preds, [1.0, 2], [1] * 8), lambda preds: (preds, "x", None)],
)
def test_batch_rejected_by_one_member_updates_no_member(corrupt_batch):
    collection, (preds, target) = make_collection(), make_update_arguments("multiclass", range(8))[0]
    for _ in range(3):
        collection.update(preds, target, loss=1.0)
    scores_before, (preds, loss, weight) = compute_score_list(collection), corrupt_batch(preds)
    with pytest.raises(ValueError):
        collection.update(preds, target, loss=loss, weight=weight)
    assert_close(compute_score_list(collection), scores_before)
    assert collection.compute()["class"].n == 24


def test_members_are_copied_and_order_independent():
    member = sm.Binary()
    collection, restored = (
        sm.Collection({"a": member, "b": member}),
        sm.Collection({"b": sm.Binary(), "a": sm.Binary()}),
    )
    collection.update([1], [1])
    collection["b"].update([0], [1])
    restored.load_state_dict(collection.state_dict())
    restored = pickle.loads(pickle.dumps(restored))
    assert (
        member.compute().n,
        restored.compute()["a"].n,
        restored["b"].compute().n,
        (collection + restored).compute()["b"].n,
    ) == (
        0,
        1,
        2,
        4,
    )
    restored["b"].reset()
    assert math.isnan(restored.compute().to_dict()["b/f1"]) and restored.compute()["a"].n == 1


def test_groups_are_forwarded_to_grouped_members():
    inner_metric = sm.Collection({"loss": sm.Grouped(sm.Mean(), ["x", "y"])})
    collection = sm.Collection({"all": sm.Binary(), "site": sm.Grouped(sm.Binary(), ["x", "y"]), "inner": inner_metric})
    collection.update([1, 0, 1], [1, 1, 1], groups=["x", "y", "y"], loss=[1.0, 2, 4])
    result = collection.compute()
    assert (result["all"].n, result["site"].worst("recall"), result["inner"]["loss"].worst()) == (
        3,
        ("y", 0.5),
        ("y", 3),
    )


@pytest.mark.parametrize(
    ("invalid_call", "error_pattern"),
    [
        (lambda: make_collection().update([0], [0], los=1), r"No member takes los=.*'loss'\]"),
        (lambda: make_collection().update([0]), "both preds and target"),
        (lambda: sm.Collection([sm.Binary()]), "dict of accumulators"),
        (lambda: sm.Collection({"a": sm.Binary}), "takes an accumulator"),
        (lambda: sm.Collection({"weight": sm.Mean()}), "'weight' is taken"),
        (lambda: sm.Collection({"a": ACCUMULATOR_FACTORIES["grouped"]()}).update([0], [0]), "groups="),
        (lambda: make_collection().load_state_dict(make_collection(top_k=2).state_dict()), "members.class.top_k"),
        (
            lambda: make_collection().load_state_dict(make_updated_accumulator("mean", range(3)).state_dict()),
            "kind is 'Mean'",
        ),
    ],
)
def test_invalid_arguments_raise(invalid_call, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        invalid_call()


def test_on_invalid_applies_per_member():
    collection = sm.Collection({"skips": sm.Binary(on_invalid="skip"), "raises": sm.Binary()})
    torch.compile(collection.update, fullgraph=True, backend="aot_eager")(to_tensor([0.9, 0.1]), to_tensor([1, 7]))
    with pytest.raises(sm.InvalidSamplesError, match="1 samples") as exc_info:
        collection.compute()
    assert exc_info.value.result.skipped == 1


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        (to_tensor([[1, -100], [1, -100]]), [2.0, 0, 2, 0]),
        ([1, -100], [2.0, 0]),
        (to_tensor([1.0, -100]).numpy(), [2.0, 0]),
        (to_tensor([[0, 1, 0], [-100] * 3]), [2.0, 0]),
    ],
)
def test_loss_is_masked_for_every_target_container(target, loss):
    members = {"class": sm.Multiclass(3), "other": sm.Multiclass(3, on_invalid="skip")}
    collection = sm.Collection(members | {"inner": sm.Collection({"loss": sm.Mean()})})
    collection.update(torch.as_tensor(target).clamp(min=0), target, loss=loss)
    collection.update(to_tensor([1]), to_tensor([-100]), loss=0.0)
    assert collection.compute()["inner"]["loss"].mean() == 2


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("weight", [None, to_tensor([1.0, 2, 3, 4]), torch.arange(24.0).view(4, 6)])
@pytest.mark.parametrize(
    "make_metric",
    [
        lambda members: sm.Collection(members | {"by site": sm.Grouped(sm.MulticlassCurves(5), 2)}),
        lambda members: sm.Collection(members | {"loss": sm.Grouped(sm.Mean(), 2)}),
        lambda members: sm.Grouped(sm.Collection(members), 2),
    ],
)
def test_flattened_loss_matches_target_shaped_loss(make_metric, weight, is_padded):
    scores, target = SCORES[:4].transpose(1, 2), LABELS[:4].where(LABELS[:4] > (1 if is_padded else -1), -100)
    losses, score_lists = cross_entropy(scores.log(), target, reduction="none"), []
    for loss in (losses, losses.flatten(), losses.mean(), losses.mean()[None]):
        collection = make_metric({"class": sm.Multiclass(5), "loss": sm.Mean()})
        drops_weight = loss.numel() == 1 and weight is not None and weight.ndim > 1
        collection.update(
            scores, target, loss=loss, weight=None if drops_weight else weight, groups=to_tensor([0, 1, 1, 0])
        )
        score_lists.append(compute_score_list(collection))
    assert_close(score_lists[1], score_lists[0])
    assert_close(score_lists[3], score_lists[2])


@pytest.mark.parametrize("class_dim", [1, -1])
def test_loss_is_masked_when_token_count_equals_class_count(class_dim):
    target, loss = torch.eye(3)[None].clone(), to_tensor([[2.0, 2, 0]])
    target[0, 2] = -100
    collection = sm.Collection({"class": sm.Multiclass(3, class_dim=class_dim), "loss": sm.Mean()})
    for shaped_loss in (loss, loss.flatten()):
        collection.update(torch.eye(3)[None], target.movedim(-1, class_dim), loss=shaped_loss)
    assert (collection.compute()["loss"].mean(), collection.compute()["loss"].n) == (2, 4)


@pytest.mark.parametrize("make_container", [list, to_tensor])
def test_loss_is_masked_for_ragged_targets(make_container):
    collection = sm.Collection({"class": sm.Multiclass(3), "loss": sm.Mean()})
    preds, target = [make_container([1, 0]), make_container([2])], [make_container([1, -100]), make_container([2])]
    collection.update(preds, target, loss=[2.0, 0, 4])
    assert (collection.compute()["loss"].mean(), collection.compute(reset=True)["loss"].n) == (3, 2)
    collection.update(preds, target, loss=[2.0, 6])  # one for each sentence
    assert (collection.compute()["loss"].mean(), collection.compute()["loss"].n) == (4, 2)


def test_duplicate_score_keys_raise():
    collection = sm.Collection({"a": sm.Binary(), "a/f1": sm.Mean()})
    with pytest.raises(ValueError, match="Two scores have the key 'a/f1'"):
        collection.compute().to_dict()
