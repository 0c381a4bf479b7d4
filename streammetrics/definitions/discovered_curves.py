"""Curves by discovered group. Each stored row has its group's ID, and the rows are sorted once, for the result."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.core.state import State, StoreSnapshot
from streammetrics.core.stores import CompositeStore, RowStore
from streammetrics.definitions.curves import CurvesDefinition, OrderedScoreStore
from streammetrics.definitions.samples import count_ragged_batch
from streammetrics.definitions.wrappers import GroupedDefinition
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Name
from streammetrics.inputs.group_ids import MAX_SIGNED_ID, GroupIds, argsort_names, parse_group_ids
from streammetrics.inputs.ids import decode_names, encode_names
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import get_device, upload_tensor
from streammetrics.kernels.row_buffer import RowChunk, RowFormat, get_row_bytes
from streammetrics.kernels.spec import HEADER_SIZE, Array
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.curves import CurvesResult
from streammetrics.results.grouped import DiscoveredGroups, GroupedResult
from streammetrics.results.grouped_curves import CurvesByGroup, factorize_ids, get_index_dtype, sort_rows_by_group

# A row's ID is 64 bits and one of these types. Text is stored as its hash.
SIGNED_ID, UNSIGNED_ID, TEXT_ID = range(3)
ID_FORMAT = (1, "int64"), (1, "int8")


class CountingScoreStore(OrderedScoreStore):
    """Counts the rows and bytes that it reserves, so that an update can store one ID for each row."""

    reserved_row_count = reserved_bytes = 0  # running totals, which include updates that were not committed

    def reserve_rows(
        self, row_count: int, row_format: RowFormat, device: torch.device, transaction: Transaction
    ) -> tuple[RowChunk, int]:
        self.reserved_row_count += row_count
        self.reserved_bytes += row_count * get_row_bytes(row_format)
        return super().reserve_rows(row_count, row_format, device, transaction)


class GroupedScoreStore(CompositeStore):
    """The scores, each one's ID and ID type, and the text of the hashed IDs."""

    def __init__(self, exact_definition: CurvesDefinition, max_bytes: int) -> None:
        self.scores, self.used_bytes = CountingScoreStore(exact_definition, max_bytes), 0
        self.ids = RowStore(tuple(np.empty((0, width), dtype) for width, dtype in ID_FORMAT), max_bytes)
        self.texts = RowStore((np.empty((0, 1), np.uint8),))
        self.hash_by_text: dict[str, int] = {}  # of the texts that updates have added to `texts`
        self._exact_definition = exact_definition
        super().__init__([self.scores, self.ids, self.texts])

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        member_snapshots = list(islice(snapshots, len(self.stores)))
        super().merge_snapshot(iter(member_snapshots), transaction)
        byte_count = sum(table.nbytes for snapshot in member_snapshots for table in snapshot.tables)
        transaction.add_assignment(self, "used_bytes", self.used_bytes + byte_count)

    def create_empty(self, transaction: Transaction) -> GroupedScoreStore:
        return GroupedScoreStore(self._exact_definition, self.scores.max_bytes)


class DiscoveredCurvesDefinition(GroupedDefinition[CurvesResult]):
    """All groups share the inner `max_bytes`. A histogram for each of many groups would be larger than their rows."""

    inner: CurvesDefinition
    supports_graph_capture, snapshot_count, counter_count = False, 3, 3 * HEADER_SIZE

    def __init__(self, inner: CurvesDefinition) -> None:
        super().__init__(inner, None)
        self._exact_definition = inner.create_unbinned_variant()

    def create_store(self) -> GroupedScoreStore:
        return GroupedScoreStore(self._exact_definition, self.inner.max_bytes)

    def update_store(self, store: GroupedScoreStore, batch: Batch, transaction: Transaction) -> int:
        scores, dispatcher, sample_counts = store.scores, self.inner.dispatcher, []
        initial_bytes = scores.reserved_bytes

        def append_scores(scores: CountingScoreStore, dense_batch: Batch, transaction: Transaction) -> int:
            initial_row_count = scores.reserved_row_count
            row_count = dispatcher.dispatch_batch(scores, dense_batch, transaction)
            sample_counts.append(scores.reserved_row_count - initial_row_count)
            return row_count

        row_count = count_ragged_batch(dispatcher, append_scores, scores, replace(batch, groups=None), transaction)
        batch.context.fast_path = None  # It would store no IDs.
        unpadded_row_count, sample_count = batch.get_unpadded_row_count(row_count), sum(sample_counts)
        group_ids = parse_group_ids(batch.groups).select_rows(row_count, unpadded_row_count)
        if not sample_count:
            return row_count
        used_bytes = store.used_bytes + scores.reserved_bytes - initial_bytes + get_row_bytes(ID_FORMAT) * sample_count
        self._check_size(used_bytes, store)
        *tables, new_hashes = _encode_ids(group_ids, store.hash_by_text)
        if new_hashes:
            text = encode_names(list(new_hashes))
            self._check_size(used_bytes := used_bytes + len(text), store)
            store.texts.append_rows([text], transaction)
            transaction.add_operation(store.hash_by_text.update, new_hashes)
        if len(sample_counts) > 1 or sample_count != unpadded_row_count:
            repeats = sample_counts if len(sample_counts) > 1 else sample_count // unpadded_row_count
            tables = [_repeat_rows(table, repeats) for table in tables]
        chunk, start = store.ids.reserve_rows(sample_count, ID_FORMAT, get_device(tables[0]), transaction)
        for destination, table in zip(chunk.tables, tables, strict=True):
            destination[start : start + sample_count, 0] = table
        chunk.commit_rows(start + sample_count, transaction)
        transaction.add_assignment(store, "used_bytes", used_bytes)
        return row_count

    def _check_size(self, used_bytes: int, store: GroupedScoreStore) -> None:
        if used_bytes > self.inner.max_bytes:
            raise ValueError(
                f"Grouped stores every score with its group, and this batch would take {used_bytes:,} bytes in total, "
                f"above max_bytes={self.inner.max_bytes:,}, so it was not counted. compute() still has all "
                f"{store.scores.row_count:,} earlier samples. Raise max_bytes of the curves, or declare the groups, "
                "as in Grouped(accumulator, groups), so that their scores can be binned."
            )

    def compute_result(self, state: State) -> GroupedResult[CurvesResult]:
        score_snapshot, id_snapshot, text_snapshot = (snapshot.to_host() for snapshot in state)
        ids, id_types = (table[:, 0] for table in id_snapshot.tables)
        names, codes = _decode_ids(ids, id_types, text_snapshot.tables[0])
        sorted_codes = argsort_names(names)
        tables, offsets = sort_rows_by_group(score_snapshot.tables, codes, sorted_codes)
        overall = self.inner.compute_result([score_snapshot._replace(tables=tables)])
        groups = DiscoveredGroups(names[sorted_codes].tolist())
        return GroupedResult(overall, groups, CurvesByGroup(overall, offsets))

    def get_warning(self, result: Any) -> None:
        """The scores are never binned."""


def _hash_text(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _encode_ids(group_ids: GroupIds, hash_by_text: dict[str, int]) -> tuple[Values, Values, dict[str, int]]:
    """Return each row's int64 ID and ID type, and the hash of each text that is not in `hash_by_text`."""
    values = group_ids.values
    if isinstance(values, Tensor):
        ids: Values = values.view(torch.int64) if values.dtype == torch.uint64 else values.long()
        return ids, ((ids < 0) & (values.dtype == torch.uint64)).to(torch.int8), {}
    if group_ids.names is None:
        ids = values.astype(np.int64, copy=False)
        return ids, (ids < 0).view(np.int8) if values.dtype.kind == "u" else np.zeros(len(ids), np.int8), {}
    names, indices = group_ids.factorize()
    new_hashes = {name: _hash_text(name) for name in names if isinstance(name, str) and name not in hash_by_text}
    hashes = [hash_by_text.get(name, new_hashes.get(name, 0)) if isinstance(name, str) else name for name in names]
    id_types = [TEXT_ID if isinstance(name, str) else name > MAX_SIGNED_ID for name in names]
    ids = np.array([value % 2**64 for value in hashes], np.uint64).view(np.int64)
    return ids[indices], np.array(id_types, np.int8)[indices], new_hashes


def _decode_ids(ids: Array, id_types: Array, text: Array) -> tuple[Array, Array]:
    """Return the distinct groups, and each row's index among them."""
    if not id_types.any():
        return factorize_ids(ids)
    texts = set(map(str, decode_names(text)))
    text_by_hash = dict(zip(map(_hash_text, texts), texts, strict=True))
    if len(text_by_hash) < len(texts):
        raise RuntimeError("Two values of groups have the same 64-bit hash. Pass integer IDs instead of text.")
    names: list[Name] = []
    codes: Array = np.empty(len(ids), get_index_dtype(len(ids)))
    for id_type in (SIGNED_ID, UNSIGNED_ID, TEXT_ID):
        has_type = id_types == id_type
        distinct_ids, type_codes = factorize_ids(ids if has_type.all() else ids[has_type])
        type_codes += len(names)
        codes[has_type] = type_codes
        type_ids = distinct_ids.view(np.uint64 if id_type == UNSIGNED_ID else np.int64).tolist()
        names += map(text_by_hash.__getitem__, type_ids) if id_type == TEXT_ID else type_ids
    return np.array(names, object), codes


def _repeat_rows(values: Values, repeats: int | list[int]) -> Values:
    if not isinstance(values, Tensor):
        return np.repeat(values, repeats)
    if isinstance(repeats, int):
        return values[:, None].expand(-1, repeats).reshape(-1)
    return values[upload_tensor(torch.from_numpy(np.repeat(np.arange(len(repeats)), repeats)), values.device)]
