"""The padding of a sampler: by formula for known classes, and otherwise by simulating each rank."""

from itertools import zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from streammetrics.core.loaders.evaluation_sampler import EvaluationBatchSampler
from streammetrics.core.loaders.inspection import (
    EpochIndices,
    RankInfo,
    SamplerSimulationError,
    UnknownLayoutError,
    compute_batch_offsets,
    find_dataset_size,
    get_length,
    get_process_rank_info,
    get_sampler_rank_info,
    list_nested_samplers,
    simulate_sampler_epoch,
)
from streammetrics.core.padding import ShardLayout

# Samplers that shard round-robin and pad at the end, as (package, class that defines `__iter__`).
ROUND_ROBIN_SAMPLERS = {
    ("torch", "DistributedSampler"),
    ("lightning", "DistributedSamplerWrapper"),
    ("lightning_fabric", "DistributedSamplerWrapper"),
    ("ignite", "DistributedProxySampler"),
}


def get_iterator_class(sampler: Any) -> tuple[str, str]:
    defining_class = next((base for base in type(sampler).__mro__ if "__iter__" in vars(base)), object)
    return defining_class.__module__.partition(".")[0], defining_class.__name__


def compute_sampler_shard(sampler: Any, dataset_size: int | None) -> ShardLayout | None:
    """`dataset_size` is the length of the loader's data set, or None if it is unknown."""
    if type(sampler).__iter__ is EvaluationBatchSampler.__iter__:
        return None
    if type(sampler).__iter__ is BatchSampler.__iter__:
        return _split_into_batches(
            compute_sampler_shard(sampler.sampler, dataset_size), sampler.batch_size, sampler.drop_last
        )
    if isinstance(sampler, DistributedSampler) and get_iterator_class(sampler) in ROUND_ROBIN_SAMPLERS:
        return _compute_round_robin_shard(sampler)
    if rank_info := next(filter(None, map(get_sampler_rank_info, list_nested_samplers(sampler))), None):
        return (
            _simulate_shard(sampler, rank_info, find_dataset_size(sampler) or dataset_size)
            if rank_info.world_size > 1
            else None
        )
    rank_info, dataset_size = get_process_rank_info(), dataset_size or find_dataset_size(sampler)
    if (
        get_iterator_class(sampler)[0] == "torch"
        or rank_info.world_size == 1
        or not dataset_size
        or get_length(sampler) is None
    ):
        return None
    # It declares no rank, but may still yield one rank's shard.
    local_epoch = simulate_sampler_epoch(sampler)
    is_shard = dataset_size // rank_info.world_size < len(local_epoch.indices) < dataset_size
    return _infer_shard_from_local_indices(sampler, local_epoch, rank_info, dataset_size) if is_shard else None


def _split_into_batches(shard: ShardLayout | None, batch_size: int, drop_last: bool) -> ShardLayout | None:
    if shard is None:
        return None
    row_count = shard.row_count - shard.row_count % batch_size if drop_last else shard.row_count
    if row_count < shard.row_count and row_count <= min(
        shard.unpadded_row_count, shard.dataset_size // shard.world_size
    ):
        return None  # The padding is in the dropped batch.
    return shard._replace(
        unpadded_row_count=min(shard.unpadded_row_count, row_count),
        row_count=row_count,
        batch_offsets=range(0, row_count, batch_size),
    )


def _compute_round_robin_shard(sampler: Any) -> ShardLayout | None:
    dataset_size, world_size = len(sampler.dataset), sampler.num_replicas
    if sampler.total_size <= dataset_size:
        return None
    return ShardLayout(
        dataset_size, world_size, len(range(sampler.rank, dataset_size, world_size)), sampler.num_samples
    )


def _simulate_shard(sampler: Any, rank_info: RankInfo, dataset_size: int | None) -> ShardLayout | None:
    local_epoch = simulate_sampler_epoch(sampler)
    if dataset_size and len(local_epoch.indices) * rank_info.world_size <= dataset_size:
        return None
    try:
        return _infer_shard_from_all_ranks(sampler, local_epoch, rank_info, dataset_size)
    except SamplerSimulationError:
        if not dataset_size:
            raise
        return _infer_shard_from_local_indices(sampler, local_epoch, rank_info, dataset_size)


def _infer_shard_from_all_ranks(
    sampler: Any, local_epoch: EpochIndices, rank_info: RankInfo, dataset_size: int | None
) -> ShardLayout | None:
    """Simulate every rank for two epochs, which must agree, since the layout is reused for all epochs."""
    sampler_name, counts_by_epoch = type(sampler).__name__, []
    for epoch in (None, getattr(sampler, "epoch", 0) + 1):
        indices_by_rank = [simulate_sampler_epoch(sampler, rank, epoch).indices for rank in range(rank_info.world_size)]
        unpadded_counts = _count_unpadded_rows(indices_by_rank)
        if unpadded_counts == [len(indices) for indices in indices_by_rank]:
            return None
        counts_by_epoch.append(unpadded_counts)
    if unpadded_counts is None or counts_by_epoch[0] != unpadded_counts:
        raise UnknownLayoutError(f"the {sampler_name} repeats rows before the end of its pass")
    is_complete = (
        sum(unpadded_counts) == dataset_size
        if dataset_size
        else any(indices != indices_by_rank[0] for indices in indices_by_rank)
    )
    if not is_complete:
        raise SamplerSimulationError(f"the {sampler_name} cannot be simulated for other ranks")
    return ShardLayout(
        sum(unpadded_counts),
        rank_info.world_size,
        unpadded_counts[rank_info.rank],
        len(local_epoch.indices),
        compute_batch_offsets(local_epoch.batch_sizes),
    )


def _count_unpadded_rows(indices_by_rank: list[list[int]]) -> list[int] | None:
    """Return each rank's number of indices before its first duplicate, or None if a new index follows a duplicate.

    An index is a duplicate if any rank has yielded it at an earlier step, or a lower rank at the same step.
    """
    seen_indices, unpadded_counts = set(), [0] * len(indices_by_rank)
    for step, indices in enumerate(zip_longest(*indices_by_rank)):
        for rank, index in enumerate(indices):
            if index is not None and index not in seen_indices:
                if unpadded_counts[rank] < step:
                    return None
                seen_indices.add(index)
                unpadded_counts[rank] += 1
    return unpadded_counts


def _infer_shard_from_local_indices(
    sampler: Any, local_epoch: EpochIndices, rank_info: RankInfo, dataset_size: int
) -> ShardLayout | None:
    """For a sampler that cannot be simulated as another rank: its indices must be a strided or contiguous shard."""
    rank, world_size = rank_info
    max_shard_size, indices = -(-dataset_size // world_size), local_epoch.indices
    declares_no_padding = getattr(sampler, "total_size", None) == dataset_size
    if declares_no_padding and len(set(indices)) == len(indices) <= max_shard_size:
        return None
    strided_indices, contiguous_indices = (
        range(rank, dataset_size, world_size),
        range(dataset_size)[rank * max_shard_size : (rank + 1) * max_shard_size],
    )
    for shard_indices in (strided_indices, contiguous_indices):
        if shard_indices and indices == list(shard_indices):
            return None
    if len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1)) and (indices[0] or not rank):
        return None  # It is a contiguous shard of another size.
    for shard_indices in (strided_indices, contiguous_indices):
        if (
            len(shard_indices) > 1
            and len(indices) == max_shard_size
            and indices[: len(shard_indices)] == list(shard_indices)
        ):
            return ShardLayout(
                dataset_size,
                world_size,
                len(shard_indices),
                max_shard_size,
                compute_batch_offsets(local_epoch.batch_sizes),
            )
    raise UnknownLayoutError(f"the {type(sampler).__name__} shards rows in a way that cannot be checked")
