"""Batches with a cached layout skip planning, and must give the same counts as the slow path."""

import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from torch.utils.data import DistributedSampler

import streammetrics as sm
from streammetrics.kernels import cpu
from streammetrics.kernels.native import dlpack
from tests.helpers import assert_close, choose_random, randomize_strides, rngs, to_tensor
from tests.kinds import compute_score_list

needs_fast_paths = pytest.mark.skipif(not dlpack.find_describe_function(), reason="needs DLPack's exchange table")
METRIC_FACTORIES = [
    lambda **extra_options: sm.Multiclass(4, top_k=2, **extra_options),
    lambda **extra_options: sm.Grouped(sm.Multiclass(4, **extra_options), 3),
    lambda **extra_options: sm.Window(sm.Multiclass(4, **extra_options), 5),
    lambda **extra_options: sm.MulticlassCurves(4, scores="raw", **extra_options),
    lambda **extra_options: sm.Multilabel(4, scores="logits", **extra_options),
    lambda **extra_options: sm.MultilabelCurves(4, scores="raw", **extra_options),
]


@given(rng=rngs)
def test_varying_sizes_and_strides_match_portable_backend(rng, monkeypatch):
    make_metric, class_dim, extra_axis_count = (
        choose_random(rng, METRIC_FACTORIES),
        choose_random(rng, [1, -1]),
        rng.integers(3),
    )
    monkeypatch.setenv("STREAMMETRICS_BACKEND", "cpu")
    cpu_metric, weighted, uses_random_strides, batches = (
        make_metric(class_dim=class_dim),
        rng.random() < 0.3,
        rng.random() < 0.3,
        [],
    )
    for _ in range(8):
        shape = rng.integers(1, choose_random(rng, [2, 20, 20]), 1 + extra_axis_count).tolist()
        scores = to_tensor(rng.normal(size=(*shape, 4))).float().movedim(-1, class_dim).contiguous()
        target = (scores + to_tensor(rng.normal(size=scores.shape)) > 0).long()
        target = target if "Multilabel" in repr(cpu_metric) else to_tensor(rng.integers(0, 4, shape))
        keywords = {"weight": to_tensor(rng.integers(1, 4, shape[0]))} if weighted else {}
        keywords |= {"groups": to_tensor(rng.integers(0, 3, shape[0]))} if "Grouped" in repr(cpu_metric) else {}
        batches.append(
            (
                [randomize_strides(rng, tensor) if uses_random_strides else tensor for tensor in (scores, target)],
                keywords,
            )
        )
        cpu_metric.update(*batches[-1][0], **keywords)
    actual = compute_score_list(cpu_metric)
    monkeypatch.setenv("STREAMMETRICS_BACKEND", "portable")
    portable_metric = make_metric(class_dim=class_dim)
    for arguments, keywords in batches:
        portable_metric.update(*arguments, **keywords)
    assert_close(actual, compute_score_list(portable_metric))


@needs_fast_paths
def test_new_sizes_and_accumulators_reuse_cached_plan(monkeypatch):
    for row_count in (5, 6):
        sm.Multiclass(7).update(torch.rand(row_count, 7), torch.zeros(row_count))
    monkeypatch.delattr(cpu, "Pipeline")
    metric = sm.Multiclass(7)
    for row_count in range(1, 30):
        metric.update(torch.rand(row_count, 7), torch.zeros(row_count))
    assert metric.compute().n == sum(range(1, 30))


def test_fast_path_distinguishes_single_and_multi_token_rows():
    metric, single_token_metric = sm.Binary(one_hot=False), sm.Binary(one_hot=False)
    for _ in range(3):
        metric.update(torch.ones(4, 3), torch.ones(4, 3))
    single_token_metric.update(torch.ones(4, 1), torch.ones(4, 1))
    assert single_token_metric.compute().interval("recall")[1] == 1
    with pytest.raises(ValueError, match="not independent"):
        metric.compute().interval("recall")


@pytest.mark.parametrize("make_metric", [sm.Binary, sm.BinaryCurves, sm.Mean])
def test_fast_path_respects_drop_padding(make_metric):
    metric, ones = make_metric(), torch.ones(4)
    metric.drop_padding(DistributedSampler(range(39), num_replicas=2, rank=1))
    for _ in range(5):
        metric.update(*[ones] * (1 if make_metric is sm.Mean else 2))
    assert metric.compute().n == 19


def make_collection():
    members = {"class": sm.Multiclass(4), "curves": sm.MulticlassCurves(4, scores="raw"), "loss": sm.Mean()}
    return sm.Collection(members | {"by site": sm.Grouped(sm.Multiclass(4), 3), "extra": sm.Mean()})


@given(rng=rngs)
def test_collection_matches_portable_backend(rng, monkeypatch):
    token_shape, is_one_hot, batches = rng.integers(1, 4, rng.integers(2)).tolist(), rng.random() < 0.3, []
    for _ in range(10):
        shape = [int(rng.integers(1, 9)), *token_shape]
        target = to_tensor(rng.integers(0, 4, shape))
        padding_mask = to_tensor(rng.random(shape) < choose_random(rng, [0, 0.3]))
        if is_one_hot:
            target, padding_mask = torch.eye(4)[target].movedim(-1, 1).contiguous(), padding_mask[:, None]
        loss = to_tensor(rng.random(choose_random(rng, [(), (1,), shape[:1], shape, (math.prod(shape),)])))
        keywords = {
            "loss": loss.to(choose_random(rng, [torch.float32, torch.float64])),
            "groups": to_tensor(rng.integers(0, 3, shape[0])),
        }
        keywords |= {"extra": to_tensor(rng.random(5))} if rng.random() < 0.5 else {}
        batches.append(
            (to_tensor(rng.normal(size=(shape[0], 4, *token_shape))), target.masked_fill(padding_mask, -100), keywords)
        )
    score_lists = []
    for backend_name in ("cpu", "portable"):
        monkeypatch.setenv("STREAMMETRICS_BACKEND", backend_name)
        collection = make_collection()
        for preds, target, keywords in batches:
            with suppress(ValueError):  # An ambiguous loss vector is rejected, and changes no state.
                collection.update(preds, target, **keywords)
        score_lists.append(
            [
                *compute_score_list(collection),
                collection.compute()["loss"].n,
                *(local_state.progress.row_count for local_state in collection._local_states),
            ]
        )
    assert_close(*score_lists)


@needs_fast_paths
def test_collection_fast_path_is_atomic(monkeypatch):
    collection = sm.Collection({"a": sm.Multiclass(3), "b": sm.MulticlassCurves(3), "loss": sm.Mean()})
    preds, target, loss = torch.eye(3), torch.arange(3), torch.ones((), requires_grad=True)
    for _ in range(3):
        collection.update(preds, target, loss=loss)
    with pytest.raises(ValueError, match="between 0 and 1"):
        collection.update(preds * 2, target, loss=loss)  # Only member "b" validates the score range.
    with pytest.raises(ValueError, match="No member takes groups="):
        collection.update(preds, target, groups=target)
    collection.update(preds, target, loss=to_tensor(-1j).conj().imag)  # a lazily negated view
    monkeypatch.delattr(sm.Collection, "_update_local_states")
    collection.update(preds, target, loss=loss)
    result = collection.compute()
    assert (result["a"].n, result["b"].n, result["loss"].n, result["loss"].mean()) == (15, 15, 15, 1)


def test_single_sample_fast_path_resolves_negated_views():
    metric, target = sm.Binary(scores="logits"), torch.ones(1)
    for preds in (
        [to_tensor([1.0])] * 3 + [to_tensor([-1j]).conj().imag] * 3 + [to_tensor([1.0, 2])[::2], to_tensor([1.0, 1, 1])]
    ):
        metric.update(preds, target.expand(len(preds)))
    for preds in [to_tensor(1.0)] * 3 + [to_tensor(-1j).conj().imag] * 3:
        metric.update(preds, target[0])
    assert (metric.compute().n, metric.compute().recall()) == (16, 1)


@given(rng=rngs)
def test_mean_matches_portable_backend(rng, monkeypatch):
    def make_random_values(shape, *choices):
        numbers = to_tensor(rng.choice(choices, shape))
        tensor = numbers.to(
            choose_random(rng, [torch.float32, torch.float64, torch.int64 if numbers.isfinite().all() else float])
        )
        return tensor.item() if not shape and rng.random() < 0.6 else tensor.mT if len(shape) == 2 else tensor

    batches, outcomes = [], []
    for _ in range(20):
        shape = choose_random(rng, [(), (), (1,), (3,), (3, 3), (2, 3, 1)])
        weight = make_random_values(
            choose_random(rng, [(), shape, shape[:1], (3,)]), 0, 0.5, 2, 2, 2, 2, 3, 3, 3, -1, math.inf
        )
        batches.append((make_random_values(shape, *range(1, 300), math.nan), weight if rng.random() < 0.7 else None))
    for backend_name in ("cpu", "portable"):
        monkeypatch.setenv("STREAMMETRICS_BACKEND", backend_name)
        mean = sm.Mean()
        for numbers, weight in batches:
            try:
                mean.update(numbers, weight=weight)
            except ValueError:
                outcomes.append([-1] * 4)
            else:
                row_count, result = mean._local_states[0].progress.row_count, mean.compute(reset=True)
                outcomes.append([result.mean(), result.n, row_count, result._header.any()])
    assert_close(outcomes[:20], outcomes[20:])


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_mean_fast_path_resolves_dense_negated_views(shape):
    mean, collection = sm.Mean(), sm.Collection({"class": sm.Binary(), "loss": sm.Mean()})
    for loss in [-torch.ones(shape)] * 4 + [torch._neg_view(torch.ones(shape))]:
        mean.update(loss)
        collection.update(torch.ones(4), torch.ones(4), loss=loss)
    assert mean.compute().mean() == collection.compute()["loss"].mean() == -1


def test_sparse_targets_and_groups_with_loss():
    collection, target = (
        sm.Collection({"class": sm.Grouped(sm.Multiclass(3), 2), "loss": sm.Mean()}),
        to_tensor([0, 2, -100]),
    )
    for convert_tensor in [torch.clone] * 3 + [torch.Tensor.to_sparse]:
        collection.update(
            torch.eye(3),
            convert_tensor(target),
            groups=convert_tensor(to_tensor([0, 1, 1])),
            loss=to_tensor([1.0, 3, 0]),
        )
    assert (collection.compute()["loss"].mean(), collection.compute()["class"][1].n) == (2, 4)
