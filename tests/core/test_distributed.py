"""Synchronization among real gloo processes on loopback."""

import logging
import os
import pickle
import socket
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, TensorDataset

import streammetrics as sm
from streammetrics import compat
from streammetrics.core import distributed
from tests.helpers import ROOT, ForwardingSampler, assert_close, run_python, to_tensor
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
    update_with_rows,
)
from tests.processes import RankPool

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")
ON_EACH_WORLD_SIZE = pytest.mark.ranks(2, 3, 4)
# A state of more int64 values than this limit is all-reduced instead of all-gathered.
WITH_EACH_COLLECTIVE = pytest.mark.parametrize(
    "gather_limit", [distributed.MAX_GATHERED_INT64_COUNT, 0], ids=["all_gather", "all_reduce"]
)


def assert_same_scores(metric, reference, **arguments):
    assert_close(compute_score_list(metric, **arguments), compute_score_list(reference, sync=False))


@ON_EACH_WORLD_SIZE
def test_padding_is_dropped_for_each_kind(world_size):
    for kind, make_accumulator in ACCUMULATOR_FACTORIES.items():
        for dataset_size, shuffle in ((1, False), (world_size + 1, False), (47, True)):
            metric, sampler = make_accumulator(), DistributedSampler(range(dataset_size), shuffle=shuffle)
            loaders = (
                DataLoader(range(dataset_size), 4, sampler=sampler),
                DataLoader(range(dataset_size), batch_sampler=BatchSampler(sampler, 4, False)),
            )
            metric.drop_padding(loaders[shuffle])
            for epoch in range(2):
                sampler.set_epoch(epoch)
                for rows in loaders[shuffle]:
                    update_with_rows(metric, kind, rows.tolist())
                assert_same_scores(metric, make_updated_accumulator(kind, range(dataset_size)), reset=True)


@ON_EACH_WORLD_SIZE
def test_rows_beyond_the_sampler_raise_on_every_rank(rank):
    metric, sampler = sm.Binary(), DistributedSampler(range(5), shuffle=False)
    metric.drop_padding(sampler)
    metric.update([i > 0 for i in sampler], [1] * len(sampler))
    assert (metric.compute().accuracy(), metric.compute().n) == (0.8, 5)
    if rank == 1:
        metric.update([1], [1])
    with pytest.raises(ValueError, match="more rows than its sampler yields"):
        metric.compute()


@ON_EACH_WORLD_SIZE
def test_drop_last_sampler_allows_a_second_epoch(world_size):
    metric, sampler = sm.Binary(), DistributedSampler(range(2 * world_size + 1), drop_last=True)
    for _ in range(2):  # A second loader may follow a complete epoch.
        metric.drop_padding(sampler)
        metric.update([1] * len(sampler), [1] * len(sampler))
    assert metric.compute().n == 4 * world_size


class RotatingSampler(DistributedSampler):
    """Rotates its indices by `epoch`, so the padding is not always last."""

    def __iter__(self):
        indices = list(super().__iter__())
        return iter(indices[self.epoch :] + indices[: self.epoch])


@ON_EACH_WORLD_SIZE
def test_unknown_samplers_are_rejected_unless_unpadded(rank, world_size):
    rows = list(range(4 * world_size + 1))
    plain_loader, shard_indices = DataLoader(rows, 2), list(DistributedSampler(rows))
    for source, reason in (
        (TensorDataset(torch.ones(3)), "a TensorDataset, which is no loader"),
        (rows, "a list, which is no loader"),
        ([plain_loader, plain_loader], "several loaders"),
        ({"a": plain_loader}, "several loaders"),
        (DataLoader(rows, sampler=ForwardingSampler(shard_indices)), "cannot be checked"),
        (RotatingSampler(rows), "before the end of its pass"),
    ):
        with pytest.raises(ValueError, match=f"cannot tell which rows are repeats: .*{reason}"):
            sm.Binary().drop_padding(source)
    metric = sm.Binary()
    for sampler in (None, ForwardingSampler(rows), RandomSampler(rows, num_samples=7), rows[rank::world_size]):
        metric.drop_padding(DataLoader(rows, sampler=sampler))
        metric.update([1] * 50, [1] * 50)
    assert metric.compute().n == 200 * world_size


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_uneven_ranks_match_single_process(gather_limit, rank, world_size, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)
    for kind, make_accumulator in ACCUMULATOR_FACTORIES.items():
        metric = make_accumulator()
        assert_same_scores(metric, make_accumulator())
        if rank == 0:
            update_with_rows(metric, kind, range(9))
        assert_same_scores(metric, make_updated_accumulator(kind, range(9)))
        if rank == world_size - 1:
            update_with_rows(metric, kind, range(9, 60), weighted=True)
        with torch.inference_mode():
            assert_same_scores(
                metric, update_with_rows(make_updated_accumulator(kind, range(9)), kind, range(9, 60), weighted=True)
            )
        if rank == 0:
            assert_same_scores(metric, make_updated_accumulator(kind, range(9)), sync=False)


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_mixed_score_dtypes_are_promoted(gather_limit, rank, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)
    curves = sm.BinaryCurves()
    curves.update(to_tensor([0.5 + rank * 1e-12], dtype=torch.float64 if rank else torch.float32), [rank > 0])
    assert curves.compute().auroc() == 1


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_compute_on_subgroup(gather_limit, rank, world_size, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)
    subgroup = dist.new_group([0, world_size - 1])
    metric = make_updated_accumulator("binary", [rank])
    if rank in {0, world_size - 1}:
        assert_same_scores(metric, make_updated_accumulator("binary", [0, world_size - 1]), group=subgroup)
    else:
        with pytest.raises(ValueError, match="not in `group`"):
            metric.compute(group=subgroup)


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_compute_uses_at_most_two_collectives(gather_limit, rank, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)
    for kind in ("binary", "grouped", "binary curves", "binary bins"):
        metric, start_sequence_number = (
            make_updated_accumulator(kind, range(rank, 2 * rank + 60)),
            dist.group.WORLD._get_sequence_number_for_group(),
        )
        metric.compute().to_dict()
        assert 1 <= dist.group.WORLD._get_sequence_number_for_group() - start_sequence_number <= 2


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_large_collection_uses_three_collectives(gather_limit, rank, world_size, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)

    def make_collection(rows):
        members = {"class": sm.Multiclass(5), "curves": sm.MulticlassCurves(5), "loss": sm.Mean()}
        members |= {f"recent {length}": sm.Window(sm.Multiclass(5), length) for length in range(1, 30)}
        accumulator, (preds, target) = sm.Collection(members), make_update_arguments("multiclass", rows)[0]
        accumulator.update(preds, target, loss=preds[:, 0])
        return accumulator

    metric, start_sequence_number = (
        make_collection(range(rank, 60, world_size)),
        dist.group.WORLD._get_sequence_number_for_group(),
    )
    assert_same_scores(metric, make_collection(range(60)))
    assert (
        dist.group.WORLD._get_sequence_number_for_group() - start_sequence_number == 3
    )  # The metadata exceeds the header.


@ON_EACH_WORLD_SIZE
@WITH_EACH_COLLECTIVE
def test_compat_metrics_synchronize_score_type_and_samplewise_rows(gather_limit, rank, world_size, monkeypatch):
    monkeypatch.setattr(distributed, "MAX_GATHERED_INT64_COUNT", gather_limit)
    detecting_metric, samplewise_metric = compat.BinaryF1Score(), compat.BinaryAccuracy(multidim_average="samplewise")
    detecting_metric.update(
        to_tensor([0.3, 0.1]) if rank else to_tensor([-2.0, 3]), to_tensor([1, 1]) if rank else to_tensor([0, 1])
    )
    samplewise_metric.update(to_tensor([[1, rank % 2]] * rank).reshape(-1, 2), torch.ones(rank, 2))
    assert detecting_metric.compute() == 1
    assert samplewise_metric.compute().reshape(-1).tolist() == [
        (1 + other_rank % 2) / 2 for other_rank in range(world_size) for _ in range(other_rank)
    ]


@ON_EACH_WORLD_SIZE
def test_duplicate_data_warns(world_size):
    compat_metric = compat.MulticlassF1Score(5)
    compat_metric.update(*make_update_arguments("multiclass", range(101))[0])
    collection = sm.Collection({"class": sm.Multiclass(5), "a loss": sm.Mean()})
    collection.update(*make_update_arguments("multiclass", range(101))[0], **{"a loss": 0.5})
    accumulators = [
        make_updated_accumulator(kind, range(101))
        for kind in ("binary", "no matrix", "multilabel", "binary curves", "spans", "grouped", "window", "paired")
    ]
    for metric in (*accumulators, compat_metric, collection):
        start_sequence_number = dist.group.WORLD._get_sequence_number_for_group()
        with pytest.warns(UserWarning, match=rf"each sample {world_size} times.*compute\(sync=False\)") as caught:
            metric.compute()
        assert dist.group.WORLD._get_sequence_number_for_group() - start_sequence_number <= 2
        assert metric is compat_metric or caught[0].filename == __file__


@ON_EACH_WORLD_SIZE
def test_coincidentally_equal_counts_do_not_warn():
    labels = torch.arange(40).repeat_interleave(torch.arange(40))
    almost_correct_preds = torch.cat([labels[:-1], labels[:1]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for preds, target in (
            (labels, labels),
            (almost_correct_preds, labels),
            (0 * labels, labels),
            (to_tensor([0, 1, 1]), to_tensor([0, 1, 2])),
        ):
            for metric in (sm.Multiclass(40), sm.Multiclass(40, confusion_matrix=False), compat.MulticlassF1Score(40)):
                metric.update(preds, target)
                metric.compute()
            curves = sm.MulticlassCurves(40)
            curves.update(torch.eye(40)[preds], target)
            curves.compute()
        make_updated_accumulator("multiclass", range(101)).compute(sync=False)


@ON_EACH_WORLD_SIZE
def test_merged_loaded_totals_are_deduplicated(rank):
    def make_loaded_total(row_count):
        metric, loaded = sm.Binary(), sm.Binary()
        metric.update([1] * row_count * (rank == 0), [1] * row_count * (rank == 0))
        loaded.load_state_dict(metric.state_dict())
        return loaded

    total_of_10, total_of_6 = make_loaded_total(10), make_loaded_total(6)
    if rank == 0:
        total_of_10.merge(total_of_6)
    assert total_of_10.compute().n == 16
    if rank != 0:
        total_of_10.merge(total_of_6)
    assert total_of_10.compute().n == 16


@ON_EACH_WORLD_SIZE
def test_mismatched_settings_raise(rank, world_size):
    is_last_rank = rank == world_size - 1
    for metric, match in (
        (
            sm.Binary(threshold=0.85 if is_last_rank else 0.5),
            f"Ranks 0 and {world_size - 1} differ: threshold is 0.5 in one and 0.85",
        ),
        (sm.Multiclass(50_000 if is_last_rank else 3), "classes is 3"),
        (sm.Multiclass([f"名{i}" for i in range(5000)] + [str(is_last_rank)]), "classes is"),
        (sm.BinaryCurves() if is_last_rank else sm.Binary(), "kind is 'Binary'"),
    ):
        with pytest.raises(ValueError, match=match):
            metric.compute()


@ON_EACH_WORLD_SIZE
def test_mismatched_target_encodings_raise(rank, world_size):
    is_last_rank = rank == world_size - 1
    metric = sm.Multiclass(3)
    metric.update(torch.eye(3).long(), to_tensor([[2, 1, 2]] * 3) if is_last_rank else torch.eye(3).long())
    with pytest.raises(ValueError, match="as one-hot, and another read it as labels"):
        metric.compute()


@ON_EACH_WORLD_SIZE
def test_invalid_samples_raise_on_every_rank(rank, world_size, monkeypatch):
    is_last_rank = rank == world_size - 1
    monkeypatch.setenv("STREAMMETRICS_BACKEND", "portable")
    metric = sm.Binary()
    metric.update([1, 1], [1, 7 if is_last_rank else 1])
    with pytest.raises(sm.InvalidSamplesError, match="1 samples were left out") as caught:
        metric.compute()
    assert caught.value.result.n == 2 * world_size - 1


@ON_EACH_WORLD_SIZE
def test_late_rank_triggers_timeout_warning(rank, world_size, monkeypatch):
    is_last_rank = rank == world_size - 1
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("streammetrics"), "handlers", [handler])
    monkeypatch.setattr(distributed, "SYNC_WARNING_TIMEOUT_SECONDS", 0.2)
    time.sleep(1.5 * is_last_rank)
    sm.Binary().compute()
    assert is_last_rank or ("Every rank must call compute()" in messages[0] and "sync=False" in messages[0])


@ON_EACH_WORLD_SIZE
def test_ddp_wrapper_preserves_counts(rank, world_size):
    model = torch.nn.Linear(2, 2)
    model.metric = sm.Binary()
    model.metric.update([1] * (257 + rank), [1] * (257 + rank))
    ddp_model = torch.nn.parallel.DistributedDataParallel(model.to(torch.bfloat16))
    ddp_model(torch.ones(1, 2, dtype=torch.bfloat16)).sum().backward()
    assert model.metric.compute().n == sum(257 + other_rank for other_rank in range(world_size))


def save_checkpoints(directory, rank):
    metrics = {
        kind: make_updated_accumulator(kind, range(100) if rank == 0 else range(100, 160), weighted=True)
        for kind in ACCUMULATOR_FACTORIES
    }
    torch.save({kind: metric.state_dict() for kind, metric in metrics.items()}, directory / f"{rank}.pt")
    dcp.save(metrics, checkpoint_id=directory / "dcp")
    mid_epoch_metric, sampler = sm.Binary(), DistributedSampler(range(11))
    mid_epoch_metric.drop_padding(sampler)
    mid_epoch_metric.update([1] * 4, [1] * 4)
    torch.save(mid_epoch_metric.state_dict(), directory / f"halfway-{rank}.pt")


def resume_from_checkpoints(directory, rank, world_size):
    states, dcp_metrics = (
        torch.load(directory / f"{rank % 2}.pt", weights_only=True),
        {kind: make_accumulator() for kind, make_accumulator in ACCUMULATOR_FACTORIES.items()},
    )
    dcp.load(dcp_metrics, checkpoint_id=directory / "dcp")
    for kind, make_accumulator in ACCUMULATOR_FACTORIES.items():
        assert_same_scores(dcp_metrics[kind], make_updated_accumulator(kind, range(160), True))
        metric = make_accumulator()
        if rank or world_size == 1 or kind != "binary":  # The total counts once even if rank 0 skips loading.
            metric.load_state_dict(states[kind])
        update_with_rows(metric, kind, [160 + rank], True)
        assert_same_scores(metric, make_updated_accumulator(kind, range(160 + world_size), True))
        pickles = [None] * world_size
        dist.all_gather_object(pickles, pickle.dumps(metric))
        assert_same_scores(
            sum(map(pickle.loads, pickles)), make_updated_accumulator(kind, range(160 + world_size), True), sync=False
        )
        for sync in (False, True):
            metric.load_state_dict(metric.state_dict(sync=sync))
            assert_same_scores(metric, make_updated_accumulator(kind, range(160 + world_size), True))

    mid_epoch_metric, sampler = sm.Binary(), DistributedSampler(range(11))
    mid_epoch_metric.load_state_dict(torch.load(directory / "halfway-0.pt"))
    mid_epoch_metric.drop_padding(sampler)
    if world_size == 2:
        mid_epoch_metric.update([1] * 2, [1] * 2)
        assert mid_epoch_metric.compute().n == 11
    elif world_size == 1:  # Nothing is padded, so the epoch progress does not matter.
        mid_epoch_metric.update([1] * 3, [1] * 3)
        assert mid_epoch_metric.compute().n == 11
    else:
        with pytest.raises(ValueError, match=r"Cannot resume drop_padding.*dataset_size=11 and world_size=2"):
            mid_epoch_metric.update([1], [1])
        assert mid_epoch_metric.compute(reset=True).n == 8
        mid_epoch_metric.update([1] * len(sampler), [1] * len(sampler))
        assert mid_epoch_metric.compute().n == 11


@pytest.fixture(scope="module")
def checkpoint_directory(get_rank_pool, tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    get_rank_pool(2).run_function(save_checkpoints, directory=directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_checkpoints_resume_on_any_world_size(get_rank_pool, checkpoint_directory, world_size):
    get_rank_pool(world_size).run_function(resume_from_checkpoints, directory=checkpoint_directory)


def compute_after_rank_exits(rank):
    metric = sm.Binary()
    metric.update(*make_update_arguments("binary", range(3))[0])
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        metric.compute(reset=True)
    assert metric.compute(sync=False).n == 18
    os._exit(0)


@pytest.mark.slow
def test_dead_rank_raises_and_local_counts_survive():
    with RankPool(3, collective_timeout=20) as pool:
        pool.run_function(compute_after_rank_exits, allow_exit=True)


def run_subprocesses_concurrently(commands):
    with ThreadPoolExecutor(len(commands)) as pool:
        futures = [pool.submit(run_python, *command, env={"OMP_NUM_THREADS": "1"}, timeout=200) for command in commands]
    failures = [str(future.exception()) for future in futures if future.exception()]
    assert not failures, "\n".join(failures)
    return [future.result() for future in futures]


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = ROOT / "examples" / "train_ddp.py"
    output, _ = run_subprocesses_concurrently(
        [(*torchrun, f"--master-port={port}", f"--node-rank={node}", script) for node in range(2)]
    )
    assert "450 validation rows on 4 ranks" in output
    distributed_f1, single_process_f1 = (line.split()[-1] for line in output.splitlines() if line.startswith("F1"))
    assert distributed_f1 == single_process_f1


def test_drop_padding_ignores_non_distributed_loader():
    metric = sm.Binary()
    metric.drop_padding(DataLoader(range(3)))
    metric.update(torch.ones(9), torch.ones(9))
    assert metric.compute().n == 9
