"""Append-only buffers of rows. Their chunks are allocated on the rows' own device, and are never moved."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import TypeAlias, TypeVar

import numpy as np
import torch

from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.cursors import (
    BATCH_COUNT,
    BATCH_ENDS,
    CAPACITY,
    FIRST_BATCH,
    GROUP_INDICES,
    TABLES,
    USED_ROW_COUNT,
    Cursor,
    get_address,
)
from streammetrics.kernels.devices import CPU, concatenate_rows, get_current_stream, get_device, to_tensor, use_stream
from streammetrics.kernels.spec import HEADER_SIZE, NO_LIMIT, Array
from streammetrics.kernels.transaction import Transaction

# A row spans several tables. The format lists each table's width and dtype name.
RowFormat: TypeAlias = tuple[tuple[int, str], ...]
B = TypeVar("B", bound="ChunkedRowBuffer")

MIN_CHUNK_BYTES = 2**10
MAX_PREALLOCATED_BYTES = 2**20  # by a reset, so that a short epoch needs no general-route update
GROWTH_FACTOR = 4  # A new chunk's capacity relative to the previous one. Unused pages cost no memory.

_EMPTY_CURSOR = Cursor()


@lru_cache(maxsize=256)
def get_row_bytes(row_format: RowFormat) -> int:
    return sum(width * np.dtype(dtype).itemsize for width, dtype in row_format)


class RowChunk(Cursor):
    """Tables for `capacity` rows: arrays on the CPU, and tensors elsewhere."""

    __slots__ = ("batch_ends", "capacity", "device_and_stream", "group_indices", "row_format", "tables")
    batch_ends: Array  # only in `BatchedRowBuffer`

    def __init__(self, row_format: RowFormat, capacity: int, device: torch.device, header: CounterBuffer) -> None:
        self.row_format, self.capacity, self.device_and_stream = (
            row_format,
            capacity,
            (device, get_current_stream(device)),
        )
        super().__init__()
        self.tables: list[Values]
        self.group_indices: Values = None  # only in `GroupedRowBuffer`
        if device == CPU:
            self.tables = [np.empty((capacity, width), dtype) for width, dtype in row_format]
            table_addresses = [get_address(table) if table.size else 0 for table in self.tables]
            self.cursor_fields[CAPACITY : TABLES + len(table_addresses)] = (
                capacity,
                hash(row_format),
                header.address,
                *table_addresses,
            )
        else:
            with torch.inference_mode(False):
                self.tables = [
                    torch.empty(capacity, width, dtype=getattr(torch, dtype), device=device)
                    for width, dtype in row_format
                ]
            table_addresses = [table.data_ptr() for table in self.tables]
            self.cursor_fields[CAPACITY : TABLES + len(table_addresses)] = capacity, 0, 0, *table_addresses

    @property
    def used_row_count(self) -> int:
        return self.cursor_fields.item(USED_ROW_COUNT)

    @property
    def batch_count(self) -> int:
        """In a `BatchedRowBuffer`, the number of batches in this chunk and all earlier ones."""
        return self.cursor_fields.item(BATCH_COUNT)

    @property
    def first_batch(self) -> int:
        return self.cursor_fields.item(FIRST_BATCH)

    def commit_rows(self, used_row_count: int, transaction: Transaction) -> None:
        """Commit the first `used_row_count` rows, which must already be written."""
        transaction.add_operation(self.cursor_fields.__setitem__, USED_ROW_COUNT, used_row_count)


class ChunkedRowBuffer:
    """Chunks of rows, and a header for their invalid-sample counts and flags."""

    CURSOR_ATTRIBUTE = "address"  # the attribute with the address of the most recently used chunk's cursor
    PRESERVES_ORDER = True  # If False, a batch reuses the latest chunk with its format and stream.

    def __init__(self, max_bytes: int = NO_LIMIT) -> None:
        """No capacity is preallocated beyond `max_bytes`, but appended rows are always stored."""
        self.header, self.max_bytes = CounterBuffer(HEADER_SIZE), max_bytes
        self.chunks: list[RowChunk] = []
        setattr(self, self.CURSOR_ATTRIBUTE, _EMPTY_CURSOR.address)
        self._expected_row_count = self.allocated_bytes = 0

    def prepare_successor(self, successor: B) -> B:
        """Size `successor` for this buffer's row count, so that on the CPU the next epoch needs only one chunk."""
        row_count = successor._expected_row_count = self.row_count or self._expected_row_count
        for chunk in self.chunks[-1:]:
            if (
                row_count
                and chunk.device_and_stream[0] == CPU
                and row_count * get_row_bytes(chunk.row_format) <= MAX_PREALLOCATED_BYTES
            ):
                successor._add_chunk(1, 0, chunk.row_format, CPU, Transaction())
        return successor

    @property
    def remaining_bytes(self) -> int:
        return self.max_bytes - self.allocated_bytes

    @property
    def row_count(self) -> int:
        return sum([chunk.used_row_count for chunk in self.chunks])

    def reserve_rows(
        self, row_count: int, row_format: RowFormat, device: torch.device, transaction: Transaction
    ) -> tuple[RowChunk, int]:
        """Return a chunk with capacity for `row_count` more rows, and the index of the first of them."""
        device_and_stream = device, get_current_stream(device)
        for chunk in self.chunks[-1:] if self.PRESERVES_ORDER else reversed(self.chunks):
            if chunk.row_format == row_format and chunk.device_and_stream == device_and_stream:
                start = transaction.reserved_rows.get(chunk) or chunk.used_row_count
                if start + row_count > chunk.capacity:
                    return self._add_chunk(
                        row_count, GROWTH_FACTOR * chunk.capacity, row_format, device, transaction
                    ), 0
                transaction.reserved_rows[chunk] = start + row_count
                setattr(self, self.CURSOR_ATTRIBUTE, chunk.address)
                return chunk, start
        return self._add_chunk(row_count, 0, row_format, device, transaction), 0

    def _add_chunk(
        self,
        row_count: int,
        requested_capacity: int,
        row_format: RowFormat,
        device: torch.device,
        transaction: Transaction,
    ) -> RowChunk:
        bytes_per_row = get_row_bytes(row_format)
        # On a device, unused capacity costs memory.
        requested_capacity = max(
            requested_capacity if device == CPU else requested_capacity // 2, self._expected_row_count
        )
        capacity = max(
            row_count,
            min(max(requested_capacity, MIN_CHUNK_BYTES // bytes_per_row), self.remaining_bytes // bytes_per_row),
        )
        chunk, self._expected_row_count = self._create_chunk(row_format, capacity, device), 0
        self.chunks.append(chunk)  # It is empty, so this changes no result.
        self.allocated_bytes += capacity * bytes_per_row
        transaction.reserved_rows[chunk] = row_count
        setattr(self, self.CURSOR_ATTRIBUTE, chunk.address)
        self.handle_new_chunk(transaction)
        return chunk

    def _create_chunk(self, row_format: RowFormat, capacity: int, device: torch.device) -> RowChunk:
        return RowChunk(row_format, capacity, device, self.header)

    def handle_new_chunk(self, transaction: Transaction) -> None:
        """Hook that runs after a chunk is added, which is the only allocation."""

    def commit_batch(self, chunk: RowChunk, used_row_count: int, transaction: Transaction) -> None:
        """Commit a batch whose rows are written up to `used_row_count`, as a fast path does."""
        chunk.commit_rows(used_row_count, transaction)

    def append_rows(
        self, tables: Sequence[Values], transaction: Transaction, group_indices: torch.Tensor | None = None
    ) -> None:
        """Append one batch from `tables`, which are arrays or tensors of equal length on one device."""
        if row_count := len(tables[0]):
            row_format = tuple((table.shape[1], str(table.dtype).removeprefix("torch.")) for table in tables)
            chunk, start = self.reserve_rows(row_count, row_format, get_device(tables[0]), transaction)
            for destination, table in zip(chunk.tables, tables, strict=True):
                (to_tensor(destination) if isinstance(table, torch.Tensor) else destination)[
                    start : start + row_count
                ] = table
            if group_indices is not None:
                to_tensor(chunk.group_indices)[start : start + row_count] = group_indices
            self.commit_batch(chunk, start + row_count, transaction)

    def drop_rows(self, transaction: Transaction) -> None:
        transaction.add_assignment(self, self.CURSOR_ATTRIBUTE, _EMPTY_CURSOR.address)
        transaction.add_assignment(self, "chunks", [])
        transaction.add_assignment(self, "allocated_bytes", 0)

    def iterate_tables(self) -> Iterator[list[Values]]:
        """Yield the used rows of each chunk's tables, with the stream that wrote them made current."""
        for chunk in self.chunks:
            if used_row_count := chunk.used_row_count:
                with use_stream(chunk.device_and_stream[1]):
                    yield [table[:used_row_count] for table in chunk.tables]

    def iterate_joined_tables(self) -> Iterator[list[Values]]:
        """Like `iterate_tables`, but concatenate adjacent chunks on a device, to reduce kernel launches."""
        chunks = [chunk for chunk in self.chunks if chunk.used_row_count]
        for (_, (device, stream)), adjacent_chunks in groupby(
            chunks, lambda chunk: (chunk.row_format, chunk.device_and_stream)
        ):
            with use_stream(stream):
                chunk_tables = [[table[: chunk.used_row_count] for table in chunk.tables] for chunk in adjacent_chunks]
                yield from (
                    chunk_tables if device == CPU else [list(map(concatenate_rows, zip(*chunk_tables, strict=True)))]
                )


class GroupedRowBuffer(ChunkedRowBuffer):
    """A row buffer in which the compiled kernels store each row's group index."""

    def _create_chunk(self, row_format: RowFormat, capacity: int, device: torch.device) -> RowChunk:
        chunk = super()._create_chunk(row_format, capacity, device)
        with torch.inference_mode(False):
            group_indices = torch.empty(capacity, dtype=torch.int32, device=device)
        chunk.group_indices, chunk.cursor_fields[GROUP_INDICES] = (
            group_indices.numpy() if device == CPU else group_indices,
            group_indices.data_ptr(),
        )
        return chunk


class BatchedRowBuffer(ChunkedRowBuffer):
    """A row buffer in which the compiled kernels record, on the host, each batch's end row."""

    @property
    def batch_count(self) -> int:
        return self.chunks[-1].batch_count if self.chunks else 0

    def _create_chunk(self, row_format: RowFormat, capacity: int, device: torch.device) -> RowChunk:
        chunk = super()._create_chunk(row_format, capacity, device)
        chunk.batch_ends = np.empty(capacity, np.int32)  # The OS allocates pages on first use.
        chunk.cursor_fields[[BATCH_COUNT, FIRST_BATCH, BATCH_ENDS]] = (
            self.batch_count,
            self.batch_count,
            get_address(chunk.batch_ends),
        )
        return chunk

    def commit_batch(self, chunk: RowChunk, used_row_count: int, transaction: Transaction) -> None:
        transaction.add_operation(chunk.batch_ends.__setitem__, chunk.batch_count - chunk.first_batch, used_row_count)
        transaction.add_operation(
            chunk.cursor_fields.__setitem__,
            slice(USED_ROW_COUNT, BATCH_COUNT + 1),
            (used_row_count, chunk.batch_count + 1),
        )

    def get_batch_ends(self, chunk: RowChunk) -> Array:
        return chunk.batch_ends[: chunk.batch_count - chunk.first_batch]
