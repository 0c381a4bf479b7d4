"""Definitions that apply an inner definition to a window of batches or to each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch

from streammetrics.core.definition import MetricDefinition, combine_invalid_counts
from streammetrics.core.queues import QueuedCounterStore
from streammetrics.core.settings import Settings
from streammetrics.core.state import State, merge_snapshots, merge_states
from streammetrics.core.stores import CompositeStore, CounterStore, RingBufferStore, Store
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes
from streammetrics.inputs.convert import split_rows
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels import get_backend_name
from streammetrics.kernels.counter_view import CounterView, Values, get_header
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_GROUP, INVALID_TARGET, Array, CountSpec, Labels
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.grouped import GroupedResult

R = TypeVar("R", covariant=True)
STORE_OVERHEAD_COUNTERS = (
    384  # The memory of a store's Python objects and first chunk, in counters, excluding its counts.
)


class WrapperDefinition(MetricDefinition[R]):
    """Delegates argument parsing and invalid-sample handling to the `inner` definition."""

    def __init__(self, inner: MetricDefinition[Any], settings: dict[str, Any]) -> None:
        self.inner, self.settings = inner, Settings(settings | {"accumulator": inner.settings.values})
        self.strict, self.user_accumulators = inner.strict, inner.user_accumulators
        self.takes_values, self.keywords = inner.takes_values, inner.keywords
        self.member_names, self.target_dispatcher = inner.member_names, inner.target_dispatcher

    def make_batch(self, *arguments: Any, **keywords: Any) -> Batch:
        return self.inner.make_batch(*arguments, **keywords)

    def prepare_batch(self, batch: Batch) -> Batch:
        return self.inner.prepare_batch(batch)

    def get_invalid_counts(self, state: State) -> list[float]:
        return self.inner.get_invalid_counts(state)

    def get_warning(self, result: Any) -> str | None:
        return self.inner.get_warning(result)


class WindowDefinition(WrapperDefinition[R]):
    supports_graph_capture = False

    def __init__(self, inner: MetricDefinition[R], batch_count: int) -> None:
        self._length = checks.check_integer("batches", batch_count, 1)
        super().__init__(inner, {"kind": "Window", "batches": self._length})
        self.counter_count, self.snapshot_count = self._length * inner.counter_count, inner.snapshot_count
        checks.check_state_size(self.counter_count, "Use fewer batches, or confusion_matrix=False.")

    def create_store(self) -> RingBufferStore:
        return RingBufferStore(self.inner.create_store, self._length)

    def update_store(self, store: RingBufferStore, batch: Batch, transaction: Transaction) -> int:
        step_store = self.inner.create_store()
        if row_count := self.inner.update_store(step_store, batch, transaction):
            self._push_step(store, step_store, batch, transaction)
        return row_count

    def _push_step(self, store: Any, step_store: Any, batch: Batch, transaction: Transaction) -> None:
        store.push_step(step_store, transaction)

    def compute_result(self, state: State) -> R:
        return self.inner.compute_result(state)  # type: ignore[no-any-return]


class CounterWindowDefinition(WindowDefinition[R]):
    """A window over a fast-path definition with one counter vector. On a GPU the window reuses its fast path."""

    supports_fast_path = True

    def create_store(self) -> QueuedCounterStore:
        return QueuedCounterStore(self.inner.create_store, self._length)

    def update_store(self, store: RingBufferStore, batch: Batch, transaction: Transaction) -> int:
        row_count = super().update_store(store, batch, transaction)
        if batch.context.fast_path and batch.context.fast_path.on_host:
            batch.context.fast_path = None
        return row_count

    def _push_step(
        self, store: QueuedCounterStore, step_store: CounterStore, batch: Batch, transaction: Transaction
    ) -> None:
        is_all_on_device = isinstance(batch.preds, torch.Tensor) and get_backend_name(batch.preds.device) == "cuda"
        if is_all_on_device and step_store.device_counters.tensors:
            store.append_step(step_store, transaction)
        else:
            store.flush_buffer()
            store.push_step(step_store, transaction)


class GroupedDefinition(WrapperDefinition[GroupedResult[R]]):
    """The base class of the implementations of `Grouped`. `groups` is None if they are discovered from the data."""

    def __init__(self, inner: MetricDefinition[R], groups: Classes | None) -> None:
        super().__init__(inner, {"kind": "Grouped", "groups": groups and groups.setting})

    def make_batch(self, *arguments: Any, groups: Any = None, **keywords: Any) -> Batch:
        if groups is None:
            raise ValueError("Grouped needs each row's group: update(preds, target, groups=...).")
        batch = self.inner.make_batch(*arguments, **keywords)
        batch.groups = groups
        return batch


class FusedGroups(GroupedDefinition[R]):
    """For classifiers, whose kernels read each sample's group and fill one body of counters per group."""

    def __init__(self, inner: ClassifierDefinition[Any], groups: Classes) -> None:
        super().__init__(inner, groups)
        self.groups, spec = groups, replace(inner.dispatcher.spec, groups=groups.to_labels())
        self.fast_path_dispatcher = inner.dispatcher.create_variant(spec=spec, group_names=groups)
        self._classifier = ClassifierDefinition(
            inner.settings.values, self.fast_path_dispatcher, inner.schema, inner.result_type
        )
        self.counter_count, self.supports_fast_path = spec.size, self._classifier.supports_fast_path

    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count)

    def update_store(self, store: Store, batch: Batch, transaction: Transaction) -> int:
        return self._classifier.update_store(store, batch, transaction)

    def compute_result(self, state: State) -> GroupedResult[R]:
        counts = state[0].counts
        bodies = CounterView.from_grouped_counts(self._classifier.dispatcher.spec, counts).body
        overall = self._classifier.make_result(np.concatenate([get_header(counts), bodies.sum(0)]))
        return GroupedResult(overall, self.groups, bodies)


class PartitionedGroups(GroupedDefinition[R]):
    """For any definition: counts each group's rows into its own store. Store 0 counts invalid groups."""

    supports_graph_capture = False

    def __init__(self, inner: MetricDefinition[R], groups: Classes) -> None:
        super().__init__(inner, groups)
        self.groups = groups
        self.counter_count, self.snapshot_count = (
            len(groups) * (inner.counter_count + STORE_OVERHEAD_COUNTERS * inner.snapshot_count),
            1 + len(groups) * inner.snapshot_count,
        )
        # The kernels validate the groups, with all-zero dummy predictions and target.
        spec = CountSpec(Labels(1), Labels(1), groups=groups.to_labels())
        vocabularies = Vocabularies(spec, Classes(1, min_count=1), group_names=groups)
        self._group_dispatcher = Dispatcher(vocabularies, "make_class_index_kernel", strict=self.strict)

    def create_store(self) -> CompositeStore:
        return CompositeStore(
            [CounterStore(HEADER_SIZE), *(self.inner.create_store() for _ in range(len(self.groups)))]
        )

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        full_batch = self.inner.prepare_batch(replace(batch, groups=None))
        row_count = full_batch.row_count
        group_indices = self._get_group_indices(batch, row_count)[: batch.get_unpadded_row_count(row_count)]
        if invalid_count := np.count_nonzero(group_indices < 0):
            header = np.zeros(HEADER_SIZE, np.int64)
            header[INVALID_TARGET - INVALID_GROUP] = invalid_count
            store.stores[0].add_counts(header, transaction)
        if rows_per_group := dict(partition_rows_by_group(group_indices)):
            for group, group_batch in zip(
                rows_per_group, split_batch(full_batch, list(rows_per_group.values()), row_count), strict=True
            ):
                self.inner.update_store(store.stores[1 + group], group_batch, transaction)
        return row_count

    def _get_group_indices(self, batch: Batch, row_count: int) -> Array:
        """Return each row's group index, or a negative error code. Groups on a device cause a synchronization."""
        groups = batch.groups.cpu() if isinstance(batch.groups, torch.Tensor) else batch.groups
        if type(groups) is torch.Tensor and groups.dtype == torch.int64 and groups.shape == (row_count,) and row_count:
            group_indices: Array = groups.numpy()
            if self.groups.names == range(len(self.groups)) and 0 <= group_indices.min() <= group_indices.max() < len(
                self.groups
            ):
                return group_indices
        zeros = torch.zeros(row_count, dtype=torch.uint8, device="cpu")
        decoded_groups = self._group_dispatcher.classify_batch(
            Batch(zeros, zeros, None, groups, context=batch.context)
        ).groups
        return np.empty(0, np.int64) if decoded_groups is None else decoded_groups.numpy()

    def _split_state(self, state: State) -> list[State]:
        snapshot_count = self.inner.snapshot_count
        return [state[start : start + snapshot_count] for start in range(1, len(state), snapshot_count)]

    def compute_result(self, state: State) -> GroupedResult[R]:
        group_states = self._split_state(state)
        first_snapshot, *other_snapshots = merge_states(group_states)
        header = first_snapshot._replace(
            counts=state[0].counts, tables=tuple(table[:0] for table in first_snapshot.tables)
        )
        overall = self.inner.compute_result([merge_snapshots([first_snapshot, header]), *other_snapshots])
        return GroupedResult(
            overall, self.groups, [self.inner.compute_result(group_state) for group_state in group_states]
        )

    def get_invalid_counts(self, state: State) -> list[float]:
        return combine_invalid_counts(
            [
                MetricDefinition.get_invalid_counts(self, state),
                *map(self.inner.get_invalid_counts, self._split_state(state)),
            ],
            sum,
        )

    def get_warning(self, result: GroupedResult[R]) -> str | None:
        return self.inner.get_warning(result.overall)


def partition_rows_by_group(groups: Values) -> list[tuple[int, Values]]:
    """Return (group, row indices) for each non-negative value in `groups`, both in ascending order."""
    if not len(groups):
        return []
    if isinstance(groups, torch.Tensor):
        sorted_groups, order = groups.sort(stable=True)
        distinct_groups, sizes = torch.stack(sorted_groups.long().unique_consecutive(return_counts=True)).tolist()
        return [
            (group, row_indices)
            for group, row_indices in zip(distinct_groups, order.split(sizes), strict=True)
            if group >= 0
        ]
    # NumPy sorts narrow integers in linear time.
    narrow_groups = groups.astype(np.min_scalar_type(-1 - max(int(groups.max()), 0)))
    order = narrow_groups.argsort(kind="stable")
    sorted_groups = narrow_groups.take(order)
    starts = [0, *(np.flatnonzero(sorted_groups[1:] != sorted_groups[:-1]) + 1).tolist()]
    runs = zip(sorted_groups[starts].tolist(), starts, [*starts[1:], None], strict=True)
    return [(group, order[start:end]) for group, start, end in runs if group >= 0]


def split_batch(batch: Batch, row_selections: list[Array], row_count: int) -> list[Batch]:
    """Return one batch for each array of row indices in `row_selections`."""
    order, starts = np.concatenate(row_selections), [*accumulate(map(len, row_selections[:-1]))]

    def split_argument(name: str, value: Any) -> Sequence[Any]:
        return split_rows(value, order, starts, row_count, name)

    named_chunks = {name: split_argument(name, value) for name, value in batch.named_inputs.items()}
    inputs = (
        split_argument(batch.preds_name, batch.preds),
        split_argument("target", batch.target),
        split_argument("weight", batch.weight),
    )
    error_labels = batch.preds_name, "in its group's row"
    return [
        Batch(
            preds,
            target,
            weight,
            None,
            {name: chunks[index] for name, chunks in named_chunks.items()},
            batch.context,
            None,
            *error_labels,
        )
        for index, (preds, target, weight) in enumerate(zip(*inputs, strict=True))
    ]
