"""Stores that buffer their newest batches in chunks, which is far cheaper than a store for each small batch."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import torch

from streammetrics.core.state import State, StoreSnapshot
from streammetrics.core.stores import CounterStore, RingBufferStore, Store
from streammetrics.kernels.cursors import DEVICE_HEADER, DEVICE_KEY, STEP_BYTES, compute_device_key
from streammetrics.kernels.devices import to_host_array, to_tensor, use_stream
from streammetrics.kernels.row_buffer import BatchedRowBuffer, ChunkedRowBuffer, RowChunk, RowFormat, get_row_bytes
from streammetrics.kernels.spec import Array
from streammetrics.kernels.transaction import Transaction

MAX_QUEUED_BYTES = 2**20  # excluding the tags
MAX_CHUNK_BYTES = 2**31  # so that 32 bits hold the index of a row


class RowQueue(ChunkedRowBuffer, Store):
    """Buffered rows that are part of the state, but have not been flushed to their stores.

    Reads do not modify the queue, since the reader may be a signal handler that interrupted an update.
    """

    def flush_buffer(self) -> None:
        """Flush the rows to their stores. It synchronizes with any device that holds rows."""
        if self.chunks:
            self._flush_rows(transaction := Transaction())
            self.drop_rows(transaction)
            transaction.commit()

    @abstractmethod
    def _flush_rows(self, transaction: Transaction) -> None:
        """Add operations that move the rows to their stores to `transaction`."""


class QueuedRingBufferStore(RowQueue, BatchedRowBuffer, RingBufferStore):
    """A ring buffer whose newest steps are in the queue. A chunk is dropped once all its batches have expired."""

    def __init__(self, create_store: Callable[[], Store], length: int) -> None:
        BatchedRowBuffer.__init__(self)
        RingBufferStore.__init__(self, create_store, length)

    @abstractmethod
    def _make_queued_steps(self) -> list[Store]:
        """Return a new store for each unexpired batch in the queue, oldest first."""

    @property
    def remaining_bytes(self) -> int:
        """The maximum size of one chunk. It bounds all chunks to twice what the window needs, plus 1 MiB."""
        return min(max(MAX_QUEUED_BYTES // 2, self.allocated_bytes // 4), MAX_CHUNK_BYTES)

    @property
    def push_count(self) -> int:
        return self._push_count + self.batch_count

    def handle_new_chunk(self, transaction: Transaction) -> None:
        transaction.add_post_commit_hook(self._drop_expired_chunks)

    def _drop_expired_chunks(self) -> None:
        while len(self.chunks) > 1 and self.chunks[0].batch_count <= self.batch_count - self._length:
            chunk = self.chunks.pop(0)
            self.allocated_bytes -= chunk.capacity * get_row_bytes(chunk.row_format)

    def _iterate_unexpired_rows(self) -> Iterator[tuple[RowChunk, int, Array]]:
        """Yield (chunk, start_row, batch_ends) for the unexpired batches of each chunk."""
        oldest_batch = self.batch_count - self._length
        for chunk in self.chunks:
            expired_count = max(0, oldest_batch - chunk.first_batch)
            if len(batch_ends := self.get_batch_ends(chunk)) > expired_count:
                yield chunk, int(batch_ends[expired_count - 1]) if expired_count else 0, batch_ends[expired_count:]

    def _get_older_steps(self) -> list[Store | None]:
        return list(islice(self._steps, max(0, self._length - self.batch_count)))

    def get_steps(self) -> list[Store | None]:
        return [*reversed(self._make_queued_steps()), *self._get_older_steps()]

    def _flush_rows(self, transaction: Transaction) -> None:
        transaction.add_assignment(self, "_steps", deque(self.get_steps(), self._length))
        transaction.add_assignment(self, "_push_count", self.push_count)

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        self.flush_buffer()
        super().merge_snapshot(snapshots, transaction)


class QueuedCounterStore(QueuedRingBufferStore):
    """A ring buffer of `CounterStore`s. A GPU batch is one row of counters in a chunk, which its fast path adds to."""

    CURSOR_ATTRIBUTE = "device_address"
    address = float_address = 0  # so that the CPU's fast paths decline

    def append_step(self, step: CounterStore, transaction: Transaction) -> None:
        """Queue a batch that `transaction` counts into the device buffers of `step`, which are on one device."""
        device_buffers = list(step.device_counters.tensors.values())
        dtype = "float64" if any(device_buffer.is_floating_point() for device_buffer in device_buffers) else "int64"
        self._expected_row_count = self._length
        # An even width keeps every row aligned to 16 bytes.
        chunk, row_index = self.reserve_rows(
            1, ((step.size + step.size % 2, dtype),), device_buffers[0].device, transaction
        )
        for device_buffer in device_buffers:
            transaction.add_operation(to_tensor(chunk.tables[0])[row_index, : step.size].add_, device_buffer)
        self.commit_batch(chunk, row_index + 1, transaction)

    def _create_chunk(self, row_format: RowFormat, capacity: int, device: torch.device) -> RowChunk:
        chunk = super()._create_chunk(row_format, capacity, device)
        table = to_tensor(chunk.tables[0]).zero_()
        chunk.cursor_fields[DEVICE_HEADER], chunk.cursor_fields[STEP_BYTES] = (
            table.data_ptr(),
            table.stride(0) * table.itemsize,
        )
        chunk.cursor_fields[DEVICE_KEY] = compute_device_key(device, table.dtype)
        return chunk

    def _make_steps(self, sum_rows: bool) -> list[Store]:
        steps, transaction = [], Transaction()
        for chunk, start_row, batch_ends in self._iterate_unexpired_rows():
            with use_stream(chunk.device_and_stream[1]):
                rows = to_tensor(chunk.tables[0])[start_row : batch_ends[-1]]
                for counts in to_host_array(rows.sum(0, keepdim=True) if sum_rows else rows):
                    steps.append(step := self._create_store())
                    assert isinstance(step, CounterStore)
                    step.add_counts(counts[: step.size], transaction)
        transaction.commit()
        return steps

    def _make_queued_steps(self) -> list[Store]:
        return self._make_steps(sum_rows=False)

    def compute_summary(self) -> State:
        return self._summarize_steps([*self._make_steps(sum_rows=True), *self._get_older_steps()])

    def create_empty(self, transaction: Transaction) -> QueuedCounterStore:
        return QueuedCounterStore(self._create_store, self._length)
