"""Grouped and windowed curves, which queue rows before moving them to per-group or per-step stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from streammetrics.core import queues
from streammetrics.core.queues import QueuedRingBufferStore, RowQueue
from streammetrics.core.state import State, StoreSnapshot, merge_snapshots
from streammetrics.core.stores import CompositeStore, Store
from streammetrics.definitions.curves import CurvesDefinition
from streammetrics.definitions.wrappers import PartitionedGroups, WindowDefinition, partition_rows_by_group
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes
from streammetrics.kernels import convert_for_ranking, get_backend_name
from streammetrics.kernels.counter_view import Values, get_invalid_counts
from streammetrics.kernels.devices import CPU, concatenate_rows, get_device, to_host_array, use_stream
from streammetrics.kernels.row_buffer import GroupedRowBuffer, RowChunk
from streammetrics.kernels.spec import FLOAT64_FLAG, HEADER_SIZE, INVALID_COUNTER_COUNT, INVALID_TARGET, WEIGHTED_FLAG
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.curves import CurvesResult

T = TypeVar("T")
MAX_QUEUED_BATCH_SCORES = 2**16  # From this many scores on the CPU, the overhead of a separate store is negligible.


def _find_queueing_device(inner: CurvesDefinition, batch: Batch) -> torch.device | None:
    """Return the device of `batch` if it can be queued, or None.

    A queue has a single header, so it accepts only one sample per row.
    """
    preds, target = batch.preds, batch.target
    for value in (preds, target):
        if not (type(value) is Tensor or (type(value) is np.ndarray and value.dtype != object)):
            return None
    if not (preds.ndim and 1 <= target.ndim <= 2 and preds.shape[0] == target.shape[0]):
        return None
    if not inner.strict or math.prod(target.shape[1:]) != (inner.dispatcher.spec.columns or 1):
        return None
    device = get_device(target) if get_device(preds) == CPU else preds.device
    return None if get_backend_name(device) == "portable" else device


def _make_snapshot(
    inner: CurvesDefinition, tables: Sequence[Values], convert_table: Callable[[Values], Values]
) -> StoreSnapshot:
    scores, truth, weight = map(convert_table, inner.to_one_vs_rest(tables))
    header = np.zeros(HEADER_SIZE, np.float64 if weight.shape[1] else np.int64)
    header[FLOAT64_FLAG], header[WEIGHTED_FLAG] = scores.itemsize == 8, weight.shape[1] > 0
    return StoreSnapshot(header, (scores, truth, weight), inner.convert_to_layout)


def _read_segments(
    segments: list[tuple[RowChunk, list[Values]]], read_tables: Callable[[Sequence[Values]], T], concatenates: bool
) -> Iterator[T]:
    """Call `read_tables` on each segment, on its chunk's stream.

    `concatenates` first joins adjacent segments that have the same row format, device and stream.
    """
    for (_, (_, stream)), adjacent_segments in groupby(
        segments, lambda segment: (segment[0].row_format, segment[0].device_and_stream)
    ):
        with use_stream(stream):
            tables = [segment[1] for segment in adjacent_segments]
            values = list(
                map(read_tables, [list(map(concatenate_rows, zip(*tables, strict=True)))] if concatenates else tables)
            )
            if stream is not None:
                stream.synchronize()  # The caller may be on another stream.
        yield from values


class QueuedGroups(RowQueue, GroupedRowBuffer, CompositeStore):
    """The stores of `PartitionedGroups`, with a queue of rows that are tagged with their group."""

    PRESERVES_ORDER = False

    def __init__(self, definition: GroupedCurvesDefinition) -> None:
        GroupedRowBuffer.__init__(self, queues.MAX_QUEUED_BYTES)
        CompositeStore.__init__(self, PartitionedGroups.create_store(definition).stores)
        self._definition = definition

    def handle_new_chunk(self, transaction: Transaction) -> None:
        if self.remaining_bytes < 0:
            transaction.add_post_commit_hook(self.flush_buffer)

    def _split_by_group(self, convert_table: Callable[[Values], Values]) -> Iterator[tuple[int, StoreSnapshot]]:
        def split_tables(tables: Sequence[Values]) -> list[tuple[int, StoreSnapshot]]:
            snapshot = _make_snapshot(self._definition.inner, tables[:-1], convert_table)
            return [
                (group, _take_rows(snapshot, row_indices))
                for group, row_indices in partition_rows_by_group(convert_table(tables[-1]))
            ]

        segments = [
            (chunk, [table[: chunk.used_row_count] for table in (*chunk.tables, chunk.group_indices)])
            for chunk in self.chunks
            if chunk.used_row_count
        ]
        return chain.from_iterable(_read_segments(segments, split_tables, concatenates=True))

    def _flush_rows(self, transaction: Transaction) -> None:
        for group, snapshot in self._split_by_group(convert_for_ranking):
            self.stores[1 + group].merge_snapshot(iter([snapshot]), transaction)

    def _add_queued_rows(self, state: State, convert_table: Callable[[Values], Values]) -> State:
        get_invalid_counts(state[0].counts)[:] += get_invalid_counts(self.header.compute_total()).astype(
            state[0].counts.dtype
        )
        for group, snapshot in self._split_by_group(convert_table):
            state[1 + group] = merge_snapshots([state[1 + group], snapshot])
        return state

    def take_snapshot(self) -> State:
        return self._add_queued_rows(super().take_snapshot(), to_host_array)

    def compute_summary(self) -> State:
        return self._add_queued_rows(CompositeStore.compute_summary(self), convert_for_ranking)

    def create_empty(self, transaction: Transaction) -> QueuedGroups:
        return self.prepare_successor(QueuedGroups(self._definition))


def _take_rows(snapshot: StoreSnapshot, row_indices: Values) -> StoreSnapshot:
    tables = [
        table[row_indices] if isinstance(table, Tensor) else table.take(row_indices, 0) for table in snapshot.tables
    ]
    return StoreSnapshot(snapshot.counts, tuple(tables), snapshot.convert_to_layout)


class GroupedCurvesDefinition(PartitionedGroups[CurvesResult]):
    inner: CurvesDefinition

    def __init__(self, inner: CurvesDefinition, groups: Classes) -> None:
        super().__init__(inner, groups)
        spec, self.supports_fast_path = replace(inner.dispatcher.spec, groups=groups.to_labels()), inner.strict
        self._append_dispatcher = self.fast_path_dispatcher = inner.dispatcher.create_variant(
            spec=spec, group_names=groups
        )

    def create_store(self) -> QueuedGroups:
        return QueuedGroups(self)

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        if device := _find_queueing_device(self.inner, batch):
            if device != CPU:  # A flush synchronizes with the device, so it should be rare.
                store.max_bytes = max(queues.MAX_QUEUED_BYTES, self.inner.max_bytes)
            return self._append_dispatcher.dispatch_batch(store, batch, transaction)
        row_count = super().update_store(store, batch, transaction)
        batch.context.fast_path = None  # That fast path would update only one group's store.
        return row_count


class QueuedSteps(QueuedRingBufferStore):
    """The ring buffer store of `CurvesWindowDefinition`."""

    def __init__(self, inner: CurvesDefinition, length: int) -> None:
        super().__init__(inner.create_store, length)
        self._inner = inner

    def _make_snapshots(self, by_batch: bool, convert_table: Callable[[Values], Values]) -> list[StoreSnapshot]:
        """Return snapshots of the unexpired batches: one per batch if `by_batch`, otherwise as few as possible."""
        has_invalid_samples = get_invalid_counts(self.header.compute_total()).any()

        def make_snapshot(tables: Sequence[Values]) -> StoreSnapshot:
            snapshot = _make_snapshot(self._inner, tables, convert_table)
            for invalid_index in range(
                INVALID_COUNTER_COUNT if has_invalid_samples else 0
            ):  # The header includes expired batches.
                snapshot.counts[invalid_index] = int((tables[1] == INVALID_TARGET - invalid_index).sum())
            return snapshot

        segments = [
            (chunk, [table[first_row:end] for table in chunk.tables])
            for chunk, start, end_offsets in self._iterate_unexpired_rows()
            for first_row, end in pairwise([start, *(end_offsets if by_batch else end_offsets[-1:]).tolist()])
        ]
        return list(_read_segments(segments, make_snapshot, concatenates=not by_batch))

    def _make_queued_steps(self) -> list[Store]:
        steps, transaction = [], Transaction()
        for snapshot in self._make_snapshots(True, convert_for_ranking):
            steps.append(step := self._create_store())
            step.merge_snapshot(iter([snapshot]), transaction)
        transaction.commit()
        return steps

    def compute_summary(self) -> State:
        queued_snapshots, older_steps = self._make_snapshots(False, convert_for_ranking), self._get_older_steps()
        return [
            merge_snapshots(
                self._summarize_steps(older_steps) + queued_snapshots
                if older_steps or not queued_snapshots
                else queued_snapshots
            )
        ]

    def create_empty(self, transaction: Transaction) -> QueuedSteps:
        return self.prepare_successor(QueuedSteps(self._inner, self._length))


class CurvesWindowDefinition(WindowDefinition[CurvesResult]):
    inner: CurvesDefinition

    def __init__(self, inner: CurvesDefinition, batch_count: int) -> None:
        super().__init__(inner, batch_count)
        self.supports_fast_path, self.fast_path_dispatcher = inner.strict, inner.dispatcher

    def create_store(self) -> QueuedSteps:
        return QueuedSteps(self.inner, self._length)

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        if device := _find_queueing_device(self.inner, batch):
            # A step with its own store is binned above `max_bytes`, whereas a queue stores every score.
            max_scores = (
                MAX_QUEUED_BATCH_SCORES if device == CPU else max(MAX_QUEUED_BATCH_SCORES, self.inner.max_bytes // 8)
            )
            # A batch of only sampler padding has no rows to queue, but still counts as a step.
            is_step_without_rows = len(batch.target) and not batch.get_unpadded_row_count(len(batch.target))
            if math.prod(batch.preds.shape) < max_scores and not is_step_without_rows:
                return self.inner.dispatcher.dispatch_batch(store, batch, transaction)
        store.flush_buffer()
        return super().update_store(store, batch, transaction)
