"""Ranks the stored scores of curves in plain torch operations, on their own device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from streammetrics.kernels.devices import get_widest_float

MAX_SCORES_PER_CHUNK = 2**23  # Each takes about 100 bytes of scratch memory.
# The rows of a table of areas. Each area is a quotient, whose denominator is 0 where it is undefined.
AP_NUMERATOR, AP_DENOMINATOR, ROC_NUMERATOR, ROC_DENOMINATOR, POSITIVES, AREA_ROW_COUNT = range(6)


def sum_areas(scores: Tensor, truth: Tensor, weight: Tensor | None, max_fpr: float, may_wait: bool) -> Tensor:
    """Return the table of areas, with a column for each column of `scores`, without synchronizing.

    A sample whose `truth` is neither 1 nor 0 is excluded. The ROC area ends at `max_fpr`.
    """
    chunk_width = max(1, MAX_SCORES_PER_CHUNK // len(scores))
    weights = None if weight is None else weight.expand(scores.shape)
    tables = []
    for start in range(0, scores.shape[1], chunk_width):
        columns = slice(start, start + chunk_width)
        chunk_weights = None if weights is None else weights[:, columns].T
        tables.append(_sum_areas_by_row(scores[:, columns].T, truth[:, columns].T, chunk_weights, max_fpr))
    return torch.cat(tables, 1)


def _sum_areas_by_row(scores: Tensor, truth: Tensor, weight: Tensor | None, max_fpr: float) -> Tensor:
    keys, order = (-scores).nan_to_num(0, math.inf, -math.inf).contiguous().sort()
    truth, dtype = truth.gather(1, order), get_widest_float(scores.device)
    sorted_weights = 1 if weight is None else weight.gather(1, order)
    tp, fp = (pad(torch.where(truth == label, sorted_weights, 0).cumsum(1), (1, 0)).to(dtype) for label in (1, 0))
    # Tied samples form one step of the curve, which the last of them accounts for.
    tie_start, is_last = torch.searchsorted(keys, keys), pad(keys[:, 1:] != keys[:, :-1], (0, 1), value=True)
    tp_before, fp_before, tp, fp = tp.gather(1, tie_start), fp.gather(1, tie_start), tp[:, 1:], fp[:, 1:]
    step_tp, step_fp = (tp - tp_before) * is_last, (fp - fp_before) * is_last
    positives, negatives = tp[:, -1:], fp[:, -1:]
    ap = torch.where(step_tp > 0, step_tp * (tp / (tp + fp)), 0)
    if max_fpr < 1:  # Each step is a line segment, which is truncated at `max_fpr`.
        width = (max_fpr * negatives - fp_before).clamp(min=0).minimum(step_fp)
        step_tp, step_fp = torch.where(width > 0, step_tp * (width / step_fp), 0), width
    # A product of two weights can underflow or overflow. Unweighted counts are not scaled, so they stay exact.
    scale = 1 if weight is None else torch.where(positives > 0, positives, 1)
    roc = step_fp * ((tp_before + step_tp / 2) / scale)
    return torch.stack([ap.sum(1), positives[:, 0], roc.sum(1), (positives / scale * negatives)[:, 0], positives[:, 0]])


def count_by_score(scores: Tensor, truth: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct `scores` in descending order, and each one's positive and negative count. It synchronizes."""
    included_indices = (truth >= 0 if weight is None else (truth >= 0) & (weight > 0)).nonzero()[:, 0]
    scores, order = scores[included_indices].sort(descending=True)
    distinct_scores, step_indices = scores.unique_consecutive(return_inverse=True)
    order = included_indices[order]
    sorted_weights = torch.ones_like(step_indices) if weight is None else weight[order]
    counts = sorted_weights.new_zeros(2 * len(distinct_scores)).index_add_(
        0, step_indices + truth[order].long() * len(distinct_scores), sorted_weights
    )
    negatives, positives = counts.view(2, len(distinct_scores))
    return distinct_scores, positives, negatives
