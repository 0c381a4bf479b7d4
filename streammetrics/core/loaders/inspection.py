"""Inspects what a sampler yields on any rank, without modifying the sampler or any random state."""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, Sampler

from streammetrics.core.padding import SAMPLER_FIX

RANK_ATTRIBUTES = ("rank", "process_index", "global_rank")
WORLD_SIZE_ATTRIBUTES = ("num_replicas", "num_processes", "world_size")
DATASET_ATTRIBUTES = ("dataset", "data_source", "lengths")
NESTED_SAMPLER_ATTRIBUTES = ("sampler", "batch_sampler")


class UnknownLayoutError(ValueError):
    def __init__(
        self,
        reason: str,
        fix: str = "If this sampler repeats no rows, do not call drop_padding.",
    ) -> None:
        super().__init__(f"drop_padding cannot tell which rows are repeats: {reason}. {fix} {SAMPLER_FIX}")
        self.reason = reason


class SamplerSimulationError(UnknownLayoutError):
    """A copy of the sampler cannot reproduce its indices."""


class RankInfo(NamedTuple):
    rank: int
    world_size: int


class EpochIndices(NamedTuple):
    """The indices that one rank's sampler yields in one epoch."""

    indices: list[int]
    batch_sizes: list[int]  # empty unless it yields batches


def get_process_rank_info() -> RankInfo:
    if dist.is_available() and dist.is_initialized():
        return RankInfo(dist.get_rank(), dist.get_world_size())
    return RankInfo(0, 1)


def get_length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def compute_batch_offsets(batch_sizes: Sequence[int]) -> Sequence[int]:
    """Return the first row index of each batch, as a range if the batches are regular."""
    batch_sizes = [size for size in batch_sizes if size]
    if batch_sizes and set(batch_sizes[:-1]) <= {batch_sizes[0]} and batch_sizes[-1] <= batch_sizes[0]:
        return range(0, sum(batch_sizes), batch_sizes[0])
    return tuple(accumulate(batch_sizes, initial=0))[:-1]


def list_nested_samplers(sampler: Any) -> list[Any]:
    """Return `sampler` and all samplers nested in it."""
    samplers = [sampler]
    for nested_sampler in samplers:
        for name, value in getattr(nested_sampler, "__dict__", {}).items():
            is_sampler = isinstance(value, Sampler) or (
                name in NESTED_SAMPLER_ATTRIBUTES and isinstance(value, Iterable)
            )
            if is_sampler and not any(value is visited for visited in samplers):
                samplers.append(value)
    return samplers


def _find_integer_attribute(nested_sampler: Any, names: Sequence[str]) -> str | None:
    return next((name for name in names if isinstance(getattr(nested_sampler, name, None), int)), None)


def get_sampler_rank_info(nested_sampler: Any) -> RankInfo | None:
    """Return the rank and world size that the attributes of `nested_sampler` declare, or None."""
    rank_attribute, world_size_attribute = (
        _find_integer_attribute(nested_sampler, RANK_ATTRIBUTES),
        _find_integer_attribute(nested_sampler, WORLD_SIZE_ATTRIBUTES),
    )
    return (
        RankInfo(getattr(nested_sampler, rank_attribute), getattr(nested_sampler, world_size_attribute))
        if rank_attribute and world_size_attribute
        else None
    )


def find_dataset_size(sampler: Any) -> int | None:
    lengths = (
        get_length(getattr(nested_sampler, name, None))
        for nested_sampler in list_nested_samplers(sampler)
        for name in DATASET_ATTRIBUTES
    )
    return next((length for length in lengths if length is not None), None)


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(device_indices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _copy_sampler(sampler: Any) -> Any:
    """Return a deep copy of `sampler` that shares its data set."""
    memo = {
        id(value): value
        for nested_sampler in list_nested_samplers(sampler)
        for name, value in getattr(nested_sampler, "__dict__", {}).items()
        if (isinstance(value, Dataset) or name in DATASET_ATTRIBUTES) and not isinstance(value, Sampler)
    }
    return copy.deepcopy(sampler, memo)


def simulate_sampler_epoch(sampler: Any, rank: int | None = None, epoch: int | None = None) -> EpochIndices:
    """Iterate over a copy of `sampler`, with `rank` and `epoch` overridden if they are given."""
    try:
        with _preserve_random_state():
            sampler_copy = _copy_sampler(sampler)
            # Another rank's shard may be longer than this one's, but an infinite sampler needs a limit.
            max_items = 2 * len(sampler) + get_process_rank_info().world_size
            if any(hasattr(nested_sampler, "load_state_dict") for nested_sampler in list_nested_samplers(sampler_copy)):
                list(
                    islice(sampler_copy, max_items)
                )  # A resumed sampler first yields the remainder of its saved epoch.
            for nested_sampler in list_nested_samplers(sampler_copy):
                if rank is not None and (name := _find_integer_attribute(nested_sampler, RANK_ATTRIBUTES)):
                    setattr(nested_sampler, name, rank)
                if epoch is not None and hasattr(nested_sampler, "set_epoch"):
                    nested_sampler.set_epoch(epoch)
            items = list(islice(sampler_copy, max_items))
        if items and isinstance(items[0], Sized) and getattr(items[0], "ndim", 1) > 0:
            return EpochIndices([int(index) for batch in items for index in batch], [len(batch) for batch in items])
        return EpochIndices([int(index) for index in items], [])
    except Exception as error:  # User code may raise any exception.
        raise SamplerSimulationError(f"a copy of the {type(sampler).__name__} could not be run ({error!r})") from error
