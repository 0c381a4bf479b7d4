"""Determines which rows of a loader are padding, without modifying it or importing its framework."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from streammetrics.core.loaders import accelerate, samplers
from streammetrics.core.loaders.inspection import UnknownLayoutError, get_length, get_process_rank_info
from streammetrics.core.padding import ShardLayout

__all__ = ["UnknownLayoutError", "find_shard_layout"]


def find_shard_layout(source: Any) -> ShardLayout | None:
    """Return this rank's layout of `source`, a loader or a sampler, or None if no rank is padded.

    Raises:
        UnknownLayoutError: If the world size is over 1, and the padding cannot be determined.
    """
    try:
        return _find_source_shard(source)
    except UnknownLayoutError:
        if get_process_rank_info().world_size > 1:
            raise
        return None


def _find_source_shard(source: Any) -> ShardLayout | None:
    if isinstance(source, DataLoader) or (hasattr(source, "batch_sampler") and hasattr(source, "dataset")):
        shard = _find_loader_shard(source)
        skip_batches = getattr(source, "skip_batches", 0)
        if shard and skip_batches:
            raise accelerate.create_skip_error(skip_batches)
        if shard and not getattr(source, "in_order", True) and source.num_workers > 1:
            raise UnknownLayoutError(
                f"with in_order=False, {source.num_workers} workers deliver batches in any order", "Pass in_order=True."
            )
        return shard
    if isinstance(source, Mapping) or hasattr(source, "flattened") or _is_list_of_loaders(source):
        raise UnknownLayoutError("it was given several loaders", "Call it with each loader, before iterating over it.")
    if isinstance(source, Dataset) or hasattr(source, "__getitem__") or not isinstance(source, Iterable):
        raise UnknownLayoutError(
            f"it was given a {type(source).__name__}, which is no loader or sampler", "Pass the DataLoader."
        )
    return _find_sampler_shard(source, None)


def _find_loader_shard(loader: Any) -> ShardLayout | None:
    if accelerate.is_dispatcher(loader):
        return accelerate.compute_dispatcher_shard(loader)
    if isinstance(loader.dataset, IterableDataset):
        return accelerate.compute_iterable_shard(loader)  # Only Accelerate pads an iterable data set.
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    shard = _find_sampler_shard(sampler, get_length(loader.dataset))
    return shard._replace(batch_offsets=range(shard.row_count)) if shard and not shard.batch_offsets else shard


def _find_sampler_shard(sampler: Any, dataset_size: int | None) -> ShardLayout | None:
    if accelerate.is_skip_sampler(sampler):
        shard = _find_sampler_shard(sampler.batch_sampler, dataset_size)
        if shard and sampler.skip_batches:
            raise accelerate.create_skip_error(sampler.skip_batches)
        return shard
    if accelerate.is_batch_shard(sampler):
        return accelerate.compute_batch_sampler_shard(sampler)
    return samplers.compute_sampler_shard(sampler, dataset_size)


def _is_list_of_loaders(source: Any) -> bool:
    return isinstance(source, list | tuple) and any(hasattr(item, "sampler") for item in source[:1])
