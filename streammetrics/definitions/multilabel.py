"""The definition of `Multilabel` with `top_k` or `targets="indices"`, which extends the plain classifier's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CounterStore
from streammetrics.definitions import counts, per_sample
from streammetrics.definitions.samples import count_ragged_batch
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.classes import ClassDeclaration
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.inputs.label_lists import LabelListReader, LabelListTargetDispatcher
from streammetrics.kernels import get_backend_name, portable
from streammetrics.kernels.counter_view import CounterView, get_body, get_header
from streammetrics.kernels.devices import get_summation_device, to_array, upload_tensor
from streammetrics.kernels.label_lists import LabelLists, RankedRows, count_top_k_hits
from streammetrics.kernels.threads import import_module_once
from streammetrics.kernels.transaction import Transaction
from streammetrics.results import top_k as top_k_sums
from streammetrics.results.classification import MultilabelResult


class ExtendedMultilabelDefinition(MetricDefinition[MultilabelResult]):
    """Its counters are those of `classifier`, followed by the sums of `results.top_k`.

    On the CPU back end, one kernel counts a batch that has no invalid or ignored element. Any other batch goes to
    `classifier` as an indicator matrix, so the policies for such elements are implemented only there.
    """

    def __init__(
        self,
        classifier: counts.ClassifierDefinition[MultilabelResult],
        top_k: tuple[int, ...],
        reader: LabelListReader | None,
        settings: dict[str, Any],
    ) -> None:
        """`reader` is None if the targets are indicators."""
        self._classifier, self._top_k, self._reader = classifier, top_k, reader
        self.settings, self.strict = Settings(settings), classifier.strict
        self._spec, sum_count = classifier.dispatcher.spec, top_k_sums.get_counter_count(top_k)
        result_spec = replace(self._spec, extra_counter_count=self._spec.extra_counter_count + sum_count)
        self._schema = classifier.schema._replace(spec=result_spec, label_top_k=top_k)
        self.counter_count = result_spec.size
        checks.check_state_size(self.counter_count, "Use fewer values of top_k.")
        dispatcher = classifier.dispatcher
        self.target_dispatcher = LabelListTargetDispatcher(dispatcher.vocabularies) if reader else dispatcher
        self.supports_graph_capture = reader is None  # The row offsets of label lists are uploaded for each batch.

    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count)

    def compute_result(self, state: State) -> MultilabelResult:
        return MultilabelResult(self._schema, get_header(state[0].counts), get_body(state[0].counts))

    def prepare_batch(self, batch: Batch) -> Batch:
        return batch if self._reader else self._classifier.prepare_batch(batch)

    def update_store(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        if self._reader:
            return self._update_label_lists(self._reader, store, batch, transaction)
        return count_ragged_batch(self._classifier.dispatcher, self._update_indicators, store, batch, transaction)

    def _update_label_lists(
        self, reader: LabelListReader, store: CounterStore, batch: Batch, transaction: Transaction
    ) -> int:
        lists = reader.read_lists(batch.target)
        row_count = len(lists.offsets) - 1
        preds = convert_to_tensor(batch.preds, batch.preds_name, self._classifier.dispatcher.vocabularies.preds)
        if preds.shape != (row_count, self._spec.columns) and (row_count or preds.numel()):
            raise ValueError(
                f"{batch.preds_name} has shape {tuple(preds.shape)}, but target has {row_count} label lists, so it "
                f"must have shape {(row_count, self._spec.columns)}: a score for each row and label. "
                "The order is update(preds, target)."
            )
        if not (unpadded_row_count := batch.get_unpadded_row_count(row_count)):
            return row_count
        lists = lists.take_first_rows(unpadded_row_count)
        if self._try_fused_update(store, preds, lists, batch.weight, transaction):
            return row_count

        device = lists.values.device if preds.is_cpu else preds.device
        label_indices = lists._replace(values=upload_tensor(lists.values, device)).to_label_indices()
        if self.strict and batch.context.can_raise and get_backend_name(device) == "cpu":
            reader.check_label_indices(batch, lists, label_indices)
        portable.add_header(store, label_indices, 0, transaction)
        indicators = lists.build_indicators(label_indices, row_count)
        return self._update_through_classifier(store, replace(batch, target=indicators), transaction)

    def _update_indicators(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        preds, target, *_ = self._classifier.dispatcher.convert_inputs(batch)
        is_matrix = preds.shape == target.shape and preds.shape[1:] == (self._spec.columns,)
        if is_matrix and self._spec.class_dim in (1, -1) and self._is_fusable(preds):
            row_count = batch.get_unpadded_row_count(len(target))
            lists = LabelLists.from_indicators(target[:row_count]) if row_count else None
            ignores_a_class = self._spec.target.ignored_index >= 0
            if lists and not ignores_a_class and self._try_fused_update(store, preds, lists, batch.weight, transaction):
                return len(target)
        return self._update_through_classifier(store, batch, transaction)

    @staticmethod
    def _is_fusable(preds: Tensor) -> bool:
        return preds.is_cpu and preds.is_floating_point() and get_backend_name(preds.device) == "cpu"

    def _try_fused_update(
        self, store: CounterStore, preds: Tensor, lists: LabelLists, weight: Any, transaction: Transaction
    ) -> bool:
        """Count the rows of `lists` with the CPU kernel, or return False and add nothing to `transaction`."""
        if not (self._is_fusable(preds) and lists.values.is_cpu):
            return False
        if weight is not None:
            weight = convert_to_tensor(weight, "weight", self._classifier.dispatcher.vocabularies.weight).detach()
            if not weight.is_cpu or weight.shape not in ((), (len(preds),), (len(preds), 1)):
                return False
            weight = np.full(len(preds), to_array(weight).ravel(), np.float64)[: len(lists.offsets) - 1]
        kernel = import_module_once("streammetrics.kernels.cpu.label_lists")
        counted = kernel.try_count_batch(self._spec, self._top_k, preds, lists, weight, store, transaction)
        if counted is None:
            return False
        counters, spec = store.integers if weight is None else store.floats, self._spec
        if self._top_k:
            transaction.add_operation(counters[spec.size :].__iadd__, top_k_sums.sum_ranked_rows(counted.ranked_rows))
        if self._schema.per_sample:
            tp, (_, label_counts, weights) = counted.true_positive_counts, counted.ranked_rows
            sums = per_sample.sum_multilabel_row_scores(tp, counted.predicted_counts - tp, label_counts - tp, weights)
            transaction.add_operation(CounterView(spec, get_body(counters)).extra_counters.__iadd__, sums)
        return True

    def _update_through_classifier(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        if self._top_k and (ranked_rows := self._rank_rows(batch)):
            sums = top_k_sums.sum_ranked_rows(ranked_rows)
            counter_indices = torch.arange(self._spec.size, self.counter_count, device=sums.device)
            portable.add_increments(store, counter_indices, sums, transaction)
        row_count = self._classifier.update_dense_batch(store, batch, transaction)
        batch.context.fast_path = None  # The classifier's fast path would neither rank nor read label lists.
        return row_count

    def _rank_rows(self, batch: Batch) -> RankedRows | None:
        """Rank the valid labels of each sample in a batch of indicators. Return None if it is empty."""
        classified, label_count = self._classifier.class_index_dispatcher.classify_batch(batch), self._spec.columns
        if classified.is_empty:
            return None
        truth, predicted, scores = (
            tensor.reshape(-1, label_count)
            for tensor in (classified.true_indices, classified.predicted_indices, classified.scores)
        )
        is_counted, is_true = truth >= 0, truth == 1
        weights = is_counted.any(1).long()
        if (element_weights := classified.weight) is not None:
            if label_count > 1 and element_weights.stride(-1):
                raise ValueError(
                    f"weight has a value for each of the {label_count} labels, but top_k scores whole rows. "
                    "Give one weight for each row."
                )
            row_weights = element_weights[..., 0].reshape(-1).to(get_summation_device(truth.device)).double()
            weights = torch.where(weights > 0, row_weights, 0)
        is_ranked = is_counted & (predicted < self._spec.preds.size)  # excludes NaN under on_invalid="wrong"
        return RankedRows(count_top_k_hits(scores, is_true, is_ranked, self._top_k), is_true.sum(1), weights)


def make_multilabel_definition(
    classes: ClassDeclaration,
    top_k: Any,
    targets: str,
    threshold: Any,
    scores: str,
    class_dim: int,
    per_sample: bool,
    ignore_index: int | None,
    on_invalid: str,
) -> MetricDefinition[MultilabelResult]:
    has_lists = checks.check_choice("targets", targets, "indicators", "indices") == "indices"
    classifier = counts.make_multilabel_definition(
        classes, threshold, scores, class_dim, per_sample, None if has_lists else ignore_index, on_invalid
    )
    labels, settings, reader = classifier.schema.classes, dict(classifier.settings.values), None
    top_k_values = tuple(sorted(set(counts.iterate_top_k(top_k, len(labels)))))
    # Defaults are omitted, since torch.distributed.checkpoint rejects an older checkpoint that lacks a key.
    if top_k_values:
        settings["top_k"] = list(top_k_values)
    if has_lists:
        if settings["class_dim"] not in (1, -1):
            raise ValueError(
                f'class_dim is {class_dim}, but targets="indices" takes scores of shape (rows, labels). Leave it out.'
            )
        padding = None if ignore_index is None else checks.check_integer("ignore_index", ignore_index)
        reader = LabelListReader(labels, padding)
        settings |= {"targets": targets, "ignore_index": padding}
    return (
        ExtendedMultilabelDefinition(classifier, top_k_values, reader, settings)
        if top_k_values or reader
        else classifier
    )
