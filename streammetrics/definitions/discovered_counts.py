"""Classifiers by discovered group. Each group gets an index, and `FusedGroups` counts all of them in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import torch

from streammetrics.core.state import PLACEHOLDER_SNAPSHOT, SnapshotLayout, State, StoreSnapshot
from streammetrics.core.stores import CounterStore, Store
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.definitions.discovered_groups import check_group_count
from streammetrics.definitions.wrappers import FusedGroups, GroupedDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes, Name
from streammetrics.inputs.group_ids import GroupIds, argsort_names, parse_group_ids
from streammetrics.inputs.ids import decode_names, encode_names
from streammetrics.kernels.counter_view import get_body, get_header
from streammetrics.kernels.devices import convert_dtype, to_host_array
from streammetrics.kernels.spec import HEADER_SIZE, Array
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.grouped import DiscoveredGroups, GroupedResult

R = TypeVar("R", covariant=True)
NAME_OVERHEAD_COUNTERS = 16  # the memory of a group's name and dict entry, in counters


def _convert_to_layout(snapshot: StoreSnapshot, layout: SnapshotLayout) -> StoreSnapshot:
    return snapshot._replace(tables=(convert_dtype(snapshot.tables[0], np.dtype(layout.dtype).name),))


def _merge_equal_groups(state: State) -> tuple[list[Name], Array]:
    """Return the sorted groups of a `GroupCounterStore`'s state, and the summed body of each."""
    bodies, names = to_host_array(state[0].tables[0]), decode_names(to_host_array(state[1].tables[0]))
    order = argsort_names(names)
    sorted_names = np.array(names, object)[order]
    starts = np.flatnonzero(np.r_[True, sorted_names[1:] != sorted_names[:-1]][: len(names)])
    bodies = bodies[order] if len(starts) == len(names) else np.add.reduceat(bodies[order], starts)
    return sorted_names[starts].tolist(), bodies


class GroupCounterStore(Store):
    """A body of counters for each of `capacity` group indices. Its snapshots have each group's body and name."""

    def __init__(self, body_size: int) -> None:
        self._body_size, self.capacity = body_size, 0
        self.counters = CounterStore(HEADER_SIZE)
        self.index_by_name: dict[Name, int] = {}

    def reserve_groups(
        self, names: list[Name], transaction: Transaction, is_limited: bool
    ) -> tuple[Array, CounterStore, int]:
        """Return the index of each of the distinct `names`, and the counters and capacity after `transaction`."""
        indices = np.fromiter(map(self.index_by_name.get, names, repeat(-1)), np.int64, len(names))
        if not len(new_name_indices := np.flatnonzero(indices < 0)):
            return indices, self.counters, self.capacity
        new_indices = range(len(self.index_by_name), group_count := len(self.index_by_name) + len(new_name_indices))
        if is_limited:
            check_group_count(group_count, self._body_size + NAME_OVERHEAD_COUNTERS)
        indices[new_name_indices] = new_indices
        new_names = map(names.__getitem__, new_name_indices.tolist())
        transaction.add_operation(self.index_by_name.update, dict(zip(new_names, new_indices, strict=True)))
        if group_count <= self.capacity:
            return indices, self.counters, self.capacity
        capacity = max(group_count, min(1 << group_count.bit_length(), checks.MAX_STATE_BYTES // (8 * self._body_size)))
        counters, counts = CounterStore(HEADER_SIZE + capacity * self._body_size), self.counters.compute_total()
        (counters.floats if counts.dtype == np.float64 else counters.integers)[: len(counts)] = counts
        transaction.add_assignment(self, "counters", counters)
        transaction.add_assignment(self, "capacity", capacity)
        return indices, counters, capacity

    def take_snapshot(self) -> State:
        counts, names = self.counters.compute_total(), list(self.index_by_name)
        bodies = get_body(counts).reshape(-1, self._body_size)[: len(names)]
        return [
            StoreSnapshot(get_header(counts), (bodies,), _convert_to_layout),
            StoreSnapshot(np.zeros(HEADER_SIZE, np.int64), (encode_names(names).copy(),)),
        ]

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        state = [next(snapshots, PLACEHOLDER_SNAPSHOT) for _ in range(2)]
        if not state[0].is_placeholder:
            names, bodies = _merge_equal_groups(state)
            indices, counters, _ = self.reserve_groups(names, transaction, is_limited=False)
            counts = np.zeros(counters.size, bodies.dtype)
            get_header(counts)[:], get_body(counts).reshape(-1, self._body_size)[indices] = state[0].counts, bodies
            counters.add_counts(counts, transaction)

    def create_empty(self, transaction: Transaction) -> GroupCounterStore:
        return GroupCounterStore(self._body_size)

    def get_devices(self) -> list[torch.device]:
        return self.counters.get_devices()


class DiscoveredCountsDefinition(GroupedDefinition[R]):
    inner: ClassifierDefinition[Any]
    supports_graph_capture, snapshot_count = False, 2

    def __init__(self, inner: ClassifierDefinition[Any]) -> None:
        super().__init__(inner, None)
        self.counter_count = inner.counter_count  # for each group
        self._fused_by_capacity: dict[int, FusedGroups[R]] = {}

    def create_store(self) -> GroupCounterStore:
        return GroupCounterStore(self.inner.dispatcher.spec.body_size)

    def update_store(self, store: GroupCounterStore, batch: Batch, transaction: Transaction) -> int:
        values, all_names = parse_group_ids(batch.groups)
        # A group that occurs only in padding rows is not added. The kernels skip those rows.
        row_values = values if values.ndim else values.reshape(1)
        unpadded_rows = slice(batch.get_unpadded_row_count(len(values) if values.ndim else batch.row_count))
        names, name_indices = GroupIds(row_values[unpadded_rows], all_names).factorize()
        indices, counters, capacity = store.reserve_groups(names, transaction, is_limited=True)
        group_indices = np.zeros(tuple(row_values.shape), np.int64)
        group_indices[unpadded_rows] = indices[name_indices]
        if not capacity:  # There is nothing to count, but the kernels validate the shapes.
            counters, capacity = CounterStore(self.inner.counter_count), 1
        if capacity not in self._fused_by_capacity:
            self._fused_by_capacity[capacity] = FusedGroups(self.inner, Classes(capacity, min_count=1))
        indexed_batch = replace(batch, groups=torch.from_numpy(group_indices).view(values.shape))
        row_count = self._fused_by_capacity[capacity].update_store(counters, indexed_batch, transaction)
        batch.context.fast_path = None  # It would read the groups as indices.
        return row_count

    def compute_result(self, state: State) -> GroupedResult[R]:
        names, bodies = _merge_equal_groups(state)
        overall = self.inner.make_result(np.concatenate([state[0].counts, bodies.sum(0)]))
        return GroupedResult(overall, DiscoveredGroups(names), bodies)
