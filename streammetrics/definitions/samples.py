"""The base class of the definitions that compare predictions with a target."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from streammetrics.core.definition import MetricDefinition
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.kernels.transaction import Transaction

R = TypeVar("R", covariant=True)


def count_ragged_batch(
    dispatcher: Dispatcher,
    update_dense_batch: Callable[[Any, Batch, Transaction], int],
    store: Any,
    batch: Batch,
    transaction: Transaction,
) -> int:
    """Call `update_dense_batch` for each row of a ragged batch, and otherwise once. Return the row count."""
    row_batches = batch.split_ragged_rows()
    if row_batches is None:
        return update_dense_batch(store, batch, transaction)
    dispatcher.infer_target_encoding(row_batches)
    for row_batch in row_batches:
        update_dense_batch(store, row_batch, transaction)
    return len(batch.target)


class SampleDefinition(MetricDefinition[R]):
    """Accepts a ragged list of masks or sentences as one batch, and counts it row by row."""

    dispatcher: Dispatcher

    @property
    def target_dispatcher(self) -> Dispatcher:  # type: ignore[override]
        return self.dispatcher

    @abstractmethod
    def update_dense_batch(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        """Count a batch whose rows all have the same shape, and return its row count."""

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        return count_ragged_batch(self.dispatcher, self.update_dense_batch, store, batch, transaction)

    def prepare_batch(self, batch: Batch) -> Batch:
        self.dispatcher.infer_target_encoding(batch.split_ragged_rows() or [batch])
        if batch.row_count == 1 and isinstance(batch.target, Tensor):
            batch.target = self.dispatcher.convert_inputs(batch, False)[1]  # This restores a squeezed image's row axis.
        return batch
