"""`EvaluationBatchSampler` as each rank in turn, in one process. tests/integrations runs it on gloo processes."""

import pickle
from itertools import chain

import lightning
import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import ChainDataset, DataLoader, Dataset, RandomSampler

import streammetrics as sm
from streammetrics.core.loaders import find_shard_layout


@settings(max_examples=400)
@given(st.integers(0, 80), st.integers(1, 9), st.integers(1, 9))
@example(7, 2, 3)
@example(7, 1, 3)
@example(2, 4, 3)
def test_each_index_is_on_one_rank_and_batch_counts_are_equal_where_possible(row_count, batch_size, world_size):
    samplers = [
        sm.EvaluationBatchSampler(range(row_count), batch_size, num_replicas=world_size, rank=rank)
        for rank in range(world_size)
    ]
    batches = list(chain.from_iterable(samplers))
    assert sorted(chain.from_iterable(batches)) == list(range(row_count))
    assert all(0 < len(batch) <= batch_size for batch in batches)
    batch_counts = [len(sampler) for sampler in samplers]
    assert batch_counts == [sum(1 for _ in sampler) for sampler in samplers]
    assert max(batch_counts) == -(-row_count // (batch_size * world_size))
    is_impossible = 0 < row_count < world_size or (batch_size == 1 and row_count % world_size > 0)
    assert max(batch_counts) - min(batch_counts) == is_impossible


def test_indices_are_not_materialized():
    sampler = sm.EvaluationBatchSampler(range(10**15), np.int64(2), num_replicas=4, rank=3)
    sampler = pickle.loads(pickle.dumps(sampler))
    assert (len(sampler), next(iter(sampler)), sampler.rank, sampler.num_replicas) == (10**15 // 8, [3, 7], 3, 4)
    assert find_shard_layout(sampler) is find_shard_layout(DataLoader(sampler.dataset, batch_sampler=sampler)) is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": ChainDataset([])}, TypeError, "got ChainDataset.*IterableDataset has no indices"),
        ({"dataset": Dataset()}, TypeError, "with a length, but got Dataset"),
        ({"dataset": DataLoader([1])}, TypeError, "got DataLoader"),
        ({"dataset": RandomSampler([1])}, TypeError, "got RandomSampler"),
        ({"batch_size": 0}, ValueError, "batch_size must be an integer of at least 1, but got 0"),
        ({"batch_size": 2.0}, TypeError, "batch_size.*got 2.0"),
        ({"batch_size": True}, TypeError, "batch_size.*got True"),
        ({"rank": 1}, ValueError, "num_replicas=None and rank=1. Pass both"),
        ({"num_replicas": 0, "rank": 0}, ValueError, "num_replicas.*got 0"),
        ({"num_replicas": 2, "rank": -1}, ValueError, "rank.*got -1"),
        ({"num_replicas": 2, "rank": 2}, ValueError, "less than num_replicas=2, but got 2"),
        ({"drop_last": True}, ValueError, "drop_last must be False"),
    ],
)
def test_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sm.EvaluationBatchSampler(**{"dataset": range(5), "batch_size": 2} | arguments)


def test_launched_rank_without_process_group_raises(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    sampler = sm.EvaluationBatchSampler(range(3), 2)
    assert find_shard_layout(sampler) is None
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 2, but there is no process group"):
        iter(sampler)
    assert list(sm.EvaluationBatchSampler(range(3), 2, num_replicas=1, rank=0)) == [[0, 1], [2]]


def test_sharding_twice_raises():
    sampler = sm.EvaluationBatchSampler(range(9), 2, num_replicas=2, rank=1)
    loader = DataLoader(range(9), batch_sampler=sampler)
    with pytest.raises(RuntimeError, match=r"Do not pass this DataLoader to accelerator\.prepare"):
        list(prepare_data_loader(loader, num_processes=2, process_index=1))
    with pytest.raises(RuntimeError, match="as batch_sampler="):
        list(DistributedSamplerWrapper(sampler, 2, 1))
    assert [batch.tolist() for batch in skip_first_batches(loader, 1)] == [[5], [7]]


def test_lightning_predicts_each_row_once():
    class Identity(lightning.LightningModule):
        def forward(self, batch):
            return batch

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    loader = DataLoader(range(5), batch_sampler=sm.EvaluationBatchSampler(range(5), 2))
    assert torch.cat(trainer.predict(Identity(), loader)).tolist() == list(range(5))
