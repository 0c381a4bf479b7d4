"""Multilabel targets as lists of label indices, and the per-row counts that precision@k and recall@k need."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels import portable
from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import to_array, upload_tensor
from streammetrics.kernels.spec import Array, Labels


class LabelLists(NamedTuple):
    """The true labels of a batch in compressed sparse row format. They may be unsorted, repeated or invalid."""

    values: Tensor  # all rows' entries, concatenated
    offsets: Array  # row i is `values[offsets[i] : offsets[i + 1]]`
    labels: Labels  # maps the entries to label indices

    @classmethod
    def from_indicators(cls, indicators: Tensor) -> "LabelLists | None":
        """Return the positive columns of a CPU matrix, or None if it holds any value other than 0 and 1."""
        matrix, (row_count, label_count) = to_array(indicators.detach()), indicators.shape
        rows, columns = np.divmod(np.flatnonzero(matrix.astype(bool, copy=False)), label_count)
        if (matrix[rows, columns] != 1).any():
            return None
        return cls(torch.from_numpy(columns), np.searchsorted(rows, np.arange(row_count + 1)), Labels(label_count))

    def take_first_rows(self, row_count: int) -> "LabelLists":
        if row_count == len(self.offsets) - 1:
            return self
        return LabelLists(self.values[: self.offsets[row_count]], self.offsets[: row_count + 1], self.labels)

    def to_label_indices(self) -> Tensor:
        """Return each entry's label index, or `IGNORED` or `INVALID_TARGET`."""
        return portable.to_class_indices(self.values, self.labels)

    def build_indicators(self, label_indices: Tensor, row_count: int) -> Tensor:
        """Return a boolean matrix of `row_count` rows, on the device of `label_indices`."""
        label_count, device = self.labels.size, label_indices.device
        ends = upload_tensor(torch.from_numpy(self.offsets[1:]), device)
        rows = torch.searchsorted(ends, torch.arange(len(label_indices), device=device), right=True)
        # Padding and invalid entries go to one extra element, since filtering them would synchronize.
        indicators = torch.zeros(row_count * label_count + 1, dtype=torch.bool, device=device)
        indicators.index_fill_(0, torch.where(label_indices >= 0, rows * label_count + label_indices, -1), True)
        return indicators[:-1].view(row_count, label_count)


class RankedRows(NamedTuple):
    """The ranking counts of each row, as int64 arrays or tensors."""

    hit_counts: Values  # (rows, values of k): the true labels among the k highest scores
    label_counts: Values  # (rows,): the true labels
    weights: Values  # (rows,): 0 for an excluded row; float64 if the batch is weighted


def count_top_k_hits(scores: Tensor, is_true: Tensor, is_ranked: Tensor, top_k: tuple[int, ...]) -> Tensor:
    """Return `RankedRows.hit_counts` for inputs of shape (rows, labels), on any device and without synchronizing.

    Only labels with `is_ranked` compete. Ties go to the lowest label, which `torch.topk` alone does not guarantee.
    """
    scores, label_count, max_k = portable.to_comparable(scores), scores.shape[1], top_k[-1]
    scores = torch.where(is_ranked, scores, -math.inf if scores.is_floating_point() else -(2**63))
    top_scores, top_labels = scores.topk(max_k)
    cutoff, columns = top_scores[:, -1:], torch.arange(label_count, dtype=torch.int32, device=scores.device)

    # The selection above `cutoff` is unique, so only its order needs fixing. Adding 0 converts -0.0 to 0.0.
    top_labels, label_order = top_labels.sort()
    top_labels = top_labels.gather(1, (top_scores + 0).gather(1, label_order).argsort(descending=True, stable=True))
    # The lowest labels that tie at `cutoff` fill the other ranks. `label_count` marks an unfilled rank.
    tied_labels = torch.where(is_ranked & (scores == cutoff), columns, label_count).topk(max_k, largest=False).values
    tie_ranks = columns[:max_k].long() - (top_scores > cutoff).sum(1, keepdim=True)
    top_labels = torch.where(tie_ranks < 0, top_labels, tied_labels.gather(1, tie_ranks.clamp(min=0)))

    hit_counts = (is_true.gather(1, top_labels.clamp(max=label_count - 1)) & (top_labels < label_count)).cumsum(1)
    return torch.stack([hit_counts[:, k - 1] for k in top_k], 1)
