"""Counts spans per sentence, by giving each sentence its own range of tag and type indices."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels import Backend, portable, select_backend
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.counter_view import CounterView, get_body, get_header
from streammetrics.kernels.devices import to_tensor
from streammetrics.kernels.spans import ENTITY_TYPE, SPECIAL_TYPE, Grammar
from streammetrics.kernels.spec import ClassIndices, RowCountOutputs
from streammetrics.kernels.transaction import Transaction


@lru_cache(maxsize=16)
def _replicate_grammar(grammar: Grammar, copy_count: int) -> Grammar:
    table = np.tile(grammar.table, (copy_count, 1, 1))
    table[..., ENTITY_TYPE] += (table[..., ENTITY_TYPE] >= 0) * np.arange(copy_count)[:, None] * grammar.type_count
    return Grammar(table.reshape(-1, table.shape[-1]), copy_count * grammar.type_count)


def count_span_rows(
    outputs: RowCountOutputs,
    grammar: Grammar,
    class_indices: ClassIndices,
    sentence_ends: Tensor | None,
    weight: Tensor | None,
    transaction: Transaction,
    backend: Backend | None = None,
) -> None:
    """Like `Backend.count_spans`, but also write each sentence's counts to a table."""
    backend = backend or select_backend(class_indices.truth.device, adds_floats=weight is not None)
    if backend.try_count_span_rows(outputs, grammar, class_indices, sentence_ends, weight, transaction):
        return
    if sentence_ends is None:
        sentence_length = class_indices.truth.shape[1]
        sentence_ends = torch.arange(
            sentence_length, class_indices.truth.numel() + 1, sentence_length, device=class_indices.truth.device
        )
    truth, predicted = class_indices.truth.reshape(-1), class_indices.predicted.reshape(-1)
    sentence_count, device = len(sentence_ends), truth.device
    table = to_tensor(outputs.allocate_table(sentence_count, weight, device)).zero_()
    sentence_counters = CounterView(grammar.spec, table)

    replicated_grammar = _replicate_grammar(
        grammar, 1 << (sentence_count - 1).bit_length()
    )  # A power of 2 limits the cache's size.
    sentence_indices = torch.searchsorted(sentence_ends, torch.arange(len(truth), device=device), right=True)
    tag_offsets, is_included = (sentence_indices * len(grammar.table)).to(truth.dtype), truth >= 0
    offset_indices = ClassIndices(torch.where(is_included, truth + tag_offsets, truth), predicted + tag_offsets)
    scratch_buffer, scratch_transaction = CounterBuffer(replicated_grammar.spec.size), Transaction()
    backend.count_spans(scratch_buffer, replicated_grammar, offset_indices, sentence_ends, weight, scratch_transaction)
    scratch_transaction.commit()
    counts = to_tensor(scratch_buffer.get_batch_counts())
    for destination, margin in zip(
        sentence_counters.margins, CounterView(replicated_grammar.spec, get_body(counts)).margins, strict=True
    ):
        destination.copy_(margin.view(-1, grammar.type_count)[:sentence_count])

    tag_types = portable.get_device_constant(grammar, "table", grammar.table, device)[:, ENTITY_TYPE]
    is_token = is_included & (tag_types[truth.clamp(min=0)] != SPECIAL_TYPE)
    token_counts = torch.stack([is_token, is_token & (truth == predicted)], 1).to(table.dtype)
    if weight is not None:
        token_counts = torch.where(token_counts > 0, weight[sentence_indices, None].to(table.dtype), 0)
    sentence_counters.extra_counters[:, :2].index_add_(0, sentence_indices, token_counts)
    if outputs.counter_buffer is not None:
        outputs.counter_buffer.add_counts(torch.cat([get_header(counts), table.sum(0)]), transaction)
