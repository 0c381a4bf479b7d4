"""Converts multiclass batches to one-vs-rest columns on their own device, without synchronization."""

import math

import numpy as np
import torch
from torch import Tensor

from streammetrics.kernels.counter_view import Values

CONFIDENT_LOG_PROBABILITY = -(2.0**-13)
VECTOR_BYTES = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
MAX_SIMD_LANES = 16


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Return a row-wise log-softmax that accepts infinite logits and stays precise near probability 1."""
    max_logit = torch.finfo(logits.dtype).max / 4
    log_probs = _compute_log_softmax(logits.nan_to_num(math.nan, max_logit, -max_logit))
    if not log_probs.is_cpu:
        return _refine_log_probabilities(log_probs)
    if len(confident_indices := np.flatnonzero(log_probs.numpy() > CONFIDENT_LOG_PROBABILITY)):
        row_indices = torch.from_numpy(confident_indices // log_probs.shape[1])
        log_probs.index_copy_(0, row_indices, _refine_log_probabilities(log_probs.index_select(0, row_indices)))
    return log_probs


def _compute_log_softmax(logits: Tensor) -> Tensor:
    row_count, class_count = logits.shape
    if not logits.is_cpu or class_count * logits.itemsize >= VECTOR_BYTES:
        return logits.contiguous().log_softmax(1)
    # For rows shorter than a SIMD vector, torch is many times faster on the transpose. It is padded to whole vectors,
    # because a remainder is rounded differently, which would make results depend on batching.
    transposed = logits.new_zeros(class_count, math.ceil(row_count / MAX_SIMD_LANES) * MAX_SIMD_LANES)
    transposed[:, :row_count] = logits.T
    return transposed.log_softmax(0)[:, :row_count].T.contiguous()


def _refine_log_probabilities(log_probs: Tensor) -> Tensor:
    """Recompute log-probabilities near 0 as log1p(-sum of the other probabilities), to avoid rounding to 0."""
    is_confident = log_probs > CONFIDENT_LOG_PROBABILITY
    other_probability = log_probs.exp().masked_fill_(is_confident, 0).sum(-1, keepdim=True)
    return torch.where(is_confident, other_probability.neg_().log1p_(), log_probs)


def encode_one_vs_rest(truth: Values, class_count: int) -> Values:
    """Convert a column of class indices to one-vs-rest labels: 1, 0, or -1 for an excluded row."""
    if isinstance(truth, Tensor):
        class_indices = torch.arange(class_count, dtype=truth.dtype, device=truth.device)
        return (truth == class_indices).view(torch.int8) - (truth < 0).view(torch.int8)
    # NumPy broadcasts slowly along short rows.
    labels, truth = np.zeros((len(truth), class_count), np.int8), truth[:, 0]
    labels.reshape(-1)[np.arange(0, labels.size, class_count) + np.maximum(truth, 0)] = 1
    labels[np.flatnonzero(truth < 0)] = -1
    return labels
