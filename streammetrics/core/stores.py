"""Stores of counts: a counter vector, row tables, a ring buffer of stores, or a composite of stores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from streammetrics.core.state import PLACEHOLDER_SNAPSHOT, State, StoreSnapshot, merge_states
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.row_buffer import ChunkedRowBuffer
from streammetrics.kernels.spec import NO_LIMIT, Array
from streammetrics.kernels.transaction import Transaction

MAX_PENDING_COUNTERS = 2**16


class Store(ABC):
    """A store changes only through a `Transaction`, so it never holds a partial batch."""

    __slots__ = ()
    address: int  # that a fast path writes to; only stores that kernels update have one
    device_address: int

    @abstractmethod
    def take_snapshot(self) -> State:
        """Return a host copy of the contents, which later updates do not affect. It synchronizes with the devices."""

    def compute_summary(self) -> State:
        """Return the state that a result needs, which may be smaller than a full snapshot."""
        return self.take_snapshot()

    @abstractmethod
    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        """Consume this store's items of `snapshots`, which come from a store of the same structure, and add them."""

    @abstractmethod
    def create_empty(self, transaction: Transaction) -> Store:
        """Return an empty replacement. This store's memory stays valid for any update in progress."""

    @abstractmethod
    def get_devices(self) -> list[torch.device]:
        """Return the devices that it has counted on."""

    def expire_loaded_steps(self, loaded_stores: Sequence[Store], transaction: Transaction) -> None:  # noqa: B027
        """Expire as many steps of `loaded_stores` as this store has advanced since the previous call."""


class CounterStore(CounterBuffer, Store):
    """One vector of counters."""

    __slots__ = ()

    def take_snapshot(self) -> State:
        return [StoreSnapshot(self.compute_total())]

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        if not (snapshot := next(snapshots, PLACEHOLDER_SNAPSHOT)).is_placeholder:
            self.add_counts(snapshot.counts, transaction)

    def create_empty(self, transaction: Transaction) -> CounterStore:
        successor = CounterStore(self.size, self.is_floating)
        self.transfer_device_buffers(successor, transaction)
        return successor


class RowStore(ChunkedRowBuffer, Store):
    """Append-only tables. `empty_tables` has each table with no rows, which gives its width and dtype."""

    def __init__(self, empty_tables: tuple[Array, ...], max_bytes: int = NO_LIMIT) -> None:
        super().__init__(max_bytes)
        self.empty_tables = empty_tables

    def take_snapshot(self) -> State:
        chunks = (list(map(to_host_array, tables)) for tables in self.iterate_tables())
        return [
            StoreSnapshot(
                self.header.compute_total(), tuple(map(np.concatenate, zip(self.empty_tables, *chunks, strict=True)))
            )
        ]

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        if not (snapshot := next(snapshots, PLACEHOLDER_SNAPSHOT)).is_placeholder:
            self.header.add_counts(snapshot.counts, transaction)
            self.append_rows(snapshot.tables, transaction)

    def create_empty(self, transaction: Transaction) -> RowStore:
        return RowStore(self.empty_tables, self.max_bytes)

    def get_devices(self) -> list[torch.device]:
        return [chunk.device_and_stream[0] for chunk in self.chunks]


class CompositeStore(Store):
    """A sequence of stores."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores = stores

    def take_snapshot(self) -> State:
        return [snapshot for store in self.stores for snapshot in store.take_snapshot()]

    def compute_summary(self) -> State:
        return [snapshot for store in self.stores for snapshot in store.compute_summary()]

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        for store in self.stores:
            store.merge_snapshot(snapshots, transaction)

    def create_empty(self, transaction: Transaction) -> CompositeStore:
        return CompositeStore([store.create_empty(transaction) for store in self.stores])

    def get_devices(self) -> list[torch.device]:
        return [device for store in self.stores for device in store.get_devices()]

    def expire_loaded_steps(self, loaded_stores: Sequence[Store], transaction: Transaction) -> None:
        for index, store in enumerate(self.stores):
            store.expire_loaded_steps(
                [
                    loaded_store.stores[index]
                    for loaded_store in loaded_stores
                    if isinstance(loaded_store, CompositeStore)
                ],
                transaction,
            )


class RingBufferStore(Store):
    """One store for each of the latest `length` batches, newest first. Two ring buffers merge step by step."""

    def __init__(self, create_store: Callable[[], Store], length: int) -> None:
        self._create_store, self._length = create_store, length
        self._steps: deque[Store | None] = deque(maxlen=length)
        self._push_count = self._push_count_at_expiry = 0

    @property
    def push_count(self) -> int:
        """The total number of steps pushed."""
        return self._push_count

    def get_steps(self) -> list[Store | None]:
        return list(self._steps)

    def push_step(self, store: Store, transaction: Transaction) -> None:
        transaction.add_operation(self._steps.appendleft, store)
        transaction.add_assignment(self, "_push_count", self._push_count + 1)

    def take_snapshot(self) -> State:
        empty_state = self._create_store().take_snapshot()
        placeholders, steps = [snapshot.to_placeholder() for snapshot in empty_state], self.get_steps()
        # A state's first snapshot is never a placeholder, since its header has the flags of the entire state.
        newest_state = steps[0].take_snapshot() if steps and steps[0] else empty_state
        older_snapshots = [
            snapshot for step in steps[1:] for snapshot in (step.take_snapshot() if step else placeholders)
        ]
        return newest_state + older_snapshots + placeholders * (self._length - max(len(steps), 1))

    def compute_summary(self) -> State:
        return self._summarize_steps(self.get_steps())

    def _summarize_steps(self, steps: list[Store | None]) -> State:
        pending_states, counter_count = [self._create_store().compute_summary()], 0
        for step in filter(None, reversed(steps)):
            pending_states.append(state := step.compute_summary())
            for snapshot in state:
                counter_count += len(snapshot.counts)
            if counter_count > MAX_PENDING_COUNTERS:  # A copy of every step would double the memory.
                pending_states, counter_count = [merge_states(pending_states)], 0
        return merge_states(pending_states)

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        snapshots_per_step, steps = len(self._create_store().take_snapshot()), list(self._steps)
        for step_index in range(self._length):
            if not (step_snapshots := list(islice(snapshots, snapshots_per_step))):
                break
            if not all(snapshot.is_placeholder for snapshot in step_snapshots):
                steps += [None] * (step_index + 1 - len(steps))
                step = steps[step_index] = steps[step_index] or self._create_store()
                step.merge_snapshot(iter(step_snapshots), transaction)
        transaction.add_assignment(self, "_steps", deque(steps, self._length))

    def create_empty(self, transaction: Transaction) -> RingBufferStore:
        return RingBufferStore(self._create_store, self._length)

    def get_devices(self) -> list[torch.device]:
        return next((step.get_devices() for step in self._steps if step), [])

    def expire_loaded_steps(self, loaded_stores: Sequence[Store], transaction: Transaction) -> None:
        empty_steps = [None] * min(self.push_count - self._push_count_at_expiry, self._length)
        for ring in loaded_stores:
            assert isinstance(ring, RingBufferStore)
            transaction.add_operation(ring._steps.extendleft, empty_steps)
        transaction.add_assignment(self, "_push_count_at_expiry", self.push_count)
