"""The definition of `PerCase`: the pooled counts of an inner definition, and the counts of each row."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.state import (
    FLOATING_FLAG_BIT,
    PLACEHOLDER_SNAPSHOT,
    SnapshotLayout,
    State,
    StoreSnapshot,
    merge_snapshots,
)
from streammetrics.core.stores import CompositeStore, RowStore
from streammetrics.definitions import per_sample
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.definitions.samples import count_ragged_batch
from streammetrics.definitions.spans import SpanDefinition
from streammetrics.definitions.wrappers import WrapperDefinition
from streammetrics.inputs import checks, ids
from streammetrics.inputs.batch import Batch, is_list_of_rows, to_row_list
from streammetrics.kernels import span_rows
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import CPU, to_host_array, to_tensor
from streammetrics.kernels.row_buffer import RowChunk
from streammetrics.kernels.spec import HEADER_SIZE, Array, ClassIndices, RowCountOutputs
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.classification import ClassScores, Schema
from streammetrics.results.per_case import PerCaseResult

R = TypeVar("R", bound=ClassScores, covariant=True)

MAX_BYTES = 256 * 2**20


class RowCountStore(RowStore):
    """Stores each row's counts and optional weight as tables. Its header buffer also holds the pooled counts."""

    def __init__(self, counter_count: int, width: int, max_bytes: int) -> None:
        super().__init__((np.empty((0, width), np.int64), np.empty((0, 0))), max_bytes)
        self.header, self.width = CounterBuffer(counter_count), width

    def take_snapshot(self) -> State:
        empty_header = np.zeros(HEADER_SIZE, np.int64)
        chunks = [tuple(map(to_host_array, tables)) for tables in self.iterate_tables()]
        return [
            merge_snapshots(
                [
                    StoreSnapshot(self.header.compute_total(), self.empty_tables, _convert_to_layout),
                    *(StoreSnapshot(empty_header, tables) for tables in chunks),
                ]
            )
        ]


def _convert_to_layout(snapshot: StoreSnapshot, layout: SnapshotLayout) -> StoreSnapshot:
    """If any row is weighted, convert the counts to float64 and give unweighted rows the weight 1."""
    if not layout.has_flag(FLOATING_FLAG_BIT):
        return snapshot
    bodies, weights = snapshot.tables
    weights = weights if weights.shape[1] else np.ones((len(bodies), 1))
    return StoreSnapshot(snapshot.counts, (bodies.astype(np.float64, copy=False), weights), _convert_to_layout)


class CaseStore(CompositeStore):
    """The row counts and the two ID tables of `inputs.ids`, all in arrival order."""

    def __init__(self, counter_count: int, width: int, max_bytes: int) -> None:
        self.count_store, self.max_bytes, self.used_bytes = RowCountStore(counter_count, width, max_bytes), max_bytes, 0
        self.id_text, self.id_integers = (
            RowStore((np.empty((0, 1), dtype),), max_bytes) for dtype in (np.uint8, np.int64)
        )
        super().__init__([self.count_store, self.id_text, self.id_integers])

    def merge_snapshot(self, snapshots: Iterator[StoreSnapshot], transaction: Transaction) -> None:
        member_snapshots = [next(snapshots, PLACEHOLDER_SNAPSHOT) for _ in self.stores]
        super().merge_snapshot(iter(member_snapshots), transaction)
        byte_count = sum(
            table.nbytes for snapshot in member_snapshots if not snapshot.is_placeholder for table in snapshot.tables
        )
        transaction.add_assignment(self, "used_bytes", self.used_bytes + byte_count)

    def create_empty(self, transaction: Transaction) -> CaseStore:
        return CaseStore(self.count_store.header.size, self.count_store.width, self.max_bytes)


class CaseRowWriter:
    """Appends the rows of one update to a store, and enforces its `max_bytes`."""

    def __init__(self, store: CaseStore, transaction: Transaction) -> None:
        self._store, self._transaction = store, transaction
        self._weight_ranges: list[Any] = []  # (weight table, start, row count) of each range of weighted rows
        self.pooled, self.row_count, self._used_bytes = store.count_store.header, 0, store.used_bytes

    @property
    def destination(self) -> RowCountOutputs:
        return RowCountOutputs(self.pooled, self._allocate_table, self._reserve_rows)

    def _reserve_rows(self, row_count: int, weighted: bool, device: torch.device) -> tuple[RowChunk, int]:
        count_store = self._store.count_store
        self._reserve_bytes(8 * row_count * (count_store.width + weighted))
        row_format = (count_store.width, "float64" if weighted else "int64"), (int(weighted), "float64")
        chunk, start = count_store.reserve_rows(row_count, row_format, device, self._transaction)
        chunk.commit_rows(start + row_count, self._transaction)
        self.row_count += row_count
        self._weight_ranges += [(chunk.tables[1], start, row_count)] if weighted else []
        return chunk, start

    def _set_unit_weights(self) -> None:
        """Set every row's weight to 1, overwriting what the kernels write."""
        for table, start, row_count in self._weight_ranges:
            self._transaction.add_operation(to_tensor(table)[start : start + row_count].fill_, 1)

    def _allocate_table(self, row_count: int, weights: torch.Tensor | None, device: torch.device) -> Any:
        chunk, start = self._reserve_rows(row_count, weights is not None, device)
        if weights is not None:
            # Per-sample weights apply within a case, and the case itself gets the weight 1.
            is_per_row = weights.numel() == row_count or not any(weights.stride()[1:])
            row_weights = weights.as_strided((row_count,), weights.stride()[:1]) if is_per_row else 1
            to_tensor(chunk.tables[1])[start : start + row_count, 0] = row_weights
        return chunk.tables[0][start : start + row_count]

    def pad_to_row_count(self, row_count: int) -> None:
        """Append zero rows up to `row_count`. Kernels skip empty rows, which must stay aligned with the IDs."""
        if row_count > self.row_count:
            self._allocate_table(row_count - self.row_count, None, CPU)[:] = 0

    def finish_batch(self, batch: Batch, row_count: int) -> None:
        """Finish the update by appending the IDs. `row_count` is the batch's row count, including padding."""
        if not row_count:
            return
        self.pad_to_row_count(batch.get_unpadded_row_count(row_count))
        if _has_misleading_weight_strides(batch.weight):
            self._set_unit_weights()
        text, integers = ids.encode_ids(batch.named_inputs.get("ids"), row_count, self.row_count)
        self._reserve_bytes(len(text) + (0 if integers is None else integers.nbytes))
        self._store.id_text.append_rows([text], self._transaction)
        if integers is not None:
            self._store.id_integers.append_rows([integers], self._transaction)
        self._transaction.add_assignment(self._store, "used_bytes", self._used_bytes)

    def _reserve_bytes(self, byte_count: int) -> None:
        self._used_bytes += byte_count
        if self._used_bytes > self._store.max_bytes:
            count_store = self._store.count_store
            raise ValueError(
                f"PerCase keeps {8 * count_store.width:,} bytes and an id for each row, and this batch would pass "
                f"max_bytes={self._store.max_bytes:,}, so it was not counted. compute() still has all "
                f"{count_store.row_count:,} earlier rows. Raise max_bytes, and call reset() between epochs."
            )


class PerCaseDefinition(WrapperDefinition[PerCaseResult[R]]):
    supports_graph_capture, snapshot_count = False, 3

    def __init__(self, inner: MetricDefinition[R], schema: Schema, max_bytes: int) -> None:
        """`schema` describes the counts of one case."""
        self._max_bytes = checks.check_integer("max_bytes", max_bytes, 1)
        super().__init__(inner, {"kind": "PerCase", "max_bytes": self._max_bytes})
        self.counter_count, self._schema = inner.counter_count + 2 * HEADER_SIZE, schema

    @abstractmethod
    def count_rows(self, writer: CaseRowWriter, batch: Batch, transaction: Transaction) -> int:
        """Count the batch's unpadded rows into `writer`, and return its row count including padding."""

    def create_store(self) -> CaseStore:
        return CaseStore(self.inner.counter_count, self._schema.spec.body_size, self._max_bytes)

    def make_batch(self, preds: Any, target: Any, *, weight: Any = None, ids: Any = None) -> Batch:
        return Batch(preds, target, weight, named_inputs={"ids": ids})

    def update_store(self, store: CaseStore, batch: Batch, transaction: Transaction) -> int:
        writer = CaseRowWriter(store, transaction)
        writer.finish_batch(batch, row_count := self.count_rows(writer, batch, transaction))
        return row_count

    def compute_result(self, state: State) -> PerCaseResult[R]:
        return self.compute_result_with_mask(state)[0]

    def compute_result_with_mask(self, state: State) -> tuple[PerCaseResult[R], Array]:
        """Return the result, and a mask of the stored cases that it includes, which are those with any counts."""
        count_snapshot, text, integers = (snapshot.to_host() for snapshot in state)
        bodies, weights = count_snapshot.tables
        # A row with no counted samples may have an invalid weight.
        weights = np.where(bodies.any(1), weights[:, 0] if weights.shape[1] else 1.0, 0.0)
        case_ids, case_indices = _assign_case_indices(ids.decode_ids(text.tables[0], integers.tables[0]))
        if len(case_ids) < len(bodies):
            order = np.argsort(case_indices, kind="stable")
            starts = np.searchsorted(case_indices[order], np.arange(len(case_ids)))
            bodies, weights = np.add.reduceat(bodies[order], starts), np.maximum.reduceat(weights[order], starts)
        pooled = self.inner.compute_result([StoreSnapshot(count_snapshot.counts)])
        return PerCaseResult(pooled, self._schema, bodies, case_ids, weights), bodies.any(-1)


def _has_misleading_weight_strides(weight: Any) -> bool:
    """Return whether kernels, which check strides, could mistake per-sample weights for per-row weights.

    That happens if `weight` is expanded, or if a ragged row has one sample.
    """
    if isinstance(weight, torch.Tensor | np.ndarray) and weight.ndim > 1:
        strides = weight.stride() if isinstance(weight, torch.Tensor) else weight.strides
        return math.prod(weight.shape[1:]) > 1 and 0 in strides[1:]
    return is_list_of_rows(weight) and any(len(row) > 1 for row in to_row_list(weight))


def _assign_case_indices(row_ids: list[Any]) -> tuple[list[Any], Array]:
    """Return the case IDs in first-seen order, and each row's case index. A missing ID is the row number."""
    index_by_id: dict[Any, int] = {}
    case_indices = [
        index_by_id.setdefault((row_index,) if row_id is None else row_id, len(index_by_id))
        for row_index, row_id in enumerate(row_ids)
    ]
    return [key[0] if isinstance(key, tuple) else key for key in index_by_id], np.array(case_indices, np.int64)


class ClassifierPerCaseDefinition(PerCaseDefinition[Any]):
    def __init__(self, inner: ClassifierDefinition[Any], max_bytes: int) -> None:
        super().__init__(inner, inner.schema._replace(spec=inner.schema.spec.row_spec, per_sample=False), max_bytes)
        self.classifier, self._dispatcher = inner, inner.dispatcher.create_variant("make_row_count_kernel")

    def count_rows(self, writer: CaseRowWriter, batch: Batch, transaction: Transaction) -> int:
        return count_ragged_batch(self._dispatcher, self._update_dense_batch, writer, batch, transaction)

    def _update_dense_batch(self, writer: CaseRowWriter, batch: Batch, transaction: Transaction) -> int:
        writer.pad_to_row_count(batch.first_row_index)  # Earlier rows of a ragged batch may have had no samples.
        schema = self.classifier.schema
        if schema.per_sample:
            per_sample.accumulate_row_scores(
                writer.pooled,
                self.classifier.class_index_dispatcher.classify_batch(batch),
                schema.ignored,
                transaction,
            )
        return self._dispatcher.dispatch_batch(writer.destination, batch, transaction)


class SpanPerCaseDefinition(PerCaseDefinition[Any]):
    def __init__(self, inner: SpanDefinition, max_bytes: int) -> None:
        super().__init__(inner, inner.schema, max_bytes)
        self.spans = inner

    def count_rows(self, writer: CaseRowWriter, batch: Batch, transaction: Transaction) -> int:
        row_count, tokens, end_offsets, weight = self.spans.parse_sentences(batch)
        if not tokens.is_empty:
            class_indices = ClassIndices(tokens.true_indices, tokens.predicted_indices)
            span_rows.count_span_rows(
                writer.destination, self.spans.grammar, class_indices, end_offsets, weight, transaction
            )
        return row_count


def make_per_case_definition(inner: MetricDefinition[Any], max_bytes: int) -> PerCaseDefinition[Any]:
    if isinstance(inner, ClassifierDefinition):
        return ClassifierPerCaseDefinition(inner, max_bytes)
    if isinstance(inner, SpanDefinition):
        return SpanPerCaseDefinition(inner, max_bytes)
    if inner.settings.values["kind"] == "Multilabel":
        raise ValueError('PerCase takes a Multilabel only without top_k and with targets="indicators".')
    raise ValueError(
        f"PerCase takes a Binary, Multiclass, Multilabel or Spans, and not a {inner.settings.values['kind']}. "
        "Grouped, Window and Collection go outside it, as in Grouped(PerCase(Binary()), groups)."
    )
