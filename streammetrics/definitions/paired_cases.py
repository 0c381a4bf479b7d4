"""The definitions of `Paired` for `PerCase`: each model's row counts, stored in the same row order."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streammetrics.core.state import State
from streammetrics.core.stores import CompositeStore
from streammetrics.definitions import per_sample
from streammetrics.definitions.paired import (
    PairedDefinition,
    count_paired_batch,
    exclude_invalid_samples,
    make_class_index_batch,
    split_by_model,
)
from streammetrics.definitions.per_case import (
    CaseRowWriter,
    ClassifierPerCaseDefinition,
    PerCaseDefinition,
    SpanPerCaseDefinition,
)
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.kernels import span_rows
from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.spec import ClassIndices
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.paired_cases import PairedCasesResult
from streammetrics.results.per_case import PerCaseResult


class PairedCasesDefinition(PairedDefinition[PerCaseResult[Any]]):
    """Its stores are a `CaseStore` for each model. Both get the same rows, IDs and valid samples."""

    supports_graph_capture = False

    def __init__(self, inner: PerCaseDefinition[Any]) -> None:
        super().__init__(inner)
        self._cases = inner
        self.counter_count, self.snapshot_count = 2 * inner.counter_count, 2 * inner.snapshot_count

    @abstractmethod
    def count_rows(self, writers: Sequence[CaseRowWriter], batch: Batch, transaction: Transaction) -> int:
        """Count the unpadded rows into each model's writer, and return the row count including padding."""

    def create_store(self) -> CompositeStore:
        return CompositeStore([self.inner.create_store() for _ in range(2)])

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        writers = [CaseRowWriter(model_store, transaction) for model_store in store.stores]
        row_count = self.count_rows(writers, batch, transaction)
        for writer in writers:
            writer.finish_batch(batch, row_count)
        return row_count

    def compute_result(self, state: State) -> PairedCasesResult:
        start_b = self.inner.snapshot_count
        (result_a, mask_a), (result_b, mask_b) = map(
            self._cases.compute_result_with_mask, (state[:start_b], state[start_b:])
        )
        return PairedCasesResult(result_a, result_b, np.stack([mask_a, mask_b]))


class PairedClassifierCasesDefinition(PairedCasesDefinition):
    def __init__(self, inner: ClassifierPerCaseDefinition) -> None:
        super().__init__(inner)
        self._classifier = inner.classifier
        # Its inputs are class indices, which must not be thresholded again.
        spec = replace(self._classifier.dispatcher.spec, threshold_spec=None)
        self._dispatcher = Dispatcher.from_class_index_spec(spec).create_variant("make_row_count_kernel")

    def count_rows(self, writers: Sequence[CaseRowWriter], batch: Batch, transaction: Transaction) -> int:
        dispatcher = self._classifier.class_index_dispatcher
        return count_paired_batch(dispatcher, self._update_dense_pair, writers, batch, transaction)

    def _update_dense_pair(
        self, writers: Sequence[CaseRowWriter], batch_a: Batch, batch_b: Batch, transaction: Transaction
    ) -> int:
        schema = self._classifier.schema
        pair = exclude_invalid_samples(*map(self._classifier.class_index_dispatcher.classify_batch, (batch_a, batch_b)))
        for writer, classified in zip(writers, pair, strict=True):
            writer.pad_to_row_count(batch_a.first_row_index)  # Earlier rows of a ragged batch may have had no samples.
            if not classified.is_empty:
                if schema.per_sample:
                    per_sample.accumulate_row_scores(writer.pooled, classified, schema.ignored, transaction)
                self._dispatcher.dispatch_batch(writer.destination, make_class_index_batch(classified), transaction)
        return pair[0].plan.row_count


class PairedSpanCasesDefinition(PairedCasesDefinition):
    def __init__(self, inner: SpanPerCaseDefinition) -> None:
        super().__init__(inner)
        self._spans = inner.spans

    def count_rows(self, writers: Sequence[CaseRowWriter], batch: Batch, transaction: Transaction) -> int:
        (row_count, tokens_a, *sentence_tensors), (_, tokens_b, *_) = map(
            self._spans.parse_sentences, split_by_model(batch)
        )
        for writer, tokens in zip(writers, exclude_invalid_samples(tokens_a, tokens_b), strict=True):
            if not tokens.is_empty:
                end_offsets, weight = (
                    None if tensor is None else upload_tensor(tensor, tokens.true_indices.device)
                    for tensor in sentence_tensors
                )
                class_indices = ClassIndices(tokens.true_indices, tokens.predicted_indices)
                span_rows.count_span_rows(
                    writer.destination, self._spans.grammar, class_indices, end_offsets, weight, transaction
                )
        return row_count
