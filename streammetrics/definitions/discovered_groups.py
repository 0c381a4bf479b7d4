"""Any definition by discovered group, with a store for each group.

A state has a fixed number of snapshots, which merge by concatenating their tables. The states of all groups are
therefore serialized into one table, and those of equal groups are merged when it is deserialized.
"""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from streammetrics.core.definition import MetricDefinition, combine_invalid_counts
from streammetrics.core.state import (
    PLACEHOLDER_SNAPSHOT,
    State,
    StoreSnapshot,
    flatten_state,
    merge_states,
    unflatten_state,
)
from streammetrics.core.stores import Store
from streammetrics.definitions.wrappers import (
    STORE_OVERHEAD_COUNTERS,
    GroupedDefinition,
    partition_rows_by_group,
    split_batch,
)
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Name
from streammetrics.inputs.group_ids import argsort_names, parse_group_ids
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.spec import HEADER_SIZE, Array
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.grouped import DiscoveredGroups, GroupedResult

R = TypeVar("R", covariant=True)
LENGTH_BYTES = 8


def check_group_count(group_count: int, counters_per_group: int) -> None:
    max_group_count = checks.MAX_STATE_BYTES // (8 * counters_per_group)
    if group_count > max_group_count:
        raise ValueError(
            f"With this batch, groups has {group_count:,} distinct values, but the state limit of 2 GiB allows "
            f"{max_group_count:,} groups of {8 * counters_per_group:,} bytes, so the batch was not counted. "
            "compute() still has all earlier batches. Use fewer groups, or confusion_matrix=False."
        )


def _serialize_states(states: Mapping[Name, State]) -> State:
    """Return one snapshot, whose table has the length of a JSON index of the arrays, that index, and the arrays."""
    arrays_by_name = {name: list(map(to_host_array, flatten_state(state))) for name, state in states.items()}
    index = json.dumps(
        [[name, [[array.dtype.str, array.shape] for array in arrays]] for name, arrays in arrays_by_name.items()]
    ).encode()
    segments = [array.tobytes() for arrays in arrays_by_name.values() for array in arrays]
    payload = b"".join([len(index).to_bytes(LENGTH_BYTES, "little"), index, *segments]) if states else b""
    # Ranks compare only the counters and the first rows to detect equal states, so a counter has the checksum.
    counts = np.r_[np.zeros(HEADER_SIZE, np.int64), zlib.crc32(payload)]
    return [StoreSnapshot(counts, (np.frombuffer(bytearray(payload), np.uint8).reshape(-1, 1),))]


def _deserialize_states(snapshot: StoreSnapshot, template: State) -> dict[Name, State]:
    """Return each group's merged state, in sorted order. `template` is the state of an empty group."""
    payload, offset = to_host_array(snapshot.tables[0])[:, 0], 0

    def read_bytes(byte_count: int) -> Array:
        nonlocal offset
        offset += byte_count
        return payload[offset - byte_count : offset].copy()  # The copy is aligned.

    def read_array(dtype: str, shape: list[int]) -> Array:
        return read_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    states_by_name = defaultdict(list)
    while offset < len(payload):
        index_length = int.from_bytes(read_bytes(LENGTH_BYTES).tobytes(), "little")
        for name, array_formats in json.loads(read_bytes(index_length).tobytes()):
            state = unflatten_state([read_array(*array_format) for array_format in array_formats])
            state += [PLACEHOLDER_SNAPSHOT] * (len(template) - len(state))
            states_by_name[name].append(
                [
                    StoreSnapshot(counts, tables if len(counts) else empty.tables, empty.convert_to_layout)
                    for (counts, tables, _), empty in zip(state, template, strict=True)
                ]
            )
    names = list(states_by_name)
    return {names[index]: merge_states(states_by_name[names[index]]) for index in argsort_names(names)}


class StoreByGroup(Store):
    """A store of the inner definition for each group that has been seen."""

    def __init__(self, inner: MetricDefinition[Any]) -> None:
        self._inner = inner
        self.stores: dict[Name, Store] = {}

    def get_or_create_store(self, name: Name, transaction: Transaction) -> Store:
        """Return the store of group `name`. Call it at most once for each group in a transaction."""
        if (store := self.stores.get(name)) is None:
            transaction.add_operation(self.stores.__setitem__, name, store := self._inner.create_store())
        return store

    def take_snapshot(self) -> State:
        return _serialize_states({name: store.take_snapshot() for name, store in list(self.stores.items())})

    def compute_summary(self) -> State:
        return _serialize_states({name: store.compute_summary() for name, store in list(self.stores.items())})

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        if not (snapshot := next(snapshots, PLACEHOLDER_SNAPSHOT)).is_placeholder:
            for name, state in _deserialize_states(snapshot, self._inner.create_store().take_snapshot()).items():
                self.get_or_create_store(name, transaction).merge_snapshot(iter(state), transaction)

    def create_empty(self, transaction: Transaction) -> StoreByGroup:
        return StoreByGroup(self._inner)

    def get_devices(self) -> list[torch.device]:
        return [device for store in self.stores.values() for device in store.get_devices()]

    def expire_loaded_steps(self, loaded_stores: Sequence[Any], transaction: Transaction) -> None:
        for name, store in self.stores.items():
            store.expire_loaded_steps(
                [loaded_store.stores[name] for loaded_store in loaded_stores if name in loaded_store.stores],
                transaction,
            )


class DiscoveredGroupsDefinition(GroupedDefinition[R]):
    supports_graph_capture = False

    def __init__(self, inner: MetricDefinition[R]) -> None:
        super().__init__(inner, None)
        self.counter_count = inner.counter_count + STORE_OVERHEAD_COUNTERS * inner.snapshot_count  # for each group

    def create_store(self) -> StoreByGroup:
        return StoreByGroup(self.inner)

    def update_store(self, store: StoreByGroup, batch: Batch, transaction: Transaction) -> int:
        full_batch = self.inner.prepare_batch(replace(batch, groups=None))
        row_count = full_batch.row_count
        group_ids = parse_group_ids(batch.groups).select_rows(row_count, batch.get_unpadded_row_count(row_count))
        names, indices = group_ids.factorize()
        if new_group_count := sum(name not in store.stores for name in names):
            check_group_count(len(store.stores) + new_group_count, self.counter_count)
        if row_selections := [row_indices for _, row_indices in partition_rows_by_group(indices)]:
            for name, group_batch in zip(names, split_batch(full_batch, row_selections, row_count), strict=True):
                self.inner.update_store(store.get_or_create_store(name, transaction), group_batch, transaction)
        return row_count

    @cached_property
    def _empty_summary(self) -> State:
        return self.inner.create_store().compute_summary()

    def compute_result(self, state: State) -> GroupedResult[R]:
        states = _deserialize_states(state[0], self._empty_summary)
        overall = self.inner.compute_result(merge_states([self._empty_summary, *states.values()]))
        results = list(map(self.inner.compute_result, states.values()))
        return GroupedResult(overall, DiscoveredGroups(list(states)), results)

    def get_invalid_counts(self, state: State) -> list[float]:
        states = _deserialize_states(state[0], self._empty_summary) if self.strict else {}
        return combine_invalid_counts(map(self.inner.get_invalid_counts, [self._empty_summary, *states.values()]), sum)

    def get_warning(self, result: GroupedResult[R]) -> str | None:
        return self.inner.get_warning(result.overall)
