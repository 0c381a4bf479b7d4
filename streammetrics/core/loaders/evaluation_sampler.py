"""A batch sampler that shards a data set over the ranks without padding."""

import inspect
import os
from collections.abc import Iterator, Sized
from itertools import chain, pairwise
from numbers import Integral
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, SequentialSampler

from streammetrics.core.loaders.inspection import RankInfo, get_length, get_process_rank_info

ACCELERATE_FIX = "Do not pass this DataLoader to accelerator.prepare, and move each batch to accelerator.device."
LIGHTNING_FIX = "Pass the sampler to the DataLoader as batch_sampler=, not as sampler=."
# Classes that shard the sampler they iterate over, by package and class name, each with the fix.
SHARDING_WRAPPERS = {
    ("accelerate", "BatchSamplerShard"): ACCELERATE_FIX,
    ("accelerate", "DataLoaderDispatcher"): ACCELERATE_FIX,
    ("lightning", "_DatasetSamplerWrapper"): LIGHTNING_FIX,
    ("lightning_fabric", "_DatasetSamplerWrapper"): LIGHTNING_FIX,
}


class EvaluationBatchSampler(Sampler[list[int]]):
    """A batch sampler that yields each index on exactly one rank, so that evaluation needs no `drop_padding`.

    Pass it to a `DataLoader` as `batch_sampler=`. Rank r of W gets indices r, r + W, r + 2W and so on, in order.
    Every rank gets the same number of batches, none empty or larger than `batch_size`, so a step may run collectives.
    That is impossible in two cases: `batch_size=1` with a length that W does not divide, and fewer rows than ranks.
    Then the last ranks get one batch fewer. Counts stay exact, but a step must not run a collective.

    Lightning and Fabric need no other setting. Under Accelerate, do not pass the loader to `accelerator.prepare`.

    Args:
        dataset: The loader's map-style data set. Only its length is read. Lightning and Fabric construct the sampler
            again with a `DistributedSampler` here, which gives the data set, `num_replicas` and `rank`.
        batch_size: The maximum number of rows in a batch.
        num_replicas: The number of data-parallel ranks. By default it is the world size of torch.distributed at the
            time of each use, so the sampler may be created before the process group. Without a group it is 1.
        rank: This process's index among the data-parallel ranks. Pass it together with `num_replicas`, or omit both.
        drop_last: Must be False. Lightning and Fabric pass it to every batch sampler.

    Raises:
        RuntimeError: On iteration, if a framework shards the batches a second time, or if the environment's
            `WORLD_SIZE` is over 1 and there is neither a process group nor a `rank`.

    >>> import streammetrics as sm
    >>> [list(sm.EvaluationBatchSampler(range(7), 3, num_replicas=2, rank=rank)) for rank in (0, 1)]
    [[[0, 2, 4], [6]], [[1, 3], [5]]]
    >>> from torch.utils.data import DataLoader
    >>> dataset = [10, 20, 30]
    >>> list(DataLoader(dataset, batch_sampler=sm.EvaluationBatchSampler(dataset, 2)))
    [tensor([10, 20]), tensor([30])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
    ) -> None:
        if isinstance(dataset, DistributedSampler):
            if num_replicas is None and rank is None:
                num_replicas, rank = dataset.num_replicas, dataset.rank
            dataset = dataset.dataset
        elif isinstance(dataset, SequentialSampler):  # from Lightning's predict loop
            dataset = dataset.data_source
        if isinstance(dataset, IterableDataset | DataLoader | Sampler) or get_length(dataset) is None:
            raise TypeError(
                f"dataset must be a map-style data set with a length, but got {type(dataset).__name__}. Pass the "
                "DataLoader's data set. An IterableDataset has no indices: shard it by rank in its own __iter__."
            )
        if drop_last:
            raise ValueError(f"drop_last must be False, but got {drop_last!r}. Omit it: evaluation needs every row.")
        self.dataset: Sized = dataset
        self.batch_size = _validate_integer("batch_size", batch_size, minimum=1)
        self.drop_last = False
        self._explicit_rank = _validate_rank(rank, num_replicas)

    @property
    def rank(self) -> int:
        """This process's index among the data-parallel ranks."""
        return self._resolve_rank().rank

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks."""
        return self._resolve_rank().world_size

    def _resolve_rank(self) -> RankInfo:
        if self._explicit_rank is not None:
            return self._explicit_rank
        world_size = os.environ.get("WORLD_SIZE", "")
        if world_size.isdecimal() and int(world_size) > 1 and not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"EvaluationBatchSampler has no rank: WORLD_SIZE is {world_size}, but there is no process group. Call "
                "init_process_group first, or pass num_replicas and rank. To read all rows, pass 1 and 0."
            )
        return get_process_rank_info()

    def _get_indices(self) -> range:
        return range(self.rank, len(self.dataset), self.num_replicas)

    def __len__(self) -> int:
        batch_count = -(-len(self.dataset) // (self.num_replicas * self.batch_size))
        return min(batch_count, len(self._get_indices()))

    def __iter__(self) -> Iterator[list[int]]:
        if self.num_replicas > 1:
            _reject_second_sharding()
        indices, batch_count = self._get_indices(), len(self)
        # Batches are full, as long as one row remains for each later batch.
        batch_offsets = (
            min(batch_index * self.batch_size, len(indices) - (batch_count - batch_index))
            for batch_index in range(batch_count)
        )
        return (list(indices[start:stop]) for start, stop in pairwise(chain(batch_offsets, [len(indices)])))


def _validate_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but got {value!r}.")
    return int(value)


def _validate_rank(rank: int | None, num_replicas: int | None) -> RankInfo | None:
    if rank is None and num_replicas is None:
        return None
    if rank is None or num_replicas is None:
        raise ValueError(
            f"Got num_replicas={num_replicas} and rank={rank}. Pass both, or omit both to use torch.distributed's."
        )
    num_replicas, rank = _validate_integer("num_replicas", num_replicas, 1), _validate_integer("rank", rank, 0)
    if rank >= num_replicas:
        raise ValueError(
            f"rank must be less than num_replicas={num_replicas}, but got {rank}. Pass the data-parallel rank."
        )
    return RankInfo(rank, num_replicas)


def _reject_second_sharding() -> None:
    """Raise if a wrapper shards this sampler again, which drops rows. Only the call stack shows such a wrapper."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if any(package == known_package for known_package, _ in SHARDING_WRAPPERS):
            class_name = type(frame.f_locals.get("self")).__name__
            if fix := SHARDING_WRAPPERS.get((package, class_name)):
                raise RuntimeError(
                    f"EvaluationBatchSampler yields only this rank's rows, and {package}'s {class_name} would shard "
                    f"them a second time, which loses rows. {fix}"
                )
