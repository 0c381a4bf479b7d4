"""Input generators and memory layouts for the tests of Triton kernels."""

import math

import pytest
import torch

from tests.gpu import DEVICE


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def to_device(tensor):
    return tensor.to(DEVICE)


def to_planar_layout(tensor):
    """Return `tensor` on `DEVICE`, with its last (class) axis second in memory order."""
    return tensor.to(DEVICE).movedim(-1, 1).contiguous().movedim(1, -1)


def to_misaligned_layout(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()]).to(DEVICE)[1:].view(tensor.shape)


def make_scores_and_labels(shape, class_count, dtype):
    """Return scores with ties, a row of -inf and a final NaN, and labels that are top-1, top-2, ignored or invalid."""
    scores = torch.randn(math.prod(shape), class_count).mul(3).round().to(dtype)
    target = scores.double().topk(2).indices[range(len(scores)), torch.randint(2, (len(scores),))]
    if dtype.is_floating_point:
        scores[0], scores[-1, -1] = -math.inf, math.nan
    target[1], target[2] = -1, class_count
    return scores.view(*shape, class_count), target.view(shape)


def make_exact_weights(*shape):
    """Return multiples of 0.25, whose sums are exact in any order. Some are zero, and some negative (invalid)."""
    return torch.randint(-1, 12, shape, device=DEVICE) / 4
