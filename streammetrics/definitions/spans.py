"""The definition of `Spans`: true positive, false negative and false positive entities."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CounterStore
from streammetrics.inputs.batch import Batch, has_rows, is_list_of_rows
from streammetrics.inputs.classes import Classes, to_builtin
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.inputs.dispatch import ClassifiedBatch, Dispatcher
from streammetrics.inputs.options import IgnorePolicy
from streammetrics.inputs.tags import build_grammar
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels import select_backend
from streammetrics.kernels.counter_view import get_body, get_header
from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.spec import ClassIndices, CountSpec
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.classification import Schema
from streammetrics.results.spans import SpanResult


class SpanDefinition(MetricDefinition[SpanResult]):
    def __init__(
        self, tags: Iterable[str], scheme: str | None, ignore_index: int | str | None, on_invalid: str
    ) -> None:
        parsed_tags = Classes(tags, min_count=2, argument="tags")
        ignore_policy = IgnorePolicy.from_settings(ignore_index, on_invalid, parsed_tags)
        grammar, entity_types = build_grammar(parsed_tags, scheme, ignore_policy.class_index)
        self.settings = Settings(
            {"kind": "Spans", "tags": parsed_tags.setting, "scheme": scheme, **ignore_policy.settings}
        )
        self.strict, self.counter_count = ignore_policy.strict, grammar.spec.size
        self.grammar, self.schema = grammar.add_no_answer_tag(), Schema(entity_types, grammar.spec)
        spec = CountSpec(
            parsed_tags.to_labels(ignore_policy.value),
            parsed_tags.to_labels(),
            class_dim=-1,
            unanswered=on_invalid == "wrong",
        )
        self._class_index_dispatcher = Dispatcher(
            Vocabularies(spec, parsed_tags, ignore_policy.name), "make_class_index_kernel", strict=self.strict
        )
        self.target_dispatcher = self._class_index_dispatcher

    def create_store(self) -> CounterStore:
        return CounterStore(self.counter_count)

    def update_store(self, store: CounterStore, batch: Batch, transaction: Transaction) -> int:
        row_count, tokens, end_offsets, weight = self.parse_sentences(batch)
        if not tokens.is_empty:
            backend = select_backend(tokens.true_indices.device, adds_floats=weight is not None)
            backend.count_spans(
                store,
                self.grammar,
                ClassIndices(tokens.true_indices, tokens.predicted_indices),
                end_offsets,
                weight,
                transaction,
            )
        return row_count

    def compute_result(self, state: State) -> SpanResult:
        return SpanResult(self.schema, get_header(state[0].counts), get_body(state[0].counts))

    def parse_sentences(self, batch: Batch) -> tuple[int, ClassifiedBatch, Tensor | None, Tensor | None]:
        """Return the sentence count, and the unpadded sentences' tokens, end offsets (if ragged) and weights."""
        weight = None if batch.weight is None else convert_to_tensor(batch.weight, "weight")
        weight = weight.detach() if weight is not None and weight.requires_grad else weight
        if type(batch.target) is not Tensor and is_list_of_rows(target := _column_to_list(batch.target)):
            return self._parse_ragged_sentences(
                replace(batch, preds=list(_column_to_list(batch.preds)), target=list(target)), weight
            )
        preds, target = self._class_index_dispatcher.convert_inputs(
            Batch(batch.preds, batch.target, preds_name=batch.preds_name)
        )[:2]
        if target.ndim == 1:  # one sentence
            preds, target = preds[None], target[None]
        if target.ndim != 2:
            raise ValueError(f"target has shape {tuple(target.shape)}, but must be (sentences, tokens).")
        if preds.ndim == 3 and preds.shape[:2] != target.shape:
            raise ValueError(
                f"{batch.preds_name} has shape {tuple(preds.shape)}, but scores must be (sentences, tokens, tags)."
            )
        weight = _broadcast_sentence_weights(weight, len(target))
        tokens = self._class_index_dispatcher.classify_batch(
            Batch(
                preds,
                target,
                weight,
                context=batch.context,
                count_unpadded_rows=batch.count_unpadded_rows,
                preds_name=batch.preds_name,
            )
        )
        return len(target) if target.numel() else 0, tokens, None, tokens.tensors[2]

    def _parse_ragged_sentences(
        self, batch: Batch, weight: Tensor | None
    ) -> tuple[int, ClassifiedBatch, Tensor, Tensor | None]:
        row_count, target_lengths = len(batch.target), list(map(len, batch.target))
        preds_lengths = [len(row) if has_rows(row) else 0 for row in batch.preds]
        if preds_lengths != target_lengths:
            mismatch_index = next(
                (
                    index
                    for index, pair in enumerate(zip(preds_lengths, target_lengths, strict=False))
                    if pair[0] != pair[1]
                ),
                None,
            )
            mismatch = f"{len(preds_lengths)} sentences and target has {row_count}"
            if mismatch_index is not None:
                mismatch = (
                    f"{preds_lengths[mismatch_index]} tags in sentence {mismatch_index} "
                    f"and target has {target_lengths[mismatch_index]}"
                )
            raise ValueError(f"{batch.preds_name} has {mismatch}. Give one prediction for each token.")
        unpadded_row_count = batch.get_unpadded_row_count(row_count)
        weight, unpadded_lengths, token_weights = (
            _broadcast_sentence_weights(weight, row_count),
            np.array(target_lengths[:unpadded_row_count], np.int64),
            None,
        )
        if weight is not None:
            token_weights = weight[
                upload_tensor(torch.from_numpy(np.arange(unpadded_row_count).repeat(unpadded_lengths)), weight.device)
            ]
        preds, target = (
            _concatenate_sentences(batch.preds[:unpadded_row_count]),
            _concatenate_sentences(batch.target[:unpadded_row_count]),
        )
        tokens = self._class_index_dispatcher.classify_batch(
            Batch(
                preds,
                target,
                token_weights,
                context=batch.context,
                preds_name=batch.preds_name,
                row_description="at the batch's token",
            )
        )
        device = tokens.true_indices.device
        end_offsets = upload_tensor(torch.from_numpy(unpadded_lengths.cumsum()), device)
        return row_count, tokens, end_offsets, None if weight is None else upload_tensor(weight, device)


def _column_to_list(value: Any) -> Any:
    """Convert a polars or Arrow column to a list, because their rows are library-specific objects."""
    return value.to_list() if hasattr(value, "to_list") else to_builtin(value) if hasattr(value, "to_pylist") else value


def _concatenate_sentences(sentences: list[Any]) -> Any:
    if sentences and all(isinstance(sentence, Tensor) for sentence in sentences):
        return torch.cat(sentences)
    return list(chain.from_iterable(sentences))


def _broadcast_sentence_weights(weight: Tensor | None, sentence_count: int) -> Tensor | None:
    if weight is None or weight.shape == (sentence_count,):
        return weight
    if weight.ndim and weight.numel() != sentence_count:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}. Give one for each of the {sentence_count} sentences."
        )
    return weight.reshape(-1).expand(sentence_count)
