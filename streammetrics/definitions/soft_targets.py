"""Soft-target corrections to the log loss and squared error, which the kernels compute for the argmax class."""

import math

import torch
from torch import Tensor

from streammetrics.inputs.dispatch import ClassifiedBatch
from streammetrics.kernels import portable
from streammetrics.kernels.counter_buffer import CounterBuffer
from streammetrics.kernels.devices import get_summation_device
from streammetrics.kernels.spec import MIN_PROBABILITY
from streammetrics.kernels.transaction import Transaction

MAX_SCORES_PER_CHUNK = 2**22


def add_corrections(counter_buffer: CounterBuffer, batch: ClassifiedBatch, transaction: Transaction) -> None:
    """Add the soft-target minus hard-target losses to the last two counters of `counter_buffer`."""
    spec, layout, device = batch.spec, batch.plan.layout, get_summation_device(batch.true_indices.device)
    assert spec.calibration
    targets = portable.view_operand(batch.tensors[1], layout, layout.target, spec.target.size).flatten(0, -2)
    if targets.is_cpu and not targets.frac().any():
        return
    scores, truth, weight = batch.scores.reshape(len(targets), -1), batch.true_indices.reshape(-1, 1), batch.weight
    weights = torch.where(truth[:, 0] >= 0, 1 if weight is None else weight.reshape(-1), 0).to(device)
    chunk_rows, totals = max(1, MAX_SCORES_PER_CHUNK // spec.target.size), []
    for start in range(0, len(targets), chunk_rows):
        row_slice = slice(start, start + chunk_rows)
        log_probs = _compute_log_probabilities(scores[row_slice].to(device).double(), spec.calibration.logits)
        differences = _compute_differences(
            log_probs, targets[row_slice].to(device).double(), truth[row_slice].to(device)
        )
        totals.append(torch.where(weights[row_slice] > 0, weights[row_slice] * differences, 0).sum(1))
    total = torch.stack(totals).sum(0)
    total[1] /= 2 if spec.threshold_spec else 1  # A binary problem has the error of one class.
    portable.add_increments(counter_buffer, torch.arange(spec.size - 2, spec.size, device=device), total, transaction)


def _compute_log_probabilities(scores: Tensor, are_logits: bool) -> Tensor:
    """Return each class's log-probability. A single column is the score of the positive class."""
    if scores.shape[1] == 1:
        scores = torch.cat([torch.zeros_like(scores) if are_logits else 1 - scores, scores], 1)
    if not are_logits:
        return scores.clamp(MIN_PROBABILITY, 1).log()
    max_scores = scores.amax(1, keepdim=True)
    return torch.where(scores == max_scores, 0, scores - max_scores).log_softmax(
        1
    )  # Equal infinities share the probability.


def _compute_differences(log_probs: Tensor, targets: Tensor, truth: Tensor) -> Tensor:
    """Return each row's soft log loss and squared error, minus those of its argmax target class."""
    hard_targets = (truth == torch.arange(targets.shape[1], device=truth.device)).double()
    # If the argmax target class has probability 0, the loss is already infinite.
    is_unchanged = (targets == hard_targets) | ((hard_targets > 0) & (log_probs == -math.inf))
    loss = torch.where(is_unchanged, 0, (hard_targets - targets) * log_probs).sum(1)
    probabilities = log_probs.exp()
    return torch.stack([loss, ((probabilities - targets).square() - (probabilities - hard_targets).square()).sum(1)])
