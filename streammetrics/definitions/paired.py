"""The base class of the definitions of `Paired`, and its definition for classifiers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CompositeStore, CounterStore
from streammetrics.definitions import per_sample
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import ClassifiedBatch, Dispatcher
from streammetrics.kernels import select_backend
from streammetrics.kernels.counter_view import CounterView, get_body
from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.spec import CountSpec, Labels
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.classification import Result
from streammetrics.results.paired import ModelResult, PairedResult

R = TypeVar("R", bound=ModelResult, covariant=True)
C = TypeVar("C", bound=Result, covariant=True)


class PairedDefinition(MetricDefinition[PairedResult[R]]):
    """A batch has model a's predictions as `preds`, and model b's in `named_inputs`."""

    def __init__(self, inner: MetricDefinition[R]) -> None:
        self.settings = Settings({"kind": "Paired", "accumulator": inner.settings.values})
        self.inner, self.strict = inner, inner.strict

    def make_batch(self, preds_a: Any, preds_b: Any, target: Any, *, weight: Any = None, ids: Any = None) -> Batch:  # type: ignore[override]
        named_inputs = {"preds_b": preds_b}
        if ids is not None:
            if "PerCase" not in self.settings.kinds:
                raise ValueError(f"ids needs Paired(PerCase(...)), but this is {self.settings}. Omit ids.")
            named_inputs["ids"] = ids
        return Batch(preds_a, target, weight, named_inputs=named_inputs, preds_name="preds_a")

    def prepare_batch(self, batch: Batch) -> Batch:
        return self.inner.prepare_batch(batch)


def split_by_model(batch: Batch) -> tuple[Batch, Batch]:
    return batch, replace(batch, preds=batch.named_inputs["preds_b"], preds_name="preds_b")


def count_paired_batch(
    dispatcher: Dispatcher,
    update_dense_pair: Callable[[Any, Batch, Batch, Transaction], int],
    store: Any,
    batch: Batch,
    transaction: Transaction,
) -> int:
    """Like `count_ragged_batch`, but pass both models' batches to `update_dense_pair`."""
    batches = split_by_model(batch)
    rows_a, rows_b = (model_batch.split_ragged_rows() for model_batch in batches)
    if rows_a is None or rows_b is None:
        return update_dense_pair(store, *batches, transaction)
    dispatcher.infer_target_encoding(rows_a)
    for pair in zip(rows_a, rows_b, strict=True):
        update_dense_pair(store, *pair, transaction)
    return len(batch.target)


def check_equal_sample_counts(count_a: int, count_b: int) -> None:
    if count_a != count_b:
        raise ValueError(
            f"target has {count_a:,} samples when read with preds_a, and {count_b:,} with preds_b. "
            "Give preds_a and preds_b the same shape."
        )


def exclude_invalid_samples(
    classified_a: ClassifiedBatch, classified_b: ClassifiedBatch
) -> tuple[ClassifiedBatch, ClassifiedBatch]:
    """Return both batches on one device, with each sample that is invalid for either model excluded from both."""
    truth_a, truth_b = classified_a.true_indices, classified_b.true_indices
    check_equal_sample_counts(truth_a.numel(), truth_b.numel())
    device = truth_b.device if truth_a.is_cpu else truth_a.device
    truth_a = upload_tensor(truth_a, device)
    truth = torch.where(truth_a < 0, truth_a, upload_tensor(truth_b, device))
    joint_a, joint_b = (
        classified._replace(true_indices=truth, predicted_indices=upload_tensor(classified.predicted_indices, device))
        for classified in (classified_a, classified_b)
    )
    return joint_a, joint_b


def make_class_index_batch(classified: ClassifiedBatch) -> Batch:
    """Return the batch for a `Dispatcher.from_class_index_spec`. Top-k counts need the scores."""
    preds = classified.scores if classified.spec.top_k else classified.predicted_indices
    return Batch(preds, classified.true_indices, classified.weight)


class PairedClassifierDefinition(PairedDefinition[C]):
    """Its stores are a's counts, b's counts, the 2 x 2 correctness table and, with a matrix, the joint table."""

    def __init__(self, inner: ClassifierDefinition[C]) -> None:
        super().__init__(inner)
        self._inner, spec = inner, inner.dispatcher.spec
        model_spec = replace(
            spec, threshold_spec=None
        )  # Its inputs are class indices, which must not be thresholded again.
        specs = [model_spec, model_spec, CountSpec(Labels(1), Labels(4))]
        if spec.matrix:
            specs.append(CountSpec(Labels(spec.target.size), Labels(spec.width**2), columns=spec.columns))
        self.counter_count, self.snapshot_count = sum(store_spec.size for store_spec in specs), len(specs)
        checks.check_state_size(self.counter_count, "With confusion_matrix=False, accuracy can still be compared.")
        self._dispatchers = [Dispatcher.from_class_index_spec(store_spec) for store_spec in specs]

    def create_store(self) -> CompositeStore:
        return CompositeStore([CounterStore(dispatcher.spec.size) for dispatcher in self._dispatchers])

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        dispatcher = self._inner.class_index_dispatcher
        return count_paired_batch(dispatcher, self._update_dense_batch, store.stores, batch, transaction)

    def _update_dense_batch(
        self, stores: list[CounterStore], batch_a: Batch, batch_b: Batch, transaction: Transaction
    ) -> int:
        dispatcher = self._inner.class_index_dispatcher
        (tensors_a, plan_a), (tensors_b, plan_b) = (
            dispatcher.get_or_create_plan(batch_a),
            dispatcher.get_or_create_plan(batch_b),
        )
        device, kernels = tensors_b[0].device, (plan_a.kernel, plan_b.kernel)
        layouts_match = (tensors_a[0].device, plan_a.layout.shape) == (device, plan_b.layout.shape)
        is_counted = (
            layouts_match
            and not self._inner.schema.per_sample
            and select_backend(device).try_count_pair(kernels, tensors_a, tensors_b, stores, transaction)
        )
        if plan_a.kernel and not is_counted:
            decided_a, decided_b = (
                dispatcher.classify_batch(batch_a, (tensors_a, plan_a)),
                dispatcher.classify_batch(batch_b, (tensors_b, plan_b)),
            )
            self._count_class_indices(stores, *exclude_invalid_samples(decided_a, decided_b), transaction)
        return plan_a.row_count

    def _count_class_indices(
        self,
        stores: list[CounterStore],
        decided_a: ClassifiedBatch,
        decided_b: ClassifiedBatch,
        transaction: Transaction,
    ) -> None:
        truth, weight = decided_a.true_indices, decided_a.weight
        predicted_a, predicted_b = decided_a.predicted_indices, decided_b.predicted_indices
        for dispatcher, store, decided in zip(self._dispatchers, stores, (decided_a, decided_b), strict=False):
            dispatcher.dispatch_batch(store, make_class_index_batch(decided), transaction)
            if self._inner.schema.per_sample:
                per_sample.accumulate_row_scores(store, decided, self._inner.schema.ignored, transaction)
        if decided_a.spec.matrix:
            self._dispatchers[3].dispatch_batch(
                stores[3],
                Batch(torch.add(predicted_b, predicted_a, alpha=decided_a.spec.width), truth, weight),
                transaction,
            )
        # Weights are ignored here, because weighted counts cannot be resampled.
        wrong_a, wrong_b, status_codes = predicted_a != truth, predicted_b != truth, truth.clamp(max=0)
        if decided_a.spec.columns:
            wrong_a, wrong_b, status_codes = (
                (wrong_a & (status_codes == 0)).any(-1),
                (wrong_b & (status_codes == 0)).any(-1),
                status_codes.amax(-1),
            )
        self._dispatchers[2].dispatch_batch(
            stores[2], Batch(torch.add(wrong_b, wrong_a.byte(), alpha=2), status_codes), transaction
        )

    def compute_result(self, state: State) -> PairedResult[C]:
        counts_a, counts_b, outcomes, *joint = (snapshot.counts for snapshot in state)
        spec, table = self._inner.dispatcher.spec, np.empty(0)
        if joint:
            matrix = CounterView(self._dispatchers[3].spec, get_body(joint[0])).matrix
            table = matrix.reshape(spec.columns or 1, spec.target.size, spec.width, spec.width)
        return PairedResult(
            self._inner.make_result(counts_a),
            self._inner.make_result(counts_b),
            get_body(outcomes).reshape(2, 2),
            table,
        )
