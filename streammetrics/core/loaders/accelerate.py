"""The padding of Accelerate's prepared loaders, which fill the last batch of every rank."""

import copy
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from streammetrics.core.loaders.inspection import (
    UnknownLayoutError,
    compute_batch_offsets,
    get_length,
    get_sampler_rank_info,
    list_nested_samplers,
    simulate_sampler_epoch,
)
from streammetrics.core.loaders.samplers import get_iterator_class
from streammetrics.core.padding import ShardLayout

GATHER_FIX = "Update with the output of accelerator.gather_for_metrics, and call compute(sync=False)."
DOUBLE_SHARDING_FIX = "Prepare a loader with no sampler, or do not pass this one to accelerator.prepare."


def is_batch_shard(sampler: Any) -> bool:
    return get_iterator_class(sampler) == ("accelerate", "BatchSamplerShard")


def is_dispatcher(loader: Any) -> bool:
    return get_iterator_class(loader) == ("accelerate", "DataLoaderDispatcher")


def is_skip_sampler(sampler: Any) -> bool:
    return get_iterator_class(sampler) == ("accelerate", "SkipBatchSampler")


def is_padded_stream(dataset: Any) -> bool:
    """Whether this is Accelerate's shard of an iterable data set, and fills its last batch with repeats."""
    is_shard = get_iterator_class(dataset) == ("accelerate", "IterableDatasetShard")
    return is_shard and dataset.num_processes > 1 and not dataset.drop_last


def create_skip_error(skip_batches: int) -> UnknownLayoutError:
    """A shard layout persists across `reset()`, so it cannot describe a loader that yields only part of an epoch."""
    return UnknownLayoutError(
        f"the loader has skip_batches={skip_batches}",
        "Give drop_padding the loader from before skip_first_batches, and load the metric's state from that batch.",
    )


def compute_batch_sampler_shard(sampler: Any) -> ShardLayout | None:
    """Layout of `BatchSamplerShard`: each rank takes whole batches round-robin, or its slice of every batch."""
    rank, world_size = sampler.process_index, sampler.num_processes
    if world_size == 1 or sampler.drop_last or not sampler.even_batches:
        return None
    batch_sizes = _get_batch_sizes(sampler.batch_sampler)
    batches = _IndexBatches(list(range(*bounds)) for bounds in pairwise(accumulate(batch_sizes, initial=0)))
    batches.batch_size = sampler.batch_size
    if sampler.split_batches:
        rank_batch_size = sampler.batch_size // world_size
        unpadded_rows = [
            row for batch in batches for row in batch[rank * rank_batch_size : (rank + 1) * rank_batch_size]
        ]
    else:
        unpadded_rows = [row for batch in batches[rank::world_size] for row in batch]
    is_last_batch_full = sampler.batch_size is None or not batch_sizes or batch_sizes[-1] == sampler.batch_size
    if is_last_batch_full and (sampler.split_batches or len(batch_sizes) % world_size == 0):
        return None

    # Run Accelerate's sampler on row indices, to get its batches and verify that the unpadded rows come first.
    sampler_copy = copy.copy(sampler)
    sampler_copy.batch_sampler = batches
    yielded_batches = list(sampler_copy)
    rows = list(chain.from_iterable(yielded_batches))
    if rows[: len(unpadded_rows)] != unpadded_rows:
        raise UnknownLayoutError(f"the batch sampler does not keep to its batch_size={sampler.batch_size}", GATHER_FIX)
    return ShardLayout(
        sum(batch_sizes),
        world_size,
        len(unpadded_rows),
        len(rows),
        compute_batch_offsets([len(batch) for batch in yielded_batches]),
    )


class _IndexBatches(list[list[int]]):
    batch_size: int | None


def compute_iterable_shard(loader: Any) -> ShardLayout | None:
    """Layout of `IterableDatasetShard`: each rank reads the entire stream, and takes its slice of every batch."""
    if not is_padded_stream(dataset := loader.dataset):
        return None
    if loader.num_workers > 1:
        raise UnknownLayoutError(
            f"each of the loader's {loader.num_workers} workers pads its own part of the stream",
            "Pass num_workers=0 or 1, or use a map-style data set.",
        )
    rank, world_size = dataset.process_index, dataset.num_processes
    dataset_size = _get_stream_length(dataset.dataset)
    rank_batch_size = dataset.batch_size // world_size if dataset.split_batches else dataset.batch_size
    full_step_count, remainder = divmod(dataset_size, rank_batch_size * world_size)
    if not remainder:
        return None
    row_count = (full_step_count + 1) * rank_batch_size
    return ShardLayout(
        dataset_size,
        world_size,
        full_step_count * rank_batch_size + _clamp_row_count(remainder - rank * rank_batch_size, rank_batch_size),
        row_count,
        range(0, row_count, rank_batch_size),
    )


def compute_dispatcher_shard(loader: Any) -> ShardLayout | None:
    """Layout of `DataLoaderDispatcher`: rank 0 slices the batches, and pads the last with up to one row per rank."""
    rank, world_size = loader.state.process_index, loader.state.num_processes
    if world_size == 1 or loader.drop_last:
        return None
    if getattr(loader, "submesh_tp", None):
        raise UnknownLayoutError("the loader gives several ranks the same batches", GATHER_FIX)
    if not isinstance(loader.dataset, IterableDataset):
        batch_sizes = _get_batch_sizes(loader.batch_sampler)
    elif loader.num_workers > 1 or loader.batch_size is None:
        raise UnknownLayoutError("the sizes of the stream's batches are not known", GATHER_FIX)
    else:
        batch_sizes = _compute_regular_batch_sizes(_get_stream_length(loader.dataset), loader.batch_size)
    if not loader.split_batches:
        batch_sizes = [sum(batch_sizes[start : start + world_size]) for start in range(0, len(batch_sizes), world_size)]
    drops_last_step = len(loader) < len(
        batch_sizes
    )  # A prepared loader with a batch sampler does not expose drop_last.
    if not batch_sizes or batch_sizes[-1] % world_size == 0 or drops_last_step:
        return None
    earlier_sizes, rank_batch_size = (
        [size // world_size for size in batch_sizes[:-1]],
        batch_sizes[-1] // world_size + 1,
    )
    last_unpadded_size = _clamp_row_count(batch_sizes[-1] - rank * rank_batch_size, rank_batch_size)
    last_size = _clamp_row_count(
        batch_sizes[-1] + min(world_size, batch_sizes[0]) - rank * rank_batch_size, rank_batch_size
    )
    return ShardLayout(
        sum(batch_sizes),
        world_size,
        sum(earlier_sizes) + last_unpadded_size,
        sum(earlier_sizes) + last_size,
        compute_batch_offsets([*earlier_sizes, last_size]),
    )


def _get_batch_sizes(batch_sampler: Any) -> Sequence[int]:
    """Return the batch sizes before sharding."""
    if any(
        rank_info and rank_info.world_size > 1
        for rank_info in map(get_sampler_rank_info, list_nested_samplers(batch_sampler))
    ):
        raise UnknownLayoutError("Accelerate shards a sampler that is already sharded", DOUBLE_SHARDING_FIX)
    if type(batch_sampler).__iter__ is BatchSampler.__iter__:
        dataset_size = len(batch_sampler.sampler)
        dropped_count = dataset_size % batch_sampler.batch_size if batch_sampler.drop_last else 0
        return _compute_regular_batch_sizes(dataset_size - dropped_count, batch_sampler.batch_size)
    batch_sizes = simulate_sampler_epoch(batch_sampler).batch_sizes
    if any(simulate_sampler_epoch(batch_sampler, epoch=epoch).batch_sizes != batch_sizes for epoch in (0, 1)):
        raise UnknownLayoutError("the sizes of the batches change from epoch to epoch", GATHER_FIX)
    return batch_sizes


def _compute_regular_batch_sizes(dataset_size: int, batch_size: int) -> list[int]:
    return [min(batch_size, dataset_size - start) for start in range(0, dataset_size, batch_size)]


def _get_stream_length(dataset: Any) -> int:
    if (dataset_size := get_length(dataset)) is None:
        raise UnknownLayoutError("the data set has no length", GATHER_FIX)
    return dataset_size


def _clamp_row_count(row_count: int, maximum: int) -> int:
    return max(0, min(row_count, maximum))
