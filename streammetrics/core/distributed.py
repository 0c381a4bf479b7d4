"""Sums of states over a process group, in at most three collectives.

Each rank first all-gathers a header of `HEADER_INT64_COUNT` int64 values that describes its state. If the counters fit
in the header, no second collective runs. Metadata that does not fit takes one more collective, and the counters and
rows take the last.
"""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from streammetrics.core import duplicates
from streammetrics.core.local_state import ENCODING_CONFLICT_MESSAGE, LocalState
from streammetrics.core.padding import merge_progress
from streammetrics.core.settings import Settings
from streammetrics.core.state import (
    FLOATING_FLAG_BIT,
    TARGET_ENCODINGS,
    LocalSnapshot,
    SnapshotLayout,
    StoreSnapshot,
    find_new_total_indices,
    merge_snapshots,
)
from streammetrics.core.topology import DECLARED_REPLICA, Group, ReplicaSignature, find_redundant_ranks, group_ranks
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import to_host_array, to_tensor
from streammetrics.kernels.spec import Array

SYNC_WARNING_TIMEOUT_SECONDS = 30.0
SYNC_TIMEOUT_MESSAGE = (
    "streammetrics has waited %.0f s for the other ranks. Every rank must call compute() or "
    "state_dict(), in the same order; to read one rank alone, pass sync=False."
)
DUPLICATE_RANK_STATE_MESSAGE = (
    "Ranks {ranks} loaded a state_dict that holds only the counts of rank {saved_rank}, so the total would be wrong. "
    "Call reset() to start from zero. To save the total, call state_dict() inside metric.sync_context() on every rank."
)
HEADER_INT64_COUNT = 256  # independent of the settings, since unequal sizes would abort the collective
HEADER_PREFIX_INT64_COUNT = 2  # int64 values: the settings digest and the metadata length
MAX_GATHERED_INT64_COUNT = 2**18  # over all ranks. An all-reduce sends less, but in twice as many rounds.


class RankMetadata(NamedTuple):
    """The description of one `LocalSnapshot` that a rank sends before its counters."""

    state_id: int
    signature: ReplicaSignature
    shard_id: int
    loaded_state_rank: int
    one_hot: bool | None
    progress: tuple[int, ...]
    local_layouts: list[SnapshotLayout]
    loaded_layouts: list[tuple[int, list[SnapshotLayout]]]  # the ID and layouts of each loaded total

    @staticmethod
    def encode_snapshot(local_state: LocalState, snapshot: LocalSnapshot, group: Group) -> list[int]:
        values = [
            *_make_signature(local_state, snapshot, group),
            local_state.topology.shard_id,
            local_state.loaded_state_rank,
        ]
        values += [snapshot.state_id, TARGET_ENCODINGS.index(snapshot.one_hot)]
        values += [len(snapshot.loaded_totals), *snapshot.progress]
        values += [value for store_snapshot in snapshot.local for value in store_snapshot.layout]
        for total in snapshot.loaded_totals:
            values += [total.total_id, *(value for store_snapshot in total.contents for value in store_snapshot.layout)]
        return values

    @classmethod
    def from_values(cls, values: Iterator[int], template: LocalSnapshot) -> RankMetadata:
        def parse_layouts() -> list[SnapshotLayout]:
            return [SnapshotLayout(*islice(values, len(SnapshotLayout._fields))) for _ in template.local]

        signature = ReplicaSignature(*islice(values, len(ReplicaSignature._fields)))
        shard_id, loaded_share_rank, state_id, encoding_index, loaded_count = islice(values, 5)
        progress = tuple(islice(values, len(template.progress)))
        local_layouts, loaded_layouts = parse_layouts(), [(next(values), parse_layouts()) for _ in range(loaded_count)]
        return cls(
            state_id,
            signature,
            shard_id,
            loaded_share_rank,
            TARGET_ENCODINGS[encoding_index],
            progress,
            local_layouts,
            loaded_layouts,
        )


class Contribution(NamedTuple):
    """This rank's contribution to the total of one store, and the layout of every rank's contribution."""

    snapshot: StoreSnapshot
    layouts: list[SnapshotLayout]


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_multiple_ranks(group: Group) -> bool:
    world_size = dist.get_world_size(group)
    if world_size < 0:
        raise ValueError("This rank is not in `group`. Call this only on its members, or pass sync=False.")
    return world_size > 1


def synchronize_snapshots(
    local_states: list[LocalState], snapshots: list[LocalSnapshot], settings: Settings, group: Group
) -> list[LocalSnapshot]:
    """Sum each of `snapshots` over `group`, counting each loaded total once. Every rank gets the same result."""
    done_event = threading.Event()
    with suppress(RuntimeError):  # Python is shutting down.
        _get_watchdog_executor(os.getpid()).submit(_warn_on_timeout, done_event)
    try:
        with torch.inference_mode(False):  # gloo writes to its tensors from another thread
            communicator = _Communicator(
                group, [device for local_state in local_states for device in local_state.store.get_devices()]
            )
            return _run_collectives(local_states, snapshots, settings, communicator)
    finally:
        done_event.set()


@cache
def _get_watchdog_executor(process_id: int) -> ThreadPoolExecutor:
    """Cached, since starting a thread costs a fifth of a synchronization. A forked child needs its own executor."""
    return ThreadPoolExecutor(thread_name_prefix="streammetrics")


def _warn_on_timeout(done_event: threading.Event) -> None:
    if not done_event.wait(SYNC_WARNING_TIMEOUT_SECONDS):
        logging.getLogger("streammetrics").warning(SYNC_TIMEOUT_MESSAGE, SYNC_WARNING_TIMEOUT_SECONDS)


def _choose_device(device_type: str, input_devices: list[torch.device]) -> torch.device:
    """Return the current device, which the program's collectives use, unless this process never allocated on it."""
    candidates = [device for device in input_devices if device.type == device_type]
    if candidates and not torch.get_device_module(device_type).memory_reserved():
        return candidates[0]
    return torch.device(device_type)


class _Communicator:
    def __init__(self, group: Group, devices: list[torch.device]) -> None:
        self.group, self.rank, self.world_size = group, dist.get_rank(group), dist.get_world_size(group)
        device_types = [backend_entry.split(":")[0] for backend_entry in dist.get_backend_config(group).split(",")]
        bound_device = (group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
        self.device = (
            torch.device("cpu") if "cpu" in device_types else bound_device or _choose_device(device_types[0], devices)
        )

    def all_gather(self, values: Array, length: int) -> Array:
        """Return one row for each rank, with its `values` zero-padded to `length`."""
        send_buffer = np.zeros(length, np.int64)
        send_buffer[: len(values)] = values
        receive_buffer = torch.empty(self.world_size, length, dtype=torch.int64, device=self.device)
        dist.all_gather(list(receive_buffer), torch.from_numpy(send_buffer).to(self.device), self.group)
        return receive_buffer.cpu().numpy()

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Sum `values` over the ranks, possibly in place."""
        tensor = values.to(self.device)
        dist.all_reduce(tensor, group=self.group)
        return tensor


def _run_collectives(
    local_states: list[LocalState], snapshots: list[LocalSnapshot], settings: Settings, communicator: _Communicator
) -> list[LocalSnapshot]:
    pairs = zip(local_states, snapshots, strict=True)
    local_metadata = np.array(
        [value for pair in pairs for value in RankMetadata.encode_snapshot(*pair, communicator.group)], np.int64
    )
    local_snapshots = [store_snapshot for snapshot in snapshots for store_snapshot in snapshot.local]
    header = [np.array([settings.digest, len(local_metadata)])]
    if HEADER_PREFIX_INT64_COUNT + len(local_metadata) <= HEADER_INT64_COUNT:
        header.append(local_metadata)
    if (
        HEADER_PREFIX_INT64_COUNT
        + len(local_metadata)
        + sum(len(store_snapshot.counts) for store_snapshot in local_snapshots)
        <= HEADER_INT64_COUNT
    ):
        header += [store_snapshot.counts.view(np.int64) for store_snapshot in local_snapshots]
    headers = communicator.all_gather(np.concatenate(header), HEADER_INT64_COUNT)

    digests, metadata_lengths = headers[:, :HEADER_PREFIX_INT64_COUNT].T.tolist()
    if mismatched_rank := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0):
        raise ValueError(_describe_settings_mismatch(settings, mismatched_rank, communicator))
    gathered_metadata = (
        headers[:, HEADER_PREFIX_INT64_COUNT:]
        if HEADER_PREFIX_INT64_COUNT + max(metadata_lengths) <= HEADER_INT64_COUNT
        else communicator.all_gather(local_metadata, max(metadata_lengths))
    )
    iterators = [iter(row) for row in gathered_metadata[:, : max(metadata_lengths)].tolist()]
    all_metadata = [[RankMetadata.from_values(iterator, snapshot) for iterator in iterators] for snapshot in snapshots]
    if any({True, False} <= {metadata.one_hot for metadata in metadata_by_rank} for metadata_by_rank in all_metadata):
        raise ValueError(f"One rank {ENCODING_CONFLICT_MESSAGE}")
    for metadata_by_rank in all_metadata:
        for ranks in group_ranks(metadata.loaded_state_rank + 1 for metadata in metadata_by_rank):
            raise ValueError(
                DUPLICATE_RANK_STATE_MESSAGE.format(
                    ranks=ranks, saved_rank=metadata_by_rank[ranks[0]].loaded_state_rank
                )
            )

    redundant_ranks = find_redundant_ranks(
        [[metadata.signature for metadata in metadata_by_rank] for metadata_by_rank in all_metadata]
    )
    contributions = [
        contribution
        for arguments in zip(snapshots, all_metadata, redundant_ranks, strict=True)
        for contribution in _compute_contributions(*arguments, communicator.rank)
    ]
    counter_counts = np.array(
        [[layout.counter_count for layout in contribution.layouts] for contribution in contributions]
    )
    fits_in_headers = (
        HEADER_PREFIX_INT64_COUNT + max(metadata_lengths) + counter_counts.sum(0).max() <= HEADER_INT64_COUNT
        and not any(redundant_ranks)
        and not any(metadata.loaded_layouts for metadata_by_rank in all_metadata for metadata in metadata_by_rank)
        and not any(layout.row_count for contribution in contributions for layout in contribution.layouts)
    )
    if fits_in_headers:
        contributions = [Contribution(store_snapshot.to_host(), layouts) for store_snapshot, layouts in contributions]
    merged_snapshots = iter(
        _merge_payloads(contributions, headers[:, HEADER_PREFIX_INT64_COUNT + metadata_lengths[0] :])
        if fits_in_headers
        else _exchange_contributions(contributions, communicator)
    )
    if ranks := max(map(partial(_find_equal_ranks, communicator.rank), local_states, all_metadata)):
        warnings.warn(duplicates.SAME_DATA_MESSAGE.format(ranks=ranks, rank_count=len(ranks)), stacklevel=6)
    return [
        LocalSnapshot(
            list(islice(merged_snapshots, len(snapshot.local))),
            (),
            metadata_by_rank[0].state_id,
            _find_common_progress(metadata_by_rank),
            next((metadata.one_hot for metadata in metadata_by_rank if metadata.one_hot is not None), None),
        )
        for snapshot, metadata_by_rank in zip(snapshots, all_metadata, strict=True)
    ]


def _make_signature(local_state: LocalState, snapshot: LocalSnapshot, group: Group) -> ReplicaSignature:
    """Build this rank's signature. An explicit `group` has no replicas by definition, so its shard ID is 0."""
    fingerprint, shard_id = (
        duplicates.compute_fingerprint(snapshot.local),
        local_state.topology.shard_id if group is None else 0,
    )
    if local_state.topology.is_from_mesh or not (shard_id and fingerprint):
        return ReplicaSignature(fingerprint, shard_id, DECLARED_REPLICA)
    significance = duplicates.compute_significance(local_state.definition, local_state.store.compute_summary())
    return ReplicaSignature(fingerprint, shard_id, round(1000 * significance))


def _find_equal_ranks(rank: int, local_state: LocalState, metadata_by_rank: list[RankMetadata]) -> list[int]:
    """Return the ranks, including `rank`, whose equal counts suggest duplicate data and that are not replicas."""
    keys = (not metadata.signature.shard_id and metadata.signature.fingerprint for metadata in metadata_by_rank)
    if not (ranks := next((ranks for ranks in group_ranks(keys) if rank in ranks), [])):
        return []
    significance = duplicates.compute_significance(local_state.definition, local_state.store.compute_summary())
    return ranks if duplicates.is_duplicate_data_likely(significance, len(ranks), len(metadata_by_rank)) else []


def _find_common_progress(metadata_by_rank: list[RankMetadata]) -> tuple[int, ...]:
    """Use the maximum progress for each shard, since only the last pipeline stage advances it."""
    progress_by_shard: dict[int, tuple[int, ...]] = {}
    for rank, metadata in enumerate(metadata_by_rank):
        key = metadata.shard_id or rank
        progress_by_shard[key] = max(progress_by_shard.get(key, ()), metadata.progress)
    return merge_progress(list(progress_by_shard.values()))


def _compute_contributions(
    snapshot: LocalSnapshot, metadata_by_rank: list[RankMetadata], redundant_ranks: set[int], rank: int
) -> list[Contribution]:
    """The lowest rank with a loaded total contributes it. `redundant_ranks` contribute no local counts."""
    local_snapshots = snapshot.local
    if rank in redundant_ranks:
        local_snapshots = [
            store_snapshot.to_placeholder()._replace(tables=tuple(table[:0] for table in store_snapshot.tables))
            for store_snapshot in local_snapshots
        ]
    contributed_ids: list[int] = []
    local_contributions, layouts_by_rank = [local_snapshots], []
    for source_rank, metadata in enumerate(metadata_by_rank):
        new_indices = find_new_total_indices(contributed_ids, [total_id for total_id, _ in metadata.loaded_layouts])
        contributed_ids += [metadata.loaded_layouts[index][0] for index in new_indices]
        local_layouts = (
            [SnapshotLayout()] * len(local_snapshots) if source_rank in redundant_ranks else metadata.local_layouts
        )
        layouts_by_rank.append(
            [
                *map(
                    SnapshotLayout.from_layouts,
                    zip(local_layouts, *(metadata.loaded_layouts[index][1] for index in new_indices), strict=True),
                )
            ]
        )
        if source_rank == rank:
            local_contributions = [*(snapshot.loaded_totals[index].contents for index in new_indices), local_snapshots]
    return [
        Contribution(merge_snapshots(store_snapshots, SnapshotLayout.from_layouts(store_layouts)), list(store_layouts))
        for store_snapshots, store_layouts in zip(
            zip(*local_contributions, strict=True), zip(*layouts_by_rank, strict=True), strict=True
        )
    ]


def _exchange_contributions(contributions: list[Contribution], communicator: _Communicator) -> list[StoreSnapshot]:
    if communicator.device.type != "cpu" and any(
        layout.row_count for contribution in contributions for layout in contribution.layouts
    ):
        return _merge_with_all_reduce(contributions, communicator)  # Rows stay on the device.
    contributions = [Contribution(snapshot.to_host(), layouts) for snapshot, layouts in contributions]
    payload_lengths = np.zeros(communicator.world_size, np.int64)
    for snapshot, layouts in contributions:
        row_counts = np.array([layout.row_count for layout in layouts])
        payload_lengths += len(snapshot.counts) + sum(
            _count_int64_values(row_counts, table) for table in snapshot.tables
        )
    if communicator.world_size * (max_length := int(payload_lengths.max())) > MAX_GATHERED_INT64_COUNT:
        return _merge_with_all_reduce(contributions, communicator)
    payload = np.concatenate(
        [_to_int64_buffer(array) for snapshot, _ in contributions for array in (snapshot.counts, *snapshot.tables)]
    )
    converted_contributions = [
        Contribution(snapshot, [snapshot.layout._replace(row_count=layout.row_count) for layout in layouts])
        for snapshot, layouts in contributions
    ]
    return _merge_payloads(converted_contributions, communicator.all_gather(payload, max(max_length, 1)))


def _count_int64_values(row_count: Any, table: Values) -> Any:
    """Return the number of int64 values that hold `row_count` rows of `table`."""
    return (row_count * table.shape[1] * table.itemsize + 7) // 8


def _to_int64_buffer(array: Array) -> Array:
    byte_view = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return np.concatenate([byte_view, np.zeros(-len(byte_view) % 8, np.uint8)]).view(np.int64)


def _view_as_table(buffer: Values, row_count: int, template: Values) -> Values:
    """View the start of `buffer` as `row_count` rows with the width and dtype of `template`."""
    return buffer.view(template.dtype)[: row_count * template.shape[1]].reshape(row_count, template.shape[1])


def _merge_payloads(contributions: list[Contribution], payloads: Array) -> list[StoreSnapshot]:
    """Merge `payloads`, which has one row for each rank, with each store's counters followed by its tables."""
    totals, remaining_payloads = [], list(payloads)
    for snapshot, layouts in contributions:
        counts, chunks_by_table = np.zeros_like(snapshot.counts), [[table[:0]] for table in snapshot.tables]
        for rank, layout in enumerate(layouts):
            counts[: layout.counter_count] += remaining_payloads[rank][: layout.counter_count].view(layout.dtype)
            remaining_payloads[rank] = remaining_payloads[rank][layout.counter_count :]
            for table, chunks in zip(snapshot.tables, chunks_by_table, strict=True):
                chunks.append(_view_as_table(remaining_payloads[rank], layout.row_count, table))
                remaining_payloads[rank] = remaining_payloads[rank][_count_int64_values(layout.row_count, table) :]
        totals.append(StoreSnapshot(counts, tuple(map(np.concatenate, chunks_by_table)), snapshot.convert_to_layout))
    return totals


class _Segment(NamedTuple):
    """An array to write at row `start` of `length` zero rows, so that an all-reduce concatenates over the ranks."""

    array: Values
    start: int
    length: int


def _merge_with_all_reduce(contributions: list[Contribution], communicator: _Communicator) -> list[StoreSnapshot]:
    """Merge everything in one all-reduce of one dtype. Rows need int64, which preserves their bits."""
    allocated_contributions = [
        contribution for contribution in contributions if not contribution.snapshot.is_placeholder
    ]
    use_float64 = all(
        SnapshotLayout.from_layouts(layouts).has_flag(FLOATING_FLAG_BIT) and not snapshot.tables
        for snapshot, layouts in allocated_contributions
    )
    segments = []
    for snapshot, layouts in allocated_contributions:
        if use_float64 or snapshot.counts.dtype == np.int64:
            segments.append(_Segment(snapshot.counts[None], 0, 1))
        else:  # In an int64 buffer, each rank's floats get their own row, and are summed afterwards.
            segments.append(_Segment(snapshot.counts[None], communicator.rank, communicator.world_size))
        row_counts = [layout.row_count for layout in layouts]
        segments += [
            _Segment(table, sum(row_counts[: communicator.rank]), sum(row_counts)) for table in snapshot.tables
        ]
    reduced_arrays = iter(_all_reduce_segments(segments, torch.float64 if use_float64 else torch.int64, communicator))
    return [
        snapshot
        if snapshot.is_placeholder
        else StoreSnapshot(
            to_host_array(next(reduced_arrays)).sum(0),
            tuple(islice(reduced_arrays, len(snapshot.tables))),
            snapshot.convert_to_layout,
        )
        for snapshot, _ in contributions
    ]


def _all_reduce_segments(segments: Sequence[_Segment], dtype: torch.dtype, communicator: _Communicator) -> list[Values]:
    """Return NumPy arrays if the collective runs on the CPU, and otherwise tensors on its device."""
    offsets = np.cumsum([0, *(_count_int64_values(segment.length, segment.array) for segment in segments)]).tolist()
    buffer, tables = torch.zeros(offsets[-1], dtype=dtype, device=communicator.device), []
    for offset, (array, start, length) in zip(offsets, segments, strict=False):
        rows = to_tensor(array)
        tables.append(table := _view_as_table(buffer[offset:], length, rows))
        table[start : start + len(rows)] = rows
    communicator.all_reduce(buffer)
    return [table.numpy() for table in tables] if buffer.is_cpu else tables


def _describe_settings_mismatch(settings: Settings, mismatched_rank: int, communicator: _Communicator) -> str:
    encoded_settings = np.zeros((2, Settings.ENCODED_SIZE_BYTES), np.uint8)
    if communicator.rank in {0, mismatched_rank}:
        encoded_settings[int(communicator.rank == mismatched_rank)] = np.frombuffer(settings.to_bytes(), np.uint8)
    first_settings, other_settings = (
        Settings.from_bytes(encoded.tobytes())
        for encoded in to_host_array(communicator.all_reduce(torch.from_numpy(encoded_settings)))
    )
    difference = first_settings.describe_difference(other_settings) or "the digests of their settings are not equal"
    return f"Ranks 0 and {mismatched_rank} differ: {difference}. Use the same settings on every rank."
