"""The layout of a sampler's padding, and an accumulator's progress through the epoch."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from streammetrics.kernels.spec import NO_LIMIT
from streammetrics.kernels.transaction import Transaction

UNEVEN = -1
MIN_VERIFIED_BATCHES = 16  # Masked rows can be a multiple of the batch size by chance, but not this many times.
UNMATCHED = -1  # the saved batch count of an epoch in which an update did not match its batch
SAMPLER_FIX = (
    "DataLoader(dataset, batch_sampler=sm.EvaluationBatchSampler(dataset, batch_size)) repeats no rows, and needs "
    "no drop_padding."
)
OVERRUN_MESSAGE = (
    "A rank counted more rows than its sampler yields, or updates that are not its loader's batches, so drop_padding "
    "could not tell which rows were repeats. Call reset() between epochs, and give update() each batch once. To "
    "flatten rows, give drop_padding the DataLoader and not its sampler. To mask them, use ignore_index or weight. "
    + SAMPLER_FIX
)
UNDETECTED_PADDING_MESSAGE = (
    "{name} may have counted rows that the sampler repeats to even out the ranks, because it could not tell them "
    "from real ones. Before compute(), update it once with every batch, with a value for every row, whole or "
    'flattened. To mask rows, use ignore_index or weight. For a loss, use reduction="none". ' + SAMPLER_FIX
)


class ShardLayout(NamedTuple):
    """One rank's shard of an epoch in which at least one rank is padded."""

    dataset_size: int
    world_size: int
    unpadded_row_count: int  # rows of this rank that precede its padding
    row_count: int  # rows of this rank, including padding
    batch_offsets: Sequence[int] = ()  # the first row of each batch, if the batches are known

    def get_batch_offset(self, batch_index: int) -> int:
        return self.batch_offsets[batch_index] if batch_index < len(self.batch_offsets) else self.row_count

    def get_batch_size(self, batch_index: int) -> int:
        return self.get_batch_offset(batch_index + 1) - self.get_batch_offset(batch_index)

    def get_unpadded_batch_size(self, batch_index: int) -> int:
        return max(
            0, min(self.get_batch_size(batch_index), self.unpadded_row_count - self.get_batch_offset(batch_index))
        )

    @property
    def unpadded_batch_count(self) -> int:
        """The number of batches before the first padded one."""
        return (
            len(self.batch_offsets)
            if self.unpadded_row_count >= self.row_count
            else bisect_right(self.batch_offsets, self.unpadded_row_count) - 1
        )


ProgressCounters = ctypes.c_int64 * 4  # the progress record of `kernels.spec`: rows, batches and the limit of each


class EpochProgress:
    """The rows and batches that this rank has consumed since the last reset.

    With a loader, the progress is *aligned* while each update has been the next batch, whole or flattened, and the
    batch count locates the padding. After any other update it is *unmatched*, and every row is counted. With only a
    sampler, or with saved progress that has no batch count, the row count locates the padding.

    A fast path advances the counters itself, up to the limits stored in the same array.
    """

    __slots__ = (
        "_counters",
        "_has_overrun",
        "_is_aligned",
        "_is_unmatched",
        "_is_unpadded",
        "_is_watched",
        "_resumed_sharding",
        "address",
        "shard",
    )

    def __init__(
        self,
        shard: ShardLayout | None = None,
        row_count: int = 0,
        batch_count: int = 0,
        resumed_sharding: tuple[int, int] | None = None,
    ) -> None:
        self.shard, self._resumed_sharding = shard, resumed_sharding  # (dataset_size, world_size) when saved
        self._is_aligned = bool(shard and shard.batch_offsets) and (batch_count > 0 or row_count == 0)
        self._is_unmatched = shard is not None and batch_count == UNMATCHED
        self._has_overrun = False  # It became unmatched after rows were dropped, or after the last batch.
        self._is_unpadded = False  # The loader is known to have no padding.
        self._is_watched = False
        limit = 0 if shard else NO_LIMIT  # The first update computes the limits.
        self._counters = ProgressCounters(row_count, batch_count, limit, limit)
        self.address = ctypes.addressof(self._counters)

    @property
    def row_count(self) -> int:
        return self._counters[0]

    @property
    def batch_count(self) -> int:
        return self._counters[1]

    @property
    def sharding(self) -> tuple[int, int]:
        return self._resumed_sharding or (self.shard[:2] if self.shard else (0, 0))

    @property
    def has_overrun(self) -> bool:
        shard = self.shard
        if shard is None or self.sharding != shard[:2]:
            return False
        return self._has_overrun if self._is_aligned or self._is_unmatched else self.row_count > shard.row_count

    @property
    def may_include_padding(self) -> bool:
        """Whether padding may have been counted. An epoch that skipped a batch looks like an incomplete one."""
        shard = self.shard
        if (
            shard is None
            or shard.unpadded_row_count >= shard.row_count
            or self.sharding != shard[:2]
            or self.has_overrun
        ):
            return False
        row_count, _, _, batch_count = self.to_tuple()
        return batch_count == UNMATCHED or 0 < row_count < shard.row_count

    def _is_next_batch_aligned(self, shard: ShardLayout, row_count: int) -> bool:
        if (
            not self._is_aligned
            or self.batch_count >= len(shard.batch_offsets)
            or self.row_count < shard.get_batch_offset(self.batch_count)
        ):
            return False
        if isinstance(shard.batch_offsets, range) and self.row_count % shard.batch_offsets.step:
            return False
        return row_count % shard.get_batch_size(self.batch_count) == 0

    def count_unpadded_rows(self, row_count: int) -> int:
        """Return how many of the next batch's `row_count` rows precede the padding."""
        shard = self.shard
        assert shard
        if self.sharding != shard[:2]:
            raise ValueError(
                f"Cannot resume drop_padding: {_describe_sharding(*self.sharding)}, but the sampler has "
                f"dataset_size={shard.dataset_size:,} and world_size={shard.world_size}. "
                "Call reset() and restart the epoch, or resume with the original sampler."
            )
        if self._is_next_batch_aligned(shard, row_count):
            return row_count // shard.get_batch_size(self.batch_count) * shard.get_unpadded_batch_size(self.batch_count)
        return (
            row_count
            if self._is_aligned or self._is_unmatched
            else max(0, min(row_count, shard.unpadded_row_count - self.row_count))
        )

    def advance_counters(self, row_count: int, transaction: Transaction) -> None:
        if not row_count:
            return
        shard, consumed_row_count, batch_count = self.shard, self.row_count + row_count, self.batch_count + 1
        if shard is None:
            limits = NO_LIMIT, 0 if self._is_watched else NO_LIMIT
        elif not self._is_aligned:
            limits = NO_LIMIT if self._is_unmatched else shard.unpadded_row_count, NO_LIMIT
        elif not self._is_next_batch_aligned(shard, row_count):
            transaction.add_assignment(self, "_is_aligned", False)
            transaction.add_assignment(self, "_is_unmatched", True)
            transaction.add_assignment(
                self,
                "_has_overrun",
                self.batch_count > shard.unpadded_batch_count or self.batch_count >= len(shard.batch_offsets),
            )
            limits = NO_LIMIT, NO_LIMIT
        elif consumed_row_count == shard.get_batch_offset(batch_count):
            limits = shard.unpadded_row_count, shard.unpadded_batch_count
        else:  # The rows are flattened.
            limits = NO_LIMIT, shard.unpadded_batch_count if batch_count >= MIN_VERIFIED_BATCHES else 0
        transaction.add_operation(self._counters.__setitem__, slice(None), (consumed_row_count, batch_count, *limits))

    def set_watched(self, is_watched: bool) -> None:
        """Disable fast paths while `is_watched`, even across resets. It has no effect if there is a shard."""
        if self.shard is None:
            self._is_watched = is_watched
            self._counters[3] = 0 if is_watched else NO_LIMIT

    def copy_with_shard(self, shard: ShardLayout | None) -> EpochProgress:
        """Return the progress after `drop_padding` sets `shard`, which is None for a loader without padding."""
        if shard is None:
            progress = EpochProgress(None, self.row_count, self.batch_count)
            progress._is_unpadded = True
            return progress
        row_count, dataset_size, world_size, batch_count = self.to_tuple()
        previous_shard = shard if self._resumed_sharding else self.shard
        if batch_count == UNMATCHED:
            is_epoch_complete = False  # compute() still has to warn.
        elif previous_shard and world_size > 0:
            is_epoch_complete = row_count == (
                previous_shard.row_count
                if previous_shard[:2] == (dataset_size, world_size)
                else -(-dataset_size // world_size)
            )
        else:
            is_epoch_complete = self._is_unpadded
        return (
            EpochProgress(shard)
            if is_epoch_complete
            else EpochProgress(shard, row_count, batch_count, self._resumed_sharding)
        )

    def create_restarted_copy(self) -> EpochProgress:
        progress = EpochProgress(self.shard)
        progress._is_unpadded = self._is_unpadded
        if self._is_watched:
            progress.set_watched(True)
        return progress

    def to_tuple(self) -> tuple[int, ...]:
        """Return (row_count, dataset_size, world_size, batch_count), which is equal on ranks with equal progress."""
        shard = self.shard
        if shard is None or self.sharding != shard[:2]:
            return self.row_count, *self.sharding, self.batch_count
        if self._is_aligned and self.row_count >= shard.get_batch_offset(self.batch_count):
            return shard.get_batch_offset(self.batch_count), *self.sharding, self.batch_count
        return self.row_count, *self.sharding, UNMATCHED if self._is_aligned or self._is_unmatched else 0

    def create_resumed_copy(
        self, row_count: int, dataset_size: int, world_size: int, batch_count: int = 0
    ) -> EpochProgress:
        """Return the progress that `to_tuple` encoded. Format 1 has no `batch_count`."""
        return EpochProgress(self.shard, row_count, batch_count, (dataset_size, world_size) if row_count else None)

    def __copy__(self) -> EpochProgress:
        progress = EpochProgress(self.shard, self.row_count, self.batch_count, self._resumed_sharding)
        progress._is_aligned, progress._is_unpadded = self._is_aligned, self._is_unpadded
        progress._is_unmatched, progress._has_overrun = self._is_unmatched, self._has_overrun
        return progress


def merge_progress(progress_by_rank: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the progress to save with a total: the common value, or `UNEVEN` sizes if the ranks differ."""
    return progress_by_rank[0] if len(set(progress_by_rank)) == 1 else (1, UNEVEN, UNEVEN, 0)


def _describe_sharding(dataset_size: int, world_size: int) -> str:
    if world_size <= 0:
        return "the state was saved without drop_padding, or after the ranks had consumed different row counts"
    return f"the state was saved with dataset_size={dataset_size:,} and world_size={world_size}"
