"""Accumulators that follow torchmetrics' rules for thresholds and score types."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from streammetrics.compat.score_type import check_logits_are_proved
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.fast_paths import run_fast_paths
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CompositeStore, CounterStore, RowStore, Store
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.definitions.samples import SampleDefinition
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import Classes
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.inputs.dispatch import Dispatcher, count_single_batch
from streammetrics.inputs.errors import InvalidSamplesError
from streammetrics.inputs.options import to_score_unit
from streammetrics.kernels import get_batch_converter
from streammetrics.kernels.counter_view import CounterView, Values, get_body, get_header, get_invalid_counts
from streammetrics.kernels.cursors import get_address
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.spec import INVALID_PREDS, INVALID_TARGET, CountSpec, Labels
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.formulas import Counts, get_array_namespace

INVALID_PREDS_COUNTER_INDEX = INVALID_TARGET - INVALID_PREDS


class CountTable(CounterView):
    """A view of the counters without their header, which several scores may share."""

    _counts: Counts | None = None

    @property
    def counts(self) -> Counts:
        """The counts of each class. For a binary task, only those of the positive class."""
        if self._counts is None:
            counts = Counts.from_columns(self.matrix) if self.spec.threshold_spec else Counts.from_counters(self)
            if self.spec.top_k:  # A sample whose class is among the top k counts as predicted to be in it.
                hits_by_target, hits_by_prediction = self.get_top_k_hits(self.spec.top_k[0])
                tp, fp, fn = counts.tp + hits_by_target, counts.fp - hits_by_prediction, counts.fn - hits_by_target
                counts = Counts(tp, fp, fn, unanswered=counts.unanswered)
            self._counts = counts
        return self._counts


class BatchCounts(NamedTuple):
    """The counts of one batch, on its device. Each list has one entry per score type."""

    row_count: int
    counts: list[Values]  # Each starts with its header.
    tables: list[CountTable]


# The counts of one batch by (definition, target encoding), so that metrics with equal settings count it once.
# An entry also holds the unpadded row count, and the context's `one_hot` and `label_ndim` after the batch.
BatchCache: TypeAlias = dict[tuple["TableDefinition", bool | None], tuple[BatchCounts, int, bool | None, int]]


def count_non_probabilities(headers: list[Values]) -> Values:
    """Return the number of scores that are valid as logits but not as probabilities."""
    logits_header, probabilities_header = headers
    return probabilities_header[INVALID_PREDS_COUNTER_INDEX] - logits_header[INVALID_PREDS_COUNTER_INDEX]


def select_table(tables: list[CountTable], outside_count: Values, earlier_inside_count: float = 0) -> CountTable:
    """Return the logits table, `tables[0]`, if `outside_count` is positive, and otherwise the probabilities table.

    On the host it raises if logits are not proved. On a device it does not synchronize, and `compute()` checks.
    """
    if isinstance(outside_count, Tensor):
        return CountTable(tables[0].spec, torch.where(outside_count > 0, tables[0].body, tables[1].body))
    if outside_count > 0:
        check_logits_are_proved(outside_count, earlier_inside_count + tables[1].matrix.sum())
    return tables[0] if outside_count > 0 else tables[1]


class TableDefinition(SampleDefinition[CountTable]):
    """Counts as `inner_definition` does, but compares with the threshold by `>`.

    If `guess`, it counts each batch both as logits and as probabilities. The number of scores outside 0 to 1 is then a
    counter, which is summed over batches and ranks like the others.
    """

    kind, supports_fast_path = "TorchmetricsTables", True

    def __init__(self, inner_definition: ClassifierDefinition[Any], guess: bool) -> None:
        self.settings = Settings({"kind": self.kind, "guess": guess, "accumulator": inner_definition.settings.values})
        self.spec = spec = inner_definition.dispatcher.spec
        self.strict, threshold_specs = (
            inner_definition.strict,
            [spec.threshold_spec and replace(spec.threshold_spec, is_exclusive=True)],
        )
        if (threshold_spec := threshold_specs[0]) and guess:
            logit_thresholds = tuple(to_score_unit(np.array(threshold_spec.thresholds), "logits").tolist())
            threshold_specs = [
                replace(threshold_spec, thresholds=logit_thresholds, low=-np.inf, high=np.inf, unit="logits"),
                replace(threshold_spec, low=0, high=1),
            ]
        self.dispatchers = [
            inner_definition.dispatcher.create_variant(spec=replace(spec, threshold_spec=variant_spec))
            for variant_spec in threshold_specs
        ]
        self.dispatcher = self.fast_path_dispatcher = self.dispatchers[0]
        self.detects_score_type = len(threshold_specs) > 1
        for probabilities_dispatcher in self.dispatchers[1:]:
            probabilities_dispatcher.strict = False
        self.snapshot_count, self.counter_count, self.supports_fast_path = (
            len(threshold_specs),
            len(threshold_specs) * spec.size,
            self.supports_fast_path and not self.detects_score_type,
        )
        self.fast_paths: dict[bool | None, tuple[Any, ...]] = {}  # the latest, for each target encoding
        self.fused_steps: dict[Any, Any] = {}  # for `compat.fused`

    def create_store(self) -> Store:
        return (
            CompositeStore([CounterStore(self.spec.size), CounterStore(self.spec.size)])
            if self.detects_score_type
            else CounterStore(self.spec.size)
        )

    def get_counter_buffers(self, store: Any) -> list[Any]:
        """Return the counter buffer of each score type."""
        return store.stores if self.detects_score_type else [store]

    def count_probabilities(self, store: Any) -> float:
        """Return the number of scores counted on the CPU that are valid probabilities."""
        return float(CountTable(self.spec, get_body(store.stores[1].integers)).matrix.sum())

    def update_dense_batch(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        fast_paths = []
        for dispatcher, buffer in zip(self.dispatchers, self.get_counter_buffers(store), strict=True):
            row_count = dispatcher.dispatch_batch(buffer, batch, transaction)
            if batch.context.fast_path and batch.context.fast_path.dense:
                fast_paths.append(batch.context.fast_path)
        if len(fast_paths) == self.snapshot_count:
            self.fast_paths[batch.context.one_hot] = tuple(fast_paths)
        return row_count

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        """If `batch` has a batch cache, count it separately, cache its counts, and then add them to `store`."""
        batch_cache: BatchCache | None = batch.named_inputs.get("batch_cache")
        if batch_cache is None:
            return super().update_store(store, batch, transaction)
        key = self, batch.context.one_hot
        entry = batch_cache.get(key)
        if entry is None or batch.get_unpadded_row_count(entry[0].row_count) != entry[1]:
            batch_counts = self.compute_batch_counts(batch)
            entry = batch_cache[key] = (
                batch_counts,
                batch.get_unpadded_row_count(batch_counts.row_count),
                batch.context.one_hot,
                batch.context.label_ndim,
            )
        batch_counts, _, batch.context.one_hot, batch.context.label_ndim = entry
        self.add_batch_counts(store, batch_counts, transaction)
        return batch_counts.row_count

    def compute_batch_counts(self, batch: Batch) -> BatchCounts:
        """Return the counts of `batch` alone, without a device synchronization."""
        batch_counts = self.try_fast_batch_counts(batch.preds, batch.target, batch.context.one_hot)
        if batch_counts and batch.get_unpadded_row_count(batch_counts.row_count) == batch_counts.row_count:
            return batch_counts
        row_count = count_single_batch(super().update_store, batch_store := self.create_store(), batch)
        counts = [buffer.get_batch_counts() for buffer in self.get_counter_buffers(batch_store)]
        return BatchCounts(row_count, counts, [CountTable(self.spec, get_body(vector)) for vector in counts])

    def try_fast_batch_counts(self, preds: Any, target: Any, one_hot: bool | None) -> BatchCounts | None:
        """Return the counts of all rows, or None if the latest host fast path does not match or a sample is invalid."""
        fast_paths = self.fast_paths.get(one_hot)
        if not fast_paths or not fast_paths[0].on_host:
            return None
        counts, tables, strict = [], [], self.strict
        for fast_path in fast_paths:
            vector = np.zeros(self.spec.size, np.int64)
            row_count = fast_path.try_fast_update((preds, target, None, None), get_address(vector), 0, strict)
            if not row_count:
                return None
            counts.append(vector)
            tables.append(CountTable(self.spec, get_body(vector)))
            strict = False  # A score need not be a probability.
        return BatchCounts(row_count, counts, tables)

    def add_batch_counts(self, store: Any, batch_counts: BatchCounts, transaction: Transaction) -> None:
        for buffer, counts in zip(self.get_counter_buffers(store), batch_counts.counts, strict=True):
            buffer.add_counts(counts, transaction)

    def compute_result(self, state: State) -> CountTable:
        tables = [
            CountTable(self.spec, to_host_array(snapshot.tables[0]) if snapshot.tables else get_body(snapshot.counts))
            for snapshot in state
        ]
        return (
            select_table(tables, count_non_probabilities([snapshot.counts for snapshot in state]))
            if self.detects_score_type
            else tables[0]
        )


@lru_cache(maxsize=64)
def _get_row_dispatcher(dispatcher: Dispatcher, row_count: int) -> Dispatcher:
    return dispatcher.create_variant(
        spec=replace(dispatcher.spec, groups=Labels(row_count)), group_names=Classes(row_count, min_count=1)
    )


class RowTableDefinition(TableDefinition):
    """For multidim_average="samplewise": stores the counters of each row."""

    kind, supports_graph_capture, supports_fast_path = "TorchmetricsRows", False, False

    def create_store(self) -> CompositeStore:
        return CompositeStore([RowStore((np.empty((0, self.spec.body_size), np.int64),)) for _ in self.dispatchers])

    def get_counter_buffers(self, store: Any) -> list[Any]:
        return [row_store.header for row_store in store.stores]

    def count_probabilities(self, store: Any) -> float:
        tables = (table for [table] in store.stores[1].iterate_tables() if isinstance(table, np.ndarray))
        return float(sum(CountTable(self.spec, table).matrix.sum() for table in tables))

    def update_dense_batch(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        self.add_batch_counts(store, batch_counts := self.compute_batch_counts(batch), transaction)
        return batch_counts.row_count

    def compute_batch_counts(self, batch: Batch) -> BatchCounts:
        target = convert_to_tensor(batch.target, "target")
        if target.ndim < 2 + bool(self.spec.columns):
            raise ValueError(f'target has shape {tuple(target.shape)}, but "samplewise" needs one more axis.')
        if (
            target.ndim == 2 and not batch.context.one_hot
        ):  # One-hot rows would leave no axis to score each of them over.
            batch.context.one_hot, batch.context.has_proved_labels = False, True
        row_count, headers, tables = len(target), [], []
        row_grouped_batch = replace(batch, target=target, groups=torch.arange(row_count, device=target.device))
        for dispatcher in self.dispatchers:
            row_dispatcher = _get_row_dispatcher(dispatcher, max(row_count, 1))
            counts = row_dispatcher.compute_batch_counts(row_grouped_batch).get_batch_counts()
            headers.append(get_header(counts))
            tables.append(
                CountTable(
                    self.spec,
                    CounterView.from_grouped_counts(row_dispatcher.spec, counts).body[
                        : batch.get_unpadded_row_count(row_count)
                    ],
                )
            )
        return BatchCounts(row_count, headers, tables)

    def add_batch_counts(self, store: Any, batch_counts: BatchCounts, transaction: Transaction) -> None:
        for row_store, header, table in zip(store.stores, batch_counts.counts, batch_counts.tables, strict=True):
            row_store.header.add_counts(header, transaction)
            row_store.append_rows([table.body], transaction)


class ExactMatchDefinition(TableDefinition):
    """For multiclass exact match: each row is a sample of class 0, predicted as 1 if any element is incorrect."""

    kind, supports_fast_path = "TorchmetricsWholeRows", False

    def __init__(self, inner_definition: ClassifierDefinition[Any], guess: bool) -> None:
        super().__init__(inner_definition, guess)
        self._class_index_dispatcher = inner_definition.class_index_dispatcher
        self._count_dispatcher = Dispatcher.from_class_index_spec(CountSpec(Labels(2), Labels(2)))
        self.spec, self.counter_count = self._count_dispatcher.spec, self._count_dispatcher.spec.size

    def update_dense_batch(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        classified = self._class_index_dispatcher.classify_batch(batch)
        if not classified.is_empty:
            to_array, row_count = get_batch_converter(classified.true_indices.device), len(classified.true_indices)
            true_indices, predicted_indices = (
                to_array(classified.true_indices).reshape(row_count, -1),
                to_array(classified.predicted_indices).reshape(row_count, -1),
            )
            xp, has_error = (
                get_array_namespace(true_indices),
                ((true_indices >= 0) & (true_indices != predicted_indices)).any(1),
            )
            # A row takes its lowest invalid code, or the ignored code if all its samples are ignored.
            min_codes = xp.amin(true_indices, 1)
            codes = xp.where(min_codes <= INVALID_TARGET, min_codes, xp.amax(true_indices, 1).clip(max=0))
            self._count_dispatcher.dispatch_batch(store, Batch(has_error, codes), transaction)
        return classified.plan.row_count


class TorchmetricsTables(Accumulator[CountTable]):
    """Counts as `accumulator` does, but by torchmetrics' rules. If `guess`, it also accepts logits."""

    _definition: TableDefinition
    _definition_class = TableDefinition

    def __init__(self, accumulator: Accumulator[Any], guess: bool) -> None:
        assert isinstance(accumulator._definition, ClassifierDefinition)
        self._init_wrapper(_get_table_definition(self._definition_class, accumulator._definition, guess), accumulator)

    def update_both_score_types(self, preds: Any, target: Any) -> None:
        """Run `update`, with a fast path for a definition that counts both logits and probabilities."""
        local_state: Any = self._local_states[0]
        if not is_dynamo_compiling() and (fast_paths := self._definition.fast_paths.get(local_state.one_hot)):
            with self._lock:
                if run_fast_paths([(local_state, fast_paths, preds, target, None, None)]):
                    return
        self.update(preds, target)

    def stage_update(self, preds: Any, target: Any, batch_cache: BatchCache, transaction: Transaction) -> CountTable:
        """Add an update to `transaction`, and return the batch's table, without a device synchronization.

        The score type is detected from all batches so far. The caller holds the lock.
        """
        definition, local_state = self._definition, self._local_states[0]
        key = definition, local_state.one_hot
        local_state.update_store(Batch(preds, target, named_inputs={"batch_cache": batch_cache}), transaction)
        batch_counts = batch_cache[key][0]
        if not definition.detects_score_type:
            return batch_counts.tables[0]
        outside_count = count_non_probabilities(batch_counts.counts)
        if not isinstance(outside_count, Tensor):
            outside_count += count_non_probabilities(
                [buffer.integers for buffer in definition.get_counter_buffers(local_state.store)]
            )
            return select_table(
                batch_counts.tables,
                outside_count,
                definition.count_probabilities(local_state.store) if outside_count else 0,
            )
        if not outside_count.is_meta:
            outside_count += count_non_probabilities(
                [
                    buffer.get_device_buffer(outside_count.device)
                    for buffer in definition.get_counter_buffers(local_state.store)
                ]
            )
        return select_table(batch_counts.tables, outside_count)

    def compute_batch_table(self, preds: Any, target: Any, validate: bool) -> CountTable:
        """Return a batch's table without accumulating it. If `validate`, synchronize to detect invalid samples."""
        definition = self._definition
        batch_counts = definition.try_fast_batch_counts(preds, target, None) or definition.compute_batch_counts(
            Batch(preds, target)
        )
        header = batch_counts.counts[0]
        if validate and definition.strict and isinstance(header, Tensor) and not header.is_meta:
            check_invalid_counts(get_invalid_counts(header).tolist())
            if definition.detects_score_type:
                outside_count = count_non_probabilities(batch_counts.counts).item()
                check_logits_are_proved(outside_count, batch_counts.tables[1].matrix.sum().item())
        return (
            select_table(batch_counts.tables, count_non_probabilities(batch_counts.counts))
            if definition.detects_score_type
            else batch_counts.tables[0]
        )


def check_invalid_counts(invalid_counts: list[float]) -> None:
    """Raise if any of `invalid_counts` is nonzero. The functional API has no `compute()` to raise later."""
    if any(invalid_counts):
        raise InvalidSamplesError(
            f"{int(sum(invalid_counts)):,} samples have a target that is not a class, or NaN or out-of-range preds. "
            "To see the first, move the tensors to the CPU."
        )


class TorchmetricsRows(TorchmetricsTables):
    """Stores the counts of each row."""

    _definition_class = RowTableDefinition


class TorchmetricsWholeRows(TorchmetricsTables):
    """Counts the rows with and without an incorrect prediction."""

    _definition_class = ExactMatchDefinition


@lru_cache(maxsize=64)
def _get_table_definition(
    definition_class: type[TableDefinition], inner_definition: ClassifierDefinition[Any], guess: bool
) -> TableDefinition:
    return definition_class(inner_definition, guess)
