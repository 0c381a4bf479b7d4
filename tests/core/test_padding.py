"""`drop_padding` on every rank's loader in turn, in one process. The ranks' counts must add up to each row once."""

import math
import pickle
import random
from itertools import islice, product

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from ignite.distributed.auto import DistributedProxySampler
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, DistributedSamplerWithLoop, ShardSampler

import streammetrics as sm
from streammetrics import compat
from tests.helpers import ForwardingSampler

CLASS_COUNT = 200


class ContiguousSampler(DistributedSampler):
    def __iter__(self):
        order = list(range(len(self.dataset)))
        random.Random(self.epoch).shuffle(order)
        return iter((order * self.num_replicas)[self.rank * self.num_samples :][: self.num_samples])


class UnpaddedSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class PrecomputedSampler(DistributedSampler):
    """Computes its indices in `__init__`, so a copy cannot simulate another rank."""

    def __init__(self, *arguments):
        super().__init__(*arguments, shuffle=False)
        self.indices = list(super().__iter__())

    def __iter__(self):
        return iter(self.indices)


class SideEffectSampler(DistributedSampler):
    """Each iteration changes `epoch` and every global random state."""

    def __iter__(self):
        self.epoch += 1
        torch.rand(1), np.random.rand(), random.random()
        return super().__iter__()


class RaggedBatchSampler(ForwardingSampler):
    """Batches of 1, 2 and 3 rows in turn."""

    def __iter__(self):
        rows, batch_size = list(self.inner), 1
        while rows:
            yield rows[:batch_size]
            rows, batch_size = rows[batch_size:], batch_size % 3 + 1

    def __len__(self):
        return sum(1 for _ in self)


class StreamDataset(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


def make_sampler_loader_factory(make_sampler):
    return lambda rows, batch_size, world_size, rank: DataLoader(
        rows, batch_size, sampler=make_sampler(rows, world_size, rank)
    )


def make_accelerate_loader_factory(make_base_loader=DataLoader, **options):
    def make_loader(rows, batch_size, world_size, rank):
        batch_size *= world_size if options.get("split_batches") else 1
        return prepare_data_loader(
            make_base_loader(rows, batch_size), num_processes=world_size, process_index=rank, **options
        )

    return make_loader


LOADER_FACTORIES = {
    "torch": make_sampler_loader_factory(DistributedSampler),
    "contiguous": make_sampler_loader_factory(ContiguousSampler),
    "unpadded": make_sampler_loader_factory(UnpaddedSampler),
    "precomputed": make_sampler_loader_factory(PrecomputedSampler),
    "side effects": make_sampler_loader_factory(SideEffectSampler),
    "forwarding": make_sampler_loader_factory(
        lambda *shard_arguments: ForwardingSampler(DistributedSampler(*shard_arguments))
    ),
    "ragged": lambda rows, batch_size, *shard_arguments: DataLoader(
        rows, batch_sampler=RaggedBatchSampler(DistributedSampler(rows, *shard_arguments))
    ),
    "lightning's wrapper": make_sampler_loader_factory(
        lambda rows, *shard_arguments: DistributedSamplerWrapper(rows[::-1], *shard_arguments)
    ),
    "lightning's unrepeated": make_sampler_loader_factory(UnrepeatedDistributedSampler),
    "ignite's proxy": make_sampler_loader_factory(
        lambda rows, *shard_arguments: DistributedProxySampler(SequentialSampler(rows), *shard_arguments)
    ),
    "length-grouped": make_sampler_loader_factory(
        lambda rows, *shard_arguments: DistributedLengthGroupedSampler(2, None, *shard_arguments, lengths=rows)
    ),
    "with a loop": make_sampler_loader_factory(
        lambda rows, world_size, rank: DistributedSamplerWithLoop(rows, 2, num_replicas=world_size, rank=rank)
    ),
    "shard sampler": make_sampler_loader_factory(
        lambda rows, *shard_arguments: ShardSampler(rows, 3, False, *shard_arguments)
    ),
    "accelerate": make_accelerate_loader_factory(),
    "accelerate, split": make_accelerate_loader_factory(split_batches=True),
    "accelerate, uneven": make_accelerate_loader_factory(even_batches=False),
    "accelerate, split and uneven": make_accelerate_loader_factory(split_batches=True, even_batches=False),
    "accelerate, dropping": make_accelerate_loader_factory(
        lambda rows, batch_size: DataLoader(rows, batch_size, drop_last=True)
    ),
    "accelerate, ragged": make_accelerate_loader_factory(
        lambda rows, batch_size: DataLoader(rows, batch_sampler=RaggedBatchSampler(rows))
    ),
    "accelerate, stream": make_accelerate_loader_factory(
        lambda rows, batch_size: DataLoader(StreamDataset(rows), batch_size)
    ),
    "accelerate, split stream": make_accelerate_loader_factory(
        lambda rows, batch_size: DataLoader(StreamDataset(rows), batch_size), split_batches=True
    ),
    "dropping": lambda rows, batch_size, *shard_arguments: DataLoader(
        rows, batch_size, sampler=DistributedSampler(rows, *shard_arguments), drop_last=True
    ),
}


def sum_supports(metrics):
    return sum(metrics).compute().support


def make_metric_for_loader(loader):
    metric = sm.Multiclass(CLASS_COUNT, confusion_matrix=False)
    metric.drop_padding(loader)
    return metric


def make_flattened_tokens(rows):
    """Return (preds, target): 3 tokens per row that equal its index, then 0 to 2 ignored ones, varying by batch."""
    tokens = torch.cat([rows[:, None].expand(-1, 3), torch.full((len(rows), int(rows[0]) % 3), -100)], 1)
    return tokens.clamp(min=0).view(-1), tokens.view(-1)


@pytest.mark.parametrize("name", LOADER_FACTORIES)
def test_each_row_counts_once(name):
    for dataset_size, batch_size, world_size in product((7, 12, 23), (1, 4), (2, 3)):
        row_metrics, token_metrics, seen_rows = [], [], set()
        for rank in range(world_size):
            loader = LOADER_FACTORIES[name](list(range(dataset_size)), batch_size, world_size, rank)
            row_metrics.append(make_metric_for_loader(loader))
            token_metrics.append(make_metric_for_loader(loader))
            for rows in loader:
                seen_rows.update(rows.tolist())
                row_metrics[-1].update(rows, rows)
                token_metrics[-1].update(*make_flattened_tokens(rows))
        expected = np.isin(range(CLASS_COUNT), [*seen_rows])
        assert len(seen_rows) == dataset_size or "dropping" in name
        assert (sum_supports(row_metrics) == expected).all() and (sum_supports(token_metrics) == 3 * expected).all(), (
            dataset_size,
            batch_size,
            world_size,
        )
        for metric in row_metrics + token_metrics:
            metric.compute()  # It neither raises nor warns.


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["torch", "accelerate"])
def test_long_epochs_resume_from_pickle(name):
    for is_flattened, pickle_step in product((False, True), (None, 0, 20, 33)):
        metrics = []
        for rank in range(3):
            loader = LOADER_FACTORIES[name](list(range(199)), 2, 3, rank)
            metric = make_metric_for_loader(loader)
            for step, rows in enumerate(loader):
                metric = pickle.loads(pickle.dumps(metric)) if step == pickle_step else metric
                metric.update(*(make_flattened_tokens(rows) if is_flattened else (rows, rows)))
            metric.compute()
            metrics.append(metric)
        assert sum_supports(metrics).tolist() == [3 if is_flattened else 1] * 199 + [0]


def test_fewer_rows_than_ranks():
    for name, dataset_size in product(("torch", "contiguous", "accelerate", "accelerate, split"), (1, 2)):
        loaders = [LOADER_FACTORIES[name](list(range(dataset_size)), 2, 4, rank) for rank in range(4)]
        metrics = [*map(make_metric_for_loader, loaders)]
        for metric, loader in zip(metrics, loaders, strict=True):
            for rows in loader:
                metric.update(*make_flattened_tokens(rows))
        assert sum_supports(metrics).sum() == 3 * dataset_size


def create_padded_loader(row_count, batch_size, loader_class=DataLoader, sampler_class=DistributedSampler):
    """Rank 1 of 2 with an odd `row_count`: the odd rows, and then row 0 as padding."""
    return loader_class(range(row_count), batch_size, sampler=sampler_class(range(row_count), 2, 1, shuffle=False))


def get_counted_rows(metric):
    return metric.compute().support.nonzero()[0].tolist()


@pytest.mark.parametrize("update_size", [1, 2, 3, 8, 11])
def test_rebatched_updates_are_exact_only_with_sampler(update_size):
    loader = create_padded_loader(21, 4)
    sampler_metric, loader_metric = make_metric_for_loader(loader.sampler), make_metric_for_loader(loader)
    for rows in torch.cat(list(loader)).split(update_size):
        sampler_metric.update(rows, rows)
        loader_metric.update(rows, rows)
    assert get_counted_rows(sampler_metric) == list(range(1, 21, 2))
    with pytest.warns(UserWarning, match="EvaluationBatchSampler"):
        assert get_counted_rows(loader_metric) == [0, *range(1, 21, 2)]


@pytest.mark.parametrize(
    ("batch_size", "select_rows"),
    [
        pytest.param(1, lambda rows: rows[rows != 3], id="masked at batch size 1"),
        pytest.param(1, lambda rows: rows[rows != 3].repeat_interleave(2), id="masked tokens at batch size 1"),
        pytest.param(4, lambda rows: rows.repeat_interleave(rows % 3 + 1), id="masked tokens"),
        pytest.param(4, lambda rows: None if 9 in rows else rows, id="one batch skipped"),
        pytest.param(4, lambda rows: None if 9 in rows or 1 in rows else rows, id="two batches skipped"),
    ],
)
@pytest.mark.parametrize("is_pickled", [False, True])
def test_masked_rows_and_skipped_batches_lose_no_row_and_warn(batch_size, select_rows, is_pickled):
    loader = create_padded_loader(39, batch_size)
    metric, updates = make_metric_for_loader(loader), [rows for rows in map(select_rows, loader) if rows is not None]
    for rows in updates:
        metric.update(rows, rows)
        metric = pickle.loads(pickle.dumps(metric)) if is_pickled else metric
    with pytest.warns(UserWarning, match="may have counted rows.*even out the ranks.*EvaluationBatchSampler"):
        assert metric.compute().support.tolist() == torch.cat(updates).bincount(minlength=CLASS_COUNT).tolist()


@pytest.mark.filterwarnings("error")
def test_masked_tokens_are_exact_at_batch_size_1_if_no_update_is_empty():
    metric = make_metric_for_loader(loader := create_padded_loader(9, 1))
    for rows in loader:
        metric.update(*[rows.repeat_interleave(rows % 3 + 1)] * 2)
    assert metric.compute().support[:8].tolist() == [0, 2, 0, 1, 0, 3, 0, 2]


@pytest.mark.filterwarnings("error:.*even out the ranks")
def test_compat_forward_during_epoch_does_not_warn():
    metric = compat.MulticlassAccuracy(CLASS_COUNT, average="micro")
    metric.drop_padding(loader := create_padded_loader(21, 4))
    for rows in loader:
        metric(rows, rows.clamp(min=1))  # Only the padding row is wrong.
    assert metric.compute() == 1


def test_unmatched_update_after_rows_were_dropped_raises():
    loader = DataLoader(range(9), 2, sampler=ShardSampler(range(9), 4, False, 2, 1))  # Two batches are all padding.
    metric = make_metric_for_loader(loader)
    for row_count in (2, 2, 2, 1):
        metric.update([1] * row_count, [1] * row_count)
    with pytest.raises(ValueError, match=r"not its loader's batches.*EvaluationBatchSampler"):
        metric.compute()


@pytest.mark.parametrize("sampler_class", [DistributedSampler, StatefulDistributedSampler])
@pytest.mark.parametrize("calls_iter_first", [False, True])
def test_resumed_stateful_loader(sampler_class, calls_iter_first):
    loader, resumed_loader = (create_padded_loader(25, 4, StatefulDataLoader, sampler_class) for _ in range(2))
    metric, resumed_metric = make_metric_for_loader(loader), sm.Multiclass(CLASS_COUNT, confusion_matrix=False)
    for rows in islice(loader, 2):
        metric.update(rows, rows)
    resumed_loader.load_state_dict(loader.state_dict())
    resumed_metric.load_state_dict(metric.state_dict())
    batches = iter(resumed_loader) if calls_iter_first else resumed_loader
    resumed_metric.drop_padding(resumed_loader)
    empty_metric = make_metric_for_loader(resumed_loader)
    for rows in batches:
        resumed_metric.update(rows, rows)
        empty_metric.update(rows, rows)
    assert get_counted_rows(resumed_metric) == list(range(1, 25, 2))
    with pytest.warns(UserWarning, match="may have counted rows"):
        assert get_counted_rows(empty_metric) == [0, 17, 19, 21, 23]


def test_drop_padding_preserves_sampler_and_random_state():
    def get_random_states():
        return sampler.epoch, torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()

    sampler = SideEffectSampler(range(5), 2, 1)
    initial_states = get_random_states()
    make_metric_for_loader(BatchSampler(sampler, 2, False))
    assert get_random_states() == initial_states


def test_unpadded_loader_accepts_any_row_count_and_clears_previous_layout():
    padded = DistributedSampler(range(5), 2, 1)
    metric = sm.Binary()
    for sampler, row_count in (
        (padded, 3),
        (DistributedSampler(range(4), 2, 1), 50),
        (padded, 3),
        (DataLoader([0]), 9),
    ):
        metric.drop_padding(sampler)
        metric.update([1] * row_count, [1] * row_count)
    assert metric.compute().n == 2 + 50 + 2 + 9


def test_undetected_padding_warns():
    loader = DataLoader(range(15), 4, sampler=DistributedSampler(range(15), 2, 1, shuffle=False))
    masked, concatenated, loss = make_metric_for_loader(loader), make_metric_for_loader(loader), sm.Mean()
    loss.drop_padding(loader)
    for rows in loader:
        masked.update(rows[rows != 3], rows[rows != 3])
        loss.update(math.pi)
    concatenated.update(*[torch.cat(list(loader))] * 2)
    for metric, row_count in ((masked, 7), (concatenated, 8), (loss, 2)):
        with pytest.warns(UserWarning, match=f"{type(metric).__name__}.* could not tell them from real ones"):
            assert metric.compute().n == row_count


def test_flattened_rows_need_the_loader_and_a_reset_between_epochs():
    loader = DataLoader(range(15), 4, sampler=DistributedSampler(range(15), 2, 1))
    for source, epoch_count in ((loader.sampler, 1), (loader, 2)):
        metric = make_metric_for_loader(source)
        for rows in [*loader] * epoch_count:
            metric.update(*make_flattened_tokens(rows))
        with pytest.raises(ValueError, match=r"between epochs.* the DataLoader and not its sampler.*EvaluationBatch"):
            metric.compute()
