"""Infers an update's unpadded row count, after verifying that its rows are those of the loader's batch, in order."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.integrations.object_search import find_instances

MIN_LOG_ODDS = math.log(10_000)  # against equal values being a coincidence
MAX_SAMPLED_VALUES = 256  # of one target, for estimating those odds


class LoaderBatch(NamedTuple):
    """One loader's batch, of which the first `unpadded_size` rows are not padding."""

    tensors: list[Tensor]  # those with the rows on their first axis
    size: int
    unpadded_size: int

    @classmethod
    def from_batch(cls, batch: Any, size: int, unpadded_size: int) -> "LoaderBatch":
        """A `size` of 0 matches any size, for a batch without padding."""
        tensors = [tensor for _, tensor in find_instances(Tensor, {"": batch}) if _is_nonempty_strided(tensor)]
        tensors = [tensor if tensor.ndim and (size != 1 or len(tensor) == 1) else tensor[None] for tensor in tensors]
        return cls([tensor.detach() for tensor in tensors if size in (0, len(tensor))], size, unpadded_size)

    @property
    def is_padded(self) -> bool:
        return self.unpadded_size < self.size


def count_unpadded_rows_of_view(view: Any, row_count: int, batches: Sequence[LoaderBatch]) -> int | None:
    """Return the unpadded row count, or None unless `view` aliases a batch's tensor and its padding rows are last."""
    if not (isinstance(view, Tensor) and _is_nonempty_strided(view) and view.ndim and len(view) == row_count):
        return None
    for batch, tensor in _list_tensors(batches):
        byte_offset, row_bytes = view.data_ptr() - tensor.data_ptr(), tensor.stride(0) * tensor.itemsize
        is_row_major = len(tensor) == 1 or _get_byte_span(tensor[0]) <= row_bytes
        if view.device != tensor.device or not 0 <= byte_offset <= _get_byte_span(tensor) - _get_byte_span(view):
            continue
        if not batch.is_padded:
            return row_count
        if is_row_major:
            padding_offset, view_row_bytes = (
                batch.unpadded_size * row_bytes - byte_offset,
                view.stride(0) * view.itemsize,
            )
            unpadded_count = max(0, min(row_count, -(-padding_offset // max(view_row_bytes, 1))))
            if not unpadded_count or _get_byte_span(view[:unpadded_count]) <= padding_offset:
                return unpadded_count
    return None


class CopyEvidence:
    """The evidence that a metric's targets are copies of the batches' labels, as `.long()` or `.reshape()` make.

    A few equal labels prove nothing: other rows, or the same rows sorted, often have them too. So the evidence is
    accumulated over the steps of an evaluation, and one target that is not a copy invalidates it.
    """

    def __init__(self) -> None:
        self._values: dict[int, list[Any]] = {}  # by step, since one batch may be counted several times
        self._log_order_counts: dict[int, float] = {}
        self.is_invalidated = False

    @property
    def excludes_other_rows(self) -> bool:
        counts = Counter(value for values in self._values.values() for value in values).values()
        return sum(count * math.log(sum(counts) / count) for count in counts) >= MIN_LOG_ODDS

    @property
    def excludes_other_orders(self) -> bool:
        return sum(self._log_order_counts.values()) >= MIN_LOG_ODDS

    def count_unpadded_rows(self, values: Any, row_count: int, batches: Sequence[LoaderBatch], step: int) -> int | None:
        """Add one update's evidence, and return its unpadded row count if proved. It may synchronize with a device."""
        target, candidate_counts = _to_tensor(values), set()
        if target is None or not (matches := list(_find_equal_labels(target, row_count, batches))):
            self._values, self._log_order_counts, self.is_invalidated = {}, {}, True
            return None
        if self.is_invalidated:  # Each update is then evaluated independently.
            self._values, self._log_order_counts = {}, {}
        flat_target = target.reshape(-1)
        self._values[step] = flat_target[:: -(-len(flat_target) // MAX_SAMPLED_VALUES)].tolist()
        for batch, labels in matches:
            row_hashes = _hash_rows(target.reshape(len(labels), -1))
            log_tie_count = sum(math.lgamma(count + 1) for count in Counter(row_hashes).values())
            self._log_order_counts[step] = math.lgamma(len(row_hashes) + 1) - log_tie_count
            # If the padding's labels differ from all others, no order with equal labels has moved it.
            is_padding_distinct = set(row_hashes[: batch.unpadded_size]).isdisjoint(row_hashes[batch.unpadded_size :])
            # Otherwise the earlier steps must show the order, and something other than indexing must explain the copy.
            is_converted = (labels.dtype, labels.device, labels.shape) != (target.dtype, target.device, target.shape)
            is_ordered = is_padding_distinct or (is_converted and self.excludes_other_orders)
            if not (batch.is_padded or self.is_invalidated):
                candidate_counts.add(row_count)
            elif batch.is_padded and self.excludes_other_rows and is_ordered:
                candidate_counts.add(row_count // batch.size * batch.unpadded_size)
            else:
                return None
        return candidate_counts.pop() if len(candidate_counts) == 1 else None


def _find_equal_labels(
    target: Tensor, row_count: int, batches: Sequence[LoaderBatch]
) -> Iterator[tuple[LoaderBatch, Tensor]]:
    """The batches' tensors, whole or shifted by one token, that equal the target when both are flattened."""
    for batch, tensor in _list_tensors(batches):
        for labels in (tensor, tensor[:, 1:]) if tensor.ndim > 1 else (tensor,):
            is_same_size = labels.numel() == target.numel() and row_count % len(labels) == 0
            if is_same_size and torch.equal(labels.to(target.device, target.dtype).reshape(-1), target.reshape(-1)):
                yield batch, labels


def _list_tensors(batches: Sequence[LoaderBatch]) -> list[tuple[LoaderBatch, Tensor]]:
    return [(batch, tensor) for batch in batches for tensor in batch.tensors]


def _hash_rows(labels: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in labels.contiguous().cpu().view(torch.uint8).numpy()]


def _is_nonempty_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def _get_byte_span(tensor: Tensor) -> int:
    """Return the number of bytes from the first element of `tensor` to the end of its last."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last_offset + 1) * tensor.itemsize


def _to_tensor(values: Any) -> Tensor | None:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.tensor(np.asarray(values), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None  # It is missing, ragged, or text.
    return tensor if _is_nonempty_strided(tensor) else None
