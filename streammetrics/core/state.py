"""An accumulator's state as plain arrays, and the functions that merge states."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import concatenate_rows, to_host_array
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_COUNTER_COUNT, Array

T = TypeVar("T")
FLOATING_FLAG_BIT = 0  # a bit index in `SnapshotLayout.flags`. Each other bit has the index of a flag in the header.


class SnapshotLayout(NamedTuple):
    """The sizes and flags that all snapshots in a merge must be converted to before they are added."""

    counter_count: int = 0
    row_count: int = 0
    flags: int = 0

    @classmethod
    def from_layouts(cls, layouts: Iterable[SnapshotLayout]) -> SnapshotLayout:
        max_counter_count = total_row_count = merged_flags = 0
        for counter_count, row_count, flags in layouts:
            max_counter_count, total_row_count, merged_flags = (
                max(max_counter_count, counter_count),
                total_row_count + row_count,
                merged_flags | flags,
            )
        return cls(max_counter_count, total_row_count, merged_flags)

    def has_flag(self, bit: int) -> bool:
        return bool((self.flags >> bit) & 1)

    @property
    def dtype(self) -> type:
        return np.float64 if self.has_flag(FLOATING_FLAG_BIT) else np.int64


def keep_layout(snapshot: StoreSnapshot, layout: SnapshotLayout) -> StoreSnapshot:
    return snapshot


class StoreSnapshot(NamedTuple):
    """The contents of one store. Without counters, it is a placeholder for a store that was never allocated."""

    counts: Array  # merged by addition; they start with the kernels' header
    tables: tuple[Values, ...] = ()  # merged by concatenation; in a summary they may be on a device
    convert_to_layout: Callable[[StoreSnapshot, SnapshotLayout], StoreSnapshot] = (
        keep_layout  # to the shapes and dtypes of a merge
    )

    @property
    def is_placeholder(self) -> bool:
        return not len(self.counts)

    @property
    def layout(self) -> SnapshotLayout:
        flags = (self.counts.dtype.kind == "f") << FLOATING_FLAG_BIT
        for counter_index, flag in enumerate(
            self.counts[INVALID_COUNTER_COUNT:HEADER_SIZE].tolist(), INVALID_COUNTER_COUNT
        ):
            flags |= bool(flag) << counter_index
        return SnapshotLayout(len(self.counts), len(self.tables[0]) if self.tables else 0, flags)

    def to_host(self) -> StoreSnapshot:
        return self._replace(tables=tuple(map(to_host_array, self.tables))) if self.tables else self

    def to_placeholder(self) -> StoreSnapshot:
        return self._replace(counts=PLACEHOLDER_SNAPSHOT.counts)


PLACEHOLDER_SNAPSHOT = StoreSnapshot(np.zeros(0, np.int64))
# The snapshots of a store and of its nested stores, in an order that the settings determine.
State: TypeAlias = list[StoreSnapshot]


def merge_snapshots(snapshots: Sequence[StoreSnapshot], layout: SnapshotLayout | None = None) -> StoreSnapshot:
    """Sum the counters and concatenate the tables, in `layout`, which defaults to the merged layout of `snapshots`."""
    if layout is None and len(snapshots) == 1 and not snapshots[0].is_placeholder:
        return snapshots[0].convert_to_layout(snapshots[0], snapshots[0].layout)
    if layout is None and not any(
        snapshot.tables or len(snapshot.counts) != len(snapshots[0].counts) for snapshot in snapshots
    ):
        return snapshots[0]._replace(counts=sum((snapshot.counts for snapshot in snapshots[1:]), snapshots[0].counts))
    layout = layout or SnapshotLayout.from_layouts(snapshot.layout for snapshot in snapshots)
    if not layout.counter_count:
        return snapshots[0]
    convert_to_layout = snapshots[0].convert_to_layout
    empty_snapshot = snapshots[0]._replace(counts=np.zeros(HEADER_SIZE, np.int64))
    converted_snapshots = [
        convert_to_layout(snapshot, layout)
        for snapshot in [snapshot for snapshot in snapshots if not snapshot.is_placeholder] or [empty_snapshot]
    ]
    counts: Array = np.zeros(max(layout.counter_count, len(converted_snapshots[0].counts)), layout.dtype)
    for snapshot in converted_snapshots:
        counts[: len(snapshot.counts)] += snapshot.counts
    tables = zip(*(snapshot.tables for snapshot in converted_snapshots), strict=True)
    return StoreSnapshot(
        counts,
        tuple(map(concatenate_rows, tables)) if len(converted_snapshots) > 1 else converted_snapshots[0].tables,
        convert_to_layout,
    )


def merge_states(states: Sequence[State]) -> State:
    return states[0] if len(states) == 1 else [merge_snapshots(snapshots) for snapshots in zip(*states, strict=True)]


def flatten_state(state: State) -> list[Array]:
    """Return each snapshot's counters followed by its tables. Trailing placeholders are omitted."""
    while state and state[-1].is_placeholder:
        state = state[
            : max((index + 1 for index, snapshot in enumerate(state) if not snapshot.is_placeholder), default=0)
        ]
    return [
        array
        for snapshot in state
        for array in ((snapshot.counts,) if snapshot.is_placeholder else (snapshot.counts, *snapshot.tables))
    ]


def unflatten_state(arrays: Iterable[Array]) -> State:
    """The inverse of `flatten_state`."""
    state: State = []
    for array in arrays:
        if array.ndim == 1:
            state.append(StoreSnapshot(array))
        else:
            state[-1] = StoreSnapshot(state[-1].counts, (*state[-1].tables, array))
    return state


def compute_checksum(arrays: Iterable[Array], checksum: int = 0) -> int:
    for array in arrays:
        checksum = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum) if array.size else checksum
    return checksum


# Not from `random` or torch, whose seeds are often the same on every rank.
_INTERPRETER_ID = int.from_bytes(os.urandom(7), "little")
_id_counter = itertools.count()


def get_process_id() -> int:
    return _INTERPRETER_ID + os.getpid()  # A forked child inherits the random term.


def generate_state_id() -> int:
    return hash((get_process_id(), next(_id_counter))) % 2**56 + 1


@dataclass(frozen=True)
class LoadedTotal(Generic[T]):
    """A total from a checkpoint. Other processes may hold it too, and it must be counted once."""

    contents: T
    total_id: int
    process_id: int  # of the process that loaded it


def find_new_total_indices(known_ids: Iterable[int], incoming_ids: Sequence[int]) -> list[int]:
    """Return the indices of `incoming_ids`, another process's loaded totals, that `known_ids` does not match.

    A process that holds a total twice has merged it deliberately, so it counts twice.
    """
    unmatched_ids, new_indices = list(known_ids), []
    for index, total_id in enumerate(incoming_ids):
        if total_id in unmatched_ids:
            unmatched_ids.remove(total_id)
        else:
            new_indices.append(index)
    return new_indices


TARGET_ENCODINGS = (None, False, True)  # the values of `one_hot`, which are serialized by index


class LocalSnapshot(NamedTuple):
    """A snapshot of one `LocalState`."""

    local: State
    loaded_totals: Sequence[LoadedTotal[State]]
    state_id: int
    progress: tuple[int, ...]
    one_hot: bool | None

    def compute_total(self) -> State:
        return (
            merge_states([*(loaded_total.contents for loaded_total in self.loaded_totals), self.local])
            if self.loaded_totals
            else self.local
        )
