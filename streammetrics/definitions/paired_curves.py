"""The definition of `Paired` for curves: each model's scores, stored in the same row order."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

import numpy as np

from streammetrics.core.state import State
from streammetrics.core.stores import CompositeStore
from streammetrics.definitions.curves import CurvesDefinition, OrderedScoreStore
from streammetrics.definitions.paired import PairedDefinition, check_equal_sample_counts, split_by_model
from streammetrics.inputs.batch import Batch
from streammetrics.kernels.counter_view import get_invalid_counts
from streammetrics.kernels.row_buffer import get_row_bytes
from streammetrics.kernels.spec import HEADER_SIZE, INVALID_PREDS, INVALID_TARGET
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.curves import CurvesResult
from streammetrics.results.paired_curves import PairedCurvesResult


class ModelScoreStore(OrderedScoreStore):
    """Stores one model's rows."""

    def count_pending_rows(self, transaction: Transaction) -> int:
        """Return the number of rows that `transaction` appends."""
        chunks = takewhile(transaction.reserved_rows.__contains__, reversed(self.chunks))
        return sum(transaction.reserved_rows[chunk] - chunk.used_row_count for chunk in chunks)

    def would_exceed_max_bytes(self, transaction: Transaction) -> bool:
        return self.remaining_bytes < 0 and self.max_bytes < sum(
            transaction.reserved_rows.get(chunk, chunk.used_row_count) * get_row_bytes(chunk.row_format)
            for chunk in self.chunks
        )


class PairedCurvesDefinition(PairedDefinition[CurvesResult]):
    """Every sample is stored, even an excluded one, so row i of both stores is the same sample.

    Merges and ranks concatenate both stores in the same order. Histograms would lose the pairing, so there are none.
    """

    supports_graph_capture, counter_count, snapshot_count = False, 2 * HEADER_SIZE, 2

    def __init__(self, inner: CurvesDefinition) -> None:
        super().__init__(inner)
        self._curves, self._max_bytes = inner.create_unbinned_variant(), inner.max_bytes

    def create_store(self) -> CompositeStore:
        return CompositeStore([ModelScoreStore(self._curves, self._max_bytes) for _ in range(2)])

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        for model_store, model_batch in zip(store.stores, split_by_model(batch), strict=True):
            row_count = self._curves.update_store(model_store, model_batch, transaction)
            if model_store.would_exceed_max_bytes(transaction):
                raise ValueError(
                    f"Paired curves store every score, and with this batch those of {model_batch.preds_name} would "
                    f"exceed max_bytes={self._max_bytes:,}, so it was not counted. compute() still has all "
                    f"{model_store.row_count:,} earlier samples. Raise max_bytes, and call reset() between epochs."
                )
        check_equal_sample_counts(*(model_store.count_pending_rows(transaction) for model_store in store.stores))
        return row_count

    def _exclude_invalid_samples(self, state: State) -> State:
        """Return `state` with each sample that is invalid for either model excluded from both."""
        snapshot_a, snapshot_b = state = [snapshot.to_host() for snapshot in state]
        if not any(get_invalid_counts(snapshot.counts).any() for snapshot in state):
            return state
        truth_a, truth_b = snapshot_a.tables[1], snapshot_b.tables[1]
        is_invalid_for_b_only = (truth_a >= 0) & (truth_b < 0)
        if not self._curves.dispatcher.spec.columns:  # A multiclass sample spans all columns.
            is_invalid_for_b_only = is_invalid_for_b_only[:, 0]
        invalid_counts, truth = get_invalid_counts(snapshot_a.counts).copy(), np.minimum(truth_a, truth_b)
        invalid_counts[INVALID_TARGET - INVALID_PREDS] += np.count_nonzero(is_invalid_for_b_only)
        return [
            snapshot._replace(
                counts=np.r_[invalid_counts, snapshot.counts[len(invalid_counts) :]],
                tables=(snapshot.tables[0], truth, snapshot.tables[2]),
            )
            for snapshot in state
        ]

    def get_invalid_counts(self, state: State) -> list[float]:
        return super().get_invalid_counts(self._exclude_invalid_samples(state)) if self.strict else []

    def compute_result(self, state: State) -> PairedCurvesResult:
        return PairedCurvesResult(
            *(self._curves.compute_result([snapshot]) for snapshot in self._exclude_invalid_samples(state))
        )
